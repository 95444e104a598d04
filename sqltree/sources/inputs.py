"""Turns the `X` of `fit` or `predict` into a source, and applies what it says about its columns."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import duckdb
from sqlglot import exp

from sqltree.engines.duckdb import DuckDBEngine
from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType
from sqltree.queries.expressions import build_cast, build_number, build_select
from sqltree.queries.literals import build_string, quote_column, quote_identifier
from sqltree.sources.database import Database
from sqltree.sources.files import parsers
from sqltree.sources.files.parsers import ValueParser
from sqltree.sources.frames import open_frame
from sqltree.sources.source import Source

# Scoring parses the same text with plain casts, so formats such as "$5" are not inferred.
_FRAME_PARSERS = (parsers.INTEGER, parsers.DIGIT_CODE, parsers.FLOAT, *parsers.ISO_PARSERS)
_SAMPLE_ROWS = 100


@contextmanager
def open_input(
    data: Any, input_names: Sequence[str] = (), /, **roles: Any
) -> Iterator[tuple[Source, dict[str, Column]]]:
    """Yield `data` as a source, with the column of each role that is not None.

    Args:
        data: A source, a DuckDB relation or in-memory data.
        input_names: A fitted model's input columns, which name an array's columns by position.
        **roles: For each role, such as `target`, a column name, None, or for in-memory data one
            value per row.
    """
    if isinstance(data, Database):
        raise InputError("Expected a table, not a database. Use its `.table(...)` or `.sql(...)`.")
    given = {role: value for role, value in roles.items() if value is not None}
    names = {role: str(name) for role, name in given.items() if isinstance(name, str | Integral)}
    values = {role: value for role, value in given.items() if role not in names}
    if isinstance(data, Source | duckdb.DuckDBPyRelation) and values:
        raise InputError(f"Give the {next(iter(values))} as the name of a column.")
    with ExitStack() as stack:
        if isinstance(data, Source):
            source = data
        elif isinstance(data, duckdb.DuckDBPyRelation):
            engine = DuckDBEngine.from_relation(data)
            rows = stack.enter_context(engine.register_data(data))
            source = Source.of(engine, rows, "the relation")
        else:
            source, value_names = stack.enter_context(open_frame(data, input_names, values))
            names |= value_names
        yield source, {role: source.column(name) for role, name in names.items()}


def convert_feature_columns(
    source: Source, reserved: Collection[str], categorical: str | Iterable[str] | None = None
) -> tuple[Source, list[str]]:
    """Apply a frame's column hints for training. Returns the source and its categorical columns.

    An ordered category becomes the index of its level. Text that holds only numbers or ISO dates
    takes that type. Scoring repeats both conversions from the model's `Column`.

    Args:
        source: The training rows.
        reserved: The names of columns that are not features, such as the target.
        categorical: The names that the user declared categorical. They are not converted.
    """
    listed = [categorical] if isinstance(categorical, str) else categorical
    declared = [source.column(str(name)).name for name in (() if listed is None else listed)]
    hints = {
        column: hint
        for column in source.columns
        if (hint := source.column_hints.get(column.name))
        and column.name not in reserved
        and column.name not in declared
    }
    declared += [c.name for c, hint in hints.items() if hint.categorical and c.kind.is_ordered]
    text_columns = [c for c, hint in hints.items() if hint.infer_type and c.kind is DataType.TEXT]
    converted: dict[Column, tuple[Column, exp.Expr]] = {}
    # Inferring from the origin gives every part of a holdout or fold the same types.
    for column, parser in _infer_parsers(source.origin, text_columns).items():
        template = "CASE WHEN $is_present THEN $trimmed_value END"
        value = parsers.fill_cell_template(template, quote_column(column.name), parser)
        converted[column] = Column(column.name, parser.kind), value
    for column, hint in hints.items():
        if hint.levels:
            ordinal = Column(column.name, DataType.INTEGER, levels=hint.levels)
            converted[column] = ordinal, _build_level_index(column.name, hint.levels)
    if not converted:
        return source, declared
    pairs = [converted.get(c) or (c, quote_column(c.name)) for c in source.columns]
    items = (exp.Alias(this=value, alias=quote_identifier(c.name)) for c, value in pairs)
    columns = tuple(column for column, _ in pairs)
    return replace(source, rows=build_select(items, source.rows), columns=columns), declared


def get_reading_cautions(source: Source, names: Iterable[str]) -> tuple[str, ...]:
    """Return the warnings about how the reader of `source` changed the columns in `names`."""
    hints = (source.column_hints.get(name) for name in names)
    return tuple(hint.caution for hint in hints if hint and hint.caution)


def _infer_parsers(source: Source, columns: Sequence[Column]) -> dict[Column, ValueParser]:
    """Return the first parser that accepts every value, for each text column that has one."""
    candidates = [(column, parser) for column in columns for parser in _FRAME_PARSERS]
    # The sample eliminates most candidates before the full scan.
    sample = build_select([exp.Star()], source.rows).limit(_SAMPLE_ROWS, copy=False)
    accepts_all = f"bool_or({parsers.IS_INVALID}) IS NOT TRUE"
    passes = ((sample, accepts_all), (source.rows, f"{accepts_all} AND bool_or($is_present)"))
    for rows, template in passes:
        if not candidates:
            return {}
        conditions = [
            parsers.fill_cell_template(template, quote_column(column.name), parser)
            for column, parser in candidates
        ]
        [results] = source.engine.run(build_select(conditions, rows))
        candidates = [pair for pair, is_valid in zip(candidates, results, strict=True) if is_valid]
    first = dict(reversed(candidates))
    return {column: parser for column, parser in first.items() if parser.kind is not DataType.TEXT}


def _build_level_index(name: str, levels: Sequence[str]) -> exp.Expr:
    arms = [exp.If(this=build_string(text), true=build_number(i)) for i, text in enumerate(levels)]
    return exp.Case(this=build_cast(quote_column(name), "TEXT"), ifs=arms)
