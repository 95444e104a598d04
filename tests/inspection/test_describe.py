"""What is said about columns: by `describe` before a fit, and by the fit's cautions."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import sqltree
from sqltree import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor
from sqltree.cli import main

AWKWARD = """SELECT i + 1000 AS customer, 'c' || i AS code, [i] AS tags, NULL::INT AS blank,
    'x' AS fixed, 2.5::DOUBLE AS rate, if(i % 2 = 0, 1, NULL) AS flag, i % 5 AS "Net Pay",
    if(i % 4 = 0, 'nan'::DOUBLE, i % 3) AS score, DATE '2024-01-01' + (i % 9)::INT AS day,
    1 + i % 2 AS n, if(i < 200, i % 5 < 2, NULL) AS y FROM range(250) AS t(i)"""


def query(sql):
    return sqltree.connect(duckdb.connect()).sql(sql)


def test_each_column_has_its_type_role_and_counts():
    description = sqltree.describe(query(AWKWARD), "y", categorical="Net Pay", exclude="n")
    assert (description.rows, description.rows_without_target) == (200, 50)
    assert [tuple(row) for row in description.df().to_numpy()] == [
        ("customer", "integer", "ordered", 0, 200, "looks like a row id"),
        ("code", "text", "left out", 0, 200, "identifier: nearly every row has its own value"),
        ("tags", "unsupported", "left out", 0, 200, "nested or binary type"),
        ("blank", "integer", "left out", 1, 0, "always missing"),
        ("fixed", "text", "left out", 0, 1, "constant"),
        ("rate", "float64", "left out", 0, 1, "constant"),
        ("flag", "integer", "ordered", 0.5, 1, ""),
        ("Net Pay", "integer", "categorical", 0, 5, ""),
        ("score", "float64", "ordered", 0.25, 3, ""),
        ("day", "date", "ordered", 0, 9, ""),
        ("n", "integer", "left out", 0, 2, "not selected"),
        ("y", "boolean", "target", 0.2, 2, ""),
    ]


@pytest.mark.parametrize("options", [{}, {"sample_weight": "n"}, {"categorical": "code"}])
def test_a_fit_leaves_out_the_same_columns_for_the_same_reasons(options):
    description = sqltree.describe(query(AWKWARD), "y", **options)
    tree = SLIQClassifier().fit(query(AWKWARD), "y", **options).tree_
    assert {it.name: it.note for it in description if it.role == "left out"} == dict(
        tree.metadata.left_out
    )
    assert description.rows == tree.nodes[0].rows


def test_the_target_is_optional_and_data_may_be_in_memory():
    description = sqltree.describe(pd.DataFrame({"a": [1.0, None, 1.0, 2.0], "b": list("pqpq")}))
    assert [(it.name, it.role) for it in description] == [("a", "ordered"), ("b", "categorical")]
    assert (description["a"].missing, description["a"].distinct) == (0.25, 2)


def test_the_command_prints_a_table_or_json():
    arguments = ["describe", "fixtures/penguins.csv"]
    printed = CliRunner().invoke(main, [*arguments, "--exclude", "year"]).stdout.splitlines()
    assert printed[0] == "344 rows, 8 columns"
    assert " ".join(printed[-1].split()) == "year integer left out 0% 3 not selected"
    parsed = json.loads(CliRunner().invoke(main, [*arguments, "-t", "sex", "--json"]).stdout)
    assert (parsed["rows_without_target"], parsed["columns"][6]["role"]) == (11, "target")


def suspects(model, rows, target, about):
    cautions = model.fit(rows, target).tree_.cautions
    return [caution.split("'")[1] for caution in cautions if about in caution]


@pytest.mark.parametrize("rows", [300, 60_000])
def test_row_ids_are_pointed_out_and_amounts_are_not(rows):
    source = query(
        f"""SELECT i AS serial, i * 3 + hash(i) % 3 AS gappy, i::DOUBLE AS floated,
        hash(i, 1) >> 12 AS customer_id, hash(i, 2) >> 12 AS paid, i // 2 AS order_id,
        hash(i, 3) % ({rows} * 2) AS cents, i / {rows - 1} * {rows * 2} AS fractions,
        (hash(i, 4) % 1e5::INT + hash(i, 5) % 1e5::INT + hash(i, 6) % 1e5::INT) AS bell,
        hash(i, 7) % 2 AS y FROM range({rows}) AS t(i)"""
    )
    found = suspects(SLIQClassifier(max_depth=1), source, "y", "row id")
    assert found == ["serial", "gappy", "floated", "customer_id"]


def churn(rate):
    draw = np.random.default_rng(0)
    rows = pd.DataFrame({"age": draw.integers(20, 70, 2000), "spend": draw.random(2000)})
    return rows.assign(y=draw.random(2000) < 2 * rate * rows.spend)


@pytest.mark.parametrize("learner", [SLIQClassifier, ID3Classifier, C45Classifier])
def test_every_column_that_leaks_the_target_is_reported(learner):
    rows = churn(0.02)
    rows = rows.assign(refund=rows.y * 9, status=rows.y.map({True: "closed", False: "open"}))
    assert suspects(learner(), rows, "y", "leaks") == ["refund", "status"]


def test_a_copy_of_a_many_class_or_numeric_target_is_pointed_out():
    rows = churn(0.2).assign(y=lambda it: it.age % 6, tier=lambda it: "t" + it.y.astype(str))
    assert suspects(SLIQClassifier(max_leaf_nodes=2), rows, "y", "leaks") == ["tier"]
    rows = churn(0.2).assign(y=lambda it: it.age * it.spend, taxed=lambda it: it.y * 1.2)
    assert suspects(SLIQRegressor(), rows, "y", "leaks") == ["taxed"]


def test_honest_signal_and_memorised_rows_raise_no_caution():
    assert not SLIQClassifier().fit(sqltree.read("fixtures/penguins.csv"), "species").tree_.cautions
    rows = churn(0.3)[["spend", "y"]][:300]
    assert not SLIQClassifier(pruning=None).fit(rows, "y").tree_.cautions
    outlier = rows.assign(y=rows.index == 7)
    assert not SLIQRegressor(pruning=None).fit(outlier, "y").tree_.cautions
