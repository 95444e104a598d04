-- Builds the class histograms of every attribute in every leaf.
-- One row: a cell, which is one code of one attribute in one leaf. Missing values have code -1.
-- s_k is the weight of class k. For a numeric target the sums are of 1, y and y squared.
-- With many classes, a cell has one row per class, whose weight is s_0.
SELECT leaf, attribute, coalesce(CAST(item AS INT), -1) AS code, $cell_keys, $sum_k AS s_k
FROM $aggregates
GROUP BY leaf, attribute, item, $cell_keys
