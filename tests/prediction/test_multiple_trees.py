"""Forests, boosted models and grouped models, against a naive traversal in Python."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from random_models import (
    COLUMN_NAMES,
    FEATURES,
    build_random_estimator,
    build_random_model,
    compute_estimate,
    compute_scores,
    draw_rows,
    fetch_frame,
    find_path,
    find_tree_index,
    force_joins,
    store_rows,
    wrap_model,
)

import sqltree
from sqltree.model.labels import relabel_nodes
from sqltree.queries.prediction.explanation import build_group_clauses

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

ROWS = draw_rows()
ENSEMBLES = [(kind, class_count) for kind in ("forest", "boosting") for class_count in (0, 2, 3)]
MODELS = [*ENSEMBLES, ("grouped", 0), ("grouped", 3)]


@pytest.fixture(scope="module")
def connections():
    connections = {dialect: store_rows(dialect, ROWS) for dialect in ("duckdb", "sqlite")}
    yield connections
    for connection in connections.values():
        connection.close()


@pytest.fixture
def source(connections):
    return sqltree.connect(connections["duckdb"]).table("t")


def assert_matches_reference(model, frame):
    expected = np.array([compute_estimate(model, row) for row in ROWS])
    names = [f"probability_{label}" for label in model.classes] or ["prediction"]
    np.testing.assert_allclose(frame[names].astype(float), expected, rtol=0, atol=1e-11)
    if model.classes:
        assert list(frame["prediction"]) == [model.classes[i] for i in expected.argmax(axis=1)]


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
@pytest.mark.parametrize(("kind", "class_count"), MODELS)
def test_exported_query_matches_reference(connections, dialect, kind, class_count):
    estimator = build_random_estimator(kind, class_count)
    frame = fetch_frame(connections[dialect], estimator.to_sql("t", dialect=dialect))
    outputs = ["prediction", "leaf"] if kind == "grouped" else ["prediction"]
    outputs += [f"probability_{label}" for label in estimator.model_.classes]
    assert list(frame) == [*COLUMN_NAMES, *outputs]
    assert_matches_reference(estimator.model_, frame)


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
@pytest.mark.parametrize(("kind", "class_count"), [("forest", 2), ("boosting", 3), ("grouped", 0)])
def test_scalar_expressions_match_reference(connections, dialect, kind, class_count):
    estimator = build_random_estimator(kind, class_count)
    names = ["prediction", *(f"probability_{label}" for label in estimator.model_.classes)]
    items = [f"{estimator.to_sql_expression(name, dialect=dialect)} AS {name}" for name in names]
    frame = fetch_frame(connections[dialect], f"SELECT {', '.join(items)} FROM t")
    assert_matches_reference(estimator.model_, frame)


@pytest.mark.parametrize(("kind", "class_count"), MODELS)
def test_arrays_match_reference(source, kind, class_count):
    estimator = build_random_estimator(kind, class_count)
    frame = pd.DataFrame({"prediction": estimator.predict(source)})
    if class_count:
        names = [f"probability_{label}" for label in estimator.classes_]
        frame[names] = estimator.predict_proba(source)
    assert_matches_reference(estimator.model_, frame)


@pytest.mark.parametrize(("kind", "class_count"), [("forest", 3), ("boosting", 2), ("grouped", 3)])
@pytest.mark.parametrize("use_lists", [False, True])
def test_joins_and_lists_give_exactly_the_result_of_case(source, kind, class_count, use_lists):
    estimator = build_random_estimator(kind, class_count)
    with force_joins(use_lists=use_lists):
        joined = estimator.explain(source, reasons=2)
    assert ("successors" if use_lists else "LEFT JOIN") in joined.sql
    expected = estimator.explain(source, reasons=2).df()
    pd.testing.assert_frame_equal(joined.df(), expected, check_exact=True, check_dtype=False)


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
def test_a_thousand_trees_run(connections, dialect):
    estimator = build_random_estimator("boosting", 2, tree_count=1100, split_count=1)
    frame = fetch_frame(connections[dialect], estimator.to_sql("t", dialect=dialect))
    assert_matches_reference(estimator.model_, frame)


def test_few_rows_are_scored_without_a_long_case(source):
    estimator = build_random_estimator("boosting", 3, tree_count=120)
    scored = estimator.scored(source)
    assert scored.sql.count("WHEN") < 120
    assert_matches_reference(estimator.model_, scored.df())


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])
def test_softmax_writes_each_tree_once(dialect):
    few, many = (
        build_random_estimator("boosting", class_count, tree_count=48).to_sql("t", dialect=dialect)
        for class_count in (3, 12)
    )
    assert len(many) < 1.3 * len(few)


@pytest.mark.parametrize(("kind", "class_count"), [*ENSEMBLES, ("forest", 1)])
def test_single_leaf_trees_are_scored_and_explained(source, kind, class_count):
    estimator = build_random_estimator(kind, class_count, split_count=0)
    frame = estimator.explain(source).df()
    assert_matches_reference(estimator.model_, frame)
    assert frame["reason_1"].isna().all()


@pytest.mark.parametrize("initial_scores", [(1e4,), (-1e4,), (1e4, 1e4 + 1, -1e4)])
def test_extreme_scores_do_not_overflow(source, initial_scores):
    model = build_random_model("boosting", max(len(initial_scores), 2))
    model = replace(model, initial_scores=initial_scores)
    assert_matches_reference(model, wrap_model(model).scored(source).df())


def test_apply_gives_an_ensembles_leaf_in_each_tree(source):
    estimator = build_random_estimator("forest", 2)
    expected = [[find_path(tree, row)[-1] for tree in estimator.model_.trees] for row in ROWS]
    assert estimator.apply(source).tolist() == expected


@pytest.mark.parametrize("use_joins", [False, True])
def test_a_grouped_models_leaf_is_numbered_within_its_tree(source, use_joins):
    estimator = build_random_estimator("grouped", 2)
    model = estimator.model_
    tree_indexes = [find_tree_index(model, row) for row in ROWS]
    assert set(tree_indexes) == set(range(len(model.trees)))
    expected = [
        find_path(model.trees[i], row)[-1] for i, row in zip(tree_indexes, ROWS, strict=True)
    ]
    with force_joins() if use_joins else nullcontext():
        assert list(estimator.apply(source)) == expected


def test_group_clauses_select_the_rows_of_each_tree(connections):
    model = build_random_model("grouped", 2)
    tree_indexes = [find_tree_index(model, row) for row in ROWS]
    for index in range(len(model.trees)):
        condition = " AND ".join(build_group_clauses(model, index, "duckdb"))
        query = f"SELECT count(*) FROM t WHERE {condition}"
        assert connections["duckdb"].execute(query).fetchall() == [(tree_indexes.count(index),)]


def test_an_unseen_group_is_reported(source):
    estimator = build_random_estimator("grouped", 2)
    rows = [
        ROWS[0][:3] + key for key in [("north", 1), (None, None), ("west", None), ("west", None)]
    ]
    with pytest.warns(sqltree.SqlTreeWarning, match="2 rows, such as region = 'west', tier = NULL"):
        estimator.predict(pd.DataFrame(rows, columns=COLUMN_NAMES))


@pytest.mark.parametrize("kind", ["forest", "boosting", "grouped"])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_probability_at_the_threshold_is_positive(connections, source, kind, positive):
    model = build_random_model(kind, 2)
    probabilities = wrap_model(model).predict_proba(source)[:, positive]
    threshold = float(np.sort(probabilities)[len(ROWS) // 4])
    model = relabel_nodes(model.replace_metadata(positive=positive, threshold=threshold))
    estimator = wrap_model(model)
    expected = [model.classes[positive if p >= threshold else 1 - positive] for p in probabilities]
    assert list(estimator.predict(source)) == expected
    assert list(fetch_frame(connections["duckdb"], estimator.to_sql("t"))["prediction"]) == expected


@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_an_ensemble_predicts_the_class_of_least_expected_cost(source, kind):
    costs = ((0, 1.3, 1.1), (2.2, 0, 1.7), (0.9, 1.1, 0))
    estimator = build_random_estimator(kind, 3, decision_costs=costs)
    probabilities = np.array([compute_estimate(estimator.model_, row) for row in ROWS])
    expected = (probabilities @ np.array(costs)).argmin(axis=1)
    assert (expected != probabilities.argmax(axis=1)).any()
    assert list(estimator.predict(source)) == list(estimator.classes_[expected])


def compute_reference_effects(model, row, class_index):
    """Return the score of the class, and each feature's effect on it."""
    effects, step = dict.fromkeys(COLUMN_NAMES[:3], 0.0), len(model.initial_scores)
    sign = -1 if step == 1 and model.classes and class_index == 0 else 1
    for index, tree in enumerate(model.trees):
        nodes = [tree.nodes[node_id] for node_id in find_path(tree, row)]
        for parent, child in zip(nodes, nodes[1:], strict=False):  # noqa: RUF007
            change = np.subtract(child.estimate, parent.estimate)
            name = FEATURES[parent.split.feature].name
            if not step:
                effects[name] += change[class_index] / len(model.trees)
            elif step == 1 or index % step == class_index:
                effects[name] += sign * change[0]
    return sign * compute_scores(model, row)[0 if step == 1 else class_index], effects


