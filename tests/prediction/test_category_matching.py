"""A value that is stored differently at scoring time matches, is missing, or is an error."""

import csv
import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import sqltree
from sqltree.errors import InputError, SqlTreeError

pytestmark = pytest.mark.filterwarnings("ignore:.*:Warning")

PENGUINS = Path(__file__).parents[2] / "fixtures" / "penguins.csv"


def fit_labels(values, **options):
    """Return a tree that predicts the index of each of `values`, which may be missing."""
    table = pa.table({"x": list(values) * 3, "y": list(range(len(values))) * 3})
    # A table, unlike a frame, is never searched for numbers in its text.
    connection = duckdb.connect()
    connection.register("training", table)
    source = sqltree.connect(connection).table("training")
    return sqltree.SLIQClassifier(pruning=None).fit(source, "y", **options)


def score_everywhere(model, values):
    """Return the predictions on which `predict` and two exports agree for the column `values`."""
    table = pa.table({"x": values})
    predictions = list(model.predict(table))
    with duckdb.connect() as connection:
        connection.register("t", table)
        assert [row[1] for row in connection.execute(model.to_sql("t")).fetchall()] == predictions
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t (x COLLATE NOCASE)")
        connection.executemany("INSERT INTO t VALUES (?)", zip(table["x"].to_pylist()))
        rows = connection.execute(model.to_sql("t", dialect="sqlite"))
        assert [row[1] for row in rows] == predictions
    return predictions


@pytest.mark.parametrize(
    ("trained", "stored", "expected"),
    [
        (["female", "male"], ["FEMALE", "Male", " fEmale "], [0, 1, 0]),
        (["a", "A", "female"], ["a", "A", "A ", "FEMALE"], [0, 1, 1, 2]),
        (["Basic ", "Basic"], ["Basic", "Basic "], [1, 0]),
        (["a", "b"], ["a\u00a0", "\u3000b"], [0, 1]),
        (["Zürich", "Genève"], ["Zu\u0308rich", "Gene\u0300ve", "ZÜRICH", "GENÈVE"], [0, 1, 0, 1]),
        (["Zu\u0308rich", "Gene\u0300ve"], ["Zürich", "Genève"], [0, 1]),
        (["Yes", "No"], [True, False], [0, 1]),
        (["Y", "N"], [1, 0], [0, 1]),
        (["01234", "00007"], [1234, 7], [0, 1]),
        (["01234", "250.10", None], [1234.0, 250.1, float("nan")], [0, 1, 2]),
        (["red", "blue", None], ["red", "", " ", "NA", "?"], [0, 2, 2, 2, 2]),
        (["NA", "DE", None], ["NA", "de", ""], [0, 1, 2]),
        ([1.5, 2.5, None], ["1.5", " 2.5", "", " ", "NA", "null"], [0, 1, 2, 2, 2, 2]),
        ([2, 3], ["2", "2.5", "3e0"], [0, 1, 1]),
        ([0, 1], [False, True], [0, 1]),
        ([False, True], ["no", "YES", "0", "t"], [0, 1, 0, 1]),
    ],
)
def test_a_value_matches_despite_its_storage(trained, stored, expected):
    assert score_everywhere(fit_labels(trained), stored) == expected


def test_a_float32_stays_on_its_side_of_a_double_threshold():
    stored = pa.array([0.1, 0.7, 0.9], pa.float32())
    for trained in ([0.1, 0.7, 0.9], stored.to_pylist()):
        assert list(fit_labels(trained).predict(pa.table({"x": stored}))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("trained", "stored"),
    [
        ([1.5, 2.5], ["12abc"]),
        ([1.5, 2.5], ["1,500"]),
        ([False, True], ["maybe"]),
        (["01", "1"], [1]),
        (["F", "M"], [False]),
        (["red", "blue"], [7]),
    ],
)
def test_an_unreadable_value_is_an_error_that_names_the_column(trained, stored):
    model, table = fit_labels(trained), pa.table({"x": stored})
    with pytest.raises(SqlTreeError, match=r"olumn '?x"):
        model.predict(table)
    with duckdb.connect() as connection, pytest.raises(duckdb.Error, match="Column x"):
        connection.register("t", table).execute(model.to_sql("t")).fetchall()
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t AS SELECT ? AS x", stored)
        with pytest.raises(sqlite3.OperationalError, match="Column x"):
            connection.execute(model.to_sql("t", dialect="sqlite")).fetchall()


