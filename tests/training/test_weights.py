"""Sample weights: equivalence with expanded rows, and the amount of evidence."""

import math
import random

import duckdb
import pandas as pd
import pytest

import sqltree
from sqltree import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor

LEARNERS = [SLIQClassifier, SLIQRegressor, ID3Classifier, C45Classifier]


def create_aggregated_rows(seed):
    """Rows with a count `n`, a label and an amount, and columns that are coded in every way."""
    draw = random.Random(seed)
    rows = []
    for _ in range(draw.choice([60, 200])):
        x, k, group = draw.gauss(0, 1), draw.randrange(6), draw.choice("pqrst")
        signal = x + (group in "pq") + k / 3 + draw.gauss(0, 0.6)
        row = {
            "x": x,
            "skewed": math.exp(draw.gauss(0, 4)),
            "k": k,
            "group": group,
            "day": pd.Timestamp("2024-01-01") + pd.Timedelta(days=draw.randrange(400)),
        }
        row |= {name: None for name in ("x", "group") if draw.random() < 0.1 * (seed % 2)}
        label = "abc"[(signal > 1) + (signal > 2 and seed % 3 > 0)]
        count = draw.choice([0, 1, 1, 1, 2, 3, 7, 20])
        rows.append(row | {"label": label, "amount": round(signal, 3), "n": count})
    return pd.DataFrame(rows)


def fit_tree(learner, rows, parameters, **options):
    target, other = ("amount", "label") if learner is SLIQRegressor else ("label", "amount")
    return learner(**parameters).fit(rows, target, exclude=[other], **options).tree_


def draw_parameters(learner, seed):
    draw = random.Random(seed)
    parameters = {
        "min_samples_leaf": draw.choice([1, 2, 9, 0.03]),
        "max_leaf_nodes": draw.choice([None, None, 7]),
        "max_bins": draw.choice([4, 16] if learner is ID3Classifier else [None, 16, 256]),
    }
    if seed % 4 == 3:
        parameters |= {"pruning": None, "max_depth": 4}
    if learner is not SLIQRegressor:
        parameters["class_weight"] = draw.choice([None, None, "balanced"])
    return parameters


def assert_same_tree(one, other):
    assert [(node.split, node.children, node.label) for node in one.nodes] == [
        (node.split, node.children, node.label) for node in other.nodes
    ]
    for ours, theirs in zip(one.nodes, other.nodes, strict=True):
        figures = [(it.rows, it.variance, *it.counts, *it.estimate) for it in (ours, theirs)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("learner", LEARNERS)
def test_weighted_rows_give_the_tree_of_their_expansion(learner, seed):
    rows, parameters = create_aggregated_rows(seed), draw_parameters(learner, seed)
    expanded = rows.loc[rows.index.repeat(rows.n)].drop(columns="n")
    weight_type = "auto" if seed == 2 else "frequency"
    weighted = fit_tree(learner, rows, parameters, sample_weight="n", weight_type=weight_type)
    assert len(weighted.leaves) > (1 if weight_type == "auto" else 2)
    assert_same_tree(weighted, fit_tree(learner, expanded, parameters, weight_type=weight_type))


@pytest.mark.parametrize("learner", LEARNERS)
def test_fractional_weights_add_up_like_whole_ones(learner):
    rows = create_aggregated_rows(0)
    parts = pd.concat([rows.assign(n=rows.n * 0.25), rows.assign(n=rows.n * 0.75)])
    options = {"sample_weight": "n", "weight_type": "frequency"}
    assert_same_tree(
        *(fit_tree(learner, each, {"max_depth": 3}, **options) for each in (rows, parts))
    )


def test_weights_may_be_given_as_values():
    model = SLIQClassifier(pruning=None).fit([[1], [1], [2]], list("abb"), sample_weight=[5, 2, 1])
    assert [node.counts for node in model.tree_.nodes] == [(5, 3), (5, 2), (0, 1)]


def test_a_class_with_no_weight_is_still_a_class():
    rows = pd.DataFrame({"x": [1, 2, 3], "y": list("abc"), "n": [4, 4, 0]})
    model = SLIQClassifier(class_weight="balanced").fit(rows, "y", sample_weight="n")
    assert model.tree_.classes == ("a", "b", "c")


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("i - 1", "negative number -1"),
        ("nullif(i, 2)", "missing in 1 row"),
        ("if(i = 2, 'nan'::DOUBLE, 1)", "NaN or infinity"),
        ("if(i = 2, 'inf'::DOUBLE, 1)", "NaN or infinity"),
        ("if(i = 2, '-inf'::DOUBLE, 1)", "NaN or infinity"),
        ("0", "zero in every row"),
        ("1e300", "adds up to"),
        ("'heavy'", "must be a number"),
    ],
)
def test_bad_weights_are_refused_by_name(weight, message):
    query = f"SELECT i AS x, i % 2 AS y, {weight} AS n FROM range(6) AS t(i)"
    source = sqltree.connect(duckdb.connect()).sql(query)
    with pytest.raises(ValueError, match=f"'n'.*{message}"):
        SLIQClassifier().fit(source, "y", sample_weight="n")


def test_a_fractional_min_samples_leaf_is_a_share_of_all_weight():
    rows = create_aggregated_rows(2)
    tree = fit_tree(
        SLIQClassifier, rows, {"min_samples_leaf": 0.1, "pruning": None}, sample_weight="n"
    )
    smallest = min(tree.nodes[leaf].rows for leaf in tree.leaves)
    assert 0.1 <= smallest / rows.n.sum() < 0.2
