-- A sequence is one attribute's cells in one leaf, in an order whose prefixes are candidate splits.
-- One row: a cell of an ordered attribute. The order is by code, so missing values come first.
SELECT
  $sequence_id AS sequence_id,
  leaf,
  attribute,
  $threshold_shape AS shape,
  $missing_absent AS variant,
  code,
  $value AS value,
  1 AS cell_count,
  $cell_keys,
  s_k
FROM $cells AS cells
WHERE $attribute_filter
