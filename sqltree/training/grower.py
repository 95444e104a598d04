"""SLIQ's breadth-first loop, which every algorithm and engine shares."""

from collections.abc import Callable, Mapping, Sequence

from sqltree.errors import LimitError
from sqltree.limits import MAX_DEPTH
from sqltree.model.training_node import TrainingNode
from sqltree.training.class_list import ClassList
from sqltree.training.dataset import MissingValueRule
from sqltree.training.fractional_rows import create_fractional_children
from sqltree.training.histograms import HistogramBuilder
from sqltree.training.policies import Policies
from sqltree.training.sparse_classes import SparseSplitter
from sqltree.training.splitter import SplitInfo, Splitter

Progress = Callable[[int, int, float], object]
"""Called before each level with its depth, its open leaf count and the finished row fraction."""


class TreeGrower:
    """Grows trees on the rows of `class_list`. Later calls reuse the rendered SQL."""

    def __init__(self, class_list: ClassList, policies: Policies) -> None:
        self._class_list = class_list
        self._dataset = class_list.dataset
        self._stopping = policies.stopping
        self._splitter = (
            SparseSplitter(class_list, policies)
            if SparseSplitter.is_applicable(self._dataset, policies)
            else Splitter(class_list, policies, self._dataset.objective)
        )
        self._histograms = HistogramBuilder(class_list, self._splitter.objective)

    def grow_trees(self, roots: Mapping[int, TrainingNode], progress: Progress) -> None:
        """Split all open leaves of all trees at once, level by level, until none is left.

        Args:
            roots: The result of `ClassList.load_rows`. The nodes are grown in place.
            progress: The callback to report each level to.
        """
        total_weight = sum(root.rows for root in roots.values())
        leaves = self._class_list.open_roots(roots, self._stopping.is_open)
        while leaves:
            depth = max(leaf.depth for leaf in leaves.values())
            progress(depth, len(leaves), 1 - sum(n.rows for n in leaves.values()) / total_weight)
            self._splitter.send_leaves(leaves)
            cell_count = self._histograms.build_histograms()
            for leaf_id, splits in self._splitter.find_best_splits(leaves, cell_count).items():
                self._split_leaf(leaves[leaf_id], splits)
            leaves = self._class_list.apply_splits(leaves, self._stopping.is_open)

    def _split_leaf(self, leaf: TrainingNode, splits: Sequence[SplitInfo]) -> None:
        best, *rivals = splits
        leaf.split, leaf.gain, leaf.choice_bits = best.split, best.gain, best.choice_bits
        leaf.rivals = [(rival.split, rival.gain) for rival in rivals]
        if self._dataset.shapes.missing_values is MissingValueRule.FRACTIONAL:
            leaf.children = create_fractional_children(self._dataset, leaf, best.branch_sums)
        else:
            leaf.children = [self._dataset.objective.create_node(s, leaf) for s in best.branch_sums]
        for child in leaf.children:
            child.sample_fraction = leaf.sample_fraction
        if not self._stopping.accepts_split(leaf, is_admissible=best.is_admissible):
            leaf.make_leaf()
        elif leaf.depth == MAX_DEPTH:
            raise LimitError(
                f"The tree grew past the limit of {MAX_DEPTH} levels. Set max_depth to "
                f"{MAX_DEPTH} or less."
            )
