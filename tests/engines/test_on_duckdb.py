"""The shared engine suite on a borrowed DuckDB connection."""

from functools import partial

import duckdb
import pytest
from engine_suite import ROWS, TABLE, Backend, EngineSuite
from loaders import load_duckdb


@pytest.fixture(scope="module")
def backend():
    with duckdb.connect() as connection:

        def execute(sql):
            result = connection.execute(sql)
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

        def get_state():
            return execute("SHOW ALL TABLES"), execute("SELECT name, value FROM duckdb_settings()")

        load = partial(load_duckdb, connection)
        load(TABLE, ROWS)
        execute("SET TimeZone = 'America/New_York'")
        yield Backend("duckdb", connection, load, execute, get_state)


class TestDuckDB(EngineSuite):
    pass
