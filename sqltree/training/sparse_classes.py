"""The split search for many classes, whose cost follows the non-empty cells and not the classes.

A histogram has one row per cell and class. Gini and entropy depend on a side's class weights only
through the sum of one term per class, x² or x log x. Moving a cell from right to left changes that
sum by an amount that involves only the cell's own classes. These changes are additive, so the usual
running sums give both sides of every candidate.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, override

from sqlglot import exp

from sqltree.model.training_node import TrainingNode
from sqltree.queries.aggregates import Terms, build_sum_or_count
from sqltree.queries.expressions import build_column, build_number, build_union
from sqltree.queries.template import fill_expression
from sqltree.training.class_list import ClassList, Leaves
from sqltree.training.criteria import Criterion, Entropy, Gini, build_x_log_x
from sqltree.training.dataset import BinnedDataset
from sqltree.training.objectives import Objective
from sqltree.training.policies import Policies
from sqltree.training.routing import RoutingTables, build_move_query
from sqltree.training.split_queries import (
    MAX_EXHAUSTIVE_CATEGORIES,
    SplitQueries,
    build_attribute_filter,
)
from sqltree.training.splitter import SplitInfo, Splitter

# Terms are rounded to this many bits of their leaf's largest sum, so that doubles add them exactly.
_EXACT_BITS = 50


class SparseClassCounts(Objective):
    """The class weights of `dataset`, with the class as a key of the histograms.

    A histogram row has one sum, its weight. A candidate has those of `SparseCriterion.build_sums`.
    """

    keys = cell_keys = ("class",)

    def __init__(self, dataset: BinnedDataset) -> None:
        self._dense = dataset.objective
        self.columns, self.labels = self._dense.columns, self._dense.labels
        self.has_missing = bool(dataset.with_missing - dataset.categorical)
        self.sum_count = 5 if self.has_missing else 3

    @property
    def cell_sum_count(self) -> int:
        return 1

    @property
    def terms(self) -> Terms:
        return self._dense.terms

    @property
    def ordering_count(self) -> int:
        return self._dense.ordering_count

    def build_cell_sums(self) -> list[exp.Expr]:
        return [fill_expression("sum(CAST(weight AS DOUBLE))")]

    def build_row_weight(self, prefix: str) -> exp.Expr:
        return build_column(f"{prefix}_0")

    def compute_row_weight(self, sums: Sequence[float]) -> float:
        return sums[0]

    def build_sort_key(self, ordering: exp.Expr) -> exp.Expr:
        window = "OVER (PARTITION BY cells.leaf, cells.attribute, cells.code, $ordering)"
        text = f"sum(CASE WHEN class = $ordering THEN s_0 ELSE 0 END) {window} / sum(s_0) {window}"
        return fill_expression(text, ordering=ordering)

    def create_node(self, sums: Sequence[float], parent: TrainingNode | None) -> TrainingNode:
        return self._dense.create_node(sums, parent)


@dataclass(frozen=True)
class SparseCriterion(Criterion):
    """A criterion that is a function of each side's weight and its sum of one term per class."""

    objective: SparseClassCounts
    dense_type: ClassVar[type[Criterion]]

    @abstractmethod
    def build_term(self, weight: exp.Expr) -> exp.Expr:
        """Return the term of a class that has `weight` on one side."""

    @abstractmethod
    def compute_max_term_sum(self, weight: float) -> float:
        """Return a bound on the sum of the absolute terms in a leaf of `weight`."""

    @abstractmethod
    def build_gain_from_terms(self, left: exp.Expr, right: exp.Expr, both: exp.Expr) -> exp.Expr:
        """Return the gain from the sums of terms on the `left`, on the `right` and on `both`."""

    def build_sums(self) -> list[exp.Expr]:
        """Return the aggregates that reduce the rows of a cell in `class_sequences.sql`.

        They are the cell's weight, what it adds to the left side's terms, and what it removes from
        the right side's. Sums 3 and 4 are the last two again, with missing values on the right.
        """
        before, remaining = "cumulative - s_0", "class_total - cumulative"
        changes = [
            self._build_change("cumulative", before),
            self._build_change(f"{remaining} + s_0", remaining),
        ]
        if self.objective.has_missing:
            remaining += " + missing_weight"
            changes += [
                self._build_change(
                    "cumulative - missing_weight", f"greatest({before} - missing_weight, 0)"
                ),
                # The cell of missing values has its own term, which `missing_sides.sql` moves.
                fill_expression(
                    "CASE WHEN cumulative = missing_weight THEN $missing ELSE $known END",
                    missing=self._round_term("s_0"),
                    known=self._build_change(f"{remaining} + s_0", remaining),
                ),
            ]
        text = "sum($change) / max(term_scale)"
        return [fill_expression("sum(s_0)"), *(fill_expression(text, change=c) for c in changes)]

    def compute_term_scale(self, leaf: TrainingNode) -> float:
        """Return the power of two by which the terms in `leaf` are multiplied before rounding."""
        return 2.0 ** (_EXACT_BITS - math.frexp(self.compute_max_term_sum(leaf.rows))[1])

    def build_gain(self) -> exp.Expr:
        left, right = "left_1", "right_2"
        if self.objective.has_missing:
            # For a categorical split both choices are equal, so its `variant` does not matter.
            text = "CASE WHEN variant IN ($missing_right, $missing_alone) THEN {} ELSE {} END"
            left, right = text.format("left_3", left), text.format("right_4", right)
        return self.build_gain_from_terms(*map(fill_expression, (left, right, "left_1 + right_1")))

    def compute_impurity(self, node: TrainingNode) -> float:
        return self.dense_type(self.objective).compute_impurity(node)

    def _build_change(self, larger: str, smaller: str) -> exp.Expr:
        return exp.Sub(this=self._round_term(larger), expression=self._round_term(smaller))

    def _round_term(self, weight: str) -> exp.Expr:
        term = self.build_term(fill_expression(weight))
        return fill_expression("floor($term * term_scale)", term=term)


