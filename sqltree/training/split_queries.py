"""Assembles the templates in `queries/splits/` into the statements that search for splits.

Histogram cells are sorted into sequences, whose running sums give the candidate splits. The
selector then keeps each attribute's best candidate, and ranks the attributes of each leaf.
"""

from collections.abc import Iterable, Sequence, Set

from sqlglot import exp

from sqltree.limits import MAX_BINS
from sqltree.queries.aggregates import build_row_terms
from sqltree.queries.expressions import (
    build_cast,
    build_column,
    build_number,
    build_select,
    build_union,
)
from sqltree.queries.template import (
    MISSING_CODE,
    MissingSide,
    Placeholder,
    fill_expression,
    fill_template,
)
from sqltree.training.criteria import build_entropy, build_x_log_x
from sqltree.training.dataset import (
    BinnedDataset,
    MissingValueRule,
    build_code_column,
    build_value_column,
    switch_on_attribute,
)
from sqltree.training.objectives import Objective
from sqltree.training.policies import WEIGHT_TOLERANCE, Policies, SplitConstraints

MAX_EXHAUSTIVE_CATEGORIES = 10
"""With more than two classes, all subsets of up to this many categories are tried."""
MAX_RIVAL_CATEGORIES = 12
"""A rival split on more categories keeps no values, which could be personal data."""


