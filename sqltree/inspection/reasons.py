"""The output columns that explain each row's prediction.

A feature's effect is the sum of the changes in the node estimate across that feature's splits on
the row's path (a Saabas contribution). The effects and the root's estimate sum to the leaf's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sqlglot import exp

from sqltree.errors import InputError, LimitError, build_not_found_error
from sqltree.model.conditions import CategoryCondition, Condition, merge_path_conditions
from sqltree.model.labels import get_positive_class
from sqltree.model.tree import Aggregation, Model, Tree
from sqltree.queries.expressions import (
    add_parentheses,
    build_cast,
    build_number,
    build_sum,
    build_switch,
)
from sqltree.queries.literals import build_string
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.prediction.case import check_expression_size, find_terminal_nodes
from sqltree.queries.prediction.explanation import (
    MissingOrUnseenCondition,
    build_missing_or_unseen_text,
    build_ranks,
)
from sqltree.rendering.formatting import format_name
from sqltree.rendering.phrases import (
    format_condition,
    format_fallback,
    format_terminal_conditions,
    is_exclusion_shorter,
    join_conditions,
)

MAX_REASONS = 100
# An ensemble's effects are ranked by comparing every pair of features.
MAX_RANKED_FEATURES = 400
MAX_EFFECT_VALUES = 20_000_000

DIRECTIONS: Mapping[str, Callable[[float], float]] = {
    "increase": lambda effect: effect,
    "decrease": lambda effect: -effect,
    "both": abs,
}
"""For each direction, the key by which effects rank. Only a positive key gives a reason."""

type _ReasonColumns = tuple[exp.Expr, exp.Expr, exp.Expr]
"""The feature name, text and effect of the reason of one rank."""


@dataclass(frozen=True)
class Reasons:
    """Builds the columns `feature_1`, `reason_1`, `effect_1`, `feature_2` and so on.

    Args:
        count: The number of reasons for each row.
        positive: The class to explain. By default it is the model's positive class, or each row's
            predicted class if the model has none.
        direction: A key of `DIRECTIONS`. By default "increase" for a classifier, else "both".
        texts: By feature name, the text that replaces the generated reason.
    """

    count: int
    positive: object = None
    direction: str | None = None
    texts: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.count, "__index__") or not 0 <= self.count <= MAX_REASONS:
            raise InputError(
                f"reasons must be an integer from 0 to {MAX_REASONS}, not {self.count!r}."
            )
        if self.direction not in (None, *DIRECTIONS):
            raise InputError(
                f"direction must be 'increase', 'decrease' or 'both', not {self.direction!r}."
            )
        texts = {} if self.texts is None else self.texts
        if not isinstance(texts, Mapping) or not all(isinstance(x, str) for x in texts.values()):
            raise InputError(f"reason_texts must map feature names to strings, not {texts!r}.")

    def __call__(self, builder: PredictionBuilder) -> dict[str, exp.Expr]:
        model = builder.model
        names = [*(feature.name for feature in model.features), *model.metadata.inputs]
        for name in self.texts or ():
            if name not in names:
                raise build_not_found_error("feature", str(name), names, "the model (reason_texts)")
        explainer = (_EnsembleExplainer if model.is_ensemble else _TreeExplainer)(
            builder,
            get_positive_class(model, self.positive),
            self.direction or ("both" if model.is_regression else "increase"),
            self.texts or {},
        )
        columns = explainer.build_summary(self.count)
        for rank in range(1, self.count + 1):
            reason = explainer.build_reason(rank) or (
                build_cast(exp.Null(), type_name) for type_name in ("TEXT", "TEXT", "DOUBLE")
            )
            prefixes = ("feature", "reason", "effect")
            columns |= {f"{prefix}_{rank}": x for prefix, x in zip(prefixes, reason, strict=True)}
        return columns


def compute_effects(tree: Tree, node_id: int, estimate_index: int) -> dict[int, float]:
    """Return, by feature index, the change in `estimate[estimate_index]` on the path to a node."""
    effects: dict[int, float] = defaultdict(float)
    for parent_id, branch in tree.get_path(node_id):
        parent = tree.nodes[parent_id]
        assert parent.split
        child_estimate = tree.nodes[parent.children[branch]].estimate[estimate_index]
        effects[parent.split.feature] += child_estimate - parent.estimate[estimate_index]
    return effects


@dataclass
class _Explainer:
    builder: PredictionBuilder
    class_index: int | None
    direction: str
    texts: Mapping[str, str]

    @property
    def model(self) -> Model:
        return self.builder.model

    def get_feature_name(self, feature: int) -> str:
        return self.model.features[feature].name


class _TreeExplainer(_Explainer):
    """Explains a single or grouped tree. Every column is a lookup on the terminal node."""

    def build_summary(self, reason_count: int) -> dict[str, exp.Expr]:
        check_expression_size(self.builder.tree, "Explaining predictions")
        paths = {
            root + node_id: join_conditions(format_terminal_conditions(tree, node_id))
            for root, tree in zip(self.builder.roots, self.model.trees, strict=True)
            for node_id in find_terminal_nodes(tree)
        }
        return {"path": self.builder.build_lookup(paths, build_string)}

    def build_reason(self, rank: int) -> _ReasonColumns | None:
        builder = self.builder
        reasons = {
            node_id: ranked[rank - 1]
            for node_id, ranked in self._ranked_reasons.items()
            if rank <= len(ranked)
        }
        can_change_class = self.class_index is None and builder.fractional_nodes
        if not (reasons or (can_change_class and rank == 1)):
            return None
        conditions = {node_id: condition for node_id, (condition, _) in reasons.items()}
        names = {node_id: self.get_feature_name(x.feature) for node_id, x in conditions.items()}
        effects = {node_id: effect for node_id, (_, effect) in reasons.items()}
        columns = (
            builder.build_lookup(names, build_string),
            self._build_text(conditions),
            builder.build_double_lookup(effects) if effects else build_cast(exp.Null(), "DOUBLE"),
        )
        return self._replace_if_class_changes(columns, rank) if can_change_class else columns

    @cached_property
    def _ranked_reasons(self) -> dict[int, list[tuple[Condition, float]]]:
        tree, get_key = self.builder.tree, DIRECTIONS[self.direction]
        ranked_reasons = {}
        for node_id in self.builder.terminal_nodes:
            index = tree.nodes[node_id].label if self.class_index is None else self.class_index
            effects = compute_effects(tree, node_id, index or 0)
            reasons = [(x, effects[x.feature]) for x in merge_path_conditions(tree, node_id)]
            reasons.sort(key=lambda reason: -get_key(reason[1]))
            ranked_reasons[node_id] = [reason for reason in reasons if get_key(reason[1]) > 0]
        return ranked_reasons

    def _build_text(self, conditions: Mapping[int, Condition]) -> exp.Expr:
        """Build the text of each node's condition, or say that the value is missing or unseen."""
        builder = self.builder
        texts, exceptions = {}, {}
        for node_id, condition in conditions.items():
            name = self.get_feature_name(condition.feature)
            if name in self.texts:
                texts[node_id] = self.texts[name]
                continue
            texts[node_id] = format_condition(builder.tree, replace(condition, missing=False))
            if exception := _find_missing_or_unseen(condition):
                exceptions[node_id] = exception
        text = builder.build_lookup(texts, build_string)
        if not exceptions:
            return text
        exception_text = builder.build_lookup(
            exceptions,
            lambda x: build_missing_or_unseen_text(
                builder.conditions, x, format_name(self.get_feature_name(x.feature))
            ),
        )
        return exp.Coalesce(this=exception_text, expressions=[text])

    def _replace_if_class_changes(self, columns: _ReasonColumns, rank: int) -> _ReasonColumns:
        """Give a divided row one reason if its predicted class is not that of its node."""
        builder, tree = self.builder, self.builder.tree
        labels, names, texts = {}, {}, {}
        for node_id in sorted(builder.fractional_nodes):
            node = tree.nodes[node_id]
            assert node.split
            labels[node_id] = node.label or 0
            if rank == 1:
                names[node_id] = name = self.get_feature_name(node.split.feature)
                texts[node_id] = self.texts.get(name, format_fallback(tree, node.split))
        has_changed = exp.NEQ(
            this=add_parentheses(builder.build_lookup(labels, build_number)),
            expression=add_parentheses(builder.build_class_index()),
        )
        name_column, text_column, effect_column = (
            exp.Case(
                ifs=[
                    exp.If(this=has_changed.copy(), true=builder.build_lookup(keys, build_string))
                ],
                default=column,
            )
            for keys, column in zip((names, texts, {}), columns, strict=True)
        )
        return name_column, text_column, effect_column


