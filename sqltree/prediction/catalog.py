"""Permanent objects in the user's database: scoring macros and stored models."""

import json
from collections.abc import Iterator

from sqlglot import exp

from sqltree.atomic_write import build_exists_error
from sqltree.engines.base import Engine
from sqltree.errors import InputError, NotFoundError, build_not_found_error
from sqltree.model.serialization import decode_model, encode_model
from sqltree.model.tree import Model
from sqltree.prediction.export import build_scoring_query, parse_table_name
from sqltree.queries.dialects import get_dialect
from sqltree.queries.expressions import build_call, build_column
from sqltree.queries.literals import build_string
from sqltree.queries.prediction.builder import ExtraColumns, PredictionBuilder
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.statement import Statement
from sqltree.queries.template import fill_expression, fill_template, read_template

_MAX_LISTED_MODELS = 10


def create_macro(
    engine: Engine,
    model: Model,
    name: str,
    *,
    replace: bool,
    extra: ExtraColumns | None = None,
) -> None:
    """Create a table macro, so that `FROM name('loans')` returns any table's scored rows.

    Args:
        engine: A writable DuckDB engine.
        model: The fitted model.
        name: The macro's name, qualified or not.
        replace: Whether an existing macro of that name may be replaced.
        extra: Builds additional output columns, such as reasons.
    """
    _require_duckdb(engine, "A macro")
    macro = parse_table_name(name)
    rows = exp.Table(this=build_call("query_table", build_column("sqltree_table")))
    query = engine.dialect.render(
        build_scoring_query(PredictionBuilder(model, engine.dialect), rows, None, extra)
    )
    lookup = fill_expression(
        """SELECT bool_or(internal) FROM duckdb_functions()
        WHERE lower(function_name) = lower($name)""",
        name=build_string(macro.name),
    )
    with engine.open_write_transaction():
        [(is_built_in,)] = engine.run(lookup)
        if is_built_in:
            raise InputError(f"{name!r} is one of DuckDB's own functions. Choose another name.")
        if is_built_in is not None and not replace:
            raise build_exists_error(repr(name))
        create = f"CREATE {'OR REPLACE ' if replace else ''}MACRO {engine.dialect.render(macro)}"
        engine.run(Statement(f"{create}(sqltree_table) AS TABLE\n{query}"))


def check_storable(engine: Engine, name: str, *, replace: bool) -> None:
    """Raise `InputError` unless a model can be stored under this name.

    Args:
        engine: The destination database.
        name: The model's name.
        replace: Whether an existing model of that name may be replaced.
    """
    _require_duckdb(engine, "Storing a model")
    engine.check_writable()
    if not replace and name in _list_model_names(engine):
        raise build_exists_error(f"The model {name!r} in {engine.name}")


def store_model(engine: Engine, name: str, model: Model, *, replace: bool) -> None:
    """Write a model to `sqltree_models`, and its nodes to `sqltree_nodes`, in one transaction.

    Args:
        engine: A writable DuckDB engine.
        name: The model's name.
        model: The fitted model.
        replace: Whether an existing model of that name may be replaced.
    """
    _require_duckdb(engine, "Storing a model")
    values = {
        "model": build_string(name),
        "document": build_string(encode_model(model)),
        "nodes": build_string(json.dumps(list(_build_node_records(model)))),
    }
    with engine.open_write_transaction():
        check_storable(engine, name, replace=replace)
        engine.run(Statement(read_template("model_store/model_tables")))
        for sql in (
            "DELETE FROM sqltree_nodes WHERE model = $model",
            "DELETE FROM sqltree_models WHERE model = $model",
            "INSERT INTO sqltree_models VALUES ($model, now(), $document)",
        ):
            engine.run(fill_expression(sql, 0, **values))
        engine.run(fill_template("model_store/store_nodes", 0, **values))


def fetch_model(engine: Engine, name: str | None) -> Model:
    """Read a stored model.

    Args:
        engine: A DuckDB engine.
        name: The model's name. None selects the database's only model.
    """
    _require_duckdb(engine, "Loading a stored model")
    with engine.open_snapshot():
        names = _list_model_names(engine)
        if name is None:
            if len(names) != 1:
                listed = ", ".join(map(repr, names[:_MAX_LISTED_MODELS])) or "none"
                raise InputError(
                    f"Name the model to load (--model-name). {engine.name} has: {listed}."
                )
            [name] = names
        if name not in names:
            raise build_not_found_error("model", name, names, engine.name)
        query = "SELECT CAST(document AS TEXT) FROM sqltree_models WHERE model = $model"
        document = engine.run(fill_expression(query, model=build_string(name)))[0][0]
    return decode_model(document or "", f"The model {name!r}")


def _require_duckdb(engine: Engine, operation: str) -> None:
    if not engine.stores_models:
        raise InputError(f"{operation} needs a DuckDB database.")


def _list_model_names(engine: Engine) -> list[str]:
    try:
        engine.find_table("sqltree_models")
    except NotFoundError:
        return []
    return sorted(str(row[0]) for row in engine.run(Statement("SELECT model FROM sqltree_models")))


def _build_node_records(model: Model) -> Iterator[dict[str, object]]:
    """Yield the rows of `sqltree_nodes`."""
    builder = ConditionBuilder(model, get_dialect("duckdb"), normalize_text=False)
    for tree_index, tree in enumerate(model.trees):
        conditions = {
            child: builder.dialect.to_sql(builder.build_branch(node.split, branch), pretty=False)
            for node in tree.nodes
            if node.split
            for branch, child in enumerate(node.children)
        }
        for node_id, node in enumerate(tree.nodes):
            # A node of a regression or a boosted tree holds one number and no label.
            label = None if node.label is None else model.classes[node.label]
            yield {
                "tree": tree_index,
                "node": node_id,
                "parent": tree.parents[node_id][0] if node_id else None,
                "depth": tree.depths[node_id],
                "condition": conditions.get(node_id),
                "feature": model.features[node.split.feature].name if node.split else None,
                "rows": node.rows,
                "prediction": repr(node.estimate[0]) if label is None else label,
                "classes": () if label is None else model.classes,
                "counts": () if label is None else node.counts,
                "probabilities": () if label is None else node.estimate,
            }
