"""A tree as one scalar expression: a nested CASE, or C4.5's weighted sum of branches."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import batched

from sqlglot import exp

from sqltree.errors import LimitError
from sqltree.limits import MAX_EXPRESSED_LEAVES
from sqltree.model.tree import CategorySplit, Fallback, Node, Split, Tree
from sqltree.queries.expressions import build_balanced_tree, build_number
from sqltree.queries.prediction.conditions import ConditionBuilder, Outcome


def build_case_expression[N, B](
    root: N,
    get_branches: Callable[[N], Sequence[tuple[B, N]]],
    build_condition: Callable[[N, B], exp.Expr],
    build_value: Callable[[N], exp.Expr],
) -> exp.Expr:
    """Build the nested CASE that routes a row from `root` to a leaf, in a tree of any node type.

    Args:
        root: The node at which routing starts.
        get_branches: Returns a node's (branch, child) pairs, or nothing for a leaf. The last pair
            is the ELSE branch: it needs no condition, and its subtree continues the same CASE.
        build_condition: Returns the predicate for the rows that take a branch of a node.
        build_value: Returns the result for a leaf.
    """
    arms: list[exp.Expr] = []
    node = root
    while branches := get_branches(node):
        for branch, child in branches[:-1]:
            result = build_case_expression(child, get_branches, build_condition, build_value)
            arms.append(exp.If(this=build_condition(node, branch), true=result))
        node = branches[-1][1]
    return exp.Case(ifs=arms, default=build_value(node)) if arms else build_value(node)


def get_fallbacks(split: Split | None) -> tuple[Fallback, ...]:
    """Return the fallbacks that `split` applies to missing or unseen values."""
    if split is None:
        return ()
    outcomes = (split.missing, split.unseen if isinstance(split, CategorySplit) else None)
    return tuple(fallback for fallback in Fallback if fallback in outcomes)


def find_terminal_nodes(tree: Tree) -> list[int]:
    """Return the ids of the leaves and of the nodes whose split has a fallback."""
    nodes = enumerate(tree.nodes)
    return [node_id for node_id, node in nodes if not node.split or get_fallbacks(node.split)]


def find_fractional_nodes(tree: Tree) -> frozenset[int]:
    """Return the ids of the nodes at which a row can be divided among all branches."""
    nodes = enumerate(tree.nodes)
    return frozenset(
        node_id for node_id, node in nodes if Fallback.SPREAD in get_fallbacks(node.split)
    )


def check_expression_size(tree: Tree, operation: str) -> None:
    """Raise `LimitError` if `tree` is too large for `operation`, which has a term per node."""
    if len(tree.leaves) > MAX_EXPRESSED_LEAVES:
        raise LimitError(
            f"{operation} is limited to {MAX_EXPRESSED_LEAVES:,} leaves, and the model has "
            f"{len(tree.leaves):,}. Fit a smaller one with max_leaf_nodes or max_depth."
        )


def build_tree_case(
    tree: Tree,
    root: int,
    conditions: ConditionBuilder,
    build_value: Callable[[int], exp.Expr],
    is_terminal: Callable[[int], bool] = lambda node_id: False,
) -> exp.Expr:
    """Build the CASE that returns `build_value` of the node at which a row terminates.

    A split's largest subtree is its ELSE branch, so nesting grows with the logarithm of the leaf
    count and not with the depth. Routing also ends at each node for which `is_terminal` is true.
    """
    check_expression_size(tree, "Scoring with a CASE expression")
    leaf_counts = tree.leaves_under
    # A node id, and its split unless the row terminates there.
    type State = tuple[int, Split | None]

    def get_state(node_id: int) -> State:
        return node_id, None if is_terminal(node_id) else tree.nodes[node_id].split

    def get_branches(state: State) -> list[tuple[tuple[Outcome, ...], State]]:
        node_id, split = state
        if split is None:
            return []
        branches: list[tuple[tuple[Outcome, ...], State]] = [
            ((index,), get_state(child)) for index, child in enumerate(tree.nodes[node_id].children)
        ]
        if fallbacks := get_fallbacks(split):
            branches.append((fallbacks, (node_id, None)))
        # Of equal subtrees, ELSE takes the one whose condition would be the longest.
        default = split.unseen if isinstance(split, CategorySplit) else split.missing
        priorities = [
            (leaf_counts[child] if child_split else 1, default in outcomes, child)
            for outcomes, (child, child_split) in branches
        ]
        branches.append(branches.pop(priorities.index(max(priorities))))
        return branches

    def build_condition(state: State, outcomes: tuple[Outcome, ...]) -> exp.Expr:
        assert state[1]
        return conditions.build_branch(state[1], *outcomes)

    return build_case_expression(
        get_state(root), get_branches, build_condition, lambda state: build_value(state[0])
    )


type _HornerStep = tuple[exp.Expr | None, exp.Expr | None]
"""A node on a path: the sum of its other branches, and the row fraction that continues."""

# Parsers limit the nesting of parentheses and the length of operator chains.
_MAX_HORNER_STEPS = 8
_MAX_SUM_TERMS = 16


class FractionalPredictor:
    """Builds C4.5's estimate for a row that is divided among the branches of a split.

    A node's estimate is the sum of its children's estimates, each multiplied by the fraction of
    the row that the child receives. Each subtree is written once, so the SQL is linear in size.

    Args:
        tree: The nodes to score with.
        conditions: Builds the predicates of the splits.
        estimate_index: The element of `Node.estimate` to compute.
    """

    def __init__(self, tree: Tree, conditions: ConditionBuilder, estimate_index: int) -> None:
        check_expression_size(tree, "Dividing rows with missing values among branches")
        self._tree, self._conditions = tree, conditions
        self._build_double = conditions.dialect.build_double
        self._values = [node.estimate[estimate_index] for node in tree.nodes]
        self._is_zero = [not value for value in self._values]
        for node_id in reversed(range(len(tree.nodes))):
            self._is_zero[node_id] &= all(
                self._is_zero[child] for child in tree.nodes[node_id].children
            )

    def build_estimate(self, root: int) -> exp.Expr:
        """Build the estimate of the subtree whose root has the id `root`."""
        nodes = self._tree.nodes
        if not nodes[root].split:
            return self._build_double(self._values[root])
        steps: list[_HornerStep] = []
        node_id: int | None = root
        while node_id is not None and (split := nodes[node_id].split):
            node = nodes[node_id]
            subtrees = [
                (branch, child)
                for branch, child in enumerate(node.children)
                if nodes[child].split and not self._is_zero[child]
            ]
            subtrees.sort(key=lambda subtree: self._tree.leaves_under[subtree[1]])
            terms = [self._build_subtree_term(node, split, *other) for other in subtrees[-2::-1]]
            if leaf_term := self._build_leaf_term(node_id, split):
                terms.append(leaf_term)
            fraction = self._build_fraction(node, split, subtrees[-1][0]) if subtrees else None
            steps.append((build_flat_sum(terms) if terms else None, fraction))
            node_id = subtrees[-1][1] if subtrees else None
        return _build_horner_form(steps) or self._build_double(0.0)

    def _compute_branch_weight(self, node: Node, branch: int) -> float:
        row_counts = [self._tree.nodes[child].rows for child in node.children]
        total = sum(row_counts)
        return row_counts[branch] / total if total else 1 / len(row_counts)

    def _build_fraction(self, node: Node, split: Split, branch: int) -> exp.Expr:
        """Build the fraction of the row that takes `branch`."""
        build_branch = self._conditions.build_branch
        arms = [exp.If(this=build_branch(split, branch), true=build_number(1))]
        if Fallback.SPREAD in get_fallbacks(split):
            weight = self._build_double(self._compute_branch_weight(node, branch))
            arms.append(exp.If(this=build_branch(split, Fallback.SPREAD), true=weight))
        return exp.Case(ifs=arms, default=build_number(0))

    def _build_subtree_term(self, node: Node, split: Split, branch: int, child: int) -> exp.Expr:
        """Build the contribution of `child`, evaluated only for the rows that enter it."""
        is_entered = self._conditions.build_branch(split, branch, Fallback.SPREAD)
        fraction = self._build_fraction(node, split, branch)
        value = exp.Mul(this=self.build_estimate(child), expression=fraction)
        return exp.Case(ifs=[exp.If(this=is_entered, true=value)], default=build_number(0))

    def _build_leaf_term(self, node_id: int, split: Split) -> exp.Expr | None:
        """Build the contribution of the node's leaf children, or its own for a row that stays."""
        node = self._tree.nodes[node_id]
        leaf_values = {
            branch: self._values[child]
            for branch, child in enumerate(node.children)
            if not self._tree.nodes[child].split
        }
        weighted_sum = sum(
            self._compute_branch_weight(node, branch) * value
            for branch, value in leaf_values.items()
            if value
        )
        fallback_values = {Fallback.SPREAD: weighted_sum, Fallback.STAY: self._values[node_id]}
        values: list[tuple[Outcome, float]] = [*leaf_values.items()]
        values += [(fallback, fallback_values[fallback]) for fallback in get_fallbacks(split)]
        arms = [
            exp.If(
                this=self._conditions.build_branch(split, outcome), true=self._build_double(value)
            )
            for outcome, value in values
            if value
        ]
        return exp.Case(ifs=arms, default=build_number(0)) if arms else None


