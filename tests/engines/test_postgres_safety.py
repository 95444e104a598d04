"""On PostgreSQL, nothing is lost by a replace, a thread or a concurrent write."""

import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner
from sqltree_process import fit_stump

import sqltree
from sqltree.cli import main
from sqltree.errors import DatabaseError, InputError

psycopg = pytest.importorskip("psycopg", reason="PostgreSQL's tests need the [postgres] extra")

pytestmark = pytest.mark.filterwarnings("ignore:.*(alone predicts|row id)")

PASSWORD = "hunter2secret"
ROWS = "SELECT i AS x, i > 50 AS y FROM generate_series(1, 100) AS i"
PARTITIONED = f"""CREATE TABLE parent (x int, y boolean) PARTITION BY RANGE (x);
CREATE TABLE low PARTITION OF parent FOR VALUES FROM (MINVALUE) TO (51);
CREATE TABLE high PARTITION OF parent FOR VALUES FROM (51) TO (1000);
INSERT INTO parent {ROWS}"""


@pytest.fixture(scope="module")
def analyst_url(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE analyst LOGIN PASSWORD '{PASSWORD}'")
    return f"postgresql://analyst:{PASSWORD}@127.0.0.1:{urlsplit(postgres_url).port}/postgres"


@pytest.fixture
def admin(postgres_url, analyst_url):
    """An autocommit connection to a database that holds only the table `loans`."""
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(
            f"""DROP SCHEMA IF EXISTS public, ana CASCADE; CREATE SCHEMA public;
            GRANT USAGE ON SCHEMA public TO PUBLIC; CREATE TABLE loans AS {ROWS}"""
        )
        yield connection


@pytest.fixture
def db(postgres_url, admin):
    with sqltree.connect(postgres_url, read_only=False) as db:
        yield db


@pytest.fixture
def connection(postgres_url, admin):
    """Without autocommit, so its first statement opens a transaction."""
    connection = psycopg.connect(postgres_url)
    yield connection
    connection.close()


def fetch_value(connection, query):
    [(value,)] = connection.execute(query).fetchall()
    return value


def fit_counts(source, **options):
    model = sqltree.SLIQClassifier().fit(source, "y", **options)
    return [node.counts for node in model.tree_.nodes]


EXPECTED_COUNTS = [(50, 50), (50, 0), (0, 50)]


@pytest.mark.parametrize(
    ("setup", "source", "destination"),
    [
        (PARTITIONED, "parent", "low"),
        (PARTITIONED, "low", "parent"),
        (PARTITIONED, "loans", "high"),
        (
            f"""CREATE TABLE parent (x int, y boolean); CREATE TABLE child () INHERITS (parent);
            INSERT INTO child {ROWS}""",
            "parent",
            "child",
        ),
    ],
)
def test_replace_refuses_partitions_and_inheritance(admin, db, setup, source, destination):
    admin.execute(setup)
    with pytest.raises(InputError, match="partitioning or inheritance"):
        fit_stump().scored(db.table(source)).to_table(destination, replace=True)
    assert fetch_value(admin, "SELECT count(*) FROM parent") == 100


@pytest.mark.parametrize(
    "setup",
    [
        "CREATE VIEW inner_view AS TABLE loans; CREATE VIEW indirect AS TABLE inner_view",
        """CREATE FUNCTION read_loans() RETURNS TABLE (x int) LANGUAGE plpgsql
        AS 'BEGIN RETURN QUERY SELECT loans.x FROM loans; END';
        CREATE VIEW indirect AS SELECT * FROM read_loans()""",
    ],
)
def test_replace_refuses_a_table_that_is_read_indirectly(admin, db, setup):
    admin.execute(setup)
    with pytest.raises(InputError, match="what it reads from"):
        fit_stump().scored(db.table("indirect")).to_table("loans", replace=True)
    assert fetch_value(admin, "SELECT count(y) FROM loans") == 100


def test_replace_ignores_a_table_later_on_the_search_path(admin):
    admin.execute("CREATE SCHEMA ana; CREATE TABLE public.scores AS SELECT 1 AS mine")
    admin.execute("SET search_path = ana, public")
    for _ in range(2):
        fit_stump().scored(sqltree.connect(admin).table("loans")).to_table("scores", replace=True)
    assert fetch_value(admin, "SELECT mine FROM public.scores") == 1
    assert fetch_value(admin, "SELECT count(*) FROM ana.scores") == 100


@pytest.mark.parametrize(
    ("kind", "keep"), [("view", None), ("view", "y"), ("table", None), ("table", "y")]
)
def test_replace_keeps_grants_and_dependent_views(admin, db, analyst_url, kind, keep):
    loans = db.table("loans")
    getattr(fit_stump().scored(loans), f"to_{kind}")("Scores")
    admin.execute(
        f"""GRANT SELECT (prediction) ON "Scores" TO analyst; GRANT INSERT ON "Scores" TO PUBLIC;
        COMMENT ON {kind} "Scores" IS 'it''s scored';
        CREATE VIEW totals WITH (security_barrier) AS SELECT count(prediction) FROM "Scores";
        GRANT SELECT ON totals TO analyst;
        ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO analyst"""
    )
    query = """SELECT array_agg((relname, ARRAY(SELECT unnest(relacl)::text ORDER BY 1), reloptions,
        obj_description(oid))::text ORDER BY relname)
        FROM pg_class WHERE relnamespace = 'public'::regnamespace"""
    before = fetch_value(admin, query)
    scored = fit_stump().scored(db.sql("SELECT * FROM loans WHERE x <= 7"), keep=keep)
    getattr(scored, f"to_{kind}")("Scores", replace=True)
    assert fetch_value(admin, query) == before
    with psycopg.connect(analyst_url) as analyst:
        assert fetch_value(analyst, 'SELECT count(prediction) FROM "Scores"') == 7
        assert fetch_value(analyst, "TABLE totals") == 7


def test_replace_that_would_break_a_dependent_view_changes_nothing(admin, db):
    fit_stump().scored(db.table("loans")).to_view("scores")
    admin.execute("CREATE VIEW total AS SELECT sum(x) FROM scores")
    with pytest.raises(DatabaseError, match="was not replaced"):
        fit_stump().scored(db.table("loans"), keep="y").to_view("scores", replace=True)
    assert fetch_value(admin, "TABLE total") == 5050


def test_replace_refuses_row_security_and_another_kind(admin, db):
    admin.execute("CREATE TABLE guarded (x int); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY")
    admin.execute("CREATE TABLE plain (x int)")
    scored = fit_stump().scored(db.table("loans"))
    with pytest.raises(InputError, match="row-level security"):
        scored.to_table("guarded", replace=True)
    with pytest.raises(InputError, match="is a table"):
        scored.to_view("plain", replace=True)


def test_threads_take_turns_and_the_table_is_committed(admin, postgres_url):
    with sqltree.connect(postgres_url, read_only=False) as db:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda _: fit_counts(db.table("loans")), range(6)))
        fit_stump().scored(db.table("loans")).to_table("scores")
    assert results == [EXPECTED_COUNTS] * 6
    assert fetch_value(admin, "SELECT count(*) FROM scores") == 100


