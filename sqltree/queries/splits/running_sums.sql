-- SLIQ's scan of a sorted attribute list, for all leaves at once. Part of prefix_candidates.sql.
-- One row: a cell, with the sums of its sequence up to and including it.
SELECT
  sequence_id,
  code,
  value,
  sum(s_k) OVER (PARTITION BY sequence_id ORDER BY $keys ROWS UNBOUNDED PRECEDING) AS cumulative_k
FROM sequences
