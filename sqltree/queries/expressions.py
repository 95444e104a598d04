"""Constructors for SQL whose shape varies. Unlike sqlglot's builders, none parses a string."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

from sqlglot import exp


def build_column(name: str, table: str | None = None) -> exp.Column:
    """A column by one of our own names. Users' names go through `literals.user_column`."""
    qualifier = exp.Identifier(this=table, quoted=False) if table else None
    return exp.Column(this=exp.Identifier(this=name, quoted=False), table=qualifier)


def build_alias(node: exp.Expr, name: str) -> exp.Alias:
    return exp.Alias(this=node, alias=exp.Identifier(this=name, quoted=False))


def build_number(value: float) -> exp.Expr:
    """An integer, or a DOUBLE with exactly this value. A bare 0.1 would be a DECIMAL."""
    if isinstance(value, float):
        return build_cast(exp.Literal.string(repr(value)), "DOUBLE")
    literal = exp.Literal.number(abs(value))
    return literal if value >= 0 else exp.Paren(this=exp.Neg(this=literal))


def build_cast(node: exp.Expr, type_name: str) -> exp.Cast:
    """A cast to one of sqlglot's type names, such as INT, BIGINT, INT128, DOUBLE or TEXT."""
    return exp.Cast(this=node, to=exp.DataType(this=exp.DType[type_name]))


def add_parentheses(node: exp.Expr) -> exp.Expr:
    binds_loosely = isinstance(node, exp.Binary | exp.Not | exp.Neg | exp.Between | exp.In)
    return exp.Paren(this=node) if binds_loosely else node


def build_sum(terms: Sequence[exp.Expr]) -> exp.Expr:
    return build_balanced_tree(exp.Add, terms)


def build_balanced_tree(operator: type[exp.Expr], terms: Sequence[exp.Expr]) -> exp.Expr:
    """The terms under one operator, as a balanced tree, since engines limit nesting."""
    if len(terms) == 1:
        return add_parentheses(terms[0])
    half = (len(terms) + 1) // 2
    left, right = (
        build_balanced_tree(operator, terms[:half]),
        build_balanced_tree(operator, terms[half:]),
    )
    return exp.Paren(this=operator(this=left, expression=right))


def build_switch(subject: exp.Expr, arms: Iterable[tuple[int, exp.Expr]]) -> exp.Case:
    """`CASE subject WHEN key THEN value ... END`."""
    return exp.Case(
        this=subject, ifs=[exp.If(this=build_number(key), true=value) for key, value in arms]
    )


def build_select(items: Iterable[exp.Expr], rows: exp.Expr, alias: str = "") -> exp.Select:
    """`SELECT items FROM rows`, where `rows` is a table or a query."""
    from_ = exp.From(this=build_from_item(rows.copy(), alias))
    return exp.Select(expressions=list(items), from_=from_)


def build_from_item(rows: exp.Expr, alias: str = "") -> exp.Expr:
    """A table or query as an item of a FROM clause. Takes ownership of `rows`."""
    if isinstance(rows, exp.Select | exp.SetOperation):
        rows = exp.Subquery(this=rows)
    if alias or isinstance(rows, exp.Subquery):
        name = exp.Identifier(this=alias or "source", quoted=False)
        rows.set("alias", exp.TableAlias(this=name))
    return rows


def build_union(queries: Sequence[exp.Query]) -> exp.Query:
    """The queries' rows together, as a balanced tree. Takes ownership of `queries`."""
    if len(queries) == 1:
        return queries[0]
    half = len(queries) // 2
    left, right = build_union(queries[:half]), build_union(queries[half:])
    union = exp.Union(this=exp.Subquery(this=left), expression=exp.Subquery(this=right))
    union.set("distinct", False)
    return cast(exp.Query, union)


def rewrite_nodes(query: exp.Expr, rewrite: Callable[[exp.Expr], exp.Expr | None]) -> exp.Expr:
    """The query, changed in place from its leaves up. `rewrite` returns None to keep a node."""
    root = exp.Paren(this=query)
    for node in reversed(list(query.walk())):
        if (replacement := rewrite(node)) is not None:
            node.replace(replacement)
    return cast(exp.Expr, root.this.pop())


def flatten_order_keys(order: exp.Order) -> exp.Order:
    """An ORDER BY with each row value as its several keys, which sort faster."""
    keys = []
    for key in order.expressions:
        parts = key.this.expressions if isinstance(key.this, exp.Tuple) else [key.this]
        keys += [exp.Ordered(**key.args | {"this": part}) for part in parts]
    return exp.Order(**order.args | {"expressions": keys})


def build_call(function: str, *arguments: exp.Expr) -> exp.Expr:
    """A call that sqlglot leaves as it is. Takes ownership of `arguments`."""
    return exp.Anonymous(this=function, expressions=list(arguments))


def join_numbers(numbers: Sequence[float | None]) -> str:
    """Numbers for an array in a string, which engines read far faster than as many literals."""
    return ",".join("NULL" if value is None else repr(value) for value in numbers)


def build_array_cast(node: exp.Expr, type_name: str) -> exp.Expr:
    element = exp.DataType(this=exp.DType[type_name])
    return exp.Cast(
        this=node, to=exp.DataType(this=exp.DType.ARRAY, expressions=[element], nested=True)
    )
