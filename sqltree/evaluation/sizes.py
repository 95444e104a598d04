"""Metrics of a tree's best subtree at each size."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

lazy import pandas as pd

from sqltree.errors import InputError, build_not_found_error
from sqltree.evaluation.aggregates import Cell, PredictionAggregates, aggregate_predictions
from sqltree.evaluation.display import METRIC_TITLES, Result, Section, Table, format_metric
from sqltree.evaluation.inputs import LabelledInput, open_labelled_input
from sqltree.evaluation.metrics import compute_metrics, evaluate_input, evaluate_training_rows
from sqltree.evaluation.results import Evaluation
from sqltree.model.tree import Model, Tree
from sqltree.pruning.subtrees import SubtreeSearch, extract_subtree
from sqltree.queries.prediction.case import find_fractional_nodes
from sqltree.rendering.formatting import format_amount

Metrics = dict[str, float | None]
"""Metric values by name. An undefined one, such as the AUC of one class, is None."""

_CLASSIFICATION_METRICS = ("accuracy", "roc_auc", "log_loss", "brier")
_REGRESSION_METRICS = ("rmse", "r2")
_LOSSES = ("brier", "log_loss", "rmse")


@dataclass(frozen=True)
class Size:
    """One subtree.

    Attributes:
        leaves: Its number of leaves.
        depth: Its depth.
        training: Its metrics on the training rows.
        holdout: Its metrics on the rows given to `size_table`, if any.
    """

    leaves: int
    depth: int
    training: Metrics
    holdout: Metrics | None = None


@dataclass(frozen=True, repr=False)
class SizeTable(Result):
    """The best subtree of each size.

    Attributes:
        sizes: The subtrees, smallest first.
        held_out: Whether the rows behind `Size.holdout` provably took no part in the fit.
    """

    sizes: tuple[Size, ...]
    held_out: bool = False

    def __iter__(self) -> Iterator[Size]:
        return iter(self.sizes)

    def best_leaves(self, metric: str | None = None) -> int:
        """Return the smallest size with the best metric on the held-out rows.

        Args:
            metric: The metric to optimize. By default, `"brier"` or `"rmse"`.
        """
        metric = validate_metric(metric, regression="rmse" in self.sizes[0].training)
        losses = {size.leaves: get_loss(size.holdout, metric) for size in self if size.holdout}
        if not losses:
            raise InputError("Choosing a size needs held-out rows. Pass them to size_table.")
        return min(sorted(losses), key=losses.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        """Return the table as JSON-compatible values."""
        return asdict(self)

    def df(self) -> pd.DataFrame:
        """Return a row per size, with columns such as `leaves` and `holdout_accuracy`."""
        return pd.DataFrame(
            {"leaves": size.leaves, "depth": size.depth}
            | {f"{part}_{name}": value for part, name, value in _list_metrics(size, "holdout")}
            for size in self
        )

    def _build_sections(self) -> list[Section]:
        label = "holdout" if self.held_out else "measured"
        columns = list(_list_metrics(self.sizes[0], label))
        titles = ["leaves", "depth", *(METRIC_TITLES[name] for _, name, _ in columns)]
        rows = [
            [
                format_amount(size.leaves),
                str(size.depth),
                *(format_metric(name, value, 2) for _, name, value in _list_metrics(size, label)),
            ]
            for size in self
        ]
        return [Table(["", "", *(part for part, _, _ in columns)], [titles, *rows], left=())]


def _list_metrics(size: Size, holdout_label: str) -> Iterator[tuple[str, str, float | None]]:
    for part, metrics in (("training", size.training), (holdout_label, size.holdout or {})):
        yield from ((part, name, value) for name, value in metrics.items())


def validate_metric(metric: str | None, *, regression: bool) -> str:
    """Return `metric`, or the default. Unlike log loss, Brier tolerates an error in a pure leaf."""
    known = _REGRESSION_METRICS if regression else _CLASSIFICATION_METRICS
    if metric is not None and metric not in known:
        raise build_not_found_error("metric", str(metric), known, ", ".join(known))
    return metric or ("rmse" if regression else "brier")


def validate_leaf_count(leaves: Any) -> int:
    """Return `leaves` as an int, or raise `InputError`."""
    if isinstance(leaves, bool) or not isinstance(leaves, Integral) or int(leaves) < 1:
        raise InputError(f"A size must be a whole number of leaves from 1 up, not {leaves!r}.")
    return int(leaves)


def get_loss(metrics: Metrics, name: str) -> float:
    """Return the metric `name`, signed so that lower is better."""
    value = metrics[name]
    return math.inf if value is None else value if name in _LOSSES else -value


def select_metrics(evaluation: Evaluation) -> Metrics:
    """Return the metrics by which sizes and folds are compared."""
    metrics = evaluation.get_metrics()
    names = (*_CLASSIFICATION_METRICS, *_REGRESSION_METRICS)
    return {name: metrics[name] for name in names if name in metrics}


def build_size_table(
    model: Model,
    X: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    sizes: Iterable[int] | None = None,
) -> SizeTable:
    """Build the table of a single tree. The arguments are those of the estimators' `size_table`."""
    tree = model.get_single_tree("size_table")
    requested = _list_default_sizes(len(tree.leaves)) if sizes is None else sizes
    leaf_counts = sorted(map(validate_leaf_count, requested))
    if not leaf_counts:
        raise InputError("sizes must hold at least one number of leaves.")
    search = SubtreeSearch(tree, leaf_counts[-1])
    # A multiway split adds several leaves at once, so different limits can give one subtree.
    subtrees: dict[int, tuple[Size, Collection[int]]] = {}
    for split_nodes in map(search.find_split_nodes, leaf_counts):
        subtree = extract_subtree(tree, split_nodes)
        training = select_metrics(evaluate_training_rows(Model.from_tree(subtree)))
        size = Size(len(subtree.leaves), max(subtree.depths), training)
        subtrees[size.leaves] = size, split_nodes
    rows, split_node_sets = zip(*subtrees.values(), strict=True)
    if X is None:
        return SizeTable(rows)
    with open_labelled_input(model, X, y, sample_weight) as data:
        measured = zip(rows, evaluate_subtrees(model, split_node_sets, data), strict=True)
    return SizeTable(
        tuple(replace(size, holdout=metrics) for size, metrics in measured),
        held_out=data.holdout is not None,
    )


