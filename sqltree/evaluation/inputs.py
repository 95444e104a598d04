"""Opens rows for evaluation, applying the weight column and the holdout that the fit recorded."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from sqltree.errors import InputError, NotFoundError, emit_warning
from sqltree.model.schema import Column, DataType, HoldoutRecord, fold_case
from sqltree.model.tree import Model
from sqltree.prediction.inputs import apply_model_types
from sqltree.queries.expressions import build_select
from sqltree.queries.literals import NameAllocator, embed_sql, quote_identifier
from sqltree.sources.holdouts import compute_checksum, format_holdout, validate_user_query
from sqltree.sources.inputs import open_input
from sqltree.sources.source import Source

# A model file is untrusted, so its holdout condition runs only if it consists of these nodes.
_ROW_WISE_NODES = frozenset(
    {
        *(exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.Paren),
        *(exp.And, exp.Or, exp.Not, exp.Is, exp.In, exp.Between, exp.Like),
        *(exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE),
        *(exp.Neg, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod),
        *(exp.Cast, exp.DataType, exp.Year, exp.Month),
    }
)


@dataclass(frozen=True)
class InputRows:
    """An open source, with its weight and grouping columns."""

    source: Source
    weight: Column | None = None
    group: Column | None = None


@dataclass(frozen=True, kw_only=True)
class LabelledInput(InputRows):
    """Rows with a known target."""

    target: Column
    group_name: str | None = None
    """The column name or SQL expression that `group` holds."""
    holdout: HoldoutRecord | None = None
    """The split that provably kept these rows out of the fit, if there is one."""


@contextmanager
def open_labelled_input(
    model: Model, data: Any, target: Any = None, weight: Any = None, by: Any = None
) -> Iterator[LabelledInput]:
    """Open `data` for the length of the block. The arguments are those of `evaluate`.

    Raises:
        InputError: If `data` is the held-out side of a split other than the fit's.
    """
    roles = {"target": target, "weight": weight, "group": by}
    with open_rows(model, data, **roles) as (source, columns):
        if target is None:
            if not has_column(source, model.target.name):
                raise InputError(
                    "Evaluation needs the true values, and the data has no column "
                    f"{model.target.name!r}. Name their column with y (--target), or use predict."
                )
            columns["target"] = source.column(model.target.name)
        target_name = columns["target"].name
        source = apply_model_types(model, source, target=columns["target"])
        source, holdout = verify_holdout(model, source)
        weight_column = resolve_weight(model, source, weight, columns.get("weight"))
        source, group, group_name = resolve_group(source, by, columns.get("group"))
        yield LabelledInput(
            source,
            weight_column,
            group,
            target=source.column(target_name),
            group_name=group_name,
            holdout=holdout,
        )


def open_rows(
    model: Model, data: Any, *, target: Any = None, weight: Any = None, group: Any = None
) -> AbstractContextManager[tuple[Source, dict[str, Column]]]:
    """Open `data`, with a column for each argument that names one or holds its values."""
    return open_input(
        data,
        model.metadata.inputs,
        target=target,
        weight=None if weight is False else weight,
        group=None if isinstance(group, str) else group,
    )


def has_column(source: Source, name: str) -> bool:
    """Return whether `source.column(name)` finds a column."""
    return any(fold_case(column.name) == fold_case(name) for column in source.columns)


def resolve_group(
    source: Source, by: Any, column: Column | None
) -> tuple[Source, Column | None, str | None]:
    """Return the source, the column to group by and its display name.

    A string `by` is a column name, or else a SQL expression that is added as a column. For any
    other `by`, `column` is the column that opening the input gave it.
    """
    if isinstance(by, str):
        if not (has_column(source, by) or re.fullmatch(r"[\w.]*", by)):
            name = NameAllocator(each.name for each in source.columns).claim("sqltree_group")
            item = exp.Alias(this=exp.Paren(this=embed_sql(by)), alias=quote_identifier(name))
            rows = build_select([exp.Star(), item], source.rows)
            columns = (*source.columns, validate_user_query(source.engine, rows)[-1])
            return replace(source, rows=rows, columns=columns), columns[-1], by
        column = source.column(by)
    return source, column, column.name if column else None


def resolve_weight(
    model: Model, source: Source, weight: Any, column: Column | None
) -> Column | None:
    """Return the weight column: `column`, or else the fit's unless `weight` is False."""
    default_name = model.metadata.weight_column
    if weight is None and default_name is not None:
        if has_column(source, default_name):
            column = source.column(default_name)
        else:
            emit_warning(
                f"The model was fitted with the weight column {default_name!r}, which "
                f"{source.name} lacks, so every row has weight 1. Pass sample_weight=False "
                "(--unweighted) if that is intended."
            )
    if column and not (column.kind.is_number or column.kind is DataType.BOOLEAN):
        raise InputError(f"The weight {column.name!r} must be a number, but it is {column.kind}.")
    return column


