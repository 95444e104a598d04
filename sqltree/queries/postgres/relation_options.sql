-- One row: the WITH clause of relation $1, such as security_invoker, which a replacement resets.
SELECT coalesce('WITH (' || array_to_string(reloptions, ', ') || ')', '')
FROM pg_catalog.pg_class WHERE oid = CAST($1 AS regclass)
