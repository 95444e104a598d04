"""The Snowflake export agrees with `predict` on the third-party emulator fakesnow.

fakesnow pins another sqlglot, so pytest collects this file only when it is named, in an
environment of its own. docs/dialects.md gives the command.
"""

import re

import fakesnow
import numpy as np
import pytest
import snowflake.connector
from awkward import LABELS, TARGETS, build_awkward_estimator, build_awkward_table

from sqltree.model.schema import DataType

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

# The emulator's TYPEOF does not return Snowflake's names, so every value is parsed from its text.
# The wide integers in `value` have no such fallback.
TABLE = build_awkward_table(80).drop_columns([*(name for name in TARGETS if name != "id"), "value"])


@pytest.fixture(scope="module")
def run_snowflake():
    types = {"double": "DOUBLE", "float": "FLOAT", "string": "VARCHAR", "bool": "BOOLEAN"}
    types |= {"date32[day]": "DATE", "decimal128(9, 2)": "NUMBER(9, 2)", "int32": "INT"}
    types |= {"int64": "INT", "timestamp[us, tz=UTC]": "TIMESTAMP_TZ"}
    # A lower-case name is stored as a CREATE TABLE without quotes stores it.
    names = (name.upper() if re.fullmatch("[a-z]+", name) else name for name in TABLE.column_names)
    columns = ", ".join(
        f'"{name.replace('"', '""')}" {types[str(column.type)]}'
        for name, column in zip(names, TABLE.columns, strict=True)
    )
    with fakesnow.patch(), snowflake.connector.connect(database="d", schema="s") as connection:
        connection.cursor().execute(f"CREATE TABLE t ({columns})")
        placeholders = ", ".join(["%s"] * TABLE.num_columns)
        for row in TABLE.to_pylist():
            values = [repr(each) if isinstance(each, float) else each for each in row.values()]
            connection.cursor().execute(f"INSERT INTO t VALUES ({placeholders})", values)
        yield (
            lambda model: (
                connection.cursor().execute(model.to_sql("t", dialect="snowflake")).fetchall()
            )
        )


@pytest.mark.parametrize("structure", ["tree", "grouped", "forest", "boosting"])
def test_no_row_differs_from_predict(run_snowflake, structure):
    estimator = build_awkward_estimator(TABLE, structure, DataType.TEXT, LABELS)
    rows = sorted(run_snowflake(estimator), key=lambda row: row[0])
    assert [row[TABLE.num_columns] for row in rows] == list(estimator.predict(TABLE))
    np.testing.assert_allclose(
        [row[-3:] for row in rows], estimator.predict_proba(TABLE), rtol=1e-12
    )
