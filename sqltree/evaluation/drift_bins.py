"""Chooses bins from a reference source, and counts a source's rows by leaf and feature bin."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import NamedTuple

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.evaluation.aggregates import (
    build_double_column,
    build_group_text,
    build_group_value,
    build_score_bin,
    check_weights,
    choose_reported_class,
    run_bounded_query,
)
from sqltree.evaluation.inputs import InputRows
from sqltree.model.schema import Column, DataType, Feature
from sqltree.model.tree import CategorySplit, Model, Node, RangeSplit, Split, Tree
from sqltree.prediction.inputs import build_reach_test, create_prediction_builder
from sqltree.queries.dialects import SOURCE_ALIAS
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_number,
    build_select,
    build_sum,
    build_union,
)
from sqltree.queries.literals import quote_column
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.prediction.case import build_tree_case
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.source import Source

QUANTILE_COUNT = 10
ENSEMBLE_DEPTH = 3
"""An ensemble's trees are cut at this depth, where every node still has many training rows."""

# The bins of a feature that precede its regular bins. `BELOW` and `ABOVE` are out of range.
MISSING, UNSEEN, BELOW, ABOVE, FIRST_REGULAR = range(5)

_ENSEMBLE_TREES = 10
_NAMED_CATEGORIES = 20
_MAX_CATEGORIES = 10_000
_SAMPLE_ROWS = 50_000
_FEATURES_PER_QUERY = 50
_MAX_BUNDLE_SIZE = 2**14
# Nearly every row has the regular status, so few combinations of statuses occur.
_MAX_STATUS_BUNDLE_SIZE = 2**24


@dataclass(frozen=True)
class FeatureBins:
    """The bins of one feature, as values of `column`."""

    column: Column
    limits: tuple[str, ...] = ()
    """An ordered feature's minimum, bin edges and maximum. Bins include their upper edge."""
    categories: tuple[str, ...] = ()
    """A categorical feature's most frequent values, which have a bin each."""
    rare_categories: tuple[str, ...] | None = ()
    """Its other values, which share a bin. None if there are too many to list."""

    @property
    def labels(self) -> list[str]:
        """The name of each regular bin."""
        if not self.limits:
            return [*self.categories, "(other)"]
        levels = self.column.levels
        edges = [levels[int(edge)] if levels else edge for edge in self.limits[1:-1]]
        return [*(f"<= {edge}" for edge in edges), f"> {edges[-1]}" if edges else "any value"]


class Variable(NamedTuple):
    """A quantity whose distribution is counted: a tree's node, the score or a feature."""

    kind: str
    position: int
    """The index of the tree or the feature."""


@dataclass
class BinCounts:
    """The weight of one group's rows by variable and bin."""

    rows: int = 0
    weights: dict[Variable, dict[int, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )


def choose_feature_bins(
    model: Model, reference: Source, features: Sequence[int]
) -> dict[int, FeatureBins]:
    """Return the bins of each of `features` (by index), from the values in `reference`."""
    bins, ordered = {}, {}
    for index in features:
        trained = model.features[index].column
        if model.features[index].categorical:
            bins[index] = _list_categories(reference, reference.column(trained.name))
        elif trained.kind.is_number and not trained.levels:
            # The reference may hold fractions where training held integers.
            ordered[index] = Column(trained.name, DataType.FLOAT64)
        else:
            ordered[index] = trained
    for batch in batched(ordered.items(), _FEATURES_PER_QUERY, strict=False):
        bins |= _find_quantile_bins(model, reference, dict(batch))
    return dict(sorted(bins.items()))


def count_bins(
    model: Model, data: InputRows, features: Mapping[int, FeatureBins | None], *, scores: bool
) -> dict[str | None, BinCounts]:
    """Count each group's rows by node, by score if `scores`, and by bin of `features`, in one scan.

    A feature without bins is only classified as missing, unseen or regular.
    """
    source = data.source
    builder = create_prediction_builder(model, source, fractional=False)
    has_bins = model.is_ensemble or any(features.values())
    bundles = list(
        _bundle_variables(
            _build_codes(builder, source, features, scores=scores),
            _MAX_BUNDLE_SIZE if has_bins else _MAX_STATUS_BUNDLE_SIZE,
        )
    )
    items = {index: _pack_codes(bundle) for index, bundle in enumerate(bundles)}
    kept = [build_group_value(source, data.group)]
    if data.weight:
        kept.append(build_alias(build_double_column(builder, data.weight), "weight"))
    if len(items) == 1:
        single = [build_alias(build_number(0), "attribute"), build_alias(items[0], "item")]
        codes: exp.Expr = builder.build_select(source.rows, [*kept, *single])
    else:
        aliases = [build_alias(item, f"bundle_{index}") for index, item in items.items()]
        codes = source.engine.dialect.unpivot_columns(
            builder.build_select(source.rows, [*kept, *aliases]),
            [build_column(item.alias) for item in kept],
            {index: build_column(f"bundle_{index}") for index in items},
        )
    rows = run_bounded_query(
        source,
        "bin_counts",
        codes=codes,
        weight=build_column("weight") if data.weight else 1,
        group_text=build_group_text(source, data.group),
    )
    check_weights(data.weight, sum(row[5] for row in rows if row[1] == 0))
    groups: dict[str | None, BinCounts] = defaultdict(BinCounts)
    for group, bundle_index, packed, row_count, weight, _ in (row for row in rows if row[4]):
        counts = groups[group]
        counts.rows += row_count if bundle_index == 0 else 0
        for variable, _, size in bundles[bundle_index]:
            packed, code = divmod(packed, size) if size else (0, packed)
            counts.weights[variable][code] += float(weight)
    if not groups:
        raise InputError(f"There is no distribution to compare: {source.name} has no rows.")
    return dict(groups)


class _Code(NamedTuple):
    variable: Variable
    expression: exp.Expr
    size: int
    """The number of possible values from 0, or 0 if the values are unbounded."""


def _list_categories(reference: Source, column: Column) -> FeatureBins:
    dialect = reference.engine.dialect
    query = fill_template(
        "evaluation/category_counts",
        category_text=dialect.cast_to_text(build_column("category"), column.kind),
        value=dialect.normalize_value(quote_column(column.name), column.kind),
        rows=reference.rows,
        max_rows=_MAX_CATEGORIES + 1,
    )
    texts = tuple(text for (text,) in reference.engine.run(query))
    rare = texts[_NAMED_CATEGORIES:] if len(texts) <= _MAX_CATEGORIES else None
    return FeatureBins(column, categories=texts[:_NAMED_CATEGORIES], rare_categories=rare)


def _find_quantile_bins(
    model: Model, reference: Source, columns: Mapping[int, Column]
) -> dict[int, FeatureBins]:
    engine = reference.engine
    cast_to_text = engine.dialect.cast_to_text
    conditions = ConditionBuilder(
        model, engine.dialect, reference.columns, source_name=reference.name
    )
    values = {index: build_column(f"value_{index}") for index in columns}
    converted = build_select(
        [
            build_alias(conditions.convert_column(columns[i]), value.name)
            for i, value in values.items()
        ],
        reference.rows,
    )
    extremes = [
        cast_to_text(aggregate(this=value.copy()), columns[index].kind)
        for index, value in values.items()
        for aggregate in (exp.Min, exp.Max)
    ]
    [(row_count, *limits)] = engine.run(
        build_select([fill_expression("count(*)"), *extremes], converted)
    )

    def find_edges(modulus: int) -> list[tuple[int, float, str, int]]:
        row_hash = engine.dialect.build_hash([value.copy() for value in values.values()])
        queries = [
            fill_template(
                "evaluation/quantile_edges",
                feature=index,
                value=value,
                edge_text=cast_to_text(fill_expression("max(feature_value)"), columns[index].kind),
                bin_count=QUANTILE_COUNT,
                half=0.5,
            )
            for index, value in values.items()
        ]
        query = fill_expression(
            """WITH sample_rows AS MATERIALIZED (SELECT * FROM $rows WHERE $hash % $modulus = 0)
            SELECT feature, bin, edge_text, (SELECT count(*) FROM sample_rows) FROM $edges""",
            rows=converted,
            hash=row_hash,
            modulus=modulus,
            edges=build_union(queries),
        )
        return sorted(engine.run(query))

    modulus = max(row_count // _SAMPLE_ROWS, 1)
    edges = find_edges(modulus)
    # Equal rows hash alike, so with few distinct rows the sample is skewed and has the wrong size.
    if modulus > 1 and not (edges and abs(edges[0][3] * modulus / row_count - 1) < 0.05):
        edges = find_edges(1)
    bins = {}
    for (index, column), (low, high) in zip(
        columns.items(), batched(limits, 2, strict=True), strict=True
    ):
        inner_edges = [text for feature, _, text, _ in edges if feature == index][:-1]
        bins[index] = FeatureBins(column, () if low is None else (low, *inner_edges, high))
    return bins


def _build_codes(
    builder: PredictionBuilder,
    source: Source,
    features: Mapping[int, FeatureBins | None],
    *,
    scores: bool,
) -> Iterator[_Code]:
    model = builder.model
    if model.is_ensemble:
        for index, tree in enumerate(model.trees[:_ENSEMBLE_TREES]):
            nodes = list_top_nodes(tree)
            positions = {node_id: position for position, node_id in enumerate(nodes)}
            code = build_tree_case(
                tree,
                0,
                builder.conditions,
                lambda node_id, known=positions: build_number(known[node_id]),  # type: ignore[misc]
                positions.__contains__,
            )
            yield _Code(Variable("tree", index), code, len(nodes))
    else:
        yield _Code(Variable("tree", 0), builder.build_node_id(), len(builder.tree.nodes))
    if scores:
        estimate = builder.build_estimates()[choose_reported_class(model) if model.classes else 0]
        yield _Code(Variable("score", 0), build_score_bin(model, estimate), 0)
    for index, bins in features.items():
        if bins is None:
            code, size = _build_status_code(builder, index), UNSEEN + 2
        else:
            code, size = _build_bin_code(builder, source, bins), FIRST_REGULAR + len(bins.labels)
        yield _Code(Variable("feature", index), code, size)


def list_top_nodes(tree: Tree) -> list[int]:
    """Return the leaves of an ensemble's `tree` once it is cut at `ENSEMBLE_DEPTH`."""
    return [
        node_id
        for node_id, depth in enumerate(tree.depths)
        if depth == ENSEMBLE_DEPTH or (depth < ENSEMBLE_DEPTH and not tree.nodes[node_id].children)
    ]


def _build_status_code(builder: PredictionBuilder, feature: int) -> exp.Expr:
    """Return `MISSING`, `UNSEEN` or the next code, by what the model itself records."""
    conditions, definition = builder.conditions, builder.model.features[feature]
    regular = build_number(UNSEEN + 1)
    branches = []
    if definition.categorical or definition.column.levels:
        # A split lists only the categories that reached it, so other rows cannot count as unseen.
        is_unseen = conditions.build_unseen_test(feature)
        if definition.categorical:
            is_unseen = exp.and_(is_unseen, build_reach_test(builder, feature), copy=False)
        branches.append(exp.If(this=is_unseen, true=build_number(UNSEEN)))
    is_missing = exp.Is(this=conditions.build_value(feature), expression=exp.Null())
    branches.append(exp.If(this=is_missing, true=build_number(MISSING)))
    return exp.Case(ifs=branches, default=regular)


def _build_bin_code(builder: PredictionBuilder, source: Source, bins: FeatureBins) -> exp.Expr:
    """Return the bin of a row. A one-split tree lends the bins the scoring rules for values."""
    groups = (*((category,) for category in bins.categories), bins.rare_categories or ())
    split: Split = RangeSplit(0, bins.limits, 0) if bins.limits else CategorySplit(0, groups, 0, 0)
    metadata = replace(builder.model.metadata, features=(Feature(bins.column, not bins.limits),))
    conditions = ConditionBuilder(
        Tree(metadata, (Node(0, (), (), None, split=split),)),
        builder.dialect,
        source.columns,
        source_name=source.name,
        table_alias=SOURCE_ALIAS,
        share=builder.add_column,
    )
    value = conditions.build_value(0)
    tests: list[tuple[exp.Expr, int]] = [
        (exp.Is(this=value.copy(), expression=exp.Null()), MISSING)
    ]
    default = FIRST_REGULAR + len(bins.labels) - 1
    if bins.limits:
        low, *edges, high = (conditions.build_category_constants(0, x)[-1] for x in bins.limits)
        tests.append((exp.LT(this=value.copy(), expression=low), BELOW))
        tests.append((exp.GT(this=value.copy(), expression=high), ABOVE))
        tests += (
            (exp.LTE(this=value.copy(), expression=edge), code)
            for code, edge in enumerate(edges, FIRST_REGULAR)
        )
    else:
        tests += (
            (conditions.build_membership(value.copy(), group, bins.column), code)
            for code, group in enumerate(groups, FIRST_REGULAR)
            if group
        )
        default = default if bins.rare_categories is None else UNSEEN
    branches = [exp.If(this=test, true=build_number(code)) for test, code in tests]
    return exp.Case(ifs=branches, default=build_number(default))


def _bundle_variables(codes: Iterator[_Code], max_size: int) -> Iterator[list[_Code]]:
    """Group the variables so that one aggregation counts several, with a bounded result."""
    bundle: list[_Code] = []
    bundle_size = 1
    for code in codes:
        size = code.size or max_size + 1
        if bundle and bundle_size * size > max_size:
            yield bundle
            bundle, bundle_size = [], 1
        bundle.append(code)
        bundle_size *= size
    yield bundle


def _pack_codes(bundle: Sequence[_Code]) -> exp.Expr:
    terms, multiplier = [], 1
    for code in bundle:
        terms.append(
            exp.Mul(this=build_cast(code.expression, "INT"), expression=build_number(multiplier))
        )
        multiplier *= code.size
    return build_sum(terms)
