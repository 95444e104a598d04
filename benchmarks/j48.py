"""C4.5 beside Weka's J48: do they grow the same trees, and how long does each take?

The directory is as in benchmarks.accuracy. Agreement is checked on all rows of each classification
table with max_bins=None. Speed is measured with defaults, on Agrawal's rows and on flights.parquet.
"""

import argparse
import resource
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import duckdb

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from benchmarks.measure import get_peak_megabytes, print_header, print_row, run_isolated, store
from benchmarks.weka import J48
from sqltree.model.schema import DataType
from sqltree.model.tree import CategorySplit


def select_table(path):
    quoted = str(path).replace("'", "''")
    return f"SELECT COLUMNS(lambda name: name NOT IN ('fold', 'is_test')) FROM '{quoted}'"


def select_agrawal(rows, *, missing=0):
    """`missing` is the percentage of cells to blank."""
    generated = agrawal(rows)
    cells = [
        f"if(hash(hvalue, {index}) % 100 < {missing}, NULL, {name})"
        f"{'::TEXT' if name in CATEGORICAL else ''} AS {name}"
        for index, name in enumerate(duckdb.sql(generated).columns[:-1])
    ]
    return f"SELECT {', '.join(cells)}, y::TEXT AS target FROM ({generated})"


def count_j48_leaves(tree, values):
    splits = (node.split for node in tree.nodes if isinstance(node.split, CategorySplit))
    empty = (len(values[tree.features[each.feature].name]) - len(each.groups) for each in splits)
    return len(tree.leaves) + sum(empty)


def compare_trees(table, j48, *, pruned):
    theirs, their_rows = j48.fit(pruned=pruned), j48.predict_rows()
    model = sqltree.C45Classifier(max_bins=None, pruning="error" if pruned else None)
    tree = model.fit(table, "target").tree_
    rows = table.df()
    labels, shares = model.predict(rows), model.predict_proba(rows).max(axis=1)
    their_labels, their_shares = zip(*their_rows, strict=True)
    split = tree.nodes[0].split
    name = tree.features[split.feature].name
    threshold = None if isinstance(split, CategorySplit) else float(split.cuts[0])
    return [
        name if threshold is None else f"{name} <= {threshold:g}",
        "yes" if (name, threshold) == (theirs.root, theirs.threshold) else "no",
        count_j48_leaves(tree, j48.values),
        theirs.leaves,
        f"{fmean(rows['target'] == labels):.3%}",
        f"{fmean(rows['target'] == list(their_labels)):.3%}",
        sum(labels != their_labels),
        f"{max(abs(shares - their_shares)):.3f}",
    ]


def print_agreement(paths, jar, directory):
    sizes = ["Leaves", "J48", "Training accuracy", "J48"]
    rows = ["Rows predicted differently", "Largest gap in probability"]
    print_header(["Table", "Pruned", "Root", "As J48", *sizes, *rows])
    for path in paths:
        with duckdb.connect() as connection:
            connection.sql(select_table(path)).create("training")
            table = connection.table("training")
            j48 = J48(jar, table, directory)
            for pruned in (False, True):
                found = compare_trees(table, j48, pruned=pruned)
                print_row([path.stem, "yes" if pruned else "no", *found])


def time_sqltree(database):
    start = time.perf_counter()
    model = sqltree.C45Classifier().fit(sqltree.connect(database).table("training"), "target")
    return time.perf_counter() - start, get_peak_megabytes(), model.tree_


def time_j48(jar, database, directory):
    j48 = J48(jar, duckdb.connect(database, read_only=True).table("training"), directory)
    tree = j48.fit()
    return tree, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 // 10**6, j48.values


def print_speed(queries, jar, directory):
    print_header(["Table", "Seconds", "J48", "Speed-up", "Peak MB", "J48", "Leaves", "J48"])
    for name, query in queries.items():
        database = store(directory / "rows.duckdb", training=query)
        seconds, megabytes, tree = run_isolated(time_sqltree, database)
        theirs, their_megabytes, values = run_isolated(time_j48, jar, database, directory)
        times = (f"{each:.1f}" for each in (seconds, theirs.seconds, theirs.seconds / seconds))
        leaves = count_j48_leaves(tree, values), theirs.leaves
        print_row([name, *times, megabytes, their_megabytes, *leaves])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", choices=["agreement", "speed"])
    parser.add_argument("--tables", nargs="*", help="names in the directory, in place of all")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of Agrawal's function 7")
    parser.add_argument("--jar", type=Path, default=Path("/usr/share/java/weka.jar"))
    arguments = parser.parse_args()
    paths = [
        path
        for path in sorted(arguments.directory.glob("*.parquet"))
        if arguments.tables is None or path.stem in arguments.tables
        if sqltree.read(path).column("target").kind is DataType.TEXT
    ]
    rows, few = arguments.rows, arguments.rows // 50
    timed = {
        f"Agrawal, {rows:,} rows": select_agrawal(rows),
        f"Agrawal, {few:,} rows, 90% of cells missing": select_agrawal(few, missing=90),
    } | {path.stem: select_table(path) for path in paths if path.stem == "flights"}
    with TemporaryDirectory() as directory:
        if arguments.only != "speed":
            print_agreement(paths, arguments.jar, Path(directory))
            print()
        if arguments.only != "agreement":
            print_speed(timed, arguments.jar, Path(directory))


if __name__ == "__main__":
    main()
