"""Codes numbers and timestamps by arithmetic, which costs a fraction of sorting them.

Values are counted on a fine grid, first linear and then logarithmic, whose cells are merged into
equal-frequency bins. A column that is too concentrated for both grids is left to be sorted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import batched, groupby
from typing import NamedTuple

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.aggregates import build_sum_or_count
from sqltree.queries.expressions import build_cast, build_column, build_select, build_union
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.binning.attribute import Attribute, format_numbers
from sqltree.training.rows import (
    ColumnProfile,
    RowSelection,
    TrainingRows,
    build_raw_column,
    cast_to_double,
)

_CELLS_PER_BIN = 16
_MIN_CELLS = 4096
_MAX_CELL_LOAD = 64
"""A cell with several values may hold this many times the mean weight of a cell."""
_MIN_FINE_BINS = 64
_MAX_IGNORED_CELL_WEIGHT = 16
"""With fine bins, a cell this light never causes a sort. Coarse bins are shown to the user."""

_ZONE_SUFFIXES = {DataType.TIMESTAMP: "", DataType.TIMESTAMP_TZ: "+00"}
_MAX_EXACT_MICROSECONDS = 2**53


def fits_double(column: Column, profile: ColumnProfile) -> bool:
    """Return whether doubles distinguish all values of `column`, and can hold its range."""
    if profile.low is None or profile.high is None:
        return False
    if column.kind.is_float:
        return 1e-200 < profile.high - profile.low < 1e200
    return bool(max(-profile.low, profile.high) * 10**column.scale < 2**50)


def code_by_offset(
    index: int, column: Column, profile: ColumnProfile, max_codes: int
) -> Attribute | None:
    """Code an integer column as `value - minimum`, if that takes at most `max_codes` codes."""
    if column.kind.is_float or column.scale or not fits_double(column, profile):
        return None
    low, high = int(profile.low or 0), int(profile.high or 0)
    if high - low >= max_codes:
        return None
    value = build_cast(build_raw_column(index), "BIGINT" if max(-low, high) >= 2**30 else "INT")
    code = fill_expression("$value - $low", value=value, low=low)
    return Attribute(high - low + 1, code, partial(format_numbers, column, origin=low))


def bin_numbers(
    rows: TrainingRows, columns: dict[int, Column], max_bins: int
) -> dict[int, Attribute]:
    """Return an attribute of at most `max_bins` bins for each of `columns` that a grid suits."""
    columns = {key: each for key, each in columns.items() if fits_double(each, rows.profiles[key])}
    cell_count = max_bins * max(_CELLS_PER_BIN, math.ceil(_MIN_CELLS / max_bins))
    binner = _GridBinner(rows, columns, max_bins, cell_count)
    attributes: dict[int, Attribute] = {}
    if rows.sample:
        attributes = replace(binner, sample=rows.sample).bin_columns(list(columns))
    return attributes | binner.bin_columns([key for key in columns if key not in attributes])


class _Bin(NamedTuple):
    """A row of `bins.sql`."""

    attribute: int
    code: int
    first_item: int
    low: float
    high: float
    mixed_weight: float


@dataclass(frozen=True)
class _GridBinner:
    rows: TrainingRows
    columns: dict[int, Column]
    max_bins: int
    cell_count: int
    sample: RowSelection | None = None
    """The rows to count in place of all rows, if any."""

    def bin_columns(self, indexes: Sequence[int]) -> dict[int, Attribute]:
        attributes = self.create_attributes({i: self.build_linear_cell(i) for i in indexes})
        if skewed := [index for index in indexes if index not in attributes]:
            text = "min(nullif(abs($value), 0))"
            minima = [fill_expression(text, value=self.build_value(index)) for index in skewed]
            query = build_select(minima, self.build_query(skewed))
            [magnitudes] = self.rows.tables.engine.run(query)
            cells = {
                index: self.build_logarithmic_cell(index, magnitude)
                for index, magnitude in zip(skewed, magnitudes, strict=True)
                if magnitude
            }
            attributes |= self.create_attributes(cells)
        return attributes

    def build_query(self, indexes: Sequence[int]) -> exp.Select:
        return (self.sample or self.rows.selection).build_query(indexes)

    def build_value(self, index: int) -> exp.Expr:
        return cast_to_double(build_raw_column(index), self.columns[index].kind)

    def build_linear_cell(self, index: int) -> exp.Expr:
        profile = self.rows.profiles[index]
        low, high = profile.low or 0.0, profile.high or 0.0
        scale = (self.cell_count - 0.5) / (high - low)
        return fill_expression(
            "CAST(floor(($value - $low) * $scale) AS INT)",
            value=self.build_value(index),
            # PostgreSQL rejects a product that underflows, as that of a value just above 0 would.
            low=low - 1e-20 / scale,
            scale=scale,
        )

    def build_logarithmic_cell(self, index: int, min_magnitude: float) -> exp.Expr:
        # The grid is symmetric around a separate cell for zero. The margin of 0.01 keeps round
        # numbers off cell edges, where the engines' logarithms could differ in the last digit.
        offset = math.floor(math.log(min_magnitude)) - 1

        def transform_value(value: float | None) -> float:
            return (
                math.copysign(math.log(max(abs(value), min_magnitude)) - offset, value)
                if value
                else 0.0
            )

        low = math.floor(transform_value(self.rows.profiles[index].low)) - 0.01
        high = math.ceil(transform_value(self.rows.profiles[index].high)) + 0.01
        return fill_expression(
            """CAST(floor(
                (sign($value) * (ln(greatest(abs($value), $minimum)) - $offset) - $low) * $scale
            ) AS INT)""",
            value=self.build_value(index),
            minimum=min_magnitude,
            offset=offset,
            low=low,
            scale=self.cell_count / (high - low),
        )

    def create_attributes(self, cells: dict[int, exp.Expr]) -> dict[int, Attribute]:
        fraction = self.rows.plan.profile_sample_rows / self.rows.row_count if self.sample else 1
        max_weight = _MAX_CELL_LOAD * fraction * self.rows.total_weight / self.cell_count
        if self.max_bins >= _MIN_FINE_BINS:
            max_weight = max(max_weight, _MAX_IGNORED_CELL_WEIGHT)
        attributes = {}
        for batch in batched(cells, self.rows.plan.max_gridded_columns, strict=False):
            all_bins = self._fetch_bins({index: cells[index] for index in batch})
            for index, group in groupby(all_bins, lambda each: each.attribute):
                bins = list(group)
                mixed_weight = max(each.mixed_weight for each in bins)
                # A column that looks discrete in a sample is counted again on all rows.
                if mixed_weight <= max_weight and (mixed_weight or not self.sample):
                    attributes[index] = self._create_attribute(index, bins, cells[index])
        return attributes

    def _fetch_bins(self, cells: dict[int, exp.Expr]) -> list[_Bin]:
        rows, tables = self.rows, self.rows.tables
        counts = [
            fill_template(
                "binning/grid_cells",
                attribute=index,
                cell=build_cast(cell.copy(), "SMALLINT" if self.cell_count <= 2**15 else "INT"),
                value=self.build_value(index),
                weight_column=[build_column("weight")] if rows.is_weighted else [],
                weight=build_sum_or_count(rows.terms["weight"]),
                rows=self.build_query([index]),
            )
            for index, cell in cells.items()
        ]
        tables.write("grid_cells", build_union(counts))
        items = fill_template(
            "binning/presort", items=tables.table("grid_cells"), max_bins=self.max_bins
        )
        columns = {name: build_column(name) for name in ("item", "low", "high")}
        query = fill_template("binning/bins", 0, sorted_items=items, **columns)
        return list(map(_Bin._make, tables.engine.run(query)))

    def _create_attribute(self, index: int, bins: Sequence[_Bin], cell: exp.Expr) -> Attribute:
        ends = [*(each.first_item for each in bins[1:]), self.cell_count]
        cell_codes: list[int] = []
        for each, end in zip(bins, ends, strict=True):
            cell_codes += [each.code] * (end - len(cell_codes))
        # Rows outside a sample can add values to any bin.
        mixed_bins = frozenset(each.code for each in bins if self.sample or each.low < each.high)
        return Attribute(
            code_count=bins[-1].code + 1,
            code=self.rows.tables.engine.dialect.index_array(cell_codes, cell),
            decode_keys=partial(format_numbers, self.columns[index]),
            key=self.build_value(index) if mixed_bins else None,
            bin_upper_bounds={each.code: each.high for each in bins},
            mixed_bins=mixed_bins,
        )


def bin_timestamps(
    rows: TrainingRows, columns: dict[int, Column], max_bins: int
) -> dict[int, Attribute]:
    """As `bin_numbers`, for the timestamps among `columns`, as microseconds since 1970."""
    kinds = {index: each.kind for index, each in columns.items() if each.kind in _ZONE_SUFFIXES}
    # The limit is on weight, so that weighted rows are binned as repeated rows are.
    if not kinds or rows.total_weight < rows.plan.min_gridded_timestamp_rows:
        return {}
    engine = rows.tables.engine
    convert = engine.dialect.to_epoch_microseconds
    aggregates = [
        convert(bound(this=build_raw_column(index)), kind)
        for index, kind in kinds.items()
        for bound in (exp.Min, exp.Max)
    ]
    [bounds] = engine.run(build_select(aggregates, rows.build_query(kinds)))
    profiles = {
        index: replace(rows.profiles[index], low=low, high=high)
        for index, (low, high) in zip(kinds, batched(bounds, 2, strict=True), strict=True)
        if None not in (low, high)
        and -_MAX_EXACT_MICROSECONDS < low < high < _MAX_EXACT_MICROSECONDS
    }

    def convert_selection(selection: RowSelection) -> RowSelection:
        values = {index: convert(selection.values[index], kinds[index]) for index in profiles}
        return replace(selection, values=values)

    sample = rows.sample and convert_selection(rows.sample)
    numbers = replace(
        rows, selection=convert_selection(rows.selection), sample=sample, profiles=profiles
    )
    as_doubles = {index: replace(columns[index], kind=DataType.FLOAT64) for index in profiles}
    attributes = bin_numbers(numbers, as_doubles, max_bins)
    for index, attribute in attributes.items():
        raw, code = build_raw_column(index), attribute.code.copy()
        for column in list(code.find_all(exp.Column)):
            column.replace(convert(raw, kinds[index]))
        attributes[index] = replace(
            attribute,
            code=code,
            key=attribute.key and convert(raw, kinds[index]),
            decode_keys=partial(_format_timestamps, _ZONE_SUFFIXES[kinds[index]]),
        )
    return attributes


def _format_timestamps(zone_suffix: str, keys: Sequence[float]) -> list[str]:
    """Return the same texts as the dialects' `cast_to_text`."""
    times = (datetime(1970, 1, 1) + timedelta(microseconds=int(key)) for key in keys)
    texts = (time.isoformat(" ", "microseconds") for time in times)
    return [text.rstrip("0").rstrip(".") + zone_suffix for text in texts]
