-- Describes the types whose OIDs are in $1. A row is a type.
SELECT oid, typname, CAST(typcategory AS text) FROM pg_catalog.pg_type
WHERE oid = ANY(CAST($1 AS oid[]))
