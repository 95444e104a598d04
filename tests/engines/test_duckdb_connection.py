"""A borrowed DuckDB connection keeps its transaction, settings and catalog."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sqltree_process import fit_stump

import sqltree
from sqltree.errors import DatabaseError, InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*alone predicts")

LOANS = """SELECT CAST(hash(i) % 1000 AS INT) AS amount,
    if(i % 7 = 0, NULL, hash(i, 1) % 5000 / 8) AS score,
    ['a', 'A', 'b', 'B', NULL][1 + CAST(hash(i, 2) % 5 AS INT)] AS grade,
    to_timestamp(1700000000 + hash(i, 3) % 20000 * 900) AS opened,
    CASE WHEN grade IN ('a', 'B') THEN if(amount > 300, 'yes', 'no')
        WHEN epoch(opened) > 1709000000 THEN 'Yes'
        ELSE if(score < 200, 'yes', 'no') END AS y
FROM range({row_count}) AS numbers(i)"""
UNUSUAL_SETTINGS = {
    "preserve_insertion_order": "false",
    "default_order": "desc",
    "default_null_order": "nulls_first",
    "integer_division": "true",
    "default_collation": "nocase",
    "TimeZone": "Asia/Tokyo",
    "search_path": "elsewhere,main",
    "ieee_floating_point_ops": "false",
}


def execute(connection, sql):
    return connection.execute(sql).fetchall()


def get_state(connection):
    return (
        execute(connection, "SELECT name, value, scope FROM duckdb_settings() ORDER BY ALL"),
        execute(connection, "SELECT table_catalog, table_name FROM information_schema.tables"),
    )


def fit_nodes(source, **options):
    return sqltree.SLIQClassifier(max_depth=2).fit(source, "y", **options).tree_.nodes


def begin_insert(connection):
    execute(connection, "BEGIN; INSERT INTO notes VALUES ('mine', 2)")


def assert_insert_commits(connection):
    execute(connection, "COMMIT")
    assert execute(connection, "SELECT count(*) FROM notes WHERE note = 'mine'") == [(1,)]


def apply_unusual_settings(connection):
    execute(connection, "CREATE SCHEMA elsewhere")
    for name, value in UNUSUAL_SETTINGS.items():
        execute(connection, f"SET {name} = '{value}'")


@pytest.fixture
def connection(tmp_path):
    with duckdb.connect(config={"temp_directory": str(tmp_path / "spill")}) as connection:
        execute(connection, f"CREATE TABLE loans AS {LOANS.format(row_count=2000)}")
        execute(connection, "CREATE TABLE notes AS SELECT 'x' AS note, 1 AS y")
        yield connection


@pytest.fixture
def db(connection):
    return sqltree.connect(connection)


def test_frames_temporary_tables_and_uncommitted_rows_are_visible(connection, db):
    connection.register("frame", pd.DataFrame({"x": [1, 2, 3], "y": list("aab")}))
    assert fit_nodes(db.table("frame"))[0].rows == 3
    execute(connection, "CREATE TEMP TABLE few AS FROM loans LIMIT 50")
    execute(connection, "BEGIN; INSERT INTO loans FROM few")
    sources = db.table("few"), db.table("loans"), db.sql("FROM loans UNION ALL FROM few")
    assert [fit_nodes(source)[0].rows for source in sources] == [50, 2050, 2100]
    execute(connection, "ROLLBACK")
    assert execute(connection, "SELECT count(*) FROM loans") == [(2000,)]


def test_open_transaction_reads_the_same_values_and_types(connection, db):
    execute(
        connection,
        """ATTACH ':memory:' AS "other db"; CREATE SCHEMA "other db".risk; USE "other db".risk;
        SET TimeZone = 'Asia/Tokyo';
        CREATE TABLE typed AS SELECT CAST('a' AS ENUM ('b', 'a')) AS mood, uuid() AS key,
            CAST(2 ** 126 AS HUGEINT) + 1 AS huge, TIMETZ '01:02:03+02' AS zoned,
            TIMESTAMP_NS '2020-01-01 00:00:00.123456789' AS exact, INTERVAL 400 YEAR AS span,
            DATE 'infinity' AS endless, now() AS instant, ['a,b', NULL] AS items, 'nan'::FLOAT f""",
    )
    source = db.sql("SELECT typeof(COLUMNS(*)) || CAST(COLUMNS(*) AS TEXT) FROM typed")
    expected = source.df()
    execute(connection, "BEGIN")
    pd.testing.assert_frame_equal(source.df(), expected)


def test_qualified_and_attached_names_ignore_case(connection, db):
    execute(connection, "ATTACH ':memory:' AS other; CREATE SCHEMA other.risk")
    execute(connection, "CREATE TABLE other.risk.loans AS FROM loans LIMIT 7")
    model = sqltree.SLIQClassifier().fit(db.table("Other.RISK.loans"), "Y", features=["AMOUNT"])
    assert (model.tree_.nodes[0].rows, model.tree_.target.name) == (7, "y")
    assert len(db.table("main.LOANS").df()) == 2000
    with pytest.raises(InputError, match="Did you mean 'loans'"):
        db.table("laons")


def test_invalid_names_and_queries_keep_the_transaction(connection, db):
    loans = db.table("loans")
    begin_insert(connection)
    with pytest.raises(InputError, match="Did you mean 'amount'"):
        fit_nodes(loans, features=["amuont"])
    for query in (
        *("SELECT amuont FROM loans", "SELEC 1", "DROP TABLE loans", "FROM 'none.csv'"),
        *("FROM query(error('no'))", "FROM range(CAST('x' AS INT))"),
        "PIVOT loans ON CAST(grade AS INT)",
    ):
        with pytest.raises(sqltree.SqlTreeError):
            db.sql(query)
    execute(connection, "DROP TABLE loans")
    with pytest.raises(sqltree.SqlTreeError, match="loans"):
        fit_nodes(loans)
    assert_insert_commits(connection)


def test_failed_cast_of_uncommitted_rows_keeps_the_transaction(connection, db, tmp_path):
    model, before = fit_stump(), get_state(connection)
    (tmp_path / "scores.csv").write_text("previous")
    begin_insert(connection)
    source = db.sql("SELECT CAST(note AS INT) AS x, y FROM notes WHERE y = 2")
    with pytest.raises(DatabaseError, match="Could not convert"):
        fit_nodes(source)
    with pytest.raises(DatabaseError, match="Could not convert"):
        model.scored(source).to_file(tmp_path / "scores.csv", replace=True)
    assert_insert_commits(connection)
    assert get_state(connection) == before


@pytest.mark.parametrize(("memory_limit", "row_count"), [("20MB", 100_000), ("100MB", 3_000_000)])
def test_exhausted_memory_keeps_the_transaction(tmp_path, memory_limit, row_count):
    with duckdb.connect(tmp_path / "bank.duckdb") as connection:
        columns = ", ".join(f"hash(i, {seed}) / 1e19 AS x{seed}" for seed in range(2))
        execute(
            connection,
            f"""CREATE TABLE t AS SELECT {columns}, i % 2 AS y FROM range({row_count}) AS n(i);
            CREATE TABLE notes (note TEXT, y INT); CHECKPOINT;
            SET threads = 2; SET memory_limit = '{memory_limit}';
            SET max_temp_directory_size = '1KB'""",
        )
        # The ordered aggregate cannot spill.
        query = "SELECT *, (SELECT len(list(repeat(x0::TEXT, 20) ORDER BY x1)) FROM t) AS z FROM t"
        begin_insert(connection)
        with pytest.raises(sqltree.SqlTreeError, match=r"memory|disk"):
            fit_nodes(sqltree.connect(connection).sql(query))
        assert_insert_commits(connection)


def test_open_transaction_refuses_what_it_cannot_isolate(connection, db):
    execute(
        connection,
        """CREATE TEMP VIEW notes_view AS FROM loans; CREATE TABLE notes_view AS FROM notes;
        CREATE MACRO double_it(x) AS 2 * x; SET VARIABLE factor = 2""",
    )
    model, loans = fit_stump(), db.sql("SELECT amount AS x, y FROM loans")
    begin_insert(connection)
    for operation in (
        lambda: fit_nodes(db.sql("FROM notes_view")),
        lambda: fit_nodes(db.sql("SELECT double_it(amount) AS x, y FROM loans")),
        lambda: fit_nodes(db.sql("SELECT amount * getvariable('factor') AS x, y FROM loans")),
        lambda: fit_nodes(connection.table("loans")),
        lambda: fit_nodes(loans, keep_lists="kept"),
        lambda: model.scored(loans).to_table("scores"),
        lambda: model.to_macro(db, "score"),
        lambda: model.save(db, name="stump"),
    ):
        with pytest.raises(InputError, match="Commit first"):
            operation()
    assert_insert_commits(connection)


def test_aborted_transaction_is_reported(connection, db):
    loans = db.table("loans")
    with pytest.raises(duckdb.Error):
        execute(connection, "BEGIN; SELECT error('failed')")
    with pytest.raises(DatabaseError, match="ROLLBACK"):
        fit_nodes(loans)


@pytest.mark.parametrize(
    ("error", "in_transaction"),
    [(KeyboardInterrupt, False), (ZeroDivisionError, False), (KeyboardInterrupt, True)],
)
def test_fit_that_stops_at_any_statement_leaves_nothing(connection, db, error, in_transaction):
    execute(connection, "SET perfect_ht_threshold = 9")
    source, statements, before = db.sql("FROM loans"), [], get_state(connection)
    if in_transaction:
        begin_insert(connection)
    fit_nodes(source, trace=statements.append)
    indexes = [index for index, sql in enumerate(statements) if not sql.startswith("DROP")]
    for stop_index in [0, 1, *indexes[2 :: len(indexes) // 3]]:
        counter = itertools.count()

        def raise_at_index(sql, counter=counter, stop_index=stop_index):
            if next(counter) == stop_index:
                raise error

        with pytest.raises(error):
            fit_nodes(source, trace=raise_at_index)
        assert get_state(connection) == before
    if not in_transaction:
        begin_insert(connection)  # BEGIN would fail if a transaction had been left open.
    assert_insert_commits(connection)


@pytest.mark.parametrize("in_transaction", [False, True])
def test_sigint_during_a_statement_leaves_nothing(connection, db, in_transaction):
    before = get_state(connection)
    if in_transaction:
        begin_insert(connection)
    source = db.sql("SELECT length(sha256(i::TEXT)) AS x, i % 2 AS y FROM range(1000000) AS n(i)")
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit_nodes(source, trace=lambda sql: "sha256" in sql.lower() and timer.start())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert get_state(connection) == before
    if in_transaction:
        assert_insert_commits(connection)


def test_other_connections_never_see_job_settings(connection, db):
    other, query = connection.cursor(), "SELECT current_setting('perfect_ht_threshold')"
    values = set(execute(other, query))
    fit_nodes(db.table("loans"), trace=lambda sql: values.update(execute(other, query)))
    assert len(values) == 1


def test_changing_table_is_read_as_one_snapshot(connection, db):
    expected, other, statements = fit_nodes(db.table("loans")), connection.cursor(), []

    def update_after_first_scan(sql):
        if any('"loans"' in each for each in statements):
            execute(other, "UPDATE loans SET amount = amount + 1, y = 'changed'")
        statements.append(sql)

    assert fit_nodes(db.table("loans"), trace=update_after_first_scan) == expected
    assert execute(other, "SELECT DISTINCT y FROM loans") == [("changed",)]


def test_volatile_view_is_read_once(connection, db):
    query = "SELECT x, x > 0.5 AS y FROM (SELECT random() AS x FROM range(3000))"
    execute(connection, f"CREATE VIEW dice AS {query}")
    assert [min(node.counts) for node in fit_nodes(db.table("dice"))[1:]] == [0, 0]


def test_threads_share_a_connection(connection, db):
    expected, before = fit_nodes(db.table("loans")), get_state(connection)
    with ThreadPoolExecutor(3) as pool:
        trees = pool.map(lambda _: fit_nodes(sqltree.connect(connection).table("loans")), range(3))
        assert list(trees) == [expected] * 3
    assert get_state(connection) == before


@pytest.mark.parametrize(
    ("estimator", "target", "row_count"),
    [
        (sqltree.SLIQClassifier, "y", 300_000),
        (sqltree.SLIQRegressor, "amount", 2000),
        (sqltree.C45Classifier, "y", 2000),
    ],
)
def test_session_settings_do_not_change_the_tree(connection, db, estimator, target, row_count):
    execute(connection, f"CREATE TABLE t AS {LOANS.format(row_count=row_count)}")
    expected = estimator(max_depth=3).fit(db.table("t"), target).tree_
    apply_unusual_settings(connection)
    before = get_state(connection)
    assert estimator(max_depth=3).fit(db.table("t"), target).tree_ == expected
    assert get_state(connection) == before


@pytest.mark.parametrize("has_unusual_settings", [False, True])
def test_locked_configuration_fits_predicts_and_writes(connection, db, has_unusual_settings):
    execute(connection, "CREATE VIEW recent AS FROM loans")
    expected = sqltree.SLIQClassifier(max_depth=3).fit(db.table("recent"), "y")
    predictions = list(expected.predict(db.table("loans")))
    if has_unusual_settings:
        apply_unusual_settings(connection)
    execute(connection, "SET enable_external_access = false; SET lock_configuration = true")
    model = sqltree.SLIQClassifier(max_depth=3).fit(db.table("recent"), "y")
    assert model.tree_ == expected.tree_
    assert list(model.predict(db.table("loans"))) == predictions
    model.scored(db.table("loans")).to_table("scores")
    assert execute(connection, "SELECT count(*) FROM scores") == [(2000,)]


def test_query_runs_under_the_callers_settings(connection, db):
    execute(connection, "SET default_order = 'desc'")
    query = "SELECT i AS x, i // 5 AS y FROM range(100) AS numbers(i) ORDER BY x LIMIT 10"
    assert list(sqltree.SLIQClassifier().fit(db.sql(query), "y").classes_) == [18, 19]


def test_parquet_nan_is_missing_through_a_view(connection, db, tmp_path):
    path, labels = tmp_path / "nan.parquet", list("abbb") * 20
    pq.write_table(pa.table({"x": [1.0, float("nan"), 9.0, float("nan")] * 20, "y": labels}), path)
    execute(connection, f"CREATE VIEW with_nan AS FROM '{path}'")
    query = "SELECT [1e0, NULL, 9, NULL][i % 4 + 1] x, if(i % 4, 'b', 'a') y FROM range(80) r(i)"
    expected = fit_nodes(db.sql(query))
    for source in (db.table("with_nan"), sqltree.read(path)):
        model = sqltree.SLIQClassifier(max_depth=2).fit(source, "y")
        assert model.tree_.nodes == expected
        assert model.score(source, "y") == 1


def test_shadowed_table_is_still_protected_from_its_own_scores(connection, db):
    execute(connection, "CREATE TABLE t AS SELECT 1 AS x; CREATE TEMP TABLE t AS SELECT 2 AS z")
    with pytest.raises(InputError, match="what it reads from"):
        fit_stump().scored(db.table("memory.main.t")).to_table("t", replace=True)
    assert execute(connection, "FROM memory.main.t") == [(1,)]


def test_closed_connection_raises_a_database_error(connection, db):
    loans = db.table("loans")
    connection.close()
    with pytest.raises(DatabaseError, match="closed"):
        fit_nodes(loans)
