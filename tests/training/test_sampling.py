"""What stays exact when splits are chosen on row samples."""

import duckdb
import numpy as np
import pytest
from plans import set_plan

import sqltree
from sqltree import SLIQClassifier, SLIQRegressor
from sqltree.training.plan import TrainingPlan

ROW_COUNT = 60_000
PLAN = TrainingPlan(profile_sample_rows=4000, max_case_splits=4)


def create_table(target, *, threads=1, order="i", copy_count=1):
    """`x` is uniform on 0 to 1,000,000 and `z` on 0 to 1, and `noise` is not a column."""
    connection = duckdb.connect(config={"threads": threads})
    connection.execute(f"""
        CREATE TABLE t AS
        SELECT x, z, word, code, {target} AS y
        FROM (
            SELECT
                i,
                CAST(hash(k, 1) % 1000000 AS INT) AS x,
                if(k % 11 = 0, NULL, hash(hash(k, 2)) / 2 ** 64) AS z,
                'w' || hash(hash(k, 3)) % 7 AS word,
                'c' || hash(hash(k, 4)) % 90 AS code,
                hash(hash(k, 5)) / 2 ** 64 AS noise
            FROM (SELECT i, i // {copy_count} AS k FROM range({ROW_COUNT}) AS numbers(i))
        )
        ORDER BY {order}""")
    return sqltree.connect(connection).table("t")


def fit_sampled(estimator, rows, **parameters):
    return set_plan(estimator(max_node_samples=6000, **parameters), PLAN).fit(rows, "y")


NOISY = "noise < x / 2e6 + coalesce(z, 0) / 4 + if(word < 'w3', 0.1, 0) + if(code < 'c5', 0.15, 0)"


@pytest.mark.parametrize(
    ("estimator", "target"), [(SLIQClassifier, NOISY), (SLIQRegressor, f"x / 1e5 + ({NOISY})::INT")]
)
def test_counts_and_means_come_from_all_rows(estimator, target):
    rows = create_table(target)
    model = fit_sampled(estimator, rows, pruning=None, max_depth=5, min_samples_leaf=300)
    by_leaf = model.scored(rows).df().astype({"y": float}).groupby("leaf")["y"]
    leaves = [model.tree_.nodes[leaf] for leaf in by_leaf.groups]
    assert len(leaves) == len(model.tree_.leaves) > 12
    assert [leaf.rows for leaf in leaves] == list(by_leaf.size())
    assert [leaf.estimate[-1] for leaf in leaves] == pytest.approx(list(by_leaf.mean()))
    assert by_leaf.size().min() >= 300


def test_a_sampled_tree_is_as_accurate_on_new_rows():
    training, held_out = create_table(NOISY).holdout(0.3)
    exact = SLIQClassifier(max_node_samples=None).fit(training, "y")
    assert fit_sampled(SLIQClassifier, training).score(held_out) > exact.score(held_out) - 0.005


@pytest.mark.parametrize(
    ("estimator", "target", "leaf_count"),
    [
        (SLIQClassifier, "x > 654321", 2),
        (SLIQClassifier, "x BETWEEN 9000 AND 9200", 3),
        (SLIQClassifier, "x > 654321 AND z <= 0.3 IS TRUE", 3),
        (SLIQRegressor, "if(x > 654321, 7.5, 1)", 2),
        (SLIQRegressor, "if(x BETWEEN 9000 AND 9400, 100, 0)", 3),
    ],
)
def test_noise_free_boundaries_are_exact(estimator, target, leaf_count):
    rows = create_table(target)
    model = fit_sampled(estimator, rows, pruning=None, max_depth=leaf_count - 1)
    assert len(model.tree_.leaves) == leaf_count
    assert np.array_equal(model.predict(rows), rows.df()["y"])


def test_a_rare_band_inside_a_frequent_class_is_found():
    rows = create_table("x > 500000 OR x BETWEEN 9000 AND 9200")
    assert fit_sampled(SLIQClassifier, rows).score(rows) == 1


def test_noise_gives_one_leaf():
    assert len(fit_sampled(SLIQClassifier, create_table("noise < 0.3")).tree_.leaves) == 1


def test_row_order_and_threads_do_not_change_the_tree():
    tables = (create_table(NOISY), create_table(NOISY, threads=3, order="y, x"))
    first, second = (fit_sampled(SLIQClassifier, rows, max_depth=5).tree_ for rows in tables)
    assert first == second


def test_heavily_repeated_rows_give_the_unsampled_tree():
    rows = create_table(NOISY, copy_count=50)
    expected = SLIQClassifier(max_node_samples=None).fit(rows, "y").tree_
    assert fit_sampled(SLIQClassifier, rows).tree_.nodes == expected.nodes


def test_max_leaf_nodes_limits_growth():
    rows = create_table("(x / 1e6 > coalesce(z, 0.5)) <> (noise < 0.05)")
    model = fit_sampled(SLIQClassifier, rows, max_leaf_nodes=6)
    assert len(model.tree_.leaves) == 6
    exact = SLIQClassifier(max_node_samples=None).fit(rows, "y")
    assert model.score(rows) > exact.cut_back(6).score(rows) - 0.005
