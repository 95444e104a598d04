"""Paired statistics of two models, from one query that scores each row with both."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlglot import exp

from sqltree.engines.base import Row
from sqltree.evaluation.aggregates import (
    EPSILON,
    build_class_index,
    build_double_column,
    build_score_bin,
    build_target,
    choose_reported_class,
    run_bounded_query,
)
from sqltree.evaluation.inputs import (
    InputRows,
)
from sqltree.evaluation.results import ClassEvaluation, Evaluation
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import Model
from sqltree.prediction.inputs import create_prediction_builder
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_number,
    build_select,
    build_sum,
    build_switch,
)
from sqltree.queries.literals import NameAllocator, quote_column, quote_identifier
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.template import fill_expression

_CLASSIFICATION_METRICS = ("accuracy", "log_loss", "brier", "roc_auc")
_REGRESSION_METRICS = ("rmse", "mae")
_ROLES = ("baseline", "challenger")


@dataclass(frozen=True)
class MetricComparison:
    """One metric of one model.

    Attributes:
        model: The model's name.
        metric: The metric's name.
        value: Its value.
        difference: `value` minus the first model's. None for the first model.
        standard_error: The standard error of `difference`, from the paired rows.
    """

    model: str
    metric: str
    value: float | None
    difference: float | None = None
    standard_error: float | None = None


@dataclass(frozen=True)
class DecisionChange:
    """The rows for which a model predicts another class than the first model.

    Attributes:
        model: The model's name.
        before: The first model's prediction.
        after: This model's prediction.
        rows: The number of rows.
        share: Their share of the total weight.
    """

    model: str
    before: str
    after: str
    rows: int
    share: float


class PairedCell(NamedTuple):
    """One output row of `paired_differences.sql`."""

    classes: tuple[int, int]
    score_bins: tuple[float, float]
    is_positive: int | None
    rows: int
    weight: float
    variance_weight: float
    squares: tuple[float, ...]


def list_metrics(name: str, evaluation: Evaluation | None) -> list[MetricComparison]:
    """Return the compared metrics of one model, without differences."""
    values = evaluation.get_metrics() if evaluation else {}
    names = (*_CLASSIFICATION_METRICS, *_REGRESSION_METRICS)
    return [MetricComparison(name, metric, values[metric]) for metric in names if metric in values]


@dataclass(frozen=True)
class ModelPair:
    """The baseline and one challenger. `evaluations` is empty if the rows have no target."""

    models: tuple[Model, Model]
    evaluations: Sequence[Evaluation]
    data: InputRows

    @property
    def _row_wise_metrics(self) -> Sequence[str]:
        if not self.evaluations:
            return ()
        return _REGRESSION_METRICS if self.models[0].is_regression else _CLASSIFICATION_METRICS[:3]

    def fetch_cells(self) -> list[PairedCell]:
        """Score the rows with both models in one query, and aggregate their differences."""
        source = self.data.source
        items: list[exp.Expr] = []
        names = NameAllocator(column.name for column in source.columns)
        for index, (role, model) in enumerate(zip(_ROLES, self.models, strict=True)):
            builder = create_prediction_builder(model, source)
            outputs = {f"{role}_{key}": x for key, x in self._build_outputs(builder, index).items()}
            if index == 0:
                outputs["weight"] = build_double_column(builder, self.data.weight)
            # The challenger reads the baseline's output, so these names must not hide a feature.
            added = {key: names.claim(f"sqltree_{key}") for key in outputs}
            aliases = [
                exp.Alias(this=outputs[key], alias=quote_identifier(name))
                for key, name in added.items()
            ]
            source = replace(
                source,
                rows=builder.build_select(source.rows, aliases, star=True),
                columns=(*source.columns, *(Column(x, DataType.FLOAT64) for x in added.values())),
            )
            items += (build_alias(quote_column(name), key) for key, name in added.items())
        deviations = list(map(self._build_deviation, self._row_wise_metrics)) or [build_number(0)]
        is_frequency = self.models[0].metadata.weight_type == "frequency"
        with source.engine.open_job():
            rows = run_bounded_query(
                source,
                "paired_differences",
                len(deviations),
                scored=build_select(items, source.rows),
                variance_weight=fill_expression("weight" if is_frequency else "weight * weight"),
                deviation_k=deviations,
            )
        return list(map(_parse_cell, rows))

    def compare_metrics(self, name: str, cells: Sequence[PairedCell]) -> list[MetricComparison]:
        """Return the challenger's metrics, with their differences from the baseline's."""
        if not self.evaluations:
            return []
        baseline, challenger = self.evaluations
        labelled = [cell for cell in cells if cell.is_positive is not None and cell.weight]
        variances = {
            metric: math.fsum(cell.squares[index] for cell in labelled) / baseline.weight**2
            for index, metric in enumerate(self._row_wise_metrics)
        }
        if isinstance(baseline, ClassEvaluation) and not baseline.averaged:
            variances["roc_auc"] = _compute_delong_variance(labelled)
        comparisons = []
        for item in list_metrics(name, challenger):
            before, variance = baseline.get_metrics()[item.metric], variances.get(item.metric)
            if item.value is not None and before is not None:
                error = None if variance is None else math.sqrt(variance)
                item = replace(item, difference=item.value - before, standard_error=error)
            comparisons.append(item)
        return comparisons

    def list_changes(self, name: str, cells: Sequence[PairedCell]) -> list[DecisionChange]:
        """Return the challenger's changed decisions, most frequent first."""
        if self.models[0].is_regression:
            return []
        row_counts: Counter[tuple[str, str]] = Counter()
        weights: dict[tuple[str, str], float] = defaultdict(float)
        for cell in cells:
            decisions = (
                self.models[0].classes[cell.classes[0]],
                self.models[1].classes[cell.classes[1]],
            )
            row_counts[decisions] += cell.rows
            weights[decisions] += cell.weight
        total_weight = math.fsum(weights.values())
        return [
            DecisionChange(name, before, after, row_count, weights[before, after] / total_weight)
            for (before, after), row_count in row_counts.most_common()
            if before != after
        ]

    def _build_outputs(self, builder: PredictionBuilder, index: int) -> dict[str, exp.Expr]:
        """Return a row's predicted class, score bin, positive flag and row-wise metrics."""
        model = builder.model
        outputs = {
            "class": build_number(0) if model.is_regression else builder.build_class_index(),
            "bin": build_number(0),
            "is_positive": build_cast(exp.Null(), "INT"),
        }
        if not self.evaluations:
            return outputs
        evaluation, estimates = self.evaluations[index], builder.build_estimates()
        target = self.data.source.column(evaluation.target)
        actual = build_target(builder, target)
        if not isinstance(evaluation, ClassEvaluation):
            error = builder.add_column(
                "error", exp.Sub(this=actual.copy(), expression=estimates[0])
            )
            return outputs | {
                "is_positive": fill_expression("CASE WHEN $y IS NOT NULL THEN 0 END", y=actual),
                "rmse": fill_expression("$error * $error", error=error),
                "mae": exp.Abs(this=error.copy()),
            }
        actual_class = builder.add_column("class", build_class_index(builder, target, actual))
        positive = choose_reported_class(model, evaluation.positive)
        true_probability = fill_expression(
            "coalesce($probability, 0)",
            probability=build_switch(actual_class.copy(), enumerate(x.copy() for x in estimates)),
        )
        true_probability = builder.add_column("true_probability", true_probability)
        squares = [
            fill_expression("power(greatest($p, $epsilon), 2)", p=each, epsilon=EPSILON)
            for each in estimates
        ]
        if not evaluation.averaged:
            score = estimates[positive]
            outputs["bin"] = build_score_bin(model, score) if model.is_ensemble else score
        is_equal = "CASE WHEN $first = $second THEN 1 WHEN $actual IS NOT NULL THEN 0 END"
        return outputs | {
            "is_positive": fill_expression(
                is_equal, first=actual_class, second=positive, actual=actual
            ),
            "accuracy": fill_expression(
                is_equal, first=actual_class, second=outputs["class"], actual=actual
            ),
            "log_loss": fill_expression(
                "-ln(greatest($p, $epsilon))", p=true_probability, epsilon=EPSILON
            ),
            "brier": fill_expression(
                "($squares + 1) * 0.5 - $p", squares=build_sum(squares), p=true_probability
            ),
        }

    def _build_deviation(self, metric: str) -> exp.Expr:
        """Return a row's influence on the challenger's `metric` minus that on the baseline's."""
        influences = {}
        for role, evaluation in zip(_ROLES, self.evaluations, strict=True):
            mean, scale = float(evaluation.get_metrics()[metric] or 0), 1.0
            if metric == "rmse":
                # The delta method, since RMSE is the square root of a mean.
                mean, scale = mean**2, 0.5 / mean if mean else 0.0
            influences[role] = fill_expression(
                "($value - $mean) * $scale",
                value=build_column(f"{role}_{metric}"),
                mean=mean,
                scale=scale,
            )
        return fill_expression("$challenger - $baseline", 0, **influences)


