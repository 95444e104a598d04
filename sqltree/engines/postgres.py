"""PostgreSQL, through psycopg 3. A fit needs only the SELECT and TEMP privileges."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from decimal import Decimal
from typing import Any, Self, override

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlglot import exp

from sqltree.engines.base import CatalogEntry, Engine, RelationKind, Row, generate_unique_name
from sqltree.errors import DatabaseError, InputError
from sqltree.model.schema import Column, DataType, fold_case
from sqltree.queries.dialects import get_training_dialect
from sqltree.queries.expressions import build_select
from sqltree.queries.literals import quote_column, quote_identifier, quote_table
from sqltree.queries.statement import Statement, find_referenced_names
from sqltree.queries.template import read_template

_DATA_TYPES = {
    **dict.fromkeys(("int2", "int4", "int8"), DataType.INTEGER),
    "float4": DataType.FLOAT32,
    "float8": DataType.FLOAT64,
    "numeric": DataType.DECIMAL,
    "date": DataType.DATE,
    "time": DataType.TIME,
    "timetz": DataType.TIME_TZ,
    "timestamp": DataType.TIMESTAMP,
    "timestamptz": DataType.TIMESTAMP_TZ,
    "interval": DataType.INTERVAL,
    "bool": DataType.BOOLEAN,
    "uuid": DataType.UUID,
}
_TEXT_CATEGORIES = "SEI"  # Strings, enums and network addresses.
_MAX_DECIMAL_DIGITS = 38
_NUMERIC_OID = psycopg.postgres.types["numeric"].oid

_MIN_WORK_MEM_KB = 128 * 1024
_MIN_ANALYZED_ROWS = 1_000
_TRANSACTION_SETTINGS = {
    # The driver returns bytes from a SQL_ASCII database otherwise.
    "client_encoding": "UTF8",
    # Compiling a statement takes longer than running most of ours.
    "jit": "off",
    # Row estimates are wrong after a few CTEs, and these joins are then arbitrarily slow.
    "enable_nestloop": "off",
    "enable_mergejoin": "off",
    # ANALYZE then samples 3,000 rows.
    "default_statistics_target": "10",
    # Doubles are sent with all their digits.
    "extra_float_digits": "3",
    "client_min_messages": "warning",
}


class PostgresEngine(Engine):
    """Wraps a psycopg connection. `open` creates one.

    Every statement runs in a transaction or savepoint, with settings that are local to it.

    Args:
        connection: The connection, with or without autocommit.
        owned: Whether sqltree opened the connection.
    """

    dialect = get_training_dialect("postgres")
    grouping_sets_from = 30_000
    computes_leaves = True

    def __init__(self, connection: psycopg.Connection[Any], *, owned: bool) -> None:
        if connection.closed:
            raise DatabaseError("The connection to PostgreSQL is closed.")
        database = connection.pgconn.db.decode(errors="replace")
        super().__init__(connection, f"the PostgreSQL database {database!r}", owned=owned)
        self._settings = _TRANSACTION_SETTINGS
        self._transaction_depth = 0
        self._is_stable: bool | None = None  # None outside `open_snapshot`.

    @classmethod
    def open(cls, address: str) -> Self:
        """Connect to a server.

        Args:
            address: A `postgresql://` URL, or libpq's keywords.
        """
        if not _is_valid_address(address):
            raise InputError(
                "The PostgreSQL address is malformed. Write postgresql://user:password@host:port/"
                "database, and percent-encode any of / ? % or the at sign inside a part."
            )
        try:
            return cls(psycopg.connect(address, autocommit=True), owned=True)
        except psycopg.Error as error:
            cause = _get_first_line(error)
        # Raised outside the handler: the driver's error holds the connection and its password.
        raise DatabaseError(f"Cannot connect to PostgreSQL: {cause}")

    @override
    def _start_job(self, cleanup: ExitStack) -> None:
        self._settings = _TRANSACTION_SETTINGS
        query = "SELECT CAST(setting AS int) FROM pg_catalog.pg_settings WHERE name = 'work_mem'"
        [(work_mem,)] = self._execute(Statement(query))
        self._settings = self._settings | {"work_mem": str(max(work_mem, _MIN_WORK_MEM_KB))}

    @override
    def _execute(self, sql: Statement) -> list[Row]:
        with self._open_cursor(sql) as cursor:
            return _fetch_rows(cursor)

    def _read_catalog(self, template: str, *parameters: object) -> list[Row]:
        sql = self._trace_statement(Statement(read_template(f"postgres/{template}")))
        with self._open_cursor(sql, *parameters) as cursor:
            return cursor.fetchall()

    @contextmanager
    def _open_cursor(self, sql: str, *parameters: object) -> Iterator[psycopg.RawCursor[Row]]:
        with self._open_transaction(), self._execute_directly(sql, *parameters) as cursor:
            yield cursor

    def _execute_directly(self, sql: str, *parameters: object) -> psycopg.RawCursor[Row]:
        cursor = psycopg.RawCursor(self.connection, row_factory=tuple_row)
        return cursor.execute(sql, parameters or None, prepare=False)

    def _is_idle(self) -> bool:
        return self.connection.info.transaction_status is TransactionStatus.IDLE

    @override
    def _open_transaction(self) -> AbstractContextManager[None]:
        return self._begin_transaction("READ COMMITTED")

    @contextmanager
    def _begin_transaction(self, isolation: str) -> Iterator[None]:
        """Begin a transaction at this level, or a savepoint if a transaction is open."""
        with self._lock, self._translate_errors():
            if self.connection.info.transaction_status is TransactionStatus.INERROR:
                raise DatabaseError("The connection's transaction has failed. Roll it back first.")
            was_idle, previous = self._is_idle(), {}
            with self.connection.transaction():
                if was_idle:
                    self._execute_directly(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
                elif not self._transaction_depth:
                    previous = self._read_settings()
                if not self._transaction_depth:
                    self._set_locally(self._settings)
                self._transaction_depth += 1
                try:
                    yield
                finally:
                    self._transaction_depth -= 1
                # SET LOCAL outlasts a savepoint that is released. A rollback undoes it.
                if previous:
                    self._set_locally(previous)

    def _read_settings(self) -> dict[str, str]:
        calls = ", ".join(f"pg_catalog.current_setting('{name}')" for name in self._settings)
        [values] = self._execute_directly(f"SELECT {calls}").fetchall()
        texts = (each.decode() if isinstance(each, bytes) else each for each in values)
        return dict(zip(self._settings, texts, strict=True))

    def _set_locally(self, settings: Mapping[str, str]) -> None:
        # Unlike SELECT set_config(...), SET does not take the transaction's snapshot.
        statements = (f"SET LOCAL {name} = '{value}'" for name, value in settings.items())
        self._execute_directly("; ".join(statements))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.ReadOnlySqlTransaction as error:
            raise DatabaseError(
                f"PostgreSQL is read-only here ({_get_first_line(error)}). To write temporary "
                "tables or results, use a read-write transaction on a primary server."
            ) from error
        # The driver raises NotImplementedError for a DateStyle that it cannot parse.
        except (psycopg.Error, UnicodeError, NotImplementedError) as error:
            prefix = "The connection to PostgreSQL was lost: " if self.connection.closed else ""
            raise DatabaseError(prefix + _get_first_line(error)) from error

    @override
    @contextmanager
    def open_snapshot(self, rows: exp.Expr | None = None) -> Iterator[None]:
        # TRUNCATE ignores snapshots: a table that is reloaded after the snapshot is taken, but
        # before it is locked, reads as empty. Therefore the locks come first.
        with self.open_job():
            tables = [self.dialect.render(each) for each in _find_catalog_tables(rows)]
            is_lockable = bool(tables) and self._read_catalog("is_lockable", tables) == [(True,)]
            isolation = "REPEATABLE READ" if is_lockable else "READ COMMITTED"
            with self._begin_transaction(isolation):
                if is_lockable:
                    self.run(Statement(f"LOCK TABLE {', '.join(tables)} IN ACCESS SHARE MODE"))
                # The caller's own transaction keeps its level.
                [(level,)] = self.run(Statement("SHOW transaction_isolation"))
                self._is_stable = is_lockable and level in ("repeatable read", "serializable")
                try:
                    yield
                finally:
                    self._is_stable = None

    def _lock_by_planning(self, query: Statement) -> None:
        """Lock what a query reads. CREATE TABLE AS locks partitions only after its snapshot."""
        self._execute(Statement(f"EXPLAIN {query}"))

    @override
    def is_snapshot_stable(self) -> bool:
        return bool(self._is_stable)

    def _list_entries(self) -> list[CatalogEntry]:
        return [CatalogEntry(row[:2], *row[2:]) for row in self._read_catalog("relations")]

    @override
    def find_table(self, name: str) -> tuple[exp.Expr, bool]:
        entry = self._find_entry(name, self._list_entries())
        table = quote_table(*entry.parts)
        # With column-level grants, the source is the columns that the role may read.
        if granted := self._read_catalog("granted_columns", self.dialect.render(table)):
            return build_select([quote_column(column) for (column,) in granted], table), False
        return table, entry.kind == "TABLE"

    @override
    def list_tables(self) -> list[str]:
        return sorted(".".join(each.parts[each.is_visible :]) for each in self._list_entries())

    @override
    def get_columns(self, rows: exp.Expr) -> tuple[Column, ...]:
        query = self.dialect.render(build_select([exp.Star()], rows).limit(0, copy=False))
        with self._open_cursor(query) as cursor:
            fields = cursor.description or []
            types = self._read_catalog("types", [field.type_code for field in fields])
        kinds = {
            oid: DataType.TEXT if category in _TEXT_CATEGORIES else _DATA_TYPES.get(name)
            for oid, name, category in types
        }
        return tuple(_convert_column(field, kinds[field.type_code]) for field in fields)

    @override
    def write_temporary(self, table: exp.Table, query: Statement) -> int:
        # The query may read the table that it replaces.
        create = Statement(f"CREATE TEMP TABLE {table.name}_next AS {query}")
        with self.open_job(), self._open_transaction():
            if self._is_stable is False:
                self._lock_by_planning(query)
            cursor = self._execute_directly(self._trace_statement(create))
            statements = [
                f"DROP TABLE IF EXISTS pg_temp.{table.name} CASCADE",
                f"ALTER TABLE pg_temp.{table.name}_next RENAME TO {table.name}",
            ]
            if cursor.rowcount >= _MIN_ANALYZED_ROWS:
                statements.append(f"ANALYZE pg_temp.{table.name}")
            self._execute_directly(self._trace_statement(Statement("; ".join(statements))))
            return cursor.rowcount

    @override
    def drop_temporary(self, table: exp.Table, kind: RelationKind = "TABLE") -> None:
        # The server drops the temporary objects of a lost connection.
        if not self.connection.closed:
            self.run(Statement(f"DROP {kind} IF EXISTS pg_temp.{table.name} CASCADE"))

    @override
    def _resolve_destination(self, name: exp.Table) -> tuple[exp.Table, RelationKind | None]:
        [(schema, kind, hazard)] = self._read_catalog("destination", name.db, name.name)
        if schema is None:
            raise InputError(f"No schema on the search_path exists. Write schema.{name.name}.")
        if hazard:
            raise InputError(f"{name.name!r} {hazard}, so it is never replaced. Use another name.")
        return quote_table(*filter(None, (name.catalog, schema, name.name))), kind

    @override
    def _reads_relation(self, rows: exp.Expr, relation: exp.Table) -> bool:
        names = {
            tuple(map(fold_case, parts[-2:]))
            for parts in find_referenced_names(self._render_select_all(rows), "postgres")
        }
        dependents = self._read_catalog("dependents", self.dialect.render(relation))
        return any(
            (fold_case(schema), fold_case(name)) in names
            or (is_visible and (fold_case(name),) in names)
            for schema, name, is_visible in dependents
        )

    @override
    def _create_relation(
        self, kind: RelationKind, name: exp.Table, query: exp.Expr, *, replace: bool
    ) -> None:
        target, rows = self.dialect.render(name), self.dialect.render(query)
        if kind == "TABLE":
            self._lock_by_planning(rows)
        if not replace:
            self.run(Statement(f"CREATE {kind} {target} AS {rows}"))
            return
        [(options,)] = self._read_catalog("relation_options", target)
        if kind == "VIEW":
            try:
                self.run(Statement(f"CREATE OR REPLACE VIEW {target} {options} AS {rows}"))
            except DatabaseError as error:
                # OR REPLACE can only append columns.
                if not isinstance(error.__cause__, psycopg.errors.InvalidTableDefinition):
                    raise
            else:
                return
        self._swap_relation(kind, name, f"{options} AS {rows}")

    def _swap_relation(self, kind: RelationKind, name: exp.Table, definition: str) -> None:
        """Replace a relation with a new one that has its owner, grants and dependent views."""
        retired, staged = (quote_table(name.db, generate_unique_name()) for _ in range(2))
        target, old, new = map(self.dialect.render, (name, retired, staged))
        rebindings = self._read_catalog("rebind_views", target)
        # While no relation has the name, a function that reads it by name fails.
        self.run(Statement(f"ALTER {kind} {target} RENAME TO {retired.name}"))
        try:
            self.run(Statement(f"CREATE {kind} {new} {definition}"))
        except DatabaseError as error:
            if isinstance(error.__cause__, psycopg.errors.UndefinedTable):
                raise self._build_own_input_error(name) from error
            raise
        self.run(
            Statement(
                f"ALTER {kind} {new} RENAME TO {self.dialect.render(quote_identifier(name.name))}"
            )
        )
        try:
            for (sql,) in (*self._read_catalog("copy_privileges", old, target), *rebindings):
                self.run(Statement(sql))
            self.run(Statement(f"DROP {kind} {old}"))
        except DatabaseError as error:
            raise DatabaseError(
                f"{name.name!r} was not replaced, because its grants or dependent objects cannot "
                f"be kept: {error}"
            ) from error

    @override
    def _close_connection(self) -> None:
        self.connection.close()


def _find_catalog_tables(rows: exp.Expr | None) -> list[exp.Table]:
    """Return the tables from `find_table` in `rows`. A user's SQL is opaque, and gives none."""
    tables = rows.find_all(exp.Table) if rows else ()
    return [quote_table(*(part.name for part in table.parts)) for table in tables if table.db]


