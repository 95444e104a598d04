-- One row: the schema in which CREATE would put $1.$2 ($1 may be empty), the kind of the relation
-- that is there now, and the reason, if any, why replacing it would harm something else.
SELECT destination.schema_name,
  CASE relkind
    WHEN 'r' THEN 'TABLE' WHEN 'v' THEN 'VIEW'
  END AS kind,
  CASE
    WHEN relkind = 'p' OR EXISTS (
      SELECT FROM pg_catalog.pg_inherits WHERE pg_class.oid IN (inhrelid, inhparent)
    ) THEN 'shares its rows with another table by partitioning or inheritance'
    WHEN relkind NOT IN ('r', 'v') THEN 'is neither an ordinary table nor a view'
    WHEN relrowsecurity THEN 'has row-level security policies'
  END AS hazard
FROM (SELECT coalesce(nullif(CAST($1 AS text), ''), current_schema()) AS schema_name) AS destination
LEFT JOIN pg_catalog.pg_class ON pg_class.oid = to_regclass(
  quote_ident(destination.schema_name) || '.' || quote_ident(CAST($2 AS text))
)
