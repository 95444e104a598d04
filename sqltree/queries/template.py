"""Fills SQL templates with sqlglot nodes.

A template has `$name` placeholders. Each takes a node, a number, a list of nodes to splice into a
list, or a table or query after FROM or JOIN. A filled template is moved into the first statement
that it is passed to. Any other node is copied.

A histogram has one sum per class, so templates write the suffix `_k` for "each sum". A select-list
item that mentions `left_k` is repeated as `left_0`, `left_1` and so on, and `sum_k(...)` adds up
its argument over all sums. A placeholder named `$left_k` takes a list with one node per sum.
"""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from importlib.resources import files
from typing import cast

import sqlglot
from sqlglot import exp

from sqltree.queries.expressions import add_parentheses, build_from_item, build_number, build_sum

Placeholder = exp.Expr | float | Sequence[exp.Expr]

MISSING_CODE = -1
"""The code of a missing value in a histogram."""


class Shape(IntEnum):
    """The `shape` column of a split. Templates write `$threshold_shape` and so on."""

    THRESHOLD = 0
    PREFIX = 1
    SUBSET = 2
    MULTIWAY = 3


class MissingSide(IntEnum):
    """The `variant` column of a threshold split. Templates write `$missing_left` and so on."""

    LEFT = 0
    RIGHT = 1
    NEITHER = 2
    ABSENT = 3
    ALONE = 4


_COMMENT_LINE = re.compile(r"^ *--.*", re.MULTILINE)
_CONSTANTS = {f"{shape.name.lower()}_shape": int(shape) for shape in Shape} | {
    f"missing_{side.name.lower()}": int(side) for side in MissingSide
}


def fill_template(name: str, /, sums: int = 0, **values: Placeholder) -> exp.Query:
    """Return the statement in a `.sql` file, filled. A trace shows it under the file's name.

    Args:
        name: The file's path under `queries/`, without the extension.
        sums: The number of sums that the suffix `_k` expands to.
        **values: The value of each placeholder.
    """
    query = fill_expression(read_template(name), sums, **values)
    query.meta["template"] = name.rpartition("/")[2]
    return cast(exp.Query, query)


def fill_expression(text: str, /, sums: int = 0, **values: Placeholder) -> exp.Expr:
    """Return a fragment of SQL, filled.

    Args:
        text: SQL in DuckDB's syntax. It is parsed, so it must not contain user input.
        sums: The number of sums that the suffix `_k` expands to.
        **values: The value of each placeholder.
    """
    root = exp.Paren(this=_parse_template(text, sums).copy())
    for placeholder in list(root.find_all(exp.Placeholder)):
        _replace_placeholder(placeholder, _get_value(values, placeholder.name))
    return cast(exp.Expr, root.this.pop())


@cache
def read_template(name: str) -> str:
    """Return the text of `queries/<name>.sql`."""
    return files(__package__).joinpath(f"{name}.sql").read_text(encoding="utf-8")


def _get_value(values: Mapping[str, Placeholder], name: str) -> Placeholder:
    if name in values:
        return values[name]
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    prefix, _, index = name.rpartition("_")
    return cast(Sequence[exp.Expr], values[f"{prefix}_k"])[int(index)]


def _replace_placeholder(placeholder: exp.Placeholder, value: Placeholder) -> None:
    parent = placeholder.parent
    if isinstance(value, int | float):
        placeholder.replace(build_number(value))
    elif isinstance(parent, exp.Ordered) and not isinstance(value, exp.Expr):
        parent.replace([exp.Ordered(**parent.args | {"this": node.copy()}) for node in value])
    elif not isinstance(value, exp.Expr):
        placeholder.replace([node.copy() for node in value])
    elif isinstance(parent, exp.Table):
        # Templates nest several deep, and copying each into the next would dominate the time.
        is_movable = "template" in value.meta and value.parent is None
        table = build_from_item(value if is_movable else value.copy(), parent.alias)
        table.set("joins", parent.args.get("joins"))
        parent.replace(table)
    elif isinstance(parent, exp.Binary | exp.Unary | exp.Predicate):
        placeholder.replace(add_parentheses(value.copy()))
    else:
        placeholder.replace(value.copy())


@lru_cache(maxsize=512)
def _parse_template(text: str, sum_count: int) -> exp.Expr:
    root = exp.Paren(this=sqlglot.parse_one(_COMMENT_LINE.sub("", text), dialect="duckdb"))
    if "_k" not in text:
        return cast(exp.Expr, root.this.pop())
    for call in list(root.find_all(exp.Anonymous)):
        if call.name == "sum_k":
            call.replace(build_sum(_expand_sums(call.expressions[0], sum_count)))
    for select in list(root.find_all(exp.Select)):
        items = select.expressions
        select.set("expressions", [*_expand_sums(item, sum_count) for item in items])
    return cast(exp.Expr, root.this.pop())


def _expand_sums(node: exp.Expr, sum_count: int) -> list[exp.Expr]:
    if not _find_sum_names(node):
        return [node]
    copies = [node.copy() for _ in range(sum_count)]
    for index, copy in enumerate(copies):
        for name in _find_sum_names(copy):
            name.set("this", f"{name.name[:-1]}{index}")
    return copies


def _find_sum_names(node: exp.Expr) -> list[exp.Expr]:
    names = node.find_all(exp.Identifier, exp.Placeholder)
    return [name for name in names if name.name.endswith("_k")]
