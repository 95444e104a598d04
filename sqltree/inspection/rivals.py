"""List each node's split beside its rivals: the best splits on other features."""

from collections.abc import Iterator
from typing import NamedTuple

lazy import pandas as pd

from sqltree.model.tree import Model, Rival, Tree
from sqltree.rendering.formatting import format_number, format_percent
from sqltree.rendering.phrases import LIST_WIDTH, format_split
from sqltree.rendering.terminal import render_table
from sqltree.rendering.views import select_expanded_nodes


class _RankedSplit(NamedTuple):
    """A candidate split of a node. Rank 1 is the split that the node uses."""

    node: int
    rank: int
    feature: str
    split: str
    gain: float
    relative_gain: float


def build_rivals_frame(model: Model) -> pd.DataFrame:
    """Return one row for each split and each rival in the tree of `model`."""
    splits = _iterate_splits(model.get_single_tree("rivals"), None)
    return pd.DataFrame(splits, columns=_RankedSplit._fields)


def render_rivals(
    model: Model, *, max_depth: int | None = None, max_leaves: int | None = None, full: bool = False
) -> str:
    """Render the splits and rivals of `model` within `max_depth` and `max_leaves` as a table.

    `full` disables the truncation of category lists.
    """
    tree = model.get_single_tree("rivals")
    expanded = select_expanded_nodes(tree, max_depth=max_depth, max_leaves=max_leaves)
    rows = [
        (
            split.node if split.rank == 1 else "",
            split.split,
            format_number(split.gain),
            format_percent(split.relative_gain, 0),
        )
        for split in _iterate_splits(tree, None if full else LIST_WIDTH)
        if split.node in expanded
    ]
    header = ["node", "split, then its rivals", "gain", "relative"]
    return render_table(header, rows, left=[1], wrap=1)


def _iterate_splits(tree: Tree, list_width: int | None) -> Iterator[_RankedSplit]:
    for node_id, node in enumerate(tree.nodes):
        candidates = (Rival(node.split, node.gain), *node.rivals) if node.split else ()
        for rank, candidate in enumerate(candidates, start=1):
            yield _RankedSplit(
                node_id,
                rank,
                tree.features[candidate.split.feature].name,
                format_split(tree, candidate.split, list_width),
                candidate.gain,
                candidate.gain / node.gain if node.gain else 1.0,
            )
