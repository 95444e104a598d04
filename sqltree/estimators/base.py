"""`BaseEstimator`, the public API of every model, and the methods that fit and save a model.

Each method validates its arguments and delegates. The methods that use a fitted model are in
`prediction.py`, `inspection.py` and `editing.py`.
"""

import copy
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Self, cast

import duckdb
lazy from numpy.typing import NDArray
lazy from sklearn.utils import ClassifierTags, RegressorTags

from sqltree.atomic_write import PathName, write_text
from sqltree.engines.base import Trace
from sqltree.errors import InputError, emit_warning, mask_secrets
from sqltree.estimators.editing import EditingMethods
from sqltree.estimators.inspection import InspectionMethods
from sqltree.estimators.prediction import PredictionMethods
from sqltree.estimators.state import EstimatorState
from sqltree.model.labels import get_positive_class, relabel_nodes
from sqltree.model.tree import Model
from sqltree.sources.database import Database
from sqltree.sources.holdouts import Key
from sqltree.sources.inputs import convert_feature_columns, get_reading_cautions, open_input
from sqltree.sources.source import Source
from sqltree.training.fit import Trainer
from sqltree.training.monotonic import enforce_monotonicity
from sqltree.training.roles import ColumnNames, assign_roles
lazy from sqltree.evaluation import (
    CrossValidation,
    cross_validate_estimator,
    score_model,
    validate_metric,
)
lazy from sqltree.model.serialization import encode_model
lazy from sqltree.prediction.arrays import convert_class_labels, predict_estimates, predict_labels
lazy from sqltree.prediction.catalog import store_model
lazy from sqltree.prediction.inputs import open_model_input
lazy from sqltree.rendering.terminal import show_progress


class BaseEstimator(PredictionMethods, InspectionMethods, EditingMethods):
    """The methods and attributes that every estimator has.

    A subclass declares its parameters in its constructor, implements `_create_trainer`, and also
    inherits `ClassifierMixin` or `RegressorMixin`.
    """

    def _create_trainer(self) -> Trainer:
        """Validate the parameters, and return the training algorithm that they describe."""
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        features: ColumnNames = None,
        exclude: ColumnNames = None,
        categorical: ColumnNames = None,
        sample_weight: Any = None,
        weight_type: str = "auto",
        positive: object = None,
        group_by: ColumnNames = None,
        trace: Trace | None = None,
        keep_lists: str | None = None,
    ) -> Self:
        """Fit the model in the database that holds the rows, and return the estimator.

        Each caution about the data is issued as a `SqlTreeWarning`.

        Args:
            X: A source from `connect` or `read`, a DuckDB relation, a pandas, Polars or Arrow
                table, or an array.
            y: The target's column name or, for in-memory data, its values.
            features: The columns to use. None uses every column that has no other role.
            exclude: The columns not to use.
            categorical: The columns to split by value instead of by order.
            sample_weight: The weights' column name or, for in-memory data, their values. A column
                name is saved, and later evaluation uses that column by default.
            weight_type: "frequency" if a weight counts repeated rows, "importance" if only the
                ratios of weights matter, or "auto" to infer it from the data.
            positive: The class of interest, which is saved with the model. The default is the
                rarer of two classes.
            group_by: The columns for each of whose values a separate tree is fitted. NULL is
                a value. One more tree, fitted to all rows, scores unseen values.
            trace: A function that is called with each SQL statement.
            keep_lists: A prefix `p`, to keep the temporary tables `p_attribute_lists` and
                `p_class_list`.
        """
        if keep_lists is not None and not isinstance(X, Source | duckdb.DuckDBPyRelation):
            raise InputError(
                "keep_lists needs a connection that outlives the fit. "
                "Use connect(...).table or .sql, not in-memory data."
            )
        if positive is not None and isinstance(self, RegressorMixin):
            raise InputError(f"positive={positive!r} needs a classifier, not a regression model.")
        trainer = self._create_trainer()
        with (
            open_input(X, target=_require_target(y), weight=sample_weight) as (source, columns),
            source.engine.enable_trace(trace),
            show_progress(shown=source.engine.trace is None) as progress,
        ):
            holdout = source.record_holdout(columns["target"].name)
            group_by = _list_names(group_by)
            reserved = [each.name for each in (*columns.values(), *map(source.column, group_by))]
            source, categorical = convert_feature_columns(source, reserved, categorical)
            roles = assign_roles(
                source,
                **columns,
                features=features,
                exclude=exclude,
                categorical=categorical,
                weight_type=weight_type,
                group_by=group_by,
                positive=positive,
            )
            model = trainer.fit_model(source, roles, progress, keep_lists)
        has_weight_column = isinstance(sample_weight, str | Integral)
        used_names = [model.target.name, *(feature.name for feature in model.features)]
        model = model.replace_metadata(
            cautions=model.metadata.cautions + get_reading_cautions(source, used_names),
            learner=type(self).__name__,
            parameters=_convert_to_json(self.get_params()),
            positive=get_positive_class(model, positive),
            source=mask_secrets(source.origin.name) if isinstance(X, Source) else None,
            holdout=holdout,
            reading_options=dict(source.reading_options),
            weight_column=columns["weight"].name if has_weight_column else None,
        )
        self._set_model(enforce_monotonicity(model))
        for caution in model.metadata.cautions:
            emit_warning(caution)
        return self

    def cross_validate(
        self,
        X: Any,
        y: Any,
        *,
        folds: int = 5,
        key: Key = None,
        seed: int = 0,
        metric: str | None = None,
        sizes: Iterable[int] | None = None,
        sample_weight: Any = None,
        **fit_options: Any,
    ) -> CrossValidation[Self]:
        """Cross-validate the model, and find a tree's best size. The result holds a fitted copy.

        Args:
            X: The rows, as in `fit`.
            y: The target, as in `fit`.
            folds: The number of folds.
            key: The columns whose hash assigns a row to a fold. None hashes the whole row.
            seed: The seed of the hash.
            metric: The metric that selects the best size.
            sizes: The numbers of leaves to compare.
            sample_weight: As in `fit`.
            **fit_options: Other arguments of `fit`, such as `features` and `group_by`.
        """
        metric = validate_metric(metric, regression=isinstance(self, RegressorMixin))
        with open_input(X, target=_require_target(y), weight=sample_weight) as (source, roles):
            weight = roles["weight"].name if "weight" in roles else None

            def fit_copy(rows: Source, full_model: Model | None) -> Any:
                estimator = copy.copy(self)
                if full_model:
                    changes = self._create_trainer().get_fold_parameters(full_model.classes)
                    estimator.set_params(**changes)
                estimator.fit(rows, roles["target"].name, sample_weight=weight, **fit_options)
                if not isinstance(sample_weight, str | Integral):
                    estimator._set_model(estimator.model_.replace_metadata(weight_column=None))
                return estimator

            return cross_validate_estimator(
                fit_copy,
                source,
                weight=weight,
                fold_count=folds,
                key=key,
                seed=seed,
                metric=metric,
                sizes=sizes,
            )

    def save(
        self, where: PathName | Database, name: str | None = None, *, replace: bool = False
    ) -> None:
        """Write the model to a JSON file, or store it in a DuckDB database.

        Args:
            where: The file's path, or a writable DuckDB database from `connect`.
            name: The model's name in a database. The default is the target's name.
            replace: Whether to overwrite an existing model.
        """
        model = self.model_
        if isinstance(where, Database):
            name = model.target.name if name is None else name
            store_model(where.engine, name, model, replace=replace)
        elif name is None:
            write_text(where, encode_model(model), replace=replace)
        else:
            raise InputError(
                "To store a model by name, pass sqltree.connect(..., read_only=False), not a path."
            )


