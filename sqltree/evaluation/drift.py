"""Detects drift without labels, by the population stability index (PSI) of leaves and features."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

lazy import pandas as pd

from sqltree.errors import build_not_found_error
from sqltree.evaluation.display import (
    Result,
    Section,
    Table,
    format_decimal,
    format_group,
    format_rate,
)
from sqltree.evaluation.drift_bins import (
    ABOVE,
    BELOW,
    FIRST_REGULAR,
    MISSING,
    QUANTILE_COUNT,
    UNSEEN,
    BinCounts,
    FeatureBins,
    Variable,
    choose_feature_bins,
    count_bins,
    list_top_nodes,
)
from sqltree.evaluation.inputs import (
    InputRows,
    has_column,
    open_rows,
    resolve_group,
    resolve_weight,
)
from sqltree.model.schema import Column, Feature
from sqltree.model.tree import Model, Tree
from sqltree.prediction.inputs import apply_model_types, get_used_columns
from sqltree.queries.prediction.case import find_fractional_nodes
from sqltree.queries.prediction.router import concatenate_trees
from sqltree.rendering.formatting import (
    escape_control_characters,
    format_amount,
    format_count,
    format_name,
)
from sqltree.sources.source import Source

_STATUSES = ((0.25, "major"), (0.1, "moderate"), (-math.inf, "stable"))
_RATE_TITLES = frozendict(
    reference_missing_rate="missing before",
    missing_rate="missing",
    unseen_rate="unseen",
    out_of_range_rate="out of range",
)

type _Histogram = Mapping[str, float]


@dataclass(frozen=True)
class DriftBin:
    """One bin of a distribution.

    Attributes:
        label: The leaf id, range or category.
        expected: The bin's share of the reference.
        actual: Its share of the new rows.
    """

    label: str
    expected: float
    actual: float


@dataclass(frozen=True, kw_only=True)
class DriftMeasure:
    """The drift of one distribution. A value that cannot be measured is None.

    Attributes:
        name: `"leaf"`, `"score"` or a feature's name.
        is_feature: Whether `name` is a feature, which may itself be called `leaf`.
        rows: The number of new rows.
        psi: The population stability index.
        noise: The PSI expected from sampling alone.
        status: `"stable"`, `"moderate"` from `psi - noise` of 0.1, or `"major"` from 0.25.
        missing_rate: The share of rows without a value.
        reference_missing_rate: That share in the reference.
        unseen_rate: The share of rows with a new category.
        out_of_range_rate: The share of rows outside the reference's range.
        bins: The shares that `psi` was computed from.
    """

    name: str
    is_feature: bool = False
    rows: int
    psi: float | None = None
    noise: float | None = None
    status: str | None = None
    missing_rate: float | None = None
    reference_missing_rate: float | None = None
    unseen_rate: float | None = None
    out_of_range_rate: float | None = None
    bins: tuple[DriftBin, ...] = field(default=(), repr=False)


@dataclass(frozen=True, repr=False)
class Drift(Result):
    """How far new rows have moved from the training rows or a reference.

    Attributes:
        source: The name of the new rows.
        reference: The name of the reference, or None for the model's own counts.
        measures: The leaves, then an ensemble's score, then the features, over all rows.
        weight_column: The column of weights, if any.
        by: The column or SQL expression that defines `groups`.
        groups: The measures for each value of `by`, as text, in ascending order.
    """

    source: str
    reference: str | None
    measures: tuple[DriftMeasure, ...]
    weight_column: str | None = None
    by: str | None = None
    groups: dict[str | None, tuple[DriftMeasure, ...]] = field(default_factory=dict)

    @property
    def max_psi(self) -> float:
        """The largest PSI in `df()`."""
        return max(measure.psi or 0.0 for _, measure in self._list_measures())

    def get_leaf_psi(self) -> dict[str | None, float]:
        """Return the PSI of the leaves in each group."""
        return {group: measures[0].psi or 0.0 for group, measures in self.groups.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values. `groups` becomes a list, each item with its `group`."""
        groups = [
            {"group": group, "measures": list(map(asdict, measures))}
            for group, measures in self.groups.items()
        ]
        return asdict(replace(self, groups={})) | {"groups": groups, "max_psi": self.max_psi}

    def df(self, table: str = "measures") -> pd.DataFrame:
        """Return one table as a pandas DataFrame. With `by`, it lists each `group`.

        Args:
            table: `"measures"` has a row per distribution, and `"bins"` a row per bin.
        """
        tables: dict[str, list[dict[str, Any]]] = {"measures": [], "bins": []}
        if table not in tables:
            raise build_not_found_error("table", table, tables, "the drift result")
        for group, measure in self._list_measures():
            key = {} if self.by is None else {"group": group}
            record = asdict(measure)
            tables["bins"] += (key | {"name": measure.name} | each for each in record.pop("bins"))
            tables["measures"].append(key | record)
        return pd.DataFrame(tables[table])

    def _list_measures(self) -> Iterator[tuple[str | None, DriftMeasure]]:
        for group, measures in (self.groups or {None: self.measures}).items():
            yield from ((group, measure) for measure in measures)

    def _build_sections(self) -> list[Section]:
        heading = f"Drift in {format_count(self.measures[0].rows, 'row')} of {self.source}"
        if self.weight_column is not None:
            heading += f", weighted by {format_name(self.weight_column)},"
        heading += f" against {self.reference or 'the training rows'}"
        measures = list(self._list_measures())
        rates = [
            name
            for name in _RATE_TITLES
            if any(getattr(measure, name) is not None for _, measure in measures)
        ]
        key_titles = [] if self.by is None else [escape_control_characters(self.by), "rows"]
        rows = [
            [
                *([format_group(group), format_amount(measure.rows)] if key_titles else []),
                format_name(measure.name),
                *map(format_decimal, (measure.psi, measure.noise)),
                measure.status or "-",
                *(format_rate(getattr(measure, name)) for name in rates),
            ]
            for group, measure in measures
        ]
        header = [*key_titles, "name", "PSI", "noise", "status", *(_RATE_TITLES[x] for x in rates)]
        left = {0, len(key_titles), len(key_titles) + 3}
        return [escape_control_characters(heading), Table(header, rows, left=left)]


def detect_drift(
    model: Model, X: Any, *, reference: Any = None, by: Any = None, sample_weight: Any = None
) -> Drift:
    """Measure drift in `X`. The arguments are those of the estimators' `detect_drift`."""
    with ExitStack() as stack:
        source, columns = stack.enter_context(open_rows(model, X, weight=sample_weight, group=by))
        used_names = {column.name for column in get_used_columns(model)}
        indexes = [i for i, feature in enumerate(model.features) if feature.name in used_names]
        baseline = None
        if reference is not None:
            baseline, _ = stack.enter_context(open_rows(model, reference))
            indexes = [
                index
                for index, feature in enumerate(model.features)
                if feature.name in used_names
                or (has_column(source, feature.name) and has_column(baseline, feature.name))
            ]
        typed_columns = [model.features[index].column for index in indexes]
        source = apply_model_types(model, source, other_columns=typed_columns)
        weight = resolve_weight(model, source, sample_weight, columns.get("weight"))
        source, group, group_name = resolve_group(source, by, columns.get("group"))
        # Within one group, the grouping column always differs from the whole reference.
        indexes = [index for index in indexes if model.features[index].name != group_name]
        features: Mapping[int, FeatureBins | None] = dict.fromkeys(indexes)
        scores = model.is_ensemble and baseline is not None
        if baseline is None:
            expected = _get_training_counts(model)
        else:
            baseline = apply_model_types(model, baseline, other_columns=typed_columns)
            with baseline.engine.open_job():
                features = choose_feature_bins(model, baseline, indexes)
                rows = InputRows(baseline, _find_same_column(baseline, weight))
                expected = count_bins(model, rows, features, scores=scores)[None]
        with source.engine.open_job():
            groups = count_bins(model, InputRows(source, weight, group), features, scores=scores)
    calculator = _DriftCalculator(model, features, expected)
    return Drift(
        source.name,
        baseline.name if baseline else None,
        calculator.compute_measures(_merge_counts(list(groups.values()))),
        weight.name if weight else None,
        group_name,
        {name: calculator.compute_measures(each) for name, each in groups.items() if group},
    )


def _find_same_column(source: Source, column: Column | None) -> Column | None:
    return source.column(column.name) if column and has_column(source, column.name) else None


