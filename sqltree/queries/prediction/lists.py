"""Routing by list lookups in DuckDB, for trees that are too large for a CASE to be fast.

DuckDB evaluates a CASE one node at a time for each vector of rows, which costs about 1 ns per row
and leaf. Here the binary tests of `joins.build_stages` become constant lists indexed by state, and
each stage is one lookup for all rows and trees, which costs about 40 ns per row and tree:

    next_state = successors[offsets[state] + branch]

`branch` is 0 or 1 for a value at most or above the threshold, 2 for a missing value, and 3 or more
for a listed category. A terminal state is its own successor. States count from 1, as lists do.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal

from sqlglot import exp

from sqltree.model.schema import Column, DataType, find_column
from sqltree.model.tree import Fallback, RangeSplit
from sqltree.queries.expressions import (
    build_array_cast,
    build_call,
    build_cast,
    build_column,
    build_number,
    join_numbers,
)
from sqltree.queries.prediction.case import build_case_expression
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.prediction.joins import Stage, encode_categories
from sqltree.queries.template import fill_expression

MAX_STAGES = 100
_MAX_SUCCESSORS = 10_000_000
_FIRST_CATEGORY_BRANCH = 3
_SORTABLE_DATETIME = re.compile(r"\d{4}-\d\d-\d\d( [\d:.]+(\+00)?)?")
_STATE = "sqltree_state"


class ListPredictor:
    """Builds the working columns that route rows through `stages`.

    Args:
        stages: The result of `build_stages`.
        node_count: The number of nodes in all trees.
        conditions: Builds the feature values.
        columns: The columns of the rows to score.
        add_column: Adds a working column, and returns a reference to it.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        node_count: int,
        conditions: ConditionBuilder,
        columns: Sequence[Column],
        add_column: Callable[[str, exp.Expr], exp.Expr],
    ) -> None:
        self._stages, self._node_count = stages, node_count
        self._conditions, self._columns, self._add_column = conditions, columns, add_column
        self._tests = [test for stage in stages for test in stage.tests]
        self._final_states: exp.Expr | None = None
        self._codes = encode_categories(stages)
        self._thresholds: dict[int, set[str]] = defaultdict(set)
        for test in self._tests:
            self._thresholds[test.feature].update(
                () if test.threshold is None else [test.threshold]
            )

    def is_supported(self) -> bool:
        """Return whether every feature can be coded as a double, in lists of a bounded size."""
        for feature, thresholds in self._thresholds.items():
            is_sortable = self._get_column(feature).kind.is_number or all(
                map(_SORTABLE_DATETIME.fullmatch, thresholds)
            )
            if thresholds and (feature in self._codes or not is_sortable):
                return False
        size = sum(len(self._codes.get(test.feature, ())) for test in self._tests)
        return len(self._stages) <= MAX_STAGES and size <= _MAX_SUCCESSORS

    def build_node_id(self, root: exp.Expr) -> exp.Expr:
        """Build the terminal node id of the row, starting at the node id `root`."""
        build_successor = self._add_tables()
        state = self._add_column("state", fill_expression("$root + 1", root=root))
        for index in range(len(self._stages)):
            state = self._add_column(f"state_{index}", build_successor(state))
        return self._add_column("node", fill_expression("$state - 1", state=state))

    def build_sums(
        self, roots: Sequence[int], indexes: Sequence[int], vectors: Sequence[Sequence[float]]
    ) -> list[exp.Expr]:
        """Build the elementwise sum of `vectors[indexes[leaf]]` over the trees at `roots`."""
        if self._final_states is None:
            build_successor = self._add_tables()
            states = self._add_list("roots", [root + 1 for root in roots], "INT")
            for index in range(len(self._stages)):
                states = self._add_column(f"states_{index}", _map_list(states, build_successor))
            self._final_states = states

        def look_up(keys: exp.Expr, values: Sequence[float], type_name: str) -> exp.Expr:
            table = self._add_list("values", values, type_name)
            return _map_list(keys, lambda key: build_call("list_extract", table, key))

        positions = [index + 1 for index in indexes]
        keys = self._add_column("vectors", look_up(self._final_states, positions, "INT"))
        elements = zip(*vectors, strict=True)
        return [build_call("list_sum", look_up(keys, values, "DOUBLE")) for values in elements]

    def _add_tables(self) -> Callable[[exp.Expr], exp.Expr]:
        """Add the row's values and the constant lists. Return a builder of a state's successor."""
        values, threshold_codes = [], {}
        for feature in self._thresholds:
            value, threshold_codes[feature] = self._encode_feature(feature)
            values.append(build_cast(value, "DOUBLE"))
        positions = {feature: position for position, feature in enumerate(self._thresholds, 1)}
        children: dict[int, dict[str, int]] = defaultdict(dict)
        for route in (route for stage in self._stages for route in stage.routes):
            children[route.state][route.category] = route.child

        state_count = max(self._node_count, *(test.state + 1 for test in self._tests))
        features, offsets = [1] * state_count, list(range(1, 3 * state_count, 3))
        thresholds: list[float | None] = [0.0] * state_count
        successors = [state for state in range(state_count) for _ in range(3)]
        for state, feature, threshold, missing, low, high in self._tests:
            features[state] = positions[feature]
            if threshold is not None:
                thresholds[state] = threshold_codes[feature][threshold]
            elif state in children:
                thresholds[state], offsets[state] = None, len(successors) + 1
                successors += [high, high, missing]
                successors += (children[state].get(each, high) for each in self._codes[feature])
            successors[3 * state : 3 * state + 3] = low, high, missing

        tables = {
            "inputs": self._add_column("inputs", exp.Array(expressions=values)),
            "features": self._add_list("features", features, "INT"),
            "thresholds": self._add_list("thresholds", thresholds, "DOUBLE"),
            "offsets": self._add_list("offsets", offsets, "INT"),
            "successors": self._add_list("successors", [x + 1 for x in successors], "INT"),
        }

        def build_successor(state: exp.Expr) -> exp.Expr:
            def look_up(name: str, index: exp.Expr = state) -> exp.Expr:
                return build_call("list_extract", tables[name].copy(), index.copy())

            index = fill_expression(
                "$offset + coalesce(CAST($value > $threshold AS INT), CAST($value AS INT), 2)",
                offset=look_up("offsets"),
                value=look_up("inputs", look_up("features")),
                threshold=look_up("thresholds"),
            )
            return look_up("successors", index)

        return build_successor

    def _add_list(self, name: str, numbers: Sequence[float | None], type_name: str) -> exp.Expr:
        text = exp.Literal.string(f"[{join_numbers(numbers)}]")
        return self._add_column(name, build_array_cast(text, type_name))

    def _get_column(self, feature: int) -> Column:
        return self._conditions.metadata.features[feature].column

    def _encode_feature(self, feature: int) -> tuple[exp.Expr, dict[str, float]]:
        """Return the number that represents the value of `feature`, and each threshold's number."""
        conditions, column = self._conditions, self._get_column(feature)
        value, thresholds = conditions.build_value(feature), self._thresholds[feature]
        if thresholds and self._is_exact_in_double(feature):
            constants = {x: conditions.build_category_constants(feature, x)[-1] for x in thresholds}
            return value, {
                text: float(constant.name if isinstance(constant, exp.Literal) else text)
                for text, constant in constants.items()
            }
        if categories := list(self._codes.get(feature, ())):
            # The last position stands for every unseen value.
            code = _build_binary_search(
                [*range(_FIRST_CATEGORY_BRANCH, _FIRST_CATEGORY_BRANCH + len(categories)), 0],
                lambda positions: conditions.build_membership(
                    value.copy(), categories[positions.start : positions.stop], column
                ),
            )
            ranks = {}
        else:
            ordered = sorted(thresholds, key=Decimal if column.kind.is_number else str)
            code = _build_binary_search(
                range(len(ordered) + 1),
                lambda positions: conditions.build_branch(
                    RangeSplit(feature, (ordered[positions[-1]],), Fallback.STAY), 0
                ),
            )
            ranks = {text: float(rank) for rank, text in enumerate(ordered)}
        return fill_expression("CASE WHEN $x IS NOT NULL THEN $code END", x=value, code=code), ranks

    def _is_exact_in_double(self, feature: int) -> bool:
        """Return whether a cast to DOUBLE keeps each value on its side of each threshold."""
        trained = self._get_column(feature)
        kind, stored = trained.kind, find_column(self._columns, trained.name, "the table").kind
        return kind.is_float or (
            kind is DataType.INTEGER
            and stored in (DataType.INTEGER, DataType.FLOAT64)
            and all(abs(Decimal(text)) < 2**53 for text in self._thresholds[feature])
        )


def _build_binary_search(
    results: Sequence[int], build_test: Callable[[range], exp.Expr]
) -> exp.Expr:
    """Build the element of `results` that is found by testing the lower half of its positions."""

    def get_halves(positions: range) -> list[tuple[range, range]]:
        middle = len(positions) // 2
        return [(half, half) for half in (positions[:middle], positions[middle:]) if middle]

    return build_case_expression(
        range(len(results)),
        get_halves,
        lambda _, half: build_test(half),
        lambda positions: build_number(results[positions[0]]),
    )


def _map_list(elements: exp.Expr, build_result: Callable[[exp.Expr], exp.Expr]) -> exp.Expr:
    parameter = build_column(_STATE)
    function = exp.Lambda(
        this=build_result(parameter), expressions=[parameter.this.copy()], colon=True
    )
    return build_call("list_transform", elements.copy(), function)
