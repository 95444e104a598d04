"""Convert trees to rules that partition the rows, with their training and test statistics."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sqltree.errors import InputError
from sqltree.evaluation import Cell, compute_wilson_interval
from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Fallback, Model, Node, RangeSplit, Tree
from sqltree.queries.dialects import get_dialect
from sqltree.queries.prediction.case import find_fractional_nodes, find_terminal_nodes
from sqltree.queries.prediction.explanation import WhereClauseBuilder, build_group_clauses
from sqltree.rendering.phrases import (
    ALL_ROWS,
    LIST_WIDTH,
    format_group_conditions,
    format_path,
    format_terminal_conditions,
)
from sqltree.rendering.views import validate_limit

SORT_ORDERS = ("leaf", "rate")
_Z = 1.959963984540054
# The 97.5% quantile of Student's t as a series in 1 / degrees of freedom. The relative error is
# below 1% from two degrees of freedom.
_T_SERIES = (
    _Z,
    (_Z**3 + _Z) / 4,
    (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
    (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
)


@dataclass(frozen=True)
class Rule:
    """The rows of a leaf, of merged subtrees, or of an inner node's fallback."""

    tree_index: int
    root_ids: tuple[int, ...]
    """The node whose path the rule states, or several merged siblings."""
    node_ids: tuple[int, ...]
    """The nodes where its rows can end: their values of the `leaf` column."""
    is_fallback: bool
    """Whether it takes the rows that have no branch at an inner node."""
    label: int | None
    """The predicted class. None for regression, and for rows that C4.5 splits into fractions."""
    rate_class: int | None
    """The class that `rate` counts. None for regression."""
    rows: float = 0.0
    rate: float | None = None
    """The training rate of `rate_class`, or the mean target. None if `rows` is 0."""
    interval: tuple[float, float] | None = None
    lift: float | None = None
    test_rows: float = 0.0
    test_rate: float | None = None
    cumulative_rows: float = 0.0
    """When sorted by rate, the rows of this rule and of the tree's rules before it."""
    gain: float | None = None
    """The share of the class, or of the target's sum, that is in `cumulative_rows`."""


class RuleSet:
    """The rules of a single or grouped model.

    Args:
        model: The fitted model.
        test_cells: Aggregates of other rows, on which each rule is also measured.
        positive: The class whose rate is reported, in place of the model's positive class.
        merge: Whether to merge sibling subtrees that predict the same class.
        complete: Whether to include every fallback rule, even if no known row needs it.
        sort: "leaf", or "rate" for descending rate within each tree. The default is "rate" if
            `top` is given, else "leaf".
        top: The number of rules to keep for each tree.
        dialect: The SQL dialect of `build_where`.
    """

    def __init__(
        self,
        model: Model,
        test_cells: Sequence[Cell] = (),
        *,
        positive: object = None,
        merge: bool = False,
        complete: bool = False,
        sort: str | None = None,
        top: int | None = None,
        dialect: str = "duckdb",
    ) -> None:
        if model.is_ensemble:
            model.get_single_tree("rules")
        if merge and model.is_regression:
            raise InputError("merge=True needs a classifier, not a regression model.")
        if sort is not None and sort not in SORT_ORDERS:
            raise InputError(f"sort must be 'leaf' or 'rate', not {sort!r}.")
        get_dialect(dialect)
        self.model, self.merge, self._complete, self._dialect = model, merge, complete, dialect
        self._top = validate_limit("top", top, 1)
        self.is_ranked = sort == "rate" or (sort is None and top is not None)
        self.positive = get_positive_class(model, positive)
        self._where_builders: dict[int, WhereClauseBuilder] = {}
        self._test_cells: dict[int, dict[int, list[Cell]]] = defaultdict(lambda: defaultdict(list))
        for cell in test_cells:
            self._test_cells[cell.tree_index][cell.leaf].append(cell)

    @cached_property
    def rules(self) -> list[Rule]:
        """The rules of each tree in turn."""
        tree_count = len(self.model.trees)
        if self.model.is_grouped and not (self._complete or tree_count - 1 in self._test_cells):
            # No training row is in an unseen group.
            tree_count -= 1
        return [*self._build_tree_rules(index)[: self._top] for index in range(tree_count)]

    def format_conditions(self, rule: Rule, list_width: int | None = LIST_WIDTH) -> list[str]:
        """Format the conditions of `rule`, with category lists truncated to `list_width`."""
        tree = self.model.trees[rule.tree_index]
        if rule.is_fallback:
            path = format_terminal_conditions(tree, rule.root_ids[0], list_width)
        else:
            path = format_path(tree, *rule.root_ids, list_width=list_width)
        group = format_group_conditions(self.model, rule.tree_index)
        return group if group and path == [ALL_ROWS] else group + path

    def build_where(self, rule: Rule, separator: str = " ") -> str:
        """Return the SQL condition of `rule`, with `separator` before each AND."""
        index = rule.tree_index
        if index not in self._where_builders:
            self._where_builders[index] = WhereClauseBuilder(self.model.trees[index], self._dialect)
        clauses = build_group_clauses(self.model, index, self._dialect)
        if not clauses or rule.is_fallback or rule.root_ids != (0,):
            builder = self._where_builders[index]
            clauses = clauses + builder.build_clauses(rule.root_ids, terminal=rule.is_fallback)
        return f"{separator}AND ".join(clauses)

    def _build_tree_rules(self, tree_index: int) -> list[Rule]:
        tree = self.model.trees[tree_index]
        labels: dict[tuple[int, ...], int | None] = (
            dict(_merge_siblings(tree))
            if self.merge
            else {(leaf,): tree.nodes[leaf].label for leaf in tree.leaves}
        )
        # A ratio of means is meaningless if the means differ in sign.
        has_ratios = all(min(node.estimate) >= 0 for node in tree.nodes)
        rules = [
            self._build_rule(tree_index, root_ids, label, has_ratios, is_fallback=False)
            for root_ids, label in labels.items()
        ]
        covered_ids = {*rule.node_ids for rule in rules}
        fractional_ids = find_fractional_nodes(tree)
        for node_id in find_terminal_nodes(tree):
            if node_id not in covered_ids and self._needs_fallback_rule(tree_index, node_id):
                label = None if node_id in fractional_ids else tree.nodes[node_id].label
                rule = self._build_rule(tree_index, (node_id,), label, has_ratios, is_fallback=True)
                rules.append(rule)
        rules.sort(key=lambda rule: rule.root_ids)
        if not self.is_ranked:
            return rules
        has_gain = has_ratios and (tree.is_regression or self.positive is not None)
        return _rank_rules(rules, has_gain)

    def _needs_fallback_rule(self, tree_index: int, node_id: int) -> bool:
        split = self.model.trees[tree_index].nodes[node_id].split
        assert split
        has_missing = self.model.features[split.feature].has_missing
        return (
            self._complete
            or (split.missing is Fallback.SPREAD and has_missing)
            or node_id in self._test_cells.get(tree_index, ())
        )

    def _build_rule(
        self,
        tree_index: int,
        root_ids: tuple[int, ...],
        label: int | None,
        has_ratios: bool,
        *,
        is_fallback: bool,
    ) -> Rule:
        tree = self.model.trees[tree_index]
        root = tree.nodes[root_ids[0]]
        node_ids = root_ids if is_fallback else (*[*tree.get_subtree_ids(id_) for id_ in root_ids],)
        rate_class = self.positive
        if rate_class is None:
            rate_class = root.label if label is None else label
        cells_by_node = self._test_cells.get(tree_index, {})
        cells = [*cells_by_node.get(node_id, ()) for node_id in node_ids]
        test_rows = math.fsum(cell.weight for cell in cells)
        class_name = None if rate_class is None else tree.classes[rate_class]
        test_total = math.fsum(cell.get_total(class_name) for cell in cells)
        rule = Rule(tree_index, root_ids, node_ids, is_fallback, label, rate_class)
        rule = replace(
            rule, test_rows=test_rows, test_rate=test_total / test_rows if test_rows else None
        )
        leaves = [tree.nodes[node_id] for node_id in node_ids if not tree.nodes[node_id].children]
        if not (rows := math.fsum(leaf.rows for leaf in leaves)):
            return rule
        if rate_class is None:
            rate = root.estimate[0]
            interval = _compute_mean_interval(rate, root.variance, rows)
        else:
            rate = math.fsum(leaf.counts[rate_class] for leaf in leaves) / rows
            interval = compute_wilson_interval(rate, rows)
        base_rate = get_base_rate(tree, rate_class)
        lift = rate / base_rate if base_rate > 0 and has_ratios else None
        return replace(rule, rows=rows, rate=rate, interval=interval, lift=lift)


