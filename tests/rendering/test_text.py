import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.cells import cell_len
from sample_trees import (
    MARKUP_TREE,
    build_chain_tree,
    build_grouped_model,
    build_multiclass_stump,
    build_regression_stump,
    build_stump,
)

import sqltree
from sqltree.estimators.loading import build_estimator
from sqltree.model.schema import Column, DataType
from sqltree.model.tree import CategorySplit, Fallback, RangeSplit, Rival

SPLIT = RangeSplit(0, ("30",), 1)


def print_tree(tree, **options):
    return build_estimator(tree).to_text(**options)


def parse_conditions(text):
    return [line.split("─ ")[1].split("  ")[0] for line in text.splitlines() if "─ " in line]


def replace_node(tree, node_id, **changes):
    nodes = list(tree.nodes)
    nodes[node_id] = replace(nodes[node_id], **changes)
    return replace(tree, nodes=tuple(nodes))


def test_layout():
    tree = build_stump(SPLIT, [(6, 0), (1, 3)]).replace_metadata(
        rows_without_target=1,
        left_out=(("id", "identifier"), ("uuid", "identifier"), ("one", "constant")),
        cautions=("x leaks the target.",),
    )
    assert str(build_estimator(tree).tree_).splitlines() == [
        "SLIQClassifier for y: 10 rows, 2 leaves, depth 1",
        "",
        "node  condition             rows  prediction         a      b",
        "   0  all rows                10  a              70.0%  30.0%",
        "   1  ├─ x <= 30               6  a           *   100%     0%",
        "   2  └─ x > 30 or missing     4  b           *  25.0%  75.0%",
        "",
        "* marks a leaf. The positive class is b.",
        "A missing value takes the branch with the most rows, unless another branch names it.",
        "Left out: 1 row with no y.",
        "Left out: id, uuid (identifier).",
        "Left out: one (constant).",
        "Caution: x leaks the target.",
    ]


@pytest.mark.parametrize(
    ("split", "has_missing", "expected"),
    [
        (RangeSplit(0, ("1",), 0), True, ["x <= 1 or missing", "x > 1"]),
        (RangeSplit(0, ("1",), 0), False, ["x <= 1", "x > 1"]),
        (RangeSplit(0, ("1",), 1), False, ["x <= 1", "x > 1 or missing"]),
        (RangeSplit(0, (), 1), True, ["x is not missing", "x is missing"]),
        (RangeSplit(0, ("1", "5"), 3), True, ["x <= 1", "1 < x <= 5", "x > 5", "x is missing"]),
        (CategorySplit(0, (("1",), ("2", "3")), 0, 0), False, ["x = 1", "x in {2, 3}"]),
        (CategorySplit(0, (("1",), ("2",)), 0, 1), False, ["x = 1", "x = 2 or unseen"]),
        (CategorySplit(0, (tuple("2345"), ("1",)), 1, 0), True, ["x != 1", "x = 1 or missing"]),
        (CategorySplit(0, (("1",), ()), 1, Fallback.STAY), True, ["x = 1", "x is missing"]),
    ],
)
def test_conditions_state_where_values_go(split, has_missing, expected):
    counts = [(9, 0)] + [(0, 1)] * (len(expected) - 1)
    tree = build_stump(split, counts, has_missing=has_missing)
    assert parse_conditions(print_tree(tree)) == expected


@pytest.mark.parametrize(("threshold", "kind"), [("0", "integer"), ("0.5", "float64")])
def test_binary_feature_is_printed_as_equality(threshold, kind):
    column = Column("x", DataType(kind))
    tree = build_stump(RangeSplit(0, (threshold,), 1), [(9, 0), (0, 2)], column=column)
    tree = tree.replace_metadata(features=(replace(tree.features[0], is_binary=True),))
    assert parse_conditions(print_tree(tree)) == ["x = 0", "x = 1 or missing"]


def test_fit_detects_binary_features():
    rows = pd.DataFrame({"flag": [0, 1] * 20, "count": [0, 0, 2, 2] * 10})
    model = sqltree.SLIQClassifier(pruning=None).fit(rows, rows["flag"] * rows["count"])
    conditions = set(parse_conditions(model.to_text()))
    assert "flag = 1" in {condition.removesuffix(" or missing") for condition in conditions}
    assert not any(condition.startswith("count =") for condition in conditions)


def test_ordered_category_is_printed_by_level():
    column = Column("size", DataType.INTEGER, levels=("xs", "s", "m"))
    tree = build_stump(RangeSplit(0, ("1",), 0), [(9, 0), (0, 2)], column=column, has_missing=False)
    assert parse_conditions(print_tree(tree)) == ["size <= s", "size > s"]


def test_fallbacks_are_explained():
    split = CategorySplit(0, (("1",), ("2",)), Fallback.SPREAD, Fallback.STAY)
    text = print_tree(build_stump(split, [(2.5, 0), (0, 0.04)]))
    assert "An unseen value stops at the node" in text
    assert "A missing value goes down every branch" in text
    assert "most rows" not in text
    assert " 2.5 " in text and " 0.04 " in text


def test_long_lists_are_truncated_unless_full():
    groups = tuple(tuple(str(code) for code in range(start, 1200, 2)) for start in (1000, 1001))
    tree = build_stump(CategorySplit(0, groups, 0, 0), [(9, 0), (0, 1)], has_missing=False)
    truncated = "x in {1001, 1003, 1005, 1007, 1009, 1011, +94 more}"
    assert parse_conditions(print_tree(tree))[1] == truncated
    assert parse_conditions(print_tree(tree, full=True))[1] == f"x in {{{', '.join(groups[1])}}}"


