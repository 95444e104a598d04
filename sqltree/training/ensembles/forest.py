"""Random forests. The trees of a batch grow in the same statements."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from sqltree.model.schema import Metadata
from sqltree.model.training_node import TrainingNode
from sqltree.model.tree import Aggregation, Model, Tree
from sqltree.queries.expressions import build_column
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.class_list import ClassList
from sqltree.training.class_weights import ClassWeights
from sqltree.training.criteria import Criterion, Gini, Variance
from sqltree.training.decoding import TreeDecoder
from sqltree.training.ensembles.base import (
    DistinctRows,
    EnsembleTrainer,
    add_feature_sampling,
    resolve_sample_size,
    scale_progress,
)
from sqltree.training.grower import Progress, TreeGrower
from sqltree.training.monotonic import MonotonicConstraints, parse_signs
from sqltree.training.objectives import SquaredError
from sqltree.training.policies import Policies, SplitConstraints, SplitSelector, StoppingRule
from sqltree.training.rows import HASH_RANGE, quantize_weight

_MAX_BATCH_CODES = 20_000_000
"""The trees of a batch have at most this many sampled rows times columns, which bounds memory."""
_PRIOR_ROWS = 0.05
"""The weight of the smoothed proportions in a node's estimate. It keeps probabilities above 0."""


@dataclass
class _LeafBudget(StoppingRule):
    """Limits each tree's leaves. A split divides its node's budget by the children's impurity."""

    criterion: Criterion
    max_leaf_count: int | None
    budgets: dict[TrainingNode, int] = field(default_factory=dict)

    def is_open(self, node: TrainingNode) -> bool:
        return self.budgets.get(node, self.max_leaf_count or 2) > 1 and super().is_open(node)

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        if self.max_leaf_count:
            budget = self.budgets.pop(node, self.max_leaf_count)
            left, right = map(self.criterion.compute_impurity, node.children)
            left_budget = 1 + round((budget - 2) * left / (left + right or 1))
            self.budgets[node.children[0]] = left_budget
            self.budgets[node.children[1]] = budget - left_budget
        return is_admissible


class ForestTrainer(EnsembleTrainer):
    """Fits a random forest by Gini impurity or variance."""

    def _grow_ensemble(
        self, rows: DistinctRows, metadata: Metadata, weights: ClassWeights, progress: Progress
    ) -> Model:
        settings = self.settings
        objective = copy.copy(rows.dataset.objective)
        objective.columns = objective.columns | {"weight": build_column("weight")}
        dataset = replace(rows.dataset, objective=objective)
        criterion = (Variance if self.is_regression else Gini)(objective, weights)
        stopping = _LeafBudget(
            settings.max_depth, rows.min_leaf_rows, criterion, settings.max_leaf_nodes
        )
        signs = parse_signs(settings.monotonic_cst, metadata)
        constraints = MonotonicConstraints(dataset, signs) if signs else SplitConstraints()
        constraints = add_feature_sampling(constraints, rows, settings.max_features)
        selector = SplitSelector(criterion, rows.min_leaf_rows)
        class_list = ClassList(dataset)
        grower = TreeGrower(class_list, Policies(selector, stopping, constraints, rival_count=0))

        sample_size = resolve_sample_size(settings.max_samples, rows.observation_count)
        tree_codes = min(sample_size, rows.row_count) * (len(dataset.columns) + objective.sum_count)
        batch_count = math.ceil(settings.n_estimators * tree_codes / _MAX_BATCH_CODES)
        batch_size = math.ceil(settings.n_estimators / batch_count)
        trees: list[Tree] = []
        while size := min(batch_size, settings.n_estimators - len(trees)):
            # A tree whose sample is empty has no root, so the next batch draws it again.
            roots = class_list.load_rows(_draw_samples(rows, size, max(sample_size, 1)))
            start, length = (count / settings.n_estimators for count in (len(trees), size))
            grower.grow_trees(roots, scale_progress(progress, start, length))
            stopping.budgets.clear()
            decoder = TreeDecoder(dataset, list(roots.values()))
            for root in roots.values():
                estimates = {node: _compute_estimate(node) for node in root.walk_top_down()}
                nodes = decoder.decode_nodes(root, estimates, weights.costs)
                trees.append(Tree(metadata, nodes))
        return Model(metadata, tuple(trees), Aggregation.MEAN)


def _draw_samples(rows: DistinctRows, tree_count: int, sample_size: float) -> exp.Query:
    """Return the query for `tree_count` new samples, whose weights estimate those of all rows."""
    tables, objective = rows.dataset.tables, rows.dataset.objective
    seeds = [(root_id, rows.draw_seed(), rows.draw_seed()) for root_id in range(tree_count)]
    tables.send_rows("tree_seeds", dict.fromkeys(("leaf", "multiplier", "addend"), "INT"), seeds)
    weight = fill_expression("draw_count * weight / mean")
    if isinstance(objective, SquaredError):
        text = "CAST(greatest(floor($weight / $step + 0.5), 1) AS BIGINT)"
        weight = fill_expression(text, weight=weight, step=objective.weight_step)
    else:
        weight = quantize_weight(weight, rows.dataset.weight_quantum)
    return fill_template(
        "ensembles/bootstrap_samples",
        distinct_rows=rows.table,
        trees=tables.table("tree_seeds"),
        rate=rows.build_sampling_rate(rows.observation_counts, sample_size),
        prime=HASH_RANGE,
        weight=weight,
        columns=[build_column(rows.target_name), *rows.code_columns],
    )


def _compute_estimate(node: TrainingNode) -> tuple[float, ...]:
    pairs: Sequence[tuple[float, float]] = list(zip(node.counts, node.smoothed, strict=True))
    total = node.rows + _PRIOR_ROWS
    return tuple((count + _PRIOR_ROWS * prior) / total for count, prior in pairs) or (node.mean,)
