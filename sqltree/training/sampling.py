"""Grows a large tree in stages: several levels on a row sample, then an exact recount.

A row is kept with probability 1 / stride, by a hash of its values, and then weighs `stride` times
as much. Strides are set per leaf and class, so small leaves and rare classes keep all their rows.
"""

import copy
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from sqlglot import exp

from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.queries.expressions import build_alias, build_cast, build_column, build_select
from sqltree.queries.template import fill_expression
from sqltree.training.algorithms import Algorithm
from sqltree.training.class_list import ClassList
from sqltree.training.criteria import Criterion, Entropy, Variance
from sqltree.training.dataset import build_code, build_code_column
from sqltree.training.grower import Progress, TreeGrower
from sqltree.training.leaf_scan import recount_subtrees, route_rows, set_sums
from sqltree.training.objectives import SquaredError
from sqltree.training.policies import WEIGHT_TOLERANCE, Policies, StoppingRule
from sqltree.training.rows import HASH_RANGE, build_raw_column

_LEAF_SAMPLE_ROWS = 2000
"""A sample is sized to leave about this many rows in each node of its last level."""
_IMBALANCE_TOLERANCE = 4
"""A node is still split on this many times fewer sample rows than an even level would have."""
_RARE_CLASS_FRACTION = 1 / 4
"""The rarest class gets at least this fraction of an equal part of the sample."""
_MIN_SEPARATED_FRACTION = 0.9
_MAX_REGROWN_LEAVES = 256
_ISOLATION_LEVELS = 3
_MAX_SAMPLES_PER_STAGE = 4
"""A stage stores at most about this many times `max_node_samples` rows."""
_MAX_UNSAMPLED_FRACTION = 1 / 8
"""Growing on this fraction of the table costs less than the recount that a sample would need."""


@dataclass(frozen=True)
class _Stratum:
    """How the rows that reach one node are sampled."""

    root_id: int
    strides: tuple[int, ...]
    """One per class, or one for a numeric target, for rows of average weight. 0 keeps all."""
    center: float = 0.0
    spread: float = 0.0
    """The stride of a numeric target shrinks with its distance from `center`, in `spread`s."""


_Strata = Mapping[TrainingNode, _Stratum]


@dataclass
class _SampleStoppingRule(StoppingRule):
    """Defers to the next stage each node that `rule` would split but whose sample is small."""

    rule: StoppingRule
    min_sample_weight: float
    strides: dict[TrainingNode, tuple[int, ...]] = field(default_factory=dict)
    deferred: set[TrainingNode] = field(default_factory=set)

    def is_open(self, node: TrainingNode) -> bool:
        if node in self.strides or node.parent is None:
            return self.rule.is_open(node)
        strides = self.strides[node] = self.strides[node.parent]
        if not self.rule.is_open(node):
            return False
        weights = zip(node.counts or (node.rows,), strides, strict=True)
        if (
            any(strides)
            and sum(w / (stride or 1) for w, stride in weights) < self.min_sample_weight
        ):
            self.deferred.add(node)
        return node not in self.deferred

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        return self.rule.accepts_split(node, is_admissible=is_admissible)


@dataclass
class _LeafBudgetRule(StoppingRule):
    """Closes each node whose whole impurity is below the gain of the weakest split that a tree of
    `max_leaf_nodes` leaves already needs."""

    rule: StoppingRule
    criterion: Criterion
    max_leaf_nodes: int
    _path_gains: dict[TrainingNode, float] = field(default_factory=dict)
    """The lowest gain on the path to each split, which needs its ancestors."""
    _min_gain: float | None = None

    def is_open(self, node: TrainingNode) -> bool:
        if self._min_gain is None:
            gains = (gain for each, gain in self._path_gains.items() if _is_attached(each))
            largest = heapq.nlargest(self.max_leaf_nodes, gains)
            self._min_gain = largest[-1] if len(largest) == self.max_leaf_nodes else 0
        return self.rule.is_open(node) and self.criterion.compute_impurity(node) > self._min_gain

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        before, *after = map(self.criterion.compute_impurity, (node, *node.children))
        limit = self._path_gains.get(node.parent, math.inf) if node.parent else math.inf
        self._path_gains[node], self._min_gain = min(before - sum(after), limit), None
        return self.rule.accepts_split(node, is_admissible=is_admissible)


