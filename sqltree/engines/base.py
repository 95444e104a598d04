"""The interface between sqltree and a database."""

import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from sqlglot import exp
lazy import pandas as pd

from sqltree.atomic_write import build_exists_error, defer_interrupts
from sqltree.errors import InputError, build_not_found_error
from sqltree.model.schema import Column, fold_case
from sqltree.queries.dialects import TrainingDialect
from sqltree.queries.expressions import build_select
from sqltree.queries.literals import embed_sql
from sqltree.queries.statement import QualifiedName, Statement, extract_single_query

type Row = tuple[Any, ...]
type Trace = Callable[[str], object]
type RelationKind = Literal["TABLE", "VIEW"]

NAME_PREFIX = "sqltree_"

# A connection has one transaction, so every engine that wraps it shares one lock.
_connection_locks = weakref.WeakKeyDictionary[Any, threading.RLock]()
_connection_locks_guard = threading.Lock()


def generate_unique_name() -> str:
    """Return a random identifier that needs no quoting."""
    return f"{NAME_PREFIX}{secrets.token_hex(4)}"


class CatalogEntry(NamedTuple):
    """A table or view in a catalog. `is_visible` tells whether it is on the search path."""

    parts: QualifiedName
    kind: RelationKind
    is_visible: bool


class Engine(ABC):
    """Runs statements on one connection. Threads take turns, one job at a time.

    Args:
        connection: The driver's connection or session.
        name: The database's display name, which must contain no password.
        owned: Whether sqltree opened the connection, and therefore closes it.
    """

    dialect: ClassVar[TrainingDialect]
    updates_in_place: ClassVar[bool] = False
    """Whether an UPDATE of one column is cheaper than rewriting the table."""
    grouping_sets_from: ClassVar[float] = float("inf")
    """The row count from which GROUPING SETS aggregates many columns faster than unpivoting."""
    computes_leaves: ClassVar[bool] = False
    """Whether a CASE in a view finds each row's leaf faster than rewriting the table."""
    stores_models: ClassVar[bool] = False
    """Whether the database can hold models and scoring macros."""

    trace: Trace | None = None
    refuses_writes = False
    """Replaces a read-only server session, which would forbid temporary tables too."""

    def __init__(self, connection: Any, name: str, *, owned: bool) -> None:
        self.connection = connection
        self.name = name
        self._owned = owned
        with _connection_locks_guard:
            self._lock = _connection_locks.setdefault(connection, threading.RLock())
        self._job_cleanup: ExitStack | None = None

    # Running statements

    def run(self, statement: exp.Expr | Statement) -> list[Row]:
        """Run a statement and return its rows. Raises `DatabaseError` if it fails.

        Args:
            statement: A syntax tree, or SQL that is already rendered.
        """
        with self.open_job():
            return self._execute(self._trace_statement(statement))

    def fetch_frame(self, query: exp.Expr) -> pd.DataFrame:
        """Run a query and return its rows as a pandas frame.

        Args:
            query: The query.
        """
        with self.open_job():
            names = [column.name for column in self.get_columns(query)]
            return pd.DataFrame(self.run(query), columns=names)

    @contextmanager
    def enable_trace(self, trace: Trace | None) -> Iterator[None]:
        """Pass each statement of the block to a callback before it runs.

        Args:
            trace: The callback. None keeps the connection's own.
        """
        with self._lock:
            previous, self.trace = self.trace, trace or self.trace
            try:
                yield
            finally:
                self.trace = previous

    @contextmanager
    def open_job(self) -> Iterator[None]:
        """Reserve the connection for several statements, then restore its state. Reentrant."""
        with self._lock:
            if self._job_cleanup:
                yield
                return
            self._job_cleanup = cleanup = ExitStack()
            try:
                self._start_job(cleanup)
                yield
            finally:
                with defer_interrupts():
                    try:
                        cleanup.close()
                    finally:
                        self._job_cleanup = None

    def open_snapshot(self, rows: exp.Expr | None = None) -> AbstractContextManager[None]:
        """Return a block in which to read a source. See `is_snapshot_stable`.

        Args:
            rows: The source's table or query, which an engine may need to lock first.
        """
        return self.open_job()

    def is_snapshot_stable(self) -> bool:
        """Inside `open_snapshot`, return whether each scan of a stored table gives the same rows.

        If not, the source must be read once, into a temporary table.
        """
        return False

    def expect_rows(self, rows: int) -> None:  # noqa: B027
        """Hint, inside a job, at the size of the next aggregations.

        Args:
            rows: The approximate input row count.
        """

    def release_source(self) -> None:  # noqa: B027
        """Hint, inside a job, that the user's tables will not be read again."""

    def get_partition_count(self, cells: int) -> int:
        """Return the number of parallel partitions to use for cumulative sums.

        Args:
            cells: The histogram's row count.
        """
        return 1

    # Sources

    def parse_query(self, sql: str) -> exp.Subquery:
        """Return a user's query as a FROM item. Raises `InputError` unless it is one SELECT.

        Args:
            sql: The query, in this database's dialect.
        """
        return exp.Subquery(this=embed_sql(extract_single_query(sql, self.dialect.name)))

    def find_input_paths(self, rows: exp.Expr) -> list[str]:
        """Return the local paths and patterns that a source may read. Some may not exist.

        Args:
            rows: A table or query.
        """
        return []

    # Temporary objects

    def create_temporary_view(self, view: exp.Table, query: exp.Query | Statement) -> None:
        """Create or replace a view, which is dropped at the end of the current job.

        Args:
            view: The view's name.
            query: Its definition.
        """
        assert self._job_cleanup is not None
        # Without the OFFSET, the planner would evaluate an expression again at each reference.
        rows = exp.Subquery(this=embed_sql(self.dialect.render(query)))
        fenced = self.dialect.render(build_select([exp.Star()], rows).offset(0, copy=False))
        self.run(Statement(f"CREATE OR REPLACE TEMPORARY VIEW {view.name} AS {fenced}"))
        self._job_cleanup.callback(self.drop_temporary, view, "VIEW")

    # Permanent objects

    def check_writable(self) -> None:
        """Raise `InputError` unless permanent objects can be created now."""
        if self.refuses_writes:
            raise InputError(f"{self.name} is open read-only. Connect with read_only=False.")

    @contextmanager
    def open_write_transaction(self) -> Iterator[None]:
        """Check that the database is writable, and commit the block's statements together."""
        with self._lock:
            self.check_writable()
            with self.open_job(), self._open_transaction():
                yield

    def create_relation(
        self,
        kind: RelationKind,
        name: exp.Table,
        query: exp.Expr,
        *,
        source_rows: exp.Expr,
        replace: bool,
    ) -> None:
        """Create a permanent table or view. A failure leaves an existing one as it was.

        The name is fully qualified first, so the object that is checked is the one replaced.

        Args:
            kind: "TABLE" or "VIEW".
            name: The destination, qualified or not.
            query: The rows.
            source_rows: The table or query that `query` reads, which is never replaced.
            replace: Whether an existing destination of the same kind may be replaced.
        """
        with self.open_write_transaction():
            destination, existing_kind = self._resolve_destination(name)
            if existing_kind:
                if self._reads_relation(source_rows, destination):
                    raise self._build_own_input_error(name)
                if existing_kind != kind:
                    raise InputError(
                        f"{name.name!r} is a {existing_kind.lower()}, so a {kind.lower()} cannot "
                        "replace it. Drop it, or choose another name."
                    )
                if not replace:
                    raise build_exists_error(repr(name.name))
            self._create_relation(kind, destination, query, replace=bool(existing_kind))

    def write_file(self, query: exp.Expr, path: Path, options: str) -> None:
        """Stream a query's rows to a local file. A server raises `InputError`.

        Args:
            query: The rows.
            path: The output file, which is overwritten.
            options: The options of DuckDB's COPY statement.
        """
        raise InputError(f"Only DuckDB writes files. Write a table or a view in {self.name}.")

    def close(self) -> None:
        """Wait for the running job, and close the connection unless it is the caller's."""
        with self._lock:
            if self._owned:
                self._close_connection()

    # For subclasses

    def _trace_statement(self, statement: exp.Expr | Statement) -> Statement:
        sql = self.dialect.render(statement)
        if self.trace:
            self.trace(sql)
        return sql

    def _render_select_all(self, rows: exp.Expr) -> Statement:
        return self.dialect.render(build_select([exp.Star()], rows))

    def _find_entry(self, name: str, entries: Iterable[CatalogEntry]) -> CatalogEntry:
        """Match `name` exactly, else as if unquoted, else in any case. Earlier entries win."""
        by_name: dict[str, CatalogEntry] = {}
        for entry in entries:
            *qualifiers, table = entry.parts
            qualified_names = [
                f"{each}.{table}" for each in (*qualifiers[::-1], ".".join(qualifiers))
            ]
            for candidate in [table, *qualified_names] if entry.is_visible else qualified_names:
                by_name.setdefault(candidate, entry)
        folded = fold_case(name)
        matches = [candidate for candidate in by_name if fold_case(candidate) == folded]
        if not matches:
            raise build_not_found_error("table or view", name, by_name, self.name)
        # Only PostgreSQL can have two names that differ in case alone.
        first = by_name[matches[0]].parts[:-1]
        rivals = [each for each in matches if by_name[each].parts[:-1] == first]
        return by_name[next(each for each in (name, folded, *rivals) if each in rivals)]

    @staticmethod
    def _build_own_input_error(name: exp.Table) -> InputError:
        return InputError(f"{name.name!r} cannot replace what it reads from. Choose another name.")

    def _open_transaction(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def find_table(self, name: str) -> tuple[exp.Expr, bool]:
        """Return a table or view as a FROM item, and whether it is a stored table.

        Args:
            name: `table`, `schema.table` or `catalog.schema.table`, unquoted.
        """

    @abstractmethod
    def list_tables(self) -> list[str]:
        """Return the sorted names of the tables and views, as `find_table` accepts them."""

    @abstractmethod
    def get_columns(self, rows: exp.Expr) -> tuple[Column, ...]:
        """Return the columns of a table or query without running it.

        Args:
            rows: The table or query.
        """

    @abstractmethod
    def write_temporary(self, table: exp.Table, query: Statement) -> int:
        """Store a query's rows in a temporary table, and return the row count.

        Args:
            table: The table to create or replace.
            query: The rows. It may read the table that it replaces.
        """

    @abstractmethod
    def drop_temporary(self, table: exp.Table, kind: RelationKind = "TABLE") -> None:
        """Drop a temporary object if it exists. This also works after a failed statement.

        Args:
            table: The object's name.
            kind: "TABLE" or "VIEW".
        """

    @abstractmethod
    def _start_job(self, cleanup: ExitStack) -> None:
        """Prepare the connection for an outermost job, and register the undoing in `cleanup`."""

    @abstractmethod
    def _execute(self, sql: Statement) -> list[Row]:
        """Run `sql` inside a job. Raises `DatabaseError` or `KeyboardInterrupt`."""

    @abstractmethod
    def _resolve_destination(self, name: exp.Table) -> tuple[exp.Table, RelationKind | None]:
        """Return the qualified name that CREATE would use, and the kind of object now there."""

    @abstractmethod
    def _reads_relation(self, rows: exp.Expr, relation: exp.Table) -> bool:
        """Return whether `rows` may read `relation`, directly or through other objects."""

    @abstractmethod
    def _create_relation(
        self, kind: RelationKind, name: exp.Table, query: exp.Expr, *, replace: bool
    ) -> None:
        """Create the object. `replace` is true only if one exists."""

    @abstractmethod
    def _close_connection(self) -> None:
        """Close a connection that sqltree opened."""
