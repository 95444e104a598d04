"""Finds files, detects their format, and exposes their cells as a table of text."""

import csv
import glob
import gzip
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import StrEnum
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from sqlglot import exp
lazy import python_calamine as calamine

from sqltree.atomic_write import PrivateDirectory
from sqltree.engines.base import Engine
from sqltree.engines.duckdb_session import build_row_length_error
from sqltree.errors import DatabaseError, InputError, build_not_found_error
from sqltree.limits import MAX_LINE_BYTES
from sqltree.queries.expressions import build_alias, build_balanced_tree, build_column, build_select
from sqltree.queries.literals import build_string, quote_column
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.files import headers
from sqltree.sources.files.headers import HEAD_ROWS, Row
from sqltree.sources.files.options import ReadOptions, format_option


class FileFormat(StrEnum):
    """A file format. The values appear in error messages."""

    DELIMITED = "delimited text"
    JSON = "JSON"
    PARQUET = "Parquet"
    WORKBOOK = "a workbook"
    DATABASE = "a DuckDB database"


_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), FileFormat.DELIMITED),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), FileFormat.JSON),
    **dict.fromkeys((".parquet", ".pq"), FileFormat.PARQUET),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), FileFormat.WORKBOOK),
}
_DELIMITERS = "\t;|,"
_SNIFF_QUOTING = (
    """SELECT "Quote", "Escape" FROM sniff_csv($path, delim = $delimiter, comment = '')"""
)
_NESTED_TYPE = re.compile(r"^STRUCT|^MAP|]$")
_JSON_READER = (
    "read_json($path, records = TRUE, compression = $compression, hive_partitioning = FALSE, {})"
)
_JSON_KEY_DETECTION = """sample_size = -1, maximum_depth = 2,
    map_inference_threshold = -1, field_appearance_threshold = 0"""


@dataclass(frozen=True)
class TextTable:
    """The cells of a file, before type inference."""

    rows: exp.Expr
    """A query with the text columns `build_cell(0)`, `build_cell(1)` and so on."""
    header: Sequence[str]
    """The name of each column. A name may be blank or repeated."""
    delimiter: str = ","
    nested_indexes: frozenset[int] = frozenset()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The unique name of each column."""
        return headers.deduplicate_names(self.header)


def build_cell(index: int) -> exp.Column:
    """Build a reference to the column at `index` of a `TextTable`."""
    return build_column(f"c{index}")


def build_path_literal(file: Path) -> exp.Expr:
    """Build a literal for `file` that DuckDB cannot take for a glob pattern or a URL."""
    return build_string(glob.escape(str(file.absolute())))


def require_file(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded, or raise an error that suggests the closest file name."""
    file = Path(path).expanduser()
    if not file.exists():
        directory = "the current directory" if file.parent == Path() else str(file.parent)
        siblings = (sibling.name for sibling in file.parent.glob("*"))
        raise build_not_found_error("file", file.name, siblings, directory)
    return file


def find_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the sorted data files at `path`, which is a file, a directory or a glob pattern."""
    root = Path(path).expanduser()
    if root.is_dir():
        matches = [
            file
            for file in root.rglob("*")
            # Spark and Excel keep logs and incomplete output under such names.
            if not any(part.startswith(("_", ".", "~$")) for part in file.relative_to(root).parts)
            and _get_suffix(file) in _FORMAT_BY_SUFFIX
        ]
    elif not root.exists() and glob.has_magic(str(root)):
        matches = [Path(match) for match in glob.glob(str(root), recursive=True)]  # noqa: PTH207
    elif require_file(root).is_file():
        matches = [root]
    else:
        raise InputError(f"{path} is a pipe or a device. Save its rows to a file first.")
    if files := sorted(file for file in matches if file.is_file()):
        return files
    raise InputError(f"There are no data files at {path}.")


def detect_format(file: Path) -> FileFormat:
    """Return the format of `file`, from its suffix or else from its first bytes."""
    if file_format := _FORMAT_BY_SUFFIX.get(_get_suffix(file)):
        return file_format
    with translate_os_errors(file), file.open("rb") as stream:
        magic = stream.read(16)
    if magic.startswith(b"SQLite format"):
        raise InputError(f"{file} is an SQLite database. Export the table as CSV or Parquet.")
    if magic[8:12] == b"DUCK":
        return FileFormat.DATABASE
    return FileFormat.PARQUET if magic.startswith(b"PAR1") else FileFormat.DELIMITED


@contextmanager
def translate_os_errors(path: object) -> Iterator[None]:
    """Raise an `OSError` of the block as an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


