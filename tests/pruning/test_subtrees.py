"""The best subtree of a size, against a search of every subtree."""

import random
from itertools import product
from math import log

import pandas as pd
import pytest

from sqltree import SLIQClassifier
from sqltree.model.schema import Column, DataType, Metadata
from sqltree.model.tree import Node, RangeSplit, Tree
from sqltree.pruning.subtrees import SubtreeSearch, cut_back, extract_subtree


def build_random_tree(seed, leaves=16, max_branches=4):
    generator, nodes = random.Random(seed), []

    def add_node(size):
        id_ = len(nodes)
        nodes.append(None)
        children, counts = (), (generator.randrange(40), generator.randrange(6))
        if size > 1:
            ends = sorted(
                generator.sample(range(1, size), generator.randrange(1, min(size, max_branches)))
            )
            children = tuple(
                add_node(b - a) for a, b in zip([0, *ends], [*ends, size], strict=True)
            )
            counts = tuple(sum(nodes[child].counts[k] for child in children) for k in (0, 1))
        split = RangeSplit(0, (str(id_),), 0) if children else None
        nodes[id_] = Node(sum(counts), counts, (0.5, 0.5), 0, split=split, children=children)
        return id_

    add_node(leaves)
    return Tree(Metadata("", Column("y", DataType.TEXT), ("a", "b"), ()), tuple(nodes))


def compute_node_loss(node):
    return -sum(count * log(count / node.rows) for count in node.counts if count)


def compute_loss(tree):
    return sum(compute_node_loss(tree.nodes[leaf]) for leaf in tree.leaves)


def enumerate_subtrees(tree, id_=0):
    """Yield the leaf count and the loss of each subtree."""
    node = tree.nodes[id_]
    yield 1, compute_node_loss(node)
    if node.children:
        for parts in product(*(list(enumerate_subtrees(tree, child)) for child in node.children)):
            yield tuple(map(sum, zip(*parts, strict=True)))


@pytest.mark.parametrize("seed", range(20))
def test_search_matches_exhaustive_enumeration(seed):
    tree = build_random_tree(seed, max_branches=2 + seed % 3)
    subtrees = list(enumerate_subtrees(tree))
    for size in range(1, len(tree.leaves)):
        subtree = cut_back(tree, size)
        best = min(value for leaves, value in subtrees if leaves <= size)
        assert compute_loss(subtree) == pytest.approx(best)
        assert len(subtree.leaves) == min(
            leaves for leaves, value in subtrees if value < best + 1e-9
        )
        for node in subtree.nodes:
            assert bool(node.split) == bool(node.children)
            assert not node.children or node.rows == sum(
                subtree.nodes[c].rows for c in node.children
            )


@pytest.mark.parametrize("max_branches", [2, 4])
def test_pruning_path_is_close_to_the_exact_search(max_branches):
    tree, sizes = build_random_tree(1, 400, max_branches), range(40, 400, 15)
    exact = [compute_loss(cut_back(tree, size)) for size in sizes]
    search = SubtreeSearch(tree, 400, max_exact_steps=0)
    for size, best in zip(sizes, exact, strict=True):
        subtree = extract_subtree(tree, search.find_split_nodes(size))
        assert size - max_branches < len(subtree.leaves) <= size
        assert best - 1e-9 <= compute_loss(subtree) < 1.005 * best


def test_a_weak_split_is_kept_for_the_strong_ones_below_it():
    rows = pd.DataFrame(
        [(a, b, c, a != b, 60 if c == (a != b) else 50) for a, b, c in product([0, 1], repeat=3)],
        columns=["a", "b", "c", "y", "n"],
    )
    model = SLIQClassifier(max_leaf_nodes=4, pruning=None)
    assert compute_loss(model.fit(rows, "y", exclude="c", sample_weight="n").tree_) == 0


def test_a_small_tree_keeps_the_riskiest_segment_though_no_decision_changes():
    events = {(0, 0): 10, (0, 1): 40, (1, 0): 100, (1, 1): 900}
    rows = pd.DataFrame(
        [(*cell, y, n if y else 10_000 - n) for cell, n in events.items() for y in (0, 1)],
        columns=["a", "b", "y", "n"],
    )
    tree = SLIQClassifier(max_leaf_nodes=3).fit(rows, "y", sample_weight="n").tree_
    assert [tree.nodes[leaf].counts[1] for leaf in tree.leaves] == [50, 100, 900]
