"""On six real engines, exported SQL agrees with `predict` or fails."""

import math
import os
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from awkward import (
    LABELS,
    TARGETS,
    build_awkward_estimator,
    build_awkward_table,
    build_identifying_estimator,
)
from loaders import load_duckdb
from random_models import COLUMN_NAMES, build_random_estimator, draw_rows
from scoring_engines import ENGINE_OPENERS, INSTANT, TIME_ZONE

import sqltree
from sqltree.errors import InputError, SqlTreeError
from sqltree.model.schema import Column, DataType

pytestmark = [
    pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
]

_TIMESTAMPS = [
    datetime(2024, 1, 1),
    datetime(2024, 1, 1, 20, 0, 0, 500000),
    datetime(2024, 3, 1, 9),
]
_WORDS = ["female", "FEMALE", " fEmale\u00a0", "a", "A", "a\u3000", "a\t", "O'B", "x\\y", "other"]
_UNICODE_WORDS = [
    "Zürich",
    "Zu\u0308rich",
    "ZÜRICH",
    "Zurich",
    "İstanbul",
    "ISTANBUL",
    "\U0001f600",
]
STORED_VALUES = {
    "integer": pa.array([0, 1, 2, 3, -7, 1234, 98765], pa.int64()),
    "wide_integer": pa.array([2**53, 2**53 + 1, 2**53 + 2], pa.int64()),
    "float64": pa.array([0.0, 0.1, 0.7, 1.0, 2.0, 2.5, 1234.0, 250.1, math.nan], pa.float64()),
    "float32": pa.array([0.0, 0.1, 0.7, 1.0, 2.0, 2.5, 1234.0, 250.1, math.nan], pa.float32()),
    "decimal": pa.array(
        map(Decimal, ["0", "0.1", "0.7", "1", "2.5", "1234", "250.1"]), pa.decimal128(9, 2)
    ),
    "boolean": pa.array([True, False]),
    "date": pa.array([date(2023, 12, 31), date(2024, 1, 1), date(2024, 1, 2), date(2024, 3, 1)]),
    "timestamp": pa.array(_TIMESTAMPS, pa.timestamp("us")),
    "instant": pa.array([each.replace(tzinfo=UTC) for each in _TIMESTAMPS], INSTANT),
    "number_text": pa.array(["0", "1", " 2 ", "2.5", "0.1", ".7", "-7", "1E3", "01234", "1234"]),
    "boolean_text": pa.array(["true", "FALSE", "Yes", "no", "1", "0"]),
    "date_text": pa.array(
        ["2024-01-01", "2024-01-01T20:00:00.500", "2024-03-01 09:00", "2025-01-01"]
    ),
    "missing_text": pa.array(["", " ", "NA", "n/a", "?", "NaN", "NULL", "\\N"]),
    "word": pa.array([*_WORDS, *_UNICODE_WORDS]),
    "number_prefix": pa.array(["12abc"]),
    "local_date_text": pa.array(["03/04/2024"]),
}
_NUMBERS = ("integer", "wide_integer", "float64", "float32", "decimal", "number_text")
_DATES = ("date", "timestamp", "instant", "date_text")
_TEXTS = tuple(name for name, values in STORED_VALUES.items() if values.type == pa.string())
# For each trained feature: its type, its constants, and the stored values that must convert.
TRAINED_FEATURES = {
    "integer": (DataType.INTEGER, ["-7", "0", "2", "1234"], _NUMBERS),
    "wide_integer": (DataType.INTEGER, ["2", str(2**53), str(2**53 + 1)], _NUMBERS[:2]),
    "float64": (DataType.FLOAT64, ["0.0", "0.1", "0.7", "2.0", "250.1"], _NUMBERS),
    "float32": (DataType.FLOAT32, ["0.0", "0.1", "0.7", "2.0", "250.1"], _NUMBERS),
    "decimal": (DataType.DECIMAL, ["0.00", "0.10", "0.70", "2.00", "250.10"], _NUMBERS),
    "boolean": (DataType.BOOLEAN, ["false", "true"], (*_NUMBERS, "boolean", "boolean_text")),
    "date": (DataType.DATE, ["2023-12-31", "2024-01-01", "2024-03-01"], _DATES),
    "timestamp": (DataType.TIMESTAMP, ["2024-01-01 00:00:00", "2024-01-01 20:00:00.5"], _DATES),
    "instant": (
        DataType.TIMESTAMP_TZ,
        ["2023-12-31 18:30:00+00", "2024-01-01 20:00:00.5+00"],
        _DATES,
    ),
    "word": (
        DataType.TEXT,
        ["female", "a", "A", "O'B", "x\\y", "Zürich", "istanbul", "\U0001f600"],
        _TEXTS,
    ),
    "yes_no": (DataType.TEXT, ["No", "Yes"], (*_TEXTS, "boolean", "integer")),
    "code": (DataType.TEXT, ["01234", "98765", "2.50", "250.10", "-7", "1"], (*_TEXTS, *_NUMBERS)),
    "ambiguous_code": (DataType.TEXT, ["01234", "1234"], _TEXTS),
    "date_category": (DataType.TEXT, ["2024-01-01", "2024-03-01"], (*_TEXTS, "date")),
    "level": (DataType.INTEGER, ["0", "1"], (*_TEXTS, "integer")),
}