def get_base_rate(tree: Tree, class_index: int | None) -> float:
    """Return the training rate of `class_index` in `tree`, or the mean target if it is None."""
    root = tree.nodes[0]
    return root.estimate[0] if class_index is None else root.shares[class_index]


def _rank_rules(rules: list[Rule], has_gain: bool) -> list[Rule]:
    """Sort one tree's `rules` by descending rate, and add their cumulative statistics."""
    total = math.fsum(rule.rows * (rule.rate or 0) for rule in rules)
    ranked, cumulative_rows, cumulative_total = [], 0.0, 0.0
    for rule in sorted(rules, key=lambda rule: (rule.rate is None, -(rule.rate or 0), -rule.rows)):
        cumulative_rows += rule.rows
        cumulative_total += rule.rows * (rule.rate or 0)
        gain = min(cumulative_total / total, 1.0) if has_gain and total else None
        ranked.append(replace(rule, cumulative_rows=cumulative_rows, gain=gain))
    return ranked


def _merge_siblings(tree: Tree) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield each maximal set of sibling subtrees that predict one class, with that class."""
    uniform_labels: dict[int, int] = {}
    for node_id, node in reversed(list(enumerate(tree.nodes))):
        labels = {uniform_labels.get(child) for child in node.children} or {node.label}
        if len(labels) == 1 and (label := labels.pop()) is not None:
            uniform_labels[node_id] = label
    if 0 in uniform_labels:
        yield (0,), uniform_labels[0]
    for node_id, node in enumerate(tree.nodes):
        if node_id not in uniform_labels:
            yield from _group_children(node, uniform_labels)


def _group_children(node: Node, labels: dict[int, int]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Group the children in `labels` by label. Ranges are grouped only if they are adjacent."""
    range_count = len(node.split.cuts) + 1 if isinstance(node.split, RangeSplit) else 0
    groups_by_label: dict[int, list[list[int]]] = defaultdict(list)
    for branch, child in enumerate(node.children):
        if child not in labels:
            continue
        groups = groups_by_label[labels[child]]
        if groups and (branch >= range_count or groups[-1][-1] == node.children[branch - 1]):
            groups[-1].append(child)
        else:
            groups.append([child])
    return ((tuple(group), label) for label, groups in groups_by_label.items() for group in groups)


def _compute_mean_interval(
    mean: float, variance: float, row_count: float
) -> tuple[float, float] | None:
    """Return Student's 95% interval from the population `variance`, or None below three rows."""
    if row_count < 3:
        return None
    degrees_of_freedom = row_count - 1
    quantile = sum(term / degrees_of_freedom**power for power, term in enumerate(_T_SERIES))
    margin = quantile * math.sqrt(variance / degrees_of_freedom)
    return mean - margin, mean + margin
