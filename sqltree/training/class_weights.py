"""Class weights and misclassification costs, which affect splits and labels but no count."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqltree.errors import InputError, build_not_found_error
from sqltree.model.labels import (
    CostMatrix,
    build_cost_matrix,
    index_by_class,
    match_class_index,
    validate_amount,
)
from sqltree.training.plan import Settings


@dataclass(frozen=True)
class ClassWeights:
    """The combined effect of the parameters `class_weight` and `costs`."""

    factors: tuple[float, ...] = ()
    """The weight of one row of each class in a split's score. Empty if all are 1."""
    costs: CostMatrix = field(default_factory=CostMatrix)
    cautions: tuple[str, ...] = ()

    def weight_counts(self, counts: Sequence[float]) -> Sequence[float]:
        """Return the class `counts` multiplied by `factors`."""
        if not self.factors:
            return counts
        return [count * factor for count, factor in zip(counts, self.factors, strict=True)]


def compute_class_weights(
    settings: Settings, labels: Sequence[str], counts: Sequence[float]
) -> ClassWeights:
    """Resolve `settings.class_weight` and `settings.costs` for classes `labels` with `counts`."""
    if settings.class_weight is None and settings.costs is None:
        return ClassWeights()
    weights = _parse_weights(settings.class_weight, labels, counts)
    matrix = build_cost_matrix(settings.costs, labels, ignore_unknown=True)
    for name, values in (("class_weight", weights), ("costs", (*row for row in matrix))):
        for value in (value for value in values if value and not 1e-50 <= value <= 1e50):
            raise InputError(f"{name} must hold 0 or numbers from 1e-50 to 1e50, not {value!r}.")
    cautions = _check_unknown_keys(settings, labels)
    if len(labels) == 1:
        return ClassWeights(cautions=cautions)
    # A cost that applies to every prediction cannot change a decision, so it is subtracted.
    costs = [
        [weight * (cost - min(row)) for cost in row]
        for weight, row in zip(weights, matrix, strict=True)
    ]
    # A class is weighted by its misclassification cost, as in CART's altered priors. The floor
    # keeps a branch that holds only a class without costs from having weight 0.
    totals = list(map(sum, costs))
    if not max(totals):
        raise InputError("With this class_weight and these costs, every error costs 0.")
    totals = [max(total, max(totals) * 1e-12) for total in totals]
    scale = sum(counts) / sum(total * count for total, count in zip(totals, counts, strict=True))
    # Costs are scaled too, so that pruning counts an average error as one row.
    scaled = tuple(tuple(cost * scale * (len(labels) - 1) for cost in row) for row in costs)
    return ClassWeights(tuple(total * scale for total in totals), CostMatrix(scaled), cautions)


def key_costs_by_label(costs: Any, labels: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return `costs` as a mapping by `labels`, which also suits a fold that lacks a class."""
    matrix = build_cost_matrix(costs, labels, ignore_unknown=True)
    rows = (dict(zip(labels, row, strict=True)) for row in matrix)
    return dict(zip(labels, rows, strict=True))


def _parse_weights(given: Any, labels: Sequence[str], counts: Sequence[float]) -> list[float]:
    if isinstance(given, str) and given == "balanced":
        return [1 / count if count else 0.0 for count in counts]
    if not isinstance(given, Mapping | None):
        actual = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
        raise InputError(f'class_weight must be "balanced" or a mapping by class, not {actual}.')
    weights = [1.0] * len(labels)
    for index, weight in index_by_class(given or {}, labels, ignore_unknown=True).items():
        weights[index] = validate_amount(weight, "class_weight")
    return weights


def _check_unknown_keys(settings: Settings, labels: Sequence[str]) -> tuple[str, ...]:
    """An unknown class is a caution and not an error, since a fold of a table may lack a class."""
    where = "the target"
    mappings = [("class_weight", settings.class_weight), ("costs", settings.costs)]
    if isinstance(settings.costs, Mapping):
        mappings += [("costs", row) for row in settings.costs.values()]
    cautions = (
        f"A key of {name} has no effect. {build_not_found_error('class', str(key), labels, where)}"
        for name, mapping in mappings
        if isinstance(mapping, Mapping)
        for key in mapping
        if match_class_index(labels, key) is None
    )
    return tuple(dict.fromkeys(cautions))
