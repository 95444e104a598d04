"""Learn a small, readable decision tree from a database table, in place."""

from sqltree.errors import SqlTreeError, SqlTreeWarning
from sqltree.estimators.ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sqltree.estimators.loading import load
from sqltree.estimators.trees import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor
from sqltree.evaluation import compare_models
from sqltree.inspection.describe import describe
from sqltree.sources.database import connect
from sqltree.sources.files import read
from sqltree.version import __version__

__all__ = [
    "C45Classifier",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "ID3Classifier",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "SLIQClassifier",
    "SLIQRegressor",
    "SqlTreeError",
    "SqlTreeWarning",
    "__version__",
    "compare_models",
    "connect",
    "describe",
    "load",
    "read",
]
