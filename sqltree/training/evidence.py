"""Rescales sample weights so that one unit of weight is one independent observation.

Pruning tests whether a split is more than chance, so it needs the amount of evidence. The sum of
the weights is that amount in an aggregated table, but not for survey weights or copied rows.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from sqlglot import exp

from sqltree.model.tree import Model, Node
from sqltree.queries.expressions import build_alias, build_column, build_number, build_select
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import (
    TARGET,
    RowSelection,
    TrainingRows,
    build_raw_column,
    compute_quantum,
    quantize_weight,
)

_MIN_COMBINATIONS = 32
"""Fewer combinations may share a divisor by chance, and are too few to overfit."""
_MIN_MIXED_FRACTION = 0.2
"""A table is dense if this much of its weight is in feature vectors with several targets."""
_MAX_DISCRETE_VALUES = 50
_MAX_DENSE_FEATURES = 24
_MAX_DIVISOR = 64
_UNTRIMMED_FRACTION = 0.95


@dataclass(frozen=True)
class _WeightDistribution:
    """The result of `vector_weights.sql`. A combination is a feature vector with one target."""

    counts_by_weight: dict[float, int]
    """The number of combinations for each of the 64 lowest weights."""
    combination_count: float
    row_count: float
    weight: float
    squared_weight: float
    mixed_weight: float

    @property
    def effective_unit(self) -> float:
        """The weight per observation by Kish's effective sample size."""
        return self.squared_weight / self.weight

    @property
    def trimmed_unit(self) -> float:
        """Kish's unit. If many combinations are single rows, the heaviest few are ignored, since
        a default value in half of the rows takes no evidence from the other half."""
        if self.counts_by_weight[min(self.counts_by_weight)] < self.combination_count / 3:
            return self.effective_unit
        remaining, weight_sum, squared_sum = self.combination_count * _UNTRIMMED_FRACTION, 0.0, 0.0
        for weight, count in sorted(self.counts_by_weight.items()):
            kept = min(count, remaining)
            remaining -= kept
            weight_sum += kept * weight
            squared_sum += kept * weight**2
        return squared_sum / weight_sum

    @cached_property
    def common_divisor(self) -> float | None:
        """The largest number of which the lowest weights are all multiples."""
        lowest = min(self.counts_by_weight)
        for unit in (lowest / divisor for divisor in range(1, _MAX_DIVISOR + 1)):
            if all(abs(math.remainder(each / unit, 1)) < 1e-6 for each in self.counts_by_weight):
                return unit
        return None

    @property
    def has_chance_duplicates(self) -> bool:
        """Whether most combinations are single rows, and many of the rest are pairs."""
        lowest = min(self.counts_by_weight)
        singles = self.counts_by_weight[lowest]
        pairs = sum(n for w, n in self.counts_by_weight.items() if math.isclose(w, 2 * lowest))
        return (
            singles >= 2 / 3 * self.combination_count
            and pairs >= (self.combination_count - singles) / 5
        )