@pytest.mark.parametrize(
    ("kind", "class_count", "positive", "direction"),
    [
        ("forest", 0, None, "both"),
        ("forest", 2, 0, "increase"),
        ("forest", 3, None, "decrease"),
        ("boosting", 0, None, "decrease"),
        ("boosting", 2, 0, "increase"),
        ("boosting", 2, 1, "both"),
        ("boosting", 3, None, "increase"),
        ("boosting", 3, 2, "both"),
    ],
)
def test_an_ensembles_reasons_add_up_to_its_score(
    connections, kind, class_count, positive, direction
):
    estimator = build_random_estimator(kind, class_count, positive=positive)
    model, dialect = estimator.model_, "sqlite" if direction == "decrease" else "duckdb"
    query = estimator.to_sql("t", dialect=dialect, reasons=2, direction=direction)
    get_key = {"increase": float, "decrease": float.__neg__, "both": abs}[direction]
    records = fetch_frame(connections[dialect], query).to_dict("records")
    for row, record in zip(ROWS, records, strict=True):
        predicted = model.classes.index(record["prediction"]) if model.classes else 0
        score, effects = compute_reference_effects(
            model, row, predicted if positive is None else positive
        )
        names = sorted(effects, key=lambda name: -get_key(effects[name]))
        names = [name for name in names if get_key(effects[name]) > 0][:2]
        ranks = [rank for rank in (1, 2) if pd.notna(record[f"feature_{rank}"])]
        assert [record[f"feature_{rank}"] for rank in ranks] == names
        listed = [record[f"effect_{rank}"] for rank in ranks]
        assert listed == pytest.approx([effects[name] for name in names], abs=1e-11)
        total = math.fsum([record["baseline"], *listed, record["effect_other"]])
        assert (total, record["score"]) == pytest.approx((score, score), abs=1e-11)


def test_an_ensembles_reason_names_the_feature_or_gives_its_text(source):
    estimator = build_random_estimator("boosting", 0)
    frame = estimator.explain(source, reasons=4, reason_texts={"city": "Place"}).df()
    assert frame["reason_4"].isna().all()
    is_age = frame["feature_1"] == "age"
    expected = np.where(frame["age"][is_age].isna(), "age is missing", "age")
    assert list(frame["reason_1"][is_age]) == list(expected)
    assert set(frame["reason_1"][frame["feature_1"] == "city"]) == {"Place"}
