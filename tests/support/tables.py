"""Small tables for tests, and a check that every way of scoring agrees."""

import duckdb

import sqltree


def table(query):
    """A source for the query's rows, stored as the table `t` of a new database."""
    connection = duckdb.connect()
    connection.execute(f"CREATE TABLE t AS {query}")
    return sqltree.connect(connection).table("t")


def pairs(type_name, values, labels):
    """A table of `x`, cast from these texts, and `y`."""
    cells = (
        f"(CAST({'NULL' if value is None else repr(value)} AS {type_name}), {label!r})"
        for value, label in zip(values, labels, strict=True)
    )
    return table(f"FROM (VALUES {', '.join(cells)}) AS pairs(x, y)")


def get_verified_predictions(model, source, directory):
    """The predictions, once `predict`, the exported SQL and a reloaded model are seen to agree."""
    predictions = list(model.predict(source))
    model.save(directory / "model.json", replace=True)
    assert list(sqltree.load(directory / "model.json").predict(source)) == predictions
    exported = source.engine.connection.sql(model.to_sql("t"))
    assert [row[0] for row in exported.select("prediction").fetchall()] == predictions
    return predictions
