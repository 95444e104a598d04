-- Ranks the attributes of each leaf by gain, for SLIQ and ID3. Ties go to the first attribute.
-- One row: an attribute's best split. Rank 1 is selected; rank 0 marks a NULL gain.
WITH rounded_splits AS (
  SELECT
    splits.*,
    -- Rounding makes equal gains tie on every engine.
    round(gain / leaves.impurity * 1e10) / 1e10 * leaves.impurity AS rounded_gain,
    1 AS is_admissible
  FROM $splits AS splits
  JOIN $leaves AS leaves ON leaves.leaf = splits.leaf
)
SELECT
  rounded_splits.*,
  CASE WHEN gain IS NULL THEN 0 ELSE row_number() OVER (
    PARTITION BY leaf
    ORDER BY gain IS NULL, rounded_gain DESC, attribute
  ) END AS split_rank
FROM rounded_splits
