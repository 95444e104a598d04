"""What a model records about its fit, and how later calls use it."""

import json
import warnings

import duckdb
import pandas as pd
import pytest
from click.testing import CliRunner

import sqltree
from sqltree.cli import main

AGGREGATED = pd.DataFrame(
    [("trial", "yes", 30), ("trial", "no", 70), ("annual", "yes", 9), ("annual", "no", 891)],
    columns=["plan", "y", "n"],
)
# The rarer class sorts first. Its rate is 30% for x = 0, and 2% for x = 1.
LOANS = pd.DataFrame(
    [(0, "bad", 120), (0, "good", 280), (1, "bad", 12), (1, "good", 588)], columns=["x", "y", "n"]
).pipe(lambda frame: frame.loc[frame.index.repeat(frame.pop("n"))].reset_index(drop=True))


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def save_and_load(model, directory):
    model.save(directory / "model.json", replace=True)
    return sqltree.load(directory / "model.json")


def test_weight_column_is_used_by_later_evaluation(tmp_path):
    data, model = tmp_path / "plans.csv", tmp_path / "model.json"
    AGGREGATED.to_csv(data, index=False)
    run_command("fit", data, "-t", "y", "--sample-weight", "n", "-o", model)
    output = run_command("evaluate", model, data).output
    assert "96.1%" in output
    assert "weighted by n " in output
    assert sqltree.load(model).score(AGGREGATED) == pytest.approx(0.961)


def test_weight_array_is_not_recorded_as_a_column():
    model = sqltree.SLIQClassifier().fit(
        AGGREGATED[["plan", "y"]], "y", sample_weight=[30, 70, 9, 891]
    )
    assert model.score(AGGREGATED) == 0.5


def test_reading_options_are_used_by_later_prediction(tmp_path):
    data, model = tmp_path / "ages.csv", tmp_path / "model.json"
    ages = [*range(20, 60), *[-999] * 20] * 3
    labels = ["no" if 0 < age < 40 else "yes" for age in ages]
    pd.DataFrame({"age": ages, "y": labels}).to_csv(data, index=False)
    run_command("fit", data, "-t", "y", "--missing", "-999", "-o", model)
    assert sqltree.load(model).predict(sqltree.read(data)).tolist() == labels
    assert json.loads(run_command("evaluate", model, data, "--json").stdout)["accuracy"] == 1


def test_source_is_recorded_without_the_text_of_a_query(tmp_path):
    connection = duckdb.connect()
    connection.from_df(LOANS).to_table("loans")
    database = sqltree.connect(connection)
    model = sqltree.SLIQClassifier().fit(database.table("loans"), "y")
    assert "loans" in save_and_load(model, tmp_path).model_.metadata.source
    model.fit(database.sql("SELECT * FROM loans WHERE y <> 'password=hunter2'"), "y")
    model.save(tmp_path / "query.json")
    assert "hunter2" not in (tmp_path / "query.json").read_text()


@pytest.mark.parametrize(("positive", "rates"), [(None, [0.3, 0.02]), ("good", [0.7, 0.98])])
def test_one_positive_class_serves_every_method(positive, rates, tmp_path):
    options = {"positive": positive} if positive else {}
    model = save_and_load(sqltree.SLIQClassifier().fit(LOANS, "y", **options), tmp_path)
    assert model.rules()["rate"].tolist() == pytest.approx(rates)
    assert model.evaluate(LOANS).positive == (positive or "bad")
    expected = model.explain(LOANS, reasons=1, positive=positive or "bad").df()["effect_1"]
    assert model.explain(LOANS, reasons=1).df()["effect_1"].equals(expected)
    exported = duckdb.sql(model.to_sql("LOANS", reasons=1)).df()["effect_1"]
    assert exported.tolist() == pytest.approx(expected.tolist(), nan_ok=True)


@pytest.mark.parametrize("label", [1, 1.0, True, "true", "TRUE"])
def test_boolean_class_matches_any_spelling(label):
    rows = LOANS.assign(y=LOANS["y"] == "good")
    model = sqltree.SLIQClassifier().fit(rows, "y", positive=label)
    assert model.model_.metadata.positive == 1
    assert model.rules(positive=label)["rate"].tolist() == pytest.approx([0.7, 0.98])


