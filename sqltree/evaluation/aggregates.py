"""Aggregates a model's predictions in the database. Every metric is computed from the result."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sqlglot import exp

from sqltree.engines.base import Row
from sqltree.errors import InputError, LimitError
from sqltree.evaluation.inputs import LabelledInput
from sqltree.model.labels import choose_label, get_positive_class
from sqltree.model.schema import Column, DataType, Metadata
from sqltree.model.tree import Model
from sqltree.prediction.inputs import create_prediction_builder
from sqltree.queries.dialects import SOURCE_ALIAS
from sqltree.queries.expressions import build_alias, build_cast, build_column, build_number
from sqltree.queries.literals import quote_column
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.prediction.case import find_fractional_nodes
from sqltree.queries.template import Placeholder, fill_expression, fill_template
from sqltree.sources.source import Source

MAX_CELLS = 2_000_000
MAX_GROUPS = 10_000
EPSILON = sys.float_info.epsilon
"""The smallest probability in a log loss, as in scikit-learn."""

_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_BINARY_BINS_PER_LOGIT = 512
_MULTICLASS_BINS_PER_LOGIT = 64


@dataclass(frozen=True, slots=True)
class Cell:
    """The rows of one leaf and, in a classification, one true class. All sums are weighted.

    An ensemble has no leaves. Its cells are those of the confusion matrix, with no `estimate`, or
    for a regression, bins of the prediction.
    """

    tree_index: int
    leaf: int
    rows: int
    weight: float
    estimate: tuple[float, ...]
    actual: str | None = None
    """The true class: one of the model's, or else the value's own text."""
    predicted: str | None = None
    error_sum: float = 0.0
    """The sum of the target minus the prediction."""
    absolute_error_sum: float = 0.0
    squared_error_sum: float = 0.0
    squared_target_sum: float = 0.0
    """The sum of the squared differences between the target and `get_origin(model)`."""
    min_target: float = -math.inf
    max_target: float = math.inf

    def get_total(self, label: str | None) -> float:
        """Return the weight of class `label`, or the sum of the target if `label` is None."""
        if label is None:
            return self.weight * self.estimate[0] + self.error_sum
        return self.weight if self.actual == label else 0.0


class ScoreBin(NamedTuple):
    """The rows with about the same probability of one class. All sums are weighted."""

    score: float
    """The lowest probability in the bin."""
    positives: float
    negatives: float
    score_sum: float
    squared_error_sum: float
    log_loss_sum: float

    @classmethod
    def from_score(cls, score: float, positives: float, negatives: float) -> ScoreBin:
        """Create the bin of rows that all have exactly this `score`."""
        return cls(
            score,
            positives,
            negatives,
            score * (positives + negatives),
            positives * (1 - score) ** 2 + negatives * score**2,
            -positives * math.log(max(score, EPSILON)),
        )


@dataclass
class PredictionAggregates:
    """The aggregates of one group of rows."""

    cells: list[Cell] = field(default_factory=list)
    score_bins: dict[int, list[ScoreBin]] = field(default_factory=lambda: defaultdict(list))
    """An ensemble's histograms by class index. Empty for trees, whose cells have exact scores."""
    missing_target_counts: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """By tree index, the rows that are in no cell because their target is missing."""


def merge_aggregates(parts: Sequence[PredictionAggregates]) -> PredictionAggregates:
    """Return the aggregates of the union of several groups."""
    merged = PredictionAggregates([*part.cells for part in parts])
    for part in parts:
        for class_index, bins in part.score_bins.items():
            merged.score_bins[class_index] += bins
        for tree_index, row_count in part.missing_target_counts.items():
            merged.missing_target_counts[tree_index] += row_count
    return merged


def get_thresholds(metadata: Metadata) -> list[float]:
    """Return the reported probability thresholds, ascending. They include the model's own."""
    return sorted({*_THRESHOLDS, *([] if metadata.threshold is None else [metadata.threshold])})


def choose_reported_class(model: Model, positive: object = None) -> int:
    """Return the positive class, or the rarest training class if the model has none."""
    if (index := get_positive_class(model, positive)) is not None:
        return index
    frequencies = model.initial_scores or model.trees[-1].nodes[0].counts
    return min(range(len(frequencies)), key=frequencies.__getitem__)