def _is_attached(node: TrainingNode) -> bool:
    """Return whether `node` is split, and was not discarded when a stage was grown again."""
    has_split = bool(node.children)
    while node.parent and node in node.parent.children:
        node = node.parent
    return has_split and node.parent is None


class SampledGrower:
    """Grows one binary tree on samples of at most about `max_node_samples` rows per node."""

    def __init__(self, algorithm: Algorithm, policies: Policies) -> None:
        dataset, settings = algorithm.dataset, algorithm.settings
        self._algorithm = algorithm
        sample_size, rule = cast(int, settings.max_node_samples), policies.stopping
        if settings.max_leaf_nodes:
            # `cut_back` keeps the subtree with the lowest entropy or variance.
            criterion_type = Entropy if dataset.objective.labels else Variance
            criterion = criterion_type(dataset.objective, policies.selector.criterion.class_weights)
            limits = (rule.max_depth, rule.min_leaf_rows)
            rule = _LeafBudgetRule(*limits, rule, criterion, settings.max_leaf_nodes)
        self._dataset = dataset
        self._policies = policies
        self._sample_size = sample_size
        self._mean_weight = dataset.total_weight / dataset.row_count
        self._leaf_sample_rows = min(sample_size / 16, _LEAF_SAMPLE_ROWS)
        min_weight = self._leaf_sample_rows / _IMBALANCE_TOLERANCE * self._mean_weight
        self._stopping = _SampleStoppingRule(rule.max_depth, rule.min_leaf_rows, rule, min_weight)
        objective = copy.copy(dataset.objective)
        objective.columns = objective.columns | {"weight": build_column("weight")}
        self._class_list = ClassList(replace(dataset, objective=objective))
        self._grower = TreeGrower(self._class_list, replace(policies, stopping=self._stopping))
        self._unsampled: set[TrainingNode] = set()
        self._missed_leaves: set[TrainingNode] = set()

    def grow_tree(self, root: TrainingNode, progress: Progress) -> None:
        """Grow the tree under `root`, whose sums must be exact, reporting levels to `progress`."""
        self._grow_stages(root, [root], progress)
        if not self._missed_leaves or len(_list_leaves([root])) > _MAX_REGROWN_LEAVES:
            return
        # A noise-free boundary lay between two sampled values. Further splits, if necessary past
        # `max_depth`, isolate the rows on its wrong side in small leaves. As in C4.5's windowing,
        # those join the sample and the tree is grown again, so each boundary takes one exact split.
        rule = self._policies.stopping
        if (max_depth := rule.max_depth) is not None:
            rule.max_depth = max_depth + _ISOLATION_LEVELS
            below = set(_list_leaves(self._missed_leaves))
            self._grow_stages(root, [n for n in _list_leaves([root]) if n in below], progress)
            rule.max_depth = max_depth
        stratum, leaves = self._plan_stratum(0, root, self._sample_size), _list_leaves([root])
        strata, budget = dict.fromkeys(leaves, stratum), self._sample_size * self._mean_weight
        for leaf in sorted(leaves, key=lambda leaf: leaf.rows):
            if (budget := budget - leaf.rows) >= 0:
                strata[leaf] = replace(stratum, strides=(0,) * len(stratum.strides))
        self._grow_stages(root, [root], progress, strata)

    def _grow_stages(
        self,
        tree: TrainingNode,
        roots: Sequence[TrainingNode],
        progress: Progress,
        strata: _Strata | None = None,
    ) -> None:
        """Grow the nodes `roots` of `tree`. The first stage samples by `strata`, if given."""
        while roots := list(filter(self._stopping.rule.is_open, roots)):
            root_strata = self._plan_strata(roots)
            self._grow_sample(
                self._select_sample(tree, strata or root_strata), root_strata, progress
            )
            pure, separated = set(filter(_is_pure, _list_leaves(roots))), _find_separated(roots)
            self._recount_subtrees(
                tree, [root for root in roots if self._is_estimated(root, root_strata[root])]
            )
            impure = {leaf for leaf in pure if not _is_pure(leaf)}
            self._missed_leaves |= impure & separated
            continued = impure | self._select_deferred(tree) | self._undo_small_leaves(roots)
            roots, strata = [leaf for leaf in _list_leaves(roots) if leaf in continued], None

    def _select_deferred(self, tree: TrainingNode) -> set[TrainingNode]:
        """Return the deferred nodes, except those far below where pruning already ends `tree`."""
        deferred, settings = self._stopping.deferred, self._algorithm.settings
        if not (deferred and settings.pruning == "mdl" and settings.size_penalty):
            return deferred
        saved = {n: (n.split, n.children, n.rivals, n.gain) for n in tree.walk_top_down()}
        self._algorithm.prune_tree()
        kept = set(tree.walk_top_down())
        for node, state in saved.items():
            node.split, node.children, node.rivals, node.gain = state
        return {node for node in deferred if node.parent in kept}

    def _plan_strata(self, roots: Sequence[TrainingNode]) -> _Strata:
        budget = _MAX_SAMPLES_PER_STAGE * self._sample_size
        row_count = sum(root.rows for root in roots) / self._mean_weight
        if row_count <= min(budget, _MAX_UNSAMPLED_FRACTION * self._dataset.row_count):
            self._unsampled.update(roots)
        size = max(min(self._sample_size, budget / len(roots)), self._leaf_sample_rows)
        return {root: self._plan_stratum(index, root, size) for index, root in enumerate(roots)}

    def _plan_stratum(self, root_id: int, root: TrainingNode, size: float) -> _Stratum:
        if (max_depth := self._policies.stopping.max_depth) is not None:
            # A deep node with few levels left needs fewer rows.
            needed = self._leaf_sample_rows * 2 ** (max_depth - root.depth - 1)
            size = min(size, max(needed, self._sample_size / 4 / 2**root.depth))
        counts = [weight / self._mean_weight for weight in root.counts or (root.rows,)]
        stride = 0 if root in self._unsampled else sum(counts) // size
        min_count = size * _RARE_CLASS_FRACTION / len(counts)
        strides = (int(min(stride, count // min_count)) for count in counts)
        spread = math.sqrt(root.variance)
        return _Stratum(root_id, tuple(s if s > 1 else 0 for s in strides), root.mean, spread)

    def _grow_sample(self, rows: exp.Expr, root_strata: _Strata, progress: Progress) -> None:
        parents = {
            stratum.root_id: root.parent for root, stratum in root_strata.items() if root.parent
        }
        sampled = self._class_list.load_rows(rows, parents)
        roots = {
            stratum.root_id: root
            for root, stratum in root_strata.items()
            if stratum.root_id in sampled
        }
        for root_id, root in roots.items():
            root.make_leaf()
            root.sample_fraction = _compute_sample_fraction(root, root_strata[root].strides)
            set_sums(self._dataset.objective, root, sampled[root_id].sums)
        self._stopping.strides = {root: stratum.strides for root, stratum in root_strata.items()}
        self._stopping.deferred = set()
        self._grower.grow_trees(roots, progress)

    def _is_estimated(self, root: TrainingNode, stratum: _Stratum) -> bool:
        """Bins come from a sample too, so a split at a bin edge has no exact sums either."""
        return any(stratum.strides) or any(
            isinstance(node.split, ThresholdSplit)
            and node.split.value is None
            and node.split.attribute in self._dataset.refined
            for node in root.walk_top_down()
        )

    def _recount_subtrees(self, tree: TrainingNode, roots: Sequence[TrainingNode]) -> None:
        if roots:
            recount_subtrees(self._dataset, tree, roots)
        compute_impurity = self._policies.selector.criterion.compute_impurity
        for node in (*root.walk_top_down() for root in roots):
            node.sample_fraction = 1.0
            if node.children:
                gain = max(compute_impurity(node) - sum(map(compute_impurity, node.children)), 0)
                ratio = gain / node.gain if node.gain else 0
                node.gain, node.rivals = gain, [(s, each * ratio) for s, each in node.rivals]

    def _undo_small_leaves(self, roots: Sequence[TrainingNode]) -> set[TrainingNode]:
        """Undo the splits that break `min_samples_leaf`. Their nodes will use all their rows."""
        minimum = self._stopping.min_leaf_rows - WEIGHT_TOLERANCE
        nodes = (*root.walk_top_down() for root in roots)
        undone = {node for node in nodes if any(child.rows < minimum for child in node.children)}
        for node in undone:
            node.make_leaf()
        undone -= self._unsampled
        self._unsampled |= undone
        return undone

    def _select_sample(self, tree: TrainingNode, strata: _Strata) -> exp.Expr:
        dataset, listed = self._dataset, list(strata.values())
        columns: dict[str, exp.Expr] = {name: build_column(name) for name in dataset.columns}
        # Grid codes are computed after the filter, for the sampled rows only.
        gridded = [i for i in sorted(dataset.refined) if not dataset.attributes[i].join]
        columns |= {build_code_column(i).name: build_code(dataset, i) for i in gridded}
        is_plain = dataset.objective.labels and "weight" not in columns
        min_stride = min(min(each.strides) for each in listed) if is_plain else 0
        if dataset.query and min_stride:
            # This filter applies before rows are coded and routed.
            row_hash = next(
                each.unalias() for each in dataset.query.selects if each.alias_or_name == "row_hash"
            )
            limit = fill_expression(
                "$hash < $limit", hash=row_hash, limit=HASH_RANGE // min_stride + 1
            )
            dataset = replace(dataset, query=dataset.query.where(limit))
        raw_names = (build_raw_column(index).name for index in gridded)
        rows = route_rows(
            dataset, tree, {node: i for i, node in enumerate(strata)}, "row_hash", *raw_names
        )

        stride = self._build_stride(listed)
        weight = fill_expression(
            "$weight * greatest($stride, 1)", weight=columns.get("weight", 1), stride=stride
        )
        is_integer = isinstance(dataset.objective, SquaredError)
        columns["weight"] = build_cast(weight, "BIGINT" if is_integer else "DOUBLE")
        root_id = self._build_lookup([each.root_id for each in listed], build_column("leaf"))
        columns["leaf"] = build_cast(root_id, "INT")
        condition = fill_expression("row_hash * $stride < $limit", stride=stride, limit=HASH_RANGE)
        if not any(any(each.strides) for each in listed):
            condition = fill_expression("leaf IS NOT NULL")
        sample = build_select([exp.Star()], rows).where(condition, copy=False)
        return build_select([build_alias(value, name) for name, value in columns.items()], sample)

    def _build_stride(self, strata: Sequence[_Stratum]) -> exp.Expr:
        """Return a row's stride as a BIGINT, or NULL outside `strata`."""
        objective, leaf = self._dataset.objective, build_column("leaf")
        strides, mean_weight = [*each.strides for each in strata], self._mean_weight
        if isinstance(objective, SquaredError):
            look_up = self._dataset.tables.engine.dialect.index_doubles
            centers = [(each.center - objective.origin) / objective.step for each in strata]
            stride = fill_expression(
                "floor($stride / greatest(abs(y - $center) / $spread, 1))",
                stride=self._build_lookup(strides, leaf),
                center=look_up(centers, leaf),
                spread=look_up([max(each.spread / objective.step, 1.0) for each in strata], leaf),
            )
            mean_weight /= objective.weight_step
        else:
            index = fill_expression("leaf * $count + class", count=objective.sum_count)
            stride = self._build_lookup(strides, index)
        if "weight" in objective.columns:
            # Dividing by the relative weight keeps heavy rows more often.
            text = "floor($stride * ($mean_weight / weight))"
            stride = fill_expression(text, stride=stride, mean_weight=mean_weight)
        return build_cast(stride, "BIGINT")

    def _build_lookup(self, integers: Sequence[int], index: exp.Expr) -> exp.Expr:
        return self._dataset.tables.engine.dialect.index_array(integers, index)


def _list_leaves(roots: Iterable[TrainingNode]) -> list[TrainingNode]:
    return [node for root in roots for node in root.walk_top_down() if not node.children]


def _is_pure(node: TrainingNode) -> bool:
    return node.variance == 0 and sum(count > 0 for count in node.counts) <= 1


def _find_separated(roots: Sequence[TrainingNode]) -> set[TrainingNode]:
    """Return the leaves whose parent has nearly all its weight in pure leaves."""
    pure_weights: dict[TrainingNode, float] = {}
    leaves: set[TrainingNode] = set()
    for node in (*root.walk_bottom_up() for root in roots):
        below = sum(pure_weights[child] for child in node.children)
        pure_weights[node] = node.rows if not node.children and _is_pure(node) else below
        if below >= _MIN_SEPARATED_FRACTION * node.rows:
            leaves.update(node.children)
    return leaves


def _compute_sample_fraction(node: TrainingNode, strides: Sequence[int]) -> float:
    """Return 1 over the factor by which sampling inflates chi-square under the null."""
    present = [(n, stride) for n, stride in zip(node.counts, strides, strict=False) if n]
    if len(present) < 2:
        return 1 / max(*strides, 1)
    inflation = sum((1 - count / node.rows) * (stride or 1) for count, stride in present)
    return min((len(present) - 1) / inflation, 1.0)
