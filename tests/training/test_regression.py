"""The regression tree: its splits, its arithmetic and its default pruning."""

from itertools import combinations

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1
from sklearn.tree import DecisionTreeRegressor

import sqltree
from sqltree import SLIQRegressor


def sum_squared_errors(tree):
    return sum(tree.nodes[leaf].rows * tree.nodes[leaf].variance for leaf in tree.leaves)


def generate_friedman(rows, seed=0):
    X, y = make_friedman1(rows, n_features=6, noise=1, random_state=seed)
    return X.astype(np.float32), y


@pytest.mark.parametrize("limits", [{"max_depth": 4}, {"min_samples_leaf": 7}, {}])
@pytest.mark.parametrize("weighted", [False, True])
def test_exact_growth_reaches_scikit_learns_training_error(limits, weighted):
    X, y = generate_friedman(200)
    # Weights count toward min_samples_leaf in sqltree, but not in scikit-learn.
    varied = weighted and "min_samples_leaf" not in limits
    weight = np.random.default_rng(0).uniform(1, 3, 200) if varied else np.ones(200)
    fitted = (
        model.fit(X, y, sample_weight=weight if weighted else None)
        for model in (
            SLIQRegressor(max_bins=None, pruning=None, **limits),
            DecisionTreeRegressor(**limits),
        )
    )
    actual, expected = (weight @ (y - model.predict(X)) ** 2 for model in fitted)
    assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_the_best_subset_of_categories_is_found():
    generator = np.random.default_rng(1)
    groups = generator.choice(12, 300, p=generator.dirichlet(np.ones(12) * 3))
    y = generator.normal(size=12)[groups] + generator.normal(size=300)
    sides = (
        np.isin(groups, item) for size in range(1, 7) for item in combinations(set(groups), size)
    )
    best = min(sum(y[item].var() * item.sum() for item in (left, ~left)) for left in sides)
    rows = pd.DataFrame({"group": [f"g{group}" for group in groups], "y": y})
    tree = SLIQRegressor(max_depth=1, pruning=None).fit(rows, "y").tree_
    assert sum_squared_errors(tree) == pytest.approx(best)


@pytest.mark.parametrize(("offset", "scale"), [(2.0**33, 1), (-(2.0**33), 1), (0, 2.0**-70)])
def test_the_targets_origin_and_unit_change_nothing(offset, scale):
    X, y = generate_friedman(200)
    y = np.round(y * 1024) / 1024
    assert 1e9 * y.std() < 2.0**33
    plain, moved = (SLIQRegressor().fit(X, each).tree_ for each in (y, offset + y * scale))
    assert len(plain.leaves) > 10
    for actual, expected in zip(plain.nodes, moved.nodes, strict=True):
        assert actual.split == expected.split
        assert expected.variance / scale**2 == pytest.approx(actual.variance, rel=1e-12)
        assert (expected.estimate[0] - offset) / scale == pytest.approx(
            actual.estimate[0], abs=2e-6
        )


def test_threads_do_not_change_a_single_digit():
    connection = duckdb.connect()
    connection.execute(
        """CREATE TABLE t AS SELECT sin(i) AS a, i % 7 AS b, 1.5 + cos(i * 3) AS w,
        1e9 + sin(i) * (i % 7) + sin(i * i) AS y FROM range(260000) AS t(i)"""
    ).fetchall()
    trees = []
    for threads in (1, 4):
        connection.execute(f"SET threads = {threads}").fetchall()
        table = sqltree.connect(connection).table("t")
        trees.append(SLIQRegressor(max_depth=3).fit(table, "y", sample_weight="w").tree_)
    assert trees[0].nodes == trees[1].nodes


@pytest.mark.parametrize("noise", ["normal", "lognormal", "standard_cauchy"])
def test_noise_is_not_split_however_heavy_its_tails(noise):
    generator = np.random.default_rng(2)
    rows = pd.DataFrame(generator.random((3000, 4))).add_prefix("x")
    rows["zip"] = [f"z{code}" for code in generator.integers(200, size=3000)]
    assert SLIQRegressor().fit(rows, getattr(generator, noise)(size=3000)).get_n_leaves() == 1


def test_the_default_is_near_the_best_pruning_in_hindsight():
    (X, y), (holdout_X, holdout_y) = generate_friedman(1500), generate_friedman(4000, seed=1)

    def compute_rmse(model):
        return np.sqrt(np.mean((model.fit(X, y).predict(holdout_X) - holdout_y) ** 2))

    alphas = np.geomspace(1e-3, 1, 10)
    best = min(
        compute_rmse(DecisionTreeRegressor(ccp_alpha=alpha, random_state=0)) for alpha in alphas
    )
    assert compute_rmse(SLIQRegressor()) < 1.05 * best


def test_a_tiny_table_can_still_split():
    model = SLIQRegressor().fit([[1], [2], [3], [4]], [1.5, 1.5, 10, 10])
    assert list(model.predict([[0], [9]])) == [1.5, 10]


def test_a_constant_target_is_one_leaf():
    assert [node.estimate for node in SLIQRegressor().fit([[1], [2]], [0.1, 0.1]).tree_.nodes] == [
        (0.1,)
    ]


@pytest.mark.parametrize(
    ("y", "message"), [(["a", "b"], "SLIQClassifier"), ([1, float("inf")], "infinity")]
)
def test_a_target_that_has_no_mean_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        SLIQRegressor().fit([[1], [2]], y)
