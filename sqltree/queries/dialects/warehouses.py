"""The Snowflake, BigQuery and Redshift dialects, which no test runs on the real service."""

import re
from collections.abc import Iterable
from typing import ClassVar

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.dialects.base import SPACES, Dialect
from sqltree.queries.expressions import build_call, build_cast, build_number
from sqltree.queries.literals import build_string, build_type, split_special_characters
from sqltree.queries.template import fill_expression


class SnowflakeDialect(Dialect):
    """Snowflake."""

    name = "snowflake"
    title = "Snowflake"
    has_nanoseconds = True
    has_exact_float_text = False
    unsupported_types = (DataType.TIME_TZ, DataType.INTERVAL)
    type_names: ClassVar = {
        DataType.INTEGER: "INTEGER",
        DataType.FLOAT64: "DOUBLE",
        DataType.DECIMAL: "DECIMAL",
        DataType.BOOLEAN: "BOOLEAN",
        DataType.DATE: "DATE",
        DataType.TIME: "TIME",
        DataType.TIMESTAMP: "TIMESTAMP_NTZ",
        DataType.TIMESTAMP_TZ: "TIMESTAMP_LTZ,TIMESTAMP_TZ",
    }

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.Identifier(quoted=True) if re.fullmatch(r"[a-z_][a-z0-9_$]*", node.name):
                # Snowflake stores an unquoted name in upper case. The quotes protect keywords.
                return exp.Identifier(this=node.name.upper(), quoted=True)
            case exp.DataType(this=exp.DType.TIMESTAMP_NS):
                return exp.DataType(this=exp.DType.TIMESTAMPNTZ)
            case exp.DataType(this=exp.DType.TIME_NS):
                return exp.DataType(this=exp.DType.TIME)
        return None

    def build_double(self, value: float) -> exp.Expr:
        # Even a literal with an exponent can be a NUMBER.
        return build_number(float(value))

    def build_type_name(self, value: exp.Expr) -> exp.Expr:
        return build_call("TYPEOF", build_cast(value, "VARIANT"))

    def apply_binary_collation(self, text: exp.Expr) -> exp.Expr:
        return build_call("COLLATE", text, build_string(""))

    def format_date(self, value: exp.Expr) -> exp.Expr | None:
        # The text of a date depends on DATE_OUTPUT_FORMAT.
        return None


class BigQueryDialect(Dialect):
    """BigQuery's GoogleSQL."""

    name = "bigquery"
    title = "BigQuery"
    alternative_names = ("googlesql",)
    pads_decimal_text = False
    unsupported_types = (DataType.TIME_TZ, DataType.INTERVAL)
    type_names: ClassVar = {
        DataType.INTEGER: "INT64",
        DataType.FLOAT64: "FLOAT64",
        DataType.DECIMAL: "NUMERIC,BIGNUMERIC",
        DataType.BOOLEAN: "BOOL",
        DataType.DATE: "DATE",
        DataType.TIME: "TIME",
        DataType.TIMESTAMP: "DATETIME",
        DataType.TIMESTAMP_TZ: "TIMESTAMP",
    }

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.DataType(this=exp.DType.DECIMAL):
                # A cast takes no precision, and NUMERIC has only 9 decimal places.
                return exp.DataType(this=exp.DType.BIGDECIMAL)
            case exp.Alias() if node.alias.startswith("probability_"):
                name = re.sub(r'[!"$()*,./;?@\[\\\]^`{}~]', "_", node.alias)
                node.args["alias"].set("this", name)
        return None

    def build_error(self, message: str, text: exp.Expr, column: Column) -> exp.Expr:
        return build_call("ERROR", self.build_concat([build_string(message), text]))

    def build_nan_test(self, value: exp.Expr, kind: DataType | None) -> exp.Expr | None:
        return None if kind and not kind.is_float else exp.Not(this=exp.IsNan(this=value))

    def apply_binary_collation(self, text: exp.Expr) -> exp.Expr:
        return build_call("COLLATE", text, build_string(""))


class RedshiftDialect(Dialect):
    """Amazon Redshift, whose queries cannot ask for the name of a column's type."""

    name = "redshift"
    title = "Redshift"
    has_exact_float_text = False
    has_boolean_text = False
    ignores_trailing_spaces = True
    unsupported_types = (DataType.TIME_TZ, DataType.INTERVAL)
    type_names: ClassVar = {}

    def rewrite_node(self, node: exp.Expr) -> exp.Expr | None:
        match node:
            case exp.Literal(is_string=True) if re.search(_ESCAPED_CHARACTERS, node.name):
                parts = split_special_characters(node.name, _ESCAPED_CHARACTERS)
                return exp.Paren(this=self.build_concat(parts))
            case exp.DataType(this=exp.DType.TIMESTAMPNTZ):
                return build_type("TIMESTAMP")
        return None

    def build_double(self, value: float) -> exp.Expr:
        return build_number(float(value))

    def build_type_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        kinds = set(kinds)
        floats = kinds & {DataType.FLOAT32, DataType.FLOAT64}
        if len(floats) != 1:
            # Every type takes the direct cast, which fails for a value that it cannot read.
            return exp.true()
        # The CASE has the column's type, and 0.1 loses digits only if that is REAL.
        rounded = fill_expression("CASE WHEN 1 = 0 THEN $value ELSE 0.1 END", value=value)
        operator = exp.NEQ if DataType.FLOAT32 in floats else exp.EQ
        return operator(this=self.cast_to_double(rounded), expression=self.build_double(0.1))

    def build_non_text_test(self, value: exp.Expr, kinds: Iterable[DataType]) -> exp.Expr | None:
        # Booleans cannot be cast to text, nor dates to SUPER, so such columns fail to compile.
        if DataType.INTEGER not in kinds:
            return None
        json_type = build_call("JSON_TYPEOF", build_cast(value, "SUPER"))
        return exp.EQ(this=json_type, expression=build_string("number"))

    def apply_binary_collation(self, text: exp.Expr) -> exp.Expr:
        return build_call("COLLATE", text, build_string("case_sensitive"))

    def format_date(self, value: exp.Expr) -> exp.Expr | None:
        return None

    def trim_spaces(self, text: exp.Expr) -> exp.Expr:
        return build_call("BTRIM", text, build_string(SPACES))


_ESCAPED_CHARACTERS = r"[\x00-\x1f'\\]"
