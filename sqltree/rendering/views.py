"""Choose the nodes to display and their labels, for text, SVG, DOT and HTML alike."""

import heapq
import math
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from sqltree.errors import InputError
from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Model, Node, Tree
from sqltree.rendering.formatting import format_percent
from sqltree.rendering.phrases import (
    format_branch,
    format_class_names,
    format_largest_classes,
    format_prediction,
    format_rows,
    format_target_value,
)

# The first colors remain distinguishable with color vision deficiency.
COLORS = ("#3b76b4", "#e8892b", "#2f9e83", "#b8508c", "#7a66c2", "#c9a800", "#c8473c", "#6bb7dd")
BLUE, ORANGE = COLORS[:2]
_BLUE_SHADES = (BLUE, "#86aed6", "#bcd3ea")
_TOOLTIP_LIST_WIDTH = 2000
EDIT_LABELS = {"forced": "forced split", "split": "manual split", "pruned": "pruned"}


def validate_limit(name: str, value: int | None, minimum: int) -> int:
    """Return the parameter `value`, or no limit for None. An error names `name` and `minimum`."""
    if value is None:
        return sys.maxsize
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def select_expanded_nodes(
    tree: Tree, *, max_depth: int | None = None, max_leaves: int | None = None
) -> frozenset[int]:
    """Return the ids of the nodes whose children are displayed.

    Edited nodes are revealed first, then the splits with the largest gain. The root is expanded
    even if it has more than `max_leaves` children.

    Args:
        tree: The tree to fold.
        max_depth: The depth of the deepest displayed node.
        max_leaves: The maximum number of displayed leaves and folded nodes.
    """
    max_depth = validate_limit("max_depth", max_depth, 0)
    max_leaves = validate_limit("max_leaves", max_leaves, 2)
    # A weak split inherits the priority of its best descendant, which is invisible without it.
    priorities = [0.0] * len(tree.nodes)
    for node_id in reversed(range(len(tree.nodes))):
        node = tree.nodes[node_id]
        inherited = (priorities[child] for child in node.children)
        priorities[node_id] = math.inf if node.edit else max([node.gain, *inherited])
    expanded, leaf_count, queue = set(), 1, [(0.0, 0, 0)]
    while queue:
        _, depth, node_id = heapq.heappop(queue)
        children = tree.nodes[node_id].children
        new_count = leaf_count + len(children) - 1
        if children and depth < max_depth and (new_count <= max_leaves or node_id == 0):
            expanded.add(node_id)
            leaf_count = new_count
            for child in children:
                heapq.heappush(queue, (-priorities[child], depth + 1, child))
    return frozenset(expanded)


def get_displayed_class(model: Model) -> int | None:
    """Return the positive class of `model`, or None if its nodes hold scores and not counts."""
    return get_positive_class(model) if model.trees[-1].nodes[0].counts else None


@dataclass(frozen=True)
class BarSegment:
    """A colored part of a bar that spans 0 to 1."""

    start: float
    length: float
    color: str


@dataclass(frozen=True)
class NodeView:
    """The labels of one displayed node."""

    id: int
    condition: str
    headline: str
    """The positive class's rate if there is one, else the prediction."""
    detail: str
    """The prediction after a rate, else the predicted class's share or the standard deviation."""
    other_classes: str
    """The next largest classes, if there are more classes than colors."""
    size: str
    edit: str
    color: str
    bar: list[BarSegment]
    tooltip: str
    children: tuple[int, ...]
    """The ids of the displayed children."""
    folded: str
    """The number of hidden leaves under the node. Empty if there are none."""


