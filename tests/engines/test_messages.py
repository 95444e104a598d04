"""The commands' messages about their input rows, their writes and usage errors."""

from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from sample_trees import build_stump
from sqltree_process import fit_stump, invoke_cli

from sqltree.cli import main
from sqltree.estimators.loading import build_estimator
from sqltree.model.tree import RangeSplit


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_stump().save("m.json")
    with duckdb.connect("w.duckdb") as connection:
        connection.execute(
            "CREATE TABLE t AS SELECT i AS x, 'a' AS y, 'no' AS z FROM range(9) n(i)"
        )


def test_only_held_out_rows_are_labelled_holdout():
    rows = ["m.json", "w.duckdb", "t"]
    invoke_cli("report", *rows, "-o", "all.html")
    texts = [Path("all.html").read_text(encoding="utf-8"), invoke_cli("rules", *rows)]
    assert all("Measured on 9 rows of t." in text and "holdout" not in text for text in texts)
    assert "measured_rate" in invoke_cli("rules", *rows, "--format", "csv")
    query = "SELECT x, x % 4 AS bucket, if(x % 4 > 1, 'a', 'b') AS y FROM t"
    data = ["w.duckdb", "--query", query, "--holdout-where", "x > 3"]
    invoke_cli("fit", *data, "-t", "y", "-o", "part.json")
    rows = ["part.json", *data]
    invoke_cli("report", *rows, "-o", "part.html")
    assert "Measured on a holdout of 5 rows." in Path("part.html").read_text(encoding="utf-8")
    assert "holdout rate" in invoke_cli("rules", *rows)


@pytest.mark.parametrize("command", ["evaluate", "rules"])
def test_target_must_exist_and_hold_known_classes(command):
    rows = [command, "m.json", "w.duckdb"]
    assert "It holds 'no', and the classes are 'a', 'b'" in invoke_cli(
        *rows, "t", "-t", "z", exit_code=1
    )
    assert "use predict" in invoke_cli(*rows, "--query", "select x from t", exit_code=1)


def test_sql_rejects_a_file_name():
    assert "a table's name" in invoke_cli("sql", "m.json", "later.csv", exit_code=2)
    assert '"later"."csv"' in invoke_cli("sql", "m.json", 'later."csv"')


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict m.json w.duckdb t --to-table s", "Wrote the table s.\n"),
        ("predict m.json w.duckdb t --to-view s", "Created the view s.\n"),
        ("report m.json -o r.html", "Wrote r.html.\n"),
    ],
)
def test_write_is_confirmed(command, message):
    result = CliRunner().invoke(main, command.split())
    assert (result.stdout, result.stderr) == ("", message)


def test_tree_that_predicts_one_class_gets_a_hint():
    stump = build_stump(RangeSplit(0, ("2",), 0), [(90, 1), (9, 4)])
    assert "by probability" in build_estimator(stump).to_text()
    assert "Hint" not in fit_stump().to_text()
    for rare, hinted in (("i % 50 = 0", True), ("i % 2 = 0", False)):
        query = f"select i // 100 as x, {rare} as y from range(200) n(i)"
        assert ("is rare" in invoke_cli("fit", "w.duckdb", "--query", query, "-t", "y")) is hinted
