"""Column names, labels and source types that `fit` accepts, and its errors for invalid input."""

from dataclasses import replace

import duckdb
import pytest
from tables import get_verified_predictions, pairs, table

import sqltree

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

SPECIAL_NAMES = ["Net Pay", "a.b", 'x"y', "order", "rowid", "leaf", "prediction", "年龄", "weight"]


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def test_special_column_names_fit_print_and_report(tmp_path):
    columns = (
        f"CAST(i % 10 = {index} AS INT) AS {quote_name(name)}"
        for index, name in enumerate(SPECIAL_NAMES)
    )
    source = table(f"SELECT {', '.join(columns)}, i % 10 AS class FROM range(50) AS r(i)")
    model = sqltree.SLIQClassifier(pruning=None).fit(source, "class")

    assert list(model.predict(source)) == [i % 10 for i in range(50)]
    assert all(
        name.replace('"', "") in str(model.tree_).replace('"', "").replace("\\", "")
        for name in SPECIAL_NAMES
    )
    model.report(tmp_path / "report.html")
    assert "年龄" in (tmp_path / "report.html").read_text(encoding="utf-8")
    scored = source.engine.connection.sql(model.to_sql(source))
    assert scored.columns[:10] == [*SPECIAL_NAMES, "class"]
    assert len(set(scored.columns)) == len(scored.columns)


@pytest.mark.parametrize(
    "labels", [["R&D <new>", 'say "no"', "=1+1", "a", "A"], [0, 1], [False, True], [-5, 10**12]]
)
def test_labels_keep_their_spelling_and_type(tmp_path, labels):
    source = pairs("INTEGER", range(len(labels)), labels)
    model = sqltree.SLIQClassifier(pruning=None).fit(source, "y")
    assert get_verified_predictions(model, source, tmp_path) == labels
    assert model.classes_.tolist() == sorted(labels)
    assert type(model.predict(source).tolist()[0]) is type(labels[0])


def test_one_class_gives_one_leaf_with_probability_one(tmp_path):
    source = pairs("INTEGER", [1, 2], "aa")
    model = sqltree.SLIQClassifier().fit(source, "y")
    assert model.get_n_leaves() == 1
    assert model.predict_proba(source).tolist() == [[1], [1]]
    assert get_verified_predictions(model, source, tmp_path) == ["a", "a"]


def test_unusable_columns_are_left_out_and_named():
    source = table("""
        SELECT 'id' || i AS id, uuid() AS token, [i] AS list, {'a': i} AS struct, 7 AS seven,
            0.5e0 AS half, 'same' AS word, CAST(NULL AS DATE) AS empty,
            CAST(10000 + i % 200 AS VARCHAR) AS zip, hash(i % 200) % 2 = 0 AS y
        FROM range(2000) AS r(i)""")
    tree = sqltree.SLIQClassifier().fit(source, "y").tree_

    assert [feature.name for feature in tree.features] == ["zip"]
    assert len(tree.leaves) == 2
    assert sum(map(len, tree.nodes[0].split.groups)) == 200
    reasons = {name: reason.split()[0].strip(":") for name, reason in tree.metadata.left_out}
    assert reasons == {
        **dict.fromkeys(["id", "token"], "identifier"),
        **dict.fromkeys(["list", "struct"], "nested"),
        **dict.fromkeys(["seven", "half", "word"], "constant"),
        "empty": "always",
    }
    assert all(name in str(tree) for name in reasons)


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ("SELECT 1 AS x, 'a' AS y LIMIT 0", {}, "no rows"),
        ("SELECT 1 AS x, CAST(NULL AS TEXT) AS y", {}, "'y' is missing in every row"),
        ("SELECT 1 AS x, range % 2 AS y FROM range(9)", {}, r"no usable feature.*x \(constant\)"),
        ("SELECT range AS x, range / 7 AS y FROM range(9)", {}, "continuous.*SLIQRegressor"),
        ("SELECT 1 AS x, [1] AS y", {}, "nested"),
        ("SELECT 1 AS salary, 1 AS y", {"exclude": ["salry"]}, "Did you mean 'salary'"),
        ("SELECT 1 AS x, 1 AS y", {"features": ["x", "y"]}, "cannot also be a feature"),
    ],
)
def test_unusable_input_gets_an_error_that_names_the_cause(query, options, message):
    with pytest.raises(sqltree.SqlTreeError, match=message) as caught:
        sqltree.SLIQClassifier().fit(table(query), "y", **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "parameter",
    [{"max_depth": -1}, {"max_bins": 1}, {"pruning": "cart"}, {"min_samples_leaf": "5"}],
)
def test_error_names_an_invalid_parameter(parameter):
    with pytest.raises(ValueError, match=f"{next(iter(parameter))} must be"):
        sqltree.SLIQClassifier(**parameter).fit(pairs("INTEGER", [1, 2], "ab"), "y")


