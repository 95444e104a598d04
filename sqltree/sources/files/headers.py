"""Locates the table in a sequence of rows: the title above it, its header and its footer."""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from statistics import median_low

from sqltree.errors import InputError, LimitError
from sqltree.limits import MAX_FEATURES
from sqltree.model.schema import fold_case
from sqltree.queries.prediction.conversion import MISSING_MARKERS
from sqltree.sources.files.options import ReadOptions, format_option

Row = Sequence[str]
NumberedRows = Iterator[tuple[int, Row]]

HEAD_ROWS = 200
"""The number of rows from which the dialect and the header are detected."""
MAX_FOOTER_ROWS = 10
MAX_COLUMNS = MAX_FEATURES + 10
"""Every column of a file is parsed. The margin is for the target, weights and keys."""
TOTALS_PATTERN = r"(?i)(grand )?totals?:?"

_CELL_TYPES = re.compile(
    r"(?P<date>\d{1,4}([-/.])\d\d?\2\d{1,4}([ T]\d.*)?)"
    r"|(?P<number>[-+(]?[$€£¥]?\.?\d[\d.,]*(e[-+]?\d+)?[%)]?)|(?P<boolean>true|false)|(?P<text>.*)",
    re.IGNORECASE | re.DOTALL,
)


def locate_table(head: Sequence[Row], options: ReadOptions, where: str) -> tuple[list[str], int]:
    """Return the column names, blank where there are none, and the index of the first data row.

    Args:
        head: The first rows, after those that `options.skip` removes.
        options: The options of `read`.
        where: The name of the file or sheet in error messages.
    """
    filled = [index for index, row in enumerate(head) if _count_values(row)]
    if not filled:
        raise InputError(f"{where} is empty.")
    start = filled[0]
    if options.skip is None and options.header is not False:
        start = _find_first_table_row(head)
    first, body = head[start], [head[index] for index in filled if index > start]
    if len(first) > MAX_COLUMNS:
        raise LimitError(
            f"{where} has {len(first):,} columns, and the limit is {MAX_FEATURES:,} features. "
            "Remove some, or convert it to Parquet and choose some with `features`."
        )
    is_header = _detect_header(first, body) if options.header is None else options.header
    has_title = start > filled[0]
    if has_title and not is_header and _count_values(head[start - 1]) == len(first) - 1 > 1:
        # R's write.table gives the column of row names no header cell.
        return ["", *normalize_names(head[start - 1])], start
    if is_header is None or (has_title and not is_header):
        raise InputError(
            f"Cannot tell whether {list(first[:5])} in {where} is a header or data. "
            f"Give {format_option('header', True)}, or {format_option('header', False)}"
            + (f" with {format_option('skip', start)}." if has_title else ".")
        )
    return (normalize_names(first), start + 1) if is_header else ([""] * len(first), start)


def extract_table(
    rows: Iterable[Row], options: ReadOptions, where: str
) -> tuple[list[str], Iterator[Row]]:
    """Return the column names and the data rows, each with one cell per name.

    Args:
        rows: Every row of the file or sheet.
        options: The options of `read`.
        where: The name of the file or sheet in error messages.
    """
    numbered = islice(enumerate(rows, 1), options.skip, None)
    head = list(islice(numbered, HEAD_ROWS))
    names, start = locate_table([row for _, row in head], options, where)
    body = (item for item in chain(head[start:], numbered) if any(map(str.strip, item[1])))
    footer_count = options.skip_footer or 0
    return names, _check_widths(_drop_footer(body, footer_count), names, footer_count, where)


def normalize_names(header: Row) -> list[str]:
    """Trim each cell of `header`, join its lines and compose its accents."""
    return [unicodedata.normalize("NFC", " ".join(cell.strip().splitlines())) for cell in header]


def deduplicate_names(header: Row) -> tuple[str, ...]:
    """Name a blank cell of `header` by its position, as `column3`, and a second `x` as `x_2`."""
    reserved = {fold_case(name) for name in header}
    names: dict[str, str] = {}
    for position, original in enumerate(header, 1):
        stem = name = original or f"column{position}"
        suffix = 1
        while fold_case(name) in names or (name != original and fold_case(name) in reserved):
            suffix += 1
            name = f"{stem}_{suffix}"
        names[fold_case(name)] = name
    return tuple(names.values())