def test_a_number_that_could_be_two_codes_names_both():
    with pytest.raises(InputError, match=r"'x'.*'01' from '1'.*as text"):
        fit_labels(["01", "1"]).predict(pd.DataFrame({"x": [1]}))


def test_a_model_of_a_csv_scores_the_table_that_duckdb_loads_from_it(tmp_path):
    path = tmp_path / "answers.csv"
    path.write_text("x,y\nYes,1\nNo,0\nNo,0\n")
    model = sqltree.SLIQClassifier(pruning=None).fit(sqltree.read(path), "y")
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE t AS FROM read_csv(?)", [str(path)])
        assert connection.execute("SELECT DISTINCT typeof(x) FROM t").fetchall() == [("BOOLEAN",)]
        assert list(model.predict(sqltree.connect(connection).table("t"))) == [1, 0, 0]
        assert [row[2] for row in connection.execute(model.to_sql("t")).fetchall()] == [1, 0, 0]


def test_a_model_of_decomposed_text_scores_the_same_file_through_pandas(tmp_path):
    path = tmp_path / "cities.csv"
    path.write_text("x,y\nZu\u0308rich,1\nBern,0\nBern,0\n", encoding="utf-8")
    model = sqltree.SLIQClassifier(pruning=None).fit(sqltree.read(path), "y")
    assert list(model.predict(pd.read_csv(path))) == [1, 0, 0]


def test_the_missing_markers_of_the_training_file_apply_to_tables(tmp_path):
    path = tmp_path / "coded.csv"
    path.write_text("x,y\n1,0\n1,0\n5,1\n5,1\n-999,1\n-999,1\n")
    model = sqltree.SLIQClassifier(pruning=None).fit(sqltree.read(path, missing=["-999"]), "y")
    assert score_everywhere(model, [1, 5, -999]) == [0, 1, 1]


def test_a_csv_imported_into_sqlite_as_text_scores_like_the_file():
    source = sqltree.read(PENGUINS)
    model = sqltree.C45Classifier(pruning=None).fit(source, "island")
    header, *rows = csv.reader(PENGUINS.read_text().splitlines())
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE t ({', '.join(f'{name} TEXT' for name in header)})")
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(header))})", rows)
        scored = connection.execute(model.to_sql("t", dialect="sqlite")).fetchall()
    assert [row[len(header) + 1] for row in scored] == list(model.apply(source))


def test_sqlite_converts_each_value_of_a_mixed_column():
    model = fit_labels([1.5, 10.5, None])
    values = {1: 0, "1.5": 0, 9.0: 1, " 10 ": 1, "1e1": 1, "": 2, "NA": 2, None: 2}
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t (x)")
        connection.executemany("INSERT INTO t VALUES (?)", zip(values))
        scored = connection.execute(model.to_sql("t", dialect="sqlite")).fetchall()
    assert {row[0]: row[1] for row in scored} == values


def test_evaluation_matches_labels_by_the_same_rule():
    training = pd.DataFrame({"x": [1, 1, 2, 2], "y": ["Yes", "Yes", "No", "No"]})
    model = sqltree.SLIQClassifier(pruning=None).fit(training, "y")
    assert model.score(pd.DataFrame({"x": [1, 2], "y": [True, False]})) == 1


@pytest.mark.parametrize("calendar", ["buddhist", "japanese", "hebrew"])
def test_duckdbs_calendar_changes_neither_thresholds_nor_conversions(calendar):
    query = (
        """SELECT to_timestamp(1704067200 + range * 3600) AS x, range >= 30 AS y FROM range(60)"""
    )
    results = []
    for name in ("gregorian", calendar):
        with duckdb.connect() as connection:
            connection.execute(f"SET TimeZone = 'Asia/Kolkata'; SET Calendar = '{name}'")
            database = sqltree.connect(connection)
            connection.execute(f"CREATE TABLE instants AS {query}")
            connection.execute(
                "CREATE TABLE local AS SELECT make_timestamp(epoch_us(x)) x, y FROM instants"
            )
            sources = [database.table("instants"), database.table("local")]
            models = [sqltree.SLIQClassifier().fit(source, "y") for source in sources]
            results.append(
                [
                    (model.tree_.nodes[0].split, model.score(source))
                    for model in models
                    for source in sources
                ]
            )
    assert results[0] == results[1]
    assert results[1][0][1] == 1