@pytest.mark.parametrize("source_kind", ["table", "query", "to_table"])
def test_partition_reloaded_as_the_job_starts_is_read_in_full(admin, db, connection, source_kind):
    admin.execute(PARTITIONED)
    source = db.sql("TABLE parent") if source_kind == "query" else db.table("parent")
    scored = fit_stump().scored(source)
    connection.execute(f"TRUNCATE high; INSERT INTO high {ROWS} WHERE i > 50")

    def commit_when_blocking():
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            if fetch_value(admin, "SELECT count(*) FROM pg_locks WHERE NOT granted"):
                break
            time.sleep(0.01)
        connection.commit()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(commit_when_blocking)
        if source_kind == "to_table":
            scored.to_table("scores")
            source = db.sql("SELECT x, y FROM scores")
        assert fit_counts(source) == EXPECTED_COUNTS


def test_rows_appended_to_a_foreign_partition_are_not_mixed_in(admin, db):
    file = f"{fetch_value(admin, 'SHOW data_directory')}/high.csv"

    def write_partition(last):
        admin.execute(f"COPY (SELECT i, true FROM generate_series(51, {last}) i) TO '{file}' CSV")

    write_partition(100)
    admin.execute(
        f"""{PARTITIONED}; DROP TABLE high; CREATE EXTENSION file_fdw;
        CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE high PARTITION OF parent FOR VALUES FROM (51) TO (1000)
        SERVER files OPTIONS (filename '{file}', format 'csv')"""
    )
    scans = []

    def append_after_first_scan(sql):
        if scans:
            write_partition(200)
        if '"parent"' in sql:
            scans.append(sql)

    assert fit_counts(db.table("parent"), trace=append_after_first_scan) == EXPECTED_COUNTS


