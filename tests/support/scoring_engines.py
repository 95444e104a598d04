"""The six engines that run exported SQL, each loading Arrow tables through its own driver."""

import math
import os
import shutil
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loaders import load_duckdb, load_postgres

from benchmarks.servers import spark_session

TIME_ZONE = "Asia/Kolkata"
INSTANT = pa.timestamp("us", "UTC")


@dataclass
class ScoringEngine:
    dialect: str
    load_table: Callable[[str, pa.Table], None]
    fetch_rows: Callable[[str], list[tuple]]
    error_type: type[Exception] | tuple[type[Exception], ...]
    unusual_settings: dict[str, str]
    """Statements that change how literals or text are read, each with the one that reverts it."""
    missing_types: Collection[pa.DataType] = ()
    """The types that the engine stores as some other type."""

    @contextmanager
    def apply_unusual_settings(self):
        for statement in self.unusual_settings:
            self.fetch_rows(statement)
        try:
            yield
        finally:
            for statement in self.unusual_settings.values():
                self.fetch_rows(statement)


def _format_settings(settings):
    return {f"SET {name} = {value}": f"RESET {name}" for name, value in settings.items()}


def _quote_name(name, quote='"'):
    return quote + name.replace(quote, quote * 2) + quote


@contextmanager
def open_duckdb(request):
    settings = {
        "Calendar": "'buddhist'",
        "default_collation": "'nocase'",
        "integer_division": "true",
    }
    with duckdb.connect() as connection:
        connection.execute(f"SET TimeZone = '{TIME_ZONE}'")
        yield ScoringEngine(
            "duckdb",
            lambda name, table: load_duckdb(connection, name, table),
            lambda sql: connection.execute(sql).fetchall(),
            duckdb.Error,
            _format_settings(settings)
            | {"SET Calendar = 'buddhist'": "SET Calendar = 'gregorian'"},
        )


@contextmanager
def open_sqlite(request):
    def convert_value(value):
        return (
            str(value)
            if isinstance(value, date)
            else float(value)
            if isinstance(value, Decimal)
            else value
        )

    def load_table(name, table):
        # Without a declared type, a column keeps each value as it is given.
        columns = ", ".join(f"{_quote_name(each)} COLLATE NOCASE" for each in table.column_names)
        connection.execute(f"CREATE TABLE {name} ({columns})")
        rows = [list(map(convert_value, row.values())) for row in table.to_pylist()]
        connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    with closing(sqlite3.connect(":memory:")) as connection:
        yield ScoringEngine(
            "sqlite",
            load_table,
            lambda sql: connection.execute(sql).fetchall(),
            sqlite3.OperationalError,
            {"PRAGMA case_sensitive_like = ON": "PRAGMA case_sensitive_like = OFF"},
            (pa.bool_(), pa.float32(), pa.date32(), pa.timestamp("us"), INSTANT),
        )


@contextmanager
def open_postgres(request):
    psycopg = pytest.importorskip("psycopg")

    def fetch_rows(sql):
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []

    settings = {
        "standard_conforming_strings": "off",
        "DateStyle": "'German, DMY'",
        "IntervalStyle": "sql_standard",
        "array_nulls": "off",
    }
    with psycopg.connect(request.getfixturevalue("postgres_url"), autocommit=True) as connection:
        connection.execute(f"SET TimeZone = '{TIME_ZONE}'")
        yield ScoringEngine(
            "postgres",
            lambda name, table: load_postgres(connection, name, table),
            fetch_rows,
            psycopg.Error,
            _format_settings(settings),
        )


@contextmanager
def open_spark(request):
    errors = pytest.importorskip("pyspark.errors", reason="Spark's tests need the [spark] extra")
    if not shutil.which("java"):
        pytest.skip("Spark's tests need Java 17")
    session_settings = {
        # On tables this small, compiling would take most of the CPU time.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.session.timeZone": TIME_ZONE,
        "spark.log.level": "OFF",
    }
    settings = {
        "spark.sql.parser.escapedStringLiterals": "true",
        "spark.sql.timestampType": "TIMESTAMP_NTZ",
        "spark.sql.legacy.exponentLiteralAsDecimal.enabled": "true",
        "spark.sql.ansi.enabled": "false",
    }

    def load_table(name, table):
        # Given the schema, Spark starts no job until the table is queried.
        pq.write_table(table, path := f"{directory}/{name}.parquet")
        schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
        session.read.schema(schema).parquet(path).createOrReplaceTempView(name)

    from_arrow_schema = pytest.importorskip("pyspark.sql.pandas.types").from_arrow_schema
    with (
        tempfile.TemporaryDirectory() as directory,
        spark_session("local[1]", session_settings) as session,
    ):
        yield ScoringEngine(
            "spark",
            load_table,
            lambda sql: list(map(tuple, session.sql(sql).collect())),
            errors.PySparkException,
            _format_settings(settings),
        )


