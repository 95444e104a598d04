"""Plans and builds the filters that split a source into training and held-out rows.

A `HoldoutRecord` fully determines a filter. `plan_hash_split` and `plan_condition_split` inspect
the rows to create one, and `build_split_query` turns it into SQL, also long after the fit.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import batched
from numbers import Integral
from typing import Protocol

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from sqltree.engines.base import Engine
from sqltree.errors import InputError
from sqltree.model.schema import Column, DataType, HoldoutRecord, find_column, fold_case
from sqltree.queries.expressions import build_alias, build_cast, build_number, build_select
from sqltree.queries.literals import NameAllocator, embed_sql, quote_column, quote_identifier
from sqltree.queries.template import fill_expression

Key = str | Iterable[str] | None

_HASH_MODULUS = 1_000_000_007
# PostgreSQL allows 1,664 items in a select list.
_COLUMNS_PER_QUERY = 400
# A row with more copies than either limit would unbalance the split if they stayed together.
_MAX_COPIES = 100
_MAX_COPY_SHARE = 0.02
# From this many rows per possible combination of values, equal rows are expected by chance.
_ROWS_PER_COMBINATION = 4


class Relation(Protocol):
    """The members of `Source` that splitting reads."""

    @property
    def engine(self) -> Engine: ...
    @property
    def rows(self) -> exp.Expr: ...
    @property
    def name(self) -> str: ...
    @property
    def columns(self) -> tuple[Column, ...]: ...
    @property
    def stored(self) -> bool: ...


def plan_hash_split(relation: Relation, key: Key, seed: int) -> HoldoutRecord:
    """Choose the columns to hash. The caller sets `fraction` or `fold` on the result."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or abs(int(seed)) >= 2**63:
        raise InputError(f"seed must be a 64-bit integer, not {seed!r}.")
    key_names = [key] if isinstance(key, str) else [str(name) for name in key or ()]
    if key_names:
        columns = _find_columns(relation, key_names)
        names = tuple(column.name for column in columns)
        if find_volatile_columns(relation, columns):
            raise InputError(
                f"The holdout key {', '.join(map(repr, names))} has different values each time "
                f"{relation.name} is read. Store the rows in a table first."
            )
        return HoldoutRecord(key=names, seed=int(seed), columns=names)
    columns = _choose_hash_columns(relation)
    return HoldoutRecord(
        seed=int(seed),
        columns=tuple(column.name for column in columns),
        max_copies=_choose_max_copies(relation, columns),
    )


def plan_condition_split(relation: Relation, where: str) -> HoldoutRecord:
    """Validate the SQL condition `where` and find the columns that it reads."""
    if not isinstance(where, str) or not where.strip():
        raise InputError(f"where must be a SQL condition, not {where!r}.")
    record = HoldoutRecord(where=where.strip(), held_out=True)
    engine = relation.engine
    held_out_rows = build_split_query(relation, record, depth=0)
    validate_user_query(engine, held_out_rows)
    columns = _find_referenced_columns(relation, where)
    checksum_columns = columns or _choose_hash_columns(relation)
    first, second = (compute_checksum(engine, held_out_rows, checksum_columns) for _ in range(2))
    if first != second:
        raise InputError(
            f"The holdout condition {record.where!r} selects different rows each time "
            f"{relation.name} is read. Use a deterministic condition, or a fraction."
        )
    return HoldoutRecord(where=record.where, columns=tuple(column.name for column in columns))


def validate_user_query(engine: Engine, query: exp.Expr) -> tuple[Column, ...]:
    """Return the columns of a query that embeds a user's SQL. It must be one valid SELECT."""
    return engine.get_columns(engine.parse_query(engine.dialect.to_sql(query)))


def build_split_query(relation: Relation, record: HoldoutRecord, depth: int) -> exp.Select:
    """Select the side of the split that `record` names. `depth` counts the enclosing splits."""
    rows = relation.rows
    if record.where is not None:
        condition: exp.Expr = exp.Paren(this=embed_sql(record.where))
    else:
        row_hash = _build_row_hash(relation.engine, _find_columns(relation, record.columns))
        copy_number = build_number(1)
        if record.max_copies is not None:
            rows, copy_number = _number_copies(relation, row_hash, record.max_copies)
        # Without the depth, a nested split would reuse the hash range of the enclosing one.
        salts = [copy_number, build_number(record.seed), *([build_number(depth)] if depth else [])]
        salted_hash = relation.engine.dialect.build_hash(
            [row_hash, *(build_cast(salt, "BIGINT") for salt in salts)]
        )
        start, stop = _get_hash_range(record)
        condition = fill_expression(
            "abs($hash % $modulus) BETWEEN $start AND $last",
            hash=salted_hash,
            modulus=_HASH_MODULUS,
            start=start,
            last=stop - 1,
        )
    if not record.held_out:
        condition = fill_expression("NOT coalesce($held_out, FALSE)", held_out=condition)
    query = build_select([quote_column(column.name) for column in relation.columns], rows)
    query.set("where", exp.Where(this=condition))
    return query


def compute_checksum(engine: Engine, rows: exp.Expr, columns: Sequence[Column]) -> str:
    """Return the row count and a hash sum of `columns`, which do not depend on row order."""
    row_hash = _build_row_hash(engine, columns) if columns else build_number(0)
    query = fill_expression(
        "SELECT count(*), sum($hash % $modulus) FROM $rows",
        hash=row_hash,
        modulus=_HASH_MODULUS,
        rows=rows,
    )
    [(row_count, hash_sum)] = engine.run(query)
    return f"{row_count}:{int(hash_sum or 0)}"


