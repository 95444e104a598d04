"""Selects the training rows under internal column names, and profiles them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import batched

from sqlglot import exp

from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.aggregates import Terms, build_sum_or_count
from sqltree.queries.expressions import (
    build_alias,
    build_balanced_tree,
    build_cast,
    build_column,
    build_number,
    build_select,
)
from sqltree.queries.literals import quote_column
from sqltree.queries.template import fill_expression
from sqltree.sources.source import Source
from sqltree.training.plan import TrainingPlan
from sqltree.training.roles import ColumnRoles

TARGET = -1
"""The target's index among the attributes, where it is coded like one."""

# Doubles add exactly, in any order, while all are multiples of one power of two and the sum stays
# within 53 bits of it. Fractional weights are rounded to such a quantum.
_EXACT_BITS = 50

HASH_RANGE = 1_073_741_789
"""Row hashes are reduced modulo this prime."""
_MAX_HASHED_FEATURES = 100


@dataclass(frozen=True)
class ColumnProfile:
    """A column's number of non-missing values and, if it is numeric, its range."""

    known_count: int
    low: float | None
    high: float | None


@dataclass(frozen=True)
class RowSelection:
    """A filtered table, with an expression for each attribute and for the weight."""

    table: exp.Expr
    values: dict[int, exp.Expr]
    weight: exp.Expr | None
    conditions: tuple[exp.Expr, ...] = ()

    def build_query(self, indexes: Iterable[int]) -> exp.Select:
        """Select `x<i>` for the attribute `indexes`, `y` for `TARGET`, and any `weight`."""
        items = [
            build_alias(self.values[index].copy(), build_raw_column(index).name)
            for index in indexes
        ]
        if self.weight:
            items.append(build_alias(self.weight.copy(), "weight"))
        query = build_select(items, self.table)
        if self.conditions:
            conditions = [condition.copy() for condition in self.conditions]
            query.set("where", exp.Where(this=build_balanced_tree(exp.And, conditions)))
        return query

    def add_condition(self, condition: exp.Expr) -> RowSelection:
        """Return the selection of the rows that also satisfy `condition`."""
        return replace(self, conditions=(*self.conditions, condition))


@dataclass(frozen=True)
class TrainingRows:
    """The rows that have a target and a positive weight, with their statistics."""

    tables: TemporaryTables
    plan: TrainingPlan
    selection: RowSelection
    labelled: RowSelection
    """The rows that have a target, including those of weight 0."""
    row_count: int
    total_weight: float
    has_integer_weights: bool
    weight_quantum: float
    """The smallest fraction of a row that keeps sums of weights exact."""
    rows_without_target: int
    profiles: dict[int, ColumnProfile]
    sample: RowSelection | None = None
    """For a large table, the stored rows of a hash sample of its feature vectors."""
    weight_scale: float = 1.0
    """The factor by which the user's weights have been multiplied."""
    observation_rows: float = 1.0
    observation_weight: float = 1.0
    """The number of equal rows, and the weight, that amount to one independent observation."""

    def build_hash(self, *others: exp.Expr) -> exp.Expr:
        """Return a hash of the columns `x<i>` and `others`."""
        features = [build_raw_column(i) for i in self.profiles if i != TARGET]
        # A constant keeps this hash independent of the one that assigned a holdout.
        values = [build_number(len(others)), *features[:_MAX_HASHED_FEATURES], *others]
        return self.tables.engine.dialect.build_hash(values)

    def build_random_integer(self, *others: exp.Expr) -> exp.Expr:
        """Return `build_hash(*others)`, reduced to `range(HASH_RANGE)`."""
        text = "abs(CAST($hash % $modulus AS BIGINT))"
        return fill_expression(text, hash=self.build_hash(*others), modulus=HASH_RANGE)

    def build_query(self, indexes: Iterable[int]) -> exp.Select:
        """Select the attribute `indexes`, as `RowSelection.build_query` does."""
        return self.selection.build_query(indexes)

    @property
    def is_weighted(self) -> bool:
        return self.selection.weight is not None

    @property
    def terms(self) -> Terms:
        return {"weight": build_column("weight") if self.is_weighted else None}


