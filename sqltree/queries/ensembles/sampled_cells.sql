-- Draws `max_features` attributes for each leaf, among those that have several codes in it.
-- One row: a histogram cell of a drawn attribute.
WITH varying_attributes AS (
  SELECT leaf, attribute FROM $histograms GROUP BY leaf, attribute HAVING min(code) < max(code)
),
hashed_attributes AS (
  SELECT seeds.leaf, attribute, (CAST(attribute AS BIGINT) * 1000003 + seed) % $prime AS linear_hash
  FROM varying_attributes
  JOIN $seeds AS seeds ON seeds.leaf = varying_attributes.leaf
),
shuffled_attributes AS (
  SELECT
    leaf,
    attribute,
    row_number() OVER (
      PARTITION BY leaf ORDER BY linear_hash * linear_hash % $prime * linear_hash % $prime
    ) AS draw_rank
  FROM hashed_attributes
)
SELECT cells.*
FROM $histograms AS cells
JOIN shuffled_attributes AS drawn ON drawn.leaf = cells.leaf AND drawn.attribute = cells.attribute
WHERE draw_rank <= $max_features
