"""Print a model: one line per node of a tree, or a summary of an ensemble."""

from collections.abc import Iterator
from dataclasses import dataclass

from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Aggregation, Model, Node, Tree
from sqltree.rendering.formatting import (
    format_amount,
    format_count,
    format_name,
    format_number,
    format_percent,
)
from sqltree.rendering.phrases import (
    LIST_WIDTH,
    build_data_notes,
    build_decision_notes,
    build_routing_notes,
    format_branch,
    format_cautions,
    format_class_names,
    format_group_conditions,
    format_largest_classes,
    format_prediction,
    format_summary,
    format_target_value,
    format_title,
    join_conditions,
)
from sqltree.rendering.terminal import render_table
from sqltree.rendering.views import EDIT_LABELS, get_displayed_class, select_expanded_nodes
lazy from sqltree.model.importances import rank_importances
lazy from sqltree.rendering.pictures import render_svg

_DEFAULT_MAX_LEAVES = 40
_DEFAULT_MAX_GROUPS = 10
_MIN_LEAVES_PER_GROUP = 8
_DEFAULT_MAX_IMPORTANCES = 15
_MAX_CLASS_COLUMNS = 5
_LARGEST_CLASS_COUNT = 3
_MAX_PADDED_WIDTH = 100
_RARE_CLASS_RATIO = 0.4
"""A class is rare if its share is below this multiple of a uniform share."""
_FULL_OPTION = "to_text(full=True) or sqltree show --full"


