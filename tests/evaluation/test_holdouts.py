"""Holdouts and folds are repeatable, and only rows that the fit never saw are called held out."""

import json

import duckdb
import pytest
from click.testing import CliRunner
from tables import table

import sqltree
from sqltree.cli import main

ROWS = "SELECT i, i % 500 AS customer, i % 2 = 0 AS y FROM range(200_000) AS numbers(i)"


def fetch_ids(source):
    return set(source.df()["i"])


@pytest.fixture(scope="module")
def source():
    return table(ROWS)


def test_a_fraction_is_the_same_rows_at_any_thread_count_and_row_order(source):
    training, held_out = source.holdout(0.2)
    rows = fetch_ids(held_out)
    assert len(rows) == pytest.approx(40_000, abs=700)
    assert fetch_ids(training) == set(range(200_000)) - rows
    assert training.stored
    for threads in (1, 2):
        connection = duckdb.connect(config={"threads": threads})
        shuffled = sqltree.connect(connection).sql(f"{ROWS} ORDER BY hash(i)")
        assert fetch_ids(shuffled.holdout(0.2)[1]) == rows
    assert len(fetch_ids(source.holdout(0.2, seed=1)[1]) & rows) == pytest.approx(8_000, abs=400)


def test_a_key_is_never_on_both_sides(source):
    training, held_out = (set(each.df()["customer"]) for each in source.holdout(key="Customer"))
    assert not training & held_out
    assert 70 < len(held_out) < 130


def test_equal_rows_are_split_like_any_others():
    source = table("SELECT i % 2 AS a, i % 4 < 2 AS y FROM range(8_000) AS numbers(i)")
    training, held_out = (each.df().value_counts() for each in source.holdout(0.25))
    assert list(training + held_out) == [2_000] * 4
    assert all(420 < count < 580 for count in held_out)


def test_each_row_is_in_one_fold(source):
    folds = [fetch_ids(held_out) for _, held_out in source.folds(3)]
    assert sum(map(len, folds)) == len(set.union(*folds)) == 200_000
    assert min(map(len, folds)) > 65_000


def test_rows_with_a_null_condition_are_trained_on():
    source = table("FROM (VALUES (1, 1), (2, 5), (3, NULL)) AS cells(i, x)")
    assert [fetch_ids(each) for each in source.holdout(where="x > 2 -- recent")] == [{1, 3}, {2}]


@pytest.mark.parametrize(
    "options",
    [
        {"fraction": 20},
        {"key": "nobody"},
        {"where": "nothing > 2"},
        {"where": "random() < 0.2"},
        {"seed": 0.5},
        {"where": "true); DROP TABLE t; SELECT (1"},
    ],
)
def test_a_bad_holdout_is_refused_at_once(source, options):
    with pytest.raises(sqltree.SqlTreeError):
        source.holdout(**options)
    assert source.engine.connection.execute("SELECT count(*) FROM t").fetchall() == [(200_000,)]


@pytest.mark.parametrize("option", [{"key": "absent"}, {"fraction": 0.3}, {"seed": 1}])
def test_where_rejects_the_arguments_of_a_random_split(source, option):
    with pytest.raises(sqltree.SqlTreeError, match=f"{next(iter(option))} cannot be combined"):
        source.holdout(where="i > 5", **option)


def test_a_nested_split_is_even(source):
    training, _ = source.holdout(0.2)
    assert len(fetch_ids(training.holdout(0.2)[1])) == pytest.approx(32_000, abs=700)
    for _, held_out in training.folds(5):
        assert len(fetch_ids(held_out)) == pytest.approx(32_000, abs=700)


def test_one_frequent_row_does_not_unbalance_the_split():
    source = table("SELECT CASE WHEN i % 2 = 0 THEN i ELSE -1 END AS i FROM range(8_000) AS n(i)")
    assert len(source.holdout(0.25)[1].df()) == pytest.approx(2_000, abs=150)


