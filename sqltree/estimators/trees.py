"""The single-tree estimators. Constructors only store their parameters, and `fit` validates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

lazy import numpy as np

from sqltree.errors import InputError
from sqltree.estimators.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sqltree.limits import MAX_BINS, MAX_DEPTH
from sqltree.pruning.error_based import PAPER_STRATEGIES
from sqltree.training.algorithms import Algorithm, Id3, Sliq, SliqRegression
from sqltree.training.c45.algorithm import C45
from sqltree.training.fit import Trainer
from sqltree.training.groups import GroupedTrainer
from sqltree.training.mdl import MdlClassification, MdlRegression
from sqltree.training.plan import Settings, TrainingPlan

ClassWeight = Mapping[Any, float] | str | None


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator):
    """The parameters that all single-tree estimators share."""

    max_depth: int | None = None
    min_samples_leaf: float = 1
    max_leaf_nodes: int | None = None
    max_bins: int | None = 256
    pruning: str | None = "mdl"

    _algorithms: ClassVar[Mapping[str | None, type[Algorithm]]]
    """The algorithm for each value of `pruning`."""
    _plan = TrainingPlan()

    def _create_trainer(self) -> Trainer:
        if self.pruning not in tuple(self._algorithms):
            expected = " or ".join(map(repr, self._algorithms))
            raise InputError(f"pruning must be {expected}, not {self.pruning!r}.")
        settings = Settings(**validate_parameters(self.get_params()), plan=self._plan)
        return GroupedTrainer(settings, self._algorithms[self.pruning])


@dataclass(kw_only=True, eq=False, repr=False)
class SLIQClassifier(Estimator, ClassifierMixin):
    """A binary classification tree, pruned by minimum description length.

    Args:
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_leaf_nodes: Keep the best subtree with at most this many leaves.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
        pruning: "mdl", the SLIQ paper's "full", "partial" or "hybrid", or None.
        size_penalty: How much accuracy a larger tree must gain under "mdl". 0 keeps every split
            that the data supports.
        max_node_samples: The number of rows on which a large node's split is chosen. None uses
            every row. Counts always come from all rows.
        class_weight: "balanced", or a mapping from class to weight.
        costs: The cost of each error, as `costs[true][predicted]`.
        monotonic_cst: A mapping from feature name to 1 (the positive class's probability never
            decreases with it) or -1, or a sequence of 1, 0 and -1 with a value per feature.
        forced_splits: The top of the tree, as a nested mapping of `feature`, optionally
            `threshold` or `categories`, and optionally `left` and `right`.
    """

    _algorithms = frozendict(
        {"mdl": MdlClassification} | dict.fromkeys((*PAPER_STRATEGIES, None), Sliq)
    )

    size_penalty: float = 1.0
    max_node_samples: int | None = 1_000_000
    class_weight: ClassWeight = None
    costs: Any = None
    monotonic_cst: Any = None
    forced_splits: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class SLIQRegressor(Estimator, RegressorMixin):
    """A binary regression tree, grown by variance and pruned by minimum description length.

    Args:
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_leaf_nodes: Keep the best subtree with at most this many leaves.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
        pruning: "mdl" or None.
        size_penalty: How much accuracy a larger tree must gain under "mdl". 0 keeps every split
            that the data supports.
        max_node_samples: The number of rows on which a large node's split is chosen. None uses
            every row. Counts always come from all rows.
        monotonic_cst: A mapping from feature name to 1 (the prediction never decreases with it)
            or -1, or a sequence of 1, 0 and -1 with a value for each feature.
        forced_splits: The top of the tree, as a nested mapping of `feature`, optionally
            `threshold` or `categories`, and optionally `left` and `right`.
    """

    _algorithms = frozendict({"mdl": MdlRegression, None: SliqRegression})

    size_penalty: float = 1.0
    max_node_samples: int | None = 1_000_000
    monotonic_cst: Any = None
    forced_splits: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class ID3Classifier(Estimator, ClassifierMixin):
    """A tree with a branch per value, grown by information gain and never pruned.

    Args:
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in a leaf or, if below 1, a fraction of all rows.
        max_leaf_nodes: Keep the best subtree with at most this many leaves.
        max_bins: The number of ranges into which an ordered feature is divided.
        pruning: None.
        class_weight: "balanced", or a mapping from class to weight.
        costs: The cost of each error, as `costs[true][predicted]`.
    """

    _algorithms = frozendict({None: Id3})

    max_bins: int | None = 5
    pruning: str | None = None
    class_weight: ClassWeight = None
    costs: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class C45Classifier(Estimator, ClassifierMixin):
    """Quinlan's C4.5, release 8.

    Args:
        max_depth: The maximum number of splits on a path. None sets no limit.
        min_samples_leaf: The minimum rows in two branches of a split or, if below 1, a fraction
            of all rows.
        max_leaf_nodes: Keep the best subtree with at most this many leaves.
        max_bins: The maximum number of bins per ordered feature. None tries every threshold.
        pruning: "error" or None.
        confidence: The confidence level of the error estimates. A lower value prunes more.
        subtree_raising: Whether pruning may replace a node by its heaviest branch.
        class_weight: "balanced", or a mapping from class to weight.
        costs: The cost of each error, as `costs[true][predicted]`.
    """

    _algorithms = frozendict({"error": C45, None: C45})

    min_samples_leaf: float = 2
    pruning: str | None = "error"
    confidence: float = 0.25
    subtree_raising: bool = True
    class_weight: ClassWeight = None
    costs: Any = None


@dataclass(frozen=True)
class _Rule:
    """The valid values of a parameter."""

    expected: str
    is_valid: Callable[[Any], bool]
    convert: Callable[[Any], Any]


def _require_integer(low: int, high: int, *, optional: bool = True) -> _Rule:
    def is_valid(value: Any) -> bool:
        return optional if value is None else _is_number(value, Integral) and low <= value <= high

    expected = f"{'None or ' if optional else ''}a whole number from {low} to {high:,}"
    return _Rule(expected, is_valid, lambda value: None if value is None else int(value))


def _require_real(expected: str, is_in_range: Callable[[Any], bool]) -> _Rule:
    return _Rule(expected, lambda value: _is_number(value, Real) and is_in_range(value), float)


def _require_size(*names: str) -> _Rule:
    """Accept None, a count, a fraction or one of `names`. The type tells counts from fractions."""

    def is_valid(value: Any) -> bool:
        if _is_number(value, Real):
            return bool(0 < value <= (10**15 if _is_number(value, Integral) else 1))
        return value is None or (isinstance(value, str) and value in names)

    def convert_size(value: Any) -> Any:
        if _is_number(value, Real):
            return int(value) if _is_number(value, Integral) else float(value)
        return value

    expected = ", ".join(["None", *map(repr, names), "a count or a fraction of at most 1.0"])
    return _Rule(expected, is_valid, convert_size)


def _is_number(value: object, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


_BOOLEAN = _Rule("True or False", lambda value: isinstance(value, bool | np.bool_), bool)
_RULES = {
    "max_depth": _require_integer(0, MAX_DEPTH),
    "max_bins": _require_integer(2, MAX_BINS),
    "max_leaf_nodes": _require_integer(1, 10**9),
    "max_node_samples": _require_integer(100, 10**15),
    "min_samples_leaf": _require_real(
        "a number of rows, or a fraction below 1", lambda value: 0 < value < 1e15
    ),
    "confidence": _require_real("above 0 and at most 0.5", lambda value: 0 < value <= 0.5),
    "size_penalty": _require_real("a number from 0 to 1,000", lambda value: 0 <= value <= 1000),
    "subtree_raising": _BOOLEAN,
    "early_stopping": _BOOLEAN,
    "n_estimators": _require_integer(1, 100_000, optional=False),
    "max_rows": _require_integer(100, 10**15),
    "random_state": _require_integer(0, 2**63 - 1),
    "max_features": _require_size("sqrt", "log2"),
    "max_samples": _require_size(),
    "learning_rate": _require_real("above 0 and at most 1", lambda value: 0 < value <= 1),
    "l2_regularization": _require_real("a number from 0 to 1e15", lambda value: 0 <= value <= 1e15),
}


def validate_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters` with normalized types, or raise an `InputError` that names one."""
    validated = dict(parameters)
    for name, value in parameters.items():
        if rule := _RULES.get(name):
            if not rule.is_valid(value):
                raise InputError(f"{name} must be {rule.expected}, not {value!r}.")
            validated[name] = rule.convert(value)
    return validated