def _merge_counts(parts: Sequence[BinCounts]) -> BinCounts:
    merged = BinCounts(sum(part.rows for part in parts))
    for part in parts:
        for variable, weights in part.weights.items():
            for code, weight in weights.items():
                merged.weights[variable][code] += weight
    return merged


def _get_training_counts(model: Model) -> BinCounts:
    """Return the model's own node counts, coded as `count_bins` codes them."""
    # A sum of importance weights says nothing about the number of rows.
    has_row_count = model.metadata.weight_type != "importance"
    counts = BinCounts(round(model.trees[-1].nodes[0].rows) if has_row_count else 0)
    if model.is_ensemble:
        for index, tree in enumerate(model.trees):
            weights = (tree.nodes[node_id].rows for node_id in list_top_nodes(tree))
            counts.weights[Variable("tree", index)] = dict(enumerate(weights))
        return counts
    nodes = concatenate_trees(model).nodes
    # No training row is scored by the last tree of a grouped model.
    node_count = len(nodes) - (len(model.trees[-1].nodes) if model.is_grouped else 0)
    for node_id, node in enumerate(nodes[:node_count]):
        remainder = node.rows - math.fsum(nodes[child].rows for child in node.children)
        if remainder > node.rows * 1e-9:
            counts.weights[Variable("tree", 0)][node_id] = remainder
    return counts


class _DriftCalculator:
    """Compares the bin counts of any group of rows with the reference's."""

    def __init__(
        self, model: Model, features: Mapping[int, FeatureBins | None], expected: BinCounts
    ) -> None:
        self._model, self._features, self._expected = model, features, expected
        self._tree = None if model.is_ensemble else concatenate_trees(model)
        self._fractional_nodes = sorted(find_fractional_nodes(self._tree)) if self._tree else []

    def compute_measures(self, actual: BinCounts) -> tuple[DriftMeasure, ...]:
        """Return the measures of the leaves, the score if it was counted, and the features."""
        measures = [self._measure_leaves(actual)]
        if (score := Variable("score", 0)) in actual.weights:
            histograms = _merge_into_quantiles(self._expected.weights[score], actual.weights[score])
            measures.append(self._compare_histograms("score", actual, *histograms))
        measures += (self._measure_feature(actual, index) for index in self._features)
        return tuple(measures)

    def _measure_leaves(self, actual: BinCounts) -> DriftMeasure:
        trees = [
            self._compare_histograms(
                "leaf",
                actual,
                self._build_leaf_histogram(self._expected.weights[variable]),
                self._build_leaf_histogram(weights),
            )
            for variable, weights in actual.weights.items()
            if variable.kind == "tree"
        ]
        if not self._model.is_ensemble:
            return trees[0]
        psi, noise = fmean(x.psi or 0 for x in trees), fmean(x.noise or 0 for x in trees)
        return replace(trees[0], psi=psi, noise=noise, status=_get_status(psi - noise), bins=())

    def _build_leaf_histogram(self, node_weights: Mapping[int, float]) -> _Histogram:
        weights = defaultdict(float, node_weights)
        if self._tree:
            _divide_fractional_rows(self._tree, self._fractional_nodes, weights)
        return {str(node_id): weight for node_id, weight in sorted(weights.items())}

    def _measure_feature(self, actual: BinCounts, index: int) -> DriftMeasure:
        variable, bins = Variable("feature", index), self._features[index]
        feature, weights = self._model.features[index], actual.weights[variable]
        if bins is None:
            return _measure_rates(feature, weights, actual.rows)
        expected = self._expected.weights[variable]
        histograms = (_build_feature_histogram(bins, each) for each in (expected, weights))
        has_categories = feature.categorical and bins.rare_categories is not None
        return replace(
            self._compare_histograms(feature.name, actual, *histograms),
            is_feature=True,
            missing_rate=_get_share(weights, MISSING),
            reference_missing_rate=_get_share(expected, MISSING),
            unseen_rate=_get_share(weights, UNSEEN) if has_categories else None,
            out_of_range_rate=_get_share(weights, BELOW, ABOVE) if bins.limits else None,
        )

    def _get_sample_size(self, counts: BinCounts) -> float:
        """Return the number of observations in `counts`, or 0 if it is unknown."""
        if self._model.metadata.weight_type == "frequency":
            return math.fsum(counts.weights[Variable("tree", 0)].values())
        return counts.rows

    def _compare_histograms(
        self, name: str, counts: BinCounts, expected: _Histogram, actual: _Histogram
    ) -> DriftMeasure:
        expected_total, actual_total = math.fsum(expected.values()), math.fsum(actual.values())
        bins = tuple(
            DriftBin(
                label, expected.get(label, 0) / expected_total, actual.get(label, 0) / actual_total
            )
            for label in {**expected, **actual}
            if expected.get(label) or actual.get(label)
        )
        actual_size = self._get_sample_size(counts)
        expected_size = self._get_sample_size(self._expected) or actual_size
        psi = compute_psi(bins, expected_size, actual_size)
        # Without drift, PSI divided by this sum of reciprocals is chi-squared distributed.
        noise = (len(bins) - 1) * (1 / actual_size + 1 / expected_size)
        status = _get_status(psi - noise)
        return DriftMeasure(
            name=name, rows=counts.rows, psi=psi, noise=noise, status=status, bins=bins
        )


