"""Finds each row's leaf in one scan, and aggregates rows by leaf."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from operator import add
from typing import cast

from sqlglot import exp

from sqltree.engines.base import Row
from sqltree.model.training_node import Sums, ThresholdSplit, TrainingNode
from sqltree.queries.aggregates import build_sum_or_count
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_number,
    build_select,
)
from sqltree.queries.prediction.case import build_case_expression
from sqltree.queries.template import MISSING_CODE, fill_expression, fill_template
from sqltree.training.dataset import BinnedDataset, build_code_column, switch_on_attribute
from sqltree.training.objectives import Objective
from sqltree.training.routing import build_key_column, get_threshold_key, list_outcomes

_CASE_LEVELS = 4


def build_leaf_expression(
    dataset: BinnedDataset,
    root: TrainingNode,
    leaf_ids: Mapping[TrainingNode, int],
    inversions: Mapping[TrainingNode, exp.Expr] = frozendict(),
) -> exp.Expr:
    """Return the id of the node in `leaf_ids` that a row of `dataset` reaches, or else NULL.

    Args:
        dataset: The schema of the rows. No row may be fractional.
        root: The node at which routing starts.
        leaf_ids: The nodes at which routing ends, with their ids.
        inversions: For some nodes, the condition under which a row takes the opposite branch.
    """
    sizes: dict[TrainingNode, int] = {}
    for node in root.walk_bottom_up():
        sizes[node] = 1 if node in leaf_ids else sum(map(sizes.__getitem__, node.children))

    def get_branches(node: TrainingNode) -> list[tuple[int, TrainingNode]]:
        if node in leaf_ids or not sizes[node]:
            return []
        # With the largest subtree as the ELSE, nesting is logarithmic in the number of leaves.
        return sorted(enumerate(node.children), key=lambda branch: sizes[branch[1]])

    def build_condition(node: TrainingNode, branch: int) -> exp.Expr:
        condition = _build_condition(dataset, node, branch)
        if node not in inversions:
            return condition
        return exp.NEQ(this=exp.Paren(this=condition), expression=exp.Paren(this=inversions[node]))

    return build_case_expression(
        root,
        get_branches,
        build_condition,
        lambda node: build_number(leaf_ids[node]) if node in leaf_ids else exp.Null(),
    )


def _build_condition(dataset: BinnedDataset, node: TrainingNode, branch: int) -> exp.Expr:
    split = node.split
    assert split is not None
    key = build_key_column(dataset, split.attribute)
    if isinstance(split, ThresholdSplit):
        if split.only_missing:
            return fill_expression("$key IS NULL" if branch else "$key IS NOT NULL", key=key)
        threshold = get_threshold_key(dataset, split)
        text = "$key > $threshold" if branch else "$key <= $threshold"
        condition = fill_expression(text, key=key, threshold=threshold)
    else:
        # A tree grown on a sample can meet a category that the node has not seen.
        takes_unseen = branch == split.unseen
        codes = split.groups[1 - branch] if takes_unseen else split.groups[branch]
        numbers = [build_number(code) for code in codes or (MISSING_CODE,)]
        condition = exp.In(this=build_code_column(split.attribute), expressions=numbers)
        condition = exp.Not(this=condition) if takes_unseen else condition
    if split.missing == branch and split.attribute in dataset.with_missing:
        return fill_expression("$condition OR $key IS NULL", condition=condition, key=key)
    return condition


def route_rows(
    dataset: BinnedDataset, root: TrainingNode, leaf_ids: Mapping[TrainingNode, int], *names: str
) -> exp.Select:
    """Select the rows of `dataset` that reach a node in `leaf_ids`, with its id as `leaf`.

    Args:
        dataset: The training rows.
        root: The root of a binary tree.
        leaf_ids: The nodes at which routing ends, with their ids.
        *names: The columns to select besides `dataset.columns`. Other rows may be selected too,
            with a NULL `leaf`.
    """
    columns = [*dataset.columns, *names]
    nodes = _list_path_nodes(root, leaf_ids)
    splits = [node.split for node in nodes if node.split and node not in leaf_ids]
    flag_count = sum(
        dataset.attributes[split.attribute].code_count
        for split in splits
        if split.attribute in dataset.categorical
    )
    plan = dataset.plan
    # A vectorized engine evaluates a large CASE on ever smaller batches, and joins are faster.
    is_vectorized = dataset.tables.engine.updates_in_place
    if not is_vectorized or len(splits) <= plan.max_case_splits or flag_count > plan.max_join_flags:
        leaf, rows = build_leaf_expression(dataset, root, leaf_ids), dataset.table
    else:
        ids = {root: 0}
        for child in (*node.children for node in nodes if node not in leaf_ids):
            ids[child] = len(ids)
        # Branches off the paths end in leaves too, since a join that drops rows copies the rest.
        value = _send_nodes(dataset, list(ids), ids, ids.keys() - set(nodes) | leaf_ids.keys())
        starts = _find_join_starts(root, set(nodes) - leaf_ids.keys(), _CASE_LEVELS)
        start = build_leaf_expression(dataset, root, {node: ids[node] for node in starts})
        items = list(map(build_column, columns))
        rows = build_select([build_alias(start, "node"), *items], dataset.table)
        level_count = max(
            leaf.depth - node.depth
            for node in starts
            for leaf in node.walk_top_down()
            if leaf in ids
        )
        for _ in range(level_count):
            table = dataset.tables.table("nodes")
            template = "class_list/descend_level"
            rows = fill_template(template, value=value, columns=items, rows=rows, nodes=table)
        dialect = dataset.tables.engine.dialect
        array = dialect.build_array([leaf_ids.get(node) for node in ids], "INT")
        leaf = dialect.build_subscript(array, build_column("node"))
    leaf_id = build_alias(build_cast(leaf, "INT"), "leaf")
    return build_select([leaf_id, *map(build_column, columns)], rows)


def _find_join_starts(
    node: TrainingNode, inner_nodes: Set[TrainingNode], max_depth: int
) -> list[TrainingNode]:
    """Return the nodes below the top threshold splits, which a small CASE evaluates faster."""
    if not (max_depth and node in inner_nodes and isinstance(node.split, ThresholdSplit)):
        return [node]
    return [*_find_join_starts(child, inner_nodes, max_depth - 1) for child in node.children]


def _list_path_nodes(root: TrainingNode, leaves: Collection[TrainingNode]) -> list[TrainingNode]:
    """Return `leaves` and their ancestors, parents first."""
    on_path = set(leaves)
    for node in root.walk_bottom_up():
        if not on_path.isdisjoint(node.children):
            on_path.add(node)
    return [node for node in root.walk_top_down() if node in on_path]


def _send_nodes(
    dataset: BinnedDataset,
    nodes: Sequence[TrainingNode],
    ids: Mapping[TrainingNode, int],
    leaves: Collection[TrainingNode],
) -> exp.Expr:
    """Write the table "nodes", and return the value that a row compares with its `threshold`."""
    splits = {node: node.split for node in nodes if node.split and node not in leaves}
    indexes = [i for i, _ in Counter(split.attribute for split in splits.values()).most_common()]
    masked = [
        i for i in indexes if i in dataset.categorical and dataset.attributes[i].code_count < 63
    ]
    records: list[Row] = []
    flags: list[int] = []
    for node in nodes:
        if (split := splits.get(node)) is None:
            records.append((ids[node], ids[node], 0, indexes[0], math.inf, 0))
            continue
        threshold, categories = 0.5, len(flags)
        if isinstance(split, ThresholdSplit):
            threshold = math.inf if split.only_missing else get_threshold_key(dataset, split)
        else:
            by_code = dict(list_outcomes(split))
            codes = range(dataset.attributes[split.attribute].code_count)
            branches = [by_code.get(code, cast(int, split.unseen)) for code in codes]
            if split.attribute in masked:
                categories = sum(branch << code for code, branch in enumerate(branches))
            else:
                flags += branches
        first_child = ids[node.children[0]]
        records.append(
            (ids[node], first_child, split.missing, split.attribute, threshold, categories)
        )
    types = dict.fromkeys(("id", "first_child", "missing_branch", "attribute"), "INT")
    dataset.tables.send_rows(
        "nodes", types | {"threshold": "DOUBLE", "categories": "BIGINT"}, records
    )

    def build_value(index: int) -> exp.Expr:
        value: exp.Expr = build_key_column(dataset, index)
        if index in masked:
            code = switch_on_attribute(masked, lambda i: build_cast(build_code_column(i), "BIGINT"))
            value = fill_expression("(categories >> $code) & 1", code=code)
        elif index in dataset.categorical:
            flag_index = fill_expression("categories + $code", code=value)
            value = dataset.tables.engine.dialect.index_array(flags, flag_index)
        return build_cast(value, "DOUBLE")

    # All bit masks share the last arm.
    return switch_on_attribute([i for i in indexes if i not in masked] + masked[:1], build_value)


def sum_by_leaf(dataset: BinnedDataset, rows: exp.Expr) -> dict[int, Sums]:
    """Return the objective's sums of `dataset` for each non-NULL value of `leaf` in `rows`."""
    objective = dataset.objective
    keys = ["leaf", *objective.keys]
    terms = [build_alias(build_sum_or_count(term), name) for name, term in objective.terms.items()]
    groups = build_select([*map(build_column, keys), *terms], rows)
    groups.set("group", exp.Group(expressions=list(map(build_column, keys))))
    query = build_select([build_column("leaf"), *objective.build_cell_sums()], groups)
    query.set("group", exp.Group(expressions=[build_column("leaf")]))
    result = dataset.tables.engine.run(query)
    return dict(sorted((row[0], row[1:]) for row in result if row[0] is not None))