class EvidenceEstimator:
    """Infers the weight of one observation in `rows`, whose columns have `roles`."""

    def __init__(self, rows: TrainingRows, roles: ColumnRoles) -> None:
        self._rows = rows
        self._roles = roles
        self._indexes = [index for index in rows.profiles if index != TARGET]
        self._selection = rows.sample or rows.selection

    @cached_property
    def mean_copy_count(self) -> float:
        """How many rows equal a typical row, itself included."""
        return self._row_counts.effective_unit

    def scale_weights(self, *, tests_significance: bool) -> TrainingRows:
        """Return the rows with weights in units of one observation.

        Args:
            tests_significance: Whether the algorithm needs the amount of evidence. If not, weights
                only have to reach the scale of `min_samples_leaf`, so they are never reduced.
        """
        rows, weight_type = self._rows, self._roles.weight_type
        if weight_type == "frequency":
            return rows
        if weight_type == "importance":
            copy_unit, unit = 1.0, self._estimate_row_unit(allows_counts=False)
        else:
            copy_unit, unit = self._estimate_units()
        divisor = unit if tests_significance else min(unit, 1)
        rows = replace(rows, observation_rows=copy_unit, observation_weight=unit / divisor)
        return rows if divisor == 1 else _divide_weights(rows, divisor)

    def _estimate_units(self) -> tuple[float, float]:
        """Return the number of rows, and the weight, of one observation."""
        if not self._rows.is_weighted:
            unit = self._estimate_combination_unit(self._row_counts)
            return unit, unit
        weights = self._weights
        if weights.row_count == weights.combination_count:
            return 1, self._estimate_combination_unit(weights)
        copy_unit = self._estimate_combination_unit(self._row_counts)
        return copy_unit, copy_unit * self._estimate_row_unit(allows_counts=True)

    def _estimate_combination_unit(self, weights: _WeightDistribution) -> float:
        """Counts have their common divisor as the unit, and other weights Kish's."""
        is_integral = all(float(weight).is_integer() for weight in weights.counts_by_weight)
        divisor = weights.common_divisor or (1 if is_integral else None)
        is_mixed = weights.mixed_weight >= _MIN_MIXED_FRACTION * weights.weight
        # A small aggregated table may have a common divisor by chance.
        if (
            is_integral
            and weights.combination_count < _MIN_COMBINATIONS
            and (is_mixed or self._has_few_vectors)
        ):
            return 1
        # Aggregation, chance or a small feature space explains the repeats, so they are evidence.
        if divisor and (is_mixed or weights.has_chance_duplicates or self._has_few_vectors):
            # The rows of a single feature are equal whenever its value repeats.
            is_single = divisor > 1 and len(self._indexes) == 1 and not is_mixed
            return 1 if is_single and is_integral and self._has_few_vectors else divisor
        unit = weights.trimmed_unit
        return divisor if divisor and math.isclose(unit, divisor) else _round_significant(unit)

    def _estimate_row_unit(self, *, allows_counts: bool) -> float:
        """Return Kish's unit of the rows' own weights, or 1 if they appear to be counts."""
        if not self._rows.is_weighted:
            return 1
        text = """SELECT sum(weight * weight) / sum(weight), min(weight), max(weight),
            avg(CASE WHEN weight = 1 THEN 1.0 ELSE 0.0 END) FROM $rows"""
        query = fill_expression(text, rows=self._rows.build_query([]))
        [(unit, lowest, highest, single_fraction)] = self._rows.tables.engine.run(query)
        if allows_counts and self._rows.has_integer_weights and single_fraction >= 0.25:
            # A table aggregated by more columns than the features still holds counts.
            weights = self._weights
            if weights.mixed_weight >= _MIN_MIXED_FRACTION * weights.weight:
                return 1
        return float(lowest) if lowest == highest else _round_significant(unit)

    @cached_property
    def _has_few_vectors(self) -> bool:
        """Whether the rows cover much of a discrete feature space, where any sample repeats."""
        indexes, text = self._indexes, "count(DISTINCT $value)"
        if not 0 < len(indexes) <= _MAX_DENSE_FEATURES:
            return not indexes
        aggregates = [fill_expression(text, value=build_raw_column(index)) for index in indexes]
        query = build_select(aggregates, self._selection.build_query(indexes))
        [counts] = self._rows.tables.engine.run(query)
        is_discrete = all(
            self._roles.features[index].categorical or count <= _MAX_DISCRETE_VALUES
            for index, count in zip(indexes, counts, strict=True)
        )
        weights = self._weights if self._rows.is_weighted else self._row_counts
        vector_count = weights.combination_count * self._rows.row_count / weights.row_count
        return is_discrete and math.prod(max(count, 1) for count in counts) <= 4 * vector_count

    @cached_property
    def _weights(self) -> _WeightDistribution:
        return self._fetch_distribution(build_column("weight"))

    @cached_property
    def _row_counts(self) -> _WeightDistribution:
        return self._fetch_distribution(build_number(1))

    def _fetch_distribution(self, weight: exp.Expr) -> _WeightDistribution:
        rows = self._rows
        items = [build_alias(rows.build_hash(), "vector_hash"), build_raw_column(TARGET)]
        items += [build_column("weight")] if rows.is_weighted else []
        hashed = build_select(items, self._selection.build_query(rows.profiles))
        query = fill_template("binning/vector_weights", rows=hashed, weight=weight)
        result = rows.tables.engine.run(query)
        return _WeightDistribution({row[0]: row[1] for row in result}, *map(float, result[0][2:]))


def _round_significant(number: float) -> float:
    """Keep 10 bits, so that the order of a floating-point sum does not change the tree."""
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa * 2**10), exponent - 10)


def _divide_weights(rows: TrainingRows, unit: float) -> TrainingRows:
    quantum = compute_quantum(rows.total_weight / unit)
    scale = 1 / unit
    if rows.has_integer_weights and scale >= quantum * 2**18:
        # Integers times a multiple of this step stay exact, and so does dividing them again.
        scale = math.ceil(scale / (quantum * 2**8)) * quantum * 2**8

    def scale_selection(selection: RowSelection) -> RowSelection:
        if selection.weight is None:
            return replace(selection, weight=build_number(scale))
        weight = fill_expression("$weight * $scale", weight=selection.weight, scale=scale)
        return replace(selection, weight=quantize_weight(weight, quantum))

    return replace(
        rows,
        selection=scale_selection(rows.selection),
        labelled=scale_selection(rows.labelled),
        sample=rows.sample and scale_selection(rows.sample),
        total_weight=rows.total_weight * scale,
        has_integer_weights=False,
        weight_quantum=quantum,
        weight_scale=scale,
    )


def restore_weights(model: Model, scale: float) -> Model:
    """Return `model`, which was grown on weights times `scale`, with counts in the user's unit."""
    if scale == 1:
        return model

    def restore_node(node: Node) -> Node:
        return replace(
            node,
            rows=node.rows / scale,
            counts=tuple(count / scale for count in node.counts),
            gain=node.gain / scale,
            rivals=tuple(replace(rival, gain=rival.gain / scale) for rival in node.rivals),
        )

    trees = (replace(tree, nodes=tuple(map(restore_node, tree.nodes))) for tree in model.trees)
    return replace(model, trees=tuple(trees))
