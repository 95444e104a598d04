"""Paired comparisons against the same statistics computed from each row's predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from composite_models import build_composite, fit_tree, generate_rows

import sqltree
from sqltree.cli import main


def compute_row_losses(model, rows):
    probabilities = model.predict_proba(rows)
    indicators = rows.y.to_numpy()[:, None] == model.classes_
    return {
        "accuracy": (model.predict(rows) == rows.y).to_numpy(float),
        "log_loss": -np.log(probabilities[indicators].clip(np.finfo(float).eps)),
        "brier": ((probabilities - indicators) ** 2).sum(axis=1) / 2,
    }


def compute_pair_outcomes(model, rows):
    """Return 1, 0.5 or 0 for each positive and negative row, by which has the higher score."""
    scores, is_positive = model.predict_proba(rows)[:, 1], (rows.y == "b").to_numpy()
    return (np.sign(scores[is_positive, None] - scores[~is_positive]) + 1) / 2


def get_challenger_metrics(comparison):
    return comparison.df().query("model == 'model 2'").set_index("metric")


@pytest.mark.parametrize(("kind", "class_count"), [("tree", 2), ("boosting", 2), ("forest", 3)])
def test_paired_differences_match_the_rows(kind, class_count):
    challenger = fit_tree(1) if kind == "tree" else build_composite(kind, class_count)
    models, rows = [fit_tree(0, class_count), challenger], generate_rows(9, class_count)
    table = get_challenger_metrics(sqltree.compare_models(models, rows))
    before, after = (compute_row_losses(model, rows) for model in models)
    for metric in before:
        differences = after[metric] - before[metric]
        assert table.difference[metric] == pytest.approx(differences.mean())
        assert table.standard_error[metric] == pytest.approx(differences.std() / len(rows) ** 0.5)
    if class_count == 2:
        pairs = compute_pair_outcomes(models[1], rows) - compute_pair_outcomes(models[0], rows)
        variance = sum(pairs.mean(axis).var() / pairs.shape[1 - axis] for axis in (0, 1))
        assert table.difference["roc_auc"] == pytest.approx(pairs.mean(), abs=1e-4)
        tolerance = 1e-9 if kind == "tree" else 0.01
        assert table.standard_error["roc_auc"] == pytest.approx(variance**0.5, rel=tolerance)


def test_weighted_regression_errors_agree_with_a_bootstrap():
    models, rows = [fit_tree(0, 0), build_composite("forest", 0)], generate_rows(9, 0)
    table = get_challenger_metrics(sqltree.compare_models(models, rows, sample_weight="w"))
    weights = np.random.default_rng(0).poisson(size=(2_000, len(rows))) * rows.w.to_numpy()
    errors = [abs(model.predict(rows) - rows.y.to_numpy()) for model in models]
    for metric, power in (("mae", 1), ("rmse", 2)):
        before, after = ((weights @ each**power / weights.sum(1)) ** (1 / power) for each in errors)
        assert table.standard_error[metric] == pytest.approx((after - before).std(), rel=0.06)


def test_changed_decisions_need_no_target():
    models = {"old": fit_tree(0), "same": fit_tree(0), "new": build_composite("forest")}
    rows = generate_rows(9).drop(columns="y")
    comparison = sqltree.compare_models(models, rows)
    before, after = models["old"].predict(rows), models["new"].predict(rows)
    expected = pd.DataFrame({"before": before, "after": after})[before != after].value_counts()
    assert not comparison.metrics
    assert set(comparison.df().model) == {"new"}
    assert comparison.df().set_index(["before", "after"]).rows.to_dict() == expected.to_dict()
    assert sorted(comparison.select_changed_rows("new").df().x) == sorted(rows.x[before != after])


def test_every_model_must_have_the_holdout():
    training, held_out = sqltree.read(generate_rows(0)).holdout(0.3)
    models = [sqltree.SLIQClassifier(max_depth=depth).fit(training, "y") for depth in (1, 3)]
    assert sqltree.compare_models(models, held_out).to_dict()["held_out"]
    with pytest.raises(sqltree.SqlTreeError, match="not held out"):
        sqltree.compare_models([models[0], fit_tree(0)], held_out)


@pytest.mark.parametrize(
    ("get_models", "message"),
    [
        (lambda: [fit_tree(0)], "two or more"),
        (lambda: ["a.json", "b.json"], "fitted estimators"),
        (lambda: [fit_tree(0), sqltree.SLIQClassifier()], "not fitted"),
        (lambda: [fit_tree(0), fit_tree(0, 0)], "mixes classifiers and regressors"),
    ],
)
def test_invalid_models_are_named(get_models, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        sqltree.compare_models(get_models(), generate_rows(0))


def test_the_command_writes_the_changed_rows(tmp_path):
    names = ("old.json", "new.json", "rows.csv", "changed.csv")
    old, new, data, changed = (str(tmp_path / name) for name in names)
    fit_tree(0).save(old)
    fit_tree(1).save(new)
    generate_rows(9).to_csv(data, index=False)
    result = CliRunner().invoke(main, ["compare", old, new, data, "-o", changed, "--json"])
    changes = json.loads(result.stdout)["changes"]
    assert len(pd.read_csv(changed)) == sum(change["rows"] for change in changes) > 0
    assert "standard error" in CliRunner().invoke(main, ["compare", old, new, data]).stdout
