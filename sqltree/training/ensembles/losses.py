"""Boosting's losses as SQL, and the objective and criterion that fit a tree to their gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from sqlglot import exp

from sqltree.model.training_node import TrainingNode
from sqltree.queries.expressions import build_column, build_number, build_sum, build_switch
from sqltree.queries.template import fill_expression, read_template
from sqltree.training.criteria import Criterion
from sqltree.training.monotonic import MonotonicConstraints
from sqltree.training.objectives import Objective, SquaredError

_MAX_SCORE = 100
"""Scores are clipped to this inside `exp`, whose underflow is an error in PostgreSQL."""
_MAX_STEP = 5.0
_MIN_PRIOR = 1e-9
_MIN_L2 = 1e-9
"""Keeps a quotient finite when `l2_regularization` is 0 and the hessians are rounded to 0."""
_CATEGORY_SMOOTHING = 1.0
"""Added to a category's hessian when it is ordered, which moves a rare one towards the middle."""


class Loss(ABC):
    """A loss function of a row's scores. A residual is the negative of a gradient."""

    initial_scores: tuple[float, ...]
    """The best constant of each score. Each iteration adds a tree to each."""
    score_offset = 0.0
    """The model's scores minus the scores in the database."""
    residual_bound = 1.0
    """A power of two that is above the root mean square of the residuals."""
    gain_unit = 1.0
    """The order of magnitude of one row's squared residual."""

    def clip_step(self, step: float) -> float:
        """Return a node's Newton `step`, limited to the range in which it can be trusted."""
        return step

    @abstractmethod
    def build_normalizer(self, scores: Sequence[exp.Expr]) -> exp.Expr:
        """Return the value of the column `normalizer`, which depends on all `scores` of a row."""

    @abstractmethod
    def build_prediction(self, score: exp.Expr, normalizer: exp.Expr) -> exp.Expr:
        """Return the expected target for `score`, given the row's `normalizer`."""

    @abstractmethod
    def build_target(self, score_index: exp.Expr) -> exp.Expr:
        """Return the number that the score at `score_index` should predict."""

    @abstractmethod
    def build_hessian(self) -> exp.Expr | None:
        """Return the second derivative, from the column `prediction`. None stands for 1."""

    @abstractmethod
    def build_row_errors(self, scores: Sequence[exp.Expr]) -> tuple[exp.Expr, exp.Expr]:
        """Return a row's loss, and its mean absolute residual over `scores`."""


class SquaredLoss(Loss):
    """The squared error of the target of `objective`, whose statistics `root` has."""

    def __init__(self, objective: SquaredError, root: TrainingNode) -> None:
        self._step = objective.step
        self.score_offset = objective.origin
        self.initial_scores = (root.mean - objective.origin,)
        self.residual_bound = 2.0 ** math.frexp(max(math.sqrt(root.variance), 1e-100))[1]
        self.gain_unit = root.variance or 1.0

    def build_normalizer(self, scores: Sequence[exp.Expr]) -> exp.Expr:
        return build_number(1)

    def build_prediction(self, score: exp.Expr, normalizer: exp.Expr) -> exp.Expr:
        return score

    def build_target(self, score_index: exp.Expr) -> exp.Expr:
        return fill_expression("CAST(y AS DOUBLE) * $step", step=self._step)

    def build_hessian(self) -> None:
        return None

    def build_row_errors(self, scores: Sequence[exp.Expr]) -> tuple[exp.Expr, exp.Expr]:
        target = self.build_target(build_number(0))
        error = fill_expression("abs($target - $score)", target=target, score=scores[0])
        return fill_expression("$error * $error", error=error), error


class LogLoss(Loss):
    """The log loss for the class `counts`: logistic for two classes, and softmax for more."""

    def __init__(self, counts: Sequence[float]) -> None:
        logs = [math.log(max(count / sum(counts), _MIN_PRIOR)) for count in (*counts, 0)]
        self._is_binary = len(counts) <= 2
        self.initial_scores = (logs[1] - logs[0],) if self._is_binary else tuple(logs[:-1])

    def clip_step(self, step: float) -> float:
        # The step is unbounded where a class is rare, because its hessians are near 0.
        return max(-_MAX_STEP, min(step, _MAX_STEP))

    def build_normalizer(self, scores: Sequence[exp.Expr]) -> exp.Expr:
        return build_number(1) if self._is_binary else build_sum(list(map(_build_exp, scores)))

    def build_prediction(self, score: exp.Expr, normalizer: exp.Expr) -> exp.Expr:
        if self._is_binary:
            return fill_expression("1 / (1 + 1 / $odds)", odds=_build_exp(score))
        return fill_expression("$odds / $total", odds=_build_exp(score), total=normalizer)

    def build_target(self, score_index: exp.Expr) -> exp.Expr:
        label = 1 if self._is_binary else score_index
        return fill_expression("CASE WHEN class = $label THEN 1 ELSE 0 END", label=label)

    def build_hessian(self) -> exp.Expr:
        return fill_expression("prediction * (1 - prediction)")

    def build_row_errors(self, scores: Sequence[exp.Expr]) -> tuple[exp.Expr, exp.Expr]:
        if self._is_binary:
            true_score = fill_expression("(2 * CAST(class AS INT) - 1) * $score", score=scores[0])
        else:
            true_score = build_switch(build_column("class"), enumerate(s.copy() for s in scores))
        probability = self.build_prediction(true_score, self.build_normalizer(scores))
        scale = 1.0 if self._is_binary else 2 / len(scores)
        return (
            fill_expression("-ln($p)", p=probability),
            fill_expression("(1 - $p) * $scale", p=probability, scale=scale),
        )


def _build_exp(score: exp.Expr) -> exp.Expr:
    text = "exp(least(greatest($score, -$limit), $limit))"
    return fill_expression(text, score=score, limit=_MAX_SCORE)


class GradientSums(Objective):
    """The sums of weights, residuals and hessians. A node's `mean` is its Newton step."""

    def __init__(self, loss: Loss, l2_regularization: float) -> None:
        names = ["weight", "residual", *(["hessian"] if loss.build_hessian() else [])]
        self.columns = {name: build_column(name) for name in names}
        self.sum_count = len(names)
        self.loss = loss
        self.l2 = max(l2_regularization, _MIN_L2)
        self.hessian_index = 2 if "hessian" in names else 0

    def build_cell_sums(self) -> list[exp.Expr]:
        return [exp.Sum(this=build_column(name)) for name in self.columns]

    def build_row_weight(self, prefix: str) -> exp.Expr:
        return build_column(f"{prefix}_0")

    def compute_row_weight(self, sums: Sequence[float]) -> float:
        return sums[0]

    def build_step(self, prefix: str, l2: float) -> tuple[exp.Expr, exp.Expr]:
        """Return the numerator and denominator of the step of the sums `<prefix>_k` under `l2`."""
        hessian = build_column(f"{prefix}_{self.hessian_index}")
        return build_column(f"{prefix}_1"), build_sum([hessian, build_number(l2)])

    def build_sort_key(self, ordering: exp.Expr) -> exp.Expr:
        residual, hessian = self.build_step("s", _CATEGORY_SMOOTHING)
        return fill_expression("$residual / $hessian", residual=residual, hessian=hessian)

    def create_node(self, sums: Sequence[float], parent: TrainingNode | None) -> TrainingNode:
        step = sums[1] / (sums[self.hessian_index] + self.l2)
        return TrainingNode(
            tuple(sums), sums[0], parent, parent.depth + 1 if parent else 0, mean=step
        )


@dataclass(frozen=True)
class NewtonGain(Criterion):
    """The second-order gain of Chen and Guestrin's XGBoost."""

    objective: GradientSums

    def build_gain(self) -> exp.Expr:
        columns = {
            f"{side}_{name}": build_column(f"{side}_{index}")
            for side in ("left", "right")
            for name, index in (("residual", 1), ("hessian", self.objective.hessian_index))
        }
        text = read_template("ensembles/newton_gain")
        return fill_expression(text, 0, l2=self.objective.l2, **columns)

    def compute_impurity(self, node: TrainingNode) -> float:
        """Return only a scale for rounding gains, since the sums do not determine the loss."""
        return node.rows * self.objective.loss.gain_unit


class MonotonicSteps(MonotonicConstraints):
    """Compares the Newton steps of a candidate's two sides."""

    def build_fraction(self, prefix: str) -> tuple[exp.Expr, exp.Expr]:
        objective = cast(GradientSums, self.dataset.objective)
        return objective.build_step(prefix, objective.l2)