def build_raw_column(index: int) -> exp.Column:
    """Return the column that holds the unbinned values of attribute `index`."""
    return build_column("y" if index == TARGET else f"x{index}")


def cast_to_double(value: exp.Expr, kind: DataType) -> exp.Expr:
    """Cast a numeric or boolean `value` of type `kind` to DOUBLE."""
    return build_cast(build_cast(value, "INT") if kind is DataType.BOOLEAN else value, "DOUBLE")


def build_weight(roles: ColumnRoles) -> exp.Expr | None:
    """Return the weight column of `roles` as a double, if there is one."""
    column = roles.weight
    return cast_to_double(quote_column(column.name), column.kind) if column else None


def quantize_weight(weight: exp.Expr, quantum: float) -> exp.Expr:
    """Round `weight` to a positive multiple of `quantum`."""
    text = "greatest(floor($weight / $quantum + 0.5), 1) * $quantum"
    return fill_expression(text, weight=weight, quantum=quantum)


def read_training_rows(
    tables: TemporaryTables, source: Source, roles: ColumnRoles, plan: TrainingPlan
) -> TrainingRows:
    """Validate and profile the rows of `source`. Call and use it inside the engine's snapshot."""
    engine = tables.engine
    columns = _list_columns(roles)
    values = {
        index: engine.dialect.normalize_value(quote_column(column.name), column.kind)
        for index, column in columns.items()
    }
    weight = build_weight(roles)
    selection = RowSelection(source.rows, values, weight)
    is_in_place = source.stored and engine.is_snapshot_stable()
    if not is_in_place:
        tables.write("source", selection.build_query(columns))
        selection = _select_stored(tables.table("source"), selection)
        values = selection.values

    counts = "SELECT count(*), count(y) FROM $rows"
    [(all_count, row_count)] = engine.run(
        fill_expression(counts, rows=selection.build_query([TARGET]))
    )
    if not row_count:
        cause = f"{roles.target.name!r} is missing in every row" if all_count else "it has no rows"
        raise InputError(f"There is nothing to learn from in {source.name}: {cause}.")
    if row_count < all_count:
        selection = selection.add_condition(fill_expression("$y IS NOT NULL", y=values[TARGET]))
    rows = TrainingRows(
        tables,
        plan,
        selection,
        labelled=selection,
        row_count=row_count,
        total_weight=float(row_count),
        has_integer_weights=True,
        weight_quantum=compute_quantum(row_count),
        rows_without_target=all_count - row_count,
        profiles={},
    )
    if roles.weight:
        rows = _apply_weights(rows, roles.weight.name)
    profiles = _profile_columns(rows, columns)
    if is_in_place:
        # Later scans need not test a column without missing values for NaN.
        values = values | {
            index: quote_column(column.name)
            for index, column in columns.items()
            if column.kind.is_float and profiles[index].known_count == rows.row_count
        }
    return replace(rows, selection=replace(rows.selection, values=values), profiles=profiles)


def _select_stored(table: exp.Table, original: RowSelection) -> RowSelection:
    """Return the selection of `table`, which holds the result of a query on `original`."""
    values: dict[int, exp.Expr] = {index: build_raw_column(index) for index in original.values}
    return RowSelection(table, values, original.weight and build_column("weight"))


def draw_sample(rows: TrainingRows) -> TrainingRows:
    """Return `rows` with a `sample`, if they are many and a sample of vectors represents them."""
    fraction = rows.plan.profile_sample_rows / rows.row_count
    if fraction > 1 / 4:
        return rows
    query = fill_expression(
        "SELECT * FROM $rows WHERE $number < $limit",
        rows=rows.build_query(rows.profiles),
        number=rows.build_random_integer(),
        limit=int(fraction * HASH_RANGE),
    )
    # Equal vectors are kept or dropped together, so frequent ones distort the sample's size.
    expected = rows.plan.profile_sample_rows
    if abs(rows.tables.write("sample", query) - expected) > 16 * math.sqrt(expected):
        return rows
    return replace(rows, sample=_select_stored(rows.tables.table("sample"), rows.selection))


