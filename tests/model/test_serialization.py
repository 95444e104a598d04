"""Model files: round trips, the fixed schema, migration from version 1, and damaged files."""

import gzip
import json
import random
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from sample_trees import MARKUP_TREE

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType, Feature, HoldoutRecord, Metadata
from sqltree.model.serialization import decode_model, encode_model
from sqltree.model.tree import Aggregation, Model, Node, RangeSplit, Tree

FIXTURES = Path(__file__).parents[2] / "fixtures"
VERSION_1, VERSION_2 = FIXTURES / "model-v1.json", FIXTURES / "model-v2.json"
ROWS = pd.DataFrame(
    [
        (100.5, "2024-01-31", "north", 1, True),
        (100.5, "2024-01-31", "it's", 1, True),
        (100.5, "2024-01-31", "mars", 1, True),
        (100.5, "2024-01-31", None, 1, True),
        (200.0, "2024-01-31", "north", 1, True),
        (200.0, "2024-02-01", "north", 1, True),
        (200.0, None, "north", 1, True),
        (900.0, None, None, 1, False),
        (900.0, None, None, None, False),
        (None, None, None, 1, True),
        (None, None, None, 1, None),
    ],
    columns=["amount", "opened", "region", "age", "insured"],
)
MUTATIONS = [None, True, -1, 0, 1, 2, 10**30, 1e308, -0.5, "", "stay", "spread", "text", "date"]
MUTATIONS += ["1); DROP TABLE t; --", "nan", "\ud800", "\0", [], [[]], {}, ["1"], [0, 0], {"a": 1}]

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")


def build_boosted_model(tree_count, depth):
    rng = random.Random(0)
    features = (Feature(Column("x", DataType.FLOAT64), categorical=False),)
    metadata = Metadata("GradientBoostingRegressor", Column("y", DataType.FLOAT64), (), features)

    def build_nodes(node_id, height):
        leaf = Node(float(rng.randrange(1, 10**6)), (), (rng.gauss(),), None)
        if not height:
            return [leaf]
        children = (node_id + 1, node_id + 2**height)
        split = RangeSplit(0, (f"{rng.random():.4f}",), 0)
        node = replace(leaf, split=split, children=children, gain=rng.random())
        return [node, *(each for child in children for each in build_nodes(child, height - 1))]

    trees = tuple(Tree(metadata, tuple(build_nodes(0, depth))) for _ in range(tree_count))
    return Model(metadata, trees, Aggregation.SUM, (0.5,), (0.4, 0.3))


def build_grouped_model():
    tree = decode_model(VERSION_2.read_bytes(), "the file").trees[0]
    columns = (Column("carrier", DataType.TEXT), Column("year", DataType.INTEGER))
    keys = (("AA", "2024"), (None, "2024"))
    return Model(tree.metadata, (tree,) * 3, group_columns=columns, group_keys=keys)


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=lambda file: file.name)
def test_file_with_every_form_of_split_scores(file):
    model = sqltree.load(file)
    assert list(model.apply(ROWS)) == [2, 3, 1, 4, 6, 7, 5, 9, 10, 12, 11]
    assert model.predict_proba(ROWS)[:, 1] == pytest.approx(
        [0.1, 0.8, 0.4, 0.3, 0.2, 0.6, 0.4, 0.9, 0.0, 0.5, 0.6]
    )
    assert model.predict(ROWS)[[0, 1]].tolist() == [False, True]
    assert model.get_params()["confidence"] == 0.1


def test_version_2_file_is_rewritten_byte_for_byte():
    text = VERSION_2.read_text().replace("0.1.0", sqltree.__version__)
    model = decode_model(text, "the file")
    assert encode_model(model) == text
    metadata = model.metadata
    assert (metadata.source, metadata.weight_column, metadata.threshold) == ("loans", "n", 0.55)
    assert metadata.reading_options == {"missing": ["-999"]}
    assert metadata.holdout == (HoldoutRecord(fraction=0.2, key=("id",), seed=7, columns=("id",)),)


@pytest.fixture(scope="module")
def version_1_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("v1") / "models.duckdb"
    path.write_bytes(gzip.decompress((FIXTURES / "v1" / "models.duckdb.gz").read_bytes()))
    return path