def get_origin(model: Model) -> float:
    """Return a regression model's training mean."""
    return model.initial_scores[0] if model.initial_scores else model.trees[-1].nodes[0].estimate[0]


def get_training_aggregates(model: Model) -> PredictionAggregates:
    """Return the training rows' aggregates, from the node counts of a single or grouped tree."""
    cells = []
    for tree_index, tree in enumerate(model.trees[: len(model.group_keys) or 1]):
        for leaf in tree.leaves:
            node = tree.nodes[leaf]
            if model.is_regression:
                offset = node.estimate[0] - get_origin(model)
                cell = Cell(tree_index, leaf, round(node.rows), node.rows, node.estimate)
                cells.append(
                    replace(
                        cell,
                        squared_error_sum=node.rows * node.variance,
                        squared_target_sum=node.rows * (node.variance + offset**2),
                    )
                )
                continue
            predicted = model.classes[node.label or 0]
            cells += (
                Cell(tree_index, leaf, round(count), count, node.estimate, actual, predicted)
                for actual, count in zip(model.classes, node.counts, strict=True)
                if count
            )
    return PredictionAggregates(cells)


def aggregate_predictions(
    model: Model, data: LabelledInput, *, fractional: bool = True
) -> dict[str | None, PredictionAggregates]:
    """Return the aggregates of each group, in order. Without `data.group`, the one key is None.

    Without `fractional`, a row that C4.5 would divide between branches stays at that node.
    """
    source = data.source
    with source.engine.open_job():
        # The fractional query is much longer, and most tables have no row that needs it.
        groups = _fetch_aggregates(model, data, fractional=False)
        if fractional and not model.is_ensemble and _has_fractional_rows(model, groups):
            groups = _fetch_aggregates(model, data, fractional=True)
    _validate_cells(model, data, groups)
    return groups


def build_double_column(builder: PredictionBuilder, column: Column | None) -> exp.Expr:
    """Return a numeric `column` as a DOUBLE with NaN as NULL, or the constant 1 for None."""
    if column is None:
        return build_number(1)
    value = builder.conditions.convert_column(Column(column.name, DataType.FLOAT64))
    return build_cast(value, "DOUBLE")


def build_group_value(source: Source, group: Column | None) -> exp.Expr:
    """Return the select-list item `group_value` for a scored row."""
    if group is None:
        return build_alias(build_number(0), "group_value")
    value = source.engine.dialect.normalize_value(
        quote_column(group.name, SOURCE_ALIAS), group.kind
    )
    return build_alias(value, "group_value")


def build_group_text(source: Source, group: Column | None) -> exp.Expr:
    """Return the column `group_value` as text, or NULL if there is no `group`."""
    if group is None:
        return build_cast(exp.Null(), "TEXT")
    return source.engine.dialect.cast_to_text(build_column("group_value"), group.kind)


def build_target(builder: PredictionBuilder, target: Column) -> exp.Expr:
    """Return the true value of a scored row, converted like the training target."""
    if builder.model.is_regression:
        return build_double_column(builder, target)
    trained = replace(builder.model.target, name=target.name)
    return builder.conditions.convert_column(trained, is_target=True)


def build_class_index(builder: PredictionBuilder, target: Column, actual: exp.Expr) -> exp.Expr:
    """Return the class index of `actual`, a value of `build_target`. NULL if it is no class."""
    trained = replace(builder.model.target, name=target.name)
    branches = [
        exp.If(
            this=builder.conditions.build_membership(actual.copy(), [label], trained),
            true=build_number(index),
        )
        for index, label in enumerate(builder.model.classes)
    ]
    return exp.Case(ifs=branches)


def build_score_bin(model: Model, estimate: exp.Expr) -> exp.Expr:
    """Return an integer that increases with `estimate` and takes a few hundred values."""
    if model.classes:
        return fill_expression(
            "CAST(floor(ln(($p + $epsilon) / (1 - $p + $epsilon)) * 32) AS INT)",
            p=estimate,
            epsilon=1e-9,
        )
    # A log scale of the distance from the training mean needs no estimate of the range.
    return fill_expression(
        """CASE WHEN $estimate = $origin THEN 0 ELSE CAST(sign($estimate - $origin)
        * (floor(ln(abs($estimate - $origin)) * 32) + 32000) AS INT) END""",
        estimate=estimate,
        origin=float(get_origin(model)),
    )


