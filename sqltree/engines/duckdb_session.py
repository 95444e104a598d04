"""Protects a DuckDB session: error translation, settings, and isolation from open transactions."""

import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb

from sqltree.atomic_write import PrivateDirectory, defer_interrupts, get_private_directory
from sqltree.engines.base import Row, generate_unique_name
from sqltree.errors import DatabaseError, InputError, LimitError, MalformedDataError, SqlTreeError
from sqltree.limits import MAX_LINE_BYTES
from sqltree.model.schema import fold_case
from sqltree.queries.literals import quote_identifier, quote_table
from sqltree.queries.statement import Statement, find_referenced_names

INPUT_ERROR_PREFIX = "sqltree refuses: "
"""Starts the text of an `error(...)` call in generated SQL, which is raised as `InputError`."""

_ADVICE_BY_PATTERN = {
    "Could not set lock on file": (
        "{name} is locked by another process{process}. Close it there, or work on a copy."
    ),
    "with a different configuration": (
        "{name} is already open in this process with other settings. "
        "Give that connection to `connect`, or close it first."
    ),
    "Current transaction is aborted": (
        "The connection's transaction was aborted by an earlier error. Run ROLLBACK first."
    ),
    "max_temp_directory_size|No space left on device|Disk quota exceeded|File too large": (
        "The disk is full. Free some space, or give a larger `temp_directory` or `memory_limit`. "
        "({line})"
    ),
    "^Out of Memory": "Out of memory. Raise `memory_limit`, or lower `threads`. ({line})",
}

