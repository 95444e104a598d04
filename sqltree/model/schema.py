"""Engine-independent column types, and the metadata that a model's trees share."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from sqltree.errors import build_not_found_error


class DataType(StrEnum):
    """The type of a column. Enums are `TEXT`. The values are written to model files."""

    INTEGER = "integer"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    DECIMAL = "decimal"
    DATE = "date"
    TIME = "time"
    TIME_NS = "time_ns"
    TIME_TZ = "time_tz"
    TIMESTAMP = "timestamp"
    TIMESTAMP_NS = "timestamp_ns"
    TIMESTAMP_TZ = "timestamp_tz"
    INTERVAL = "interval"
    BOOLEAN = "boolean"
    TEXT = "text"
    UUID = "uuid"
    UNSUPPORTED = "unsupported"

    @property
    def is_float(self) -> bool:
        return self in (DataType.FLOAT32, DataType.FLOAT64)

    @property
    def is_number(self) -> bool:
        return self.is_float or self in (DataType.INTEGER, DataType.DECIMAL)

    @property
    def is_ordered(self) -> bool:
        """Whether a column of this type is split at a threshold, unless declared categorical."""
        return self not in (DataType.BOOLEAN, DataType.TEXT, DataType.UUID, DataType.UNSUPPORTED)


@dataclass(frozen=True)
class Column:
    """A column's name and type. Only decimals have a `precision` and a `scale`."""

    name: str
    kind: DataType
    precision: int = 0
    scale: int = 0
    levels: tuple[str, ...] = ()
    """The ascending values of an ordered category. Its `INTEGER` value is an index into them."""


@dataclass(frozen=True)
class Feature:
    """A column that was available for splitting."""

    column: Column
    categorical: bool
    has_missing: bool = True
    """False if no training row had a missing value."""
    is_binary: bool = False
    """True if the feature is an ordered number whose only training values are 0 and 1."""

    @property
    def name(self) -> str:
        return self.column.name


@dataclass(frozen=True)
class HoldoutRecord:
    """One side of a holdout or fold. Exactly one of `fraction`, `fold` and `where` is set."""

    fraction: float | None = None
    fold: tuple[int, int] | None = None
    """The fold's index and the number of folds."""
    where: str | None = None
    key: tuple[str, ...] = ()
    seed: int = 0
    columns: tuple[str, ...] = ()
    """The columns whose values determine a row's side."""
    max_copies: int | None = None
    """Rows with more copies than this are assigned one by one. None keeps all copies together."""
    held_out: bool = False
    """Whether this is the held-out side."""
    checksum_columns: tuple[str, ...] = ()
    checksum: str = ""
    """The row count and hash sum of `checksum_columns` over this side, at the time of the fit."""


@dataclass(frozen=True)
class Metadata:
    """What all trees of a model share: their columns, and the record of the fit.

    Equality ignores where the rows came from, so equal rows give equal trees on every engine.
    """

    learner: str
    """The name of the estimator class."""
    target: Column
    classes: tuple[str, ...]
    """The class labels in ascending order. Empty in a regression model."""
    features: tuple[Feature, ...]
    inputs: tuple[str, ...] = ()
    """The names of all candidate feature columns, usable or not, in order."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The estimator's parameters, as JSON-ready values."""
    decision_costs: tuple[tuple[float, ...], ...] = ()
    """Costs by true class, then predicted class, which labels minimize. Empty if uniform."""
    rows_without_target: int = 0
    left_out: tuple[tuple[str, str], ...] = ()
    """The name of each unusable column, with the reason."""
    cautions: tuple[str, ...] = ()
    """The warning messages of the fit."""
    weighted: bool = False
    """Whether the rows had sample weights."""
    positive: int | None = None
    """The index of the positive class. Read it through `labels.get_positive_class`."""
    threshold: float | None = None
    """The probability of the positive class at or above which that class is predicted."""
    source: str | None = field(default=None, compare=False)
    """The name of the training table, query or file, without credentials."""
    holdout: tuple[HoldoutRecord, ...] | None = field(default=None, compare=False)
    """The splits that selected the training rows, outermost first. None if unknown (version 1)."""
    weight_column: str | None = None
    """The name of the sample weight column. None if the weights were absent or an array."""
    weight_type: str | None = None
    """How the sample weights were interpreted. None if there were none."""
    reading_options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The JSON-ready options of `sqltree.read` that changed the training file's values."""


_ASCII_LOWERCASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold_case(name: str) -> str:
    """Lowercase the ASCII letters of `name`, as DuckDB does to compare identifiers."""
    return name.translate(_ASCII_LOWERCASE)


def find_column(columns: Sequence[Column], name: str, where: str) -> Column:
    """Return the column called `name`, preferring an exact match to a case-insensitive one.

    `where` is the source's name in the error message.
    """
    for normalize in (str, fold_case):
        for column in columns:
            if normalize(column.name) == normalize(name):
                return column
    raise build_not_found_error("column", name, (column.name for column in columns), where)
