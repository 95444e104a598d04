"""A fitted model as SQL text: a SELECT, a dbt model or one scalar expression."""

import re
from collections.abc import Iterable
from uuid import uuid4

from sqlglot import exp

from sqltree.errors import InputError, build_not_found_error
from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Model
from sqltree.prediction.inputs import apply_model_types, create_prediction_builder
from sqltree.queries.dialects import SOURCE_ALIAS, get_dialect
from sqltree.queries.literals import quote_column, quote_table
from sqltree.queries.prediction.builder import ExtraColumns, PredictionBuilder
from sqltree.sources.source import Source

type ColumnNames = str | Iterable[str] | None

_NAME_PART = r'"(?:[^"\0]|"")+"|[^.\0]+'
_JINJA_EXPRESSION = re.compile(r"\s*\{\{.*\}\}\s*", re.DOTALL)
# Jinja opens a tag at "{{", "{%" and "{#", and converts a carriage return to a line feed.
_JINJA_SYNTAX = re.compile(r"\{(?=[{%#\r])|\r")


def parse_table_name(name: str) -> exp.Table:
    """Parse `name` as `[[catalog.]schema.]table`. A part with a dot must be in double quotes."""
    pattern = rf"(?>{_NAME_PART})(?:\.(?>{_NAME_PART})){{0,2}}"
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise InputError(f"{name!r} is not a table name, such as loans or bank.loans.")
    return quote_table(*map(_remove_quotes, re.findall(_NAME_PART, name)))


def _remove_quotes(part: str) -> str:
    return part[1:-1].replace('""', '"') if len(part) > 2 and part[0] == part[-1] == '"' else part


def parse_keep(keep: ColumnNames) -> list[str] | None:
    """Return the distinct column names of the parameter `keep`, or None for all columns."""
    if keep is None:
        return None
    names = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"keep must be a column name or a list of column names, not {keep!r}.")
    return list(dict.fromkeys(names))


def build_scoring_query(
    builder: PredictionBuilder,
    rows: exp.Expr,
    kept_names: Iterable[str] | None,
    extra: ExtraColumns | None,
) -> exp.Select:
    """Select `kept_names` (None for all columns) from `rows`, then the outputs and `extra`."""
    inputs = [quote_column(name, SOURCE_ALIAS) for name in dict.fromkeys(kept_names or ())]
    items = [*inputs, *builder.build_outputs(extra)]
    return builder.build_select(rows, items, star=kept_names is None)


def export_sql(
    model: Model,
    table: str | Source,
    dialect: str,
    extra: ExtraColumns | None = None,
    *,
    keep: ColumnNames = None,
    output_format: str = "sql",
) -> str:
    """Return one SELECT that scores `table`.

    Args:
        model: The fitted model.
        table: A table name, a Jinja expression such as `{{ ref('loans') }}`, or a source, whose
            column names and types the query is then generated for.
        dialect: The name of the SQL dialect.
        extra: Builds further output columns.
        keep: The input columns to output, or None for all.
        output_format: "sql", or "dbt" for a Jinja template, which a Jinja `table` implies.
    """
    if output_format not in ("sql", "dbt"):
        raise InputError(f"format must be 'sql' or 'dbt', not {output_format!r}.")
    names = parse_keep(keep)
    if isinstance(table, Source):
        if output_format == "dbt":
            raise InputError("format='dbt' needs a name or \"{{ ref('name') }}\" as the table.")
        source = apply_model_types(model, table)
        builder = create_prediction_builder(model, source, dialect=dialect)
        names = names and [source.column(name).name for name in names]
        return builder.dialect.to_sql(build_scoring_query(builder, source.rows, names, extra))
    builder = PredictionBuilder(model, get_dialect(dialect), reserved_names=names or ())
    is_jinja = isinstance(table, str) and _JINJA_EXPRESSION.fullmatch(table)
    if output_format == "sql" and not is_jinja:
        query = build_scoring_query(builder, parse_table_name(table), names, extra)
        return builder.dialect.to_sql(query)
    reference = table.strip() if is_jinja else _format_dbt_reference(table)
    # The reference is the template's only tag, so it is inserted after all else is escaped.
    marker = f"sqltree_{uuid4().hex}"
    query = build_scoring_query(builder, exp.Table(this=exp.var(marker)), names, extra)
    return _escape_jinja(builder.dialect.to_sql(query)).replace(marker, reference)


def _format_dbt_reference(table: str) -> str:
    """Convert `name` to a dbt `ref`, and `source_name.name` to a dbt `source`."""
    parts = [part.name for part in parse_table_name(table).parts]
    if len(parts) > 2:
        raise InputError(f"A dbt table is 'model' or 'source.table', not {table!r}.")
    function = "ref" if len(parts) == 1 else "source"
    return f"{{{{ {function}({', '.join(map(repr, parts))}) }}}}"


def _escape_jinja(text: str) -> str:
    return _JINJA_SYNTAX.sub(lambda match: f"{{{{ {match[0]!r} }}}}", text)


def export_sql_expression(
    model: Model, output: str, dialect: str, table_alias: str | None = None
) -> str:
    """Return one scalar expression of the model's input columns.

    Args:
        model: The fitted model.
        output: "prediction", "leaf", "probability_<class>", or "probability" for that of the
            positive class.
        dialect: The name of the SQL dialect.
        table_alias: The qualifier of the input columns, or None for none.
    """
    if table_alias is not None and not re.fullmatch(r"[A-Za-z_]\w*", str(table_alias)):
        raise InputError(f"table_alias must be an unquoted SQL identifier, not {table_alias!r}.")
    builder = PredictionBuilder(
        model, get_dialect(dialect), table_alias=table_alias, is_scalar=True
    )
    class_indexes = {f"probability_{label}": index for index, label in enumerate(model.classes)}
    if (positive := get_positive_class(model)) is not None:
        class_indexes["probability"] = positive
    methods = {"prediction": builder.build_prediction}
    if not model.is_ensemble:
        methods["leaf"] = builder.build_leaf
    if output in methods:
        expression = methods[output]()
    elif output in class_indexes:
        expression = builder.build_estimates()[class_indexes[output]]
    else:
        raise build_not_found_error("output", str(output), [*methods, *class_indexes], "the model")
    expression = builder.build_scalar(expression)
    if not isinstance(expression, exp.Case | exp.Paren | exp.Subquery):
        expression = exp.Paren(this=expression)
    return builder.dialect.to_sql(expression)
