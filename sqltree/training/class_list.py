"""SLIQ's class list: the current leaf of each row, stored beside the row's codes."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from sqlglot import exp

from sqltree.model.training_node import CategoricalSplit, TrainingNode
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_select,
    build_switch,
)
from sqltree.queries.statement import Statement
from sqltree.training.dataset import BinnedDataset
from sqltree.training.leaf_scan import build_leaf_expression, sum_by_leaf
from sqltree.training.routing import RoutingTables, build_move_query

Leaves = dict[int, TrainingNode]
"""Nodes by the id that their rows have in the class list's `leaf` column."""


class _Strategy(Enum):
    """How rows move to the children of a split."""

    UPDATE = auto()
    """Update `leaf` in place, where the engine stores columns separately."""
    VIEW = auto()
    """Compute `leaf` by a CASE at each scan, where an update would copy whole rows."""
    REWRITE = auto()
    """Write the table again, without the rows of finished leaves."""


@dataclass
class Level:
    """The leaf ids of one level.

    The largest child of a split may keep its parent's id. Then its rows need no update, and its
    histogram is the parent's minus its siblings', so its rows need no scan either.
    """

    first_new_id: int
    """The rows of leaves from this id up are scanned."""
    leaves: Leaves = field(default_factory=dict)
    largest_siblings: dict[int, int] = field(default_factory=dict)
    """For each new leaf, the id of the sibling that kept the parent's id."""
    child_ids: dict[int, list[int | None]] = field(default_factory=dict)
    """The ids of each parent's children. None for a child whose rows are no longer needed."""

    def number_children(self, parents: Leaves, opened: Set[TrainingNode], subtract: bool) -> Level:
        """Return the next level. With `subtract`, an open largest child keeps its parent's id."""
        next_id = max(self.first_new_id, max(self.leaves) + 1)
        level = Level(next_id)
        for parent_id, parent in parents.items():
            largest = max(parent.children, key=lambda child: child.rows)
            # Fractional rows are rounded, so such children do not sum to their parent exactly.
            keeps_id = subtract and largest in opened and not parent.fractional_weight
            ids = level.child_ids[parent_id] = []
            for child in parent.children:
                if keeps_id and child is largest:
                    ids.append(parent_id)
                    level.leaves[parent_id] = child
                elif keeps_id or child in opened:
                    ids.append(next_id)
                    level.leaves[next_id] = child
                    if keeps_id:
                        level.largest_siblings[next_id] = parent_id
                    next_id += 1
                else:
                    ids.append(None)
        return level


