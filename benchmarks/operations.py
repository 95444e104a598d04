"""What users do with a fitted model, through Python and the command line, beside scikit-learn.

Python times leave out imports. Command-line times are of the whole process, and so are those of
the scripts they are compared with.
"""

import compileall
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import duckdb
from sklearn.tree import DecisionTreeClassifier

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from benchmarks.contenders import read_matrix
from benchmarks.measure import print_header, print_row
from benchmarks.peer_operations import create_peer_operations
from benchmarks.speed import DEPTH_10, store_shape

_FIT_SCRIPT = """
import sys
import pandas
from sklearn.tree import DecisionTreeClassifier, export_text
table = pandas.read_csv(sys.argv[1])
labels = table.pop("y")
print(export_text(DecisionTreeClassifier().fit(table, labels), feature_names=list(table)))
"""


def measure_seconds(job):
    """The median of three runs."""
    times = []
    for _ in range(3):
        start = perf_counter()
        job()
        times.append(perf_counter() - start)
    return median(times)


def create_command(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def print_times(work, interface, ours, theirs=None):
    ours, theirs = measure_seconds(ours), theirs and measure_seconds(theirs)
    peer = [f"{theirs:.3f}", f"{theirs / ours:.2f}"] if theirs else ["", ""]
    print_row([work, interface, f"{ours:.3f}", *peer])


def time_small_files(directory):
    for rows in (1_000, 10_000):
        path = directory / f"{rows}.csv"
        duckdb.sql(agrawal(rows)).write_csv(str(path))
        ours = create_command("-m", "sqltree", "fit", path, "--target", "y")
        print_times(
            f"fit, CSV of {rows:,} rows", "command", ours, create_command("-c", _FIT_SCRIPT, path)
        )


def time_model_operations(directory, rows):
    path = store_shape(directory, "agrawal7", rows)
    saved, pickled, page = (
        directory / "model.json",
        directory / "model.pickle",
        directory / "report.html",
    )
    table = sqltree.connect(duckdb.connect(path, read_only=True)).table("train")
    model = sqltree.SLIQClassifier(**DEPTH_10).fit(table, "y", categorical=CATEGORICAL)
    model.save(saved)
    peer = DecisionTreeClassifier(max_depth=10).fit(*read_matrix(path, "train", {})[:2])
    pickled.write_bytes(pickle.dumps(peer))
    theirs = create_peer_operations(path, pickled)
    scored = ["--keep", "y", "-o", directory / "scored.parquet", "--replace"]
    operations = {
        "predict": (lambda: model.predict(table), ["predict", saved, path, "train", *scored]),
        "evaluate": (lambda: model.evaluate(table), ["evaluate", saved, path, "train"]),
        "rules": (model.rules, ["rules", saved]),
        "report": (
            lambda: model.report(page, replace=True),
            ["report", saved, "-o", page, "--replace"],
        ),
        "load": (lambda: sqltree.load(saved), ["show", saved]),
    }
    for name, (in_python, arguments) in operations.items():
        print_times(name, "Python", in_python, theirs.get(name))
        script = (
            create_command("-m", "benchmarks.peer_operations", path, pickled, name)
            if name in theirs
            else None
        )
        print_times(name, "command", create_command("-m", "sqltree", *arguments), script)


def main(rows=1_000_000):
    # As installing does. Where Python may write no bytecode, each command would compile it anew.
    compileall.compile_dir(Path(sqltree.__file__).parent, quiet=1)
    print_header(["Work", "Through", "Seconds", "scikit-learn", "Times sqltree's"])
    with tempfile.TemporaryDirectory() as directory:
        time_small_files(Path(directory))
        time_model_operations(Path(directory), rows)


if __name__ == "__main__":
    main()
