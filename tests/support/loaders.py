"""Loads an Arrow table into each engine, through the engine's own driver."""

import pyarrow as pa
import pyarrow.parquet as pq

_POSTGRES_TYPES = {
    pa.int32(): "integer",
    pa.int64(): "bigint",
    pa.float32(): "real",
    pa.float64(): "double precision",
    pa.string(): "text",
    pa.date32(): "date",
    pa.decimal128(9, 2): "numeric(9, 2)",
    pa.bool_(): "boolean",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "UTC"): "timestamptz",
}


def load_duckdb(connection, name, table):
    connection.register("arrow_rows", table)
    connection.execute(f'CREATE TABLE "{name}" AS FROM arrow_rows').fetchall()
    connection.unregister("arrow_rows")


def load_postgres(connection, name, table):
    quoted = ['"' + field.name.replace('"', '""') + '"' for field in table.schema]
    types = [_POSTGRES_TYPES[field.type] for field in table.schema]
    columns = ", ".join(map(" ".join, zip(quoted, types, strict=True)))
    connection.execute(f'CREATE TABLE "{name}" ({columns})')
    with connection.cursor().copy(f'COPY "{name}" FROM STDIN') as copy:
        for row in table.to_pylist():
            copy.write_row(list(row.values()))


def load_spark(session, name, table, directory):
    path = directory / f"{name}.parquet"
    pq.write_table(table, path)
    session.read.parquet(str(path)).repartition(2).createOrReplaceTempView(f"`{name}`")