@pytest.fixture(scope="module", params=ENGINE_OPENERS)
def engine(request):
    with ENGINE_OPENERS[request.param](request) as engine:
        for name, values in STORED_VALUES.items():
            if values.type not in engine.missing_types:
                engine.load_table(f"stored_{name}", build_stored_table(name))
        table = build_feature_table(INSTANT not in engine.missing_types)
        engine.load_table("features", table)
        yield engine


def build_stored_table(name):
    values = pa.concat_arrays([STORED_VALUES[name], pa.nulls(1, STORED_VALUES[name].type)])
    return pa.table({"id": range(len(values)), "x": values})


@cache
def build_trained_estimator(name):
    kind, constants, _ = TRAINED_FEATURES[name]
    sizes = (9, 2) if kind is DataType.DECIMAL else ()
    levels = ("1234", "FEMALE", "O'B") if name == "level" else ()
    return build_identifying_estimator(Column("x", kind, *sizes, levels=levels), constants)


@cache
def open_reference_database():
    connection = duckdb.connect()
    connection.execute(f"SET TimeZone = '{TIME_ZONE}'")
    for name in STORED_VALUES:
        load_duckdb(connection, name, build_stored_table(name))
    return sqltree.connect(connection)


@cache
def predict_or_fail(trained, stored):
    """Return the predictions for a table of `STORED_VALUES`, or None if `predict` refuses."""
    try:
        return list(
            build_trained_estimator(trained).predict(open_reference_database().table(stored))
        )
    except SqlTreeError:
        return None


def select_stored_values(engine, trained):
    """Return the `STORED_VALUES` to score. Spark takes 0.3 s per query, so it gets a sample."""
    names = [name for name, each in STORED_VALUES.items() if each.type not in engine.missing_types]
    is_sampled = engine.dialect == "spark" and not os.environ.get("SQLTREE_TEST_EXHAUSTIVE")
    return random.Random(trained).sample(names, 2) if is_sampled else names


@pytest.mark.parametrize("trained", TRAINED_FEATURES)
def test_every_stored_type_agrees_with_predict_or_fails(engine, trained):
    estimator, (kind, _, convertible) = build_trained_estimator(trained), TRAINED_FEATURES[trained]
    if kind is DataType.TIMESTAMP_TZ and INSTANT in engine.missing_types:
        with pytest.raises(InputError, match="has no type for the timestamp_tz values of 'x'"):
            estimator.to_sql("t", dialect=engine.dialect)
        return
    query = estimator.to_sql("t", dialect=engine.dialect, keep="id")
    differences = []
    for stored in select_stored_values(engine, trained):
        expected = predict_or_fail(trained, stored)
        is_required = stored in convertible or (
            stored == "missing_text" and trained != "wide_integer"
        )
        assert expected or not is_required, stored
        try:
            rows = engine.fetch_rows(f"WITH t AS (SELECT * FROM stored_{stored}) {query}")
        except engine.error_type as error:
            if is_required:
                differences.append((stored, str(error)[:300]))
            continue
        if (actual := [row[1] for row in sorted(rows)]) != expected:
            differences.append((stored, actual, expected))
    assert not differences


@cache
def build_feature_table(has_instants):
    table = build_awkward_table(150, seed=1).drop_columns(
        [name for name in TARGETS if name != "id"]
    )
    rng = random.Random(0)
    instants = table["Seen At"]
    table = table if has_instants else table.drop_columns("Seen At")
    words = pa.array(rng.choices([*_WORDS, *_UNICODE_WORDS, None], k=len(table)))
    extremes = [5e-324, 1e-300, 0.1, 0.10000000000000002, 1.6e308, 1.7e308, -1e22, None]
    return (
        table.add_column(1, "leaf", instants.cast(pa.timestamp("us")))
        .add_column(1, "source", pa.array(rng.choices(extremes, k=len(table))))
        .add_column(1, "it's a\\b", words)
        .append_column("prediction", pa.array(rng.choices([1, 2, None], k=len(table)), pa.int32()))
    )


