-- Moves the active rows one level down the grown tree.
-- One row: a row that moved to a child, or that has reached a leaf and is not yet deactivated.
SELECT * FROM $moved_rows AS moved_rows
UNION ALL
SELECT * FROM $active_rows WHERE leaf IN (SELECT leaf FROM $finished_partitions)
