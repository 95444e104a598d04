-- Counts a classification tree's rows by leaf and true class.
-- An output row is one group, tree, leaf and true value. `$probabilities` is empty unless C4.5
-- divides rows between leaves, which gives rows at one node different probabilities.
WITH cells AS (
  SELECT group_value, actual, tree_index, leaf, $probabilities,
    count(*) AS row_count,
    sum(weight) AS weight,
    count(*) - count(CASE WHEN weight BETWEEN 0 AND 1e100 THEN 1 END) AS invalid_weight_count
  FROM $scored
  GROUP BY group_value, actual, tree_index, leaf, $probabilities
)
SELECT $group_text AS group_text, row_count, weight, invalid_weight_count,
  $actual_class AS actual_class, $actual_text AS actual_text, tree_index, leaf, $probabilities
FROM cells
ORDER BY group_value NULLS LAST, actual NULLS LAST, tree_index, leaf, $probabilities
LIMIT $max_rows
