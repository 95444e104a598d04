"""The two inputs that configure a fit: the user's parameters, and the performance thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TrainingPlan:
    """The sizes at which training switches to another query plan. Tests lower them."""

    max_case_values: int = 12
    """Up to this many distinct values, a CASE finds a code faster than a join."""
    max_joins: int = 24
    """Dictionary joins per statement. Planning time grows faster than their number."""
    max_profiled_columns: int = 400
    max_gridded_columns: int = 50
    """Columns per statement when profiling, and when counting grid cells."""
    profile_sample_rows: int = 65_536
    """In a table several times larger, duplicates and bins are estimated from this many rows."""
    min_merged_copies: float = 1.5
    """Before sampling, equal rows are merged if a typical row has this many."""
    min_gridded_timestamp_rows: int = 100_000
    """From this total weight, timestamps are binned on a grid and not sorted."""

    min_rows_per_code: int = 3
    """With fewer, pre-aggregating an attribute's rows by class would merge too few of them."""
    min_subtraction_rows: int = 30_000
    """Below this, a level costs only its statements, so it uses the simplest ones."""
    min_open_fraction: float = 0.2
    """When fewer of its rows are in open leaves, the class list is rewritten without the rest."""

    min_sparse_classes: int = 12
    """From this many classes, a histogram has a row and not a column per class."""
    min_skipped_codes: int = 2_000_000
    """If it skips this many codes, a statement is rendered again for only a level's attributes."""

    max_view_depth: int = 24
    max_view_branches: int = 24
    max_view_constants: int = 6_000
    """The largest CASE with which a view finds each row's leaf."""

    max_refit_rows: int = 100_000
    """Above this total weight, thresholds are not refitted."""
    max_scanned_leaves: int = 4096
    """A larger tree's thresholds are neither refitted nor rounded, which takes a CASE per scan."""

    max_case_splits: int = 24
    max_join_flags: int = 100_000
    """Above this many splits, DuckDB routes rows through a tree by a join per level, unless its
    categorical splits have more codes than this in total."""

    block_size: int = 32
    min_filtered_codes: int = 4096
    min_filtered_cells: int = 200_000
    min_filtered_length: int = 256
    """`filtered_sequences.sql` is used from this many codes per attribute, cells per level and
    cells per sequence."""

    fractions_per_row: int = 4
    min_fraction_budget: int = 1_000_000
    """C4.5 stores this many fractional rows per training row, and at least this many in total."""
    min_deactivation_rows: int = 100_000
    """Copying this many rows costs as much as the statements that would deactivate them."""


@dataclass(frozen=True)
class Settings:
    """An estimator's validated parameters. The estimators document them."""

    pruning: str | None = None
    max_depth: int | None = None
    min_samples_leaf: float = 1
    max_leaf_nodes: int | None = None
    max_bins: int | None = 256
    class_weight: Mapping[Any, float] | str | None = None
    costs: Any = None
    confidence: float = 0.25
    subtree_raising: bool = True
    size_penalty: float = 1.0
    max_node_samples: int | None = None
    monotonic_cst: Any = None
    forced_splits: Any = None
    plan: TrainingPlan = field(default_factory=TrainingPlan)
