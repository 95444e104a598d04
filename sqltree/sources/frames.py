"""Converts in-memory data to a form that DuckDB reads exactly, and registers it as a source."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from sqlglot import exp
lazy import numpy as np
lazy import pandas as pd

from sqltree.engines.duckdb import DuckDBEngine
from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.errors import InputError, LimitError
from sqltree.limits import MAX_FEATURES
from sqltree.model.schema import fold_case
from sqltree.queries.expressions import build_select
from sqltree.queries.literals import NameAllocator
from sqltree.queries.statement import Statement
from sqltree.queries.template import fill_expression
from sqltree.sources.source import ColumnHint, Source

_POSITIONAL_NAME = re.compile(r"x?\d+")
_SOURCE_NAME = "the table"


@dataclass(frozen=True)
class Frame:
    """A pandas, Polars or Arrow table with valid column names."""

    data: Any
    hints: dict[str, ColumnHint]
    """What each column's dtype declares, by name, in column order."""


@dataclass(frozen=True)
class _ArrowStream:
    """Hides a Polars frame's type, because DuckDB would convert it through pyarrow."""

    data: Any

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.data.__arrow_c_stream__(requested_schema)


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas, Polars or Arrow object."""
    return _get_library(data) in ("pandas", "polars", "pyarrow")


def copy_frame(engine: DuckDBEngine, data: Any) -> Source:
    """Copy the table `data` into `engine`, so that later changes to it have no effect."""
    frame, tables = convert_frame(data), TemporaryTables(engine)
    with _register_table(engine, frame.data) as rows:
        tables.write("frame", build_select([exp.Star()], rows))
    source = Source.of(engine, tables.table("frame"), _SOURCE_NAME, stored=True)
    source = replace(source, column_hints=frame.hints)
    # Like a Parquet file, it declares its types and has no database to write to.
    return replace(source, retyped=lambda *_: source)


@contextmanager
def open_frame(
    data: Any, input_names: Sequence[str], values_by_role: Mapping[str, Any]
) -> Iterator[tuple[Source, dict[str, str]]]:
    """Register in-memory data without copying it. Yields the source and each role's column name.

    Args:
        data: A table, an array, a sparse matrix or a list of rows.
        input_names: A fitted model's input columns, which name an array's columns by position.
        values_by_role: One value per row for each role, such as "target".
    """
    frame = convert_frame(data, input_names)
    allocator, names = NameAllocator([*frame.hints, *input_names]), {}
    with closing(DuckDBEngine.open()) as engine, ExitStack() as stack:
        rows: exp.Expr = stack.enter_context(_register_table(engine, frame.data))
        for role, values in values_by_role.items():
            _check_index(data, values, role)
            if (index := _find_own_column(data, values)) is not None:
                names[role] = list(frame.hints)[index]
                continue
            name = getattr(values, "name", None)
            names[role] = allocator.claim(name if name and isinstance(name, str) else role)
            column = _convert_role_values(values, role, names[role])
            if len(column) != len(frame.data):
                raise InputError(
                    f"The {role} has {len(column):,} values, and the table has "
                    f"{len(frame.data):,} rows. The lengths must be equal."
                )
            extra = stack.enter_context(_register_table(engine, column))
            query = "SELECT * FROM $rows POSITIONAL JOIN $extra"
            rows = fill_expression(query, rows=rows, extra=extra)
        yield replace(Source.of(engine, rows, _SOURCE_NAME), column_hints=frame.hints), names


def convert_frame(data: Any, input_names: Sequence[str] = ()) -> Frame:
    """Convert any supported in-memory table to a `Frame`.

    Args:
        data: A table, an array, a sparse matrix or a list of rows.
        input_names: A fitted model's input columns, which name an array's columns by position.
    """
    if isinstance(data, str | PathLike):
        raise InputError(f"Expected a table, not {str(data)!r}. For a file, use sqltree.read.")
    library = _get_library(data)
    if library in ("polars", "pyarrow"):
        data = _materialize_table(data)
    if library == "polars" and hasattr(data, "columns"):
        names = _resolve_names(data.columns, input_names)
        data = data.rename(dict(zip(data.columns, names, strict=True)))
        return Frame(data, {name: _get_polars_hint(data.schema[name]) for name in names})
    if library == "pyarrow" and hasattr(data, "column_names"):
        names = _resolve_names(data.column_names, input_names)
        data = data.rename_columns(names)
        return Frame(data, {name: _get_arrow_hint(data[name]) for name in names})
    table = _convert_to_pandas(data)
    has_names = isinstance(data, pd.DataFrame) or not isinstance(table.columns, pd.RangeIndex)
    labels = list(table.columns) if has_names else _name_array_columns(table.shape, input_names)
    names = _resolve_names(labels, input_names)
    columns = {name: table.iloc[:, index] for index, name in enumerate(names)}
    return Frame(
        pd.DataFrame({name: _convert_series(columns[name]) for name in names}, copy=False),
        {name: _get_pandas_hint(columns[name].dtype) for name in names},
    )


def _get_library(data: Any) -> str:
    return type(data).__module__.partition(".")[0]


def _register_table(engine: DuckDBEngine, table: Any) -> AbstractContextManager[exp.Table]:
    # By default DuckDB infers the type of a column of Python objects from a sample.
    engine.run(Statement(f"SET GLOBAL pandas_analyze_sample = {2**40:d}"))
    return engine.register_data(_ArrowStream(table) if _get_library(table) == "polars" else table)


def _get_pandas_hint(dtype: Any) -> ColumnHint:
    if not isinstance(dtype, pd.CategoricalDtype):
        return ColumnHint(infer_type=True)
    if not dtype.ordered:
        return ColumnHint(categorical=True)
    levels = dtype.categories
    is_text = levels.inferred_type in ("string", "interval") or "mixed" in levels.inferred_type
    if is_text or not (levels.is_monotonic_increasing or levels.is_monotonic_decreasing):
        return ColumnHint(levels=tuple(map(str, levels)))
    # The values' own order gives the same splits.
    return ColumnHint()


def _get_polars_hint(dtype: Any) -> ColumnHint:
    name = type(dtype).__name__
    if name == "Enum":
        return ColumnHint(levels=tuple(dtype.categories))
    return ColumnHint(infer_type=name == "String")


def _get_arrow_hint(column: Any) -> ColumnHint:
    is_dictionary = hasattr(column.type, "index_type")
    return _get_pandas_hint(column.to_pandas().dtype if is_dictionary else None)


def _check_index(data: Any, values: Any, role: str) -> None:
    """Reject a pandas index in another order than the table's, since rows pair up by position."""
    if not (isinstance(data, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)):
        return
    expected, actual = data.index, values.index
    if len(actual) == len(expected) and not actual.equals(expected) and actual.isin(expected).all():
        raise InputError(
            f"The index of the {role} is the index of X in another order. Align it with "
            "`.loc[X.index]`, or pass `.to_numpy()` to pair the rows by position."
        )


