"""Draw a tree as SVG or Graphviz DOT. The layout is left to right, which suits long conditions."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from sqltree.model.tree import Model, Tree
from sqltree.rendering.formatting import (
    estimate_text_width,
    force_left_to_right,
    format_amount,
    format_percent,
    wrap_text,
)
from sqltree.rendering.phrases import (
    build_decision_notes,
    build_routing_notes,
    format_class_names,
    format_largest_classes,
    format_prediction,
    format_summary,
    format_title,
)
from sqltree.rendering.views import NodeView, TreeView, get_displayed_class, select_expanded_nodes

# Lengths are in pixels.
_MARGIN, _PADDING, _LINE_HEIGHT = 20, 10, 16
_COLUMN_GAP, _ROW_GAP = 36, 12
_MIN_TEXT_WIDTH, _MAX_TEXT_WIDTH, _MIN_PICTURE_WIDTH = 110, 200, 520
_FONT_SIZE, _SMALL_FONT_SIZE, _TITLE_FONT_SIZE = 12, 11, 16
_MIN_EDGE_WIDTH, _MAX_EDGE_WIDTH = 1.2, 14
_DOT_LABEL_WIDTH = 240
# These limits make the default picture about one page.
_DEFAULT_MAX_LEAVES, _DEFAULT_MAX_DEPTH = 16, 5
# Graphviz interprets backslash escapes and HTML entities even in a quoted label.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def render_template(template_name: str, /, **values: object) -> str:
    """Fill the SVG or HTML template `template_name` with `values`, which are escaped."""
    return _create_environment().get_template(template_name).render(values)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("sqltree.rendering"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    environment.filters.update(
        amount=format_amount, percent=format_percent, left_to_right=force_left_to_right
    )
    return environment


def render_dot(model: Model, *, max_depth: int | None = None, max_leaves: int | None = None) -> str:
    """Render the tree of `model` for Graphviz, folded to `max_depth` and `max_leaves` if given."""
    tree = model.get_single_tree("to_dot")
    expanded = select_expanded_nodes(tree, max_depth=max_depth, max_leaves=max_leaves)
    view = TreeView(tree, expanded, get_displayed_class(model))
    class_names = format_class_names(tree)
    caption = [f"{format_title(tree)}: {format_summary(tree)}", *_build_notes(tree)]
    lines = [
        f'graph [rankdir=LR, fontname="Helvetica", label={_quote_label(caption)}];',
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname="Helvetica"];',
    ]
    for node_id, labels in view.nodes.items():
        node = tree.nodes[node_id]
        statistics = format_largest_classes(class_names, node, 3) or [labels.detail]
        if view.positive is not None:
            statistics = [labels.headline]
        texts = [labels.condition, f"#{node_id} → {format_prediction(tree, node)}", *statistics]
        texts += [labels.size, labels.edit, labels.folded]
        label = _quote_label([*wrap_text(text, _FONT_SIZE, _DOT_LABEL_WIDTH) for text in texts])
        fill = "" if node.children else f', fillcolor="{labels.color}30"'
        lines.append(f"{node_id} [label={label}{fill}];")
        lines += [f"{node_id} -> {child};" for child in labels.children]
    return "digraph tree {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _quote_label(lines: Iterable[str]) -> str:
    escaped = (force_left_to_right(line).translate(_DOT_ESCAPES) for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _build_notes(tree: Tree) -> list[str]:
    return build_routing_notes(tree) + build_decision_notes(tree.metadata)


@dataclass
class _Box:
    """The rectangle of one node, with its wrapped text."""

    view: NodeView
    x: float
    width: float
    condition: list[str]
    headline: list[str]
    details: list[str]
    """Small lines under the headline."""
    inline_detail: str
    """The detail, if it fits beside the headline."""
    center_y: float = 0.0

    @property
    def height(self) -> float:
        return (len(self.condition) + len(self.headline) + len(self.details)) * _LINE_HEIGHT + 42


def render_svg(model: Model, *, max_depth: int | None = None, max_leaves: int | None = None) -> str:
    """Render the tree of `model`, folded to `max_depth` and `max_leaves`, or else to a page."""
    tree = model.get_single_tree("to_svg")
    if max_depth is None and max_leaves is None:
        max_depth, max_leaves = _DEFAULT_MAX_DEPTH, _DEFAULT_MAX_LEAVES
    expanded = select_expanded_nodes(tree, max_depth=max_depth, max_leaves=max_leaves)
    view = TreeView(tree, expanded, get_displayed_class(model))
    boxes = _build_boxes(view)
    content_width = max(_MIN_PICTURE_WIDTH, *(box.x + box.width for box in boxes.values()))
    tree_height = _position_boxes(boxes, tree)
    edges = [
        (box, boxes[child], _MAX_EDGE_WIDTH * tree.nodes[child].rows / tree.nodes[0].rows)
        for box in boxes.values()
        for child in box.view.children
    ]
    notes = [view.bar_note, *_build_notes(tree)]
    return render_template(
        "tree.svg",
        title=wrap_text(format_title(tree), _TITLE_FONT_SIZE, content_width),
        summary=format_summary(tree),
        legend=_position_legend(view, content_width),
        boxes=boxes.values(),
        edges=[(parent, child, max(_MIN_EDGE_WIDTH, width)) for parent, child, width in edges],
        footer=[*wrap_text(note, _SMALL_FONT_SIZE, content_width) for note in notes],
        content_width=content_width,
        tree_height=tree_height,
        margin=_MARGIN,
        padding=_PADDING,
        line_height=_LINE_HEIGHT,
    )


def _build_boxes(tree_view: TreeView) -> dict[int, _Box]:
    """Return the boxes by node id, in one column per depth that is as wide as its text."""
    columns: dict[int, list[NodeView]] = defaultdict(list)
    for view in tree_view.nodes.values():
        columns[tree_view.tree.depths[view.id]].append(view)
    boxes, x = {}, 0.0
    for views in columns.values():
        text_width = max(map(_measure_text_width, views))
        for view in views:
            is_inline = _measure_headline_width(view) <= text_width
            details = ["" if is_inline else view.detail, view.other_classes]
            details.append(" · ".join(filter(None, [view.edit, view.folded])))
            boxes[view.id] = _Box(
                view,
                x,
                text_width + 2 * _PADDING,
                wrap_text(view.condition, _FONT_SIZE, text_width),
                wrap_text(view.headline, _FONT_SIZE, text_width),
                [*wrap_text(text, _SMALL_FONT_SIZE, text_width) for text in details],
                view.detail if is_inline else "",
            )
        x += text_width + 2 * _PADDING + _COLUMN_GAP
    return dict(sorted(boxes.items()))


def _measure_headline_width(view: NodeView) -> float:
    detail_width = estimate_text_width(view.detail, _SMALL_FONT_SIZE)
    return estimate_text_width(view.headline, _FONT_SIZE) + _PADDING + detail_width


def _measure_text_width(view: NodeView) -> float:
    wrappable = max(estimate_text_width(view.condition, _FONT_SIZE), _measure_headline_width(view))
    last_line = estimate_text_width(f"{view.size}  #{view.id}", _SMALL_FONT_SIZE)
    return max(_MIN_TEXT_WIDTH, last_line, min(wrappable + 1, _MAX_TEXT_WIDTH))


def _position_boxes(boxes: dict[int, _Box], tree: Tree) -> float:
    """Center each box on its children, pack the subtrees tightly and return the total height."""
    # A contour is a subtree's top and bottom in each column, relative to its root's center.
    contours: dict[int, list[tuple[float, float]]] = {}
    offsets = {}
    for node_id, box in reversed(boxes.items()):
        contour: list[tuple[float, float]] = []
        for child in box.view.children:
            child_contour = contours.pop(child)
            pairs = list(zip(contour, child_contour, strict=False))
            offsets[child] = offset = max(
                (bottom + _ROW_GAP - top for (_, bottom), (top, _) in pairs), default=0.0
            )
            merged = [(top, bottom + offset) for (top, _), (_, bottom) in pairs]
            shifted = [(top + offset, bottom + offset) for top, bottom in child_contour]
            contour = merged + contour[len(pairs) :] + shifted[len(pairs) :]
        center = offsets[box.view.children[-1]] / 2 if contour else 0.0
        for child in box.view.children:
            offsets[child] -= center
        contours[node_id] = [(-box.height / 2, box.height / 2)]
        contours[node_id] += [(top - center, bottom - center) for top, bottom in contour]
    boxes[0].center_y = -min(top for top, _ in contours[0])
    for node_id, box in boxes.items():
        if node_id:
            box.center_y = boxes[tree.parents[node_id][0]].center_y + offsets[node_id]
    return boxes[0].center_y + max(bottom for _, bottom in contours[0])


def _position_legend(view: TreeView, max_width: float) -> list[tuple[float, int, str, str]]:
    """Return the x coordinate, row index, text and swatch color of each legend line."""
    entries, x, row = [], 0.0, 0
    for name, color in view.legend:
        width = estimate_text_width(name, _FONT_SIZE) + 30
        if x and x + width > max_width:
            x, row = 0.0, row + 1
        lines = wrap_text(name, _FONT_SIZE, max_width - 16)
        for index, line in enumerate(lines):
            entries.append((x, row + index, line, "" if index else color))
        x, row = x + width, row + len(lines) - 1
    return entries
