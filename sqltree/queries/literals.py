"""The only module that turns users' names, values and SQL into syntax nodes."""

import re
from collections.abc import Iterable

from sqlglot import exp
from sqlglot.generator import Generator

from sqltree.model.schema import Column, DataType
from sqltree.queries.expressions import build_cast, build_number

_SQLGLOT_TYPES = {
    DataType.BOOLEAN: "BOOLEAN",
    DataType.DECIMAL: "DECIMAL",
    DataType.FLOAT32: "FLOAT",
    DataType.FLOAT64: "DOUBLE",
    DataType.DATE: "DATE",
    DataType.TIME: "TIME",
    DataType.TIME_NS: "TIME_NS",
    DataType.TIME_TZ: "TIMETZ",
    DataType.TIMESTAMP: "TIMESTAMPNTZ",
    DataType.TIMESTAMP_NS: "TIMESTAMP_NS",
    DataType.TIMESTAMP_TZ: "TIMESTAMPTZ",
    DataType.INTERVAL: "INTERVAL",
}

# PostgreSQL truncates an identifier to 63 bytes. The remainder is left for a numeric suffix.
_MAX_NAME_BYTES = 56


def quote_identifier(name: str) -> exp.Identifier:
    """Return `name` as a quoted identifier."""
    return exp.Identifier(this=name, quoted=True)


def quote_column(name: str, table: str | None = None) -> exp.Column:
    """Return the user's column `name`, optionally qualified by our own alias `table`."""
    qualifier = exp.Identifier(this=table, quoted=False) if table else None
    return exp.Column(this=quote_identifier(name), table=qualifier)


def quote_table(*parts: str) -> exp.Table:
    """Return the table whose name has the `parts` `[[catalog,] schema,] name`."""
    keys = ("this", "db", "catalog")
    return exp.Table(
        **{key: quote_identifier(part) for key, part in zip(keys, parts[::-1], strict=False)}
    )


def build_string(value: str) -> exp.Expr:
    """Return a text constant equal to `value`."""
    if "\0" not in value:
        return exp.Literal.string(value)
    # Parsers end a statement at a NUL character.
    return exp.Anonymous(this="concat", expressions=split_special_characters(value, "\0"))


def split_special_characters(value: str, pattern: str | re.Pattern[str]) -> list[exp.Expr]:
    """Return the parts of `value`, with each character that `pattern` matches as a CHR call."""
    parts: list[exp.Expr] = []
    start = 0
    for match in re.finditer(pattern, value):
        parts.append(exp.Literal.string(value[start : match.start()]))
        parts.append(exp.Chr(expressions=[build_number(ord(match[0]))]))
        start = match.end()
    return [*parts, exp.Literal.string(value[start:])]


def build_literal(text: str, column: Column) -> exp.Expr:
    """Return the constant of `column`'s type that a model stores as `text`. A UUID stays text."""
    if column.kind is DataType.INTEGER:
        return build_number(int(text))
    if column.kind is DataType.BOOLEAN:
        return exp.Boolean(this=text == "true")
    return cast_to_column_type(build_string(text), column)


def cast_to_column_type(value: exp.Expr, column: Column) -> exp.Expr:
    """Return `value` cast to `column`'s type. For text, UUID and integer it is unchanged."""
    if column.kind not in _SQLGLOT_TYPES:
        return value
    cast = build_cast(value, _SQLGLOT_TYPES[column.kind])
    if column.kind is DataType.DECIMAL and column.precision:
        sizes = (column.precision, column.scale)
        cast.to.set("expressions", [exp.DataTypeParam(this=build_number(size)) for size in sizes])
    return cast


def build_type(name: str) -> exp.DataType:
    """Return a type that is rendered as our own text `name`, without sqlglot's translation."""
    return exp.DataType(this=exp.DType.USERDEFINED, kind=name)


def embed_sql(text: str) -> exp.Expr:
    """Return the user's SQL `text` as an unparsed node, which the caller must parenthesize."""
    # The line break ends a trailing comment.
    return embed_rendered_sql(f"{text}\n")


def embed_rendered_sql(text: str) -> exp.Expr:
    """Return a node that renders as `text`, which pretty printing does not indent."""
    return exp.Var(this=text.replace("\n", Generator.SENTINEL_LINE_BREAK))


class NameAllocator:
    """Allocates column names that are unique when case is ignored.

    Args:
        taken: The names that are already in use.
    """

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {name.casefold() for name in taken}

    def claim(self, requested: str) -> str:
        """Reserve and return `requested`, or else `requested_1`, `requested_2` and so on."""
        sanitized = requested.replace("\0", "").replace("${", "$_{")
        name = prefix = sanitized.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        suffix = 0
        while name.casefold() in self._taken:
            suffix += 1
            name = f"{prefix}_{suffix}"
        self._taken.add(name.casefold())
        return name
