"""The SQL that prediction needs from a database, with standard SQL as the default.

Methods take ownership of the nodes they are given: a caller that reuses a node passes a copy.
"""

import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from string import ascii_lowercase, ascii_uppercase
from typing import ClassVar

from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.expressions import (
    add_parentheses,
    build_balanced_tree,
    build_call,
    build_cast,
    build_number,
    build_select,
    build_switch,
    rewrite_nodes,
)
from sqltree.queries.literals import (
    build_literal,
    build_string,
    cast_to_column_type,
    embed_rendered_sql,
    quote_column,
    quote_identifier,
)
from sqltree.queries.template import fill_expression

SOURCE_ALIAS = "source"
"""The table alias of the rows being scored."""

type ColumnExpressions = Mapping[str, exp.Expr]
"""Expressions by column name."""

MAX_LINEAR_LOOKUP = 16
"""A lookup with more keys than this uses binary search or an array."""

SPACES = " \u00a0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u202f\u205f\u3000"
"""The Unicode space separators (category Zs), which every dialect trims."""

DATETIME_TYPES = (DataType.DATE, DataType.TIMESTAMP, DataType.TIMESTAMP_NS, DataType.TIMESTAMP_TZ)

SINGLE_LINE = "single_line"
"""The `meta` key of a node that is rendered without line breaks."""

_MAX_INLINED_NODES = 5000
_MICROSECOND_TYPES = {DataType.TIME_NS: DataType.TIME, DataType.TIMESTAMP_NS: DataType.TIMESTAMP}

# The patterns have no backslash, whose meaning in a literal depends on the database's settings.
_NUMBER = "[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?[0-9]+)?"
_TIME = "[0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_OFFSET = "(Z|[-+][0-9]{2}(:?[0-9]{2})?)"
_TEMPORAL_PATTERNS = {
    **dict.fromkeys(DATETIME_TYPES, f"{_DATE}([T ]{_TIME})?"),
    DataType.TIMESTAMP_TZ: f"{_DATE}([T ]{_TIME}{_OFFSET}?)?",
    DataType.TIME: _TIME,
    DataType.TIME_NS: _TIME,
    DataType.TIME_TZ: _TIME + _OFFSET,
    DataType.INTERVAL: f"(-?[0-9]+ (year|month|day)s? ?)+(-?{_TIME})?|-?{_TIME}",
}


