"""The SQL Server dialect, which no test runs on the real server."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from sqlglot import exp

from sqltree.errors import LimitError
from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import (
    DATETIME_TYPES,
    ColumnExpressions,
    Dialect,
    build_case,
    build_source_star,
)
from sqltree.queries.expressions import add_parentheses, build_call, build_cast, build_switch
from sqltree.queries.literals import build_string, build_type, cast_to_column_type
from sqltree.queries.template import fill_expression

MAX_CASE_DEPTH = 10
"""SQL Server rejects a statement with more nested CASE expressions."""

_TYPES = {
    exp.DType.TEXT: "NVARCHAR(MAX)",
    exp.DType.TIME: "TIME(6)",
    exp.DType.TIMESTAMPNTZ: "DATETIME2(6)",
    exp.DType.TIMESTAMPTZ: "DATETIMEOFFSET(6)",
    exp.DType.FLOAT: "REAL",
}
# SQL Server rewrites COALESCE and NULLIF as CASE.
_CASE_NODES = (exp.Case, exp.Coalesce, exp.Nullif)


class SQLServerDialect(Dialect):
    """SQL Server 2022 and Azure SQL. A boolean is a BIT."""

    name = "tsql"
    title = "SQL Server"
    alternative_names = ("sqlserver", "mssql", "azuresql")
    binary_collation = "Latin1_General_100_BIN2"
    has_nan = False
    has_exact_float_text = False
    ignores_trailing_spaces = True
    unsupported_types = (DataType.TIME_TZ, DataType.INTERVAL)
    type_names: ClassVar = {
        DataType.INTEGER: "tinyint,smallint,int,bigint,money,smallmoney",
        DataType.FLOAT32: "real",
        DataType.FLOAT64: "float",
        DataType.DECIMAL: "decimal,numeric",
        DataType.BOOLEAN: "bit",
        DataType.DATE: "date",
        DataType.TIME: "time",
        DataType.TIMESTAMP: "datetime,datetime2,smalldatetime",
        DataType.TIMESTAMP_TZ: "datetimeoffset",
    }

    def to_sql(self, expression: exp.Expr, *, pretty: bool = True) -> str:
        expression = expression.copy()
        _limit_case_depth(expression, MAX_CASE_DEPTH)
        return super().to_sql(expression, pretty=pretty)

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.DataType() if node.this in _TYPES:
                return build_type(_TYPES[node.this])
            case exp.Literal(is_string=True) if "\\\n" in node.name or "\\\r" in node.name:
                # A backslash before a line break continues the literal on the next line.
                parts = node.name.replace("\\", "\\\0").split("\0")
                return build_call("CONCAT", *(exp.National(this=part) for part in parts))
            case exp.Literal(is_string=True) if not node.name.isascii():
                return exp.National(this=node.name)
            case exp.Lateral():
                node.set("cross_apply", True)
            case exp.Join() if isinstance(node.this, exp.Lateral):
                node.set("kind", None)
        return None

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        if column.kind is DataType.BOOLEAN:
            return self.cast_to_boolean(exp.Literal.number(int(text == "true")))
        return super().build_constant(text, column)

    def build_type_name(self, value: exp.Expr) -> exp.Expr:
        base_type = build_call("SQL_VARIANT_PROPERTY", value, build_string("BaseType"))
        return exp.Cast(this=base_type, to=build_type("SYSNAME"))

    def build_non_text_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        # SQL_VARIANT_PROPERTY rejects VARCHAR(MAX). In JSON, only numbers and bits are unquoted.
        if DataType.INTEGER not in kinds:
            return None
        as_json = exp.Select(
            expressions=[exp.Alias(this=value, alias=exp.to_identifier("v"))],
            for_=exp.ForClause(kind="JSON", expressions=[exp.var("PATH")]),
        )
        return fill_expression("substr($json, 7, 1) <> '\"'", json=exp.Subquery(this=as_json))

    def build_inexact_text_test(self, value: exp.Expr) -> exp.Expr | None:
        # The cast of a float to text keeps 6 digits. The test must compile for VARCHAR(MAX).
        text = build_cast(value.copy(), "TEXT")
        parsed, stored = (_try_cast(each, DataType.FLOAT64) for each in (text, value))
        narrowed = self.cast_to_double(_try_cast(text.copy(), DataType.FLOAT32))
        return fill_expression(
            "abs($parsed - $stored) > abs($stored) * 1e-14 AND $narrowed <> $stored",
            parsed=parsed,
            stored=stored,
            narrowed=narrowed,
        )

    def cast_to_boolean(self, number: exp.Expr) -> exp.Expr:
        return build_cast(number, "BOOLEAN")

    def build_parser(self, text: exp.Expr, column: Column) -> tuple[exp.Expr, exp.Expr]:
        # Without regular expressions, LIKE rules out what a cast would misread: '' as 0 or 1900.
        if column.kind.is_number:
            required, forbidden = "%[0-9]%", "%[^-+0-9.e]%"
        else:
            start = "dddd-dd-dd%" if column.kind in DATETIME_TYPES else "dd:dd%"
            required = start.replace("d", "[0-9]")
            forbidden = "" if column.kind is DataType.TIMESTAMP_TZ else "%:%[-+Z]%"
        value = cast_to_column_type(text.copy(), self.get_supported_column(column))
        is_valid = fill_expression(
            "$text LIKE $required AND NOT $text LIKE $forbidden",
            text=text,
            required=build_string(required),
            forbidden=build_string(forbidden),
        )
        return is_valid, value

    def build_lookup(self, key: exp.Expr, entries: Sequence[tuple[int, exp.Expr]]) -> exp.Expr:
        # A binary search would nest.
        return build_switch(key.copy(), entries)

    def build_projection(
        self,
        rows: exp.Expr,
        steps: Sequence[ColumnExpressions],
        items: Sequence[exp.Expr],
        *,
        star: bool,
    ) -> exp.Select:
        items = [build_source_star(), *items] if star else items
        return self.build_lateral_projection(rows, steps, items)


def _try_cast(value: exp.Expr, kind: DataType) -> exp.Expr:
    return exp.TryCast(**cast_to_column_type(value, Column("", kind)).args)


def _find_outer_cases(node: exp.Expr) -> Iterator[exp.Expr]:
    """Yield the CASE expressions below `node` that no other such expression contains."""
    descendants = node.walk(prune=lambda each: each is not node and isinstance(each, _CASE_NODES))
    return (each for each in descendants if each is not node and isinstance(each, _CASE_NODES))


def _measure_case_depth(node: exp.Expr) -> int:
    inner_depth = max(map(_measure_case_depth, _find_outer_cases(node)), default=0)
    return inner_depth + isinstance(node, _CASE_NODES)


def _limit_case_depth(node: exp.Expr, max_depth: int) -> None:
    """Flatten the CASE expressions in `node`, in place, to at most `max_depth` levels."""
    if isinstance(node, _CASE_NODES):
        if not max_depth:
            raise LimitError(
                f"SQL Server allows {MAX_CASE_DEPTH} nested CASE expressions, and this model "
                "needs more. Fit a smaller one with max_depth."
            )
        max_depth -= 1
    if _is_searched_case(node):
        node.set("ifs", list(_flatten_arms(node.args["ifs"], max_depth)))
    for inner in list(_find_outer_cases(node)):
        _limit_case_depth(inner, max_depth)


def _is_searched_case(node: exp.Expr) -> bool:
    return isinstance(node, exp.Case) and node.this is None


def _flatten_arms(arms: Iterable[exp.Expr], max_depth: int) -> Iterator[exp.Expr]:
    """Turn `WHEN a THEN CASE WHEN b THEN x ELSE y END` to `WHEN a AND b THEN x WHEN a THEN y`."""
    for arm in arms:
        inner = arm.args["true"]
        if not _is_searched_case(inner) or _measure_case_depth(inner) <= max_depth:
            yield arm
            continue
        merged = [
            (
                exp.And(
                    this=add_parentheses(arm.this.copy()), expression=add_parentheses(each.this)
                ),
                each.args["true"],
            )
            for each in inner.args["ifs"]
        ]
        merged.append((arm.this, inner.args.get("default") or exp.Null()))
        yield from _flatten_arms(build_case(merged).args["ifs"], max_depth)
