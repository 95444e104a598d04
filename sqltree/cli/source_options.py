"""The command-line arguments that select a command's input rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, overload

import click

from sqltree.engines.servers import is_server_address
from sqltree.errors import InputError, format_message
from sqltree.prediction.file_output import check_not_source_file
from sqltree.sources.database import Database, connect
from sqltree.sources.files import find_files, read
from sqltree.sources.files.formats import FileFormat, detect_format
from sqltree.sources.files.options import TYPES, format_option, merge_options
from sqltree.sources.source import Source

Command = Callable[..., None]
Options = dict[str, Any]

_MAX_LISTED_TABLES = 10


def _parse_delimiter(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text or "", text)


def _parse_types(_: click.Context, __: click.Parameter, pairs: tuple[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("Write it as COLUMN=TYPE.")
    return dict(pair.rsplit("=", 1) for pair in pairs)


_ROW_COUNT = {"type": click.IntRange(0), "metavar": "N"}
_FILE_OPTIONS: dict[str, Options] = {
    "delimiter": {
        "metavar": "CHAR|tab|space",
        "callback": _parse_delimiter,
        "help": "The character between cells.",
    },
    "encoding": {"metavar": "NAME", "help": "A text file's encoding, if not UTF-8."},
    "decimal": {"type": click.Choice([".", ","]), "help": "A file's decimal mark."},
    "date_format": {"metavar": "FORMAT", "help": "A file's date format, such as %d/%m/%Y."},
    "skip": {**_ROW_COUNT, "help": "The number of rows above a file's header."},
    "skip_footer": {**_ROW_COUNT, "help": "The number of rows to drop at the end of a file."},
    "header": {"default": None, "help": "Whether a file has a header. Detected by default."},
    "sheet": {"metavar": "NAME", "help": "The workbook's sheet."},
    "missing": {"multiple": True, "metavar": "TEXT", "help": "A cell value that means missing."},
    "types": {
        "multiple": True,
        "metavar": "COLUMN=TYPE",
        "callback": _parse_types,
        "help": f"Read a file's column as one of: {', '.join(TYPES)}.",
    },
    "keep_text": {
        "is_flag": True,
        "default": None,
        "help": "Keep case variants apart, and keep markers such as NA, in a file's text columns.",
    },
}
_DUCKDB_OPTIONS: dict[str, Options] = {
    "memory_limit": {"metavar": "SIZE", "help": "Spill to disk beyond this size, such as 2GB."},
    "threads": {"type": click.IntRange(1), "metavar": "N", "help": "The number of threads."},
    "temp_directory": {"metavar": "DIRECTORY", "help": "The directory for spilled data."},
}


@overload
def add_source_options(command: Command, *, optional: bool = ...) -> Command: ...
@overload
def add_source_options(
    *, optional: bool = ..., writes: Callable[[Options], object] = ...
) -> Callable[[Command], Command]: ...
def add_source_options(
    command: Command | None = None,
    *,
    optional: bool = False,
    writes: Callable[[Options], object] = lambda options: False,
) -> Any:
    """Add `DATA [TABLE]` and their options, and call the command with an open `source`.

    If the command has a loaded `model`, its recorded reading options are the defaults.

    Args:
        command: The function to decorate.
        optional: Whether DATA may be omitted, in which case `source` is None.
        writes: Tells from the other options whether to open a database for writing.
    """
    if command is None:
        return partial(add_source_options, optional=optional, writes=writes)

    @wraps(command)
    def run_command(
        data: str | None, table: str | None, query: str | None, show_sql: bool, **options: Any
    ) -> None:
        if table and query:
            raise click.UsageError("Give a TABLE or --query, not both.")
        values = {name: options.pop(name) for name in _FILE_OPTIONS}
        given = {name: value for name, value in values.items() if value not in (None, (), {})}
        settings = {name: options.pop(name) for name in _DUCKDB_OPTIONS}
        settings["trace"] = (lambda sql: click.echo(f"{sql};\n", err=True)) if show_sql else None
        opened: AbstractContextManager[Source | None]
        if data is None:
            if query:
                raise click.UsageError("--query needs DATA, the database to run it on.")
            opened = nullcontext()
        elif table or query or is_server_address(data) or _get_format(data) is FileFormat.DATABASE:
            for name in given:
                raise click.UsageError(f"{_format_flag(name)} applies to files, not to a database.")
            opened = _open_database(data, table, query, read_only=not writes(options), **settings)
        else:
            opened = _open_file(data, options.get("model"), given, settings)
        with opened as source:
            if output := options.get("output"):
                check_not_source_file(output, source)
            command(source=source, **options)

    decorators = [
        click.argument("data", required=not optional),
        click.argument("table", required=False),
        click.option("--query", metavar="SELECT", help="Use a query's rows instead of a TABLE."),
        *(
            click.option(_format_flag(name), **attributes)
            for name, attributes in (_FILE_OPTIONS | _DUCKDB_OPTIONS).items()
        ),
        click.option("--show-sql", is_flag=True, help="Print each statement to stderr."),
    ]
    decorated: Command = run_command
    for decorator in reversed(decorators):
        decorated = decorator(decorated)
    return decorated


def _format_flag(name: str) -> str:
    return "--header/--no-header" if name == "header" else f"--{name.replace('_', '-')}"


def _get_format(data: str) -> FileFormat | None:
    file = Path(data).expanduser()
    return None if is_server_address(data) or not file.is_file() else detect_format(file)


@contextmanager
def _open_file(data: str, model: Any, given: Options, settings: Options) -> Iterator[Source]:
    recorded: Options = {}
    if model and detect_format(find_files(data)[0]) is not FileFormat.PARQUET:
        recorded = dict(model.model_.metadata.reading_options)
    options = merge_options(recorded, given)
    if reused := [
        name for name in recorded if name in options and options[name] != given.get(name)
    ]:
        listed = ", ".join(format_option(name, options[name]) for name in reused)
        click.echo(format_message(f"Reading {data} with the model's options: {listed}."), err=True)
    # The file may lack a column of the recorded `types`, which `read` would reject.
    options["types"] = given.get("types")
    source = read(data, **options, **settings)
    with closing(source.engine):
        yield source.apply_types((), (), recorded) if "types" in recorded else source


@contextmanager
def _open_database(
    data: str, table: str | None, query: str | None, **settings: Any
) -> Iterator[Source]:
    if is_server_address(data) and not (table or query):
        raise click.UsageError("Give a TABLE or --query after a server's address.")
    if _get_format(data) not in (None, FileFormat.DATABASE):
        raise click.UsageError(
            f"{data} is not a database, so it takes no TABLE or --query. "
            "Give a sheet with --sheet, and several files as one pattern in quotes."
        )
    with connect(data, **settings) as database:
        yield database.sql(query) if query else database.table(table or _get_only_table(database))


def _get_only_table(database: Database) -> str:
    names = database.engine.list_tables()
    if len(names) == 1:
        return names[0]
    listed = ", ".join(names[:_MAX_LISTED_TABLES]) + (", ..." if names[_MAX_LISTED_TABLES:] else "")
    advice = f"Name a table after it: {listed}" if names else "It has no tables."
    raise InputError(f"{database.engine.name} is a database. {advice}")
