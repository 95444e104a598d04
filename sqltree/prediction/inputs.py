"""Opens a source for a fitted model, and checks it for values that the model has not seen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sqlglot import exp

from sqltree.errors import emit_warning
from sqltree.model.schema import Column, DataType, fold_case
from sqltree.model.tree import CategorySplit, Model
from sqltree.queries.dialects import SOURCE_ALIAS, get_dialect
from sqltree.queries.dialects.duckdb import DuckDBDialect
from sqltree.queries.expressions import build_alias, build_column, build_number, build_select
from sqltree.queries.literals import quote_column
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.prediction.case import build_tree_case
from sqltree.queries.prediction.conversion import collect_text_categories
from sqltree.queries.template import fill_expression
from sqltree.sources.files import requires_verbatim_text
from sqltree.sources.inputs import open_input
from sqltree.sources.source import Source

MIN_UNSEEN_FRACTION = 0.05
"""The fraction of rows with an unseen category in one column from which scoring warns."""

# Generating and planning an ensemble's CASE takes about as long as the time that it then saves,
# compared with list lookups, on this many rows.
_FEW_ROWS = 100_000
_MIN_PROBED_LEAVES = 500


def get_used_columns(model: Model) -> list[Column]:
    """Return the columns that scoring reads: the split features and the group columns."""
    features = {node.split.feature for tree in model.trees for node in tree.nodes if node.split}
    return [*(model.features[index].column for index in sorted(features)), *model.group_columns]


@contextmanager
def open_model_input(
    model: Model, data: Any, *, output_columns: Sequence[str] | None = (), **roles: Any
) -> Iterator[tuple[Source, dict[str, Column]]]:
    """Open `data` as `open_input` does, with the column order, types and options of the fit.

    Args:
        model: The fitted model.
        data: A source or in-memory data.
        output_columns: The input columns that are copied to the output, or None for all. A file's
            are read verbatim, unless the model uses them.
        **roles: The column name or the values of each role, such as `target`.
    """
    with open_input(data, model.metadata.inputs, **roles) as (source, role_columns):
        source = apply_model_types(model, source, output_columns, role_columns.get("target"))
        yield source, {role: source.column(column.name) for role, column in role_columns.items()}


def apply_model_types(
    model: Model,
    source: Source,
    output_columns: Sequence[str] | None = (),
    target: Column | None = None,
    other_columns: Sequence[Column] = (),
) -> Source:
    """Return `source`, which if it is a file is read again as the training file was.

    Args:
        model: The fitted model.
        source: The rows to score.
        output_columns: As in `open_model_input`.
        target: The column of `source` that holds the target, if it is needed.
        other_columns: Further columns to read with their trained types.
    """
    typed_columns = [*other_columns, *get_used_columns(model)]
    categories = {
        model.features[feature].name: texts
        for feature, texts in collect_text_categories(model).items()
    }
    for index, column in enumerate(model.group_columns):
        if column.kind is DataType.TEXT:
            categories[column.name] = {text for key in model.group_keys if (text := key[index])}
    if target:
        typed_columns.append(replace(model.target, name=target.name))
        if model.target.kind is DataType.TEXT:
            categories[target.name] = set(model.classes)
    typed_names = {fold_case(column.name) for column in typed_columns}
    verbatim_names = [name for name, texts in categories.items() if requires_verbatim_text(texts)]
    if output_columns is None:
        output_columns = [column.name for column in source.columns]
    verbatim_names += [name for name in output_columns if fold_case(name) not in typed_names]
    return source.apply_types(typed_columns, verbatim_names, model.metadata.reading_options)


def create_prediction_builder(
    model: Model,
    source: Source,
    *,
    fractional: bool = True,
    dialect: str | None = None,
) -> PredictionBuilder:
    """Create a builder for the columns of `source`.

    Args:
        model: The fitted model.
        source: The rows to score.
        fractional: If False, a row that C4.5 would divide takes its node's own estimate.
        dialect: The name of the SQL dialect. By default it is that of the source's engine.
    """
    sql_dialect = source.engine.dialect if dialect is None else get_dialect(dialect)
    builder = PredictionBuilder(model, sql_dialect, source.columns, source_name=source.name)
    builder.is_fractional = fractional
    is_duckdb = dialect is None and isinstance(sql_dialect, DuckDBDialect)
    if is_duckdb and model.is_ensemble and len(builder.tree.leaves) >= _MIN_PROBED_LEAVES:
        query = fill_expression(
            "SELECT count(*) < $limit FROM (SELECT 1 FROM $rows LIMIT $limit)",
            rows=source.rows,
            limit=_FEW_ROWS,
        )
        [(builder.has_few_rows,)] = source.engine.run(query)
    return builder


def warn_unseen_categories(model: Model, source: Source) -> None:
    """Warn if any row of `source` has an unseen group, or many rows have an unseen category.

    A model stores only the categories that its splits list, so a row counts only if it reaches a
    split on the column. Training rows therefore never count.
    """
    if model.is_grouped:
        _warn_unseen_groups(model, source)
    splits = (node.split for tree in model.trees for node in tree.nodes)
    features = sorted(
        {
            split.feature
            for split in splits
            if isinstance(split, CategorySplit)
            or (split and model.features[split.feature].column.levels)
        }
    )
    # The first count skips routing, and rules out every feature of most sources.
    for is_routed in (False, True):
        if not features:
            return
        builder = create_prediction_builder(model, source)
        tests = [builder.conditions.build_unseen_test(feature) for feature in features]
        if is_routed:
            tests = [
                exp.and_(test, build_reach_test(builder, feature), copy=False)
                for test, feature in zip(tests, features, strict=True)
            ]
        columns = [source.column(model.features[feature].name) for feature in features]
        row_count, matches = _count_matches(builder, source, list(zip(tests, columns, strict=True)))
        frequent = {
            feature: (count, example)
            for feature, (count, example) in zip(features, matches, strict=True)
            if count and count >= MIN_UNSEEN_FRACTION * row_count
        }
        features = list(frequent)
    for feature, (count, example) in frequent.items():
        emit_warning(
            f"The column {model.features[feature].name!r} has a category that the model has not "
            f"seen in {count:,} of {row_count:,} rows ({count / row_count:.0%}), "
            f"such as {example!r}."
        )


def _warn_unseen_groups(model: Model, source: Source) -> None:
    builder = create_prediction_builder(model, source)
    last_tree = build_number(len(model.group_keys))
    is_unseen = exp.EQ(this=builder.build_tree_index(), expression=last_tree)
    keys = [quote_column(source.column(x.name).name, SOURCE_ALIAS) for x in model.group_columns]
    items = [build_alias(key, f"key_{index}") for index, key in enumerate(keys)]
    flag = exp.Case(ifs=[exp.If(this=is_unseen, true=build_number(1))])
    query = fill_expression(
        """SELECT $texts, sum(count(*)) OVER () FROM $rows WHERE is_unseen = 1
        GROUP BY $keys ORDER BY count(*) DESC, $keys LIMIT 1""",
        rows=builder.build_select(source.rows, [*items, build_alias(flag, "is_unseen")]),
        keys=[build_column(item.alias) for item in items],
        texts=[
            source.engine.dialect.cast_to_text(build_column(item.alias), source.column(x.name).kind)
            for item, x in zip(items, model.group_columns, strict=True)
        ],
    )
    for *key, count in source.engine.run(query):
        pairs = zip(model.group_columns, key, strict=True)
        example = ", ".join(
            f"{x.name} = {'NULL' if text is None else repr(text)}" for x, text in pairs
        )
        emit_warning(
            f"The model has no tree for the group of {int(count):,} row{'s' * (count != 1)}, such "
            f"as {example}. An unseen group is scored by the tree that was fitted to all rows."
        )


def build_reach_test(builder: PredictionBuilder, feature: int) -> exp.Expr:
    """Build the predicate for the rows that reach a split on `feature`.

    An ensemble is represented by the tree in which the most training rows reach such a split.
    """
    nodes = builder.tree.nodes
    has_split = [bool(node.split and node.split.feature == feature) for node in nodes]
    reaching_rows = [0.0] * len(nodes)
    for node_id, node in reversed(list(enumerate(nodes))):
        rows_below = sum(reaching_rows[child] for child in node.children)
        reaching_rows[node_id] = node.rows if has_split[node_id] else rows_below

    def build_flag(root: int) -> exp.Expr:
        return build_tree_case(
            builder.tree,
            root,
            builder.conditions,
            lambda node_id: build_number(int(has_split[node_id])),
            lambda node_id: has_split[node_id] or not reaching_rows[node_id],
        )

    if builder.model.is_ensemble:
        flag = build_flag(max(builder.roots, key=reaching_rows.__getitem__))
    else:
        flag = builder.build_group_case(lambda index: build_flag(builder.roots[index]))
    return exp.EQ(this=flag, expression=build_number(1))


def _count_matches(
    builder: PredictionBuilder, source: Source, tests: Sequence[tuple[exp.Expr, Column]]
) -> tuple[int, list[tuple[int, str]]]:
    """Return the row count and, for each (test, column), the matches and their lowest value."""
    items, aggregates = [], [fill_expression("count(*)")]
    for index, (test, column) in enumerate(tests):
        value = quote_column(column.name, SOURCE_ALIAS)
        text = source.engine.dialect.cast_to_text(value, column.kind)
        items.append(build_alias(exp.Case(ifs=[exp.If(this=test, true=text)]), f"match_{index}"))
        aggregates += (each(this=build_column(f"match_{index}")) for each in (exp.Count, exp.Min))
    query = build_select(aggregates, builder.build_select(source.rows, items))
    [(row_count, *results)] = source.engine.run(query)
    return row_count, list(zip(results[::2], results[1::2], strict=True))
