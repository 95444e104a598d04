"""The dialects whose real engines are not available: their rules, and their SQL on stand-ins."""

import duckdb
import pyarrow as pa
import pytest
import sqlglot
from awkward import (
    LABELS,
    TARGETS,
    build_awkward_estimator,
    build_awkward_table,
    build_identifying_estimator,
)
from loaders import load_postgres
from random_models import wrap_model
from sqlglot import exp

from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import Model, Node, RangeSplit, Tree

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

WAREHOUSES = ["snowflake", "bigquery", "tsql", "redshift"]
TABLE = build_awkward_table(80).drop_columns([name for name in TARGETS if name != "id"])


def export_text_model(categories, dialect, name="x"):
    estimator = build_identifying_estimator(Column(name, DataType.TEXT), categories)
    return estimator.to_sql("t", dialect=dialect)


@pytest.mark.parametrize(
    ("alternative", "name"),
    [
        ("sqlserver", "tsql"),
        ("SQL Server", "tsql"),
        ("mssql", "tsql"),
        ("databricks", "spark"),
        ("PostgreSQL", "postgres"),
    ],
)
def test_the_usual_names_are_accepted(alternative, name):
    assert export_text_model(["a"], alternative) == export_text_model(["a"], name)


@pytest.mark.parametrize("dialect", ["oracle", "trino", "mariadb", "postgress"])
def test_an_unchecked_dialect_is_refused_with_the_reason(dialect):
    with pytest.raises(InputError, match=r"must be one of duckdb, .* without an error"):
        export_text_model(["a"], dialect)


@pytest.mark.parametrize("dialect", ["tsql", "redshift"])
def test_categories_that_differ_in_padding_are_refused(dialect):
    with pytest.raises(InputError, match="ignores trailing spaces"):
        export_text_model(["a", "a "], dialect)


@pytest.mark.parametrize("dialect", [*WAREHOUSES, "mysql", "clickhouse", "sqlite"])
@pytest.mark.parametrize(
    ("kind", "constant"), [(DataType.DATE, "infinity"), (DataType.INTERVAL, "1 month")]
)
def test_a_constant_that_the_database_lacks_is_refused(dialect, kind, constant):
    with pytest.raises(InputError, match="of 'x'"):
        build_identifying_estimator(Column("x", kind), [constant]).to_sql("t", dialect=dialect)


@pytest.mark.parametrize(("name", "expected"), [("order", "ORDER"), ("Net Pay", "Net Pay")])
def test_snowflake_resolves_a_lower_case_name_as_an_unquoted_one(name, expected):
    query = sqlglot.parse_one(export_text_model(["a"], "snowflake", name), dialect="snowflake")
    assert {column.name for column in query.find_all(exp.Column) if column.table} == {expected}
    assert query.find(exp.Table).name == "T"


@pytest.mark.parametrize("dialect", WAREHOUSES)
@pytest.mark.parametrize("structure", ["tree", "grouped", "boosting"])
def test_the_export_parses_and_pins_the_collation_of_text(dialect, structure):
    estimator = build_awkward_estimator(TABLE, structure, DataType.BOOLEAN, ("false", "true"))
    query = sqlglot.parse_one(estimator.to_sql("t", dialect=dialect), dialect=dialect)
    [text_value] = (each for each in query.find_all(exp.Alias) if each.alias == "sqltree:Shop")
    assert text_value.this.unnest().key == "collate" or text_value.this.name.upper() == "COLLATE"


def test_sql_server_writes_a_boolean_prediction_as_a_bit():
    estimator = build_awkward_estimator(TABLE, "forest", DataType.BOOLEAN, ("false", "true"))
    query = sqlglot.parse_one(estimator.to_sql("t", dialect="tsql", keep="id"), dialect="tsql")
    prediction = query.expressions[1].this
    results = [prediction.args["ifs"][0].args["true"], prediction.args["default"]]
    assert [each.sql("tsql") for each in results] == ["CAST(1 AS BIT)", "CAST(0 AS BIT)"]


def measure_case_depth(node):
    return max(map(measure_case_depth, node.iter_expressions()), default=0) + isinstance(
        node, exp.Case
    )


