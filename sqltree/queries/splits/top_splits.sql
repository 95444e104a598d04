-- Selects the splits that Python fetches for a level.
-- One row: a leaf's best split or one of its rivals, with the sums on each side. Rank 0 is an
-- unsplittable bin: it holds several values, and its attribute has no valid bin edge.
SELECT
  leaf,
  split_rank,
  attribute,
  shape,
  variant,
  code,
  value,
  rounded_gain,
  choice_bits,
  is_admissible,
  left_k,
  right_k
FROM $ranked_splits
WHERE split_rank <= $max_rank AND (split_rank > 0 OR $is_mixed_bin)
