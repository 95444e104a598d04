"""Class weights and costs affect splits and decisions, but no count and no probability."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

from sqltree import C45Classifier, ID3Classifier, SLIQClassifier, SqlTreeWarning

CLASSIFIERS = [SLIQClassifier, ID3Classifier, C45Classifier]

# 100 rows with a 30% event rate, and 900 with 1%.
SEGMENTS = pd.DataFrame(
    [("risky", "yes", 30), ("risky", "no", 70), ("safe", "yes", 9), ("safe", "no", 891)],
    columns=["segment", "event", "n"],
)


def fit_segments(model, rows=SEGMENTS):
    return model.fit(rows, "event", sample_weight="n").tree_


def list_decisions(tree):
    return [tree.classes[tree.nodes[leaf].label] for leaf in tree.leaves]


def test_the_default_sees_risk_that_changes_no_decision():
    assert list_decisions(fit_segments(SLIQClassifier())) == ["no", "no"]


@pytest.mark.parametrize("learner", CLASSIFIERS)
def test_balanced_weights_keep_real_counts_and_rates(learner):
    tree = fit_segments(learner(class_weight="balanced"))
    assert list_decisions(tree) == ["yes", "no"]
    assert [node.counts for node in tree.nodes] == [(961, 39), (70, 30), (891, 9)]
    rates = [tree.nodes[leaf].estimate[1] for leaf in tree.leaves]
    assert rates == pytest.approx([0.3, 0.01], abs=0.006)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"costs": {"yes": {"no": 2}}}, ["no", "no"]),
        ({"costs": {"yes": {"no": 3}}}, ["yes", "no"]),
        ({"costs": np.array([[0, 1], [200, 0]])}, ["yes", "yes"]),
        ({"costs": [[50, 51], [13, 10]]}, ["yes", "no"]),
        ({"class_weight": {"yes": 1.5}, "costs": {"yes": {"no": 2}}}, ["yes", "no"]),
        ({"class_weight": {"no": 0}}, ["yes", "yes"]),
    ],
)
def test_the_cheapest_class_is_predicted(parameters, expected):
    assert list_decisions(fit_segments(SLIQClassifier(**parameters))) == expected


def test_error_counting_prunings_count_costs():
    assert list_decisions(fit_segments(SLIQClassifier(pruning="full"))) == ["no"]
    assert list_decisions(
        fit_segments(SLIQClassifier(pruning="full", class_weight="balanced"))
    ) == ["yes", "no"]


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 7.5, 2: 0.3}])
def test_class_weights_choose_the_splits_that_scikit_learn_does(class_weight):
    draw = np.random.default_rng(5)
    X = draw.normal(size=(600, 3)).astype(np.float32)
    y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2] + draw.normal(size=600), [1, 2.2])
    shared = {"max_depth": 3, "min_samples_leaf": 15, "class_weight": class_weight}
    ours = SLIQClassifier(pruning=None, max_bins=None, **shared).fit(X, y)
    theirs = DecisionTreeClassifier(random_state=0, **shared).fit(X, y)
    assert [node.rows for node in ours.tree_.nodes] == list(theirs.tree_.n_node_samples)
    assert list(ours.predict(X)) == list(theirs.predict(X))


@pytest.mark.parametrize(("labels", "key"), [((True, False), True), ((1.0, 0.0), 1), ((7, 3), "7")])
def test_classes_are_named_by_their_values(labels, key):
    rows = SEGMENTS.assign(event=labels * 2)
    tree = fit_segments(SLIQClassifier(class_weight={key: 5}), rows)
    assert [tree.nodes[leaf].label for leaf in tree.leaves] == [1, 0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"class_weight": "even"}, "balanced"),
        ({"class_weight": {"yes": 1e308, "no": 1e-308}}, "class_weight must hold"),
        ({"class_weight": {"yes": -1}}, "0 or more"),
        ({"class_weight": {"yes": 0, "no": 0}}, "every error costs 0"),
        ({"costs": {"yes": {"no": float("nan")}}}, "finite"),
        ({"costs": {"yes": 5}}, "2 by 2"),
        ({"costs": [[0, 1, 1], [1, 0, 1]]}, "2 by 2"),
        ({"costs": 5}, "2 by 2"),
    ],
)
def test_bad_parameters_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        fit_segments(SLIQClassifier(**parameters))


@pytest.mark.parametrize(
    "parameters", [{"class_weight": {"yess": 2}}, {"costs": {"no": {"yess": 2}}}]
)
def test_a_class_that_the_rows_lack_is_a_warning(parameters):
    with pytest.warns(SqlTreeWarning, match="Did you mean 'yes'"):
        tree = fit_segments(SLIQClassifier(**parameters))
    assert list_decisions(tree) == ["no", "no"]