class PrintableTree(Tree):
    """The type of `tree_`: a tree that prints as text and displays as SVG in a notebook."""

    def __str__(self) -> str:
        return render_text(Model.from_tree(self))

    def _repr_svg_(self) -> str:
        return render_svg(Model.from_tree(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree):
            return NotImplemented
        return (self.metadata, self.nodes) == (other.metadata, other.nodes)

    __hash__ = Tree.__hash__


def render_text(
    model: Model, *, max_depth: int | None = None, max_leaves: int | None = None, full: bool = False
) -> str:
    """Render a tree, the trees of a grouped model, or the summary of an ensemble.

    Args:
        model: The model to print.
        max_depth: The depth below which nodes are folded.
        max_leaves: The number of leaves to which each tree is folded. With neither limit and
            without `full`, the default is 40.
        full: Whether to list every group, category, class and importance.
    """
    if model.is_ensemble:
        if max_depth is not None or max_leaves is not None:
            model.get_single_tree("Folding with max_depth or max_leaves")
        sections, notes = _render_ensemble(model, full)
    else:
        sections, notes = _render_trees(model, max_depth, max_leaves, full)
    metadata = model.metadata
    notes += build_decision_notes(metadata)
    notes += build_data_notes(metadata, None if full else LIST_WIDTH)
    notes += _build_hints(model) + format_cautions(metadata)
    title = f"{format_title(model)}: {format_summary(model)}"
    return "\n\n".join([title, *sections, "\n".join(notes)])


def render_importances(model: Model, limit: int | None = None) -> str:
    """Render the importances of `model` as a table of at most `limit` features and a remainder."""
    ranked = list_importances(model, limit)
    return render_table(
        ["feature", "importance"], [(name, format_percent(share)) for name, share in ranked]
    )


def list_importances(model: Model, limit: int | None) -> list[tuple[str, float]]:
    """Return formatted feature names with their importances, summing those beyond `limit`."""
    ranked = [(format_name(name), share) for name, share in rank_importances(model)]
    if limit is None or len(ranked) <= limit + 1:
        return ranked
    remainder = [share for _, share in ranked[limit:]]
    return [*ranked[:limit], (format_count(len(remainder), "other column"), sum(remainder))]


def _render_ensemble(model: Model, full: bool) -> tuple[list[str], list[str]]:
    if model.aggregation is Aggregation.MEAN:
        notes = ["The prediction is the mean over the trees."]
    else:
        iterations = format_count(len(model.trees) // len(model.initial_scores), "iteration")
        notes = [f"The score is a sum over {iterations} of boosting."]
    if losses := model.validation_losses:
        notes.append(
            f"Validation loss: {format_number(losses[0])} after iteration 1, and "
            f"{format_number(min(losses))} at its minimum, after iteration "
            f"{losses.index(min(losses)) + 1:,}."
        )
    notes += _describe_positive_class(model, get_positive_class(model))
    return [render_importances(model, None if full else _DEFAULT_MAX_IMPORTANCES)], notes


def _render_trees(
    model: Model, max_depth: int | None, max_leaves: int | None, full: bool
) -> tuple[list[str], list[str]]:
    tree_indexes = select_largest_trees(model, None if full else _DEFAULT_MAX_GROUPS)
    if max_depth is None and max_leaves is None and not full:
        max_leaves = max(_DEFAULT_MAX_LEAVES // len(tree_indexes), _MIN_LEAVES_PER_GROUP)
    positive = get_displayed_class(model)
    sections, hidden_count = [], 0
    for tree_index in tree_indexes:
        tree = model.trees[tree_index]
        expanded = select_expanded_nodes(tree, max_depth=max_depth, max_leaves=max_leaves)
        hidden_count += sum(tree.parents[leaf][0] not in expanded for leaf in tree.leaves if leaf)
        table = _NodeTable(tree, expanded, positive, full).render()
        if conditions := format_group_conditions(model, tree_index):
            table = f"{join_conditions(conditions)}: {format_summary(tree)}\n{table}"
        sections.append(table)
    key = ["* marks a leaf" + (", and +N a node with N leaves under it." if hidden_count else ".")]
    key += _describe_positive_class(model, positive)
    if len(model.classes) > _MAX_CLASS_COLUMNS and not full:
        key.append(f"There are {len(model.classes):,} classes.")
    notes = [" ".join(key)]
    if hidden_count:
        notes.append(f"{hidden_count:,} leaves are folded. To see all, use {_FULL_OPTION}.")
    if omitted_count := len(model.trees) - len(tree_indexes):
        groups = format_count(omitted_count, "smaller group")
        notes.append(f"Not shown: {groups}. To see all, use {_FULL_OPTION}.")
    return sections, notes + build_routing_notes(*model.trees)


def select_largest_trees(model: Model, max_groups: int | None) -> list[int]:
    """Return the tree indexes of the `max_groups` largest groups, then that of the last tree."""
    last_index = len(model.trees) - 1
    by_size = sorted(range(last_index), key=lambda index: -model.trees[index].nodes[0].rows)
    return [*sorted(by_size[:max_groups]), last_index]


def _describe_positive_class(model: Model, positive: int | None) -> list[str]:
    if positive is None or len(model.classes) < 2:
        return []
    return [f"The positive class is {format_class_names(model)[positive]}."]


def _build_hints(model: Model) -> list[str]:
    """Suggest a remedy if a single classification tree predicts the same class everywhere."""
    tree = model.trees[0]
    if not (model.is_single_tree and len(tree.nodes[0].counts) > 1):
        return []
    if len({tree.nodes[leaf].label for leaf in tree.leaves}) > 1:
        return []
    remedy = "class_weight (--class-weight)"
    if len(tree.leaves) > 1:
        remedy = "set_threshold (--threshold)" if len(model.classes) == 2 else remedy
        return [f"Hint: every leaf predicts one class. Rank rows by probability, or use {remedy}."]
    is_rare = min(tree.nodes[0].shares) < _RARE_CLASS_RATIO / len(tree.classes)
    if is_rare and not tree.metadata.decision_costs:
        return [f"Hint: the tree has one leaf and a class is rare. Try {remedy}."]
    return []


@dataclass(frozen=True)
class _NodeTable:
    """The table of the root of `tree` and the children of `expanded`."""

    tree: Tree
    expanded: frozenset[int]
    positive: int | None
    full: bool

    def render(self) -> str:
        tree, names = self.tree, format_class_names(self.tree)
        header = ["node", "condition", "weight" if tree.metadata.weighted else "rows", "prediction"]
        header += ["", *(name for name, _ in self._format_statistics(tree.nodes[0], names))]
        rows = []
        for node_id, prefix in self._iterate_nodes():
            node = tree.nodes[node_id]
            condition = prefix + format_branch(tree, node_id, None if self.full else LIST_WIDTH)
            if node.edit:
                condition += f" [{EDIT_LABELS[node.edit]}]"
            marker = f"+{tree.leaves_under[node_id]:,}" if node.children else "*"
            cells = [node_id, condition, format_amount(node.rows), format_prediction(tree, node)]
            cells.append("" if node_id in self.expanded else marker)
            rows.append(cells + [text for _, text in self._format_statistics(node, names)])
        left_aligned = {1, 3, 4} if tree.nodes[0].counts else {1, 4}
        if tree.nodes[0].counts and not self._shows_all_classes:
            left_aligned.add(len(header) - 1)
        return render_table(header, rows, left=left_aligned, max_padded_width=_MAX_PADDED_WIDTH)

    @property
    def _shows_all_classes(self) -> bool:
        return self.full or len(self.tree.classes) <= _MAX_CLASS_COLUMNS

    def _iterate_nodes(self) -> Iterator[tuple[int, str]]:
        """Yield each displayed node id with the box-drawing prefix that links it to its parent."""
        stack = [(0, "", "")]
        while stack:
            node_id, prefix, indent = stack.pop()
            yield node_id, prefix
            if node_id in self.expanded:
                *children, last_child = self.tree.nodes[node_id].children
                stack.append((last_child, indent + "└─ ", indent + "   "))
                stack += [(child, indent + "├─ ", indent + "│  ") for child in reversed(children)]

    def _format_statistics(self, node: Node, class_names: list[str]) -> list[tuple[str, str]]:
        """Return the header and the cell of each column that describes the target in `node`."""
        if not node.counts:
            deviation = format_target_value(self.tree, node.variance**0.5)
            return [("std dev", deviation)] if self.tree.nodes[0].variance else []
        shares = node.shares
        if self._shows_all_classes:
            return list(zip(class_names, map(format_percent, shares), strict=True))
        largest = ", ".join(format_largest_classes(class_names, node, _LARGEST_CLASS_COUNT))
        indexes = [] if self.positive is None else [self.positive]
        rates = [(class_names[index], format_percent(shares[index])) for index in indexes]
        return [*rates, ("largest classes", largest)]