def test_wide_and_control_characters_keep_columns_aligned():
    text = print_tree(MARKUP_TREE)
    assert all(char.isprintable() for char in text.replace("\n", ""))
    table = text.split("\n\n")[1].splitlines()
    assert len(table) == len(MARKUP_TREE.nodes) + 1
    assert len({cell_len(line) for line in table}) == 1


def test_many_classes_show_the_largest_and_the_positive_class():
    tree = build_multiclass_stump()
    assert print_tree(tree, full=True).splitlines()[2].split()[4:] == list(tree.classes)
    assert "There are 12 classes." in print_tree(tree)
    root_line = print_tree(tree.replace_metadata(positive=0)).splitlines()[3]
    assert root_line.endswith("1.3%  c11 15%, c10 14%, c9 13%")


def test_weighted_regression():
    lines = print_tree(build_regression_stump().replace_metadata(weighted=True)).splitlines()
    assert "total weight 8" in lines[0]
    assert lines[2].split() == ["node", "condition", "weight", "prediction", "std", "dev"]
    assert lines[5].split()[-4:] == ["4", "30.0", "*", "2.0"]


def test_deep_tree_folds_by_depth_or_leaves():
    tree = build_chain_tree(1200)
    assert len(parse_conditions(print_tree(tree, full=True))) == 2400
    assert len(parse_conditions(print_tree(tree, max_depth=50))) == 100
    assert "+1,199" in print_tree(tree, max_depth=2)
    assert len(parse_conditions(print_tree(tree, max_leaves=5))) == 8
    with pytest.raises(sqltree.SqlTreeError, match="max_leaves must be an integer"):
        print_tree(tree, max_leaves=0)


def test_large_tree_folds_to_its_strongest_splits():
    x = np.arange(1024)
    # Every row differs from its neighbors, but only the last 16 differ by much.
    y = x * 1e-3 + np.where(x >= 1008, (x - 1007) * 100.0, 0)
    model = sqltree.SLIQRegressor(pruning=None, max_bins=None, max_depth=10)
    model.fit(pd.DataFrame({"x": x * 1.5}), y)
    text = str(model.tree_)
    rows = [line.split() for line in text.splitlines() if "─ " in line]
    leaf_rows = [row for row in rows if row[-2] == "*"]
    folded_counts = [int(row[-2]) for row in rows if row[-2].startswith("+")]
    assert len(leaf_rows) + len(folded_counts) == 40
    assert len(leaf_rows) + sum(folded_counts) == model.get_n_leaves()
    assert {int(row[0]) for row in leaf_rows} >= set(
        model.apply(pd.DataFrame({"x": x[1008:] * 1.5}))
    )
    assert f"{sum(folded_counts)} leaves are folded. To see all, use to_text(full=True)" in text


def test_edited_nodes_are_marked_and_revealed_first():
    tree = replace_node(build_chain_tree(100), 0, edit="forced")
    tree = replace_node(replace_node(tree, 2, edit="split"), 3, edit="pruned")
    lines = print_tree(tree).splitlines()
    assert [lines[3 + node_id].count("[") for node_id in range(5)] == [1, 0, 1, 1, 0]
    assert "all rows [forced split]" in lines[3]
    assert "[manual split]" in lines[5] and "[pruned]" in lines[6]


def test_threshold_is_stated_and_changes_the_predictions():
    model = build_estimator(build_stump(SPLIT, [(99, 1), (7, 3)]))
    assert "set_threshold" in model.to_text()
    text = model.set_threshold(0.2).to_text()
    assert "The prediction is b if its probability is at least 0.2." in text
    assert text.splitlines()[5].split()[-4] == "b"
    assert list(model.rules()["prediction"]) == ["a", "b"]


def test_grouped_model_prints_its_largest_groups():
    trees = {f"r{size}": build_stump(SPLIT, [(size, 0), (0, 1)]) for size in range(1, 12)}
    trees[None] = build_stump(SPLIT, [(0, 30), (1, 0)])
    model = build_grouped_model(trees, build_stump(SPLIT, [(66, 30), (1, 11)]))
    text = print_tree(model)
    assert text.startswith("SLIQClassifier for y: 108 rows, 12 groups, 24 leaves, depth 1\n")
    headings = [line.split(":")[0] for line in text.splitlines() if line.startswith("region")]
    expected = [f"region = r{size}" for size in range(3, 12)]
    assert headings == [*expected, "region is missing", "region is unseen"]
    assert "Not shown: 2 smaller groups." in text
    assert "region = r1: 2 rows, 2 leaves" in print_tree(model, full=True)


def test_rival_without_categories_names_only_its_feature():
    rival = Rival(CategorySplit(0, (), Fallback.STAY, Fallback.STAY), 0.5)
    tree = replace_node(build_stump(SPLIT, [(6, 0), (1, 3)]), 0, rivals=(rival,))
    assert list(build_estimator(tree).rivals()["split"]) == ["x <= 30", "x (by category)"]


def test_printing_imports_no_slow_library(tmp_path):
    build_estimator(build_regression_stump()).save(tmp_path / "model.json")
    code = (
        "import sys, sqltree; str(sqltree.load(sys.argv[1]).tree_);"
        "print({'rich', 'jinja2', 'pandas', 'numpy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, tmp_path / "model.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr
