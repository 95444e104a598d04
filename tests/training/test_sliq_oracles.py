"""SLIQ against a naive learner and scikit-learn."""

import random
from collections import Counter

import duckdb
import naive_sliq
import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import sqltree
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.model.tree import RangeSplit

NAMES = ["few", "real", "word", "wide", "code"]
CATEGORICAL = {"word", "code"}


def draw_rows(seed, count=70):
    draw = random.Random(seed)
    classes, missing = draw.choice([2, 2, 3, 5]), draw.choice([0, 0.15])
    rows = []
    for _ in range(count):
        row = {
            "few": draw.randrange(4),
            "real": round(draw.gauss(0, 1), 1),
            "word": draw.choice("abcdeF"),
            "wide": draw.randrange(25) * 10**6,
            "code": draw.choice([3, 5, 900]),
        }
        signal = row["few"] + (row["real"] > 0) + (row["word"] in "ad")
        label = (signal if draw.random() < 0.6 else draw.randrange(classes)) % classes
        rows.append(
            {k: None if draw.random() < missing else v for k, v in row.items()} | {"y": label}
        )
    return rows


def store_rows(rows):
    connection = duckdb.connect()
    connection.execute(
        "CREATE TABLE t (few INT, real DOUBLE, word TEXT, wide BIGINT, code INT, y INT)"
    )
    connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?)", [[*r.values()] for r in rows])
    return sqltree.connect(connection).table("t")


def find_branch(tree, split, row):
    value = row[tree.features[split.feature].name]
    if value is None:
        return split.missing
    if isinstance(split, RangeSplit):
        return sum(value > float(cut) for cut in split.cuts)
    return next(at for at, group in enumerate(split.groups) if str(value) in group)


def walk_with_rows(tree, rows):
    reached = {0: rows}
    for id_, node in enumerate(tree.nodes):
        yield node, reached[id_]
        for at, child in enumerate(node.children):
            reached[child] = [
                row for row in reached[id_] if find_branch(tree, node.split, row) == at
            ]


def assert_exact_counts(tree, rows):
    for node, own in walk_with_rows(tree, rows):
        counts = Counter(str(row["y"]) for row in own)
        assert node.counts == tuple(counts[label] for label in tree.classes)


@pytest.mark.parametrize("seed", range(12))
def test_exhaustive_search_finds_the_naive_learners_splits(seed):
    rows = draw_rows(seed)
    model = sqltree.SLIQClassifier(max_bins=None, pruning=None)
    tree = model.fit(store_rows(rows), "y", categorical=["code"]).tree_

    assert_exact_counts(tree, rows)
    for node, own in walk_with_rows(tree, rows):
        expected = naive_sliq.find_best_split(own, NAMES, CATEGORICAL)
        assert (expected is None) == (node.split is None)
        if expected is None:
            continue
        gain, (name, *choice) = expected
        assert tree.features[node.split.feature].name == name
        assert (
            naive_sliq.compute_gain(own, lambda row, s=node.split: find_branch(tree, s, row) == 0)
            == gain
        )
        assert node.gain == pytest.approx(float(gain), abs=1e-8)
        if name not in CATEGORICAL and node.split.cuts:
            cut, missing_left = choice
            assert float(node.split.cuts[0]) == cut
            assert missing_left in (None, node.split.missing == 0)


@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_leaf_is_respected_and_nothing_better_is_missed(seed):
    rows, names = draw_rows(seed), ["few", "real", "wide"]
    model = sqltree.SLIQClassifier(max_bins=None, pruning=None, min_samples_leaf=6)
    for node, own in walk_with_rows(model.fit(store_rows(rows), "y", features=names).tree_, rows):
        expected = naive_sliq.find_best_split(own, names, (), smallest=6)
        assert len(own) >= 6
        assert (node.gain if node.split else None) == (
            expected and pytest.approx(float(expected[0]))
        )


@pytest.mark.parametrize("seed", range(4))
def test_coarse_bins_are_opened_until_every_leaf_is_pure_or_cannot_be_split(seed):
    rows = draw_rows(seed)
    model = sqltree.SLIQClassifier(max_bins=2, pruning=None)
    tree = model.fit(store_rows(rows), "y", features=["real", "wide"]).tree_

    assert_exact_counts(tree, rows)
    for node, own in walk_with_rows(tree, rows):
        assert node.split or naive_sliq.find_best_split(own, ["real", "wide"], ()) is None


@pytest.mark.parametrize("learner", ["SLIQClassifier", "SLIQRegressor", "C45Classifier"])
@pytest.mark.parametrize("seed", [0, 1, 5])
def test_the_large_table_plan_gives_the_small_table_plans_tree(monkeypatch, learner, seed):
    table = store_rows(draw_rows(seed, count=600))
    model = getattr(sqltree, learner)(max_bins=8, max_depth=5, pruning=None)
    plain = model.fit(table, "y").tree_
    monkeypatch.setattr(DuckDBEngine, "grouping_sets_from", 0)
    statements = []
    assert model.fit(table, "y", trace=statements.append).tree_.nodes == plain.nodes
    assert any("GROUPING SETS" in sql and "histograms" in sql for sql in statements)


@pytest.mark.parametrize(("classes", "depth"), [(2, 5), (4, 4)])
def test_training_impurity_equals_scikit_learns_on_tie_free_numbers(classes, depth):
    draw = np.random.default_rng(classes)
    features = draw.normal(size=(3000, 4)).astype(np.float32)
    labels = (np.abs(features[:, 0] * features[:, 1] + draw.normal(size=3000)) * 2).astype(int)
    labels = np.minimum(labels, classes - 1)
    theirs = DecisionTreeClassifier(max_depth=depth, random_state=0).fit(features, labels).tree_
    model = sqltree.SLIQClassifier(max_depth=depth, max_bins=None, pruning=None)
    ours = model.fit(features, labels).tree_

    leaves = [ours.nodes[leaf] for leaf in ours.leaves]
    impurity = sum(
        leaf.rows - sum(count**2 for count in leaf.counts) / leaf.rows for leaf in leaves
    )
    expected = (theirs.impurity * theirs.n_node_samples)[theirs.children_left < 0].sum()
    assert impurity == pytest.approx(expected, rel=1e-9)


def test_many_categories_of_many_classes_are_grouped_by_class():
    table = pd.DataFrame({"city": [f"c{i % 40}" for i in range(800)]})
    model = sqltree.SLIQClassifier().fit(table, [i % 40 % 4 for i in range(800)])
    assert [model.tree_.nodes[leaf].rows for leaf in model.tree_.leaves] == [200] * 4


@pytest.mark.parametrize("learner", ["SLIQClassifier", "SLIQRegressor"])
def test_row_order_and_threads_do_not_change_the_tree(learner):
    trees = []
    for threads, order in [(1, "i"), (4, "hash(i)")]:
        database = sqltree.connect(":memory:", threads=threads)
        rows = database.sql(f"""
            SELECT
                if(i % 11 = 0, NULL, sin(i)) AS x, exp(9 * cos(3 * i)) AS skewed,
                'k' || hash(i) % 30 AS word, DATE '2020-01-01' + CAST(i % 900 AS INT) AS day,
                0.1 + i % 7 / 3 AS w, CAST(sin(i) + cos(3 * i) + hash(i) % 30 / 30 AS INT) AS y
            FROM range(260000) AS r(i) ORDER BY {order}""")
        trees.append(getattr(sqltree, learner)(max_depth=4).fit(rows, "y", sample_weight="w").tree_)
    assert trees[0] == trees[1]
    assert len(trees[0].leaves) == 16
