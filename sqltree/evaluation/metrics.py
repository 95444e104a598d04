"""Computes metrics from prediction aggregates, overall and by group."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from sqltree.errors import LimitError
from sqltree.evaluation.aggregates import (
    PredictionAggregates,
    ScoreBin,
    aggregate_predictions,
    check_known_class,
    choose_reported_class,
    get_origin,
    get_thresholds,
    get_training_aggregates,
    merge_aggregates,
)
from sqltree.evaluation.curves import Ranking, compute_calibration
from sqltree.evaluation.inputs import LabelledInput, open_labelled_input
from sqltree.evaluation.results import (
    ClassEvaluation,
    ClassMetrics,
    Evaluation,
    RegressionEvaluation,
)
from sqltree.limits import MAX_CLASSES
from sqltree.model.labels import build_cost_matrix, get_positive_class
from sqltree.model.tree import Model
from sqltree.prediction.inputs import warn_unseen_categories
from sqltree.sources.holdouts import format_holdout

UNSEEN_GROUP = "(unseen groups)"

_DECILES = tuple(tenth / 10 for tenth in range(1, 11))
_TOP_SHARES = (0.001, 0.01)


def evaluate_model(
    model: Model,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    by: Any = None,
    positive: object = None,
) -> Evaluation:
    """Evaluate `model` on `X`. The arguments are those of the estimators' `evaluate`."""
    with open_labelled_input(model, X, y, sample_weight, by) as data:
        evaluation = evaluate_input(model, data, positive)
        check_known_class(model, evaluation.cells, data.target)
        warn_unseen_categories(model, data.source)
    return evaluation


def score_model(model: Model, X: Any, y: Any = None, sample_weight: Any = None) -> float:
    """Return a classifier's accuracy or a regressor's R² on `X`."""
    with open_labelled_input(model, X, y, sample_weight) as data:
        metrics = evaluate_input(model, data).get_metrics()
    return metrics["r2" if model.is_regression else "accuracy"] or 0.0


def evaluate_training_rows(model: Model, positive: object = None) -> Evaluation:
    """Evaluate a single or grouped tree on its training rows, from its own node counts.

    A regression tree stores no absolute errors, so `mae` is 0.
    """
    return compute_metrics(model, get_training_aggregates(model), positive)


def evaluate_input(model: Model, data: LabelledInput, positive: object = None) -> Evaluation:
    """Evaluate `model` on opened rows. A grouped model is listed by its own groups by default."""
    get_positive_class(model, positive)  # Rejects a wrong label before the scan.
    groups = aggregate_predictions(model, data)
    overall = merge_aggregates(list(groups.values()))
    by = data.group_name
    if by is None:
        groups = _split_by_tree(model, overall) if model.is_grouped else {}
        by = ", ".join(column.name for column in model.group_columns) or None

    def compute_group_metrics(aggregates: PredictionAggregates) -> Evaluation:
        return replace(
            compute_metrics(model, aggregates, positive),
            target=data.target.name,
            source=data.source.name,
            weight_column=data.weight.name if data.weight else None,
            held_out=data.holdout is not None,
            holdout=format_holdout(data.holdout) if data.holdout else None,
        )

    return replace(
        compute_group_metrics(overall),
        by=by,
        groups={name: compute_group_metrics(each) for name, each in groups.items() if each.cells},
    )


def compute_metrics(
    model: Model, aggregates: PredictionAggregates, positive: object = None
) -> Evaluation:
    """Compute every metric of one group of rows. `positive` is a class label."""
    if model.is_regression:
        return _compute_regression_metrics(model, aggregates)
    return _compute_classification_metrics(model, aggregates, positive)


def get_group_name(model: Model, tree_index: int) -> str | None:
    """Return the name of the group that a tree of a grouped model serves."""
    if tree_index == len(model.group_keys):
        return UNSEEN_GROUP
    key = model.group_keys[tree_index]
    if len(key) == 1:
        return key[0]
    return ", ".join("NULL" if value is None else repr(value) for value in key)


def _split_by_tree(
    model: Model, aggregates: PredictionAggregates
) -> dict[str | None, PredictionAggregates]:
    parts: dict[int, PredictionAggregates] = defaultdict(PredictionAggregates)
    for cell in aggregates.cells:
        parts[cell.tree_index].cells.append(cell)
    for tree_index, row_count in aggregates.missing_target_counts.items():
        parts[tree_index].missing_target_counts[tree_index] = row_count
    return {get_group_name(model, index): parts[index] for index in sorted(parts)}


