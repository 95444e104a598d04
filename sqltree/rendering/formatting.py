"""Format names, values and numbers, and measure and wrap the resulting text."""

import math
import re

lazy from rich.cells import cell_len

from sqltree.model.schema import Column, DataType

# `str.isprintable` rejects these characters, but Persian, emoji and Chinese text need them.
_ALLOWED_NONPRINTABLE = "\u200c\u200d\u3000"
_SINGLE_WIDTH_TEXT = re.compile("[ -~│├└─]*")
_AMBIGUOUS_NAME = re.compile(r'^$|^\s|\s$|[,{}"]|^missing$| or (missing|unseen)$')
# A token is a word, an operator with its operand, or a phrase such as "or missing".
_TOKEN = re.compile(r"(?:or |[<>!]?= |[<>] |\+[\d,]+ )?[^ ]+ *")
_IDENTIFIER_PART = re.compile(r"[^ _]*[ _]*")
_BEFORE_OPERATOR = re.compile(r"(?= (?:[<>!]?=|[<>]) )")
_RIGHT_TO_LEFT_CHARACTER = re.compile(r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with control characters as escapes such as `\\n`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _ALLOWED_NONPRINTABLE else repr(char)[1:-1]
        for char in text
    )


def format_name(text: str) -> str:
    """Return the name, label or category `text`, quoted only if it is ambiguous unquoted."""
    if escape_control_characters(text) == text and not _AMBIGUOUS_NAME.search(text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escape_control_characters(escaped)}"'


def format_value(text: str, column: Column) -> str:
    """Format the threshold, category or label `text` of `column`, without rounding."""
    if column.levels and text.isdecimal() and int(text) < len(column.levels):
        text = column.levels[int(text)]
    elif column.kind.is_float:
        text = text.removesuffix(".0")
    elif column.kind is DataType.TIMESTAMP:
        text = text.removesuffix(" 00:00:00")
    return format_name(text)


def format_amount(amount: float) -> str:
    """Format `amount`, a row count that sample weights or C4.5 can make fractional."""
    if math.isclose(amount, round(amount), rel_tol=1e-12):
        return f"{round(amount):,}"
    return f"{amount:,.1f}" if amount >= 1 else f"{amount:.2g}"


def format_count(count: float, singular: str, plural: str = "") -> str:
    """Return `count` followed by `singular` or `plural`, which defaults to `singular` + "s"."""
    return f"{format_amount(count)} {singular if count == 1 else plural or singular + 's'}"


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format `fraction` with `decimals` digits. Only exact values display as 0% or 100%."""
    if fraction < 1e-12 or math.isclose(fraction, 1, rel_tol=1e-12):
        return f"{abs(fraction):.0%}"
    resolution = 10 ** -(decimals + 2)
    if fraction <= resolution / 2:
        return f"<{resolution:.{decimals}%}"
    if 1 - resolution / 2 <= fraction < 1:
        return f">{1 - resolution:.{decimals}%}"
    return f"{fraction:.{decimals}%}"


def format_number(number: float, spread: float = 0.0) -> str:
    """Format `number` to three significant digits of `spread`, or to four of its own."""
    if not math.isfinite(number):
        return str(number)
    scale = spread if 0 < spread < math.inf else abs(number) / 10
    decimals = max(0, 2 - math.floor(math.log10(scale))) if scale else 0
    if decimals > 8 or abs(number) >= 1e15:
        return f"{number:.6g}"
    return f"{number:z,.{decimals}f}"


def force_left_to_right(condition: str) -> str:
    """Stop an Arabic or Hebrew name in `condition` from reordering `1 < name <= 5`."""
    if not _RIGHT_TO_LEFT_CHARACTER.search(condition):
        return condition
    return _BEFORE_OPERATOR.sub("\N{LEFT-TO-RIGHT MARK}", condition)


def get_display_width(text: str) -> int:
    """Return the number of terminal cells in `text`. A CJK character occupies two."""
    return len(text) if _SINGLE_WIDTH_TEXT.fullmatch(text) else cell_len(text)


def estimate_text_width(text: str, font_size: float) -> float:
    """Return an upper estimate in pixels of `text` in a sans-serif font of `font_size`."""
    return font_size * sum(map(_estimate_em_width, text))


def _estimate_em_width(char: str) -> float:
    if char in " ijlft.,:;|!'()[]I·":
        return 0.34
    if char in "mwMW%@→":
        return 0.95
    if char.isascii():
        return 0.74 if char.isupper() else 0.6
    return (0.0, 0.9 if char.isupper() else 0.72, 1.04)[min(get_display_width(char), 2)]


def wrap_text(text: str, font_size: float, max_width: float) -> list[str]:
    """Wrap `text` in `font_size` to `max_width` pixels.

    Lines break between words if possible, then after underscores, then between characters.
    """

    def fits_width(line: str) -> bool:
        return estimate_text_width(line.rstrip(), font_size) <= max_width

    tokens: list[str] = _TOKEN.findall(text)
    for split_token in (_IDENTIFIER_PART.findall, list):
        tokens = [*([token] if fits_width(token) else split_token(token)) for token in tokens]
    lines: list[str] = []
    for token in tokens:
        if lines and fits_width(lines[-1] + token):
            lines[-1] += token
        else:
            lines.append(token)
    return [line.rstrip() for line in lines if line.strip()]
