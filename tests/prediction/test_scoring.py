"""A single tree's predictions and exports, against a naive traversal of the tree."""

import math
import random
import sqlite3
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from random_trees import (
    FEATURES,
    build_tree_estimator,
    draw_tree_rows,
    store_tree_rows,
    traverse_tree,
)
from sample_trees import build_chain_tree, build_stump
from tables import pairs, table

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.limits import MAX_DEPTH
from sqltree.model.labels import CostMatrix
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import CategorySplit, Fallback, RangeSplit
from sqltree.queries.dialects import get_dialect

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

DIALECTS = ["duckdb", "sqlite"]
COSTS = ((0, 1.3, 9.1), (2.2, 0, 1.7), (5.9, 3.1, 0))


def assert_export_matches_reference(model, dialect, rows):
    tree = model.tree_
    actual = store_tree_rows(dialect, rows).execute(model.to_sql("t", dialect=dialect)).fetchall()
    for row, (_, _, text_value, prediction, leaf, *probabilities) in zip(rows, actual, strict=True):
        node_id, estimate = traverse_tree(tree, row)
        assert (text_value, leaf) == (row[2], node_id)
        if tree.is_regression:
            assert prediction == pytest.approx(estimate[0], abs=1e-12)
        else:
            assert probabilities == pytest.approx(estimate, abs=1e-12)
            assert (
                prediction
                == tree.classes[CostMatrix(tree.metadata.decision_costs).choose_label(estimate)]
            )


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_export_matches_the_reference_for_all_split_types(dialect, seed):
    options = [{}, {"costs": COSTS}, {"classes": ()}][seed % 3]
    assert_export_matches_reference(
        build_tree_estimator(seed, seed * 2, **options), dialect, draw_tree_rows(seed)
    )


@pytest.mark.parametrize("seed", range(4))
def test_arrays_match_the_reference_for_all_split_types(seed):
    model, rows = build_tree_estimator(seed, costs=COSTS if seed % 2 else ()), draw_tree_rows(seed)
    source = sqltree.connect(store_tree_rows("duckdb", rows)).table("t")
    node_ids, estimates = zip(*(traverse_tree(model.tree_, row) for row in rows), strict=True)
    labels = [
        CostMatrix(model.tree_.metadata.decision_costs).choose_label(each) for each in estimates
    ]
    assert list(model.apply(source)) == list(node_ids)
    np.testing.assert_allclose(model.predict_proba(source), estimates, atol=1e-12)
    assert list(model.predict(source)) == list(model.classes_[labels])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_large_tree_with_fractional_rows_runs(dialect):
    assert_export_matches_reference(
        build_tree_estimator(1, 120, classes=("a", "b")), dialect, draw_tree_rows(1, 50)
    )


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("missing", [1, Fallback.SPREAD])
def test_the_deepest_tree_runs(dialect, missing):
    tree = build_chain_tree(MAX_DEPTH)
    nodes = tuple(
        replace(node, split=replace(node.split, feature=1, missing=missing)) if node.split else node
        for node in tree.nodes
    )
    model = build_estimator(replace(tree, nodes=nodes).replace_metadata(features=FEATURES))
    assert_export_matches_reference(
        model, dialect, [(0.0, x, "a") for x in (0, 57, MAX_DEPTH - 1, MAX_DEPTH, None)]
    )


def test_sql_for_fractional_rows_grows_linearly():
    small, large = (
        len("".join(build_tree_estimator(2, splits).to_sql("t").split())) for splits in (12, 96)
    )
    assert large < 12 * small


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_split_with_thousands_of_values_runs(dialect):
    words = [f"{number}é" for number in range(4000)]
    split = CategorySplit(2, (tuple(words[::2]), tuple(words[1::2])), 0, 1)
    model = build_estimator(
        build_stump(split, [(3, 0), (0, 2)]).replace_metadata(features=FEATURES)
    )
    assert_export_matches_reference(
        model, dialect, [(0.0, 0, word) for word in [*words[::37], "other", None]]
    )


def test_sqlite_reads_each_double_exactly():
    rng, dialect = random.Random(0), get_dialect("sqlite")
    values = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(500)]
    values += [rng.uniform(-1, 1) * 10 ** rng.randrange(-9, 9) for _ in range(20_000)]
    connection = sqlite3.connect(":memory:")
    for value in [each for each in values if not math.isnan(each)] + [5e-324, math.inf]:
        query = f"SELECT {dialect.build_double(value).sql('sqlite')}"
        assert connection.execute(query).fetchall() == [(value,)]


def build_threshold_model(threshold, kind):
    return build_estimator(
        build_stump(RangeSplit(0, (threshold,), 0), [(2, 0), (0, 1)], column=Column("x", kind))
    )


