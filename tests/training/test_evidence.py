"""Weights and copied rows are not evidence, and identifiers stay out of the model."""

import numpy as np
import pandas as pd
import pytest

import sqltree
from sqltree import C45Classifier, ID3Classifier, SLIQClassifier, SLIQRegressor

ROW_COUNT = 3000


def create_step_rows(seed=0, row_count=ROW_COUNT):
    """P(y) is 0.8 where a > 0.5, and 0.2 elsewhere."""
    random = np.random.default_rng(seed)
    a, b, draw = random.random((3, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": (draw < np.where(a > 0.5, 0.8, 0.2)).astype(int)})


def list_splits(model):
    return [node.split for node in model.tree_.nodes]


@pytest.mark.parametrize("estimator", [SLIQClassifier, SLIQRegressor, C45Classifier])
@pytest.mark.parametrize("scale", [10, 1 / ROW_COUNT])
def test_constant_weights_give_the_unweighted_tree(estimator, scale):
    rows = create_step_rows()
    model = estimator().fit(rows.assign(w=scale), "y", sample_weight="w")
    assert list_splits(model) == list_splits(estimator().fit(rows, "y"))
    assert model.tree_.nodes[0].rows == pytest.approx(scale * ROW_COUNT)


@pytest.mark.parametrize(("low", "high"), [(1, 19), (500, 1500)])
@pytest.mark.parametrize("features", [["a"], ["a", "b"]])
def test_random_weights_grow_no_noise(low, high, features):
    rows = create_step_rows()
    rows["w"] = np.random.default_rng(1).integers(low, high + 1, ROW_COUNT)
    model = SLIQClassifier().fit(rows, "y", sample_weight="w", features=features)
    assert len(model.tree_.leaves) <= 3
    assert model.tree_.nodes[0].rows == rows.w.sum()
    assert model.score(create_step_rows(seed=2), "y", np.ones(ROW_COUNT)) > 0.78


def test_survey_weights_on_few_categories_grow_no_noise():
    random = np.random.default_rng(3)
    rows = pd.DataFrame(random.integers(0, 4, (ROW_COUNT, 3)), columns=list("abc"))
    rows["y"] = random.random(ROW_COUNT) < np.where(rows.a > 1, 0.8, 0.2)
    rows["w"] = random.integers(500, 1500, ROW_COUNT)
    assert len(SLIQClassifier().fit(rows, "y", sample_weight="w").tree_.leaves) == 2


def test_copied_rows_give_the_tree_of_the_originals():
    rows = create_step_rows(row_count=1000)
    model = SLIQClassifier().fit(pd.concat([rows] * 5, ignore_index=True), "y")
    assert list_splits(model) == list_splits(SLIQClassifier().fit(rows, "y"))
    assert model.tree_.nodes[0].rows == 5000


def test_one_very_frequent_row_takes_no_evidence_from_the_others():
    rows = create_step_rows(row_count=1000)
    inactive = pd.DataFrame({"a": 0.0, "b": 0.0, "y": [0] * 4000})
    model = SLIQClassifier().fit(pd.concat([rows, inactive], ignore_index=True), "y")
    assert model.score(create_step_rows(seed=2), "y") > 0.77


def test_weight_type_overrides_the_inference():
    rows = create_step_rows(row_count=300).assign(w=20)
    sizes = {
        name: len(SLIQClassifier().fit(rows, "y", sample_weight="w", weight_type=name).tree_.leaves)
        for name in ("frequency", "importance")
    }
    assert sizes["importance"] < 5 < 20 < sizes["frequency"]
    with pytest.raises(sqltree.SqlTreeError, match="weight_type"):
        SLIQClassifier().fit(rows, "y", weight_type="counts")


def test_a_table_of_few_possible_vectors_keeps_its_evidence():
    a, b = np.arange(2000) % 2, np.arange(2000) // 2 % 2
    rows = pd.DataFrame({"a": a, "b": b, "y": a ^ b})
    tree = SLIQClassifier().fit(rows, "y").tree_
    assert (len(tree.leaves), tree.cautions) == (4, ())


def test_a_repeated_category_is_not_an_identifier():
    codes = np.arange(2000) % 200
    rows = pd.DataFrame({"zip": [f"z{code}" for code in codes], "y": codes % 7 < 3})
    assert len(SLIQClassifier().fit(rows, "y").tree_.leaves) == 2


@pytest.mark.parametrize(
    ("model", "address_count", "copy_count"),
    [
        (SLIQClassifier(), 300, 2),
        (SLIQClassifier(), 300, 5),
        (SLIQClassifier(pruning=None), 300, 2),
        (ID3Classifier(), 300, 5),
        (ID3Classifier(), 40, 1),
    ],
)
def test_addresses_stay_out_of_the_model_file(tmp_path, model, address_count, copy_count):
    rows = create_step_rows(row_count=address_count)
    rows["email"] = [f"user{index}@example.com" for index in range(address_count)]
    rows = pd.concat([rows] * copy_count, ignore_index=True)
    model.fit(rows, "y").save(tmp_path / "model.json")
    assert "@example.com" not in (tmp_path / "model.json").read_text()
    assert sqltree.describe(rows, "y")["email"].note.startswith("identifier")


def test_a_rival_keeps_no_list_of_many_values(tmp_path):
    rows = create_step_rows()
    rows["email"] = [f"user{index % 30}@example.com" for index in range(ROW_COUNT)]
    model = SLIQClassifier(max_depth=1).fit(rows, "y")
    model.save(tmp_path / "model.json")
    assert "@example.com" not in (tmp_path / "model.json").read_text()
    assert len(model.tree_.nodes[0].rivals) == 2


@pytest.mark.parametrize("value", ["3", "false", 1])
def test_subtree_raising_must_be_a_boolean(value):
    with pytest.raises(sqltree.SqlTreeError, match="subtree_raising"):
        C45Classifier(subtree_raising=value).fit(create_step_rows(row_count=20), "y")
