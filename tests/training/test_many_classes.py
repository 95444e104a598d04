"""With the class as a key of the histograms, a fit finds the tree that class columns find."""

from dataclasses import replace

import pytest
from plans import LARGE_TABLE_PLAN, set_plan

import sqltree
from sqltree.training.plan import TrainingPlan


def select_rows(class_count, row_count=1500):
    """Ties, missing values, weights, and categories for subsets and for orderings."""
    return f"""
        SELECT
            sin(i) AS x, hash(i, 1) % 40 AS tied, if(i % 5 = 0, NULL, cos(i * i)) AS nullable,
            nullif('k' || hash(i, 2) % 14, 'k3') AS many, nullif('g' || i % 6, 'g2') AS few,
            0.1 + hash(i, 3) % 30 / 7 AS w,
            CAST(if(
                hash(i, 4) % 4 = 0,
                hash(i, 5) % 1000,
                2 + 2 * x + coalesce(nullable + 1, 3) + 2 * (i % 6 % 4 = 1)::INT
                    + hash(i, 2) % 14 // 5
            ) AS INT) % {class_count} AS y
        FROM range({row_count}) AS numbers(i)"""


def describe_splits(model):
    """Return each node's counts and split, and the gains, which may differ by rounding."""
    nodes = [node for tree in model.model_.trees for node in tree.nodes]
    return [(node.counts, node.split) for node in nodes], [node.gain for node in nodes]


@pytest.mark.parametrize(
    ("model", "weight", "plan"),
    [
        (sqltree.SLIQClassifier(pruning=None, max_depth=4, max_bins=16), None, TrainingPlan()),
        (sqltree.SLIQClassifier(pruning=None, max_depth=4, max_bins=None), "w", LARGE_TABLE_PLAN),
        (sqltree.SLIQClassifier(max_depth=4, max_bins=16), "w", LARGE_TABLE_PLAN),
        (sqltree.RandomForestClassifier(n_estimators=3, max_depth=3), None, TrainingPlan()),
    ],
)
def test_class_keys_find_the_splits_of_class_columns(model, weight, plan):
    rows, results = sqltree.connect(":memory:").sql(select_rows(7)), []
    for minimum in (3, 100):
        statements = []
        set_plan(model, replace(plan, min_sparse_classes=minimum))
        model.fit(rows, "y", sample_weight=weight, trace=statements.append)
        assert any("class_total" in each for each in statements) == (minimum == 3)
        results.append(describe_splits(model))
    (actual, actual_gains), (expected, expected_gains) = results
    assert actual == expected
    assert actual_gains == pytest.approx(expected_gains)
    assert len(expected) > 7


def test_split_search_does_not_lengthen_with_the_class_count():
    lengths = []
    for class_count in (20, 200):
        rows, statements = sqltree.connect(":memory:").sql(select_rows(class_count, 4000)), []
        sqltree.SLIQClassifier(pruning=None, max_depth=1).fit(rows, "y", trace=statements.append)
        lengths.append(max(len(each) for each in statements if "/* top_splits */" in each))
    assert lengths[1] < 1.05 * lengths[0]