def _find_missing_or_unseen(condition: Condition) -> MissingOrUnseenCondition | None:
    if (
        isinstance(condition, CategoryCondition)
        and condition.others is not None
        and not is_exclusion_shorter(condition)
    ):
        return MissingOrUnseenCondition(condition.feature, condition.missing, condition.values)
    return MissingOrUnseenCondition(condition.feature, True) if condition.missing else None


class _EnsembleExplainer(_Explainer):
    """Explains an ensemble. Each feature's effects are summed over the trees and ranked in SQL."""

    def build_summary(self, reason_count: int) -> dict[str, exp.Expr]:
        builder, build_double = self.builder, self.builder.dialect.build_double
        if self.model.aggregation is Aggregation.MEAN:
            estimates = builder.build_estimates()
            scores = [estimates[index] for index in self._class_indexes]
        elif len(raw_scores := builder.build_scores()) > 1:
            scores = [raw_scores[index] for index in self._class_indexes]
        else:
            is_negated = self.class_index == 0
            scores = [exp.Neg(this=raw_scores[0])] if is_negated else raw_scores
        baselines = [build_double(self._compute_baseline(index)) for index in self._class_indexes]
        other_effects = [
            exp.Case(
                ifs=[exp.If(this=rank.between(1, reason_count), true=build_double(0.0))],
                default=effect.copy(),
            )
            for rank, effect in zip(self._ranks, self._effects, strict=True)
        ]
        return {
            "score": self._select_class(scores),
            "baseline": self._select_class(baselines),
            "effect_other": build_sum(other_effects or [build_double(0.0)]),
        }

    def build_reason(self, rank: int) -> _ReasonColumns | None:
        if rank > len(self._features):
            return None

        def select_feature(values: Sequence[exp.Expr]) -> exp.Expr:
            pairs = zip(self._ranks, values, strict=True)
            arms = [exp.If(this=each.copy(), true=value.copy()) for each, value in pairs]
            return exp.Case(this=build_number(rank), ifs=arms)

        return (
            select_feature([build_string(self.get_feature_name(x)) for x in self._features]),
            select_feature([self._build_text(feature) for feature in self._features]),
            select_feature(self._effects),
        )

    @cached_property
    def _features(self) -> list[int]:
        return sorted({node.split.feature for node in self.builder.tree.nodes if node.split})

    @cached_property
    def _class_indexes(self) -> Sequence[int]:
        """The classes that some row is explained for, or 0 alone for a regression."""
        if self.class_index is None:
            return range(len(self.model.classes) or 1)
        return [self.class_index]

    @cached_property
    def _predicted_class(self) -> exp.Expr:
        return self.builder.add_column("class", self.builder.build_class_index())

    def _select_class(self, values: Sequence[exp.Expr]) -> exp.Expr:
        if len(values) == 1:
            return values[0]
        return build_switch(self._predicted_class.copy(), enumerate(values))

    def _get_contribution(self, tree_index: int, class_index: int) -> tuple[int, float]:
        """Return the element of a tree's estimates that enters a class's score, and its factor."""
        model = self.model
        if model.aggregation is Aggregation.MEAN:
            return class_index, 1 / len(model.trees)
        if len(model.initial_scores) > 1:
            return 0, float(tree_index % len(model.initial_scores) == class_index)
        return 0, -1.0 if self.class_index == 0 else 1.0

    def _compute_baseline(self, class_index: int) -> float:
        terms = []
        # Initial score i enters a class's score as tree i does.
        for index, score in enumerate(self.model.initial_scores):
            terms.append(score * self._get_contribution(index, class_index)[1])
        for index, tree in enumerate(self.model.trees):
            element, factor = self._get_contribution(index, class_index)
            terms.append(tree.nodes[0].estimate[element] * factor)
        return math.fsum(terms)

    @cached_property
    def _effects(self) -> list[exp.Expr]:
        """The working column that holds the effect of each of `_features`."""
        builder, feature_count = self.builder, len(self._features)
        size = feature_count * len(self._class_indexes)
        if (
            feature_count > MAX_RANKED_FEATURES
            or size * len(builder.tree.leaves) > MAX_EFFECT_VALUES
        ):
            raise LimitError(
                f"Explaining an ensemble is limited to {MAX_RANKED_FEATURES} features and "
                f"{MAX_EFFECT_VALUES:,} combinations of feature, class and leaf, and this model "
                f"has {feature_count:,} and {size * len(builder.tree.leaves):,}. "
                "Pass positive to explain one class, or fit a smaller model."
            )
        if not size:
            return []
        positions = {feature: position for position, feature in enumerate(self._features)}
        vectors: dict[int, dict[int, float]] = {leaf: {} for leaf in builder.tree.leaves}
        for tree_index, tree in enumerate(self.model.trees):
            for class_position, class_index in enumerate(self._class_indexes):
                element, factor = self._get_contribution(tree_index, class_index)
                for leaf in tree.leaves if factor else ():
                    vectors[builder.roots[tree_index] + leaf] |= {
                        class_position * feature_count + positions[feature]: effect * factor
                        for feature, effect in compute_effects(tree, leaf, element).items()
                    }
        sums = builder.build_sums(vectors, size)
        return [
            builder.add_column(f"effect_{index}", self._select_class(sums[index::feature_count]))
            for index in range(feature_count)
        ]

    @cached_property
    def _ranks(self) -> list[exp.Expr]:
        keys: Sequence[exp.Expr] = self._effects
        if self.direction != "increase":
            operator = exp.Abs if self.direction == "both" else exp.Neg
            keys = [operator(this=effect.copy()) for effect in keys]
        return build_ranks(self.builder, keys)

    def _build_text(self, feature: int) -> exp.Expr:
        name = self.get_feature_name(feature)
        if name in self.texts:
            return build_string(self.texts[name])
        missing_text = build_missing_or_unseen_text(
            self.builder.conditions, MissingOrUnseenCondition(feature, True), format_name(name)
        )
        return exp.Coalesce(this=missing_text, expressions=[build_string(format_name(name))])