def run_bounded_query(
    source: Source, template: str, sums: int = 0, /, **placeholders: Placeholder
) -> list[Row]:
    """Run a template whose first column is the group, and enforce the limits on its result."""
    query = fill_template(f"evaluation/{template}", sums, max_rows=MAX_CELLS + 1, **placeholders)
    rows = source.engine.run(query)
    if len(rows) > MAX_CELLS:
        raise LimitError(
            f"{source.name} has over {MAX_CELLS:,} combinations of group, prediction and value. "
            "Use fewer groups, or a sample."
        )
    if (group_count := len({row[0] for row in rows})) > MAX_GROUPS:
        raise LimitError(f"by has {group_count:,} values, and the limit is {MAX_GROUPS:,} groups.")
    return rows


def check_weights(weight: Column | None, invalid_count: int) -> None:
    """Raise `InputError` if any row has an invalid `weight`."""
    if weight and invalid_count:
        raise InputError(
            f"The weight {weight.name!r} is missing, negative or infinite in "
            f"{invalid_count:,} rows."
        )


def _has_fractional_rows(model: Model, groups: dict[str | None, PredictionAggregates]) -> bool:
    fractional_nodes = [find_fractional_nodes(tree) for tree in model.trees]
    cells = (*group.cells for group in groups.values())
    return any(cell.leaf in fractional_nodes[cell.tree_index] for cell in cells)


def _fetch_aggregates(
    model: Model, data: LabelledInput, *, fractional: bool
) -> dict[str | None, PredictionAggregates]:
    builder = create_prediction_builder(model, data.source, fractional=fractional)
    items = [
        build_group_value(data.source, data.group),
        build_alias(build_double_column(builder, data.weight), "weight"),
        build_alias(build_target(builder, data.target), "actual"),
        build_alias(
            build_number(0) if model.is_ensemble else builder.build_tree_index(), "tree_index"
        ),
        build_alias(build_number(0) if model.is_ensemble else builder.build_leaf(), "leaf"),
    ]
    if model.is_regression:
        template, add_row = "regression_errors", _add_regression_row
        placeholders = _build_regression_placeholders(builder, data, items)
    elif model.is_ensemble:
        template, add_row = "score_histograms", _add_histogram_row
        placeholders = _build_histogram_placeholders(builder, data, items)
    else:
        template, add_row = "leaf_class_counts", _add_leaf_row
        placeholders = _build_leaf_placeholders(builder, data, items, fractional=fractional)
    rows = run_bounded_query(
        data.source,
        template,
        group_text=build_group_text(data.source, data.group),
        actual_text=data.source.engine.dialect.cast_to_text(
            build_column("actual"), model.target.kind
        ),
        **placeholders,
    )
    check_weights(data.weight, sum(row[3] for row in rows))
    groups: dict[str | None, PredictionAggregates] = defaultdict(PredictionAggregates)
    for group, row_count, weight, _, *values in rows:
        add_row(groups[group], model, row_count, float(weight or 0), values)
    return dict(groups)


def _build_regression_placeholders(
    builder: PredictionBuilder, data: LabelledInput, items: list[exp.Expr]
) -> dict[str, Placeholder]:
    origin = float(get_origin(builder.model))
    estimate = build_alias(builder.build_prediction(), "estimate")
    return {
        "scored": builder.build_select(data.source.rows, [*items, estimate]),
        "origin": origin,
        "leaf": build_score_bin(builder.model, build_column("estimate"))
        if builder.model.is_ensemble
        else build_column("leaf"),
    }


def _build_leaf_placeholders(
    builder: PredictionBuilder, data: LabelledInput, items: list[exp.Expr], *, fractional: bool
) -> dict[str, Placeholder]:
    probabilities = _alias_probabilities(builder) if fractional else []
    return {
        "actual_class": build_class_index(builder, data.target, build_column("actual")),
        "probabilities": [build_column(item.alias) for item in probabilities],
        "scored": builder.build_select(data.source.rows, [*items, *probabilities]),
    }


