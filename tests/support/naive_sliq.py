"""An exhaustive Gini search over rows held in Python, in exact fractions. It shares no code."""

from collections import Counter
from fractions import Fraction
from itertools import combinations


def compute_impurity(rows):
    counts = Counter(row["y"] for row in rows).values()
    return len(rows) - Fraction(sum(count * count for count in counts), len(rows))


def compute_gain(rows, goes_left):
    left = [row for row in rows if goes_left(row)]
    right = [row for row in rows if not goes_left(row)]
    return compute_impurity(rows) - compute_impurity(left) - compute_impurity(right)


def list_splits(rows, name, categorical):
    """Every way to split on a column, as (description, test), lowest cut first."""
    values = sorted({row[name] for row in rows if row[name] is not None})
    has_missing = any(row[name] is None for row in rows)
    if categorical:
        values += [None] * has_missing
        for size in range(1, len(values)):
            for subset in combinations(values, size):
                yield (name, subset), lambda row, subset=subset: row[name] in subset
        return
    for cut in values:
        for missing_left in [True, False] if has_missing else [None]:

            def goes_left(row, cut=cut, missing_left=missing_left):
                return missing_left if row[name] is None else row[name] <= cut

            yield (name, cut, missing_left), goes_left


def find_best_split(rows, names, categorical, smallest=1):
    """The highest gain and the first split that reaches it, or None if the rows are a leaf."""
    if not compute_impurity(rows):
        return None
    scored = [
        (compute_gain(rows, test), description)
        for name in names
        for description, test in list_splits(rows, name, name in categorical)
        if smallest <= sum(map(test, rows)) <= len(rows) - smallest
    ]
    return max(scored, key=lambda pair: pair[0], default=None)
