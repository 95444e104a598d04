-- Finds the gap between the two sides of each threshold, among the rows that reach its node.
-- `paths` has a row for each leaf and each threshold above it, with the `side` that leads to the leaf.
-- One row: a node, with the highest key on its left and the lowest key on its right.
WITH leaf_ranges AS (SELECT leaf, $ranges FROM $rows AS routed_rows GROUP BY leaf)
SELECT
  node,
  max(CASE WHEN side = 0 THEN $high END) AS left_key,
  min(CASE WHEN side = 1 THEN $low END) AS right_key
FROM leaf_ranges
JOIN $paths AS paths ON paths.leaf = leaf_ranges.leaf
GROUP BY node