def find_volatile_columns(relation: Relation, columns: Sequence[Column]) -> set[Column]:
    """Return the `columns` whose values differ between two reads, such as `random()`."""
    if relation.stored:
        return set()
    first, second = (_aggregate_hashes(relation, columns, "sum($hash)") for _ in range(2))
    return {column for column in columns if first[column] != second[column]}


def format_holdout(record: HoldoutRecord) -> str:
    """Describe a split by the arguments that produce it."""
    if record.where is not None:
        return f"where={record.where!r}"
    arguments = [
        f"fraction={record.fraction}"
        if record.fold is None
        else f"fold {record.fold[0] + 1} of {record.fold[1]}"
    ]
    if record.key:
        arguments.append(f"key={', '.join(map(repr, record.key))}")
    return ", ".join([*arguments, f"seed={record.seed}"])


def _get_hash_range(record: HoldoutRecord) -> tuple[int, int]:
    if record.fold is None:
        return 0, round((record.fraction or 0) * _HASH_MODULUS)
    index, count = record.fold
    return _HASH_MODULUS * index // count, _HASH_MODULUS * (index + 1) // count


def _find_columns(relation: Relation, names: Iterable[str]) -> list[Column]:
    return [find_column(relation.columns, name, relation.name) for name in names]


def _build_row_hash(engine: Engine, columns: Sequence[Column]) -> exp.Expr:
    dialect = engine.dialect
    return dialect.build_hash(
        [dialect.normalize_value(quote_column(column.name), column.kind) for column in columns]
    )


def _aggregate_hashes(
    relation: Relation, columns: Sequence[Column], aggregate: str
) -> dict[Column, int]:
    """Apply the SQL `aggregate` of `$hash` to each column."""
    results: dict[Column, int] = {}
    for batch in batched(columns, _COLUMNS_PER_QUERY, strict=False):
        hashes = (
            fill_expression(
                "$hash % $modulus",
                hash=_build_row_hash(relation.engine, [column]),
                modulus=_HASH_MODULUS,
            )
            for column in batch
        )
        items = [fill_expression(aggregate, hash=column_hash) for column_hash in hashes]
        [values] = relation.engine.run(build_select(items, relation.rows))
        results |= zip(batch, values, strict=True)
    return results


def _choose_hash_columns(relation: Relation) -> list[Column]:
    """Return the columns that identify a row in the same way on every read."""
    scalars = [column for column in relation.columns if column.kind is not DataType.UNSUPPORTED]
    columns = scalars or list(relation.columns)
    if relation.stored:
        return columns
    volatile = find_volatile_columns(relation, columns)
    stable = [column for column in columns if column not in volatile]
    if not stable:
        raise InputError(
            f"{relation.name} returns different rows each time it is read, so it cannot be "
            "split. Store the rows in a table first."
        )
    # now() and current_date can pass for stable, but they are constant over the rows.
    is_constant = _aggregate_hashes(relation, stable, "min($hash) = max($hash)")
    return [column for column in stable if not is_constant[column]] or stable


def _choose_max_copies(relation: Relation, columns: Sequence[Column]) -> int | None:
    """Return how many copies of a row stay together, or None if all do.

    Copies of one observation must stay together, or the fit sees the held-out rows. Rows that are
    equal by chance are separate observations, and must be assigned independently.
    """
    query = fill_expression(
        """SELECT sum(copy_count), count(*), max(copy_count)
        FROM (SELECT count(*) AS copy_count FROM $hashes GROUP BY row_hash) AS distinct_rows""",
        hashes=build_select(
            [build_alias(_build_row_hash(relation.engine, columns), "row_hash")], relation.rows
        ),
    )
    [(row_count, distinct_count, largest_copy_count)] = relation.engine.run(query)
    if not distinct_count:
        return None
    max_copies = max(1, min(_MAX_COPIES, int(int(row_count) * _MAX_COPY_SHARE)))
    if distinct_count * _ROWS_PER_COMBINATION <= row_count:
        cardinalities = _aggregate_hashes(relation, columns, "count(DISTINCT $hash)")
        if math.prod(cardinalities.values()) * _ROWS_PER_COMBINATION <= row_count:
            max_copies = 1
    return max_copies if largest_copy_count > max_copies else None


def _number_copies(
    relation: Relation, row_hash: exp.Expr, max_copies: int
) -> tuple[exp.Expr, exp.Expr]:
    """Return the rows with a column that numbers the copies of frequent rows, and that column."""
    name = NameAllocator(column.name for column in relation.columns).claim("sqltree_copy_number")
    copy_number = fill_expression(
        """CASE WHEN count(*) OVER (PARTITION BY $hash) > $max_copies
        THEN row_number() OVER (PARTITION BY $hash ORDER BY $hash) ELSE 1 END""",
        hash=row_hash,
        max_copies=max_copies,
    )
    items = [exp.Star(), exp.Alias(this=copy_number, alias=quote_identifier(name))]
    return build_select(items, relation.rows), quote_column(name)


def _find_referenced_columns(relation: Relation, condition: str) -> list[Column]:
    dialect_name = relation.engine.dialect.name
    try:
        parsed = sqlglot.parse_one(condition, dialect=dialect_name)
        names = {fold_case(node.name) for node in parsed.find_all(exp.Column)}
    except SqlglotError:
        # The database accepted syntax that sqlglot lacks, so any token may name a column.
        names = {fold_case(token.text) for token in sqlglot.tokenize(condition, dialect_name)}
    return [column for column in relation.columns if fold_case(column.name) in names]
