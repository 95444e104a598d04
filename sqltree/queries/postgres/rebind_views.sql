-- A row is a statement that redefines a view which reads relation $1 directly. Run later, it binds
-- the view to whichever relation then has that name.
SELECT DISTINCT format(
  'CREATE OR REPLACE VIEW %s %s AS %s',
  CAST(ev_class AS regclass),
  'WITH (' || array_to_string(reloptions, ', ') || ')',
  pg_get_viewdef(ev_class)
)
FROM pg_catalog.pg_depend
JOIN pg_catalog.pg_rewrite ON (classid, objid) = (pg_rewrite.tableoid, pg_rewrite.oid)
JOIN pg_catalog.pg_class ON pg_class.oid = ev_class
WHERE (refclassid, refobjid) = (pg_class.tableoid, CAST($1 AS regclass))
  AND ev_class <> refobjid AND relkind = 'v'
