"""`read`, which turns a file, a directory, a glob pattern or a data frame into a source."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from sqlglot import exp

from sqltree.atomic_write import get_private_directory
from sqltree.engines.base import Engine, Trace
from sqltree.engines.duckdb import DuckDBEngine
from sqltree.engines.duckdb_session import INPUT_ERROR_PREFIX
from sqltree.engines.servers import is_server_address
from sqltree.errors import InputError, MalformedDataError
from sqltree.model.schema import Column, DataType, find_column, fold_case
from sqltree.queries.expressions import build_alias, build_cast, build_select, build_union
from sqltree.queries.literals import build_string, quote_identifier
from sqltree.queries.template import fill_expression
from sqltree.sources.files import formats
from sqltree.sources.files.formats import FileFormat, TextReader, TextTable, build_cell
from sqltree.sources.files.headers import TOTALS_PATTERN
from sqltree.sources.files.inference import TableLoader
from sqltree.sources.files.options import (
    TYPES,
    VALUE_OPTIONS,
    ReadOptions,
    format_option,
    merge_options,
)
from sqltree.sources.files.parsers import is_comparable
from sqltree.sources.frames import copy_frame, is_frame
from sqltree.sources.source import ColumnHint, Source

_LAYOUT_OPTIONS = ("skip", "skip_footer", "header")
_OPTIONS_BY_FORMAT = {
    FileFormat.DELIMITED: (*VALUE_OPTIONS, *_LAYOUT_OPTIONS, "delimiter", "encoding"),
    FileFormat.WORKBOOK: (*VALUE_OPTIONS, *_LAYOUT_OPTIONS, "sheet"),
    FileFormat.JSON: (*VALUE_OPTIONS, "encoding"),
    FileFormat.PARQUET: (),
}
_MAX_ROWS_AFTER_TOTALS = 2
_TOTALS_QUERY = f"""SELECT count(*), (SELECT count(*) FROM $rows) - max(rowid)
    FROM $rows WHERE regexp_full_match($cell, '{TOTALS_PATTERN}')"""


def read(
    path: str | PathLike[str] | Any,
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    skip: int | None = None,
    skip_footer: int | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    missing: str | Sequence[str] = (),
    types: Mapping[str, str] | None = None,
    keep_text: bool = False,
    memory_limit: str | None = None,
    threads: int | None = None,
    temp_directory: str | Path | None = None,
    trace: Trace | None = None,
) -> Source:
    """Open a delimited, Parquet, JSON or Excel file, or a data frame, as a source.

    The layout and the column types are detected. Where they are ambiguous, the error names the
    option to give.

    Args:
        path: A file, a directory or a glob pattern. A pandas, Polars or Arrow table is copied.
        delimiter: The character between cells.
        encoding: The text encoding, if it is not UTF-8.
        decimal: The decimal mark, "." or ",". The other one separates thousands.
        date_format: The `strptime` format of dates. A time may follow the date.
        skip: The number of rows above the table.
        skip_footer: The number of non-blank rows below the table.
        header: Whether the table's first row holds the column names. None detects it.
        sheet: The name of a workbook's sheet.
        missing: Additional cell values that mean missing, in every column.
        types: The type of some columns, by name: "text", "number", "boolean", "date",
            "timestamp" or "time".
        keep_text: Whether text columns keep case variants apart, and keep markers such as `NA`.
        memory_limit: The size beyond which DuckDB spills to disk, such as "2GB".
        threads: The number of DuckDB threads.
        temp_directory: The directory for spilled data and temporary copies.
        trace: A function that is called with each SQL statement before it runs.
    """
    is_path = isinstance(path, str | PathLike)
    if not (is_path or is_frame(path)):
        raise InputError(f"`read` takes a path or a data frame, not a {type(path).__name__}.")
    if is_path and is_server_address(fspath(path)):
        raise InputError("`read` takes the path of a local file. For a database, use `connect`.")
    markers = list(map(str, [missing] if isinstance(missing, str | int | float) else missing))
    options = ReadOptions(
        delimiter, encoding, decimal, date_format, skip, skip_footer, header, sheet, markers,
        {str(name): type_name for name, type_name in (types or {}).items()}, bool(keep_text),
    )  # fmt: skip
    engine = DuckDBEngine.open(
        memory_limit=memory_limit, threads=threads, temp_directory=temp_directory
    )
    engine.trace = trace
    try:
        if not is_path:
            options.check_applicable((), "a data frame")
            return copy_frame(engine, path)
        reader = TextReader(engine, options, get_private_directory(temp_directory))
        with formats.translate_os_errors(path):
            return _read_files(reader, fspath(path))
    except BaseException:
        engine.close()
        raise


def _read_files(reader: TextReader, path: str) -> Source:
    files = formats.find_files(path)
    file_format, *others = sorted({formats.detect_format(file) for file in files})
    if others:
        raise InputError(f"{path} holds {file_format} and {others[0]}. Give a pattern for one.")
    if file_format is FileFormat.DATABASE:
        raise InputError(f"{path} is a database. Use `connect({path!r}).table(...)`.")
    reader.options.check_applicable(_OPTIONS_BY_FORMAT[file_format], file_format)
    is_partitioned = files != [Path(path).expanduser()]
    if file_format is FileFormat.PARQUET:
        return _read_parquet(reader.engine, files, path, is_partitioned=is_partitioned)

    def load_source(*, force_copy: bool) -> Source:
        if file_format is FileFormat.DELIMITED:
            tables = [reader.read_delimited(file, force_copy=force_copy) for file in files]
        else:
            is_json = file_format is FileFormat.JSON
            tables = list(map(reader.read_json if is_json else reader.read_workbook, files))
        text = _union_by_name(tables, files) if is_partitioned else tables[0]
        return TypedFile(reader, text, path).create_source()

    try:
        return load_source(force_copy=False)
    except MalformedDataError:
        if file_format is not FileFormat.DELIMITED:
            raise
    # Copying repairs mixed line endings and blank lines, and numbers a row that is malformed.
    return load_source(force_copy=True)


def _read_parquet(engine: Engine, files: list[Path], name: str, *, is_partitioned: bool) -> Source:
    scan = fill_expression(
        "read_parquet($paths, union_by_name = TRUE, hive_partitioning = $is_partitioned)",
        paths=exp.Array(expressions=[formats.build_path_literal(file) for file in files]),
        is_partitioned=exp.Boolean(this=is_partitioned),
    )
    source = Source.of(engine, exp.Table(this=scan), name)
    # Parquet declares its types, so it is never parsed again.
    return replace(source, retyped=lambda *_: source)


def _union_by_name(tables: Sequence[TextTable], files: Sequence[Path]) -> TextTable:
    """Concatenate tables by column name. A directory named like `year=2024` adds a column."""
    header: dict[str, str] = {}
    nested: set[str] = set()
    projections = []
    for table, file in zip(tables, files, strict=True):
        keys = [fold_case(name) for name in table.names]
        partitions = dict(part.split("=", 1) for part in file.parent.parts if "=" in part[1:])
        values = {fold_case(name): build_string(value) for name, value in partitions.items()}
        projections.append(values | {key: build_cell(index) for index, key in enumerate(keys)})
        nested |= {keys[index] for index in table.nested_indexes}
        for key, name in zip([*keys, *values], [*table.header, *partitions], strict=False):
            header.setdefault(key, name)
    queries: list[exp.Query] = []
    for table, values in zip(tables, projections, strict=True):
        items = (values.get(key) or build_cast(exp.Null(), "TEXT") for key in header)
        aliases = (build_alias(item, build_cell(index).name) for index, item in enumerate(items))
        queries.append(build_select(aliases, table.rows))
    indexes = frozenset(index for index, key in enumerate(header) if key in nested)
    return TextTable(build_union(queries), list(header.values()), tables[0].delimiter, indexes)


class TypedFile:
    """A file with inferred types, which can be loaded again with a model's types and options.

    Args:
        reader: The reader of the file, which keeps its temporary copies alive.
        text: The cells of the file.
        name: The name of the file in messages.
    """

    def __init__(self, reader: TextReader, text: TextTable, name: str) -> None:
        self._reader, self._text, self._name = reader, text, name
        self._indexes = {fold_case(name): index for index, name in enumerate(self._text.names)}
        self._loaders: list[TableLoader] = []
        for declared_name in reader.options.types:
            find_column([Column(each, DataType.TEXT) for each in text.names], declared_name, name)
        loader = self._get_loader(reader.options, {})
        self._visible_indexes = self._find_visible_columns(loader)
        if reader.options.skip_footer is None:
            self._check_totals_row(loader)

    def create_source(self) -> Source:
        """Return the source. A column whose inference failed raises an error only when used."""
        loader, values = self._loaders[0], {}
        template = "CASE WHEN $cell IS NOT NULL THEN CAST(error($message) AS TEXT) END"
        for index in self._visible_indexes:
            if failure := self._get_failure(loader, index):
                message = build_string(INPUT_ERROR_PREFIX + failure)
                values[index] = fill_expression(template, cell=build_cell(index), message=message)
        return self._build_source(loader, loader.table, values)

    def _apply_types(
        self, columns: Sequence[Column], verbatim: Collection[str], recorded: Mapping[str, Any]
    ) -> Source:
        """Implement `Source.apply_types`. `recorded` holds a model's reading options."""
        options = ReadOptions(**merge_options(recorded, self._reader.options.get_given_options()))
        # An ordered category is an integer in the model, and text in the file.
        stored = [Column(each.name, DataType.TEXT) if each.levels else each for each in columns]
        expected = self._index_columns(stored)
        loader = self._get_loader(options, expected)
        # The double 0.7 is greater than the single 0.7, so it would cross that threshold.
        singles = (index for index, column in expected.items() if column.kind is DataType.FLOAT32)
        values: dict[int, exp.Expr] = {i: build_cast(build_cell(i), "FLOAT") for i in singles}
        declared = self._get_declared_columns(options)
        typed = {index for index, column in declared.items() if column.kind is not DataType.TEXT}
        requested = self._index_columns([Column(name, DataType.TEXT) for name in verbatim])
        indexes = frozenset(requested) - typed - self._text.nested_indexes
        values |= {index: build_cell(index) for index in indexes}
        return self._build_source(loader, loader.load_verbatim(indexes), values)

    def _get_loader(self, options: ReadOptions, expected: Mapping[int, Column]) -> TableLoader:
        """Return a loader whose columns have the `expected` types, reusing one if possible."""
        for loader in self._loaders:
            matches = (is_comparable(loader.selection[i].kind, expected[i].kind) for i in expected)
            if loader.options == options and all(matches):
                return loader
        required = self._get_declared_columns(options) | dict(expected)
        loader = TableLoader(self._reader.engine, self._text, options, required)
        for index in required:
            if failure := self._get_failure(loader, index):
                raise InputError(failure)
        self._loaders.append(loader)
        return loader

    def _build_source(
        self, loader: TableLoader, table: exp.Table, overrides: Mapping[int, exp.Expr]
    ) -> Source:
        values, names = loader.normalized | dict(overrides), self._text.names
        items = (
            exp.Alias(this=values.get(i, build_cell(i)).copy(), alias=quote_identifier(names[i]))
            for i in self._visible_indexes
        )
        given = loader.options.get_given_options()
        return replace(
            Source.of(self._reader.engine, build_select(items, table), self._name, stored=True),
            retyped=self._apply_types,
            reading_options={name: given[name] for name in VALUE_OPTIONS if name in given},
            column_hints={
                names[i]: ColumnHint(caution=text) for i, text in loader.cautions.items()
            },
        )

    def _get_declared_columns(self, options: ReadOptions) -> dict[int, Column]:
        return self._index_columns([Column(k, TYPES[name]) for k, name in options.types.items()])

    def _index_columns(self, columns: Sequence[Column]) -> dict[int, Column]:
        by_key = {fold_case(column.name): column for column in columns}
        return {index: by_key[key] for key, index in self._indexes.items() if key in by_key}

    def _get_failure(self, loader: TableLoader, index: int) -> str:
        failure = loader.selection[index].failure
        return failure and f"The column {self._text.names[index]!r} of {self._name} {failure}"

    def _find_visible_columns(self, loader: TableLoader) -> list[int]:
        """Omit columns with neither a name nor a value, as a trailing delimiter creates."""
        unnamed = [index for index, name in enumerate(self._text.header) if not name]
        counts = loader.compute_aggregates("count($cell)", unnamed, loader.table)
        return [index for index in range(len(self._text.names)) if counts.get(index, 1)] or unnamed

    def _check_totals_row(self, loader: TableLoader) -> None:
        index = self._visible_indexes[0]
        if loader.selection[index].kind is not DataType.TEXT:
            return
        query = fill_expression(_TOTALS_QUERY, rows=loader.table, cell=build_cell(index))
        [(match_count, footer_count)] = self._reader.engine.run(query)
        if match_count == 1 and footer_count <= 1 + _MAX_ROWS_AFTER_TOTALS:
            raise InputError(
                f"{self._name} appears to end with a row of totals. "
                f"Give {format_option('skip_footer', footer_count)} to drop it, or 0 to keep it."
            )
