"""`group_by`: each group's tree equals a separate fit, and all are grown together."""

from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
from click.testing import CliRunner
from loaders import load_postgres
from sklearn.base import clone

import sqltree
from sqltree.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")


def generate_rows(row_count=1500, group_count=4, seed=0):
    """Group 0 has a constant `z`, group 1 one class, group 2 two classes and group 3 no key."""
    rng = np.random.default_rng(seed)
    group = rng.integers(group_count, size=row_count)
    x, z = rng.random(row_count).round(3), np.where(group == 0, 5, rng.integers(9, size=row_count))
    color = rng.choice(["red", "green", "blue"], row_count)
    score = np.where(group % 2, -3, 3) * (x - 0.5) + (z > 4) - (color == "red")
    score += rng.normal(0, 0.5, row_count)
    label = np.digitize(score, [-0.5, 0.7])
    label = np.where(group == 1, 2, np.where(group == 2, 2 * (score > 0), label))
    score[np.flatnonzero(group == 2)[0]] = 1e4
    rows = {"x": np.where(rng.random(row_count) < 0.05, np.nan, x), "z": z, "color": color}
    rows |= {"shop": [None if each == 3 else f"s{each}" for each in group]}
    return pd.DataFrame(rows | {"label": label, "flag": label == 2, "score": score})


def describe_nodes(tree):
    """Return the structure by feature name, and the counts and estimates by class label."""
    splits = [
        node.split and (tree.features[node.split.feature].name, replace(node.split, feature=0))
        for node in tree.nodes
    ]
    labels = [node.label is not None and tree.classes[node.label] for node in tree.nodes]
    numbers = {
        (node_id, name, label): value
        for node_id, node in enumerate(tree.nodes)
        for name, values in (("count", node.counts or [node.rows]), ("estimate", node.estimate))
        for label, value in zip(tree.classes or [""], values, strict=True)
        if value
    }
    return (splits, labels), numbers


@pytest.mark.parametrize(
    ("template", "target"),
    [
        (sqltree.SLIQClassifier(), "label"),
        (sqltree.SLIQClassifier(class_weight="balanced", max_leaf_nodes=4), "flag"),
        (sqltree.SLIQClassifier(pruning=None, max_depth=3, min_samples_leaf=0.05), "flag"),
        (
            sqltree.SLIQClassifier(
                monotonic_cst={"z": 1}, forced_splits={"feature": "x", "threshold": 0.3}
            ),
            "flag",
        ),
        (sqltree.SLIQRegressor(), "score"),
        (sqltree.C45Classifier(max_depth=3), "label"),
    ],
    ids=str,
)
def test_each_tree_equals_a_separate_fit(template, target):
    rows, features = generate_rows(), ["x", "z", "color"]
    template = clone(template).set_params(max_bins=None)
    model = clone(template).fit(rows, target, features=features, group_by="shop")
    assert model.model_.group_keys == (("s0",), ("s1",), ("s2",), (None,))
    subsets = [*(group for _, group in rows.groupby("shop", dropna=False)), rows]
    for estimator, subset in zip(model.estimators_, subsets, strict=True):
        separate = clone(template).fit(subset, target, features=features)
        structure, numbers = describe_nodes(estimator.tree_)
        expected_structure, expected_numbers = describe_nodes(separate.tree_)
        assert structure == expected_structure
        assert numbers == pytest.approx(expected_numbers)


def test_postgres_gives_the_same_groups_constraints_and_edits(postgres_url):
    rows = generate_rows(600).drop(columns="score")
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        load_postgres(
            connection,
            "sales",
            pa.Table.from_pylist(rows.astype(object).where(rows.notna(), None).to_dict("records")),
        )
    forced = {"feature": "color", "categories": "red", "right": {"feature": "x", "threshold": 0.5}}

    def fit_trees(source):
        features = ["x", "z", "color"]
        grouped = sqltree.SLIQClassifier(max_depth=3).fit(
            source, "label", features=features, group_by="shop"
        )
        model = sqltree.SLIQClassifier(max_depth=3, forced_splits=forced, monotonic_cst={"z": 1})
        edited = model.fit(source, "flag", features=features).split_node(1, source, "x")
        return [describe_nodes(tree) for tree in (*grouped.model_.trees, edited.tree_)]

    with sqltree.connect(postgres_url) as database:
        assert fit_trees(database.table("sales")) == fit_trees(rows)


def test_statement_count_does_not_grow_with_the_groups():
    def count_statements(group_count):
        statements, rows = [], generate_rows(6000)
        rows = rows.assign(shop=rows.index % group_count, flag=rows["score"] > 0)
        model = sqltree.SLIQClassifier(max_depth=2)
        model.fit(rows, "flag", features=["x", "z"], group_by="shop", trace=statements.append)
        assert len(model.estimators_) == group_count + 1
        return len(statements)

    assert count_statements(40) <= 1.2 * count_statements(3)


def test_saved_model_scores_null_and_unseen_groups(tmp_path):
    rows = generate_rows().assign(year=2024).drop(columns=["label", "score"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["fit", f"{tmp_path}/rows.csv", "-t", "flag", "--group-by", "year,shop"]
    result = CliRunner().invoke(main, [*arguments, "-o", f"{tmp_path}/model.json"])
    assert result.exit_code == 0, result.output
    model = sqltree.load(tmp_path / "model.json")
    assert model.model_.group_keys[-1] == ("2024", None)

    new_rows = rows.head(60).assign(shop=["s1", None, "new"] * 20)
    with pytest.warns(sqltree.SqlTreeWarning, match="unseen group"):
        actual = model.predict_proba(new_rows)
    for offset, tree_index in enumerate((1, 3, 4)):
        expected = model.estimators_[tree_index].predict_proba(new_rows)
        assert actual[offset::3].tolist() == expected[offset::3].tolist()
    assert actual[0].tolist() == [0, 1]
    exported = duckdb.sql(model.to_sql("new_rows")).df()
    assert exported["probability_true"].tolist() == actual[:, 1].tolist()
    assert len(model.evaluate(rows).groups) == 4
    assert not hasattr(model, "tree_")
    with pytest.raises(sqltree.SqlTreeError, match="cut_back needs a single tree"):
        model.cut_back(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "shpo"}, "Did you mean 'shop'"),
        ({"group_by": "flag"}, "group_by cannot use 'flag'"),
        ({"group_by": "shop", "features": ["shop"]}, "no usable feature"),
    ],
)
def test_invalid_group_is_named(options, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        sqltree.SLIQClassifier().fit(generate_rows(100), "flag", **options)
