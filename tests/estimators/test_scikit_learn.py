"""Compatibility with scikit-learn's checks and meta-estimators."""

import pickle

import pytest
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_iris
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_class_weight_classifiers, check_estimator

import sqltree

X, Y = load_iris(return_X_y=True)
pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")
EXPECTED_FAILURES = {
    "check_estimators_unfitted": "Our NotFittedError cannot inherit from scikit-learn's.",
    "check_n_features_in_after_fitting": "A wrong width is refused without naming the estimator.",
    "check_supervised_y_2d": "A column vector is taken without scikit-learn's own warning class.",
}


@pytest.mark.filterwarnings("ignore:Estimator .* does not inherit")
@pytest.mark.parametrize("estimator_type", [sqltree.SLIQClassifier, sqltree.SLIQRegressor])
def test_check_estimator(estimator_type):
    results = check_estimator(
        estimator_type(max_depth=3), expected_failed_checks=EXPECTED_FAILURES, on_skip=None
    )
    failed = {each["check_name"] for each in results if each["status"] == "xfail"}
    assert failed == EXPECTED_FAILURES.keys()


def test_id3_follows_class_weights_once_its_leaves_are_mixed():
    # Grown to purity, a leaf holds no row of the favoured class for a weight to multiply.
    # scikit-learn's own trees pass because the check sets their min_weight_fraction_leaf.
    with pytest.raises(AssertionError):
        check_class_weight_classifiers("ID3Classifier", sqltree.ID3Classifier())
    check_class_weight_classifiers("ID3Classifier", sqltree.ID3Classifier(min_samples_leaf=5))


def test_pipelines_and_searches():
    pipeline = make_pipeline(StandardScaler(), sqltree.C45Classifier())
    assert cross_val_score(pipeline, X, Y, cv=2, scoring="roc_auc_ovr").min() > 0.9
    search = GridSearchCV(sqltree.SLIQClassifier(), {"max_depth": [1, 2]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"max_depth": 2}


def test_clone_and_pickle():
    model = sqltree.ID3Classifier(max_depth=1).fit(X, Y)
    assert is_classifier(model)
    assert repr(clone(model)) == "ID3Classifier(max_depth=1)"
    assert not hasattr(clone(model), "tree_")
    assert pickle.loads(pickle.dumps(model)).tree_ == model.tree_


def test_metadata_routing_passes_sample_weight_to_fit_and_score():
    weights = (Y != 0).astype(float)
    with config_context(enable_metadata_routing=True):
        model = sqltree.SLIQClassifier(max_depth=1)
        with pytest.raises(UnsetMetadataPassedError, match="set_fit_request"):
            make_pipeline(model).fit(X, Y, sample_weight=weights)
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight="w")
        scores = cross_val_score(model, X, Y, cv=2, params={"sample_weight": weights, "w": weights})
    # Without the weights, one split separates only two of the three classes.
    assert scores.min() > 0.85
