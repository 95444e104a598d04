"""Selects the engine for a server. Its driver is optional, and is imported only on use."""

import re
from importlib.util import find_spec
from typing import Any

from sqltree.engines.base import Engine
from sqltree.errors import InputError
lazy from sqltree.engines.postgres import PostgresEngine
lazy from sqltree.engines.spark import SparkEngine

_POSTGRES_SCHEME = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?:(?P<slashes>/*)", re.IGNORECASE)
_POSTGRES_KEYWORD = re.compile(r"(?:^|\s)(?:dbname|password)\s*=")
_SPARK_SCHEME = "spark:"


def is_server_address(where: object) -> bool:
    """Return whether a value is a URL or a connection string, and not a path.

    Args:
        where: Any value.
    """
    return isinstance(where, str) and bool(
        "://" in where
        or where.startswith(_SPARK_SCHEME)
        or _POSTGRES_SCHEME.match(where)
        or _POSTGRES_KEYWORD.search(where)
    )


def open_server_engine(where: Any) -> Engine:
    """Return the engine for a server.

    Args:
        where: An address, a psycopg connection or a SparkSession.
    """
    if isinstance(where, str):
        return _open_address(where)
    # Classes are compared by name, so that one driver's object does not import the other driver.
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(where).__mro__}
    if ("psycopg", "Connection") in classes:
        return PostgresEngine(where, owned=False)
    if ("pyspark", "SparkSession") in classes:
        return SparkEngine(where, owned=False)
    raise InputError(
        f"Cannot connect to a {type(where).__name__}. Give a path, a URL, a DuckDB connection, "
        "a psycopg 3 connection or a SparkSession."
    )


def _open_address(address: str) -> Engine:
    if address.startswith(_SPARK_SCHEME):
        _require_driver("pyspark", extra="spark")
        is_master = address.startswith("spark://")
        return SparkEngine.open(address if is_master else address.removeprefix(_SPARK_SCHEME))
    scheme = _POSTGRES_SCHEME.match(address)
    if scheme and len(scheme["slashes"]) >= 2:
        # libpq does not accept the driver name of an SQLAlchemy URL.
        address = f"postgresql:{address[scheme.start('slashes') :]}"
    elif scheme or "://" in address:
        raise InputError("A server's address must begin with postgresql:// or spark:.")
    _require_driver("psycopg", extra="postgres")
    return PostgresEngine.open(address)


def _require_driver(driver: str, extra: str) -> None:
    if not find_spec(driver):
        raise InputError(f"This database needs {driver}. Install sqltree with its [{extra}] extra.")
