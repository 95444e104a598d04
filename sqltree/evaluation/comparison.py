"""Compares models on the same rows: paired metric differences and changed decisions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

lazy import pandas as pd

from sqltree.errors import InputError, build_not_found_error
from sqltree.evaluation.aggregates import (
    check_known_class,
)
from sqltree.evaluation.cross_validation import FittedEstimator
from sqltree.evaluation.display import (
    METRIC_TITLES,
    Result,
    Section,
    Table,
    format_metric,
)
from sqltree.evaluation.inputs import (
    InputRows,
    LabelledInput,
    has_column,
    open_rows,
    resolve_weight,
    verify_holdout,
)
from sqltree.evaluation.metrics import evaluate_input
from sqltree.evaluation.paired import DecisionChange, MetricComparison, ModelPair, list_metrics
from sqltree.evaluation.results import Evaluation
from sqltree.model.labels import get_positive_class
from sqltree.model.schema import DataType
from sqltree.model.tree import Model
from sqltree.prediction.inputs import apply_model_types, get_used_columns
from sqltree.prediction.scored import Scored, score_rows
from sqltree.queries.literals import quote_column
from sqltree.queries.template import fill_expression
from sqltree.rendering.formatting import format_amount, format_count, format_name, format_percent
from sqltree.sources.source import Source


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Each model against the first, on the same rows.

    Attributes:
        names: The models' names.
        rows: The number of rows, with or without a target.
        metrics: The metrics. Empty if the rows have no target column.
        changes: The changed decisions. Empty for regression models.
        evaluations: The full evaluation of each model by name, if the rows have a target.
    """

    names: tuple[str, ...]
    rows: int
    metrics: tuple[MetricComparison, ...]
    changes: tuple[DecisionChange, ...]
    evaluations: dict[str, Evaluation]
    _models: Mapping[str, Model] = field(compare=False)
    _data: Any = field(compare=False)

    def select_changed_rows(self, model: str | None = None) -> Scored:
        """Return the rows whose prediction changes, with both models' outputs, as a lazy result.

        Args:
            model: The name of the model to compare with the first. By default, the second.
        """
        name = self.names[1] if model is None else model
        if name not in self._models:
            raise build_not_found_error("model", name, self.names, "the comparison")
        baseline, challenger, data = self._models[self.names[0]], self._models[name], self._data
        first = score_rows(baseline, data)
        second = score_rows(challenger, first)
        predictions = (each.columns[len(each.input_source.columns)] for each in (first, second))
        before, after = (
            second.engine.dialect.normalize_value(quote_column(column.name), DataType.TEXT)
            for column in predictions
        )
        rows = fill_expression(
            "SELECT * FROM $rows WHERE $before <> $after",
            rows=second.rows,
            before=before,
            after=after,
        )
        return replace(second, rows=rows, name="the changed rows", in_database=first.in_database)

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics and the changed decisions as JSON-compatible values."""
        evaluations = self.evaluations.values()
        return {
            "names": self.names,
            "rows": self.rows,
            "held_out": bool(evaluations) and all(each.held_out for each in evaluations),
            "metrics": list(map(asdict, self.metrics)),
            "changes": list(map(asdict, self.changes)),
        }

    def df(self, table: str | None = None) -> pd.DataFrame:
        """Return one table as a pandas DataFrame.

        Args:
            table: `"metrics"` or `"changes"`. By default, the metrics if there are any.
        """
        record_types = {"metrics": MetricComparison, "changes": DecisionChange}
        table = table or ("metrics" if self.metrics else "changes")
        if table not in record_types:
            raise build_not_found_error("table", table, record_types, "the comparison")
        columns = list(record_types[table].__annotations__)
        return pd.DataFrame(self.to_dict()[table], columns=columns)

    def _build_sections(self) -> list[Section]:
        baseline = format_name(self.names[0])
        sections: list[Section] = [f"Compared with {baseline} on {format_count(self.rows, 'row')}"]
        if self.evaluations:
            sections = [self.evaluations[self.names[0]].format_heading()]
            by_metric = defaultdict(list)
            for each in self.metrics:
                by_metric[each.metric].append(_format_comparison(each))
            header = ["metric", "model", "value", "difference", "standard error"]
            sections.append(Table(header, [*rows for rows in by_metric.values()], left=(0, 1)))
        if self.changes:
            rows = [
                [
                    *map(format_name, (each.model, each.before, each.after)),
                    format_amount(each.rows),
                    format_percent(each.share),
                ]
                for each in self.changes
            ]
            header = ["model", "before", "after", "rows", "share"]
            sections.append(Table(header, rows, f"Decisions changed from {baseline}", (0, 1, 2)))
        elif self._models[self.names[0]].classes:
            sections.append("No decision changes.")
        return sections


def _format_comparison(item: MetricComparison) -> list[str]:
    def format_difference(value: float | None, sign: str) -> str:
        if value is None:
            return ""
        return f"{value:{sign}z.2%}" if item.metric == "accuracy" else f"{value:{sign}z,.4f}"

    return [
        METRIC_TITLES[item.metric],
        format_name(item.model),
        format_metric(item.metric, item.value, 2),
        format_difference(item.difference, "+"),
        format_difference(item.standard_error, ""),
    ]


def compare_models(
    models: Sequence[FittedEstimator] | Mapping[str, FittedEstimator],
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    positive: object = None,
) -> Comparison:
    """Compare fitted models with the first one, on the same rows.

    Args:
        models: Two or more classifiers or regressors, as a list or by name.
        X: The rows, in any form that `fit` accepts.
        y: The target's column name or values. By default, the first model's target column. If the
            rows lack it, only the decisions are compared.
        sample_weight: As in `evaluate`. The default is the first model's weight column.
        positive: The class for ROC AUC. By default, the first model's positive class.
    """
    named = _name_models(models)
    baseline, *challengers = named.values()
    with open_rows(baseline, X, target=y, weight=sample_weight) as (source, columns):
        if y is None and has_column(source, baseline.target.name):
            columns["target"] = source.column(baseline.target.name)
        target = columns.get("target")
        if target is None and baseline.is_regression:
            raise InputError(
                f"Comparing regressors needs the true values, and the data has no column "
                f"{baseline.target.name!r}. Name their column with y (--target)."
            )
        typed_columns = [*get_used_columns(model) for model in challengers]
        source = apply_model_types(baseline, source, target=target, other_columns=typed_columns)
        verified = {name: verify_holdout(model, source) for name, model in named.items()}
        source = next(iter(verified.values()))[0]
        if any(rows.rows != source.rows for rows, _ in verified.values()):
            raise InputError("The models were fitted with holdouts of different rows.")
        weight = resolve_weight(baseline, source, sample_weight, columns.get("weight"))
        if (positive_index := get_positive_class(baseline, positive)) is not None:
            positive = baseline.classes[positive_index]
        evaluations = {}
        if target:
            labelled = LabelledInput(source, weight, target=source.column(target.name))
            for name, model in named.items():
                holdout = verified[name][1]
                evaluations[name] = evaluate_input(
                    model, replace(labelled, holdout=holdout), positive
                )
                check_known_class(model, evaluations[name].cells, target)
        first_name, *other_names = named
        metrics = list_metrics(first_name, evaluations.get(first_name))
        changes: list[DecisionChange] = []
        for name in other_names:
            paired = [evaluations[each] for each in (first_name, name) if evaluations]
            pair = ModelPair((baseline, named[name]), paired, InputRows(source, weight))
            cells = pair.fetch_cells()
            metrics += pair.compare_metrics(name, cells)
            changes += pair.list_changes(name, cells)
    row_count = sum(cell.rows for cell in cells)
    # In-memory data must be opened again. A file keeps the types that both models need.
    data = X
    if isinstance(X, Source):
        data = replace(source, retyped=source.retyped and (lambda *_: source))
    return Comparison(
        tuple(named), row_count, tuple(metrics), tuple(changes), evaluations, named, data
    )


def _name_models(models: Any) -> dict[str, Model]:
    if isinstance(models, Sequence) and not isinstance(models, str):
        models = {f"model {number}": model for number, model in enumerate(models, 1)}
    is_valid = isinstance(models, Mapping) and len(models) > 1
    if not (is_valid and all(hasattr(type(each), "model_") for each in models.values())):
        raise InputError("models must be a list or a mapping of two or more fitted estimators.")
    named = {str(name): estimator.model_ for name, estimator in models.items()}
    if len({model.is_regression for model in named.values()}) > 1:
        raise InputError("models mixes classifiers and regressors, which have no common metric.")
    return named
