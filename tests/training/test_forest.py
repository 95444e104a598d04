"""Random forests: their samples, their feature draws, their size and their accuracy."""

from collections import Counter

import duckdb
import numpy as np
import pytest
from sklearn import datasets, ensemble
from tables import table

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from sqltree import RandomForestClassifier, RandomForestRegressor


def test_classifier_is_as_accurate_as_scikit_learns():
    x, y = datasets.make_classification(1_600, 10, n_informative=5, n_classes=3, random_state=0)
    models = (RandomForestClassifier(), ensemble.RandomForestClassifier(random_state=0))
    actual, expected = (
        model.set_params(n_estimators=20).fit(x[:600], y[:600]).score(x[600:], y[600:])
        for model in models
    )
    assert actual > expected - 0.025


def test_regressor_is_as_accurate_as_scikit_learns():
    x, y = datasets.make_friedman1(1_300, 6, noise=1, random_state=0)
    models = (RandomForestRegressor(), ensemble.RandomForestRegressor(random_state=0))
    actual, expected = (
        model.set_params(n_estimators=15, max_features=3)
        .fit(x[:300], y[:300])
        .score(x[300:], y[300:])
        for model in models
    )
    assert actual > expected - 0.03


@pytest.mark.filterwarnings("ignore:.*row id")
@pytest.mark.parametrize("distinct_count", [2, 100, 400])
def test_samples_have_the_variance_of_a_bootstrap(distinct_count):
    source = table(f"SELECT i % {distinct_count} AS x, i % 2 AS y FROM range(400) AS numbers(i)")
    model = RandomForestClassifier(n_estimators=300, max_depth=0, max_bins=None)
    trees = model.fit(source, "y", weight_type="frequency").model_.trees
    counts = np.array([tree.nodes[0].counts[0] for tree in trees])
    assert counts.mean() == pytest.approx(200, abs=3)
    assert counts.std() == pytest.approx(200**0.5, rel=0.15)


def test_features_are_drawn_evenly_among_those_that_vary():
    source = table(
        "SELECT i % 2 AS a, i // 2 % 2 AS b, i // 4 % 2 AS c, (a + b + c) % 2 AS y "
        "FROM range(800) AS numbers(i)"
    )
    model = RandomForestClassifier(n_estimators=150, max_features=1).fit(source, "y")
    root_features = Counter(tree.nodes[0].split.feature for tree in model.model_.trees)
    assert [root_features[index] for index in range(3)] == pytest.approx([50] * 3, abs=20)
    # Parity needs all three features on every path, so no node may draw a used one and stop.
    assert model.get_n_leaves() == 150 * 8


def test_statement_count_does_not_grow_with_the_trees():
    source, counts = table(agrawal(300)), []
    for tree_count in (5, 25):
        statements = []
        model = RandomForestClassifier(n_estimators=tree_count, max_depth=3)
        model.fit(source, "y", trace=statements.append)
        counts.append(len(statements))
    assert counts[1] <= counts[0] + 2


def test_limits_hold_in_every_tree():
    model = RandomForestClassifier(n_estimators=5, max_leaf_nodes=12, min_samples_leaf=0.01)
    for tree in model.fit(table(agrawal(2_000)), "y").model_.trees:
        assert 9 <= len(tree.leaves) <= 12
        assert min(node.rows for node in tree.nodes) >= 20


def test_small_samples_keep_a_rare_class():
    source = table("SELECT i % 200 AS a, i // 200 AS b, i % 2000 = 0 AS y FROM range(20000) n(i)")
    model = RandomForestClassifier(n_estimators=40, max_samples=200, max_rows=5_000, max_depth=0)
    counts = np.array([tree.nodes[0].counts for tree in model.fit(source, "y").model_.trees])
    assert (counts[:, 1] > 0).all()
    assert counts.mean(axis=0) == pytest.approx([19_990, 10], rel=0.15)


def test_seed_determines_the_model_in_any_row_order():
    def fit_trees(order, seed):
        rows = duckdb.sql(f"FROM ({agrawal(500)}) ORDER BY {order}")
        model = RandomForestClassifier(n_estimators=3, max_depth=3, random_state=seed)
        return [tree.nodes for tree in model.fit(rows, "y", categorical=CATEGORICAL).model_.trees]

    trees = fit_trees("loan", 1)
    assert trees == fit_trees("salary", 1)
    assert len({*trees, *fit_trees("loan", 2)}) == 6


@pytest.mark.parametrize(
    "parameters",
    [{"n_estimators": 0}, {"max_features": "all"}, {"max_samples": 1.5}, {"max_depth": "auto"}],
    ids=str,
)
def test_invalid_parameter_is_named(parameters):
    with pytest.raises(sqltree.SqlTreeError, match=f"{next(iter(parameters))} must be"):
        RandomForestRegressor(**parameters).fit([[1], [2]], [1, 2])
