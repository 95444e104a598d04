"""Accuracy and speed of the forest and of boosting, beside scikit-learn's forest and LightGBM.

`accuracy` takes a directory of tables as `benchmarks.accuracy` does. It prints a row per fold, in
the order of the folds, so that an interrupted run is usable. `speed` generates its table.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from time import perf_counter, process_time

import duckdb
import lightgbm
import numpy as np
import pandas as pd
from sklearn import ensemble

import sqltree
from benchmarks.measure import print_header, print_row, store
from benchmarks.shapes import SHAPES

ESTIMATORS = {
    "boosting": (sqltree.GradientBoostingClassifier, sqltree.GradientBoostingRegressor),
    "forest": (sqltree.RandomForestClassifier, sqltree.RandomForestRegressor),
}
TEST_ROWS = 200_000


def create_peer(algorithm, is_regression, thread_count):
    """Return LightGBM or scikit-learn's forest, with default parameters."""
    if algorithm == "boosting":
        peer = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
        return peer(n_jobs=thread_count, verbose=-1)
    peer = ensemble.RandomForestRegressor if is_regression else ensemble.RandomForestClassifier
    return peer(n_jobs=thread_count, random_state=0)


def measure_errors(model, features, targets):
    """Return the accuracy and the log loss or, for a regressor, None and the RMSE."""
    if not hasattr(model, "classes_"):
        return None, float(np.sqrt(np.mean((model.predict(features) - targets) ** 2)))
    probabilities = model.predict_proba(features)
    is_true_class = model.classes_ == targets[:, None]
    # Log loss is undefined for a class that training never saw.
    loss = -np.log(np.maximum(probabilities[is_true_class], 1e-15)).mean()
    return float(np.mean(model.classes_[probabilities.argmax(axis=1)] == targets)), float(loss)


def format_errors(accuracy, loss):
    return ["" if accuracy is None else f"{accuracy:.3%}", f"{loss:.6g}"]


def compare_fold(rows, fold, algorithm, *, runs_peer):
    """Return the errors, leaves and CPU seconds of sqltree for `fold`, and the peer's errors."""
    is_test, targets = rows["fold"].to_numpy() == fold, rows["target"].to_numpy()
    features = rows.drop(columns=["target", "fold", "is_test"], errors="ignore")
    is_regression = targets.dtype == float
    connection = duckdb.connect(config={"threads": 1})
    connection.from_df(features.assign(target=targets)[~is_test]).create("train")
    start = process_time()
    model = ESTIMATORS[algorithm][is_regression]().fit(connection.table("train"), "target")
    seconds = process_time() - start
    errors = measure_errors(model, features[is_test], targets[is_test])
    cells = [*format_errors(*errors), model.get_n_leaves(), f"{seconds:.1f}"]
    if not runs_peer:
        return cells
    texts = list(features.select_dtypes(exclude="number"))
    if algorithm == "boosting":
        features = features.astype(dict.fromkeys(texts, "category"))
    else:
        features = pd.get_dummies(features, columns=texts, dummy_na=True).astype(float)
    peer = create_peer(algorithm, is_regression, 1).fit(features[~is_test], targets[~is_test])
    return cells + format_errors(*measure_errors(peer, features[is_test], targets[is_test]))


def run_accuracy(arguments):
    paths = sorted(arguments.directory.glob("*.parquet"))
    names = arguments.tables or [path.stem for path in paths]
    header = ["Table", "Fold", "Accuracy", "Log loss or RMSE", "Leaves", "CPU seconds"]
    print_header(header + ["Peer's accuracy", "Peer's loss"] * arguments.peer)
    for fold in arguments.folds:
        for name in names:
            rows = duckdb.read_parquet(str(arguments.directory / f"{name}.parquet")).df()
            if fold < (3 if len(rows) > 15_000 else 10):
                cells = compare_fold(rows, fold, arguments.algorithm, runs_peer=arguments.peer)
                print_row([name, fold, *cells])


def read_features(connection, table):
    """Return a table's features as a frame, and its targets."""
    features = connection.table(table).df()
    return features, features.pop("y").to_numpy()


def run_speed(arguments):
    shape = SHAPES[arguments.shape]
    print_header(["Contender", "Fit seconds", "Accuracy", "Log loss", "Scoring seconds"])
    with tempfile.TemporaryDirectory() as directory:
        path = store(
            Path(directory) / "rows.duckdb",
            train=shape.query(arguments.rows, first_row=0),
            test=shape.query(TEST_ROWS, first_row=arguments.rows),
        )
        connection = duckdb.connect(path, read_only=True)
        test_rows = read_features(connection, "test")
        for contender in arguments.contenders:
            start = perf_counter()
            if contender == "sqltree":
                model = ESTIMATORS[arguments.algorithm][0]()
                model.fit(connection.table("train"), "y", categorical=shape.categorical)
            else:
                model = create_peer(arguments.algorithm, False, -1)
                model.fit(*read_features(connection, "train"))
            fit_seconds, scoring_seconds = perf_counter() - start, ""
            if arguments.scoring:
                start = perf_counter()
                rows = connection.table("train")
                model.predict(rows if contender == "sqltree" else rows.df().drop(columns="y"))
                scoring_seconds = f"{perf_counter() - start:.1f}"
            errors = format_errors(*measure_errors(model, *test_rows))
            print_row([contender, f"{fit_seconds:.1f}", *errors, scoring_seconds])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    accuracy, speed = commands.add_parser("accuracy"), commands.add_parser("speed")
    for command, run in ((accuracy, run_accuracy), (speed, run_speed)):
        command.add_argument("algorithm", choices=ESTIMATORS)
        command.set_defaults(run=run)
    accuracy.add_argument("directory", type=Path)
    accuracy.add_argument("--tables", nargs="+")
    accuracy.add_argument("--folds", nargs="+", type=int, default=range(10))
    accuracy.add_argument("--peer", action="store_true", help="also fit the peer on each fold")
    speed.add_argument("--rows", type=int, default=1_000_000)
    speed.add_argument("--shape", choices=["agrawal7", "agrawal9", "skewed"], default="skewed")
    speed.add_argument("--contenders", nargs="+", default=["sqltree", "peer"])
    speed.add_argument("--scoring", action="store_true", help="also score the training table")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sqltree.SqlTreeWarning)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
