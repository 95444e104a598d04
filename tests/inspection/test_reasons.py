"""Per-row reasons of a single or grouped tree."""

import csv
import io
import sqlite3

import duckdb
import pandas as pd
import pytest
from click.testing import CliRunner
from random_models import build_random_estimator, draw_rows, find_tree_index, store_rows
from read_tables import LEARNERS, database, fitted, source
from sample_trees import MARKUP_TREE
from tables import table

import sqltree
from sqltree.cli import main
from sqltree.estimators.loading import build_estimator

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

REASON_COLUMNS = ["path", "reason_1", "effect_1", "reason_2", "effect_2"]


def get_reason_rows(frame):
    return (
        frame[REASON_COLUMNS]
        .astype(object)
        .where(frame[REASON_COLUMNS].notna(), None)
        .values.tolist()
    )


@pytest.fixture(scope="module")
def loans():
    """A model in which `bad`, the rarer class, is true only for age 20 in city `x`."""
    rows = table(
        """SELECT 20 + i % 4 * 10 AS age, CASE WHEN i % 8 < 4 THEN 'x' ELSE 'z' END AS city,
        age = 20 AND city = 'x' AS bad FROM range(80) AS t(i)"""
    )
    return sqltree.SLIQClassifier(pruning=None).fit(rows, "bad")


def test_reasons_are_ranked_by_how_far_they_move_the_estimate(loans):
    rows = pd.DataFrame({"age": [20, 20, None], "city": ["x", "z", "x"]})
    assert get_reason_rows(loans.explain(rows, reasons=2).df()) == [
        ["age <= 20 and city = x", "city = x", 0.5, "age <= 20", 0.375],
        ["age <= 20 and city = z", "age <= 20", 0.375, None, None],
        ["age > 20", None, None, None, None],
    ]
    for_other_class = loans.explain(rows, positive=False).df()
    assert list(for_other_class["reason_1"].fillna("")) == ["", "city = z", "age is missing"]


def test_exported_reasons_are_for_the_positive_class(loans):
    query = loans.to_sql("t", reasons=2)
    connection = duckdb.connect()
    connection.execute("CREATE TABLE t AS SELECT 20 AS age, 'z' AS city")
    [actual] = get_reason_rows(connection.sql(query).df())
    assert actual == ["age <= 20 and city = z", "age <= 20", 0.375, None, None]


@pytest.mark.parametrize(
    ("direction", "expected"),
    [
        (None, ["age", "Too young", 0.375]),
        ("decrease", ["city", "city = z", -0.5]),
        ("both", ["city", "city = z", -0.5, "age", "Too young", 0.375]),
    ],
)
def test_direction_selects_reasons_and_texts_replace_them(loans, direction, expected):
    options = {"direction": direction, "reason_texts": {"age": "Too young"}}
    frame = loans.explain({"age": [20], "city": ["z"]}, **options).df()
    assert list(frame.loc[0, "feature_1":].dropna()) == expected


def test_a_grouped_models_effects_add_up_to_its_prediction():
    model, rows = build_random_estimator("grouped", 0), draw_rows()
    frame = model.explain(sqltree.connect(store_rows("duckdb", rows)).table("t")).df()
    roots = [model.model_.trees[find_tree_index(model.model_, row)].nodes[0] for row in rows]
    totals = frame.filter(like="effect_").sum(axis=1) + [root.estimate[0] for root in roots]
    assert list(totals) == pytest.approx(list(frame["prediction"]))


def test_an_unseen_value_is_reported_as_unseen(loans):
    actual = loans.explain(pd.DataFrame({"age": [20], "city": ["new"]}), direction="both").df()
    assert actual["reason_1"][0] == "city is unseen"


def test_a_regression_is_its_mean_plus_its_effects():
    model = fitted("SLIQRegressor", 1)
    actual = model.explain(source(1, "fresh"), reasons=5).df()
    effects = actual.filter(like="effect_").astype(float).fillna(0)
    [(mean,)] = database(1).sql("SELECT avg(y) FROM train").fetchall()
    assert list(effects.sum(axis=1) + mean) == pytest.approx(list(actual["prediction"]))
    assert (effects.abs().diff(axis=1).fillna(0) <= 0).all(axis=None)


@pytest.mark.parametrize("learner", LEARNERS)
def test_exported_reasons_agree_on_duckdb_and_sqlite(learner):
    model = fitted(learner, 1)
    actual = model.explain(source(1, "fresh"), reasons=2).df()
    rules = model.rules(complete=True).set_index("leaf")
    assert list(actual["path"]) == list(rules["rule"][actual["leaf"]])
    assert get_reason_rows(
        database(1).sql(model.to_sql("fresh", reasons=2)).df()
    ) == get_reason_rows(actual)
    connection = sqlite3.connect(":memory:")
    rows = database(1).sql("SELECT * REPLACE (day::TEXT AS day) FROM fresh").df()
    rows.to_sql("fresh", connection)
    exported = pd.read_sql(model.to_sql("fresh", dialect="sqlite", reasons=2), connection)
    assert get_reason_rows(exported) == get_reason_rows(actual)


def test_a_fractional_row_gets_no_reason_for_another_class():
    model = fitted("C45Classifier", 2)
    actual = model.explain(source(2, "fresh")).df()
    node_labels = [model.classes_[model.tree_.nodes[leaf].label] for leaf in actual["leaf"]]
    changed = actual[actual["prediction"] != node_labels]
    assert len(changed)
    assert changed["reason_1"].str.contains(" is missing").all()
    assert changed[["effect_1", "reason_2"]].isna().all(axis=None)


def test_added_columns_replace_no_input(loans):
    actual = loans.explain(pd.DataFrame({"age": [20], "city": ["x"], "path": ["mine"]})).df()
    assert (actual["path"][0], actual["path_1"][0]) == ("mine", "age <= 20 and city = x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasons": -1}, "reasons must be"),
        ({"reasons": 1, "direction": "up"}, "direction must be"),
        ({"reasons": 1, "reason_texts": {"agee": "Age"}}, "Did you mean 'age'"),
        ({"reasons": 1, "reason_texts": ["age"]}, "reason_texts must map"),
        ({"direction": "both"}, "need reasons=N"),
    ],
)
def test_an_invalid_parameter_is_named(loans, options, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        loans.to_sql("t", **options)


def test_command_prints_no_formula(tmp_path):
    build_estimator(MARKUP_TREE).save(tmp_path / "m.json")
    pd.DataFrame({MARKUP_TREE.features[0].name: ["年龄", "=2"]}).to_parquet(
        tmp_path / "rows.parquet"
    )
    files = [str(tmp_path / name) for name in ("m.json", "rows.parquet")]
    result = CliRunner().invoke(main, ["explain", *files, "--reasons", "1"])
    header, *rows = csv.reader(io.StringIO(result.stdout))
    assert header[-4:] == ["path", "feature_1", "reason_1", "effect_1"] and len(rows) == 2
    assert not [cell for row in (header, *rows) for cell in row if cell.startswith(tuple("=+-@"))]


def test_command_takes_a_direction_and_texts(loans, tmp_path):
    loans.save(tmp_path / "model.json")
    (tmp_path / "rows.csv").write_text("age,city\n20,z\n")
    arguments = ["explain", str(tmp_path / "model.json"), str(tmp_path / "rows.csv")]
    arguments += ["--direction", "decrease", "--reason-text", "city=Region = low risk"]
    [record] = csv.DictReader(io.StringIO(CliRunner().invoke(main, arguments).stdout))
    assert (record["feature_1"], record["reason_1"]) == ("city", "Region = low risk")
