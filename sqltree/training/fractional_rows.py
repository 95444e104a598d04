"""C4.5's rule for missing values: a fraction of the row goes down every branch.

Fractional rows multiply at each level, so the class list keeps only a budget of them, heaviest
first. An omitted one still counts in every node below, as a row whose values are all missing.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from sqltree.model.training_node import Sums, TrainingNode
from sqltree.training.dataset import BinnedDataset

EXPONENT_OFFSET = 1.3
"""A weight's exponent is `floor(log2(weight * EXPONENT_OFFSET))`, so 1 is not on an edge."""


def create_fractional_children(
    dataset: BinnedDataset, node: TrainingNode, branch_sums: Sequence[Sums]
) -> list[TrainingNode]:
    """Return the children of `node`, and set its `fractional_weight`.

    Args:
        dataset: The training rows.
        node: The node that is split.
        branch_sums: The class weights of the rows with a known value, for each branch.
    """
    # A smaller difference is only the rounding of rows that were divided higher in the tree.
    tolerance = max(node.rows * 1e-9, dataset.weight_quantum * 2**10)
    known = [sum(counts) for counts in zip(*branch_sums, strict=True)]
    missing = [total - count for total, count in zip(node.counts, known, strict=True)]
    if min(missing) < -tolerance:
        # Subtree raising kept fractional rows that growth omitted. The node's counts are right.
        pairs = zip(missing, known, strict=True)
        scales = [1 + excess / count if excess < -tolerance else 1 for excess, count in pairs]
        scaled = [tuple(map(math.prod, zip(sums, scales, strict=True))) for sums in branch_sums]
        return create_fractional_children(dataset, node, scaled)
    missing = [count if count > tolerance else 0.0 for count in missing]
    node.fractional_weight, known_weight = sum(missing), sum(known)
    children = []
    for counts in branch_sums:
        fraction = sum(counts) / known_weight
        sums = [count + extra * fraction for count, extra in zip(counts, missing, strict=True)]
        children.append(dataset.objective.create_node(sums, node))
    return children


def get_row_budget(dataset: BinnedDataset) -> int:
    """Return the maximum number of rows, whole or fractional, in a class list of `dataset`."""
    return max(dataset.plan.fractions_per_row * dataset.row_count, dataset.plan.min_fraction_budget)


def compute_min_weights(
    row_counts: Iterable[tuple[int, int | None, int]],
    fractions: Mapping[int, Sequence[float]],
    budget: int,
) -> dict[tuple[int, float], float]:
    """Return, by leaf id and fraction, the minimum weight of a row that a branch takes a part of.

    A branch that takes no part of any row is absent from the result.

    Args:
        row_counts: The rows of `fractional_row_counts.sql`.
        fractions: The weight fraction of each branch of each leaf.
        budget: The maximum number of rows after the move.
    """
    branch_counts = {leaf: Counter(map(_get_exponent, each)) for leaf, each in fractions.items()}
    new_rows: Counter[int] = Counter()
    max_exponents: dict[int, int] = {}
    for leaf, exponent, row_count in row_counts:
        if exponent is None:
            budget -= row_count
        elif leaf in branch_counts:
            max_exponents[leaf] = max(exponent, max_exponents.get(leaf, exponent))
            for fraction_exponent, branch_count in branch_counts[leaf].items():
                new_rows[exponent + fraction_exponent] += row_count * branch_count
    cutoff = -math.inf
    for exponent in sorted(new_rows, reverse=True):
        budget -= new_rows[exponent]
        if budget < 0:
            cutoff = exponent
            break
    return {
        (leaf, fraction): 2 ** (cutoff + 1 - _get_exponent(fraction)) / EXPONENT_OFFSET
        for leaf, exponent in max_exponents.items()
        for fraction in fractions[leaf]
        if exponent + _get_exponent(fraction) > cutoff
    }


def _get_exponent(weight: float) -> int:
    return math.floor(math.log2(weight * EXPONENT_OFFSET))
