-- Lists the categories of the subset splits in top_splits.sql.
-- One row: a category of a split, and whether it is in the prefix. That is NULL for a split from
-- subset_candidates.sql, whose code is a bit mask.
SELECT
  cells.leaf,
  cells.attribute,
  cells.code,
  $sort_key < value OR ($sort_key = value AND cells.code <= splits.code) AS is_in_prefix
FROM $top_splits AS splits
JOIN $histograms AS cells ON cells.leaf = splits.leaf AND cells.attribute = splits.attribute
WHERE shape <> $threshold_shape AND (split_rank = 1 OR splits.attribute IN ($low_cardinality))