@pytest.mark.parametrize("in_transaction", [False, True])
def test_rows_inserted_during_a_fit_are_not_seen(admin, connection, in_transaction):
    if in_transaction:
        connection.execute("SELECT 1")
    scans = []

    def insert_after_first_scan(sql):
        if scans:
            admin.execute("INSERT INTO loans VALUES (-1000, true)")
        if '"loans"' in sql and not sql.startswith("LOCK"):
            scans.append(sql)

    source = sqltree.connect(connection).table("loans")
    assert fit_counts(source, trace=insert_after_first_scan) == EXPECTED_COUNTS


def test_column_level_grants_are_enough(admin, analyst_url):
    admin.execute("ALTER TABLE loans ADD salary int; GRANT SELECT (x, y) ON loans TO analyst")
    with sqltree.connect(analyst_url) as db:
        loans = db.table("loans")
        assert fit_counts(loans, features=["x"]) == EXPECTED_COUNTS
        assert len(fit_stump().scored(loans.holdout(where="x > 90")[1]).df()) == 10


def test_sql_ascii_database_fits_and_keeps_the_client_encoding(admin, postgres_url):
    admin.execute(
        """CREATE DATABASE legacy ENCODING 'SQL_ASCII' TEMPLATE template0
        LOCALE_PROVIDER libc LOCALE 'C'"""
    )
    with psycopg.connect(postgres_url, dbname="legacy") as connection:
        connection.execute(
            """CREATE TABLE t AS SELECT (ARRAY['Zürich', 'Bern'])[i % 2 + 1] AS "città",
            (ARRAY['sì', 'no'])[i % 2 + 1] AS y FROM generate_series(1, 40) AS i""".encode()
        )
        source = sqltree.connect(connection).table("t")
        model = sqltree.SLIQClassifier().fit(source, "y")
        assert model.tree_.nodes[0].split.groups == (("Bern",), ("Zürich",))
        assert list(model.predict(source)[:2]) == ["no", "sì"]
        assert fetch_value(connection, "SHOW client_encoding") == b"SQL_ASCII"


def test_unbounded_numeric_fits_as_feature_category_and_target(db):
    source = db.sql(
        """SELECT CAST(power(1.05, i) AS numeric) AS x, CAST(i % 3 AS numeric) AS code,
        CAST(CAST(i > 300 AS int) AS numeric) AS y FROM generate_series(1, 600) AS i"""
    )
    model = sqltree.SLIQClassifier().fit(source, "y", categorical=["code"])
    assert (model.get_n_leaves(), model.score(source)) == (2, 1)
    assert source.df()["x"].dtype == float


def test_idle_connection_is_left_idle_with_its_settings(connection):
    fit_counts(sqltree.connect(connection).table("loans"))
    assert connection.info.transaction_status is psycopg.pq.TransactionStatus.IDLE
    assert fetch_value(connection, "SELECT source FROM pg_settings WHERE name = 'jit'") == "default"


