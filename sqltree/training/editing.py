"""Changes to a fitted tree: removing a split, adding one, and recounting it on other rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.labels import CostMatrix, choose_label
from sqltree.model.schema import Column, Metadata
from sqltree.model.training_node import TrainingNode
from sqltree.model.tree import Fallback, Model, Node, Rival, Split, Tree
from sqltree.prediction.inputs import create_prediction_builder
from sqltree.pruning.mdl import ClassificationCode
from sqltree.pruning.subtrees import extract_subtree
from sqltree.queries.dialects import SOURCE_ALIAS
from sqltree.queries.expressions import build_select
from sqltree.queries.literals import (
    NameAllocator,
    cast_to_column_type,
    quote_column,
    quote_identifier,
)
from sqltree.sources.source import Source
from sqltree.training.algorithms import Sliq, SliqRegression
from sqltree.training.constraints import ConstrainedTrainer
from sqltree.training.monotonic import parse_signs
from sqltree.training.plan import Settings
from sqltree.training.roles import assign_roles


class NodeRows(NamedTuple):
    """Some of the rows that end at the node `node_id`."""

    node_id: int
    row_count: int
    weight: float
    label: int | None = None
    """Their class. The two errors below are instead given for a regression."""
    error_sum: float = 0.0
    squared_error_sum: float = 0.0


def validate_node_id(tree: Tree, node: object) -> int:
    """Return `node` as the id of a node of `tree`, or raise an `InputError`."""
    if (
        isinstance(node, Integral)
        and not isinstance(node, bool)
        and 0 <= int(node) < len(tree.nodes)
    ):
        return int(node)
    raise InputError(f"There is no node {node!r}. The ids are 0 to {len(tree.nodes) - 1}.")


def prune_node(tree: Tree, node_id: int) -> Tree:
    """Return `tree` with the node `node_id` as a leaf. Later nodes are renumbered."""
    removed = tree.get_subtree_ids(node_id)
    kept = {
        index for index, node in enumerate(tree.nodes) if node.children and index not in removed
    }
    nodes = list(extract_subtree(tree, kept).nodes)
    nodes[node_id] = replace(nodes[node_id], edit="pruned")
    return Tree(tree.metadata, tuple(nodes))


def attach_split(tree: Tree, node_id: int, split: Split, rivals: tuple[Rival, ...]) -> Tree:
    """Return `tree` with the binary `split` at `node_id`. The two new leaves need a recount."""
    nodes = [
        replace(node, children=tuple(child + 2 * (child > node_id) for child in node.children))
        for node in prune_node(tree, node_id).nodes
    ]
    leaf = replace(nodes[node_id], rows=math.nan, edit=None)
    children = (node_id + 1, node_id + 2)
    parent = replace(nodes[node_id], split=split, children=children, rivals=rivals, edit="split")
    return Tree(tree.metadata, (*nodes[:node_id], parent, leaf, leaf, *nodes[node_id + 1 :]))


def find_node_split(
    tree: Tree,
    node_id: int,
    source: Source,
    target: Column,
    weight: Column | None,
    forced_split: Mapping[str, Any] | None,
) -> tuple[Split, tuple[Rival, ...]]:
    """Return the best binary split of the rows that reach a node, and its rivals.

    It fits a tree of depth 1 to those rows, which scans `source` once.

    Args:
        tree: The fitted tree.
        node_id: The node to split.
        source: Labelled rows.
        target: Their target column.
        weight: Their weight column, if any.
        forced_split: A node as in `forced_splits`, or None to search all features.
    """
    metadata, parameters = tree.metadata, tree.metadata.parameters
    features = [
        feature
        for feature in tree.features
        if forced_split is None or feature.name == forced_split["feature"]
    ]
    names = [feature.name for feature in features]
    rows = _select_node_rows(
        tree, node_id, source, [each.column for each in features], target, weight
    )
    roles = assign_roles(
        rows,
        target,
        weight,
        categorical=[feature.name for feature in features if feature.categorical],
        weight_type=metadata.weight_type or "auto",
    )
    signs = parse_signs(parameters.get("monotonic_cst"), metadata)
    directions = {tree.features[index].name: sign for index, sign in signs.items()}
    settings = Settings(
        max_depth=1,
        # The user's choice overrides the minimum size of a leaf.
        min_samples_leaf=1 if forced_split else _get_min_leaf_rows(tree),
        class_weight=dict(zip(tree.classes, _get_class_weights(metadata), strict=False)) or None,
        # As a sequence, the signs refer to the second class.
        monotonic_cst=[directions.get(name, 0) for name in names] if directions else None,
        forced_splits=forced_split,
    )
    trainer = ConstrainedTrainer(settings, SliqRegression if tree.is_regression else Sliq)
    [stump] = trainer.fit_model(rows, roles, lambda *_: None, None).trees
    if (root := stump.nodes[0]).split is None:
        raise InputError(
            f"Node {node_id} has no valid split: its rows have one target value, or every split "
            "breaks min_samples_leaf or monotonic_cst. Pass `feature` to force one."
        )
    indexes = {feature.name: index for index, feature in enumerate(tree.features)}

    def renumber_feature(split: Split) -> Split:
        return replace(split, feature=indexes[stump.features[split.feature].name])

    rivals = tuple(Rival(renumber_feature(rival.split), rival.gain) for rival in root.rivals)
    return renumber_feature(root.split), rivals


def _get_min_leaf_rows(tree: Tree) -> float:
    minimum = tree.metadata.parameters.get("min_samples_leaf", 1)
    return float(minimum if minimum >= 1 else max(minimum * tree.nodes[0].rows, 1))


def _get_class_weights(metadata: Metadata) -> list[float]:
    return [sum(costs) / (len(costs) - 1) for costs in metadata.decision_costs]


def _select_node_rows(
    tree: Tree,
    node_id: int,
    source: Source,
    features: Sequence[Column],
    target: Column,
    weight: Column | None,
) -> Source:
    """Return the rows that reach `node_id`, with `features` in their trained types."""
    builder = create_prediction_builder(Model.from_tree(tree), source, fractional=False)
    items: dict[str, exp.Expr] = {
        each.name: quote_column(each.name, SOURCE_ALIAS) for each in (target, weight) if each
    }
    for trained in features:
        stored = source.column(trained.name)
        items[trained.name] = (
            quote_column(stored.name, SOURCE_ALIAS)
            if replace(stored, name=trained.name) == trained
            else cast_to_column_type(builder.conditions.convert_column(trained), trained)
        )
    names, leaf_name = list(items), NameAllocator(items).claim("leaf")
    items[leaf_name] = builder.build_leaf()
    aliases = [exp.Alias(this=value, alias=quote_identifier(name)) for name, value in items.items()]
    # The ids of a subtree are consecutive.
    ids = tree.get_subtree_ids(node_id)
    routed = builder.build_select(build_select([exp.Star()], source.rows), aliases)
    query = build_select(map(quote_column, names), routed)
    query = query.where(quote_column(leaf_name).between(ids[0], ids[-1]))
    columns = (*filter(None, (target, weight)), *features)
    return Source(source.engine, query, f"the rows at node {node_id}", columns)


def recount_tree(tree: Tree, parts: Sequence[NodeRows]) -> Tree:
    """Return `tree` with the statistics of the rows `parts`, and the estimates that follow.

    A node whose statistics did not change keeps its estimate. An empty node takes its parent's.
    """
    counted = _sum_nodes(tree, parts)
    if not counted[0].rows:
        raise InputError("There are no rows with a target and a positive weight.")
    # Smoothing adds rows, so weights whose scale is arbitrary must first average 1.
    scale = 1.0
    if tree.metadata.weight_type == "importance":
        scale = sum(part.row_count for part in parts) / counted[0].rows
    estimates = _estimate_nodes(tree.metadata, counted, scale)
    nodes = []
    for old, new, estimate in zip(tree.nodes, counted, estimates, strict=True):
        impurities = [_compute_impurity(tree.metadata, node) for node in (new, *new.children)]
        gain = max(impurities[0] - sum(impurities[1:]), 0.0) if new.children else 0.0
        if _has_statistics(old, new):
            nodes.append(replace(old, gain=gain) if old.edit == "split" else old)
            continue
        label = choose_label(tree.metadata, estimate) if tree.classes else None
        node = replace(old, rows=new.rows, counts=new.counts, variance=new.variance)
        nodes.append(replace(node, estimate=estimate, label=label, gain=gain, rivals=()))
    tree = Tree(tree.metadata, tuple(nodes))
    for node_id, node in reversed(list(enumerate(nodes))):
        # Such a split divides missing values in proportion to its children's rows.
        if node.split and node.split.missing is Fallback.SPREAD and not node.rows:
            tree = prune_node(tree, node_id)
    return tree


def _sum_nodes(tree: Tree, parts: Sequence[NodeRows]) -> list[TrainingNode]:
    nodes = [TrainingNode((), 0.0, counts=(0.0,) * len(tree.classes)) for _ in tree.nodes]
    for part in (part for part in parts if part.weight):
        rows = TrainingNode((), part.weight)
        if part.label is None:
            bias = part.error_sum / part.weight
            rows.mean = tree.nodes[part.node_id].estimate[0] + bias
            rows.variance = max(part.squared_error_sum / part.weight - bias**2, 0.0)
        rows.counts = tuple(part.weight * (i == part.label) for i in range(len(tree.classes)))
        _add_rows(nodes[part.node_id], rows)
    for node, original in zip(reversed(nodes), reversed(tree.nodes), strict=True):
        node.children = [nodes[child] for child in original.children]
        for child in node.children:
            child.parent = node
            _add_rows(node, child)
    return nodes


def _add_rows(node: TrainingNode, other: TrainingNode) -> None:
    if other.rows:
        node.rows += other.rows
        share, difference = other.rows / node.rows, other.mean - node.mean
        node.counts = tuple(a + b for a, b in zip(node.counts, other.counts, strict=True))
        node.mean += share * difference
        node.variance = (1 - share) * (
            node.variance + share * difference**2
        ) + share * other.variance


def _estimate_nodes(
    metadata: Metadata, nodes: Sequence[TrainingNode], scale: float
) -> list[tuple[float, ...]]:
    """Return the estimates of `nodes`, smoothed if the model was pruned by description length."""
    estimates: dict[TrainingNode, tuple[float, ...]] = {}
    if metadata.classes and metadata.parameters.get("pruning") not in (None, "error"):
        scaled: dict[TrainingNode | None, TrainingNode] = {}
        for node in nodes:
            counts, parent = tuple(count * scale for count in node.counts), scaled.get(node.parent)
            scaled[node] = TrainingNode((), node.rows * scale, parent, counts=counts)
            if parent:
                parent.children.append(scaled[node])
        code = ClassificationCode(scaled[nodes[0]], 1, CostMatrix(metadata.decision_costs))
        smoothed = code.estimate_probabilities(_get_class_weights(metadata))
        estimates = {node: smoothed[scaled[node]] for node in nodes}
    for node in nodes:
        if node.parent and not node.rows:
            estimates[node] = estimates[node.parent]
        elif node not in estimates:
            estimates[node] = tuple(count / node.rows for count in node.counts) or (node.mean,)
    return [estimates[node] for node in nodes]


def _compute_impurity(metadata: Metadata, node: TrainingNode) -> float:
    """Return the impurity of `node` times its weight, by the criterion that fitted the model."""
    if not (metadata.classes and node.rows):
        return node.rows * node.variance
    factors = _get_class_weights(metadata) or [1.0] * len(node.counts)
    counts = [count * factor for count, factor in zip(node.counts, factors, strict=True) if count]
    total = sum(counts)
    is_many_class_mdl = metadata.parameters.get("pruning") == "mdl" and len(metadata.classes) > 2
    if is_many_class_mdl or metadata.learner != "SLIQClassifier":
        return sum(count * math.log2(total / count) for count in counts if count)
    return sum(count * (1 - count / total) for count in counts if count)


def _has_statistics(old: Node, new: TrainingNode) -> bool:
    pairs = zip(
        (old.rows, old.variance, *old.counts), (new.rows, new.variance, *new.counts), strict=True
    )
    has_mean = bool(old.counts) or math.isclose(old.estimate[0], new.mean, rel_tol=1e-9)
    return has_mean and all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)
