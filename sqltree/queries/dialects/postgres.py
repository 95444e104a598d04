"""The PostgreSQL dialect."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import (
    DATETIME_TYPES,
    SOURCE_ALIAS,
    ColumnExpressions,
    Dialect,
    build_source_star,
)
from sqltree.queries.dialects.training import TrainingDialect
from sqltree.queries.expressions import (
    build_array_cast,
    build_call,
    build_cast,
    build_column,
    build_number,
    build_select,
    flatten_order_keys,
    join_numbers,
)
from sqltree.queries.literals import build_string, build_type
from sqltree.queries.template import fill_expression


class PostgresDialect(TrainingDialect):
    """PostgreSQL 15 and later."""

    name = "postgres"
    title = "PostgreSQL"
    alternative_names = ("postgresql", "pg")
    binary_collation = '"C"'
    has_scalar_steps = True
    type_names: ClassVar = {
        DataType.INTEGER: "int2,int4,int8",
        DataType.FLOAT32: "float4",
        DataType.FLOAT64: "float8,numeric",  # A numeric rounds correctly to a double.
        DataType.DECIMAL: "numeric",
        DataType.BOOLEAN: "bool",
        DataType.DATE: "date",
        DataType.TIME: "time",
        DataType.TIME_TZ: "timetz",
        DataType.TIMESTAMP: "timestamp",
        DataType.TIMESTAMP_TZ: "timestamptz",
        DataType.INTERVAL: "interval",
    }

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.Order():
                return flatten_order_keys(node)
            case exp.DataType(this=exp.DType.INT128):
                return exp.DataType(this=exp.DType.DECIMAL)
            case exp.Log() if node.expression:
                # A logarithm with a base exists only for `numeric`, which is 100 times slower.
                value, base = (build_cast(each, "DOUBLE") for each in (node.expression, node.this))
                return fill_expression("(ln($value) / ln($base))", value=value, base=base)
            case exp.Round() if not node.args.get("decimals"):
                # Ties round away from zero, as on the other engines.
                return fill_expression(
                    "(sign($value) * floor(abs($value) + $half))", value=node.this, half=0.5
                )
            case exp.Literal(is_string=True) if "\\" in node.name:
                # An E string does not depend on `standard_conforming_strings`.
                return exp.ByteString(this=node.name)
        return None

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        if "\0" in text:
            raise InputError(f"PostgreSQL cannot hold the NUL in a value of {column.name!r}.")
        if column.kind in DATETIME_TYPES and " (BC)" in text:
            text = f"{text.replace(' (BC)', '')} BC"
        return super().build_constant(text, column)

    def build_double(self, value: float) -> exp.Expr:
        # Even a literal with an exponent is `numeric`.
        return build_number(float(value))

    def build_type_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        # This runs for every row, so it compares type ids. COALESCE resolves a domain's base type.
        names = ",".join(self.type_names[kind] for kind in kinds if kind in self.type_names)
        type_id = build_call("pg_typeof", exp.Coalesce(this=value, expressions=[exp.Null()]))
        type_ids = exp.Cast(this=build_string(f"{{{names}}}"), to=build_type("REGTYPE[]"))
        return exp.EQ(this=type_id, expression=build_call("ANY", type_ids))

    def build_nan_test(self, value: exp.Expr, kind: DataType | None) -> exp.Expr | None:
        if kind is None:
            value = build_cast(value, "DOUBLE")
        elif not (kind.is_float or kind is DataType.DECIMAL):
            return None
        return fill_expression("$value <> 'NaN'", value=value)

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        return exp.Lower(this=text)

    def format_date(self, value: exp.Expr) -> exp.Expr:
        return self.cast_to_binary_text(self.cast_to_text(value, DataType.DATE))

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        return build_call("regexp_replace", text, *map(build_string, (_PADDING, "", "g")))

    def add_projection_barrier(self, query: exp.Select) -> exp.Select:
        return query.offset(build_number(0), copy=False)

    def build_projection(
        self,
        rows: exp.Expr,
        steps: Sequence[ColumnExpressions],
        items: Sequence[exp.Expr],
        *,
        star: bool,
    ) -> exp.Select:
        items = [build_source_star(), *items] if star else items
        query = self.build_lateral_projection(rows, steps, items)
        # A Memoize node has a key for each outer reference and fails beyond 1,664, so each step
        # reads every input once, in a subquery.
        for join in query.args.get("joins", ()):
            step = join.this.this.this
            if inputs := [column.copy() for column in dict.fromkeys(step.find_all(exp.Column))]:
                barrier = self.add_projection_barrier(exp.Select(expressions=inputs))
                step.from_(barrier.subquery(SOURCE_ALIAS, copy=False), copy=False)
        return query

    def build_lookup(self, key: exp.Expr, entries: Sequence[tuple[int, exp.Expr]]) -> exp.Expr:
        # Subscripting an array of variable-length elements takes linear time.
        return Dialect.build_lookup(self, key, entries)

    def cast_to_text(self, value: exp.Expr, kind: DataType) -> exp.Expr:
        if kind not in (DataType.DATE, DataType.TIMESTAMP):
            return super().cast_to_text(value, kind)
        # Unlike a cast, JSON ignores `DateStyle`.
        json_text = build_cast(build_call("to_json", value), "TEXT")
        iso_text = build_call("translate", json_text, build_string('T"'), build_string(" "))
        era_replacement = map(build_string, ("^([^ ]+)(.*) BC$", r"\1 (BC)\2"))
        return build_call("regexp_replace", iso_text, *era_replacement)

    def format_utc_timestamp(self, instant: exp.Expr) -> exp.Expr:
        utc = fill_expression("$instant AT TIME ZONE 'UTC'", instant=instant)
        return fill_expression(
            "$text || CASE WHEN isfinite($instant) THEN '+00' ELSE '' END",
            text=self.cast_to_text(utc, DataType.TIMESTAMP),
            instant=instant,
        )

    def to_epoch_microseconds(self, instant: exp.Expr, kind: DataType) -> exp.Expr:
        return fill_expression(
            "CAST(EXTRACT(epoch FROM $instant) * 1000000 AS DOUBLE)", instant=instant
        )

    def build_hash(self, values: Sequence[exp.Expr]) -> exp.Expr:
        row = build_cast(build_call("row", *values), "TEXT")
        return build_call("hashtextextended", row, build_number(0))

    def build_array(self, numbers: Sequence[float | None], type_name: str) -> exp.Expr:
        text = join_numbers(numbers)
        if None not in numbers:
            return build_array_cast(build_string(f"{{{text}}}"), type_name)
        # NULL in an array literal depends on `array_nulls`.
        elements = build_call("string_to_array", *map(build_string, (text, ",", "NULL")))
        return build_array_cast(elements, type_name)

    def build_subscript(self, array: exp.Expr, index: exp.Expr) -> exp.Expr:
        subscript = fill_expression("$index + 1", index=index)
        return exp.Bracket(this=exp.Paren(this=array), expressions=[subscript], offset=1)

    def mark_unique_key(self, table: exp.Query, key: str) -> exp.Query:
        return build_select([exp.Star()], table).distinct(build_column(key), copy=False)


# Escapes keep the statement valid in a database whose encoding lacks these characters.
_SPACE = r"[ \u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]+"
_PADDING = f"^{_SPACE}|{_SPACE}$"
