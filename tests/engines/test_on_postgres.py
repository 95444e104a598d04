"""The shared engine suite on a PostgreSQL server, and PostgreSQL's own types and plans."""

from functools import partial

import duckdb
import pytest
from engine_suite import LEARNERS, ROWS, TABLE, Backend, EngineSuite, assert_same_tree
from loaders import load_postgres

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal

psycopg = pytest.importorskip("psycopg", reason="PostgreSQL's tests need the [postgres] extra")

# None of these may change a tree, or the text of its values.
UNUSUAL_SETTINGS = (
    "-c DateStyle=ISO,DMY -c IntervalStyle=sql_standard -c TimeZone=America/New_York"
    " -c standard_conforming_strings=off -c escape_string_warning=off"
)


@pytest.fixture(scope="module")
def backend(postgres_url):
    options = {"row_factory": psycopg.rows.dict_row, "options": UNUSUAL_SETTINGS}
    with psycopg.connect(postgres_url, autocommit=True, **options) as connection:

        def execute(sql):
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

        def get_state():
            settings = execute("SELECT name, setting FROM pg_settings")
            return list_temporary_tables(connection), settings

        load = partial(load_postgres, connection)
        load(TABLE, ROWS)
        yield Backend("postgres", connection, load, execute, get_state)


@pytest.fixture
def connection(postgres_url):
    """Without autocommit, so closing it rolls back what the test created."""
    connection = psycopg.connect(postgres_url)
    yield connection
    connection.close()


def list_temporary_tables(connection):
    query = "SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()"
    return connection.execute(query).fetchall()


class TestPostgres(EngineSuite):
    pass


@pytest.mark.parametrize("learner", LEARNERS)
def test_large_table_gives_duckdbs_tree(connection, learner):
    # Large tables take other plans: grouping sets, histogram subtraction and a class list view.
    query = f"""SELECT * REPLACE (if(age = 33, NULL, salary) AS salary, nullif(car, 3) AS car)
        FROM ({agrawal(40_000)})"""
    rows = duckdb.sql(query).to_arrow_table()
    load_postgres(connection, "loans", rows)
    estimator, parameters, *_ = LEARNERS[learner]
    model = estimator(max_depth={"id3": 2, "c45": 4}.get(learner, 5), **parameters)
    expected = model.fit(rows, "y", categorical=CATEGORICAL).tree_
    loans = sqltree.connect(connection).table("loans")
    assert_same_tree(model.fit(loans, "y", categorical=CATEGORICAL).tree_, expected)
    assert not list_temporary_tables(connection)


def test_postgres_types_are_split_and_scored(connection):
    connection.execute("CREATE TYPE mood AS ENUM ('sad', 'Happy')")
    columns = {
        "CAST(CASE WHEN i % 2 = 0 THEN 'sad' ELSE 'Happy' END AS mood)": "i % 2",
        "CAST(CASE WHEN i % 2 = 0 THEN 'a' ELSE 'B' END AS char(3))": "i % 2",
        "CASE WHEN i < 9 THEN CAST('NaN' AS numeric) ELSE i / 4.0 END": "i / 9",
        "CAST(CASE WHEN i < 9 THEN 'NaN' ELSE i::text END AS numeric(6, 1))": "i / 9",
        "i * interval '5 days'": "i / 20",
        "CAST(md5(CAST(i % 2 AS text)) AS uuid)": "i % 2",
    }
    expected = [
        (("Happy",), ("sad",)),
        (("B",), ("a",)),
        ("4.25",),
        ("17.0",),
        ("3 months 5 days",),
        (("c4ca4238-a0b9-2382-0dcc-509a6f75849b",), ("cfcd2084-95d5-65ef-66e7-dff9f98764da",)),
    ]
    for (x, y), split in zip(columns.items(), expected, strict=True):
        query = f"SELECT {x} AS x, ({y}) = 1 AS y FROM generate_series(0, 26) AS i"
        rows = sqltree.connect(connection).sql(query)
        model = sqltree.SLIQClassifier(pruning=None).fit(rows, "y")
        root = model.tree_.nodes[0].split
        assert (root.groups if hasattr(root, "groups") else root.cuts) == split
        assert model.score(rows) == 1
