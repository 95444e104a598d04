-- Describes how weight is distributed over the distinct combinations of features and target.
-- One row: one of the lowest weights with its number of combinations, then totals over all of them.
WITH combinations AS (
  SELECT vector_hash, CAST(sum($weight) AS DOUBLE) AS weight, count(*) AS row_count
  FROM $rows
  GROUP BY vector_hash, y
),
flagged_combinations AS (
  SELECT combinations.*, count(*) OVER (PARTITION BY vector_hash) AS target_count FROM combinations
)
SELECT
  weight,
  count(*) AS combination_count,
  sum(count(*)) OVER () AS total_combinations,
  sum(sum(row_count)) OVER () AS total_rows,
  sum(sum(weight)) OVER () AS total_weight,
  sum(sum(weight * weight)) OVER () AS total_squared_weight,
  sum(sum(CASE WHEN target_count > 1 THEN weight ELSE 0 END)) OVER () AS mixed_weight
FROM flagged_combinations
GROUP BY weight
ORDER BY weight
LIMIT 64
