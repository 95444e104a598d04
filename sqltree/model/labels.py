"""Class labels: matching a user's label, the positive class and the decision rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

from sqltree.errors import InputError, build_not_found_error
from sqltree.model.schema import Metadata
from sqltree.model.tree import Aggregation, Model, Tree


@dataclass(frozen=True)
class CostMatrix:
    """Misclassification costs."""

    costs: tuple[tuple[float, ...], ...] = ()
    """Indexed by true class, then predicted class. Empty if every error costs 1."""

    def choose_label(self, probabilities: Sequence[float]) -> int:
        """Return the index of the class with the lowest expected cost, the first on a tie."""
        indexes = range(len(probabilities))
        if not self.costs:
            return max(indexes, key=probabilities.__getitem__)
        return min(indexes, key=lambda label: self.compute_cost(probabilities, label))

    def compute_cost(self, counts: Sequence[float], label: int) -> float:
        """Return the cost of predicting class `label` for rows with the class `counts`."""
        if not self.costs:
            return sum(counts) - counts[label]
        return sum(count * row[label] for count, row in zip(counts, self.costs, strict=True))


def match_class_index(classes: Sequence[str], label: object) -> int | None:
    """Return the index in `classes` of `label`, or None if no single class matches.

    The rules, in order: equal text; equal numeric value, with true as 1 and false as 0; equal
    text ignoring case.
    """
    text = str(label)
    for normalize in (str, _parse_number, str.casefold):
        if (key := normalize(text)) is not None:
            matches = [index for index, name in enumerate(classes) if normalize(name) == key]
            if len(matches) == 1:
                return matches[0]
    return None


def find_class_index(classes: Sequence[str], label: object) -> int:
    """Return `match_class_index(classes, label)`, or raise an `InputError` if it is None."""
    index = match_class_index(classes, label)
    if index is None:
        raise build_not_found_error("class", str(label), classes, "the target")
    return index


def _parse_number(text: str) -> Decimal | None:
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text.lower(), text))
    except InvalidOperation:
        return None
    return None if number.is_nan() else number


def index_by_class(
    values: Mapping[Any, Any], classes: Sequence[str], *, ignore_unknown: bool = False
) -> dict[int, Any]:
    """Return `values` keyed by class index. An unknown label raises unless `ignore_unknown`."""
    get_index = match_class_index if ignore_unknown else find_class_index
    pairs = ((get_index(classes, label), value) for label, value in values.items())
    return {index: value for index, value in pairs if index is not None}


def validate_amount(value: Any, parameter: str) -> float:
    """Return the cost or weight `value` as a float, or raise an error that names `parameter`."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise InputError(f"{parameter} must hold finite numbers of 0 or more, not {value!r}.")
    return float(value)


def build_cost_matrix(
    costs: Any, classes: Sequence[str], *, ignore_unknown: bool = False
) -> list[list[float]]:
    """Return the `costs` parameter as a matrix by true class, then predicted class.

    `costs` is None, a nested mapping by label, or a matrix. An error that it omits costs 1.
    """
    size = len(classes)
    matrix = [[float(true != predicted) for predicted in range(size)] for true in range(size)]
    shape_error = InputError(
        "costs must map each true class to the costs of predicted classes, or be a "
        f"{size} by {size} matrix in the order of classes_."
    )
    if isinstance(costs, Mapping):
        for true, row in index_by_class(costs, classes, ignore_unknown=ignore_unknown).items():
            if not isinstance(row, Mapping):
                raise shape_error
            for index, cost in index_by_class(row, classes, ignore_unknown=ignore_unknown).items():
                matrix[true][index] = validate_amount(cost, "costs")
    elif costs is not None:
        try:
            matrix = [[validate_amount(cost, "costs") for cost in row] for row in costs]
        except TypeError:
            raise shape_error from None
        if [len(row) for row in matrix] != [size] * size:
            raise shape_error
    return matrix


def get_positive_class(model: Model | Tree, positive: object = None) -> int | None:
    """Return the index of the positive class.

    It is the label `positive` if given, else the class recorded by the fit, else the rarer of two
    classes (the second on a tie). Otherwise there is none, and the result is None.
    """
    if positive is not None:
        if model.is_regression:
            raise InputError(f"positive={positive!r} needs a classifier, not a regression model.")
        return find_class_index(model.classes, positive)
    if model.metadata.positive is not None or len(model.classes) != 2:
        return model.metadata.positive
    if isinstance(model, Model):
        if model.aggregation is Aggregation.SUM:
            return int(model.initial_scores[0] <= 0)
        # The last tree of a grouped model is fitted to all rows.
        model = model.trees[-1]
    first_count, second_count = model.nodes[0].counts
    return int(second_count <= first_count)


def choose_label(metadata: Metadata, probabilities: Sequence[float]) -> int:
    """Return the index of the class to predict for the class `probabilities`.

    With `metadata.threshold` (two classes only), it is the positive class if its probability is
    at least the threshold, else the other class. Without, it minimizes the expected cost.
    """
    if metadata.threshold is None or metadata.positive is None:
        return CostMatrix(metadata.decision_costs).choose_label(probabilities)
    is_positive = probabilities[metadata.positive] >= metadata.threshold
    return metadata.positive if is_positive else 1 - metadata.positive


def relabel_nodes(model: Model) -> Model:
    """Return a copy of `model` in which each node's `label` is `choose_label` of its estimate."""
    if model.is_regression or model.aggregation is Aggregation.SUM:
        return model
    metadata = model.metadata
    trees = (
        tuple(replace(node, label=choose_label(metadata, node.estimate)) for node in tree.nodes)
        for tree in model.trees
    )
    return replace(model, trees=tuple(Tree(metadata, nodes) for nodes in trees))
