"""The size, thresholds and probabilities of trees under `pruning="mdl"`."""

from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sqltree
from sqltree import SLIQClassifier, SLIQRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

PENGUINS = Path(__file__).parents[2] / "fixtures" / "penguins.csv"


def generate_diagonal(row_count, seed, noise=0.05):
    """Return a table whose class boundary no finite tree matches."""
    generator = np.random.default_rng(seed)
    X = generator.integers(100, size=(row_count, 3))
    return X, (X[:, 0] + X[:, 1] > 99) ^ (generator.random(row_count) < noise)


def list_thresholds(model):
    return [node.split.cuts[0] for node in model.tree_.nodes if node.split]


def test_size_penalty_trades_few_errors_for_many_leaves():
    (X, y), holdout = generate_diagonal(8000, 0), generate_diagonal(20_000, 1)
    models = [SLIQClassifier(size_penalty=penalty).fit(X, y) for penalty in (0, 1, 4)]
    unpenalized, default, strict = (model.get_n_leaves() for model in models)
    assert unpenalized > default > 2 * strict
    assert models[1].score(*holdout) > models[0].score(*holdout) - 0.012


def test_size_penalty_keeps_an_exact_rule_for_few_rows():
    rows = duckdb.sql("""SELECT i % 2 AS a, i // 2 AS b, a = 1 OR b < 10 AS y
        FROM range(20000) AS r(i)""").df()
    assert SLIQClassifier().fit(rows, "y").score(rows, "y") == 1


