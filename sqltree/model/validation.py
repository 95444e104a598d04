"""Semantic validation of a model whose fields already have the right types."""

import calendar
import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from itertools import chain, pairwise
from typing import Any

from sqltree.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_DEPTH, MAX_FEATURES
from sqltree.model.schema import Column, DataType, Metadata
from sqltree.model.tree import Aggregation, Fallback, Model, Node, RangeSplit, Split, Tree

_MAX_ROWS = 1e30
_MAX_MAGNITUDE = 1e300
_MAX_PRECISION = 1_000


class ModelFormatError(Exception):
    """What is wrong with a model, and where. Callers wrap it in an `InputError`."""


def validate_model(model: Model) -> None:
    """Raise `ModelFormatError` unless `model` is safe to score, print and export."""
    _validate_metadata(model.metadata)
    _validate_aggregation(model)
    _validate_groups(model)
    for tree_index, tree in enumerate(model.trees):
        _validate_structure(tree, f"trees[{tree_index}]")
        for node_id, node in enumerate(tree.nodes):
            try:
                _validate_node(model, node)
            except ModelFormatError as error:
                raise ModelFormatError(f"trees[{tree_index}][{node_id}] {error}") from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ModelFormatError(message)


def _is_unique(values: Collection[object]) -> bool:
    return len(set(values)) == len(values)


def _is_finite(*numbers: float) -> bool:
    return all(abs(number) < _MAX_MAGNITUDE for number in numbers)


def _validate_metadata(metadata: Metadata) -> None:
    class_count = len(metadata.classes)
    _require(len(metadata.features) <= MAX_FEATURES, f"it has over {MAX_FEATURES:,} features")
    _require(class_count <= MAX_CLASSES, f"it has over {MAX_CLASSES:,} classes")
    for column in (metadata.target, *(feature.column for feature in metadata.features)):
        _validate_column(column)
    _require(_is_unique([each.name for each in metadata.features]), "two features have one name")
    _require(_is_unique(metadata.inputs), "two inputs have one name")
    _validate_values(metadata.classes, metadata.target, "`classes` ")
    if costs := metadata.decision_costs:
        is_square = {len(costs), *map(len, costs)} == {class_count}
        is_valid = is_square and all(0 <= cost < _MAX_MAGNITUDE for cost in chain(*costs))
        _require(is_valid, "`decision_costs` needs a cost of 0 or more for each pair of classes")
    _require(metadata.positive in (None, *range(class_count)), "`positive` is not a class index")
    if metadata.threshold is not None:
        _require(0 <= metadata.threshold <= 1, "`threshold` is not a probability")
        has_positive = class_count == 2 and metadata.positive is not None
        _require(has_positive, "`threshold` needs two classes and `positive`")
    for side in metadata.holdout or ():
        is_valid = [side.fraction, side.fold, side.where].count(None) == 2
        _require(is_valid, "a `holdout` item needs exactly one of `fraction`, `fold` and `where`")
        _require(not side.fold or side.fold[0] < side.fold[1], "a `holdout` fold is out of range")


def _validate_column(column: Column) -> None:
    location = f"the column {column.name!r:.40}"
    _require(column.name and "\0" not in column.name, f"{location} has an invalid name")
    _require(column.kind is not DataType.UNSUPPORTED, f"{location} has an unsupported kind")
    max_precision = _MAX_PRECISION if column.kind is DataType.DECIMAL else 0
    is_valid = 0 <= column.scale <= column.precision <= max_precision
    _require(is_valid, f"{location} has an invalid precision or scale")
    if column.levels:
        is_valid = column.kind is DataType.INTEGER and _is_unique(column.levels)
        _require(is_valid, f"{location} has repeated levels, or levels but no integer kind")


def _validate_aggregation(model: Model) -> None:
    _require(model.trees, "it has no trees")
    _require(_is_finite(*model.initial_scores, *model.validation_losses), "a score is not finite")
    score_count = 0
    if model.aggregation is Aggregation.SUM:
        score_count = len(model.classes) if len(model.classes) > 2 else 1
        is_complete = len(model.trees) % score_count == 0
        _require(is_complete, f"its tree count is not a multiple of its {score_count} classes")
    is_valid = len(model.initial_scores) == score_count
    _require(is_valid, f"`initial_scores` must have {score_count} items")


