-- Ranks the attributes of each leaf by the bits that their best split saves, minus the bits that
-- describe the choice of its threshold or subset.
-- One row: an attribute's best split. Rank 1 is selected; rank 0 marks a NULL gain.
WITH scored_splits AS (
  SELECT
    splits.*,
    -- Rounding makes equal scores tie on every engine.
    round(gain / leaves.impurity * 1e10) / 1e10 * leaves.impurity AS rounded_gain,
    round(
      (
        leaves.sample_fraction * $saved_bits
        - choice_bits + $rebate * least(choice_bits, $discounted_bits)
      ) / leaves.weight * 1e10
    ) AS net_bits
  FROM $splits AS splits
  JOIN $leaves AS leaves ON leaves.leaf = splits.leaf
)
SELECT
  scored_splits.*,
  CASE WHEN net_bits > 0 THEN 1 ELSE 0 END AS is_admissible,
  CASE WHEN gain IS NULL THEN 0 ELSE row_number() OVER (
    PARTITION BY leaf ORDER BY gain IS NULL, net_bits DESC, attribute
  ) END AS split_rank
FROM scored_splits