# The settings that give a user's query its meaning and its resource limits. The last one must be
# set last.
_COPIED_SETTINGS = (
    *("TimeZone", "Calendar", "default_collation", "default_order", "default_null_order"),
    *("integer_division", "ieee_floating_point_ops", "threads", "memory_limit"),
    *("search_path", "enable_external_access"),
)
# Values of the other types lose information in Arrow, so they are transferred as text.
_ARROW_TYPES = re.compile(
    r"u?(tiny|small|big)int|u?integer|float|double|decimal|boolean|varchar|date|timestamp.*"
)
# Generous bounds on the memory of a streamed table scan.
_SCAN_BYTES = 32 * 2**20
_SCAN_BYTES_PER_THREAD_AND_COLUMN = 2**20


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Raise DuckDB's errors as `SqlTreeError`, and its interrupts as `KeyboardInterrupt`.

    Args:
        name: The database's display name.
    """
    try:
        yield
    except duckdb.Error as error:
        raise _translate_error(error, name) from error
    except RuntimeError as error:
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise


def build_row_length_error() -> LimitError:
    """Return the error for a CSV row longer than `MAX_LINE_BYTES`."""
    return LimitError(
        f"The file has a row past the limit of {MAX_LINE_BYTES // 2**20} MiB, "
        "or a quote that is never closed."
    )


def _translate_error(error: duckdb.Error, name: str) -> SqlTreeError:
    message = str(error)
    line = message.partition("\n")[0]
    if INPUT_ERROR_PREFIX in line:
        return InputError(line.partition(INPUT_ERROR_PREFIX)[2])
    if "Maximum line size of" in message:
        return build_row_length_error()
    process = "".join(re.findall(r" \(PID \d+\)", message)[:1])
    for pattern, advice in _ADVICE_BY_PATTERN.items():
        if re.search(pattern, message):
            return DatabaseError(advice.format(name=name, line=line, process=process))
    is_malformed = isinstance(error, duckdb.InvalidInputException)
    return MalformedDataError(line) if is_malformed else DatabaseError(line)


def open_connection(
    owner: object, path: str, temp_directory: str | Path | None, *, read_only: bool, **settings: Any
) -> tuple[duckdb.DuckDBPyConnection, Callable[[], object]]:
    """Return a connection that spills to a private directory, and the function that closes it.

    Args:
        owner: The object whose garbage collection closes the connection.
        path: A database file, or ":memory:".
        temp_directory: The parent of the spill directory. None is the system's.
        read_only: Whether to open the file read-only.
        **settings: DuckDB settings. None keeps the default.
    """
    directory = get_private_directory(temp_directory)
    settings |= {
        "temp_directory": directory.path,
        "autoinstall_known_extensions": False,
        "parquet_can_have_nan": True,
    }
    config: Any = {name: str(value) for name, value in settings.items() if value is not None}
    with translate_errors(path):
        connection = duckdb.connect(path, read_only=read_only, config=config)
        connection.execute("SET enable_progress_bar = false").fetchall()
    return connection, weakref.finalize(owner, _close_connection, connection, directory)


def _close_connection(connection: duckdb.DuckDBPyConnection, _: PrivateDirectory) -> None:
    """The second argument keeps the spill directory alive until the connection is closed."""
    connection.close()


def has_open_transaction(connection: duckdb.DuckDBPyConnection) -> bool:
    """Return whether a transaction is open. Raises DuckDB's error if it is aborted.

    Args:
        connection: The connection to probe.
    """
    with defer_interrupts():
        first, second = (connection.execute("SELECT txid_current()").fetchall() for _ in range(2))
    return first == second


class SessionSettings:
    """Reads settings, and changes them for one connection and one job.

    Args:
        connection: The connection. Others to the same database never see the changes.
        name: The database's display name.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str) -> None:
        self.connection = connection
        self._name = name
        self._current: dict[str, str] = {}
        self._original: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if name not in self._current:
            [(self._current[name],)] = self.run(f"SELECT CAST(current_setting('{name}') AS TEXT)")
        return self._current[name]

    @property
    def is_locked(self) -> bool:
        """Whether `lock_configuration` forbids changes."""
        return self["lock_configuration"] == "true"

    @cached_property
    def resources(self) -> tuple[int, int]:
        """The thread count, and the memory limit in bytes."""
        [(thread_count, memory_bytes)] = self.run(
            """SELECT current_setting('threads'),
            coalesce(try(parse_formatted_bytes(current_setting('memory_limit'))), 1e15)"""
        )
        return thread_count, int(memory_bytes)

    def run(self, sql: str) -> list[Row]:
        """Run a short statement without interruption, which would abort a transaction.

        Args:
            sql: A SET statement or a catalog query.
        """
        with defer_interrupts(), translate_errors(self._name):
            return self.connection.execute(sql).fetchall()

    def change(self, settings: Mapping[str, str]) -> None:
        """Apply settings, unless the configuration is locked.

        Args:
            settings: The new values by name. Both must be constants, since neither is escaped.
        """
        for name, value in settings.items():
            if self[name] != value and not self.is_locked:
                self._original.setdefault(name, self[name])
                self._current[name] = value
                self.run(f"SET SESSION {name} = '{value}'")

    def restore(self) -> None:
        """Undo every change."""
        self._current.clear()
        for name, value in self._original.items():
            # RESET lets a setting that followed the database-wide value follow it again.
            self.run(f"RESET SESSION {name}")
            if self[name] != value:
                self.run(f"SET SESSION {name} = '{value}'")


