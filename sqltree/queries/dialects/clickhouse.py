"""The ClickHouse dialect."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import (
    DATETIME_TYPES,
    ColumnExpressions,
    Dialect,
    build_case,
    find_required_steps,
)
from sqltree.queries.expressions import build_call, build_cast, build_number
from sqltree.queries.literals import build_string, cast_to_column_type, quote_identifier
from sqltree.queries.template import fill_expression

_CONVERSION_FUNCTIONS = {
    exp.DType.INT: "toInt32",
    exp.DType.FLOAT: "toFloat32",
    exp.DType.DOUBLE: "toFloat64",
}
_IS_ERROR = "is_error"
_YEARS = range(1900, 2300)


class ClickHouseDialect(Dialect):
    """ClickHouse. A timestamp without time zone is compared as the same wall-clock time in UTC."""

    name = "clickhouse"
    title = "ClickHouse"
    alternative_names = ("chdb",)
    has_nanoseconds = True
    has_scalar_steps = True
    pads_decimal_text = False
    unsupported_types = (DataType.TIME, DataType.TIME_NS, DataType.TIME_TZ, DataType.INTERVAL)
    type_names: ClassVar = {
        DataType.INTEGER: "U?Int[0-9]+",
        DataType.FLOAT32: "Float32",
        DataType.FLOAT64: "Float64",
        DataType.DECIMAL: "Decimal",
        DataType.BOOLEAN: "Bool",
        DataType.DATE: "Date(32)?",
        DataType.TIME: "Time(64)?",
        DataType.TIMESTAMP_TZ: "DateTime(64)?",
    }

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        if isinstance(node, exp.Case):
            _guard_errors(node)
        if not isinstance(node, exp.Cast):
            return None
        if node.to.this is exp.DType.DECIMAL:
            # Without a precision, the type is the narrowest that unifies with every number.
            scale = node.to.expressions[1:]
            return _convert_or_null("toDecimal128" if scale else "toUInt8", node.this, *scale)
        if node.to.this is exp.DType.TEXT:
            return build_call("toString", node.this)
        function = _CONVERSION_FUNCTIONS.get(node.to.this)
        return _convert_or_null(function, node.this) if function else None

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        if column.kind is DataType.INTEGER and not -(2**63) <= int(text) < 2**64:
            # A wider literal would be a double.
            return build_call("toInt256", build_string(text))
        if column.kind not in DATETIME_TYPES:
            return super().build_constant(text, column)
        self.check_temporal_constant(text, column)
        if int(text[:4]) not in _YEARS:
            raise InputError(
                f"ClickHouse's dates cover the years 1900 to 2299, not {text!r} of {column.name!r}."
            )
        return _parse_datetime(build_string(text.removesuffix("+00")), column)

    def build_type_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        if not (names := [self.type_names[kind] for kind in kinds if kind in self.type_names]):
            return None
        pattern = f"(LowCardinality[(]|Nullable[(])*({'|'.join(names)})([()].*)?"
        return self.build_regex_test(build_call("toTypeName", value), pattern)

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        # The message of `throwIf` must be constant, but a failed conversion quotes its input.
        failure = build_call(
            "toInt8",
            build_call(
                "ifNull", self.build_concat([build_string(message), text]), build_string("0")
            ),
        )
        failure.meta[_IS_ERROR] = True
        if column.kind in DATETIME_TYPES:
            return _parse_datetime(build_cast(failure, "TEXT"), column)
        return cast_to_column_type(build_cast(failure, "TEXT"), column)

    def build_nan_test(self, value: exp.Expr, kind: DataType | None) -> exp.Expr | None:
        if kind and not kind.is_float:
            return None
        return exp.Not(this=build_call("isNaN", value if kind else self.cast_to_double(value)))

    def cast_temporal(self, value: exp.Expr, stored: DataType, column: Column) -> exp.Expr:
        if stored is column.kind is DataType.TIMESTAMP_TZ:
            return _convert_or_null("toDateTime64", value, build_number(6), build_string("UTC"))
        return self._parse_local_datetime(build_cast(value, "TEXT"), column)

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        return build_call("replaceRegexpAll", text, *map(build_string, (r"^\p{Zs}+|\p{Zs}+$", "")))

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        return exp.Lower(this=text)

    def build_parser(self, text: exp.Expr, column: Column) -> tuple[exp.Expr, exp.Expr]:
        is_valid, value = super().build_parser(text, column)
        if column.kind in DATETIME_TYPES:
            value = self._parse_local_datetime(text.copy(), column)
        return is_valid, value

    def build_membership(self, value: exp.Expr, texts: Sequence[str], column: Column) -> exp.Expr:
        is_member = super().build_membership(value, texts, column)
        if not isinstance(is_member, exp.In):
            return is_member
        # With `transform_null_in`, IN is false for NULL, and its negation true.
        return build_case([(fill_expression("$value IS NOT NULL", value=value), is_member)])

    def bind_steps(self, steps: Sequence[ColumnExpressions], item: exp.Expr) -> exp.Expr:
        # Each step's columns become the parameters of a lambda over one-element arrays.
        for step in reversed(find_required_steps(steps, item)):
            function = exp.Lambda(this=item, expressions=list(map(quote_identifier, step)))
            arrays = (build_call("array", value) for value in step.values())
            item = build_call(
                "arrayElement", build_call("arrayMap", function, *arrays), build_number(1)
            )
        return item

    def _parse_local_datetime(self, text: exp.Expr, column: Column) -> exp.Expr:
        """Parse stored text. An instant without an offset is in the session's time zone."""
        if column.kind is DataType.TIMESTAMP_TZ:
            instant = build_call("parseDateTime64BestEffortOrNull", text, build_number(6))
            return build_call("toTimeZone", instant, build_string("UTC"))
        return _parse_datetime(text, column)


def _convert_or_null(function: str, value: exp.Expr, *arguments: exp.Expr) -> exp.Expr:
    """Call a conversion function such that it cannot fail in a CASE arm that is not taken."""
    is_constant = isinstance(value, exp.Literal)
    return build_call(
        function, value if is_constant else build_call("toNullable", value), *arguments
    )


def _guard_errors(case: exp.Case) -> None:
    """Make each `build_error` in `case` fail only for the rows that take its arm.

    ClickHouse can evaluate an arm for every row, so the conditions are repeated in the argument.
    """
    arms = case.args["ifs"]
    for index, arm in enumerate(arms):
        nodes = arm.args["true"].walk(prune=lambda node: isinstance(node, exp.Case))
        for failure in [node for node in nodes if node.meta_get(_IS_ERROR)]:
            message = failure.expressions[0].expressions[0]
            earlier = [(each.this.copy(), exp.Null()) for each in arms[:index]]
            message.replace(build_case([*earlier, (arm.this.copy(), message.copy())]))


def _parse_datetime(text: exp.Expr, column: Column) -> exp.Expr:
    if column.kind is DataType.DATE:
        return _convert_or_null("toDate32", fill_expression("substr($text, 1, 10)", text=text))
    precision = build_number(9 if column.kind is DataType.TIMESTAMP_NS else 6)
    return build_call("parseDateTime64BestEffortOrNull", text, precision, build_string("UTC"))
