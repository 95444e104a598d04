"""A source's rows with their predictions, as a lazy result."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp
lazy import pandas as pd

from sqltree.atomic_write import PathName
from sqltree.engines.base import RelationKind
from sqltree.errors import InputError
from sqltree.model.tree import Model
from sqltree.prediction.export import ColumnNames, build_scoring_query, parse_keep, parse_table_name
from sqltree.prediction.file_output import check_not_source_file, write_rows
from sqltree.prediction.inputs import (
    create_prediction_builder,
    open_model_input,
    warn_unseen_categories,
)
from sqltree.queries.literals import embed_sql
from sqltree.queries.prediction.builder import ExtraColumns
from sqltree.sources.source import Source


@dataclass(frozen=True, kw_only=True)
class Scored(Source):
    """Rows with their predictions. It is itself a source, and is computed only when it is read."""

    model: Model = field(repr=False, compare=False)
    input_source: Source = field(repr=False, compare=False)
    """The rows before scoring."""
    in_database: bool = field(repr=False)
    """Whether the input is a database's table or query, and not a file or in-memory data."""
    resources: ExitStack = field(repr=False, compare=False)
    """In-memory input stays registered with the engine while this object is referenced."""

    @property
    def sql(self) -> str:
        """The query that computes the rows."""
        return self.engine.dialect.to_sql(self.rows)

    def df(self) -> pd.DataFrame:
        """Fetch all rows into a pandas DataFrame."""
        with self.engine.open_job():
            warn_unseen_categories(self.model, self.input_source)
            return super().df()

    def to_table(self, name: str, *, replace: bool = False) -> None:
        """Store the rows as a table in the input's database.

        Args:
            name: The table's name, as `[[catalog.]schema.]table`.
            replace: Whether to replace an existing table.
        """
        self._create_relation("TABLE", name, replace)

    def to_view(self, name: str, *, replace: bool = False) -> None:
        """Create a view in the input's database, which scores the current rows when it is read.

        Args:
            name: The view's name, as `[[catalog.]schema.]view`.
            replace: Whether to replace an existing view.
        """
        self._create_relation("VIEW", name, replace)

    def to_file(self, path: PathName, *, replace: bool = False, raw_text: bool = False) -> None:
        """Stream the rows to a file.

        Args:
            path: A path that ends in .csv, .csv.gz, .tsv or .parquet.
            replace: Whether to replace an existing file.
            raw_text: Whether to omit the `'` that precedes CSV text that looks like a formula.
        """
        check_not_source_file(path, self._get_dependency_source())
        with self.engine.open_job():
            write_rows(prepare_output(self), path, replace=replace, raw_text=raw_text)

    def _get_dependency_source(self) -> Source:
        """Return a source that reads the same tables and files, without the model's SQL."""
        # A holdout of scored rows has a condition, which may read other tables.
        is_subset = self.derived_from is not self.input_source
        return self if is_subset else self.input_source

    def _create_relation(self, kind: RelationKind, name: str, replace: bool) -> None:
        if not self.in_database:
            raise InputError(
                f"A {kind.lower()} needs rows from a database's table or query. Write a file."
            )
        table, source_rows = parse_table_name(name), self._get_dependency_source().rows
        self.engine.create_relation(
            kind, table, self.rows, source_rows=source_rows, replace=replace
        )
        if kind == "TABLE":
            warn_unseen_categories(self.model, self.input_source)


def score_rows(
    model: Model, data: Any, keep: ColumnNames = None, extra: ExtraColumns | None = None
) -> Scored:
    """Return the rows of `data` with their predictions, without computing them.

    Args:
        model: The fitted model.
        data: A source or in-memory data.
        keep: The input columns to output, or None for all.
        extra: Builds further output columns.
    """
    names = parse_keep(keep)
    with ExitStack() as stack:
        source, _ = stack.enter_context(open_model_input(model, data, output_columns=names))
        builder = create_prediction_builder(model, source)
        names = names and [source.column(name).name for name in names]
        query = build_scoring_query(builder, source.rows, names, extra)
        columns = source.engine.get_columns(_embed_query(builder.dialect.to_sql(query)))
        resources = ExitStack()
        weakref.finalize(resources, stack.pop_all().close)
    return Scored(
        source.engine,
        query,
        f"the scored rows of {source.name}",
        columns,
        derived_from=source,
        model=model,
        input_source=source,
        in_database=isinstance(data, Source) and not data.retyped,
        resources=resources,
    )


def prepare_output(scored: Scored) -> Source:
    """Warn of unseen categories, and return the rows of `scored` as a source to write out."""
    warn_unseen_categories(scored.model, scored.input_source)
    return Source(scored.engine, _embed_query(scored.sql), scored.name, scored.columns)


def _embed_query(sql: str) -> exp.Expr:
    """Wrap `sql` in one node, so that enclosing queries do not copy a large syntax tree."""
    return exp.Subquery(this=embed_sql(sql))
