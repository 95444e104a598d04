"""The additional SQL of a database that sqltree connects to, for training and large trees."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from sqlglot import exp

from sqltree.limits import MAX_DEPTH
from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import MAX_LINEAR_LOOKUP, Dialect
from sqltree.queries.expressions import build_alias, build_cast, build_select
from sqltree.queries.literals import build_string
from sqltree.queries.statement import Statement
from sqltree.queries.template import fill_expression, read_template

type SmallTable = Mapping[str, tuple[str, Sequence[float | None]]]
"""Numeric columns by name, each as its sqlglot type name and its values."""

MICROSECONDS_PER_DAY = 86_400_000_000
_INTERVAL_UNITS = {
    "year": 360 * MICROSECONDS_PER_DAY,
    "month": 30 * MICROSECONDS_PER_DAY,
    "day": MICROSECONDS_PER_DAY,
}


class TrainingDialect(Dialect, ABC):
    """A dialect with arrays, inline tables and the other constructs of the training queries."""

    has_extended_dates = True
    row_position_sql: ClassVar[str] = "row_number() OVER ()"
    """An expression that increases with the order in which rows are read."""
    max_join_stages: ClassVar[int] = 2 * MAX_DEPTH
    """The longest chain of prediction joins that the database can plan."""
    streams_running_sums: ClassVar[bool] = False
    """Whether an unpartitioned window over sorted rows is faster than a partitioned one."""

    def render(self, query: exp.Expr | Statement) -> Statement:
        """Return `query` as a statement, headed by the name of its template if it has one."""
        if isinstance(query, str):
            return query
        text, template = self.to_sql(query), query.meta.get("template")
        return Statement(f"/* {template} */\n{text}" if template else text)

    # Values

    def normalize_value(self, value: exp.Expr, kind: DataType) -> exp.Expr:
        """Return a value of type `kind` for training: NaN is NULL, and text compares by bytes."""
        if kind in (DataType.TEXT, DataType.UUID):
            return self.cast_to_binary_text(value)
        return self.remove_nan(value, kind)

    def cast_to_text(self, value: exp.Expr, kind: DataType) -> exp.Expr:
        """Return the text from which `build_constant` restores a value of type `kind` exactly.

        All engines give the same text, except for floats.
        """
        if kind is DataType.INTERVAL:
            return _format_interval(self.to_interval_microseconds(value))
        if kind is DataType.TIMESTAMP_TZ:
            return self.format_utc_timestamp(value)
        return build_cast(value, "TEXT")

    def to_interval_microseconds(self, interval: exp.Expr) -> exp.Expr:
        """Return the length of `interval`, with 30 days to a month."""
        fields = {
            unit: build_cast(exp.Extract(this=exp.Var(this=unit), expression=interval), "BIGINT")
            for unit in ("year", "month", "day", "hour", "minute", "microseconds")
        }
        return fill_expression(
            """((($year * 12 + $month) * 30 + $day) * 1440 + $hour * 60 + $minute) * 60000000
            + $microseconds""",
            0,
            **fields,
        )

    @abstractmethod
    def format_utc_timestamp(self, instant: exp.Expr) -> exp.Expr:
        """Return a timestamp with time zone as text in UTC, whatever the session's settings."""

    @abstractmethod
    def to_epoch_microseconds(self, instant: exp.Expr, kind: DataType) -> exp.Expr:
        """Return a timestamp's microseconds as a double: NULL or out of range if it is infinite."""

    @abstractmethod
    def build_hash(self, values: Sequence[exp.Expr]) -> exp.Expr:
        """Return a 64-bit hash of `values`. It differs between engines."""

    def get_code_type(self, codes: int) -> str:
        """Return the narrowest sqlglot type for the integers from 0 to `codes - 1`."""
        return "SMALLINT" if codes <= 2**15 else "INT"

    # Arrays

    @abstractmethod
    def build_array(self, numbers: Sequence[float | None], type_name: str) -> exp.Expr:
        """Return a constant array of `numbers`, with elements of the sqlglot type `type_name`."""

    @abstractmethod
    def build_subscript(self, array: exp.Expr, index: exp.Expr) -> exp.Expr:
        """Return `array[index]`, counting from 0. It is NULL past the end or for a NULL index."""

    def index_array(self, integers: Sequence[int], index: exp.Expr) -> exp.Expr:
        """Return `integers[index]`, as `build_subscript` does."""
        array = self.build_array(integers, self.get_code_type(max(integers) + 1))
        return self.build_subscript(array, index)

    def index_doubles(self, numbers: Sequence[float], index: exp.Expr) -> exp.Expr:
        """Return `numbers[index]`, as `build_subscript` does."""
        return self.build_subscript(self.build_array(numbers, "DOUBLE"), index)

    def index_constants(self, texts: Sequence[str], column: Column, index: exp.Expr) -> exp.Expr:
        """Return the `build_operand` of `texts[index]` for `column`."""
        if column.kind.is_float:
            return self.index_doubles([float(text) for text in texts], index)
        constants = (self.build_operand(text, column) for text in texts)
        return self.build_lookup(index, list(enumerate(constants)))

    def build_lookup(self, key: exp.Expr, entries: Sequence[tuple[int, exp.Expr]]) -> exp.Expr:
        if len(entries) <= MAX_LINEAR_LOOKUP or any(value.find(exp.Column) for _, value in entries):
            return super().build_lookup(key, entries)
        values = dict(entries)
        elements = [values.get(index) or exp.Null() for index in range(entries[-1][0] + 1)]
        return self.build_subscript(exp.Array(expressions=elements), key)

    # Queries

    def build_inline_table(self, columns: SmallTable) -> exp.Query:
        """Return a query whose result is `columns`, which may have no rows."""
        return exp.Select(
            expressions=[
                build_alias(self.build_unnest(self.build_array(values, type_name)), name)
                for name, (type_name, values) in columns.items()
            ]
        )

    def unpivot_columns(
        self, rows: exp.Expr, kept: Sequence[exp.Expr], items: Mapping[int, exp.Expr]
    ) -> exp.Query:
        """Return a row per row of `rows` and entry of `items`: `kept`, `attribute` and `item`."""
        attributes = self.build_unnest(self.build_array(list(items), "INT"))
        values = self.build_unnest(exp.Array(expressions=[item.copy() for item in items.values()]))
        unpivoted = [build_alias(attributes, "attribute"), build_alias(values, "item")]
        return build_select([*(column.copy() for column in kept), *unpivoted], rows)

    def build_unnest(self, array: exp.Expr) -> exp.Expr:
        """Return a select-list item with a row per element. Several advance in parallel."""
        return exp.Anonymous(this="unnest", expressions=[array])

    def add_join_barrier(self, join: exp.Expr) -> exp.Expr:
        """Keep outer predicates out of the single-key `join`, which is changed in place."""
        return join

    def mark_unique_key(self, table: exp.Query, key: str) -> exp.Query:
        """Return `table` such that the planner knows it has one row per value of `key`."""
        return table


