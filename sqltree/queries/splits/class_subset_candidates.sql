-- subset_candidates.sql for histograms with one row per cell and class. A subset is reduced to sums
-- like the first cell of a sequence in class_sequences.sql.
-- One row: the subset whose bit mask is `code`. Mask 0 holds all categories and gives the totals.
-- Its right side is empty, so it is never selected.
WITH numbered_cells AS (
  SELECT
    leaf,
    attribute,
    class,
    s_0,
    dense_rank() OVER (PARTITION BY leaf, attribute ORDER BY code) - 1 AS bit_index,
    sum(s_0) OVER (PARTITION BY leaf, attribute, class) AS class_total
  FROM $cells
  WHERE $attribute_filter
),
counted_cells AS (
  SELECT numbered_cells.*, max(bit_index) OVER (PARTITION BY leaf, attribute) + 1 AS category_count
  FROM numbered_cells
),
class_subsets AS (
  SELECT
    leaf,
    attribute,
    mask,
    max(cells.category_count) AS category_count,
    sum(s_0) AS s_0,
    sum(s_0) AS cumulative,
    max(class_total) AS class_total,
    0 AS missing_weight
  FROM counted_cells AS cells
  JOIN $subset_bits AS bits
    ON bits.category_count = cells.category_count AND bits.bit_index = cells.bit_index
  GROUP BY leaf, attribute, mask, class
),
subsets AS (
  SELECT leaves.leaf, attribute, mask, max(category_count) AS category_count, $sum_k AS s_k
  FROM class_subsets
  JOIN $leaves AS leaves ON leaves.leaf = class_subsets.leaf
  GROUP BY leaves.leaf, attribute, mask
)
SELECT
  0 AS sequence_id,
  leaf,
  attribute,
  $subset_shape AS shape,
  0 AS variant,
  mask AS code,
  CAST(NULL AS DOUBLE) AS value,
  mask - $mask_count AS cumulative_weight,
  category_count - 1 AS choice_bits,
  s_k AS left_k,
  sum(CASE WHEN mask = 0 THEN s_k END) OVER (PARTITION BY leaf, attribute) - s_k AS right_k
FROM subsets
