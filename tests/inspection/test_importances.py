"""Importances, rivals and partial dependence, with scikit-learn as the oracle."""

import numpy as np
import pytest
from sample_trees import build_grouped_model, build_node, build_stump
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.inspection import partial_dependence
from sklearn.tree import DecisionTreeClassifier

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.importances import compute_importances, compute_partial_dependence
from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import Aggregation, CategorySplit, Model, Node, RangeSplit, Tree

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 4)).astype(np.float32)
X[:, 1] = 0
Y = X[:, 0] + X[:, 2] * (X[:, 0] > 0) + RANDOM.normal(size=300) / 2


def convert_ensemble(ensemble):
    """Return the fitted scikit-learn regressor `ensemble` as a `Model`."""
    features = tuple(Feature(Column(f"x{index}", DataType.FLOAT64), False) for index in range(4))
    metadata = Metadata("ensemble", Column("y", DataType.FLOAT64), (), features)
    scale = getattr(ensemble, "learning_rate", 1)

    def convert_node(tree, node_id):
        weights = tree.weighted_n_node_samples
        statistics = (weights[node_id], (), (tree.value[node_id, 0, 0] * scale,), None)
        children = (tree.children_left[node_id], tree.children_right[node_id])
        if children[0] < 0:
            return Node(*statistics)
        split = RangeSplit(tree.feature[node_id], (str(tree.threshold[node_id]),), 0)
        gain = (tree.impurity * weights)[[node_id, *children]] @ [1, -1, -1]
        return Node(*statistics, split=split, children=children, gain=gain)

    trees = tuple(
        Tree(metadata, tuple(convert_node(tree, index) for index in range(tree.node_count)))
        for tree in (estimator.tree_ for estimator in np.ravel(ensemble.estimators_))
    )
    if isinstance(ensemble, RandomForestRegressor):
        return Model(metadata, trees, Aggregation.MEAN)
    # scikit-learn's recursive partial dependence omits the initial score.
    return Model(metadata, trees, Aggregation.SUM, (0.0,))


def test_importances_and_rivals_of_a_tree():
    model = sqltree.SLIQClassifier(max_depth=2, max_bins=None, pruning=None).fit(X, Y > 0)
    oracle = DecisionTreeClassifier(max_depth=2).fit(X, Y > 0)
    assert model.feature_importances_ == pytest.approx(oracle.feature_importances_)
    root_splits = model.rivals().query("node == 0")
    assert list(root_splits["rank"]) == [1, 2, 3]
    for split in root_splits.itertuples():
        stump = DecisionTreeClassifier(max_depth=1).fit(X[:, [int(split.feature[1:])]], Y > 0).tree_
        assert split.gain == pytest.approx(stump.impurity * stump.n_node_samples @ [1, -1, -1])


def test_importances_of_boosting():
    oracle = GradientBoostingRegressor(n_estimators=10, random_state=0).fit(X, Y)
    importances = compute_importances(convert_ensemble(oracle))
    assert list(importances.values()) == pytest.approx(oracle.feature_importances_)


def test_importances_of_groups_ignore_the_tree_of_all_rows():
    stump = build_stump(RangeSplit(0, ("1",), 0), [(3, 0), (0, 3)])
    leaf = Tree(stump.metadata, (build_node((3, 0)),))
    model = build_estimator(build_grouped_model({"a": leaf}, stump))
    assert list(model.feature_importances_) == [0]


@pytest.mark.parametrize("ensemble_type", [GradientBoostingRegressor, RandomForestRegressor])
@pytest.mark.parametrize("feature_index", [0, 2])
def test_partial_dependence_on_a_number(ensemble_type, feature_index):
    oracle = ensemble_type(n_estimators=20, max_depth=4, random_state=0).fit(X, Y)
    dependence = compute_partial_dependence(convert_ensemble(oracle), feature_index)
    thresholds = np.array(dependence.values, dtype=float)
    assert 10 < len(thresholds) <= 32
    # scikit-learn rounds the grid to float32, which must not cross a threshold.
    grid = {feature_index: [*(thresholds - 1e-6), 100.0]}
    expected = partial_dependence(oracle, X, [feature_index], custom_values=grid)["average"][0]
    assert [*dependence.outputs[:, 0], *dependence.other_output] == pytest.approx(expected)


def test_partial_dependence_on_a_category():
    first = build_stump(CategorySplit(0, (("1",), ("2",)), 1, 0), [(4, 0), (0, 4)])
    second = build_stump(CategorySplit(0, (("3",), ("1",)), 0, 1), [(3, 1), (2, 2)])
    model = Model(first.metadata, (first, second), Aggregation.MEAN)
    dependence = compute_partial_dependence(model, 0)
    assert dependence.values == ["1", "2", "3"]
    assert list(dependence.outputs[:, 1]) == [0.25, 0.75, 0.125]
    assert (dependence.other_output[1], dependence.missing_output[1]) == (0.25, 0.625)
