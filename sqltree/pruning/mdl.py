"""The default pruning, in two stages. docs/mdl.md derives the formulas.

The first stage keeps a subtree if it shortens the description of the training targets. The second
applies `size_penalty`: it keeps the additional leaves only if they reduce the loss enough.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf, lgamma, log, log2
from typing import ClassVar, NamedTuple

from sqltree.model.labels import CostMatrix
from sqltree.model.training_node import TrainingNode
from sqltree.pruning.subtrees import compute_pruning_path

DISCOUNT = 0.5
"""The price of a bit that selects a split. Adjacent thresholds are not independent choices."""
DISCOUNTED_CHOICE_BITS = 10
"""Further bits cost at least the full price, which penalizes high-cardinality noise."""
MAX_REJECTED_SPLITS = 3
"""A branch stops after this many consecutive splits that save no bits. XOR needs more than 1."""

_PRIOR_ROWS = 2
_MIN_PROBABILITY = 1e-12
_ERRORS_PER_BIT = 0.1
_BALANCED_ERROR_RATE = 0.15
_BALANCED_BIT_PRICE = 2.1
_DECISIVE_ROWS = 30
_DECISIVE_ERROR_RATE = 4e-5
_DECISIVE_LOSS_FRACTION = 1e-3
_NOISY_VARIANCE_RATIO = 0.22

type _NodeCost = Callable[[TrainingNode], float]


class _SizeRule(NamedTuple):
    """Maximizes `explained ** explained_exponent / (remaining * leaf_count ** leaf_exponent)`.

    The remaining cost is relative, which keeps exact rules. The explained cost keeps weak signals.
    """

    explained_exponent: float
    leaf_exponent: float


class DescriptionLength(ABC):
    """A code for a tree and its training targets.

    Args:
        root: The root of the tree, which may still grow.
        attribute_count: The number of attributes from which each split is selected.
    """

    _size_rules: ClassVar[tuple[_SizeRule, ...]]
    """Each rule selects a subtree, and the largest one is kept."""

    def __init__(self, root: TrainingNode, attribute_count: int) -> None:
        self.root = root
        self.attribute_bits = log2(attribute_count)
        self._bit_price = DISCOUNT

    def accept_split(self, node: TrainingNode) -> bool:
        """Return whether growth keeps the new split of `node`, and count rejections below it."""
        cost = self._compute_split_cost(node, list(map(self._compute_leaf_cost, node.children)))
        is_accepted = node.edit or self._is_shorter_than_leaf(node, cost)
        count = 0 if is_accepted else node.rejected_split_count + 1
        for child in node.children:
            child.rejected_split_count = count
        return count < MAX_REJECTED_SPLITS

    def prune_tree(self) -> None:
        """Replace each subtree by a leaf, unless that lengthens the description."""
        protected = _find_protected_nodes(self.root)
        costs: dict[TrainingNode, tuple[float, float]] = {}
        for node in self.root.walk_bottom_up():
            if node.children:
                cost = self._compute_split_cost(node, [costs.pop(child) for child in node.children])
                if node in protected or self._is_shorter_than_leaf(node, cost):
                    costs[node] = cost
                    continue
                node.make_leaf()
            costs[node] = self._compute_leaf_cost(node)

    @abstractmethod
    def prune_for_size(self, size_penalty: float) -> None:
        """Remove the splits that gain too little under `size_penalty`, which is positive."""

    @abstractmethod
    def _compute_leaf_cost(self, node: TrainingNode) -> tuple[float, float]:
        """Return the model bits of `node` as a leaf, and the loss on its rows."""

    @abstractmethod
    def _compute_total_bits(self, node: TrainingNode, model_bits: float, loss: float) -> float:
        """Return the description length of a subtree at `node` and of the node's targets."""

    def _compute_split_bits(self, node: TrainingNode, bit_price: float) -> float:
        discounted = min(node.choice_bits, DISCOUNTED_CHOICE_BITS)
        return 1 + bit_price * (self.attribute_bits + discounted) + node.choice_bits - discounted

    def _compute_split_cost(
        self, node: TrainingNode, child_costs: list[tuple[float, float]]
    ) -> tuple[float, float]:
        model_bits, loss = map(sum, zip(*child_costs, strict=True))
        return self._compute_split_bits(node, self._bit_price) + model_bits, loss

    def _is_shorter_than_leaf(self, node: TrainingNode, cost: tuple[float, float]) -> bool:
        leaf_bits = self._compute_total_bits(node, *self._compute_leaf_cost(node))
        return self._compute_total_bits(node, *cost) < leaf_bits

    def _select_splits(
        self, leaf_cost: _NodeCost, split_cost: _NodeCost, penalty: float, max_price: float
    ) -> set[TrainingNode]:
        """Return the split nodes of the subtree that `penalty` selects on the pruning path.

        Splits that each gain more than `max_price` are always kept. Otherwise one dominant split
        would make all further ones look negligible.
        """
        nodes, protected = list(self.root.walk_top_down()), _find_protected_nodes(self.root)
        leaf_costs = {node: leaf_cost(node) for node in nodes}
        gains = {
            node: leaf_costs[node] - sum(map(leaf_costs.__getitem__, children)) - split_cost(node)
            for node in nodes
            if (children := node.children)
        }
        path = compute_pruning_path(
            {node: inf if node in protected else gain for node, gain in gains.items()},
            lambda node: node.children,
        )[len(protected) :]
        initial_cost = leaf_costs[self.root] - sum(gains[n] for n in nodes if n in protected)
        explained = list(accumulate(map(gains.__getitem__, path), initial=0.0))
        floor = max(initial_cost * 1e-12, 1e-300)

        def find_best_count(rule: _SizeRule) -> int:
            scores = [
                rule.explained_exponent * log(max(gain, floor))
                - log(max(initial_cost - gain, floor))
                - rule.leaf_exponent * penalty * log(1 + len(protected) + count)
                for count, gain in enumerate(explained)
            ]
            return scores.index(max(scores))

        profits = [gain - max_price * count for count, gain in enumerate(explained)]
        count = max(profits.index(max(profits)), *map(find_best_count, self._size_rules))
        return protected.union(path[:count])

    def _keep_splits(self, split_nodes: set[TrainingNode]) -> None:
        for node in self.root.walk_top_down():
            if node.children and node not in split_nodes:
                node.make_leaf()