def compute_psi(bins: Sequence[DriftBin], expected_rows: float, actual_rows: float) -> float:
    """Return the PSI. An empty bin counts as half a row, or as the other side's share if less."""
    terms = []
    for each in bins:
        expected = each.expected or min(0.5 / expected_rows, each.actual)
        actual = each.actual or min(0.5 / actual_rows, each.expected)
        terms.append((actual - expected) * math.log(actual / expected))
    return math.fsum(terms)


def _get_status(excess_psi: float) -> str:
    return next(status for limit, status in _STATUSES if excess_psi >= limit)


def _get_share(weights: Mapping[int, float], *codes: int) -> float:
    return sum(weights.get(code, 0.0) for code in codes) / math.fsum(weights.values())


def _measure_rates(feature: Feature, weights: Mapping[int, float], row_count: int) -> DriftMeasure:
    has_categories = feature.categorical or feature.column.levels
    return DriftMeasure(
        name=feature.name,
        is_feature=True,
        rows=row_count,
        missing_rate=_get_share(weights, MISSING),
        reference_missing_rate=None if feature.has_missing else 0.0,
        unseen_rate=_get_share(weights, UNSEEN) if has_categories else None,
    )


def _divide_fractional_rows(
    tree: Tree, fractional_nodes: Sequence[int], weights: defaultdict[int, float]
) -> None:
    """Move the rows that C4.5 divides at a node to its leaves, in the training proportions."""
    for node_id in fractional_nodes:
        if weight := weights.pop(node_id, 0):
            leaves = [
                each for each in tree.get_subtree_ids(node_id) if not tree.nodes[each].children
            ]
            for leaf in leaves:
                weights[leaf] += weight * tree.nodes[leaf].rows / tree.nodes[node_id].rows


def _build_feature_histogram(bins: FeatureBins, weights: Mapping[int, float]) -> _Histogram:
    labels = dict(enumerate(bins.labels, FIRST_REGULAR))
    if len(labels) == QUANTILE_COUNT:
        labels |= {BELOW: bins.labels[0], ABOVE: bins.labels[-1]}
    else:
        # With few distinct values, an open-ended bin could hide a complete change of value.
        labels |= {BELOW: "(below range)", ABOVE: "(above range)"}
    labels |= {UNSEEN: "(unseen)", MISSING: "(missing)"}
    histogram: dict[str, float] = defaultdict(float)
    for code, label in labels.items():
        histogram[label] += weights.get(code, 0.0)
    return histogram


def _merge_into_quantiles(
    expected: Mapping[int, float], actual: Mapping[int, float]
) -> tuple[_Histogram, _Histogram]:
    """Merge fine, ordered bins into the quantile bins of `expected`."""
    merged_expected: dict[str, float] = defaultdict(float)
    merged_actual: dict[str, float] = defaultdict(float)
    total, cumulative = math.fsum(expected.values()), 0.0
    for code in sorted({*expected, *actual}):
        weight = expected.get(code, 0.0)
        rank = int(QUANTILE_COUNT * (cumulative + weight / 2) / total)
        label = f"decile {min(rank + 1, QUANTILE_COUNT)}"
        merged_expected[label] += weight
        merged_actual[label] += actual.get(code, 0.0)
        cumulative += weight
    return merged_expected, merged_actual
