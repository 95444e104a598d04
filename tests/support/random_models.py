"""Seeded ensembles and grouped models, rows to score, and a naive reference predictor."""

import math
import random
import sqlite3
from contextlib import contextmanager
from dataclasses import replace

import duckdb
import pandas as pd
import pytest

import sqltree
from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import Aggregation, CategorySplit, Model, Node, RangeSplit, Tree
from sqltree.queries.prediction import lists, router

CITIES = ["Oslo", "it's", "{{a}}", "{#", "年龄", "{% endraw %}"]
FEATURES = (
    Feature(Column("Net Pay", DataType.FLOAT64), False),
    Feature(Column("age", DataType.INTEGER), False),
    Feature(Column("city", DataType.TEXT), True),
)
GROUP_COLUMNS = (Column("region", DataType.TEXT), Column("tier", DataType.INTEGER))
GROUP_KEYS = (("north", "1"), ("north", None), (None, None), ("South", "2"))
COLUMN_NAMES = [column.name for column in (*FEATURES, *GROUP_COLUMNS)]
_THRESHOLDS = [[step / 10 for step in range(-9, 10)], range(-9, 10)]


def build_random_model(kind, class_count, *, tree_count=6, split_count=5, seed=0, **metadata):
    """Return a "forest", "boosting" or "grouped" `Model`. `class_count=0` is a regression."""
    rng, classes = random.Random(seed), tuple("abcdefghijklmnopqrstuvwxyz"[:class_count])
    metadata = Metadata(
        "SLIQClassifier" if classes else "SLIQRegressor",
        Column("y", DataType.TEXT if classes else DataType.FLOAT64),
        classes,
        FEATURES,
        tuple(feature.name for feature in FEATURES),
        **metadata,
    )

    def create_node():
        if kind == "boosting" or not classes:
            return Node(10.0, (), (rng.gauss(0, tree_count**-0.5),), None)
        counts = tuple(rng.uniform(0, 9) for _ in classes)
        estimate = tuple(count / sum(counts) for count in counts)
        return Node(sum(counts), counts, estimate, estimate.index(max(estimate)))

    def add_subtree(nodes, split_count):
        node_id = len(nodes)
        nodes.append(create_node())
        if split_count:
            left_count = rng.randrange(split_count)
            sizes = (left_count, split_count - 1 - left_count)
            children = tuple(add_subtree(nodes, size) for size in sizes)
            nodes[node_id] = replace(nodes[node_id], split=_draw_split(rng), children=children)
        return node_id

    def create_trees(count):
        node_lists = [[] for _ in range(count)]
        for index, nodes in enumerate(node_lists):
            add_subtree(nodes, 0 if index == 1 else split_count)
        return tuple(Tree(metadata, tuple(nodes)) for nodes in node_lists)

    if kind == "grouped":
        trees = create_trees(len(GROUP_KEYS) + 1)
        return Model(metadata, trees, group_columns=GROUP_COLUMNS, group_keys=GROUP_KEYS)
    if kind == "forest":
        return Model(metadata, create_trees(tree_count), Aggregation.MEAN)
    scores = tuple(rng.gauss(0, 0.3) for _ in range(class_count if class_count > 2 else 1))
    return Model(metadata, create_trees(tree_count), Aggregation.SUM, scores)


def build_random_estimator(*arguments, **options):
    """Return an estimator that holds `build_random_model(...)`."""
    return wrap_model(build_random_model(*arguments, **options))


def wrap_model(model):
    """Return an estimator that scores with `model`, whatever its kind."""
    return getattr(sqltree, model.metadata.learner)()._set_model(model)


def _draw_split(rng):
    feature = rng.randrange(3)
    if feature < 2:
        return RangeSplit(feature, (repr(rng.choice(_THRESHOLDS[feature])),), rng.randrange(2))
    cities = rng.sample(CITIES, 5)
    groups = (tuple(cities[:2]), tuple(cities[2:]))
    return CategorySplit(feature, groups, rng.randrange(2), rng.randrange(2))


def draw_rows(row_count=120, seed=0):
    """Return tuples of `COLUMN_NAMES`, with missing values, unseen cities and unseen groups."""
    rng = random.Random(seed)
    choices = [
        [*_THRESHOLDS[0], None, None],
        [*_THRESHOLDS[1], None, None],
        [*CITIES, "Lima", None],
        ["north", "South", "west", None],
        [1, 2, None],
    ]
    return [tuple(map(rng.choice, choices)) for _ in range(row_count)]


def store_rows(dialect, rows, database=":memory:"):
    """Return a "duckdb" or "sqlite" connection whose table `t` holds `rows`."""
    connection = (duckdb if dialect == "duckdb" else sqlite3).connect(database)
    columns = '"Net Pay" DOUBLE, age BIGINT, city TEXT, region TEXT, tier INTEGER'
    connection.execute(f"CREATE TABLE t ({columns})")
    placeholders = ", ".join(["(?, ?, ?, ?, ?)"] * len(rows))
    connection.execute(f"INSERT INTO t VALUES {placeholders}", [*row for row in rows])
    return connection


def fetch_frame(connection, query):
    """Return the result of `query` as a DataFrame."""
    cursor = connection.execute(query)
    names = [description[0] for description in cursor.description]
    return pd.DataFrame(cursor.fetchall(), columns=names)


def find_path(tree, row):
    """Return the ids of the nodes that `row` visits in a binary tree."""
    path = [0]
    while split := tree.nodes[path[-1]].split:
        value = row[split.feature]
        if value is None:
            branch = split.missing
        elif isinstance(split, RangeSplit):
            branch = value > float(split.cuts[0])
        else:
            matches = [index for index, group in enumerate(split.groups) if value in group]
            [branch] = matches or [split.unseen]
        path.append(tree.nodes[path[-1]].children[branch])
    return path


def find_tree_index(model, row):
    """Return the index of the tree that serves the group of `row`."""
    key = tuple(None if value is None else str(value) for value in row[3:])
    return model.group_keys.index(key) if key in model.group_keys else len(model.group_keys)


def compute_scores(model, row):
    """Return the raw scores of a boosted model, or the estimate of any other."""
    estimates = [tree.nodes[find_path(tree, row)[-1]].estimate for tree in model.trees]
    if model.is_grouped:
        return list(estimates[find_tree_index(model, row)])
    if model.aggregation is Aggregation.MEAN:
        return [math.fsum(values) / len(values) for values in zip(*estimates, strict=True)]
    step = len(model.initial_scores)
    return [
        initial + math.fsum(estimate[0] for estimate in estimates[index::step])
        for index, initial in enumerate(model.initial_scores)
    ]


def compute_estimate(model, row):
    """Return the class probabilities of `row`, or its predicted number alone."""
    scores = compute_scores(model, row)
    if model.aggregation is not Aggregation.SUM or model.is_regression:
        return scores
    scores = [0.0, *scores] if len(scores) == 1 else scores
    weights = [math.exp(score - max(scores)) for score in scores]
    return [weight / sum(weights) for weight in weights]


@contextmanager
def force_joins(*, use_lists=False):
    """Route every model as a large one: by joins, or with `use_lists` by DuckDB's list lookups."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "MIN_PACKED_LEAVES", 2)
        if use_lists:
            patch.setattr(router, "SLOW_LEAVES_PER_LEVEL", 0)
        else:
            patch.setattr(router, "LARGE_LEAVES_PER_LEVEL", 0)
            patch.setattr(lists, "MAX_STAGES", 0)
        yield
