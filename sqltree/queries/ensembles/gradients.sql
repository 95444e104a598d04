-- Starts the trees of one boosting iteration. In a large table, a row is kept with a probability
-- that grows with its residual, and its terms are divided by that probability.
-- One row: a row in the tree whose root is `leaf`, with terms quantized so that sums are exact.
WITH predictions AS (
  SELECT tree_rows.*, $prediction AS prediction, $weight AS tree_weight FROM $tree_rows AS tree_rows
),
residuals AS (
  SELECT predictions.*, $target - prediction AS residual FROM predictions WHERE tree_weight > 0
),
sampled_rows AS (SELECT residuals.*, $keep_probability AS keep_probability FROM residuals)
SELECT attribute AS leaf, $terms, $codes
FROM sampled_rows
WHERE $is_kept
