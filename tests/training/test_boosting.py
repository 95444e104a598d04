"""Gradient boosting against a naive implementation, and its defaults on difficult targets."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from tables import get_verified_predictions, table

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from sqltree import GradientBoostingClassifier, GradientBoostingRegressor

EXACT = {"early_stopping": False, "max_features": None, "max_bins": None}


def create_rows(row_count=240, seed=0):
    """Return features with missing values and categories, a number, and three classes."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "a": random.normal(size=row_count).round(1),
            "b": random.integers(0, 9, row_count).astype(float),
            "c": random.choice(list("pqrst"), row_count),
        }
    )
    number = rows.a * 2 + np.sin(rows.b) + rows.c.isin(["p", "s"]) + random.normal(size=row_count)
    rows.loc[random.random(row_count) < 0.15, "b"] = np.nan
    return rows, number.to_numpy(), np.digitize(number, [-1, 1.5])


def list_partitions(column, residuals, hessians):
    """Yield the left side of each threshold, or of each prefix of the ordered categories."""
    if column.dtype != float:
        keys = {v: residuals[column == v].sum() / (hessians[column == v].sum() + 1) for v in column}
        ordered = sorted(keys, key=keys.get)
        yield from (np.isin(column, ordered[:count]) for count in range(1, len(ordered)))
        return
    for threshold in np.unique(column[~np.isnan(column)]):
        yield column <= threshold
        yield ~(column > threshold)


def fit_naive_tree(columns, residuals, hessians, weights, depth):
    """Return each row's Newton step, for l2_regularization=2 and min_samples_leaf=10."""

    def compute_score(side):
        return residuals[side].sum() ** 2 / (hessians[side].sum() + 2)

    best_gain, best_side = 0, None
    for column in columns if depth else ():
        for left in list_partitions(column, residuals, hessians):
            gain = compute_score(left) + compute_score(~left) - compute_score(slice(None))
            if gain > best_gain + 1e-9 and min(weights[left].sum(), weights[~left].sum()) >= 10:
                best_gain, best_side = gain, left
    steps = np.full(len(residuals), residuals.sum() / (hessians.sum() + 2))
    for side in () if best_side is None else (best_side, ~best_side):
        subset = [column[side] for column in columns]
        steps[side] = fit_naive_tree(
            subset, residuals[side], hessians[side], weights[side], depth - 1
        )
    return steps


def fit_naive_boosting(rows, targets, weights, link, initial_scores):
    """Return the predictions for `rows` after 4 iterations of depth 3 at a rate of 0.5."""
    columns = [rows[name].to_numpy() for name in rows]
    scores = np.tile(initial_scores, (len(rows), 1))
    for _ in range(4):
        predictions = link(scores).copy()
        for index, (target, predicted) in enumerate(zip(targets.T, predictions.T, strict=True)):
            hessians = weights * (1 if link is np.asarray else predicted * (1 - predicted))
            residuals = weights * (target - predicted)
            scores[:, index] += 0.5 * fit_naive_tree(columns, residuals, hessians, weights, 3)
    return link(scores)


def apply_softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


def apply_logistic(scores):
    return 1 / (1 + np.exp(-scores))


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_equals_a_naive_implementation(task, is_weighted):
    rows, number, labels = create_rows()
    weights = 1.0 + np.arange(len(rows)) % 3 * is_weighted
    y, targets, link = {
        "regression": (number, number[:, None], np.asarray),
        "binary": (labels == 2, (labels == 2)[:, None], apply_logistic),
        "multiclass": (labels, np.eye(3)[labels], apply_softmax),
    }[task]
    mean = np.average(targets, axis=0, weights=weights)
    initial_scores = mean if task == "regression" else np.log(mean)
    if task == "binary":
        initial_scores -= np.log(1 - mean)
    expected = fit_naive_boosting(rows, targets, weights, link, initial_scores)

    estimator = GradientBoostingRegressor if task == "regression" else GradientBoostingClassifier
    model = estimator(n_estimators=4, max_depth=3, learning_rate=0.5, l2_regularization=2, **EXACT)
    options = {"sample_weight": weights, "weight_type": "frequency"} if is_weighted else {}
    model.set_params(min_samples_leaf=10).fit(rows, y, **options)
    actual = model.predict(rows)[:, None] if task == "regression" else model.predict_proba(rows)
    np.testing.assert_allclose(actual[:, -expected.shape[1] :], expected, atol=1e-8)


def test_two_iterations_by_hand():
    model = GradientBoostingRegressor(
        n_estimators=2, learning_rate=0.5, min_samples_leaf=1, l2_regularization=0
    )
    x = [[1], [2], [3], [4]]
    assert model.fit(x, [0, 0, 10, 10]).predict(x) == pytest.approx([1.25, 1.25, 8.75, 8.75])


@pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")
@pytest.mark.parametrize("estimator", [GradientBoostingClassifier, GradientBoostingRegressor])
def test_constant_target_gives_single_leaves_that_export(estimator, tmp_path):
    source = table("SELECT i % 7 AS x, 3 AS y FROM range(100) AS numbers(i)")
    model = estimator().fit(source, "y")
    assert model.get_depth() == 0
    assert get_verified_predictions(model, source, tmp_path) == [3] * 100


def test_early_stopping_keeps_the_best_iteration_and_trains_on_all_rows():
    rows, number, _ = create_rows(400)
    model = GradientBoostingRegressor(max_depth=2, learning_rate=0.8, max_features=None)
    losses = model.fit(rows, number).model_.validation_losses
    tree_count = len(model.estimators_)
    assert tree_count == np.argmin(losses) + 1 < len(losses) < 40
    predictions = model.predict(rows)
    model.set_params(n_estimators=tree_count, early_stopping=False).fit(rows, number)
    assert list(model.predict(rows)) == list(predictions)


def test_noise_stops_boosting_early():
    rows, _, _ = create_rows(2_000)
    labels = np.random.default_rng(1).integers(0, 2, len(rows))
    model = GradientBoostingClassifier(max_depth=1).fit(rows, labels)
    assert len(model.model_.validation_losses) < 30
    assert model.predict_proba(rows) == pytest.approx(0.5, abs=0.1)


def test_rare_classes_do_not_diverge():
    source = table(
        """SELECT i % 100 AS a, i // 100 AS b,
            CASE WHEN a = 0 AND b < 12 THEN 'rare' WHEN i = 777 THEN 'single'
                WHEN a < 80 THEN 'common' ELSE 'other' END AS y
        FROM range(12000) AS numbers(i)"""
    )
    model = GradientBoostingClassifier(n_estimators=12, max_depth=3, max_bins=None)
    losses = model.set_params(max_features=None).fit(source, "y").model_.validation_losses
    assert list(losses) == sorted(losses, reverse=True)
    assert model.score(source) >= 1 - 2 / 12_000


def test_validation_split_divides_repeated_rows():
    source = table("SELECT i % 2 AS x, i // 2 % 10 < 2 + 5 * x AS y FROM range(40000) AS n(i)")
    model = GradientBoostingClassifier().fit(source, "y")
    probabilities = model.predict_proba(pd.DataFrame({"x": [0, 1]}))[:, 1]
    assert probabilities == pytest.approx([0.2, 0.7], abs=0.01)


def test_sampled_fit_is_accurate_and_independent_of_row_order_and_threads():
    models = []
    for order, thread_count in (("salary", 1), ("loan", 4)):
        connection = duckdb.connect(config={"threads": thread_count})
        connection.execute(f"CREATE TABLE t AS FROM ({agrawal(40_000)}) ORDER BY {order}")
        model = GradientBoostingClassifier(
            n_estimators=8, max_depth=4, learning_rate=0.5, max_samples=3_000, max_rows=20_000
        )
        models.append(model.fit(connection.table("t"), "y", categorical=CATEGORICAL))
    assert models[0].model_ == models[1].model_
    assert model.score(duckdb.sql(agrawal(5_000, first_row=40_000))) > 0.9
    # The weights of a sample estimate those of the rows outside the validation split.
    root_rows = [tree.nodes[0].rows for tree in model.model_.trees]
    assert np.mean(root_rows) == pytest.approx(36_000, rel=0.04)


def test_class_weight_changes_decisions_and_no_probability():
    rows, _, labels = create_rows()
    model = GradientBoostingClassifier(n_estimators=3, max_depth=2)
    probabilities = model.fit(rows, labels == 2).predict_proba(rows)
    model.set_params(class_weight={True: 4}).fit(rows, labels == 2)
    assert (model.predict_proba(rows) == probabilities).all()
    assert list(model.predict(rows)) == list(probabilities[:, 1] > 0.2)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_predictions_follow_the_scale_of_the_target(scale):
    rows, number, _ = create_rows()
    model = GradientBoostingRegressor(n_estimators=3, max_depth=2)
    expected = model.set_params(**EXACT).fit(rows, number).predict(rows)
    assert model.fit(rows, number * scale).predict(rows) / scale == pytest.approx(expected)


@pytest.mark.parametrize(
    "parameters",
    [{"learning_rate": 0}, {"l2_regularization": -1}, {"early_stopping": "auto"}],
    ids=str,
)
def test_invalid_parameter_is_named(parameters):
    with pytest.raises(sqltree.SqlTreeError, match=f"{next(iter(parameters))} must be"):
        GradientBoostingRegressor(**parameters).fit([[1], [2]], [1, 2])
