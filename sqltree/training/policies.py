"""The parts that an algorithm plugs into the level loop, besides its criterion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlglot import exp

from sqltree.model.training_node import TrainingNode
from sqltree.queries.expressions import build_cast, build_column, build_number
from sqltree.queries.template import Placeholder, fill_template
from sqltree.training.criteria import Criterion

WEIGHT_TOLERANCE = 1e-6
"""A leaf may be this much too small, because quantized weights may not sum to an integer."""


@dataclass
class SplitSelector:
    """Builds the SQL that selects splits. This base class selects the highest gain."""

    criterion: Criterion
    min_leaf_rows: float

    def build_min_side_rows(self) -> exp.Expr:
        """Return the minimum for `left_rows` and `right_rows` of a binary split."""
        return build_number(self.min_leaf_rows - WEIGHT_TOLERANCE)

    def build_min_large_branches(self) -> exp.Expr:
        """Return how many branches of a multiway split need `min_leaf_rows`."""
        return build_column("branch_count")

    def select_best_splits(self, candidates: exp.Query, **overrides: Placeholder) -> exp.Query:
        """Select each attribute's best binary split in each leaf.

        Args:
            candidates: Rows as in `prefix_candidates.sql`.
            **overrides: Other values for the placeholders of `best_splits.sql`.
        """
        values: dict[str, Placeholder] = {
            "candidates": candidates,
            "side_sizes": self.criterion.build_side_sizes(),
            "min_rows": self.build_min_side_rows(),
            "gain": self.criterion.build_gain(),
            "tie_breakers": [],
            "branch_bits": build_cast(exp.Null(), "DOUBLE"),
            "choice_bits": build_column("choice_bits"),
        }
        sum_count = self.criterion.objective.sum_count
        return fill_template("splits/best_splits", sum_count, **values | overrides)

    def rank_splits(self, splits: exp.Query, leaves: exp.Table) -> exp.Query:
        """Add `rounded_gain`, `is_admissible` and `split_rank` to each attribute's best split.

        Args:
            splits: Rows as in `best_splits.sql`.
            leaves: The table with the `weight`, `impurity` and `sample_fraction` of each leaf.
        """
        return fill_template("splits/rank_by_gain", splits=splits, leaves=leaves)


@dataclass
class StoppingRule:
    """Decides in Python which nodes are split."""

    max_depth: int | None
    min_leaf_rows: float

    def is_open(self, node: TrainingNode) -> bool:
        """Return whether to search for a split of the leaf `node`."""
        is_impure = node.variance > 0 or sum(count > 0 for count in node.counts) > 1
        has_depth_left = node.depth < (math.inf if self.max_depth is None else self.max_depth)
        has_rows = node.rows >= 2 * self.min_leaf_rows - WEIGHT_TOLERANCE
        return is_impure and has_depth_left and has_rows

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        """Return whether `node` keeps the split just given to it, which the selector flagged."""
        return is_admissible


class SplitConstraints:
    """Restricts the candidate splits in SQL. This base class allows all of them.

    The SQL is rendered once, so values that vary by leaf go in a table that `send_level` writes.
    """

    def send_level(self, leaves: Mapping[int, TrainingNode]) -> None:
        """Write the tables that the filters read, for the open `leaves` by id."""

    def filter_cells(self, histograms: exp.Table) -> exp.Expr:
        """Return the rows of `histograms` for the attributes that each leaf may split on."""
        return histograms

    def filter_candidates(self, candidates: exp.Query) -> exp.Query:
        """Return the allowed rows of `candidates`, which are as in `prefix_candidates.sql`."""
        return candidates


@dataclass(frozen=True)
class Policies:
    """Everything that `TreeGrower` needs to know about an algorithm."""

    selector: SplitSelector
    stopping: StoppingRule
    constraints: SplitConstraints = field(default_factory=SplitConstraints)
    rival_count: int = 3
    """How many runner-up splits each node records."""
