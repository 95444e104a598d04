"""Routes rows to the nodes of a model's trees, and looks up or sums values by node."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from sqlglot import exp

from sqltree.model.schema import Column
from sqltree.model.tree import Model, Tree
from sqltree.queries.dialects import SOURCE_ALIAS, Dialect, TrainingDialect
from sqltree.queries.dialects.duckdb import DuckDBDialect
from sqltree.queries.expressions import build_balanced_tree, build_number
from sqltree.queries.literals import NameAllocator, quote_column
from sqltree.queries.prediction.case import build_flat_sum, build_tree_case
from sqltree.queries.prediction.conditions import ConditionBuilder
from sqltree.queries.prediction.joins import JoinPredictor, build_stages, encode_categories
from sqltree.queries.prediction.lists import ListPredictor

MIN_PACKED_LEAVES = 256
"""From this leaf count, a lookup stores each distinct value once, behind an array of indexes."""

SLOW_LEAVES_PER_LEVEL = 40
"""Above this many leaves per level and tree, list lookups run faster than a CASE in DuckDB."""
LARGE_LEAVES_PER_LEVEL = 500
"""Above this many leaves per level, planning a CASE takes longer than routing without one."""
_MIN_LEVELS = 20
_MIN_ENSEMBLE_LEVELS = 40

# A PostgreSQL select list holds at most 1,664 entries.
_MAX_STEP_COLUMNS = 1_000


def concatenate_trees(model: Model) -> Tree:
    """Return the nodes of all trees of `model` as one `Tree`, which has a root for each."""
    nodes = list(model.trees[0].nodes)
    for tree in model.trees[1:]:
        offset = len(nodes)
        nodes += (
            replace(node, children=tuple(child + offset for child in node.children))
            if node.children
            else node
            for node in tree.nodes
        )
    return Tree(model.metadata, tuple(nodes)) if len(model.trees) > 1 else model.trees[0]


def build_group_test(
    conditions: ConditionBuilder,
    columns: Sequence[Column],
    values: Sequence[exp.Expr],
    key: Sequence[str | None],
) -> exp.Expr:
    """Build the predicate that the `values` of the group `columns` equal `key`, NULL included."""
    tests = [
        exp.Is(this=value.copy(), expression=exp.Null())
        if text is None
        else conditions.build_membership(value.copy(), [text], column)
        for column, value, text in zip(columns, values, key, strict=True)
    ]
    return build_balanced_tree(exp.And, tests).unnest()


class Router:
    """Builds expressions of the nodes that a row reaches, and the query that computes them.

    Node ids are indexes into `tree.nodes`, the concatenation of the model's trees.

    Args:
        model: The fitted model.
        dialect: The SQL dialect to generate.
        columns: The columns of the rows to score, or None to assume those of training.
        source_name: The name of the rows in error messages.
        table_alias: The qualifier of input columns, or None for none.
        is_scalar: Whether the result is for `build_scalar`, which may substitute each working
            column into every use of it, and not for `build_select`.
        reserved_names: Further column names that no added column may take.
    """

    has_few_rows = False
    """If set before use, the form that is quickest to generate and plan is preferred."""

    def __init__(
        self,
        model: Model,
        dialect: Dialect,
        columns: Sequence[Column] | None = None,
        *,
        source_name: str = "the table",
        table_alias: str | None = SOURCE_ALIAS,
        is_scalar: bool = False,
        reserved_names: Sequence[str] = (),
    ) -> None:
        self.model, self.dialect, self.is_scalar = model, dialect, is_scalar
        self.tree = model.trees[0] if model.is_single_tree else concatenate_trees(model)
        self.roots = list(accumulate((len(tree.nodes) for tree in model.trees[:-1]), initial=0))
        self._columns = columns
        self._engine = dialect if isinstance(dialect, TrainingDialect) and not is_scalar else None
        # Step 0 holds the feature values. Every other column follows the columns that it reads.
        self._steps: list[dict[str, exp.Expr]] = [{}]
        self._step_indexes: dict[str, int] = {}
        self._leaf_indexes: dict[int, exp.Expr] = {}
        trained = (model.target, *model.group_columns, *(x.column for x in model.features))
        names = [column.name for column in (trained if columns is None else columns)]
        if columns is None:
            names += model.metadata.inputs
        self.names = NameAllocator([*names, *reserved_names])
        self.conditions = ConditionBuilder(
            model,
            dialect,
            columns,
            source_name=source_name,
            table_alias=table_alias,
            share=self._share_feature_value,
        )

    def add_column(self, name: str, value: exp.Expr) -> exp.Expr:
        """Compute `value` once in a working column, and return a reference to it."""
        dependencies = (self._step_indexes.get(each.name, 0) for each in value.find_all(exp.Column))
        step_index = max(dependencies, default=0) + 1
        while step_index < len(self._steps) and len(self._steps[step_index]) >= _MAX_STEP_COLUMNS:
            step_index += 1
        return self._add_to_step(step_index, name, value)

    def build_group_case(self, build_value: Callable[[int], exp.Expr]) -> exp.Expr:
        """Build `build_value` of the index of the tree that serves the row's group."""
        tests = (
            build_group_test(self.conditions, self.model.group_columns, self._group_values, key)
            for key in self.model.group_keys
        )
        arms = [exp.If(this=test, true=build_value(index)) for index, test in enumerate(tests)]
        default = build_value(len(arms))
        return exp.Case(ifs=arms, default=default) if arms else default

    def build_node_id(self) -> exp.Expr:
        """Build the id of the row's terminal node. The model must not be an ensemble."""
        return self._node_id.copy()

    def build_lookup[K: Hashable](
        self, keys: Mapping[int, K], build_value: Callable[[K], exp.Expr]
    ) -> exp.Expr:
        """Build `build_value(keys[id])` for the row's terminal node, or NULL if it has no key."""
        if not keys:
            return exp.Null()
        if packed := self._pack_keys(keys):
            distinct_keys, index = packed
            values = list(enumerate(map(build_value, distinct_keys)))
            return self.dialect.build_lookup(index, values)
        if not self.is_scalar and len(self.tree.nodes) > 1:
            values = [(node_id, build_value(keys[node_id])) for node_id in sorted(keys)]
            return self.dialect.build_lookup(self._node_id, values)
        return self._build_case(
            lambda node_id: build_value(keys[node_id]) if node_id in keys else exp.Null()
        )

    def build_double_lookup(self, numbers: Mapping[int, float]) -> exp.Expr:
        """Build `numbers[id]` for the row's terminal node, or NULL if it has no number."""
        if self._engine and (packed := self._pack_keys(numbers)):
            return self._engine.index_doubles(*packed)
        return self.build_lookup(numbers, self.dialect.build_double)

    def build_sums(self, vectors: Mapping[int, Mapping[int, float]], size: int) -> list[exp.Expr]:
        """Build the elementwise sum, over all trees, of the vector of the row's leaf.

        Args:
            vectors: For each leaf id, the elements of its vector by index. Others are zero.
            size: The length of the vectors.
        """
        vectors = self._quantize_vectors(vectors)
        if self._predictor:
            positions: dict[tuple[float, ...], int] = {}
            indexes = [0] * len(self.tree.nodes)
            for leaf, vector in vectors.items():
                dense = tuple(vector.get(index, 0.0) for index in range(size))
                indexes[leaf] = positions.setdefault(dense, len(positions))
            if isinstance(self._predictor, ListPredictor):
                return self._predictor.build_sums(self.roots, indexes, list(positions))
            return self._predictor.add_sums(indexes, list(positions))
        terms: list[list[exp.Expr]] = [[] for _ in range(size)]
        for root, tree in zip(self.roots, self.model.trees, strict=True):
            leaf_vectors = {root + leaf: vectors[root + leaf] for leaf in tree.leaves}
            elements = {*vector for vector in leaf_vectors.values()}
            for element in sorted(elements):
                values = {leaf: vector.get(element, 0.0) for leaf, vector in leaf_vectors.items()}
                terms[element].append(self._build_term(root, values, len(elements) > 1))
        return [build_flat_sum(each or [self.dialect.build_double(0.0)]) for each in terms]

    def build_select(
        self, rows: exp.Expr, items: Sequence[exp.Expr], *, star: bool = False
    ) -> exp.Select:
        """Select `items` from the table or query `rows`, after its own columns if `star`."""
        steps = self._steps
        # The predictor is created on first use, so a query that routes no rows has no joins.
        if isinstance(predictor := vars(self).get("_predictor"), JoinPredictor):
            if self.model.is_ensemble:
                rows = predictor.build_summed_rows(rows, steps[0], self.roots)
            else:
                rows = predictor.build_routed_rows(rows, steps[0], self._build_root_id())
            inputs = [quote_column(each.name, SOURCE_ALIAS) for each in self._columns or ()]
            steps, items, star = steps[1:], [*inputs, *items] if star else items, False
        return self.dialect.build_projection(rows, list(filter(None, steps)), items, star=star)

    def build_scalar(self, item: exp.Expr) -> exp.Expr:
        """Build `item` as one expression that includes the working columns it reads."""
        return self.dialect.build_scalar(self._steps, item)

    def _add_to_step(self, step_index: int, name: str, value: exp.Expr) -> exp.Expr:
        name = self.names.claim(f"sqltree:{name}")
        self._steps += ({} for _ in range(len(self._steps), step_index + 1))
        self._steps[step_index][name] = value
        self._step_indexes[name] = step_index
        return quote_column(name)

    def _share_feature_value(self, name: str, value: exp.Expr) -> exp.Expr:
        return self._add_to_step(0, name, value)

    @cached_property
    def _group_values(self) -> list[exp.Expr]:
        return [
            self._share_feature_value(column.name, self.conditions.convert_column(column))
            for column in self.model.group_columns
        ]

    def _build_case(self, build_value: Callable[[int], exp.Expr]) -> exp.Expr:
        return self.build_group_case(
            lambda index: build_tree_case(
                self.tree, self.roots[index], self.conditions, build_value
            )
        )

    @cached_property
    def _predictor(self) -> ListPredictor | JoinPredictor | None:
        """The routing method, or None for CASE expressions."""
        if not (self._engine and self._columns):
            return None
        leaf_count, depth = len(self.tree.leaves), max(self.tree.depths)
        min_levels = _MIN_ENSEMBLE_LEVELS if self.model.is_ensemble else _MIN_LEVELS
        is_large = leaf_count > LARGE_LEAVES_PER_LEVEL * max(depth, min_levels)
        is_vectorized = isinstance(self._engine, DuckDBDialect)
        trees_per_row = len(self.model.trees) if self.model.is_ensemble else 1
        is_slow = is_vectorized and leaf_count > SLOW_LEAVES_PER_LEVEL * depth * trees_per_row
        if not (depth and (is_large or is_slow or self.has_few_rows)):
            return None
        stages = build_stages(self.tree)
        # A value that equals two categories has no single code.
        codes = encode_categories(stages)
        if not all(self.conditions.has_distinct_categories(*item) for item in codes.items()):
            return None
        # DuckDB copies a constant list for each vector of rows, which only many trees amortize.
        if is_vectorized and (self.model.is_ensemble or not is_large):
            node_count = len(self.tree.nodes)
            predictor = ListPredictor(
                stages, node_count, self.conditions, self._columns, self.add_column
            )
            if predictor.is_supported():
                return predictor
        if is_large and len(stages) <= self._engine.max_join_stages:
            return JoinPredictor(stages, self.conditions, self._engine, self.names)
        return None

    def _build_root_id(self) -> exp.Expr:
        return self.build_group_case(lambda index: build_number(self.roots[index]))

    @cached_property
    def _node_id(self) -> exp.Expr:
        if isinstance(self._predictor, ListPredictor):
            return self._predictor.build_node_id(self._build_root_id())
        if self._predictor:
            return self._predictor.build_node_id()
        return self.add_column("node", self._build_case(build_number))

    def _pack_keys[K: Hashable](self, keys: Mapping[int, K]) -> tuple[list[K], exp.Expr] | None:
        """Return the distinct keys and the row's index into them, out of range if it has none."""
        if not (self._engine and keys and len(self.tree.leaves) >= MIN_PACKED_LEAVES):
            return None
        positions = {key: index for index, key in enumerate(dict.fromkeys(keys.values()))}
        indexes = [len(positions)] * len(self.tree.nodes)
        for node_id, key in keys.items():
            indexes[node_id] = positions[key]
        index = self._engine.index_array(indexes, self._node_id)
        return list(positions), self.add_column(f"index_{len(self._step_indexes)}", index)

    def _quantize_vectors(
        self, vectors: Mapping[int, Mapping[int, float]]
    ) -> dict[int, dict[int, float]]:
        """Round to a power of two at which every sum over trees is exact in double precision.

        The result then depends on neither the engine nor the order of addition. The rounding is
        no coarser than that of one floating-point addition at the largest possible total.
        """
        bound = sum(
            max((abs(x) for leaf in tree.leaves for x in vectors[root + leaf].values()), default=0)
            for root, tree in zip(self.roots, self.model.trees, strict=True)
        )
        quantum = math.ulp(2.0 * bound)
        return {
            leaf: {index: round(x / quantum) * quantum for index, x in vector.items() if x}
            for leaf, vector in vectors.items()
        }

    def _build_term(self, root: int, values: Mapping[int, float], is_shared: bool) -> exp.Expr:
        """Build the value of the row's leaf in one tree. If `is_shared`, route the row once."""
        build_double = self.dialect.build_double
        if self.is_scalar or len(values) == 1 or not is_shared:
            return build_tree_case(
                self.tree, root, self.conditions, lambda leaf: build_double(values[leaf])
            )
        if root not in self._leaf_indexes:
            indexes = {leaf: index for index, leaf in enumerate(values)}
            case = build_tree_case(
                self.tree, root, self.conditions, lambda leaf: build_number(indexes[leaf])
            )
            self._leaf_indexes[root] = self.add_column(f"leaf_{len(self._leaf_indexes)}", case)
        leaf_index = self._leaf_indexes[root].copy()
        if self._engine:
            return self._engine.index_doubles(list(values.values()), leaf_index)
        doubles = list(enumerate(map(build_double, values.values())))
        return self.dialect.build_lookup(leaf_index, doubles)
