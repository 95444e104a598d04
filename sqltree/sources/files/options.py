"""The options of `read` that describe a file, and their validation."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqltree.errors import InputError
from sqltree.model.schema import DataType

TYPES = {
    "text": DataType.TEXT,
    "number": DataType.FLOAT64,
    "boolean": DataType.BOOLEAN,
    "date": DataType.DATE,
    "timestamp": DataType.TIMESTAMP,
    "time": DataType.TIME,
}
VALUE_OPTIONS = ("decimal", "date_format", "missing", "types", "keep_text")
"""The options that change values. A model records these, and not the layout of one file."""


@dataclass(frozen=True)
class ReadOptions:
    """The file options of `read`, which documents each field."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip: int | None = None
    skip_footer: int | None = None
    header: bool | None = None
    sheet: str | None = None
    missing: Sequence[str] = field(default_factory=list)
    types: Mapping[str, str] = field(default_factory=dict)
    keep_text: bool = False

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise _build_error("delimiter", self.delimiter, "one character, not a quote or newline")
        if self.decimal not in (None, ".", ","):
            raise _build_error("decimal", self.decimal, "'.' or ','")
        if self.header not in (None, True, False):
            raise _build_error("header", self.header, "True, False or None")
        for name, count in {"skip": self.skip, "skip_footer": self.skip_footer}.items():
            if count is not None and not (isinstance(count, int) and count >= 0):
                raise _build_error(name, count, "a number of rows")
        for name, type_name in self.types.items():
            if type_name not in TYPES:
                raise _build_error(f"types[{name!r}]", type_name, f"one of {', '.join(TYPES)}")
        try:
            codecs.encode("", self.encoding or "utf-8") + b""
        except LookupError, TypeError:
            raise _build_error("encoding", self.encoding, "a name such as cp1252") from None

    def get_given_options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        defaults = vars(ReadOptions())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def check_applicable(self, allowed: Collection[str], format_name: str) -> None:
        """Raise `InputError` for a given option that is not `allowed` for `format_name`."""
        for name in self.get_given_options():
            if name not in allowed:
                raise InputError(f"`{name}` does not apply to {format_name}.")


def merge_options(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Override a model's `recorded` options with `given` ones. Missing-value markers accumulate."""
    merged = {name: recorded[name] for name in VALUE_OPTIONS if name in recorded} | dict(given)
    markers = dict.fromkeys([*given.get("missing", ()), *recorded.get("missing", ())])
    return merged | {"missing": list(markers)}


def format_option(name: str, value: object) -> str:
    """Format the option `name` with its `value` for Python and for the command line."""
    values = value if isinstance(value, list) else [value]
    if isinstance(value, dict):
        values = [f"{key}={item}" for key, item in value.items()]
    flags = " ".join(f"--{name.replace('_', '-')} {item!r}" for item in values)
    if isinstance(value, bool):
        flags = f"--{'' if value else 'no-'}{name.replace('_', '-')}"
    return f"{name}={value!r} ({flags})"


def _build_error(name: str, value: object, expected: str) -> InputError:
    return InputError(f"{name} must be {expected}, not {value!r}.")
