"""SQL that explains a prediction: a rule's WHERE clause, and the ranking of a row's effects."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from sqlglot import exp

from sqltree.model.conditions import CategoryCondition, Condition, merge_path_conditions
from sqltree.model.tree import CategorySplit, Fallback, Model, RangeSplit, Tree
from sqltree.queries.dialects import get_dialect
from sqltree.queries.expressions import build_number, build_sum
from sqltree.queries.literals import build_string, quote_column
from sqltree.queries.prediction.builder import PredictionBuilder
from sqltree.queries.prediction.case import get_fallbacks
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.prediction.router import build_group_test


class WhereClauseBuilder:
    """Builds readable predicates for a table that has the training columns' types.

    Args:
        tree: The tree whose paths to describe.
        dialect: The name of the SQL dialect.
    """

    def __init__(self, tree: Tree, dialect: str) -> None:
        self._tree, self._dialect = tree, get_dialect(dialect)
        columns = [feature.column for feature in tree.features]
        # Converting NaN to NULL in every comparison would be unreadable, so a clause compares
        # the bare column and tests for NaN separately.
        self._bare_names = {
            each.name for each in columns if each.kind.is_number and not each.levels
        }
        self._exact_conditions = ConditionBuilder(tree, self._dialect, normalize_text=False)
        self._bare_conditions = ConditionBuilder(
            tree,
            self._dialect,
            share=lambda name, value: quote_column(name) if name in self._bare_names else value,
            normalize_text=False,
        )
        self._cache: dict[Condition, str] = {}

    def build_clauses(self, siblings: Sequence[int], *, terminal: bool = False) -> list[str]:
        """Return the clauses whose conjunction selects the rows that reach one of `siblings`.

        Args:
            siblings: The ids of nodes that have the same parent.
            terminal: Whether to select only the rows for which the node's split has no branch.
        """
        clauses = []
        for condition in merge_path_conditions(self._tree, *siblings):
            if condition not in self._cache:
                self._cache[condition] = self._render(self._build_predicate(condition))
            clauses.append(self._cache[condition])
        if terminal and (split := self._tree.nodes[siblings[0]].split):
            predicate = self._exact_conditions.build_branch(split, *get_fallbacks(split))
            clauses.append(self._render(predicate))
        return clauses or [self._render(exp.true())]

    def _render(self, predicate: exp.Expr) -> str:
        # An OR is always parenthesized, so that the text can be combined with other conditions.
        is_disjunction = isinstance(predicate, exp.Or)
        predicate = exp.Paren(this=predicate) if is_disjunction else predicate
        return self._dialect.to_sql(predicate, pretty=False)

    def _build_predicate(self, condition: Condition) -> exp.Expr:
        column = self._tree.features[condition.feature].column
        value = self._bare_conditions.build_value(condition.feature)
        has_value = build_value_predicate(self._bare_conditions, condition)
        is_not_nan = None
        if column.name in self._bare_names:
            is_not_nan = self._dialect.build_nan_test(value.copy(), column.kind)
        if not condition.missing:
            return _join_terms(exp.And, has_value or exp.false(), is_not_nan)
        is_null = exp.Is(
            this=value if column.levels else quote_column(column.name), expression=exp.Null()
        )
        has_value = exp.Paren(this=has_value) if isinstance(has_value, exp.And) else has_value
        return _join_terms(exp.Or, has_value, is_null, is_not_nan and exp.Not(this=is_not_nan))


def build_group_clauses(model: Model, tree_index: int, dialect: str) -> list[str]:
    """Return the clauses whose conjunction selects the rows of `model.trees[tree_index]`."""
    if not model.is_grouped:
        return []
    sql_dialect = get_dialect(dialect)
    conditions = ConditionBuilder(model, sql_dialect, normalize_text=False)
    values = [conditions.convert_column(column) for column in model.group_columns]
    keys = model.group_keys[tree_index : tree_index + 1] or model.group_keys
    tests = [build_group_test(conditions, model.group_columns, values, key) for key in keys]
    if tree_index == len(model.group_keys):
        # NOT would lose the rows for which a comparison is NULL.
        arms = [exp.If(this=test, true=build_number(0)) for test in tests]
        flag = exp.Case(ifs=arms, default=build_number(1)) if arms else build_number(1)
        tests = [exp.EQ(this=flag, expression=build_number(1))]
    return [sql_dialect.to_sql(tests[0], pretty=False)]


def _join_terms(operator: type[exp.Expr], *terms: exp.Expr | None) -> exp.Expr:
    return reduce(lambda left, right: operator(this=left, expression=right), filter(None, terms))


def build_value_predicate(conditions: ConditionBuilder, condition: Condition) -> exp.Expr | None:
    """Build the predicate for the non-missing values that satisfy `condition`, if any can."""
    # Expressed as a branch of a split, it gets exactly the SQL that scoring uses.
    if isinstance(condition, CategoryCondition):
        if not condition.values and condition.others is None:
            return None
        groups, unseen = (condition.values, condition.others or ()), int(condition.others is None)
        category_split = CategorySplit(condition.feature, groups, Fallback.STAY, unseen)
        return conditions.build_branch(category_split, 0)
    if condition.only_missing:
        return None
    thresholds = tuple(bound for bound in (condition.low, condition.high) if bound is not None)
    range_split = RangeSplit(condition.feature, thresholds, Fallback.STAY)
    return conditions.build_branch(range_split, int(condition.low is not None))


class MissingOrUnseenCondition(NamedTuple):
    """How a row can satisfy a condition without having one of the values that it lists."""

    feature: int
    missing: bool
    listed_values: tuple[str, ...] | None = None
    """The condition's values if unseen values satisfy it too, else None."""


def build_missing_or_unseen_text(
    conditions: ConditionBuilder, condition: MissingOrUnseenCondition, feature_name: str
) -> exp.Expr:
    """Build "x is missing", "x is unseen" or NULL, for a row that satisfies `condition`."""
    arms = []
    if condition.missing:
        is_missing = exp.Is(this=conditions.build_value(condition.feature), expression=exp.Null())
        arms.append(exp.If(this=is_missing, true=build_string(f"{feature_name} is missing")))
    if condition.listed_values is None:
        return exp.Case(ifs=arms)
    listed = CategoryCondition(condition.feature, False, condition.listed_values)
    is_listed = build_value_predicate(conditions, listed) or exp.false()
    arms.append(exp.If(this=is_listed, true=exp.Null()))
    return exp.Case(ifs=arms, default=build_string(f"{feature_name} is unseen"))


def build_ranks(builder: PredictionBuilder, keys: Sequence[exp.Expr]) -> list[exp.Expr]:
    """Build the descending rank of each of `keys`, from 1, or 0 for a key that is not positive.

    Equal keys rank in the order given. Each rank is a working column of `builder`.
    """
    ranks = []
    for index, key in enumerate(keys):
        # A key is at least itself, which starts the count at 1.
        counts = [
            _build_conditional(
                (exp.GTE if other_index <= index else exp.GT)(
                    this=other.copy(), expression=key.copy()
                ),
                build_number(1),
            )
            for other_index, other in enumerate(keys)
        ]
        is_positive = exp.GT(this=key.copy(), expression=build_number(0))
        rank = _build_conditional(is_positive, build_sum(counts))
        ranks.append(builder.add_column(f"rank_{index}", rank))
    return ranks


def _build_conditional(condition: exp.Expr, value: exp.Expr) -> exp.Expr:
    return exp.Case(ifs=[exp.If(this=condition, true=value)], default=build_number(0))
