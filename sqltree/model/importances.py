"""Feature importances and partial dependence, computed from the nodes without any data."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

from sqltree.model.tree import Aggregation, CategorySplit, Model, RangeSplit, Split, Tree

_MAX_GRID_THRESHOLDS = 32


def compute_importances(model: Model) -> dict[str, float]:
    """Return each input column's share of the total split gain of `model`, in input order."""
    names = [feature.name for feature in model.features]
    gains = dict.fromkeys([*model.metadata.inputs, *names], 0.0)
    # A grouped model's last tree is fitted to the same rows as the others.
    for tree in model.trees[:-1] if model.is_grouped else model.trees:
        for node in tree.nodes:
            if node.split:
                gains[names[node.split.feature]] += max(node.gain, 0.0)
    total_gain = sum(gains.values())
    return {name: gain / total_gain if total_gain else 0.0 for name, gain in gains.items()}


def rank_importances(model: Model) -> list[tuple[str, float]]:
    """Return the nonzero importances of `model` with their column names, largest first."""
    nonzero = (item for item in compute_importances(model).items() if item[1])
    return sorted(nonzero, key=lambda item: -item[1])


@dataclass(frozen=True)
class PartialDependence:
    """An ensemble's mean output when one feature is fixed to each of several values.

    Outputs have one column per class probability (forest) or per raw score (boosting).
    """

    values: list[str]
    """The categories, or the ascending thresholds."""
    outputs: NDArray[np.float64]
    """One row per value."""
    other_output: NDArray[np.float64]
    """The output for an unseen category, or above the last threshold."""
    missing_output: NDArray[np.float64]


def compute_partial_dependence(model: Model, feature_index: int) -> PartialDependence:
    """Compute the partial dependence of the ensemble `model` on the feature at `feature_index`.

    This is Friedman's weighted traversal: a split on another feature averages its branches by
    their training rows.
    """
    grid = _FeatureGrid(model, feature_index)
    is_sum = model.aggregation is Aggregation.SUM
    initial = model.initial_scores if is_sum else [0.0] * max(len(model.classes), 1)
    outputs = np.tile(np.array(initial, dtype=float), (len(grid.values) + 2, 1))
    for tree_index, tree in enumerate(model.trees):
        tree_outputs = _compute_tree_outputs(tree, feature_index, grid)
        if is_sum:
            outputs[:, tree_index % len(initial)] += tree_outputs[:, 0]
        else:
            outputs += tree_outputs / len(model.trees)
    return PartialDependence(grid.values, outputs[:-2], outputs[-2], outputs[-1])


class _FeatureGrid:
    """The points at which a feature is evaluated: `values`, any other value, and missing."""

    def __init__(self, model: Model, feature_index: int) -> None:
        feature = model.features[feature_index]
        # The text of dates and times sorts chronologically.
        self._parse: Any = Decimal if feature.column.kind.is_number else str
        weights: Counter[str] = Counter()
        for node in [*tree.nodes for tree in model.trees]:
            if (split := node.split) and split.feature == feature_index:
                groups = (split.cuts,) if isinstance(split, RangeSplit) else split.groups
                weights.update({value: node.rows for group in groups for value in group})
        self.values = sorted(weights, key=str if feature.categorical else self._parse)
        if not feature.categorical and len(self.values) > _MAX_GRID_THRESHOLDS:
            # Keep the quantiles of the thresholds, weighted by the rows that they split.
            totals = list(accumulate(weights[value] for value in self.values))
            quantiles = np.linspace(0, totals[-1], _MAX_GRID_THRESHOLDS)
            indexes = sorted({bisect_left(totals, quantile) for quantile in quantiles})
            self.values = [self.values[index] for index in indexes]
        self._keys: list[Any] = [] if feature.categorical else list(map(self._parse, self.values))

    def find_branches(self, split: Split) -> NDArray[np.intp]:
        """Return the branch of `split` that each grid point takes."""
        if isinstance(split, CategorySplit):
            by_value = {**dict.fromkeys(group, index) for index, group in enumerate(split.groups)}
            branches = [*(by_value.get(value, split.unseen) for value in self.values), split.unseen]
        else:
            thresholds: list[Any] = list(map(self._parse, split.cuts))
            branches = [*(bisect_left(thresholds, key) for key in self._keys), len(thresholds)]
        return np.array([*branches, split.missing])


def _compute_tree_outputs(
    tree: Tree, feature_index: int, grid: _FeatureGrid
) -> NDArray[np.float64]:
    """Return one row per grid point, or a single row if `tree` never splits on the feature."""
    outputs: dict[int, NDArray[np.float64]] = {}
    for node_id in reversed(range(len(tree.nodes))):
        node = tree.nodes[node_id]
        if node.split is None:
            outputs[node_id] = np.array([node.estimate])
            continue
        left, right = (outputs.pop(child) for child in node.children)
        if node.split.feature == feature_index:
            outputs[node_id] = np.where(grid.find_branches(node.split)[:, None], right, left)
        else:
            left_rows, right_rows = (tree.nodes[child].rows for child in node.children)
            outputs[node_id] = left + (right - left) * (right_rows / (left_rows + right_rows or 1))
    return outputs[0]
