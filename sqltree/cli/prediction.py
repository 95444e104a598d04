"""The commands that score rows and export scoring SQL."""

import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import click

from sqltree.cli.model_argument import add_model_argument
from sqltree.cli.model_options import parse_column_names
from sqltree.cli.source_options import add_source_options
from sqltree.estimators.base import BaseEstimator
from sqltree.sources.database import connect
from sqltree.sources.source import Source
lazy from sqltree.prediction.file_output import print_rows, print_text
lazy from sqltree.prediction.scored import Scored, prepare_output

type Command = Callable[..., None]

_FILE_NAME = re.compile(r"\.(csv|tsv|parquet|jsonl?|ndjson|xlsx?|duckdb)(\.gz)?$", re.IGNORECASE)

_add_keep_option = click.option(
    "--keep", multiple=True, metavar="COLUMNS", help="Output only these input columns."
)
_add_reason_count_option = click.option(
    "--reasons", type=int, metavar="N", help="Add N reasons for each row."
)


def writes_database(options: Mapping[str, Any]) -> bool:
    """Return whether a command's `options` need the database to be writable."""
    return any(options.get(name) for name in ("to_table", "to_view", "store"))


def _parse_reason_texts(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    if invalid := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"expected FEATURE=TEXT, not {invalid[0]!r}.")
    return dict(value.split("=", 1) for value in values)


def add_reason_options(command: Command) -> Command:
    """Add the options that choose and word the reasons."""
    command = click.option(
        "--reason-text",
        "reason_texts",
        multiple=True,
        callback=_parse_reason_texts,
        metavar="FEATURE=TEXT",
        help="The text of the reasons for this feature.",
    )(command)
    return click.option(
        "--direction",
        type=click.Choice(["increase", "decrease", "both"]),
        help="Which effects are reasons. By default increase, or both for a regressor.",
    )(command)


def add_row_output_options(command: Callable[..., Scored]) -> Command:
    """Add the output options, pass `keep` to `command`, and write the rows that it returns.

    Apply it below `add_source_options(writes=writes_database)`.
    """

    @_add_keep_option
    @click.option("--output", "-o", metavar="FILE", help="Write a .csv, .tsv or .parquet file.")
    @click.option("--to-table", metavar="NAME", help="Create a table in the database.")
    @click.option("--to-view", metavar="NAME", help="Create a view in the database.")
    @click.option("--replace", is_flag=True, help="Replace an existing file, table or view.")
    @click.option("--raw-text", is_flag=True, help="In CSV, do not escape spreadsheet formulas.")
    @wraps(command)
    def write_output(
        keep: tuple[str, ...],
        output: str | None,
        to_table: str | None,
        to_view: str | None,
        replace: bool,
        raw_text: bool,
        **options: Any,
    ) -> None:
        if sum(destination is not None for destination in (output, to_table, to_view)) > 1:
            raise click.UsageError("Give only one of --output, --to-table and --to-view.")
        column_names = {column.name for column in options["source"].columns}
        rows = command(keep=parse_column_names(keep, column_names), **options)
        if to_table is not None:
            rows.to_table(to_table, replace=replace)
            click.echo(f"Wrote the table {to_table}.", err=True)
        elif to_view is not None:
            rows.to_view(to_view, replace=replace)
            click.echo(f"Created the view {to_view}.", err=True)
        elif output is not None:
            rows.to_file(output, replace=replace, raw_text=raw_text)
        else:
            print_rows(prepare_output(rows), raw_text=raw_text)

    return write_output


@click.command("predict")
@add_model_argument
@add_source_options(writes=writes_database)
@add_row_output_options
@_add_reason_count_option
def run_predict(model: BaseEstimator, source: Source, **options: Any) -> Scored:
    """Score a file, or a TABLE of a database, in place. By default, print CSV."""
    return model.scored(source, **options)


@click.command("explain")
@add_model_argument
@add_source_options(writes=writes_database)
@add_reason_options
@add_row_output_options
@click.option("--reasons", default=3, show_default=True, metavar="N", help="Reasons for each row.")
@click.option("--positive", metavar="CLASS", help="The class to explain. By default the model's.")
def run_explain(model: BaseEstimator, source: Source, **options: Any) -> Scored:
    """Give each row's prediction and its main reasons. By default, print CSV."""
    return model.explain(source, **options)


@click.command("sql")
@add_model_argument
@click.argument("table")
@click.option("--dialect", default="duckdb", show_default=True, help="The SQL dialect.")
@click.option(
    "--format",
    type=click.Choice(["sql", "dbt"]),
    default="sql",
    show_default=True,
    help="With dbt, TABLE is a dbt model, source.table or a Jinja expression.",
)
@_add_keep_option
@_add_reason_count_option
@add_reason_options
def run_sql(model: BaseEstimator, table: str, keep: tuple[str, ...], **options: Any) -> None:
    """Print one SELECT that scores TABLE, which is the name of a table in your database."""
    if _FILE_NAME.search(table):
        raise click.UsageError(
            f"TABLE is a table's name, and {table} looks like a file. Score a file with predict. "
            "If it is a table, put its last part in double quotes."
        )
    kept_names = parse_column_names(keep, set(model.model_.metadata.inputs))
    print_text(model.to_sql(table, keep=kept_names, **options) + "\n")


@click.command("macro")
@add_model_argument
@click.argument("database")
@click.argument("name")
@click.option("--replace", is_flag=True, help="Replace an existing macro.")
@_add_reason_count_option
def run_macro(model: BaseEstimator, database: str, name: str, **options: Any) -> None:
    """Create a macro in a DuckDB file, so that FROM NAME('loans') scores any table."""
    with connect(database, read_only=False) as connection:
        model.to_macro(connection, name, **options)
