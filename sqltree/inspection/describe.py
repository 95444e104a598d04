"""Summarizes each column as a fit would see each."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlglot import exp
lazy import pandas as pd

from sqltree.engines.base import generate_unique_name
from sqltree.engines.temporary_tables import open_temporary_tables
from sqltree.limits import MAX_CATEGORIES
from sqltree.model.schema import Column, DataType, Feature
from sqltree.queries.expressions import build_alias, build_number, build_select
from sqltree.rendering.formatting import format_amount, format_count, format_name, format_percent
from sqltree.rendering.terminal import render_table
from sqltree.sources.inputs import convert_feature_columns, open_input
from sqltree.sources.source import Source
from sqltree.training.binning.dictionary import create_dictionaries
from sqltree.training.diagnostics import detect_row_identifiers, find_exclusion_reason
from sqltree.training.evidence import EvidenceEstimator
from sqltree.training.plan import TrainingPlan
from sqltree.training.roles import ColumnNames, ColumnRoles, assign_roles
from sqltree.training.rows import TARGET, draw_sample, read_training_rows


@dataclass(frozen=True)
class ColumnSummary:
    """The role and statistics of one column."""

    name: str
    type: str
    role: str
    """"target", "weight", "ordered", "categorical" or "left out"."""
    missing: float
    """The share of rows with no value."""
    distinct: int
    note: str
    """Why the column is left out, or what is suspect about each. Often empty."""


@dataclass(frozen=True, repr=False)
class Description:
    """A summary of each column, to print, to loop over, or to look up by name."""

    rows: float
    """The rows a fit would learn from, by weight."""
    rows_without_target: int
    columns: tuple[ColumnSummary, ...]

    def __iter__(self) -> Iterator[ColumnSummary]:
        return iter(self.columns)

    def __getitem__(self, name: str) -> ColumnSummary:
        return {column.name: column for column in self.columns}[name]

    def df(self) -> pd.DataFrame:
        """Return the summaries as a data frame, one row per column."""
        return pd.DataFrame(map(asdict, self.columns))

    def __repr__(self) -> str:
        title = f"{format_count(self.rows, 'row')}, {format_count(len(self.columns), 'column')}"
        if self.rows_without_target:
            title += f" (and {format_count(self.rows_without_target, 'row')} with no target)"
        rows = (
            (
                format_name(each.name),
                each.type,
                each.role,
                format_percent(each.missing),
                format_amount(each.distinct),
                each.note,
            )
            for each in self.columns
        )
        header = ("column", "type", "role", "missing", "distinct", "note")
        return f"{title}\n\n{render_table(header, rows, left=(0, 1, 2, 5))}"


def describe(
    X: Any,
    y: Any = None,
    *,
    features: ColumnNames = None,
    exclude: ColumnNames = None,
    categorical: ColumnNames = None,
    sample_weight: Any = None,
    weight_type: str = "auto",
) -> Description:
    """Return each column's type, role, missing fraction and distinct count.

    Args:
        X: The rows, in any form that `fit` accepts.
        y: The target's column name or values, if there is one.
        features: The columns to use. None uses every column that has no other role.
        exclude: The columns not to use.
        categorical: The columns to split by value instead of by order.
        sample_weight: The weights' column name or values.
        weight_type: How to interpret the weights, as in `fit`.
    """
    with open_input(X, target=y, weight=sample_weight) as (source, given):
        reserved = [column.name for column in given.values()]
        source, categorical = convert_feature_columns(source, reserved, categorical)
        columns = source.columns
        if y is None:
            source, given["target"] = _add_constant_target(source)
        roles = assign_roles(
            source,
            given["target"],
            given.get("weight"),
            features=features,
            exclude=exclude,
            categorical=categorical,
            weight_type=weight_type,
        )
        return _describe_columns(source, columns, roles)


def _add_constant_target(source: Source) -> tuple[Source, Column]:
    target = Column(generate_unique_name(), DataType.INTEGER)
    rows = build_select([exp.Star(), build_alias(build_number(0), target.name)], source.rows)
    return replace(source, rows=rows, columns=(*source.columns, target)), target


def _describe_columns(
    source: Source, columns: tuple[Column, ...], roles: ColumnRoles
) -> Description:
    # Every column is read as a feature, and a nested one as its text.
    readable = [
        replace(each, kind=DataType.TEXT) if each.kind is DataType.UNSUPPORTED else each
        for each in columns
    ]
    by_value = {feature.column for feature in roles.features if feature.categorical}
    all_roles = replace(roles, features=tuple(Feature(each, each in by_value) for each in readable))
    with open_temporary_tables(source.engine) as tables, source.engine.open_snapshot(source.rows):
        rows = read_training_rows(tables, source, all_roles, TrainingPlan())
        # Identifiers are judged by the evidence that the features alone hold.
        indexes = [columns.index(feature.column) for feature in roles.features]
        profiles = {index: rows.profiles[index] for index in (TARGET, *indexes)}
        estimator = EvidenceEstimator(draw_sample(replace(rows, profiles=profiles)), all_roles)
        rows = replace(estimator.scale_weights(tests_significance=True), profiles=rows.profiles)
        dictionaries = create_dictionaries(rows, dict(enumerate(readable)), "values")
        row_identifiers = detect_row_identifiers(rows, all_roles)
    sizes = {index: size for each in dictionaries for index, size in each.sizes.items()}
    features = {feature.column: feature for feature in roles.features}

    def summarize_column(index: int, column: Column) -> ColumnSummary:
        distinct, known = sizes.get(index, (0, 0))
        missing, note = 1 - known / rows.total_weight, ""
        if column == roles.target:
            role, missing = (
                "target",
                rows.rows_without_target / (rows.row_count + rows.rows_without_target),
            )
        elif column == roles.weight:
            role = "weight"
        elif not (feature := features.get(column)):
            role, note = "left out", dict(roles.left_out).get(column.name, "not selected")
        elif reason := find_exclusion_reason(index, all_roles, rows, distinct, known):
            role, note = "left out", reason
        else:
            role = "categorical" if feature.categorical else "ordered"
            if feature.categorical and distinct > MAX_CATEGORIES:
                note = f"past the limit of {MAX_CATEGORIES:,} categories"
            elif column.name in row_identifiers:
                note = "looks like a row id"
        return ColumnSummary(
            column.name, _format_type(column), role, float(missing), distinct, note
        )

    summaries = tuple(summarize_column(index, column) for index, column in enumerate(columns))
    return Description(rows.total_weight / rows.weight_scale, rows.rows_without_target, summaries)


def _format_type(column: Column) -> str:
    sizes = f"({column.precision}, {column.scale})" if column.kind is DataType.DECIMAL else ""
    return f"{column.kind}{sizes}"
