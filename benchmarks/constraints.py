"""The accuracy of monotonic trees, and the time of grouped fits and of edits.

`monotonic DIRECTORY` needs adult.parquet and credit_g.parquet, laid out as for accuracy.py.
"""

import argparse
import time
import warnings
from pathlib import Path
from statistics import fmean

import duckdb
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal

CONSTRAINTS = {
    "adult": (">50K", {"education_num": 1, "capital_gain": 1, "hours_per_week": 1}),
    "credit_g": (
        "bad",
        {"duration": 1, "credit_amount": 1, "installment_commitment": 1, "age": -1},
    ),
}


def compare_monotonic(directory):
    """Print the cross-validated AUC of sqltree's and scikit-learn's trees of the same size."""
    for name, (positive, directions) in CONSTRAINTS.items():
        table = pd.read_parquet(directory / f"{name}.parquet")
        features = table.drop(columns=["target", "fold", "is_test"], errors="ignore")
        encoded, labels = pd.get_dummies(features), table["target"] == positive
        signs = [directions.get(column, 0) for column in encoded]
        results = []
        for fold in range(3 if len(table) > 15_000 else 10):
            test = table["fold"] == fold
            model = sqltree.SLIQClassifier(monotonic_cst=directions).fit(
                features[~test], labels[~test]
            )
            size = model.get_n_leaves()
            peer = DecisionTreeClassifier(max_leaf_nodes=size, monotonic_cst=signs, random_state=0)
            peer.fit(encoded[~test], labels[~test])
            scores = (model.predict_proba(features[test]), peer.predict_proba(encoded[test]))
            results.append((size, *(roc_auc_score(labels[test], each[:, 1]) for each in scores)))
        size, ours, theirs = map(fmean, zip(*results, strict=True))
        print(f"{name}: {size:.1f} leaves, AUC {ours:.4f}, scikit-learn {theirs:.4f}")


def create_database(row_count):
    connection = duckdb.connect()
    query = f"SELECT *, hash(salary) % 100 AS shop FROM ({agrawal(row_count)})"
    connection.execute(f"CREATE TABLE loans AS {query}")
    return sqltree.connect(connection)


def measure_call(label, function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)
    return result


def fit_tree(source, **options):
    return sqltree.SLIQClassifier().fit(
        source, "y", exclude="shop", categorical=CATEGORICAL, **options
    )


def time_groups(row_count):
    """Time one fit, a fit of 100 groups, and a tenth of the loop over those groups."""
    database = create_database(row_count)
    measure_call("one tree", fit_tree, database.table("loans"))
    measure_call("100 groups", fit_tree, database.table("loans"), group_by="shop")
    groups = [database.sql(f"FROM loans WHERE shop = {shop}") for shop in range(10)]
    measure_call("a loop over 10 of the groups", lambda: list(map(fit_tree, groups)))


def time_edits(row_count):
    """Time a fit, an evaluation, and each edit that reads rows."""
    loans = create_database(row_count).table("loans")
    model = measure_call("fit", fit_tree, loans)
    measure_call("evaluate", model.evaluate, loans)
    measure_call("refit", model.refit, loans)
    leaf = max(model.tree_.leaves, key=lambda leaf: model.tree_.nodes[leaf].rows)
    measure_call("split_node, best split of the largest leaf", model.split_node, leaf, loans)
    measure_call("split_node, given threshold", model.split_node, leaf, loans, "age", 40)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, function, argument_type in (
        ("monotonic", compare_monotonic, Path),
        ("groups", time_groups, int),
        ("edits", time_edits, int),
    ):
        command = commands.add_parser(name, help=function.__doc__)
        command.add_argument(
            "value", type=argument_type, metavar="DIRECTORY" if argument_type is Path else "ROWS"
        )
        command.set_defaults(function=function)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sqltree.SqlTreeWarning)
    arguments.function(arguments.value)


if __name__ == "__main__":
    main()
