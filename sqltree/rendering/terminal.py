"""Terminal output: aligned tables and the training progress bar."""

import io
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
lazy from rich.text import Text

from sqltree.rendering.formatting import escape_control_characters, get_display_width

_COLUMN_SEPARATOR = "  "
_MIN_WRAP_WIDTH = 40
_HANGING_INDENT = " " * 6
_PROGRESS_DELAY_SECONDS = 1.0


def render_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    left: Collection[int] = (0,),
    wrap: int | None = None,
    max_padded_width: int | None = None,
) -> str:
    """Render an aligned plain-text table. Cells are never truncated.

    Args:
        header: The column names.
        rows: The cells. A list cell takes one line per item. Control characters are escaped.
        left: The indexes of the left-aligned columns. Other columns are right-aligned.
        wrap: The index of the column that wraps when stdout is a narrower terminal.
        max_padded_width: The width beyond which a cell shifts only its own line.
    """
    table = [[_split_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [
        max(get_display_width(line) for cell in column for line in cell)
        for column in zip(*table, strict=True)
    ]
    if max_padded_width is not None:
        widths = [min(width, max_padded_width) for width in widths]
    if wrap is not None and sys.stdout.isatty():
        table_width = sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1)
        available = widths[wrap] + shutil.get_terminal_size().columns - table_width
        widths[wrap] = min(widths[wrap], max(available, _MIN_WRAP_WIDTH))
        for row in table:
            row[wrap] = [*_wrap_line(line, widths[wrap]) for line in row[wrap]]

    # Padding is done here because importing rich takes longer than printing a tree.
    def pad_cell(text: str, column_index: int) -> str:
        padding = " " * (widths[column_index] - get_display_width(text))
        return text + padding if column_index in left else padding + text

    return "\n".join(
        _COLUMN_SEPARATOR.join(
            pad_cell(cell[line_index] if line_index < len(cell) else "", column_index)
            for column_index, cell in enumerate(row)
        ).rstrip()
        for row in table
        for line_index in range(max(map(len, row)))
    )


def _split_cell(cell: object) -> list[str]:
    items = cell if isinstance(cell, list) else [cell]
    return [escape_control_characters(str(item)) for item in items] or [""]


def _wrap_line(line: str, width: int) -> list[str]:
    if get_display_width(line) <= width:
        return [line]
    console = Console(file=io.StringIO(), force_jupyter=False)
    first, *rest = Text(line).wrap(console, width - len(_HANGING_INDENT), overflow="fold")
    return [first.plain, *(_HANGING_INDENT + part.plain for part in rest)]


@contextmanager
def show_progress(*, shown: bool) -> Iterator[Callable[[int, int, float], None]]:
    """Display a progress bar on stderr if it is a terminal and the block runs over a second.

    Args:
        shown: False disables the bar.

    Yields:
        A callback that takes the depth, the number of open leaves and the completed fraction.
    """
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return

    progress = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = progress.add_task("Building the attribute lists", total=None)

    def update_progress(depth: int, open_leaf_count: int, completed: float) -> None:
        description = f"Level {depth + 1}: {open_leaf_count:,} open leaves, {completed:.0%} done"
        progress.update(task, description=description, total=1, completed=completed)

    timer = threading.Timer(_PROGRESS_DELAY_SECONDS, progress.start)
    timer.start()
    try:
        yield update_progress
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