def _validate_groups(model: Model) -> None:
    keys, columns = model.group_keys, model.group_columns
    _require(not (model.is_ensemble and model.is_grouped), "an ensemble cannot have groups")
    _require(columns or not keys, "`group_keys` needs `group_columns`")
    is_valid = model.is_ensemble or len(model.trees) == len(keys) + 1
    _require(is_valid, f"it has {len(model.trees):,} trees, but needs {len(keys) + 1:,}")
    is_valid = _is_unique(keys) and all(len(key) == len(columns) for key in keys)
    _require(is_valid, "`group_keys` must be distinct, with one value for each group column")
    for index, column in enumerate(columns):
        _validate_column(column)
        values = {value for key in keys if (value := key[index]) is not None}
        _validate_values(list(values), column, "`group_keys` ")


def _validate_structure(tree: Tree, location: str) -> None:
    message = f"{location} is not a tree in depth-first order"
    stack, visited_count = [(0, 0)], 0
    while stack:
        node_id, depth = stack.pop()
        _require(node_id == visited_count < len(tree.nodes), message)
        _require(depth <= MAX_DEPTH, f"{location} is over {MAX_DEPTH} levels deep")
        stack += [(child, depth + 1) for child in reversed(tree.nodes[node_id].children)]
        visited_count += 1
    _require(visited_count == len(tree.nodes), message)
    _require(tree.nodes[0].rows > 0, f"the root of {location} has no rows")


def _validate_node(model: Model, node: Node) -> None:
    # A boosting node holds one additive score, like a regression node.
    class_count = 0 if model.aggregation is Aggregation.SUM else len(model.classes)
    _require(len(node.counts) == class_count, "has the wrong number of counts")
    _require(len(node.estimate) == max(class_count, 1), "has an estimate of the wrong length")
    _require(all(0 <= each < _MAX_ROWS for each in (node.rows, *node.counts)), "has a bad count")
    gains = (rival.gain for rival in node.rivals)
    is_finite = _is_finite(*node.estimate, node.variance, node.gain, *gains)
    _require(is_finite, f"has an estimate, variance or gain beyond {_MAX_MAGNITUDE:g}")
    _require(node.variance >= 0, "has a negative variance")
    if class_count:
        is_valid = min(node.estimate) >= 0 and math.isclose(sum(node.estimate), 1, abs_tol=1e-6)
        _require(is_valid, "has probabilities that do not sum to 1")
        is_valid = math.isclose(sum(node.counts), node.rows, rel_tol=1e-6, abs_tol=1e-6)
        _require(is_valid, "has counts that do not sum to its rows")
    _require(node.label in (range(class_count) or [None]), "has a label that is not a class index")
    branch_count = _validate_split(model, node.split) if node.split else 0
    _require(len(node.children) == branch_count != 1, "needs one child for each branch")
    if model.is_ensemble and node.split:
        is_valid = branch_count == 2 and all(
            isinstance(branch, int) for branch in _get_default_branches(node.split)
        )
        _require(is_valid, "is in an ensemble, so it needs two branches and no fallback")
    for rival in node.rivals:
        _validate_split(model, rival.split)


def _get_default_branches(split: Split) -> tuple[int | Fallback, ...]:
    return (split.missing,) if isinstance(split, RangeSplit) else (split.missing, split.unseen)


def _validate_split(model: Model, split: Split) -> int:
    """Validate `split`, and return its number of branches."""
    _require(0 <= split.feature < len(model.features), "splits on an unknown feature")
    column = model.features[split.feature].column
    if isinstance(split, RangeSplit):
        _require(column.kind.is_ordered, "has cuts on an unordered column")
        _validate_values(split.cuts, column)
        is_sorted = all(_is_ascending(*pair, column) for pair in pairwise(split.cuts))
        _require(is_sorted, "has cuts that do not ascend")
        branch_count = len(split.cuts) + 1
        branch_count += split.missing == branch_count
    else:
        _validate_values([*chain(*split.groups)], column)
        branch_count = len(split.groups)
    for branch in _get_default_branches(split):
        is_valid = isinstance(branch, Fallback) or 0 <= branch < branch_count
        _require(is_valid, "sends missing or unseen values to a branch that does not exist")
    return branch_count