def test_sql_server_nests_at_most_ten_cases_and_routes_rows_alike():
    nodes = []

    def add_subtree(low, high):
        node_id = len(nodes)
        nodes.append(Node(1.0, (), (float(low),), None))
        if high > low:
            middle = (low + high) // 2
            children = (add_subtree(low, middle), add_subtree(middle + 1, high))
            split = RangeSplit(0, (str(middle),), middle % 2)
            nodes[node_id] = Node(1.0, (), (0.0,), None, split=split, children=children)
        return node_id

    add_subtree(0, 2**11 - 1)
    features = (Feature(Column("x", DataType.INTEGER), False),)
    metadata = Metadata("SLIQRegressor", Column("y", DataType.FLOAT64), (), features, ("x",))
    estimator = wrap_model(Model.from_tree(Tree(metadata, tuple(nodes))))
    query = sqlglot.parse_one(estimator.to_sql("t", dialect="tsql"), dialect="tsql")
    assert measure_case_depth(query) == 10
    [leaf] = (each.this for each in query.find_all(exp.Alias) if each.alias == "sqltree:node")
    table = pa.table({"x": [*range(2**11), None]})
    with duckdb.connect() as connection:
        connection.register("t", table)
        leaves = connection.execute(
            f'SELECT {leaf.sql("duckdb")} FROM t AS t("sqltree:x")'
        ).fetchall()
    assert [row[0] for row in leaves] == list(estimator.apply(table))


# Redshift descends from PostgreSQL. These are the parts of its SQL that PostgreSQL lacks.
_REDSHIFT_FUNCTIONS = """
CREATE TYPE super AS (json_type text);
CREATE FUNCTION to_super(text) RETURNS super RETURN ROW('string')::super;
CREATE CAST (text AS super) WITH FUNCTION to_super(text);
CREATE FUNCTION json_typeof(super) RETURNS text RETURN $1.json_type;
"""


def translate_to_postgres(sql):
    query = sqlglot.parse_one(sql, "redshift")
    for collate in query.find_all(exp.Collate):
        collate.set("expression", exp.to_identifier("C", quoted=True))
    for data_type in list(query.find_all(exp.DataType)):
        if data_type.is_type("varchar"):
            data_type.replace(exp.DataType.build("TEXT"))
    return query.sql("postgres")


def test_redshift_sql_agrees_with_predict_on_postgres(postgres_url):
    psycopg = pytest.importorskip("psycopg")
    with psycopg.connect(postgres_url) as connection:
        connection.execute(_REDSHIFT_FUNCTIONS)
        load_postgres(connection, "t", TABLE)
        for structure in ("tree", "grouped", "forest", "boosting"):
            estimator = build_awkward_estimator(TABLE, structure, DataType.TEXT, LABELS)
            query = estimator.to_sql("t", dialect="redshift", keep="id")
            rows = connection.execute(translate_to_postgres(query))
            assert [row[1] for row in sorted(rows)] == list(estimator.predict(TABLE))


_BIGQUERY_TYPE_NAMES = """CREATE MACRO bigquery_typeof(value) AS CASE typeof(value)
    WHEN 'INTEGER' THEN 'INT64' WHEN 'BIGINT' THEN 'INT64' WHEN 'BOOLEAN' THEN 'BOOL'
    WHEN 'FLOAT' THEN 'FLOAT64' WHEN 'DOUBLE' THEN 'FLOAT64' WHEN 'DECIMAL(9,2)' THEN 'NUMERIC'
    WHEN 'DATE' THEN 'DATE' WHEN 'TIMESTAMP WITH TIME ZONE' THEN 'TIMESTAMP' ELSE 'STRING' END"""


def translate_to_duckdb(sql):
    query = sqlglot.parse_one(sql, "bigquery")
    for collate in query.find_all(exp.Collate):
        collate.set("expression", exp.to_identifier("C"))
    for call in list(query.find_all(exp.Typeof)):
        call.replace(exp.Anonymous(this="bigquery_typeof", expressions=[call.this]))
    return query.sql("duckdb")


@pytest.mark.parametrize("structure", ["tree", "grouped", "forest", "boosting"])
def test_bigquery_sql_agrees_with_predict_on_duckdb(structure):
    # BigQuery allows none of these characters in a column name.
    table = TABLE.rename_columns({"a.b": "a b", 'x"y`z': "x-y"})
    estimator = build_awkward_estimator(table, structure, DataType.TEXT, LABELS)
    with duckdb.connect() as connection:
        connection.register("t", table).execute(_BIGQUERY_TYPE_NAMES)
        query = translate_to_duckdb(estimator.to_sql("t", dialect="bigquery"))
        rows = connection.execute(query).fetchall()
    assert [row[table.num_columns] for row in rows] == list(estimator.predict(table))
