-- Lists the catalog, visible names first. A row is a table or view.
SELECT nspname, relname, CASE WHEN relkind IN ('v', 'f') THEN 'VIEW' ELSE 'TABLE' END AS kind,
  pg_table_is_visible(pg_class.oid) AS is_visible
FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
WHERE relkind IN ('r', 'p', 'm', 'v', 'f') AND NOT pg_is_other_temp_schema(relnamespace)
ORDER BY is_visible DESC, nspname, relname
