"""Aggregates rows by each of many columns in one scan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched

from sqlglot import exp

from sqltree.queries.dialects import TrainingDialect
from sqltree.queries.expressions import (
    build_alias,
    build_column,
    build_number,
    build_select,
    build_union,
)

Terms = Mapping[str, exp.Expr | None]
"""What each row adds to each named sum. None counts the row."""

# Each grouping set outputs a NULL for the column of every other set, so wide tables are batched.
_GROUPING_SETS_PER_QUERY = 12


def build_aggregate_query(
    dialect: TrainingDialect,
    select_rows: Callable[[Iterable[int]], exp.Expr],
    keys: Sequence[str],
    terms: Terms,
    items: Mapping[int, exp.Expr],
    *,
    grouped: Sequence[int],
) -> exp.Query:
    """Return rows of the keys, `attribute`, `item` and the terms, for the caller to sum.

    Args:
        dialect: The engine's dialect.
        select_rows: Returns a table or query that has the columns of the given attributes.
        keys: The columns to group by, besides the attribute and its item.
        terms: The values to sum.
        items: The column of each attribute.
        grouped: The attributes to pre-aggregate with GROUPING SETS. The others are unpivoted.
    """
    queries = [
        _build_grouping_sets(select_rows(batch), keys, terms, {key: items[key] for key in batch})
        for batch in batched(grouped, _GROUPING_SETS_PER_QUERY, strict=False)
    ]
    if others := {index: items[index] for index in sorted(items.keys() - set(grouped))}:
        columns = [*map(build_column, keys), *build_row_terms(terms)]
        queries.append(dialect.unpivot_columns(select_rows(others), columns, others))
    return build_union(queries)


def build_row_terms(terms: Terms) -> list[exp.Expr]:
    """Return the select-list items for the `terms` of one row."""
    return [
        build_alias(term.copy() if term else build_number(1), name) for name, term in terms.items()
    ]


def build_sum_or_count(term: exp.Expr | None) -> exp.Expr:
    """Return the sum of `term`, or the row count if it is None."""
    return exp.Sum(this=term.copy()) if term else exp.Count(this=exp.Star())


def _build_grouping_sets(
    rows: exp.Expr, keys: Sequence[str], terms: Terms, items: Mapping[int, exp.Expr]
) -> exp.Query:
    attribute = exp.Case(
        ifs=[
            exp.If(this=exp.Grouping(expressions=[item.copy()]).eq(0), true=build_number(index))
            for index, item in items.items()
        ]
    )
    first, *others = (item.copy() for item in items.values())
    columns = [
        *map(build_column, keys),
        *(build_alias(build_sum_or_count(term), name) for name, term in terms.items()),
        build_alias(attribute, "attribute"),
        build_alias(exp.Coalesce(this=first, expressions=others) if others else first, "item"),
    ]
    sets = [
        exp.Tuple(expressions=[*map(build_column, keys), item.copy()]) for item in items.values()
    ]
    query = build_select(columns, rows)
    query.set("group", exp.Group(grouping_sets=[exp.GroupingSets(expressions=sets)]))
    return query
