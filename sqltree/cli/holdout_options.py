"""The options that hold rows out, and the default of reusing a model's holdout."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from sqltree.errors import format_message
from sqltree.estimators.base import BaseEstimator
from sqltree.sources.holdouts import format_holdout
from sqltree.sources.source import Source
lazy from sqltree.evaluation import find_recorded_holdout

Command = Callable[..., None]
Holdout = Callable[[Source], tuple[Source, Source]]


def add_holdout_options(command: Command) -> Command:
    """Pass `holdout` to `command`: None, or a function that splits a source in two."""

    @click.option("--holdout", type=float, metavar="FRACTION", help="Hold this share of rows out.")
    @click.option(
        "--holdout-key",
        multiple=True,
        metavar="COLUMN",
        help="Keep the rows that share this column's value on one side.",
    )
    @click.option("--holdout-seed", type=int, metavar="N", help="Choose a different split.")
    @click.option("--holdout-where", metavar="CONDITION", help="Hold out the rows that meet this.")
    @wraps(command)
    def parse_holdout(
        holdout: float | None,
        holdout_key: tuple[str, ...],
        holdout_seed: int | None,
        holdout_where: str | None,
        **options: Any,
    ) -> None:
        if holdout is not None and holdout_where is not None:
            raise click.UsageError("Give --holdout or --holdout-where, not both.")
        if holdout is None and (holdout_key or holdout_seed is not None):
            raise click.UsageError("--holdout-key and --holdout-seed need --holdout.")
        split: Holdout | None = None
        if holdout is not None:
            split = partial(
                Source.holdout, fraction=holdout, key=holdout_key, seed=holdout_seed or 0
            )
        elif holdout_where is not None:
            split = partial(Source.holdout, where=holdout_where)
        command(holdout=split, **options)

    return parse_holdout


def add_weight_options(command: Command) -> Command:
    """Pass `sample_weight` to `command`: a column name, False for none, or None for the fit's."""

    @click.option("--sample-weight", metavar="COLUMN", help="The weights. By default, as in fit.")
    @click.option("--unweighted", is_flag=True, help="Ignore the fit's weight column.")
    @wraps(command)
    def parse_weight(sample_weight: str | None, unweighted: bool, **options: Any) -> None:
        if unweighted and sample_weight is not None:
            raise click.UsageError("Give --sample-weight or --unweighted, not both.")
        command(sample_weight=False if unweighted else sample_weight, **options)

    return parse_weight


def add_evaluation_options(command: Command) -> Command:
    """Narrow `source` to the rows to evaluate `model` on, and pass `target` and `sample_weight`.

    Apply it below the decorators that provide `model` and `source`. If `source` is the data that
    the fit split, the default is the fit's held-out rows.
    """

    @add_holdout_options
    @click.option("--all-rows", is_flag=True, help="Do not apply the model's own holdout.")
    @click.option(
        "--target", "-t", metavar="COLUMN", help="The true values. By default, as in fit."
    )
    @add_weight_options
    @wraps(command)
    def select_rows(
        model: BaseEstimator,
        source: Source | None,
        holdout: Holdout | None,
        all_rows: bool,
        **options: Any,
    ) -> None:
        if holdout and all_rows:
            raise click.UsageError("Give a holdout or --all-rows, not both.")
        if source is None:
            if holdout or options["target"] or options["sample_weight"]:
                raise click.UsageError("--holdout, --target and --sample-weight need DATA.")
        elif holdout:
            source = holdout(source)[1]
        elif not all_rows and (held_out := find_recorded_holdout(model.model_, source)):
            source = held_out
            note = f"Using the model's holdout ({format_holdout(source.splits[-1])})."
            click.echo(format_message(f"{note} Pass --all-rows to use every row."), err=True)
        command(model=model, source=source, **options)

    return select_rows
