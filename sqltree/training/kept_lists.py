"""Implements `keep_lists`: the attribute lists and class list in the layout of the SLIQ paper."""

import re
from contextlib import suppress

from sqlglot import exp

from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.errors import InputError
from sqltree.model.schema import Column
from sqltree.model.tree import Model
from sqltree.prediction.inputs import create_prediction_builder
from sqltree.queries.expressions import build_alias, build_select, build_union
from sqltree.queries.literals import NameAllocator, build_string, quote_column, quote_identifier
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.source import Source
from sqltree.training.dataset import BinnedDataset
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import build_raw_column, build_weight


class KeptLists:
    """Copies `source` with numbered rows. The fit must read the copy, which is `self.source`."""

    def __init__(self, tables: TemporaryTables, source: Source, prefix: str) -> None:
        if not (isinstance(prefix, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", prefix)):
            raise InputError(f"keep_lists must be a short lower-case name, not {prefix!r}.")
        self._engine = tables.engine
        self._names = (f"{prefix}_attribute_lists", f"{prefix}_class_list")
        for name in filter(self._is_taken, self._names):
            raise InputError(f"There is already a table {name!r}. Drop it, or change keep_lists.")
        self._row_id = NameAllocator(column.name for column in source.columns).claim("row_id")
        text = "SELECT *, row_number() OVER (ORDER BY (SELECT 0)) AS row_id FROM $rows"
        numbered = fill_expression(text, rows=source.rows)
        numbered.expressions[1].set("alias", quote_identifier(self._row_id))
        tables.write("numbered", numbered)
        self.source = Source.of(self._engine, tables.table("numbered"), source.name, stored=True)

    def write_lists(self, roles: ColumnRoles, dataset: BinnedDataset, model: Model) -> None:
        """Write both tables, with the codes of `dataset` and the leaves of `model`."""
        target = roles.target
        rows = fill_expression(
            "SELECT * FROM $rows WHERE $target IS NOT NULL AND $weight > 0",
            rows=self.source.rows,
            target=self._normalize_column(target),
            weight=build_weight(roles) or 1,
        )
        lists = [self._build_attribute_list(rows, dataset, index) for index in dataset.attributes]
        builder = create_prediction_builder(model, self.source, fractional=False)
        items = [
            build_alias(quote_column(self._row_id), "row_id"),
            build_alias(quote_column(target.name), "class"),
            build_alias(builder.build_leaf(), "leaf"),
        ]
        queries = (build_union(lists), builder.build_select(rows, items))
        for name, query in zip(self._names, queries, strict=True):
            self._engine.write_temporary(exp.to_table(name), self._engine.dialect.render(query))

    def _is_taken(self, name: str) -> bool:
        with suppress(InputError):
            return bool(self._engine.find_table(name))
        return False

    def _normalize_column(self, column: Column) -> exp.Expr:
        return self._engine.dialect.normalize_value(quote_column(column.name), column.kind)

    def _build_attribute_list(
        self, rows: exp.Expr, dataset: BinnedDataset, index: int
    ) -> exp.Query:
        column, attribute = dataset.features[index].column, dataset.attributes[index]
        items = [
            build_alias(self._normalize_column(column), build_raw_column(index).name),
            build_alias(quote_column(self._row_id), "row_id"),
        ]
        query = fill_template(
            "class_list/attribute_list",
            name=build_string(column.name),
            text=self._engine.dialect.cast_to_text(build_raw_column(index), column.kind),
            code=attribute.code,
            value=build_raw_column(index),
            rows=build_select(items, rows),
        )
        if attribute.join:
            query.append("joins", attribute.join.copy())
        return query
