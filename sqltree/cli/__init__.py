"""The `sqltree` command: its subcommands, warnings and exit codes."""

import gc
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from sqltree.atomic_write import exit_on_termination
from sqltree.cli import editing, evaluation, inspection, prediction, training
from sqltree.errors import SqlTreeError, SqlTreeWarning, format_message
from sqltree.version import __version__

_INTERRUPTED_EXIT_CODE = 130


@contextmanager
def _print_warnings() -> Iterator[None]:
    """Print each distinct `SqlTreeWarning` once to stderr, without a source location."""
    printed: set[str] = set()
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any) -> None:
        if not issubclass(category, SqlTreeWarning):
            show_default(message, category, *args)
        elif str(message) not in printed:
            printed.add(str(message))
            click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings(action="always", category=SqlTreeWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn each error into click's one-line message and exit code."""
    try:
        yield
    except SqlTreeError as error:
        raise click.ClickException(str(error)) from error
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.ClickException as error:
        # Usage errors quote the arguments, which may include a URL with a password.
        error.message = format_message(error.message)  # type: ignore[misc]
        raise
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED_EXIT_CODE)


class _CommandGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Imported modules live as long as the process, so the collector need not scan them.
        gc.freeze()
        gc.set_threshold(100_000)
        with exit_on_termination():
            return super().__call__(*args, **kwargs)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _translate_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _translate_errors(), _print_warnings():
            return super().invoke(ctx)


@click.group("sqltree", cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="sqltree")
def main() -> None:
    """Learn a decision tree from a table, in place, and score with plain SQL."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may be unable to encode column names and categories.
        sys.stdout.reconfigure(encoding="utf-8")


for module in (training, editing, prediction, evaluation, inspection):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
