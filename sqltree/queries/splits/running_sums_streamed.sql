-- running_sums.sql for DuckDB, where an unpartitioned window over sorted rows is four times faster.
-- An extra row after each sequence subtracts its totals, so that the next one starts from zero.
-- Such a window uses one thread, so large inputs are hash-partitioned into one query per thread.
SELECT sequence_id, code, value, sum(s_k) OVER (ROWS UNBOUNDED PRECEDING) AS cumulative_k
FROM (
  SELECT sequence_id, code, value, s_k FROM sequences WHERE $in_partition
  UNION ALL
  SELECT sequence_id, NULL, NULL, -total_k FROM totals WHERE $in_partition
  ORDER BY sequence_id, $keys
) AS sorted_cells
QUALIFY code IS NOT NULL
