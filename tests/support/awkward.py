"""Tables and models with awkward names and values. Each engine loads the tables from Arrow."""

import math
import random
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
from random_models import wrap_model

from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import Aggregation, CategorySplit, Fallback, Model, Node, RangeSplit, Tree

LABELS = ["R&D <new>", "a", "A"]
TEXTS = [*"aAB", "b ", "it's", "back\\slash", "50%", "${spark.app.id}", "é", "年", "a\nb", ""]
TARGETS = ["Label", "Net Pay", "id", "weight"]
"""The columns that are not features."""

DATA_TYPES = {
    pa.int32(): DataType.INTEGER,
    pa.int64(): DataType.INTEGER,
    pa.float32(): DataType.FLOAT32,
    pa.float64(): DataType.FLOAT64,
    pa.decimal128(9, 2): DataType.DECIMAL,
    pa.bool_(): DataType.BOOLEAN,
    pa.string(): DataType.TEXT,
    pa.date32(): DataType.DATE,
    pa.timestamp("us"): DataType.TIMESTAMP,
    pa.timestamp("us", "UTC"): DataType.TIMESTAMP_TZ,
}


def build_awkward_table(row_count=400, seed=0):
    """Return a table of `TARGETS` and of features that all influence them."""
    rng = random.Random(seed)

    def draw_column(draw_value, arrow_type, null_rate=0.1):
        values = [None if rng.random() < null_rate else draw_value() for _ in range(row_count)]
        return pa.array(values, arrow_type)

    def choose_from(*values):
        return lambda: rng.choice(values)

    def add_nan(draw_value):
        return lambda: math.nan if rng.random() < 0.1 else draw_value()

    def draw_instant():
        return datetime(2021, 10, 31, tzinfo=UTC) + timedelta(seconds=rng.randrange(8000) * 1.25)

    def draw_date():
        return date(2020, 1, 1) + timedelta(rng.randrange(900))

    features = {
        "order": draw_column(add_nan(lambda: rng.gauss(0, 1)), pa.float64()),
        "a.b": draw_column(add_nan(lambda: rng.randrange(30) / 10), pa.float32()),
        'x"y`z': draw_column(choose_from(*TEXTS), pa.string()),
        "年龄": draw_column(lambda: rng.randrange(-20, 90), pa.int32()),
        "class": draw_column(draw_date, pa.date32()),
        "100%": draw_column(lambda: Decimal(rng.randrange(-999, 9999)) / 100, pa.decimal128(9, 2)),
        "rows": draw_column(choose_from(True, False), pa.bool_()),
        "value": draw_column(lambda: 2**53 + rng.randrange(40), pa.int64()),
        "Seen At": draw_column(draw_instant, pa.timestamp("us", "UTC")),
        "skewed": draw_column(lambda: rng.lognormvariate(0, 5), pa.float64(), null_rate=0),
        "Shop": draw_column(choose_from("north", "North", "south", "West"), pa.string(), 0),
    }
    scores = [
        sum(map(_compute_effect, row.values())) + rng.gauss(0, 0.3)
        for row in pa.table(features).to_pylist()
    ]
    sorted_scores = sorted(scores)
    labels = [LABELS[sorted_scores.index(score) * len(LABELS) // row_count] for score in scores]
    return pa.table(
        {
            "id": pa.array(range(row_count), pa.int64()),
            **features,
            "weight": draw_column(choose_from(0.0, 0.3, 1.0, 2.5), pa.float64(), null_rate=0),
            "Net Pay": pa.array(scores),
            "Label": pa.array([None, *labels[1:]]),
        }
    )


def _compute_effect(value):
    match value:
        case None:
            return 0.5
        case str():
            return value.islower()
        case datetime():
            return value.hour >= 1
        case date():
            return value.year > 2020
        case bool():
            return value
        case int():
            return value % 2**53 > 20
    return value > 0.8


def build_column(name, arrow_type):
    """Return the model's `Column` for an Arrow column."""
    sizes = (9, 2) if pa.types.is_decimal(arrow_type) else ()
    return Column(name, DATA_TYPES[arrow_type], *sizes)


def format_constants(array):
    """Return the distinct values of an Arrow array in ascending order, as a model stores them."""
    values = sorted({value for value in array.to_pylist() if value is not None and value == value})
    if array.type == pa.float32():
        return [f"{value:.6g}" for value in values]
    if pa.types.is_timestamp(array.type):
        texts = (f"{value:%F %T.%f}".rstrip("0").rstrip(".") for value in values)
        return [text + ("+00" if array.type.tz else "") for text in texts]
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


def build_awkward_estimator(table, structure, target, classes=(), *, seed=0, split_count=14):
    """Return a random model whose splits use the values in the columns of `table`, but for `id`.

    `structure` is "tree" (multiway, with fallbacks), "grouped" (by the last two columns), "forest"
    or "boosting". `target` is a `DataType`, and no `classes` means a regression.
    """
    rng = random.Random(seed)
    columns = [build_column(field.name, field.type) for field in table.schema if field.name != "id"]
    constants = [format_constants(table[column.name]) for column in columns]
    features = tuple(Feature(column, not column.kind.is_ordered) for column in columns)
    names = tuple(column.name for column in columns)
    learner = "C45Classifier" if classes else "SLIQRegressor"
    metadata = Metadata(learner, Column("y", target), tuple(classes), features, names)
    is_binary = structure in ("forest", "boosting")
    # Cycling through the features puts every one of them in the model.
    feature_order = [
        index for _ in range(split_count * 9) for index in rng.sample(range(len(names)), len(names))
    ]

    def draw_split():
        feature = feature_order.pop()
        values = constants[feature]
        width = 2 if is_binary else min(rng.choice([2, 2, 3]), len(values))
        outcomes = [*range(width), *(Fallback if structure == "tree" else ())]
        if features[feature].categorical:
            listed = rng.sample(values, max(width, len(values) * 3 // 4))
            groups = tuple(tuple(listed[index::width]) for index in range(width))
            return CategorySplit(feature, groups, rng.choice(outcomes), rng.choice(outcomes)), width
        thresholds = sorted(rng.sample(values, width - 1), key=values.index)
        return RangeSplit(feature, tuple(thresholds), rng.choice(outcomes)), width

    def add_subtree(nodes, remaining_splits):
        node_id = len(nodes)
        if structure == "boosting" or not classes:
            nodes.append(Node(rng.uniform(1, 9), (), (rng.gauss(0, 1),), None))
        else:
            counts = tuple(rng.uniform(1, 9) for _ in classes)
            estimate = tuple(count / sum(counts) for count in counts)
            nodes.append(Node(sum(counts), counts, estimate, estimate.index(max(estimate))))
        if remaining_splits:
            split, width = draw_split()
            branches = [rng.randrange(width) for _ in range(remaining_splits - 1)]
            children = tuple(add_subtree(nodes, branches.count(each)) for each in range(width))
            nodes[node_id] = replace(nodes[node_id], split=split, children=children)
        return node_id

    def draw_trees(tree_count, tree_split_count):
        node_lists = [[] for _ in range(tree_count)]
        for nodes in node_lists:
            add_subtree(nodes, tree_split_count)
        return tuple(Tree(metadata, tuple(nodes)) for nodes in node_lists)

    if structure == "tree":
        return wrap_model(Model(metadata, draw_trees(1, split_count)))
    trees = draw_trees(6, split_count // 3)
    if structure == "grouped":
        keys = [(first, second) for first in [*constants[-2], None] for second in constants[-1]]
        groups = {"group_columns": tuple(columns[-2:]), "group_keys": tuple(rng.sample(keys, 5))}
        return wrap_model(Model(metadata, trees, **groups))
    if structure == "forest":
        return wrap_model(Model(metadata, trees, Aggregation.MEAN))
    scores = tuple(rng.gauss(0, 0.3) for _ in range(len(classes) if len(classes) > 2 else 1))
    return wrap_model(Model(metadata, trees, Aggregation.SUM, scores))


def build_identifying_estimator(column, constants, **metadata):
    """Return a one-split regressor that predicts the index of the branch that a value takes.

    Each of `constants` is a category or the upper bound of a range. The next branch takes unseen
    or greater values, and the last takes missing values.
    """
    count, is_categorical = len(constants), not column.kind.is_ordered
    if is_categorical:
        split = CategorySplit(0, (*((each,) for each in constants), (), ()), count + 1, count)
    else:
        split = RangeSplit(0, tuple(constants), count + 1)
    root = Node(count + 2.0, (), (0.0,), None, split=split, children=tuple(range(1, count + 3)))
    leaves = (Node(1.0, (), (float(branch),), None) for branch in range(count + 2))
    target, features = Column("y", DataType.FLOAT64), (Feature(column, is_categorical),)
    metadata = Metadata("SLIQRegressor", target, (), features, (column.name,), **metadata)
    return wrap_model(Model.from_tree(Tree(metadata, (root, *leaves))))
