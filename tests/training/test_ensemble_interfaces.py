"""What all four ensembles share with a single tree: weights, constraints, files and commands."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from tables import table

import sqltree
from sqltree.cli import main

PENGUINS = str(Path(__file__).parents[2] / "fixtures" / "penguins.csv")
ROWS = """SELECT nullif(hash(i) % 12, 5)::INT AS a, (hash(i, 1) % 8)::INT AS b,
    'v' || hash(i, 2) % 3 AS c, 1 + i % 3 AS w,
    (sin(coalesce(a, 0)) + b / 4 + (c = 'v1')::INT + hash(i, 3) % 100 / 50 > 2)::INT AS y
    FROM range(300) AS numbers(i)"""


@pytest.fixture(
    params=[
        sqltree.RandomForestClassifier,
        sqltree.RandomForestRegressor,
        sqltree.GradientBoostingClassifier,
        sqltree.GradientBoostingRegressor,
    ]
)
def model(request):
    return request.param(n_estimators=3, max_depth=3)


def predict_numbers(model, rows):
    return model.predict_proba(rows)[:, 1] if hasattr(model, "classes_") else model.predict(rows)


def test_frequency_weights_equal_repeated_rows(model):
    weighted = table(ROWS)
    model.fit(weighted, "y", sample_weight="w", weight_type="frequency")
    expected = predict_numbers(model, weighted)
    repeated = table(f"SELECT a, b, c, y FROM ({ROWS}) AS r, range(3) AS copies(i) WHERE i < w")
    model.fit(repeated, "y", weight_type="frequency")
    assert predict_numbers(model, weighted) == pytest.approx(expected, abs=1e-9)


def test_monotonic_constraints_hold_on_a_grid(model):
    model.set_params(monotonic_cst={"a": -1, "b": 1}).fit(table(ROWS), "y", exclude="w")
    levels = {"a": range(12), "b": range(8), "c": ["v0", "v1", "v2"]}
    grid = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    numbers = predict_numbers(model, grid).reshape(12, 8, 3)
    assert np.diff(numbers, axis=0).max() <= 1e-12
    assert np.diff(numbers, axis=1).min() >= -1e-12
    assert np.ptp(numbers) > 0.1


def test_saved_model_and_exported_sql_agree_with_predict(model, tmp_path):
    source = table(ROWS)
    expected = model.fit(source, "y", exclude="w").predict(source)
    model.save(tmp_path / "model.json")
    loaded = sqltree.load(tmp_path / "model.json")
    assert loaded.get_params() == model.get_params()
    exported = source.engine.connection.sql(loaded.to_sql("t")).df()["prediction"]
    assert list(exported) == pytest.approx(list(expected))
    assert len(loaded.estimators_) == len(model.model_.trees)
    assert loaded.feature_importances_.sum() == pytest.approx(1)
    with pytest.raises(sqltree.SqlTreeError, match="needs a single tree"):
        loaded.cut_back(2)


@pytest.mark.parametrize("option", [{"group_by": "c"}, {"keep_lists": "kept"}], ids=str)
def test_single_tree_options_are_refused(model, option):
    with pytest.raises(sqltree.SqlTreeError, match=f"{next(iter(option))} needs a single-tree"):
        model.fit(table(ROWS), "y", **option)


def test_interrupt_drops_every_temporary_table(model):
    connection = duckdb.connect()
    connection.execute(f"CREATE TABLE t AS {ROWS}")

    def interrupt_search(statement):
        if "/* top_splits */" in statement:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.fit(connection.table("t"), "y", trace=interrupt_search)
    assert connection.sql("SELECT table_name FROM duckdb_tables()").fetchall() == [("t",)]


@pytest.mark.parametrize(
    ("arguments", "expected_type"),
    [
        ("-t species --algorithm forest --max-features 0.5", sqltree.RandomForestClassifier),
        (
            "-t body_mass_g --algorithm boosting --regression --learning-rate 0.5",
            sqltree.GradientBoostingRegressor,
        ),
    ],
)
def test_command_line_fits_and_reports(arguments, expected_type, tmp_path):
    path, report = str(tmp_path / "model.json"), tmp_path / "report.html"
    options = [*arguments.split(), "--n-estimators", "3", "--max-depth", "2", "-o", path]
    result = CliRunner().invoke(main, ["fit", PENGUINS, *options])
    assert result.exit_code == 0, result.output
    model = sqltree.load(path)
    assert (type(model), len(model.estimators_)) == (expected_type, 3)
    assert CliRunner().invoke(main, ["report", path, "-o", str(report)]).exit_code == 0
    assert "flipper_length_mm" in report.read_text()


def test_predictions_keep_the_order_of_many_rows():
    connection = duckdb.connect(config={"threads": 4})
    connection.execute(
        """CREATE TABLE t AS SELECT 'v' || hash(i) % 20 AS c, hash(i) % 20 < 10 AS y
        FROM range(300000) AS numbers(i)"""
    )
    rows = connection.table("t")
    model = sqltree.RandomForestClassifier(n_estimators=2).fit(rows.limit(1_000), "y")
    assert (model.predict(rows) == rows.fetchnumpy()["y"]).all()