class SplitQueries:
    """Builds the split search for `dataset` under `policies`, from the sums of `objective`."""

    def __init__(self, dataset: BinnedDataset, policies: Policies, objective: Objective) -> None:
        self._dataset = dataset
        self._objective = objective
        self._policies = policies
        self._selector = policies.selector
        self._criterion = policies.selector.criterion
        self._table = dataset.tables.table
        self._dialect = dataset.tables.engine.dialect
        self._ordered = dataset.attributes.keys() - dataset.categorical

        subsetted = frozenset() if dataset.shapes.multiway else dataset.categorical
        self.ordering_count = self._objective.ordering_count if subsetted else 1
        max_exhaustive = MAX_EXHAUSTIVE_CATEGORIES if self.ordering_count > 1 else 0
        self.sorted_categorical = {
            index
            for index in subsetted
            if dataset.attributes[index].code_count + (index in dataset.with_missing)
            > max_exhaustive
        }
        """The categorical attributes whose candidates are prefixes of orderings."""
        # The bound assumes that every threshold between blocks is allowed.
        is_bounded = type(policies.constraints) is SplitConstraints and (
            self._criterion.build_gain_upper_bound() is not None
        )
        self._filterable = {
            index
            for index in (self._ordered - dataset.with_missing if is_bounded else ())
            if dataset.attributes[index].code_count >= dataset.plan.min_filtered_codes
        }

    def should_filter(self, cell_count: int, leaf_count: int) -> bool:
        """Return whether a level of this size gains from `filtered_sequences.sql`."""
        plan, sequence_count = self._dataset.plan, leaf_count * len(self._filterable)
        min_cells = max(plan.min_filtered_cells, sequence_count * plan.min_filtered_length)
        return sequence_count > 0 and cell_count >= min_cells

    def build_top_splits(self, partition_count: int, is_filtered: bool) -> exp.Query:
        """Return the query for the best few splits of each leaf, from the table "histograms"."""
        numeric = [self._build_numeric_sequences(is_filtered)] if self._ordered else []
        categorical = [self._build_category_sequences()] if self.sorted_categorical else []
        # Numbers sort faster without categories, which outweighs a longer plan if they are many.
        is_combined = partition_count == 1 and numeric and categorical
        candidates = []
        if numeric:
            keys = ["value", "code"] if is_combined else ["code"]
            sequences = numeric + categorical if is_combined else numeric
            prefixes = self._build_prefixes(sequences, keys, partition_count)
            candidates.append(self._assign_missing(prefixes, self._select_cells(), self._ordered))
        if categorical and not is_combined:
            candidates.append(self._build_prefixes(categorical, ["value", "code"], partition_count))
        if self.ordering_count > 1:
            candidates.append(self._build_subsets())
        splits = [self._select_best(build_union(candidates))] if candidates else []
        if self._dataset.categorical and self._dataset.shapes.multiway:
            splits.append(self._build_multiway_splits())
        return self._select_top(build_union(splits), bool(self._dataset.refined))

    def build_members(self) -> exp.Query:
        """Return the query for the categories of the splits in the table "top_splits"."""
        attributes = self._dataset.attributes
        low_cardinality = [
            build_number(index)
            for index in sorted(self._dataset.categorical)
            if attributes[index].code_count <= MAX_RIVAL_CATEGORIES
            or not self._dataset.features[index].categorical
        ]
        return self._fill(
            "splits/multiway_members" if self._dataset.shapes.multiway else "splits/subset_members",
            top_splits=self._table("top_splits"),
            # A filter skips the cells of ordered attributes faster than the join would.
            histograms=build_select([exp.Star()], self._table("histograms")).where(
                build_attribute_filter(self._dataset.categorical), copy=False
            ),
            low_cardinality=low_cardinality or [build_number(-1)],
            sort_key=self._objective.build_sort_key(build_column("variant")),
        )

    def build_refinement_histograms(self, table_name: str, indexes: Sequence[int]) -> exp.Query:
        """Return the histograms of the table "bin_ranges", whose attributes are among `indexes`.

        The rows come from the class list `table_name`.
        """
        objective = self._objective
        columns = [*objective.columns, *(build_value_column(index).name for index in indexes)]
        rows = fill_expression(
            """SELECT lists.leaf, $columns, attribute, low, high, $code AS code
            FROM $lists AS lists JOIN $ranges AS ranges ON ranges.leaf = lists.leaf""",
            columns=[build_column(name, "lists") for name in columns],
            code=switch_on_attribute(indexes, build_code_column),
            lists=self._table(table_name),
            ranges=self._table("bin_ranges"),
        )
        return self._fill_cells(
            "histograms/refinement_histograms",
            rows=self._dialect.add_join_barrier(rows),
            value=switch_on_attribute(indexes, build_value_column),
            objective_columns=[
                *map(build_column, objective.keys),
                *build_row_terms(objective.terms),
            ],
            sum_k=objective.build_cell_sums(),
            histograms=self._table("histograms"),
            bin_ranges=self._table("bin_ranges"),
        )

    def build_refined_splits(self, partition_count: int) -> exp.Query:
        """As `build_top_splits`, from the table "refinement_histograms"."""
        cells, value = self._table("refinement_histograms"), build_column("value")
        sequences = [self._sort_cells(cells, value, exp.true())]
        prefixes = self._build_prefixes(sequences, ["code", "value"], partition_count)
        candidates = self._assign_missing(prefixes, cells, self._dataset.refined)
        return self._select_top(self._select_best(candidates), False)

    def _build_numeric_sequences(self, is_filtered: bool) -> exp.Query:
        if not is_filtered:
            return self._sort_histograms(self._ordered)
        upper_bound = self._criterion.build_gain_upper_bound()
        assert upper_bound
        filtered = self._fill(
            "splits/filtered_sequences",
            sequences=self._sort_histograms(self._filterable),
            block_size=self._dataset.plan.block_size,
            side_sizes=self._criterion.build_side_sizes(),
            min_rows=self._selector.build_min_side_rows(),
            gain=self._criterion.build_gain(),
            upper_bound=upper_bound,
        )
        others = self._ordered - self._filterable
        return build_union([filtered, self._sort_histograms(others)]) if others else filtered

    def _sort_histograms(self, indexes: Set[int]) -> exp.Query:
        is_everything = indexes == self._dataset.attributes.keys()
        condition = exp.true() if is_everything else build_attribute_filter(indexes)
        return self._sort_cells(self._select_cells(), build_cast(exp.Null(), "DOUBLE"), condition)

    def _sort_cells(self, cells: exp.Expr, value: exp.Expr, condition: exp.Expr) -> exp.Query:
        return self._fill_cells(
            "splits/numeric_sequences",
            sequence_id=self._build_sequence_id(build_number(0)),
            value=value,
            cells=cells,
            attribute_filter=condition,
        )

    def _build_category_sequences(self) -> exp.Query:
        ordering = build_column("ordering") if self.ordering_count > 1 else build_number(0)
        cells, sort_key = self._add_orderings(ordering.copy())
        return self._fill_cells(
            "splits/category_sequences",
            sequence_id=self._build_sequence_id(ordering),
            ordering=ordering,
            sort_key=sort_key,
            cells=cells,
            attribute_filter=build_attribute_filter(self.sorted_categorical),
        )

    def _add_orderings(self, ordering: exp.Expr) -> tuple[exp.Expr, exp.Expr]:
        """Return the cells once for each `ordering` of their leaf, and their sort key in it."""
        cells = self._select_cells()
        if self.ordering_count > 1:
            cells = fill_expression(
                """SELECT cells.*, ordering
                FROM $cells AS cells JOIN $orderings AS orderings ON orderings.leaf = cells.leaf""",
                cells=cells,
                orderings=self._table("orderings"),
            )
        return cells, self._objective.build_sort_key(ordering)

    def _build_sequence_id(self, ordering: exp.Expr) -> exp.Expr:
        """Pack leaf, attribute and `ordering` into one integer, which sorts and joins faster."""
        attribute_count = max(self._dataset.attributes) + 1
        text = "CAST(leaf AS BIGINT) * $attribute_count + attribute"
        if self.ordering_count > 1:
            text = f"({text}) * $ordering_count + $ordering"
        return fill_expression(
            text,
            attribute_count=attribute_count,
            ordering_count=self.ordering_count,
            ordering=ordering,
        )

    def _build_prefixes(
        self, sequences: Sequence[exp.Query], keys: Sequence[str], partition_count: int
    ) -> exp.Query:
        columns: list[exp.Expr] = [build_column(key) for key in keys]
        running_sums = self._fill("splits/running_sums", keys=columns)
        if self._dialect.streams_running_sums:
            text = "hash(sequence_id) % $count = $index" if partition_count > 1 else "TRUE"
            running_sums = build_union(
                [
                    self._fill(
                        "splits/running_sums_streamed",
                        keys=columns,
                        in_partition=fill_expression(text, count=partition_count, index=index),
                    )
                    for index in range(partition_count)
                ]
            )
        return self._fill(
            "splits/prefix_candidates",
            sequences=self._combine_sequences(sequences, keys),
            cumulative_weight=self._objective.build_row_weight("cumulative"),
            running_sums=running_sums,
        )

    def _combine_sequences(self, sequences: Sequence[exp.Query], keys: Sequence[str]) -> exp.Query:
        """Return `sequences`, whose order is by `keys`, as one query with a row per cell."""
        return build_union(sequences)

    def _assign_missing(
        self, candidates: exp.Query, cells: exp.Expr, indexes: Set[int]
    ) -> exp.Query:
        if not (indexes := indexes & self._dataset.with_missing):
            return candidates
        is_missing = fill_expression("code < 0 AND $filter", filter=build_attribute_filter(indexes))
        missing_cells = self._sort_cells(cells, build_cast(exp.Null(), "DOUBLE"), is_missing)
        sides = [MissingSide.LEFT, MissingSide.RIGHT]
        if self._dataset.shapes.missing_values is MissingValueRule.FRACTIONAL:
            sides = [MissingSide.NEITHER]
        return self._fill(
            "splits/missing_sides",
            candidates=candidates,
            missing_cells=self._combine_sequences([missing_cells], ["code"]),
            sides=self._dialect.build_inline_table({"side": ("INT", list(map(int, sides)))}),
            right_rows=self._objective.build_row_weight("right"),
        )

    def _build_subsets(self) -> exp.Query:
        return self._fill(
            "splits/subset_candidates",
            cells=self._select_cells(),
            attribute_filter=build_attribute_filter(self._dataset.categorical),
            subset_bits=self._table("subset_bits"),
            mask_count=2**MAX_EXHAUSTIVE_CATEGORIES,
        )

    def _build_multiway_splits(self) -> exp.Query:
        has_missing_branch = self._dataset.shapes.missing_values is MissingValueRule.OWN_BRANCH
        return self._fill(
            "splits/multiway_splits",
            cells=self._select_cells(),
            attribute_filter=build_attribute_filter(self._dataset.categorical),
            first_code=MISSING_CODE if has_missing_branch else 0,
            rows=self._objective.build_row_weight("s"),
            min_rows=self._selector.min_leaf_rows - WEIGHT_TOLERANCE,
            min_large_branches=self._selector.build_min_large_branches(),
            entropy=build_entropy(self._criterion.build_counts("s")),
            branch_bits=build_x_log_x(self._criterion.build_weight("s")),
        )

    def _select_cells(self) -> exp.Expr:
        return self._policies.constraints.filter_cells(self._table("histograms"))

    def _select_best(self, candidates: exp.Query) -> exp.Query:
        allowed = self._policies.constraints.filter_candidates(candidates)
        return self._selector.select_best_splits(allowed)

    def _select_top(self, splits: exp.Query, includes_unsplittable_bins: bool) -> exp.Query:
        is_mixed_bin: exp.Expr = exp.false()
        if includes_unsplittable_bins:
            is_mixed_bin = fill_expression(
                "attribute * $stride + code IN (SELECT attribute * $stride + code FROM $bins)",
                stride=MAX_BINS,
                bins=self._table("mixed_bins"),
            )
        return self._fill(
            "splits/top_splits",
            ranked_splits=self._selector.rank_splits(splits, self._table("leaves")),
            max_rank=1 + self._policies.rival_count,
            is_mixed_bin=is_mixed_bin,
        )

    def _fill(self, template: str, **values: Placeholder) -> exp.Query:
        return fill_template(template, self._objective.sum_count, **values)

    def _fill_cells(self, template: str, **values: Placeholder) -> exp.Query:
        """Fill a `template` whose rows have the keys and sums of the histograms."""
        keys = list(map(build_column, self._objective.cell_keys))
        return fill_template(template, self._objective.cell_sum_count, cell_keys=keys, **values)


def build_attribute_filter(indexes: Iterable[int]) -> exp.Expr:
    """Return the condition that a row's `attribute` is one of `indexes`."""
    ordered = sorted(indexes)
    if ordered[-1] - ordered[0] < len(ordered):
        return fill_expression("attribute BETWEEN $low AND $high", low=ordered[0], high=ordered[-1])
    return exp.In(this=build_column("attribute"), expressions=list(map(build_number, ordered)))
