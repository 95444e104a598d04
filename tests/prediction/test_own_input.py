"""No output replaces its own input or a database."""

import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import pytest
from sqltree_process import fit_stump, invoke_cli, query_file

import sqltree

ROWS = "id,x,y\n1,1,a\n2,3,b\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_stump().save("m.json")
    Path("rows.csv").write_text(ROWS)
    Path("link.csv").symlink_to("rows.csv")
    with duckdb.connect("w.duckdb") as connection:
        connection.execute(
            """CREATE TABLE t AS FROM 'rows.csv';
            CREATE VIEW v AS FROM t WHERE id = 1; CREATE VIEW vv AS FROM v;
            CREATE MACRO some_rows() AS TABLE FROM vv; CREATE SCHEMA other"""
        )
    with closing(sqlite3.connect("lite.db")) as connection:
        connection.execute("CREATE TABLE t (x)")


@pytest.mark.parametrize("flag", ["", "--replace"])
@pytest.mark.parametrize(
    "command",
    [
        "fit rows.csv -t y -o rows.csv",
        "cv rows.csv -t y -o ./rows.csv",
        "report m.json w.duckdb t -o w.duckdb",
        "rules m.json rows.csv -o link.csv",
        "rules m.json -o m.json",
        "predict m.json r*.csv -o rows.csv",
        "explain m.json rows.csv -o rows.csv",
        "cut m.json --leaves 1 -o w.duckdb",
        "report m.json -o lite.db",
    ],
)
def test_inputs_and_databases_are_never_overwritten(command, flag):
    before = {file: file.read_bytes() for file in Path().iterdir()}
    message = invoke_cli(*f"{command} {flag}".split(), exit_code=1)
    assert "Name another file" in message
    assert "--replace" not in message
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_python_output_never_replaces_its_source():
    held_out = sqltree.read("rows.csv").holdout(where="id = 1")[1]
    for source in (held_out, sqltree.connect("w.duckdb").sql("FROM 'rows.csv'")):
        with pytest.raises(ValueError, match="holds the data"):
            fit_stump().scored(source).to_file("rows.csv", replace=True)
        with pytest.raises(ValueError, match="holds the data"):
            fit_stump().report("rows.csv", source, replace=True)
    assert Path("rows.csv").read_text() == ROWS


def test_model_never_replaces_its_training_file():
    for source in (
        sqltree.read("r*.csv"),
        sqltree.connect("w.duckdb").sql("FROM read_csv('./rows.csv')"),
    ):
        model = sqltree.SLIQClassifier().fit(source, "y")
        for write in (model.save, model.cut_back(1).save, model.report):
            with pytest.raises(ValueError, match="Name another file"):
                write("link.csv", replace=True)
        model.save("m.json", replace=True)
    assert Path("rows.csv").read_text() == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        ["t", "--keep", "id"],
        ["vv"],
        ["--query", "select * from main.T where id = 1"],
        ["--query", "from query_table('t')"],
        ["--query", "from some_rows()"],
        ["--query", "from query('from ' || chr(116))"],
    ],
)
def test_table_cannot_replace_what_it_reads(rows):
    command = ["predict", "m.json", "w.duckdb", *rows, "--to-table", "t", "--replace"]
    assert "what it reads from" in invoke_cli(*command, exit_code=1)
    assert query_file("w.duckdb", "FROM t") == [(1, 1, "a"), (2, 3, "b")]


@pytest.mark.parametrize("name", ["other.t", "prediction", "x"])
def test_unread_table_with_a_similar_name_is_replaced(name):
    for query in ("from t", "select x from t where id = 1"):
        invoke_cli(
            "predict", "m.json", "w.duckdb", "--query", query, "--to-table", name, "--replace"
        )
    assert query_file("w.duckdb", f"SELECT count(*) FROM {name}") == [(1,)]


def test_computed_name_with_special_characters_is_recognized():
    with duckdb.connect() as connection:
        connection.execute('''CREATE TABLE "a.b ""c""" AS SELECT 1 AS x''')
        rows = sqltree.connect(connection).sql(
            """FROM query('FROM "a' || '.b ""c' || '"' || '"' || '"')"""
        )
        with pytest.raises(ValueError, match="what it reads from"):
            fit_stump().scored(rows).to_table('"a.b ""c"""', replace=True)