@dataclass(frozen=True, eq=False)
class TextReader:
    """Reads files as `TextTable`s. Its temporary copies of files last as long as it does."""

    engine: Engine
    options: ReadOptions
    directory: PrivateDirectory

    def read_delimited(self, file: Path, *, force_copy: bool) -> TextTable:
        """Read delimited text in place, or through a normalized copy if its layout is irregular.

        Args:
            file: The file to read.
            force_copy: Whether to copy it in any case, which locates a malformed row.
        """
        options = self.options
        # A wrong delimiter or an unclosed quote can turn the whole head into one cell.
        csv.field_size_limit(max(csv.field_size_limit(), HEAD_ROWS * MAX_LINE_BYTES))
        with self._open_text(file) as stream:
            first = stream.readline(MAX_LINE_BYTES).removeprefix("\ufeff")
            if "\0" in first:
                raise self._build_encoding_error(file)
            declared = re.fullmatch(r"sep=(.)\s*", first)
            # Excel's `sep=;` line is blanked, not dropped, so that rows keep their numbers.
            head = ["\n" if declared else first, *islice(stream, HEAD_ROWS + (options.skip or 0))]
            if max(map(len, head)) >= MAX_LINE_BYTES:
                raise build_row_length_error()
            lines = [line for line in head[options.skip :] if line.strip()]
            if any(re.match(r"(?i)@relation\s", line) for line in lines):
                raise InputError(f"{file} is an ARFF file. Export it as CSV or Parquet.")
            delimiter = options.delimiter or (declared[1] if declared else _detect_delimiter(lines))
            quoting = self._sniff_quoting(lines, delimiter)
            needs_copy = force_copy or quoting or delimiter == " " or not head[0].strip()
            needs_copy = needs_copy or options.encoding or options.skip or options.skip_footer
            if not (needs_copy or any(f'{delimiter} "' in line for line in head)):
                rows = list(csv.reader(head, delimiter=delimiter))
                header, start = headers.locate_table(rows, options, str(file))
                if start == any(header) and len(header) == len(rows[0]):
                    return _scan_delimited(file, header, delimiter, has_header=any(header))
            parsed = _parse_lines(chain(head, stream), delimiter, quoting, file)
            return replace(self._copy_table(parsed, str(file)), delimiter=delimiter)

    def read_json(self, file: Path) -> TextTable:
        """Read `file` as JSON Lines, or as one array of objects."""
        utf8_file = file
        with self._open_text(file) as stream:
            start = stream.read(2**16)
            if not start.strip():
                raise InputError(f"{file} is empty.")
            if self.options.encoding:
                with self._create_copy() as (utf8_file, copy):
                    copy.write(start)
                    shutil.copyfileobj(stream, copy)

        def build_scan(parameters: str, **arguments: exp.Expr) -> exp.Table:
            arguments["path"] = build_path_literal(utf8_file)
            arguments["compression"] = build_string(_get_compression(utf8_file))
            return exp.Table(this=fill_expression(_JSON_READER.format(parameters), 0, **arguments))

        try:
            query = build_select([exp.Star()], build_scan(_JSON_KEY_DETECTION))
            columns = self.engine.run(exp.Describe(this=query))
        except DatabaseError as error:
            raise InputError(f"{file} must hold a JSON object for each row. {error}") from error
        keys = [key for key, *_ in columns]
        nested = frozenset(i for i, row in enumerate(columns) if _NESTED_TYPE.search(row[1]))
        items = (build_alias(quote_column(key), build_cell(i).name) for i, key in enumerate(keys))
        rows = build_select(items, build_scan("columns = $types", types=_build_text_types(keys)))
        return TextTable(rows, headers.normalize_names(keys), nested_indexes=nested)

    def read_workbook(self, file: Path) -> TextTable:
        """Read one sheet of `file`. This is the only format that is loaded into Python."""
        try:
            with calamine.CalamineWorkbook.from_path(file) as workbook:
                name = _select_sheet(workbook, self.options.sheet, file)
                values = _load_sheet(workbook, name).to_python(skip_empty_area=False)
        except calamine.CalamineError as error:
            raise InputError(f"{file} is not a workbook that can be read: {error}.") from error
        rows = ([_format_cell(value) for value in row] for row in values)
        return replace(self._copy_table(rows, f"sheet {name!r} of {file}"), delimiter="")

    def _sniff_quoting(self, lines: Sequence[str], delimiter: str) -> dict[str, Any]:
        """Return the `csv` dialect arguments for single quotes or backslash escapes, if any."""
        if not any(re.search(rf"(^|{re.escape(delimiter)})'|\\\"", line) for line in lines):
            return {}
        with self._create_copy() as (copy, stream):
            stream.writelines(line.rstrip() + "\n" for line in lines)
        arguments = {"path": build_path_literal(copy), "delimiter": build_string(delimiter)}
        try:
            [(quote, escape)] = self.engine.run(fill_expression(_SNIFF_QUOTING, 0, **arguments))
        except DatabaseError:
            return {}
        quoting = {"quotechar": quote} if quote == "'" else {}
        quoting |= {"escapechar": escape} if escape == "\\" else {}
        # The sniffer pairs stray apostrophes across lines, which would merge rows.
        row_count = _score_dialect(lines, delimiter, **quoting)[0]
        return quoting if row_count >= _score_dialect(lines, delimiter)[0] else {}

    def _copy_table(self, rows: Iterable[Row], where: str) -> TextTable:
        header, body = headers.extract_table(rows, self.options, where)
        with self._create_copy() as (copy, stream):
            csv.writer(stream).writerows(body)
        return _scan_delimited(copy, header, ",", has_header=False)

    @contextmanager
    def _open_text(self, file: Path) -> Iterator[TextIO]:
        opener = gzip.open if _get_compression(file) == "gzip" else open
        try:
            with opener(file, "rt", encoding=self.options.encoding or "utf-8", newline="") as text:
                yield text
        except UnicodeError as error:
            raise self._build_encoding_error(file) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{file} is not a complete gzip file: {error}.") from error

    @contextmanager
    def _create_copy(self) -> Iterator[tuple[Path, TextIO]]:
        try:
            descriptor, name = tempfile.mkstemp(dir=self.directory.path)
            weakref.finalize(self, Path(name).unlink, missing_ok=True)
            with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as stream:
                yield Path(name), stream
        except OSError as error:
            raise InputError(
                f"Cannot write a temporary copy in {self.directory.path.parent}: {error.strerror}. "
                "Free some space, or give another `temp_directory`."
            ) from error

    def _build_encoding_error(self, file: Path) -> InputError:
        return InputError(
            f"{file} is not {self.options.encoding or 'UTF-8'} text. Give its encoding, such as "
            f"{format_option('encoding', 'cp1252')} for Excel's CSV, or 'utf-16' for Unicode text."
        )


