"""Describes a level's splits to the database as two small tables, "splits" and "branches".

A split gives each row an outcome: 0 or 1 for the sides of a threshold, or else the row's code. A
missing value gives -1. Each split has its own range of outcome ids, so one integer finds a branch.
"""

from collections.abc import Iterator, Sequence, Set

from sqlglot import exp

from sqltree.model.training_node import BinnedSplit, ThresholdSplit, TrainingNode
from sqltree.model.tree import Fallback
from sqltree.queries.expressions import build_alias, build_cast, build_column
from sqltree.queries.template import MISSING_CODE, fill_expression, fill_template
from sqltree.training.dataset import (
    BinnedDataset,
    MissingValueRule,
    build_code_column,
    build_value_column,
    switch_on_attribute,
)
from sqltree.training.fractional_rows import EXPONENT_OFFSET, compute_min_weights, get_row_budget
from sqltree.training.rows import quantize_weight

_PLANNING_ROWS_PER_ATTRIBUTE = 50_000
"""Planning one attribute of a statement takes as long as reading this many of its rows."""

_Branch = tuple[int, int, float, float]
"""A row of "branches": outcome id, child id, weight fraction, and minimum row weight."""


class RoutingTables:
    """Collects the splits and branches that move rows of `dataset` down one level."""

    def __init__(self, dataset: BinnedDataset) -> None:
        self._dataset = dataset
        self._splits: dict[int, tuple[int, int, float | None, int]] = {}
        self._are_splits_sent = False
        self._branches: list[_Branch] = []
        self._fractional_branches: dict[int, list[tuple[int, int, float]]] = {}
        self._outcome_count = 0

    def add_split(self, leaf_id: int, split: BinnedSplit) -> None:
        """Give the rows of `leaf_id` an outcome by `split`, without a branch for it yet."""
        if isinstance(split, ThresholdSplit):
            threshold, outcome_count = get_threshold_key(self._dataset, split), 2
        else:
            threshold, outcome_count = None, self._dataset.attributes[split.attribute].code_count
        first_outcome = self._outcome_count - MISSING_CODE
        self._splits[leaf_id] = (leaf_id, split.attribute, threshold, first_outcome)
        self._are_splits_sent = False
        self._outcome_count += outcome_count + 1

    def add_outcomes(self, leaf_id: int, split: BinnedSplit, ids: Sequence[int | None]) -> None:
        """Send the rows of `leaf_id` that take one branch of `split` to that entry of `ids`."""
        if leaf_id not in self._splits:
            self.add_split(leaf_id, split)
        first_outcome = self._splits[leaf_id][-1]
        for outcome, branch in list_outcomes(split):
            if (child_id := ids[branch]) is not None:
                self._branches.append((first_outcome + outcome, child_id, 1.0, 0.0))

    def add_branches(self, leaf_id: int, node: TrainingNode, ids: Sequence[int | None]) -> None:
        """Send the rows of `leaf_id` to `ids` by the split of `node`. None omits a branch."""
        if node.split is None or all(child_id is None for child_id in ids):
            return
        self.add_outcomes(leaf_id, node.split, ids)
        if node.fractional_weight:
            first_outcome = self._splits[leaf_id][-1]
            self._fractional_branches[leaf_id] = [
                (first_outcome + MISSING_CODE, child_id, child.rows / node.rows)
                for child_id, child in zip(ids, node.children, strict=True)
                if child_id is not None
            ]

    def list_attributes(self, row_count: int) -> tuple[int, ...]:
        """Return the attributes to read in order to move `row_count` rows."""
        used = {attribute for _, attribute, *_ in self._splits.values()}
        return select_attributes(self._dataset, self._dataset.attributes.keys(), used, row_count)

    def send_splits(self) -> None:
        """Write the table "splits"."""
        types = {"leaf": "INT", "attribute": "INT", "threshold": "DOUBLE"}
        types["first_outcome"] = self._outcome_type
        self._dataset.tables.send_rows("splits", types, list(self._splits.values()))
        self._are_splits_sent = True

    def send_tables(self, table_name: str, row_count: int) -> None:
        """Write both tables, in order to move the `row_count` rows of `table_name`."""
        if not self._are_splits_sent:
            self.send_splits()
        types = {"outcome": self._outcome_type, "child": "INT"}
        if self._dataset.shapes.missing_values is MissingValueRule.FRACTIONAL:
            types |= {"fraction": "DOUBLE", "min_weight": "DOUBLE"}
        branches = [*self._branches, *self._limit_fractional_branches(table_name, row_count)]
        self._dataset.tables.send_rows("branches", types, branches)

    @property
    def _outcome_type(self) -> str:
        return "BIGINT" if self._outcome_count >= 2**31 else "INT"

    def _limit_fractional_branches(self, table_name: str, row_count: int) -> list[_Branch]:
        by_leaf, tables = self._fractional_branches, self._dataset.tables
        budget = get_row_budget(self._dataset)
        if row_count * max(map(len, by_leaf.values()), default=0) <= budget:
            return [(*branch, 0.0) for branches in by_leaf.values() for branch in branches]
        query = fill_template(
            "class_list/fractional_row_counts",
            lists=tables.table(table_name),
            splits=tables.table("splits"),
            outcome=build_outcome(self._dataset),
            offset=EXPONENT_OFFSET,
        )
        fractions = {leaf_id: [each[-1] for each in rows] for leaf_id, rows in by_leaf.items()}
        min_weights = compute_min_weights(tables.engine.run(query), fractions, budget)
        return [
            (outcome, child_id, fraction, min_weights[leaf_id, fraction])
            for leaf_id, branches in by_leaf.items()
            for outcome, child_id, fraction in branches
            if (leaf_id, fraction) in min_weights
        ]


