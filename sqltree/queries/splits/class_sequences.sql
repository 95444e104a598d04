-- Reduces sequences with one row per cell and class to a few sums per cell, whatever the number of
-- classes. `SparseCriterion` defines the sums, from each class's running weight and total weight.
-- It has no CTE, because a statement can include it twice and Spark's CTEs share one namespace.
-- One row: a cell, as in numeric_sequences.sql.
SELECT
  sequence_id,
  min(class_cells.leaf) AS leaf,
  min(attribute) AS attribute,
  min(shape) AS shape,
  min(variant) AS variant,
  code,
  value,
  1 AS cell_count,
  $sum_k AS s_k
FROM (
  SELECT
    cells.*,
    sum(s_0) OVER (
      PARTITION BY sequence_id, class ORDER BY $keys ROWS UNBOUNDED PRECEDING
    ) AS cumulative,
    sum(s_0) OVER (PARTITION BY sequence_id, class) AS class_total,
    $missing_weight AS missing_weight
  FROM $sequences AS cells
) AS class_cells
JOIN $leaves AS leaves ON leaves.leaf = class_cells.leaf
GROUP BY sequence_id, code, value
