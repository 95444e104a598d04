import csv
import io
import json
import sqlite3
from collections import Counter

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from read_tables import LEARNERS, database, fitted, source
from sample_trees import MARKUP_TREE, build_chain_tree, build_grouped_model, build_stump
from scipy import stats
from tables import table

import sqltree
from sqltree.cli import main
from sqltree.estimators.loading import build_estimator
from sqltree.model.tree import CategorySplit, Fallback, RangeSplit

pytestmark = pytest.mark.filterwarnings("ignore:.*category that the model has not seen")
CLASSIFIERS = [name for name in LEARNERS if name.endswith("Classifier")]


def find_rule_indexes(rules, connection, name):
    """Return the index of the only rule that selects each row of the table `name`."""
    selects = (
        f"SELECT id, {index} FROM {name} WHERE {sql}" for index, sql in enumerate(rules["where"])
    )
    matches = sorted(connection.execute(" UNION ALL ".join(selects)).fetchall())
    [(count,)] = connection.execute(f"SELECT count(*) FROM {name}").fetchall()
    assert [row_id for row_id, _ in matches] == list(range(count))
    return [index for _, index in matches]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("learner", LEARNERS)
def test_rules_select_each_training_row_once(learner, seed):
    model = fitted(learner, seed)
    rules = model.rules()
    rule_indexes = find_rule_indexes(rules, database(seed), "train")
    assert list(rules["leaf"][rule_indexes]) == list(model.apply(source(seed, "train")))
    assert rules["rows"].sum() == pytest.approx(250)
    if learner != "C45Classifier":
        assert list(rules["leaf"]) == list(model.tree_.leaves)
        assert list(rules["rows"]) == [rule_indexes.count(index) for index in rules.index]


@pytest.mark.parametrize("learner", LEARNERS)
def test_holdout_statistics_match_the_where_clause(learner):
    model, connection = fitted(learner, 1), database(1)
    rules = model.rules(source(1, "fresh"))
    rule_indexes = np.array(find_rule_indexes(rules, connection, "fresh"))
    assert list(rules["leaf"][rule_indexes]) == list(model.apply(source(1, "fresh")))
    y = connection.sql("SELECT y FROM fresh ORDER BY id").fetchnumpy()["y"]
    for index, rule in rules.iterrows():
        targets = y[rule_indexes == index]
        assert rule["holdout_rows"] == len(targets)
        if len(targets) and learner == "SLIQRegressor":
            assert rule["holdout_mean"] == pytest.approx(targets.mean())
        elif len(targets):
            assert rule["holdout_rate"] == pytest.approx((targets == rule["rate_of"]).mean())
    find_rule_indexes(model.rules(complete=True), connection, "fresh")


@pytest.mark.parametrize("learner", CLASSIFIERS)
def test_merged_rules_make_the_same_decisions(learner):
    # C4.5 collapses binary splits whose leaves agree, so it must split on the seven categories.
    features = ['x"y'] if learner == "C45Classifier" else None
    model = getattr(sqltree, learner)(max_depth=3, pruning=None)
    model.fit(source(1, "train"), "y", features=features, exclude=None if features else ["id"])
    merged = model.rules(merge=True, complete=True)
    assert merged["leaves"].map(len).max() > 1
    assert sorted(merged["leaves"].sum()) == list(model.tree_.leaves)
    for name in "train", "fresh":
        rules = merged.iloc[find_rule_indexes(merged, database(1), name)]
        rows = zip(
            rules["prediction"],
            model.predict(source(1, name)),
            model.apply(source(1, name)),
            strict=True,
        )
        assert all(
            actual == expected for actual, expected, leaf in rows if leaf in model.tree_.leaves
        )


def test_only_adjacent_ranges_merge():
    counts = [(2, 0), (3, 0), (0, 1), (1, 0), (0, 1)]
    rules = build_estimator(build_stump(RangeSplit(0, ("1", "2", "3"), 4), counts)).rules(
        merge=True
    )
    assert list(rules["rule"]) == ["x <= 2", "2 < x <= 3 or missing", "x > 3"]
    assert list(rules["rows"]) == [5, 2, 1]


