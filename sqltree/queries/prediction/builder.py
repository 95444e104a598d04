"""The one generator of scoring SQL, for single trees, grouped trees and ensembles."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from sqlglot import exp

from sqltree.model.tree import Aggregation
from sqltree.queries.dialects import build_aliases
from sqltree.queries.expressions import add_parentheses, build_number, build_sum
from sqltree.queries.prediction.case import (
    FractionalPredictor,
    build_tree_case,
    find_fractional_nodes,
    find_terminal_nodes,
)
from sqltree.queries.prediction.router import Router

type ExtraColumns = Callable[[PredictionBuilder], Mapping[str, exp.Expr]]
"""Builds further output columns, by their preferred names."""

# PostgreSQL raises an error when exp() or a division overflows or underflows.
_MAX_EXPONENT = 300.0


class PredictionBuilder(Router):
    """Builds one scoring query. Request expressions, then pass them to `build_select`.

    It takes the arguments of `Router`.
    """

    is_fractional = True
    """If set to False before use, a row that C4.5 would divide takes its node's own estimate."""

    @cached_property
    def terminal_nodes(self) -> list[int]:
        """The ids of the nodes at which a row can terminate."""
        return find_terminal_nodes(self.tree)

    @cached_property
    def fractional_nodes(self) -> frozenset[int]:
        """The ids of the nodes at which a row is divided among all branches."""
        is_possible = self.is_fractional and not self.model.is_ensemble
        return find_fractional_nodes(self.tree) if is_possible else frozenset()

    def build_tree_index(self) -> exp.Expr:
        """Build the index in `model.trees` of the tree that serves the row's group."""
        return self.build_group_case(build_number)

    def build_leaf(self) -> exp.Expr:
        """Build the id of the row's terminal node within its own tree. Not for ensembles."""
        if not self.model.is_grouped:
            return self.build_node_id()
        local_ids = {
            root + node_id: node_id
            for root, tree in zip(self.roots, self.model.trees, strict=True)
            for node_id in find_terminal_nodes(tree)
        }
        return self.build_lookup(local_ids, build_number)

    def build_ensemble_leaves(self) -> list[exp.Expr]:
        """Build the id of the row's leaf in each tree."""
        trees = self.model.trees
        return [build_tree_case(tree, 0, self.conditions, build_number) for tree in trees]

    def build_scores(self) -> list[exp.Expr]:
        """Build a boosted model's raw scores, one for each of `model.initial_scores`."""
        return [score.copy() for score in self._scores]

    def build_estimates(self) -> list[exp.Expr]:
        """Build the probability of each class, or the predicted number alone."""
        return [estimate.copy() for estimate in self._estimates]

    def build_class_index(self) -> exp.Expr:
        """Build the index of the predicted class."""
        return self._choose_class([build_number(i) for i in range(len(self.model.classes))])

    def build_prediction(self) -> exp.Expr:
        """Build the predicted number, or the predicted class in the target's type."""
        if self.model.is_regression:
            return self.build_estimates()[0]
        labels = [
            self.dialect.build_constant(text, self.model.target) for text in self.model.classes
        ]
        return self._choose_class(labels)

    def build_outputs(self, extra: ExtraColumns | None = None) -> list[exp.Expr]:
        """Build the prediction, leaf, probabilities and `extra`, under names that no input has."""
        outputs = [("prediction", self.build_prediction())]
        if not self.model.is_ensemble:
            outputs.append(("leaf", self.build_leaf()))
        names = (f"probability_{label}" for label in self.model.classes)
        outputs += zip(names, self.build_estimates(), strict=False)
        outputs += extra(self).items() if extra else ()
        return build_aliases({self.names.claim(name): value for name, value in outputs})

    @cached_property
    def _undivided_nodes(self) -> list[int]:
        return [node_id for node_id in self.terminal_nodes if node_id not in self.fractional_nodes]

    @cached_property
    def _estimates(self) -> list[exp.Expr]:
        if not self.model.is_ensemble:
            return list(map(self._build_tree_estimate, range(len(self.model.classes) or 1)))
        if self.model.aggregation is Aggregation.MEAN:
            estimates = self._build_forest_estimates()
        elif self.model.is_regression:
            return self._scores
        else:
            estimates = self._build_softmax()
        return [self.add_column(f"estimate_{i}", value) for i, value in enumerate(estimates)]

    def _build_tree_estimate(self, index: int) -> exp.Expr:
        nodes = self.tree.nodes
        estimate = self.build_double_lookup(
            {node_id: nodes[node_id].estimate[index] for node_id in self._undivided_nodes}
        )
        if not self.fractional_nodes:
            return estimate
        predictor = FractionalPredictor(self.tree, self.conditions, index)
        mixture = self.build_group_case(lambda i: predictor.build_estimate(self.roots[i]))
        if not self.model.is_regression:
            # Fractions that sum to 1 can round to just above it.
            mixture = self.dialect.build_least([mixture, self.dialect.build_double(1.0)])
        value = exp.Coalesce(this=estimate, expressions=[mixture])
        return self.add_column(f"estimate_{index}", value)

    def _build_forest_estimates(self) -> list[exp.Expr]:
        # Of two classes, only the second is summed: the first is its complement.
        first = int(len(self.model.classes) == 2)
        nodes = self.tree.nodes
        vectors = {leaf: dict(enumerate(nodes[leaf].estimate[first:])) for leaf in self.tree.leaves}
        totals = self.build_sums(vectors, len(nodes[0].estimate) - first)
        tree_count = self.dialect.build_double(float(len(self.model.trees)))
        if first:
            total = add_parentheses(self.add_column("total", totals[0]))
            totals = [exp.Sub(this=tree_count.copy(), expression=total.copy()), total]
        return [_divide(total, tree_count.copy()) for total in totals]

    @cached_property
    def _scores(self) -> list[exp.Expr]:
        initial_scores = self.model.initial_scores
        vectors = {
            root + leaf: {index % len(initial_scores): tree.nodes[leaf].estimate[0]}
            for index, (root, tree) in enumerate(zip(self.roots, self.model.trees, strict=True))
            for leaf in tree.leaves
        }
        totals = self.build_sums(vectors, len(initial_scores))
        return [
            self.add_column(f"score_{i}", build_sum([total, self.dialect.build_double(initial)]))
            for i, (total, initial) in enumerate(zip(totals, initial_scores, strict=True))
        ]

    def _build_class_scores(self) -> list[exp.Expr]:
        """Build a boosted classifier's score for each class. Log odds are relative to class 0."""
        scores = self.build_scores()
        has_log_odds = len(scores) < len(self.model.classes)
        return [self.dialect.build_double(0.0), *scores] if has_log_odds else scores

    def _build_softmax(self) -> list[exp.Expr]:
        scores = self._build_class_scores()
        indexes = range(len(scores))
        if self.is_scalar or len(scores) == 2:
            # 1 / sum(exp(other - own)) does not repeat every tree for the maximum.
            return [
                _divide(
                    self.dialect.build_double(1.0),
                    build_sum(
                        [self.dialect.build_double(1.0)]
                        + [self._build_exp(scores[j], scores[i]) for j in indexes if j != i]
                    ),
                )
                for i in indexes
            ]
        maximum = self.add_column("max_score", self.dialect.build_greatest(self.build_scores()))
        terms = [self.add_column(f"exp_{i}", self._build_exp(scores[i], maximum)) for i in indexes]
        total = self.add_column("exp_sum", build_sum([term.copy() for term in terms]))
        return [_divide(term, total.copy()) for term in terms]

    def _build_exp(self, score: exp.Expr, reference: exp.Expr) -> exp.Expr:
        """Build `exp(score - reference)`, with the exponent clipped."""
        dialect = self.dialect
        exponent: exp.Expr = exp.Sub(
            this=score.copy(), expression=add_parentheses(reference.copy())
        )
        exponent = dialect.build_least([exponent, dialect.build_double(_MAX_EXPONENT)])
        return exp.Exp(
            this=dialect.build_greatest([exponent, dialect.build_double(-_MAX_EXPONENT)])
        )

    def _choose_class(self, results: Sequence[exp.Expr]) -> exp.Expr:
        """Build the element of `results` for the predicted class."""
        if len(results) == 1:
            return results[0]
        if self.model.is_ensemble:
            return self._apply_decision_rule(results)
        labels = {node_id: self.tree.nodes[node_id].label or 0 for node_id in self._undivided_nodes}
        result = self.build_lookup(labels, lambda label: results[label].copy())
        if not self.fractional_nodes:
            return result
        return exp.Coalesce(this=result, expressions=[self._apply_decision_rule(results)])

    def _apply_decision_rule(self, results: Sequence[exp.Expr]) -> exp.Expr:
        """Build the SQL equivalent of `labels.choose_label`."""
        threshold, positive = self.model.metadata.threshold, self.model.metadata.positive
        if threshold is not None and positive is not None:
            probability = self._estimates[positive].copy()
            test = exp.GTE(this=probability, expression=self.dialect.build_double(threshold))
            arm = exp.If(this=test, true=results[positive])
            return exp.Case(ifs=[arm], default=results[1 - positive])
        utilities = self._build_utilities()
        if len(results) == 2:
            test_second = exp.GT(this=utilities[1], expression=utilities[0])
            return exp.Case(ifs=[exp.If(this=test_second, true=results[1])], default=results[0])
        best = self.dialect.build_greatest([utility.copy() for utility in utilities])
        arms = [exp.If(this=a, true=b) for a, b in zip(utilities, results, strict=True)]
        return exp.Case(this=self.add_column("max_utility", best), ifs=arms)

    def _build_utilities(self) -> list[exp.Expr]:
        """Build, for each class, the quantity that the predicted class maximizes."""
        cost_rows = self.model.metadata.decision_costs
        if not cost_rows:
            # Raw scores are exact, whereas exp() can differ between engines in its last bit.
            is_boosted = self.model.aggregation is Aggregation.SUM
            return self._build_class_scores() if is_boosted else self.build_estimates()
        return [
            build_sum(
                [
                    exp.Mul(this=probability, expression=self.dialect.build_double(-cost))
                    for probability, cost in zip(self.build_estimates(), costs, strict=True)
                ]
            )
            for costs in zip(*cost_rows, strict=True)
        ]


def _divide(dividend: exp.Expr, divisor: exp.Expr) -> exp.Expr:
    # Both operands are doubles, so `typed` stops sqlglot from adding casts.
    return exp.Div(this=add_parentheses(dividend), expression=add_parentheses(divisor), typed=True)