def _find_own_column(data: Any, values: Any) -> int | None:
    """Return the index of the column that `values` was taken from, as in `fit(df, df["y"])`."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(data, pd.DataFrame) and isinstance(values, pd.Series):
        for index, label in enumerate(data.columns):
            if label == values.name and data.iloc[:, index].array.equals(values.array):
                return index
    elif _get_library(data) == _get_library(values) == "polars" and hasattr(data, "get_columns"):
        for index, column in enumerate(data.get_columns()):
            if column.name == getattr(values, "name", None) and column.equals(values):
                return index
    return None


def _convert_role_values(values: Any, role: str, name: str) -> Any:
    """Convert one value per row to a table with the single column `name`."""
    if _get_library(values) == "polars" and hasattr(values, "to_frame"):
        return values.to_frame(name)
    if _get_library(values) == "pyarrow" and hasattr(values, "to_pylist"):
        values = values.to_pylist() if values.null_count else values.to_pandas()
    if isinstance(values, Mapping | set) or hasattr(values, "tocsr"):
        raise InputError(f"The {role} must be a column's name, or a value for each row.")
    if not isinstance(values, pd.Series | pd.DataFrame | pd.api.extensions.ExtensionArray):
        values = _convert_to_array(values)
    if values.ndim not in (1, 2) or values.shape[1:] not in ((), (1,)):
        raise InputError(f"The {role} must be one column, but its shape is {values.shape}.")
    return pd.DataFrame({name: _convert_series(pd.DataFrame(values).iloc[:, 0])})


def _materialize_table(data: Any) -> Any:
    """Collect a lazy frame, stream or data set, because training scans a table several times."""
    for method in ("collect", "read_all", "to_table"):
        if hasattr(data, method):
            return getattr(data, method)()
    return data


def _convert_to_array(data: Any) -> Any:
    if hasattr(data, "tocsr"):
        return _densify_matrix(data)
    if isinstance(data, list | tuple):
        # Without the dtype, one string among numbers would turn them all into strings.
        return np.array(data, dtype=object)
    return data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)


def _densify_matrix(matrix: Any) -> Any:
    if matrix.ndim == 2 and matrix.shape[1] > MAX_FEATURES:
        raise LimitError(
            f"The sparse matrix has {matrix.shape[1]:,} features, and the limit is "
            f"{MAX_FEATURES:,}. Pass categorical columns without one-hot encoding."
        )
    try:
        return matrix.toarray(order="F")
    except MemoryError:
        raise LimitError(
            f"The sparse matrix of shape {matrix.shape} does not fit in memory as a dense array. "
            "Pass categorical columns without one-hot encoding."
        ) from None


def _convert_to_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    are_records = isinstance(data, list) and data and isinstance(data[0], Mapping)
    # SciPy's dictionary-of-keys matrix is a Mapping too.
    if hasattr(data, "tocsr") or not (are_records or isinstance(data, Mapping)):
        data = _convert_to_array(data)
        if data.ndim != 2 and not data.dtype.names:
            raise InputError(
                f"Expected a table or a 2D array with rows of one length, but the shape is "
                f"{data.shape}. Reshape your data, with reshape(-1, 1) if it has one feature."
            )
    try:
        return pd.DataFrame(data, copy=False)
    except ValueError as error:
        raise InputError(f"The data is not a table: {error}") from error


def _name_array_columns(shape: tuple[int, ...], input_names: Sequence[str]) -> list[str]:
    if not shape[1]:
        raise InputError(f"Found 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    names = [f"x{index}" for index in range(shape[1])]
    if len(input_names) == len(names) and not set(input_names) <= set(names):
        return list(input_names)
    # A model that was fitted on some columns of an array finds them in the whole array.
    is_subset = set(input_names) < set(names) and list(input_names) != names[: len(input_names)]
    if input_names and len(input_names) != len(names) and not is_subset:
        raise InputError(
            f"X has {len(names)} features, but the model is expecting {len(input_names)} features "
            "as input. An array's columns are matched by position."
        )
    return names


def _resolve_names(labels: Sequence[Any], input_names: Sequence[str]) -> list[str]:
    names = [
        ("_".join(map(str, label)).rstrip("_") if isinstance(label, tuple) else str(label))
        or f"x{index}"
        for index, label in enumerate(labels)
    ]
    if not names:
        raise InputError("The table has no columns.")
    counts = Counter(map(fold_case, names))
    if repeated := [name for name in names if counts[fold_case(name)] > 1]:
        raise InputError(
            f"More than one column is named {repeated[0]!r}, ignoring case. Rename or drop one."
        )
    is_positional = any(all(map(_POSITIONAL_NAME.fullmatch, side)) for side in (names, input_names))
    is_disjoint = counts.keys().isdisjoint(map(fold_case, input_names))
    if is_positional and is_disjoint and len(names) == len(input_names):
        return list(input_names)
    return names


def _convert_series(values: pd.Series[Any]) -> pd.Series[Any]:
    """Convert a column to a dtype that DuckDB supports, and drop its index."""
    values = values.reset_index(drop=True)
    dtype = values.dtype
    if isinstance(dtype, pd.SparseDtype):
        return _convert_series(pd.Series(np.asarray(values)))
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.categories.inferred_type == "string":
            return values
        if isinstance(dtype.categories, pd.IntervalIndex):
            return pd.Series(values.cat.rename_categories(str))
        return _convert_series(values.astype(object))
    if isinstance(dtype, pd.PeriodDtype):
        return pd.Series(values.dt.start_time)
    if isinstance(dtype, pd.IntervalDtype):
        return _convert_to_text(values)
    if dtype.kind == "c":
        raise InputError("Complex data not supported. Give the real and imaginary parts apart.")
    if not isinstance(dtype, np.dtype):
        return values
    if dtype.kind in "OS":
        return _convert_objects(values.astype(object))
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return values.astype("float32" if dtype.itemsize < 4 else "float64")
    return values.astype(dtype.newbyteorder("="))


def _convert_objects(values: pd.Series[Any]) -> pd.Series[Any]:
    """Convert a column of Python objects to one dtype."""
    is_present = values.notna()
    inferred = pd.api.types.infer_dtype(values[is_present])
    if inferred == "integer" and values[is_present].abs().max() < 2**63:
        return values.astype("Int64")
    if inferred in ("floating", "mixed-integer-float"):
        return values.where(is_present, np.nan).astype("float64")
    if inferred in ("period", "interval", "complex", "datetime64", "timedelta64"):
        return _convert_series(pd.Series(values.tolist()))
    if inferred.startswith("mixed") and values.map(lambda value: isinstance(value, str)).any():
        return _convert_to_text(values)
    return values.astype("boolean") if inferred == "boolean" else values.where(is_present, None)


def _convert_to_text(values: pd.Series[Any]) -> pd.Series[Any]:
    return values.astype(object).map(str).astype(object).where(values.notna(), None)