class Dialect:
    """Generates prediction SQL for one database."""

    name: ClassVar[str]
    """The name of the dialect, here and in sqlglot."""
    title: ClassVar[str]
    """The product name, for messages."""
    alternative_names: ClassVar[tuple[str, ...]] = ()
    type_names: ClassVar[Mapping[DataType, str]]
    """For each type that the database has, its comma-separated `build_type_name` values."""
    has_type_patterns: ClassVar[bool] = False
    """Whether `type_names` are regular expressions, for names that include parameters."""
    unsupported_types: ClassVar[Collection[DataType]] = ()
    """The types whose constants cannot be compared as they are in training."""
    binary_collation: ClassVar[str] = ""
    """The SQL that follows COLLATE to compare bytes, or empty if text has no other collation."""
    ignores_trailing_spaces: ClassVar[bool] = False
    """Whether `'a' = 'a '` in every collation."""
    has_nan: ClassVar[bool] = True
    """Whether floats include NaN and the infinities."""
    has_nanoseconds: ClassVar[bool] = False
    has_extended_dates: ClassVar[bool] = False
    """Whether dates include infinities and years outside 1 to 9999."""
    has_static_types: ClassVar[bool] = True
    """Whether all values of a column have the column's type."""
    has_exact_float_text: ClassVar[bool] = True
    """Whether a float cast to text always has enough digits to identify it."""
    has_boolean_text: ClassVar[bool] = True
    """Whether a boolean can be cast to text."""
    pads_decimal_text: ClassVar[bool] = True
    """Whether the text of a decimal has trailing zeros up to its scale."""
    has_scalar_steps: ClassVar[bool] = False
    """Whether the database runs the expressions of `bind_steps`."""

    # Rendering

    def to_sql(self, expression: exp.Expr, *, pretty: bool = True) -> str:
        """Return the SQL text of a query or a scalar expression, which is left unchanged."""
        rewritten = rewrite_nodes(expression.copy(), self.rewrite_node)
        if pretty:
            for node in list(rewritten.walk(prune=_is_single_line)):
                if _is_single_line(node) and node is not rewritten:
                    node.replace(embed_rendered_sql(node.sql(self.name)))
        return rewritten.sql(self.name, copy=False, pretty=pretty)

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        """Return a replacement for a node that sqlglot would mistranslate, or None to keep it."""
        return None

    # Constants

    def build_constant(self, text: str, column: Column) -> exp.Expr:
        """Return the constant of `column`'s type that a model stores as `text`."""
        self.check_temporal_constant(text, column)
        if column.kind is DataType.TIMESTAMP_TZ and not self.has_extended_dates:
            text = text.replace("+00", "+00:00")
        if column.kind in _MICROSECOND_TYPES and not self.has_nanoseconds:
            # Rounding down keeps every microsecond value on its own side of a threshold.
            text = re.sub(r"(\.\d{6})\d+", r"\1", text)
        return build_literal(text, self.get_supported_column(column))

    def build_operand(self, text: str, column: Column) -> exp.Expr:
        """Return `text` as a constant to compare with a converted value of `column`."""
        if column.kind.is_float:
            return self.build_double(float(text))
        return self.build_constant(text, column)

    def build_double(self, value: float) -> exp.Expr:
        """Return a double constant that equals `value` exactly."""
        if math.isinf(value) and not self.has_nan:
            value = math.copysign(sys.float_info.max, value)
        if math.isinf(value):
            return build_cast(build_string("Infinity" if value > 0 else "-Infinity"), "DOUBLE")
        text = repr(float(value))
        # Without an exponent the literal would be a decimal.
        return exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)

    def check_temporal_constant(self, text: str, column: Column) -> None:
        """Raise `InputError` if `text` is a date or time of `column` that the database lacks."""
        pattern = _TEMPORAL_PATTERNS.get(self.get_supported_column(column).kind)
        if pattern and not self.has_extended_dates and not re.fullmatch(pattern, text):
            raise InputError(
                f"{self.title} cannot represent the {column.kind} {text!r} of {column.name!r}. "
                "Fit without such values."
            )

    def get_supported_column(self, column: Column) -> Column:
        """Return `column` with the type that holds its values here, or raise `InputError`."""
        if column.kind in self.unsupported_types:
            raise InputError(
                f"{self.title} has no type for the {column.kind} values of {column.name!r}. "
                "Fit on that column cast to a number or to a timestamp without time zone."
            )
        if column.kind in _MICROSECOND_TYPES and not self.has_nanoseconds:
            return Column(column.name, _MICROSECOND_TYPES[column.kind])
        return column

    # Conversion of stored values

    def build_type_name(self, value: exp.Expr) -> exp.Expr:
        """Return the name of `value`'s type, as text."""
        return build_call("typeof", value)

    def build_type_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        """Return whether `value` has one of the types `kinds`, or None if it cannot."""
        names = {
            name for kind in kinds for name in self.type_names.get(kind, "").split(",") if name
        }
        if names and self.has_type_patterns:
            return self.build_regex_test(self.build_type_name(value), "|".join(sorted(names)))
        constants = [build_string(name) for name in sorted(names)]
        return exp.In(this=self.build_type_name(value), expressions=constants) if names else None

    def build_non_text_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        """Return the `build_type_test` for the `value` of a text feature."""
        return self.build_type_test(value, kinds)

    def build_inexact_text_test(self, value: exp.Expr) -> exp.Expr | None:
        """Return whether `value` is a float whose text has too few digits to identify it."""
        is_float = self.build_type_test(value.copy(), (DataType.FLOAT32, DataType.FLOAT64))
        if self.has_exact_float_text or not is_float:
            return None
        return fill_expression(
            """$is_float AND CAST($text AS DOUBLE) <> CAST($value AS DOUBLE)
            AND CAST(CAST($text AS FLOAT) AS DOUBLE) <> CAST($value AS DOUBLE)""",
            is_float=is_float,
            text=build_cast(value.copy(), "TEXT"),
            value=value,
        )

    def build_regex_test(self, text: exp.Expr, pattern: str) -> exp.Expr:
        """Return whether the regular expression `pattern` matches all of `text`."""
        return exp.RegexpLike(this=text, expression=build_string(f"^({pattern})$"))

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        """Return an expression of `column`'s type that fails with `message` and `text`."""
        # Standard SQL cannot raise an error, but a failed cast quotes its input.
        failure = build_cast(self.build_concat([build_string(message), text]), "INT")
        return cast_to_column_type(build_cast(failure, "TEXT"), self.get_supported_column(column))

    def build_nan_test(self, value: exp.Expr, kind: DataType | None) -> exp.Expr | None:
        """Return whether `value` is not NaN, or None if no value of type `kind` can be NaN.

        A `kind` of None stands for any numeric type.
        """
        if not self.has_nan or (kind and not kind.is_float):
            return None
        return fill_expression("$value <> CAST('NaN' AS DOUBLE)", value=value)

    def remove_nan(self, value: exp.Expr, kind: DataType | None) -> exp.Expr:
        """Return `value`, or NULL where it is NaN. `kind` is as for `build_nan_test`."""
        is_number = self.build_nan_test(value.copy(), kind)
        return build_case([(is_number, value.copy())]) if is_number else value

    def cast_to_double(self, value: exp.Expr) -> exp.Expr:
        """Return a number as a double."""
        return build_cast(value, "DOUBLE")

    def cast_to_boolean(self, number: exp.Expr) -> exp.Expr:
        """Return a boolean value that is true where `number` is not zero."""
        return fill_expression("($number <> 0)", number=number)

    def cast_to_binary_text(self, value: exp.Expr) -> exp.Expr:
        """Return any value as text that compares by its bytes, whatever its collation."""
        return self.apply_binary_collation(build_cast(value, "TEXT"))

    def apply_binary_collation(self, text: exp.Expr) -> exp.Expr:
        """Return `text` with the collation that compares bytes."""
        if not self.binary_collation:
            return text
        return exp.Paren(this=exp.Collate(this=text, expression=exp.var(self.binary_collation)))

    def cast_temporal(self, value: exp.Expr, stored: DataType, column: Column) -> exp.Expr:
        """Return a date or time of type `stored` in `column`'s type.

        Casts to and from a timestamp with time zone use the session's time zone.
        """
        return cast_to_column_type(value, self.get_supported_column(column))

    def format_date(self, value: exp.Expr) -> exp.Expr | None:
        """Return a date as ISO 8601 text, or None if no such SQL compiles for every type."""
        return self.cast_to_binary_text(value)

    def format_number(self, value: exp.Expr) -> exp.Expr:
        """Return a number as text without exponent or trailing zeros: 7.0 becomes `7`."""
        decimal = Column("", DataType.DECIMAL, 38, 15)
        text: exp.Expr = build_cast(cast_to_column_type(build_cast(value, "TEXT"), decimal), "TEXT")
        if self.pads_decimal_text:
            text = fill_expression("rtrim(rtrim($text, '0'), '.')", text=text)
        return self.apply_binary_collation(text)

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        """Return `text` without leading and trailing `SPACES`."""
        return exp.Trim(this=text, expression=build_string(SPACES))

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        """Return `text` with A to Z in lower case and all other characters unchanged."""
        return build_call("translate", text, *map(build_string, (ascii_uppercase, ascii_lowercase)))

    def build_parser(self, text: exp.Expr, column: Column) -> tuple[exp.Expr, exp.Expr]:
        """Return whether trimmed `text` is a value of `column`'s type, and that value.

        The text of a number must be in lower case. Dates and times must be in ISO 8601 format.
        """
        column = self.get_supported_column(column)
        number = f"{_NUMBER}|[-+]?inf(inity)?" if self.has_nan else _NUMBER
        is_valid = self.build_regex_test(text.copy(), _TEMPORAL_PATTERNS.get(column.kind, number))
        if column.kind is DataType.DATE:
            text = fill_expression("substr($text, 1, 10)", text=text)
        return is_valid, cast_to_column_type(text.copy(), column)

    # Expressions and queries

    def build_membership(self, value: exp.Expr, texts: Sequence[str], column: Column) -> exp.Expr:
        """Return whether `value` equals the `build_operand` of one of `texts`."""
        constants = [self.build_operand(text, column) for text in texts]
        if len(constants) == 1:
            return exp.EQ(this=add_parentheses(value.copy()), expression=constants[0])
        return exp.In(this=add_parentheses(value.copy()), expressions=constants)

    def build_concat(self, texts: Sequence[exp.Expr]) -> exp.Expr:
        """Return the concatenation of `texts`, which is NULL if any of them is."""
        return build_balanced_tree(exp.DPipe, texts).unnest()

    def build_greatest(self, values: Sequence[exp.Expr]) -> exp.Expr:
        """Return the maximum of two or more `values`, none of which is NULL."""
        return build_call("GREATEST", *values)

    def build_least(self, values: Sequence[exp.Expr]) -> exp.Expr:
        """Return the minimum of two or more `values`, none of which is NULL."""
        return build_call("LEAST", *values)

    def build_lookup(self, key: exp.Expr, entries: Sequence[tuple[int, exp.Expr]]) -> exp.Expr:
        """Return the value for `key` among `entries`, whose keys ascend, or else NULL.

        Unlike a join, a lookup preserves row order.
        """
        if len(entries) <= MAX_LINEAR_LOOKUP:
            return build_switch(key.copy(), entries)
        middle = len(entries) // 2
        is_lower = exp.LT(this=key.copy(), expression=build_number(entries[middle][0]))
        return build_case(
            [(is_lower, self.build_lookup(key, entries[:middle]))],
            self.build_lookup(key, entries[middle:]),
        )

    def add_projection_barrier(self, query: exp.Select) -> exp.Select:
        """Return `query` such that the optimizer does not inline its columns into each use."""
        return query

    def build_projection(
        self,
        rows: exp.Expr,
        steps: Sequence[ColumnExpressions],
        items: Sequence[exp.Expr],
        *,
        star: bool,
    ) -> exp.Select:
        """Return a query that computes `items` for each row.

        Args:
            rows: A table or query, which gets the alias `SOURCE_ALIAS`.
            steps: Intermediate columns, left out of the result. `items` and later steps refer
                to them by unqualified name.
            items: The select list.
            star: Whether the columns of `rows` precede `items`.
        """
        query = build_select([], rows, SOURCE_ALIAS)
        for step in steps:
            query.set("expressions", [exp.Star(), *build_aliases(step)])
            subquery = self.add_projection_barrier(query).subquery(SOURCE_ALIAS, copy=False)
            query = exp.Select(from_=exp.From(this=subquery))
        excluded = [quote_column(name) for step in steps for name in step]
        query.set("expressions", [exp.Star(except_=excluded), *items] if star else list(items))
        return query

    def build_lateral_projection(
        self, rows: exp.Expr, steps: Sequence[ColumnExpressions], items: Sequence[exp.Expr]
    ) -> exp.Select:
        """Return `items` with a lateral join per step, for a database without `* EXCEPT`."""
        query = build_select(items, rows, SOURCE_ALIAS)
        for index, step in enumerate(steps, 1):
            columns = self.add_projection_barrier(exp.Select(expressions=build_aliases(step)))
            alias = exp.TableAlias(this=exp.to_identifier(f"step_{index}"))
            lateral = exp.Lateral(this=exp.Subquery(this=columns), alias=alias)
            query.append("joins", exp.Join(this=lateral, kind="CROSS"))
        return query

    def build_scalar(self, steps: Sequence[ColumnExpressions], item: exp.Expr) -> exp.Expr:
        """Return `item` as one expression that includes the `steps` of `build_projection`.

        The steps are substituted into `item`, unless that makes it very long and the database
        can compute them once within an expression.
        """
        columns = {name: value for step in steps for name, value in step.items()}

        @cache
        def count_column_nodes(name: str) -> int:
            return count_nodes(columns[name])

        def count_nodes(value: exp.Expr) -> int:
            names = (each.name for each in find_references(value, columns))
            return sum(1 for _ in value.walk()) + sum(map(count_column_nodes, names))

        def substitute_columns(value: exp.Expr) -> exp.Expr:
            root = exp.Paren(this=value.copy())
            for column in find_references(root, columns):
                column.replace(add_parentheses(substitute_columns(columns[column.name])))
            return root.unnest()

        if self.has_scalar_steps and count_nodes(item) > _MAX_INLINED_NODES:
            return self.bind_steps(steps, item)
        return substitute_columns(item)

    def bind_steps(self, steps: Sequence[ColumnExpressions], item: exp.Expr) -> exp.Expr:
        """Return `item` as a correlated subquery with a CTE for each step that it depends on."""
        if not (required_steps := find_required_steps(steps, item)):
            return item
        query, ctes = exp.Select(), []
        for index, step in enumerate(required_steps, 1):
            query.set("expressions", [*([exp.Star()] if index > 1 else []), *build_aliases(step)])
            name = exp.to_identifier(f"step_{index}")
            alias = exp.TableAlias(this=name)
            ctes.append(exp.CTE(this=self.add_projection_barrier(query), alias=alias))
            query = exp.Select(from_=exp.From(this=exp.Table(this=name.copy())))
        query.set("expressions", [item])
        query.set("with_", exp.With(expressions=ctes))
        return exp.Subquery(this=query)


