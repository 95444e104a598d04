"""SLIQ under `pruning="mdl"`: description length selects splits, stops growth and prunes.

docs/mdl.md describes the method.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log
from typing import Self, cast

from sqlglot import exp

from sqltree.model.training_node import BinnedSplit, TrainingNode
from sqltree.pruning import mdl
from sqltree.queries.aggregates import Terms
from sqltree.queries.expressions import build_column
from sqltree.queries.template import Placeholder, fill_expression, fill_template, read_template
from sqltree.training.algorithms import Algorithm, Estimates, StepRunner
from sqltree.training.criteria import Entropy, Gini, Variance
from sqltree.training.dataset import BinnedDataset
from sqltree.training.leaf_scan import recount_subtrees
from sqltree.training.objectives import SquaredError
from sqltree.training.plan import Settings
from sqltree.training.policies import WEIGHT_TOLERANCE, SplitSelector, StoppingRule
from sqltree.training.thresholds import measure_gaps, refit_thresholds

_MIN_LEAF_ROWS = 2
_MIN_REGRESSION_BRANCH_ROWS = 5
_MAX_OUTLIERS = 10
_MIN_ROWS_PER_OUTLIER = 20


@dataclass
class NetBitsSelector(SplitSelector):
    """Ranks attributes by `saved_bits`, minus the bits that describe the choice of the split."""

    saved_bits: exp.Expr

    def select_best_splits(self, candidates: exp.Query, **overrides: Placeholder) -> exp.Query:
        # Thresholds between equal classes can tie, and the lowest would remove one class per level.
        balance = fill_expression("CASE WHEN gain > 0 THEN least(left_rows, right_rows) ELSE 0 END")
        return super().select_best_splits(candidates, tie_breakers=[balance], **overrides)

    def rank_splits(self, splits: exp.Query, leaves: exp.Table) -> exp.Query:
        return fill_template(
            "mdl/rank_by_net_bits",
            splits=splits,
            leaves=leaves,
            saved_bits=self.saved_bits,
            rebate=1 - mdl.DISCOUNT,
            discounted_bits=mdl.DISCOUNTED_CHOICE_BITS,
        )


@dataclass
class _RegressionSelector(NetBitsSelector):
    """Also rejects small branches, since variance favors splits that isolate a few outliers.

    Pruning cannot remove such a split once useful ones have grown below it.
    """

    leaves: exp.Table

    def select_best_splits(self, candidates: exp.Query, **overrides: Placeholder) -> exp.Query:
        candidates = cast(
            exp.Query,
            fill_expression(
                """SELECT candidates.*, leaves.impurity / leaves.weight AS leaf_variance
                FROM $candidates AS candidates
                JOIN $leaves AS leaves ON leaves.leaf = candidates.leaf""",
                candidates=candidates,
                leaves=self.leaves,
            ),
        )
        gain = fill_expression(
            read_template("mdl/regression_gain"),
            gain=self.criterion.build_gain(),
            tolerance=WEIGHT_TOLERANCE,
        )
        return super().select_best_splits(candidates, gain=gain, **overrides)

    def build_min_side_rows(self) -> exp.Expr:
        return fill_expression(
            "greatest($minimum, least($preferred, (left_rows + right_rows) / 3) - $tolerance)",
            minimum=super().build_min_side_rows(),
            preferred=_MIN_REGRESSION_BRANCH_ROWS,
            tolerance=WEIGHT_TOLERANCE,
        )


@dataclass
class DescriptionLengthRule(StoppingRule):
    """Stops a branch after several consecutive splits that save no bits."""

    code: mdl.DescriptionLength

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        return self.code.accept_split(node)


class _MdlAlgorithm(Algorithm):
    code: mdl.DescriptionLength

    def __init__(self, dataset: BinnedDataset, settings: Settings, root: TrainingNode) -> None:
        super().__init__(dataset, settings, root)
        self.min_leaf_rows = max(self.min_leaf_rows, _MIN_LEAF_ROWS)

    def create_stopping_rule(self) -> StoppingRule:
        return DescriptionLengthRule(self.settings.max_depth, self.min_leaf_rows, self.code)

    def prune_tree(self) -> None:
        self.code.prune_tree()
        self._prune_for_size()

    @classmethod
    def finish_trees(cls, algorithms: Sequence[Self], run_step: StepRunner) -> None:
        for algorithm in cls._revise_trees(algorithms, run_step):
            compute_impurity = algorithm.criterion.compute_impurity
            for node in algorithm.root.walk_top_down():
                if node.children:
                    total, *parts = map(compute_impurity, (node, *node.children))
                    node.gain = max(total - sum(parts), 0.0)
        run_step(measure_gaps, [each for each in algorithms if each._is_scannable()])

    @classmethod
    @abstractmethod
    def _revise_trees(cls, algorithms: Sequence[Self], run_step: StepRunner) -> list[Self]:
        """Revise the pruned trees from the training rows, and return those that were recounted."""

    def _prune_for_size(self) -> None:
        if self.settings.size_penalty and self.root.children:
            self.code.prune_for_size(self.settings.size_penalty)

    def _is_scannable(self) -> bool:
        leaf_count = sum(not node.children for node in self.root.walk_top_down())
        return leaf_count <= self.dataset.plan.max_scanned_leaves


class MdlClassification(_MdlAlgorithm):
    """Binary splits by Gini for two classes and by entropy for more, ranked in net bits."""

    criterion_type = Gini
    code: mdl.ClassificationCode

    def __init__(self, dataset: BinnedDataset, settings: Settings, root: TrainingNode) -> None:
        super().__init__(dataset, settings, root)
        if dataset.objective.sum_count > 2:
            self.criterion = Entropy(dataset.objective, self.class_weights)
        self.code = mdl.ClassificationCode(root, len(dataset.attributes), self.class_weights.costs)

    def create_selector(self) -> SplitSelector:
        saved_bits: exp.Expr = build_column("gain")
        if isinstance(self.criterion, Gini):
            # This is the chi-square statistic, in bits.
            text = "leaves.weight * gain / leaves.impurity / $factor"
            saved_bits = fill_expression(text, factor=2 * log(2))
        if isinstance(self.criterion, Gini) or self.class_weights.factors:
            # Chi-square and class weights both overstate the evidence of a few rare rows.
            information = Entropy(self.dataset.objective).build_gain()
            saved_bits = fill_expression("least($a, 2 * $b)", a=saved_bits, b=information)
        return NetBitsSelector(self.criterion, self.min_leaf_rows, saved_bits)

    def compute_estimates(self) -> Estimates:
        return self.code.estimate_probabilities(self.class_weights.factors)

    @classmethod
    def _revise_trees(cls, algorithms: Sequence[Self], run_step: StepRunner) -> list[Self]:
        splits = {each: each._list_splits() for each in algorithms if each._refits_thresholds()}
        first = algorithms[0]
        refit = partial(
            refit_thresholds,
            min_leaf_rows=first.min_leaf_rows,
            is_exhaustive=first.settings.max_bins is None,
        )
        run_step(refit, list(splits))
        moved = [each for each in splits if each._list_splits() != splits[each]]
        for algorithm in moved:
            algorithm._prune_for_size()
        return moved

    def _refits_thresholds(self) -> bool:
        dataset, settings = self.dataset, self.settings
        # The refit counts unweighted errors, and knows no constraints.
        is_plain = not self.class_weights.factors and (
            settings.monotonic_cst is None and settings.forced_splits is None
        )
        is_small = not dataset.is_sampled and self.root.rows <= dataset.plan.max_refit_rows
        return is_plain and is_small and self._is_scannable()

    def _list_splits(self) -> list[BinnedSplit | None]:
        return [node.split for node in self.root.walk_top_down()]


class _ClippedSquaredError(SquaredError):
    """The sums of `unclipped`, with the quantized target limited to `low` and `high`."""

    def __init__(self, unclipped: SquaredError, low: int, high: int) -> None:
        vars(self).update(vars(unclipped))
        self.unclipped = unclipped
        self._target = fill_expression("least(greatest(y, $low), $high)", low=low, high=high)

    @property
    def terms(self) -> Terms:
        def clip_target(node: exp.Expr) -> exp.Expr:
            return self._target.copy() if node == build_column("y") else node

        return {name: term and term.transform(clip_target) for name, term in super().terms.items()}


class MdlRegression(_MdlAlgorithm):
    """Binary splits by variance, ranked in net bits and selected with outliers clipped."""

    criterion_type = Variance
    is_regression = True

    def __init__(self, dataset: BinnedDataset, settings: Settings, root: TrainingNode) -> None:
        super().__init__(dataset, settings, root)
        self.code = mdl.RegressionCode(root, len(dataset.attributes))

    @classmethod
    def prepare_dataset(cls, dataset: BinnedDataset) -> BinnedDataset:
        """Clip the few targets that lie further from all others than those others' range."""
        outlier_count = min(_MAX_OUTLIERS, dataset.row_count // _MIN_ROWS_PER_OUTLIER)
        if not outlier_count:
            return dataset
        query = fill_template(
            "mdl/target_extremes", rows=dataset.table, row_count=outlier_count + 1
        )
        [(minimum, low, high, maximum)] = dataset.tables.engine.run(query)
        lower_fence, upper_fence = max(2 * low - high, minimum), min(2 * high - low, maximum)
        # If all other targets are equal, the extreme rows are the only signal.
        if low == high or (lower_fence, upper_fence) == (minimum, maximum):
            return dataset
        objective = cast(SquaredError, dataset.objective)
        return replace(dataset, objective=_ClippedSquaredError(objective, lower_fence, upper_fence))

    def create_selector(self) -> SplitSelector:
        text = "-leaves.weight / 2 * log2(greatest(1 - gain / leaves.impurity, 1e-6))"
        saved_bits, leaves = fill_expression(text), self.dataset.tables.table("leaves")
        return _RegressionSelector(self.criterion, self.min_leaf_rows, saved_bits, leaves)

    @classmethod
    def _revise_trees(cls, algorithms: Sequence[Self], run_step: StepRunner) -> list[Self]:
        recounted = []
        for algorithm in algorithms:
            if isinstance(objective := algorithm.dataset.objective, _ClippedSquaredError):
                unclipped = replace(algorithm.dataset, objective=objective.unclipped)
                recount_subtrees(unclipped, algorithm.root, [algorithm.root])
                recounted.append(algorithm)
        return recounted