@pytest.mark.parametrize(
    ("name", "estimator_type"),
    [
        ("sliq", sqltree.SLIQClassifier),
        ("regression", sqltree.SLIQRegressor),
        ("id3", sqltree.ID3Classifier),
        ("c45", sqltree.C45Classifier),
    ],
)
def test_version_1_model_predicts_as_its_release_did(
    name, estimator_type, version_1_database, tmp_path
):
    expected = json.loads(gzip.decompress((FIXTURES / "v1" / "expected.json.gz").read_bytes()))[
        name
    ]
    model, rows = (
        sqltree.load(FIXTURES / "v1" / f"{name}.json"),
        pd.read_csv(FIXTURES / "penguins.csv"),
    )
    assert type(model) is estimator_type
    assert expected["parameters"].items() <= model.get_params().items()
    assert model.apply(rows).tolist() == expected["leaf"]
    assert model.predict(rows).tolist() == expected["prediction"]
    if name != "regression":
        assert model.predict_proba(rows)[:, 0] == pytest.approx(expected["estimate"])
    assert sqltree.load(version_1_database, name).tree_ == model.tree_

    model.save(tmp_path / "migrated.json")
    assert json.loads((tmp_path / "migrated.json").read_text())["version"] == 2
    migrated = sqltree.load(tmp_path / "migrated.json")
    assert migrated.tree_ == model.tree_
    assert migrated.model_.metadata.holdout is None


def test_version_1_database_accepts_version_2_models(version_1_database):
    model = sqltree.load(VERSION_2)
    with sqltree.connect(version_1_database, read_only=False) as database:
        model.save(database, "new")
        counts = database.sql("SELECT count(DISTINCT model) AS n FROM sqltree_nodes").df()
    assert counts["n"].tolist() == [5]
    assert sqltree.load(version_1_database, "new").tree_ == model.tree_
    assert sqltree.load(version_1_database, "id3").get_n_leaves() > 1


@pytest.mark.parametrize(
    "model",
    [
        sqltree.C45Classifier(class_weight="balanced"),
        sqltree.C45Classifier(pruning=None, min_samples_leaf=0.001),
        sqltree.ID3Classifier(max_depth=3, costs={"male": {"female": 3}}),
        sqltree.SLIQClassifier(class_weight={"male": 2.5}, pruning="hybrid", max_leaf_nodes=6),
    ],
    ids=repr,
)
def test_fitted_model_round_trips(model, tmp_path):
    rows = pd.read_csv(FIXTURES / "penguins.csv")
    weights = (rows.index % 7 + 1) / 3
    rows = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.1)
    model.fit(rows, "sex", sample_weight=weights).save(tmp_path / "model.json")
    loaded = sqltree.load(tmp_path / "model.json")
    assert (loaded.model_, loaded.get_params()) == (model.model_, model.get_params())
    assert list(loaded.predict(rows)) == list(model.scored(rows).df()["prediction"])


def test_grouped_model_round_trips():
    model = build_grouped_model()
    assert decode_model(encode_model(model), "the file") == model


def test_thousand_trees_round_trip_in_under_110_bytes_per_node():
    model = build_boosted_model(1_000, depth=3)
    text = encode_model(model)
    assert decode_model(text, "the file") == model
    assert len(text) < 110 * sum(len(tree.nodes) for tree in model.trees)


@pytest.mark.parametrize(
    ("build_model", "changes", "cause"),
    [
        (build_grouped_model, {"group_keys": [["AA", "2024"]]}, "3 trees, but needs 2"),
        (build_grouped_model, {"group_keys": [["AA", "1"], ["AA", "1"]]}, "must be distinct"),
        (build_grouped_model, {"group_keys": [["AA", "1"], ["BB", "x"]]}, "not a valid integer"),
        (build_grouped_model, {"aggregation": "mean"}, "ensemble cannot have groups"),
        (build_grouped_model, {"positive": 2}, "`positive` is not a class index"),
        (build_grouped_model, {"threshold": 1.5}, "`threshold` is not a probability"),
        (build_grouped_model, {"holdout": [{"seed": 1}]}, "exactly one of"),
        (lambda: build_boosted_model(2, 1), {"initial_scores": []}, "must have 1 items"),
        (lambda: build_boosted_model(2, 1), {"trees": []}, "no trees"),
    ],
)
def test_inconsistent_model_is_rejected(build_model, changes, cause):
    document = json.loads(encode_model(build_model())) | changes
    with pytest.raises(sqltree.SqlTreeError, match=cause):
        decode_model(json.dumps(document), "the file")


