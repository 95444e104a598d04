-- Sums a regression model's errors.
-- An output row is one group, tree and leaf, with or without a target. For an ensemble, `leaf` is
-- a bin of the prediction. Squares are taken about `$origin`, so a large offset loses no precision.
WITH errors AS (
  SELECT group_value, tree_index, $leaf AS leaf, estimate, weight, actual,
    actual - estimate AS error,
    CASE WHEN actual IS NULL THEN 0 ELSE 1 END AS has_target
  FROM $scored
), cells AS (
  SELECT group_value, tree_index, leaf, has_target,
    count(*) AS row_count,
    sum(weight) AS weight,
    count(*) - count(CASE WHEN weight BETWEEN 0 AND 1e100 THEN 1 END) AS invalid_weight_count,
    sum(weight * (estimate - $origin)) AS estimate_sum,
    sum(weight * error) AS error_sum,
    sum(weight * abs(error)) AS absolute_error_sum,
    sum(weight * error * error) AS squared_error_sum,
    sum(weight * (actual - $origin) * (actual - $origin)) AS squared_target_sum,
    min(CASE WHEN weight > 0 THEN actual END) AS min_target,
    max(CASE WHEN weight > 0 THEN actual END) AS max_target
  FROM errors
  GROUP BY group_value, tree_index, leaf, has_target
)
SELECT $group_text AS group_text, row_count, weight, invalid_weight_count,
  has_target, tree_index, leaf, estimate_sum, error_sum, absolute_error_sum, squared_error_sum,
  squared_target_sum, min_target, max_target
FROM cells
ORDER BY group_value NULLS LAST, tree_index, leaf, has_target
LIMIT $max_rows
