-- Counts a numeric column on a fine grid, which replaces sorting its values.
-- One row: a non-empty grid cell, with its weight and its lowest and highest value.
SELECT
  $attribute AS attribute,
  CAST(item AS INT) AS item,
  CAST($weight AS DOUBLE) AS weight,
  min(value) AS low,
  max(value) AS high
FROM (SELECT $cell AS item, $value AS value, $weight_column FROM $rows) AS gridded_rows
GROUP BY item
HAVING min(value) IS NOT NULL
