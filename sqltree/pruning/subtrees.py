"""The subtree of a fitted tree that has the lowest training loss for a given number of leaves.

The loss is squared error for regression and log loss for classification. Unlike an error count,
log loss separates two leaves that predict the same class at different rates.
"""

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import log
from operator import add

from sqltree.model.tree import Node, Tree

MAX_EXACT_STEPS = 20_000_000
"""The limit on the tree's leaf count times the requested leaf count, for the exact search."""
_GAIN_RESOLUTION = 2**44
"""Gains are integer multiples of the root's loss divided by this, so that ties are exact."""

type _GainTable = list[int]
"""Item j is the highest gain that j added leaves achieve."""


def cut_back(tree: Tree, leaf_count: int) -> Tree:
    """Return the subtree of `tree` with the lowest loss and at most `leaf_count` leaves."""
    return extract_subtree(tree, SubtreeSearch(tree, leaf_count).find_split_nodes(leaf_count))


def extract_subtree(tree: Tree, split_nodes: Collection[int]) -> Tree:
    """Return a renumbered copy of a tree that keeps only some of its splits.

    Args:
        tree: The whole tree.
        split_nodes: The ids of the nodes that stay split. It includes all their ancestors.
    """
    kept = sorted([0, *(child for id_ in split_nodes for child in tree.nodes[id_].children)])
    new_ids = {old_id: new_id for new_id, old_id in enumerate(kept)}

    def copy_node(id_: int) -> Node:
        node = tree.nodes[id_]
        if id_ in split_nodes:
            return replace(node, children=tuple(new_ids[child] for child in node.children))
        return replace(node, split=None, children=(), gain=0.0, rivals=())

    return replace(tree, nodes=tuple(map(copy_node, kept)))


def compute_pruning_path[N](
    gains: Mapping[N, float], get_children: Callable[[N], Sequence[N]]
) -> list[N]:
    """Return the inner nodes in the reverse order of cost-complexity pruning.

    A parent precedes its children, so every prefix of the result is a subtree.

    Args:
        gains: The decrease in cost by the split of each inner node, in depth-first order.
        get_children: Returns the children of a node.
    """
    alphas: dict[N, float] = {}
    heaps: dict[N, list[tuple[float, float, int]]] = {}
    for node in reversed(list(gains)):
        children = get_children(node)
        *smaller_heaps, heap = sorted((heaps.pop(child, []) for child in children), key=len)
        for entry in (*other for other in smaller_heaps):
            heapq.heappush(heap, entry)
        # A split is pruned together with its descendants of higher gain per leaf.
        gain, added = gains[node], len(children) - 1
        while heap and -heap[0][0] >= gain / added:
            _, descendant_gain, descendant_leaves = heapq.heappop(heap)
            gain, added = gain + descendant_gain, added + descendant_leaves
        alphas[node] = gain / added
        heapq.heappush(heap, (-alphas[node], gain, added))
        heaps[node] = heap
    for node in gains:
        for child in filter(alphas.__contains__, get_children(node)):
            alphas[child] = min(alphas[child], alphas[node])
    return sorted(gains, key=lambda node: -alphas[node])


