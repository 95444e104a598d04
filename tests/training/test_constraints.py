"""`monotonic_cst` and `forced_splits`."""

import datetime

import duckdb
import numpy as np
import pandas as pd
import pytest

import sqltree

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

UP, DOWN = np.linspace(-0.05, 1.05, 45), np.arange(-1, 11)
GRID = pd.MultiIndex.from_product(
    [[*UP, None], [*DOWN, None], [0.1, 0.3, 0.5, 0.7, 0.9, None], ["a", "b", "c", "new", None]],
    names=["up", "down", "free", "kind"],
).to_frame(index=False)


def generate_rows(seed, row_count=1200):
    """The target is far from monotonic in `up` and `down`, and every feature has NULLs."""
    rng = np.random.default_rng(seed)
    up, down, free = rng.random(row_count), rng.integers(10, size=row_count), rng.random(row_count)
    kind = rng.choice(["a", "b", "c"], row_count)
    score = (
        2 * up
        + np.sin(9 * up)
        - down / 4
        + np.cos(down)
        + 3 * np.sin(6 * free) * (kind != "a") * (up - 0.4)
    )
    score += rng.normal(0, 0.3, row_count)
    rows = pd.DataFrame({"up": up, "down": down, "free": free, "kind": kind})
    rows = rows.mask(rng.random(rows.shape) < 0.05)
    return rows.assign(score=score, label=np.where(score > np.quantile(score, 0.7), "bad", "good"))


def count_violations(model):
    """Count the adjacent grid points in the wrong order, in Python and in the exported SQL."""
    is_regression = model.model_.is_regression
    exported = duckdb.sql(model.to_sql("GRID")).df()[
        "prediction" if is_regression else "probability_bad"
    ]
    count = 0
    for values in (
        model.predict(GRID) if is_regression else model.predict_proba(GRID)[:, 0],
        exported,
    ):
        cube = np.asarray(values).reshape(len(UP) + 1, len(DOWN) + 1, -1)
        count += (np.diff(cube[:-1], axis=0) < 0).sum() + (np.diff(cube[:, :-1], axis=1) > 0).sum()
    return count


def fit_rows(model, rows):
    target = "score" if "Regressor" in type(model).__name__ else "label"
    return model.fit(rows, target, features=["up", "down", "free", "kind"])


