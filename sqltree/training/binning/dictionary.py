"""Codes a column of any type by sorting its distinct values into a dictionary table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from sqlglot import exp

from sqltree.model.schema import Column, DataType
from sqltree.queries.aggregates import build_aggregate_query
from sqltree.queries.expressions import build_cast, build_column, build_from_item, build_number
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.binning.attribute import Attribute, format_numbers
from sqltree.training.rows import TARGET, TrainingRows, build_raw_column

_UNLIMITED_BINS = 2**31 - 1


@dataclass(frozen=True)
class Dictionary:
    """A temporary table with the distinct values of some attributes of one type."""

    rows: TrainingRows
    name: str
    columns: dict[int, Column]
    sizes: dict[int, tuple[int, float]]
    """Each attribute's number of distinct values, and the weight of its non-missing rows."""

    def create_attributes(
        self, indexes: Sequence[int], max_bins: int | None
    ) -> dict[int, Attribute]:
        """Code the attributes `indexes` in at most `max_bins` bins, and discard the others."""
        if not indexes:
            return {}
        max_bins = max_bins or _UNLIMITED_BINS
        binned = [index for index in indexes if self.sizes[index][0] > max_bins]
        template = "binning/presort" if binned else "binning/ranks"
        query = fill_template(template, items=self._select_items(indexes), max_bins=max_bins)
        self.rows.tables.write(self.name, query)
        attributes = {index: self._create_joined(index) for index in indexes}
        max_values = self.rows.plan.max_case_values
        if inlined := [index for index in indexes if self.sizes[index][0] <= max_values]:
            for index, texts in self._fetch_texts(self._select_items(inlined)).items():
                attributes[index] = self._create_inlined(index, list(texts.values()))
        return attributes | (self._create_binned(binned) if binned else {})

    def _select_items(self, indexes: Sequence[int]) -> exp.Expr:
        return fill_expression(
            "SELECT * FROM $table WHERE attribute IN ($attributes)",
            table=self.rows.tables.table(self.name),
            attributes=[build_number(index) for index in indexes],
        )

    def _create_joined(self, index: int) -> Attribute:
        alias = _get_alias(index)
        join = exp.Join(
            this=build_from_item(self._select_items([index]), alias),
            side="LEFT",
            on=exp.EQ(this=build_column("item", alias), expression=build_raw_column(index)),
        )
        decode = partial(self._decode_ranks, index)
        return Attribute(self.sizes[index][0], build_column("code", alias), decode, join=join)

    def _create_inlined(self, index: int, texts: list[str]) -> Attribute:
        dialect = self.rows.tables.engine.dialect
        arms = [
            exp.If(this=dialect.build_constant(text, self.columns[index]), true=build_number(code))
            for code, text in enumerate(texts)
        ]
        code = exp.Case(this=build_raw_column(index), ifs=arms)
        return Attribute(len(texts), code, lambda keys: [texts[int(key)] for key in keys])

    def _create_binned(self, indexes: Sequence[int]) -> dict[int, Attribute]:
        rank, items = build_column("item_rank"), self._select_items(indexes)
        query = fill_template("binning/bins", sorted_items=items, item=rank, low=rank, high=rank)
        attributes = {}
        for index, group in groupby(self.rows.tables.engine.run(query), lambda row: int(row[0])):
            bins = [(code, low, high) for _, code, _, low, high, _ in group]
            attributes[index] = replace(
                self._create_joined(index),
                code_count=bins[-1][0] + 1,
                key=build_cast(build_column("item_rank", _get_alias(index)), "DOUBLE"),
                bin_upper_bounds={code: high for code, _, high in bins},
                mixed_bins=frozenset(code for code, low, high in bins if low < high),
            )
        return attributes

    def _decode_ranks(self, index: int, keys: Sequence[float]) -> list[str]:
        ranks = [int(key) for key in keys]
        dialect = self.rows.tables.engine.dialect
        items = fill_expression(
            "SELECT * FROM $items WHERE item_rank IN (SELECT item_rank FROM $ranks)",
            items=self._select_items([index]),
            ranks=dialect.build_inline_table({"item_rank": ("BIGINT", ranks)}),
        )
        texts = self._fetch_texts(items)[index]
        return [texts[rank] for rank in ranks]

    def _fetch_texts(self, items: exp.Expr) -> dict[int, dict[int, str]]:
        engine, column = self.rows.tables.engine, next(iter(self.columns.values()))
        item: exp.Expr = build_column("item")
        if not column.kind.is_float:
            item = engine.dialect.cast_to_text(item, column.kind)
        query = "SELECT attribute, item_rank, $item FROM $items ORDER BY attribute, item_rank"
        texts: dict[int, dict[int, str]] = defaultdict(dict)
        for index, rank, value in engine.run(fill_expression(query, item=item, items=items)):
            is_float = column.kind.is_float
            texts[index][rank] = format_numbers(column, [value])[0] if is_float else value
        return texts


def create_dictionaries(
    rows: TrainingRows, columns: dict[int, Column], prefix: str
) -> list[Dictionary]:
    """Create one dictionary for each type among `columns`, in tables named after `prefix`."""
    by_type: dict[object, dict[int, Column]] = defaultdict(dict)
    for index, column in columns.items():
        # Integer columns differ in width and sign, so they may have no common type.
        key = index if column.kind is DataType.INTEGER else replace(column, name="")
        by_type[key][index] = column
    return [
        _create_dictionary(rows, group, f"{prefix}_{number}")
        for number, group in enumerate(by_type.values())
    ]


def _create_dictionary(rows: TrainingRows, columns: dict[int, Column], name: str) -> Dictionary:
    tables, engine = rows.tables, rows.tables.engine
    aggregates = build_aggregate_query(
        engine.dialect,
        rows.build_query,
        [],
        rows.terms,
        {index: build_raw_column(index) for index in columns},
        grouped=list(columns) if rows.row_count >= engine.grouping_sets_from else [],
    )
    tables.write(name, fill_template("binning/distinct_values", aggregates=aggregates))
    query = "SELECT attribute, count(*), sum(weight) FROM $table GROUP BY attribute"
    sizes = engine.run(fill_expression(query, table=tables.table(name)))
    return Dictionary(rows, name, columns, {index: (size, weight) for index, size, weight in sizes})


def _get_alias(index: int) -> str:
    return "labels" if index == TARGET else f"values{index}"