class PrivateCopy:
    """A separate in-memory database that runs a job on copies of the caller's tables.

    DuckDB has no savepoints, so any failed statement aborts the caller's open transaction. With a
    private copy, the caller's connection runs only catalog queries and plain table scans.

    Args:
        source: The caller's connection and its settings.
        refusal: The error message for a statement that needs an object which cannot be copied.
        copies_views: Whether views may be scanned too, which is safe with no open transaction.
    """

    def __init__(self, source: SessionSettings, refusal: str, *, copies_views: bool) -> None:
        self._source = source
        self.refusal = refusal
        self._copies_views = copies_views
        self._copied: set[tuple[str, ...]] = set()
        self.connection, self.close = open_connection(
            self, ":memory:", None, read_only=False, python_enable_replacements=False
        )
        self._copy_session()

    def run[T](self, sql: Statement, action: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
        """Return the result of `action`, copying tables first if the statement cannot be bound.

        Args:
            sql: The statement that `action` runs.
            action: Receives the private connection.
        """
        # The caller's variables are not copied, and would silently read as NULL.
        if re.search(r"\bgetvariable\s*\(", sql, re.IGNORECASE):
            raise InputError(self.refusal)
        try:
            return action(self.connection)
        except duckdb.CatalogException, duckdb.BinderException:
            self._copy_tables(sql)
        try:
            return action(self.connection)
        except duckdb.CatalogException as error:
            raise InputError(f"{self.refusal} ({str(error).partition('\n')[0]})") from error

    def _copy_session(self) -> None:
        """Make names resolve, and expressions evaluate, as on the caller's connection."""
        databases = self._source.run("SELECT database_name, type FROM duckdb_databases()")
        self._native_databases = {name for name, type_ in databases if type_ == "duckdb"}
        statements = [
            f"ATTACH IF NOT EXISTS ':memory:' AS {quote_identifier(name).sql('duckdb')}"
            for name, _ in databases
            if name not in ("system", "temp")
        ]
        statements += [
            f"CREATE SCHEMA IF NOT EXISTS {quote_table(*parts).sql('duckdb')}"
            for parts in self._source.run(
                "SELECT database_name, schema_name FROM duckdb_schemas() WHERE NOT internal"
            )
        ]
        [default] = self._source.run("SELECT current_database(), current_schema()")
        statements.append(f"USE {quote_table(*default).sql('duckdb')}")
        self.connection.execute("; ".join(statements)).fetchall()
        defaults = SessionSettings(self.connection, "the database")
        for name in _COPIED_SETTINGS:
            if self._source[name] not in ("", defaults[name]):
                self.connection.execute(f"SET {name} = ?", [self._source[name]]).fetchall()

    def _copy_tables(self, sql: Statement) -> None:
        names = {fold_case(parts[-1]) for parts in find_referenced_names(sql, "duckdb")}
        # A generated column's expression can fail, and Arrow does not carry collations.
        relations = self._source.run(
            """SELECT database_name, schema_name, table_name,
              NOT regexp_matches(sql, ' GENERATED ALWAYS | COLLATE ') FROM duckdb_tables()
            UNION ALL
            SELECT database_name, schema_name, view_name, false FROM duckdb_views()
            WHERE NOT internal"""
        )
        needed = {
            (database, schema, table): is_plain and database in self._native_databases
            for database, schema, table, is_plain in relations
            if fold_case(table) in names
        }
        if not (self._copies_views or all(needed.values())):
            raise InputError(self.refusal)
        for parts in sorted(needed.keys() - self._copied):
            self._copy_table(quote_table(*parts).sql("duckdb"), is_temporary=parts[0] == "temp")
            self._copied.add(parts)

    def _copy_table(self, table: str, *, is_temporary: bool) -> None:
        relation = self._source.connection.sql(f"FROM {table}")
        self._check_free_memory(len(relation.columns))
        sent, received = [], []
        for name, type_ in zip(relation.columns, relation.types, strict=True):
            column = quote_identifier(name).sql("duckdb")
            is_lossless = _ARROW_TYPES.fullmatch(type_.id)
            sent.append(column if is_lossless else f"CAST({column} AS TEXT) AS {column}")
            received.append(f"CAST({column} AS {type_}) AS {column}")
        stream = generate_unique_name()
        create = f"CREATE {'TEMP' if is_temporary else ''} TABLE {table}"
        with defer_interrupts():
            scan = self._source.connection.sql(f"SELECT {', '.join(sent)} FROM {table}")
            self.connection.register(stream, scan.__arrow_c_stream__())
            try:
                query = f"{create} AS SELECT {', '.join(received)} FROM {stream}"
                self.connection.execute(query).fetchall()
            finally:
                self.connection.unregister(stream)

    def _check_free_memory(self, column_count: int) -> None:
        """Refuse before the scan if it could run out of memory, which would abort it."""
        usage = self._source.run(
            """SELECT memory_usage_bytes FROM duckdb_memory()
            WHERE tag NOT IN ('BASE_TABLE', 'EXTERNAL_FILE_CACHE')"""
        )
        thread_count, limit = self._source.resources
        required = _SCAN_BYTES + _SCAN_BYTES_PER_THREAD_AND_COLUMN * thread_count * column_count
        if sum(size for (size,) in usage) + required > limit and not self._copies_views:
            raise InputError(
                "The connection has an open transaction, and too little free memory to read the "
                "table without putting it at risk. Commit first, or raise `memory_limit`."
            )