def merge_equal_rows(rows: TrainingRows, roles: ColumnRoles) -> TrainingRows:
    """Return `rows`, whose columns have `roles`, with each set of equal rows as one heavier row."""
    keys = [build_raw_column(index) for index in rows.profiles]
    weight = build_cast(build_sum_or_count(rows.terms["weight"]), "DOUBLE")
    query = build_select([*keys, build_alias(weight, "weight")], rows.build_query(rows.profiles))
    row_count = rows.tables.write("merged", query.group_by(*keys))
    selection = _select_stored(rows.tables.table("merged"), replace(rows.selection, weight=weight))
    rows = replace(
        rows, selection=selection, row_count=row_count, sample=None, observation_rows=1.0
    )
    return replace(rows, profiles=_profile_columns(rows, _list_columns(roles)))


def _list_columns(roles: ColumnRoles) -> dict[int, Column]:
    return {TARGET: roles.target} | dict(enumerate(each.column for each in roles.features))


def compute_quantum(total_weight: float) -> float:
    """Return the power of two to which weights that sum to `total_weight` are rounded."""
    # The factor keeps a total of about 1, or 1,024, away from the edge at a power of two.
    return 2.0 ** (math.floor(math.log2(total_weight * 1.3)) + 1 - _EXACT_BITS)


def _apply_weights(rows: TrainingRows, name: str) -> TrainingRows:
    """Validate the weights, drop the rows of weight 0, and quantize fractional weights."""
    engine, weight = rows.tables.engine, rows.selection.weight
    assert weight is not None
    [(missing_count, lowest, highest, row_count, fractional_count, total)] = engine.run(
        fill_expression(
            """SELECT count(*) - count(weight), min(weight), max(weight),
                count(CASE WHEN weight > 0 THEN 1 END),
                count(CASE WHEN weight <> floor(weight) THEN 1 END), sum(weight)
            FROM $rows""",
            rows=rows.build_query([]),
        )
    )
    if missing_count:
        raise InputError(f"The weight {name!r} is missing in {missing_count:,} rows.")
    if not math.isfinite(lowest + highest):
        raise InputError(f"The weight {name!r} holds NaN or infinity.")
    if lowest < 0:
        raise InputError(f"The weight {name!r} holds the negative number {lowest:g}.")
    if not row_count:
        raise InputError(f"The weight {name!r} is zero in every row.")
    if not 1e-9 <= total <= 1e14:
        raise InputError(f"The weight {name!r} adds up to {total:.3g}, outside 1e-9 to 1e14.")

    quantum = compute_quantum(total)
    selection = rows.selection.add_condition(fill_expression("$weight > 0", weight=weight))
    if fractional_count:
        selection = replace(selection, weight=quantize_weight(weight, quantum))
        total_weight = build_sum_or_count(build_column("weight"))
        [(total,)] = engine.run(build_select([total_weight], selection.build_query([])))
    return replace(
        rows,
        selection=selection,
        row_count=row_count,
        total_weight=total,
        has_integer_weights=not fractional_count,
        weight_quantum=quantum,
    )


def _profile_columns(rows: TrainingRows, columns: dict[int, Column]) -> dict[int, ColumnProfile]:
    profiles = {}
    for batch in batched(columns, rows.plan.max_profiled_columns, strict=False):
        aggregates = [*_build_profile(index, columns[index].kind) for index in batch]
        [result] = rows.tables.engine.run(build_select(aggregates, rows.build_query(batch)))
        for index, fields in zip(batch, batched(result, 3, strict=True), strict=True):
            profiles[index] = ColumnProfile(*fields)
    return profiles


def _build_profile(index: int, kind: DataType) -> list[exp.Expr]:
    value = build_raw_column(index)
    if kind is DataType.BOOLEAN:
        bounds = [bound(this=cast_to_double(value.copy(), kind)) for bound in (exp.Min, exp.Max)]
        return [exp.Count(this=value), *bounds]
    if kind.is_number:
        ends = [cast_to_double(bound(this=value.copy()), kind) for bound in (exp.Min, exp.Max)]
        return [exp.Count(this=value), *ends]
    return [exp.Count(this=value), exp.Null(), exp.Null()]
