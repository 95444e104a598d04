"""Small forests, boosted models and grouped models, assembled from fitted trees."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import Aggregation, Model, Tree


def generate_rows(seed, class_count=2, row_count=1_500, shift=0.0):
    """Return rows whose target `y` depends on `x`, `z` and `shop`. 0 classes is a regression."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(shift, 1, row_count), rng.normal(size=row_count)
    shop = rng.choice(["north", "south", "west"], row_count, p=[0.5, 0.3, 0.2])
    signal = 1.5 * x + z + (shop == "west") + rng.normal(size=row_count)
    edges = {2: [1.0], 3: [-1.0, 1.5]}.get(class_count)
    y = np.array(["a", "b", "c"])[np.digitize(signal, edges)] if edges else signal + 100
    weight, month = rng.uniform(0, 3, row_count), rng.integers(1, 4, row_count)
    return pd.DataFrame({"x": x, "z": z, "shop": shop, "y": y, "w": weight, "month": month})


@cache
def fit_tree(seed, class_count=2, max_depth=4):
    """Return a tree fitted to `generate_rows(seed, class_count)`."""
    estimator = sqltree.SLIQClassifier if class_count else sqltree.SLIQRegressor
    rows = generate_rows(seed, class_count)
    return estimator(max_depth=max_depth, pruning=None).fit(rows, "y", features=["x", "z", "shop"])


@cache
def build_composite(kind, class_count=2):
    """Return an estimator that holds a "forest", "boosting" or "grouped" model."""
    members = [fit_tree(seed, class_count) for seed in range(3)]
    metadata = members[0].model_.metadata
    trees = tuple(Tree(metadata, member.tree_.nodes) for member in members)
    if kind == "forest":
        model = Model(metadata, trees, Aggregation.MEAN)
    elif kind == "grouped":
        group_columns = (Column("month", DataType.INTEGER),)
        model = Model(metadata, trees, group_columns=group_columns, group_keys=(("1",), ("2",)))
    else:
        indexes = {0: [0], 2: [1], 3: [0, 1, 2]}[class_count]
        trees = tuple(_convert_to_stage(tree, index) for tree in trees for index in indexes)
        initial_scores = tuple(-0.1 * index for index in indexes) if class_count else (100.0,)
        model = Model(metadata, trees, Aggregation.SUM, initial_scores)
    return build_estimator(members[0].model_)._set_model(model)


def _convert_to_stage(tree, index):
    root_value, scale = tree.nodes[0].estimate[index], 2 if tree.classes else 0.3
    nodes = (
        replace(
            node, counts=(), label=None, estimate=(scale * (node.estimate[index] - root_value),)
        )
        for node in tree.nodes
    )
    return Tree(tree.metadata, tuple(nodes))