@dataclass(frozen=True)
class TreeView:
    """The displayed nodes of `tree`: the root and the children of `expanded`."""

    tree: Tree
    expanded: frozenset[int]
    positive: int | None

    @cached_property
    def nodes(self) -> dict[int, NodeView]:
        """The node views by id, in depth-first order."""
        node_ids = [0, *[*self.tree.nodes[parent].children for parent in self.expanded]]
        return {node_id: self._build_node_view(node_id) for node_id in sorted(node_ids)}

    @cached_property
    def legend(self) -> list[tuple[str, str]]:
        """Each class name and its color. Empty if colors do not represent classes."""
        if self._shows_values or len(self._class_names) > len(COLORS):
            return []
        return list(zip(self._class_names, COLORS, strict=False))

    @property
    def bar_note(self) -> str:
        """A sentence that explains the bars, unless `legend` does."""
        if not self._shows_values:
            return "" if self.legend else "Bars show each node's three largest classes."
        if self.positive is None:
            low, high = (format_target_value(self.tree, bound) for bound in self._value_range)
            return f"Bars show the mean, from {low} to {high}. Orange is above average."
        return (
            f"Bars show the rate of {self._class_names[self.positive]}, from 0% to "
            f"{format_percent(self._value_range[1])}. Orange is above average, and → marks the "
            "prediction."
        )

    @property
    def _shows_values(self) -> bool:
        return self.positive is not None or not self.tree.nodes[0].counts

    @cached_property
    def _class_names(self) -> list[str]:
        return format_class_names(self.tree)

    @cached_property
    def _value_range(self) -> tuple[float, float]:
        values = [self._get_value(node) for node in self.tree.nodes]
        low, high = min(values), max(values)
        # A mean's bar starts at zero unless all bars would then have a similar length.
        return (0.0 if self.positive is not None or 0 < low < high / 2 else low), high

    def _get_value(self, node: Node) -> float:
        return node.estimate[0] if self.positive is None else node.shares[self.positive]

    def _build_node_view(self, node_id: int) -> NodeView:
        tree, node, names = self.tree, self.tree.nodes[node_id], self._class_names
        headline, other_classes = format_prediction(tree, node), []
        distribution = ", ".join(format_largest_classes(names, node, len(COLORS)))
        if node.label is None:
            detail = f"std dev {format_target_value(tree, node.variance**0.5)}"
            detail = distribution = detail if tree.nodes[0].variance else ""
        elif self.positive is not None:
            detail = f"→ {headline}"
            headline = f"{names[self.positive]} {format_percent(node.shares[self.positive])}"
        else:
            detail = format_percent(node.shares[node.label], 0)
            if not self.legend:
                other_classes = format_largest_classes(names, node, 2, node.label)
        bar = self._build_bar(node)
        is_folded = node.children and node_id not in self.expanded
        share = format_percent(node.rows / tree.nodes[0].rows, 0)
        full_condition = format_branch(tree, node_id, _TOOLTIP_LIST_WIDTH)
        return NodeView(
            id=node_id,
            condition=format_branch(tree, node_id),
            headline=headline,
            detail=detail,
            other_classes=", ".join(other_classes),
            size=f"{format_rows(tree.metadata, node.rows)} · {share}",
            edit=EDIT_LABELS[node.edit] if node.edit else "",
            color=COLORS[node.label or 0] if self.legend else bar[0].color,
            bar=[segment for segment in bar if segment.length],
            tooltip=f"Node {node_id}: {full_condition}\n{distribution}",
            children=() if is_folded else node.children,
            folded=f"+{tree.leaves_under[node_id]:,} leaves" if is_folded else "",
        )

    def _build_bar(self, node: Node) -> list[BarSegment]:
        if self._shows_values:
            value, (low, high) = self._get_value(node), self._value_range
            color = ORANGE if value > self._get_value(self.tree.nodes[0]) else BLUE
            return [BarSegment(0.0, (value - low) / (high - low) if high > low else 0.0, color)]
        shares = node.shares if self.legend else sorted(node.shares, reverse=True)
        colors = COLORS if self.legend else _BLUE_SHADES
        return list(map(BarSegment, accumulate(shares, initial=0.0), shares, colors, strict=False))
