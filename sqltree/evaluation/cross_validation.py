"""K-fold cross-validation, with the folds as filters in the database."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any, Protocol

lazy import pandas as pd

from sqltree.evaluation.display import (
    METRIC_TITLES,
    Result,
    Section,
    Table,
    format_group,
    format_metric,
)
from sqltree.evaluation.inputs import LabelledInput, open_labelled_input
from sqltree.evaluation.metrics import evaluate_input
from sqltree.evaluation.sizes import (
    Metrics,
    SizeTable,
    build_size_table,
    evaluate_subtrees,
    get_loss,
    select_metrics,
)
from sqltree.model.tree import Model
from sqltree.pruning.subtrees import SubtreeSearch
from sqltree.rendering.formatting import format_count
from sqltree.sources.holdouts import Key
from sqltree.sources.source import Source


class FittedEstimator(Protocol):
    """The part of an estimator that evaluation reads."""

    @property
    def model_(self) -> Model: ...


@dataclass(frozen=True, repr=False)
class CrossValidation[Estimator](Result):
    """Held-out metrics by fold and, for a single tree, by size.

    Attributes:
        model: A copy of the estimator, fitted to all rows and not cut back.
        folds: The held-out metrics of each fold's model.
        metric: The metric that chooses the size.
        sizes: The sizes of `model`, with the mean over the folds as their holdout metrics. None
            unless the model is a single tree, like `best_leaves` and `simplest_leaves`.
        best_leaves: The smallest size with the best mean.
        simplest_leaves: The smallest size within one standard error of the best.
        groups: For a grouped model, the mean over the folds of each group's metrics.
    """

    model: Estimator
    folds: tuple[Metrics, ...]
    metric: str
    sizes: SizeTable | None = None
    best_leaves: int | None = None
    simplest_leaves: int | None = None
    groups: dict[str | None, Metrics] = field(default_factory=dict)

    @property
    def mean(self) -> Metrics:
        """The mean of each metric over the folds."""
        return _compute_means(self.folds)

    @property
    def standard_error(self) -> Metrics:
        """The standard error of each mean."""
        return {
            name: stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
            for name, values in _collect_defined_values(self.folds).items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as JSON-compatible values."""
        names = ("mean", "standard_error", "folds", "metric", "best_leaves", "simplest_leaves")
        return {name: getattr(self, name) for name in names} | {
            "sizes": self.sizes.to_dict()["sizes"] if self.sizes else [],
            "groups": [{"group": name, **metrics} for name, metrics in self.groups.items()],
        }

    def df(self) -> pd.DataFrame:
        """Return a row per fold, with a column per metric."""
        return pd.DataFrame({"fold": index} | metrics for index, metrics in enumerate(self.folds))

    def _build_sections(self) -> list[Section]:
        errors = self.standard_error
        summary = ", ".join(
            f"{METRIC_TITLES[name]} {format_metric(name, mean, 2)} ± "
            f"{format_metric(name, errors[name], 2)}"
            for name, mean in self.mean.items()
        )
        sections: list[Section] = [f"Held out, over {len(self.folds)} folds: {summary}"]
        if self.groups:
            rows = [
                [format_group(group), *(format_metric(*item, 2) for item in metrics.items())]
                for group, metrics in self.groups.items()
            ]
            sections.append(Table(["group", *(METRIC_TITLES[name] for name in errors)], rows))
        if self.sizes and self.best_leaves:
            best_size = format_count(self.best_leaves, "leaf", "leaves")
            conclusion = f"{METRIC_TITLES[self.metric]} is best with {best_size}"
            if self.simplest_leaves != self.best_leaves:
                conclusion += (
                    f", and within one standard error of that with {self.simplest_leaves:,}"
                )
            sections += [*self.sizes._build_sections(), f"{conclusion}."]
        return sections


