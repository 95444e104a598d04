-- Ranks the attributes of each leaf by gain ratio, for C4.5. A split is admissible if its gain is
-- at least about the average. One row: an attribute's best split, as in rank_by_gain.sql.
WITH measured_splits AS (
  SELECT
    splits.*,
    round(gain / leaves.impurity * 1e10) / 1e10 * leaves.impurity AS rounded_gain,
    -- A threshold is penalized for the number of candidates from which it was selected.
    (gain - choice_bits) / leaves.weight AS row_gain,
    ($leaf_bits - branch_bits - $missing_bits) / leaves.weight AS split_information
  FROM $splits AS splits
  JOIN $leaves AS leaves ON leaves.leaf = splits.leaf
),
valid_splits AS (
  SELECT
    measured_splits.*,
    avg(CASE WHEN attribute NOT IN ($high_cardinality) THEN row_gain END) OVER (PARTITION BY leaf)
      AS average_gain,
    CASE WHEN split_information > 1e-9 THEN row_gain / split_information ELSE 0 END AS gain_ratio
  FROM measured_splits
  WHERE shape = $multiway_shape OR row_gain > 1e-6 OR gain IS NULL
),
flagged_splits AS (
  SELECT
    valid_splits.*,
    CASE WHEN row_gain >= average_gain - 0.001 AND gain_ratio > 1e-6 THEN 1 ELSE 0 END
      AS is_admissible
  FROM valid_splits
)
SELECT
  flagged_splits.*,
  CASE WHEN gain IS NULL THEN 0 ELSE row_number() OVER (
    PARTITION BY leaf
    ORDER BY gain IS NULL, is_admissible DESC, round(gain_ratio * 1e9) DESC, attribute
  ) END AS split_rank
FROM flagged_splits