def select_attributes(
    dataset: BinnedDataset, available: Set[int], used: Set[int], row_count: float
) -> tuple[int, ...]:
    """Return the attributes that a statement on `row_count` rows of `dataset` should read.

    A statement for all `available` attributes is rendered once. One for only the `used` attributes
    is rendered at each level, which pays if the others are many or long.
    """
    saved_codes = (len(available) - len(used)) * (row_count + _PLANNING_ROWS_PER_ATTRIBUTE)
    return tuple(sorted(used if saved_codes >= dataset.plan.min_skipped_codes else available))


def build_move_query(
    dataset: BinnedDataset,
    table_name: str,
    attributes: Sequence[int] = (),
    *,
    in_place: bool,
    is_fractional: bool,
) -> exp.Query:
    """Return the statement that moves the rows of `table_name` by the routing tables last sent.

    Args:
        dataset: The schema of the table.
        table_name: The temporary table whose rows move.
        attributes: The attributes that the splits may test. Empty stands for all.
        in_place: Whether to return an UPDATE, and not a query for the moved rows.
        is_fractional: Whether some rows are divided among several branches.
    """
    columns: dict[str, exp.Expr] = {name: build_column(name, "lists") for name in dataset.columns}
    if is_fractional:
        weight = fill_expression("lists.weight * branches.fraction")
        columns["weight"] = build_alias(quantize_weight(weight, dataset.weight_quantum), "weight")
    query = fill_template(
        "class_list/update_class_list" if in_place else "class_list/rewrite_class_list",
        lists=dataset.tables.table(table_name),
        splits=dataset.tables.table("splits"),
        branches=dataset.tables.table("branches"),
        outcome=build_outcome(dataset, attributes),
        columns=list(columns.values()),
    )
    if is_fractional:
        query.set("where", exp.Where(this=fill_expression("lists.weight >= branches.min_weight")))
    return query


def build_key_column(dataset: BinnedDataset, index: int) -> exp.Column:
    """Return the column of `dataset` that distinguishes and orders all values of `index`."""
    return build_value_column(index) if index in dataset.refined else build_code_column(index)


def get_threshold_key(dataset: BinnedDataset, split: ThresholdSplit) -> float:
    """Return the highest value of `build_key_column` that `split` sends left."""
    if split.attribute not in dataset.refined:
        return split.code
    if split.value is None:
        return dataset.attributes[split.attribute].get_upper_bound(split.code)
    return split.value


def build_outcome(dataset: BinnedDataset, attributes: Sequence[int] = ()) -> exp.Expr:
    """Return the outcome of a row of `dataset` at the row of "splits" that it is joined to.

    The split must test one of `attributes`, unless that is empty.
    """

    def build_attribute_outcome(index: int) -> exp.Expr:
        value: exp.Expr = build_key_column(dataset, index)
        if index not in dataset.categorical:
            value = fill_expression("$value > splits.threshold", value=value)
        value = build_cast(value, "INT")
        if index in dataset.with_missing:
            return fill_expression("coalesce($value, $missing)", value=value, missing=MISSING_CODE)
        return value

    return switch_on_attribute(attributes or list(dataset.attributes), build_attribute_outcome)


def list_outcomes(split: BinnedSplit) -> Iterator[tuple[int, int]]:
    """Yield each outcome of `split` that leads to exactly one branch, with that branch."""
    if isinstance(split, ThresholdSplit):
        yield from ((0, 0), (1, 1))
    else:
        for branch, codes in enumerate(split.groups):
            yield from ((code, branch) for code in codes if code != MISSING_CODE)
    if not isinstance(split.missing, Fallback):
        yield MISSING_CODE, split.missing