@pytest.mark.parametrize(
    ("seed", "estimator_type", "parameters"),
    [
        (0, sqltree.SLIQClassifier, {"size_penalty": 0}),
        (1, sqltree.SLIQClassifier, {"pruning": None, "max_depth": 7, "max_bins": 8}),
        (
            2,
            sqltree.SLIQClassifier,
            {"pruning": "hybrid", "class_weight": "balanced", "max_depth": 6},
        ),
        (3, sqltree.SLIQRegressor, {"size_penalty": 0, "max_node_samples": 300, "max_depth": 6}),
        (4, sqltree.SLIQRegressor, {"pruning": None, "max_depth": 6, "max_leaf_nodes": 30}),
    ],
)
def test_tree_is_monotonic_after_fitting_and_after_every_edit(seed, estimator_type, parameters):
    rows = generate_rows(seed)
    model = fit_rows(estimator_type(monotonic_cst={"up": 1, "down": -1}, **parameters), rows)
    assert model.get_n_leaves() > 4
    assert count_violations(model) == 0
    edited = model.cut_back(model.get_n_leaves() // 2)
    assert count_violations(edited) == 0
    edited = (
        edited.split_node(0, rows, "down", 5) if seed % 2 else edited.split_node(0, rows, "up", 0.5)
    )
    assert count_violations(edited) == 0
    reversed_rows = generate_rows(seed + 10).eval("up = 1 - up")
    assert count_violations(model.refit(reversed_rows)) == 0
    inner_node = max(index for index, node in enumerate(model.tree_.nodes) if node.children)
    assert count_violations(model.prune_node(inner_node)) == 0


@pytest.mark.parametrize(
    "estimator_type",
    [
        sqltree.RandomForestClassifier,
        sqltree.GradientBoostingClassifier,
        sqltree.GradientBoostingRegressor,
    ],
)
def test_ensemble_is_monotonic(estimator_type):
    model = estimator_type(n_estimators=4, max_depth=5, monotonic_cst={"up": 1, "down": -1})
    assert count_violations(fit_rows(model, generate_rows(5))) == 0
    assert model.get_n_leaves() > 20
    assert all(each.get_n_leaves() > 1 for each in model.estimators_)


def test_unconstrained_tree_fails_the_monotonicity_check():
    assert count_violations(fit_rows(sqltree.SLIQRegressor(max_depth=5), generate_rows(0))) > 0


def test_next_best_split_replaces_one_that_breaks_the_constraint():
    rows = pd.DataFrame({"x": [1, 2, 3, 4], "y": [0, 2, 1, 3]})
    model = sqltree.SLIQRegressor(pruning=None, monotonic_cst=[1]).fit(rows, "y")
    assert model.predict(rows).tolist() == [0, 1.5, 1.5, 3]
    assert model.get_n_leaves() == 3


@pytest.mark.parametrize(("positive", "leaf_count"), [(None, 2), (0, 1)])
def test_constraint_on_numeric_labels_refers_to_the_second_class(positive, leaf_count):
    rows = pd.DataFrame({"x": np.arange(100) % 50}).eval("y = (x >= 10) * 1")
    model = sqltree.SLIQClassifier(monotonic_cst={"x": 1}).fit(rows, "y", positive=positive)
    assert model.get_n_leaves() == leaf_count


@pytest.mark.parametrize("parameters", [{}, {"pruning": "partial"}, {"max_leaf_nodes": 4}], ids=str)
def test_forced_splits_without_gain_survive_pruning(parameters, tmp_path):
    rows = pd.MultiIndex.from_product(
        [range(10), ["a", "b", "c"], [0.5, 1.5, None], range(4)],
        names=["x", "kind", "noise", "copy"],
    ).to_frame(index=False)
    rows["y"] = rows["x"] > 6
    forced = {
        "feature": "kind",
        "categories": ["b"],
        "left": {"feature": "x", "threshold": 2.5, "left": {"feature": "noise", "threshold": 1}},
    }
    model = sqltree.SLIQClassifier(forced_splits=forced, **parameters).fit(rows, "y")
    model.save(tmp_path / "model.json")
    tree = sqltree.load(tmp_path / "model.json").tree_
    assert [feature.name for feature in tree.features] == ["x", "kind", "noise", "copy"]
    assert [node.edit for node in tree.nodes[:4]] == ["forced"] * 3 + [None]
    assert tree.nodes[0].split.groups == (("b",), ("a", "c"))
    assert [node.split.cuts for node in tree.nodes[1:3]] == [("2",), ("1.0",)]
    leaves = pd.Series(model.apply(rows)).value_counts().to_dict()
    assert leaves == {leaf: tree.nodes[leaf].rows for leaf in tree.leaves}
    assert model.score(rows) == 1 or len(tree.leaves) == 4


def test_forced_feature_gets_its_best_threshold_and_a_forced_date_is_exact():
    days = pd.date_range("2024-01-01", periods=400).date
    rows = pd.DataFrame({"day": days, "weak": np.arange(400) % 10, "strong": np.arange(400) % 7})
    rows["y"] = (rows["weak"] > 3) + 10 * (rows["strong"] > 2)
    forced = {"feature": "weak", "left": {"feature": "day", "threshold": datetime.date(2024, 3, 3)}}
    tree = sqltree.SLIQRegressor(forced_splits=forced, max_bins=4).fit(rows, "y").tree_
    assert [node.split.cuts for node in tree.nodes[:2]] == [("3",), ("2024-03-03",)]
    assert tree.nodes[2].rows == ((rows["weak"] <= 3) & (days <= datetime.date(2024, 3, 3))).sum()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"monotonic_cst": {"kind": 1}}, "'kind', which is categorical"),
        ({"monotonic_cst": {"upp": 1}}, "Did you mean 'up'"),
        ({"monotonic_cst": {"up": 2}}, "must be 1, 0 or -1, not 2"),
        ({"monotonic_cst": [1, 0]}, "sequence of 4 values"),
        ({"forced_splits": {"feature": "up", "threshold": 7}}, "'up' <= 7.0 is impossible"),
        ({"forced_splits": {"feature": "up", "threshold": "high"}}, "'high' is not a valid float"),
        ({"forced_splits": {"feature": "kind", "threshold": 1}}, "takes only categories"),
        ({"forced_splits": {"feature": "kind", "categories": ["aa"]}}, "no category 'aa'"),
        ({"forced_splits": {"feature": "up", "treshold": 1}}, "Did you mean 'threshold'"),
        ({"forced_splits": {"feature": "up"}, "max_depth": 0}, "needs max_depth=1"),
        (
            {
                "forced_splits": {
                    "feature": "up",
                    "threshold": 0.2,
                    "left": {"feature": "up", "threshold": 0.4},
                },
                "max_depth": 2,
            },
            "<= 0.4 is impossible",
        ),
    ],
)
def test_impossible_request_is_named(parameters, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        fit_rows(sqltree.SLIQClassifier(**parameters), generate_rows(0, 200))
