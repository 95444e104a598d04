"""Every metric against scikit-learn's or SciPy's, on the same predictions."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from composite_models import build_composite, fit_tree, generate_rows
from random_trees import FEATURES, build_tree_estimator, draw_tree_rows
from sample_trees import build_stump
from scipy.stats import binomtest, ks_2samp
from sklearn import metrics
from sklearn.calibration import calibration_curve

import sqltree
from sqltree.cli import main
from sqltree.estimators.loading import build_estimator
from sqltree.model.tree import RangeSplit

STUMP = build_estimator(build_stump(RangeSplit(0, ("2",), 0), [(3, 1), (1, 3)]))


def approx_exactly(expected):
    return pytest.approx(expected, rel=0, abs=1e-9)


def generate_labelled_rows(seed, classes):
    rng = random.Random(seed)
    rows = pd.DataFrame(draw_tree_rows(seed, 400), columns=[each.name for each in FEATURES])
    return rows.assign(
        y=[rng.choice(classes) if classes else rng.gauss(3, 9) for _ in rows.index],
        w=[rng.choice([0, rng.uniform(0, 3), 2]) for _ in rows.index],
        month=[rng.choice([9, 10, 11]) for _ in rows.index],
    )


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("classes", [("no", "yes"), ("A", "a", "b")])
@pytest.mark.parametrize("seed", range(2))
def test_classification_metrics_equal_scikit_learns(seed, classes, weight):
    model, rows = build_tree_estimator(seed, classes=classes), generate_labelled_rows(seed, classes)
    evaluation = model.evaluate(rows, sample_weight=weight)
    y, predicted, probabilities = (
        rows["y"].to_numpy(),
        model.predict(rows),
        model.predict_proba(rows),
    )
    weights = {"sample_weight": rows[weight].to_numpy() if weight else None}

    matrix = metrics.confusion_matrix(y, predicted, **weights)
    assert np.array(evaluation.confusion_matrix) == approx_exactly(matrix)
    assert evaluation.accuracy == approx_exactly(metrics.accuracy_score(y, predicted, **weights))
    assert model.score(rows, y, **weights) == approx_exactly(evaluation.accuracy)
    assert evaluation.baseline_accuracy == approx_exactly(matrix.sum(axis=1).max() / matrix.sum())
    assert evaluation.log_loss == approx_exactly(metrics.log_loss(y, probabilities, **weights))
    scores = probabilities[:, 1] if len(classes) == 2 else probabilities
    assert evaluation.roc_auc == approx_exactly(
        metrics.roc_auc_score(y, scores, multi_class="ovr", **weights)
    )
    indicators = y[:, None] == np.array(classes)
    columns = [classes.index(evaluation.positive)] if len(classes) == 2 else [0, 1, 2]
    precision = metrics.average_precision_score(
        indicators[:, columns], probabilities[:, columns], **weights
    )
    brier = metrics.brier_score_loss(y, probabilities.clip(0, 1), scale_by_half=True, **weights)
    assert evaluation.brier == approx_exactly(brier)
    assert evaluation.average_precision == approx_exactly(precision)
    expected = metrics.precision_recall_fscore_support(y, predicted, zero_division=0, **weights)
    for index, (label, each) in enumerate(evaluation.per_class.items()):
        assert [each.precision or 0, each.recall, each.f1, each.rows] == approx_exactly(
            [column[index] for column in expected]
        )
        false_rate, true_rate, _ = metrics.roc_curve(y == label, probabilities[:, index], **weights)
        assert each.ks == approx_exactly(abs(true_rate - false_rate).max())
        if not weight:
            assert each.ks == approx_exactly(
                ks_2samp(probabilities[y == label, index], probabilities[y != label, index])[0]
            )


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("seed", range(2))
def test_regression_metrics_equal_scikit_learns(seed, weight):
    model, rows = build_tree_estimator(seed, classes=()), generate_labelled_rows(seed, ())
    evaluation, pair = model.evaluate(rows, sample_weight=weight), (rows["y"], model.predict(rows))
    weights = {"sample_weight": rows[weight] if weight else None}
    assert evaluation.rmse == approx_exactly(metrics.root_mean_squared_error(*pair, **weights))
    assert evaluation.mae == approx_exactly(metrics.mean_absolute_error(*pair, **weights))
    assert evaluation.r2 == approx_exactly(metrics.r2_score(*pair, **weights))
    assert model.score(rows, "y", weight) == approx_exactly(evaluation.r2)


def test_r2_survives_a_large_offset_and_a_constant_target():
    x = np.arange(200.0)[:, None]
    y = 1e9 + x[:, 0] // 50 + np.random.default_rng(0).normal(size=200)
    model = sqltree.SLIQRegressor(max_depth=2, pruning=None).fit(x, y)
    assert model.score(x, y) == approx_exactly(metrics.r2_score(y, model.predict(x)))
    assert model.score(x, np.full(200, 0.1)) == 0


def test_gains_share_a_tie_between_bands():
    rows = pd.DataFrame({"x": [3] * 5 + [1] * 15, "y": list("bbbba" + "b" * 3 + "a" * 12)})
    gains = STUMP.evaluate(rows).gains
    assert [band.rate for band in gains] == approx_exactly([0.8, 0.8, 0.5] + [0.2] * 7)
    assert [band.gain for band in gains[:3]] == approx_exactly([1.6 / 7, 3.2 / 7, 4.2 / 7])
    assert [band.lowest_score for band in gains[:3]] == [0.75, 0.75, 0.25]
    assert (gains[0].lift, gains[-1].cumulative_lift) == approx_exactly((0.8 / 0.35, 1))
    assert STUMP.evaluate(rows, positive="a").gains[0].rate == approx_exactly(0.8)


def test_each_group_gets_its_own_metrics_from_one_statement():
    rows, statements = pd.DataFrame({"x": [1, 3, 3, 1], "y": list("abaa")}), []
    database = sqltree.connect(":memory:", trace=statements.append)
    database.engine.connection.register("t", rows.assign(month=pd.array([10, 9, 9, None])))
    source = database.table("t")
    evaluation = STUMP.evaluate(source, by="month")
    assert {name: each.accuracy for name, each in evaluation.groups.items()} == {
        "9": 0.5,
        "10": 1,
        None: 1,
    }
    assert list(evaluation.groups) == ["9", "10", None]
    assert evaluation.groups["10"].roc_auc is None
    assert sum('"x"' in statement for statement in statements) == 1
    assert (
        json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["groups"][0]["group"] == "9"
    )
    assert "missing" in str(evaluation)


def test_unseen_labels_are_errors_and_missing_ones_are_counted():
    evaluation = STUMP.evaluate(pd.DataFrame({"x": [1, 1, 3], "y": ["a", "new", None]}))
    assert (evaluation.classes, evaluation.rows, evaluation.rows_without_target) == (
        ("a", "b", "new"),
        2,
        1,
    )
    assert evaluation.accuracy == 0.5


def test_integer_labels_match_a_target_of_floats():
    model = sqltree.SLIQClassifier(pruning=None).fit([[1], [2]], [0, 1])
    assert model.score([[1], [2], [2]], [0.0, 1.0, np.nan]) == 1


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"w": [1, -1]}, {"sample_weight": "w"}, "negative or infinite in 1 rows"),
        ({"w": [1, np.nan]}, {"sample_weight": "w"}, "is missing"),
        ({"w": [0, 0]}, {"sample_weight": "w"}, "nothing to evaluate"),
        ({"y": [None, None]}, {}, "missing in every row"),
        ({}, {"positive": "bb"}, "Did you mean 'b'"),
        ({}, {"by": "xx"}, "Did you mean 'x'"),
        ({}, {"by": "x); DROP TABLE t; SELECT (1"}, "one SELECT|syntax"),
        ({"y": ["p", "q"]}, {}, "No value of 'y' is a class"),
    ],
)
def test_bad_input_names_its_cause(columns, options, cause):
    with pytest.raises(sqltree.SqlTreeError, match=cause):
        STUMP.evaluate(pd.DataFrame({"x": [1, 3], "y": ["a", "b"]} | columns), **options)


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("kind", ["forest", "boosting", "grouped"])
def test_ensemble_and_grouped_metrics_equal_scikit_learns(kind, class_count):
    model, rows = build_composite(kind, class_count), generate_rows(9, class_count)
    rows = rows.assign(y=rows.y.mask(rows.index < 7), month=rows.month.clip(upper=2))
    evaluation = model.evaluate(rows, sample_weight="w")
    assert (evaluation.rows, evaluation.rows_without_target) == (len(rows) - 7, 7)
    rows = rows[7:]
    y, predicted, weights = rows.y.to_numpy(), model.predict(rows), {"sample_weight": rows.w}
    if not class_count:
        assert evaluation.r2 == approx_exactly(metrics.r2_score(y, predicted, **weights))
        assert evaluation.mae == approx_exactly(
            metrics.mean_absolute_error(y, predicted, **weights)
        )
        assert evaluation.predicted == approx_exactly(np.average(predicted, weights=rows.w))
        assert evaluation.observed == approx_exactly(np.average(y, weights=rows.w))
        return
    probabilities = model.predict_proba(rows)
    matrix = metrics.confusion_matrix(y, predicted, **weights)
    assert np.array(evaluation.confusion_matrix) == approx_exactly(matrix)
    assert evaluation.log_loss == approx_exactly(metrics.log_loss(y, probabilities, **weights))
    brier = metrics.brier_score_loss(y, probabilities, scale_by_half=True, **weights)
    assert evaluation.brier == approx_exactly(brier)
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    auc = metrics.roc_auc_score(y, scores, multi_class="ovr", **weights)
    assert evaluation.roc_auc == pytest.approx(auc, abs=1e-9 if kind == "grouped" else 2e-4)


@pytest.mark.parametrize("kind", ["tree", "forest", "boosting"])
def test_threshold_and_calibration_tables_match_the_row_probabilities(kind):
    model, rows = fit_tree(0) if kind == "tree" else build_composite(kind), generate_rows(9)
    evaluation = model.evaluate(rows)
    scores, is_positive = model.predict_proba(rows)[:, 1], (rows.y == "b").to_numpy()
    for row in evaluation.thresholds:
        flagged = scores >= row.threshold
        assert row.flagged_share == approx_exactly(flagged.mean())
        assert row.recall == approx_exactly(flagged[is_positive].mean())
        assert row.precision == (
            approx_exactly(is_positive[flagged].mean()) if any(flagged) else None
        )
    for row in evaluation.calibration:
        members = (scores >= row.lower) & ((scores < row.upper) | (row.upper == 1))
        interval = binomtest(is_positive[members].sum(), members.sum()).proportion_ci(
            method="wilson"
        )
        assert (row.rows, row.predicted, row.observed) == approx_exactly(
            (members.sum(), scores[members].mean(), is_positive[members].mean())
        )
        assert (row.observed_low, row.observed_high) == approx_exactly(tuple(interval))
    assert evaluation.df("calibration").rows.sum() == len(rows)
    if kind == "boosting":
        observed, predicted = calibration_curve(is_positive, scores, n_bins=10)
        table = evaluation.df("calibration").query("lower >= 0.1")
        assert list(table.observed) == approx_exactly(list(observed[-len(table) :]))
        assert list(table.predicted) == approx_exactly(list(predicted[-len(table) :]))


def test_top_gains_cover_the_highest_scores():
    rows = pd.DataFrame({"x": [3] * 5 + [1] * 995, "y": list("bbbba" + "b" * 199 + "a" * 796)})
    top_permille, top_percent = STUMP.evaluate(rows).top_gains
    assert (top_permille.rate, top_permille.gain) == approx_exactly((0.8, 0.8 / 203))
    assert (top_percent.rate, top_percent.gain) == approx_exactly((0.5, 5 / 203))


def test_expected_cost_is_in_the_units_of_costs_and_follows_the_threshold():
    rows = generate_rows(0)
    model = sqltree.SLIQClassifier(max_depth=3, costs={"b": {"a": 7}}).fit(rows, "y")
    for threshold in (None, 0.63):
        evaluation, predicted = model.set_threshold(threshold).evaluate(rows), model.predict(rows)
        costs = np.where(predicted == rows.y, 0, np.where(rows.y == "b", 7, 1))
        assert evaluation.expected_cost == approx_exactly(costs.mean())
    table = evaluation.df("thresholds").set_index("threshold")
    assert table.expected_cost[0.63] == approx_exactly(costs.mean())
    assert fit_tree(0).evaluate(rows).expected_cost is None


def test_a_grouped_model_is_listed_by_group():
    rows = generate_rows(9)
    with pytest.warns(sqltree.SqlTreeWarning, match="unseen group"):
        evaluation = build_composite("grouped").evaluate(rows)
    assert (evaluation.by, list(evaluation.groups)) == ("month", ["1", "2", "(unseen groups)"])
    for seed, group in enumerate(evaluation.groups.values()):
        expected = fit_tree(seed).evaluate(rows[rows.month == seed + 1])
        assert group.get_metrics() == approx_exactly(expected.get_metrics())


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_by_takes_a_sql_expression_and_lists_observed_and_predicted_rates(kind):
    model, rows = fit_tree(0) if kind == "tree" else build_composite(kind), generate_rows(9)
    table = model.evaluate(rows, by="month % 2 -- parity").df()
    rates = pd.DataFrame({"observed": rows.y == "b", "predicted": model.predict_proba(rows)[:, 1]})
    assert list(table.group) == ["0", "1"]
    expected = rates.groupby(rows.month % 2).mean().to_numpy()
    assert table[["observed", "predicted"]].to_numpy() == approx_exactly(expected)


def test_the_notebook_display_escapes_labels():
    rows = pd.DataFrame({"x": [1, 3], "y": ["a", "<script>"]})
    markup = STUMP.evaluate(rows)._repr_html_()
    assert "<table>" in markup
    assert "&lt;script&gt;" in markup
    assert "<script>" not in markup


def test_evaluation_uses_the_weight_column_of_the_fit(tmp_path):
    data, saved = str(tmp_path / "plans.csv"), str(tmp_path / "model.json")
    rows = pd.DataFrame(
        {"plan": ["trial"] * 2 + ["annual"] * 2, "y": ["yes", "no"] * 2, "n": [30, 70, 9, 891]}
    )
    rows.to_csv(data, index=False)
    run = CliRunner().invoke
    assert run(main, ["fit", data, "-t", "y", "--sample-weight", "n", "-o", saved]).exit_code == 0
    output = run(main, ["evaluate", saved, data]).stdout
    assert "96.1%" in output
    assert "weighted by n" in output
    assert "weighted" not in run(main, ["evaluate", saved, data, "--unweighted"]).stdout
    model = sqltree.load(saved)
    assert model.score(rows) == approx_exactly(0.961)
    assert model.evaluate(rows, sample_weight=False).accuracy == 0.5
    with pytest.warns(sqltree.SqlTreeWarning, match="weight column 'n'"):
        assert model.evaluate(rows[["plan", "y"]]).weight_column is None
