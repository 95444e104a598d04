"""The embedded engine, which also runs every job on a file or a frame."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, override

import duckdb
from sqlglot import exp
lazy import pandas as pd

from sqltree.atomic_write import defer_interrupts
from sqltree.engines.base import (
    NAME_PREFIX,
    CatalogEntry,
    Engine,
    RelationKind,
    Row,
    generate_unique_name,
)
from sqltree.engines.duckdb_session import (
    PrivateCopy,
    SessionSettings,
    has_open_transaction,
    open_connection,
    translate_errors,
)
from sqltree.errors import DatabaseError, InputError, NotFoundError
from sqltree.model.schema import Column, DataType, fold_case
from sqltree.queries.dialects import get_training_dialect
from sqltree.queries.literals import build_string, embed_sql, quote_table
from sqltree.queries.statement import (
    QualifiedName,
    Statement,
    find_referenced_names,
    get_name_parts,
)

_INTEGER_TYPES = ("tinyint", "smallint", "integer", "bigint", "hugeint")
_DATA_TYPES = {
    **{f"{sign}{name}": DataType.INTEGER for name in _INTEGER_TYPES for sign in ("", "u")},
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms"), DataType.TIMESTAMP),
    **dict.fromkeys(("varchar", "enum"), DataType.TEXT),
    "float": DataType.FLOAT32,
    "double": DataType.FLOAT64,
    "decimal": DataType.DECIMAL,
    "date": DataType.DATE,
    "time": DataType.TIME,
    "time_ns": DataType.TIME_NS,
    "time with time zone": DataType.TIME_TZ,
    "timestamp_ns": DataType.TIMESTAMP_NS,
    "timestamp with time zone": DataType.TIMESTAMP_TZ,
    "interval": DataType.INTERVAL,
    "boolean": DataType.BOOLEAN,
    "uuid": DataType.UUID,
}

# Sorted in Python: a sort can run out of memory, which would abort the caller's transaction.
_CATALOG_QUERY = Statement(
    """SELECT table_catalog <> 'temp', table_catalog <> current_database(),
  table_schema <> current_schema(), table_catalog, table_schema, table_name,
  if(table_type = 'VIEW', 'VIEW', 'TABLE'), in_search_path(table_catalog, table_schema)
FROM information_schema.tables"""
)
_DEFINITIONS_QUERY = Statement(
    """SELECT view_name, sql FROM duckdb_views() WHERE NOT internal
UNION ALL
SELECT function_name, macro_definition FROM duckdb_functions()
WHERE NOT internal AND macro_definition IS NOT NULL"""
)
_MEMORY_USAGE_QUERY = Statement(
    """SELECT sum(memory_usage_bytes), sum(memory_usage_bytes) FILTER (tag = 'BASE_TABLE'),
  (FROM duckdb_connection_count())