class SubtreeSearch:
    """One search that answers queries for every leaf count up to `max_leaf_count`.

    Small subtrees come from an exact tree knapsack. Larger ones follow the cost-complexity path,
    which is exact at the sizes on that path.

    Args:
        tree: The whole tree.
        max_leaf_count: The largest leaf count that will be requested.
        max_exact_steps: The work limit of the exact search.
    """

    def __init__(
        self, tree: Tree, max_leaf_count: int, max_exact_steps: int = MAX_EXACT_STEPS
    ) -> None:
        self._tree = tree
        self._inner_nodes = [id_ for id_, node in enumerate(tree.nodes) if node.children]
        self._max_exact_leaves = min(max_leaf_count, max_exact_steps // len(tree.leaves))

    def find_split_nodes(self, leaf_count: int) -> set[int]:
        """Return the ids of the split nodes of the best subtree of at most `leaf_count` leaves."""
        if leaf_count >= len(self._tree.leaves):
            return set(self._inner_nodes)
        if leaf_count <= self._max_exact_leaves:
            return self._solve_knapsack(leaf_count)
        return self._follow_pruning_path(leaf_count)

    @cached_property
    def _gains(self) -> dict[int, int]:
        nodes = self._tree.nodes
        class_weights = [sum(costs) for costs in self._tree.metadata.decision_costs]
        losses = [_compute_loss(node, class_weights) for node in nodes]
        unit = (losses[0] or 1) / _GAIN_RESOLUTION
        return {
            id_: round((losses[id_] - sum(losses[child] for child in nodes[id_].children)) / unit)
            # A split that the user specified outranks all others together.
            + (2 * _GAIN_RESOLUTION if nodes[id_].edit else 0)
            for id_ in self._inner_nodes
        }

    def _count_added_leaves(self, id_: int) -> int:
        return len(self._tree.nodes[id_].children) - 1

    @cached_property
    def _gain_tables(self) -> tuple[list[_GainTable], dict[int, list[_GainTable]]]:
        """A table for each node, and for each split a table for its first 0, 1, 2... children."""
        node_tables, prefix_tables = [[0] for _ in self._tree.nodes], {}
        for id_ in reversed(self._inner_nodes):
            added = self._count_added_leaves(id_)
            if (max_length := self._max_exact_leaves - added) > 0:
                prefix_tables[id_] = tables = [[0]]
                for child in self._tree.nodes[id_].children:
                    tables.append(_merge_tables(tables[-1], node_tables[child], max_length))
                gains = [max(self._gains[id_] + gain, 0) for gain in tables[-1]]
                node_tables[id_] = [0] * added + gains
        return node_tables, prefix_tables

    def _solve_knapsack(self, leaf_count: int) -> set[int]:
        node_tables, prefix_tables = self._gain_tables
        split_nodes = set()
        # The first index of the highest gain is the smallest subtree that achieves it.
        stack = [(0, node_tables[0].index(max(node_tables[0][:leaf_count])))]
        while stack:
            id_, budget = stack.pop()
            if not budget:
                continue
            split_nodes.add(id_)
            budget -= self._count_added_leaves(id_)
            for branch, child in reversed(list(enumerate(self._tree.nodes[id_].children))):
                prefix_table, child_table = prefix_tables[id_][branch], node_tables[child]
                _, prefix_budget = max(
                    (prefix_table[allocation] + child_table[budget - allocation], allocation)
                    for allocation in _list_allocations(prefix_table, child_table, budget)
                )
                stack.append((child, budget - prefix_budget))
                budget = prefix_budget
        return split_nodes

    @cached_property
    def _pruning_path(self) -> list[int]:
        return compute_pruning_path(self._gains, lambda id_: self._tree.nodes[id_].children)

    def _follow_pruning_path(self, leaf_count: int) -> set[int]:
        split_nodes: set[int] = set()
        budget = leaf_count - 1
        for id_ in self._pruning_path:
            is_reachable = id_ == 0 or self._tree.parents[id_][0] in split_nodes
            if is_reachable and self._count_added_leaves(id_) <= budget:
                split_nodes.add(id_)
                budget -= self._count_added_leaves(id_)
        return split_nodes


def _compute_loss(node: Node, class_weights: Sequence[float]) -> float:
    if not node.counts:
        return node.rows * node.variance
    counts = [
        count * (class_weights[label] if class_weights else 1)
        for label, count in enumerate(node.counts)
    ]
    total = sum(counts)
    return sum(count * log(total / count) for count in counts if count > 0)


def _list_allocations(first: _GainTable, second: _GainTable, budget: int) -> range:
    """Return the parts of `budget` that `first` can take while `second` takes the remainder."""
    return range(max(budget - len(second) + 1, 0), min(budget + 1, len(first)))


def _merge_tables(first: _GainTable, second: _GainTable, max_length: int) -> _GainTable:
    """Return the max-plus convolution of two tables, truncated to `max_length` items."""
    if len(first) == 1 or len(second) == 1:
        return [left + right for left in first for right in second][:max_length]
    table = []
    for budget in range(min(len(first) + len(second) - 1, max_length)):
        allocations = _list_allocations(first, second, budget)
        start, stop = allocations.start, allocations.stop
        remainders = second[budget - stop + 1 : budget - start + 1]
        table.append(max(map(add, first[start:stop], reversed(remainders), strict=False)))
    return table