class ClassificationCode(DescriptionLength):
    """A Dirichlet-multinomial code whose prior is centered on the parent's class proportions.

    Args:
        root: The root of the tree, which may still grow.
        attribute_count: The number of attributes from which each split is selected.
        costs: The misclassification costs.
    """

    _size_rules = (_SizeRule(0, 0.07), _SizeRule(1, 0.15))

    def __init__(self, root: TrainingNode, attribute_count: int, costs: CostMatrix) -> None:
        super().__init__(root, attribute_count)
        self._costs = costs

    def prune_for_size(self, size_penalty: float) -> None:
        """Prune by errors and bits under `size_penalty`, which is relaxed for rare events."""
        error_rate = self._count_errors(self.root) / self.root.rows
        balance = min(error_rate / _BALANCED_ERROR_RATE, 1) ** 2
        price = DISCOUNT + (_BALANCED_BIT_PRICE - DISCOUNT) * balance * min(size_penalty, 1)

        def compute_leaf_cost(node: TrainingNode) -> float:
            return self._count_errors(node) + _ERRORS_PER_BIT * sum(self._compute_leaf_cost(node))

        def select_splits(bit_price: float) -> set[TrainingNode]:
            return self._select_splits(
                compute_leaf_cost,
                lambda node: _ERRORS_PER_BIT * self._compute_split_bits(node, bit_price),
                size_penalty * balance,
                size_penalty * max(_DECISIVE_ROWS, self.root.rows * _DECISIVE_ERROR_RATE),
            )

        # The higher price must not remove the only splits that the first stage found significant.
        self._keep_splits(select_splits(price) or select_splits(DISCOUNT))

    def estimate_probabilities(
        self, class_weights: Sequence[float]
    ) -> dict[TrainingNode, tuple[float, ...]]:
        """Return each node's class proportions with two prior rows: the parent's, and a flat one.

        Args:
            class_weights: The weight of each class, or nothing. The second row is flat after
                weighting, so that it does not favor a heavily weighted class.
        """
        flat = self._compute_flat_prior(class_weights)
        estimates: dict[TrainingNode, tuple[float, ...]] = {}
        for node in self.root.walk_top_down():
            inherited = estimates[node.parent] if node.parent else flat
            estimates[node] = tuple(
                sum(terms) / (node.rows + 2)
                for terms in zip(node.counts, inherited, flat, strict=True)
            )
        return estimates

    def _compute_flat_prior(self, class_weights: Sequence[float] = ()) -> tuple[float, ...]:
        counts = self.root.counts
        pairs = zip(counts, class_weights or [1] * len(counts), strict=True)
        masses = [1 / weight if count else 0 for count, weight in pairs]
        total = sum(masses)
        return tuple(max(mass / total, _MIN_PROBABILITY) for mass in masses)

    def _count_errors(self, node: TrainingNode) -> float:
        return self._costs.compute_cost(node.counts, self._costs.choose_label(node.counts))

    def _compute_leaf_cost(self, node: TrainingNode) -> tuple[float, float]:
        prior = node.parent.smoothed if node.parent else self._compute_flat_prior()
        nats = lgamma(node.rows * node.sample_fraction + _PRIOR_ROWS) - lgamma(_PRIOR_ROWS)
        for count, proportion in zip(node.counts, prior, strict=True):
            if count:
                prior_count = _PRIOR_ROWS * proportion
                nats -= lgamma(count * node.sample_fraction + prior_count) - lgamma(prior_count)
        return 1, nats / log(2)

    def _compute_total_bits(self, node: TrainingNode, model_bits: float, loss: float) -> float:
        return model_bits + loss


