"""Trees that are scored by joins or list lookups, against a naive traversal of the tree."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pytest
from random_models import force_joins
from random_trees import build_tree_estimator, draw_tree_rows, store_tree_rows, traverse_tree
from sample_trees import build_chain_tree, build_node, build_stump
from tables import pairs, table

import sqltree
from sqltree.errors import LimitError
from sqltree.estimators.loading import build_estimator
from sqltree.limits import MAX_DEPTH, MAX_EXPRESSED_LEAVES
from sqltree.model.labels import CostMatrix
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import CategorySplit, Fallback, RangeSplit

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")


@pytest.mark.parametrize("seed", [0, 3, 6, 7])
@pytest.mark.parametrize("use_lists", [False, True])
def test_joins_and_lists_match_the_reference_for_all_split_types(seed, use_lists):
    model = build_tree_estimator(seed, 1 + seed * 3, **({"classes": ()} if seed % 2 else {}))
    tree, rows = model.tree_, draw_tree_rows(seed)
    connection = store_tree_rows("duckdb", rows)
    with force_joins(use_lists=use_lists):
        query = model.scored(sqltree.connect(connection).table("t")).sql
    assert ("successors" if use_lists else "LEFT JOIN") in query
    actual = connection.execute(query).fetchall()
    for row, (_, _, text_value, prediction, leaf, *probabilities) in zip(rows, actual, strict=True):
        node_id, estimate = traverse_tree(tree, row)
        assert (text_value, leaf) == (row[2], node_id)
        assert (probabilities or [prediction]) == pytest.approx(estimate, abs=1e-12)
        assert (
            not probabilities or prediction == tree.classes[CostMatrix(()).choose_label(estimate)]
        )


@pytest.mark.parametrize("seed", range(2))
def test_packed_reasons_are_the_same(seed):
    model = build_tree_estimator(seed, 20)
    source = sqltree.connect(store_tree_rows("duckdb", draw_tree_rows(seed))).table("t")
    with force_joins():
        actual = model.explain(source).df()
    pd.testing.assert_frame_equal(actual, model.explain(source).df())


@pytest.mark.parametrize(
    ("kind", "split", "type_name", "values"),
    [
        (DataType.FLOAT32, RangeSplit(0, ("0.1",), 1), "FLOAT", ["0.1", "0.10000001"]),
        (DataType.INTEGER, RangeSplit(0, (str(2**53),), 1), "BIGINT", [2**53, 2**53 + 1]),
        (DataType.INTEGER, RangeSplit(0, ("-2",), 1), "DECIMAL(38, 20)", ["-2", "-1." + "9" * 20]),
        (DataType.FLOAT64, RangeSplit(0, ("-inf",), 1), "DOUBLE", ["-inf", "-1e308"]),
        (DataType.DATE, RangeSplit(0, ("2024-01-31",), 1), "DATE", ["2024-01-31", "infinity"]),
        (DataType.TEXT, RangeSplit(0, (), 1), "TEXT", ["a", None]),
        (DataType.INTERVAL, RangeSplit(0, ("1 month",), 1), "INTERVAL", ["30 days", "31 days"]),
        (DataType.FLOAT32, CategorySplit(0, (("0.1",), ()), 1, 1), "FLOAT", ["0.1", "0.2"]),
        (DataType.TEXT, CategorySplit(0, (("012",), ()), 1, 1), "INT", [12, 120]),
        (DataType.TEXT, CategorySplit(0, (("a",), ()), 1, 1), "TEXT", [" A ", "b"]),
    ],
)
@pytest.mark.parametrize("use_lists", [False, True])
def test_joins_and_lists_compare_values_exactly(kind, split, type_name, values, use_lists):
    model = build_estimator(build_stump(split, [(1, 0), (0, 1)], column=Column("x", kind)))
    with force_joins(use_lists=use_lists):
        assert list(model.predict(pairs(type_name, values, "ab"))) == ["a", "b"]


@pytest.mark.parametrize(("type_name", "first"), [("FLOAT", 2**24), ("DOUBLE", 2**53)])
def test_a_row_that_equals_two_categories_is_scored_once(type_name, first):
    split = CategorySplit(0, ((str(first),), (str(first + 1),)), 1, 1)
    model = build_estimator(
        build_stump(split, [(1, 0), (0, 1)], column=Column("x", DataType.INTEGER))
    )
    rows = pairs(type_name, [first, 0], "ab")
    with force_joins():
        actual = list(model.predict(rows))
    assert actual == list(model.predict(rows))


def test_a_row_that_equals_two_local_times_is_scored_once():
    split = CategorySplit(0, (("2020-03-08 02:30:00",), ("2020-03-08 03:30:00",)), 1, 1)
    model = build_estimator(
        build_stump(split, [(1, 0), (0, 1)], column=Column("x", DataType.TIMESTAMP))
    )
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'America/New_York'")
    rows = sqltree.connect(connection).sql("SELECT TIMESTAMPTZ '2020-03-08 03:30:00' AS x")
    with force_joins():
        assert len(model.predict(rows)) == 1


def test_joins_keep_row_order_under_a_descending_default_order():
    model, connection = build_tree_estimator(0, 12), store_tree_rows("duckdb", draw_tree_rows(0))
    rows = sqltree.connect(connection).table("t")
    expected = list(model.apply(rows))
    connection.execute("SET default_order = 'DESC'")
    with force_joins():
        assert list(model.apply(rows)) == expected != expected[::-1]


def test_rows_scored_by_joins_can_be_scored_again():
    model = build_tree_estimator(0, 12)
    source = sqltree.connect(store_tree_rows("duckdb", draw_tree_rows(0))).table("t")
    with force_joins():
        actual = model.scored(model.scored(source)).df()
    pd.testing.assert_frame_equal(actual, model.scored(model.scored(source)).df())


def test_joins_reach_the_maximum_depth():
    rows = table(f"SELECT i AS x FROM range({MAX_DEPTH + 1}) AS r(i)")
    with force_joins():
        actual = build_estimator(build_chain_tree(MAX_DEPTH)).apply(rows)
    assert list(actual) == [*range(1, 2 * MAX_DEPTH, 2), 2 * MAX_DEPTH]


@pytest.fixture(scope="module")
def huge_model():
    """A leaf for each integer up to the limit."""
    stump = build_stump(
        RangeSplit(0, ("0",), 0), [(1, 0), (0, 1)], column=Column("x", DataType.FLOAT64)
    )
    root, *leaves = stump.nodes
    ids = range(1, MAX_EXPRESSED_LEAVES + 2)
    split = RangeSplit(0, tuple(map(str, range(MAX_EXPRESSED_LEAVES))), Fallback.STAY)
    root = replace(root, split=split, children=tuple(ids))
    return build_estimator(replace(stump, nodes=(root, *(leaves[node_id % 2] for node_id in ids))))


def test_a_huge_tree_keeps_the_order_of_many_rows(huge_model):
    x = np.random.default_rng(0).permutation(300_000)
    expected = np.minimum(x, MAX_EXPRESSED_LEAVES) + 1
    np.testing.assert_array_equal(huge_model.apply(pd.DataFrame({"x": x})), expected)


def test_per_node_expressions_are_refused_above_the_leaf_limit(huge_model):
    for operation in (lambda: huge_model.to_sql("t"), lambda: huge_model.explain({"x": [1]})):
        with pytest.raises(LimitError, match=r"200,000 leaves.*200,001.*max_leaf_nodes"):
            operation()


def test_sqlite_parses_the_fractional_estimate_of_a_wide_tree():
    nodes = []

    def add_subtree(levels):
        """Add two large subtrees among many stumps. Every split divides missing values."""
        node_id = len(nodes)
        nodes.append(build_node((1, 1)))
        if levels >= 0:
            children = tuple(map(add_subtree, [0] * 8 + [levels - 1] * 2 if levels else [-1, -1]))
            thresholds = tuple(map(str, range(len(children) - 1)))
            split = RangeSplit(0, thresholds, Fallback.SPREAD)
            nodes[node_id] = build_node((1, 1), split=split, children=children)
        return node_id

    add_subtree(5)
    tree = replace(build_chain_tree(1), nodes=tuple(nodes))
    query = build_estimator(tree).to_sql("t", dialect="sqlite")
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t AS SELECT NULL AS x")
        [(*_, first, second)] = connection.execute(query)
    assert (first, second) == pytest.approx((0.5, 0.5))
