"""Fitted estimators from saved models."""

from typing import Any

from sqltree.atomic_write import PathName
from sqltree.errors import InputError
from sqltree.estimators.base import BaseEstimator, RegressorMixin
from sqltree.estimators.ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sqltree.estimators.trees import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor
from sqltree.model.tree import Aggregation, Model, Tree
from sqltree.sources.database import Database, connect
from sqltree.sources.files import require_file
lazy from sqltree.model.serialization import read_model
lazy from sqltree.prediction.catalog import fetch_model

_ESTIMATOR_TYPES: dict[Aggregation, tuple[type[BaseEstimator], ...]] = {
    Aggregation.SINGLE: (SLIQClassifier, SLIQRegressor, ID3Classifier, C45Classifier),
    Aggregation.MEAN: (RandomForestClassifier, RandomForestRegressor),
    Aggregation.SUM: (GradientBoostingClassifier, GradientBoostingRegressor),
}
_DATABASE_SUFFIXES = (".duckdb", ".ddb", ".db")


def build_estimator(model: Model | Tree) -> Any:
    """Return the fitted estimator that the `learner` and `parameters` of `model` describe."""
    if isinstance(model, Tree):
        model = Model.from_tree(model)
    learner, parameters = model.metadata.learner, model.metadata.parameters
    types = {each.__name__: each for each in _ESTIMATOR_TYPES.get(model.aggregation, ())}
    estimator_type = types.get(learner)
    if not estimator_type or issubclass(estimator_type, RegressorMixin) != model.is_regression:
        raise InputError(f"The model is damaged: {learner!r:.40} cannot have fitted its trees.")
    estimator = estimator_type()
    if unknown := sorted(parameters.keys() - estimator.get_params().keys()):
        raise InputError(f"The model is damaged: {learner} has no parameter {unknown[0]!r:.40}.")
    return estimator.set_params(**parameters)._set_model(model)


def load(where: PathName | Database, name: str | None = None) -> Any:
    """Load a saved model as a fitted estimator of the class that saved it.

    Args:
        where: A model file, a DuckDB file, or a DuckDB database from `connect`.
        name: The model's name in a database. It may be omitted if the database has one model.
    """
    if isinstance(where, Database):
        return build_estimator(fetch_model(where.engine, name))
    file = require_file(where)
    if name is None and file.suffix.lower() not in _DATABASE_SUFFIXES:
        return build_estimator(read_model(file))
    with connect(file) as database:
        return load(database, name)
