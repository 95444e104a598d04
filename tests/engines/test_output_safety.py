"""No message reveals a password, and no output leaks rows or becomes a formula."""

import csv
import io
import os
import pty
import signal
import stat
import subprocess
import sys
import time
import traceback
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from sqltree_process import fit_stump, invoke_cli

import sqltree

pytestmark = pytest.mark.filterwarnings("ignore:.*alone predicts")

PASSWORD = "hunter2secret"
# No operation below connects, but the addresses are on loopback in any case.
ADDRESSES = [
    f"postgresql://ana:{PASSWORD}@127.0.0.1/bank",
    f"postgresql://ana:{PASSWORD}@127.0.0.1",
    f"postgresql:/ana:{PASSWORD}@127.0.0.1/bank",
    f"postgresql://ana:a/b {PASSWORD}@127.0.0.1/bank",
    f"postgresql://127.0.0.1/bank?password={PASSWORD}",
    f"host=127.0.0.1 password='a {PASSWORD}'",
]
FORMULAS = ["=1+1", "@SUM(A1)", "-2+3", "+A1", "-A1", "@A1", "\uff1d1+1", " =1", "\t1"]
PLAIN_TEXTS = ["-", "-3.5", "+44 20 7946", "a=b"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_stump().save("m.json")


@pytest.mark.parametrize("address", ADDRESSES)
def test_misplaced_address_is_masked_in_errors(address):
    model = fit_stump()
    for operation in (
        lambda: sqltree.load(address),
        lambda: sqltree.read(address),
        lambda: model.save(f"absent/{address}"),
        lambda: sqltree.SLIQClassifier().fit(address, "y"),
        lambda: model.predict(address),
        lambda: sqltree.connect(":memory:").table(address),
    ):
        with pytest.raises(sqltree.SqlTreeError) as raised:
            operation()
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert PASSWORD not in invoke_cli("show", address, exit_code=1)
    assert PASSWORD not in invoke_cli("show", "m.json", address, address, exit_code=2)


@pytest.mark.parametrize("scheme", ["postgresql:/", "postgres:", "postgresql//", "postgressql:/"])
def test_mistyped_scheme_is_masked(scheme):
    address = f"{scheme}ana:{PASSWORD}@127.0.0.1/bank"
    assert PASSWORD not in invoke_cli("fit", address, "loans", "-t", "y", exit_code=1)


def test_error_is_one_line_without_control_characters():
    with pytest.raises(sqltree.SqlTreeError) as raised:
        fit_stump().save("a\nb\x1b[2J/m.json")
    assert r"a b\x1b[2J/m.json" in str(raised.value)


def test_csv_escapes_formulas_and_parquet_is_exact():
    notes = FORMULAS + PLAIN_TEXTS
    scored = fit_stump().scored(pd.DataFrame({"x": -1, "=note": notes}))
    scored.to_file("a.csv")
    scored.to_file("raw.csv", raw_text=True)
    scored.to_file("a.parquet")
    escaped = pd.read_csv("a.csv")
    assert list(escaped["'=note"]) == [f"'{note}" for note in FORMULAS] + PLAIN_TEXTS
    assert set(escaped["x"]) == {-1}
    assert list(pd.read_csv("raw.csv")["=note"]) == notes
    assert list(pd.read_parquet("a.parquet")["=note"]) == notes


def test_rules_and_scores_escape_the_same_labels():
    rows = pd.DataFrame({"x": [1, 2, 3, 4], "y": ["-A1", "-A1", "-3.5", "-3.5"]})
    sqltree.SLIQClassifier(pruning=None).fit(rows, "y").save("labels.json")
    Path("rows.csv").write_text("x\n1\n4\n")
    for command in ("rules labels.json --format csv", "predict labels.json rows.csv"):
        records = csv.DictReader(io.StringIO(invoke_cli(*command.split())))
        assert {record["prediction"] for record in records} == {"'-A1", "-3.5"}


def test_control_characters_are_escaped_only_for_a_terminal():
    Path("rows.csv").write_text("x,note\n1,a\x1b[2J\x9bb\n")
    assert "a\x1b[2J\x9bb" in invoke_cli("predict", "m.json", "rows.csv")
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "sqltree", "predict", "m.json", "rows.csv"]
    with os.fdopen(controller, "rb", buffering=0) as screen, os.fdopen(terminal, "wb") as stdout:
        subprocess.run(command, stdout=stdout, check=True)
        assert rb"a\x1b[2J\x9bb" in screen.read(4096)


def test_sigterm_removes_the_private_partial_file(tmp_path):
    (tmp_path / "out").mkdir()
    duckdb.connect("empty.duckdb").close()
    query = "SELECT i AS x FROM range(100000000000) AS n(i) WHERE hash(i) % 100 = 0"
    arguments = ["predict", "m.json", "empty.duckdb", "--query", query, "-o", "out/scores.csv"]
    (tmp_path / "temp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    command = [sys.executable, "-m", "sqltree", *arguments]
    with subprocess.Popen(command, env=environment, umask=0o022) as process:
        try:
            deadline, partials = time.monotonic() + 120, []
            while not partials and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
                partials = [file for file in Path("out").iterdir() if file.stat().st_size]
            assert [stat.S_IMODE(file.stat().st_mode) for file in partials] == [0o600]
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert [*Path("out").iterdir(), *Path("temp").iterdir()] == []


def test_finished_file_has_the_default_or_the_previous_mode():
    Path("reference").touch()
    assert Path("m.json").stat().st_mode == Path("reference").stat().st_mode
    Path("m.json").chmod(0o640)
    fit_stump().save("m.json", replace=True)
    assert stat.S_IMODE(Path("m.json").stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["train.csv", "train.json"])
def test_model_and_report_replace_only_their_own_kind(name):
    Path(name).write_text('{"x": 1, "y": "a"}\n')
    model = sqltree.load("m.json")
    for write in (model.save, model.report):
        with pytest.raises(ValueError, match="Name another file"):
            write(name, replace=True)
    with pytest.raises(ValueError, match="Name another file"):
        model.report("m.json", replace=True)
    assert Path(name).read_text() == '{"x": 1, "y": "a"}\n'
    for _ in range(2):
        model.save("copy", replace=True)
        model.report("page", replace=True)
    assert sqltree.load("copy").tree_ == model.tree_
