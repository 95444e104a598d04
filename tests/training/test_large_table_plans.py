"""What a fit does differently on large tables must not change its tree."""

from dataclasses import replace

import duckdb
import pytest
from plans import LARGE_TABLE_PLAN, set_plan

import sqltree
from sqltree.model.tree import RangeSplit


def select_noisy_rows(classes, rows=3000):
    """Ties, missing values, a plateau of equal gains, noise and weights."""
    return f"""
        SELECT
            sin(i) AS x, hash(i, 1) % 400 AS tied, hash(i, 2) / 1e19 AS noise, i % 700 AS stripe,
            if(i % 7 = 0, NULL, cos(i)) AS nullable, 'k' || hash(i, 3) % 15 AS word,
            0.1 + hash(i, 4) % 30 / 7 AS w,
            if(hash(i, 5) % 5 = 0, hash(i, 6), CAST(2 + x + tied / 300 AS INT) + stripe // 100)
                % {classes} AS y
        FROM range({rows}) AS numbers(i)"""


@pytest.mark.parametrize(
    ("classes", "parameters", "weight"),
    [
        (2, {"pruning": None}, None),
        (2, {}, "w"),
        (2, {"pruning": None, "class_weight": {0: 9}, "min_samples_leaf": 25}, None),
        (5, {"class_weight": "balanced"}, "w"),
        (3, {"pruning": None, "max_bins": 64, "min_samples_leaf": 0.2}, None),
    ],
)
def test_filtered_sequences_keep_every_split_and_rival(classes, parameters, weight):
    rows = sqltree.connect(":memory:").sql(select_noisy_rows(classes))
    model = sqltree.SLIQClassifier(**{"max_bins": None, "max_depth": 6} | parameters)
    options = {"sample_weight": weight, "weight_type": "frequency"}
    plain = model.fit(rows, "y", **options).tree_
    assert set_plan(model).fit(rows, "y", **options).tree_ == plain
    assert len(plain.nodes) > 3


@pytest.mark.parametrize("learner", ["SLIQClassifier", "SLIQRegressor", "C45Classifier"])
def test_partitioned_running_sums_keep_every_split_and_rival(learner):
    rows = sqltree.connect(":memory:").sql(select_noisy_rows(3))
    model = getattr(sqltree, learner)(max_depth=4, max_bins=32)
    expected = model.fit(rows, "y").tree_
    rows.engine.get_partition_count = lambda cell_count: 3
    assert model.fit(rows, "y").tree_ == expected


@pytest.mark.parametrize(
    "learner", ["SLIQClassifier", "SLIQRegressor", "ID3Classifier", "C45Classifier"]
)
def test_histogram_subtraction_and_skipped_attributes_keep_every_split_and_rival(learner):
    rows = sqltree.connect(":memory:").sql(select_noisy_rows(3))
    model = getattr(sqltree, learner)(max_depth=4, max_bins=6, pruning=None)
    expected = model.fit(rows, "y", sample_weight="w").tree_
    statements = []
    set_plan(model, replace(LARGE_TABLE_PLAN, min_skipped_codes=0))
    actual = model.fit(rows, "y", sample_weight="w", trace=statements.append).tree_
    assert actual == expected
    assert any("/* histogram_subtraction */" in each for each in statements)


def select_timestamps(type_name, outlier):
    """Class 1 starts just after row 70,001. Every hundredth row holds the outlier."""
    moment = "TIMESTAMP '1969-12-01' + to_milliseconds(i * 60500)"
    zone = "+00" if type_name == "TIMESTAMPTZ" else ""
    return f"""
        SELECT CAST(if(i % 100 = 99 AND i > 80000, {outlier}, {moment} || '{zone}') AS {type_name})
            AS at, i > 70001 AS y
        FROM range(120000) AS numbers(i)"""


@pytest.mark.parametrize("learner", ["SLIQClassifier", "C45Classifier"])
@pytest.mark.parametrize(
    ("type_name", "outlier", "cut", "uses_grid"),
    [
        ("TIMESTAMP", "'1970-02-01'", "1970-01-19 00:24:20.5", True),
        ("TIMESTAMP_MS", "NULL", "1970-01-19 00:24:20.5", True),
        ("TIMESTAMPTZ", "NULL", "1970-01-19 00:24:20.5+00", True),
        ("TIMESTAMP", "'infinity'", "1970-01-19 00:24:20.5", False),
        ("TIMESTAMP", "'9999-12-31'", "1970-01-19 00:24:20.5", False),
    ],
)
def test_many_timestamps_are_cut_at_an_observed_one(learner, type_name, outlier, cut, uses_grid):
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'America/New_York'")
    rows, statements = sqltree.connect(connection).sql(select_timestamps(type_name, outlier)), []
    model = getattr(sqltree, learner)(max_depth=1, pruning=None)
    model.fit(rows, "y", trace=statements.append)
    split = model.tree_.nodes[0].split
    assert isinstance(split, RangeSplit)
    assert split.cuts == (cut,)
    assert list(model.scored(rows).df().sort_values("at")["leaf"][70_001:70_003]) == [1, 2]
    assert any("grid_cells" in each for each in statements) == uses_grid
