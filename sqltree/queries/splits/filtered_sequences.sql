-- Shortens long sequences before they are sorted. A block of adjacent cells is merged into one cell
-- if no threshold inside it can match the best one between blocks, so the best split is unchanged.
-- One row, as in numeric_sequences.sql: a cell, or a block of cells with the code of its last one.
WITH code_ranges AS (
  SELECT
    sequence_id,
    min(leaf) AS leaf,
    min(attribute) AS attribute,
    min(code) AS first_code,
    CAST(max(code) - min(code) + 1 AS DOUBLE) * $block_size / count(*) AS width,
    sum(s_k) AS total_k
  FROM $sequences
  GROUP BY sequence_id
),
block_cells AS NOT MATERIALIZED (
  SELECT cells.sequence_id, CAST(floor((code - first_code) / width) AS INT) AS block, code, s_k
  FROM $sequences AS cells
  JOIN code_ranges ON code_ranges.sequence_id = cells.sequence_id
),
blocks AS (
  SELECT sequence_id, block, max(code) AS code, count(*) AS cell_count, sum(s_k) AS s_k
  FROM block_cells
  GROUP BY sequence_id, block
),
cumulative_sums AS (
  SELECT
    blocks.*,
    sum(s_k) OVER (PARTITION BY sequence_id ORDER BY block ROWS UNBOUNDED PRECEDING) AS left_k
  FROM blocks
),
block_splits AS (
  SELECT cumulative_sums.*, total_k - left_k AS right_k
  FROM cumulative_sums
  JOIN code_ranges ON code_ranges.sequence_id = cumulative_sums.sequence_id
),
sized_splits AS (SELECT block_splits.*, $side_sizes FROM block_splits),
block_bounds AS (
  SELECT
    sequence_id,
    block,
    code,
    cell_count,
    s_k,
    -- The margin covers rounding, which can make a slightly lower gain tie with the best.
    $upper_bound * 1.000001 < max(
      CASE WHEN left_rows >= $min_rows AND right_rows >= $min_rows THEN $gain END
    ) OVER (PARTITION BY sequence_id) AS is_dominated
  FROM sized_splits
),
remaining_cells AS (
  SELECT sequence_id, code, cell_count, s_k FROM block_bounds WHERE is_dominated
  UNION ALL
  SELECT cells.sequence_id, cells.code, 1, cells.s_k
  FROM block_cells AS cells
  JOIN block_bounds AS bounds ON bounds.sequence_id = cells.sequence_id AND bounds.block = cells.block
  WHERE is_dominated IS NOT TRUE
)
SELECT
  remaining_cells.sequence_id,
  leaf,
  attribute,
  $threshold_shape AS shape,
  $missing_absent AS variant,
  code,
  CAST(NULL AS DOUBLE) AS value,
  cell_count,
  s_k
FROM remaining_cells
JOIN code_ranges ON code_ranges.sequence_id = remaining_cells.sequence_id
