"""The tests that every engine must pass. The oracle is DuckDB, on the table in memory.

Each engine's test module inherits `EngineSuite`, and supplies a `backend` fixture.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from awkward import TARGETS, TEXTS, build_awkward_table
from composite_models import build_composite, fit_tree, generate_rows
from plans import set_plan
from random_models import force_joins
from sqlglot import exp

import sqltree
from sqltree.errors import DatabaseError, InputError
from sqltree.model.schema import Column, DataType

TABLE = "Awkward Rows"
ROWS = build_awkward_table()
INSTANT = pa.timestamp("us", "UTC")

# Together they cover bins, exact thresholds, subsets, weights, fractional rows and each pruner.
LEARNERS = {
    "sliq": (sqltree.SLIQClassifier, {"pruning": None, "max_bins": 16}, "Label", None),
    "regressor": (sqltree.SLIQRegressor, {}, "Net Pay", "weight"),
    "c45": (sqltree.C45Classifier, {}, "Label", None),
    "id3": (sqltree.ID3Classifier, {}, "Label", None),
}
FOR_EACH_LEARNER = pytest.mark.parametrize("learner", LEARNERS)
FOR_EACH_OUTPUT_KIND = pytest.mark.parametrize("learner", ["regressor", "c45"])

VALUES = {
    Column("x", DataType.INTEGER): ["-9007199254740993"],
    Column("x", DataType.DECIMAL, 2, 2): ["0.50", "-0.05", "0.00"],
    Column("x", DataType.BOOLEAN): ["true"],
    Column("x", DataType.TEXT): TEXTS,
    Column("x", DataType.DATE): ["2020-02-29", "0001-01-01", "0044-03-15 (BC)", "-infinity"],
    Column("x", DataType.TIME): ["04:05:06", "23:59:59.25"],
    Column("x", DataType.TIMESTAMP): [
        "2021-03-14 02:30:00",
        "1500-01-01 00:00:00.000001",
        "infinity",
    ],
    Column("x", DataType.TIMESTAMP_TZ): [
        "2021-11-07 05:30:00.5+00",  # These two are the same local time in New York.
        "2021-11-07 06:30:00.5+00",
        "0044-03-15 (BC) 10:00:00+00",
        "infinity",
    ],
    Column("x", DataType.INTERVAL): [
        "00:00:00",
        "1 day",
        "2 years 1 month 11 days 01:00:10.5",
        "-1 month -2 days -00:00:00.000001",
    ],
}


@dataclass
class Backend:
    """An engine that holds `ROWS` as `TABLE`."""

    dialect: str
    connection: object
    load: Callable
    """Stores an Arrow table under a name."""
    execute: Callable
    """Runs SQL through the engine's own driver, and returns a dict for each row."""
    get_state: Callable
    """Returns the connection's tables, stored data and settings."""
    max_depth: int | None = None
    unsupported: tuple[str, ...] = ()
    """The kinds, and parts of texts, of the `VALUES` that the engine cannot hold."""

    @property
    def db(self):
        return sqltree.connect(self.connection)


def fit_model(learner, data, max_depth, **options):
    estimator, parameters, target, weight = LEARNERS[learner]
    model = estimator(max_depth=max_depth, **parameters)
    return model.fit(data, target, exclude=TARGETS, sample_weight=weight, **options)


@cache
def fit_reference(learner, max_depth=None):
    return fit_model(learner, ROWS, max_depth)


def assert_same_tree(actual, expected):
    """All but the gains must be equal to the last bit. Those pass through logarithms."""

    def remove_gains(tree):
        rivals = ([replace(rival, gain=0) for rival in node.rivals] for node in tree.nodes)
        nodes = zip(tree.nodes, rivals, strict=True)
        return [replace(node, gain=0, rivals=rivals) for node, rivals in nodes]

    assert len(expected.nodes) > 3
    assert replace(actual.metadata, source="") == replace(expected.metadata, source="")
    assert remove_gains(actual) == remove_gains(expected)
    assert [node.gain for node in actual.nodes] == pytest.approx(
        [node.gain for node in expected.nodes], rel=1e-7
    )


def assert_scored_as(model, records):
    records = sorted(records, key=lambda record: record["id"])
    assert [record["leaf"] for record in records] == list(model.apply(ROWS))
    predictions, expected = [record["prediction"] for record in records], list(model.predict(ROWS))
    assert predictions == (pytest.approx(expected) if model.tree_.is_regression else expected)
    if not model.tree_.is_regression:
        probabilities = [list(record.values())[-len(model.classes_) :] for record in records]
        np.testing.assert_allclose(
            np.array(probabilities, float), model.predict_proba(ROWS), atol=1e-12
        )