MODELS = [
    ("tree", DataType.TEXT, (*LABELS, "it's \\ 年")),
    ("tree", DataType.FLOAT64, ()),
    ("grouped", DataType.BOOLEAN, ("false", "true")),
    ("forest", DataType.TEXT, tuple(LABELS)),
    ("forest", DataType.FLOAT64, ()),
    ("boosting", DataType.INTEGER, ("-1", "1")),
    ("boosting", DataType.TEXT, tuple(LABELS)),
]


@cache
def predict_random_model(seed, has_instants):
    """Return a random estimator, and its predictions and estimates for the feature table."""
    table = build_feature_table(has_instants)
    estimator = build_awkward_estimator(table, *MODELS[seed], seed=seed)
    predictions = estimator.predict(table)
    estimates = estimator.predict_proba(table) if MODELS[seed][2] else predictions[:, None]
    return estimator, predictions, estimates


def assert_rows_match(rows, predictions, estimates):
    """Compare rows of an id, a prediction and, last, the estimates with those of `predict`."""
    rows = sorted(rows, key=lambda row: row[0])
    if estimates.shape[1] == 1:
        np.testing.assert_allclose([row[1] for row in rows], predictions, rtol=1e-12, atol=1e-14)
        return
    assert [row[1] for row in rows] == list(predictions)
    np.testing.assert_allclose([row[-estimates.shape[1] :] for row in rows], estimates, rtol=1e-12)


@pytest.mark.parametrize("seed", range(len(MODELS)))
def test_no_row_of_a_random_model_differs_from_predict(engine, seed):
    estimator, *expected = predict_random_model(seed, INSTANT not in engine.missing_types)
    table = build_feature_table(INSTANT not in engine.missing_types)
    query = estimator.to_sql("features", dialect=engine.dialect)
    rows = engine.fetch_rows(query)
    assert_rows_match([(row[0], *row[table.num_columns :]) for row in rows], *expected)


@pytest.mark.parametrize("seed", [0, 6])
def test_no_setting_changes_what_a_literal_means(engine, seed):
    estimator, *expected = predict_random_model(seed, INSTANT not in engine.missing_types)
    query = estimator.to_sql("features", dialect=engine.dialect, keep="id")
    with engine.apply_unusual_settings():
        assert_rows_match(engine.fetch_rows(query), *expected)


def test_a_scalar_expression_agrees_with_predict(engine):
    estimator, predictions, _ = predict_random_model(5, INSTANT not in engine.missing_types)
    expression = estimator.to_sql_expression("prediction", dialect=engine.dialect)
    rows = engine.fetch_rows(f"SELECT id, {expression} FROM features ORDER BY id")
    assert [row[1] for row in rows] == list(predictions)


def test_an_unreadable_value_fails_with_the_column_name(engine):
    query = build_trained_estimator("float64").to_sql(
        "stored_number_prefix", dialect=engine.dialect
    )
    with pytest.raises(engine.error_type, match=r"Column x must hold .*float64, but holds: 12abc"):
        engine.fetch_rows(query)


def assert_export_matches_scored(engine, estimator, table_name, reason_count=None):
    records = [dict(zip(COLUMN_NAMES, row, strict=True)) for row in draw_rows(60)]
    table = pa.Table.from_pylist(records).append_column("id", pa.array(range(len(records))))
    engine.load_table(table_name, table)
    expected = estimator.scored(table, keep="id", reasons=reason_count).df()
    query = estimator.to_sql(table_name, dialect=engine.dialect, keep="id", reasons=reason_count)
    rows = sorted(engine.fetch_rows(query), key=lambda row: row[0])
    frames = (pd.DataFrame(rows, columns=expected.columns), expected)
    filled = (each.astype(object).where(each.notna(), 0).infer_objects() for each in frames)
    pd.testing.assert_frame_equal(*filled, check_dtype=False, rtol=1e-12)


@pytest.mark.parametrize(("kind", "class_count"), [("boosting", 3), ("forest", 3), ("grouped", 2)])
def test_reasons_agree_with_scored(engine, kind, class_count):
    estimator = build_random_estimator(kind, class_count, split_count=3)
    assert_export_matches_scored(engine, estimator, kind, reason_count=2)


def test_many_trees_agree_with_scored(engine):
    # 600 trees exceed PostgreSQL's limit of 1,664 outer references.
    tree_count = 600 if engine.dialect == "postgres" else 60
    estimator = build_random_estimator("boosting", 2, tree_count=tree_count, split_count=3)
    assert_export_matches_scored(engine, estimator, "many_trees")