def _compute_classification_metrics(
    model: Model, aggregates: PredictionAggregates, positive: object
) -> ClassEvaluation:
    cells = aggregates.cells
    classes = tuple(dict.fromkeys([*model.classes, *(str(cell.actual) for cell in cells)]))
    if len(classes) > len(model.classes) + MAX_CLASSES:
        raise LimitError(f"The target has over {MAX_CLASSES:,} values that the model never saw.")
    indexes: dict[str | None, int] = {label: index for index, label in enumerate(classes)}
    matrix = [[0.0] * len(classes) for _ in classes]
    for cell in cells:
        matrix[indexes[cell.actual]][indexes[cell.predicted]] += cell.weight
    row_count, weight = sum(cell.rows for cell in cells), math.fsum(cell.weight for cell in cells)

    score_bins = _collect_score_bins(model, aggregates, classes, matrix)
    rankings = list(map(Ranking, score_bins))
    per_class = [_compute_class_metrics(matrix, index, each) for index, each in enumerate(rankings)]
    reported = choose_reported_class(model, positive)
    averaged = get_positive_class(model, positive) is None and len(model.classes) > 2
    headline = per_class if averaged else [per_class[reported]]
    majority = max(range(len(classes)), key=lambda index: per_class[index].rows)
    ranking, thresholds = rankings[reported], get_thresholds(model.metadata)

    expected_cost = threshold_costs = None
    costs = model.metadata.parameters.get("costs")
    # The costs of a class that the model never saw are unknown.
    if costs is not None and classes == model.classes:
        costs = build_cost_matrix(costs, classes, ignore_unknown=True)
        expected_cost = math.fsum(map(math.sumprod, costs, matrix, strict=True)) / weight
        if len(classes) == 2:
            order = (1 - reported, reported)
            threshold_costs = [[costs[actual][flagged] for flagged in order] for actual in order]
    samples_per_weight = 1 if model.metadata.weight_type == "frequency" else row_count / weight
    return ClassEvaluation(
        target=model.target.name,
        rows=row_count,
        weight=weight,
        observed=per_class[reported].rows / weight,
        predicted=math.fsum(each.score_sum for each in score_bins[reported]) / weight,
        rows_without_target=sum(aggregates.missing_target_counts.values()),
        cells=tuple(cells),
        ranking=ranking,
        classes=classes,
        confusion_matrix=tuple(map(tuple, matrix)),
        accuracy=math.fsum(cell.weight for cell in cells if cell.actual == cell.predicted) / weight,
        baseline_accuracy=per_class[majority].rows / weight,
        majority_class=classes[majority],
        log_loss=math.fsum(each.log_loss_sum for bins in score_bins for each in bins) / weight,
        brier=math.fsum(each.squared_error_sum for bins in score_bins for each in bins)
        / weight
        / 2,
        roc_auc=_average_defined(each.roc_auc for each in headline),
        average_precision=_average_defined(each.average_precision for each in headline),
        ks=_average_defined(each.ks for each in headline),
        expected_cost=expected_cost,
        averaged=averaged,
        positive=classes[reported],
        per_class=dict(zip(classes, per_class, strict=True)),
        gains=ranking.compute_gains(_DECILES),
        top_gains=tuple(*ranking.compute_gains([share]) for share in _TOP_SHARES),
        thresholds=tuple(ranking.apply_threshold(each, threshold_costs) for each in thresholds),
        calibration=compute_calibration(score_bins[reported], thresholds, samples_per_weight or 1),
    )


def _collect_score_bins(
    model: Model,
    aggregates: PredictionAggregates,
    classes: Sequence[str],
    confusion_matrix: Sequence[Sequence[float]],
) -> list[list[ScoreBin]]:
    """Return a score histogram for each of `classes`."""
    if model.is_ensemble:
        histograms = [aggregates.score_bins[index] for index in range(len(model.classes))]
    else:
        class_weights: dict[tuple[float, ...], dict[str | None, float]] = defaultdict(dict)
        for cell in aggregates.cells:
            weights = class_weights[cell.estimate]
            weights[cell.actual] = weights.get(cell.actual, 0.0) + cell.weight
        histograms = [[] for _ in model.classes]
        for estimate, weights in class_weights.items():
            total = sum(weights.values())
            for histogram, label, score in zip(histograms, model.classes, estimate, strict=True):
                positives = weights.get(label, 0.0)
                histogram.append(ScoreBin.from_score(score, positives, total - positives))
    # The model gives probability 0 to a class that it never saw.
    totals = list(map(sum, confusion_matrix))
    unseen_totals = totals[len(model.classes) : len(classes)]
    weight = sum(totals)
    return histograms + [[ScoreBin.from_score(0, each, weight - each)] for each in unseen_totals]


def _compute_class_metrics(
    confusion_matrix: Sequence[Sequence[float]], index: int, ranking: Ranking
) -> ClassMetrics:
    correct, actual = confusion_matrix[index][index], sum(confusion_matrix[index])
    predicted = sum(row[index] for row in confusion_matrix)
    return ClassMetrics(
        rows=actual,
        precision=correct / predicted if predicted else None,
        recall=correct / actual if actual else None,
        f1=2 * correct / (actual + predicted) if actual + predicted else None,
        roc_auc=ranking.compute_roc_auc(),
        average_precision=ranking.compute_average_precision(),
        ks=ranking.compute_ks(),
    )


def _average_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _compute_regression_metrics(
    model: Model, aggregates: PredictionAggregates
) -> RegressionEvaluation:
    cells, origin = aggregates.cells, get_origin(model)
    weight = math.fsum(cell.weight for cell in cells)
    mean_error = math.fsum(cell.error_sum for cell in cells) / weight
    predicted = math.fsum(cell.weight * (cell.estimate[0] - origin) for cell in cells) / weight
    observed = predicted + mean_error
    squared_error = math.fsum(cell.squared_error_sum for cell in cells) / weight
    variance = max(math.fsum(cell.squared_target_sum for cell in cells) / weight - observed**2, 0)
    if min(cell.min_target for cell in cells) == max(cell.max_target for cell in cells):
        variance = 0
    return RegressionEvaluation(
        target=model.target.name,
        rows=sum(cell.rows for cell in cells),
        weight=weight,
        observed=origin + observed,
        predicted=origin + predicted,
        rows_without_target=sum(aggregates.missing_target_counts.values()),
        cells=tuple(cells),
        # With all rows as its negatives, a ranking accumulates the target against the weight.
        ranking=Ranking((cell.estimate[0], cell.get_total(None), cell.weight) for cell in cells),
        rmse=math.sqrt(squared_error),
        mae=math.fsum(cell.absolute_error_sum for cell in cells) / weight,
        # As in scikit-learn, a constant target gives 1 or 0.
        r2=1 - squared_error / variance if variance else float(not squared_error),
        baseline_rmse=math.sqrt(variance),
        mean_error=mean_error,
    )