def recount_subtrees(
    dataset: BinnedDataset, root: TrainingNode, subtrees: Sequence[TrainingNode]
) -> None:
    """Set the sums of all nodes in `subtrees` from one scan of every row of `dataset`.

    A split with a branch that no row takes is replaced by its other branch.

    Args:
        dataset: The training rows.
        root: The root of the binary tree.
        subtrees: The roots of disjoint subtrees of that tree.
    """
    nodes = [*subtree.walk_top_down() for subtree in subtrees]
    leaf_ids = {node: index for index, node in enumerate(n for n in nodes if not n.children)}
    leaf_sums = sum_by_leaf(dataset, route_rows(dataset, root, leaf_ids))
    sums = {node: leaf_sums[index] for node, index in leaf_ids.items() if index in leaf_sums}
    for node in reversed(nodes):
        match [child for child in node.children if child in sums]:
            case [left, right]:
                sums[node] = tuple(map(add, sums[left], sums[right], strict=True))
            case [child]:
                sums[node] = sums[child]
                node.split, node.children, node.rivals = child.split, child.children, child.rivals
                node.gain, node.choice_bits = child.gain, child.choice_bits
    for node in (*subtree.walk_top_down() for subtree in subtrees):
        set_sums(dataset.objective, node, sums[node])
        for child in node.children:
            child.parent = node


def set_sums(objective: Objective, node: TrainingNode, sums: Sums) -> None:
    """Give `node` the `sums` of `objective`, and the statistics that follow from them."""
    counted = objective.create_node(sums, node.parent)
    for name in ("sums", "rows", "depth", "counts", "mean", "variance", "smoothed"):
        setattr(node, name, getattr(counted, name))