def test_c45_fractional_row_matches_one_rule():
    rows = table(
        """SELECT i AS id, CASE WHEN i < 6 THEN 'p' WHEN i < 10 THEN 'q' END AS x,
        CASE WHEN i < 6 OR i = 10 THEN 'a' ELSE 'b' END AS y FROM range(11) AS t(i)"""
    )
    rules = sqltree.C45Classifier().fit(rows, "y", features=["x"]).rules()
    assert list(rules["rule"]) == ["x is missing or unseen", "x = p", "x = q"]
    assert list(rules["rows"]) == pytest.approx([0, 6.6, 4.4])
    assert list(rules["prediction"]) == [None, "a", "b"]
    assert Counter(find_rule_indexes(rules, rows.engine.connection, "t")) == {0: 1, 1: 6, 2: 4}


def test_conditions_merge_to_their_shortest_form():
    rules = build_estimator(build_chain_tree(100)).rules()
    assert rules["rule"][70] == "69 < x <= 70"
    assert rules["where"][70] == '"x" > 69 AND "x" <= 70'
    assert rules["where"].iloc[-1] == '("x" > 99 OR "x" IS NULL)'


def test_where_finds_nan_that_parquet_statistics_hide(tmp_path):
    x, y = [1.0, 2.0, 8.0, 9.0, np.nan, np.nan], list("aabbcc")
    pq.write_table(pa.table({"id": range(6), "x": x, "y": y}), tmp_path / "t.parquet")
    rows = sqltree.read(tmp_path / "t.parquet")
    rules = sqltree.SLIQClassifier(pruning=None).fit(rows, "y", features=["x"]).rules()
    assert (
        list(
            rules["prediction"][
                find_rule_indexes(rules, duckdb.connect(), f"'{tmp_path}/t.parquet'")
            ]
        )
        == y
    )


def test_where_runs_on_sqlite():
    model, connection = fitted("SLIQClassifier", 1), sqlite3.connect(":memory:")
    rows = database(1).sql("SELECT * REPLACE (day::TEXT AS day) FROM fresh ORDER BY id").df()
    rows.to_sql("fresh", connection)
    rules = model.rules(dialect="sqlite")
    assert list(rules["leaf"][find_rule_indexes(rules, connection, "fresh")]) == list(
        model.apply(source(1, "fresh"))
    )


def test_rates_intervals_and_lift():
    model = build_estimator(build_stump(RangeSplit(0, ("1",), 0), [(90, 10), (5, 15)]))
    rule = model.rules().iloc[1]
    wilson = stats.binomtest(15, 20).proportion_ci(method="wilson")
    assert (rule["rate_of"], rule["rate"], rule["share"]) == ("b", 0.75, 20 / 120)
    assert (rule["rate_low"], rule["rate_high"]) == pytest.approx((wilson.low, wilson.high))
    assert rule["lift"] == pytest.approx(0.75 / (25 / 120))
    assert list(model.rules(positive="a")["rate"]) == [0.9, 0.25]


