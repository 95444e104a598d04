"""One `Dialect` class per database. Generating SQL never needs the database's driver."""

from sqltree.errors import InputError
from sqltree.queries.dialects.base import (
    SOURCE_ALIAS,
    ColumnExpressions,
    Dialect,
    build_aliases,
    build_source_star,
)
from sqltree.queries.dialects.clickhouse import ClickHouseDialect
from sqltree.queries.dialects.duckdb import DuckDBDialect
from sqltree.queries.dialects.mysql import MySQLDialect
from sqltree.queries.dialects.postgres import PostgresDialect
from sqltree.queries.dialects.spark import SparkDialect
from sqltree.queries.dialects.sqlite import SQLiteDialect
from sqltree.queries.dialects.sqlserver import SQLServerDialect
from sqltree.queries.dialects.training import SmallTable, TrainingDialect
from sqltree.queries.dialects.warehouses import BigQueryDialect, RedshiftDialect, SnowflakeDialect

__all__ = [
    "DIALECTS",
    "SOURCE_ALIAS",
    "ColumnExpressions",
    "Dialect",
    "SmallTable",
    "TrainingDialect",
    "build_aliases",
    "build_source_star",
    "get_dialect",
    "get_training_dialect",
]

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        DuckDBDialect(),
        PostgresDialect(),
        SparkDialect(),
        SQLiteDialect(),
        MySQLDialect(),
        ClickHouseDialect(),
        SnowflakeDialect(),
        BigQueryDialect(),
        SQLServerDialect(),
        RedshiftDialect(),
    )
}


def get_dialect(name: str) -> Dialect:
    """Return the dialect with this name or alternative name.

    Args:
        name: A database name in any case, such as `"postgres"` or `"SQL Server"`.

    Raises:
        InputError: If sqltree has no dialect for the database.
    """
    key = "".join(filter(str.isalnum, str(name).lower()))
    for dialect in DIALECTS.values():
        if key == dialect.name or key in dialect.alternative_names:
            return dialect
    raise InputError(
        f"The dialect must be one of {', '.join(DIALECTS)}, not {name!r}. Another database's "
        "collation, NaN and cast rules could change predictions without an error."
    )


def get_training_dialect(name: str) -> TrainingDialect:
    """Return the dialect of a database that sqltree can train in.

    Args:
        name: A database name, as for `get_dialect`.

    Raises:
        InputError: If the dialect only supports exported SQL.
    """
    dialect = get_dialect(name)
    if not isinstance(dialect, TrainingDialect):
        names = (key for key, each in DIALECTS.items() if isinstance(each, TrainingDialect))
        raise InputError(f"The dialect must be one of {', '.join(names)}, not {name!r}.")
    return dialect
