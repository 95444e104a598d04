"""`sqltree fit`, run in a subprocess."""

import os
import signal
import subprocess
import sys

import duckdb
import pytest

FIT_COMMAND = [sys.executable, "-m", "sqltree", "fit"]


def run_fit(*arguments):
    return subprocess.run([*FIT_COMMAND, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "zoo.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute("CREATE TABLE penguins AS FROM 'fixtures/penguins.csv'")
    return path


def test_the_tree_goes_to_stdout_and_the_sql_to_stderr(database):
    result = run_fit(database, "penguins", "--target", "species", "--max-depth", 1, "--show-sql")
    assert result.returncode == 0
    assert "flipper_length_mm > 206" in result.stdout
    assert "SELECT" not in result.stdout
    assert "/* class_histograms */" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        (["fixtures/pengiuns.csv", "--target", "species"], "penguins.csv"),
        ([None, "pengwins", "--target", "species"], "penguins"),
        ([None, "penguins", "--target", "specis"], "species"),
    ],
)
def test_unknown_name_gets_a_one_line_suggestion(database, arguments, nearest):
    result = run_fit(*(database if each is None else each for each in arguments))
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.endswith(f"Did you mean {nearest!r}?")


def test_a_flag_of_another_learner_is_a_usage_error():
    result = run_fit("fixtures/penguins.csv", "--target", "species", "--confidence", 0.1)
    assert result.returncode == 2
    assert "--confidence does not apply to SLIQClassifier" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_fit_shows_progress_on_a_terminal_and_stops_cleanly_at_ctrl_c(database):
    noise = "SELECT random() AS a, random() AS b, random() < 0.5 AS y FROM range(400000)"
    primary_fd, secondary_fd = os.openpty()
    with subprocess.Popen(
        [*FIT_COMMAND, database, "--query", noise, "--target", "y", "--pruning", "none"],
        stdout=subprocess.PIPE,
        stderr=secondary_fd,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(secondary_fd)
        output = b""
        while b"open leaves" not in output:
            output += os.read(primary_fd, 4096)
        process.send_signal(signal.SIGINT)
        while b"Interrupted." not in output:
            output += os.read(primary_fd, 4096)
        assert (process.stdout.read(), process.wait()) == (b"", 130)
    os.close(primary_fd)
    assert b"Traceback" not in output
