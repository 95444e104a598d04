"""The DuckDB dialect."""

from collections.abc import Sequence
from itertools import batched
from typing import ClassVar

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import build_case
from sqltree.queries.dialects.training import TrainingDialect
from sqltree.queries.expressions import (
    build_array_cast,
    build_balanced_tree,
    build_call,
    build_cast,
    build_number,
    join_numbers,
)
from sqltree.queries.literals import build_string
from sqltree.queries.template import fill_expression

_MAX_INLINED_VALUES = 4
"""DuckDB can turn a longer IN list into a hash join, which loses the order of the rows."""
_MAX_IN_LIST_LENGTH = 128


class DuckDBDialect(TrainingDialect):
    """DuckDB 2."""

    name = "duckdb"
    title = "DuckDB"
    alternative_names = ("motherduck",)
    has_nanoseconds = True
    has_scalar_steps = True
    streams_running_sums = True
    binary_collation = "C"
    has_type_patterns = True
    type_names: ClassVar = {
        DataType.INTEGER: "[A-Z]*INT(EGER)?",
        DataType.FLOAT32: "FLOAT",
        # These decimals also round correctly when they are cast to DOUBLE.
        DataType.FLOAT64: "DOUBLE|DECIMAL.([0-9]|1[0-5])[^0-9].*|DECIMAL.*[^0-9][0-4].",
        DataType.DECIMAL: "DECIMAL.*",
        DataType.BOOLEAN: "BOOLEAN",
        DataType.DATE: "DATE",
        DataType.TIME: "TIME(_NS)?",
        DataType.TIME_TZ: "TIME WITH.*",
        DataType.TIMESTAMP: "TIMESTAMP(_.*)?",
        DataType.TIMESTAMP_TZ: "TIMESTAMP(TZ| WITH).*",
        DataType.INTERVAL: "INTERVAL",
    }

    def build_regex_test(self, text: exp.Expr, pattern: str) -> exp.Expr:
        return build_call("regexp_full_match", text, build_string(pattern))

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        return build_call("error", self.build_concat([build_string(message), text]))

    def build_nan_test(self, value: exp.Expr, kind: DataType | None) -> exp.Expr | None:
        if kind and not kind.is_float:
            return None
        # Parquet statistics can omit NaN, and the optimizer then folds a direct test for it.
        return fill_expression("(isfinite($value) OR isinf($value))", value=value)

    def cast_temporal(self, value: exp.Expr, stored: DataType, column: Column) -> exp.Expr:
        # A cast between an instant and a local time would use the `Calendar` setting.
        if stored is not DataType.TIMESTAMP_TZ and column.kind is DataType.TIMESTAMP_TZ:
            return _convert_to_instant(build_cast(value, "TIMESTAMPNTZ"))
        if stored is DataType.TIMESTAMP_TZ and column.kind is not DataType.TIMESTAMP_TZ:
            value = _convert_to_local_time(build_cast(value, "TIMESTAMPTZ"))
        return super().cast_temporal(value, stored, column)

    def build_parser(self, text: exp.Expr, column: Column) -> tuple[exp.Expr, exp.Expr]:
        is_valid, value = super().build_parser(text, column)
        if column.kind is DataType.TIMESTAMP_TZ:
            has_offset = self.build_regex_test(text.copy(), ".*:.*[-+Z].*")
            value = build_case(
                [(has_offset, value)], self.cast_temporal(text.copy(), DataType.TEXT, column)
            )
        return is_valid, value

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        return exp.Trim(this=text)

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        # `translate` is several times slower than `lower`, so ASCII text avoids it.
        is_ascii = exp.EQ(
            this=build_call("strlen", text.copy()), expression=exp.Length(this=text.copy())
        )
        return build_case([(is_ascii, exp.Lower(this=text.copy()))], super().lower_ascii(text))

    def build_membership(self, value: exp.Expr, texts: Sequence[str], column: Column) -> exp.Expr:
        is_sortable = column.kind in (DataType.TEXT, DataType.UUID, DataType.INTEGER)
        if len(texts) <= _MAX_INLINED_VALUES:
            return super().build_membership(value, texts, column)
        if len(texts) <= _MAX_IN_LIST_LENGTH or not is_sortable:
            batches = batched(texts, _MAX_INLINED_VALUES, strict=False)
            tests = [self.build_membership(value.copy(), batch, column) for batch in batches]
            return build_balanced_tree(exp.Or, tests)
        # DuckDB scans an IN list linearly, so a long one becomes a binary search.
        ordered = sorted(texts, key=int if column.kind is DataType.INTEGER else str)
        middle = len(ordered) // 2
        is_lower = exp.LT(this=value.copy(), expression=self.build_operand(ordered[middle], column))
        return build_case(
            [(is_lower, self.build_membership(value, ordered[:middle], column))],
            self.build_membership(value, ordered[middle:], column),
        )

    def cast_to_text(self, value: exp.Expr, kind: DataType) -> exp.Expr:
        text = super().cast_to_text(value, kind)
        if kind is DataType.DECIMAL:
            # A type with no integer digits formats 0.5 as ".5".
            return fill_expression(r"regexp_replace($text, '^(-?)\.', '\10.')", text=text)
        return text

    def format_utc_timestamp(self, instant: exp.Expr) -> exp.Expr:
        # AT TIME ZONE would use the `Calendar` setting.
        return fill_expression(
            """CASE WHEN isfinite($instant) THEN CAST($utc AS TEXT) || '+00'
            ELSE CAST($instant AS TEXT) END""",
            instant=instant,
            utc=build_call("make_timestamp", build_call("epoch_us", instant.copy())),
        )

    def to_epoch_microseconds(self, instant: exp.Expr, kind: DataType) -> exp.Expr:
        return build_cast(build_call("epoch_us", instant.copy()), "DOUBLE")

    def build_hash(self, values: Sequence[exp.Expr]) -> exp.Expr:
        # The last argument of `hash` is mixed in weakly.
        return build_call("hash", build_call("hash", *values))

    def get_code_type(self, codes: int) -> str:
        return "UTINYINT" if codes <= 2**8 else super().get_code_type(codes)

    def build_array(self, numbers: Sequence[float | None], type_name: str) -> exp.Expr:
        return build_array_cast(build_string(f"[{join_numbers(numbers)}]"), type_name)

    def build_subscript(self, array: exp.Expr, index: exp.Expr) -> exp.Expr:
        return build_call("list_extract", array, fill_expression("$index + 1", index=index))

    def add_join_barrier(self, join: exp.Expr) -> exp.Expr:
        # A second predicate turns a perfect hash join into a slower general one.
        join.set("offset", exp.Offset(expression=build_number(0)))
        return join


