"""Counts the candidates of subtree raising: a node's rows, sent through its heaviest child.

The rows that are already in that child's subtree stay in their partitions, and only the others are
routed. Below a split with fractional rows, whose fractions change, all rows are routed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import add
from typing import cast

from sqltree.model.training_node import BinnedSplit, Sums, ThresholdSplit, TrainingNode
from sqltree.pruning.error_based import ErrorBasedPruner, find_heaviest_child
from sqltree.queries.template import MISSING_CODE
from sqltree.training.c45.router import RowRouter
from sqltree.training.criteria import Criterion
from sqltree.training.dataset import BinnedDataset
from sqltree.training.fractional_rows import create_fractional_children
from sqltree.training.routing import list_outcomes


@dataclass(eq=False)
class _Candidate:
    node: TrainingNode
    subtree: TrainingNode | None
    """None if it cannot be counted, because the rows of a branch were too light to keep."""
    pending_count: int = 0
    partition_ids: dict[TrainingNode, list[int]] = field(default_factory=dict)
    """The partitions at each of its new leaves."""
    new_partition_ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _PendingSplit:
    """A split that the routed rows of a candidate have reached."""

    candidate: _Candidate
    original: TrainingNode
    copy: TrainingNode
    reuses_rows: bool
    """Whether the rows under `original` stay in their partitions."""


@dataclass
class SubtreeRaisingEvaluator:
    """Evaluates the candidates that a pruner requests. All of them share the same statements."""

    dataset: BinnedDataset
    criterion: Criterion
    router: RowRouter
    partition_ids: dict[TrainingNode, list[int]]
    _pending: dict[int, _PendingSplit] = field(default_factory=dict)

    def finish_pruning(self, pruner: ErrorBasedPruner, waiting: list[TrainingNode]) -> None:
        """Resume `pruner` until it is done. `waiting` holds the nodes that need a candidate."""
        pruner.on_merge = self._merge_partitions
        while waiting or self._pending:
            while waiting:
                self._start_candidate(waiting.pop())
            for candidate in self._advance_candidates():
                node, subtree = candidate.node, candidate.subtree
                if subtree and pruner.should_raise(node, subtree):
                    previous = set(self._list_partitions([node]))
                    self.partition_ids |= candidate.partition_ids
                    self.router.drop_partitions(previous - set(self._list_partitions([subtree])))
                    waiting += pruner.resume_pruning(node, subtree)
                else:
                    self.router.drop_partitions(candidate.new_partition_ids)
                    waiting += pruner.resume_pruning(node, None)

    def _start_candidate(self, node: TrainingNode) -> None:
        heaviest = find_heaviest_child(node)
        copy = self.dataset.objective.create_node(node.sums, None)
        id_ = self._add_pending(_Candidate(node, copy), heaviest, copy, reuses_rows=True)
        others = (child for child in node.children if child is not heaviest)
        self.router.reactivate_rows(self._list_partitions(others), id_)

    def _advance_candidates(self) -> list[_Candidate]:
        """Move every candidate one level down, and return those that are complete."""
        pending, self._pending = self._pending, {}
        self.router.advance_rows()
        splits = {id_: cast(BinnedSplit, each.original.split) for id_, each in pending.items()}
        counts: dict[int, dict[int, list[float]]] = defaultdict(dict)
        class_count = self.dataset.objective.sum_count
        for id_, outcome, label, weight, _ in self.router.count_outcomes(splits):
            if outcome != MISSING_CODE:
                counts[id_].setdefault(outcome, [0.0] * class_count)[label] = weight
        complete = []
        for id_, each in pending.items():
            self._split_copy(id_, each, counts[id_])
            each.candidate.pending_count -= 1
            if not each.candidate.pending_count:
                complete.append(each.candidate)
        return complete

    def _merge_partitions(self, node: TrainingNode) -> None:
        self.partition_ids[node] = list(self._list_partitions([node]))

    def _list_partitions(self, roots: Iterable[TrainingNode]) -> Iterator[int]:
        for node in (*root.walk_top_down() for root in roots):
            if not node.children:
                yield from self.partition_ids[node]

    def _add_pending(
        self, candidate: _Candidate, original: TrainingNode, copy: TrainingNode, reuses_rows: bool
    ) -> int:
        id_ = self.router.allocate_id(is_partition=False)
        if reuses_rows and original.fractional_weight:
            self.router.reactivate_rows(self._list_partitions([original]), id_)
            reuses_rows = False
        self._pending[id_] = _PendingSplit(candidate, original, copy, reuses_rows)
        candidate.pending_count += 1
        return id_

    def _split_copy(
        self, id_: int, pending: _PendingSplit, routed: Mapping[int, list[float]]
    ) -> None:
        """Give the copy its children from the `routed` counts by outcome, and route to them."""
        copy = pending.copy
        copy.split, originals = _add_categories(pending.original, routed)
        outcomes = [outcome for outcome, _ in list_outcomes(copy.split)]
        zeros = [0.0] * len(copy.counts)
        branch_sums: list[Sums] = []
        for outcome, original in zip(outcomes, originals, strict=True):
            reused = original.counts if original and pending.reuses_rows else zeros
            branch_sums.append(tuple(map(add, reused, routed.get(outcome, zeros), strict=True)))
        if not all(map(any, branch_sums)):
            pending.candidate.subtree = None
            return
        copy.children = create_fractional_children(self.dataset, copy, branch_sums)
        copy.gain = self._compute_gain(branch_sums)

        child_ids: list[int | None] = []
        for branch, (outcome, original) in enumerate(zip(outcomes, originals, strict=True)):
            is_unchanged = outcome not in routed and not copy.fractional_weight
            if original and pending.reuses_rows and is_unchanged:
                copy.children[branch] = original
                child_ids.append(None)
            else:
                child_ids.append(self._enter_child(pending, original, copy.children[branch]))
        self.router.routing.add_branches(id_, copy, child_ids)

    def _enter_child(
        self, pending: _PendingSplit, original: TrainingNode | None, copy: TrainingNode
    ) -> int:
        candidate = pending.candidate
        if original and original.children:
            return self._add_pending(candidate, original, copy, pending.reuses_rows)
        id_ = self.router.allocate_id(is_partition=True)
        reused = self.partition_ids[original] if original and pending.reuses_rows else []
        candidate.partition_ids[copy] = [*reused, id_]
        candidate.new_partition_ids.append(id_)
        return id_

    def _compute_gain(self, branch_sums: list[Sums]) -> float:
        known = [sum(counts) for counts in zip(*branch_sums, strict=True)]
        nodes = (self.dataset.objective.create_node(sums, None) for sums in (known, *branch_sums))
        before, *after = map(self.criterion.compute_impurity, nodes)
        return max(before - sum(after), 0.0)


def _add_categories(
    node: TrainingNode, outcomes: Iterable[int]
) -> tuple[BinnedSplit, list[TrainingNode | None]]:
    """Return the node's split and children, with a childless branch for each new category."""
    split = cast(BinnedSplit, node.split)
    if isinstance(split, ThresholdSplit):
        return split, list(node.children)
    children = dict(zip(split.groups, node.children, strict=True))
    groups = sorted({*children, *((outcome,) for outcome in outcomes)})
    return replace(split, groups=tuple(groups)), [children.get(group) for group in groups]