def _get_compression(file: Path) -> str:
    return "gzip" if file.suffix.lower() == ".gz" else "uncompressed"


def _get_suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _build_text_types(names: Iterable[str]) -> exp.Expr:
    """Build the `columns` argument of a DuckDB reader."""
    pairs = [exp.PropertyEQ(this=build_string(n), expression=build_string("TEXT")) for n in names]
    return exp.Struct(expressions=pairs)


def _scan_delimited(file: Path, header: Row, delimiter: str, *, has_header: bool) -> TextTable:
    cells = [build_cell(index) for index in range(len(header))]
    conditions = [fill_expression("trim($cell) <> ''", cell=cell) for cell in cells]
    rows = fill_template(
        "files/delimited",
        path=build_path_literal(file),
        delimiter=build_string(delimiter),
        header=exp.Boolean(this=has_header),
        compression=build_string(_get_compression(file)),
        columns=_build_text_types(cell.name for cell in cells),
        line_bytes=MAX_LINE_BYTES,
        is_not_blank=build_balanced_tree(exp.Or, conditions),
    )
    return TextTable(rows, header, delimiter)


def _parse_lines(
    lines: Iterable[str], delimiter: str, quoting: dict[str, Any], file: Path
) -> Iterator[Row]:
    is_exhausted = False

    def iterate_lines() -> Iterator[str]:
        nonlocal is_exhausted
        yield from (line.rstrip() + "\n" for line in lines) if delimiter == " " else lines
        is_exhausted = True

    reader = csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True, **quoting)
    line_number = 1
    try:
        for row in reader:
            # Strict mode detects this too, but it rejects a space after a closing quote.
            if is_exhausted:
                raise csv.Error("a quote is never closed")
            yield row
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"Cannot read line {line_number:,} of {file}: {error}.") from error