class ClassifierMixin(EstimatorState):
    """The methods and attributes that only classifiers have."""

    @property
    def classes_(self) -> NDArray[Any]:
        """The class labels in ascending order, in the target's type."""
        return convert_class_labels(self.model_)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's predicted class, in the target's type.

        Args:
            X: The rows, in any form that `fit` accepts. Columns are matched by name.
        """
        with open_model_input(self.model_, X) as (source, _):
            return cast("NDArray[Any]", self.classes_[predict_labels(self.model_, source)])

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return each row's probability of each of `classes_`.

        Args:
            X: The rows, in any form that `fit` accepts. Columns are matched by name.
        """
        with open_model_input(self.model_, X) as (source, _):
            return predict_estimates(self.model_, source)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows that have a target.

        Args:
            X: The rows, in any form that `fit` accepts.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
        """
        return score_model(self.model_, X, y, sample_weight)

    def set_threshold(self, probability: float | None) -> Self:
        """Set the decision threshold of a two-class model, and return the estimator.

        The threshold is saved with the model, and applies to predictions, metrics, rules and
        SQL. It takes precedence over `costs` and `class_weight`, and changes no probability.

        Args:
            probability: The positive class is predicted if its probability is at least this.
                None restores the default decision, the class with the lowest expected cost.
        """
        model = self.model_
        if len(model.classes) != 2:
            raise InputError(
                f"A threshold needs two classes, but {model.target.name!r} has "
                f"{len(model.classes):,}. Use `costs` instead."
            )
        is_number = isinstance(probability, Real) and not isinstance(probability, bool)
        if probability is not None and not (is_number and 0 <= probability <= 1):
            raise InputError(f"The threshold must be from 0 to 1, not {probability!r}.")
        model = model.replace_metadata(
            threshold=None if probability is None else float(probability),
            positive=get_positive_class(model),
        )
        return self._set_model(relabel_nodes(model))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags


class RegressorMixin(EstimatorState):
    """The methods that only regressors have."""

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's predicted number.

        Args:
            X: The rows, in any form that `fit` accepts. Columns are matched by name.
        """
        with open_model_input(self.model_, X) as (source, _):
            return predict_estimates(self.model_, source)[:, 0]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return R² on the rows that have a target.

        Args:
            X: The rows, in any form that `fit` accepts.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
        """
        return score_model(self.model_, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _list_names(names: ColumnNames) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(map(str, names))


def _require_target(y: Any) -> Any:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    return y


def _convert_to_json(value: Any) -> Any:
    """Convert a parameter's value to the types that JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, str | bool | int | float | None):
        return value
    if isinstance(value, Iterable):
        return [_convert_to_json(item) for item in value]
    return float(value) if hasattr(value, "__float__") else str(value)