_MYSQL_TYPES = {
    pa.int32(): "INT",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.decimal128(9, 2): "DECIMAL(9, 2)",
    pa.string(): "TEXT",
    pa.bool_(): "BOOLEAN",
    pa.date32(): "DATE",
    pa.timestamp("us"): "DATETIME(6)",
}


@contextmanager
def _start_mysql():
    """Yield a connection to a new server that listens only on a private socket."""
    pymysql = pytest.importorskip("pymysql")
    program = os.environ.get("SQLTREE_TEST_MYSQLD") or shutil.which("mysqld")
    if not program:
        pytest.skip("MySQL's tests need mysqld on the PATH or in SQLTREE_TEST_MYSQLD")
    with tempfile.TemporaryDirectory(prefix="sqltree_mysql_") as directory:
        command = [program, "--no-defaults", f"--datadir={directory}/data", "--skip-log-bin"]
        command += [f"--log-error={directory}/log", "--innodb-flush-method=nosync"]
        command += ["--user=root"] if os.geteuid() == 0 else []
        subprocess.run([*command, "--initialize-insecure"], check=True)
        socket_path = Path(directory, "socket")
        command += [f"--socket={socket_path}", "--skip-networking", "--mysqlx=OFF"]
        with subprocess.Popen(command) as server:
            try:
                deadline = time.monotonic() + 120
                while not socket_path.exists():
                    assert server.poll() is None, Path(directory, "log").read_text()
                    assert time.monotonic() < deadline, "mysqld did not start within 120 seconds"
                    time.sleep(0.1)
                with pymysql.connect(unix_socket=str(socket_path), user="root") as connection:
                    yield connection
            finally:
                server.kill()


@contextmanager
def open_mysql(request):
    def fetch_rows(sql):
        cursor.execute(sql)
        return list(cursor.fetchall())

    def load_table(name, table):
        columns = (
            f"{_quote_name(each.name, '`')} {_MYSQL_TYPES[each.type]}" for each in table.schema
        )
        cursor.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
        rows = [
            [
                None if isinstance(value, float) and math.isnan(value) else value
                for value in row.values()
            ]
            for row in table.to_pylist()
        ]
        cursor.executemany(f"INSERT INTO {name} VALUES ({', '.join(['%s'] * len(rows[0]))})", rows)

    settings = {
        "SET sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,HIGH_NOT_PRECEDENCE'": "SET sql_mode = DEFAULT",
        "SET collation_connection = latin1_swedish_ci": "SET NAMES utf8mb4",
    }
    with _start_mysql() as connection, connection.cursor() as cursor:
        cursor.execute("CREATE DATABASE scoring")
        cursor.execute("USE scoring")
        missing_types = (pa.bool_(), INSTANT)
        yield ScoringEngine(
            "mysql", load_table, fetch_rows, connection.Error, settings, missing_types
        )


@contextmanager
def open_clickhouse(request):
    chdb_session = pytest.importorskip("chdb.session")

    def load_table(name, table):
        path = Path(directory, f"{name}.parquet")
        pq.write_table(table, path)
        # Every ClickHouse timestamp has a time zone, which is UTC in a Parquet file.
        conversions = {
            INSTANT: "toTimeZone({}, timezone())",
            pa.timestamp("us"): "toDateTime64(toString({}), 6)",
        }
        columns = []
        for field in table.schema:
            quoted = _quote_name(field.name.replace("\\", "\\\\"))
            columns.append(f"{conversions.get(field.type, '{}').format('f.' + quoted)} AS {quoted}")
        query = f"SELECT {', '.join(columns)} FROM file('{path}') AS f"
        session.query(f"CREATE TABLE {name} ENGINE = Memory AS {query}")

    def fetch_rows(sql):
        if not (data := session.query(sql, "ArrowStream").bytes()):
            return []
        return list(
            zip(*(each.to_pylist() for each in pa.ipc.open_stream(data).read_all()), strict=True)
        )

    settings = {
        f"SET {name} = 1": f"SET {name} = 0"
        for name in ("transform_null_in", "cast_keep_nullable", "prefer_column_name_to_alias")
    }
    with tempfile.TemporaryDirectory() as directory, chdb_session.Session() as session:
        session.query(f"SET session_timezone = '{TIME_ZONE}'")
        yield ScoringEngine("clickhouse", load_table, fetch_rows, RuntimeError, settings)


ENGINE_OPENERS = {
    "duckdb": open_duckdb,
    "sqlite": open_sqlite,
    "postgres": open_postgres,
    "mysql": open_mysql,
    "clickhouse": open_clickhouse,
    "spark": open_spark,
}