class _SparseGini(SparseCriterion):
    dense_type = Gini

    def build_term(self, weight: exp.Expr) -> exp.Expr:
        return fill_expression("$weight * $weight", weight=weight)

    def compute_max_term_sum(self, weight: float) -> float:
        return weight**2

    def build_gain_from_terms(self, left: exp.Expr, right: exp.Expr, both: exp.Expr) -> exp.Expr:
        # With a common denominator, the numerator is exact for small integer counts.
        text = """greatest(
            ($left * right_rows + $right * left_rows) * (left_rows + right_rows)
                - $both * left_rows * right_rows,
            0
        ) / (left_rows * right_rows * (left_rows + right_rows))"""
        return fill_expression(text, left=left, right=right, both=both)


class _SparseEntropy(SparseCriterion):
    dense_type = Entropy

    def build_term(self, weight: exp.Expr) -> exp.Expr:
        return build_x_log_x(weight)

    def compute_max_term_sum(self, weight: float) -> float:
        return weight * (abs(math.log2(weight)) + math.log2(len(self.objective.labels)))

    def build_gain_from_terms(self, left: exp.Expr, right: exp.Expr, both: exp.Expr) -> exp.Expr:
        weights = ("left_rows + right_rows", "left_rows", "right_rows")
        total, left_total, right_total = (build_x_log_x(fill_expression(w)) for w in weights)
        return fill_expression(
            "$total - ($left_total + $right_total) + ($left + $right - $both)",
            total=total,
            left_total=left_total,
            right_total=right_total,
            left=left,
            right=right,
            both=both,
        )


_SPARSE_CRITERIA: dict[type[Criterion], type[SparseCriterion]] = {
    Gini: _SparseGini,
    Entropy: _SparseEntropy,
}


