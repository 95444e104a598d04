"""Detects columns that are useless or suspicious. `fit` and `describe` share these rules."""

import re
from collections import defaultdict
from math import dist

from sqltree.model.schema import Column, DataType, Feature
from sqltree.model.tree import Node, Tree
from sqltree.queries.template import fill_template
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import ColumnProfile, TrainingRows, build_raw_column, cast_to_double

_MIN_IDENTIFIER_VALUES = 50
"""In a smaller table, any column may have a distinct value in each row by chance."""
_MIN_TEXT_IDENTIFIERS = 20
_MIN_IDENTIFIER_FRACTION = 0.9
_MAX_INSPECTED_ROWS = 20_000
_MIN_EXPECTED_COLLISIONS = 10
"""If random values would collide this often, a column without duplicates is not random."""
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[^a-z])(id|key|no|number|index|rowid))$|[a-z](Id|ID)$")

_MIN_LEAKED_FRACTION = 0.95
_MIN_LEAKAGE_ROWS = 30
_MIN_LEAKAGE_BRANCH_ROWS = 5
"""Any column can isolate one or two rows, so smaller branches are no evidence of leakage."""
_MIN_EQUIVALENT_GAIN = 0.99


def find_exclusion_reason(
    index: int, roles: ColumnRoles, rows: TrainingRows, distinct_count: int, known_weight: float
) -> str | None:
    """Return why feature `index` is left out of the fit, or None if it is usable.

    Args:
        index: The feature's index in `roles.features` and `rows.profiles`.
        roles: The columns of the fit.
        rows: The training rows.
        distinct_count: The feature's number of distinct values.
        known_weight: The total weight of the rows in which it is not missing.
    """
    feature, known_count = roles.features[index], rows.profiles[index].known_count
    if not distinct_count:
        return "always missing"
    if distinct_count == 1 and known_count == rows.row_count:
        return "constant"
    observation_count = max(
        known_weight / rows.observation_weight, known_count / rows.observation_rows
    )
    # In a table of few rows, any column may have only one or two rows per value.
    fraction = _MIN_IDENTIFIER_FRACTION / (2 if distinct_count >= _MIN_IDENTIFIER_VALUES else 1)
    # GROUP BY leaves a frequent value in few rows, but in several if another column varies.
    is_unique = distinct_count >= fraction * observation_count or (
        distinct_count == known_count and roles.weight and len(roles.features) > 1
    )
    if is_unique and distinct_count >= _MIN_TEXT_IDENTIFIERS and may_identify(feature, roles):
        return "identifier: nearly every row has its own value"
    return None


def may_identify(feature: Feature, roles: ColumnRoles) -> bool:
    """Return whether `feature` is text that `roles` does not declare categorical."""
    is_text = feature.column.kind in (DataType.TEXT, DataType.UUID)
    return is_text and feature.name not in roles.declared_categorical


def detect_row_identifiers(rows: TrainingRows, roles: ColumnRoles) -> list[str]:
    """Return the names of the numeric features that appear to only number the rows."""
    return [
        feature.name
        for index, feature in enumerate(roles.features)
        if _has_identifier_range(feature.column, rows.profiles[index], rows.row_count)
        and _has_no_duplicates(rows, index, feature.column)
    ]


def _has_identifier_range(column: Column, profile: ColumnProfile, row_count: int) -> bool:
    """Decide from the column's bounds alone, which rules out most columns without a scan."""
    low, high = profile.low, profile.high
    if low is None or high is None or profile.known_count < max(_MIN_IDENTIFIER_VALUES, row_count):
        return False
    width = high - low + 1
    if width < row_count or not (float(low).is_integer() and float(high).is_integer()):
        return False
    collisions = row_count * min(row_count, _MAX_INSPECTED_ROWS) / (2 * width)
    return collisions >= _MIN_EXPECTED_COLLISIONS or bool(_IDENTIFIER_NAME.search(column.name))


def _has_no_duplicates(rows: TrainingRows, index: int, column: Column) -> bool:
    """Inspect only the lowest values of a large table, since a distinct count is expensive."""
    low, high = rows.profiles[index].low or 0.0, rows.profiles[index].high or 0.0
    fraction = min(_MAX_INSPECTED_ROWS / rows.row_count, 1)
    [(inspected_count, distinct_count)] = rows.tables.engine.run(
        fill_template(
            "binning/distinct_integers",
            rows=rows.build_query([index]),
            value=build_raw_column(index),
            number=cast_to_double(build_raw_column(index), column.kind),
            upper_bound=high - (high - low) * (1 - fraction),
        )
    )
    # An identifier is uniform. The tail of a normal distribution has too few rows to collide.
    return bool(distinct_count == inspected_count >= rows.row_count * fraction / 2)


def detect_leakage(tree: Tree) -> tuple[str, ...]:
    """Return a caution for each feature of `tree` that alone predicts the target."""
    return tuple(
        f"{tree.features[feature].name!r} alone predicts {tree.target.name!r} almost perfectly. "
        "If it is only known after the outcome, it leaks the target: exclude it."
        for feature, fraction in sorted(_compute_explained_fractions(tree).items())
        if fraction >= _MIN_LEAKED_FRACTION
    )


def _compute_explained_fractions(tree: Tree) -> dict[int, float]:
    """Return the fraction of Gini impurity or variance that each feature removes by itself."""
    root = tree.nodes[0]
    impurity = root.variance if tree.is_regression else 1 - sum(p * p for p in root.shares)
    if root.rows < _MIN_LEAKAGE_ROWS or impurity <= 0:
        return {}
    fractions: dict[int, float] = defaultdict(float)
    stack = [(root, _find_best_features(root))]
    while stack:
        node, features = stack.pop()
        for child in (tree.nodes[id_] for id_ in node.children):
            if child.rows >= _MIN_LEAKAGE_BRANCH_ROWS:
                distance = dist(child.shares or child.estimate, node.shares or node.estimate)
                for feature in features:
                    fractions[feature] += child.rows * distance**2 / (root.rows * impurity)
                # A rival that tied by symmetry, as in AND or XOR, is not the root's equivalent.
                remaining = features & _find_best_features(child)
                if root.split and root.split.feature in remaining:
                    stack.append((child, remaining))
    return fractions


def _find_best_features(node: Node) -> set[int]:
    """Return the feature of the node's split, and those of equally good rivals."""
    rivals = [each.split for each in node.rivals if each.gain >= node.gain * _MIN_EQUIVALENT_GAIN]
    return {split.feature for split in (node.split, *rivals) if split}
