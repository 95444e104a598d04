"""Present rules as a DataFrame, as records, as a terminal table or as the report's segments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy import pandas as pd

from sqltree.errors import InputError
from sqltree.evaluation import Evaluation, evaluate_model, get_group_name
from sqltree.inspection.rules import Rule, RuleSet, get_base_rate
from sqltree.model.schema import DataType
from sqltree.model.tree import Model, Tree
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_amount,
    format_count,
    format_name,
    format_percent,
)
from sqltree.rendering.phrases import (
    build_decision_notes,
    format_class_names,
    format_list,
    format_rows,
    format_target_value,
    join_conditions,
    parenthesize_conditions,
)
from sqltree.rendering.terminal import render_table
lazy from sqltree.prediction.arrays import convert_class_labels

_LEAF_LIST_WIDTH, _SEGMENT_LIST_WIDTH = 16, 160
_MAX_SEGMENTS = 6
_MIN_SEGMENT_LIFT = 1.1
_MIN_SEGMENT_EFFECT_SIZE = 0.2
"""In standard deviations. It admits segments when a high average makes every lift small."""


def evaluate_holdout(
    model: Model, holdout: Any, y: Any, *, positive: object, **roles: Any
) -> Evaluation | None:
    """Evaluate `model` on `holdout`, or return None without one.

    `y`, `positive` and `roles` are arguments of `evaluate_model`.
    """
    if holdout is not None:
        return evaluate_model(model, holdout, y, positive=positive, **roles)
    if names := [name for name, value in {"y": y, **roles}.items() if value is not None]:
        raise InputError(f"{names[0]} refers to the holdout (DATA), but none was given.")
    return None


def _get_source_label(evaluation: Evaluation) -> str:
    """Return "holdout" only if the rows of `evaluation` provably took no part in the fit."""
    return "holdout" if evaluation.held_out else "measured"


def describe_rows(evaluation: Evaluation, source_name: str) -> str:
    """Return a sentence about the rows of `evaluation`, which come from `source_name`."""
    rows, weight = format_count(evaluation.rows, "row"), evaluation.weight_column
    name = escape_control_characters(source_name)
    text = f"a holdout of {rows}" if evaluation.held_out else f"{rows} of {name}"
    return f"Measured on {text}{f', weighted by {format_name(weight)}' if weight else ''}."


def build_rule_table(
    model: Model, holdout: Any, y: Any, *, sample_weight: Any, positive: object, **options: Any
) -> RuleTable:
    """Build the rules of `model` with `positive` and the other `options` of `RuleSet`.

    They are measured on `holdout`, if given, with `y` and `sample_weight` as in `evaluate`.
    """
    # The options are validated before any row is read.
    RuleSet(model, positive=positive, **options)
    evaluation = evaluate_holdout(model, holdout, y, positive=positive, sample_weight=sample_weight)
    cells = evaluation.cells if evaluation else ()
    return RuleTable(RuleSet(model, cells, positive=positive, **options), evaluation)


@dataclass(frozen=True)
class RuleTable:
    """The output formats of `rule_set`."""

    rule_set: RuleSet
    evaluation: Evaluation | None

    def build_frame(self) -> pd.DataFrame:
        """Return one row per rule, with class labels in the target's own type."""
        model = self.rule_set.model
        labels = list(convert_class_labels(model)) if model.classes else []
        records = self._build_records(labels, "holdout")
        frame = pd.DataFrame(records)
        predictions = [record["prediction"] for record in records]
        if any(prediction is None for prediction in predictions):
            # Otherwise pandas converts integer labels to floats.
            frame["prediction"] = pd.Series(predictions, dtype=object)
        return frame

    def build_json_records(self) -> list[dict[str, Any]]:
        """Return one record of JSON-compatible values per rule."""
        labels = _convert_labels_to_json(self.rule_set.model)
        return self._build_records(
            labels, _get_source_label(self.evaluation) if self.evaluation else ""
        )

    def render_text(self) -> str:
        """Render an aligned table without the SQL, followed by notes on its columns."""
        rule_set, model = self.rule_set, self.rule_set.model
        class_names = format_class_names(model)
        rows = [self._format_cells(rule, class_names) for rule in rule_set.rules]
        header = list(rows[0])
        left_aligned = [1] if model.is_regression else [1, header.index("prediction")]
        table = render_table(
            header, [list(row.values()) for row in rows], left=left_aligned, wrap=1
        )
        notes = []
        scope = "its group" if model.is_grouped else "all rows"
        if not model.is_regression:
            positive = rule_set.positive
            name = "its predicted class" if positive is None else class_names[positive]
            notes.append(f"A rule's rate is its share of {name}. Lift compares that with {scope}.")
        if any(rule.gain is not None for rule in rule_set.rules):
            total = "the target's sum" if model.is_regression else "that class"
            notes.append(f"Gain is the share of {total} in the cumulative rows.")
        notes += build_decision_notes(model.metadata)
        if self.evaluation:
            notes.append(describe_rows(self.evaluation, self.evaluation.source))
        if any(rule.is_fallback for rule in rule_set.rules):
            notes.append("A rule with 0 rows takes those that a split has no single branch for.")
        return "\n".join([table, "", *notes]).rstrip() + "\n"

    def _build_records(self, labels: Sequence[Any], prefix: str) -> list[dict[str, Any]]:
        return [self._build_record(rule, labels, prefix) for rule in self.rule_set.rules]

    def _build_record(self, rule: Rule, labels: Sequence[Any], prefix: str) -> dict[str, Any]:
        rule_set, model = self.rule_set, self.rule_set.model
        tree = model.trees[rule.tree_index]
        statistic = "mean" if model.is_regression else "rate"
        record: dict[str, Any] = {}
        if model.is_grouped:
            record["group"] = get_group_name(model, rule.tree_index)
        record["leaf"] = rule.root_ids[0]
        if rule_set.merge:
            record["leaves"] = _get_leaf_ids(tree, rule)
        record["rule"] = join_conditions(rule_set.format_conditions(rule, None))
        record |= {"rows": _convert_count(rule.rows), "share": rule.rows / tree.nodes[0].rows}
        if rule.rate_class is None:
            record["prediction"] = tree.nodes[rule.root_ids[0]].estimate[0]
        else:
            record["prediction"] = None if rule.label is None else labels[rule.label]
            record |= {"rate_of": labels[rule.rate_class], "rate": rule.rate}
        low, high = rule.interval or (None, None)
        record |= {f"{statistic}_low": low, f"{statistic}_high": high, "lift": rule.lift}
        if rule_set.is_ranked:
            record["cumulative_rows"] = _convert_count(rule.cumulative_rows)
            record["cumulative_share"] = rule.cumulative_rows / tree.nodes[0].rows
            record["gain"] = rule.gain
        if self.evaluation:
            record[f"{prefix}_rows"] = _convert_count(rule.test_rows)
            record[f"{prefix}_{statistic}"] = rule.test_rate
        return record | {"where": rule_set.build_where(rule)}

    def _format_cells(self, rule: Rule, class_names: Sequence[str]) -> dict[str, object]:
        rule_set = self.rule_set
        tree = rule_set.model.trees[rule.tree_index]
        first, *rest = parenthesize_conditions(rule_set.format_conditions(rule))
        node_ids = list(map(str, _get_leaf_ids(tree, rule) or rule.node_ids))
        unit = "weight" if tree.metadata.weighted else "rows"
        cells: dict[str, object] = {
            "leaves" if rule_set.merge else "leaf": format_list(node_ids, _LEAF_LIST_WIDTH),
            "rule": [first, *(f"  and {condition}" for condition in rest)],
            unit: format_amount(rule.rows),
            "share": format_percent(rule.rows / tree.nodes[0].rows),
        }
        if tree.is_regression:
            cells["prediction"] = _format_rate(tree, tree.nodes[rule.root_ids[0]].estimate[0])
        else:
            cells["prediction"] = "(mixed)" if rule.label is None else class_names[rule.label]
            cells["rate"] = _format_rate(tree, rule.rate)
        cells["95% interval"] = _format_interval(tree, rule)
        cells["lift"] = "" if rule.lift is None else f"{rule.lift:,.2f}"
        if rule_set.is_ranked:
            cells[f"cumulative {unit}"] = format_amount(rule.cumulative_rows)
            cells["gain"] = "" if rule.gain is None else format_percent(rule.gain)
        if self.evaluation:
            statistic = "mean" if tree.is_regression else "rate"
            label = _get_source_label(self.evaluation)
            cells[f"{label} rows"] = format_amount(rule.test_rows)
            cells[f"{label} {statistic}"] = _format_rate(tree, rule.test_rate)
        return cells


