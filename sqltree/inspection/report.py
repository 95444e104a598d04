"""Assemble the HTML report of a tree, a grouped model or an ensemble."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from sqltree.evaluation import (
    ClassEvaluation,
    Evaluation,
    RegressionEvaluation,
    detect_drift,
    evaluate_training_rows,
)
from sqltree.inspection.charts import (
    LineChart,
    build_calibration_chart,
    build_effect_charts,
    build_gains_chart,
    build_stability_charts,
    build_validation_chart,
)
from sqltree.inspection.rule_tables import (
    build_top_segments,
    describe_rows,
    evaluate_holdout,
)
from sqltree.inspection.rules import RuleSet, get_base_rate
from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Aggregation, Model
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_amount,
    format_count,
    format_name,
    format_number,
    format_percent,
    format_value,
    get_display_width,
)
from sqltree.rendering.phrases import (
    build_data_notes,
    build_decision_notes,
    build_routing_notes,
    format_cautions,
    format_group_conditions,
    format_list,
    format_summary,
    join_conditions,
)
from sqltree.rendering.pictures import render_template
from sqltree.rendering.text import list_importances, select_largest_trees
from sqltree.rendering.views import TreeView, select_expanded_nodes
from sqltree.version import __version__

_MAX_IMPORTANCES = 10
_MAX_GROUPS = 50
_MAX_CONFUSION_CLASSES = 30
_MAX_LEAVES, _MAX_DEPTH = 1000, 30
_OPEN_LEAVES, _OPEN_DEPTH = 12, 6
_LIST_WIDTH = 400
_MIN_HEADLINE_GAIN = 0.02
"""How far the gains curve must exceed random selection to become the headline."""
_MODEL_NAMES = {
    Aggregation.SINGLE: "Decision tree",
    Aggregation.MEAN: "Random forest",
    Aggregation.SUM: "Gradient boosting model",
}
_METHOD_DESCRIPTIONS = {
    "SLIQClassifier": "SLIQ: binary splits, chosen by Gini impurity or entropy",
    "SLIQRegressor": "SLIQ: binary splits, chosen by variance",
    "ID3Classifier": "ID3: a branch for each value, chosen by information gain",
    "C45Classifier": "C4.5: splits chosen by gain ratio, with fractional rows for missing values",
}


class _Metric(NamedTuple):
    name: str
    value: str
    remark: str


class _Summary(NamedTuple):
    headline: str
    lead: str
    metrics: list[_Metric]


class _Outline(NamedTuple):
    """One collapsible tree."""

    heading: str
    id_prefix: str
    view: TreeView
    open_ids: frozenset[int]


class _ConfusionMatrix(NamedTuple):
    names: list[str]
    counts: list[list[float]]
    is_truncated: bool
    names_width: int


def render_report(
    model: Model,
    holdout: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    by: Any = None,
    positive: object = None,
    title: str | None = None,
    dialect: str = "duckdb",
) -> str:
    """Render the report of `model` as HTML. The other arguments are those of `report`."""
    positive_index = get_positive_class(model, positive)
    test = evaluate_holdout(
        model, holdout, y, positive=positive, sample_weight=sample_weight, by=by
    )
    # An ensemble's node counts do not determine its training metrics.
    evaluation = test or (None if model.is_ensemble else evaluate_training_rows(model, positive))
    report = _Report(model, positive_index, evaluation, test is not None)
    gains = report.build_gains_chart()
    segments = []
    if not model.is_ensemble:
        rule_set = RuleSet(model, test.cells if test else (), positive=positive, dialect=dialect)
        segments = build_top_segments(rule_set, test)
    charts = [gains, report.build_calibration_chart()]
    if model.validation_losses:
        charts.append(build_validation_chart(model.validation_losses))
    if test and by is not None:
        drift = detect_drift(model, holdout, by=by, sample_weight=sample_weight)
        charts += build_stability_charts(test, drift.get_leaf_psi(), report.class_name)
    if title is None:
        title = f"{_MODEL_NAMES[model.aggregation]} for {report.target}"
    outlines = [] if model.is_ensemble else _build_outlines(model, positive_index)
    return render_template(
        "report.html",
        title=escape_control_characters(title),
        summary=report.build_summary(gains),
        size_metrics=_build_size_metrics(model),
        basis=report.describe_basis(),
        cautions=format_cautions(model.metadata),
        segments=segments,
        segments_caption=report.describe_segments(),
        outlines=outlines,
        omitted_group_count=len(model.trees) - len(outlines),
        routing_notes=build_routing_notes(*model.trees),
        importances=list_importances(model, _MAX_IMPORTANCES),
        charts=[chart for chart in charts if chart],
        effects=build_effect_charts(model, positive_index) if model.is_ensemble else [],
        confusion=report.build_confusion_matrix(),
        decision_notes=build_decision_notes(model.metadata),
        fit_facts=_list_fit_facts(model),
        version=__version__,
    )


@dataclass(frozen=True)
class _Report:
    """The parts of the report that depend on `evaluation`."""

    model: Model
    positive: int | None
    evaluation: Evaluation | None
    has_test_rows: bool
    """False if `evaluation` comes from the node counts."""

    @property
    def target(self) -> str:
        return format_name(self.model.target.name)

    @property
    def subject(self) -> str:
        return "The tree" if self.model.is_single_tree else "The model"

    @property
    def class_name(self) -> str | None:
        """The class that the charts are about. None for regression."""
        if isinstance(self.evaluation, ClassEvaluation):
            return format_value(self.evaluation.positive, self.model.target)
        return None

    def build_summary(self, gains: LineChart | None) -> _Summary:
        if isinstance(self.evaluation, ClassEvaluation):
            return self._summarize_classification(self.evaluation, gains)
        if isinstance(self.evaluation, RegressionEvaluation):
            return self._summarize_regression(self.evaluation)
        if not (importances := list_importances(self.model, None)):
            return _Summary(f"The model predicts the same {self.target} for every row", "", [])
        name, share = importances[0]
        lead = f"It accounts for {format_percent(share, 0)} of the gain of all splits."
        return _Summary(f"{name} is the main predictor of {self.target}", lead, [])

    def _summarize_classification(
        self, evaluation: ClassEvaluation, gains: LineChart | None
    ) -> _Summary:
        accuracy, baseline = evaluation.accuracy, evaluation.baseline_accuracy
        majority = format_value(evaluation.majority_class, self.model.target)
        headline = (
            f"{self.subject} gets {self.target} right for {format_percent(accuracy, 0)} of rows"
        )
        lead = f"Always predicting {majority} would be right for {format_percent(baseline, 0)}."
        selected, found = (gains and gains.highlight) or (0.0, 0.0)
        if self.positive is not None and found - selected >= _MIN_HEADLINE_GAIN:
            base_rate = evaluation.per_class[evaluation.positive].rows / evaluation.weight
            headline = (
                f"{format_percent(selected, 0)} of rows hold {format_percent(found, 0)} of the "
                f"cases where {self.target} is {self.class_name}"
            )
            lead = (
                f"The rate is {format_percent(base_rate * found / selected)} in the rows with an "
                "above-average prediction, and "
                f"{format_percent(base_rate * (1 - found) / (1 - selected))} in the others."
            )
        remark = f"{format_percent(baseline)} with no model"
        metrics = [_Metric("Accuracy", format_percent(accuracy), remark)]
        if evaluation.roc_auc is not None:
            remark = (
                "mean over the classes" if evaluation.averaged else "0.5 is chance, 1 is perfect"
            )
            metrics.append(_Metric("ROC AUC", _format_score(evaluation.roc_auc), remark))
        return _Summary(headline, lead, metrics)

    def _summarize_regression(self, evaluation: RegressionEvaluation) -> _Summary:
        mae, rmse, baseline = (
            format_number(error, error)
            for error in (evaluation.mae, evaluation.rmse, evaluation.baseline_rmse)
        )
        explained = format_percent(evaluation.r2, 0) if evaluation.r2 > 0 else "none"
        lead = f"Its root mean squared error (RMSE) is {rmse}, against {baseline} with no model."
        metrics = [
            _Metric("R²", _format_score(evaluation.r2), "0 is no help, 1 is perfect"),
            _Metric("RMSE", rmse, f"{baseline} with no model"),
        ]
        # Node counts do not determine the absolute error.
        if self.has_test_rows:
            lead = f"Its mean absolute error is {mae}. {lead}"
            metrics.append(_Metric("MAE", mae, "mean absolute error"))
        headline = f"{self.subject} explains {explained} of the variance of {self.target}"
        return _Summary(headline, lead, metrics)

    def describe_basis(self) -> str:
        """Return a sentence about the rows that the metrics come from."""
        evaluation = self.evaluation
        if evaluation is None:
            return "An ensemble's metrics need rows: pass holdout (DATA) to report."
        if evaluation.held_out or (self.has_test_rows and not self._matches_fit(evaluation)):
            # Reports are shared, so they omit directories.
            return describe_rows(evaluation, PurePath(evaluation.source).name)
        return "Measured on the rows that the model was fitted to. Expect worse on new rows."

    def _matches_fit(self, evaluation: Evaluation) -> bool:
        """Return whether the evaluated rows fill the leaves as the training rows did."""
        trees = self.model.trees
        if self.model.is_ensemble or not math.isclose(evaluation.weight, trees[-1].nodes[0].rows):
            return False
        weights: Counter[tuple[int, int]] = Counter()
        for cell in evaluation.cells:
            weights.update({(cell.tree_index, cell.leaf): cell.weight})
        # C4.5's fractional rows are counted at inner nodes, so a leaf can have less weight.
        return all(
            weight <= trees[tree_index].nodes[node_id].rows * (1 + 1e-9)
            for (tree_index, node_id), weight in weights.items()
        )

    def describe_segments(self) -> str:
        if self.model.is_regression:
            criterion = f"add most to the total {self.target}"
        elif self.positive is None:
            criterion = "hold the most rows of one class"
        else:
            criterion = f"hold the most cases where {self.target} is {self.class_name}"
        return (
            f"The leaves that {criterion}, beyond what their size would suggest. A row must meet "
            "all of a segment's conditions. The rates are from training, with 95% intervals."
        )

    def build_gains_chart(self) -> LineChart | None:
        if (evaluation := self.evaluation) is None or not evaluation.ranking.positives > 0:
            return None
        model, curve = self.model, evaluation.ranking.points[1:]
        if isinstance(evaluation, ClassEvaluation):
            points = [(score, hits + misses, hits) for score, hits, misses in curve]
            subject = f"the cases where {self.target} is {self.class_name}"
            class_index = model.classes.index(evaluation.positive)
        else:
            totals = [0.0, *(total for _, total, _ in curve)]
            if totals != sorted(totals):
                # Shares of a sum with negative terms are meaningless.
                return None
            points = [(score, rows, total) for score, total, rows in curve]
            subject, class_index = f"the total {self.target}", None
        # The cutoff does not depend on the labels of the evaluated rows.
        average = (
            evaluation.predicted
            if model.is_ensemble
            else get_base_rate(model.trees[-1], class_index)
        )
        return build_gains_chart(points, average, subject)

    def build_calibration_chart(self) -> LineChart | None:
        # A tree is calibrated on its own training rows by construction.
        if self.has_test_rows and isinstance(self.evaluation, ClassEvaluation):
            return build_calibration_chart(self.evaluation, str(self.class_name))
        return None

    def build_confusion_matrix(self) -> _ConfusionMatrix | None:
        if not isinstance(self.evaluation, ClassEvaluation):
            return None
        matrix = self.evaluation.confusion_matrix
        names = [format_value(label, self.model.target) for label in self.evaluation.classes]
        groups = [[index] for index in range(len(names))]
        if is_truncated := len(names) > _MAX_CONFUSION_CLASSES:
            by_size = sorted(range(len(names)), key=lambda index: -sum(matrix[index]))
            shown = sorted(by_size[: _MAX_CONFUSION_CLASSES - 1])
            groups = [*([index] for index in shown), by_size[len(shown) :]]
            names = [*(names[index] for index in shown), f"{len(groups[-1]):,} others"]
        counts = [
            [math.fsum(matrix[i][j] for i in actual for j in predicted) for predicted in groups]
            for actual in groups
        ]
        return _ConfusionMatrix(names, counts, is_truncated, sum(map(get_display_width, names)))


def _format_score(score: float) -> str:
    return ">0.999" if 0.999 < score < 1 else f"{score:z.3f}"


def _build_outlines(model: Model, positive: int | None) -> list[_Outline]:
    tree_indexes = select_largest_trees(model, _MAX_GROUPS)
    max_leaves, outlines = _MAX_LEAVES // len(tree_indexes), []
    for index in tree_indexes:
        tree, conditions = model.trees[index], format_group_conditions(model, index)
        expanded = select_expanded_nodes(tree, max_depth=_MAX_DEPTH, max_leaves=max_leaves)
        outline = _Outline(
            f"{join_conditions(conditions)}: {format_summary(tree)}" if conditions else "",
            f"tree-{index}-node-" if conditions else "node-",
            TreeView(tree, expanded, positive),
            select_expanded_nodes(tree, max_depth=_OPEN_DEPTH, max_leaves=_OPEN_LEAVES),
        )
        outlines.append(outline)
    return outlines


def _find_used_features(model: Model) -> set[int]:
    return {node.split.feature for tree in model.trees for node in tree.nodes if node.split}


def _build_size_metrics(model: Model) -> list[_Metric]:
    trees = model.trees[:-1] if model.is_grouped else model.trees
    leaf_count = sum(len(tree.leaves) for tree in trees)
    depth = f"depth {max(max(tree.depths) for tree in trees)}"
    used_count = len(_find_used_features(model))
    inputs = format_count(len(model.metadata.inputs or model.features), "column")
    if model.is_ensemble:
        leaves = format_count(leaf_count, "leaf", "leaves")
        return [
            _Metric("Trees", f"{len(trees):,}", f"{leaves}, {depth}"),
            _Metric("Columns used", f"{used_count:,}", f"of {inputs}"),
        ]
    groups = f"{format_count(len(trees), 'group')}, " if model.is_grouped else ""
    return [
        _Metric("Leaves", f"{leaf_count:,}", groups + depth),
        _Metric(
            "Training weight" if model.metadata.weighted else "Training rows",
            format_amount(model.trees[-1].nodes[0].rows),
            f"{used_count:,} of {inputs} used",
        ),
    ]


def _list_fit_facts(model: Model) -> list[tuple[str, str]]:
    metadata, used = model.metadata, _find_used_features(model)
    names = [format_name(feature.name) for feature in model.features]
    parameters = (
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in metadata.parameters.items()
        if value is not None or name in ("pruning", "max_bins")
    )
    unused_names = [name for index, name in enumerate(names) if index not in used]
    facts = {
        "Method": _METHOD_DESCRIPTIONS.get(metadata.learner, metadata.learner),
        "Parameters": ", ".join(parameters),
        "Size": format_summary(model),
        "Grouped by": ", ".join(format_name(column.name) for column in model.group_columns),
        "Weights": format_name(metadata.weight_column) if metadata.weight_column else "",
        "Columns used": format_list([names[index] for index in sorted(used)], _LIST_WIDTH),
        "Not used": format_list(unused_names, _LIST_WIDTH),
        "Notes": " ".join(build_data_notes(metadata, _LIST_WIDTH)),
    }
    return [(name, escape_control_characters(text)) for name, text in facts.items() if text]