# The labels are random, so an honest accuracy is 50%, and an unpruned tree memorizes its rows.
RANDOM_ROWS = """SELECT i AS id, hash(i, 1) % 100_000 AS a, hash(hash(i), 2) % 100_000 AS b,
    CAST(hash(hash(i, 3)) % 2 AS INT) AS y FROM range(1_000) AS numbers(i)"""
CHANCE = pytest.approx(0.5, abs=0.1)


def fit_unpruned(rows, **options):
    estimator = sqltree.SLIQClassifier(pruning=None, max_depth=14)
    return estimator.fit(rows, "y", **({"features": ["a", "b"]} | options))


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def holdout_model():
    return fit_unpruned(table(RANDOM_ROWS).holdout(0.2)[0])


@pytest.mark.parametrize("expression", ["now()", "random()", "epoch_us(now()) + id"])
def test_a_volatile_column_does_not_move_the_split(expression):
    database = sqltree.connect(table(RANDOM_ROWS).engine.connection)
    query = f"SELECT *, {expression} AS loaded FROM t"
    training, held_out = database.sql(query).holdout(0.2)
    model = fit_unpruned(training)
    assert not set(training.df()["id"]) & set(held_out.df()["id"])
    evaluation = model.evaluate(database.sql(query).holdout(0.2)[1])
    assert (evaluation.accuracy, evaluation.held_out) == (CHANCE, True)


@pytest.mark.parametrize(
    "options", [{"seed": 1}, {"fraction": 0.3}, {"key": "id"}, {"where": "id < 200"}]
)
def test_another_split_is_refused(holdout_model, options):
    held_out = table(RANDOM_ROWS).holdout(**options)[1]
    for method in (holdout_model.evaluate, holdout_model.score, holdout_model.size_table):
        with pytest.raises(sqltree.SqlTreeError, match=r"different holdout \(fraction=0.2, seed=0"):
            method(held_out)


def test_a_model_of_all_rows_has_no_holdout():
    source = table(RANDOM_ROWS)
    model = sqltree.SLIQClassifier().fit(source, "y")
    with pytest.raises(sqltree.SqlTreeError, match="fitted without that holdout"):
        model.evaluate(source.holdout(0.2)[1])
    assert not model.evaluate(source).held_out


@pytest.mark.parametrize("columns", ["*, a + b AS total", "y, b, a, id"])
def test_added_or_reordered_columns_keep_the_split(holdout_model, columns):
    before = holdout_model.evaluate(table(RANDOM_ROWS).holdout(0.2)[1])
    after = holdout_model.evaluate(table(f"SELECT {columns} FROM ({RANDOM_ROWS})").holdout(0.2)[1])
    assert after == before
    assert (after.accuracy, after.held_out) == (CHANCE, True)


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({}, "* REPLACE (id + 1 AS id)"),
        ({}, "a, b, y"),
        ({"key": "id"}, "* REPLACE (999 - id AS id)"),
        ({"where": "id < 200"}, "* REPLACE (999 - id AS id)"),
    ],
)
def test_a_moved_split_is_detected(options, columns):
    model = sqltree.SLIQClassifier().fit(table(RANDOM_ROWS).holdout(**options)[0], "y")
    changed = table(f"SELECT {columns} FROM ({RANDOM_ROWS})")
    with pytest.raises(sqltree.SqlTreeError, match="has moved"):
        model.evaluate(changed.holdout(**options)[1])


def test_rows_that_arrive_in_a_conditional_holdout_are_held_out():
    earlier = table(f"{RANDOM_ROWS} WHERE i < 900")
    model = sqltree.SLIQClassifier().fit(earlier.holdout(where="id >= 800")[0], "y")
    evaluation = model.evaluate(table(RANDOM_ROWS).holdout(where="id >= 800")[1])
    assert (evaluation.rows, evaluation.held_out) == (200, True)


def test_both_levels_of_a_nested_split_are_held_out():
    outer_training, test = table(RANDOM_ROWS).holdout(0.2)
    training, validation = outer_training.holdout(0.2)
    model = sqltree.SLIQClassifier().fit(training, "y")
    parts = (test, test.holdout(0.5)[0], validation, outer_training, training)
    assert [model.evaluate(part).held_out for part in parts] == [True, True, True, False, False]


