-- A row is a column of relation $1 that the role may read. With a table-level grant, no rows.
SELECT attname FROM pg_catalog.pg_attribute
WHERE attrelid = CAST($1 AS regclass) AND attnum > 0 AND NOT attisdropped
  AND NOT has_table_privilege(attrelid, 'SELECT')
  AND has_column_privilege(attrelid, attnum, 'SELECT')
ORDER BY attnum
