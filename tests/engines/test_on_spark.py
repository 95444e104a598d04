"""The shared engine suite on a Spark session, and Spark's own plans."""

import os
import shutil
from functools import partial

import duckdb
import pytest
from engine_suite import ROWS, TABLE, Backend, EngineSuite, assert_same_tree
from loaders import load_spark
from sqltree_process import QUICK_JVM, run_sqltree

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from benchmarks.servers import SPARK_ENVIRONMENT, SPARK_SETTINGS, spark_session
from sqltree.errors import DatabaseError
from sqltree.model.schema import DataType

pytest.importorskip("pyspark", reason="Spark's tests need the [spark] extra")
if not shutil.which("java"):
    pytest.skip("Spark's tests need Java 17", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")


@pytest.fixture(scope="class")
def backend(tmp_path_factory):
    settings = QUICK_JVM | {"spark.sql.session.timeZone": "America/New_York"}
    with spark_session("local[2]", settings) as session:

        def execute(sql):
            return [row.asDict() for row in session.sql(sql).collect()]

        load = partial(load_spark, session, directory=tmp_path_factory.mktemp("spark"))
        load(TABLE, ROWS)
        unsupported = (DataType.TIME, "infinity", "(BC)")
        yield Backend(
            "spark",
            session,
            load,
            execute,
            partial(get_state, session),
            max_depth=3,
            unsupported=unsupported,
        )


def get_state(session):
    tables = [row.tableName for row in session.sql("SHOW TABLES").collect()]
    return tables, count_stored_rdds(session), dict(session.conf.getAll)


def count_stored_rdds(session):
    return len(session.sparkContext._jsc.getPersistentRDDs())


class TestSpark(EngineSuite):
    def test_long_case_is_not_compiled(self, backend):
        # With the fallback off, a method past Java's 64 KB is an error and not just logged.
        rows = duckdb.sql(agrawal(15_000)).to_arrow_table()
        model = sqltree.SLIQClassifier(pruning=None).fit(rows, "y", categorical=CATEGORICAL)
        assert model.get_n_leaves() > 1000
        backend.load("applicants", rows)
        backend.connection.conf.set("spark.sql.codegen.fallback", "false")
        try:
            actual = model.apply(backend.db.table("applicants"))
        finally:
            backend.connection.conf.unset("spark.sql.codegen.fallback")
        assert sorted(actual) == sorted(model.apply(rows))

    def test_text_is_compared_by_its_bytes_whatever_its_collation(self, backend):
        rows = backend.db.sql(
            """SELECT x COLLATE UTF8_LCASE AS `${x}`, x = 'a' AS y
            FROM VALUES ('a'), ('A'), ('a'), ('A') AS letters(x)"""
        )
        model = sqltree.SLIQClassifier(pruning=None).fit(rows, "y")
        assert model.tree_.nodes[0].split.groups == (("A",), ("a",))
        assert model.tree_.features[0].name == "${x}"

    def test_failing_task_gives_one_line_and_leaves_nothing_behind(self, backend):
        before = backend.get_state()
        rows = backend.db.sql("SELECT 1 / id AS x, id > 4 AS y FROM range(10)")
        with pytest.raises(DatabaseError, match="DIVIDE_BY_ZERO") as raised:
            sqltree.SLIQClassifier().fit(rows, "y")
        assert "\n" not in str(raised.value)
        assert backend.get_state() == before


def test_cluster_with_real_executors_gives_duckdbs_tree(tmp_path):
    # Enough rows that the lists stay spread over the executors.
    rows = duckdb.sql(agrawal(120_000)).to_arrow_table()
    model = sqltree.SLIQClassifier(max_depth=3)
    expected = model.fit(rows, "y", categorical=CATEGORICAL).tree_
    with spark_session("local-cluster[2,1,1024]", QUICK_JVM) as session:
        load_spark(session, "loans", rows, tmp_path)
        before, lineages = get_state(session), []

        def record_lineage(sql):
            if "refinement_histograms" in sql:
                names = get_state(session)[0]
                rdds = (session.table(name)._jdf.queryExecution().toRdd() for name in names)
                lineages.append(max(len(rdd.toDebugString().splitlines()) for rdd in rdds))

        loans = sqltree.connect(session).table("loans")
        actual = model.fit(loans, "y", categorical=CATEGORICAL, trace=record_lineage).tree_
        assert_same_tree(actual, expected)
        assert get_state(session) == before
        assert len(lineages) >= 3
        assert len(set(lineages)) == 1
        # The driver is listed too.
        assert len(session.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) == 3


def test_command_line_starts_a_session(tmp_path):
    settings = "".join(f"{name} {value}\n" for name, value in (SPARK_SETTINGS | QUICK_JVM).items())
    (tmp_path / "spark-defaults.conf").write_text(settings)
    environment = os.environ | SPARK_ENVIRONMENT | {"SPARK_CONF_DIR": str(tmp_path)}
    query = "SELECT id AS x, id > 49 AS y FROM range(100)"
    run = run_sqltree(
        "fit", "spark:local[1]", "--query", query, "--target", "y", cwd=tmp_path, env=environment
    )
    assert run.returncode == 0, run.stderr
    assert "x <= 49" in run.stdout.replace("≤", "<=")