class RegressionCode(DescriptionLength):
    """A Gaussian code with one variance per subtree, so a split is compared with local noise.

    Args:
        root: The root of the tree, which may still grow.
        attribute_count: The number of attributes from which each split is selected.
    """

    _size_rules = (_SizeRule(4, 0.28),)

    def __init__(self, root: TrainingNode, attribute_count: int) -> None:
        super().__init__(root, attribute_count)
        self._bit_price = 0.4
        self._optimism_rows = 1.0
        """Fitting a leaf's threshold and mean hides the squared error of this many rows."""

    def prune_tree(self) -> None:
        """Prune by description length, more strictly the more variance the grown tree leaves."""
        if not self.root.children:
            return
        leaves = (node for node in self.root.walk_top_down() if not node.children)
        residual = sum((leaf.rows + 1) * leaf.variance for leaf in leaves) / self.root.rows
        noise = min(residual / (_NOISY_VARIANCE_RATIO * self.root.variance or 1), 1)
        self._bit_price, self._optimism_rows = 0.15 + 0.45 * noise, 0.25 + 2.75 * noise
        # In noisy data, a leaf of a few rows describes outliers, which this code would reward.
        min_rows = min(1 + 3.5 * noise, self.root.rows / 4)
        protected = _find_protected_nodes(self.root)
        self._keep_splits(
            protected.union(
                node
                for node in self.root.walk_top_down()
                if all(child.rows >= min_rows for child in node.children)
            )
        )
        super().prune_tree()

    def prune_for_size(self, size_penalty: float) -> None:
        """Prune by squared error under `size_penalty`."""

        def compute_loss(node: TrainingNode) -> float:
            return self._compute_leaf_cost(node)[1]

        loss = sum(compute_loss(node) for node in self.root.walk_top_down() if not node.children)
        fraction = max(_DECISIVE_ROWS / self.root.rows, _DECISIVE_LOSS_FRACTION)
        max_price = size_penalty * fraction * loss
        self._keep_splits(self._select_splits(compute_loss, lambda _: 0, size_penalty, max_price))

    def _compute_leaf_cost(self, node: TrainingNode) -> tuple[float, float]:
        return 1, (node.rows * node.sample_fraction + self._optimism_rows) * node.variance

    def _compute_total_bits(self, node: TrainingNode, model_bits: float, loss: float) -> float:
        # One row at the node's own variance keeps a few equal values from costing nothing.
        bits_per_row = log2(loss / (node.variance or 1) + 1) / 2
        return model_bits + node.rows * node.sample_fraction * bits_per_row


def _find_protected_nodes(root: TrainingNode) -> set[TrainingNode]:
    """Return the nodes whose split the user specified, and their ancestors."""
    protected: set[TrainingNode] = set()
    for node in root.walk_bottom_up():
        if node.children and (node.edit or not protected.isdisjoint(node.children)):
            protected.add(node)
    return protected
