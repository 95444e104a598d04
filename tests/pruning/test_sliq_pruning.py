"""Signal and noise under the default pruning, and the costs of the SLIQ paper's strategies."""

import duckdb
import pytest

import sqltree
from sqltree.model.labels import CostMatrix
from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.pruning.error_based import PAPER_STRATEGIES, prune_by_paper_strategy

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

RARE_RISK_QUERY = (
    "SELECT i < 100 AS risky, if(risky, i < 30, i < 109) AS y FROM range(1000) AS r(i)"
)


def fit_tree(query, **parameters):
    return sqltree.SLIQClassifier(**parameters).fit(duckdb.connect().sql(query), "y").tree_


def test_a_difference_in_risk_is_kept_though_both_leaves_predict_alike():
    tree = fit_tree(RARE_RISK_QUERY)
    assert [tree.nodes[leaf].counts for leaf in tree.leaves] == [(891, 9), (70, 30)]
    assert tree.nodes[2].estimate[1] == pytest.approx((30 + 40 / 1002 + 0.5) / 102)


@pytest.mark.parametrize("strategy", PAPER_STRATEGIES)
def test_the_papers_strategies_count_errors_only(strategy):
    assert len(fit_tree(RARE_RISK_QUERY, pruning=strategy).nodes) == 1


@pytest.mark.parametrize("classes", [2, 5])
def test_noise_gives_one_leaf(classes):
    tree = fit_tree(f"""
        SELECT hash(8 * i) / 1e19 AS real, hash(8 * i + 1) % 50 AS whole,
            'a' || hash(8 * i + 2) % 8 AS few, 'b' || hash(8 * i + 3) % 300 AS many,
            'c' || hash(8 * i + 4) % 30000 AS more, hash(8 * i + 5) % {classes} AS y
        FROM range(100000) AS r(i)""")
    assert len(tree.features) == 5
    assert len(tree.nodes) == 1


def test_a_noise_column_of_many_values_does_not_displace_a_weak_signal():
    tree = fit_tree("""
        SELECT 'z' || hash(4 * i) % 2000 AS zip, i % 2 AS signal,
            hash(4 * i + 1) % 100 < 45 + 10 * signal AS y
        FROM range(10000) AS r(i)""")
    assert [tree.features[node.split.feature].name for node in tree.nodes if node.split] == [
        "signal"
    ]


def test_a_narrow_band_is_found_with_its_exact_ends():
    tree = fit_tree("""
        SELECT i * 7919 % 1000000 AS amount, hash(i) % 1000 AS noise,
            amount BETWEEN 9990 AND 9999 AS y
        FROM range(1000000) AS r(i)""")
    assert sorted(node.split.cuts for node in tree.nodes if node.split) == [("9989",), ("9999",)]


def test_xor_gives_four_pure_leaves():
    tree = fit_tree("SELECT i % 2 AS a, i // 2 % 2 AS b, a <> b AS y FROM range(2000) AS r(i)")
    assert [sorted(tree.nodes[leaf].counts) for leaf in tree.leaves] == [[0, 500]] * 4


def test_exceeding_the_depth_limit_raises_an_error_that_names_max_depth():
    with pytest.raises(sqltree.SqlTreeError, match=r"limit of 200 levels\. Set max_depth"):
        fit_tree("SELECT i AS x, i % 2 AS y FROM range(300) AS r(i)", pruning=None, max_bins=None)


def build_node(*parts):
    """Return a leaf from its class counts, or a node from its two subtrees."""
    if isinstance(parts[0], int):
        return TrainingNode(parts, sum(parts), counts=parts)
    node = build_node(*map(sum, zip(*(child.counts for child in parts), strict=True)))
    node.split, node.children = ThresholdSplit(0, 0, None, 0), list(parts)
    return node


@pytest.mark.parametrize(
    ("strategy", "errors_saved", "nodes"),
    # Under `full` a leaf costs 1 + errors and a split 1 + 1 + 2. Under `partial` they cost
    # 2 + errors and, with the majority's child dropped, 2 + 1 + 2.
    [("full", 3, 1), ("full", 4, 3), ("partial", 3, 1), ("partial", 4, 3), ("hybrid", 4, 3)],
)
def test_the_papers_costs_decide(strategy, errors_saved, nodes):
    root = build_node(build_node(20, 0), build_node(0, errors_saved))
    prune_by_paper_strategy(root, strategy, CostMatrix())
    assert len(list(root.walk_top_down())) == nodes


def test_only_one_sided_strategies_use_the_parent_prediction():
    inheriting = {}
    for strategy in PAPER_STRATEGIES:
        root = build_node(build_node(build_node(30, 0), build_node(0, 4)), build_node(0, 20))
        prune_by_paper_strategy(root, strategy, CostMatrix())
        inheriting[strategy] = [
            node.counts for node in root.walk_top_down() if node.uses_parent_prediction
        ]
    assert inheriting == {"full": [], "partial": [(30, 4)], "hybrid": [(30, 4)]}


def test_equal_classes_along_one_column_give_a_balanced_tree():
    tree = fit_tree("SELECT i AS x, i // 20 AS y FROM range(320) AS r(i)")
    assert (len(tree.leaves), max(tree.depths)) == (16, 4)