def _validate_values(texts: Sequence[str], column: Column, prefix: str = "") -> None:
    _require(len(texts) <= MAX_CATEGORIES, f"{prefix}has over {MAX_CATEGORIES:,} values")
    _require(_is_unique(texts), f"{prefix}lists a value twice")
    for text in texts:
        if not is_valid_value(text, column):
            raise ModelFormatError(
                f"{prefix}holds {text!r:.40}, which is not a valid {column.kind}"
            )


_DATE = r"(?P<year>\d{4,7})-(?P<month>0[1-9]|1[0-2])-(?P<day>\d\d)(?P<bc> \(BC\))?"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_TIME = rf"({_CLOCK}|24:00:00)"
_ZONE = r"[+-](0\d|1[0-5])(:[0-5]\d){0,2}"
_FLOAT = r"-?(\d{1,30}(\.\d{1,30})?([eE][+-]?\d{1,3})?|inf|Infinity)"
_INTERVAL_PART = r"-?\d{1,6} years?|-?\d{1,7} months?|-?\d{1,8} days?"
_DURATION = r"-?\d{2,9}:[0-5]\d:[0-5]\d(\.\d{1,6})?"
_PATTERNS = {
    DataType.INTEGER: r"0|-?[1-9]\d{0,38}",
    DataType.FLOAT32: _FLOAT,
    DataType.FLOAT64: _FLOAT,
    DataType.DECIMAL: r"-?\d{1,1000}(\.\d{1,1000})?",
    DataType.DATE: rf"{_DATE}|-?infinity",
    DataType.TIME: _TIME,
    DataType.TIME_NS: _TIME,
    DataType.TIME_TZ: _TIME + _ZONE,
    DataType.TIMESTAMP: rf"{_DATE} {_CLOCK}|-?infinity",
    DataType.TIMESTAMP_NS: rf"{_DATE} {_CLOCK}|-?infinity",
    DataType.TIMESTAMP_TZ: rf"{_DATE} {_CLOCK}{_ZONE}|-?infinity",
    DataType.INTERVAL: rf"(({_INTERVAL_PART}) ){{0,3}}({_INTERVAL_PART}|{_DURATION})",
    DataType.BOOLEAN: r"true|false",
    DataType.TEXT: r"(?s:.*)",
    DataType.UUID: r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_COMPILED_PATTERNS = {kind: re.compile(pattern, re.ASCII) for kind, pattern in _PATTERNS.items()}
_FLOAT32_OVERFLOW = 3.4028235677973366e38
_SORTABLE_AS_TEXT = re.compile(r"(\d{4}-\d\d-\d\d)? ?(\d\d:\d\d:[\d.]+)?(\+00)?")


def is_valid_value(text: str, column: Column) -> bool:
    """Return whether `text` is the canonical text of a value of `column`."""
    match = _COMPILED_PATTERNS[column.kind].fullmatch(text)
    if not match:
        return False
    if column.levels:
        return 0 <= int(text) < len(column.levels)
    if column.kind is DataType.FLOAT32:
        return math.isinf(float(text)) or abs(float(text)) < _FLOAT32_OVERFLOW
    if column.kind is DataType.DECIMAL and column.precision:
        integer_part, _, fraction = text.lstrip("-0").partition(".")
        max_digits = column.precision - column.scale
        return len(integer_part) <= max_digits and len(fraction) <= column.scale
    if year := match.groupdict().get("year"):
        equivalent_year = 2000 + (1 - int(year) if match["bc"] else int(year)) % 400
        return (
            1 <= int(match["day"]) <= calendar.monthrange(equivalent_year, int(match["month"]))[1]
        )
    return True


def get_sort_key(text: str, column: Column) -> Any:
    """Return a key that orders the values of `column`, or None if `text` does not sort simply."""
    if column.kind.is_number:
        return Decimal(text)
    has_text_order = column.kind not in (DataType.INTERVAL, DataType.TIME_TZ)
    return text if has_text_order and _SORTABLE_AS_TEXT.fullmatch(text) else None


def _is_ascending(first: str, second: str, column: Column) -> bool:
    low, high = get_sort_key(first, column), get_sort_key(second, column)
    return first != second if low is None or high is None else bool(low < high)
