-- Lists the branches of the multiway splits in top_splits.sql.
-- One row: a value of a split, with its class weights.
SELECT cells.leaf, cells.attribute, cells.code, s_k
FROM $top_splits AS splits
JOIN $histograms AS cells ON cells.leaf = splits.leaf AND cells.attribute = splits.attribute
WHERE shape = $multiway_shape AND (split_rank = 1 OR splits.attribute IN ($low_cardinality))
