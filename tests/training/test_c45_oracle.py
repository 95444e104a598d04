"""C4.5 in SQL grows and prunes the same trees as a naive one, node for node."""

import random
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from naive_c45 import NaiveC45, sum_by_class
from plans import set_plan

import sqltree
from sqltree.model.tree import CategorySplit
from sqltree.training.plan import TrainingPlan

NAMES = ["narrow", "wide", "real", "colour", "shop"]


def create_noisy_rows(seed, count=220, *, missing=0.0, weighted=False):
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        narrow, wide = draw.randrange(0, 60, 3), draw.randrange(30) ** 4
        real = round(draw.choice(range(60)) ** 1.5 / 100, 2)
        colour, shop = draw.choice("rrggb"), draw.choice("sssssstuvwxy")
        signal = (narrow > 20) + (wide > 40_000) + (real > 2) + (colour == "r") + (shop in "tuv")
        label = "abc"[signal % 3] if draw.random() < 0.75 else draw.choice("abc")
        values = [narrow, wide, real, colour, shop]
        values[::2] = [None if draw.random() < missing else value for value in values[::2]]
        rows.append((values, label, draw.choice([0.5, 1, 1.25, 3]) if weighted else 1))
    return rows


def create_frame(rows):
    return pd.DataFrame([(*x, y, w) for x, y, w in rows], columns=[*NAMES, "y", "w"])


def fit_c45(rows, plan=None, **parameters):
    weight = {"exclude": "w"} if all(w == 1 for *_, w in rows) else {"sample_weight": "w"}
    model = set_plan(sqltree.C45Classifier(**parameters), plan or TrainingPlan())
    return model.fit(create_frame(rows), "y", weight_type="frequency", **weight)


def assert_same_tree(tree, expected, id_=0):
    node, counts = tree.nodes[id_], sum_by_class(expected.rows)
    assert node.counts == pytest.approx([counts.get(each, 0) for each in tree.classes], abs=1e-6)
    assert len(node.children) == len(expected.children)
    if node.split:
        assert tree.features[node.split.feature].name == NAMES[expected.column]
        if isinstance(node.split, CategorySplit):
            assert node.split.groups == tuple((value,) for value in expected.children)
        else:
            assert list(map(float, node.split.cuts)) == [expected.threshold]
    for child, expected_child in zip(node.children, expected.children.values(), strict=True):
        assert_same_tree(tree, expected_child, child)


@pytest.mark.parametrize(
    ("seed", "missing", "weighted", "max_bins"),
    [(13, 0, False, None), (2, 0, True, 256), (3, 0.1, False, 256), (4, 0.25, True, None)],
)
def test_pruned_and_raised(seed, missing, weighted, max_bins):
    rows = create_noisy_rows(seed, missing=missing, weighted=weighted)
    expected = NaiveC45(rows)
    assert expected.raised
    assert_same_tree(fit_c45(rows, max_bins=max_bins).tree_, expected.root)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"pruning": None}, {"prune": False}),
        ({"subtree_raising": False}, {"raising": False}),
        ({"confidence": 0.05, "min_samples_leaf": 4}, {"confidence": 0.05, "smallest": 4}),
    ],
)
def test_options(ours, theirs):
    rows = create_noisy_rows(5, missing=0.1)
    expected = NaiveC45(rows, **theirs).root
    assert len(expected.leaves()) != len(NaiveC45(rows).root.leaves())
    assert_same_tree(fit_c45(rows, max_bins=None, **ours).tree_, expected)


def test_inactive_rows_are_reactivated():
    plan = TrainingPlan(min_deactivation_rows=-(10**9))
    rows = create_noisy_rows(3, missing=0.1)
    assert_same_tree(fit_c45(rows, plan).tree_, NaiveC45(rows).root)


@pytest.mark.parametrize("seed", [103, 109, 122])
def test_no_weight_is_lost_when_fractional_rows_are_omitted(seed):
    rows = create_noisy_rows(seed, 400, missing=0.2, weighted=True)
    plan = TrainingPlan(fractions_per_row=0, min_fraction_budget=550)
    nodes = fit_c45(rows, plan, confidence=0.5).tree_.nodes
    assert len(nodes) > 20
    for node in (node for node in nodes if node.children):
        below = zip(*(nodes[child].counts for child in node.children), strict=True)
        assert list(map(sum, below)) == pytest.approx(node.counts, abs=1e-6)


def test_predict_and_sql_mix_branches_for_missing_values():
    rows, new = create_noisy_rows(6, missing=0.1), create_noisy_rows(7, missing=0.4)
    model, oracle = fit_c45(rows), NaiveC45(rows)
    expected = [pytest.approx(oracle.probabilities(values), abs=1e-6) for values, *_ in new]
    assert model.predict_proba(create_frame(new)).tolist() == expected
    with duckdb.connect() as connection:
        connection.from_df(create_frame(new).reset_index()).create("new_rows")
        scored = sorted(connection.execute(model.to_sql("new_rows")).fetchall())
    assert [list(row[-3:]) for row in scored] == expected


# The tree that Weka 3.6.14's J48 grows on fixtures/penguins.csv with its defaults, depth first.
# A split is its feature and threshold. A leaf is its class, its weight and its errors.
J48_PENGUINS = [
    ("flipper_length_mm", "206"),
    ("bill_length_mm", "43.3"),
    ("bill_length_mm", "42.3"),
    ("Adelie", 139.81, 1.41),
    ("sex",),
    ("Chinstrap", 4.02, 0.02),
    ("Adelie", 7.04, 0.02),
    ("island",),
    ("Gentoo", 2.18, 1.0),
    ("Chinstrap", 59.0, 1.0),
    ("Adelie", 2.18, 0.0),
    ("island",),
    ("Gentoo", 122.38, 0.0),
    ("Chinstrap", 6.0, 1.0),
    ("Adelie", 1.38, 0.0),
]


def test_the_penguin_tree_is_that_of_j48():
    penguins = sqltree.read(Path(__file__).parents[2] / "fixtures" / "penguins.csv")
    tree = sqltree.C45Classifier(max_bins=None).fit(penguins, "species").tree_
    actual = [
        (tree.features[node.split.feature].name, *getattr(node.split, "cuts", ()))
        if node.split
        else (tree.classes[node.label], round(node.rows, 2), round(node.rows - max(node.counts), 2))
        for node in tree.nodes
    ]
    assert actual == J48_PENGUINS
