-- Counts the rows that a level's splits would divide among their branches, by weight.
-- One row: a leaf's rows whose weights have one binary exponent. NULL: rows with a known value.
SELECT leaf, exponent, count(*) AS row_count
FROM (
  SELECT
    lists.leaf,
    CASE WHEN $outcome < 0 THEN CAST(floor(log2(lists.weight * $offset)) AS INT) END AS exponent
  FROM $lists AS lists
  JOIN $splits AS splits ON splits.leaf = lists.leaf
) AS weighted_rows
GROUP BY leaf, exponent