def _format_interval(microseconds: exp.Expr) -> exp.Expr:
    """Return an interval as text that is the same for equal lengths on every engine."""
    parts, remainder = [], microseconds
    for unit, size in _INTERVAL_UNITS.items():
        part = fill_expression(
            """CASE WHEN abs($count) = 1 THEN CAST($count AS TEXT) || $singular
            WHEN $count <> 0 THEN CAST($count AS TEXT) || $plural END""",
            count=fill_expression("$remainder // $size", remainder=remainder, size=size),
            singular=build_string(f" {unit}"),
            plural=build_string(f" {unit}s"),
        )
        parts.append(part)
        remainder = fill_expression("$length % $size", length=microseconds, size=size)
    template = read_template("dialects/interval_text")
    return fill_expression(template, length=microseconds, calendar_parts=parts)


def parse_interval(text: str) -> int:
    """Return the length in microseconds of an interval that `cast_to_text` formatted."""
    parts = re.findall(r"(-?\d+) (year|month|day)", text)
    length = sum(int(count) * _INTERVAL_UNITS[unit] for count, unit in parts)
    if time := re.search(r"(-?)(\d+):(\d+):(\d+)\.?(\d*)", text):
        sign, hours, minutes, seconds, fraction = time.groups()
        whole_seconds = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
        length += int(f"{sign}{whole_seconds}{fraction:0<6}")
    return length
