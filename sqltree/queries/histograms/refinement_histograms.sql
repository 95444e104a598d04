-- Builds histograms in which the bins from `low` to `high` are replaced by their distinct values,
-- so that each of those values is evaluated as a threshold.
-- One row: a cell, which is one value inside such a bin, or a whole bin elsewhere.
WITH refined_rows AS (
  SELECT leaf, attribute, CAST(code AS INT) AS code, $value AS value, $objective_columns
  FROM $rows AS binned_rows
  WHERE code BETWEEN low AND high
)
SELECT leaf, attribute, code, value, $cell_keys, $sum_k AS s_k
FROM refined_rows
GROUP BY leaf, attribute, code, value, $cell_keys
UNION ALL
SELECT cells.leaf, cells.attribute, code, NULL, $cell_keys, s_k
FROM $histograms AS cells
JOIN $bin_ranges AS ranges ON ranges.leaf = cells.leaf AND ranges.attribute = cells.attribute
WHERE code NOT BETWEEN low AND high
