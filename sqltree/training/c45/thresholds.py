"""C4.5's threshold: the largest value in the table that does not exceed the midpoint of the gap.

Growth splits at a node's highest value on the left. Raising the threshold changes no training
row's path, but divides the gap evenly for new rows and for the rows of subtree raising.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import cast

from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.queries.template import fill_template
from sqltree.training.dataset import BinnedDataset
from sqltree.training.routing import build_key_column, get_threshold_key

_Gap = tuple[float, float]
"""The keys of a node's highest value on the left side, and of its lowest on the right side."""

_PROBE_COUNT = 16


def center_thresholds(dataset: BinnedDataset, next_keys: Mapping[TrainingNode, float]) -> None:
    """Move the threshold of each node in `next_keys`, which gives its lowest key on the right."""
    gaps: dict[int, dict[TrainingNode, _Gap]] = defaultdict(dict)
    for node, high in next_keys.items():
        split = cast(ThresholdSplit, node.split)
        gaps[split.attribute][node] = (get_threshold_key(dataset, split), high)
    for index, by_node in gaps.items():
        keys = _find_thresholds(dataset, index, set(by_node.values()))
        for node, gap in by_node.items():
            if (key := keys.get(gap)) is not None:
                split = cast(ThresholdSplit, node.split)
                is_refined = index in dataset.refined
                node.split = (
                    replace(split, value=key) if is_refined else replace(split, code=int(key))
                )


def _find_thresholds(dataset: BinnedDataset, index: int, gaps: set[_Gap]) -> Mapping[_Gap, float]:
    is_ranked = dataset.attributes[index].join is not None
    if is_ranked and dataset.query is None:
        # Each rank is a value in the table, unless the dataset is only one group of it.
        return _find_integer_midpoints(dataset, index, gaps)
    if index in dataset.refined and not is_ranked:
        midpoints = {gap: _compute_midpoint(*gap) for gap in gaps}
    else:
        midpoints = _find_integer_midpoints(dataset, index, gaps)
    midpoints = {gap: midpoint for gap, midpoint in midpoints.items() if midpoint > gap[0]}
    if not midpoints:
        return {}
    engine = dataset.tables.engine
    query = fill_template(
        "c45/values_below",
        rows=dataset.table,
        value=build_key_column(dataset, index),
        midpoints=engine.dialect.build_inline_table({"value": ("DOUBLE", [*midpoints.values()])}),
    )
    largest: dict[float, float] = dict(engine.run(query))
    return {gap: largest[midpoint] for gap, midpoint in midpoints.items()}


def _compute_midpoint(low: float, high: float) -> float:
    # In decimal, so that 0.4 does not exceed the midpoint of 0.1 and 0.7.
    midpoint = float((Fraction(repr(low)) + Fraction(repr(high))) / 2)
    return midpoint if midpoint < high else low


def _find_integer_midpoints(
    dataset: BinnedDataset, index: int, gaps: set[_Gap]
) -> dict[_Gap, float]:
    """Return the last integer key in each gap whose value does not exceed the gap's midpoint."""
    ranges = {gap: (int(gap[0]), int(gap[1])) for gap in gaps if gap[1] - gap[0] > 1}
    values = _fetch_numbers(dataset, index, (*bounds for bounds in ranges.values()))
    keys: dict[_Gap, float] = {}
    midpoints: dict[_Gap, Fraction] = {}
    for gap, (low, high) in ranges.items():
        if low in values and high in values:
            midpoints[gap] = (values[low] + values[high]) / 2
        else:
            keys[gap] = (low + high) // 2
    # Searching with a few probes at a time keeps the column's other values in the database.
    while midpoints:
        probes = {gap: _list_probes(*ranges[gap]) for gap in midpoints}
        values = _fetch_numbers(dataset, index, (*each for each in probes.values()))
        for gap, tried in probes.items():
            low, high = ranges[gap]
            low = max((key for key in tried if values[key] <= midpoints[gap]), default=low)
            high = min((key for key in tried if key > low), default=high)
            ranges[gap] = low, high
            if high - low == 1:
                keys[gap] = low
                del midpoints[gap]
    return keys


def _list_probes(low: int, high: int) -> range:
    return range(low + 1, high, math.ceil((high - low) / _PROBE_COUNT))


def _fetch_numbers(dataset: BinnedDataset, index: int, keys: Iterable[int]) -> dict[int, Fraction]:
    """Return the values of `keys`, except those that are not finite numbers, such as dates."""
    attribute, ordered = dataset.attributes[index], sorted(set(keys))
    decoded = [
        key if index in dataset.refined else attribute.get_upper_bound(key) for key in ordered
    ]
    numbers = {}
    for key, text in zip(ordered, attribute.decode_keys(decoded) if decoded else (), strict=True):
        with suppress(ValueError):
            numbers[key] = Fraction(text)
    return numbers
