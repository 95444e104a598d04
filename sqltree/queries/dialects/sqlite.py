"""The SQLite dialect. SQLite stores NaN as NULL, and dates and times as ISO 8601 text."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import ClassVar

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import (
    DATETIME_TYPES,
    SOURCE_ALIAS,
    ColumnExpressions,
    Dialect,
    build_source_star,
    find_references,
)
from sqltree.queries.expressions import (
    build_balanced_tree,
    build_call,
    build_cast,
    build_column,
    build_number,
    build_select,
)
from sqltree.queries.literals import build_string, build_type, quote_column
from sqltree.queries.template import fill_expression

_MAX_ARGUMENT_COUNT = 100
_SCALE_FACTOR = 2**62


class SQLiteDialect(Dialect):
    """SQLite 3, where any column can hold any type."""

    name = "sqlite"
    title = "SQLite"
    alternative_names = ("sqlite3",)
    has_nan = False
    has_scalar_steps = True
    has_nanoseconds = True
    has_static_types = False
    unsupported_types = (DataType.TIME_TZ, DataType.TIMESTAMP_TZ, DataType.INTERVAL)
    binary_collation = "BINARY"
    type_names: ClassVar = {DataType.INTEGER: "integer", DataType.FLOAT64: "real"}

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        if column.kind is DataType.DECIMAL and Fraction(text).denominator == 1:
            return build_number(int(Fraction(text)))
        if column.kind in (DataType.INTEGER, DataType.BOOLEAN):
            return super().build_constant(text, column)
        if column.kind.is_number:
            return self.build_double(float(text))
        if "\0" in text:
            return build_cast(exp.HexString(this=text.encode().hex()), "TEXT")
        return build_string(text)

    def build_operand(self, text: str, column: Column) -> exp.Expr:
        self.check_temporal_constant(text, column)
        return super().build_operand(text, column)

    def build_double(self, value: float) -> exp.Expr:
        # SQLite can parse a literal one bit off: near a rounding tie, or with a large exponent.
        if math.isinf(value):
            return exp.Literal(this="9e999" if value > 0 else "-9e999", is_string=False)
        scale = build_number(_SCALE_FACTOR)
        if abs(value) > 1e100:
            return build_balanced_tree(exp.Mul, [self.build_double(value / _SCALE_FACTOR), scale])
        if 0 < abs(value) < 1e-100:
            scaled = self.build_double(value * _SCALE_FACTOR)
            return exp.Paren(this=exp.Div(this=scaled, expression=scale, typed=True))
        if abs(Fraction(repr(value)) - Fraction(value)) > 0.4 * math.ulp(value):
            return exp.Literal(this=f"{value:.17e}", is_string=False)
        return super().build_double(value)

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        # Plain SQL cannot raise an error, but the error for an invalid JSON path quotes the path.
        path = self.build_concat([build_string(message), text])
        return build_call("json_extract", build_string("0"), path)

    def cast_to_double(self, value: exp.Expr) -> exp.Expr:
        # SQLite compares integers with doubles exactly.
        return value

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        return exp.Lower(this=text)

    def format_number(self, value: exp.Expr) -> exp.Expr:
        return fill_expression(
            "CAST(CASE WHEN $integer = $value THEN $integer ELSE $value END AS TEXT)",
            value=value,
            integer=build_cast(value.copy(), "INT"),
        )

    def build_parser(self, text: exp.Expr, column: Column) -> tuple[exp.Expr, exp.Expr]:
        if self.get_supported_column(column).kind.is_number:
            # The comparison converts `text` only if all of it is a number. The cast takes a prefix.
            number = exp.Cast(this=text.copy(), to=build_type("NUMERIC"))
            return exp.EQ(this=number.copy(), expression=text.copy()), number
        is_datetime = column.kind in DATETIME_TYPES
        # The text is completed or trimmed to the form of the model's constants.
        timestamp = fill_expression(
            """CASE WHEN $text LIKE '%.%' THEN rtrim(rtrim($spaced, '0'), '.')
            ELSE $spaced || substr($midnight, length($text) + 1) END""",
            text=text,
            spaced=fill_expression("replace($text, 'T', ' ')", text=text),
            midnight=build_string("0000-00-00 00:00:00" if is_datetime else "00:00:00"),
        )
        # SQLite's functions format a valid value identically, unless it has an offset.
        is_valid = fill_expression(
            "$formatted = substr($timestamp, 1, $length) AND NOT $has_offset",
            formatted=build_call("datetime" if is_datetime else "time", text.copy()),
            timestamp=timestamp,
            length=19 if is_datetime else 8,
            has_offset=build_call("glob", build_string("*:*[-+Zz]*"), text.copy()),
        )
        if column.kind is DataType.DATE:
            return is_valid, fill_expression("substr($text, 1, 10)", text=text)
        return is_valid, timestamp

    def build_least(self, values: Sequence[exp.Expr]) -> exp.Expr:
        return build_call("MIN", *values)

    def build_greatest(self, values: Sequence[exp.Expr]) -> exp.Expr:
        if len(values) > _MAX_ARGUMENT_COUNT:
            middle = len(values) // 2
            values = [self.build_greatest(values[:middle]), self.build_greatest(values[middle:])]
        return build_call("MAX", *values)

    def add_projection_barrier(self, query: exp.Select) -> exp.Select:
        return query.limit(-1, copy=False).offset(0, copy=False)

    def build_projection(
        self,
        rows: exp.Expr,
        steps: Sequence[ColumnExpressions],
        items: Sequence[exp.Expr],
        *,
        star: bool,
    ) -> exp.Select:
        if not (star and steps):
            return super().build_projection(rows, steps, items, star=star)
        # SQLite has neither `* EXCEPT` nor LATERAL, but a table-valued function can read the row.
        # So the columns that `items` use are computed once, and passed through a JSON array.
        columns = {name: value for step in steps for name, value in step.items()}
        query = build_select([build_source_star(), *items], rows, SOURCE_ALIAS)
        indexes: dict[str, int] = {}
        for reference in [each for item in items for each in find_references(item, columns)]:
            path = build_string(f"$[{indexes.setdefault(reference.name, len(indexes))}]")
            reference.replace(build_call("json_extract", build_column("value", "steps"), path))
        parts = [build_string("[[")]
        for name in indexes:
            # Unlike `json_quote`, `quote` keeps all digits of a double in every version.
            element = "CASE typeof($value) WHEN 'real' THEN quote($value) ELSE $json END"
            json_text = build_call("json_quote", quote_column(name))
            parts += [
                fill_expression(element, value=quote_column(name), json=json_text),
                build_string(","),
            ]
        array = self.build_concat([*parts, build_string("null]]")])
        function = build_call("json_each", self.bind_steps(steps, array))
        table = exp.Table(this=function, alias=exp.TableAlias(this=exp.to_identifier("steps")))
        query.append("joins", exp.Join(this=table, kind="CROSS"))
        return query
