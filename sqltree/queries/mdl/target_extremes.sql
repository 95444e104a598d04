-- Finds the range of a numeric target, with and without its most extreme rows at each end.
-- One row: the lowest target, the two ends of the trimmed range, and the highest target.
WITH lowest AS (SELECT y FROM $rows AS binned_rows ORDER BY y LIMIT $row_count),
highest AS (SELECT y FROM $rows AS binned_rows ORDER BY y DESC LIMIT $row_count)
SELECT minimum, trimmed_minimum, trimmed_maximum, maximum
FROM (SELECT min(y) AS minimum, max(y) AS trimmed_minimum FROM lowest) AS lower_end
CROSS JOIN (SELECT min(y) AS trimmed_maximum, max(y) AS maximum FROM highest) AS upper_end