def test_open_transaction_survives_an_error_and_keeps_its_settings(connection):
    connection.execute("CREATE TEMP TABLE notes AS SELECT i FROM generate_series(0, 9) AS i")
    connection.execute("SET LOCAL work_mem = '5MB'")
    db = sqltree.connect(connection)
    with pytest.raises(DatabaseError, match="division by zero"):
        fit_counts(db.sql("SELECT 1 / i AS x, i > 4 AS y FROM notes"))
    assert fit_counts(db.table("loans")) == EXPECTED_COUNTS
    assert fetch_value(connection, "SHOW work_mem") == "5MB"
    connection.commit()
    assert fetch_value(connection, "SHOW work_mem") == "4MB"
    query = "SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()"
    assert fetch_value(connection, query) == "notes"


def test_sigint_cancels_the_running_statement(connection):
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    query = "SELECT i AS x, i > 4 AS y FROM generate_series(1, 9) AS i, pg_sleep(600)"
    with pytest.raises(KeyboardInterrupt):
        source = sqltree.connect(connection).sql(query)
        fit_counts(source, trace=lambda sql: "pg_sleep" in sql and timer.start())
    assert fetch_value(connection, "SHOW enable_nestloop") == "on"


def test_read_only_transaction_scores_but_does_not_fit(connection):
    connection.execute("SET TRANSACTION READ ONLY")
    loans = sqltree.connect(connection).table("loans")
    with pytest.raises(DatabaseError, match=r"read-only.*temporary tables"):
        fit_counts(loans)
    assert list(fit_stump().predict(loans)).count("a") == 2


def test_address_is_read_only_by_default(admin, postgres_url):
    with sqltree.connect(postgres_url) as db, pytest.raises(InputError, match="read_only=False"):
        fit_stump().scored(db.table("loans")).to_view("scores")


def test_failed_transaction_is_reported(connection):
    with pytest.raises(psycopg.Error):
        connection.execute("SELECT 1 / 0")
    with pytest.raises(DatabaseError, match="Roll it back"):
        sqltree.connect(connection).table("loans")


@pytest.mark.parametrize("marker", ['"loans"', "histograms"])
def test_lost_connection_is_reported(admin, connection, marker):
    def terminate_backend(sql):
        if marker in sql and not connection.closed:
            admin.execute(f"SELECT pg_terminate_backend({connection.info.backend_pid}, 5000)")

    with pytest.raises(DatabaseError, match="connection to PostgreSQL was lost"):
        fit_counts(sqltree.connect(connection).table("loans"), trace=terminate_backend)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://postgres:{password}@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://analyst:{password}@127.0.0.1:{port}/absent",
        "postgresql://analyst:{password}%zz@127.0.0.1:{port}/postgres",
        "postgresql://analyst:a@{password}@127.0.0.1:{port}/postgres",
        "postgresql://analyst:{password}/a@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:{port}/postgres?password={password}&absent=1",
        "postgresql://127.0.0.1:{password}/postgres",
        "host=127.0.0.1 port={port} user=postgres password={password}",
        "host=127.0.0.1 port={port} password=a {password}",
        "mysql://analyst:{password}@127.0.0.1:{port}/postgres",
    ],
)
def test_connection_failure_hides_the_password(analyst_url, address):
    with pytest.raises(sqltree.SqlTreeError) as raised:
        sqltree.connect(address.format(password=PASSWORD, port=urlsplit(analyst_url).port))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_commands_never_print_or_save_the_password(admin, analyst_url, tmp_path):
    admin.execute("GRANT SELECT ON loans TO analyst")
    model, report = tmp_path / "model.json", tmp_path / "report.html"
    commands = {
        ("fit", analyst_url, "loans", "--target", "y", "--show-sql", "-o", model): 0,
        ("evaluate", model, analyst_url, "loans"): 0,
        ("report", model, analyst_url, "loans", "-o", report): 0,
        ("fit", analyst_url, "absent", "--target", "y"): 1,
        ("fit", analyst_url, "--target", "y"): 2,
    }
    for arguments, exit_code in commands.items():
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == exit_code, result.output
        assert PASSWORD not in result.output
    assert PASSWORD not in model.read_text() + report.read_text()
