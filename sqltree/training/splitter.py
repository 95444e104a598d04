"""Runs the split search for all open leaves, and decodes the best few splits of each."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import ClassVar, NamedTuple

from sqlglot import exp

from sqltree.engines.base import Row
from sqltree.model.training_node import (
    BinnedSplit,
    CategoricalSplit,
    Sums,
    ThresholdSplit,
    TrainingNode,
)
from sqltree.model.tree import Fallback
from sqltree.queries.expressions import build_select
from sqltree.queries.statement import Statement
from sqltree.queries.template import MISSING_CODE, MissingSide, Shape
from sqltree.training.class_list import ClassList, Leaves
from sqltree.training.dataset import MissingValueRule
from sqltree.training.objectives import Objective
from sqltree.training.policies import Policies
from sqltree.training.routing import select_attributes
from sqltree.training.split_queries import MAX_EXHAUSTIVE_CATEGORIES, SplitQueries

_MAX_ORDERINGS = 32
"""A leaf with more classes orders categories by its most frequent classes only."""
_UNSPLITTABLE_RANK, _BEST_RANK = 0, 1


class SplitInfo(NamedTuple):
    """A split of a leaf, with its score."""

    split: BinnedSplit
    branch_sums: Sequence[Sums]
    """The sums of each branch, without the rows that are divided among all branches."""
    gain: float
    choice_bits: float
    is_admissible: bool


class _RankedSplit(NamedTuple):
    """A row of `top_splits.sql`."""

    leaf: int
    rank: int
    attribute: int
    shape: int
    variant: int
    code: int
    value: float | None
    gain: float
    choice_bits: float
    is_admissible: int
    sums: Row


class Splitter:
    """Finds splits for the leaves of `class_list` under `policies`, from `objective`'s sums."""

    queries_type: ClassVar[type[SplitQueries]] = SplitQueries

    def __init__(self, class_list: ClassList, policies: Policies, objective: Objective) -> None:
        self.objective = objective
        self._class_list = class_list
        self._dataset = dataset = class_list.dataset
        self._tables = dataset.tables
        self._engine = dataset.tables.engine
        self._policies = policies
        self._queries = self.queries_type(dataset, policies, objective)
        if dataset.refined:
            bins = [(i, code) for i in dataset.refined for code in dataset.attributes[i].mixed_bins]
            self._send_integers("mixed_bins", ("attribute", "code"), bins)
        if self._queries.ordering_count > 1:
            self._send_subset_bits()

    def send_leaves(self, open_leaves: Leaves) -> None:
        """Write the tables that describe the level of `open_leaves` to the SQL."""
        level = self._class_list.level
        leaves, statistics = level.leaves, self._describe_leaves(level.leaves.values())
        columns: dict[str, tuple[str, Sequence[float | None]]] = {"leaf": ("INT", list(leaves))}
        columns |= {name: ("DOUBLE", values) for name, values in statistics.items()}
        if level.largest_siblings:
            columns["is_open"] = "INT", [int(leaf_id in open_leaves) for leaf_id in leaves]
            columns["largest_sibling"] = "INT", list(map(level.largest_siblings.get, leaves))
        self._tables.send("leaves", columns)
        if self._queries.sorted_categorical and self._queries.ordering_count > 1:
            self._send_orderings(open_leaves)

    def _describe_leaves(self, leaves: Collection[TrainingNode]) -> dict[str, list[float | None]]:
        criterion = self._policies.selector.criterion
        return {
            "weight": list(map(criterion.compute_weight, leaves)),
            "sample_fraction": [leaf.sample_fraction for leaf in leaves],
            # NULL keeps a pure root, whose rows are scanned too, from dividing by 0.
            "impurity": [criterion.compute_impurity(leaf) or None for leaf in leaves],
        }

    def find_best_splits(self, leaves: Leaves, cell_count: int) -> dict[int, list[SplitInfo]]:
        """Return the best split and then its rivals, for each of `leaves` that has a split.

        Args:
            leaves: The open leaves.
            cell_count: The number of rows in the table "histograms".
        """
        self._policies.constraints.send_level(leaves)
        tables, queries = self._tables, self._queries
        partition_count = self._engine.get_partition_count(cell_count)
        is_filtered = queries.should_filter(cell_count, len(leaves))
        statement = tables.sql(queries.build_top_splits, partition_count, is_filtered)
        if self._dataset.categorical:
            tables.write("top_splits", statement)
            statement = tables.sql(self._select_top_splits)
        ranked = self._refine_thresholds(
            [r for r in self._fetch_splits(statement) if r.leaf in leaves]
        )
        # Refinement is the level's peak of memory, so the categories are fetched after it.
        members: dict[Row, list[Row]] = defaultdict(list)
        if any(row.shape != Shape.THRESHOLD for row in ranked):
            for member in self._engine.run(tables.sql(queries.build_members)):
                members[member[:2]].append(member[2:])
        splits = defaultdict(list)
        for row in ranked:
            splits[row.leaf].append(
                self._decode_split(row, sorted(members[row.leaf, row.attribute]))
            )
        return splits

    def _select_top_splits(self) -> exp.Query:
        return build_select([exp.Star()], self._tables.table("top_splits"))

    def _fetch_splits(self, statement: Statement) -> list[_RankedSplit]:
        rows = self._engine.run(statement)
        return sorted(_RankedSplit._make((*row[:10], row[10:])) for row in rows)

    def _refine_thresholds(self, ranked: list[_RankedSplit]) -> list[_RankedSplit]:
        """Evaluate every distinct value in the two bins beside each best threshold."""
        refined: list[_RankedSplit] = []
        if ranges := [bins for row in ranked if (bins := self._find_bin_range(row))]:
            tables, queries = self._tables, self._queries
            self._send_integers("bin_ranges", ("leaf", "attribute", "low", "high"), ranges)
            dataset, class_list = self._dataset, self._class_list
            used = {attribute for _, attribute, *_ in ranges}
            indexes = select_attributes(dataset, dataset.refined, used, class_list.row_count)
            statement = tables.sql(
                queries.build_refinement_histograms, class_list.table_name, indexes
            )
            cell_count = tables.write("refinement_histograms", statement)
            partition_count = self._engine.get_partition_count(cell_count)
            refined = self._fetch_splits(tables.sql(queries.build_refined_splits, partition_count))
        by_leaf = {leaf: list(rows) for leaf, rows in groupby(refined, lambda row: row.leaf)}
        return [
            *_merge_splits(list(rows), by_leaf.get(leaf, ()))[: 1 + self._policies.rival_count]
            for leaf, rows in groupby(ranked, lambda row: row.leaf)
        ]

    def _find_bin_range(self, row: _RankedSplit) -> tuple[int, int, int, int] | None:
        """Return the leaf, the attribute, and the first and last bin to refine, if any."""
        if row.rank > _BEST_RANK or row.attribute not in self._dataset.refined:
            return None
        attribute, codes = self._dataset.attributes[row.attribute], [row.code]
        if row.rank == _BEST_RANK:
            codes.append(attribute.find_next_code(row.code))
        codes = [code for code in codes if code in attribute.mixed_bins]
        return (row.leaf, row.attribute, codes[0], codes[-1]) if codes else None

    def _decode_split(self, row: _RankedSplit, members: Sequence[Row]) -> SplitInfo:
        half = len(row.sums) // 2
        sums: Sequence[Sums] = (row.sums[:half], row.sums[half:])
        split: BinnedSplit
        if row.shape == Shape.THRESHOLD:
            split = self._decode_threshold(row, sums)
        elif not members:
            split = CategoricalSplit(row.attribute, (), Fallback.STAY, Fallback.STAY)
        elif row.shape == Shape.MULTIWAY:
            split, sums = self._decode_multiway(row.attribute, members)
        else:
            if row.shape == Shape.SUBSET:
                members = [(code, row.code >> bit & 1) for bit, (code, _) in enumerate(members)]
            split, sums = self._decode_subset(row.attribute, members, sums)
        return SplitInfo(split, sums, row.gain, row.choice_bits, bool(row.is_admissible))

    def _decode_threshold(self, row: _RankedSplit, sums: Sequence[Sums]) -> ThresholdSplit:
        missing: int | Fallback = int(row.variant != MissingSide.LEFT)
        if self._dataset.shapes.missing_values is MissingValueRule.FRACTIONAL:
            missing = Fallback.SPREAD
        elif row.variant == MissingSide.ABSENT:
            missing = self._find_larger_branch(sums)
        only_missing = row.variant == MissingSide.ALONE
        return ThresholdSplit(row.attribute, row.code, row.value, missing, only_missing)

    def _decode_subset(
        self, attribute: int, members: Sequence[Row], sums: Sequence[Sums]
    ) -> tuple[BinnedSplit, Sequence[Sums]]:
        groups = [tuple(code for code, left in members if left == side) for side in (True, False)]
        # The branch with the lowest code comes first, whichever ordering found the subset.
        if next(code for code, _ in members if code != MISSING_CODE) in groups[1]:
            groups, sums = groups[::-1], sums[::-1]
        larger = self._find_larger_branch(sums)
        missing = next((side for side in (0, 1) if MISSING_CODE in groups[side]), larger)
        return CategoricalSplit(attribute, tuple(groups), missing, unseen=larger), sums

    def _decode_multiway(
        self, attribute: int, cells: Sequence[Row]
    ) -> tuple[BinnedSplit, Sequence[Sums]]:
        branches = [cell for cell in cells if cell[0] != MISSING_CODE]
        missing: int | Fallback = Fallback.STAY
        if self._dataset.shapes.missing_values is MissingValueRule.FRACTIONAL:
            missing = Fallback.SPREAD
        elif len(branches) < len(cells):
            missing = len(branches)
            branches.append(cells[0])
        groups = tuple((cell[0],) for cell in branches)
        split = CategoricalSplit(attribute, groups, missing, Fallback.STAY)
        return split, [cell[1:] for cell in branches]

    def _find_larger_branch(self, sums: Sequence[Sums]) -> int:
        left, right = map(self.objective.compute_row_weight, sums)
        return int(right > left)

    def _send_integers(self, table: str, names: Sequence[str], rows: Sequence[Row]) -> None:
        self._tables.send_rows(table, dict.fromkeys(names, "INT"), rows)

    def _send_subset_bits(self) -> None:
        bits = [
            (category_count, mask, bit_index)
            for category_count in range(2, MAX_EXHAUSTIVE_CATEGORIES + 1)
            for mask, members in self._list_subsets(category_count).items()
            for bit_index in range(category_count)
            if members >> bit_index & 1
        ]
        self._send_integers("subset_bits", ("category_count", "mask", "bit_index"), bits)

    def _list_subsets(self, category_count: int) -> dict[int, int]:
        """Return the bits of the categories in each subset, by the subset's `mask`."""
        return {mask: mask for mask in range(1, 2 ** (category_count - 1))}

    def _send_orderings(self, leaves: Leaves) -> None:
        orderings = []
        for leaf_id, leaf in leaves.items():
            labels = [label for label, count in enumerate(leaf.counts) if count]
            labels.sort(key=lambda label: -leaf.counts[label])
            orderings += [(leaf_id, label) for label in labels[:_MAX_ORDERINGS]]
        self._send_integers("orderings", ("leaf", "ordering"), orderings)


def _merge_splits(
    binned: Sequence[_RankedSplit], refined: Sequence[_RankedSplit]
) -> list[_RankedSplit]:
    """Return one leaf's splits, best first, with `refined` thresholds in place of bin edges."""
    splits = [row for row in binned if row.rank != _UNSPLITTABLE_RANK]
    inside_bins = []
    for row in refined:
        if splits and row.attribute == splits[0].attribute:
            # Moving a threshold within its bins is not charged as a further choice.
            best = splits[0]
            splits[0] = row._replace(choice_bits=best.choice_bits, is_admissible=best.is_admissible)
        else:
            inside_bins.append(row)
    if inside_bins and (not splits or _get_score(inside_bins[0]) > _get_score(splits[0])):
        splits.insert(0, inside_bins[0])
    return splits


def _get_score(row: _RankedSplit) -> tuple[int, float]:
    return row.is_admissible, row.gain