def _list_default_sizes(leaf_count: int) -> Iterator[int]:
    """Yield every size up to 16, then steps of an eighth."""
    size = 1
    while size < leaf_count:
        yield size
        size += max(size // 8, 1)
    yield leaf_count


def evaluate_subtrees(
    model: Model, split_node_sets: Iterable[Collection[int]], data: LabelledInput
) -> list[Metrics]:
    """Evaluate the subtrees that split the given nodes, from one scan where possible."""
    [tree] = model.trees
    cells = aggregate_predictions(model, data, fractional=False)[None].cells
    fractional_nodes = find_fractional_nodes(tree) & {cell.leaf for cell in cells}

    def evaluate_subtree(split_nodes: Collection[int]) -> Evaluation:
        if fractional_nodes.intersection(split_nodes):
            # A fractional row's probabilities depend on its other values, which cells lack.
            return evaluate_input(Model.from_tree(extract_subtree(tree, split_nodes)), data)
        leaves = _map_to_subtree_leaves(tree, split_nodes)
        moved = [_move_cell(cell, tree, leaves[cell.leaf]) for cell in cells]
        return compute_metrics(model, PredictionAggregates(moved))

    return [select_metrics(evaluate_subtree(each)) for each in split_node_sets]


def _map_to_subtree_leaves(tree: Tree, split_nodes: Collection[int]) -> list[int]:
    """Return, for each node, the node at which its rows stop in the subtree."""
    leaves = list(range(len(tree.nodes)))
    for node_id, node in enumerate(tree.nodes):
        if node_id not in split_nodes:
            for child in node.children:
                leaves[child] = leaves[node_id]
    return leaves


def _move_cell(cell: Cell, tree: Tree, node_id: int) -> Cell:
    node = tree.nodes[node_id]
    if node.label is not None:
        predicted = tree.classes[node.label]
        return replace(cell, leaf=node_id, estimate=node.estimate, predicted=predicted)
    shift = cell.estimate[0] - node.estimate[0]
    squared_errors = cell.squared_error_sum + shift * (2 * cell.error_sum + shift * cell.weight)
    return replace(
        cell,
        leaf=node_id,
        estimate=node.estimate,
        error_sum=cell.error_sum + shift * cell.weight,
        squared_error_sum=max(squared_errors, 0),
    )
