"""Assigns each column of a source its role in a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqltree.errors import InputError, LimitError
from sqltree.limits import MAX_FEATURES
from sqltree.model.schema import Column, DataType, Feature
from sqltree.sources.source import Source

ColumnNames = str | Iterable[str] | None


@dataclass(frozen=True)
class ColumnRoles:
    """The target, weight, features and group columns of a fit."""

    target: Column
    weight: Column | None
    weight_type: str
    groups: tuple[Column, ...]
    positive: object
    """The label of the positive class, if the user gave one."""
    inputs: tuple[str, ...]
    """The names of all candidate feature columns, usable or not."""
    features: tuple[Feature, ...]
    declared_categorical: frozenset[str]
    left_out: tuple[tuple[str, str], ...]


def assign_roles(
    source: Source,
    target: Column,
    weight: Column | None = None,
    *,
    features: ColumnNames = None,
    exclude: ColumnNames = None,
    categorical: ColumnNames = None,
    weight_type: str = "auto",
    group_by: ColumnNames = None,
    positive: object = None,
) -> ColumnRoles:
    """Validate the column arguments of `fit` against `source`, without reading its rows."""
    if target.kind is DataType.UNSUPPORTED:
        raise InputError(
            f"The target {target.name!r} has a nested or binary type. Cast it to text."
        )
    if weight_type not in ("auto", "frequency", "importance"):
        raise InputError(
            f"weight_type must be 'auto', 'frequency' or 'importance', not {weight_type!r}."
        )
    if weight and not (weight.kind.is_number or weight.kind is DataType.BOOLEAN):
        raise InputError(f"The weight {weight.name!r} must be a number, but it is {weight.kind}.")
    requested = source.columns if features is None else _find_columns(source, features)
    if features is not None and target in requested:
        raise InputError(f"The target {target.name!r} cannot also be a feature.")
    groups = tuple(dict.fromkeys(_find_columns(source, group_by)))
    for column in groups:
        if column in (target, weight) or column.kind is DataType.UNSUPPORTED:
            raise InputError(
                f"group_by cannot use {column.name!r}, which is the target or the weight, or has a "
                "nested or binary type."
            )
    excluded = {target, weight, *groups, *_find_columns(source, exclude)}
    declared = frozenset(column.name for column in _find_columns(source, categorical))
    inputs = [column for column in dict.fromkeys(requested) if column not in excluded]

    left_out = {}
    for column in inputs:
        if column.kind is DataType.UNSUPPORTED:
            left_out[column.name] = "nested or binary type"
        elif features is None and column.name in source.holdout_columns:
            left_out[column.name] = "defines the holdout"
    usable = tuple(
        Feature(column, categorical=column.name in declared or not column.kind.is_ordered)
        for column in inputs
        if column.name not in left_out
    )
    if len(usable) > MAX_FEATURES:
        raise LimitError(
            f"{source.name} has {len(usable):,} features, and the limit is {MAX_FEATURES:,}. "
            "Choose some with `features`."
        )
    names = tuple(column.name for column in inputs)
    return ColumnRoles(
        target,
        weight,
        weight_type,
        groups,
        positive,
        names,
        usable,
        declared,
        tuple(left_out.items()),
    )


def _find_columns(source: Source, names: ColumnNames) -> Sequence[Column]:
    listed = [] if names is None else [names] if isinstance(names, str) else names
    return [source.column(str(name)) for name in listed]
