"""The Spark SQL dialect."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import ClassVar

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import DATETIME_TYPES, ColumnExpressions
from sqltree.queries.dialects.training import (
    MICROSECONDS_PER_DAY,
    SmallTable,
    TrainingDialect,
    parse_interval,
)
from sqltree.queries.expressions import (
    build_alias,
    build_array_cast,
    build_call,
    build_cast,
    build_column,
    build_number,
    build_select,
    flatten_order_keys,
    join_numbers,
)
from sqltree.queries.literals import build_string, split_special_characters
from sqltree.queries.template import fill_expression

_MAX_COMPILED_NODES = 300

# Spark has no infinite dates. These are near the limits of its timestamps.
_INFINITE_DATES = {"infinity": "290000-01-01", "-infinity": "-290000-01-01"}

# Escape sequences depend on `spark.sql.parser.escapedStringLiterals`, and `${name}` is replaced
# with the value of a setting even inside a literal.
_SPECIAL_CHARACTERS = re.compile(r"[\x00-\x1f'\\]|\$(?=\{)")


class SparkDialect(TrainingDialect):
    """Spark 4 and Databricks SQL."""

    name = "spark"
    title = "Spark"
    alternative_names = ("databricks", "pyspark", "sparksql")
    unsupported_types = (DataType.TIME, DataType.TIME_NS, DataType.TIME_TZ)
    binary_collation = "UTF8_BINARY"
    has_type_patterns = True
    type_names: ClassVar = {
        DataType.INTEGER: "[a-z]*int",
        DataType.FLOAT32: "float",
        DataType.FLOAT64: "double,decimal.*",  # A decimal rounds correctly to a double.
        DataType.DECIMAL: "decimal.*",
        DataType.BOOLEAN: "boolean",
        DataType.DATE: "date",
        DataType.TIMESTAMP: "timestamp_ntz",
        DataType.TIMESTAMP_TZ: "timestamp",
        DataType.INTERVAL: "interval.*",
    }
    row_position_sql = "monotonically_increasing_id()"
    # The analyzer stops after 100 iterations, and each stage takes two.
    max_join_stages = 32

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.CTE():
                node.set("materialized", None)
            case exp.Order():
                return flatten_order_keys(node)
            case exp.DataType(this=exp.DType.INT128):
                return exp.DataType.build("DECIMAL(38, 0)")
            case exp.DataType(this=exp.DType.TIMESTAMPTZ):
                # TIMESTAMP alone depends on `spark.sql.timestampType`.
                return exp.DataType(this=exp.DType.TIMESTAMPLTZ)
            case exp.Identifier() if "${" in node.name:
                raise InputError(f"Spark would read the name {node.name!r} as a variable.")
            case exp.Literal(is_string=True) if _SPECIAL_CHARACTERS.search(node.name):
                parts = split_special_characters(node.name, _SPECIAL_CHARACTERS)
                return build_call("concat", *parts)
        return None

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        if column.kind is DataType.INTERVAL:
            days, remainder = divmod(parse_interval(text), MICROSECONDS_PER_DAY)
            seconds = exp.Literal.number(f"{remainder // 10**6}.{remainder % 10**6:06d}")
            return build_call("make_dt_interval", *map(build_number, (days, 0, 0)), seconds)
        if column.kind in DATETIME_TYPES:
            text = re.sub(
                r"^(\d+)(\S+) \(BC\)",
                lambda date: f"{1 - int(date[1]):+05d}{date[2]}",  # 1 BC is the year 0.
                _INFINITE_DATES.get(text, text),
            )
        return super().build_constant(text, column)

    def build_double(self, value: float) -> exp.Expr:
        constant = super().build_double(value)
        if isinstance(constant, exp.Literal):
            # Without the suffix, a legacy setting makes the literal a decimal.
            constant.set("this", f"{float(value)!r}D")
        return constant

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        return build_call("raise_error", self.build_concat([build_string(message), text]))

    def build_projection(
        self,
        rows: exp.Expr,
        steps: Sequence[ColumnExpressions],
        items: Sequence[exp.Expr],
        *,
        star: bool,
    ) -> exp.Select:
        steps = [{name: _disable_codegen(value) for name, value in step.items()} for step in steps]
        return super().build_projection(rows, steps, list(map(_disable_codegen, items)), star=star)

    def to_interval_microseconds(self, interval: exp.Expr) -> exp.Expr:
        # `timestamp + interval` would add days in the session's time zone.
        instant = fill_expression("$epoch + $interval", epoch=_build_epoch(), interval=interval)
        return build_call("timestampdiff", exp.Var(this="MICROSECOND"), _build_epoch(), instant)

    def format_utc_timestamp(self, instant: exp.Expr) -> exp.Expr:
        microseconds = build_call("unix_micros", instant)
        utc = build_call("timestampadd", exp.Var(this="MICROSECOND"), microseconds, _build_epoch())
        return fill_expression("CAST($utc AS TEXT) || '+00'", utc=utc)

    def to_epoch_microseconds(self, instant: exp.Expr, kind: DataType) -> exp.Expr:
        if kind is DataType.TIMESTAMP_TZ:
            return build_cast(build_call("unix_micros", instant.copy()), "DOUBLE")
        arguments = (exp.Var(this="MICROSECOND"), _build_epoch(), instant.copy())
        return build_cast(build_call("timestampdiff", *arguments), "DOUBLE")

    def build_hash(self, values: Sequence[exp.Expr]) -> exp.Expr:
        # The hash skips NULL arguments, so (NULL, 1) and (1, NULL) would collide.
        null_flags = (build_call("isnull", value.copy()) for value in values)
        return build_call("xxhash64", *values, *null_flags)

    def build_array(self, numbers: Sequence[float | None], type_name: str) -> exp.Expr:
        elements = build_call("split", build_string(join_numbers(numbers)), build_string(","))
        return build_array_cast(elements, "DOUBLE" if type_name == "DOUBLE" else "INT")

    def build_subscript(self, array: exp.Expr, index: exp.Expr) -> exp.Expr:
        return build_call("get", array, index.copy())

    def build_inline_table(self, columns: SmallTable) -> exp.Query:
        # Spark holds many copies of a query's text, so records are JSON arrays, not objects.
        records = list(zip(*(values for _, values in columns.values()), strict=True))
        parsed = build_call(
            "from_json",
            build_string(json.dumps(records, separators=(",", ":"))),
            build_string("ARRAY<ARRAY<STRING>>"),
        )
        rows = exp.Select(expressions=[build_alias(build_call("explode", parsed), "fields")])
        items = []
        for index, (name, (type_name, _)) in enumerate(columns.items()):
            text = self.build_subscript(build_column("fields"), build_number(index))
            items.append(build_alias(build_cast(text, type_name), name))
        return build_select(items, rows)

    def unpivot_columns(
        self, rows: exp.Expr, kept: Sequence[exp.Expr], items: Mapping[int, exp.Expr]
    ) -> exp.Query:
        # Two generators in one select list would give their cross product.
        values = build_call("array", *(item.copy() for item in items.values()))
        names = [exp.to_identifier("item_index"), exp.to_identifier("item")]
        exploded = exp.Aliases(this=build_call("posexplode", values), expressions=names)
        item_rows = build_select([*(column.copy() for column in kept), exploded], rows)
        attribute = self.index_array(list(items), build_column("item_index"))
        kept_columns = (exp.column(column.alias_or_name) for column in kept)
        return build_select(
            [*kept_columns, build_alias(attribute, "attribute"), build_column("item")], item_rows
        )


def _build_epoch() -> exp.Expr:
    return build_cast(build_string("1970-01-01"), "TIMESTAMPNTZ")


def _disable_codegen(value: exp.Expr) -> exp.Expr:
    """Wrap a long expression in `zip_with`, which Spark interprets.

    Compiled, it would be a method too long for the JVM to optimize. Past 64 KB Spark logs an error.
    """
    if isinstance(value, exp.Alias):
        return exp.Alias(this=_disable_codegen(value.this), alias=value.args["alias"])
    if next(islice(value.walk(), _MAX_COMPILED_NODES, None), None) is None:
        return value
    parameters = [exp.to_identifier("sqltree_left"), exp.to_identifier("sqltree_right")]
    arrays = (build_call("array", build_number(0)) for _ in parameters)
    results = build_call("zip_with", *arrays, exp.Lambda(this=value, expressions=parameters))
    return build_call("get", results, build_number(0))
