"""The type in which SQL reaches an engine, and read-only analysis of users' SQL."""

from typing import NewType

import sqlglot
from sqlglot import TokenError, TokenType, exp

from sqltree.errors import InputError

Statement = NewType("Statement", str)
"""Rendered SQL. It can be executed again or nested in another statement, but is never edited."""

type QualifiedName = tuple[str, ...]

_QUERY_STARTS = {
    TokenType[name] for name in ("SELECT", "WITH", "VALUES", "TABLE", "FROM", "L_PAREN")
}


def extract_single_query(sql: str, dialect: str) -> str:
    """Return a user's query without trailing semicolons. Raise unless it is one SELECT.

    Args:
        sql: The user's text.
        dialect: The sqlglot dialect in which to tokenize it.
    """
    try:
        tokens = sqlglot.tokenize(sql, dialect)
    except TokenError:
        raise InputError("The query has a quote or comment that is never closed.") from None
    while tokens and tokens[-1].token_type is TokenType.SEMICOLON:
        tokens.pop()
    types = [token.token_type for token in tokens]
    if not types or types[0] not in _QUERY_STARTS or TokenType.SEMICOLON in types:
        raise InputError("A query must be one SELECT statement.")
    return sql[: tokens[-1].end + 1]


def find_referenced_names(sql: str, dialect: str) -> set[QualifiedName]:
    """Return the tables and functions that a statement names, and its table functions' arguments.

    The result errs towards too many names: if sqlglot cannot parse `sql`, it has every token.

    Args:
        sql: A statement or a view definition.
        dialect: The sqlglot dialect in which to parse it.
    """
    try:
        tree = sqlglot.parse_one(sql, dialect=dialect)
    except sqlglot.ParseError, RecursionError:
        tree = None
    if tree is None or isinstance(tree, exp.Command):
        return {(token.text,) for token in sqlglot.tokenize(sql, dialect)}
    names: set[QualifiedName] = {(call.name,) for call in tree.find_all(exp.Anonymous)}
    for table in tree.find_all(exp.Table):
        if isinstance(table.this, exp.Func):
            arguments = (each.name for each in table.this.find_all(exp.Literal, exp.Column))
            names.update(tuple(argument.split(".")) for argument in arguments)
        else:
            names.add(get_name_parts(table))
    return names - {()}


def get_name_parts(table: exp.Table) -> QualifiedName:
    """Return `[[catalog,] schema,] name`, unquoted.

    Args:
        table: A table node.
    """
    return tuple(part.name for part in table.parts)
