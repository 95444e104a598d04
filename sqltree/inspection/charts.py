"""Build the report's charts, in coordinates that run from 0 to 1 on both axes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

lazy import numpy as np
lazy from numpy.typing import NDArray

from sqltree.evaluation import ClassEvaluation, Evaluation
from sqltree.model.importances import compute_partial_dependence, rank_importances
from sqltree.model.schema import DataType, Feature
from sqltree.model.tree import Aggregation, Model
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_name,
    format_number,
    format_percent,
    format_value,
)
from sqltree.rendering.phrases import format_class_names
from sqltree.rendering.views import BLUE, ORANGE

type Point = tuple[float, float]
type Tick = tuple[float, str]

_MIN_POINT_DISTANCE = 0.002
_MAX_MARKERS = 40
_MAX_EFFECT_FEATURES = 6
_MAX_EFFECT_CATEGORIES = 12
_AXIS_CHARACTERS = 48
"""The number of label characters that fit side by side under a chart."""
_MAX_TICK_CHARACTERS = 22


@dataclass(frozen=True)
class Series:
    """A polyline."""

    points: Sequence[Point]
    color: str = BLUE
    label: str = ""
    has_markers: bool = False

    @property
    def legend_entry(self) -> tuple[str, str]:
        return self.label, self.color


@dataclass(frozen=True)
class LineChart:
    """A chart for the `line_chart` macro."""

    id: str
    title: str
    caption: str
    x_label: str
    y_label: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    series: Sequence[Series]
    diagonal_label: str = ""
    """If set, the line y = x is drawn with this label."""
    highlight: Point | None = None
    error_bars: Sequence[tuple[float, ...]] = ()
    """Each is an x coordinate with a low and a high y coordinate."""


@dataclass(frozen=True)
class DotChart:
    """A chart for the `dot_chart` macro."""

    title: str
    caption: str
    rows: Sequence[tuple[str, float, str]]
    """Each is a category, its position and its formatted value."""


class _Axis:
    """A linear axis that covers `values` and ends at round numbers."""

    def __init__(self, values: Iterable[float], *, is_percent: bool = False) -> None:
        values = list(values)
        low, high = min(values), max(values)
        raw_step = max(high - low, abs(high) * 1e-9) / 5 if high > low else abs(high) / 5 or 0.2
        magnitude = 10.0 ** math.floor(math.log10(raw_step))
        step = next(
            magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= raw_step
        )
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self._low, self._span = first * step, (last - first) * step
        self.ticks: list[Tick] = [
            (self.scale(value), _format_tick(value, step, is_percent))
            for value in (index * step for index in range(first, last + 1))
        ]

    def scale(self, value: float) -> float:
        return (value - self._low) / self._span


def _format_tick(value: float, step: float, is_percent: bool) -> str:
    if is_percent:
        return _format_tick(value * 100, step * 100, False) + "%"
    return format_number(value, step * 100.001)


def _select_ticks(positions: Sequence[float], labels: Sequence[str]) -> list[Tick]:
    """Return evenly spaced `labels` at their `positions`, as many as fit without overlap."""
    limit = _MAX_TICK_CHARACTERS
    labels = [label if len(label) <= limit else label[: limit - 1] + "…" for label in labels]
    capacity = _AXIS_CHARACTERS // (max(map(len, labels)) + 2)
    stride = math.ceil(len(labels) / capacity)
    return list(zip(positions, labels, strict=True))[(len(labels) - 1) % stride // 2 :: stride]


def build_gains_chart(
    points: Sequence[tuple[float, float, float]], average_score: float, subject: str
) -> LineChart:
    """Build the cumulative gains curve.

    Args:
        points: By descending score, each score with its cumulative rows and cumulative total.
        average_score: The highlighted point has the rows whose score exceeds this.
        subject: What the total counts, for the caption.
    """
    _, row_count, total = points[-1]
    curve, highlight = [(0.0, 0.0)], None
    for score, cumulative_rows, cumulative_total in points[:-1]:
        point = (cumulative_rows / row_count, cumulative_total / total)
        if math.dist(point, curve[-1]) >= _MIN_POINT_DISTANCE:
            curve.append(point)
        if score > average_score:
            highlight = point
    caption = f"Selecting rows by descending prediction finds this share of {subject}."
    if highlight:
        selected, found = (format_percent(share, 0) for share in highlight)
        caption += f" At the dot, {selected} of rows hold {found}."
    ticks = _Axis([0, 1], is_percent=True).ticks
    return LineChart(
        *("gains", "Gains curve", caption, "Share of rows selected", "Share found", ticks, ticks),
        series=[Series([*curve, (1.0, 1.0)])],
        diagonal_label="Random selection",
        highlight=highlight,
    )


def build_calibration_chart(evaluation: ClassEvaluation, class_name: str) -> LineChart | None:
    """Plot the observed against the predicted rate of `class_name` in `evaluation`."""
    bins = sorted(evaluation.calibration, key=lambda bin_: bin_.predicted)
    if len(bins) < 2:
        return None
    axis = _Axis([0, *[*(bin_.predicted, bin_.observed_high) for bin_ in bins]], is_percent=True)
    points = [(axis.scale(bin_.predicted), axis.scale(bin_.observed)) for bin_ in bins]
    return LineChart(
        "calibration",
        "Calibration",
        f"The observed rate of {class_name} in rows with similar predictions, with 95% intervals. "
        "Points above the diagonal are underestimates.",
        *("Predicted probability", "Observed rate", axis.ticks, axis.ticks),
        series=[Series(points, has_markers=True)],
        diagonal_label="Perfect calibration",
        error_bars=[
            tuple(map(axis.scale, (bin_.predicted, bin_.observed_low, bin_.observed_high)))
            for bin_ in bins
        ],
    )


def build_stability_charts(
    evaluation: Evaluation, leaf_psi: Mapping[str | None, float], class_name: str | None
) -> list[LineChart]:
    """Plot the rates, the quality and the drift of each period.

    Args:
        evaluation: An evaluation whose `groups` are the periods, in order.
        leaf_psi: The population stability index of the leaves in each period.
        class_name: The class whose rate is plotted. None for regression.
    """
    groups, x_label = evaluation.groups, escape_control_characters(str(evaluation.by))
    labels = ["missing" if period is None else format_name(period) for period in groups]
    if all(label.endswith(" 00:00:00") for label in labels if label != "missing"):
        labels = [label.removesuffix(" 00:00:00") for label in labels]
    positions = [(index + 0.5) / len(labels) for index in range(len(labels))]
    x_ticks = _select_ticks(positions, labels)

    def build_chart(
        title: str,
        caption: str,
        y_label: str,
        min_range: tuple[float, float],
        **columns: Sequence[float | None],
    ) -> LineChart:
        # Without `min_range`, the axis would magnify noise into apparent drift.
        values = [y for column in columns.values() for y in column if y is not None]
        axis = _Axis([*min_range, *values], is_percent=y_label == "Rate")
        series = []
        for (name, column), color in zip(columns.items(), (BLUE, ORANGE), strict=False):
            points = zip(positions, column, strict=True)
            scaled = [(x, axis.scale(y)) for x, y in points if y is not None]
            series.append(Series(scaled, color, name.title(), len(scaled) <= _MAX_MARKERS))
        chart_id = title.split()[0].lower()
        return LineChart(chart_id, title, caption, x_label, y_label, x_ticks, axis.ticks, series)

    statistic = f"rate of {class_name}" if class_name else "mean"
    metric, metric_name = ("roc_auc", "ROC AUC") if class_name else ("rmse", "RMSE")
    return [
        build_chart(
            "Stability over time",
            f"The {statistic} in each period. A gap between the lines is a bias of the model.",
            "Rate" if class_name else "Mean",
            (0, 0),
            observed=[group.observed for group in groups.values()],
            predicted=[group.predicted for group in groups.values()],
        ),
        build_chart(
            "Quality over time",
            f"The {metric_name} in each period. {'Higher' if class_name else 'Lower'} is better.",
            metric_name,
            (0.5, 1) if class_name else (0, 0),
            quality=[getattr(group, metric) for group in groups.values()],
        ),
        build_chart(
            "Drift over time",
            "The population stability index of the leaves against training. By convention, below "
            "0.1 is stable and above 0.25 is a large shift. Small periods inflate it.",
            "PSI",
            (0, 0.25),
            psi=[leaf_psi.get(period) for period in groups],
        ),
    ]


def build_validation_chart(losses: Sequence[float]) -> LineChart:
    """Plot `losses`, the validation loss after each boosting iteration."""
    x_axis, y_axis = _Axis([0, max(len(losses), 5)]), _Axis(losses)
    points = [(x_axis.scale(x), y_axis.scale(loss)) for x, loss in enumerate(losses, start=1)]
    best_index = losses.index(min(losses))
    return LineChart(
        "validation",
        "Validation curve",
        "The loss on the rows that early stopping set aside. Its minimum is "
        f"{format_number(losses[best_index])}, after iteration {best_index + 1:,}.",
        *("Iteration", "Validation loss", x_axis.ticks, y_axis.ticks),
        series=[Series(points)],
        highlight=points[best_index],
    )


class _Effect(NamedTuple):
    """The partial dependence of one output on one feature."""

    feature: Feature
    values: list[str]
    outputs: list[float]
    """One per value, then one for any other value and one for a missing value."""
    y_label: str


def build_effect_charts(model: Model, positive: int | None) -> list[LineChart | DotChart]:
    """Plot the partial dependence of the ensemble `model` on its main features, on one scale.

    Without a `positive` class, each chart shows the class that the feature affects most.
    """
    # The text of an interval does not sort by its length.
    indexes = {
        feature.name: index
        for index, feature in enumerate(model.features)
        if feature.column.kind is not DataType.INTERVAL
    }
    names = [name for name, _ in rank_importances(model) if name in indexes]
    effects = [
        _compute_effect(model, indexes[name], positive) for name in names[:_MAX_EFFECT_FEATURES]
    ]
    if not effects:
        return []
    axis = _Axis([*effect.outputs for effect in effects], is_percent=not model.is_regression)
    format_output = format_number if model.is_regression else format_percent
    return [
        _build_effect_chart(effect, f"effect-{index}", axis, format_output)
        for index, effect in enumerate(effects)
    ]


def _compute_effect(model: Model, feature_index: int, positive: int | None) -> _Effect:
    dependence = compute_partial_dependence(model, feature_index)
    outputs = np.vstack([dependence.outputs, dependence.other_output, dependence.missing_output])
    if model.is_regression:
        output_index, y_label = 0, f"Predicted {format_name(model.target.name)}"
    else:
        if model.aggregation is Aggregation.SUM:
            outputs = _convert_to_probabilities(outputs)
        output_index = int(np.ptp(outputs, axis=0).argmax()) if positive is None else positive
        y_label = f"Probability of {format_class_names(model)[output_index]}"
    feature = model.features[feature_index]
    return _Effect(feature, dependence.values, outputs[:, output_index].tolist(), y_label)


def _convert_to_probabilities(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    if scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores), scores])
    exponentials: NDArray[np.float64] = np.exp(scores - scores.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _build_effect_chart(
    effect: _Effect, chart_id: str, axis: _Axis, format_output: Callable[[float], str]
) -> LineChart | DotChart:
    feature, title = effect.feature, format_name(effect.feature.name)
    labels = [format_value(value, feature.column) for value in effect.values]
    *outputs, missing_output = effect.outputs
    if not (feature.categorical or feature.is_binary or not labels):
        # Step i ends at threshold i, and the last step is above every threshold.
        edges = [index / len(outputs) for index in range(len(outputs) + 1)]
        points = [(x, axis.scale(y)) for i, y in enumerate(outputs) for x in edges[i : i + 2]]
        caption = effect.y_label
        if feature.has_missing:
            caption += f". If missing: {format_output(missing_output)}"
        x_ticks = _select_ticks(edges[1:-1], labels)
        return LineChart(chart_id, title, caption, "", "", x_ticks, axis.ticks, [Series(points)])
    caption = effect.y_label
    if feature.categorical:
        rows = sorted(zip(labels, outputs, strict=False), key=lambda row: -row[1])
    else:
        rows = [("0", outputs[0]), ("1", outputs[-1])] if labels else [("not missing", outputs[0])]
    if len(rows) > _MAX_EFFECT_CATEGORIES:
        half = _MAX_EFFECT_CATEGORIES // 2
        caption += f". The {half} highest and {half} lowest of {len(rows):,} categories"
        rows = rows[:half] + rows[-half:]
    if feature.has_missing:
        rows.append(("missing", missing_output))
    return DotChart(title, caption, [(name, axis.scale(y), format_output(y)) for name, y in rows])
