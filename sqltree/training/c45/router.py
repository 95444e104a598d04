"""Routes rows through parts of a grown tree, all of them one level at a time.

As in growth, each row has the id of its node in `leaf`. The rows at a leaf of the tree form one or
more partitions, which can be copied later to start another route. Rows that moved recently are in
the table "active_rows". The others are in "inactive_rows", which is large and seldom written.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from sqlglot import exp

from sqltree.engines.base import Row
from sqltree.model.training_node import BinnedSplit, ThresholdSplit, TrainingNode
from sqltree.queries.aggregates import build_sum_or_count
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_select,
    build_switch,
)
from sqltree.queries.template import Placeholder, fill_template
from sqltree.training.dataset import BinnedDataset
from sqltree.training.routing import (
    RoutingTables,
    build_key_column,
    build_move_query,
    build_outcome,
)

_TABLE_NAMES = (
    "active_rows",
    "inactive_rows",
    "finished_partitions",
    "dropped_partitions",
    "reactivations",
    "splits",
)


class RoutedTree(NamedTuple):
    """The result of routing every row from the root to its leaf."""

    partition_ids: dict[TrainingNode, list[int]]
    """The partitions that hold each leaf's rows."""
    next_keys: dict[TrainingNode, float]
    """For each node with a threshold split, the lowest key on its right side."""


class RowRouter:
    """Starts with all rows of `dataset` active at id 0. They keep only the attributes `indexes`."""

    def __init__(self, dataset: BinnedDataset, indexes: set[int]) -> None:
        attributes = {key: each for key, each in dataset.attributes.items() if key in indexes}
        self._dataset = replace(dataset, attributes=attributes, refined=dataset.refined & indexes)
        self._tables = dataset.tables
        self.routing = RoutingTables(self._dataset)
        """Where the active rows go at the next `advance_rows`."""
        self._is_fractional = bool(dataset.with_missing & indexes)
        self._ids = count(1)
        self._finished: set[int] = set()
        self._dropped: set[int] = set()
        self._reactivations: list[tuple[int, int]] = []
        rows = self._dataset.select_rows()
        self._inactive_count = self._tables.write("inactive_rows", rows.limit(0))
        self._active_count = self._tables.write("active_rows", rows)
        self._copied_count = 0

    def route_tree(self, root: TrainingNode, *, keeps_rows: bool) -> RoutedTree:
        """Route all rows from `root`. Unless `keeps_rows`, discard those that reach a leaf."""
        result, level = RoutedTree({}, {}), {0: root}
        while level:
            splits = {i: n.split for i, n in level.items() if isinstance(n.split, ThresholdSplit)}
            for id_, outcome, _, _, lowest in self.count_outcomes(splits, with_lowest=True):
                if outcome == 1:
                    node = level[id_]
                    result.next_keys[node] = min(lowest, result.next_keys.get(node, math.inf))
            next_level: dict[int, TrainingNode] = {}
            for id_, node in level.items():
                child_ids: list[int | None] = []
                for child in node.children:
                    child_id = self.allocate_id(is_partition=keeps_rows and not child.children)
                    child_ids.append(child_id if keeps_rows or child.children else None)
                    if child.children:
                        next_level[child_id] = child
                    else:
                        result.partition_ids[child] = [child_id]
                self.routing.add_branches(id_, node, child_ids)
            self.advance_rows()
            level = next_level
        return result

    def allocate_id(self, *, is_partition: bool) -> int:
        """Return a new id. If `is_partition`, the rows that arrive there stay."""
        id_ = next(self._ids)
        if is_partition:
            self._finished.add(id_)
        return id_

    def reactivate_rows(self, partition_ids: Iterable[int], destination: int) -> None:
        """At the next `advance_rows`, copy the rows of `partition_ids` to `destination`."""
        self._reactivations += [(id_, destination) for id_ in partition_ids]

    def drop_partitions(self, partition_ids: Iterable[int]) -> None:
        """Discard the rows of `partition_ids`."""
        for id_ in partition_ids:
            if id_ in self._finished:
                self._finished.remove(id_)
            else:
                self._dropped.add(id_)

    def count_outcomes(
        self, splits: Mapping[int, BinnedSplit], *, with_lowest: bool = False
    ) -> list[Row]:
        """Return the rows of `outcomes.sql` for `splits`, by id. `with_lowest` adds minima."""
        if not splits:
            return []
        for id_, split in splits.items():
            self.routing.add_split(id_, split)
        self.routing.send_splits()
        return self._tables.engine.run(self._tables.sql(self._build_outcomes, with_lowest))

    def advance_rows(self) -> None:
        """Move the active rows by `routing`, and make the requested copies."""
        tables = self._tables
        if self._reactivations:
            types = {"partition_id": "INT", "destination": "INT"}
            tables.send_rows("reactivations", types, self._reactivations)
        if self._finished:
            tables.send("finished_partitions", {"leaf": ("INT", list(self._finished))})
        self.routing.send_tables("active_rows", self._active_count)
        statement = tables.sql(self._build_advance, bool(self._finished), bool(self._reactivations))
        self._active_count = tables.write("active_rows", statement)
        self.routing, self._reactivations = RoutingTables(self._dataset), []
        # Finished rows are copied along until that has cost more than deactivating them would.
        self._copied_count += self._active_count
        deactivation_cost = 4 * self._inactive_count + self._dataset.plan.min_deactivation_rows
        if self._finished and self._copied_count > deactivation_cost:
            tables.send("dropped_partitions", {"leaf": ("INT", list(self._dropped))})
            self._inactive_count = tables.write("inactive_rows", self._fill("inactive_rows"))
            self._active_count = tables.write("active_rows", self._fill("active_rows"))
            self._finished, self._dropped, self._copied_count = set(), set(), 0

    def _build_outcomes(self, with_lowest: bool) -> exp.Query:
        dataset = self._dataset
        arms = ((i, build_cast(build_key_column(dataset, i), "DOUBLE")) for i in dataset.attributes)
        return self._fill(
            "outcomes",
            outcome=build_outcome(dataset),
            value=build_switch(build_column("attribute", "splits"), arms) if with_lowest else 0,
            weight=dataset.objective.terms["weight"] or 1,
        )

    def _build_advance(self, has_finished: bool, reactivates: bool) -> exp.Query:
        # Planning dominates on small tables, so the statement holds only the necessary parts.
        names = ["leaf", *self._dataset.columns]
        query = build_move_query(
            self._dataset, "active_rows", in_place=False, is_fractional=self._is_fractional
        )
        if has_finished:
            query = self._fill("advance_rows", moved_rows=query)
        if not reactivates:
            return query
        merged: exp.Expr = exp.to_table("copied_rows")
        if self._is_fractional:
            # The fractions of a row are merged, or they would multiply with each route.
            weight = build_alias(build_sum_or_count(build_column("weight")), "weight")
            items = [weight if name == "weight" else build_column(name) for name in names]
            keys = [build_column(name) for name in names if name != "weight"]
            merged = build_select(items, merged).group_by(*keys)
        columns = list(map(build_column, self._dataset.columns))
        return self._fill(
            "reactivate_rows", advanced_rows=query, columns=columns, merged_rows=merged
        )

    def _fill(self, template: str, **values: Placeholder) -> exp.Query:
        tables: dict[str, Placeholder] = {name: self._tables.table(name) for name in _TABLE_NAMES}
        return fill_template(f"c45/{template}", 0, **tables | values)
