"""Time, peak memory and accuracy of a fit beside its peers, from a DuckDB file to the model.

Each contender runs in a new process, and its imports are not timed.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import run_peer, run_sqltree
from benchmarks.measure import print_header, print_row, run_isolated, store
from benchmarks.shapes import SHAPES

MILLION = 1_000_000
DEPTH_10 = frozendict(max_depth=10, pruning=None)
DEPTH_6 = frozendict(max_depth=6, pruning=None)
BOOSTERS = ("LightGBM", "XGBoost")
_MAX_TEST_ROWS = 300_000
_MAX_REPEATED_SECONDS = 1.5


@dataclass(frozen=True)
class Case:
    """One fit, whose `max_depth` and `max_leaf_nodes` also apply to the peers."""

    shape: str
    row_count: int
    parameters: frozendict = field(default_factory=frozendict)
    peers: tuple[str, ...] = ("scikit-learn",)
    estimator: str = "SLIQClassifier"
    memory_limit: str | None = None


SUITES = {
    "small": [Case("agrawal7", count, DEPTH_10) for count in (1_000, 100_000)],
    "medium": [
        Case("agrawal7", MILLION, DEPTH_10, ("scikit-learn", *BOOSTERS)),
        Case("agrawal7", MILLION),
        Case("agrawal7", MILLION, estimator="C45Classifier"),
    ],
    "large": [
        Case(shape, 10 * MILLION, parameters, peers)
        for shape in ("agrawal7", "sorted_orders", "repeated_flags")
        for parameters, peers in (
            (DEPTH_10, BOOSTERS),
            (DEPTH_10 | {"max_node_samples": None}, ()),
            (DEPTH_6, BOOSTERS[:1]),
            (frozendict(max_leaf_nodes=32), BOOSTERS[:1]),
        )
    ],
    "columns": [Case(f"columns{count}", 10_000, DEPTH_10) for count in (100, 1000)],
    "classes": [Case(f"classes{count}", 20_000, DEPTH_10) for count in (20, 200)],
    "memory": [Case("agrawal7", n * MILLION, peers=(), memory_limit="1GB") for n in (10, 100)],
    "shapes": [
        Case(shape, MILLION, DEPTH_10, ("scikit-learn", *BOOSTERS))
        for shape in ("agrawal2", "skewed", "categorical", "classes26", "nulls", "patients")
    ],
}


def store_shape(directory, shape, row_count):
    """Return a DuckDB file with the tables `train` and `test`, creating it if necessary."""
    path, build_query = Path(directory) / f"{shape}_{row_count}.duckdb", SHAPES[shape].query
    if path.exists():
        return path
    test = build_query(min(5 * row_count, _MAX_TEST_ROWS), first_row=row_count)
    return store(path, train=build_query(row_count, first_row=0), test=test)


def measure_median(job, *arguments):
    """Return the median result of three runs, or that of one long run."""
    results = [run_isolated(job, *arguments)]
    if results[0].seconds < _MAX_REPEATED_SECONDS:
        results += [run_isolated(job, *arguments) for _ in range(2)]
    return sorted(results, key=lambda result: result.seconds)[len(results) // 2]


def run_case(case, directory):
    path = store_shape(directory, case.shape, case.row_count)
    arguments = (path, SHAPES[case.shape].categorical, dict(case.parameters))
    own = measure_median(run_sqltree, *arguments, case.estimator, case.memory_limit)
    results = {case.estimator: own}
    results |= {peer: measure_median(run_peer, *arguments, peer) for peer in case.peers}
    settings = ", ".join(f"{name}={value}" for name, value in case.parameters.items())
    for learner, result in results.items():
        ratio = "" if result is own else f"{result.seconds / own.seconds:.2f}"
        figures = [f"{result.seconds:.2f}", ratio, result.megabytes, f"{result.accuracy:.2%}"]
        print_row([case.shape, f"{case.row_count:,}", settings or "defaults", learner, *figures])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--directory", type=Path, help="keeps the tables between runs")
    arguments = parser.parse_args()
    figures = ["Seconds", "sqltree's speed-up", "Peak MB", "Accuracy"]
    print_header(["Table", "Rows", "Parameters", "Learner", *figures])
    with tempfile.TemporaryDirectory() as temporary:
        for case in (*SUITES[name] for name in arguments.suites):
            if case.shape in arguments.shapes:
                run_case(case, arguments.directory or temporary)


if __name__ == "__main__":
    main()
