-- Pairs histograms that have one row per cell and class with the orderings of their leaf.
-- One row: a histogram row in one ordering, with the `proportion` of that class in its cell.
WITH categorical_cells AS (SELECT * FROM $cells WHERE $attribute_filter),
proportions AS (
  SELECT
    cells.leaf,
    attribute,
    code,
    ordering,
    sum(CASE WHEN class = ordering THEN s_0 ELSE 0 END) / sum(s_0) AS proportion
  FROM categorical_cells AS cells
  JOIN $orderings AS orderings ON orderings.leaf = cells.leaf
  GROUP BY cells.leaf, attribute, code, ordering
)
SELECT cells.*, ordering, proportion
FROM categorical_cells AS cells
JOIN proportions
  ON proportions.leaf = cells.leaf
  AND proportions.attribute = cells.attribute
  AND proportions.code = cells.code