def _build_histogram_placeholders(
    builder: PredictionBuilder, data: LabelledInput, items: list[exp.Expr]
) -> dict[str, Placeholder]:
    probabilities = _alias_probabilities(builder)
    predicted_class = build_alias(builder.build_class_index(), "predicted_class")
    actual_class = build_class_index(builder, data.target, build_column("actual"))
    scored = builder.build_select(data.source.rows, [*items, predicted_class, *probabilities])
    kept: list[exp.Expr] = [
        *map(build_column, ("group_value", "weight", "actual", "predicted_class")),
        build_alias(actual_class, "actual_class"),
    ]
    scores = {index: build_column(item.alias) for index, item in enumerate(probabilities)}
    thresholds = [
        exp.If(this=fill_expression("score < $limit", limit=limit), true=build_number(index))
        for index, limit in enumerate(get_thresholds(builder.model.metadata))
    ]
    return {
        "class_scores": data.source.engine.dialect.unpivot_columns(
            scored, kept, {-1: build_number(0.5), **scores}
        ),
        "epsilon": EPSILON,
        "bins_per_logit": _BINARY_BINS_PER_LOGIT
        if len(scores) == 2
        else _MULTICLASS_BINS_PER_LOGIT,
        "threshold_index": exp.Case(ifs=thresholds),
    }


def _alias_probabilities(builder: PredictionBuilder) -> list[exp.Expr]:
    estimates = enumerate(builder.build_estimates())
    return [build_alias(estimate, f"probability_{index}") for index, estimate in estimates]


def _add_leaf_row(
    group: PredictionAggregates, model: Model, row_count: int, weight: float, values: Sequence[Any]
) -> None:
    class_index, actual_text, tree_index, leaf, *probabilities = values
    if actual_text is None:
        group.missing_target_counts[tree_index] += row_count
    elif weight:
        node = model.trees[tree_index].nodes[leaf]
        estimate = tuple(probabilities) or node.estimate
        label = node.label if estimate == node.estimate else choose_label(model.metadata, estimate)
        actual = actual_text if class_index is None else model.classes[class_index]
        predicted = model.classes[label or 0]
        group.cells.append(Cell(tree_index, leaf, row_count, weight, estimate, actual, predicted))


def _add_histogram_row(
    group: PredictionAggregates, model: Model, row_count: int, weight: float, values: Sequence[Any]
) -> None:
    actual_index, actual_text, predicted_index, class_index, *sums = values
    if class_index < 0 and actual_text is None:
        group.missing_target_counts[0] += row_count
    elif weight and class_index < 0:
        actual = actual_text if actual_index is None else model.classes[actual_index]
        group.cells.append(
            Cell(0, 0, row_count, weight, (), actual, model.classes[predicted_index])
        )
    elif weight:
        group.score_bins[class_index].append(ScoreBin(*map(float, sums)))


def _add_regression_row(
    group: PredictionAggregates, model: Model, row_count: int, weight: float, values: Sequence[Any]
) -> None:
    has_target, tree_index, leaf, estimate_sum, *sums = values
    if not has_target:
        group.missing_target_counts[tree_index] += row_count
    elif weight:
        estimate = (get_origin(model) + estimate_sum / weight,)
        group.cells.append(
            Cell(tree_index, leaf, row_count, weight, estimate, None, None, *map(float, sums))
        )


def _validate_cells(
    model: Model, data: LabelledInput, groups: dict[str | None, PredictionAggregates]
) -> None:
    target_name = data.target.name
    cells = [*group.cells for group in groups.values()]
    if not cells:
        if not groups:
            cause = "it has no rows"
        elif data.weight:
            cause = f"no row has both a {target_name!r} and a positive weight"
        else:
            cause = f"{target_name!r} is missing in every row"
        raise InputError(f"There is nothing to evaluate in {data.source.name}: {cause}.")
    if model.is_regression and not all(
        -1e100 < cell.min_target <= cell.max_target < 1e100 for cell in cells
    ):
        raise InputError(f"The target {target_name!r} holds infinity, or a number past 1e100.")


def check_known_class(model: Model, cells: Sequence[Cell], target: Column) -> None:
    """Raise `InputError` if no true value is a class, which suggests the wrong `target`."""
    labels = sorted({cell.actual for cell in cells if cell.actual is not None})
    if labels and set(model.classes).isdisjoint(labels):
        raise InputError(
            f"No value of {target.name!r} is a class of the model. It holds "
            f"{_format_examples(labels)}, and the classes are {_format_examples(model.classes)}."
        )


def _format_examples(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:3])) + (", ..." if labels[3:] else "")
