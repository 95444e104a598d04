"""Measures fitted models with aggregate queries: metrics, sizes, drift and comparisons."""

lazy from sqltree.evaluation.aggregates import Cell, choose_reported_class
lazy from sqltree.evaluation.comparison import Comparison, compare_models
lazy from sqltree.evaluation.cross_validation import CrossValidation, cross_validate_estimator
lazy from sqltree.evaluation.curves import compute_wilson_interval
lazy from sqltree.evaluation.drift import Drift, detect_drift
lazy from sqltree.evaluation.inputs import find_recorded_holdout
lazy from sqltree.evaluation.metrics import (
    evaluate_model,
    evaluate_training_rows,
    get_group_name,
    score_model,
)
lazy from sqltree.evaluation.results import ClassEvaluation, Evaluation, RegressionEvaluation
lazy from sqltree.evaluation.sizes import (
    SizeTable,
    build_size_table,
    validate_leaf_count,
    validate_metric,
)

__all__ = [
    "Cell",
    "ClassEvaluation",
    "Comparison",
    "CrossValidation",
    "Drift",
    "Evaluation",
    "RegressionEvaluation",
    "SizeTable",
    "build_size_table",
    "choose_reported_class",
    "compare_models",
    "compute_wilson_interval",
    "cross_validate_estimator",
    "detect_drift",
    "evaluate_model",
    "evaluate_training_rows",
    "find_recorded_holdout",
    "get_group_name",
    "score_model",
    "validate_leaf_count",
    "validate_metric",
]
