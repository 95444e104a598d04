"""An estimator's parameters and fitted model, and scikit-learn's protocol for both.

scikit-learn is optional, so nothing inherits from it. Only its own callers trigger its import.
"""

import copy
import inspect
from dataclasses import replace
from typing import Any, ClassVar, Self

lazy import numpy as np
lazy from numpy.typing import NDArray
lazy from sklearn.utils import InputTags, Tags, TargetTags
lazy from sklearn.utils.metadata_routing import UNCHANGED, MetadataRequest

from sqltree.errors import InputError, NotFittedError, build_not_found_error
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import Aggregation, Model, Tree
from sqltree.rendering.text import PrintableTree


class SingleTreeError(InputError, AttributeError):
    """`tree_` was read on a model that has several trees. `hasattr` returns False for it."""


class EstimatorState:
    """The state of `BaseEstimator`: the constructor's parameters and the fitted `Model`."""

    _model: Model
    _tree_estimator_type: ClassVar[type[EstimatorState] | None] = None
    """The type of each of an ensemble's `estimators_`."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters by name.

        Args:
            deep: Ignored, because no parameter is an estimator. scikit-learn passes it.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **parameters: Any) -> Self:
        """Change constructor parameters, and return the estimator. `fit` validates the values.

        Args:
            **parameters: The new values by name.
        """
        known = self.get_params()
        if unknown := sorted(parameters.keys() - known.keys()):
            raise build_not_found_error("parameter", unknown[0], known, type(self).__name__)
        vars(self).update(parameters)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    @property
    def model_(self) -> Model:
        """The fitted model as immutable data: its `trees`, and its `metadata` and fit record."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    @property
    def tree_(self) -> Tree:
        """The only tree of a model that is neither an ensemble nor grouped. It prints as text."""
        model = self.model_
        try:
            return model.get_single_tree("tree_")
        except InputError as error:
            raise SingleTreeError(str(error)) from None

    @property
    def estimators_(self) -> list[Any]:
        """A fitted single-tree estimator for each tree.

        In a grouped model they follow `model_.group_keys`, and the last is fitted to all rows.
        In a boosted model they are regressors that predict each tree's additive score.
        """
        model = self.model_
        metadata, template = model.metadata, self
        if self._tree_estimator_type:
            template = self._tree_estimator_type()
            metadata = replace(metadata, learner=type(template).__name__, parameters={})
        if model.aggregation is Aggregation.SUM:
            metadata = replace(
                metadata,
                target=Column(model.target.name, DataType.FLOAT64),
                classes=(),
                decision_costs=(),
                positive=None,
                threshold=None,
            )
        return [template.with_tree(Tree(metadata, tree.nodes)) for tree in model.trees]

    @property
    def n_features_in_(self) -> int:
        """The number of candidate feature columns in the fit."""
        return len(self.model_.metadata.inputs)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The names of the candidate feature columns, in the order that an array must have."""
        return np.array(self.model_.metadata.inputs, dtype=object)

    def get_n_leaves(self) -> int:
        """Return the number of leaves, summed over all trees."""
        return sum(len(tree.leaves) for tree in self.model_.trees)

    def get_depth(self) -> int:
        """Return the depth of the deepest leaf of any tree. The root has depth 0."""
        return max(max(tree.depths) for tree in self.model_.trees)

    def with_tree(self, tree: Tree) -> Self:
        """Return a copy of this estimator whose fitted model is one tree.

        Args:
            tree: The tree, such as a modified `tree_`.
        """
        return self._copy_with_model(Model.from_tree(tree))

    def _copy_with_model(self, model: Model) -> Self:
        return copy.copy(self)._set_model(model)

    def _set_model(self, model: Model) -> Self:
        trees = tuple(PrintableTree(model.metadata, tree.nodes) for tree in model.trees)
        self._model = replace(model, trees=trees)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=True),
            input_tags=InputTags(allow_nan=True, string=True, sparse=True),
        )

    def get_metadata_routing(self) -> Any:
        """Return the `MetadataRequest` from which scikit-learn routes `sample_weight`."""
        request = MetadataRequest(owner=type(self).__name__)
        stored = getattr(self, "_metadata_request", None)
        for method in ("fit", "score"):
            alias = getattr(stored, method).requests["sample_weight"] if stored else None
            getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether scikit-learn routes `sample_weight` to `fit`, and return the estimator.

        Args:
            sample_weight: True, False, the name to route from, or None to raise if it is passed.
        """
        return self._set_request("fit", sample_weight)

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether scikit-learn routes `sample_weight` to `score`, and return the estimator.

        Args:
            sample_weight: True, False, the name to route from, or None to raise if it is passed.
        """
        return self._set_request("score", sample_weight)

    def _set_request(self, method: str, alias: bool | str | None) -> Self:
        if alias != UNCHANGED:
            request = self.get_metadata_routing()
            getattr(request, method).add_request(param="sample_weight", alias=alias)
            # `sklearn.clone` copies the attribute that has this name.
            self._metadata_request = request
        return self
