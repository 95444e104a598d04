-- Assigns the missing values of each threshold split to a side. They come first in a sequence, so
-- prefix_candidates.sql counts them on the left.
-- One row: a split, with its missing values on the side that `variant` names, or on neither.
WITH adjustments AS (
  SELECT
    sequence_id,
    side,
    CASE WHEN side = $missing_left THEN 0 ELSE s_k END AS removed_k,
    CASE WHEN side = $missing_right THEN s_k ELSE 0 END AS added_k
  FROM $missing_cells AS cells
  CROSS JOIN $sides AS sides
)
SELECT
  candidates.sequence_id,
  leaf,
  attribute,
  shape,
  CASE
    WHEN side = $missing_right AND $right_rows = 0 THEN $missing_alone
    ELSE coalesce(side, variant)
  END AS variant,
  code,
  value,
  cumulative_weight,
  choice_bits,
  left_k - coalesce(removed_k, 0) AS left_k,
  right_k + coalesce(added_k, 0) AS right_k
FROM $candidates AS candidates
LEFT JOIN adjustments ON adjustments.sequence_id = candidates.sequence_id
WHERE code >= 0 OR shape = $prefix_shape
