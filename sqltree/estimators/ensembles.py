"""The ensemble estimators. Constructors only store their parameters, and `fit` validates."""

from dataclasses import dataclass
from typing import Any, ClassVar

from sqltree.estimators.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sqltree.estimators.trees import ClassWeight, SLIQClassifier, SLIQRegressor, validate_parameters
from sqltree.training.ensembles.base import EnsembleSettings, EnsembleTrainer
from sqltree.training.ensembles.boosting import BoostingTrainer
from sqltree.training.ensembles.forest import ForestTrainer
from sqltree.training.fit import Trainer
from sqltree.training.plan import TrainingPlan


@dataclass(kw_only=True, eq=False, repr=False)
class _Ensemble(BaseEstimator):
    n_estimators: int = 100
    max_depth: int | str | None = None
    min_samples_leaf: float = 1
    max_features: int | float | str | None = None
    max_samples: int | float | None = 100_000
    max_rows: int | None = 1_000_000
    max_bins: int | str | None = "auto"
    monotonic_cst: Any = None
    random_state: int | None = 0

    _trainer_type: ClassVar[type[EnsembleTrainer]]
    _automatic_parameters: ClassVar[tuple[str, ...]] = ("max_bins",)
    _plan = TrainingPlan()

    def _create_trainer(self) -> Trainer:
        parameters = self.get_params()
        automatic = [name for name in self._automatic_parameters if str(parameters[name]) == "auto"]
        settings = EnsembleSettings(
            **validate_parameters(parameters | dict.fromkeys(automatic)),
            has_automatic_bins="max_bins" in automatic,
            has_automatic_depth="max_depth" in automatic,
            plan=self._plan,
        )
        return self._trainer_type(settings, isinstance(self, RegressorMixin))


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestClassifier(_Ensemble, ClassifierMixin):
    """The mean of classification trees, each grown on a bootstrap sample and random features.

    Args:
        n_estimators: The number of trees.
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_features: The features tried at each node: a count, a fraction, "sqrt", "log2", or
            None for all.
        max_samples: The size of each tree's sample: a maximum count, a fraction, or None for as
            many rows as the table has.
        max_rows: A larger table is sampled once to about this many rows. None uses every row.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
            "auto" is the square root of the row count, from 64 to 255.
        monotonic_cst: 1 or -1 by feature, for a probability of the positive class that may only
            rise or only fall with it.
        random_state: The seed of all sampling. None means 0.
        max_leaf_nodes: The maximum number of leaves per tree. None sets no limit.
        class_weight: "balanced", or a mapping from class to weight.
        costs: The cost of each error, as `costs[true][predicted]`.
    """

    _trainer_type = ForestTrainer
    _tree_estimator_type = SLIQClassifier

    max_features: int | float | str | None = "sqrt"
    max_leaf_nodes: int | None = 1_000
    class_weight: ClassWeight = None
    costs: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestRegressor(_Ensemble, RegressorMixin):
    """The mean of regression trees, each grown on a bootstrap sample and random features.

    Args:
        n_estimators: The number of trees.
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_features: The features tried at each node: a count, a fraction, "sqrt", "log2", or
            None for all.
        max_samples: The size of each tree's sample: a maximum count, a fraction, or None for as
            many rows as the table has.
        max_rows: A larger table is sampled once to about this many rows. None uses every row.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
            "auto" is the square root of the row count, from 64 to 255.
        monotonic_cst: 1 or -1 by feature, for a prediction that may only rise or only fall with it.
        random_state: The seed of all sampling. None means 0.
        max_leaf_nodes: The maximum number of leaves per tree. None sets no limit.
    """

    _trainer_type = ForestTrainer
    _tree_estimator_type = SLIQRegressor

    max_features: int | float | str | None = 0.5
    max_leaf_nodes: int | None = 1_000


@dataclass(kw_only=True, eq=False, repr=False)
class _Boosting(_Ensemble):
    _trainer_type = BoostingTrainer
    _automatic_parameters = ("max_bins", "max_depth")
    _tree_estimator_type = SLIQRegressor

    max_depth: int | str | None = "auto"
    min_samples_leaf: float = 10
    max_samples: int | float | None = 200_000
    learning_rate: float = 0.2
    l2_regularization: float = 1.0
    early_stopping: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingClassifier(_Boosting, ClassifierMixin):
    """A sum of trees that minimizes the log loss. With over two classes, each has its own trees.

    Args:
        n_estimators: The maximum number of iterations.
        max_depth: The maximum number of splits on a path. None sets no limit. "auto" is 5, or 6
            from 10,000 rows.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_features: The features tried at each node: a count, a fraction, "sqrt", "log2", or
            None for all.
        max_samples: The rows on which the trees of an iteration grow, drawn by their gradients:
            a maximum count, a fraction, or None for all.
        max_rows: A larger table is sampled once to about this many rows. None uses every row.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
            "auto" is the square root of the row count, from 64 to 255.
        monotonic_cst: 1 or -1 by feature, for a probability of the positive class that may only
            rise or only fall with it.
        random_state: The seed of the validation split and of all sampling. None means 0.
        learning_rate: The factor by which each tree's values are multiplied.
        l2_regularization: The penalty on a leaf's squared value.
        early_stopping: Whether to keep only the iterations up to the lowest validation loss.
        class_weight: "balanced", or a mapping from class to weight. It changes the predicted
            class, and no probability.
        costs: The cost of each error, as `costs[true][predicted]`.
    """

    class_weight: ClassWeight = None
    costs: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingRegressor(_Boosting, RegressorMixin):
    """A sum of trees that minimizes the squared error.

    Args:
        n_estimators: The maximum number of iterations.
        max_depth: The maximum number of splits on a path. None sets no limit. "auto" is 5, or 6
            from 10,000 rows.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_features: The features tried at each node: a count, a fraction, "sqrt", "log2", or
            None for all.
        max_samples: The rows on which each tree grows, drawn by their residuals: a maximum count,
            a fraction, or None for all.
        max_rows: A larger table is sampled once to about this many rows. None uses every row.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
            "auto" is the square root of the row count, from 64 to 255.
        monotonic_cst: 1 or -1 by feature, for a prediction that may only rise or only fall with it.
        random_state: The seed of the validation split and of all sampling. None means 0.
        learning_rate: The factor by which each tree's values are multiplied.
        l2_regularization: The penalty on a leaf's squared value.
        early_stopping: Whether to keep only the iterations up to the lowest validation loss.
    """
