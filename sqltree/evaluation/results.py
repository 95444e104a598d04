"""The results of `evaluate`. A metric that is undefined for the rows is None."""

from abc import abstractmethod
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any

lazy import pandas as pd

from sqltree.errors import build_not_found_error
from sqltree.evaluation.aggregates import Cell
from sqltree.evaluation.curves import CalibrationBin, GainsBand, Ranking, ThresholdMetrics
from sqltree.evaluation.display import (
    METRIC_TITLES,
    Result,
    Section,
    Table,
    format_decimal,
    format_group,
    format_metric,
    format_rate,
)
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_amount,
    format_count,
    format_name,
    format_number,
    format_percent,
)

_MAX_MATRIX_CLASSES = 12
_MAX_LISTED_CONFUSIONS = 10
_INTERNAL = frozendict(internal=True)


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation(Result):
    """A model's metrics on rows with a known target.

    Attributes:
        target: The column of true values.
        rows: The number of evaluated rows.
        weight: Their total weight, which equals `rows` without weights.
        observed: The rate of the positive class, or the mean of a regression target.
        predicted: The mean probability of the positive class, or the mean prediction.
        rows_without_target: The rows that were skipped because their target is missing.
        source: The name of the evaluated rows.
        weight_column: The column of weights, if any.
        held_out: Whether the rows provably took no part in the fit.
        holdout: The arguments of the split that held them out.
        by: The column or SQL expression that defines `groups`.
        groups: An evaluation for each value of `by`, as text, in ascending order.
        cells: The aggregates that the metrics were computed from.
        ranking: The cumulative weights behind a gains curve.
    """

    target: str
    rows: int
    weight: float
    observed: float
    predicted: float
    rows_without_target: int = 0
    source: str = ""
    weight_column: str | None = None
    held_out: bool = False
    holdout: str | None = None
    by: str | None = None
    groups: dict[str | None, Any] = field(default_factory=dict)
    cells: tuple[Cell, ...] = field(compare=False, metadata=_INTERNAL)
    ranking: Ranking = field(compare=False, metadata=_INTERNAL)

    def get_metrics(self) -> dict[str, float | None]:
        """Return the scalar metrics by name."""
        return {
            name: getattr(self, name)
            for name in METRIC_TITLES
            if getattr(self, name, None) is not None
            or (hasattr(self, name) and name != "expected_cost")
        }

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values. `groups` becomes a list, each item with its `group`."""
        names = (each.name for each in fields(self) if not each.metadata and each.name != "groups")
        groups = [{"group": name, **each.to_dict()} for name, each in self.groups.items()]
        return {name: _convert_records(getattr(self, name)) for name in names} | {"groups": groups}

    def df(self, table: str = "metrics") -> pd.DataFrame:
        """Return one table as a pandas DataFrame.

        Args:
            table: `"metrics"` has one row, or one per group if there are groups. A classifier also
                has `"per_class"`, `"gains"`, `"top_gains"`, `"thresholds"` and `"calibration"`.
        """
        tables = self._build_records()
        if table not in tables:
            raise build_not_found_error("table", table, tables, "the evaluation")
        return pd.DataFrame(tables[table])

    def _build_records(self) -> dict[str, list[dict[str, Any]]]:
        def build_record(evaluation: Evaluation) -> dict[str, Any]:
            names = ("rows", "weight", "observed", "predicted")
            return {name: getattr(evaluation, name) for name in names} | evaluation.get_metrics()

        records = [{"group": name} | build_record(each) for name, each in self.groups.items()]
        return {"metrics": records or [build_record(self)]}

    def _build_sections(self) -> list[Section]:
        metrics = self._format_metrics()
        sections: list[Section] = [
            self.format_heading(),
            Table(["metric", "value"], list(metrics.items())),
        ]
        sections += self._build_detail_sections()
        if self.by is not None:
            header = [escape_control_characters(self.by), "rows", "observed", "predicted", *metrics]
            rows = [
                [
                    format_group(name),
                    format_amount(each.rows),
                    *map(self._format_mean, (each.observed, each.predicted)),
                    *each._format_metrics().values(),
                ]
                for name, each in self.groups.items()
            ]
            sections.append(Table(header, rows))
        return sections

    def format_heading(self) -> str:
        """Return one line that says which rows were evaluated, and how."""
        text = f"{format_name(self.target)}, evaluated on {format_count(self.rows, 'row')}"
        if self.weight_column is not None:
            weight_name = format_name(self.weight_column)
            text += f" weighted by {weight_name} (total {format_amount(self.weight)})"
        if self.holdout is not None:
            text += f", held out from the fit ({escape_control_characters(self.holdout)})"
        if self.rows_without_target:
            text += f" ({format_amount(self.rows_without_target)} more had no target)"
        return text

    def _format_metrics(self) -> dict[str, str]:
        metrics = self.get_metrics().items()
        return {METRIC_TITLES[name]: format_metric(name, value) for name, value in metrics}

    def _build_detail_sections(self) -> list[Section]:
        return []

    @abstractmethod
    def _format_mean(self, value: float) -> str:
        """Format `observed` or `predicted`."""


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class against all others.

    Attributes:
        rows: The weight of the class's rows.
        precision: The share of rows predicted as the class that belong to it.
        recall: The share of the class's rows that are predicted as it.
        f1: The harmonic mean of `precision` and `recall`.
        roc_auc: The area under the ROC curve.
        average_precision: The area under the precision-recall curve.
        ks: The Kolmogorov-Smirnov distance between the scores of the class and of the rest.
    """

    rows: float
    precision: float | None
    recall: float | None
    f1: float | None
    roc_auc: float | None
    average_precision: float | None
    ks: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class ClassEvaluation(Evaluation):
    """A classifier's metrics.

    Attributes:
        classes: The model's classes, then any that it never saw.
        confusion_matrix: Weights by true class, then predicted class.
        accuracy: The share of rows predicted correctly.
        baseline_accuracy: The accuracy of always predicting `majority_class`.
        majority_class: The most frequent class of these rows.
        log_loss: The mean negative log probability of the true class.
        brier: Half the mean squared error of the probabilities, summed over the classes.
        roc_auc: The area under the ROC curve.
        average_precision: The area under the precision-recall curve.
        ks: The Kolmogorov-Smirnov statistic.
        expected_cost: The mean cost per row, if the model has `costs`.
        averaged: Whether `roc_auc`, `average_precision` and `ks` are means over the classes.
        positive: The class that the ranking metrics and tables are for.
        per_class: The metrics of each class.
        gains: A band for each tenth of the rows.
        top_gains: The top 0.1% and the top 1% of the rows.
        thresholds: Precision, recall and flagged share by threshold.
        calibration: Observed against predicted rates by probability.
    """

    classes: tuple[str, ...]
    confusion_matrix: tuple[tuple[float, ...], ...]
    accuracy: float
    baseline_accuracy: float
    majority_class: str
    log_loss: float
    brier: float
    roc_auc: float | None
    average_precision: float | None
    ks: float | None
    expected_cost: float | None
    averaged: bool
    positive: str
    per_class: dict[str, ClassMetrics]
    gains: tuple[GainsBand, ...]
    top_gains: tuple[GainsBand, ...]
    thresholds: tuple[ThresholdMetrics, ...]
    calibration: tuple[CalibrationBin, ...]

    def _build_records(self) -> dict[str, list[dict[str, Any]]]:
        per_class = [{"class": label} | asdict(each) for label, each in self.per_class.items()]
        names = ("gains", "top_gains", "thresholds", "calibration")
        tables = {name: list(map(asdict, getattr(self, name))) for name in names}
        return super()._build_records() | {"per_class": per_class} | tables

    def _format_mean(self, value: float) -> str:
        return format_percent(value)

    def _build_detail_sections(self) -> list[Section]:
        scope = "means over the classes" if self.averaged else f"for {format_name(self.positive)}"
        remark = (
            f"The baseline always predicts {format_name(self.majority_class)}. "
            f"ROC AUC, average precision and KS are {scope}."
        )
        tables = [self._build_confusion_table(), self._build_class_table()]
        tables.append(self._build_gains_table())
        if not self.averaged:
            tables += [self._build_threshold_table(), self._build_calibration_table()]
        return [remark, *(table for table in tables if table.rows)]

    def _build_confusion_table(self) -> Table:
        names = list(map(format_name, self.classes))
        matrix = list(zip(names, self.confusion_matrix, strict=True))
        if len(names) <= _MAX_MATRIX_CLASSES:
            rows = [[name, *map(format_amount, weights)] for name, weights in matrix]
            return Table(["true \\ predicted", *names], rows)
        errors = [
            (weight, actual, predicted)
            for actual, weights in matrix
            for predicted, weight in zip(names, weights, strict=True)
            if weight and predicted != actual
        ]
        largest = sorted(errors, key=lambda error: -error[0])[:_MAX_LISTED_CONFUSIONS]
        rows = [[actual, predicted, format_amount(weight)] for weight, actual, predicted in largest]
        return Table(["true", "most mistaken for", "rows"], rows, left=(0, 1))

    def _build_class_table(self) -> Table:
        rows = [
            [
                format_name(label),
                format_amount(each.rows),
                *map(format_rate, (each.precision, each.recall)),
                *map(format_decimal, (each.f1, each.roc_auc)),
            ]
            for label, each in self.per_class.items()
        ]
        return Table(["class", "rows", "precision", "recall", "F1", "ROC AUC"], rows)

    def _build_gains_table(self) -> Table:
        # A band of less than one row only repeats the top leaf's rate.
        top_bands = [band for band in self.top_gains if band.share_of_rows * self.rows >= 1]
        rows = [
            [
                f"{band.share_of_rows * 100:g}%",
                format_decimal(band.lowest_score),
                format_percent(band.rate),
                f"{band.lift:.2f}",
                format_percent(band.gain),
                f"{band.cumulative_lift:.2f}",
            ]
            for band in (*top_bands, *self.gains)
        ]
        header = ["top rows", "lowest probability", "rate", "lift", "gain", "cumulative lift"]
        return Table(header, rows, f"Gains and lift for {format_name(self.positive)}", ())

    def _build_threshold_table(self) -> Table:
        has_costs = self.thresholds[0].expected_cost is not None
        rows = [
            [
                f"{each.threshold:g}",
                *map(format_rate, (each.flagged_share, each.precision, each.recall)),
                *([format_metric("expected_cost", each.expected_cost)] if has_costs else []),
            ]
            for each in self.thresholds
        ]
        header = ["threshold", "flagged", "precision", "recall", *["expected cost"] * has_costs]
        return Table(header, rows, f"Thresholds for {format_name(self.positive)}", ())

    def _build_calibration_table(self) -> Table:
        rows = [
            [
                f"{each.lower:g} to {each.upper:g}",
                format_amount(each.rows),
                *map(format_percent, (each.predicted, each.observed)),
                f"{format_percent(each.observed_low)} to {format_percent(each.observed_high)}",
            ]
            for each in self.calibration
        ]
        header = ["probability", "rows", "predicted", "observed", "95% interval"]
        return Table(header, rows, f"Calibration for {format_name(self.positive)}")


@dataclass(frozen=True, kw_only=True, repr=False)
class RegressionEvaluation(Evaluation):
    """A regressor's metrics.

    Attributes:
        rmse: The root mean squared error.
        mae: The mean absolute error.
        r2: The coefficient of determination.
        baseline_rmse: The RMSE of always predicting the mean of these rows.
        mean_error: The mean of the target minus the prediction.
    """

    rmse: float
    mae: float
    r2: float
    baseline_rmse: float
    mean_error: float

    def _format_metrics(self) -> dict[str, str]:
        # Relative to the RMSE, rounding noise in the mean error prints as zero.
        return super()._format_metrics() | {"mean error": self._format_mean(self.mean_error)}

    def _format_mean(self, value: float) -> str:
        return format_number(value, self.rmse)


def _convert_records(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, dict):
        return {key: _convert_records(item) for key, item in value.items()}
    return tuple(map(_convert_records, value)) if isinstance(value, tuple) else value
