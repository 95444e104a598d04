"""`connect` and `Database`: the tables and queries of a database, as sources."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import duckdb

from sqltree.engines.base import Engine, Trace
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.engines.servers import is_server_address, open_server_engine
from sqltree.errors import InputError
from sqltree.sources.files import require_file
from sqltree.sources.source import Source


class Database:
    """An open database, as `connect` returns it. As a context manager, it closes on exit.

    Args:
        engine: The engine that runs its statements.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def table(self, name: str) -> Source:
        """Return a table or view as a source.

        Args:
            name: `table`, `schema.table` or `catalog.schema.table`, unquoted, in any case.
        """
        rows, stored = self.engine.find_table(name)
        return Source.of(self.engine, rows, name, stored=stored)

    def sql(self, query: str) -> Source:
        """Return a query as a source, without running it.

        Args:
            query: One SELECT statement, in this database's dialect.
        """
        return Source.of(self.engine, self.engine.parse_query(query), "the query")

    def close(self) -> None:
        """Close the connection, unless it was already open when given to `connect`."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def connect(
    where: Any,
    *,
    read_only: bool = True,
    memory_limit: str | None = None,
    threads: int | None = None,
    temp_directory: str | Path | None = None,
    trace: Trace | None = None,
) -> Database:
    """Open a database, or borrow an open connection.

    Args:
        where: A DuckDB file, ":memory:", a PostgreSQL URL or `spark:<master>`. A DuckDB
            connection, psycopg connection or SparkSession is borrowed and never closed.
        read_only: Whether to refuse permanent writes. Ignored for a borrowed connection.
        memory_limit: The memory, such as "2GB", above which a DuckDB file's queries spill to disk.
        threads: The thread count for a DuckDB file.
        temp_directory: The parent of the private directory to which a DuckDB file spills.
        trace: A function that is called with each statement before it runs.
    """
    settings: dict[str, Any] = {
        "memory_limit": memory_limit,
        "threads": threads,
        "temp_directory": temp_directory,
    }
    engine: Engine
    if isinstance(where, duckdb.DuckDBPyConnection):
        engine = DuckDBEngine(where, "the database", owned=False)
    elif isinstance(where, str | PathLike) and not is_server_address(where):
        path = fspath(where)
        path = path if path == ":memory:" else str(require_file(path))
        engine = DuckDBEngine.open(path, read_only=read_only, **settings)
    elif given := [name for name, value in settings.items() if value is not None]:
        raise InputError(f"{given[0]} applies only to DuckDB. A server has its own settings.")
    else:
        engine = open_server_engine(where)
        engine.refuses_writes = read_only and isinstance(where, str)
    engine.trace = trace
    return Database(engine)
