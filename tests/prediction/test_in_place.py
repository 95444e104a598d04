"""Scoring into tables, views, macros and files, from Python and from the command line."""

import csv
import gc
import io
import json

import duckdb
import pandas as pd
import pytest
from sample_trees import build_stump
from sqltree_process import fit_stump, invoke_cli, query_file

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import CategorySplit

SCORED = [(1, 1, "a", 1, 1, 0), (2, 3, "b", 2, 0, 1)]


@pytest.fixture
def bank(tmp_path):
    with duckdb.connect(tmp_path / "bank.duckdb") as connection:
        connection.execute("CREATE TABLE t AS FROM (VALUES (1, 1), (2, 3)) AS cells(id, x)")
    return tmp_path / "bank.duckdb"


@pytest.mark.parametrize("method", ["to_table", "to_view"])
def test_table_or_view_replaces_nothing_unasked_and_survives_a_move(bank, method):
    with sqltree.connect(bank, read_only=False) as database:
        getattr(fit_stump().scored(database.table("t"), keep="ID"), method)("Scores")
        write = getattr(fit_stump().scored(database.table("t")), method)
        with pytest.raises(ValueError, match="exists already"):
            write("scores")
        assert database.table("scores").columns[1].name == "prediction"
        write("scores", replace=True)
    assert query_file(bank.rename(bank.with_name("moved.duckdb")), "FROM scores") == SCORED


def test_failed_write_leaves_the_old_table_and_file(bank, tmp_path):
    file = tmp_path / "out" / "scores.csv"
    file.parent.mkdir()
    file.write_text("mine")
    with sqltree.connect(bank, read_only=False) as database:
        failing = fit_stump().scored(database.sql("SELECT if(x = 3, error('no'), x) AS x FROM t"))
        fit_stump().scored(database.table("t")).to_table("old")
        with pytest.raises(sqltree.SqlTreeError, match="Invalid Input"):
            failing.to_table("old", replace=True)
        with pytest.raises(sqltree.SqlTreeError):
            failing.to_file(file, replace=True)
    assert query_file(bank, "FROM old") == SCORED
    assert [each.read_text() for each in file.parent.iterdir()] == ["mine"]


def test_view_cannot_replace_what_it_reads(bank):
    with sqltree.connect(bank, read_only=False) as database:
        fit_stump().scored(database.table("t")).to_view("v")
        with pytest.raises(ValueError, match="what it reads from"):
            fit_stump().scored(database.table("v")).to_view("v", replace=True)


def test_lazy_result_outlives_its_frame_and_is_no_table():
    result = fit_stump().scored(pd.DataFrame({"id": [1, 2], "x": [1, 3]}))
    held_out = result.holdout(where="id = 2")[1]
    with pytest.raises(ValueError, match="Write a file"):
        result.to_table("scores")
    del result
    gc.collect()
    assert list(held_out.df().itertuples(index=False)) == SCORED[1:]


def test_file_is_read_as_the_model_needs(tmp_path):
    split = CategorySplit(0, (("no",), ("yes",)), 0, 0)
    model = build_estimator(build_stump(split, [(2, 0), (0, 1)], column=Column("x", DataType.TEXT)))
    (tmp_path / "rows.csv").write_text("x,y\nyes,b\nno,a\n")
    assert list(model.predict(sqltree.read(tmp_path / "rows.csv"))) == ["b", "a"]
    assert model.score(sqltree.read(tmp_path / "rows.csv")) == 1


def test_commands_score_a_database(bank, tmp_path):
    model = tmp_path / "model.json"
    fit_stump().save(model)
    printed = invoke_cli("predict", model, bank, "t", "--keep", "id")
    assert [row[:2] for row in csv.reader(io.StringIO(printed))][1:] == [["1", "a"], ["2", "b"]]
    invoke_cli("predict", model, bank, "t", "--to-table", "scores")
    assert "--replace" in invoke_cli(
        "predict", model, bank, "t", "--to-table", "scores", exit_code=1
    )
    invoke_cli("predict", model, bank, "t", "--to-view", "v", "-o", "x.csv", exit_code=2)
    invoke_cli("macro", model, bank, "churn")
    assert "--replace" in invoke_cli("macro", model, bank, "churn", exit_code=1)
    assert "own functions" in invoke_cli("macro", model, bank, "range", "--replace", exit_code=1)
    for query in ("FROM scores", "FROM churn('t')", invoke_cli("sql", model, "t")):
        assert query_file(bank, query) == SCORED


def test_fit_saves_stores_and_prints_held_out_figures(tmp_path):
    bank, model = tmp_path / "bank.duckdb", tmp_path / "model.json"
    with duckdb.connect(bank) as connection:
        connection.execute("CREATE TABLE t AS SELECT i, i > 300 AS y FROM range(1000) AS n(i)")
    rows = [bank, "t", "--holdout", "0.2"]
    printed = invoke_cli("fit", *rows, "-t", "y", "-o", model, "--store", "m")
    figures = json.loads(invoke_cli("evaluate", model, *rows, "--json"))
    assert figures["rows"] + sqltree.load(model).tree_.nodes[0].rows == 1000
    assert figures["accuracy"] > 0.98
    assert printed.endswith(invoke_cli("evaluate", bank, *rows, "--model-name", "m"))
    assert "holds the data" in invoke_cli(
        "fit", *rows, "-t", "y", "-o", bank, "--replace", exit_code=1
    )
    assert "exists already" in invoke_cli(
        "fit", *rows, "-t", "no_such_column", "-o", model, exit_code=1
    )


def test_store_gains_the_tree_column(bank):
    with duckdb.connect(bank) as connection:
        database = sqltree.connect(connection)
        fit_stump().save(database, name="old")
        connection.execute("ALTER TABLE sqltree_nodes DROP COLUMN tree")
        fit_stump().save(database, name="new")
        assert sqltree.load(database, name="old").tree_ == fit_stump().tree_
    query = "SELECT model, tree, condition FROM sqltree_nodes WHERE node = 1 ORDER BY model"
    [new, old] = query_file(bank, query)
    assert (new[:2], old[:2]) == (("new", 0), ("old", 0))
    assert query_file(bank, f"SELECT x FROM t WHERE {new[2]}") == [(1,)]
