"""On its training table, the exported SQL puts exactly the training count in every leaf."""

import random
from collections import Counter

import duckdb
import numpy as np
import pytest

import sqltree

VALUES = {
    "TINYINT": ["-128", "0", "1", "127"],
    "BIGINT": ["-9223372036854775808", "9007199254740992", "9007199254740993"],
    "HUGEINT": ["-1", str(2**100), str(2**100 + 1)],
    "FLOAT": ["0.1", "0.7", "0.70000005", "3.4e38", "NaN", "-inf"],
    "DOUBLE": ["0.1", "0.10000000000000002", "1.7e308", "5e-324", "NaN", "inf", "-0.0"],
    "DECIMAL(38, 10)": ["-0.0000000001", "1" * 28 + ".1", "1" * 28 + ".2"],
    "DECIMAL(3, 3)": ["-0.5", "0", "0.001"],
    "DATE": ["0044-03-15 (BC)", "2024-02-29", "2024-03-01", "infinity"],
    "TIME": ["00:00:00", "12:00:00.000001", "24:00:00"],
    "TIME_NS": ["12:00:00.000000001", "12:00:00.000000002", "13:00:00"],
    "TIMETZ": ["12:00:00+01", "12:00:00-05:30", "01:00:00+00"],
    "TIMESTAMP": ["-infinity", "2024-01-01 00:00:00", "2024-01-01 00:00:00.000001"],
    "TIMESTAMP_S": ["1970-01-01", "2024-01-01 00:00:01", "2024-01-01 00:00:02"],
    "TIMESTAMP_NS": ["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000002"],
    "TIMESTAMPTZ": ["2024-01-01 00:00:00+05", "2024-01-01 00:00:00+00", "infinity"],
    "INTERVAL": ["-1 day", "30 days", "1 month", "1 year 2 days 00:00:00.5"],
    "BOOLEAN": ["true", "false"],
    "TEXT COLLATE NOCASE": ["a", "A", "it's", "", "'); DROP TABLE t; --", "line\nbreak", "年龄"],
    "ENUM('low', 'high', 'Low')": ["low", "high", "Low"],
    "UUID": [f"{digit * 8}-0000-0000-0000-00000000000a" for digit in "07f"],
}
NAMES = ["Net Pay", "a.b", 'x"y', "order", "rowid", "leaf", "prediction", "年龄", "source", "1"]
ESTIMATOR_TYPES = [sqltree.SLIQClassifier, sqltree.ID3Classifier, sqltree.SLIQRegressor]


def create_random_table(seed):
    """Return a connection with a table `t`, and an estimator class. The seeds cover every type."""
    rng, types = random.Random(seed), list(VALUES)
    chosen = [types[seed], *rng.sample(types, 2)]
    estimator_type = ESTIMATOR_TYPES[seed % 3]
    labels = [name for name in types if not name.startswith(("FLOAT", "DOUBLE", "DECIMAL"))]
    target = "TINYINT" if estimator_type is sqltree.SLIQRegressor else labels[seed % len(labels)]
    names = ['"' + name.replace('"', '""') + '"' for name in rng.sample(NAMES, 3)]
    columns = ", ".join(map(" ".join, zip([*names, "y"], [*chosen, target], strict=True)))
    connection = duckdb.connect()
    connection.execute(f"SET TimeZone = 'Asia/Kolkata'; CREATE TABLE t ({columns})")
    pools = [*([*VALUES[name], None] for name in chosen), VALUES[target]]
    values = [rng.choice(pool) for _ in range(120) for pool in pools]
    connection.execute(f"INSERT INTO t VALUES {', '.join(['(?, ?, ?, ?)'] * 120)}", values)
    return connection, estimator_type


@pytest.mark.parametrize("seed", range(len(VALUES)))
def test_the_export_agrees_with_training_predict_and_a_reloaded_model(seed, tmp_path):
    connection, estimator_type = create_random_table(seed)
    source = sqltree.connect(connection).table("t")
    model = estimator_type(pruning=None, max_depth=5).fit(source, "y")
    model.save(tmp_path / "model.json")
    reloaded, tree = sqltree.load(tmp_path / "model.json"), model.tree_
    assert reloaded.tree_ == tree
    assert len(tree.leaves) > 4

    connection.execute("SET TimeZone = 'America/Lima'")
    scored = f"({reloaded.to_sql('t')}) AS scored(a, b, c, y, label, node)"
    exported = connection.execute(f"SELECT * EXCLUDE (a, b, c, y, label) FROM {scored}").df()
    leaves = exported["node"]
    assert Counter(leaves) == {node_id: tree.nodes[node_id].rows for node_id in tree.leaves}
    assert list(model.apply(source)) == list(leaves)
    if tree.is_regression:
        predictions = connection.execute(f"SELECT label FROM {scored}").df()["label"]
        assert list(model.predict(source)) == list(predictions)
        return
    np.testing.assert_array_equal(model.predict_proba(source), exported.iloc[:, 1:])
    labels = [tree.nodes[leaf].label for leaf in leaves]
    assert list(model.predict(source)) == list(model.classes_[labels])
    correct_count = sum(
        tree.nodes[node_id].counts[tree.nodes[node_id].label] for node_id in tree.leaves
    )
    assert model.score(source) == correct_count / 120
    matches = f"""SELECT count(*) FROM {scored}
        WHERE {"encode(y::TEXT) = encode(label)" if tree.target.kind == "text" else "y = label"}"""
    assert connection.execute(matches).fetchall() == [(correct_count,)]
