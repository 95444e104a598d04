-- Lists the binary splits whose left side is a prefix of a sequence: `attribute <= value`, or
-- `attribute IN` the first categories of an ordering.
-- One row: the split after a cell, with the sums on each side.
WITH sequences AS (SELECT * FROM $sequences),
totals AS (
  SELECT
    sequence_id,
    min(leaf) AS leaf,
    min(attribute) AS attribute,
    min(shape) AS shape,
    min(variant) AS variant,
    -- A prefix of categories is in effect selected from all subsets, at one bit per category.
    CASE
      WHEN min(shape) = $prefix_shape THEN count(*) - 1
      ELSE log2(greatest(sum(cell_count) - 1, 1))
    END AS choice_bits,
    sum(s_k) AS total_k
  FROM sequences
  GROUP BY sequence_id
)
SELECT
  totals.sequence_id,
  leaf,
  attribute,
  shape,
  variant,
  code,
  value,
  $cumulative_weight AS cumulative_weight,
  choice_bits,
  cumulative_k AS left_k,
  total_k - cumulative_k AS right_k
FROM $running_sums AS running_sums
JOIN totals ON totals.sequence_id = running_sums.sequence_id