def _score_dialect(lines: Sequence[str], delimiter: str, **quoting: Any) -> tuple[int, int]:
    """Return the largest number of rows with one width above 1, and that width."""
    stripped = (line.rstrip(" \r\n") for line in lines)
    rows = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, **quoting)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells.

    DuckDB's sniffer never tries spaces, and a footer or decimal commas make it choose wrongly.
    """
    best = max(_DELIMITERS, key=lambda delimiter: _score_dialect(lines, delimiter))
    if not lines or any(map(lines[0].count, _DELIMITERS)):
        return best
    row_count, width = _score_dialect(lines[1:], " ")
    # R's write.table has one header cell fewer than its rows.
    fits_header = 0 <= width - _score_dialect(lines[:1], " ")[1] <= 1
    if fits_header and row_count > max(_score_dialect(lines, best)[0], 0.8 * (len(lines) - 1)):
        return " "
    # A single column of free text or of decimal commas has no delimiter.
    is_one_column = all(re.fullmatch(r"[^,;|\t]*|-?[\d.]+,\d+\s*", line) for line in lines)
    return "\t" if is_one_column else best


def _load_sheet(workbook: Any, name: str) -> Any:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _select_sheet(workbook: Any, requested: str | None, file: Path) -> str:
    """Return the requested sheet, or else the only visible one that holds a table."""
    worksheet, visible = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    sheets = {sheet.name: sheet for sheet in workbook.sheets_metadata if sheet.typ == worksheet}
    if requested is not None:
        if requested not in sheets:
            raise build_not_found_error("sheet", str(requested), sheets, str(file))
        return requested
    names: list[str] = [name for name, sheet in sheets.items() if sheet.visible == visible]
    if len(names) > 1:
        loaded = {name: _load_sheet(workbook, name) for name in names}
        tables = [name for name, sheet in loaded.items() if min(sheet.width, sheet.height) > 1]
        names = tables or [name for name, sheet in loaded.items() if sheet.height] or names[:1]
    if not names:
        raise InputError(f"{file} has no visible worksheet.")
    if len(names) > 1:
        raise InputError(
            f"{file} has tables on the sheets {', '.join(map(repr, names))}. "
            f"Choose one, as in {format_option('sheet', names[0])}."
        )
    return names[0]


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal prevents the number 1.234 from being parsed as 1234 with a group separator.
    return f"{text}0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