def test_invalid_positive_class_is_named():
    with pytest.raises(sqltree.SqlTreeError, match=r"no class 'bda'.*Did you mean 'bad'"):
        sqltree.SLIQClassifier().fit(LOANS, "y", positive="bda")
    with pytest.raises(sqltree.SqlTreeError, match="positive=1 needs a classifier"):
        sqltree.SLIQRegressor().fit(LOANS, "x", positive=1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(LOANS.assign(leak=LOANS["y"]), "'leak'"), (LOANS.assign(y="good"), "one class")],
    ids=["leak", "one class"],
)
def test_caution_is_a_warning_at_the_callers_line(rows, message):
    with pytest.warns(sqltree.SqlTreeWarning, match=message) as caught:
        sqltree.SLIQClassifier().fit(rows, "y")
    assert caught[0].filename == __file__


def test_ordinary_fit_does_not_warn():
    with warnings.catch_warnings(record=True, action="always") as caught:
        sqltree.SLIQClassifier().fit(LOANS, "y")
    assert caught == []


def test_command_prints_a_warning_to_stderr_once(tmp_path):
    LOANS.assign(leak=LOANS["y"]).to_csv(tmp_path / "loans.csv", index=False)
    [line] = run_command("fit", tmp_path / "loans.csv", "-t", "y").stderr.splitlines()
    assert line.startswith("Warning: ") and "'leak'" in line


@pytest.mark.parametrize("estimator_type", [sqltree.SLIQClassifier, sqltree.C45Classifier])
def test_threshold_applies_to_predictions_metrics_rules_and_sql(estimator_type, tmp_path):
    model = estimator_type(pruning=None, costs={"bad": {"good": 3}}).fit(LOANS, "y")
    # C4.5 mixes both leaves for a missing value, which gives a probability of 13%.
    rows = pd.DataFrame({"x": [0, 1, None]})
    default, probabilities = model.predict(rows).tolist(), model.predict_proba(rows)
    for threshold in (0, 0.1, 0.2, probabilities[0, 0], 0.5):
        assert model.set_threshold(threshold) is model
        loaded = save_and_load(model, tmp_path)
        expected = ["bad" if each >= threshold else "good" for each in probabilities[:, 0]]
        assert loaded.predict(rows).tolist() == expected
        assert duckdb.sql(loaded.to_sql("rows")).df()["prediction"].tolist() == expected
        assert loaded.rules()["prediction"].dropna().tolist()[-2:] == expected[:2]
        accuracy = (LOANS["x"].map(dict(enumerate(expected))) == LOANS["y"]).mean()
        assert loaded.evaluate(LOANS).accuracy == pytest.approx(accuracy)
        assert loaded.predict_proba(rows).tolist() == probabilities.tolist()
    assert model.set_threshold(None).predict(rows).tolist() == default


@pytest.mark.parametrize("threshold", [-0.1, 1.1, float("nan"), "0.5", True])
def test_invalid_threshold_is_rejected(threshold):
    with pytest.raises(sqltree.SqlTreeError, match="threshold must be from 0 to 1"):
        sqltree.load("fixtures/model-v1.json").set_threshold(threshold)


def test_threshold_needs_two_classes():
    with pytest.raises(sqltree.SqlTreeError, match="needs two classes, but 'species' has 3"):
        sqltree.load("fixtures/v1/id3.json").set_threshold(0.5)
    result = run_command("sql", "fixtures/v1/regression.json", "t", "--threshold", 0.5, exit_code=1)
    assert "--threshold needs a classifier" in result.stderr


def test_threshold_flag_is_saved_by_fit_and_overrides_later(tmp_path):
    data, model = tmp_path / "loans.csv", tmp_path / "model.json"
    LOANS.to_csv(data, index=False)
    run_command("fit", data, "-t", "y", "--positive", "bad", "--threshold", 0.2, "-o", model)
    assert json.loads(model.read_text())["threshold"] == 0.2
    assert "70.8%" in run_command("evaluate", model, data).stdout
    assert "86.8%" in run_command("evaluate", model, data, "--threshold", 0.5).stdout
