-- A row is a statement, in order, that gives relation $2 the grants, comment and owner of $1.
WITH old AS (
  SELECT oid, relowner, relacl, relkind FROM pg_catalog.pg_class WHERE oid = CAST($1 AS regclass)
), new AS (
  SELECT CAST(oid AS regclass) AS name, relowner, relacl
  FROM pg_catalog.pg_class WHERE oid = CAST($2 AS regclass)
), roles AS (
  SELECT oid, quote_ident(rolname) AS name FROM pg_catalog.pg_roles UNION ALL SELECT 0, 'PUBLIC'
), grants AS (
  SELECT '' AS column_list, acl.* FROM old, aclexplode(old.relacl) AS acl
  UNION ALL
  SELECT format('(%I)', attname), acl.*
  FROM old, new, pg_catalog.pg_attribute, aclexplode(attacl) AS acl
  WHERE attrelid = old.oid
    AND attname IN (SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = new.name)
), statements AS (
  -- Default privileges may have given the new relation grants that the old one did not have.
  SELECT 1 AS step, format('REVOKE ALL ON %s FROM %s', new.name, roles.name) AS sql
  FROM new, aclexplode(new.relacl) AS acl JOIN roles ON roles.oid = grantee
  WHERE grantee <> new.relowner
  UNION
  SELECT 2, format('ALTER TABLE %s OWNER TO %s', new.name, roles.name)
  FROM new, old JOIN roles ON roles.oid = old.relowner WHERE old.relowner <> new.relowner
  UNION
  SELECT 3, format(
    'GRANT %s %s ON %s TO %s %s', privilege_type, column_list, new.name, roles.name,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END
  )
  FROM old, new, grants JOIN roles ON roles.oid = grantee WHERE grantee <> old.relowner
  UNION
  SELECT 4, format(
    'COMMENT ON %s %s IS %L', CASE old.relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END, new.name,
    obj_description(old.oid, 'pg_class')
  )
  FROM old, new
)
SELECT sql FROM statements ORDER BY step, sql