class ClassList:
    """The state of the trees that are growing on `dataset`: the leaf of each row."""

    def __init__(self, dataset: BinnedDataset) -> None:
        self.dataset = dataset
        self.table_name = self._initial_table_name = "dataset"
        self.level = Level(0)
        self.has_unscanned_rows = False
        """Whether the table also holds rows of finished leaves or of largest children."""
        self._tables = dataset.tables
        self._roots: Leaves = {}
        self.row_count = dataset.row_count
        self._rows_per_weight = 1.0
        self._is_unchanged = True
        self._has_view = False

    def load_rows(
        self, rows: exp.Expr | Statement, parents: Mapping[int, TrainingNode] = frozendict()
    ) -> Leaves:
        """Start new trees, and return the root of each.

        Without this call, one tree with root id 0 grows on the dataset's own table.

        Args:
            rows: A query for `dataset.columns` and `leaf`, the id of each row's root. To grow
                several trees on one row, return the row once for each.
            parents: The node that each root is attached under, if any.
        """
        if self._has_view:
            # Dropping a table drops the views on it, which would block replacing it.
            self._tables.drop("lists")
        self.row_count = self._tables.write("lists", rows)
        self.table_name = self._initial_table_name = "lists"
        self._is_unchanged, self._has_view = True, False
        sums = sum_by_leaf(self.dataset, self._tables.table(self.table_name))
        create_node = self.dataset.objective.create_node
        return {id_: create_node(each, parents.get(id_)) for id_, each in sums.items()}

    def open_roots(
        self, roots: Mapping[int, TrainingNode], is_open: Callable[[TrainingNode], bool]
    ) -> Leaves:
        """Make `roots` the first level, and return those that satisfy `is_open`."""
        self._roots, self.level = dict(roots), Level(0, dict(roots))
        self._rows_per_weight = self.row_count / (sum(n.rows for n in roots.values()) or 1)
        self.has_unscanned_rows = False
        return {root_id: root for root_id, root in roots.items() if is_open(root)}

    def estimate_scanned_rows(self) -> float:
        """Return the approximate number of rows in the level's new leaves."""
        level = self.level
        return self._estimate_rows(n for i, n in level.leaves.items() if i >= level.first_new_id)

    def apply_splits(self, leaves: Leaves, is_open: Callable[[TrainingNode], bool]) -> Leaves:
        """Move the rows of the split `leaves` to their children. Return the open children."""
        parents = {leaf_id: leaf for leaf_id, leaf in leaves.items() if leaf.children}
        opened = set(filter(is_open, (*leaf.children for leaf in parents.values())))
        if not opened:
            return {}
        open_rows = self._estimate_rows(opened)
        min_rows = min(
            self._tables.engine.grouping_sets_from, self.dataset.plan.min_subtraction_rows
        )
        self.level = self.level.number_children(parents, opened, open_rows >= min_rows)
        is_fractional = any(leaf.fractional_weight for leaf in parents.values())
        min_rows = max(min_rows, self.row_count * self.dataset.plan.min_open_fraction)
        keeps_table = open_rows >= min_rows and not is_fractional
        strategy = self._choose_strategy() if keeps_table else _Strategy.REWRITE
        is_rewritten = strategy is _Strategy.REWRITE
        self.has_unscanned_rows = bool(self.level.largest_siblings) or not is_rewritten
        if strategy is _Strategy.VIEW:
            self._create_view()
        else:
            self._move_rows(parents, strategy is _Strategy.UPDATE, is_fractional)
        return {leaf_id: leaf for leaf_id, leaf in self.level.leaves.items() if leaf in opened}

    def _choose_strategy(self) -> _Strategy:
        engine, plan = self._tables.engine, self.dataset.plan
        if engine.updates_in_place:
            return _Strategy.UPDATE
        if not (engine.computes_leaves and self._is_unchanged):
            return _Strategy.REWRITE
        nodes = self._find_ancestors()
        splits = [node.split for node in nodes if isinstance(node.split, CategoricalSplit)]
        constant_count = len(nodes) + sum(len(codes) for each in splits for codes in each.groups)
        is_small = constant_count <= plan.max_view_constants and all(
            node.depth < plan.max_view_depth and len(node.children) <= plan.max_view_branches
            for node in nodes
        )
        return _Strategy.VIEW if is_small else _Strategy.REWRITE

    def _move_rows(self, parents: Leaves, in_place: bool, is_fractional: bool) -> None:
        routing = RoutingTables(self.dataset)
        for parent_id, child_ids in self.level.child_ids.items():
            moved = [None if in_place and each == parent_id else each for each in child_ids]
            routing.add_branches(parent_id, parents[parent_id], moved)
        routing.send_tables(self.table_name, self.row_count)
        attributes = routing.list_attributes(self.row_count)
        statement = self._tables.sql(
            self._build_move_query, self.table_name, attributes, in_place, is_fractional
        )
        self._is_unchanged = False
        if in_place:
            self._tables.engine.run(statement)
            return
        self.table_name = "open_lists"
        self.row_count = self._tables.write(self.table_name, statement)
        self._rows_per_weight = self.row_count / sum(n.rows for n in self.level.leaves.values())

    def _build_move_query(
        self, table_name: str, attributes: Sequence[int], in_place: bool, is_fractional: bool
    ) -> exp.Query:
        return build_move_query(
            self.dataset, table_name, attributes, in_place=in_place, is_fractional=is_fractional
        )

    def _estimate_rows(self, leaves: Iterable[TrainingNode]) -> float:
        return self._rows_per_weight * sum(leaf.rows for leaf in leaves)

    def _find_ancestors(self) -> set[TrainingNode]:
        ancestors: set[TrainingNode] = set()
        roots = set(self._roots.values())
        for node in self.level.leaves.values():
            while node not in roots and node.parent and node.parent not in ancestors:
                ancestors.add(node := node.parent)
        return ancestors

    def _create_view(self) -> None:
        """Create a view in which `leaf` is NULL for the rows of finished leaves."""
        leaf_ids = {leaf: leaf_id for leaf_id, leaf in self.level.leaves.items()}
        cases = [
            (root_id, build_leaf_expression(self.dataset, root, leaf_ids))
            for root_id, root in self._roots.items()
        ]
        leaf = build_alias(build_cast(build_switch(build_column("leaf"), cases), "INT"), "leaf")
        columns = map(build_column, self.dataset.columns)
        query = build_select([leaf, *columns], self._tables.table(self._initial_table_name))
        self._has_view = True
        self.table_name, engine = "routed_lists", self._tables.engine
        view = self._tables.table(self.table_name)
        engine.create_temporary_view(view, engine.dialect.render(query))