def _compute_delong_variance(cells: Sequence[PairedCell]) -> float:
    """Return the variance of the difference between two ROC AUCs, by DeLong's method."""
    totals = [
        math.fsum(cell.weight for cell in cells if cell.is_positive == side) for side in (0, 1)
    ]
    if not all(totals):
        return 0.0
    # A row's placement is the share of the other class that ranks below it.
    placements = []
    for model_index in (0, 1):
        weights: dict[float, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for cell in cells:
            weights[cell.score_bins[model_index]][bool(cell.is_positive)] += cell.weight
        below, shares = [0.0, 0.0], {}
        for score, bin_weights in sorted(weights.items()):
            for side, weight in enumerate(bin_weights):
                shares[score, 1 - side] = (below[side] + weight / 2) / totals[side]
                below[side] += weight
        placements.append(
            [shares[cell.score_bins[model_index], bool(cell.is_positive)] for cell in cells]
        )
    variance = 0.0
    for side, total in enumerate(totals):
        differences = [
            (after - before, cell.weight, cell.variance_weight)
            for cell, before, after in zip(cells, *placements, strict=True)
            if cell.is_positive == side
        ]
        mean = math.fsum(difference * weight for difference, weight, _ in differences) / total
        variance += (
            math.fsum((each - mean) ** 2 * weight for each, _, weight in differences) / total**2
        )
    return variance


def _parse_cell(row: Row) -> PairedCell:
    weight, variance_weight, *squares = (float(value or 0) for value in row[7:])
    classes, score_bins = (row[1], row[2]), (row[3], row[4])
    return PairedCell(classes, score_bins, row[5], row[6], weight, variance_weight, tuple(squares))
