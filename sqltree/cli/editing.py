"""The commands that change a saved model: `cut`, `edit` and `refit`."""

import csv
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from sqltree.atomic_write import FileKind, check_output_path
from sqltree.cli.holdout_options import add_weight_options
from sqltree.cli.model_argument import (
    Command,
    add_model_argument,
    add_plain_model_argument,
    apply_threshold,
)
from sqltree.cli.source_options import add_source_options
from sqltree.estimators.base import BaseEstimator
from sqltree.prediction.file_output import print_text
from sqltree.sources.source import Source
lazy from sqltree.evaluation import find_recorded_holdout


def _add_output_options(edit_model: Callable[..., BaseEstimator]) -> Command:
    """Print the model that `edit_model` returns, and save it if `--output` is given."""

    @click.option("--output", "-o", metavar="FILE", help="Save the new model as JSON.")
    @click.option("--replace", is_flag=True, help="Overwrite a saved model.")
    @wraps(edit_model)
    def output_model(output: str | None, replace: bool, **options: Any) -> None:
        if output is not None:
            check_output_path(output, replace=replace, kind=FileKind.MODEL)
        model = edit_model(**options)
        if output is not None:
            model.save(output, replace=replace)
        print_text(model.to_text() + "\n")

    return output_model


def _add_data_options(command: Command) -> Command:
    """Pass the target and weight, and narrow `source` to the fit's training rows if it has them."""

    @click.option("--target", "-t", metavar="COLUMN", help="The target. By default, as in fit.")
    @click.option("--all-rows", is_flag=True, help="Also use the rows that the fit held out.")
    @add_weight_options
    @wraps(command)
    def select_rows(
        model: BaseEstimator, source: Source | None, all_rows: bool, **options: Any
    ) -> None:
        if source and not all_rows and find_recorded_holdout(model.model_, source):
            for split in model.model_.metadata.holdout or ():
                source = source.apply_split(split)
            note = "Using the model's training rows. Pass --all-rows to use every row."
            click.echo(note, err=True)
        command(model=model, source=source, **options)

    return select_rows


@click.command("cut")
@add_model_argument
@click.option("--leaves", type=int, required=True, metavar="N", help="The maximum leaf count.")
@_add_output_options
def run_cut(model: BaseEstimator, leaves: int) -> BaseEstimator:
    """Cut a model back to its best subtree of a size, and print it."""
    return model.cut_back(leaves)


@click.command("edit")
@add_plain_model_argument
@add_source_options(optional=True)
@_add_data_options
@click.option("--prune", type=int, multiple=True, metavar="NODE", help="Make this node a leaf.")
@click.option("--split", type=int, metavar="NODE", help="Split this node on the rows of DATA.")
@click.option("--feature", metavar="COLUMN", help="Split on this feature, not the best one.")
@click.option("--threshold", metavar="VALUE", help="Send the feature's values up to this left.")
@click.option(
    "--categories", multiple=True, metavar="VALUES", help="Send these left, separated by commas."
)
@click.option(
    "--decision-threshold",
    type=click.FloatRange(0, 1),
    metavar="PROBABILITY",
    help="Predict the positive class where its probability is at least this.",
)
@_add_output_options
def run_edit(
    model: BaseEstimator,
    source: Source | None,
    target: str | None,
    sample_weight: str | bool | None,
    prune: tuple[int, ...],
    split: int | None,
    feature: str | None,
    threshold: str | None,
    categories: tuple[str, ...],
    decision_threshold: float | None,
) -> BaseEstimator:
    """Prune or split nodes of a model, or set its decision threshold, and print it.

    NODE is an id in the printed tree. A category that contains a comma is quoted as in CSV.
    """
    if (split is None and (feature or threshold or categories)) or (split is None) != (
        source is None
    ):
        raise click.UsageError("DATA and --split need each other, and --feature needs both.")
    if prune and split is not None:
        raise click.UsageError("Give --prune or --split, not both: each renumbers the nodes.")
    if not prune and split is None and decision_threshold is None:
        raise click.UsageError("Give --prune, --split or --decision-threshold.")
    # Pruning renumbers only the later nodes.
    for node in sorted(set(prune), reverse=True):
        model = model.prune_node(node)
    if split is not None:
        values = [*row for row in csv.reader(categories, skipinitialspace=True)] or None
        model = model.split_node(
            split, source, feature, threshold, values, y=target, sample_weight=sample_weight
        )
    apply_threshold(model, decision_threshold)
    return model


@click.command("refit")
@add_model_argument
@add_source_options
@_add_data_options
@_add_output_options
def run_refit(
    model: BaseEstimator, source: Source, target: str | None, sample_weight: str | bool | None
) -> BaseEstimator:
    """Keep a model's splits, recompute its counts and predictions on DATA, and print it."""
    return model.refit(source, target, sample_weight=sample_weight)
