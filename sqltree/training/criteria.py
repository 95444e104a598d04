"""Split criteria: the impurity of a node, and the SQL for a split's decrease in impurity.

To add one, subclass `Criterion` and make it the `criterion_type` of an `Algorithm`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log, log2
from typing import cast

from sqlglot import exp

from sqltree.model.training_node import TrainingNode
from sqltree.queries.expressions import build_alias, build_sum
from sqltree.queries.template import fill_expression, read_template
from sqltree.training.class_weights import ClassWeights
from sqltree.training.objectives import Objective, SquaredError, build_sum_columns


@dataclass(frozen=True)
class Criterion(ABC):
    """Scores a binary split from the sums `left_k` and `right_k` on its two sides."""

    objective: Objective
    class_weights: ClassWeights = field(default_factory=ClassWeights)

    @abstractmethod
    def build_gain(self) -> exp.Expr:
        """Return the decrease in total impurity. It may use the columns of `build_side_sizes`."""

    @abstractmethod
    def compute_impurity(self, node: TrainingNode) -> float:
        """Return the impurity of `node` times its weight, in the unit of the gain."""

    def build_gain_upper_bound(self) -> exp.Expr | None:
        """Return a bound on the gain of the thresholds inside a block `s_k`, if one is known."""
        return None

    def build_side_sizes(self) -> list[exp.Expr]:
        """Return `<side>_rows`, the sample weight, and `<side>_weight`, with class weights."""
        sides = ("left", "right")
        return [
            *(build_alias(self.objective.build_row_weight(s), f"{s}_rows") for s in sides),
            *(build_alias(self.build_weight(side), f"{side}_weight") for side in sides),
        ]

    def build_counts(self, prefix: str) -> list[exp.Expr]:
        """Return the columns `<prefix>_k`, each multiplied by its class weight."""
        columns = build_sum_columns(prefix, self.objective.sum_count)
        if not self.class_weights.factors:
            return columns
        pairs = zip(columns, self.class_weights.factors, strict=True)
        return [fill_expression("$count * $factor", count=n, factor=factor) for n, factor in pairs]

    def build_weight(self, prefix: str) -> exp.Expr:
        """Return the weight of the sums `<prefix>_k`, with class weights."""
        if self.class_weights.factors:
            return build_sum(self.build_counts(prefix))
        return self.objective.build_row_weight(prefix)

    def compute_weight(self, node: TrainingNode) -> float:
        """Return the weight of `node`, with class weights."""
        weights = self.class_weights
        return sum(weights.weight_counts(node.counts)) if weights.factors else node.rows


class Gini(Criterion):
    """Gini impurity."""

    def build_gain(self) -> exp.Expr:
        return self._fill_template("criteria/gini")

    def build_gain_upper_bound(self) -> exp.Expr:
        return self._fill_template("criteria/gini_upper_bound")

    def _fill_template(self, name: str) -> exp.Expr:
        counts = {f"{prefix}_k": self.build_counts(prefix) for prefix in ("left", "right", "s")}
        text, weight = read_template(name), self.build_weight("s")
        return fill_expression(text, self.objective.sum_count, weight=weight, **counts)

    def compute_impurity(self, node: TrainingNode) -> float:
        counts = self.class_weights.weight_counts(node.counts)
        weight = sum(counts)
        return sum(count * (weight - count) for count in counts) / weight


class Entropy(Criterion):
    """Entropy in bits, whose decrease is the information gain."""

    def build_gain(self) -> exp.Expr:
        left, right = self.build_counts("left"), self.build_counts("right")
        both = [build_sum([a.copy(), b.copy()]) for a, b in zip(left, right, strict=True)]
        return fill_expression(
            "$both - $left - $right",
            both=build_entropy(both),
            left=build_entropy(left),
            right=build_entropy(right),
        )

    def compute_impurity(self, node: TrainingNode) -> float:
        counts = self.class_weights.weight_counts(node.counts)
        weight = sum(counts)
        return sum(count * log2(weight / count) for count in counts if count > 0)


class Variance(Criterion):
    """The variance of a numeric target."""

    def build_gain(self) -> exp.Expr:
        objective = cast(SquaredError, self.objective)
        return fill_expression(
            read_template("criteria/variance"),
            left_sum=objective.build_target_sum("left"),
            right_sum=objective.build_target_sum("right"),
        )

    def compute_impurity(self, node: TrainingNode) -> float:
        return node.rows * node.variance


def build_entropy(counts: Sequence[exp.Expr]) -> exp.Expr:
    """Return the entropy of the class `counts` times their total, in bits."""
    total = build_x_log_x(build_sum([count.copy() for count in counts]))
    parts = build_sum([build_x_log_x(count) for count in counts])
    return fill_expression("$total - $parts", total=total, parts=parts)


def build_x_log_x(value: exp.Expr) -> exp.Expr:
    """Return `value * log2(value)`, which is 0 for a `value` of 0."""
    # sqlglot renders `log2` as a logarithm with a base, which takes two logarithms per row.
    return fill_expression("$x * ln(greatest($x, 1e-30)) * $bits", x=value, bits=1 / log(2))
