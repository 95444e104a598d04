"""What forests and boosting share: the table of distinct rows, and row and feature sampling."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import cast

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Metadata
from sqltree.model.training_node import TrainingNode
from sqltree.model.tree import Model
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_select,
    build_sum,
)
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.source import Source
from sqltree.training.class_weights import ClassWeights, compute_class_weights
from sqltree.training.dataset import BinnedDataset, build_code_column
from sqltree.training.fit import Trainer
from sqltree.training.grower import Progress
from sqltree.training.leaf_scan import sum_by_leaf
from sqltree.training.monotonic import record_positive_class
from sqltree.training.objectives import SquaredError
from sqltree.training.plan import Settings
from sqltree.training.policies import SplitConstraints
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import HASH_RANGE, TrainingRows, quantize_weight

_MIN_UNSTORED_ROWS = 400_000
"""From this size, bins come from a sample, and the source is binned as it is merged."""
_MIN_BINS, _MAX_BINS = 64, 255
_RARE_CLASS_FRACTION = 1 / 4
"""A sample gives each class at least this fraction of an equal part, or all its rows."""


@dataclass(frozen=True)
class EnsembleSettings(Settings):
    """An ensemble's validated parameters. The estimators document them."""

    n_estimators: int = 100
    max_features: int | float | str | None = None
    max_samples: int | float | None = None
    max_rows: int | None = None
    random_state: int | None = 0
    learning_rate: float = 1.0
    l2_regularization: float = 0.0
    early_stopping: bool = False
    has_automatic_bins: bool = False
    has_automatic_depth: bool = False


@dataclass(frozen=True, kw_only=True)
class _MergedDataset(BinnedDataset):
    """A dataset that is stored as `rows`, so that the fit can release the source's snapshot."""

    rows: DistinctRows


@dataclass(frozen=True)
class EnsembleTrainer(Trainer):
    """Fits many trees, which split at bin edges."""

    settings: EnsembleSettings
    has_numeric_target: bool

    @property
    def is_regression(self) -> bool:
        return self.has_numeric_target

    def fit_model(
        self, source: Source, roles: ColumnRoles, progress: Progress, keep_lists: str | None
    ) -> Model:
        if roles.groups or keep_lists is not None:
            name = "group_by" if roles.groups else "keep_lists"
            raise InputError(
                f"{name} needs a single-tree estimator, such as SLIQClassifier, not an ensemble."
            )
        return super().fit_model(source, roles, progress, keep_lists)

    def uses_sampling(self, rows: TrainingRows, roles: ColumnRoles) -> bool:
        return rows.row_count > min(self.settings.max_rows or math.inf, _MIN_UNSTORED_ROWS)

    def create_dataset(self, rows: TrainingRows, roles: ColumnRoles) -> BinnedDataset:
        settings = self.settings
        if settings.has_automatic_bins:
            # A level's cost grows with its bins, and a small table cannot place finer thresholds.
            max_bins = min(max(math.isqrt(round(rows.total_weight)), _MIN_BINS), _MAX_BINS)
            settings = replace(settings, max_bins=max_bins)
        dataset = Trainer.create_dataset(replace(self, settings=settings), rows, roles)
        distinct_rows = DistinctRows(dataset, settings)
        return _MergedDataset(**vars(distinct_rows.dataset), rows=distinct_rows)

    def grow_model(self, dataset: BinnedDataset, metadata: Metadata, progress: Progress) -> Model:
        settings, rows = self.settings, cast(_MergedDataset, dataset).rows
        class_weights = compute_class_weights(settings, metadata.classes, rows.root.counts)
        metadata = replace(
            record_positive_class(settings.monotonic_cst, metadata, rows.root.counts),
            decision_costs=class_weights.costs.costs,
            cautions=metadata.cautions + class_weights.cautions,
        )
        return self._grow_ensemble(rows, metadata, class_weights, progress)

    @abstractmethod
    def _grow_ensemble(
        self, rows: DistinctRows, metadata: Metadata, weights: ClassWeights, progress: Progress
    ) -> Model: ...