def _fetch_rows(cursor: psycopg.RawCursor[Row]) -> list[Row]:
    """Fetch all rows, with each `numeric` of no declared precision as an int or a float."""
    if not cursor.description:
        return []
    rows = cursor.fetchall()
    unbounded = [
        each.type_code == _NUMERIC_OID and not each.precision for each in cursor.description
    ]
    if not any(unbounded):
        return rows
    return [tuple(map(_convert_numeric, row, unbounded, strict=True)) for row in rows]


def _convert_numeric(value: Any, is_unbounded: bool) -> Any:
    if not (is_unbounded and isinstance(value, Decimal)):
        return value
    # Sums of integers arrive as `numeric`, and must stay exact.
    return int(value) if value.as_tuple().exponent == 0 else float(value)


def _convert_column(field: psycopg.Column, kind: DataType | None) -> Column:
    if kind is not DataType.DECIMAL:
        return Column(field.name, kind or DataType.UNSUPPORTED)
    precision, scale = field.precision, field.scale or 0
    if precision and 0 <= scale <= precision <= _MAX_DECIMAL_DIGITS:
        return Column(field.name, kind, precision, scale)
    # No other engine has a decimal type that could hold it.
    return Column(field.name, DataType.FLOAT64)


def _is_valid_address(address: str) -> bool:
    """Reject what libpq would misread, since its errors would then quote part of the password."""
    if re.match(r"postgresql://[^@/?]*[@/?].*@", address, re.DOTALL):
        return False
    try:
        parts = psycopg.conninfo.conninfo_to_dict(address)
    except psycopg.Error, UnicodeError:
        return False
    # With no host after it, a password is parsed as the port.
    return bool(re.fullmatch(r"[\d,]*", str(parts.get("port", ""))))


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
