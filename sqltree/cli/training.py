"""The commands `fit` and `describe`."""

import json
from dataclasses import asdict
from typing import Any

import click

from sqltree.atomic_write import FileKind, check_output_path
from sqltree.cli.holdout_options import Holdout, add_holdout_options
from sqltree.cli.model_argument import add_threshold_option, apply_threshold
from sqltree.cli.model_options import add_column_options, add_model_options, parse_column_names
from sqltree.cli.prediction import writes_database
from sqltree.cli.source_options import add_source_options
from sqltree.estimators.base import BaseEstimator
from sqltree.inspection.describe import describe
from sqltree.prediction.catalog import check_storable
from sqltree.prediction.file_output import print_text
from sqltree.sources.database import Database
from sqltree.sources.source import Source


@click.command("fit")
@add_source_options(writes=writes_database)
@add_model_options
@click.option(
    "--positive", metavar="CLASS", help="The class of interest. Default: the rarer of two."
)
@click.option(
    "--group-by",
    multiple=True,
    metavar="COLUMNS",
    help="Fit a tree for each value of these columns.",
)
@add_threshold_option
@add_holdout_options
@click.option("--output", "-o", metavar="FILE", help="Save the model as JSON.")
@click.option("--store", metavar="NAME", help="Store the model in the DuckDB file, by this name.")
@click.option("--replace", is_flag=True, help="Overwrite a saved or stored model.")
def run_fit(
    source: Source,
    model: BaseEstimator,
    target: str,
    columns: dict[str, Any],
    positive: str | None,
    group_by: tuple[str, ...],
    threshold: float | None,
    holdout: Holdout | None,
    output: str | None,
    store: str | None,
    replace: bool,
) -> None:
    """Learn a tree from a file, or from a TABLE of a database, and print it."""
    if output is not None:
        check_output_path(output, replace=replace, kind=FileKind.MODEL)
    if store is not None:
        if source.engine.name == ":memory:":
            raise click.UsageError("--store needs a TABLE of a DuckDB file.")
        check_storable(source.engine, store, replace=replace)
    training, held_out = holdout(source) if holdout else (source, None)
    groups = parse_column_names(group_by, {column.name for column in source.columns})
    model.fit(training, target, **columns, positive=positive, group_by=groups)
    apply_threshold(model, threshold)
    if output is not None:
        model.save(output, replace=replace)
    if store is not None:
        model.save(Database(source.engine), store, replace=replace)
    print_text(model.to_text() + "\n")
    if held_out:
        print_text(f"\n{model.evaluate(held_out)}\n")


@click.command("describe")
@add_source_options
@add_column_options(target_required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
def run_describe(
    source: Source, target: str | None, columns: dict[str, Any], as_json: bool
) -> None:
    """List each column's role in a fit, and why any column is left out."""
    description = describe(source, target, **columns)
    text = json.dumps(asdict(description), indent=2) if as_json else description
    print_text(f"{text}\n")