class DistinctRows:
    """Writes the table "distinct_rows" from `dataset`. `distinct_rows.sql` lists its columns."""

    def __init__(self, dataset: BinnedDataset, settings: EnsembleSettings) -> None:
        self.dataset = replace(dataset, refined=frozenset(), query=None)
        self.random = Random(settings.random_state or 0)
        """The source of every seed of the fit."""
        self.root = dataset.objective.create_node(sum_by_leaf(dataset, dataset.table)[0], None)
        """The target's exact statistics over all rows."""
        minimum = settings.min_samples_leaf
        self.min_leaf_rows = minimum * self.root.rows if minimum < 1 else minimum
        self.target_name = "class" if self.root.counts else "y"
        self.code_columns: list[exp.Expr] = list(map(build_code_column, dataset.attributes))
        self.table = dataset.tables.table("distinct_rows")
        merged_rows = self._build_query(dataset, settings.max_rows)
        self.row_count = dataset.tables.write("distinct_rows", merged_rows)
        dataset.tables.drop("dataset")
        key = "class" if self.root.counts else "CASE WHEN y IS NOT NULL THEN 0 END"
        query = f"SELECT {key}, sum(observations) FROM $table GROUP BY 1"
        result = dataset.tables.engine.run(fill_expression(query, table=self.table))
        counts: dict[int, float] = dict(result)
        self.observation_counts = [counts.get(i, 0.0) for i in range(len(self.root.counts) or 1)]
        """The number of observations in the table, for each class or for a numeric target."""
        self.observation_count: float = sum(self.observation_counts)

    def draw_seed(self) -> int:
        """Return a new random multiplier or addend for `row_hash`."""
        return self.random.randrange(1, HASH_RANGE)

    def build_uniform(self, stream: exp.Expr | int = 0) -> exp.Expr:
        """Return a new draw from 0 to 1 for each `row_hash` and each small integer `stream`."""
        return fill_expression(
            """CAST((row_hash + $stream * 1000003 + $addend) * $multiplier % $prime AS DOUBLE)
            / $prime""",
            stream=stream,
            addend=self.draw_seed(),
            multiplier=self.draw_seed(),
            prime=HASH_RANGE,
        )

    def build_sampling_rate(self, counts: Sequence[float], sample_size: float) -> exp.Expr:
        """Return a row's rate in a sample of about `sample_size` from the class `counts`."""
        rate = sample_size / sum(counts)
        min_count = sample_size * _RARE_CLASS_FRACTION / len(counts)
        rates = [min(max(rate, min_count / (count or 1)), 1.0) for count in counts]
        if len(set(rates)) == 1:
            return fill_expression("$rate", rate=rates[0])
        return self.dataset.tables.engine.dialect.index_doubles(rates, build_column("class"))

    def _build_query(self, dataset: BinnedDataset, max_rows: int | None) -> exp.Query:
        objective = dataset.objective
        observations = fill_expression(
            "CAST($weight AS DOUBLE) * $step",
            weight=build_column("weight") if "weight" in objective.columns else 1,
            step=objective.weight_step if isinstance(objective, SquaredError) else 1.0,
        )
        keys = [build_column(self.target_name), *self.code_columns]
        rows = build_select([*keys, build_alias(observations, "observations")], dataset.table)
        weight: exp.Expr = build_column("observations")
        if max_rows and dataset.row_count > max_rows:
            mean_weight = self.root.rows / dataset.row_count
            counts = [each / mean_weight for each in self.root.counts or (self.root.rows,)]
            rate = fill_expression(
                "$rate / $mean_weight",
                rate=self.build_sampling_rate(counts, max_rows),
                mean_weight=mean_weight,
            )
            text = "$uniform < $observations * $rate"
            uniform = self.build_uniform()
            rows = rows.where(
                fill_expression(text, uniform=uniform, observations=observations, rate=rate)
            )
            weight = fill_expression("greatest(observations, 1 / $rate)", rate=rate)
            weight = quantize_weight(exp.Paren(this=weight), dataset.weight_quantum)
        terms = [
            fill_expression(
                "coalesce($code + 1, 0) * $multiplier",
                code=build_cast(column.copy(), "BIGINT"),
                multiplier=self.draw_seed(),
            )
            for column in self.code_columns
        ]
        target_term = fill_expression(
            "(CAST($target AS BIGINT) % $prime + $prime) * $multiplier + $addend",
            target=keys[0],
            prime=HASH_RANGE,
            multiplier=self.draw_seed(),
            addend=self.draw_seed(),
        )
        return fill_template(
            "ensembles/distinct_rows",
            keys=keys,
            weight=weight,
            rows=rows,
            linear_hash=build_sum([target_term, *terms]),
            prime=HASH_RANGE,
        )


class FeatureSampler(SplitConstraints):
    """Lets each leaf split on `count` random attributes, and applies `constraints` to those."""

    def __init__(self, rows: DistinctRows, count: int, constraints: SplitConstraints) -> None:
        self._rows = rows
        self._tables = rows.dataset.tables
        self._count = count
        self._constraints = constraints

    def send_level(self, leaves: Mapping[int, TrainingNode]) -> None:
        self._constraints.send_level(leaves)
        seeds = [(leaf_id, self._rows.draw_seed()) for leaf_id in leaves]
        self._tables.send_rows("leaf_seeds", {"leaf": "INT", "seed": "INT"}, seeds)
        self._tables.write("sampled_cells", self._tables.sql(self._build_query))

    def filter_cells(self, histograms: exp.Table) -> exp.Expr:
        return self._constraints.filter_cells(self._tables.table("sampled_cells"))

    def filter_candidates(self, candidates: exp.Query) -> exp.Query:
        return self._constraints.filter_candidates(candidates)

    def _build_query(self) -> exp.Query:
        return fill_template(
            "ensembles/sampled_cells",
            histograms=self._tables.table("histograms"),
            seeds=self._tables.table("leaf_seeds"),
            prime=HASH_RANGE,
            max_features=self._count,
        )


def add_feature_sampling(
    constraints: SplitConstraints, rows: DistinctRows, max_features: float | str | None
) -> SplitConstraints:
    """Return `constraints` for `rows`, limited in each leaf to `max_features` attributes."""
    total = len(rows.dataset.attributes)
    match max_features:
        case "sqrt":
            count = math.isqrt(total)
        case "log2":
            count = int(math.log2(total))
        case int():
            count = max_features
        case float():
            count = int(max_features * total)
        case _:
            count = total
    count = max(count, 1)
    return FeatureSampler(rows, count, constraints) if count < total else constraints


def resolve_sample_size(max_samples: float | None, total: float) -> float:
    """Return the rows that the count or fraction `max_samples` selects from `total` rows."""
    if max_samples is None:
        return total
    return min(max_samples, total) if isinstance(max_samples, int) else max_samples * total


def scale_progress(progress: Progress, start: float, length: float) -> Progress:
    """Return a callback that reports to `progress` as the part `start` to `start + length`."""
    return lambda depth, leaf_count, done: progress(depth, leaf_count, start + done * length)
