"""Predictions as NumPy arrays, in the order of the source's rows."""

from collections.abc import Callable, Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from sqltree.engines.duckdb import DuckDBEngine
from sqltree.model.schema import DataType
from sqltree.model.tree import Model, Node, Tree
from sqltree.prediction.inputs import create_prediction_builder, warn_unseen_categories
from sqltree.queries.expressions import build_alias
from sqltree.queries.literals import build_literal
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.sources.source import Source

type _BuildItems = Callable[[PredictionBuilder], Sequence[exp.Expr]]


def predict_leaves(model: Model, source: Source) -> NDArray[np.intp]:
    """Return each row's terminal node id. For an ensemble, the result has a column per tree."""
    builder = create_prediction_builder(model, source)
    if builder.model.is_ensemble:
        return _fetch_array(builder, source, builder.build_ensemble_leaves()).astype(np.intp)
    return _fetch_array(builder, source, [builder.build_leaf()])[:, 0].astype(np.intp)


def predict_estimates(model: Model, source: Source) -> NDArray[Any]:
    """Return a matrix of each row's class probabilities, or of its predicted number alone."""
    build_items = PredictionBuilder.build_estimates
    with source.engine.open_job():
        return _predict_matrix(model, source, lambda node: node.estimate, build_items, float)


def predict_labels(model: Model, source: Source) -> NDArray[Any]:
    """Return the index of each row's predicted class."""
    with source.engine.open_job():
        return _predict_matrix(
            model, source, lambda node: [node.label], lambda x: [x.build_class_index()], np.intp
        )[:, 0]


def convert_class_labels(model: Model | Tree) -> NDArray[Any]:
    """Return the class labels of `model` in the target's own type."""
    kind, classes = model.target.kind, model.classes
    if kind is DataType.TEXT:
        return np.array(classes, dtype=object)
    if kind is DataType.BOOLEAN:
        return np.array([text == "true" for text in classes])
    if kind.is_float:
        return np.array(classes, dtype=str(kind))
    if kind is DataType.INTEGER:
        integers = [int(text) for text in classes]
        return np.array(integers, dtype=np.int64 if max(map(abs, integers)) < 2**63 else object)
    if kind in (DataType.DECIMAL, DataType.UUID):
        return np.array([(UUID if kind is DataType.UUID else Decimal)(text) for text in classes])
    values = exp.Array(expressions=[build_literal(text, model.target) for text in classes])
    query = exp.Select(expressions=[build_alias(exp.Explode(this=values), "label")])
    with closing(DuckDBEngine.open()) as engine:
        if kind in (DataType.DATE, DataType.TIME, DataType.TIME_TZ):
            return np.array([label for (label,) in engine.run(query)], dtype=object)
        return np.asarray(engine.fetch_frame(query)["label"])


def _predict_matrix(
    model: Model,
    source: Source,
    get_node_values: Callable[[Node], Sequence[Any]],
    build_items: _BuildItems,
    dtype: type,
) -> NDArray[Any]:
    warn_unseen_categories(model, source)
    if not model.is_ensemble:
        # Node ids are the least to fetch, and they determine the result unless a row is divided.
        builder = create_prediction_builder(model, source)
        node_ids = _fetch_array(builder, source, [builder.build_node_id()])[:, 0].astype(np.intp)
        fractional_nodes = list(builder.fractional_nodes)
        if not (fractional_nodes and np.isin(node_ids, fractional_nodes).any()):
            node_values: NDArray[Any] = np.array([*map(get_node_values, builder.tree.nodes)], dtype)
            return np.asarray(node_values[node_ids])
    builder = create_prediction_builder(model, source)
    return _fetch_array(builder, source, build_items(builder)).astype(dtype, copy=False)


def _fetch_array(
    builder: PredictionBuilder, source: Source, items: Sequence[exp.Expr]
) -> NDArray[Any]:
    columns = [build_alias(item, f"item_{index}") for index, item in enumerate(items)]
    query = builder.build_select(source.rows, columns)
    with source.engine.open_job():
        return source.engine.fetch_frame(query).to_numpy(copy=True)