def _convert_to_local_time(instant: exp.Expr) -> exp.Expr:
    """Return a TIMESTAMPTZ as a Gregorian TIMESTAMP in the session's time zone."""
    local_time = build_call("make_timestamp", _add_offset(instant, instant, 1))
    is_finite = build_call("isfinite", instant.copy())
    return build_case([(is_finite, local_time)], build_cast(instant.copy(), "TIMESTAMPNTZ"))


def _convert_to_instant(local_time: exp.Expr) -> exp.Expr:
    """Return a Gregorian TIMESTAMP in the session's time zone as a TIMESTAMPTZ."""
    instant = build_call("make_timestamptz", build_call("epoch_us", local_time.copy()))
    # The offset depends on the instant, so a second iteration corrects it near a transition.
    for _ in range(2):
        instant = build_call("make_timestamptz", _add_offset(local_time, instant, -1))
    is_finite = build_call("isfinite", local_time.copy())
    return build_case([(is_finite, instant)], build_cast(local_time.copy(), "TIMESTAMPTZ"))


def _add_offset(timestamp: exp.Expr, instant: exp.Expr, sign: int) -> exp.Expr:
    """Return the microseconds of `timestamp` plus `sign` times the UTC offset at `instant`."""
    return fill_expression(
        "$microseconds + $seconds * $factor",
        microseconds=build_call("epoch_us", timestamp.copy()),
        seconds=build_call("timezone", instant.copy()),
        factor=sign * 1_000_000,
    )