def test_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    model = sqltree.load(VERSION_1)
    root, *descendants = model.tree_.nodes
    nodes = (replace(root, gain=float("nan")), *descendants)
    with pytest.raises(sqltree.SqlTreeError, match="cannot be saved"):
        model.with_tree(replace(model.tree_, nodes=nodes)).save(tmp_path / "model.json")
    assert list(tmp_path.iterdir()) == []


def test_save_overwrites_only_with_replace_and_keeps_permissions(tmp_path):
    file, model = tmp_path / "model.json", sqltree.load(VERSION_2)
    file.write_text(VERSION_1.read_text())
    file.chmod(0o600)
    with pytest.raises(ValueError, match="exists"):
        model.save(file)
    assert file.read_text() == VERSION_1.read_text()
    model.save(file, replace=True)
    assert sqltree.load(file).tree_ == model.tree_
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "Upgrade sqltree"),
        ('"sqltree-model"', '"other"', "not a sqltree model"),
        ('"100.5"', '"1 OR true"', "not a valid float64"),
        ('"100.5"', '"900"', "do not ascend"),
        ('"2024-01-31"', '"2023-02-29"', "not a valid date"),
        ("[2, 3, 4]", "[2, 0, 4]", "not a tree"),
        ('"C45Classifier"', '"os.system"', "cannot have fitted"),
        ('"confidence"', '"_model"', "has no parameter '_model'"),
        ('"gain": 1.5', '"gain": "1.5"', r"got `str` - at `\$.nodes\[0\].gain`"),
        ('"weighted"', '"weighed"', "unknown field `weighed`"),
        ("[0.9, 0.1]", "[NaN, 0.1]", "damaged"),
        ('"nodes": [', '"nodes": ' + "[" * 100_000, "damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_the_damage(old, new, cause, tmp_path):
    (tmp_path / "model.json").write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(sqltree.SqlTreeError, match=cause):
        sqltree.load(tmp_path / "model.json")


def list_entries(value):
    """Yield each (container, key) pair in a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from list_entries(value[key])


def mutate_file(file, rng):
    if rng.random() < 0.2:
        data = bytearray(file.read_bytes())
        offset = rng.randrange(len(data))
        data[offset : offset + rng.choice([0, 1, 1, 30])] = rng.randbytes(rng.randrange(2))
        return bytes(data)
    document = json.loads(file.read_text())
    container, key = rng.choice(list(list_entries(document)))
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = rng.choice(MUTATIONS)
    return json.dumps(document)


@pytest.mark.parametrize("file", [VERSION_1, VERSION_2], ids=lambda file: file.name)
def test_mutated_file_scores_or_raises_a_one_line_error(file):
    rng, connection, loaded_count = random.Random(0), duckdb.connect(), 0
    connection.from_df(ROWS).to_table("t")
    source = sqltree.connect(connection).table("t")
    for _ in range(250):
        try:
            model = build_estimator(decode_model(mutate_file(file, rng), "the file"))
            assert str(model.tree_)
            assert len(connection.extract_statements(model.to_sql("t"))) == 1
            assert len(model.predict(source)) == len(ROWS)
            loaded_count += 1
        except sqltree.SqlTreeError as error:
            assert "\n" not in str(error)
    assert 10 < loaded_count < 100


def test_database_stores_models_and_their_nodes(tmp_path):
    path, model = tmp_path / "bank.duckdb", sqltree.load(VERSION_1)
    duckdb.connect(path).close()
    with pytest.raises(ValueError, match="read_only=False"), sqltree.connect(path) as database:
        model.save(database, "loans")
    with sqltree.connect(path, read_only=False) as database:
        sqltree.load(FIXTURES / "v1" / "regression.json").save(database, "loans")
        with pytest.raises(ValueError, match="already"):
            model.save(database, "loans")
        model.save(database, "loans", replace=True)
        build_estimator(MARKUP_TREE).save(database, "it's")
    assert sqltree.load(path, "loans").tree_ == model.tree_
    assert sqltree.load(path, "it's").tree_ == MARKUP_TREE
    with pytest.raises(ValueError, match="Did you mean 'loans'"):
        sqltree.load(path, "loan")
    with duckdb.connect(path) as connection:
        query = """SELECT count(*), sum(row_count), max(probabilities['true'])
            FROM sqltree_nodes WHERE model = 'loans' AND is_leaf"""
        assert connection.execute(query).fetchall() == [(9, 100, 0.9)]
