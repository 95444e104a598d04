"""Cuts are exact in each column's own type, and missing values have a side."""

import math

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables import get_verified_predictions, pairs, table

import sqltree
from sqltree.model.tree import RangeSplit

NEIGHBOURS = [
    ("FLOAT", "0.1", "0.2"),
    ("FLOAT", "0.7", "0.70000005"),
    ("FLOAT", "3.4028233e38", "3.4028235e38"),
    ("DOUBLE", "1.6e308", "1.7e308"),
    ("DOUBLE", "-1.7e308", "1.7e308"),
    ("DOUBLE", "1", repr(math.nextafter(1, 2))),
    ("DOUBLE", "0", "5e-324"),
    ("DOUBLE", "-inf", "inf"),
    ("DOUBLE", "1.7e308", "inf"),
    ("INTEGER", "20240131", "20240132"),
    ("INTEGER", "-2147483648", "2147483647"),
    ("TINYINT", "-128", "127"),
    ("BIGINT", str(2**53), str(2**53 + 1)),
    ("BIGINT", str(-(2**63)), str(2**63 - 1)),
    ("UBIGINT", str(2**64 - 2), str(2**64 - 1)),
    ("HUGEINT", str(2**126), str(2**126 + 1)),
    ("DECIMAL(9,2)", "-0.10", "-0.09"),
    ("DECIMAL(38,18)", "1.000000000000000001", "1.000000000000000002"),
    ("DECIMAL(38,30)", "0.000000000000000000000000000001", "0.000000000000000000000000000002"),
    ("DATE", "2024-02-29", "2024-03-01"),
    ("DATE", "-infinity", "infinity"),
    ("TIME", "23:59:59.999998", "23:59:59.999999"),
    ("TIMETZ", "10:00:00+02", "10:00:00+01"),
    ("TIMESTAMP", "9999-12-31 23:59:59.999998", "9999-12-31 23:59:59.999999"),
    ("TIMESTAMP_S", "2024-01-01 00:00:00", "2024-01-01 00:00:01"),
    ("TIMESTAMP_NS", "2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002"),
    ("TIMESTAMPTZ", "2024-01-01 12:00:00+02", "2024-01-01 11:00:00+00"),
    ("INTERVAL", "1 day", "1 day 1 microsecond"),
    ("INTERVAL", "31 days", "32 days"),
    ("BOOLEAN", "false", "true"),
    ("VARCHAR", "a", "A"),
    ("VARCHAR", "", " "),
    ("ENUM('low', 'high')", "low", "high"),
    ("UUID", "00000000-0000-0000-0000-000000000001", "f0000000-0000-0000-0000-000000000001"),
]


def fit_unpruned(source):
    return sqltree.SLIQClassifier(pruning=None).fit(source, "y")


@pytest.mark.parametrize(("type_name", "low", "high"), NEIGHBOURS)
def test_neighbouring_values_are_separated(tmp_path, type_name, low, high):
    source = pairs(type_name, [low, high], "ab")
    model = fit_unpruned(source)
    assert model.get_n_leaves() == 2
    assert get_verified_predictions(model, source, tmp_path) == ["a", "b"]


@pytest.mark.parametrize("low", [20240131, 2**53])
def test_an_integer_column_gets_an_integer_cut(low):
    model = fit_unpruned(pairs("BIGINT", [low, low + 1], "ab"))
    assert model.tree_.nodes[0].split.cuts == (str(low),)


@pytest.mark.parametrize(
    "value",
    [
        "i * 0.37e0",
        "CAST(i / 7 AS FLOAT)",
        "exp(i / 300)",
        "sinh((i - 5000) / 100)",
        "if(i < 5000, 1e9, 2e9) + i / 1e4",
        "if(i = 9999, 1e300, i)",
        "CAST(i * i * 0.01 AS DECIMAL(12, 2))",
        "4611686018427387904 + i",
        "DATE '2000-01-01' + CAST(i AS INT)",
        "TIMESTAMP '2000-01-01' + to_microseconds(i)",
    ],
)
def test_a_binned_column_of_any_shape_is_cut_at_the_exact_value(tmp_path, value):
    source = table(f"SELECT {value} AS x, i > 6180 AS y FROM range(10000) AS r(i)")
    model = sqltree.SLIQClassifier().fit(source, "y")
    assert [node.counts for node in model.tree_.nodes[1:]] == [(6181, 0), (0, 3819)]
    assert get_verified_predictions(model, source, tmp_path) == [i > 6180 for i in range(10000)]


