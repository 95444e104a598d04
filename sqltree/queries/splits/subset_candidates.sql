-- Lists every split `attribute IN subset` of a few categories. The last category is never in the
-- subset, which omits complements.
-- One row, in the columns of prefix_candidates.sql: the subset whose bit mask is `code`.
WITH numbered_cells AS (
  SELECT
    leaf,
    attribute,
    s_k,
    row_number() OVER (PARTITION BY leaf, attribute ORDER BY code) - 1 AS bit_index,
    count(*) OVER (PARTITION BY leaf, attribute) AS category_count,
    sum(s_k) OVER (PARTITION BY leaf, attribute) AS total_k
  FROM $cells
  WHERE $attribute_filter
)
SELECT
  0 AS sequence_id,
  leaf,
  attribute,
  $subset_shape AS shape,
  0 AS variant,
  mask AS code,
  CAST(NULL AS DOUBLE) AS value,
  -- A negative value makes a subset win a tie with a prefix.
  mask - $mask_count AS cumulative_weight,
  max(cells.category_count) - 1 AS choice_bits,
  sum(s_k) AS left_k,
  max(total_k) - sum(s_k) AS right_k
FROM numbered_cells AS cells
JOIN $subset_bits AS bits
  ON bits.category_count = cells.category_count AND bits.bit_index = cells.bit_index
GROUP BY leaf, attribute, mask
