"""The commands that measure models: `evaluate`, `sizes`, `cv`, `drift` and `compare`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import wraps
from pathlib import Path
from typing import Any

import click

from sqltree.atomic_write import check_not_input, check_output_path
from sqltree.cli.holdout_options import Command, add_evaluation_options, add_weight_options
from sqltree.cli.model_argument import add_model_argument, add_plain_model_argument
from sqltree.cli.model_options import add_model_options
from sqltree.cli.source_options import add_source_options
from sqltree.estimators.base import BaseEstimator
from sqltree.estimators.loading import load
from sqltree.sources.database import Database
from sqltree.sources.files import read
from sqltree.sources.source import Source
lazy from sqltree.evaluation import compare_models
lazy from sqltree.evaluation.display import Result

_add_by_option = click.option(
    "--by", metavar="EXPRESSION", help="List each value of this column or SQL expression."
)


def _print_result(command: Callable[..., Result]) -> Command:
    """Print the result that `command` returns, as text or with `--json` as JSON."""

    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(command)
    def run_command(as_json: bool, **options: Any) -> None:
        result = command(**options)
        click.echo(result.to_json() if as_json else result)

    return run_command


@click.command("evaluate")
@add_model_argument
@add_source_options
@add_evaluation_options
@_add_by_option
@click.option("--positive", metavar="CLASS", help="The class for ROC AUC, gains and thresholds.")
@_print_result
def run_evaluate(
    model: BaseEstimator, source: Source, target: str | None, **options: Any
) -> Result:
    """Evaluate a model on a file, or on a TABLE of a database."""
    return model.evaluate(source, target, **options)


@click.command("sizes")
@add_model_argument
@add_source_options(optional=True)
@add_evaluation_options
@click.option("--size", type=int, multiple=True, metavar="N", help="List this size. Repeatable.")
@_print_result
def run_sizes(
    model: BaseEstimator,
    source: Source | None,
    target: str | None,
    sample_weight: str | None,
    size: tuple[int, ...],
) -> Result:
    """List a tree's metrics at each size: in training, and on DATA if given."""
    return model.size_table(source, target, sample_weight=sample_weight, sizes=size or None)


@click.command("cv")
@add_source_options
@add_model_options
@click.option(
    "--folds", type=int, default=5, show_default=True, metavar="K", help="The number of folds."
)
@click.option(
    "--key", multiple=True, metavar="COLUMN", help="Keep the rows that share its value in one fold."
)
@click.option("--seed", type=int, default=0, metavar="N", help="Choose different folds.")
@click.option("--metric", metavar="NAME", help="What chooses the size. By default, brier or rmse.")
@click.option("--size", type=int, multiple=True, metavar="N", help="Try this size. Repeatable.")
@click.option("--output", "-o", metavar="FILE", help="Save the model, a tree at its best size.")
@click.option("--simplest", is_flag=True, help="Save the smallest size that is about as good.")
@click.option("--replace", is_flag=True, help="Overwrite a saved model.")
@_print_result
def run_cv(
    source: Source,
    model: BaseEstimator,
    target: str,
    columns: dict[str, Any],
    size: tuple[int, ...],
    output: str | None,
    simplest: bool,
    replace: bool,
    **options: Any,
) -> Result:
    """Cross-validate in the database, to estimate a model's metrics or to choose a tree's size."""
    if output is not None:
        check_output_path(output, replace=replace)
    elif simplest:
        raise click.UsageError("--simplest needs --output.")
    result = model.cross_validate(source, target, sizes=size or None, **options, **columns)
    if output is not None:
        leaves = result.simplest_leaves if simplest else result.best_leaves
        (result.model.cut_back(leaves) if leaves else result.model).save(output, replace=replace)
    return result


@click.command("drift")
@add_plain_model_argument
@add_source_options
@click.option(
    "--reference",
    metavar="TABLE_OR_FILE",
    help="Compare every feature with these rows: a table of the same database, or a file.",
)
@click.option("--reference-query", metavar="SELECT", help="Compare with this query's rows.")
@_add_by_option
@add_weight_options
@click.option(
    "--fail-above",
    type=click.FloatRange(0),
    metavar="PSI",
    help="Exit with code 1 if any listed PSI is above this.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def run_drift(
    model: BaseEstimator,
    source: Source,
    reference: str | None,
    reference_query: str | None,
    fail_above: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how far DATA has moved from the training rows or a reference. Needs no labels."""
    if reference and reference_query:
        raise click.UsageError("Give --reference or --reference-query, not both.")
    with ExitStack() as stack:
        baseline = None
        if reference_query:
            baseline = Database(source.engine).sql(reference_query)
        elif reference and (source.retyped or Path(reference).is_file()):
            baseline = read(reference)
            stack.enter_context(closing(baseline.engine))
        elif reference:
            baseline = Database(source.engine).table(reference)
        drift = model.detect_drift(source, reference=baseline, **options)
    click.echo(drift.to_json() if as_json else drift)
    if fail_above is not None and drift.max_psi > fail_above:
        raise click.ClickException(f"PSI {drift.max_psi:.4f} is above --fail-above {fail_above:g}.")


@click.command("compare")
@add_plain_model_argument
@click.argument("challenger")
@click.option("--challenger-name", metavar="NAME", help="Which, if CHALLENGER is a DuckDB file.")
@add_source_options
@add_evaluation_options
@click.option("--positive", metavar="CLASS", help="The class for ROC AUC.")
@click.option("--output", "-o", metavar="FILE", help="Write the rows whose prediction changes.")
@click.option("--replace", is_flag=True, help="Overwrite the file if it exists.")
@_print_result
def run_compare(
    model: BaseEstimator,
    challenger: str,
    challenger_name: str | None,
    source: Source,
    target: str | None,
    output: str | None,
    replace: bool,
    **options: Any,
) -> Result:
    """Compare the model CHALLENGER with MODEL on the same rows."""
    if output is not None:
        check_not_input(output, [challenger], "the model being read")
        check_output_path(output, replace=replace)
    models = {"baseline": model, "challenger": load(challenger, challenger_name)}
    comparison = compare_models(models, source, target, **options)
    if output is not None:
        comparison.select_changed_rows().to_file(output, replace=replace)
    return comparison