FROM duckdb_memory()"""
)

# Results line up with their input by position, and Parquet statistics must not hide a NaN.
_JOB_SETTINGS = {"preserve_insertion_order": "true", "parquet_can_have_nan": "true"}
_ORDER_SETTINGS = {"default_order": "ASCENDING", "default_null_order": "NULLS_LAST"}
_OPEN_TRANSACTION = "The connection has an open transaction, which a failed statement would abort."

_PARSED_STATEMENT_CACHE_SIZE = 32
_RETAINED_PAGE_BYTES = 32 * 2**20
_CELLS_PER_PARTITION = 40_000
_MAX_PARTITIONS = 8


class DuckDBEngine(Engine):
    """Wraps a DuckDB connection. `open` creates one.

    Args:
        connection: The connection.
        name: The database's display name.
        owned: Whether sqltree opened the connection.
    """

    dialect = get_training_dialect("duckdb")
    updates_in_place = True
    grouping_sets_from = 8_000
    stores_models = True

    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str, *, owned: bool) -> None:
        super().__init__(connection, name, owned=owned)
        self._finalizer: Callable[[], object] = connection.close
        self._evicts_pages = False
        self._in_own_transaction = False
        self._private_copy: PrivateCopy | None = None

    @classmethod
    def open(
        cls,
        path: str = ":memory:",
        *,
        read_only: bool = True,
        memory_limit: str | None = None,
        threads: int | None = None,
        temp_directory: str | Path | None = None,
    ) -> Self:
        """Open a connection, which closes when the engine is garbage collected.

        Args:
            path: A database file, or ":memory:".
            read_only: Whether to open a file read-only.
            memory_limit: DuckDB's `memory_limit`, such as "2GB".
            threads: DuckDB's thread count.
            temp_directory: The parent of the private spill directory.
        """
        engine, is_file = cls.__new__(cls), path != ":memory:"
        connection, finalizer = open_connection(
            engine,
            path,
            temp_directory,
            read_only=read_only and is_file,
            memory_limit=memory_limit,
            threads=threads,
        )
        cls.__init__(engine, connection, path, owned=True)
        engine._finalizer, engine._evicts_pages = finalizer, is_file and memory_limit is None
        return engine

    @classmethod
    def from_relation(cls, relation: duckdb.DuckDBPyRelation) -> Self:
        """Borrow the connection on which a relation is defined.

        Args:
            relation: A lazy DuckDB relation.
        """
        # DuckDB has no public accessor for it.
        return cls(relation._con, "the database", owned=False)

    @contextmanager
    def register_data(self, data: object) -> Iterator[exp.Table]:
        """Yield a temporary view of in-memory data.

        Args:
            data: A frame, an Arrow table or a relation of this connection.
        """
        name = generate_unique_name()
        with self._lock, translate_errors(self.name):
            self._check_no_transaction("to read a relation")
            self.connection.register(name, data)
        try:
            yield quote_table(name)
        finally:
            # A closed connection has dropped the view already.
            with self._lock, defer_interrupts(), suppress(duckdb.ConnectionException):
                self.connection.unregister(name)

    @override
    def _start_job(self, cleanup: ExitStack) -> None:
        if not self._owned:
            self._private_copy = self._open_private_copy()
        if self._private_copy:
            cleanup.callback(setattr, self, "_private_copy", None)
            cleanup.callback(self._private_copy.close)
        connection = (self._private_copy or self).connection
        self._settings = SessionSettings(connection, self.name)
        # Each level repeats its statements, and parsing is a sixth of a small one's time.
        self._parse = lru_cache(_PARSED_STATEMENT_CACHE_SIZE)(connection.extract_statements)
        cleanup.callback(self._settings.restore)
        if not self._owned:
            self._settings.change(_JOB_SETTINGS)

    def _open_private_copy(self) -> PrivateCopy | None:
        """Return a database to work on if the caller's connection is unsafe for a job."""
        settings = SessionSettings(self.connection, self.name)
        required = _ORDER_SETTINGS | {"preserve_insertion_order": "true"}
        if in_transaction := self._has_callers_transaction():
            refusal = f"{_OPEN_TRANSACTION} Commit first to use anything but plain tables."
        elif settings.is_locked and any(settings[name] != required[name] for name in required):
            refusal = "With the order settings locked, a job can use only tables and views."
        else:
            return None
        with translate_errors(self.name):
            return PrivateCopy(settings, refusal, copies_views=not in_transaction)

    def _has_callers_transaction(self) -> bool:
        with translate_errors(self.name):
            is_foreign = not (self._owned or self._in_own_transaction)
            return is_foreign and has_open_transaction(self.connection)

    def _check_no_transaction(self, purpose: str) -> None:
        if self._has_callers_transaction():
            raise InputError(f"{_OPEN_TRANSACTION} Commit first {purpose}.")

    def _use_connection[T](
        self, sql: Statement, action: Callable[[duckdb.DuckDBPyConnection], T]
    ) -> T:
        with self._lock, translate_errors(self.name):
            if self._private_copy:
                return self._private_copy.run(sql, action)
            return action(self.connection)

    def _fetch[T](self, sql: Statement, fetch: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
        def execute_statement(connection: duckdb.DuckDBPyConnection) -> T:
            *preceding, last = self._parse(sql)
            for statement in preceding:
                connection.execute(statement).fetchall()
            return fetch(connection.execute(last))

        return self._use_connection(sql, execute_statement)

    @override
    def _execute(self, sql: Statement) -> list[Row]:
        return self._fetch(sql, duckdb.DuckDBPyConnection.fetchall)

    def _read_catalog(self, sql: str) -> list[Row]:
        """Run a query that cannot fail on the real connection, even if the job is on a copy."""
        with self._lock, defer_interrupts(), translate_errors(self.name):
            rows: list[Row] = self.connection.execute(
                self._trace_statement(Statement(sql))
            ).fetchall()
            return rows

    @override
    def fetch_frame(self, query: exp.Expr) -> pd.DataFrame:
        def fetch_rows(result: duckdb.DuckDBPyConnection) -> pd.DataFrame:
            names, types, *_ = zip(*result.description, strict=True)
            # DuckDB cannot convert a time with a zone to pandas.
            if any(_DATA_TYPES.get(type_.id) is DataType.TIME_TZ for type_ in types):
                return pd.DataFrame(result.fetchall(), columns=list(names))
            return result.df()

        with self.open_job():
            return self._fetch(self._trace_statement(query), fetch_rows)

    @override
    @contextmanager
    def open_snapshot(self, rows: exp.Expr | None = None) -> Iterator[None]:
        with self.open_job(), nullcontext() if self._private_copy else self._open_transaction():
            yield

    @override
    def is_snapshot_stable(self) -> bool:
        return True

    @override
    def _open_transaction(self) -> AbstractContextManager[None]:
        return nullcontext() if self._in_own_transaction else self._begin_transaction()

    @contextmanager
    def _begin_transaction(self) -> Iterator[None]:
        # A write needs none of the locked settings for which a job may be on a private copy.
        private_copy, self._private_copy = self._private_copy, None
        try:
            self._in_own_transaction = True
            self.run(Statement("BEGIN"))
            yield
            self.run(Statement("COMMIT"))
        except BaseException:
            # No transaction is open if BEGIN or COMMIT was the statement that failed.
            with defer_interrupts(), suppress(DatabaseError):
                self._execute(Statement("ROLLBACK"))
            raise
        finally:
            self._in_own_transaction, self._private_copy = False, private_copy

    @override
    def expect_rows(self, rows: int) -> None:
        if not self._job_cleanup:
            return
        # Narrow keys are grouped in arrays, which is faster than hashing but not counted against
        # the memory limit. A thread fills up to 12 arrays at 9 bytes a slot, and together they
        # get a quarter of the limit. Every slot is initialized, so slots never outnumber rows.
        thread_count, memory_bytes = self._settings.resources
        slot_count = min(rows, memory_bytes // (4 * 12 * 9 * thread_count))
        key_bits = max(min(slot_count.bit_length() - 1, 22), 14)
        # The order settings change only now, after the user's query has run under their own.
        self._settings.change({"perfect_ht_threshold": str(key_bits), **_ORDER_SETTINGS})

    @override
    def get_partition_count(self, cells: int) -> int:
        thread_count, _ = self._settings.resources
        return max(min(cells // _CELLS_PER_PARTITION, thread_count, _MAX_PARTITIONS), 1)

    @override
    def release_source(self) -> None:
        if not self._evicts_pages:
            return
        [(used, cached, connection_count)] = self._execute(_MEMORY_USAGE_QUERY)
        if cached < 2 * _RETAINED_PAGE_BYTES or connection_count > 1:
            return
        # To get under a lower limit, DuckDB first evicts the pages that it can read again.
        limit = used - cached + _RETAINED_PAGE_BYTES
        with defer_interrupts():
            try:
                self._execute(Statement(f"SET memory_limit = '{limit}B'"))
            finally:
                self._execute(Statement("RESET memory_limit"))

    def _list_entries(self) -> list[CatalogEntry]:
        rows = sorted(self._read_catalog(_CATALOG_QUERY))
        return [CatalogEntry(row[3:6], *row[6:]) for row in rows]

    @override
    def find_table(self, name: str) -> tuple[exp.Expr, bool]:
        # DuckDB itself could resolve an unknown name to a file or a Python variable.
        entry = self._find_entry(name, self._list_entries())
        return quote_table(*entry.parts), entry.kind == "TABLE"

    @override
    def list_tables(self) -> list[str]:
        entries = self._list_entries()
        return sorted(".".join(each.parts[2 if each.is_visible else 1 :]) for each in entries)

    @override
    def parse_query(self, sql: str) -> exp.Subquery:
        with self._lock, translate_errors(self.name):
            statements = self.connection.extract_statements(sql)
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            raise InputError("A query must be one SELECT statement.")
        return exp.Subquery(this=embed_sql(statements[0].query.strip().rstrip(";")))

    @override
    def get_columns(self, rows: exp.Expr) -> tuple[Column, ...]:
        sql = self._render_select_all(rows)

        def bind_query(connection: duckdb.DuckDBPyConnection) -> tuple[Column, ...]:
            # Unlike `execute`, a lazy relation leaves a transaction open when binding fails.
            relation = connection.sql(sql)
            return tuple(map(_convert_column, relation.columns, relation.types, strict=True))

        return self._use_connection(sql, bind_query)

    @override
    def find_input_paths(self, rows: exp.Expr) -> list[str]:
        return [self.name, *map(".".join, self._find_dependencies(rows))]

    def _find_dependencies(self, rows: exp.Expr) -> set[QualifiedName]:
        """Return the names that `rows` reads, directly or through views and macros."""
        sql, entries = self._render_select_all(rows), self._list_entries()
        names = set()
        for parts in find_referenced_names(sql, "duckdb"):
            try:
                names.add(self._find_entry(".".join(parts), entries).parts)
            except NotFoundError:
                names.add(parts)
        definitions, expanded = self._read_catalog(_DEFINITIONS_QUERY), set[str]()
        while pending := {fold_case(parts[-1]) for parts in names} - expanded:
            expanded |= pending
            for name, definition in definitions:
                if fold_case(name) in pending:
                    names |= find_referenced_names(definition, "duckdb")
        return names

    @override
    def _reads_relation(self, rows: exp.Expr, relation: exp.Table) -> bool:
        qualified = [fold_case(part) for part in get_name_parts(relation)]
        # Only the plan has the names that are computed, as in query('FROM ' || 't').
        explain = Statement(f"EXPLAIN (FORMAT json) {self._render_select_all(rows)}")
        scanned = {
            fold_case(json.loads(name)).replace('"', "")
            for _, plan in self.run(explain)
            for name in re.findall(r'"Table": ("(?:[^"\\]|\\.)*")', plan)
        }
        if ".".join(qualified).replace('"', "") in scanned:
            return True
        for parts in self._find_dependencies(rows):
            folded = [fold_case(part) for part in parts]
            if folded[-1] == qualified[-1] and set(folded) <= set(qualified):
                return True
        return False

    @override
    def check_writable(self) -> None:
        with self._lock:
            self._check_no_transaction("to write to the database")
            query = "SELECT database_name = current_database() AND readonly FROM duckdb_databases()"
            self.refuses_writes = (True,) in self._read_catalog(query)
        super().check_writable()

    @override
    def _resolve_destination(self, name: exp.Table) -> tuple[exp.Table, RelationKind | None]:
        [(catalog, schema)] = self._read_catalog("SELECT current_database(), current_schema()")
        parts = get_name_parts(name)
        if len(parts) == 1:
            parts = (catalog, schema, *parts)
        elif len(parts) == 2:
            catalogs = self._read_catalog("SELECT database_name FROM duckdb_databases()")
            is_catalog = fold_case(name.db) in {fold_case(each) for (each,) in catalogs}
            parts = (name.db, "main", name.name) if is_catalog else (catalog, *parts)
        kinds = {tuple(map(fold_case, each.parts)): each.kind for each in self._list_entries()}
        return quote_table(*parts), kinds.get(tuple(map(fold_case, parts)))

    @override
    def _create_relation(
        self, kind: RelationKind, name: exp.Table, query: exp.Expr, *, replace: bool
    ) -> None:
        query = query.copy()
        if kind == "VIEW":
            # A catalog is named after its file, so a view that names it breaks on a rename.
            for table in query.find_all(exp.Table):
                if fold_case(table.catalog) == fold_case(name.catalog):
                    table.set("catalog", None)
        self.run(exp.Create(this=name, kind=kind, expression=query, replace=replace))

    @override
    def write_file(self, query: exp.Expr, path: Path, options: str) -> None:
        rows, file = self.dialect.render(query), self.dialect.render(build_string(str(path)))
        self.run(Statement(f"COPY (\n{rows}\n) TO {file} ({options}, USE_TMP_FILE false)"))

    @override
    def write_temporary(self, table: exp.Table, query: Statement) -> int:
        if not table.name.startswith(NAME_PREFIX) and self._private_copy:
            raise InputError(f"Cannot keep {table.name!r}. {self._private_copy.refusal}")
        [(row_count,)] = self.run(
            Statement(f"CREATE OR REPLACE TEMP TABLE {table.name} AS {query}")
        )
        return int(row_count)

    @override
    def drop_temporary(self, table: exp.Table, kind: RelationKind = "TABLE") -> None:
        self.run(Statement(f"DROP {kind} IF EXISTS temp.{table.name}"))

    @override
    def _close_connection(self) -> None:
        self._finalizer()


def _convert_column(name: str, type_: Any) -> Column:
    kind = _DATA_TYPES.get("json" if str(type_) == "JSON" else type_.id, DataType.UNSUPPORTED)
    return Column(name, kind, **dict(type_.children if kind is DataType.DECIMAL else ()))
