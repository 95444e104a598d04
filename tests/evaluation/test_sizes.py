"""The size table, cutting back and cross-validation, against scoring each model row by row."""

import json
from functools import cache

import duckdb
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from composite_models import build_composite, generate_rows
from sklearn import metrics

import sqltree
from sqltree import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor
from sqltree.cli import main

PENGUINS = "fixtures/penguins.csv"
ESTIMATOR_CLASSES = [SLIQClassifier, SLIQRegressor, ID3Classifier, C45Classifier]


def generate_customers(estimator_class, seed, groups="pqr"):
    rng = np.random.default_rng(seed)
    x, z, group = rng.normal(size=400), rng.normal(size=400), rng.choice(list(groups), 400)
    signal = 2 * x * np.where(group == "p", -1, 1) + z + rng.normal(size=400)
    return pd.DataFrame(
        {
            "x": np.where(rng.random(400) < 0.1, np.nan, x),
            "z": z,
            "group": group,
            "n": rng.integers(1, 3, 400),
            "y": signal + 1e6 if estimator_class is SLIQRegressor else signal > 0.5,
        }
    )


@cache
def fit_model(estimator_class):
    options = {"pruning": None} if estimator_class is SLIQRegressor else {}
    return estimator_class(max_depth=4, **options).fit(
        generate_customers(estimator_class, 0), "y", sample_weight="n"
    )


def compute_row_metrics(model, rows):
    y, predicted, weights = rows.y, model.predict(rows), {"sample_weight": rows.n}
    if isinstance(model, SLIQRegressor):
        return {
            "rmse": metrics.root_mean_squared_error(y, predicted, **weights),
            "r2": metrics.r2_score(y, predicted, **weights),
        }
    probabilities = model.predict_proba(rows).clip(0, 1)
    return {
        "accuracy": metrics.accuracy_score(y, predicted, **weights),
        "roc_auc": metrics.roc_auc_score(y, probabilities[:, 1], **weights),
        "log_loss": metrics.log_loss(y, probabilities, **weights),
        "brier": metrics.brier_score_loss(y, probabilities[:, 1], **weights),
    }


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_the_table_holds_what_each_cut_back_model_scores(estimator_class):
    model, later = fit_model(estimator_class), generate_customers(estimator_class, 1, groups="pqrs")
    table = model.size_table(later, sample_weight="n", sizes=[1, 4, 7, 1000])
    assert table.sizes[-1].leaves == model.get_n_leaves() > 7
    for size in table:
        cut = model.cut_back(size.leaves)
        assert (cut.get_n_leaves(), cut.get_depth()) == (size.leaves, size.depth)
        assert size.holdout == pytest.approx(compute_row_metrics(cut, later), abs=1e-8)
        if estimator_class is not C45Classifier:
            assert size.training == pytest.approx(
                compute_row_metrics(cut, generate_customers(estimator_class, 0)), abs=1e-8
            )


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_cutting_back_equals_fitting_with_the_limit(estimator_class):
    model = fit_model(estimator_class)
    cut = model.cut_back(7)
    again = estimator_class(**cut.get_params()).fit(
        generate_customers(estimator_class, 0), "y", sample_weight="n"
    )
    assert cut.tree_ == again.tree_
    assert (cut.max_leaf_nodes, model.max_leaf_nodes) == (7, None)
    assert 1 < cut.get_n_leaves() <= 7 < model.get_n_leaves()


def test_an_unpruned_fit_grows_no_deeper_than_its_size_needs():
    rows = pd.DataFrame({"x": range(1200), "y": np.arange(1200) % 2})
    assert SLIQClassifier(pruning=None, max_leaf_nodes=4).fit(rows, "y").get_n_leaves() == 4


def test_all_sizes_are_evaluated_in_one_pass():
    statements, connection = [], duckdb.connect()
    connection.register("later", generate_customers(SLIQClassifier, 1))
    later = sqltree.connect(connection, trace=statements.append).table("later")
    table = fit_model(SLIQClassifier).size_table(later)
    assert list(table.df().leaves[:8]) == list(range(1, 9))
    assert sum('"later"' in statement for statement in statements) == 1
    assert table.best_leaves("accuracy") == table.df().leaves[table.df().holdout_accuracy.idxmax()]


