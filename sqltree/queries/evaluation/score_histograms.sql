-- Builds an ensemble's confusion matrix and a histogram of each class's probability.
-- `$class_scores` has a row per scored row and class, plus one with `attribute` -1.
-- An output row with class_index -1 is one group, true value and predicted class. Any other is
-- one group, class and bin. Bins have equal width in log odds, and end at reported thresholds.
WITH clipped_scores AS (
  SELECT group_value, weight, attribute AS class_index, item AS score,
    least(greatest(item, $epsilon), 1 - $epsilon) AS clipped_score,
    CASE WHEN attribute < 0 THEN actual END AS actual,
    CASE WHEN attribute < 0 THEN actual_class END AS actual_class,
    CASE WHEN attribute < 0 THEN predicted_class END AS predicted_class,
    CASE WHEN attribute = actual_class THEN 1 ELSE 0 END AS is_positive
  FROM $class_scores
  WHERE attribute < 0 OR actual IS NOT NULL
), binned_scores AS (
  SELECT *,
    floor(ln(clipped_score / (1 - clipped_score)) * $bins_per_logit) AS bin,
    $threshold_index AS threshold_index
  FROM clipped_scores
), cells AS (
  SELECT group_value, class_index, actual, actual_class, predicted_class,
    count(*) AS row_count,
    sum(weight) AS weight,
    count(*) - count(CASE WHEN weight BETWEEN 0 AND 1e100 THEN 1 END) AS invalid_weight_count,
    min(score) AS min_score,
    sum(weight * is_positive) AS positives,
    sum(weight * (1 - is_positive)) AS negatives,
    sum(weight * clipped_score) AS score_sum,
    sum(weight * (clipped_score - is_positive) * (clipped_score - is_positive)) AS squared_errors,
    sum(-weight * is_positive * ln(clipped_score)) AS log_losses
  FROM binned_scores
  GROUP BY group_value, class_index, actual, actual_class, predicted_class, bin, threshold_index
)
SELECT $group_text AS group_text, row_count, weight,
  CASE WHEN class_index < 0 THEN invalid_weight_count ELSE 0 END AS invalid_weight_count,
  actual_class, $actual_text AS actual_text, predicted_class,
  class_index, min_score, positives, negatives, score_sum, squared_errors, log_losses
FROM cells
ORDER BY group_value NULLS LAST, class_index, actual NULLS LAST, predicted_class, min_score
LIMIT $max_rows
