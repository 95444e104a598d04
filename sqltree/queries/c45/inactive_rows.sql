-- Adds the active rows that have reached a leaf to the inactive rows, and removes the rows of
-- discarded subtrees. One row: a row at a leaf.
SELECT lists.*
FROM $inactive_rows AS lists
LEFT JOIN $dropped_partitions AS dropped ON dropped.leaf = lists.leaf
WHERE dropped.leaf IS NULL
UNION ALL
SELECT * FROM $active_rows WHERE leaf IN (SELECT leaf FROM $finished_partitions)
