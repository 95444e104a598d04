-- Scores the split with one branch per value, for each attribute in each leaf.
-- One row: that split, in the columns of best_splits.sql. `gain` is the decrease in entropy.
WITH branch_totals AS (
  SELECT
    leaf,
    attribute,
    count(*) AS branch_count,
    sum(CASE WHEN $rows >= $min_rows THEN 1 ELSE 0 END) AS large_branch_count,
    sum($entropy) AS branch_entropy,
    sum($branch_bits) AS branch_bits,
    sum(s_k) AS s_k
  FROM $cells
  WHERE $attribute_filter AND code >= $first_code
  GROUP BY leaf, attribute
)
SELECT
  leaf,
  attribute,
  $multiway_shape AS shape,
  0 AS variant,
  CAST(branch_count AS INT) AS code,
  CAST(NULL AS DOUBLE) AS value,
  $entropy - branch_entropy AS gain,
  CAST(0 AS DOUBLE) AS choice_bits,
  branch_bits,
  s_k AS left_k,
  0 * s_k AS right_k
FROM branch_totals
WHERE branch_count > 1 AND large_branch_count >= $min_large_branches