@pytest.mark.parametrize("columns", ["a, b, y", "a, y"])
def test_copies_of_a_row_stay_on_one_side(columns):
    training, held_out = table(f"SELECT {columns} FROM ({RANDOM_ROWS}), range(5)").holdout(0.2)
    assert fit_unpruned(training, features=None).score(held_out) == CHANCE


def test_a_model_without_a_record_is_never_called_held_out(holdout_model):
    model = holdout_model.with_tree(holdout_model.tree_.replace_metadata(holdout=None))
    with pytest.warns(sqltree.SqlTreeWarning, match="does not record its holdout"):
        assert not model.evaluate(table(RANDOM_ROWS).holdout(0.2)[1]).held_out


@pytest.mark.parametrize("options", [{"key": "id"}, {"where": "ID >= 800 AND 'a' <> 'b'"}])
def test_a_holdout_column_is_a_feature_only_if_named(options):
    training, _ = table(RANDOM_ROWS).holdout(**options)
    for features, expected in ((None, ["a", "b"]), (["id", "a"], ["id", "a"])):
        model = sqltree.SLIQClassifier().fit(training, "y", features=features)
        assert [feature.name for feature in model.tree_.features] == expected


def test_cross_validation_of_a_training_part_leaves_out_the_key():
    training, held_out = table(RANDOM_ROWS).holdout(0.2)
    result = sqltree.SLIQClassifier().cross_validate(training, "y", folds=2, key="id")
    assert [feature.name for feature in result.model.tree_.features] == ["a", "b"]
    assert result.mean["accuracy"] == CHANCE
    assert result.model.evaluate(held_out).held_out


def test_a_wide_holdout_hashes_its_columns_a_constant_number_of_times():
    columns = ", ".join(f"hash(i, {index}) % 1000 / 7 AS x{index}" for index in range(60))
    source, statements = table(f"SELECT i % 2 AS y, {columns} FROM range(300) AS n(i)"), []
    sqltree.SLIQClassifier(max_depth=1).fit(source.holdout(0.2)[0], "y", trace=statements.append)
    assert sum(str(statement).count("1000000007") for statement in statements) <= 3


@pytest.mark.parametrize("option", [["--holdout", 0.2], ["--holdout-where", "id >= 800"]])
def test_commands_use_the_recorded_holdout_by_default(tmp_path, option):
    data, saved = tmp_path / "rows.csv", tmp_path / "model.json"
    rows = table(RANDOM_ROWS).df()
    rows.to_csv(data, index=False)
    assert run_command("fit", data, "-t", "y", *option, "-o", saved).exit_code == 0
    default = run_command("evaluate", saved, data, "--json")
    assert "Using the model's holdout" in default.stderr
    assert default.stdout == run_command("evaluate", saved, data, "--json", *option).stdout
    assert json.loads(default.stdout)["held_out"]
    everything = json.loads(run_command("evaluate", saved, data, "--json", "--all-rows").stdout)
    assert (everything["rows"], everything["held_out"]) == (1_000, False)
    mismatch = run_command("evaluate", saved, data, "--holdout", 0.5)
    assert (mismatch.exit_code, "different holdout" in mismatch.stderr) == (1, True)
    rows[100:].to_csv(data, index=False)
    changed = run_command("evaluate", saved, data, "--json")
    assert "has moved" in changed.stderr
    assert not json.loads(changed.stdout)["held_out"]


def test_a_model_file_cannot_run_a_subquery(tmp_path):
    data, saved, condition = tmp_path / "rows.csv", tmp_path / "model.json", "id >= (SELECT 800)"
    table(RANDOM_ROWS).df().to_csv(data, index=False)
    run_command("fit", data, "-t", "y", "--holdout-where", condition, "-o", saved)
    result = run_command("evaluate", saved, data, "--json", "--show-sql")
    assert "Repeat it with --holdout-where" in result.stderr
    assert result.stderr.count("SELECT 800") == 1
    assert json.loads(result.stdout)["rows"] == 1_000