def _count_values(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_first_table_row(head: Sequence[Row]) -> int:
    """Return the index of the first row that is about as wide as the table."""
    counts = [_count_values(row) for row in head]
    median_width = median_low(
        max(position for position, cell in enumerate(row, 1) if cell.strip())
        for row in head
        if _count_values(row)
    )
    for index, row in enumerate(head):
        # pandas leaves the name of its index blank.
        count = counts[index] + (0 < counts[index] == len(row) - 1 and not row[0].strip())
        following = counts[index + 1 : index + 3]
        is_title = len(following) == 2 and following[0] == 0 and following[1] > count
        if 2 * count > max(counts) and len(row) >= median_width and not is_title:
            return index
    return counts.index(max(counts))


def _detect_header(first: Row, body: Sequence[Row]) -> bool | None:
    """Return whether `first` is a header, or None if the evidence conflicts.

    DuckDB's sniffer compares only types, so it takes `name,2020,2021` for data, and the first row
    of any all-text file for a header.
    """
    rows = [row for row in body if len(row) == len(first) and row != first]
    typed_indexes, recurs, has_new_category = [], [], False
    for index, cell in enumerate(map(str.strip, first)):
        values = Counter(row[index].strip() for row in rows)
        types = Counter(filter(None, map(_classify_cell, values.elements())))
        cell_type = _classify_cell(cell)
        if not (cell_type and types):
            continue
        column_type = types.most_common(1)[0][0]
        if column_type not in ("text", cell_type) and cell not in values:
            return True
        if cell_type == "text":
            recurs.append(cell in values)
            has_new_category |= cell not in values and 5 * len(values) <= len(rows)
        elif cell_type == column_type:
            typed_indexes.append(index)
    if 2 * sum(recurs) > len(recurs):
        return False
    if not typed_indexes:
        return None if first in body else True
    first_is_series, *are_series = (
        _is_name_series([row[index].strip() for index in typed_indexes]) for row in (first, *rows)
    )
    if first_is_series and 2 * sum(are_series) <= len(rows):
        return None if any(are_series) or first in body or len(typed_indexes) == 1 else True
    return None if has_new_category else False


def _classify_cell(cell: str) -> str | None:
    match = None if cell.lower() in MISSING_MARKERS else _CELL_TYPES.fullmatch(cell)
    return match.lastgroup if match else None


def _is_name_series(cells: Row) -> bool:
    """Return whether numbers are plausible column names: distinct years, or 0, 1, 2 and so on."""
    if not all(re.fullmatch("[0-9]{1,9}", cell) for cell in cells):
        return False
    numbers = list(map(int, cells))
    steps = {after - before for before, after in pairwise(numbers)}
    are_years = len(set(numbers)) == len(numbers) and all(1900 <= n <= 2100 for n in numbers)
    is_long = len(numbers) > 2 or (len(numbers) == 2 and numbers[0] == 0)
    return are_years or (is_long and len(steps) == 1 and min(steps) > 0)


def _drop_footer(rows: NumberedRows, count: int) -> NumberedRows:
    pending: deque[tuple[int, Row]] = deque()
    for row in rows:
        pending.append(row)
        if len(pending) > count:
            yield pending.popleft()


def _check_widths(rows: NumberedRows, names: Row, footer_count: int, where: str) -> Iterator[Row]:
    width = len(names)
    follows_totals = False
    for number, row in rows:
        if len(row) != width and (_count_values(row[width:]) or _count_values(names[len(row) :])):
            remaining = [len(later) for _, later in islice(rows, MAX_FOOTER_ROWS)]
            advice = "Correct that row"
            if len(remaining) < MAX_FOOTER_ROWS and width not in remaining:
                count = footer_count + follows_totals + 1 + len(remaining)
                advice += f", or give {format_option('skip_footer', count)} to drop the footer"
            raise InputError(
                f"Row {number:,} of {where} has {len(row)} cells, but the header has {width}. "
                f"{advice}."
            )
        follows_totals = row[0][:1] in "TtGg" and bool(re.fullmatch(TOTALS_PATTERN, row[0]))
        yield row if len(row) == width else [*row, *[""] * width][:width]
