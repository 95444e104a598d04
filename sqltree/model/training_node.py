"""The mutable tree that training grows and prunes. Its splits refer to bin codes, not to values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sqltree.model.tree import Fallback

Sums = tuple[float, ...]
"""The objective's sums over some rows: a weight per class, or the sums of 1, y and y squared."""


@dataclass(frozen=True, slots=True)
class ThresholdSplit:
    """`attribute <= threshold`. The threshold is `value`, or the upper bound of bin `code`."""

    attribute: int
    code: int
    value: float | None
    missing: int | Fallback
    only_missing: bool = False
    """Whether every known value goes left, so that the split tests `IS NULL`."""
    right_key: float | None = None
    """The lowest key that goes right. If it is set, decoding places the threshold in the gap."""


@dataclass(frozen=True, slots=True)
class CategoricalSplit:
    """A group of codes for each branch. A group may include `MISSING_CODE`."""

    attribute: int
    groups: tuple[tuple[int, ...], ...]
    missing: int | Fallback
    unseen: int | Fallback


BinnedSplit = ThresholdSplit | CategoricalSplit


@dataclass(eq=False, slots=True)
class TrainingNode:
    """A node and the sums of the training rows that reach it."""

    sums: Sums
    rows: float
    """The total sample weight."""
    parent: TrainingNode | None = None
    depth: int = 0
    counts: tuple[float, ...] = ()
    mean: float = 0.0
    variance: float = 0.0
    split: BinnedSplit | None = None
    children: list[TrainingNode] = field(default_factory=list)
    gain: float = 0.0
    choice_bits: float = 0.0
    """log2 of the number of thresholds or subsets from which `split` was selected."""
    fractional_weight: float = 0.0
    """The weight that `split` divides among its branches because the value is missing."""
    rivals: list[tuple[BinnedSplit, float]] = field(default_factory=list)
    smoothed: tuple[float, ...] = ()
    """The class proportions, with a prior of one row at the parent's proportions."""
    uses_parent_prediction: bool = False
    sample_fraction: float = 1.0
    """The evidence per unit of `rows`. It is below 1 while the sums are estimated from a sample."""
    edit: Literal["forced", "split"] | None = None
    """Set if the user specified `split`, which is then never pruned or moved."""
    rejected_split_count: int = 0
    """How many consecutive splits above this node did not reduce the description length."""

    def make_leaf(self) -> None:
        """Remove the node's split and its subtree."""
        self.split, self.children, self.rivals = None, [], []
        self.gain = self.fractional_weight = 0.0

    def walk_top_down(self) -> Iterator[TrainingNode]:
        """Yield the subtree's nodes in depth-first order."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))

    def walk_bottom_up(self) -> Iterator[TrainingNode]:
        """Yield the subtree's nodes, children before their parents."""
        return reversed(list(self.walk_top_down()))