def add_missing_and_unseen(rows):
    """Add missing values to each column but `id`, and an unseen category to each text column."""
    columns = rows.to_pydict()
    for index, field in enumerate(rows.schema):
        values = columns[field.name]
        for row in range(index, len(values) - 1, 23) if field.name != "id" else ():
            values[row] = None
            if field.type == pa.string():
                values[row + 1] = "never seen"
    return pa.table(columns, schema=rows.schema)


class EngineSuite:
    @FOR_EACH_LEARNER
    def test_fit_gives_the_same_tree_and_leaves_nothing_behind(self, backend, learner):
        before = backend.get_state()
        model = fit_model(learner, backend.db.table(TABLE), backend.max_depth)
        assert_same_tree(model.tree_, fit_reference(learner, backend.max_depth).tree_)
        assert backend.get_state() == before

    def test_large_table_plans_give_the_same_tree(self, backend):
        count = 600
        start = datetime(1969, 12, 31, 23, 50)
        steps = [timedelta(microseconds=index * 7919 % count * 2_000_500) for index in range(count)]
        rows = pa.table(
            {
                "local": pa.array([start + step for step in steps], pa.timestamp("us")),
                "instant": pa.array([start - step for step in steps[::-1]], INSTANT),
                "y": [
                    int((index * 7919 % count > 333) ^ (index % 50 == 0)) for index in range(count)
                ],
            }
        )
        backend.load("Moments", rows)
        model = sqltree.SLIQClassifier(max_depth=2, pruning=None, max_bins=None)
        exact = model.fit(rows, "y").tree_
        binned = model.set_params(max_bins=16).fit(rows, "y").tree_
        assert binned.nodes[0].split == exact.nodes[0].split
        for max_bins, expected in ((None, exact), (16, binned)):
            model = set_plan(model.set_params(max_bins=max_bins))
            assert_same_tree(model.fit(backend.db.table("Moments"), "y").tree_, expected)

    @pytest.mark.parametrize("estimator", [sqltree.SLIQClassifier, sqltree.SLIQRegressor])
    def test_a_sampled_fit_counts_every_row(self, backend, estimator):
        values = [index * 7919 % 4000 + 0.5 for index in range(4000)]
        rows = pa.table({"x": values, "y": [int(value > 1234) for value in values]})
        backend.load(f"Sampled{estimator.__name__}", rows)
        model = estimator(max_node_samples=500, max_depth=1, pruning=None)
        tree = model.fit(backend.db.table(f"Sampled{estimator.__name__}"), "y").tree_
        assert tree.nodes[0].split.cuts == ("1233.5",)
        assert [node.rows for node in tree.nodes] == [4000, 1234, 2766]

    @pytest.mark.parametrize(
        ("estimator", "target"),
        [
            (sqltree.RandomForestRegressor, "Net Pay"),
            (sqltree.GradientBoostingClassifier, "Label"),
        ],
    )
    def test_ensemble_has_the_same_trees(self, backend, estimator, target):
        before = backend.get_state()
        actual, expected = (
            estimator(n_estimators=2, max_depth=2, max_samples=0.5)
            .fit(rows, target, exclude=TARGETS, sample_weight="weight")
            .model_
            for rows in (backend.db.table(TABLE), ROWS)
        )
        assert backend.get_state() == before
        for tree, expected_tree in zip(actual.trees, expected.trees, strict=True):
            assert len(tree.nodes) > 1
            for node, expected_node in zip(tree.nodes, expected_tree.nodes, strict=True):
                assert node.split == expected_node.split
                assert node.estimate == pytest.approx(expected_node.estimate)

    def test_many_classes_give_the_same_tree(self, backend):
        rows = duckdb.sql(
            """SELECT if(i % 5 = 0, NULL, sin(i)) AS x, 'k' || i % 13 AS many, 'g' || i % 4 AS few,
                CAST((i % 13 // 3 + 5 * (i % 4 % 3) + 9 * (sin(i) > 0.3)::INT) % 17 AS INT) AS y
            FROM range(900) AS numbers(i)"""
        ).to_arrow_table()
        backend.load("Classes", rows)
        model = sqltree.SLIQClassifier(max_depth=2, max_bins=16)
        expected = model.fit(rows, "y").tree_
        assert_same_tree(model.fit(backend.db.table("Classes"), "y").tree_, expected)

    def test_extreme_values_and_many_categories_give_the_same_tree(self, backend):
        extremes = [-math.inf, -1.7e308, -0.0, 5e-324, 1.0, math.nextafter(1, 2), 1.6e308, math.inf]
        rows = pa.table(
            {
                "x": [extremes[index % 8] for index in range(240)],
                "tiny": [index * 5e-324 if index % 2 else index * 1e4 for index in range(240)],
                "code": [f"c{index % 60}" for index in range(240)],
                "y": [(index % 8 in (0, 5)) + (index % 60 % 7 == 0) for index in range(240)],
            }
        )
        backend.load("extremes", rows)
        model = sqltree.SLIQClassifier(pruning=None, max_bins=4, max_depth=backend.max_depth)
        expected = model.fit(rows, "y").tree_
        assert_same_tree(model.fit(backend.db.table("extremes"), "y").tree_, expected)
        assert model.score(backend.db.table("extremes")) == model.score(rows)

    @FOR_EACH_OUTPUT_KIND
    def test_loaded_model_predicts_the_same(self, backend, learner, tmp_path):
        model = fit_reference(learner, backend.max_depth)
        model.save(tmp_path / "model.json")
        loaded = sqltree.load(tmp_path / "model.json")
        ordered = backend.db.sql(f"SELECT * FROM {quote_name(backend, TABLE)} ORDER BY id")
        assert list(loaded.predict(ordered)) == pytest.approx(list(model.predict(ROWS)))

    @FOR_EACH_LEARNER
    def test_exported_sql_runs_and_agrees(self, backend, learner):
        model = fit_reference(learner)
        assert_scored_as(model, backend.execute(model.to_sql(TABLE, dialect=backend.dialect)))

    @FOR_EACH_OUTPUT_KIND
    def test_scoring_view_agrees(self, backend, learner):
        model = fit_reference(learner, backend.max_depth)
        scored = model.scored(backend.db.table(TABLE))
        scored.to_view("scores")
        with pytest.raises(InputError, match="exists already"):
            scored.to_view("scores")
        scored.to_view("scores", replace=True)
        records = backend.execute("SELECT * FROM scores")
        backend.execute("DROP VIEW scores")
        assert_scored_as(model, records)

    @FOR_EACH_OUTPUT_KIND
    def test_join_scoring_agrees(self, backend, learner):
        model = fit_reference(learner, backend.max_depth)
        backend.load(f"unseen_{learner}", add_missing_and_unseen(ROWS))
        table = quote_name(backend, f"unseen_{learner}")
        ordered = backend.db.sql(f"SELECT * FROM {table} ORDER BY id DESC")
        with force_joins():
            query = model.scored(ordered, keep="id").sql
        assert "LEFT JOIN" in query
        records = backend.execute(query)
        assert [record["id"] for record in records] == sorted(ROWS["id"].to_pylist(), reverse=True)
        assert records == backend.execute(model.scored(ordered, keep="id").sql)

    def test_scored_table_is_replaced_only_when_asked(self, backend):
        rows, model = backend.db.table(TABLE), fit_reference("sliq", backend.max_depth)
        fit_reference("regressor", backend.max_depth).scored(rows, keep="id").to_table("kept")
        with pytest.raises(InputError, match="exists already"):
            model.scored(rows, keep="id").to_table("kept")
        model.scored(rows, keep="id").to_table("kept", replace=True)
        assert_scored_as(model, backend.execute("SELECT * FROM kept"))

    @FOR_EACH_OUTPUT_KIND
    def test_evaluation_agrees(self, backend, learner):
        model = fit_reference(learner, backend.max_depth)
        actual, expected = (
            model.evaluate(rows, by="Shop", sample_weight="weight")
            for rows in (backend.db.table(TABLE), ROWS)
        )
        assert list(actual.groups) == ["North", "West", "north", "south"]
        assert str(actual) == str(expected)

    @pytest.mark.parametrize("class_count", [0, 2])
    def test_monitoring_agrees(self, backend, class_count):
        frame, name = generate_rows(9, class_count, 300), f"monitored_{class_count}"
        backend.load(name, pa.Table.from_pydict(frame.to_dict("list")))
        models = [fit_tree(0, class_count), build_composite("boosting", class_count)]

        def format_results(rows):
            results = (
                models[1].evaluate(rows, by="month % 2", sample_weight="w"),
                models[0].detect_drift(rows, by="month"),
                models[1].detect_drift(rows, reference=rows, by="month"),
                sqltree.compare_models(models, rows),
            )
            return [str(result).partition("\n")[2] for result in results]

        assert format_results(backend.db.table(name)) == format_results(frame)

    def test_a_holdout_is_verified(self, backend):
        training, held_out = backend.db.table(TABLE).holdout(0.25)
        assert fit_model("id3", training, 1).evaluate(held_out).held_out

    @FOR_EACH_OUTPUT_KIND
    def test_explanations_agree(self, backend, learner):
        model = fit_reference(learner, backend.max_depth)
        actual, expected = (
            model.explain(rows, keep="id").df().sort_values("id", ignore_index=True)
            for rows in (backend.db.table(TABLE), ROWS)
        )
        assert expected["reason_1"].nunique() > 1
        pd.testing.assert_frame_equal(actual.astype(expected.dtypes), expected)

    def test_each_rule_selects_its_leafs_rows(self, backend):
        model, table = fit_reference("sliq", backend.max_depth), quote_name(backend, TABLE)
        rules = model.rules(dialect=backend.dialect)
        counts = (
            f"count(CASE WHEN {where} THEN 1 END) AS n{index}"
            for index, where in rules["where"].items()
        )
        [actual] = backend.execute(f"SELECT {', '.join(counts)} FROM {table}")
        leaves = Counter(model.apply(ROWS))
        assert list(actual.values()) == [leaves[leaf] for leaf in rules["leaf"]]

    def test_description_agrees(self, backend):
        actual, expected = (
            sqltree.describe(rows, "Label", features=["order", "class", "Shop", "100%"])
            for rows in (backend.db.table(TABLE), ROWS)
        )
        assert str(actual).splitlines()[1:] == str(expected).splitlines()[1:]

    def test_lists_can_be_kept(self, backend):
        model = sqltree.SLIQClassifier(max_depth=1, pruning=None)
        model.fit(backend.db.table(TABLE), "Label", features=["Shop", "class"], keep_lists="left")
        leaves = backend.execute("SELECT leaf, count(*) AS n FROM left_class_list GROUP BY leaf")
        assert {row["leaf"]: row["n"] for row in leaves} == {
            leaf: model.tree_.nodes[leaf].rows for leaf in (1, 2)
        }

    def test_values_have_the_same_text_and_cast_back(self, backend):
        engine = backend.db.engine
        values = [
            (text, column)
            for column, texts in VALUES.items()
            for text in texts
            if not any(mark in text for mark in backend.unsupported)
            and column.kind not in backend.unsupported
        ]
        dialect = engine.dialect
        texts = [
            dialect.cast_to_text(dialect.build_constant(*value), value[1].kind) for value in values
        ]
        [actual] = engine.run(exp.Select(expressions=texts))
        assert list(actual) == [text for text, _ in values]

    def test_holdout_partitions_the_rows(self, backend):
        parts = backend.db.table(TABLE).holdout(0.25)
        training, held_out = (list(part.df()["id"]) for part in parts)
        assert sorted(training + held_out) == list(range(len(ROWS)))
        assert 60 < len(held_out) < 140

    def test_names_are_looked_up_and_queries_are_checked(self, backend):
        db, table = backend.db, quote_name(backend, TABLE)
        assert db.table(TABLE.lower()).columns == db.sql(f"SELECT * FROM {table};").columns
        with pytest.raises(InputError, match=r"(?i)Did you mean 'Awkward Rows'"):
            db.table("Awkward Row")
        for query in (f"DROP TABLE {table}", f"SELECT 1; DROP TABLE {table}", ""):
            with pytest.raises(InputError, match="one SELECT"):
                db.sql(query)
        with pytest.raises(DatabaseError, match="absent") as raised:
            db.sql(f"SELECT absent FROM {table}")
        assert "\n" not in str(raised.value)

    def test_interrupted_fit_leaves_nothing_behind(self, backend):
        def raise_interrupt(sql):
            if "histograms" in sql:
                raise KeyboardInterrupt

        before = backend.get_state()
        with pytest.raises(KeyboardInterrupt):
            model = sqltree.SLIQClassifier()
            model.fit(backend.db.table(TABLE), "Label", features=["年龄"], trace=raise_interrupt)
        assert backend.get_state() == before


def quote_name(backend, name):
    return f"`{name}`" if backend.dialect == "spark" else f'"{name}"'
