-- Draws the bootstrap sample of each tree of a batch. A row's count is Poisson distributed, so it
-- depends on no other row.
-- One row: a row that was drawn for the tree whose root is `leaf`, weighted by its count.
WITH draws AS (
  SELECT
    distinct_rows.*,
    trees.leaf,
    observations * $rate AS mean,
    (CAST((row_hash * multiplier + addend) % $prime AS DOUBLE) + 0.5) / $prime AS uniform
  FROM $distinct_rows AS distinct_rows
  CROSS JOIN $trees AS trees
),
counts AS (
  SELECT
    draws.*,
    -- The inverse of the survival function. For a large mean, it is a logistic approximation.
    CASE
      WHEN mean > 2 THEN floor(mean + 0.5 + 0.55 * sqrt(mean) * ln((1 - uniform) / uniform))
      WHEN (1 - uniform) * exp(mean) < 1 THEN 0
      WHEN (1 - uniform) * exp(mean) < 1 + mean THEN 1
      WHEN (1 - uniform) * exp(mean) < 1 + mean * (1 + mean / 2) THEN 2
      WHEN (1 - uniform) * exp(mean) < 1 + mean * (1 + mean / 2 * (1 + mean / 3)) THEN 3
      ELSE 4
    END AS draw_count
  FROM draws
  -- A cheap test that every row with a positive count passes.
  WHERE uniform < mean
)
SELECT leaf, $weight AS weight, $columns FROM counts WHERE draw_count > 0
