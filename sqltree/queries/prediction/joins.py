"""Routing by joins, for models that are too large for a CASE expression.

Each stage joins the rows to an inline table of binary tests and one of categories. A row's state
is a node id, or a higher number during the binary search of a multiway split's thresholds. A state
is tested at one stage only, so a row that a fallback returns to its own node stays there.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from sqlglot import exp

from sqltree.model.tree import CategorySplit, Fallback, RangeSplit, Tree
from sqltree.queries.dialects import (
    SOURCE_ALIAS,
    ColumnExpressions,
    TrainingDialect,
    build_aliases,
    build_source_star,
)
from sqltree.queries.expressions import build_column, build_from_item, build_number, build_switch
from sqltree.queries.literals import NameAllocator, quote_column
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.template import fill_expression


class BinaryTest(NamedTuple):
    """The next states of the rows in `state` that match no `CategoryRoute`."""

    state: int
    feature: int
    threshold: str | None
    missing: int
    low: int
    high: int
    """The state for values above the threshold, or for all values if there is none."""


class CategoryRoute(NamedTuple):
    """The child to which one category moves the rows in `state`."""

    state: int
    feature: int
    category: str
    child: int


@dataclass
class Stage:
    """The tests and category routes of one join step."""

    tests: list[BinaryTest] = field(default_factory=list)
    routes: list[CategoryRoute] = field(default_factory=list)


def build_stages(tree: Tree) -> list[Stage]:
    """Convert the splits of `tree` to binary tests, grouped by the stage that applies them."""
    stages: dict[int, Stage] = defaultdict(Stage)
    first_stages, search_states = [0] * len(tree.nodes), count(len(tree.nodes))

    def get_next_state(node_id: int, outcome: int | Fallback) -> int:
        return node_id if isinstance(outcome, Fallback) else tree.nodes[node_id].children[outcome]

    def add_search(node_id: int, split: RangeSplit, state: int, stage: int, branches: range) -> int:
        """Add the binary search over `branches`, and return the stage that follows it."""
        half, next_stage, next_states = len(branches) // 2, stage + 1, []
        for side in (branches[:half] or branches, branches[half:]):
            if len(side) == 1:
                next_states.append(get_next_state(node_id, side[0]))
            else:
                next_states.append(next(search_states))
                end = add_search(node_id, split, next_states[-1], stage + 1, side)
                next_stage = max(next_stage, end)
        threshold = split.cuts[branches[half] - 1] if half else None
        missing = get_next_state(node_id, split.missing)
        test = BinaryTest(state, split.feature, threshold, missing, *next_states)
        stages[stage].tests.append(test)
        return next_stage

    for node_id, node in enumerate(tree.nodes):
        split, stage = node.split, first_stages[node_id]
        next_stage = stage + 1
        if isinstance(split, RangeSplit):
            next_stage = add_search(node_id, split, node_id, stage, range(len(split.cuts) + 1))
        elif isinstance(split, CategorySplit):
            missing = get_next_state(node_id, split.missing)
            unseen = get_next_state(node_id, split.unseen)
            test = BinaryTest(node_id, split.feature, None, missing, unseen, unseen)
            stages[stage].tests.append(test)
            stages[stage].routes += (
                CategoryRoute(node_id, split.feature, category, child)
                for group, child in zip(split.groups, node.children, strict=True)
                for category in group
            )
        for child in node.children:
            first_stages[child] = next_stage
    return [stages[index] for index in range(len(stages))]


def encode_categories(stages: Iterable[Stage]) -> dict[int, dict[str, int]]:
    """Return, by feature index, an integer code for each category that `stages` route."""
    codes: dict[int, dict[str, int]] = {}
    for route in (route for stage in stages for route in stage.routes):
        feature_codes = codes.setdefault(route.feature, {})
        feature_codes.setdefault(route.category, len(feature_codes))
    return codes


class JoinPredictor:
    """Builds the query that routes rows through `stages` and keeps their order.

    Args:
        stages: The result of `build_stages`.
        conditions: Builds the feature values.
        dialect: The dialect of the engine that runs the query.
        names: Allocates the names of working columns.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        conditions: ConditionBuilder,
        dialect: TrainingDialect,
        names: NameAllocator,
    ) -> None:
        self._stages, self._conditions, self._dialect = stages, conditions, dialect
        self._names = names
        features = sorted({test.feature for stage in stages for test in stage.tests})
        self._values = {feature: conditions.build_value(feature) for feature in features}
        self._codes = encode_categories(stages)
        self._code_names = {feature: self._claim(f"code_{feature}") for feature in self._codes}
        self._state_names = [self._claim(f"state_{index}") for index in range(len(stages) + 1)]
        self._position = self._claim("position")
        self._ctes: list[exp.CTE] = []
        self._indexes: dict[str, exp.Expr] = {}
        self._sums: dict[str, exp.Expr] = {}

    def build_node_id(self) -> exp.Expr:
        """Build a reference to the terminal node id in the result of `build_routed_rows`."""
        return quote_column(self._state_names[-1])

    def add_sums(
        self, indexes: Sequence[int], vectors: Sequence[Sequence[float]]
    ) -> list[exp.Expr]:
        """Add the elementwise sum over trees of `vectors[indexes[leaf]]` to `build_summed_rows`.

        Returns:
            A column reference for each element.
        """
        index_name = self._claim("vector")
        self._indexes[index_name] = self._dialect.index_array(indexes, self.build_node_id())
        columns: list[exp.Expr] = []
        for values in zip(*vectors, strict=True):
            name = self._claim(f"sum_{len(self._sums)}")
            term = self._dialect.index_doubles(values, quote_column(index_name))
            self._sums[name] = exp.Sum(this=term)
            columns.append(quote_column(name))
        return columns

    def build_routed_rows(
        self, rows: exp.Expr, feature_values: ColumnExpressions, root: exp.Expr
    ) -> exp.Query:
        """Build `rows` with their terminal node ids, given the `root` node id of each row."""
        numbered_rows = self._number_rows(rows, feature_values)
        coded_rows = self._add_cte(self._join_codes(numbered_rows, {self._state_names[0]: root}))
        return self._order_rows(_select_all({}, self._apply_stages(coded_rows)))

    def build_summed_rows(
        self, rows: exp.Expr, feature_values: ColumnExpressions, roots: Sequence[int]
    ) -> exp.Query:
        """Build `rows` with the columns of `add_sums`, routing each row from each of `roots`."""
        numbered_rows = self._number_rows(rows, feature_values)
        root = build_column("root", "roots")
        query = self._join_codes(numbered_rows, {self._state_names[0]: root})
        root_table = build_from_item(self._build_table({"root": roots}), "roots")
        query.append("joins", exp.Join(this=root_table, kind="CROSS"))
        leaves = self._apply_stages(self._add_cte(query))
        position = quote_column(self._position)
        sums = exp.Select(
            expressions=[position, *build_aliases(self._sums)],
            from_=exp.From(this=self._add_cte(_select_all(self._indexes, leaves))),
            group=exp.Group(expressions=[position.copy()]),
        )
        result = _select_all(
            {name: quote_column(name, "sums") for name in self._sums}, numbered_rows
        )
        is_same_row = exp.EQ(
            this=quote_column(self._position, "sums"),
            expression=quote_column(self._position, SOURCE_ALIAS),
        )
        result.append("joins", exp.Join(this=build_from_item(sums, "sums"), on=is_same_row))
        return self._order_rows(result)

    def _claim(self, name: str) -> str:
        return self._names.claim(f"sqltree:{name}")

    def _add_cte(self, query: exp.Select) -> exp.Table:
        name = exp.to_identifier(f"sqltree_stage_{len(self._ctes)}")
        barrier = self._dialect.add_projection_barrier(query)
        self._ctes.append(exp.CTE(this=barrier, alias=exp.TableAlias(this=name)))
        return exp.Table(this=name.copy())

    def _number_rows(self, rows: exp.Expr, feature_values: ColumnExpressions) -> exp.Table:
        position = fill_expression(self._dialect.row_position_sql)
        return self._add_cte(_select_all({**feature_values, self._position: position}, rows))

    def _order_rows(self, query: exp.Select) -> exp.Query:
        query.set("with_", exp.With(expressions=self._ctes))
        # The direction is explicit because a connection's default order may be descending.
        key = exp.Ordered(this=quote_column(self._position, SOURCE_ALIAS), desc=False)
        return query.order_by(key, copy=False)

    def _build_table(self, columns: dict[str, Sequence[int | None]]) -> exp.Query:
        typed_columns = {name: ("INT", values) for name, values in columns.items()}
        return self._dialect.build_inline_table(typed_columns)

    def _join_codes(self, rows: exp.Expr, columns: ColumnExpressions) -> exp.Select:
        """Select `rows` with the code of each categorical value, followed by `columns`."""
        codes = {
            name: build_column("code", f"categories_{feature}")
            for feature, name in self._code_names.items()
        }
        query = _select_all({**codes, **columns}, rows)
        for feature, feature_codes in self._codes.items():
            records = [
                exp.Tuple(expressions=[constant, build_number(code)])
                for category, code in feature_codes.items()
                for constant in self._conditions.build_category_constants(feature, category)
            ]
            name, *fields = map(exp.to_identifier, (f"categories_{feature}", "category", "code"))
            table = exp.Values(expressions=records, alias=exp.TableAlias(this=name, columns=fields))
            category = build_column("category", name.name)
            _add_left_join(query, table, exp.EQ(this=category, expression=self._get_value(feature)))
        return query

    def _apply_stages(self, rows: exp.Table) -> exp.Table:
        for index, stage in enumerate(self._stages):
            state = quote_column(self._state_names[index], SOURCE_ALIAS)
            tests, test_result = self._build_tests(stage.tests)
            results = [build_column("child", "routes")] if stage.routes else []
            first, *others = [*results, test_result, state.copy()]
            next_state = exp.Coalesce(this=first, expressions=others)
            query = _select_all({self._state_names[index + 1]: next_state}, rows)
            _add_left_join(query, tests, fill_expression("tests.state = $state", state=state))
            if stage.routes:
                _add_left_join(query, *self._build_routes(stage.routes))
            rows = self._add_cte(query)
        return rows

    def _build_tests(self, tests: Sequence[BinaryTest]) -> tuple[exp.Expr, exp.Expr]:
        """Build the table of `tests`, and the next state of a row that is joined to it."""
        thresholds: dict[int, dict[str, int]] = {test.feature: {} for test in tests}
        indexes = [
            None if text is None else thresholds[feature].setdefault(text, len(thresholds[feature]))
            for _, feature, text, *_ in tests
        ]
        columns = dict(zip(BinaryTest._fields, zip(*tests, strict=True), strict=True))
        table = self._build_table({**columns, "threshold": indexes})
        results = (
            (feature, self._build_test_result(feature, list(texts)))
            for feature, texts in sorted(thresholds.items())
        )
        return (
            build_from_item(self._dialect.mark_unique_key(table, "state"), "tests"),
            build_switch(build_column("feature", "tests"), results),
        )

    def _build_test_result(self, feature: int, thresholds: Sequence[str]) -> exp.Expr:
        is_missing = exp.Is(this=self._get_value(feature), expression=exp.Null())
        arms = [exp.If(this=is_missing, true=build_column("missing", "tests"))]
        if thresholds:
            index = build_column("threshold", "tests")
            threshold = self._conditions.build_threshold_lookup(feature, thresholds, index)
            is_low = exp.LTE(this=self._get_value(feature), expression=threshold)
            arms.append(exp.If(this=is_low, true=build_column("low", "tests")))
        return exp.Case(ifs=arms, default=build_column("high", "tests"))

    def _build_routes(self, routes: Sequence[CategoryRoute]) -> tuple[exp.Expr, exp.Expr]:
        """Build the table of `routes` and its join condition."""
        table = self._build_table(
            {
                "state": [route.state for route in routes],
                "code": [self._codes[route.feature][route.category] for route in routes],
                "child": [route.child for route in routes],
            }
        )
        codes = (
            (feature, quote_column(self._code_names[feature], SOURCE_ALIAS))
            for feature in sorted({route.feature for route in routes})
        )
        condition = fill_expression(
            "routes.state = tests.state AND routes.code = $code",
            code=build_switch(build_column("feature", "tests"), codes),
        )
        return build_from_item(table, "routes"), condition

    def _get_value(self, feature: int) -> exp.Expr:
        return self._values[feature].copy()


def _select_all(columns: ColumnExpressions, rows: exp.Expr) -> exp.Select:
    """Select every column of `rows`, followed by `columns`."""
    from_clause = exp.From(this=build_from_item(rows.copy(), SOURCE_ALIAS))
    return exp.Select(expressions=[build_source_star(), *build_aliases(columns)], from_=from_clause)


def _add_left_join(query: exp.Select, table: exp.Expr, condition: exp.Expr) -> None:
    query.append("joins", exp.Join(this=table, on=condition, side="LEFT"))
