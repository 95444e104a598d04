-- Completes a level's histograms when the largest child of each split was not scanned. That child
-- keeps its parent's leaf id, and its cells are the parent's minus those of its siblings.
-- One row: a cell of an open leaf, as in class_histograms.sql.
WITH scanned_cells AS (
  SELECT cells.*, leaves.largest_sibling, leaves.is_open
  FROM $scanned_cells AS cells
  JOIN $leaves AS leaves ON leaves.leaf = cells.leaf
),
subtracted_cells AS (
  SELECT parents.leaf, $parent_keys, parents.s_k - coalesce(siblings.s_k, 0) AS s_k
  FROM $histograms AS parents
  JOIN $leaves AS leaves ON leaves.leaf = parents.leaf
  LEFT JOIN $sibling_cells AS siblings
    ON siblings.largest_sibling = parents.leaf AND $is_same_cell
)
SELECT leaf, $keys, s_k FROM scanned_cells WHERE is_open = 1
UNION ALL
SELECT leaf, $keys, s_k FROM subtracted_cells WHERE $rows > 0