def build_flat_sum(terms: Sequence[exp.Expr]) -> exp.Expr:
    """Build a balanced sum with few levels of parentheses.

    Spark's parser slows down sharply with each level, and SQLite before 3.46 has a stack of 100.
    """
    if len(terms) > _MAX_SUM_TERMS:
        batches = batched(terms, _MAX_SUM_TERMS, strict=False)
        return build_flat_sum([build_flat_sum(batch) for batch in batches])
    total = reduce(lambda left, right: exp.Add(this=left, expression=right), terms)
    return exp.Paren(this=total) if len(terms) > 1 else total


def _build_horner_form(steps: Sequence[_HornerStep]) -> exp.Expr | None:
    """Apply Horner's rule, nested to the left and in blocks to limit the parser depth."""
    if len(steps) > _MAX_HORNER_STEPS:
        blocks = list(batched(steps, _MAX_HORNER_STEPS, strict=False))
        fractions = [
            build_balanced_tree(exp.Mul, [fraction.copy() for _, fraction in block if fraction])
            for block in blocks[:-1]
        ]
        sums = map(_build_horner_form, blocks)
        return _build_horner_form(list(zip(sums, [*fractions, None], strict=True)))
    total: exp.Expr | None = None
    for addend, fraction in reversed(steps):
        total = exp.Mul(this=total, expression=fraction) if total and fraction else None
        if addend:
            total = exp.Paren(this=exp.Add(this=total, expression=addend)) if total else addend
    return total
