"""Writes rows to CSV, Parquet or standard output. This is the only CSV writer."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlglot import exp
lazy import pandas as pd

from sqltree.atomic_write import (
    PathName,
    check_not_input,
    exit_on_termination,
    get_private_directory,
    write_atomically,
)
from sqltree.engines.base import generate_unique_name
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.errors import InputError, escape_control_characters
from sqltree.model.schema import Column, DataType
from sqltree.queries.expressions import build_cast, build_select
from sqltree.queries.literals import build_string, quote_column, quote_identifier
from sqltree.queries.template import fill_expression
from sqltree.sources.files import find_files
from sqltree.sources.source import Source

_COPY_OPTIONS = {
    ".parquet": "FORMAT parquet",
    ".csv": "FORMAT csv, HEADER",
    ".tsv": "FORMAT csv, HEADER, DELIMITER '\t'",
    ".csv.gz": "FORMAT csv, HEADER, COMPRESSION gzip",
}
# Valid in both Python and DuckDB. A sign that is followed only by digits and separators, as in
# "-3.5" or "+44 20 7946", is no formula. Spreadsheets also accept the full-width characters.
_FORMULA_PATTERN = (
    "^([\t\r]|[ \t\r\n\xa0\u3000]*([=@\uff1d\uff20\uff0b\uff0d]|[-+][0-9 .,]*[^0-9 .,]))"
)
_ESCAPED_TYPES = (DataType.TEXT, DataType.UNSUPPORTED)


def check_not_source_file(path: PathName, data: object) -> None:
    """Raise `InputError` if an output is a file that a source reads.

    Args:
        path: The output file.
        data: The input. Anything but a `Source` passes.
    """
    if not (isinstance(data, Source) and Path(path).expanduser().exists()):
        return
    patterns = data.engine.find_input_paths(data.rows)
    if data.origin.retyped:
        # The rows of a file may have been loaded into a temporary table.
        patterns.append(data.origin.name)
    for pattern in filter(None, patterns):
        files: list[Path] = []
        with suppress(InputError, OSError, RuntimeError, ValueError):  # Most name no file.
            files = find_files(pattern)
        check_not_input(path, files, "the data being read")


def write_rows(source: Source, path: PathName, *, replace: bool, raw_text: bool) -> None:
    """Stream a source's rows to a file, atomically.

    Args:
        source: The rows, on a DuckDB engine.
        path: The output. Its suffix selects the format.
        replace: Whether an existing file may be replaced.
        raw_text: Whether to write spreadsheet formulas without a leading apostrophe.
    """
    suffix = next((each for each in _COPY_OPTIONS if Path(path).name.lower().endswith(each)), None)
    if suffix is None:
        raise InputError(f"The name of {path} must end in one of {', '.join(_COPY_OPTIONS)}.")
    is_exact = raw_text or suffix == ".parquet"
    items = [exp.Star()] if is_exact else [_escape_formulas(column) for column in source.columns]
    with write_atomically(path, replace=replace) as partial:
        source.engine.write_file(build_select(items, source.rows), partial, _COPY_OPTIONS[suffix])


def print_rows(source: Source, *, raw_text: bool) -> None:
    """Write a source's rows to standard output as CSV. After an error, nothing is printed.

    Args:
        source: The rows, on a DuckDB engine.
        raw_text: Whether to write spreadsheet formulas without a leading apostrophe.
    """
    with (
        _write_temporary_csv(source, raw_text) as file,
        file.open(encoding="utf-8", newline="") as stream,
    ):
        _print_chunks(iter(lambda: stream.read(2**20), ""))


def print_text(text: str) -> None:
    """Write text to standard output: exact for a pipe, with control codes escaped for a terminal.

    Args:
        text: The output, including its last line break.
    """
    _print_chunks([text])


def render_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Return records as CSV, with the quoting and escaping of `write_rows`.

    Args:
        records: At least one mapping from column name to text, a number or None.
    """
    cells = {name: [record[name] for record in records] for name in records[0]}
    columns = tuple(
        Column(name, DataType.TEXT if str in map(type, values) else DataType.FLOAT64)
        for name, values in cells.items()
    )
    frame = pd.DataFrame(cells, dtype=object).astype("string")
    with (
        closing(DuckDBEngine.open()) as engine,
        engine.register_data(frame) as rows,
        _write_temporary_csv(Source(engine, rows, "the records", columns), raw_text=False) as file,
    ):
        return file.read_text(encoding="utf-8", newline="")


@contextmanager
def _write_temporary_csv(source: Source, raw_text: bool) -> Iterator[Path]:
    directory = get_private_directory(None)
    file = directory.path / f"{generate_unique_name()}.csv"
    with exit_on_termination():
        try:
            write_rows(source, file, replace=False, raw_text=raw_text)
            yield file
        finally:
            file.unlink(missing_ok=True)


def _print_chunks(chunks: Iterable[str]) -> None:
    is_terminal = sys.stdout.isatty()
    sys.stdout.flush()
    for chunk in chunks:
        if is_terminal:
            chunk = re.sub(r"[^\n\t]+", lambda run: escape_control_characters(run[0]), chunk)
        sys.stdout.buffer.write(chunk.encode())
    sys.stdout.buffer.flush()


def _escape_formulas(column: Column) -> exp.Expr:
    """Prefix an apostrophe to a name or value that a spreadsheet would evaluate."""
    value: exp.Expr = quote_column(column.name)
    if column.kind in _ESCAPED_TYPES:
        value = fill_expression(
            "CASE WHEN regexp_matches($text, $pattern) THEN '''' || $text ELSE $text END",
            text=build_cast(value, "TEXT"),
            pattern=build_string(_FORMULA_PATTERN),
        )
    name = f"'{column.name}" if re.match(_FORMULA_PATTERN, column.name) else column.name
    return exp.Alias(this=value, alias=quote_identifier(name))
