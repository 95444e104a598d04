"""Pruning by misclassification counts: C4.5's method and the three strategies of the SLIQ paper."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from math import log, log2, sqrt
from statistics import NormalDist

from sqltree.model.labels import CostMatrix
from sqltree.model.training_node import CategoricalSplit, TrainingNode

type ErrorFunction = Callable[[TrainingNode], float]
"""Returns the weighted errors that a node makes as a leaf."""

PAPER_STRATEGIES = ("full", "partial", "hybrid")

_MIN_ERROR_REDUCTION = 1e-3
_WEIGHT_TOLERANCE = 1e-6
_ERROR_MARGIN = 0.1 + _WEIGHT_TOLERANCE
"""C4.5 prefers the smaller tree unless its estimated errors are higher by more than this."""


def prune_by_paper_strategy(root: TrainingNode, strategy: str, costs: CostMatrix) -> None:
    """Prune a binary tree in place by a strategy of the SLIQ paper.

    Args:
        root: The root of the grown tree.
        strategy: One of `PAPER_STRATEGIES`.
        costs: The misclassification costs, which are the description length of the data.
    """
    use_counts = Counter(
        node.split.attribute
        for node in root.walk_top_down()
        if isinstance(node.split, CategoricalSplit)
    )
    split_costs = {attribute: log(count) for attribute, count in use_counts.items()}
    if strategy == "partial":
        _run_paper_pass(root, costs, split_costs, node_cost=2, drop_both=True, drop_one=True)
        return
    _run_paper_pass(root, costs, split_costs, node_cost=1, drop_both=True, drop_one=False)
    if strategy == "hybrid":
        _run_paper_pass(root, costs, split_costs, node_cost=log2(3), drop_both=False, drop_one=True)


def _run_paper_pass(
    root: TrainingNode,
    costs: CostMatrix,
    split_costs: dict[int, float],
    *,
    node_cost: float,
    drop_both: bool,
    drop_one: bool,
) -> None:
    subtree_costs: dict[TrainingNode, float] = {}
    for node in root.walk_bottom_up():
        label = costs.choose_label(node.counts)
        subtree_costs[node] = leaf_cost = node_cost + costs.compute_cost(node.counts, label)
        if node.split is None:
            continue
        left, right = node.children
        split_cost = node_cost + split_costs.get(node.split.attribute, 1)
        # An option is a cost and the children that it drops. Smaller trees come first and win ties.
        options = [(leaf_cost, [left, right])] if drop_both else []
        if drop_one:
            options += [
                (
                    split_cost + subtree_costs[kept] + costs.compute_cost(dropped.counts, label),
                    [dropped],
                )
                for kept, dropped in ((left, right), (right, left))
            ]
        if node.edit:
            options = []
        options.append((split_cost + subtree_costs[left] + subtree_costs[right], []))
        subtree_costs[node], dropped_children = min(options, key=lambda option: option[0])
        for child in dropped_children:
            child.make_leaf()
            child.uses_parent_prediction = True
        if len(dropped_children) == 2:
            node.make_leaf()


def compute_extra_errors(row_count: float, error_count: float, confidence: float) -> float:
    """Return the upper confidence limit of a leaf's errors, minus its training errors.

    Args:
        row_count: The weight of the leaf's training rows.
        error_count: The weight of the misclassified ones.
        confidence: C4.5's confidence factor.
    """
    if error_count < 1:
        # The normal approximation fails here, so interpolate from the exact limit for 0 errors.
        at_zero = row_count * (1 - confidence ** (1 / row_count))
        at_one = compute_extra_errors(row_count, 1, confidence)
        return float(at_zero + error_count * (at_one - at_zero))
    if error_count + 0.5 >= row_count:
        return max(row_count - error_count, 0)
    z, rate = _compute_z_score(confidence), (error_count + 0.5) / row_count
    margin = z * sqrt(rate * (1 - rate) / row_count + z**2 / (4 * row_count**2))
    upper_limit = row_count * (rate + z**2 / (2 * row_count) + margin) / (1 + z**2 / row_count)
    return upper_limit - error_count


@cache
def _compute_z_score(confidence: float) -> float:
    return -NormalDist().inv_cdf(confidence)


def collapse_subtrees(root: TrainingNode, count_errors: ErrorFunction) -> None:
    """Replace each subtree that does not reduce the training errors by a leaf.

    Args:
        root: The root of the grown tree.
        count_errors: Returns a node's training errors as a leaf.
    """
    errors: dict[TrainingNode, float] = {}
    for node in root.walk_bottom_up():
        leaf_errors = count_errors(node)
        errors[node] = sum(map(errors.pop, node.children)) if node.children else leaf_errors
        if errors[node] >= leaf_errors - _MIN_ERROR_REDUCTION:
            node.make_leaf()


def find_heaviest_child(node: TrainingNode) -> TrainingNode:
    """Return the child of `node` with the most rows. The last one wins a tie, as in J48."""
    min_rows = max(child.rows for child in node.children) - _WEIGHT_TOLERANCE
    return next(child for child in reversed(node.children) if child.rows >= min_rows)


@dataclass
class ErrorBasedPruner:
    """C4.5's bottom-up pruning, which suspends at each node that needs the training rows.

    Subtree raising compares a node with a candidate: the subtree of its heaviest child, recounted
    with all the node's rows. The caller computes the candidates of the pending nodes, in any order.

    Args:
        estimate_errors: Returns a node's estimated errors as a leaf.
        subtree_raising: Whether to consider subtree raising.
        on_merge: Called with each subtree before it is replaced by a leaf.
    """

    estimate_errors: ErrorFunction
    subtree_raising: bool
    on_merge: Callable[[TrainingNode], object] = lambda node: None
    _pruned_errors: dict[TrainingNode, float] = field(default_factory=dict, init=False)
    _unpruned_child_counts: dict[TrainingNode, int] = field(default_factory=dict, init=False)

    def prune_subtree(self, root: TrainingNode) -> list[TrainingNode]:
        """Start pruning below `root`, and return the nodes that now need a candidate."""
        nodes = [node for node in self._walk_to_pruned(root) if node not in self._pruned_errors]
        for node in nodes:
            self._unpruned_child_counts[node] = sum(
                child not in self._pruned_errors for child in node.children
            )
        ready = [node for node in nodes if not self._unpruned_child_counts[node]]
        return [pending for node in ready for pending in self._prune_upward(node)]

    def should_raise(self, node: TrainingNode, candidate: TrainingNode) -> bool:
        """Return whether `candidate` is preferred to both a leaf and the subtree at `node`."""
        pruned_errors = self._pruned_errors
        raised_errors = sum(
            pruned_errors[each] if each in pruned_errors else self.estimate_errors(each)
            for each in self._walk_to_pruned(candidate)
            if each in pruned_errors or not each.children
        )
        subtree_errors = self._sum_child_errors(node)
        return (
            raised_errors <= subtree_errors + _ERROR_MARGIN
            and self.estimate_errors(node) > min(raised_errors, subtree_errors) + _ERROR_MARGIN
        )

    def resume_pruning(self, node: TrainingNode, raised: TrainingNode | None) -> list[TrainingNode]:
        """Continue from a pending node, and return the nodes that now need a candidate.

        Args:
            node: The pending node.
            raised: Its candidate if `should_raise` accepted it, or else None. It may reuse pruned
                subtrees whose rows did not change, which are not pruned again.
        """
        if raised is None:
            return self._prune_upward(node, raising_rejected=True)
        node.split, node.children, node.rivals = raised.split, raised.children, []
        node.gain, node.fractional_weight = raised.gain, raised.fractional_weight
        for parent in node.walk_top_down():
            for child in parent.children:
                child.parent, child.depth = parent, parent.depth + 1
        return self.prune_subtree(node)

    def _prune_upward(
        self, node: TrainingNode, *, raising_rejected: bool = False
    ) -> list[TrainingNode]:
        """Finish `node`, whose children are pruned, and each ancestor that waited only for it."""
        while raising_rejected or not self._needs_candidate(node):
            self._keep_or_merge(node)
            if node.parent is None:
                return []
            node, raising_rejected = node.parent, False
            self._unpruned_child_counts[node] -= 1
            if self._unpruned_child_counts[node]:
                return []
        return [node]

    def _needs_candidate(self, node: TrainingNode) -> bool:
        # Raising a leaf equals making the node a leaf, which needs no rows.
        return bool(self.subtree_raising and node.children and find_heaviest_child(node).children)

    def _keep_or_merge(self, node: TrainingNode) -> None:
        errors = self.estimate_errors(node)
        if node.children:
            if errors <= (subtree_errors := self._sum_child_errors(node)) + _ERROR_MARGIN:
                self.on_merge(node)
                node.make_leaf()
            else:
                errors = subtree_errors
        self._pruned_errors[node] = errors

    def _sum_child_errors(self, node: TrainingNode) -> float:
        return sum(self._pruned_errors[child] for child in node.children)

    def _walk_to_pruned(self, root: TrainingNode) -> Iterator[TrainingNode]:
        """Yield the nodes below `root`, without descending into fully pruned subtrees."""
        stack = [root]
        while stack:
            node = stack.pop()
            yield node
            if node not in self._pruned_errors:
                stack.extend(node.children)