class Segment(NamedTuple):
    """A rule, formatted for the report."""

    rate: str
    rate_name: str
    interval: str
    conditions: list[str]
    facts: list[str]
    where: str


def build_top_segments(rule_set: RuleSet, test: Evaluation | None) -> list[Segment]:
    """Format the rules of `rule_set` with the largest excess over the average, and `test` rates."""
    model = rule_set.model
    # The last tree of a grouped model has all the training rows.
    overall, class_names = model.trees[-1], format_class_names(model)
    target = format_name(model.target.name)

    def compute_excess(rule: Rule) -> float:
        average = get_base_rate(overall, rule.rate_class)
        is_unseen_group = model.is_grouped and rule.tree_index == len(model.group_keys)
        if rule.rate is None or rule.rate <= average or is_unseen_group:
            return 0.0
        variance = overall.nodes[0].variance if model.is_regression else average * (1 - average)
        has_effect = rule.rate - average >= _MIN_SEGMENT_EFFECT_SIZE * variance**0.5 > 0
        return rule.rows * (rule.rate - average) if has_effect or has_lift(rule) else 0.0

    def has_lift(rule: Rule) -> bool:
        average = get_base_rate(overall, rule.rate_class)
        return rule.lift is not None and (rule.rate or 0) >= _MIN_SEGMENT_LIFT * average > 0

    def build_segment(rule: Rule) -> Segment:
        assert rule.rate is not None
        average = get_base_rate(overall, rule.rate_class)
        share = format_percent(rule.rows / overall.nodes[0].rows)
        facts = [f"Leaf {rule.root_ids[0]}", f"{format_rows(model.metadata, rule.rows)} ({share})"]
        if has_lift(rule):
            facts.append(f"{rule.rate / average:,.1f} times the average")
        else:
            facts.append(f"the average is {_format_rate(overall, average)}")
        if test:
            rate, rows = _format_rate(overall, rule.test_rate), format_count(rule.test_rows, "row")
            facts.append(f"{_get_source_label(test)}: {f'{rate} in {rows}' if rate else 'no rows'}")
        index = rule.rate_class
        return Segment(
            _format_rate(overall, rule.rate),
            f"mean {target}" if index is None else f"{target} is {class_names[index]}",
            _format_interval(overall, rule),
            rule_set.format_conditions(rule, _SEGMENT_LIST_WIDTH),
            facts,
            rule_set.build_where(rule, "\n  "),
        )

    rules = sorted(filter(compute_excess, rule_set.rules), key=compute_excess, reverse=True)
    rules = rules[:_MAX_SEGMENTS]
    if model.is_regression or rule_set.positive is not None:
        rules.sort(key=lambda rule: -(rule.rate or 0))
    return list(map(build_segment, rules))


def _format_rate(tree: Tree, rate: float | None) -> str:
    """Format `rate` as a class rate or as a mean of the target of `tree`. None is empty."""
    if rate is None:
        return ""
    return format_target_value(tree, rate) if tree.is_regression else format_percent(rate)


def _format_interval(tree: Tree, rule: Rule) -> str:
    """Format the confidence interval of `rule`, a rule of `tree`."""
    return " to ".join(_format_rate(tree, bound) for bound in rule.interval or ())


def _get_leaf_ids(tree: Tree, rule: Rule) -> list[int]:
    return [node_id for node_id in rule.node_ids if not tree.nodes[node_id].children]


def _convert_count(amount: float) -> float:
    return int(amount) if amount % 1 == 0 and amount < 2**53 else amount


def _convert_labels_to_json(model: Model) -> list[Any]:
    data_type = model.target.kind
    if data_type is DataType.INTEGER:
        return [int(label) for label in model.classes]
    if data_type is DataType.BOOLEAN:
        return [label == "true" for label in model.classes]
    if data_type.is_float and all(math.isfinite(float(label)) for label in model.classes):
        return [float(label) for label in model.classes]
    return list(model.classes)