@pytest.mark.parametrize(("row_count", "rates"), [(1000, (10, 40)), (6000, (20, 25))])
def test_size_penalty_keeps_a_difference_in_risk_between_frequent_classes(row_count, rates):
    index = np.arange(row_count)
    rows = pd.DataFrame({"a": index % 2, "y": index // 2 % 100 < np.take(rates, index % 2)})
    assert SLIQClassifier().fit(rows, "y").get_n_leaves() == 2


def test_no_leaf_has_a_single_row():
    tree = SLIQClassifier().fit(sqltree.read(PENGUINS), "species").tree_
    assert len(tree.leaves) <= 8
    assert min(node.rows for node in tree.nodes) >= 2


@pytest.mark.parametrize("seed", range(3))
def test_refit_makes_fewer_training_errors_than_greedy_thresholds(seed):
    generator = np.random.default_rng(seed)
    a, b = generator.integers(100, size=(2, 4000))
    X = pd.DataFrame({"a": a, "b": b})
    y = a + b > 99
    refitted = SLIQClassifier(max_depth=3, size_penalty=0).fit(X, y)
    greedy = SLIQClassifier(pruning=None, max_depth=3).fit(X, y)
    assert refitted.score(X, y) > greedy.score(X, y)


def test_counts_match_the_rows_that_reach_each_leaf_after_the_refit():
    X, y = generate_diagonal(3000, 2, noise=0.1)
    X = pd.DataFrame(X + np.random.default_rng(0).random(X.shape), columns=["a", "b", "c"])
    X.loc[::7, "a"] = np.nan
    model = SLIQClassifier(size_penalty=0).fit(X, y)
    tree, leaves = model.tree_, model.apply(X)
    for leaf in tree.leaves:
        assert tree.nodes[leaf].counts == tuple(np.bincount(y[leaves == leaf], minlength=2))
        assert tree.nodes[leaf].rows >= 2


@pytest.mark.parametrize(
    ("low", "high", "data_type", "expected"),
    [
        (9, 100, pa.int32(), "50"),
        (2, 3, pa.int32(), "2"),
        (-7, 4, pa.int32(), "0"),
        (2**62, 2**62 + 2, pa.int64(), str(2**62 + 1)),
        (1.93, 2.07, pa.float64(), "2.0"),
        (49.97, 50.21, pa.float64(), "50.0"),
        (2.5, 2.6, pa.float64(), "2.5"),
        (0.1, 0.4, pa.float32(), "0.2"),
        (1.0, np.nextafter(1.0, 2), pa.float64(), "1.0"),
        (1.6e308, 1.7e308, pa.float64(), "1.65e+308"),
        (1.0, np.inf, pa.float64(), "1.0"),
        (Decimal("0.12"), Decimal("0.87"), pa.decimal128(4, 2), "0.50"),
        (date(2019, 10, 3), date(2020, 4, 9), pa.date32(), "2019-12-31"),
        (date(2020, 2, 3), date(2020, 2, 4), pa.date32(), "2020-02-03"),
        (date(2020, 2, 3), date(2020, 2, 9), pa.date32(), "2020-02-06"),
        (
            datetime(2020, 5, 5, 17, 1),
            datetime(2020, 5, 6, 9, 2),
            pa.timestamp("us"),
            "2020-05-06 00:00:00",
        ),
        (
            datetime(2020, 5, 5, 9, 41),
            datetime(2020, 5, 5, 10, 32),
            pa.timestamp("us", "UTC"),
            "2020-05-05 10:00:00+00",
        ),
    ],
)
def test_threshold_is_a_round_value_inside_the_gap(low, high, data_type, expected):
    rows = pa.table({"x": pa.array([low, high] * 10, data_type), "y": ["a", "b"] * 10})
    model = SLIQClassifier().fit(rows, "y")
    assert list_thresholds(model) == [expected]
    assert list(model.predict(rows)) == ["a", "b"] * 10


def test_gap_is_measured_on_the_rows_of_the_node():
    rows = duckdb.sql("""SELECT i / 10 AS x, i % 3 = 0 AND x NOT BETWEEN 13 AND 90 AS is_member,
        CASE WHEN is_member THEN CAST(x > 50 AS TEXT) ELSE 'other' END AS y
        FROM range(1000) AS r(i)""").df()
    tree = SLIQClassifier().fit(rows, "y").tree_
    assert [tree.nodes[tree.nodes[0].children[1]].split.cuts] == [("50.0",)]


def test_unpruned_tree_keeps_the_highest_value_on_the_left():
    model = SLIQClassifier(pruning=None).fit([[9], [100]], ["a", "b"])
    assert list_thresholds(model) == ["9"]


def test_probabilities_are_smoothed_toward_the_parent_and_a_flat_prior():
    model = SLIQClassifier().fit([[0]] * 30 + [[1]] * 10, [0] * 30 + [1] * 10)
    root = (10 + 0.5 + 0.5) / 42
    expected = [(0 + root + 0.5) / 32, (10 + root + 0.5) / 12]
    assert model.predict_proba([[0], [1]])[:, 1] == pytest.approx(expected)


def test_smoothing_does_not_give_a_pure_leaf_to_a_heavily_weighted_class():
    X, y = [[0]] * 20 + [[1]] * 20, [0] * 20 + [1] * 20
    assert list(SLIQClassifier(class_weight={1: 25}).fit(X, y).predict([[0], [1]])) == [0, 1]


@pytest.mark.parametrize("outlier", [9999, -1e9])
@pytest.mark.parametrize("columns", [["flag"], ["flag", "noise"]])
def test_one_outlier_does_not_remove_the_regression_tree(outlier, columns):
    generator = np.random.default_rng(0)
    X = pd.DataFrame({"flag": np.arange(1000) % 2, "noise": generator.random(1000)})[columns]
    y = 100.0 + 10 * X["flag"].to_numpy()
    y[500] = outlier
    model = SLIQRegressor().fit(X, y)
    assert model.tree_.features[model.tree_.nodes[0].split.feature].name == "flag"
    expected = pd.Series(y).groupby(model.apply(X)).transform("mean")
    assert model.predict(X) == pytest.approx(expected.to_numpy())


def test_few_large_targets_keep_their_leaf_and_their_mean():
    generator = np.random.default_rng(1)
    is_member = np.arange(2000) < 8
    y = generator.normal(size=2000) + 1e6 * is_member
    model = SLIQRegressor().fit(pd.DataFrame({"is_member": is_member}), y)
    assert model.tree_.nodes[2].estimate[0] == pytest.approx(y[:8].mean())


def test_size_penalty_keeps_an_exact_regression_rule():
    X = np.arange(400).reshape(-1, 1)
    y = X[:, 0] // 50 * 1.0
    assert SLIQRegressor().fit(X, y).predict(X) == pytest.approx(y)


@pytest.mark.parametrize("estimator", [SLIQClassifier, SLIQRegressor])
def test_a_dominant_split_does_not_hide_a_smaller_one(estimator):
    generator = np.random.default_rng(0)
    X = generator.random((20_000, 2))
    rates = np.where(X[:, 0] > 0.7, 0.9, np.where(X[:, 1] > 0.5, 0.16, 0.04))
    tree = estimator().fit(X, (generator.random(20_000) < rates) * 1).tree_
    assert [node.split.feature for node in tree.nodes if node.split] == [0, 1]