@pytest.mark.parametrize("estimator_class", [SLIQClassifier, SLIQRegressor])
def test_cross_validation_equals_fitting_and_scoring_each_fold(estimator_class):
    connection = duckdb.connect()
    connection.register("customers", generate_customers(estimator_class, 0))
    source, model = (
        sqltree.connect(connection).table("customers"),
        estimator_class(max_depth=3, pruning=None),
    )
    result = model.cross_validate(source, "y", folds=3, seed=4, sample_weight="n", sizes=[2, 4])
    four_leaf_metrics = []
    for (training, held_out), fold_metrics in zip(
        source.folds(3, seed=4), result.folds, strict=True
    ):
        fold = estimator_class(max_depth=3, pruning=None).fit(training, "y", sample_weight="n")
        assert fold_metrics == pytest.approx(compute_row_metrics(fold, held_out.df()))
        four_leaf_metrics.append(compute_row_metrics(fold.cut_back(4), held_out.df()))
    assert result.sizes.sizes[1].holdout == pytest.approx(
        pd.DataFrame(four_leaf_metrics).mean().to_dict()
    )
    assert result.standard_error == pytest.approx(pd.DataFrame(result.folds).sem().to_dict())
    assert not hasattr(model, "tree_")


def test_cross_validation_finds_the_size_of_a_planted_tree():
    rng = np.random.default_rng(0)
    X = rng.integers(10, size=(1500, 3))
    y = rng.random(1500) < np.where((X[:, 0] > 4) & (X[:, 1] > 4), 0.4, 0.05)
    result = SLIQClassifier(pruning=None, max_depth=5).cross_validate(X, y, folds=3)
    assert result.model.get_n_leaves() > 15
    assert result.best_leaves == result.simplest_leaves == 3


def test_costs_hold_in_a_fold_that_lacks_a_class():
    rows = pd.DataFrame({"x": range(60), "y": ["a"] + ["b"] * 40 + ["c"] * 19})
    model = SLIQClassifier(max_depth=0, class_weight={"a": 2}, costs=(1 - np.eye(3)) * [9, 9, 1])
    assert model.cross_validate(rows, "y", folds=2).mean["accuracy"] == pytest.approx(
        0.32, abs=0.05
    )


def test_lists_are_not_kept_where_nobody_could_read_them():
    with pytest.raises(ValueError, match="in-memory"):
        SLIQClassifier().fit([[1], [2]], [0, 1], keep_lists="kept")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.cut_back(0), "from 1 up"),
        (lambda model: model.size_table(sizes=[2.5]), "whole number"),
        (lambda model: model.size_table(sizes=[]), "at least one"),
        (lambda model: model.size_table().best_leaves(), "held-out rows"),
        (lambda model: model.cross_validate([[1]], [1], metric="auc"), "Did you mean 'roc_auc'"),
        (lambda model: model.cross_validate([[1]], [1], folds=1), "folds"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(fit_model(SLIQClassifier))


def test_the_commands_pick_list_and_cut_a_size(tmp_path):
    def run_command(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    best, small = tmp_path / "best.json", tmp_path / "small.json"
    result = json.loads(
        run_command("cv", PENGUINS, "-t", "species", "--folds", 2, "-o", best, "--json")
    )
    assert sqltree.load(best).get_n_leaves() == result["best_leaves"] > 2
    assert "holdout" not in run_command("sizes", best)
    assert "measured" in run_command("sizes", best, PENGUINS)
    run_command("fit", PENGUINS, "-t", "species", "--holdout", 0.3, "-o", tmp_path / "split.json")
    assert "holdout" in run_command("sizes", tmp_path / "split.json", PENGUINS)
    run_command("cut", best, "--leaves", 2, "-o", small)
    assert [
        size["leaves"] for size in json.loads(run_command("sizes", small, "--json"))["sizes"]
    ] == [1, 2]
    assert CliRunner().invoke(main, ["cut", str(best), "--leaves", "1", "-o", small]).exit_code == 1
    assert sqltree.load(small).get_n_leaves() == 2


@pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")
@pytest.mark.parametrize("kind", ["forest", "grouped"])
def test_cross_validation_of_a_composite_model_has_no_sizes(kind):
    class PrebuiltClassifier(SLIQClassifier):
        def fit(self, X, y, **options):
            holdout = X.record_holdout(y)
            return self._set_model(build_composite(kind).model_.replace_metadata(holdout=holdout))

    source = sqltree.read(generate_rows(9, row_count=300))
    result = PrebuiltClassifier().cross_validate(source, "y", folds=2)
    folds = [held_out.df() for _, held_out in source.folds(2)]
    model = build_composite(kind)
    expected = [(model.predict(fold) == fold.y).mean() for fold in folds]
    assert list(result.df().accuracy) == pytest.approx(expected)
    assert (result.sizes, result.best_leaves) == (None, None)
    assert json.loads(result.to_json())["sizes"] == []
    if kind == "grouped":
        first_groups = [fold[fold.month == 1] for fold in folds]
        accuracy = np.mean([(model.predict(rows) == rows.y).mean() for rows in first_groups])
        assert result.groups["1"]["accuracy"] == pytest.approx(accuracy)
        assert "(unseen groups)" in str(result)
