"""The MODEL argument, and the option that sets a model's decision threshold."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from sqltree.atomic_write import check_not_input
from sqltree.errors import InputError
from sqltree.estimators.base import BaseEstimator, ClassifierMixin
from sqltree.estimators.loading import load

Command = Callable[..., None]

add_threshold_option = click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="PROBABILITY",
    help="Predict the positive class where its probability is at least this.",
)


def apply_threshold(model: BaseEstimator, threshold: float | None) -> None:
    """Set the decision threshold of `model`, unless `threshold` is None."""
    if threshold is not None:
        if not isinstance(model, ClassifierMixin):
            raise InputError("--threshold needs a classifier, not a regression model.")
        model.set_threshold(threshold)


def add_plain_model_argument(command: Command) -> Command:
    """Add MODEL, and pass the loaded `model` to `command`. Apply it above `add_source_options`."""

    @click.argument("model")
    @click.option("--model-name", metavar="NAME", help="Which model, if MODEL is a DuckDB file.")
    @wraps(command)
    def load_model(model: str, model_name: str | None, **options: Any) -> None:
        if output := options.get("output"):
            check_not_input(output, [model], "the model being read")
        command(model=load(model, model_name), **options)

    return load_model


def add_model_argument(command: Command) -> Command:
    """As `add_plain_model_argument`, with `--threshold` to override the saved threshold."""

    @add_threshold_option
    @wraps(command)
    def override_threshold(model: BaseEstimator, threshold: float | None, **options: Any) -> None:
        apply_threshold(model, threshold)
        command(model=model, **options)

    return add_plain_model_argument(override_threshold)
