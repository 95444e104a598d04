"""Adjusts the thresholds of a pruned binary tree, with one scan of the dataset per step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

from sqlglot import exp

from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.queries.expressions import build_alias, build_cast, build_column, build_number
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.dataset import BinnedDataset, build_code_column, switch_on_attribute
from sqltree.training.leaf_scan import build_leaf_expression, recount_subtrees, route_rows
from sqltree.training.policies import WEIGHT_TOLERANCE
from sqltree.training.routing import build_key_column

_REFIT_BINS = 16
"""A threshold moves by at most this many bins, or by 1 in this many of its attribute's bins."""


def refit_thresholds(
    dataset: BinnedDataset, root: TrainingNode, min_leaf_rows: float, *, is_exhaustive: bool = False
) -> bool:
    """Move all thresholds to where the subtrees below them misclassify the fewest rows.

    Growth selected each threshold before those subtrees existed.

    Args:
        dataset: The training rows, with a class target.
        root: The root of the tree, which is changed and recounted.
        min_leaf_rows: A branch that is left with less weight is removed.
        is_exhaustive: Whether a threshold may move by any number of bins.

    Returns:
        Whether any threshold moved.
    """
    labels = {leaf: leaf.counts.index(max(leaf.counts)) for leaf in _number_leaves(root)}
    nodes = [
        node
        for node in _list_threshold_nodes(root)
        if len({labels[leaf] for leaf in _number_leaves(node)}) > 1
    ]
    if not nodes:
        return False
    query = _build_refit_query(dataset, root, nodes, labels, is_exhaustive)
    moves = sorted(dataset.tables.engine.run(query))
    for node_id, group in groupby(moves, lambda move: move[0]):
        tied_moves = list(group)
        _, side, code = tied_moves[len(tied_moves) // 2]
        split = _get_split(nodes[node_id])
        if side == 0:
            used_codes = dataset.attributes[split.attribute].bin_upper_bounds or [code - 1]
            code = max((each for each in used_codes if each < code), default=-1)
        if code >= 0:
            nodes[node_id].split = replace(split, code=code, value=None)
    if moves:
        recount_subtrees(dataset, root, [root])
        while _remove_small_branches(root, min_leaf_rows - WEIGHT_TOLERANCE):
            recount_subtrees(dataset, root, [root])
    return bool(moves)


def measure_gaps(dataset: BinnedDataset, root: TrainingNode) -> None:
    """Record in each threshold under `root` the nearest keys of `dataset` on its two sides."""
    if not (nodes := _list_threshold_nodes(root)):
        return
    leaf_ids, indexes = _number_leaves(root), _list_attributes(nodes)
    ranges = [
        build_alias(aggregate(this=build_key_column(dataset, index)), f"{name}{index}")
        for index in indexes
        for name, aggregate in (("low", exp.Min), ("high", exp.Max))
    ]

    def select_bound(name: str) -> exp.Expr:
        return switch_on_attribute(
            indexes, lambda index: build_cast(build_column(f"{name}{index}"), "DOUBLE")
        )

    query = fill_template(
        "mdl/threshold_gaps",
        ranges=ranges,
        rows=route_rows(dataset, root, leaf_ids),
        paths=_build_paths(dataset, nodes, leaf_ids),
        low=select_bound("low"),
        high=select_bound("high"),
    )
    for node_id, left_key, right_key in dataset.tables.engine.run(query):
        split = _get_split(nodes[node_id])
        if left_key is None or right_key is None:
            continue
        if split.attribute in dataset.refined:
            split = replace(split, value=left_key, right_key=right_key)
        else:
            upper_bound = dataset.attributes[split.attribute].get_upper_bound(int(right_key))
            split = replace(split, code=int(left_key), right_key=upper_bound)
        nodes[node_id].split = split


def _build_refit_query(
    dataset: BinnedDataset,
    root: TrainingNode,
    nodes: Sequence[TrainingNode],
    labels: Mapping[TrainingNode, int],
    is_exhaustive: bool,
) -> exp.Query:
    def compute_radius(split: ThresholdSplit) -> int:
        code_count = dataset.attributes[split.attribute].code_count
        return code_count if is_exhaustive else max(_REFIT_BINS, code_count // _REFIT_BINS)

    leaf_ids = _number_leaves(root)
    paths = _build_paths(
        dataset,
        nodes,
        leaf_ids,
        label=lambda _, leaf: labels[leaf],
        low=lambda split, _: split.code - compute_radius(split) + 1,
        high=lambda split, _: split.code + compute_radius(split),
    )
    path_rows = fill_expression(
        """SELECT routed_rows.*, node, side, label, low, high, CAST($code AS INT) AS code
        FROM $rows AS routed_rows JOIN $paths AS paths ON paths.leaf = routed_rows.leaf""",
        code=switch_on_attribute(_list_attributes(nodes), build_code_column),
        rows=route_rows(dataset, root, leaf_ids),
        paths=paths,
    )
    inversions = {node: build_column("node").eq(index) for index, node in enumerate(nodes)}
    return fill_template(
        "mdl/refit_thresholds",
        path_rows=dataset.tables.engine.dialect.add_join_barrier(path_rows),
        weight=dataset.objective.terms["weight"] or build_number(1),
        other_label=build_leaf_expression(dataset, root, labels, inversions),
    )


def _build_paths(
    dataset: BinnedDataset,
    nodes: Sequence[TrainingNode],
    leaf_ids: Mapping[TrainingNode, int],
    **columns: Callable[[ThresholdSplit, TrainingNode], int],
) -> exp.Query:
    """Return a row for each of `nodes` and each leaf below it, with additional `columns`."""
    rows = [
        (
            leaf_ids[leaf],
            node_id,
            side,
            split.attribute,
            *(f(split, leaf) for f in columns.values()),
        )
        for node_id, (node, split) in enumerate(zip(nodes, map(_get_split, nodes), strict=True))
        for side, child in enumerate(node.children)
        for leaf in _number_leaves(child)
    ]
    names = ("leaf", "node", "side", "attribute", *columns)
    return dataset.tables.engine.dialect.build_inline_table(
        {name: ("INT", [row[index] for row in rows]) for index, name in enumerate(names)}
    )


def _remove_small_branches(root: TrainingNode, min_rows: float) -> bool:
    """Replace each split with a branch below `min_rows` by its other branch. Report any change."""
    is_changed = False
    for node in root.walk_bottom_up():
        if node.children and min(child.rows for child in node.children) < min_rows:
            larger = max(node.children, key=lambda child: child.rows)
            node.split, node.children, node.rivals = larger.split, larger.children, larger.rivals
            node.gain, node.choice_bits = larger.gain, larger.choice_bits
            is_changed = True
    return is_changed


def _list_threshold_nodes(root: TrainingNode) -> list[TrainingNode]:
    return [
        node
        for node in root.walk_top_down()
        if isinstance(node.split, ThresholdSplit) and not (node.split.only_missing or node.edit)
    ]


def _list_attributes(nodes: Sequence[TrainingNode]) -> list[int]:
    return sorted({_get_split(node).attribute for node in nodes})


def _number_leaves(root: TrainingNode) -> dict[TrainingNode, int]:
    leaves = (node for node in root.walk_top_down() if not node.children)
    return {leaf: index for index, leaf in enumerate(leaves)}


def _get_split(node: TrainingNode) -> ThresholdSplit:
    return cast(ThresholdSplit, node.split)
