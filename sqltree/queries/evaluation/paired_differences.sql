-- Compares two models' predictions on the same rows.
-- An output row is one pair of predicted classes and pair of score bins, for positive rows,
-- negative rows or rows without a target. `deviation_k` is a row's influence on the difference in
-- one metric, so `squares_k` sums to the variance of that difference times the squared weight.
WITH deviations AS (
  SELECT baseline_class, challenger_class, baseline_bin, challenger_bin, weight,
    baseline_is_positive AS is_positive,
    $variance_weight AS variance_weight,
    $deviation_k AS deviation_k
  FROM $scored
)
SELECT 0 AS group_value, baseline_class, challenger_class, baseline_bin, challenger_bin, is_positive,
  count(*) AS row_count,
  sum(weight) AS weight,
  sum(variance_weight) AS variance_weight,
  sum(variance_weight * deviation_k * deviation_k) AS squares_k
FROM deviations
GROUP BY baseline_class, challenger_class, baseline_bin, challenger_bin, is_positive
ORDER BY baseline_class, challenger_class, baseline_bin, challenger_bin, is_positive
LIMIT $max_rows