class _SparseSplitQueries(SplitQueries):
    _criterion: SparseCriterion

    @override
    def build_members(self) -> exp.Query:
        query = super().build_members()
        query.set("distinct", exp.Distinct())
        return query

    @override
    def _add_orderings(self, ordering: exp.Expr) -> tuple[exp.Expr, exp.Expr]:
        # The objective's sort key is a window, which would sort every row of every ordering.
        cells = self._fill(
            "splits/class_proportions",
            cells=self._select_cells(),
            attribute_filter=build_attribute_filter(self.sorted_categorical),
            orderings=self._table("orderings"),
        )
        return cells, build_column("proportion")

    @override
    def _combine_sequences(self, sequences: Sequence[exp.Query], keys: Sequence[str]) -> exp.Query:
        missing_weight = build_number(0)
        if self._criterion.objective.has_missing:
            missing_weight = fill_expression(
                """sum(CASE WHEN code < 0 AND shape = $threshold_shape THEN s_0 ELSE 0 END)
                OVER (PARTITION BY sequence_id, class)"""
            )
        return self._fill(
            "splits/class_sequences",
            sequences=build_union(sequences),
            keys=list(map(build_column, keys)),
            missing_weight=missing_weight,
            sum_k=self._criterion.build_sums(),
            leaves=self._table("leaves"),
        )

    @override
    def _build_subsets(self) -> exp.Query:
        return self._fill(
            "splits/class_subset_candidates",
            cells=self._select_cells(),
            attribute_filter=build_attribute_filter(self._dataset.categorical),
            subset_bits=self._table("subset_bits"),
            mask_count=2**MAX_EXHAUSTIVE_CATEGORIES,
            sum_k=self._criterion.build_sums(),
            leaves=self._table("leaves"),
        )


class SparseSplitter(Splitter):
    """Finds the same splits as `Splitter` for `class_list`, if `is_applicable` to `policies`."""

    queries_type = _SparseSplitQueries

    def __init__(self, class_list: ClassList, policies: Policies) -> None:
        objective = SparseClassCounts(class_list.dataset)
        self._criterion = _SPARSE_CRITERIA[type(policies.selector.criterion)](objective)
        selector = replace(policies.selector, criterion=self._criterion)
        super().__init__(class_list, replace(policies, selector=selector), objective)

    @staticmethod
    def is_applicable(dataset: BinnedDataset, policies: Policies) -> bool:
        """Return whether `dataset` has many classes, and `policies` need no column for each."""
        criterion = policies.selector.criterion
        return (
            len(dataset.objective.labels) >= max(dataset.plan.min_sparse_classes, 3)
            and type(criterion) in _SPARSE_CRITERIA
            and not (criterion.class_weights.factors or dataset.shapes.multiway)
        )

    @override
    def find_best_splits(self, leaves: Leaves, cell_count: int) -> dict[int, list[SplitInfo]]:
        splits = super().find_best_splits(leaves, cell_count)
        if not splits:
            return splits
        # A candidate's sums do not determine its class weights, so the rows are counted by branch.
        routing, table_name = RoutingTables(self._dataset), self._class_list.table_name
        for leaf_id, (best, *_) in splits.items():
            routing.add_outcomes(leaf_id, best.split, (2 * leaf_id, 2 * leaf_id + 1))
        row_count = self._class_list.row_count
        routing.send_tables(table_name, row_count)
        class_count = len(self.objective.labels)
        counts = {leaf_id: ([0.0] * class_count, [0.0] * class_count) for leaf_id in splits}
        attributes = routing.list_attributes(row_count)
        statement = self._tables.sql(self._build_branch_counts, table_name, attributes)
        for branch_id, label, weight in self._engine.run(statement):
            counts[branch_id // 2][branch_id % 2][label] = float(weight)
        for leaf_id, ranked in splits.items():
            ranked[0] = ranked[0]._replace(branch_sums=list(map(tuple, counts[leaf_id])))
        return splits

    def _build_branch_counts(self, table_name: str, attributes: Sequence[int]) -> exp.Expr:
        return fill_expression(
            "SELECT leaf, class, $weight FROM $rows AS moved_rows GROUP BY leaf, class",
            weight=build_sum_or_count(self.objective.terms["weight"]),
            rows=build_move_query(
                self._dataset, table_name, attributes, in_place=False, is_fractional=False
            ),
        )

    @override
    def _describe_leaves(self, leaves: Collection[TrainingNode]) -> dict[str, list[float | None]]:
        scales: list[float | None] = list(map(self._criterion.compute_term_scale, leaves))
        return super()._describe_leaves(leaves) | {"term_scale": scales}

    @override
    def _list_subsets(self, category_count: int) -> dict[int, int]:
        return super()._list_subsets(category_count) | {0: 2**category_count - 1}
