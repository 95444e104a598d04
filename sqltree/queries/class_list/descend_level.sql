-- Moves each row from its node to a child. Chained once per level, it routes rows through a tree.
-- One row: a row with its new `node`. A row at a leaf stays there. At a categorical split,
-- $value is the branch itself: a bit of the mask `categories` or, for many categories, an
-- element of an array from that index.
SELECT first_child + coalesce(CAST($value > threshold AS INT), missing_branch) AS node, $columns
FROM $rows AS routed_rows
-- Every row matches. With an inner join, DuckDB may build its hash table from the rows.
LEFT JOIN $nodes AS nodes ON nodes.id = routed_rows.node
