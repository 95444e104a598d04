-- Selects the active rows that inactive_rows.sql did not take.
-- One row: a row at a split.
SELECT lists.*
FROM $active_rows AS lists
LEFT JOIN $finished_partitions AS finished ON finished.leaf = lists.leaf
WHERE finished.leaf IS NULL