def _is_single_line(node: exp.Expr) -> bool:
    return bool(node.meta_get(SINGLE_LINE))


def find_references(value: exp.Expr, columns: ColumnExpressions) -> list[exp.Column]:
    """Return the unqualified references in `value` to any of `columns`."""
    return [each for each in value.find_all(exp.Column) if not each.table and each.name in columns]


def find_required_steps(
    steps: Sequence[ColumnExpressions], item: exp.Expr
) -> list[ColumnExpressions]:
    """Return copies of `steps` with only the columns that `item` depends on."""
    values, required_steps = [item], []
    for step in reversed(steps):
        if names := {each.name for value in values for each in find_references(value, step)}:
            required_steps.append({name: step[name].copy() for name in sorted(names)})
            values += required_steps[-1].values()
    return [*reversed(required_steps)]


def build_case(
    arms: Iterable[tuple[exp.Expr | None, exp.Expr]], default: exp.Expr | None = None
) -> exp.Expr:
    """Return a searched CASE of the (condition, result) pairs whose condition is not None."""
    ifs = []
    for condition, result in arms:
        if condition == exp.true():
            default = result
            break
        if condition:
            ifs.append(exp.If(this=condition, true=result))
    return exp.Case(ifs=ifs, default=default) if ifs else default or exp.Null()


def build_source_star() -> exp.Expr:
    """Return `source.*`."""
    return exp.Column(this=exp.Star(), table=exp.to_identifier(SOURCE_ALIAS))


def build_aliases(columns: ColumnExpressions) -> list[exp.Expr]:
    """Return a select list with each of `columns` under its quoted name."""
    return [exp.Alias(this=value, alias=quote_identifier(name)) for name, value in columns.items()]
