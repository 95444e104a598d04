-- Merges the rows that have the same target and codes, and hashes them. Random draws depend only on
-- that hash, so they are the same in any row order, on any engine, and for weighted or copied rows.
-- One row: a distinct binned row, with its weight and the number of observations it stands for.
WITH merged_rows AS (
  SELECT $keys, sum($weight) AS weight, sum(observations) AS observations
  FROM $rows AS weighted_rows
  GROUP BY $keys
),
hashed_rows AS (SELECT merged_rows.*, $linear_hash % $prime AS linear_hash FROM merged_rows)
SELECT
  $keys,
  weight,
  CAST(greatest(floor(observations + 0.5), 1) AS DOUBLE) AS observations,
  -- Cubing permutes the residues of this prime, and decorrelates the hashes of similar rows.
  linear_hash * linear_hash % $prime * linear_hash % $prime AS row_hash
FROM hashed_rows