def test_an_integer_cut_scores_doubles(tmp_path):
    model = fit_unpruned(pairs("INTEGER", [2, 3], "ab"))
    assert get_verified_predictions(model, pairs("DOUBLE", [2, 3], "??"), tmp_path) == ["a", "b"]


def test_nan_is_missing_in_every_kind_of_source(tmp_path):
    columns = {"x": [1, math.nan, None, 9], "y": list("abba")}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    stored = pairs("DOUBLE", ["1", "nan", None, "9"], "abba")
    frames = [pd.DataFrame(columns), pa.table(columns), pl.DataFrame(columns, strict=False)]

    model = fit_unpruned(stored)
    assert model.tree_.nodes[0].split == RangeSplit(0, cuts=(), missing=1)
    assert get_verified_predictions(model, stored, tmp_path) == list("abba")
    for source in [*frames, sqltree.read(tmp_path / "t.parquet")]:
        assert fit_unpruned(source).tree_.nodes == model.tree_.nodes
        assert list(model.predict(source)) == list("abba")


@pytest.mark.parametrize("labels", ["aabb", "abbb"])
def test_missing_values_learn_their_side(tmp_path, labels):
    source = pairs("INTEGER", [1, None, 8, 9], labels)
    model = fit_unpruned(source)
    assert model.get_n_leaves() == 2
    assert get_verified_predictions(model, source, tmp_path) == list(labels)


@pytest.mark.parametrize(("labels", "larger"), [("aab", "a"), ("abb", "b")])
def test_missing_values_that_training_never_saw_take_the_larger_branch(tmp_path, labels, larger):
    model = fit_unpruned(pairs("INTEGER", [1, 2, 3], labels))
    assert get_verified_predictions(model, pairs("INTEGER", [None], "?"), tmp_path) == [larger]


def test_rows_without_a_target_are_skipped_and_counted():
    tree = fit_unpruned(table("FROM (VALUES (1, 'a'), (2, NULL), (3, 'b')) AS t(x, y)")).tree_
    assert (tree.nodes[0].rows, tree.metadata.rows_without_target) == (2, 1)
    assert "1 row" in str(tree)


def test_an_unseen_category_takes_the_larger_branch(tmp_path):
    model = fit_unpruned(pairs("VARCHAR", "rrg", "aab"))
    assert get_verified_predictions(model, pairs("VARCHAR", ["z", None], "??"), tmp_path) == [
        "a",
        "a",
    ]


def test_a_category_absent_at_a_node_takes_the_larger_branch_too(tmp_path):
    rows = "(0, 'r', 'a'), (0, 'r', 'a'), (0, 'g', 'b')" + ", (1, 'z', 'c'), (1, 'r', 'c')" * 3
    model = fit_unpruned(table(f"FROM (VALUES {rows}) AS t(side, x, y)"))
    assert get_verified_predictions(model, table("SELECT 0 AS side, 'z' AS x"), tmp_path) == ["a"]


def test_a_case_blind_collation_does_not_merge_categories(tmp_path):
    source = table("SELECT x COLLATE NOCASE AS x, y FROM (VALUES ('a', 1), ('A', 2)) AS t(x, y)")
    assert get_verified_predictions(fit_unpruned(source), source, tmp_path) == [1, 2]


def test_many_columns_that_each_need_a_join_are_all_coded(tmp_path):
    words = ", ".join(f"'w' || hash(i * 64 + {at}) % 20 AS word{at}" for at in range(52))
    source = table(f"SELECT {words}, word51 < 'w15' AS y FROM range(300) AS r(i)")
    tree = fit_unpruned(source).tree_
    assert len(tree.features) == 52
    assert (tree.features[tree.nodes[0].split.feature].name, len(tree.leaves)) == ("word51", 2)


def test_a_cut_just_above_a_very_common_value_is_exact():
    source = table("SELECT greatest(i - 9999, 0) AS x, x > 30 AS y FROM range(20000) AS r(i)")
    model = sqltree.SLIQClassifier(max_depth=1).fit(source, "y")
    assert model.tree_.nodes[0].split.cuts == ("30",)


@pytest.mark.parametrize("labels", ["ab", "ba"])
def test_an_unseen_category_takes_the_first_branch_on_a_tie(labels):
    split = fit_unpruned(pairs("VARCHAR", "pq", labels)).tree_.nodes[0].split
    assert (split.groups[0], split.unseen, split.missing) == (("p",), 0, 0)