def verify_holdout(model: Model, source: Source) -> tuple[Source, HoldoutRecord | None]:
    """Return the rows to evaluate, and the split that excluded them from the fit, if any.

    Rows are excluded if they lie on the other side of one of the fit's splits, and the fit's side
    still has the recorded checksum.
    """
    recorded = model.metadata.holdout
    if recorded is None:
        if source.held_out:
            emit_warning(
                "The model does not record its holdout, so these rows are not reported as held "
                "out. Fit it again to record one."
            )
        return source, None
    depth = 0
    for depth, (fitted, given) in enumerate(zip(recorded, source.splits, strict=False)):
        if not _is_same_split(fitted, given):
            break
        if fitted.held_out != given.held_out:
            return _verify_other_side(source, recorded[: depth + 1]), fitted
    else:
        depth = min(len(recorded), len(source.splits))
    if not any(split.held_out for split in source.splits[depth:]):
        return source, None
    requested = f"The rows of the holdout ({format_holdout(source.splits[depth])})"
    if depth == len(recorded):
        raise InputError(
            f"{requested} are not held out: the model was fitted without that holdout. Fit with "
            "the same holdout, or evaluate other rows without one."
        )
    raise InputError(
        f"{requested} are not held out: the model was fitted with a different holdout "
        f"({format_holdout(recorded[depth])}). Use that one."
    )


def find_recorded_holdout(model: Model, source: Source) -> Source | None:
    """Return the fit's held-out rows if `source` is the data that the fit split, else None."""
    recorded = model.metadata.holdout
    if not recorded:
        return None
    # The name only decides whether to explain a failure. The checksum decides everything else.
    is_same_name = source.name == model.metadata.source and not isinstance(
        source.rows, exp.Subquery
    )
    try:
        for split in recorded:
            _check_safe_condition(split, source)
            source = source.apply_split(split)
        _check_unchanged(source, recorded[-1])
    except InputError as error:
        if is_same_name:
            emit_warning(f"{error} All rows are used, including any training rows.")
        return None
    other_side = replace(recorded[-1], held_out=not recorded[-1].held_out)
    return source.get_split_input(len(recorded) - 1).apply_split(other_side)


def _is_same_split(first: HoldoutRecord, second: HoldoutRecord) -> bool:
    def get_arguments(split: HoldoutRecord) -> tuple[object, ...]:
        return split.fraction, split.fold, split.where, split.seed, {*map(fold_case, split.key)}

    return get_arguments(first) == get_arguments(second)


def _verify_other_side(source: Source, recorded: tuple[HoldoutRecord, ...]) -> Source:
    """Rebuild `source` with the fit's hash columns, which survive added or reordered columns."""
    *enclosing, fitted = recorded
    parent = source.get_split_input(0)
    try:
        for split in enclosing:
            parent = parent.apply_split(split)
        _check_unchanged(parent.apply_split(fitted), fitted)
    except NotFoundError as error:
        raise InputError(f"The holdout split has moved since the fit. {error}") from None
    held_out = parent.apply_split(replace(fitted, held_out=not fitted.held_out))
    for split in source.splits[len(recorded) :]:
        held_out = held_out.apply_split(split)
    return held_out


def _check_unchanged(fitted_rows: Source, record: HoldoutRecord) -> None:
    columns = [fitted_rows.column(name) for name in record.checksum_columns]
    if compute_checksum(fitted_rows.engine, fitted_rows.rows, columns) != record.checksum:
        raise InputError(
            f"The holdout split ({format_holdout(record)}) has moved: {fitted_rows.name} are not "
            "the rows that the model was fitted to. The data, its types or the engine changed."
        )


def _check_safe_condition(record: HoldoutRecord, source: Source) -> None:
    """Raise `InputError` unless the condition can run without the user repeating it."""
    if record.where is None:
        return
    for name in record.columns:
        source.column(name)
    try:
        # Engines differ on escapes and comments, so sqlglot's reading of them proves nothing.
        is_safe = not re.search(r"[\\;$#]|--|/\*", record.where) and all(
            type(node) in _ROW_WISE_NODES
            for node in sqlglot.parse_one(record.where, dialect=source.engine.dialect.name).walk()
        )
    except SqlglotError:
        is_safe = False
    if not is_safe:
        raise InputError(
            f"The model's holdout condition {record.where!r} is not run from a model file. "
            "Repeat it with --holdout-where."
        )
