"""Tree algorithms as combinations of split shapes, criterion, selector, stopping and pruning.

SLIQ with its default pruning is in `mdl.py`, and C4.5 in `c45/algorithm.py`.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self

from sqltree.model.training_node import TrainingNode
from sqltree.pruning.error_based import prune_by_paper_strategy
from sqltree.training.class_weights import compute_class_weights
from sqltree.training.criteria import Criterion, Entropy, Gini, Variance
from sqltree.training.dataset import BinnedDataset, MissingValueRule, SplitShapes
from sqltree.training.plan import Settings
from sqltree.training.policies import Policies, SplitSelector, StoppingRule

Estimates = dict[TrainingNode, tuple[float, ...]]
"""Each node's class probabilities, or its predicted number alone."""
type TreeStep = Callable[[BinnedDataset, TrainingNode], object]
"""A step that scans a dataset to adjust the tree under a root."""
type StepRunner = Callable[[TreeStep, Sequence[Algorithm]], None]
"""Applies a step to the trees of several algorithms, possibly in one scan."""


class Algorithm:
    """The rules for growing and pruning the tree under `root`. The defaults never prune."""

    shapes: ClassVar[SplitShapes] = SplitShapes()
    criterion_type: ClassVar[type[Criterion]]
    is_regression: ClassVar[bool] = False

    def __init__(self, dataset: BinnedDataset, settings: Settings, root: TrainingNode) -> None:
        self.dataset = dataset
        self.settings = settings
        self.root = root
        self.class_weights = compute_class_weights(settings, dataset.objective.labels, root.counts)
        self.criterion = self.criterion_type(dataset.objective, self.class_weights)
        minimum = settings.min_samples_leaf
        self.min_leaf_rows = minimum * root.rows if minimum < 1 else minimum

    @classmethod
    def prepare_dataset(cls, dataset: BinnedDataset) -> BinnedDataset:
        """Return the view of `dataset` to grow on. `finish_tree` must follow pruning."""
        return dataset

    def create_policies(self) -> Policies:
        """Return the parts that the level loop uses."""
        return Policies(self.create_selector(), self.create_stopping_rule())

    def create_selector(self) -> SplitSelector:
        """Return the builder of the SQL that selects splits."""
        return SplitSelector(self.criterion, self.min_leaf_rows)

    def create_stopping_rule(self) -> StoppingRule:
        """Return the rule that decides which nodes are split."""
        return StoppingRule(self.settings.max_depth, self.min_leaf_rows)

    def prune_tree(self) -> None:
        """Prune the grown tree in place."""

    def finish_tree(self) -> None:
        """Adjust the pruned tree by further scans. All rows of the dataset belong to this tree."""
        self.finish_trees([self], run_separately)

    @classmethod
    def finish_trees(cls, algorithms: Sequence[Self], run_step: StepRunner) -> None:
        """Finish the trees of `algorithms`, which share their policies, through `run_step`."""

    def compute_estimates(self) -> Estimates:
        """Return the prediction of each node of the pruned tree."""
        return {
            node: tuple(count / node.rows for count in node.counts) or (node.mean,)
            for node in self.root.walk_top_down()
        }


def run_separately(step: TreeStep, algorithms: Sequence[Algorithm]) -> None:
    """Apply `step` to the tree of each of `algorithms`, on its own dataset."""
    for algorithm in algorithms:
        step(algorithm.dataset, algorithm.root)


class Sliq(Algorithm):
    """SLIQ as published: binary splits by Gini, with one of the paper's prunings or none."""

    criterion_type: ClassVar[type[Criterion]] = Gini

    def prune_tree(self) -> None:
        if self.settings.pruning:
            prune_by_paper_strategy(self.root, self.settings.pruning, self.class_weights.costs)

    def compute_estimates(self) -> Estimates:
        if not self.settings.pruning:
            return super().compute_estimates()
        return {
            node: (node.parent if node.parent and node.uses_parent_prediction else node).smoothed
            for node in self.root.walk_top_down()
        }


class SliqRegression(Algorithm):
    """Binary splits by variance."""

    criterion_type = Variance
    is_regression = True


class Id3(Algorithm):
    """Information gain, with a branch for each value and for missing values."""

    shapes = SplitShapes(
        multiway=True, thresholds=False, missing_values=MissingValueRule.OWN_BRANCH
    )
    criterion_type = Entropy
