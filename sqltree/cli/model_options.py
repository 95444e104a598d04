"""The options that describe a model to fit. They are named after the Python parameters."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from sqltree.estimators.base import BaseEstimator
from sqltree.estimators.ensembles import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sqltree.estimators.trees import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor

Command = Callable[..., None]

_CLASSIFIERS: dict[str, type[BaseEstimator]] = {
    "sliq": SLIQClassifier,
    "id3": ID3Classifier,
    "c45": C45Classifier,
    "forest": RandomForestClassifier,
    "boosting": GradientBoostingClassifier,
}
_REGRESSORS: dict[str, type[BaseEstimator]] = {
    "sliq": SLIQRegressor,
    "forest": RandomForestRegressor,
    "boosting": GradientBoostingRegressor,
}


def _parse_value(text: str) -> Any:
    """Parse `none`, JSON such as a number or a mapping, or else keep the text."""
    try:
        return None if text.lower() == "none" else json.loads(text)
    except ValueError:
        return text


_PARAMETERS = {
    "max_depth": ("N", "The maximum number of splits on a path."),
    "min_samples_leaf": ("N", "The minimum rows in a leaf, or a fraction of all rows."),
    "max_leaf_nodes": ("N", "Keep the best subtree with at most this many leaves."),
    "max_bins": ("N|none", "Bins for each numeric column. `none` tries every threshold."),
    "pruning": ("NAME|none", "SLIQ: mdl, full, partial or hybrid. C4.5: error."),
    "size_penalty": ("X", "How much accuracy a larger tree must gain under mdl. 1 by default."),
    "max_node_samples": ("N|none", "The rows on which a large node's split is chosen."),
    "confidence": ("CF", "C4.5's pruning confidence. Lower prunes more."),
    "subtree_raising": ("true|false", "Whether C4.5's pruning may raise subtrees."),
    "class_weight": ("balanced|JSON", 'Weights by class, such as {"yes": 5}.'),
    "costs": ("JSON", 'Costs by true then predicted class, such as {"yes": {"no": 5}}.'),
    "monotonic_cst": ("JSON", 'The direction of each feature\'s effect, such as {"age": 1}.'),
    "forced_splits": ("JSON", 'The first splits, such as {"feature": "age", "threshold": 40}.'),
    "n_estimators": ("N", "A forest's trees, or the maximum number of boosting iterations."),
    "max_features": ("N|sqrt|none", "Ensembles: the count or fraction of features per node."),
    "max_samples": ("N|none", "Ensembles: the count or fraction of rows per tree."),
    "max_rows": ("N|none", "Ensembles: sample a larger table once to this many rows."),
    "random_state": ("N", "Ensembles: the seed of all sampling."),
    "learning_rate": ("X", "Boosting: the factor for each tree's values."),
    "l2_regularization": ("X", "Boosting: the penalty on a leaf's squared value."),
    "early_stopping": ("true|false", "Boosting: whether to stop at the lowest validation loss."),
}


def add_column_options(*, target_required: bool = True) -> Callable[[Command], Command]:
    """Return a decorator that passes `target`, optional unless `target_required`, and `columns`."""

    def add_options(command: Command) -> Command:
        names: dict[str, Any] = {"multiple": True, "metavar": "COLUMNS"}

        @click.option(
            "--target", "-t", required=target_required, metavar="COLUMN", help="What to predict."
        )
        @click.option("--features", **names, help="Use only these columns, separated by commas.")
        @click.option("--exclude", **names, help="Leave these columns out.")
        @click.option("--categorical", **names, help="Split these by value, not by order.")
        @click.option("--sample-weight", metavar="COLUMN", help="The column of sample weights.")
        @click.option(
            "--weight-type",
            type=click.Choice(["auto", "frequency", "importance"]),
            default="auto",
            help="Whether weights count rows, or only their ratios matter. Inferred by default.",
        )
        @wraps(command)
        def collect_columns(sample_weight: str | None, weight_type: str, **options: Any) -> None:
            known = {column.name for column in options["source"].columns}
            lists = ("features", "exclude", "categorical")
            columns = {name: parse_column_names(options.pop(name), known) for name in lists}
            command(
                columns=columns | {"sample_weight": sample_weight, "weight_type": weight_type},
                **options,
            )

        return collect_columns

    return add_options


def add_model_options(command: Command) -> Command:
    """Decorate `command` as `add_column_options` does, and also pass an unfitted `model`."""

    @click.option(
        "--algorithm",
        type=click.Choice(list(_CLASSIFIERS)),
        default="sliq",
        help="sliq by default.",
    )
    @click.option("--regression", is_flag=True, help="Predict a number, not a class.")
    @_add_parameter_options
    @wraps(command)
    def create_model(algorithm: str, regression: bool, **options: Any) -> None:
        if regression and algorithm not in _REGRESSORS:
            raise click.UsageError("--regression needs --algorithm sliq, forest or boosting.")
        estimator_type = (_REGRESSORS if regression else _CLASSIFIERS)[algorithm]
        texts = {name: options.pop(name) for name in _PARAMETERS}
        parameters = {name: _parse_value(text) for name, text in texts.items() if text is not None}
        for name in parameters.keys() - estimator_type().get_params().keys():
            raise click.UsageError(
                f"{_format_flag(name)} does not apply to {estimator_type.__name__}."
            )
        command(model=estimator_type(**parameters), **options)

    return add_column_options()(create_model)


def _add_parameter_options(command: Command) -> Command:
    for name, (metavar, text) in reversed(_PARAMETERS.items()):
        command = click.option(_format_flag(name), metavar=metavar, help=text)(command)
    return command


def _format_flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def parse_column_names(given: tuple[str, ...], known: set[str]) -> list[str] | None:
    """Split the `given` option values at commas, except those that are `known` column names."""
    lists = ([text] if text in known else map(str.strip, text.split(",")) for text in given)
    return [name for names in lists for name in names] or None
