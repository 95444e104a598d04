"""Selects a round value near the middle of the gap between the two sides of a threshold."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from math import ceil, floor

from sqltree.model.schema import Column, DataType
from sqltree.training.binning.attribute import format_numbers

_MARGIN = Fraction(1, 5)
"""The fraction of the gap, at each end, that is avoided."""
_MUCH_ROUNDER = 100
"""A multiple of a step this many times larger is preferred even inside the margins."""
_TIMESTAMP_TYPES = (DataType.TIMESTAMP, DataType.TIMESTAMP_NS, DataType.TIMESTAMP_TZ)


def choose_threshold(column: Column, low: str, high: str) -> str:
    """Return the text of a value of a column that is at least `low` and below `high`.

    Args:
        column: The tested column. Types other than numbers, dates and timestamps give `low`.
        low: The text of the highest training value on the left side.
        high: The text of the lowest training value on the right side.
    """
    # Infinite values and years outside 1 to 9999 do not parse, and have no useful midpoint.
    with suppress(ValueError, OverflowError):
        if column.kind.is_number:
            return _choose_number(column, low, high)
        if column.kind is DataType.DATE:
            return _choose_date(low, high)
        if column.kind in _TIMESTAMP_TYPES:
            return _choose_timestamp(low, high)
    return low


def _choose_number(column: Column, low_text: str, high_text: str) -> str:
    low, high = Fraction(low_text), Fraction(high_text)
    # A float threshold has no more decimals than its neighbors: 2.5 and 2.6 give 2.5.
    scale = column.scale
    if column.kind.is_float:
        scale = max(0, *(_count_decimals(text) for text in (low_text, high_text)))
    middle, margin = (low + high) / 2, (high - low) * _MARGIN
    for step in _list_steps(high - low, scale):
        value = round(middle / step) * step
        if low + margin <= value <= high - margin:
            rounder = round(middle / (step * _MUCH_ROUNDER)) * step * _MUCH_ROUNDER
            text = _format_number(column, rounder if low < rounder < high else value)
            # Between nearly adjacent floats, the nearest float may be `high`.
            return text if low <= Fraction(text) < high else low_text
    return low_text


def _count_decimals(text: str) -> int:
    return -int(Decimal(text).normalize().as_tuple().exponent)


def _list_steps(gap: Fraction, scale: int) -> Iterator[Fraction]:
    """Yield 10^k, 5 * 10^(k-1), 10^(k-1) and so on, from above `gap` down to 10^-`scale`."""
    exponent = len(str(gap.numerator)) - len(str(gap.denominator)) + 1
    for power in range(max(exponent, -scale), -scale - 1, -1):
        yield 5 * Fraction(10) ** power
        yield Fraction(10) ** power


def _format_number(column: Column, value: Fraction) -> str:
    if column.kind.is_float:
        return format_numbers(column, [float(value)])[0]
    return format(Decimal(f"{value * 10**column.scale}e-{column.scale}"), "f")


def _choose_date(low_text: str, high_text: str) -> str:
    """Prefer the last day of a year, and then of a month."""
    low, high = (date.fromisoformat(text).toordinal() for text in (low_text, high_text))
    middle = datetime.fromordinal((low + high) // 2)
    margin = (high - low) * _MARGIN
    ends = (start.toordinal() - 1 for start in _list_period_starts(middle))
    day = next(
        (day for day in ends if floor(low + margin) <= day < ceil(high - margin)),
        middle.toordinal(),
    )
    return date.fromordinal(day).isoformat()


def _choose_timestamp(low_text: str, high_text: str) -> str:
    """Prefer the start of a year, and then of a month, day, hour, minute or second."""
    low, high = datetime.fromisoformat(low_text), datetime.fromisoformat(high_text)
    middle, margin = low + (high - low) / 2, (high - low) * float(_MARGIN)
    candidates = list(_list_period_starts(middle))
    midnight = middle.replace(hour=0, minute=0, second=0, microsecond=0)
    for step in (timedelta(seconds=count) for count in (86_400, 3_600, 60, 1)):
        candidates.append(midnight + round((middle - midnight) / step) * step)
    for candidate in candidates:
        if low + margin < candidate < high - margin:
            return candidate.replace(tzinfo=None).isoformat(" ") + ("+00" if low.tzinfo else "")
    return low_text


def _list_period_starts(moment: datetime) -> Iterator[datetime]:
    """Yield the start of a year and the start of a month that are nearest to `moment`."""
    for month_count in (12, 1):
        months = moment.year * 12 + moment.month - 1 + (moment.day - 1) / 31
        year, month = divmod(round(months / month_count) * month_count, 12)
        yield datetime(year, month + 1, 1, tzinfo=moment.tzinfo)
