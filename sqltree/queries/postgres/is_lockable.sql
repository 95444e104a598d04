-- One row: whether LOCK TABLE and a snapshot keep the tables in $1 and their descendants stable.
-- A foreign partition ignores snapshots, and a materialized view cannot be locked.
WITH RECURSIVE roots AS (
  SELECT CAST(to_regclass(name) AS oid) AS oid FROM unnest(CAST($1 AS text[])) AS name
), descendants AS (
  SELECT oid FROM roots
  UNION
  SELECT inhrelid FROM pg_catalog.pg_inherits JOIN descendants ON inhparent = descendants.oid
)
SELECT bool_and(relkind IN ('r', 'p'))
  AND (SELECT bool_and(has_table_privilege(oid, 'SELECT')) FROM roots)
FROM descendants JOIN pg_catalog.pg_class USING (oid)
