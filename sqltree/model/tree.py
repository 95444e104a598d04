"""A fitted model and its trees, as immutable data.

Thresholds, categories and class labels are stored as text that casts back exactly to their
column's type, so Python never rounds them. NaN is a missing value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Self

from sqltree.errors import InputError
from sqltree.model.schema import Column, Feature, Metadata


class Fallback(StrEnum):
    """How a split routes a row that matches none of its branches."""

    STAY = "stay"  # The row stops at the node and takes its estimate.
    SPREAD = "spread"  # The row takes every branch, weighted by the child's training rows.


@dataclass(frozen=True)
class RangeSplit:
    """Branch i takes the values above `cuts[i - 1]`, up to and including `cuts[i]`.

    `missing` is the branch that missing values take. It may be one past the last range, which
    is a separate branch. With no cuts and `missing=1`, the split is `IS NULL`.
    """

    feature: int
    cuts: tuple[str, ...]
    missing: int | Fallback


@dataclass(frozen=True)
class CategorySplit:
    """Branch i takes the values in `groups[i]`, and the branch `unseen` takes all other values.

    A branch that only missing values take has an empty group.
    """

    feature: int
    groups: tuple[tuple[str, ...], ...]
    missing: int | Fallback
    unseen: int | Fallback


Split = RangeSplit | CategorySplit


@dataclass(frozen=True)
class Rival:
    """A competitor split: the best split of a node on a feature that was not chosen."""

    split: Split
    gain: float


@dataclass(frozen=True)
class Node:
    """A node and the statistics of its training rows. Row counts are sums of weights."""

    rows: float
    counts: tuple[float, ...]
    """Rows of each class. Empty in a regression tree."""
    estimate: tuple[float, ...]
    """The probability of each class, or the predicted number alone."""
    label: int | None
    """The index of the predicted class, after class weights, costs and the threshold."""
    variance: float = 0.0
    """The target's variance, in a regression tree."""
    split: Split | None = None
    children: tuple[int, ...] = ()
    """A node id for each branch."""
    gain: float = 0.0
    """The decrease in rows times impurity (Gini, entropy in bits, or variance)."""
    rivals: tuple[Rival, ...] = ()
    edit: Literal["forced", "split", "pruned"] | None = None
    """How the user overrode the learner at this node, if at all."""

    @property
    def shares(self) -> tuple[float, ...]:
        """The proportion of each class. Unlike `estimate`, it is never smoothed."""
        return tuple(count / self.rows if self.rows else 0.0 for count in self.counts)


@dataclass(frozen=True, repr=False)
class Tree:
    """The nodes in depth-first order. A node's id is its index, and the root is 0."""

    metadata: Metadata
    nodes: tuple[Node, ...]

    def __repr__(self) -> str:
        return f"<Tree for {self.target.name!r}: {len(self.leaves):,} leaves>"

    @property
    def target(self) -> Column:
        return self.metadata.target

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.metadata.features

    @property
    def cautions(self) -> tuple[str, ...]:
        return self.metadata.cautions

    def replace_metadata(self, **changes: Any) -> Self:
        """Return a copy of the tree whose `Metadata` has the fields in `changes`."""
        return replace(self, metadata=replace(self.metadata, **changes))

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @cached_property
    def leaves(self) -> tuple[int, ...]:
        return tuple(node_id for node_id, node in enumerate(self.nodes) if not node.children)

    @cached_property
    def parents(self) -> dict[int, tuple[int, int]]:
        """For each node but the root, its parent's id and the branch that leads to it."""
        return {
            child: (node_id, branch)
            for node_id, node in enumerate(self.nodes)
            for branch, child in enumerate(node.children)
        }

    @cached_property
    def depths(self) -> tuple[int, ...]:
        depths = [0] * len(self.nodes)
        for node_id, node in enumerate(self.nodes):
            for child in node.children:
                depths[child] = depths[node_id] + 1
        return tuple(depths)

    @cached_property
    def leaves_under(self) -> tuple[int, ...]:
        """The number of leaves in each node's subtree."""
        counts = [1] * len(self.nodes)
        for node_id in reversed(range(len(self.nodes))):
            counts[node_id] = sum(counts[child] for child in self.nodes[node_id].children) or 1
        return tuple(counts)

    def get_subtree_ids(self, node_id: int) -> range:
        """Return the ids of the node `node_id` and of all its descendants."""
        last = node_id
        while self.nodes[last].children:
            last = self.nodes[last].children[-1]
        return range(node_id, last + 1)

    def get_path(self, node_id: int) -> Iterator[tuple[int, int]]:
        """Return the (node id, branch) pairs from the root to the node `node_id`."""
        steps = []
        while node_id in self.parents:
            steps.append(self.parents[node_id])
            node_id = steps[-1][0]
        return reversed(steps)


class Aggregation(StrEnum):
    """How the leaves of a model's trees combine into one prediction."""

    SINGLE = "single"
    """One tree scores each row: the only tree, or the tree of the row's group."""
    MEAN = "mean"
    """A forest: the mean of the leaves' `estimate`."""
    SUM = "sum"
    """Boosting: tree i adds its leaf's `estimate[0]` to score `i % len(initial_scores)`."""


@dataclass(frozen=True, repr=False)
class Model:
    """A fitted model: trees that share `metadata`, and the rule that combines them."""

    metadata: Metadata
    trees: tuple[Tree, ...]
    aggregation: Aggregation = Aggregation.SINGLE
    initial_scores: tuple[float, ...] = ()
    """For `SUM`: one regression value, one log odds of class 1, or one softmax score per class."""
    validation_losses: tuple[float, ...] = ()
    """For boosting with early stopping: the validation loss after each iteration."""
    group_columns: tuple[Column, ...] = ()
    group_keys: tuple[tuple[str | None, ...], ...] = ()
    """`trees[i]` serves `group_keys[i]`. The last tree has no key and serves unseen groups."""

    def __repr__(self) -> str:
        return f"<Model for {self.target.name!r}: {len(self.trees):,} trees>"

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        """Return the model that consists of `tree` alone."""
        return cls(tree.metadata, (tree,))

    @property
    def target(self) -> Column:
        return self.metadata.target

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.metadata.features

    @property
    def is_regression(self) -> bool:
        return not self.classes

    @property
    def is_ensemble(self) -> bool:
        return self.aggregation is not Aggregation.SINGLE

    @property
    def is_grouped(self) -> bool:
        return bool(self.group_columns)

    @property
    def is_single_tree(self) -> bool:
        return not (self.is_ensemble or self.is_grouped)

    def get_single_tree(self, operation: str) -> Tree:
        """Return the only tree, or raise an `InputError` that names `operation`."""
        if self.is_single_tree:
            return self.trees[0]
        structure = "an ensemble of" if self.is_ensemble else "grouped, with"
        raise InputError(
            f"{operation} needs a single tree, but this model is {structure} "
            f"{len(self.trees):,} trees. Use one of `estimators_`."
        )

    def replace_metadata(self, **changes: Any) -> Self:
        """Return a copy in which the model and every tree have the `Metadata` fields `changes`."""
        metadata = replace(self.metadata, **changes)
        trees = tuple(Tree(metadata, tree.nodes) for tree in self.trees)
        return replace(self, metadata=metadata, trees=trees)
