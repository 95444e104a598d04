-- Scores the binary candidate splits, and selects the best one of each attribute in each leaf.
-- One row: that split. Ties go to the selector's tie breakers, and then to the lowest threshold.
-- A NULL gain means that no bin edge leaves enough rows on both sides. `code` is then the bin that
-- may contain a valid threshold.
WITH sized_candidates AS (SELECT candidates.*, $side_sizes FROM $candidates AS candidates),
scored_candidates AS (
  SELECT sized_candidates.*, CASE WHEN right_rows >= $min_rows THEN $gain END AS gain
  FROM sized_candidates
  WHERE left_rows >= $min_rows
),
ranked_candidates AS (
  SELECT
    leaf,
    attribute,
    shape,
    variant,
    code,
    value,
    gain,
    choice_bits,
    $branch_bits AS branch_bits,
    left_k,
    right_k,
    -- The arithmetic rounds the gain to 30 bits (Veltkamp's split), so that equal gains tie.
    -- With the keys in one row value, DuckDB keeps a running maximum and does not sort.
    row_number() OVER (
      PARTITION BY leaf, attribute
      ORDER BY (
        coalesce(gain - gain * 8388609 + gain * 8388609, -1),
        $tie_breakers,
        -cumulative_weight,
        -variant
      ) DESC
    ) AS candidate_rank
  FROM scored_candidates
)
SELECT
  best.leaf,
  best.attribute,
  shape,
  variant,
  code,
  value,
  gain,
  CAST($choice_bits AS DOUBLE) AS choice_bits,
  branch_bits,
  left_k,
  right_k
FROM ranked_candidates AS best
WHERE candidate_rank = 1
