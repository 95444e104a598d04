"""Seeded single trees with every form of split, rows to score, and a naive reference predictor."""

import random
import sqlite3

import duckdb

from sqltree.estimators.loading import build_estimator
from sqltree.model.labels import CostMatrix
from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import CategorySplit, Fallback, Model, Node, RangeSplit, Tree

WORDS = ["a", "A", "it's", 'say "no"', "back\\slash", "${x}", "年龄", "", " a", "nul\0"]
FEATURES = (
    Feature(Column("Net Pay", DataType.FLOAT64), False),
    Feature(Column('x"y', DataType.INTEGER), False),
    Feature(Column("leaf", DataType.TEXT), True),
)
_COLUMN_DEFINITIONS = '"Net Pay" DOUBLE, "x""y" BIGINT, leaf TEXT COLLATE NOCASE'
_THRESHOLDS = [[step / 10 for step in range(-9, 10)], range(-9, 10)]


def build_tree_estimator(seed, splits=12, *, classes=("a", "A", "=1+1"), costs=()):
    """Return an estimator with a random tree of `splits` splits. No `classes` means a regressor."""
    rng, nodes = random.Random(seed), []

    def add_subtree(split_count):
        node_id = len(nodes)
        nodes.append(None)
        split, children = None, []
        if split_count:
            split, branch_count = _draw_split(rng)
            branches = [rng.randrange(branch_count) for _ in range(split_count - 1)]
            children = [add_subtree(branches.count(branch)) for branch in range(branch_count)]
        counts = [rng.choice([0, rng.uniform(1, 50)]) for _ in classes or "a"]
        counts[rng.randrange(len(counts))] += rng.uniform(1, 50)
        total = sum(counts)
        estimate = tuple(count / total for count in counts) if classes else (rng.gauss(0, 9),)
        label = CostMatrix(costs).choose_label(estimate) if classes else None
        counts = tuple(counts) if classes else ()
        nodes[node_id] = Node(total, counts, estimate, label, 0.0, split, tuple(children))
        return node_id

    add_subtree(splits)
    learner = "C45Classifier" if classes else "SLIQRegressor"
    target = Column("y", DataType.TEXT if classes else DataType.FLOAT64)
    inputs = tuple(feature.name for feature in FEATURES)
    metadata = Metadata(learner, target, classes, FEATURES, inputs, {}, costs)
    return build_estimator(Model.from_tree(Tree(metadata, tuple(nodes))))


def _draw_split(rng):
    feature, width = rng.randrange(3), rng.choice([1, 2, 2, 2, 3, 4])
    missing = width if width == 1 else rng.choice([*range(width + 1), *Fallback, Fallback.SPREAD])
    branch_count = width + (missing == width)
    if feature < 2:
        thresholds = sorted(rng.sample(_THRESHOLDS[feature], width - 1))
        return RangeSplit(feature, tuple(map(repr, thresholds)), missing), branch_count
    words = rng.sample(WORDS, 7)
    groups = [tuple(words[index::width]) for index in range(width)] + [()] * (branch_count - width)
    unseen = rng.choice([*range(branch_count), *Fallback])
    return CategorySplit(feature, tuple(groups), missing, unseen), branch_count


def draw_tree_rows(seed, count=200):
    """Return `count` tuples of `FEATURES`, with missing, infinite and unseen values."""
    rng = random.Random(seed)
    choices = [
        [*_THRESHOLDS[0], None, None, None, float("nan"), float("inf"), float("-inf")],
        [*_THRESHOLDS[1], None, None, None],
        [*WORDS, "unseen", None],
    ]
    return [tuple(map(rng.choice, choices)) for _ in range(count)]


def store_tree_rows(dialect, rows):
    """Return a "duckdb" or "sqlite" connection whose table `t` holds `rows`."""
    connection = duckdb.connect() if dialect == "duckdb" else sqlite3.connect(":memory:")
    connection.execute(f"CREATE TABLE t ({_COLUMN_DEFINITIONS})")
    placeholders = ", ".join(["(?, ?, ?)"] * len(rows))
    connection.execute(f"INSERT INTO t VALUES {placeholders}", [*row for row in rows])
    return connection


def traverse_tree(tree, row):
    """Return the id of the last node that `row` reaches undivided, and the row's estimate."""
    if row[2] is not None:
        row = (*row[:2], _match_category(tree, row[2]))
    return _traverse_subtree(tree, row, 0)


def _traverse_subtree(tree, row, node_id):
    node = tree.nodes[node_id]
    outcome = _find_outcome(node.split, row[node.split.feature]) if node.split else Fallback.STAY
    if outcome is Fallback.STAY:
        return node_id, list(node.estimate)
    if outcome is not Fallback.SPREAD:
        return _traverse_subtree(tree, row, node.children[outcome])
    total = sum(tree.nodes[child].rows for child in node.children)
    weighted_estimates = [
        [tree.nodes[child].rows / total * each for each in _traverse_subtree(tree, row, child)[1]]
        for child in node.children
    ]
    return node_id, [sum(each) for each in zip(*weighted_estimates, strict=True)]


def _match_category(tree, text):
    """Return the category of `tree` that `text` matches, None if it is missing, or `text`."""
    splits = [node.split for node in tree.nodes if isinstance(node.split, CategorySplit)]
    categories = {*group for split in splits for group in split.groups}
    if text in categories:
        return text
    if not text:
        return None
    similar = [each for each in categories if each.strip().lower() == text.strip().lower()]
    if len(similar) > 1 and len({each.strip() for each in categories}) == len(categories):
        similar = [each for each in similar if each.strip() == text.strip()]
    return similar[0] if len(similar) == 1 else text


def _find_outcome(split, value):
    if value is None or value != value:
        return split.missing
    if isinstance(split, RangeSplit):
        return sum(value > float(threshold) for threshold in split.cuts)
    branches = (branch for branch, group in enumerate(split.groups) if value in group)
    return next(branches, split.unseen)