def test_interval_of_a_mean_is_students():
    rules = fitted("SLIQRegressor", 1).rules()
    rule = rules.loc[rules["rows"].idxmax()]
    y = database(1).sql(f"SELECT y FROM train WHERE {rule['where']}").fetchnumpy()["y"]
    expected = stats.ttest_1samp(y, 0).confidence_interval()
    assert (rule["mean_low"], rule["mean_high"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("learner", ["SLIQClassifier", "SLIQRegressor"])
def test_ranked_rules_accumulate_rows_and_gain(learner):
    model, is_regression = fitted(learner, 1), learner == "SLIQRegressor"
    options = {} if is_regression else {"positive": 2}
    rules = model.rules(sort="rate", **options)
    assert sorted(rules["leaf"]) == list(model.tree_.leaves)
    assert rules["prediction" if is_regression else "rate"].is_monotonic_decreasing
    top = model.rules(top=4, **options)
    assert top.equals(rules.head(4))
    value = "y" if is_regression else "(y = 2)::INT"
    selected = " OR ".join(f"({where})" for where in top["where"])
    aggregates = f"countif({selected}), sum({value}) FILTER ({selected}) / sum({value})"
    [(row_count, gain)] = database(1).sql(f"SELECT {aggregates} FROM train").fetchall()
    last = top.iloc[-1]
    assert (last["cumulative_rows"], last["cumulative_share"]) == (row_count, row_count / 250)
    assert last["gain"] == pytest.approx(gain)


def test_grouped_rules_select_each_row_once():
    trees = {
        "it's": build_stump(RangeSplit(0, ("1",), 0), [(3, 0), (0, 1)]),
        None: build_stump(RangeSplit(0, ("2",), 0), [(2, 2), (2, 0)]),
    }
    fallback = build_stump(RangeSplit(0, ("0",), 0), [(5, 1), (2, 2)])
    model = build_estimator(build_grouped_model(trees, fallback))
    assert list(model.rules(top=1)["rule"]) == [
        "region = it's and x > 1",
        "region is missing and (x <= 2 or missing)",
    ]
    assert list(model.rules(top=1)["lift"]) == [4, 1.5]
    connection = duckdb.connect()
    connection.execute(
        """CREATE TABLE t AS SELECT i AS id, i % 4 AS x,
        ['it''s', NULL, 'new'][i % 3 + 1] AS region,
        ['a', 'b'][i % 2 + 1] AS y FROM range(24) AS t(i)"""
    )
    rows = sqltree.connect(connection).table("t")
    with pytest.warns(sqltree.SqlTreeWarning, match="region"):
        rules, predictions = model.rules(rows), model.predict(rows)
    rule_indexes = find_rule_indexes(rules, connection, "t")
    assert list(rules["prediction"][rule_indexes]) == list(predictions)
    assert list(rules["holdout_rows"]) == [rule_indexes.count(index) for index in range(6)]
    assert list(rules["group"].fillna("null")[::2]) == ["it's", "null", "(unseen groups)"]


def test_command_prints_the_top_rules(tmp_path):
    tree = build_stump(RangeSplit(0, ("1", "2"), 0), [(90, 5), (5, 15), (10, 5)])
    build_estimator(tree).save(tmp_path / "m.json")
    _, output = run_command("rules", tmp_path / "m.json", "--top", 2)
    header, *rows = output.split("\n\n")[0].splitlines()
    assert header.endswith("cumulative rows   gain")
    assert [row.split()[-2:] for row in rows] == [["20", "60.0%"], ["35", "80.0%"]]


def run_command(*arguments):
    result = CliRunner().invoke(main, [str(word) for word in arguments])
    return result.exit_code, result.output


def test_csv_cells_are_never_formulas(tmp_path):
    build_estimator(MARKUP_TREE).save(tmp_path / "m.json")
    _, output = run_command("rules", tmp_path / "m.json", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["prediction"] for row in rows] == ["'=1+1", 'say "no"']
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))]
    _, output = run_command("rules", tmp_path / "m.json", "--format", "json")
    assert [rule["prediction"] for rule in json.loads(output)] == ["=1+1", 'say "no"']


def test_commands_overwrite_only_with_replace(tmp_path):
    split = CategorySplit(0, (("1",), ("2",)), Fallback.SPREAD, Fallback.STAY)
    build_estimator(build_stump(split, [(3, 0), (0, 2)])).save(tmp_path / "m.json")
    for command, name, prefix in [
        ("rules", "r.csv", "leaf,rule"),
        ("rules", "r.txt", "leaf  rule"),
        ("show", "t.svg", "<svg"),
        ("show", "t.dot", "digraph"),
        ("report", "r.html", "<!DOCTYPE"),
    ]:
        file = tmp_path / name
        file.write_text(existing := "<!DOCTYPE html>" if command == "report" else "mine")
        status, output = run_command(command, tmp_path / "m.json", "-o", file)
        assert (status, file.read_text()) == (1, existing) and "--replace" in output
        expected_output = f"Wrote {file}.\n" if command == "report" else ""
        assert run_command(command, tmp_path / "m.json", "-o", file, "--replace") == (
            0,
            expected_output,
        )
        assert file.read_text(encoding="utf-8").startswith(prefix)
    assert run_command("show", tmp_path / "m.json", "-o", tmp_path / "t.png")[0] == 2


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        ("SLIQRegressor", {"merge": True}, "regression"),
        ("SLIQRegressor", {"positive": 1}, "positive"),
        ("SLIQClassifier", {"positive": 7}, "no class '7'"),
        ("SLIQClassifier", {"sort": "size"}, "sort must be"),
        ("SLIQClassifier", {"top": 0}, "top must be"),
        ("SLIQClassifier", {"y": "y"}, "holdout"),
        ("SLIQClassifier", {"dialect": "duck"}, "duckdb"),
    ],
)
def test_errors_name_the_invalid_option(learner, options, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        fitted(learner, 1).rules(**options)
