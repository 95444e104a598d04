"""`Source`: a lazy reference to rows in a database."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from sqlglot import exp
lazy import pandas as pd

from sqltree.engines.base import Engine
from sqltree.errors import InputError
from sqltree.model.schema import Column, HoldoutRecord, find_column
from sqltree.queries.expressions import build_select
from sqltree.sources.holdouts import (
    Key,
    build_split_query,
    compute_checksum,
    find_volatile_columns,
    plan_condition_split,
    plan_hash_split,
)

Retype = Callable[[Sequence[Column], Collection[str], Mapping[str, Any]], "Source"]

_DEFAULT_FRACTION = 0.2
_MAX_FOLDS = 1_000
# Training reads a stored source once per batch of columns, and would rehash every column each time.
_MAX_REHASHED_COLUMNS = 32


@dataclass(frozen=True)
class ColumnHint:
    """What a frame or file declares about a column beyond its SQL type.

    Attributes:
        categorical: Whether the column is declared as an unordered category.
        levels: The values of an ordered category, ascending.
        infer_type: Whether the column is text in a frame, which may hold numbers or dates.
        caution: How the reader changed the values.
    """

    categorical: bool = False
    levels: tuple[str, ...] = ()
    infer_type: bool = False
    caution: str = ""


@dataclass(frozen=True)
class Source:
    """A table, view, query or file. Creating one reads no rows into Python.

    Attributes:
        engine: The engine that runs queries on the rows.
        rows: A table or query to select from.
        name: The name used in messages.
        columns: The names and types of the columns.
        stored: Whether the rows can be reread cheaply and consistently within a snapshot.
        retyped: For a file, a function that reads it again with given column types.
        derived_from: The source that this one filters or extends.
        splits: The holdouts and folds that selected these rows, outermost first.
        holdout_columns: The columns named by a holdout's `key` or `where`. They are not features
            by default.
        reading_options: The options that changed how a file's values were read.
        column_hints: Declarations by column name.
    """

    engine: Engine = field(repr=False)
    rows: exp.Expr = field(repr=False)
    name: str
    columns: tuple[Column, ...] = field(repr=False)
    stored: bool = field(default=False, repr=False)
    retyped: Retype | None = field(default=None, repr=False)
    derived_from: Source | None = field(default=None, repr=False)
    splits: tuple[HoldoutRecord, ...] = field(default=(), repr=False)
    holdout_columns: tuple[str, ...] = field(default=(), repr=False)
    reading_options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    column_hints: Mapping[str, ColumnHint] = field(default_factory=dict, repr=False, compare=False)

    @property
    def origin(self) -> Source:
        """The table, query or file that the rows first came from."""
        return self.derived_from.origin if self.derived_from else self

    @property
    def held_out(self) -> bool:
        """Whether the rows are on the held-out side of a split. Says nothing about any model."""
        return any(split.held_out for split in self.splits)

    @classmethod
    def of(cls, engine: Engine, rows: exp.Expr, name: str, *, stored: bool = False) -> Source:
        """Create a source, asking the engine for its columns.

        Args:
            engine: The engine that holds the rows.
            rows: A table or query.
            name: The name used in messages.
            stored: Whether the engine's snapshot covers the rows.
        """
        return cls(engine, rows, name, engine.get_columns(rows), stored)

    def column(self, name: str) -> Column:
        """Return a column, or raise `InputError` with the nearest name.

        Args:
            name: The column's name. Case is ignored if there is no exact match.
        """
        return find_column(self.columns, name, self.name)

    def apply_types(
        self,
        columns: Sequence[Column],
        as_written: Collection[str] = (),
        reading_options: Mapping[str, Any] | None = None,
    ) -> Source:
        """Read a file again with given types. Any other source is returned unchanged.

        Args:
            columns: The columns whose types are known.
            as_written: The names of columns that keep the exact text of their cells.
            reading_options: Defaults for the options that the file was not opened with.
        """
        return self.retyped(columns, as_written, reading_options or {}) if self.retyped else self

    def holdout(
        self,
        fraction: float | None = None,
        *,
        key: Key = None,
        seed: int = 0,
        where: str | None = None,
    ) -> tuple[Source, Source]:
        """Split the rows in two with a filter. Nothing is copied.

        Args:
            fraction: The approximate share of rows to hold out, 0.2 by default.
            key: One or more columns. Rows with equal keys stay on one side.
            seed: Selects a different pseudo-random split.
            where: A SQL condition for the held-out rows, instead of the other arguments. Rows for
                which it is NULL are training rows.

        Returns:
            The training rows and the held-out rows.
        """
        if where is not None:
            conflicts = {"fraction": fraction is not None, "key": key is not None, "seed": seed}
            if names := [name for name, is_given in conflicts.items() if is_given]:
                raise InputError(f"{names[0]} cannot be combined with where in a holdout.")
            return self._select_sides(plan_condition_split(self, where))
        fraction = _DEFAULT_FRACTION if fraction is None else fraction
        if not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise InputError(f"The holdout fraction must be between 0 and 1, not {fraction!r}.")
        record = plan_hash_split(self, key, seed)
        return self._select_sides(replace(record, fraction=float(fraction)))

    def folds(self, count: int, *, key: Key = None, seed: int = 0) -> list[tuple[Source, Source]]:
        """Split the rows into folds of about equal size. Nothing is copied.

        Args:
            count: The number of folds.
            key: One or more columns. Rows with equal keys stay in one fold.
            seed: Selects different pseudo-random folds.

        Returns:
            For each fold, the rows of all other folds and its own rows.
        """
        if not (isinstance(count, Integral) and 2 <= count <= _MAX_FOLDS):
            raise InputError(
                f"The number of folds must be from 2 to {_MAX_FOLDS:,}, not {count!r}."
            )
        record = plan_hash_split(self, key, seed)
        return [
            self._select_sides(replace(record, fold=(index, int(count)))) for index in range(count)
        ]

    def apply_split(self, record: HoldoutRecord) -> Source:
        """Return one side of a split.

        Args:
            record: The split and its side, as planned by `holdout` or stored in a model.
        """
        is_cheap_filter = (
            record.where is None
            and record.max_copies is None
            and len(record.columns) <= _MAX_REHASHED_COLUMNS
        )
        named_columns = record.key if record.where is None else record.columns
        return replace(
            self,
            rows=build_split_query(self, record, len(self.splits)),
            name=f"the {'held-out' if record.held_out else 'training'} rows of {self.name}",
            stored=self.stored and is_cheap_filter,
            # Read with other types, a file's rows would hash differently.
            retyped=None,
            derived_from=self,
            splits=(*self.splits, record),
            holdout_columns=(*self.holdout_columns, *named_columns),
        )

    def get_split_input(self, depth: int) -> Source:
        """Return the source that one of `splits` was applied to.

        Args:
            depth: The split's index in `splits`.
        """
        source = self
        while len(source.splits) > depth and source.derived_from:
            source = source.derived_from
        return source

    def record_holdout(self, target: str) -> tuple[HoldoutRecord, ...]:
        """Return `splits` with checksums that can later prove that the rows are unchanged.

        Args:
            target: The target column. It exposes a key that was reassigned to other rows.
        """
        records = []
        for depth, split in enumerate(self.splits):
            parent = self.get_split_input(depth)
            columns = [parent.column(name) for name in split.columns]
            extra = [each for each in parent.columns if each.name == target and each not in columns]
            if extra and not find_volatile_columns(parent, extra):
                columns += extra
            records.append(
                replace(
                    split,
                    checksum_columns=tuple(column.name for column in columns),
                    checksum=compute_checksum(self.engine, parent.apply_split(split).rows, columns),
                )
            )
        return tuple(records)

    def df(self) -> pd.DataFrame:
        """Fetch all the rows as a pandas DataFrame."""
        return self.engine.fetch_frame(build_select([exp.Star()], self.rows))

    def _select_sides(self, record: HoldoutRecord) -> tuple[Source, Source]:
        return self.apply_split(record), self.apply_split(replace(record, held_out=True))
