"""The warning for rows whose category the model has not seen."""

import warnings

import duckdb
import pandas as pd
import pytest

import sqltree

pytestmark = pytest.mark.filterwarnings("ignore:.*almost perfectly")

MESSAGE = r"'plan'.* 45 of 100 rows \(45%\), such as 'premium'"


def build_rows(renamed_count=0):
    plans = ["premium"] * renamed_count + ["gold"] * (50 - renamed_count) + ["basic"] * 50
    return pd.DataFrame({"plan": plans, "y": [1] * 50 + [0] * 50})


@pytest.fixture(scope="module")
def model():
    return sqltree.SLIQClassifier().fit(build_rows(), "y")


@pytest.mark.parametrize("operation", ["predict", "predict_proba", "df", "to_table", "to_file"])
def test_scoring_warns_once_at_the_callers_line(model, operation, tmp_path):
    connection = duckdb.connect()
    connection.from_df(build_rows(45)).create("t")
    source = sqltree.connect(connection, read_only=False).table("t")
    arguments = {"df": [], "to_table": ["scores"], "to_file": [tmp_path / "scores.csv"]}
    with pytest.warns(UserWarning, match=MESSAGE) as records:
        if operation in arguments:
            getattr(model.scored(source), operation)(*arguments[operation])
        else:
            getattr(model, operation)(source)
    assert [(each.category, each.filename) for each in records] == [
        (sqltree.SqlTreeWarning, __file__)
    ]


def test_rare_and_missing_categories_give_no_warning(model):
    rows = build_rows(2)
    rows.loc[50:, "plan"] = None
    with warnings.catch_warnings(action="error"):
        assert len(model.predict(rows)) == 100
        assert len(model.predict(rows[:0])) == 0


def test_a_training_category_that_no_split_lists_is_not_unseen():
    rows = pd.DataFrame(
        [(age, city, city == "b") for age in range(4) for city in "ab"] * 10
        + [(9, city, "other") for city in "cd"] * 100,
        columns=["age", "city", "y"],
    ).astype({"y": str})
    model = sqltree.SLIQClassifier(pruning=None).fit(rows[["age", "city"]], rows["y"])
    assert [node.split.feature for node in model.tree_.nodes if node.split] == [0, 1]
    with warnings.catch_warnings(action="error"):
        assert list(model.predict(rows)) == list(rows["y"])
