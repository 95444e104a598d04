"""The text, HTML and JSON forms that all evaluation results share."""

import html
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqltree.rendering.formatting import format_name, format_number, format_percent
from sqltree.rendering.terminal import render_table

METRIC_TITLES = frozendict(
    accuracy="accuracy",
    baseline_accuracy="majority baseline",
    log_loss="log loss",
    brier="Brier",
    roc_auc="ROC AUC",
    average_precision="average precision",
    ks="KS",
    expected_cost="expected cost",
    rmse="RMSE",
    baseline_rmse="baseline RMSE",
    mae="MAE",
    mean_error="mean error",
    r2="R²",
)


class Table(NamedTuple):
    """Formatted cells. The columns at the indexes in `left` are left-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    left: Collection[int] = (0,)


Section = str | Table


class Result(ABC):
    """A result that prints as text, displays as HTML in a notebook and converts to JSON."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON-compatible values."""

    @abstractmethod
    def _build_sections(self) -> list[Section]:
        """Return the paragraphs and tables to display."""

    def to_json(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        return "\n\n".join(map(_render_text, self._build_sections()))

    def _repr_html_(self) -> str:
        return "\n".join(map(_render_html, self._build_sections()))


def format_metric(name: str, value: float | None, percent_decimals: int = 1) -> str:
    """Format the `value` of the metric `name`."""
    if value is None:
        return "-"
    if name in ("accuracy", "baseline_accuracy"):
        return format_percent(value, percent_decimals)
    if name in ("log_loss", "roc_auc", "average_precision", "ks", "r2"):
        return format_decimal(value)
    return format_number(value)


def format_decimal(value: float | None) -> str:
    """Format a number with four decimals, or None as a dash."""
    return "-" if value is None else f"{value:z.4f}"


def format_rate(rate: float | None) -> str:
    """Format a share as a percentage, or None as a dash."""
    return "-" if rate is None else format_percent(rate)


def format_group(group: str | None) -> str:
    """Format a group's value, which is None where it is missing."""
    return "missing" if group is None else format_name(group)


def _render_text(section: Section) -> str:
    if isinstance(section, str):
        return section
    table = render_table(section.header, section.rows, left=section.left)
    return f"{section.title}\n{table}" if section.title else table


def _render_html(section: Section) -> str:
    if isinstance(section, str):
        return f"<p>{html.escape(section)}</p>"

    def render_row(cells: Sequence[str], tag: str) -> str:
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="text-align: {"left" if index in section.left else "right"}">'
                f"{html.escape(cell)}</{tag}>"
                for index, cell in enumerate(cells)
            )
        )

    caption = f"<caption>{html.escape(section.title)}</caption>" if section.title else ""
    body = "".join(render_row(row, "td") for row in section.rows)
    header = render_row(section.header, "th")
    return f"<table>{caption}<thead>{header}</thead><tbody>{body}</tbody></table>"