@pytest.mark.parametrize(
    ("kind", "threshold", "scored_as", "values"),
    [
        (DataType.INTEGER, "2", "DOUBLE", ["2", "2.4", "NaN"]),
        (DataType.INTEGER, "2", "VARCHAR", ["2", "2.4", None]),
        (
            DataType.INTEGER,
            "9007199254740992",
            "VARCHAR",
            ["9007199254740992", "9007199254740993", None],
        ),
        (DataType.INTEGER, "0", "BOOLEAN", ["false", "true", None]),
        (DataType.FLOAT64, "2.5", "INTEGER", ["2", "3", None]),
        (DataType.FLOAT64, "0.1", "DECIMAL(9, 3)", ["0.1", "0.101", None]),
        (DataType.FLOAT32, "0.7", "DOUBLE", ["0.7", "0.7001", "NaN"]),
        (DataType.FLOAT32, "0.1", "FLOAT", ["0.1", "0.10000001", "NaN"]),
        (DataType.DATE, "2024-01-31", "TIMESTAMP", ["2024-01-31 23:00:00", "2024-02-01", None]),
        (DataType.DATE, "2024-01-31", "VARCHAR", ["2024-01-31", "2024-02-01", None]),
    ],
)
def test_a_scored_column_may_have_another_type(kind, threshold, scored_as, values):
    assert list(
        build_threshold_model(threshold, kind).predict(pairs(scored_as, values, "aba"))
    ) == list("aba")


def test_sqlite_compares_timestamps_in_any_iso_format():
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE t (x)")
    times = ["2024-01-31T12:00:00.500000", "2024-01-31 12:00:00", "2024-01-31 12:00:00.500001"]
    connection.executemany("INSERT INTO t VALUES (?)", [(time,) for time in times])
    query = build_threshold_model("2024-01-31 12:00:00.5", DataType.TIMESTAMP).to_sql(
        "t", dialect="sqlite"
    )
    assert [row[1] for row in connection.execute(query)] == list("aab")


def test_sqlite_refuses_a_type_that_it_lacks_and_a_missing_column():
    with pytest.raises(sqltree.SqlTreeError, match="SQLite has no type"):
        build_threshold_model("1 day", DataType.INTERVAL).to_sql("t", dialect="sqlite")
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        store_tree_rows("sqlite", [(0, 0, "a")]).execute(
            build_threshold_model("1", DataType.INTEGER).to_sql("t", dialect="sqlite")
        )


def test_text_codes_match_a_frame_that_stores_them_as_floats():
    split = CategorySplit(0, (("1",), ("2",)), 0, 0)
    model = build_estimator(build_stump(split, [(2, 0), (0, 1)], column=Column("x", DataType.TEXT)))
    assert list(model.predict(pd.DataFrame({"x": [1, 2, None]}))) == list("aba")


def test_an_empty_column_of_any_type_is_missing():
    frame = pd.DataFrame({"x": [np.nan, np.nan]})
    assert list(build_threshold_model("2024-01-31", DataType.DATE).predict(frame)) == ["a", "a"]


def test_columns_match_by_name_and_only_used_ones_are_needed():
    tree = build_threshold_model("2", DataType.INTEGER).tree_
    model = build_estimator(tree.replace_metadata(features=(*tree.features, *FEATURES)))
    assert list(model.predict(table("SELECT 9 AS other, 3 AS X"))) == ["b"]
    with pytest.raises(ValueError, match=r"no column 'x'.*Did you mean 'xx'"):
        model.predict(table("SELECT 3 AS xx"))


def test_no_output_replaces_an_input():
    source = table("SELECT 3 AS x, 'mine' AS PREDICTION, 'mine' AS leaf")
    model = build_estimator(
        build_stump(RangeSplit(0, ("2",), 0), [(2, 0), (0, 1)], classes=("A", "a"))
    )
    assert model.scored(source).df().iloc[0].to_dict() == {
        **{"x": 3, "PREDICTION": "mine", "leaf": "mine", "prediction_1": "a", "leaf_1": 2},
        **{"probability_A": 0, "probability_a_1": 1},
    }
    exported = source.engine.connection.execute(model.to_sql("t")).fetchall()
    assert exported == [(3, "mine", "mine", "a", 2, 0, 1)]


def test_a_row_with_a_missing_value_averages_the_branches():
    rows = pd.DataFrame({"x": list("ppppppqqqq"), "y": list("aaaaabbbbb")})
    model = sqltree.C45Classifier(pruning=None).fit(rows, "y")
    [probabilities] = model.predict_proba(pd.DataFrame({"x": [None]}))
    assert probabilities == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_single_leaf_is_valid_sql(dialect):
    assert_export_matches_reference(
        build_tree_estimator(0, 0, classes=("only",)), dialect, draw_tree_rows(0, 3)
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_threshold_decides_the_class_of_a_fractional_row(dialect):
    rows = pd.DataFrame({"x": list("ppppppqqqq"), "y": list("aaaaabbbbb")})
    model = sqltree.C45Classifier(pruning=None).fit(rows, "y", positive="b")
    for threshold, expected in ((0.45, "b"), (0.55, "a")):
        expression = model.set_threshold(threshold).to_sql_expression(dialect=dialect)
        query = f"SELECT {expression} FROM (SELECT CAST(NULL AS TEXT) AS x)"
        connection = store_tree_rows(dialect, draw_tree_rows(0, 1))
        assert connection.execute(query).fetchall() == [(expected,)]
        assert list(model.predict(pd.DataFrame({"x": [None]}))) == [expected]