def cross_validate_estimator[Estimator: FittedEstimator](
    fit_estimator: Callable[[Source, Model | None], Estimator],
    source: Source,
    *,
    weight: str | None,
    fold_count: int,
    key: Key,
    seed: int,
    metric: str,
    sizes: Iterable[int] | None,
) -> CrossValidation[Estimator]:
    """Fit to all rows and to each fold's training rows, and evaluate on the held-out rows.

    `fit_estimator(rows, full_model)` returns a fitted copy. `full_model` is None for the fit to
    all rows, and that fit's model for the folds, which may lack some of its classes.
    """
    folds = source.folds(fold_count, key=key, seed=seed)
    # The final model must have the same features as the folds that estimate its quality.
    estimator = fit_estimator(replace(source, holdout_columns=folds[0][0].holdout_columns), None)
    model = estimator.model_
    table = None
    if model.is_single_tree or sizes is not None:
        model.get_single_tree("cross_validate with sizes")
        table = build_size_table(model, sizes=sizes)
    fold_metrics, size_metrics, group_metrics = [], defaultdict(list), defaultdict(list)
    for training, held_out in folds:
        fold_model = fit_estimator(training, model).model_
        with open_labelled_input(fold_model, held_out, model.target.name, weight or False) as data:
            if table:
                *by_size, overall = _evaluate_fold_sizes(fold_model, data, table, model)
                for size, metrics in zip(table, by_size, strict=True):
                    size_metrics[size.leaves].append(metrics)
            else:
                evaluation = evaluate_input(fold_model, data)
                overall = select_metrics(evaluation)
                for name, group in evaluation.groups.items():
                    group_metrics[name].append(select_metrics(group))
        fold_metrics.append(overall)
    groups = {name: _compute_means(metrics) for name, metrics in group_metrics.items()}
    result = CrossValidation(estimator, tuple(fold_metrics), metric, groups=groups)
    if not table:
        return result
    rows = (replace(size, holdout=_compute_means(size_metrics[size.leaves])) for size in table)
    table = SizeTable(tuple(rows), held_out=True)
    best = table.best_leaves(metric)
    simplest = min(
        leaf_count
        for leaf_count, metrics in size_metrics.items()
        if _is_within_standard_error(metrics, size_metrics[best], metric)
    )
    return replace(result, sizes=table, best_leaves=best, simplest_leaves=simplest)


def _evaluate_fold_sizes(
    fold_model: Model, data: LabelledInput, table: SizeTable, full_model: Model
) -> list[Metrics]:
    """Return the metrics at each size of `table`, then those of the fold's whole tree."""
    [tree], [full_tree] = fold_model.trees, full_model.trees
    search = SubtreeSearch(tree, table.sizes[-1].leaves)
    # The full size stands for the estimator without a limit, however large a fold's tree is.
    limits = [
        size.leaves if size.leaves < len(full_tree.leaves) else len(tree.leaves) for size in table
    ]
    split_node_sets = map(search.find_split_nodes, [*limits, len(tree.leaves)])
    return evaluate_subtrees(fold_model, split_node_sets, data)


def _is_within_standard_error(
    candidate: Sequence[Metrics], best: Sequence[Metrics], metric: str
) -> bool:
    """Compare fold by fold, since with rare events folds differ far more than sizes do."""
    differences = [
        get_loss(own, metric) - get_loss(other, metric)
        for own, other in zip(candidate, best, strict=True)
        if own[metric] is not None and other[metric] is not None
    ]
    tolerance = stdev(differences) * math.sqrt(len(differences)) if len(differences) > 1 else 0
    return sum(differences) <= tolerance


def _compute_means(folds: Sequence[Metrics]) -> Metrics:
    values_by_name = _collect_defined_values(folds).items()
    return {name: fmean(values) if values else None for name, values in values_by_name}


def _collect_defined_values(folds: Sequence[Metrics]) -> dict[str, list[float]]:
    return {
        name: [value for fold in folds if (value := fold[name]) is not None] for name in folds[0]
    }
