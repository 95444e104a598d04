"""Cross-validated accuracy, leaf count and log loss for each classification table in a directory.

Each NAME.parquet has a text column `target`, a column `fold` from 0 to 9, and features. Tables of
over 15,000 rows use folds 0 to 2. If the directory has a baselines.csv, its results are shown too.
"""

import argparse
import warnings
from pathlib import Path
from statistics import fmean, geometric_mean

import duckdb
from sklearn.metrics import log_loss

import sqltree
from benchmarks.measure import print_header, print_row

ESTIMATORS = {
    "sliq": sqltree.SLIQClassifier,
    "id3": sqltree.ID3Classifier,
    "c45": sqltree.C45Classifier,
}


def evaluate_folds(path, model):
    """Yield the accuracy, leaf count and log loss of `model` on each fold of the file `path`."""
    connection = duckdb.connect()
    connection.read_parquet(str(path)).create("all_rows")
    table = connection.table("all_rows")
    excluded = [name for name in ("fold", "is_test") if name in table.columns]
    for fold in range(3 if len(table) > 15_000 else 10):
        model.fit(table.filter(f"fold <> {fold}"), "target", exclude=excluded)
        holdout = table.filter(f"fold = {fold}").df()
        labels = holdout["target"]
        # Log loss is undefined for a class that is absent from the training rows.
        is_known = labels.isin(model.classes_).to_numpy()
        probabilities = model.predict_proba(holdout)[is_known]
        loss = log_loss(labels[is_known], probabilities, labels=model.classes_)
        yield fmean(model.predict(holdout) == labels), model.get_n_leaves(), loss


def print_result(name, accuracy, leaf_count, loss=None):
    loss_text = "" if loss is None else f"{loss:.3f}"
    print_row([name, f"{accuracy:.2%}", f"{leaf_count:.1f}", loss_text])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--algorithm", choices=ESTIMATORS, default="sliq")
    parser.add_argument("--pruning", help="replaces the estimator's default")
    parser.add_argument("--size-penalty", type=float, help="replaces the estimator's default")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="NAME", help="tables to skip")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sqltree.SqlTreeWarning)
    parameters = {"pruning": arguments.pruning, "size_penalty": arguments.size_penalty}
    model = ESTIMATORS[arguments.algorithm](
        **{name: value for name, value in parameters.items() if value is not None}
    )

    print_header(["Table", "Accuracy", "Leaves", "Log loss"])
    results = {}
    for path in sorted(arguments.directory.glob("*.parquet")):
        is_classification = duckdb.read_parquet(str(path))["target"].types == ["VARCHAR"]
        if is_classification and path.stem not in arguments.exclude:
            results[path.stem] = list(map(fmean, zip(*evaluate_folds(path, model), strict=True)))
            print_result(path.stem, *results[path.stem])
    accuracies, leaf_counts, losses = zip(*results.values(), strict=True)
    means = fmean(accuracies), geometric_mean(leaf_counts), fmean(losses)
    print_result("mean (geometric for leaves)", *means)

    if (path := arguments.directory / "baselines.csv").exists():
        query = """SELECT peer, avg(accuracy), geomean(leaves) FROM read_csv(?)
            WHERE list_contains(?, dataset) GROUP BY peer ORDER BY peer"""
        for row in duckdb.execute(query, [str(path), list(results)]).fetchall():
            print_result(*row)


if __name__ == "__main__":
    main()
