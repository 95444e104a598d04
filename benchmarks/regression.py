"""The default regressor's cross-validated RMSE, beside scikit-learn's tree tuned on each fold.

The directory holds NAME.parquet files with the columns `target` and `fold`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold
from sklearn.tree import DecisionTreeRegressor

import sqltree
from benchmarks.measure import print_header, print_row

TABLE_NAMES = ["abalone", "california", "diamonds"]
ALPHAS = [0, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
"""As fractions of the target's variance."""
LEAF_SIZES = [1, 5, 10, 20, 50]
INNER_FOLDS = 5
CONTENDERS = ["sqltree", "scikit-learn, `ccp_alpha`", "scikit-learn, and `min_samples_leaf`"]


def generate_tables(row_count: int = 3_000) -> Iterator[tuple[str, pd.DataFrame]]:
    generator = np.random.default_rng(7)
    X, signal = datasets.make_friedman1(row_count, random_state=7)
    problems = {
        **{
            f"Friedman 1, 1,000 rows, {count} features, noise 0.1": datasets.make_friedman1(
                1_000, count, noise=0.1, random_state=7
            )
            for count in (5, 10)
        },
        "Friedman 1": (X, signal + generator.normal(size=row_count)),
        "Friedman 2": datasets.make_friedman2(row_count, noise=125, random_state=7),
        "Friedman 3": datasets.make_friedman3(row_count, noise=0.1, random_state=7),
        "Friedman 1, Student's t noise": (X, signal + 3 * generator.standard_t(3, row_count)),
        "Friedman 1, log-normal factor": (X, signal * generator.lognormal(size=row_count)),
        "normal noise": (X, generator.normal(size=row_count)),
        "log-normal noise": (X, generator.lognormal(sigma=1.5, size=row_count)),
    }
    for name, (X, y) in problems.items():
        yield name, pd.DataFrame(X).add_prefix("x").assign(target=y, fold=np.arange(len(y)) % 5)


def compute_pruned_errors(
    model: DecisionTreeRegressor, alphas: np.ndarray, X: pd.DataFrame, y: pd.Series
) -> np.ndarray:
    """Return the mean squared error of `model` on `X` and `y`, pruned at each of `alphas`."""
    tree, reached = model.tree_, model.decision_path(X).T
    means, depths = tree.value.ravel(), tree.compute_node_depths()
    rows, sums, squares = (reached @ y.to_numpy() ** power for power in range(3))
    errors = np.outer(squares - 2 * means * sums + rows * means**2, np.ones(len(alphas)))
    costs = np.add.outer(tree.impurity * tree.n_node_samples / tree.n_node_samples[0], alphas)
    for depth in range(depths.max(), 0, -1):
        [nodes] = np.nonzero((depths == depth) & (tree.children_left >= 0))
        left, right = tree.children_left[nodes], tree.children_right[nodes]
        kept = costs[left] + costs[right] < costs[nodes]
        for values in (costs, errors):
            values[nodes] = np.where(kept, values[left] + values[right], values[nodes])
    return errors[0] / len(y)


def tune_trees(X: pd.DataFrame, y: pd.Series) -> Iterator[DecisionTreeRegressor]:
    """Yield the best tree by `ccp_alpha` alone, and then by `min_samples_leaf` as well."""
    alphas = np.array(ALPHAS) * y.var()
    errors = np.zeros((len(LEAF_SIZES), len(alphas)))
    for training, holdout in KFold(INNER_FOLDS, shuffle=True, random_state=0).split(X):
        for row, size in enumerate(LEAF_SIZES):
            model = DecisionTreeRegressor(min_samples_leaf=size, random_state=0)
            model.fit(X.iloc[training], y.iloc[training])
            errors[row] += compute_pruned_errors(model, alphas, X.iloc[holdout], y.iloc[holdout])
    for grid in (errors[:1], errors):
        row, column = np.unravel_index(grid.argmin(), grid.shape)
        yield DecisionTreeRegressor(
            min_samples_leaf=LEAF_SIZES[row], ccp_alpha=alphas[column], random_state=0
        ).fit(X, y)


def evaluate_fold(table: pd.DataFrame, fold: int) -> Iterator[tuple[float, int]]:
    """Yield the RMSE and the leaf count of each contender."""
    X, y, holdout = table.drop(columns=["target", "fold"]), table.target, table.fold == fold
    encoded = pd.get_dummies(X)
    models = [(sqltree.SLIQRegressor().fit(X[~holdout], y[~holdout]), X)]
    models += [(model, encoded) for model in tune_trees(encoded[~holdout], y[~holdout])]
    for model, inputs in models:
        yield (
            root_mean_squared_error(y[holdout], model.predict(inputs[holdout])),
            model.get_n_leaves(),
        )


def compare_contenders(tables: dict[str, pd.DataFrame], max_folds: int) -> None:
    print_header(["RMSE (leaves)", "folds", *CONTENDERS])
    ratios = []
    for name, table in tables.items():
        folds = sorted(set(table.fold))[:max_folds]
        results = np.mean([list(evaluate_fold(table, fold)) for fold in folds], axis=0)
        print_row([name, len(folds), *(f"{rmse:.5g} ({size:,.0f})" for rmse, size in results)])
        ratios.append(results[0, 0] / results[:, 0])
    means = (f"{mean:.3f}" for mean in np.mean(ratios, axis=0))
    print_row(["sqltree's RMSE over theirs, mean", "", *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, nargs="?", help="without one, synthetic data is used"
    )
    parser.add_argument("--tables", nargs="+", default=TABLE_NAMES)
    parser.add_argument(
        "--folds", type=int, default=10, help="the maximum number of folds per table"
    )
    options = parser.parse_args()
    if options.directory:
        tables = {
            name: pd.read_parquet(options.directory / f"{name}.parquet") for name in options.tables
        }
    else:
        tables = dict(generate_tables())
    compare_contenders(tables, options.folds)


if __name__ == "__main__":
    main()
