-- Counts the cells that each parser rejects. `value_k` is a cell's value under parser k, or NULL.
-- One row: a column with at least one non-missing cell.
WITH cells AS (
  SELECT unnest($indexes) AS column_index, unnest($cells) AS raw_cell
  FROM $rows
),
distinct_cells AS (
  SELECT column_index, trim(raw_cell) AS cell, count(*) AS cell_count
  FROM cells
  GROUP BY column_index, trim(raw_cell)
),
parsed_cells AS (
  SELECT column_index, cell, cell_count, $value_k IS NULL AS is_invalid_k
  FROM distinct_cells
  WHERE $is_present
)
SELECT
  column_index,
  sum(cell_count) AS value_count,
  count(*) AS distinct_count,
  min(cell) AS example,
  sum(CASE WHEN is_invalid_k THEN cell_count ELSE 0 END) AS invalid_count_k,
  min(CASE WHEN is_invalid_k THEN cell END, $example_count) AS invalid_examples_k
FROM parsed_cells
GROUP BY column_index
