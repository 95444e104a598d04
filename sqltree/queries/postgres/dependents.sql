-- A row is relation $1, or a view or function that reads it directly or through others.
WITH RECURSIVE dependents AS (
  SELECT CAST('pg_class' AS regclass) AS catalog, CAST(CAST($1 AS regclass) AS oid) AS oid
  UNION
  SELECT CAST(CASE WHEN ev_class IS NULL THEN 'pg_proc' ELSE 'pg_class' END AS regclass),
    coalesce(ev_class, objid)
  FROM dependents
  JOIN pg_catalog.pg_depend ON (refclassid, refobjid) = (dependents.catalog, dependents.oid)
  LEFT JOIN pg_catalog.pg_rewrite
    ON (classid, objid) = (CAST('pg_rewrite' AS regclass), pg_rewrite.oid)
  WHERE classid IN (CAST('pg_rewrite' AS regclass), CAST('pg_proc' AS regclass))
)
SELECT nspname, coalesce(relname, proname), coalesce(pg_table_is_visible(pg_class.oid), true)
FROM dependents
LEFT JOIN pg_catalog.pg_class
  ON (dependents.catalog, dependents.oid) = (pg_class.tableoid, pg_class.oid)
LEFT JOIN pg_catalog.pg_proc
  ON (dependents.catalog, dependents.oid) = (pg_proc.tableoid, pg_proc.oid)
JOIN pg_catalog.pg_namespace ON pg_namespace.oid = coalesce(relnamespace, pronamespace)
