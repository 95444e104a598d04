"""C4.5, release 8: gain ratio, fractional rows for missing values, and error-based pruning."""

from dataclasses import dataclass

from sqlglot import exp

from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.pruning.error_based import ErrorBasedPruner, collapse_subtrees, compute_extra_errors
from sqltree.queries.expressions import build_column, build_from_item, build_number, build_select
from sqltree.queries.template import Placeholder, fill_expression, fill_template
from sqltree.training.algorithms import Algorithm
from sqltree.training.c45.router import RowRouter
from sqltree.training.c45.subtree_raising import SubtreeRaisingEvaluator
from sqltree.training.c45.thresholds import center_thresholds
from sqltree.training.criteria import Entropy, build_x_log_x
from sqltree.training.dataset import MissingValueRule, SplitShapes, build_code_column
from sqltree.training.policies import WEIGHT_TOLERANCE, SplitSelector

_HIGH_CARDINALITY_FRACTION = 0.3


@dataclass
class GainRatioSelector(SplitSelector):
    """Selects the highest gain ratio among the splits with at least the average gain."""

    high_cardinality: list[int]
    """The attributes that are left out of the average."""

    def build_min_side_rows(self) -> exp.Expr:
        return fill_expression(
            "greatest(least((left_rows + right_rows) * $fraction, 25), $minimum) - $tolerance",
            fraction=0.1 / self.criterion.objective.sum_count,
            minimum=float(self.min_leaf_rows),
            tolerance=WEIGHT_TOLERANCE,
        )

    def build_min_large_branches(self) -> exp.Expr:
        return build_number(2)

    def select_best_splits(self, candidates: exp.Query, **overrides: Placeholder) -> exp.Query:
        left, right = (build_x_log_x(build_column(f"{side}_weight")) for side in ("left", "right"))
        query = super().select_best_splits(
            candidates,
            branch_bits=fill_expression("$left + $right", left=left, right=right),
            choice_bits=fill_expression("log2(greatest(threshold_count, 1))"),
        )
        # A threshold is penalized for exactly the number of valid candidates.
        counts = fill_expression(
            """SELECT leaf, attribute, count(gain) AS threshold_count
            FROM scored_candidates GROUP BY leaf, attribute"""
        )
        condition = fill_expression("counts.leaf = best.leaf AND counts.attribute = best.attribute")
        query.append("joins", exp.Join(this=build_from_item(counts, "counts"), on=condition))
        return query

    def rank_splits(self, splits: exp.Query, leaves: exp.Table) -> exp.Query:
        left, right = map(self.criterion.build_weight, ("left", "right"))
        missing = fill_expression("leaves.weight - ($left + $right)", left=left, right=right)
        return fill_template(
            "splits/rank_by_gain_ratio",
            splits=splits,
            leaves=leaves,
            leaf_bits=build_x_log_x(build_column("weight", "leaves")),
            missing_bits=build_x_log_x(missing),
            high_cardinality=[build_number(index) for index in self.high_cardinality or [-1]],
        )


class C45(Algorithm):
    """Quinlan's C4.5."""

    shapes = SplitShapes(multiway=True, missing_values=MissingValueRule.FRACTIONAL)
    criterion_type = Entropy

    def create_selector(self) -> SplitSelector:
        return GainRatioSelector(self.criterion, self.min_leaf_rows, self._find_high_cardinality())

    def prune_tree(self) -> None:
        root, settings = self.root, self.settings
        collapse_subtrees(root, self._count_errors)
        pruner = ErrorBasedPruner(self._estimate_errors, settings.subtree_raising)
        # Pruning as far as possible without the rows leaves a smaller tree to route them through.
        waiting = pruner.prune_subtree(root) if settings.pruning else []
        splits = [node.split for node in root.walk_top_down() if node.split]
        if not waiting and not any(isinstance(split, ThresholdSplit) for split in splits):
            return
        router = RowRouter(self.dataset, {split.attribute for split in splits})
        routed = router.route_tree(root, keeps_rows=bool(waiting))
        center_thresholds(self.dataset, routed.next_keys)
        evaluator = SubtreeRaisingEvaluator(
            self.dataset, self.criterion, router, routed.partition_ids
        )
        evaluator.finish_pruning(pruner, waiting)

    def _find_high_cardinality(self) -> list[int]:
        """Return the attributes whose gain would inflate the average, unless all would."""
        dataset = self.dataset
        limit = _HIGH_CARDINALITY_FRACTION * dataset.total_weight
        # Some codes may be unused, so the code count only rules attributes out.
        indexes = sorted(
            i for i in dataset.categorical if dataset.attributes[i].code_count >= limit
        )
        if indexes:
            text = "count(DISTINCT $code)"
            aggregates = [fill_expression(text, code=build_code_column(i)) for i in indexes]
            [counts] = dataset.tables.engine.run(build_select(aggregates, dataset.table))
            indexes = [i for i, count in zip(indexes, counts, strict=True) if count >= limit]
        return indexes if len(indexes) < len(dataset.attributes) else []

    def _count_errors(self, node: TrainingNode) -> float:
        costs = self.class_weights.costs
        return costs.compute_cost(node.counts, costs.choose_label(node.counts))

    def _estimate_errors(self, node: TrainingNode) -> float:
        errors, weight = self._count_errors(node), self.criterion.compute_weight(node)
        return errors + compute_extra_errors(weight, errors, self.settings.confidence)
