"""Runs the command line and other processes, and provides a small model for them."""

import subprocess
import sys
import warnings
from functools import cache

import duckdb
import pandas as pd
from click.testing import CliRunner

import sqltree
from sqltree.cli import main

# On tables this small, the JVM's optimizing compiler would take most of the CPU time.
_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC"
QUICK_JVM = {f"spark.{role}.extraJavaOptions": _JVM_OPTIONS for role in ("driver", "executor")}


def run_sqltree(*arguments, **options):
    """Run the command in a new process."""
    command = [sys.executable, "-m", "sqltree", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def invoke_cli(*arguments, exit_code=0):
    """Run the command in this process. Return stdout, or all output if it must fail."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output if exit_code else result.stdout


@cache
def fit_stump():
    """Return a model that predicts y = 'a' for x <= 2, and 'b' otherwise."""
    rows = pd.DataFrame({"x": [1, 2, 3], "y": ["a", "a", "b"]})
    with warnings.catch_warnings(action="ignore"):
        return sqltree.SLIQClassifier(pruning=None).fit(rows, "y")


def query_file(path, query):
    with duckdb.connect(path, read_only=True) as connection:
        return connection.execute(query).fetchall()
