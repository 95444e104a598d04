"""A binned feature."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from sqltree.model.schema import Column, DataType


@dataclass(frozen=True)
class Attribute:
    """How a feature's values map to codes and keys. A key is the number itself, or its rank."""

    code_count: int
    """Codes are in `range(code_count)`. Some may be unused."""
    code: exp.Expr
    """A training row's code, or NULL."""
    decode_keys: Callable[[Sequence[float]], list[str]]
    """Returns the text of the value of each key."""
    key: exp.Expr | None = None
    """A training row's key, if its code does not determine it."""
    bin_upper_bounds: Mapping[int, float] = field(default_factory=dict)
    """The highest key of each code. Empty if each code is its own key."""
    mixed_bins: frozenset[int] = frozenset()
    """The codes of the bins that hold several values."""
    join: exp.Join | None = None
    """The dictionary that `code` and `key` read, if any."""

    def get_upper_bound(self, code: int) -> float:
        """Return the highest key in bin `code`."""
        return self.bin_upper_bounds.get(code, code)

    def find_next_code(self, code: int) -> int:
        """Return the first code after `code` that is in use, or `code` if there is none."""
        later_codes = range(code + 1, self.code_count)
        return next((later for later in later_codes if later in self.bin_upper_bounds), code)


def format_numbers(column: Column, keys: Sequence[float], origin: int = 0) -> list[str]:
    """Return the shortest texts that cast back to the values `origin + key` of `column`."""
    return [_format_number(origin + key, column) for key in keys]


def _format_number(number: float, column: Column) -> str:
    number += 0.0  # Whether -0.0 or 0.0 represents zero would depend on row order.
    if column.kind is DataType.BOOLEAN:
        return "true" if number else "false"
    if column.kind is DataType.FLOAT32:
        bits = struct.pack("f", number)
        rounded = (float(f"{number:.{digits}g}") for digits in range(1, 10))
        finite = (each for each in rounded if each == number or abs(each) < 3.4028235677973366e38)
        return repr(next(each for each in finite if struct.pack("f", each) == bits))
    return repr(number) if column.kind is DataType.FLOAT64 else f"{number:.{column.scale}f}"
