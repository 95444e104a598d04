"""Exported SQL: table names, `keep`, scalar expressions and dbt models."""

import os
import shutil
import subprocess
import sys

import duckdb
import jinja2
import pandas as pd
import pytest
from click.testing import CliRunner
from random_models import build_random_estimator, draw_rows, fetch_frame, store_rows
from sample_trees import build_stump

import sqltree
from sqltree.cli import main
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import CategorySplit, RangeSplit

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

STUMP = build_estimator(build_stump(RangeSplit(0, ("2",), 0), [(3, 0), (0, 1)]))


def test_a_table_name_is_never_read_as_sql():
    connection = duckdb.connect()
    connection.execute('CREATE SCHEMA "a.b"; CREATE TABLE "a.b"."t; --" AS SELECT 3 AS x')
    assert connection.execute(STUMP.to_sql('"a.b".t; --')).fetchall() == [(3, "b", 2, 0, 1)]


def test_an_unknown_dialect_lists_the_dialects():
    with pytest.raises(ValueError, match=r"one of .*postgres"):
        STUMP.to_sql("t", dialect="oracle")


def test_export_imports_no_driver_and_no_data_library():
    script = """
import sys, sqltree
model = sqltree.load("fixtures/model-v1.json")
for dialect in ("duckdb", "postgres", "spark", "sqlite"):
    model.to_sql("t", dialect=dialect)
print(*{"psycopg", "pyspark", "sqlite3", "sklearn", "pandas", "numpy"} & sys.modules.keys())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("\n", "")


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
@pytest.mark.parametrize("keep", [[], "city", ["tier", "age", "tier"]])
def test_keep_selects_input_columns(dialect, keep):
    estimator, connection = build_random_estimator("forest", 3), store_rows(dialect, draw_rows())
    everything = fetch_frame(connection, estimator.to_sql("t", dialect=dialect))
    actual = fetch_frame(connection, estimator.to_sql("t", dialect=dialect, keep=keep))
    names = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    pd.testing.assert_frame_equal(actual, everything[[*names, *everything.columns[5:]]])
    connection.close()


def test_no_output_replaces_a_kept_column():
    connection = duckdb.connect()
    connection.execute("CREATE TABLE t AS SELECT 3 AS x, 'mine' AS prediction")
    frame = fetch_frame(connection, STUMP.to_sql("t", keep="prediction"))
    assert (frame["prediction"][0], frame["prediction_1"][0]) == ("mine", "b")


def test_an_expression_can_be_used_in_any_clause():
    probability = STUMP.to_sql_expression("probability", table_alias="loan")
    query = f"""SELECT loan.x, 10 * {STUMP.to_sql_expression("leaf", table_alias="loan")}
        FROM range(5) AS loan(x), range(1) AS other(x) WHERE {probability} > 0.5 ORDER BY 1"""
    assert duckdb.connect().execute(query).fetchall() == [(3, 20), (4, 20)]


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (lambda: STUMP.to_sql_expression("predictions"), "no output .*Did you mean 'prediction'"),
        (lambda: STUMP.to_sql_expression("leaf", table_alias="a b"), "table_alias must be"),
        (lambda: build_random_estimator("forest", 2).to_sql_expression("leaf"), "no output 'leaf'"),
        (lambda: STUMP.to_sql("t", keep=3), "keep must be"),
        (lambda: STUMP.to_sql("t", format="jinja"), "format must be"),
        (lambda: STUMP.to_sql("a.b.c", format="dbt"), "A dbt table is"),
    ],
)
def test_an_invalid_parameter_is_named(export, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        export()


@pytest.mark.parametrize(
    ("table", "options", "reference"),
    [
        ("{{ ref('loans') }}", {}, "{{ ref('loans') }}"),
        ("loans", {"format": "dbt"}, "{{ ref('loans') }}"),
        ("raw.loans", {"format": "dbt"}, "{{ source('raw', 'loans') }}"),
    ],
)
def test_a_dbt_model_renders_to_the_plain_query(table, options, reference):
    texts = ("{{a}}", "{#", "{% endraw %}", "{{{", "a{\r\nb", "{")
    split = CategorySplit(0, (texts, ("b",)), 1, 1)
    tree = build_stump(
        split, [(1, 0), (0, 1)], classes=("{%", "}}"), column=Column("{{x}}", DataType.TEXT)
    )
    estimator = build_estimator(tree)
    template = estimator.to_sql(table, reasons=1, **options)
    assert reference in template
    rendered = jinja2.Template(template).render(ref=lambda _: '"t"', source=lambda *_: '"t"')
    assert rendered == estimator.to_sql("t", reasons=1)


def test_dbt_run_agrees_with_predict(tmp_path):
    dbt = os.environ.get("SQLTREE_TEST_DBT") or shutil.which("dbt")
    if not dbt:
        pytest.skip("Set SQLTREE_TEST_DBT to a dbt executable that has dbt-duckdb.")
    rows, database = draw_rows(), tmp_path / "warehouse.duckdb"
    source = sqltree.connect(store_rows("duckdb", rows)).table("t")
    source.df().to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "dbt_project.yml").write_text("{name: demo, profile: demo}")
    (tmp_path / "profiles.yml").write_text(
        f"demo: {{target: dev, outputs: {{dev: {{type: duckdb, path: '{database}'}}}}}}"
    )
    (tmp_path / "models").mkdir()
    (tmp_path / "models/loans.sql").write_text(f"SELECT * FROM '{tmp_path / 'rows.parquet'}'")
    tree = sqltree.SLIQClassifier(pruning=None).fit(source, "region")
    tree.save(tmp_path / "tree.json")
    arguments = ["sql", str(tmp_path / "tree.json"), "loans", "--format", "dbt", "--reasons", "2"]
    (tmp_path / "models/tree.sql").write_text(CliRunner().invoke(main, arguments).stdout)
    boosting = build_random_estimator("boosting", 3)
    (tmp_path / "models/boosting.sql").write_text(boosting.to_sql("{{ ref('loans') }}", reasons=2))

    command = [dbt, "run", "--no-send-anonymous-usage-stats", "--profiles-dir", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    with duckdb.connect(database) as connection:
        for name, estimator in (("tree", tree), ("boosting", boosting)):
            expected = estimator.explain(source, reasons=2).df()
            actual = connection.execute(f"FROM {name}").df()
            pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
