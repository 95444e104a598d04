"""The MySQL dialect."""

import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import ColumnExpressions, Dialect, build_source_star
from sqltree.queries.expressions import build_call, build_cast
from sqltree.queries.literals import (
    build_string,
    build_type,
    cast_to_column_type,
    split_special_characters,
)
from sqltree.queries.template import fill_expression

# Escape sequences depend on NO_BACKSLASH_ESCAPES.
_ESCAPED_CHARACTERS = re.compile(r"[\x00-\x1f\\]")


class MySQLDialect(Dialect):
    """MySQL 8.0.17 and later. MariaDB has neither its lateral joins nor its collations."""

    name = "mysql"
    title = "MySQL"
    # Unlike utf8mb4_bin, this collation does not ignore trailing spaces.
    binary_collation = "utf8mb4_0900_bin"
    has_nan = False
    has_exact_float_text = False
    has_scalar_steps = True
    unsupported_types = (DataType.TIME_TZ, DataType.TIMESTAMP_TZ, DataType.INTERVAL)
    type_names: ClassVar = {
        DataType.INTEGER: "INTEGER,UNSIGNED INTEGER",
        DataType.FLOAT32: "DOUBLE",
        DataType.FLOAT64: "DOUBLE",
        DataType.DECIMAL: "DECIMAL",
        DataType.BOOLEAN: "BOOLEAN,BIT",
        DataType.DATE: "DATE",
        DataType.TIME: "TIME",
        DataType.TIMESTAMP: "DATETIME",
    }

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.DataType(this=exp.DType.TIMESTAMPNTZ):
                return build_type("DATETIME(6)")
            case exp.DataType(this=exp.DType.TIME):
                return build_type("TIME(6)")
            case exp.DataType(this=exp.DType.TEXT):
                return build_type("CHAR CHARACTER SET utf8mb4")
            case exp.Not() if not isinstance(node.this, exp.Paren):
                # HIGH_NOT_PRECEDENCE would apply NOT to the left operand alone.
                node.set("this", exp.Paren(this=node.this))
            case exp.Literal(is_string=True) if _ESCAPED_CHARACTERS.search(node.name):
                parts = split_special_characters(node.name, _ESCAPED_CHARACTERS)
                text = build_call("CONCAT", *(self.rewrite_node(part) or part for part in parts))
                return self.apply_binary_collation(_cast_to_utf8(text))
            case exp.Chr():
                node.set("charset", exp.var("utf8mb4"))
            case exp.Literal(is_string=True) if not node.name.isascii():
                # The introducer makes the literal independent of the connection's character set.
                text = exp.Introducer(this="_utf8mb4", expression=node.copy())
                return self.apply_binary_collation(text)
        return None

    def build_type_name(self, value: exp.Expr) -> exp.Expr:
        element = build_call("JSON_EXTRACT", build_call("JSON_ARRAY", value), build_string("$[0]"))
        return build_call("JSON_TYPE", element)

    def build_type_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        kinds = list(kinds)
        is_listed = super().build_type_test(value.copy(), kinds)
        if is_listed and DataType.FLOAT64 in kinds and DataType.FLOAT32 not in kinds:
            # Both float types have one name, but only a FLOAT can differ from its own text.
            parsed = self.cast_to_double(build_cast(value.copy(), "TEXT"))
            return fill_expression(
                "CASE WHEN $is_listed THEN $parsed = $value END",
                is_listed=is_listed,
                parsed=parsed,
                value=value,
            )
        return is_listed

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        # A failed cast is only a warning. This function fails, and its error quotes the argument.
        failure = build_call("UUID_TO_BIN", self.build_concat([build_string(message), text]))
        return cast_to_column_type(self.cast_to_binary_text(failure), column)

    def build_concat(self, texts: Sequence[exp.Expr]) -> exp.Expr:
        return build_call("CONCAT", *texts)

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        # `$` would also match before a final line feed.
        pattern = "(?s)^[[:Zs:]]+|[[:Zs:]]+(?!.)"
        return build_call("REGEXP_REPLACE", text, build_string(pattern), build_string(""))

    def lower_ascii(self, text: exp.Expr) -> exp.Expr:
        # Read as ASCII, the bytes of other characters have no case.
        as_ascii = _reinterpret_bytes(text, "ascii")
        return self.apply_binary_collation(_reinterpret_bytes(exp.Lower(this=as_ascii), "utf8mb4"))

    def add_projection_barrier(self, query: exp.Select) -> exp.Select:
        return query.limit(2**63 - 1, copy=False)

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


def _cast_to_utf8(text: exp.Expr) -> exp.Expr:
    return exp.Cast(this=text, to=build_type("CHAR CHARACTER SET utf8mb4"))


def _reinterpret_bytes(text: exp.Expr, character_set: str) -> exp.Expr:
    binary = exp.Cast(this=text, to=build_type("BINARY"))
    return exp.Cast(this=binary, to=build_type(f"CHAR CHARACTER SET {character_set}"))
