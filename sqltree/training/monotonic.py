"""Monotonic constraints, in two steps.

During growth, SQL removes each candidate whose two sides are in the wrong order. Leaves in
different subtrees can still conflict, so the final leaf values are then pooled by isotonic
regression. Only leaves that a row can move between are compared, which constrains the tree far
less than bounding a whole subtree.

A sign is 1 if a node's last estimate (the mean, or the probability or score of the second class)
must not decrease with the feature, and -1 if it must not increase.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from graphlib import TopologicalSorter
from typing import Any

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.conditions import (
    CategoryCondition,
    Condition,
    RangeCondition,
    build_branch_condition,
    intersect_conditions,
)
from sqltree.model.labels import choose_label
from sqltree.model.schema import Column, DataType, Metadata, find_column
from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.model.tree import CategorySplit, Model, Node, RangeSplit, Split, Tree
from sqltree.model.validation import get_sort_key
from sqltree.queries.expressions import build_column, build_number, build_switch
from sqltree.queries.template import MISSING_CODE, fill_template
from sqltree.training.dataset import BinnedDataset
from sqltree.training.objectives import SquaredError
from sqltree.training.policies import SplitConstraints
from sqltree.training.routing import get_threshold_key

type Signs = Mapping[int, int]
"""The sign of each constrained feature, by its index in `Metadata.features`."""
type _Region = dict[int, Condition]


def record_positive_class(
    monotonic_cst: Any, metadata: Metadata, class_counts: Sequence[float]
) -> Metadata:
    """Return `metadata` with the `positive` class to which `monotonic_cst` refers.

    Unless the user named it, it is the rarer class for a mapping and text labels. For a sequence,
    or labels such as 0 and 1, it is the second class, as in scikit-learn.
    """
    if monotonic_cst is None or metadata.positive is not None or len(metadata.classes) != 2:
        return metadata
    uses_rarer = isinstance(monotonic_cst, Mapping) and metadata.target.kind is DataType.TEXT
    return replace(metadata, positive=int(not uses_rarer or class_counts[1] <= class_counts[0]))


def parse_signs(monotonic_cst: Any, metadata: Metadata) -> Signs:
    """Validate the parameter `monotonic_cst`. `metadata` comes from `record_positive_class`."""
    if monotonic_cst is None:
        return {}
    if isinstance(monotonic_cst, Mapping):
        directions = dict(monotonic_cst)
    else:
        is_sequence = isinstance(monotonic_cst, Iterable) and not isinstance(monotonic_cst, str)
        if not is_sequence or len(values := list(monotonic_cst)) != len(metadata.inputs):
            raise InputError(
                "monotonic_cst must map feature names to 1 or -1, or be a sequence of "
                f"{len(metadata.inputs)} values, one for each feature, not {monotonic_cst!r:.80}."
            )
        directions = dict(zip(metadata.inputs, values, strict=True))
    inputs = [Column(name, DataType.UNSUPPORTED) for name in metadata.inputs]
    indexes = {feature.name: index for index, feature in enumerate(metadata.features)}
    signs = {}
    for key, direction in directions.items():
        name = find_column(inputs, str(key), "the features, for monotonic_cst").name
        if isinstance(direction, Iterable) or direction not in (-1, 0, 1):
            raise InputError(f"monotonic_cst for {name!r} must be 1, 0 or -1, not {direction!r}.")
        # A feature that the fit left out, such as a constant, is monotonic already.
        if direction and name in indexes:
            if metadata.features[indexes[name]].categorical:
                raise InputError(
                    f"monotonic_cst cannot apply to {name!r}, which is categorical and has no "
                    "order. Convert it to numbers or to an ordered category."
                )
            signs[indexes[name]] = int(-direction if metadata.positive == 0 else direction)
    if signs and len(metadata.classes) > 2:
        raise InputError(
            f"monotonic_cst needs two classes or a regression, but {metadata.target.name!r} has "
            f"{len(metadata.classes):,} classes."
        )
    return {} if len(metadata.classes) == 1 else signs


@dataclass(frozen=True)
class MonotonicConstraints(SplitConstraints):
    """Removes the candidates on `dataset` that contradict `signs`, which must not be empty."""

    dataset: BinnedDataset
    signs: Signs

    def build_fraction(self, prefix: str) -> tuple[exp.Expr, exp.Expr]:
        """Return the value of the sums `<prefix>_k` as a numerator and non-negative denominator."""
        objective = self.dataset.objective
        weight = objective.build_row_weight(prefix)
        if isinstance(objective, SquaredError):
            return objective.build_target_sum(prefix), weight
        return build_column(f"{prefix}_1"), weight

    def filter_candidates(self, candidates: exp.Query) -> exp.Query:
        attributes = list(self.dataset.attributes)
        arms = [(attributes[feature], build_number(sign)) for feature, sign in self.signs.items()]
        sign = build_switch(build_column("attribute"), arms)
        sign.set("default", build_number(0))
        left_total, left_weight = self.build_fraction("left")
        right_total, right_weight = self.build_fraction("right")
        return fill_template(
            "constraints/monotonic_candidates",
            candidates=candidates,
            sign=sign,
            left_total=left_total,
            left_weight=left_weight,
            right_total=right_total,
            right_weight=right_weight,
        )


def enforce_monotonicity(model: Model) -> Model:
    """Return `model` with leaf estimates that satisfy its parameter `monotonic_cst`."""
    metadata = model.metadata
    if not (signs := parse_signs(metadata.parameters.get("monotonic_cst"), metadata)):
        return model
    return replace(model, trees=tuple(_enforce_on_tree(tree, signs) for tree in model.trees))


def _enforce_on_tree(tree: Tree, signs: Signs) -> Tree:
    nodes = list(tree.nodes)
    columns = [feature.column for feature in tree.features]
    values = _project_leaves(nodes, signs, lambda index, cut: get_sort_key(cut, columns[index]))
    for leaf, value in values.items():
        if value == nodes[leaf].estimate[-1]:
            continue
        if nodes[leaf].label is None:
            nodes[leaf] = replace(nodes[leaf], estimate=(value,))
        else:
            estimate = (1 - value, value)
            label = choose_label(tree.metadata, estimate)
            nodes[leaf] = replace(nodes[leaf], estimate=estimate, label=label)
    return Tree(tree.metadata, tuple(nodes))


def project_leaf_values(
    dataset: BinnedDataset, root: TrainingNode, values: Mapping[TrainingNode, float], signs: Signs
) -> dict[TrainingNode, float]:
    """Return `values`, by node of the undecoded tree under `root`, with monotonic leaves."""
    ids = {node: index for index, node in enumerate(root.walk_top_down())}
    features = {attribute: index for index, attribute in enumerate(dataset.attributes)}

    def convert_split(node: TrainingNode) -> Split | None:
        if (split := node.split) is None:
            return None
        feature = features[split.attribute]
        if isinstance(split, ThresholdSplit):
            cuts = () if split.only_missing else (str(get_threshold_key(dataset, split)),)
            return RangeSplit(feature, cuts, split.missing)
        groups = (tuple(str(c) for c in codes if c != MISSING_CODE) for codes in split.groups)
        return CategorySplit(feature, tuple(groups), split.missing, split.unseen)

    nodes = [
        Node(
            node.rows,
            counts=(),
            estimate=(values.get(node, 0.0),),
            label=None,
            split=convert_split(node),
            children=tuple(ids[child] for child in node.children),
        )
        for node in ids
    ]
    projected = _project_leaves(nodes, signs, lambda _, cut: Decimal(cut))
    return {node: projected.get(ids[node], value) for node, value in values.items()}


def _project_leaves(
    nodes: Sequence[Node], signs: Signs, get_key: Callable[[int, str], Any]
) -> dict[int, float]:
    leaves = {node_id: node for node_id, node in enumerate(nodes) if not node.children}
    predecessors: dict[int, set[int]] = {leaf: set() for leaf in leaves}
    for lower, upper in _LeafOrder(nodes, get_key).list_pairs(signs):
        predecessors[upper].add(lower)
    values = {leaf: node.estimate[-1] for leaf, node in leaves.items()}
    # A leaf without rows, which `refit` can leave, takes the value of any leaf it is pooled with.
    weights = {leaf: node.rows or 1e-100 for leaf, node in leaves.items()}
    return _pool_violators(values, weights, predecessors)


class _LeafOrder:
    """Finds the pairs of leaves that differ only by crossing one threshold.

    Args:
        nodes: A binary tree in depth-first order.
        get_key: Returns the sort key of a feature's threshold, or None if it is unknown.
    """

    def __init__(self, nodes: Sequence[Node], get_key: Callable[[int, str], Any]) -> None:
        self._nodes = nodes
        self._get_key = cache(get_key)
        self._regions: dict[int, _Region] = {0: {}}
        for node_id, node in enumerate(nodes):
            region = self._regions[node_id]
            for branch, child in enumerate(node.children):
                assert node.split
                condition = build_branch_condition(node.split, branch)
                if ancestor := region.get(condition.feature):
                    condition = intersect_conditions(ancestor, condition)
                self._regions[child] = region | {condition.feature: condition}

    def list_pairs(self, signs: Signs) -> Iterator[tuple[int, int]]:
        """Yield each pair of leaves (a, b) for which `signs` require value(a) <= value(b)."""
        for node in self._nodes:
            if (
                isinstance(split := node.split, RangeSplit)
                and split.cuts
                and split.feature in signs
            ):
                for left, right in self._list_adjacent_leaves(node, split):
                    yield (left, right) if signs[split.feature] > 0 else (right, left)

    def _list_adjacent_leaves(self, node: Node, split: RangeSplit) -> Iterator[tuple[int, int]]:
        stack = [(node.children[0], node.children[1])]
        while stack:
            left, right = stack.pop()
            parent = self._nodes[left] if self._nodes[left].children else self._nodes[right]
            if parent.split is None:
                yield left, right
                continue
            for child in parent.children:
                pair = (child, right) if parent is self._nodes[left] else (left, child)
                first, second = (self._regions[each].get(parent.split.feature) for each in pair)
                is_crossed = parent.split.feature == split.feature
                if not (first and second) or self._are_compatible(first, second, is_crossed):
                    stack.append(pair)

    def _are_compatible(self, left: Condition, right: Condition, is_crossed: bool) -> bool:
        """Return whether the conditions share a value or, if `is_crossed`, a boundary."""
        if isinstance(left, CategoryCondition) and isinstance(right, CategoryCondition):
            both = left.intersect_with(right)
            return both.missing or bool(both.values) or both.others is not None
        assert isinstance(left, RangeCondition) and isinstance(right, RangeCondition)
        if left.missing and right.missing and not is_crossed:
            return True
        if left.only_missing or right.only_missing:
            return False
        left_low, left_high, right_low, right_high = (
            None if cut is None else self._get_key(left.feature, cut)
            for cut in (left.low, left.high, right.low, right.high)
        )
        if is_crossed:
            return left_high is None or right_low is None or left_high >= right_low
        bounds = ((left_low, right_high), (right_low, left_high))
        return all(low is None or high is None or low < high for low, high in bounds)


def _pool_violators(
    values: dict[int, float], weights: dict[int, float], predecessors: dict[int, set[int]]
) -> dict[int, float]:
    """Return `values`, pooled into weighted means until none is below one of its predecessors.

    This is the generalized pool-adjacent-violators algorithm, which visits low values first.
    """
    merged_into: dict[int, int] = {}

    def find_pool(leaf: int) -> int:
        while leaf in merged_into:
            merged_into[leaf] = leaf = merged_into.get(merged_into[leaf], merged_into[leaf])
        return leaf

    sorter = TopologicalSorter(predecessors)
    sorter.prepare()
    ready: list[tuple[float, int]] = []
    while sorter.is_active():
        for leaf in sorter.get_ready():
            heapq.heappush(ready, (values[leaf], leaf))
        _, leaf = heapq.heappop(ready)
        sorter.done(leaf)
        while lower_pools := set(map(find_pool, predecessors[leaf])) - {leaf}:
            highest = max(lower_pools, key=lambda pool: (values[pool], pool))
            if (excess := values[highest] - values[leaf]) <= 0:
                break
            weights[leaf] += weights[highest]
            mean = values[leaf] + excess * weights[highest] / weights[leaf]
            values[leaf] = min(mean, values[highest])
            predecessors[leaf] = lower_pools | predecessors[highest]
            merged_into[highest] = leaf
    return {leaf: values[find_pool(leaf)] for leaf in values}
