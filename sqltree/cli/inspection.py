"""The commands `show`, `rules` and `report`."""

import json
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sqltree.atomic_write import check_output_path, write_text
from sqltree.cli.holdout_options import add_evaluation_options
from sqltree.cli.model_argument import add_model_argument
from sqltree.cli.source_options import add_source_options
from sqltree.estimators.base import BaseEstimator
from sqltree.rendering.text import render_importances
from sqltree.sources.source import Source
lazy from sqltree.inspection.rivals import render_rivals
lazy from sqltree.inspection.rule_tables import build_rule_table
lazy from sqltree.prediction.file_output import print_text, render_csv

Command = Callable[..., None]

_TREE_FORMATS = ("text", "svg", "dot")
_RULE_FORMATS = ("table", "csv", "json")

_add_replace_option = click.option("--replace", is_flag=True, help="Overwrite the output file.")
_add_positive_option = click.option(
    "--positive", metavar="CLASS", help="The class of interest. Default: the model's."
)
_add_dialect_option = click.option(
    "--dialect", default="duckdb", show_default=True, help="The SQL dialect of the rules."
)


def _add_output_options(formats: Sequence[str]) -> Callable[[Callable[..., str]], Command]:
    """Pass one of `formats` as `output_format`, and print or write the text that is returned."""

    def decorate(command: Callable[..., str]) -> Command:
        @click.option(
            "--format",
            "output_format",
            type=click.Choice(formats),
            help=f"Default: the output file's extension, or else {formats[0]}.",
        )
        @click.option("--output", "-o", metavar="FILE", help="Write to this file.")
        @_add_replace_option
        @wraps(command)
        def write_output(
            output_format: str | None, output: str | None, replace: bool, **options: Any
        ) -> None:
            options["output_format"] = output_format or _infer_format(output, formats)
            if output is None:
                print_text(command(**options))
            else:
                check_output_path(output, replace=replace)
                write_text(output, command(**options), replace=replace)

        return write_output

    return decorate


def _infer_format(output: str | None, formats: Sequence[str]) -> str:
    extension = Path(output or "").suffix.lower().removeprefix(".")
    if extension not in ("", "txt", *formats):
        raise click.UsageError(f"Give a --format for {output}: {', '.join(formats)}.")
    return extension if extension in formats else formats[0]


@click.command("show")
@add_model_argument
@click.option("--max-depth", type=click.IntRange(0), metavar="N", help="Fold deeper nodes.")
@click.option(
    "--max-leaves", type=click.IntRange(2), metavar="N", help="Fold to the N most important leaves."
)
@click.option("--full", is_flag=True, help="List every node, group, category and class.")
@click.option("--importances", is_flag=True, help="Add each column's importance.")
@click.option("--rivals", is_flag=True, help="Add each node's best splits on other columns.")
@_add_output_options(_TREE_FORMATS)
def run_show(
    model: BaseEstimator,
    output_format: str,
    full: bool,
    importances: bool,
    rivals: bool,
    **limits: int | None,
) -> str:
    """Print a model, or draw its tree."""
    if output_format != "text":
        if full or importances or rivals:
            raise click.UsageError("--full, --importances and --rivals need --format text.")
        return (model.to_svg if output_format == "svg" else model.to_dot)(**limits)
    # An ensemble's summary lists its importances already.
    is_ensemble = model.model_.is_ensemble
    sections = [model.to_text(full=full or (importances and is_ensemble), **limits)]
    if importances and not is_ensemble:
        sections.append(render_importances(model.model_))
    if rivals:
        sections.append(render_rivals(model.model_, full=full, **limits))
    return "\n\n".join(sections) + "\n"


@click.command("rules")
@add_model_argument
@add_source_options(optional=True)
@add_evaluation_options
@_add_positive_option
@click.option(
    "--sort",
    type=click.Choice(["leaf", "rate"]),
    help="Sorting by rate adds cumulative rows and gain. Default: rate with --top, else leaf.",
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Keep the first N rules.")
@click.option("--merge", is_flag=True, help="Merge sibling leaves that predict the same class.")
@click.option("--complete", is_flag=True, help="Add a rule for each inner node where rows can end.")
@_add_dialect_option
@_add_output_options(_RULE_FORMATS)
def run_rules(
    model: BaseEstimator,
    source: Source | None,
    target: str | None,
    output_format: str,
    **options: Any,
) -> str:
    """List a rule for each leaf, measured on DATA if given. CSV and JSON include the SQL."""
    table = build_rule_table(model.model_, source, target, **options)
    if output_format == "table":
        return table.render_text()
    records = table.build_json_records()
    if output_format == "csv":
        return render_csv(records)
    return json.dumps(records, indent=2, ensure_ascii=False) + "\n"


@click.command("report")
@add_model_argument
@add_source_options(optional=True)
@add_evaluation_options
@_add_positive_option
@click.option("--by", metavar="PERIOD", help="Chart stability over this column or SQL expression.")
@click.option("--title", metavar="TEXT", help="The report's title.")
@_add_dialect_option
@click.option("--output", "-o", required=True, metavar="FILE", help="The HTML file to write.")
@_add_replace_option
def run_report(
    model: BaseEstimator, source: Source | None, target: str | None, output: str, **options: Any
) -> None:
    """Write a self-contained HTML report, with metrics from DATA if given."""
    model.report(output, source, target, **options)
    click.echo(f"Wrote {output}.", err=True)
