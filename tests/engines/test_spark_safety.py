"""On Spark, a replace destroys no input, and the caller's session is left as it was."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqltree_process import QUICK_JVM, fit_stump

import sqltree
from benchmarks.servers import spark_session
from sqltree.errors import DatabaseError, InputError

pytest.importorskip("pyspark", reason="Spark's tests need the [spark] extra")
if not shutil.which("java"):
    pytest.skip("Spark's tests need Java 17", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet", "ignore:.*alone predicts")


@pytest.fixture(scope="module")
def session():
    with spark_session("local[2]", QUICK_JVM) as session:
        session.sql("CREATE TABLE loans USING parquet AS SELECT id AS x, id > 4 AS y FROM range(9)")
        yield session


@pytest.fixture
def db(session):
    return sqltree.connect(session)


def test_replace_refuses_a_table_that_is_read_by_name(session, db):
    session.sql("CREATE VIEW part AS SELECT * FROM loans WHERE x = 1")
    session.table("loans").limit(1).createTempView("framed")
    subquery = "(SELECT (SELECT max(x) FROM loans) AS x)"
    for name in ("loans", "default.loans", "part", "framed", subquery):
        with pytest.raises(InputError, match="what it reads from"):
            fit_stump().scored(db.sql(f"SELECT * FROM {name}")).to_table("loans", replace=True)


def test_replace_refuses_a_table_that_is_read_by_path(session, db):
    session.sql("CREATE TABLE stored USING parquet AS SELECT * FROM loans")
    path = f"{session.conf.get('spark.sql.warehouse.dir')}/stored"
    session.read.parquet(path).cache().createTempView("cached")
    for name in (f"parquet.`{path}`", "cached"):
        scored = fit_stump().scored(db.sql(f"SELECT x FROM {name}"))
        with pytest.raises(InputError, match="what it reads from"):
            scored.to_table("stored", replace=True)
    assert session.table("stored").columns == ["x", "y"]


def test_failed_replace_keeps_the_old_table(session, db):
    for _ in range(2):
        fit_stump().scored(db.table("loans")).to_table("scores", replace=True)
    before = session.sql("SHOW TABLES").collect()
    with pytest.raises(DatabaseError, match="DIVIDE_BY_ZERO"):
        failing = db.sql("SELECT 1 / x AS x FROM loans")
        fit_stump().scored(failing).to_table("scores", replace=True)
    assert (session.table("scores").count(), session.sql("SHOW TABLES").collect()) == (9, before)


def test_table_never_replaces_a_temporary_view(session, db):
    session.range(3).createTempView("mine")
    with pytest.raises(InputError, match="is a view"):
        fit_stump().scored(db.table("loans")).to_table("mine", replace=True)
    assert session.table("mine").count() == 3


def test_view_of_a_temporary_view_is_temporary(session, db):
    session.sql("SELECT 1 AS x").createTempView("transient")
    for _ in range(2):
        fit_stump().scored(db.table("loans")).to_view("permanent_scores", replace=True)
        fit_stump().scored(db.table("transient")).to_view("transient_scores", replace=True)
    is_temporary = {row.tableName: row.isTemporary for row in session.sql("SHOW TABLES").collect()}
    assert (is_temporary["permanent_scores"], is_temporary["transient_scores"]) == (False, True)


def test_other_threads_never_see_job_settings(session, db):
    name = "spark.sql.shuffle.partitions"
    values = {session.conf.get(name)}
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(sqltree.SLIQClassifier(max_depth=1).fit, db.table("loans"), "y")
        while not wait([fit], timeout=0.02).done:
            values.add(session.conf.get(name))
    assert (fit.result().tree_.nodes[0].rows, len(values)) == (9, 1)


def test_address_in_a_worker_thread_leaves_the_session_running(session):
    def count_rows():
        with sqltree.connect("spark:") as db:
            return len(db.table("loans").df())

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_rows).result() == 9
    assert session.range(3).count() == 3