def test_tables_views_queries_and_relations_give_one_tree():
    connection = duckdb.connect()
    connection.execute("CREATE TABLE birds AS FROM 'fixtures/penguins.csv'")
    connection.execute("CREATE VIEW seen AS FROM birds")
    database = sqltree.connect(connection)
    sources = [
        database.table("birds"),
        database.table("seen"),
        database.sql("SELECT * FROM birds ORDER BY body_mass_g -- heaviest last"),
        connection.sql("FROM birds WHERE year > $since", params={"since": 2000}),
        sqltree.read("fixtures/penguins.csv"),
    ]
    trees = [sqltree.SLIQClassifier(max_depth=2).fit(each, "species").tree_ for each in sources]
    assert len({tree.nodes for tree in trees}) == 1


def test_training_rows_are_never_fetched(monkeypatch):
    source = table("SELECT sin(i) AS x, i % 7 AS z, x * z > 1 AS y FROM range(200000) AS r(i)")
    run, row_counts = source.engine.run, []

    def run_and_count(statement):
        rows = run(statement)
        row_counts.append(len(rows))
        return rows

    monkeypatch.setattr(source.engine, "run", run_and_count)
    assert sqltree.SLIQClassifier().fit(source, "y").get_n_leaves() > 5
    assert sum(row_counts) < 1000


@pytest.mark.parametrize("weight", [0.01, 1.2, 3])
def test_identifier_detection_ignores_weight_scale(weight):
    source = table(f"""
        SELECT 'id' || i AS id, 'shop' || i % 60 AS shop, {weight} AS w, i % 2 AS y
        FROM range(600) AS r(i)""")
    tree = sqltree.SLIQClassifier().fit(source, "y", sample_weight="w").tree_
    assert [name for name, _ in tree.metadata.left_out] == ["id"]


def test_aggregated_table_keeps_its_key_as_a_category():
    source = table("SELECT 'zip' || i AS zip, 10 AS w, i % 2 AS y FROM range(200) AS r(i)")
    assert sqltree.SLIQClassifier().fit(source, "y", sample_weight="w").get_n_leaves() == 2


def test_fractional_weights_can_satisfy_min_samples_leaf():
    source = table("SELECT i AS x, 0.05 AS w, i < 20 AS y FROM range(80) AS r(i)")
    model = sqltree.SLIQClassifier(pruning=None).fit(source, "y", sample_weight="w")
    assert model.get_n_leaves() == 2


def test_mixed_probabilities_never_exceed_one():
    # As doubles, 9/28 + 18/28 + 1/28 is just above 1.
    rows = "SELECT if(i < 9, 'p', if(i < 27, 'q', 'r')) AS x, x AS y FROM range(28) AS r(i)"
    model = sqltree.C45Classifier(pruning=None, min_samples_leaf=1).fit(table(rows), "y")
    root, *leaves = model.tree_.nodes
    pure_leaves = (replace(leaf, estimate=(1.0, 0.0, 0.0), label=0) for leaf in leaves)
    model = model.with_tree(replace(model.tree_, nodes=(root, *pure_leaves)))
    assert model.predict_proba(pairs("VARCHAR", [None], "?")).tolist() == [[1, 0, 0]]
