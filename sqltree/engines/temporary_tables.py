"""Temporary tables that are uniquely named and always dropped."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from sqlglot import exp

from sqltree.atomic_write import defer_interrupts
from sqltree.engines.base import Engine, generate_unique_name
from sqltree.queries.dialects import SmallTable
from sqltree.queries.statement import Statement


class TemporaryTables:
    """One job's tables, each identified by a short name such as "histograms".

    Args:
        engine: The engine that stores them.
    """

    def __init__(self, engine: Engine) -> None:
        # A job's objects may remain in a reference cycle, and must not keep a database locked.
        self.engine: Engine = weakref.proxy(engine)
        self._prefix = generate_unique_name()
        self._written: set[str] = set()
        self._dropped: set[str] = set()
        self._statements: dict[Hashable, Statement] = {}

    def table(self, name: str) -> exp.Table:
        """Return a node for a table, which need not exist yet.

        Args:
            name: The short name.
        """
        return exp.Table(this=exp.Identifier(this=f"{self._prefix}_{name}", quoted=False))

    def sql(self, build_query: Callable[..., exp.Expr], *arguments: Hashable) -> Statement:
        """Return `build_query(*arguments)`, rendered once per job, for reuse at each level.

        Args:
            build_query: A function that returns a statement.
            *arguments: Its arguments, which are part of the cache key.
        """
        key = (build_query, arguments)
        if key not in self._statements:
            self._statements[key] = self.engine.dialect.render(build_query(*arguments))
        return self._statements[key]

    def write(self, name: str, query: exp.Expr | Statement) -> int:
        """Create or replace a table, and return its row count.

        Args:
            name: The short name.
            query: The rows. It may read the table that it replaces.
        """
        self._written.add(name)
        return self.engine.write_temporary(self.table(name), self.engine.dialect.render(query))

    def send(self, name: str, columns: SmallTable) -> None:
        """Create or replace a small table of numbers from Python.

        Args:
            name: The short name.
            columns: Each column's type name and values, by column name.
        """
        self.write(name, self.engine.dialect.build_inline_table(columns))

    def send_rows(
        self, name: str, types: Mapping[str, str], rows: Sequence[Sequence[float | None]]
    ) -> None:
        """Like `send`, from rows.

        Args:
            name: The short name.
            types: Each column's type name, by column name.
            rows: The values, in the order of `types`.
        """
        columns = {
            column: (type_name, [row[index] for row in rows])
            for index, (column, type_name) in enumerate(types.items())
        }
        self.send(name, columns)

    def drop(self, name: str) -> None:
        """Drop a table if it was written.

        Args:
            name: The short name.
        """
        if name in self._written:
            self.engine.drop_temporary(self.table(name))
            self._written.remove(name)
            self._dropped.add(name)

    def drop_all(self, *, failed: bool = False) -> None:
        """Drop every table, even if one drop fails.

        Args:
            failed: Whether a rollback may have restored tables that were already dropped.
        """
        if failed:
            self._written |= self._dropped
        with defer_interrupts(), ExitStack() as drops:
            for name in sorted(self._written):
                drops.callback(self.drop, name)


@contextmanager
def open_temporary_tables(engine: Engine) -> Iterator[TemporaryTables]:
    """Open a job, and drop its tables after success, an error or an interrupt.

    Args:
        engine: The engine that stores them.
    """
    with engine.open_job():
        tables = TemporaryTables(engine)
        try:
            yield tables
        except BaseException:
            tables.drop_all(failed=True)
            raise
        tables.drop_all()
