"""Drift measures against PSI computed from the rows with pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from composite_models import build_composite, fit_tree, generate_rows
from sample_trees import build_stump

import sqltree
from sqltree.cli import main
from sqltree.estimators.loading import build_estimator
from sqltree.model.tree import RangeSplit


def compute_psi(expected_values, actual_values):
    expected, actual = (
        pd.Series(values).value_counts(normalize=True, dropna=False)
        for values in (expected_values, actual_values)
    )
    return ((actual - expected) * np.log(actual / expected)).sum(skipna=False)


def get_measures(drift):
    return drift.df().set_index("name")


def test_shares_from_50_to_70_percent_have_a_known_psi():
    model = build_estimator(build_stump(RangeSplit(0, ("2",), 0), [(3, 1), (1, 3)]))
    drift = model.detect_drift(pd.DataFrame({"x": [1] * 70 + [3] * 30}))
    assert get_measures(drift).psi["leaf"] == pytest.approx(0.169460, abs=1e-6)


def test_an_empty_bin_gives_a_finite_psi():
    model = build_estimator(build_stump(RangeSplit(0, ("2",), 0), [(99_999, 0), (0, 1)]))
    assert 0 <= model.detect_drift(pd.DataFrame({"x": [1] * 10})).max_psi < 1e-4
    assert 10 < model.detect_drift(pd.DataFrame({"x": [3] * 10})).max_psi < 20


def test_leaf_psi_by_period_matches_the_rows():
    model = fit_tree(0, max_depth=2)
    rows = generate_rows(1, shift=0.5).drop(columns="y")
    table = model.detect_drift(rows, by="month + 10").df().query("name == 'leaf'")
    training_leaves = model.apply(generate_rows(0))
    expected = [
        compute_psi(training_leaves, model.apply(part)) for _, part in rows.groupby("month")
    ]
    assert list(table.group) == ["11", "12", "13"]
    assert list(table.psi) == pytest.approx(expected)
    assert list(table.rows) == list(rows.groupby("month").size())


def test_feature_psi_and_rates_match_the_rows():
    reference, rows = generate_rows(0, row_count=1_000), generate_rows(1, shift=1)
    reference.loc[:99, "z"], rows.loc[:599, "z"] = np.nan, np.nan
    rows.loc[:299, "shop"] = "WEST"
    model = fit_tree(0, max_depth=1)
    measures = get_measures(model.detect_drift(rows, reference=reference))
    for name in ("x", "z"):
        edges = reference[name].quantile(np.arange(1, 10) / 10, interpolation="lower")
        before, after = (
            pd.cut(each[name], [-np.inf, *edges, np.inf]) for each in (reference, rows)
        )
        assert measures.psi[name] == pytest.approx(compute_psi(before, after))
        is_outside = (rows[name] < reference[name].min()) | (rows[name] > reference[name].max())
        assert measures.out_of_range_rate[name] == pytest.approx(is_outside.mean())
    assert measures.psi["shop"] == pytest.approx(compute_psi(reference.shop, rows.shop.str.lower()))
    assert measures.psi["leaf"] == pytest.approx(compute_psi(*map(model.apply, (reference, rows))))
    assert (measures.reference_missing_rate["z"], measures.missing_rate["z"]) == (0.1, 0.4)
    assert measures.status["x"] == "major"


def test_missing_and_unseen_values_need_no_reference():
    training = pd.DataFrame({"shop": list("abcd") * 50, "y": [0, 1, 0, 1] * 50})
    model = sqltree.SLIQClassifier().fit(training, "y")
    rows = pd.DataFrame({"shop": ["a"] * 5 + ["new"] * 3 + [None] * 2})
    for reference in (None, training):
        shop = get_measures(model.detect_drift(rows, reference=reference)).loc["shop"]
        assert (shop.missing_rate, shop.unseen_rate, shop.reference_missing_rate) == (0.2, 0.3, 0)


@pytest.mark.parametrize(
    "estimator_class",
    [sqltree.SLIQClassifier, sqltree.ID3Classifier, sqltree.C45Classifier, sqltree.SLIQRegressor],
)
def test_the_training_rows_show_no_drift(estimator_class):
    penguins = sqltree.read("fixtures/penguins.csv")
    target = "year" if estimator_class is sqltree.SLIQRegressor else "species"
    model = estimator_class().fit(penguins, target)
    drift = model.detect_drift(penguins)
    assert drift.max_psi < 1e-3
    assert not drift.df().unseen_rate.dropna().any()
    assert model.detect_drift(penguins, reference=penguins).max_psi == 0


def test_a_weighted_model_is_compared_by_weight():
    rows = pd.DataFrame({"plan": list("ttaa"), "y": [1, 0, 1, 0], "n": [30, 70, 9, 891]})
    drift = sqltree.SLIQClassifier().fit(rows, "y", sample_weight="n").detect_drift(rows)
    assert (drift.max_psi, drift.weight_column) == (pytest.approx(0), "n")
    assert list(drift.df("bins").actual) in ([0.1, 0.9], [0.9, 0.1])


@pytest.mark.parametrize(("weight_type", "weight"), [("frequency", 50), ("importance", 0.001)])
def test_the_scale_of_the_weights_does_not_hide_drift(weight_type, weight):
    training = generate_rows(0).assign(w=weight)
    model = sqltree.SLIQClassifier(max_depth=2).fit(
        training, "y", sample_weight="w", weight_type=weight_type
    )
    rows = generate_rows(1, row_count=5 if weight_type == "frequency" else 500, shift=2)
    leaf = model.detect_drift(rows.assign(w=weight)).measures[0]
    assert (leaf.status, leaf.noise < 0.02) == ("major", True)


def test_dates_levels_and_rare_values_are_binned():
    def build_rows(start, sizes, flags):
        return pd.DataFrame(
            {
                "day": pd.date_range(start, periods=100),
                "size": pd.Categorical(sizes * 50, ["s", "m", "l"], ordered=True),
                "flag": flags * 5,
                "empty": np.nan,
                "y": [0, 1] * 50,
            }
        )

    reference = build_rows("2024-01-01", ["s", "m"], [0] + [1] * 19)
    rows = build_rows("2024-01-26", ["m", "l"], [0, 1] * 10)
    drift = sqltree.SLIQClassifier().fit(reference, "y").detect_drift(rows, reference=reference)
    measures = get_measures(drift)
    assert list(measures.out_of_range_rate[["day", "size", "flag"]]) == [0.25, 0.5, 0]
    assert measures.psi["flag"] == pytest.approx(compute_psi(reference.flag, rows.flag))
    assert list(drift.df("bins").query("name == 'size'").label) == ["<= s", "> s", "(above range)"]
    assert measures.status["size"] == "major"


@pytest.mark.parametrize("values", ["hash(i) % 100_000", "i % 7"])
def test_a_large_reference_is_binned_evenly(values):
    database = sqltree.connect(":memory:")
    rows = database.sql(f"SELECT {values} AS x FROM range(210_000) AS numbers(i)")
    model = build_estimator(build_stump(RangeSplit(0, ("2",), 0), [(3, 1), (1, 3)]))
    shares = model.detect_drift(rows, reference=rows).df("bins").query("name == 'x'").expected
    assert len(shares) == (7 if values == "i % 7" else 10)
    assert list(shares) == pytest.approx([1 / len(shares)] * len(shares), abs=0.01)


@pytest.mark.parametrize(("kind", "class_count"), [("forest", 0), ("boosting", 2), ("boosting", 3)])
def test_an_ensemble_separates_a_shift_from_a_new_sample(kind, class_count):
    model, reference = build_composite(kind, class_count), generate_rows(0, class_count)
    for shift, status in ((0, "stable"), (1, "major")):
        rows = generate_rows(7, class_count, shift=shift)
        assert get_measures(model.detect_drift(rows)).status["leaf"] == status
        measures = get_measures(model.detect_drift(rows, reference=reference))
        assert list(measures.status[["leaf", "score", "x", "z"]]) == [status] * 3 + ["stable"]


def test_a_grouped_model_counts_the_leaves_of_every_group():
    model = build_composite("grouped")
    rows = pd.concat([generate_rows(seed).assign(month=seed + 1) for seed in range(2)])
    assert model.detect_drift(rows).max_psi == pytest.approx(0)
    assert model.detect_drift(rows.assign(month=rows.month + 1)).max_psi > 1


def test_empty_input_is_an_error():
    rows = generate_rows(0)
    for options in ({"X": rows[:0]}, {"X": rows, "reference": rows[:0]}):
        with pytest.raises(sqltree.SqlTreeError, match="no rows"):
            fit_tree(0).detect_drift(**options)


def test_the_command_fails_above_a_limit(tmp_path):
    saved, before, after = (str(tmp_path / name) for name in ("m.json", "before.csv", "after.csv"))
    fit_tree(0).save(saved)
    generate_rows(1).to_csv(before, index=False)
    generate_rows(2, shift=1).to_csv(after, index=False)
    run = CliRunner().invoke
    assert run(main, ["drift", saved, before, "--fail-above", "0.1"]).exit_code == 0
    result = run(main, ["drift", saved, after, "--reference", before, "--fail-above=0.1", "--json"])
    assert result.exit_code == 1
    assert "above --fail-above 0.1" in result.stderr
    names = [measure["name"] for measure in json.loads(result.stdout)["measures"]]
    assert names == ["leaf", "x", "z", "shop"]
