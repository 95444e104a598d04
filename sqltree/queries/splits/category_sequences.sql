-- Orders the categories of each leaf: ordering k by the proportion of class k, or by the mean
-- target. For two classes or a numeric target, the best subset is a prefix of one ordering.
-- One row, as in numeric_sequences.sql: a category in the ordering `variant`, sorted by `value`.
SELECT
  $sequence_id AS sequence_id,
  leaf,
  attribute,
  $prefix_shape AS shape,
  $ordering AS variant,
  code,
  $sort_key AS value,
  1 AS cell_count,
  $cell_keys,
  s_k
FROM $cells AS cells
WHERE $attribute_filter
