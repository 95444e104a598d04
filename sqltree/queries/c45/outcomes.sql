-- Counts the outcomes of the active rows at the splits that they have reached.
-- One row: the rows of one class with one outcome at a node, and their lowest value.
SELECT leaf, outcome, class, CAST(sum(weight) AS DOUBLE) AS weight, min(value) AS lowest_value
FROM (
  SELECT lists.leaf, $outcome AS outcome, class, $weight AS weight, $value AS value
  FROM $active_rows AS lists
  JOIN $splits AS splits ON splits.leaf = lists.leaf
) AS tested_rows
GROUP BY leaf, outcome, class
