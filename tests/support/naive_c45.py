"""C4.5 by plain recursion over lists of rows, sharing no code with sqltree.

A row is (values, class, weight). Text values are categories, and None is missing.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from math import log2, sqrt

from scipy.stats import norm

SLACK = 1e-6


@dataclass
class Node:
    rows: list
    column: int | None = None
    threshold: float | None = None
    children: dict = field(default_factory=dict)

    def side(self, values):
        value = values[self.column]
        return value if value is None or self.threshold is None else value > self.threshold

    def divide(self, rows):
        known = {}
        for row in rows:
            known.setdefault(self.side(row[0]), []).append(row)
        unknown = known.pop(None, [])
        seen = sum(map(sum_weights, known.values()))
        return {
            side: [*own, *((x, y, w * sum_weights(own) / seen) for x, y, w in unknown)]
            for side, own in sorted(known.items())
        }

    def leaves(self):
        return [leaf for child in self.children.values() for leaf in child.leaves()] or [self]


def sum_weights(rows):
    return sum(w for *_, w in rows)


def sum_by_class(rows):
    found = {}
    for _, label, w in rows:
        found[label] = found.get(label, 0) + w
    return found


def count_errors(rows):
    return sum_weights(rows) - max(sum_by_class(rows).values())


def compute_entropy(weights):
    return sum(w * log2(sum(weights) / w) for w in weights if w > 0)


def compute_gain(parts):
    whole = [row for part in parts for row in part]
    before, *after = (compute_entropy(sum_by_class(rows).values()) for rows in (whole, *parts))
    return before - sum(after)


class NaiveC45:
    def __init__(self, rows, *, smallest=2, confidence=0.25, prune=True, raising=True):
        self.table, self.smallest, self.confidence = rows, smallest, confidence
        self.raising, self.raised, self.z = raising, 0, norm.isf(confidence)
        self.classes = sorted(sum_by_class(rows))
        self.values = [set(column) - {None} for column in zip(*(x for x, *_ in rows), strict=True)]
        self.categorical = [isinstance(min(values), str) for values in self.values]
        self.root = self.collapse(self.grow(rows))
        if prune:
            self.root = self.prune(self.root)

    def grow(self, rows):
        total, offers = sum_weights(rows), []
        if count_errors(rows) < SLACK or total < 2 * self.smallest - SLACK:
            return Node(rows)
        for column, categorical in enumerate(self.categorical):
            known = [row for row in rows if row[0][column] is not None]
            if offer := (self.partition if categorical else self.cut)(known, column, total):
                saved, parts, threshold = offer
                information = compute_entropy(
                    [*map(sum_weights, parts), total - sum_weights(known)]
                )
                offers.append((column, threshold, saved / total, saved / information))
        many = [
            categorical and len(values) >= 0.3 * sum_weights(self.table)
            for categorical, values in zip(self.categorical, self.values, strict=True)
        ]
        gains = [each for column, _, each, _ in offers if all(many) or not many[column]]
        node, best = Node(rows), 0
        for column, threshold, each, ratio in offers:
            if gains and each >= sum(gains) / len(gains) - 1e-3 and ratio > best + SLACK:
                node, best = Node(rows, column, threshold), ratio
        if best:
            node.children = {side: self.grow(part) for side, part in node.divide(rows).items()}
        return node

    def partition(self, known, column, total):
        parts = list(Node(known, column).divide(known).values())
        large = sum(sum_weights(part) >= self.smallest - SLACK for part in parts)
        return (compute_gain(parts), parts, None) if large >= 2 else None

    def cut(self, known, column, total):
        smallest = max(min(0.1 * sum_weights(known) / len(self.classes), 25), self.smallest)
        best, tried = (0, None, None), 0
        for low, high in pairwise(sorted({x[column] for x, *_ in known})):
            parts = list(Node(known, column, low).divide(known).values())
            if min(map(sum_weights, parts)) >= smallest - SLACK:
                tried += 1
                if (saved := compute_gain(parts)) > best[0] + SLACK * total:
                    best = saved, parts, (low + high) / 2
        saved, parts, middle = best
        if not tried or saved - log2(tried) <= SLACK * total:
            return None
        threshold = max(value for value in self.values[column] if value <= middle + 1e-9)
        return saved - log2(tried), parts, threshold

    def collapse(self, node):
        if sum(count_errors(leaf.rows) for leaf in node.leaves()) >= count_errors(node.rows) - 1e-3:
            return Node(node.rows)
        node.children = {side: self.collapse(child) for side, child in node.children.items()}
        return node

    def prune(self, node):
        if not node.children:
            return node
        node.children = {side: self.prune(child) for side, child in node.children.items()}
        leaf, children = Node(node.rows), list(node.children.values())
        most = max(sum_weights(child.rows) for child in children)
        heaviest = [child for child in children if sum_weights(child.rows) >= most - SLACK][-1]
        branch = self.refilled(heaviest, node.rows) if self.raising else node
        as_leaf, as_tree, as_branch = map(self.estimate, (leaf, node, branch))
        if as_leaf <= min(as_tree, as_branch) + 0.1 + SLACK:
            return leaf
        if self.raising and as_branch <= as_tree + 0.1 + SLACK:
            self.raised += 1
            return self.prune(branch)
        return node

    def refilled(self, node, rows):
        if not node or not node.children:
            return Node(rows)
        parts = node.divide(rows).items()
        children = {side: self.refilled(node.children.get(side), part) for side, part in parts}
        return Node(rows, node.column, node.threshold, children)

    def estimate(self, node):
        return sum(
            self.upper_limit(sum_weights(leaf.rows), count_errors(leaf.rows))
            for leaf in node.leaves()
        )

    def upper_limit(self, n, e):
        if e < 1:
            exact = n * (1 - self.confidence ** (1 / n))
            return e + (1 - e) * exact + e * (self.upper_limit(n, 1) - 1)
        if e + 0.5 >= n:
            return max(n, e)
        z, e = self.z, e + 0.5
        return n * (e + z * z / 2 + z * sqrt(e * (1 - e / n) + z * z / 4)) / (n + z * z)

    def probabilities(self, values, node=None):
        node = node or self.root
        if node.children and node.side(values) is None:
            mixed = [
                [
                    p * sum_weights(child.rows) / sum_weights(node.rows)
                    for p in self.probabilities(values, child)
                ]
                for child in node.children.values()
            ]
            return [sum(shares) for shares in zip(*mixed, strict=True)]
        if node.children and node.side(values) in node.children:
            return self.probabilities(values, node.children[node.side(values)])
        found = sum_by_class(node.rows)
        return [found.get(label, 0) / sum_weights(node.rows) for label in self.classes]
