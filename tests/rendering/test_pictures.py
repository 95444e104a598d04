import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from sample_trees import (
    MARKUP_TREE,
    build_chain_tree,
    build_grouped_model,
    build_multiclass_stump,
    build_regression_stump,
    build_stump,
)

from sqltree import SqlTreeError
from sqltree.estimators.loading import build_estimator
from sqltree.model.tree import RangeSplit

NAMESPACE = "{http://www.w3.org/2000/svg}"
MARKUP_TEXTS = ["=1+1", "R&D <new>", r'"say \"no\""', "</title><script>alert(1)</script>", "&lt;"]
FRAUD_TREE = build_stump(
    RangeSplit(0, ("1",), 0), [(9890, 10), (68, 32)], classes=("false", "true")
)


def parse_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{NAMESPACE}text")]


def draw_texts(tree):
    return set(parse_texts(build_estimator(tree).to_svg()))


def test_svg_escapes_markup():
    svg = build_estimator(MARKUP_TREE).to_svg()
    tags = {element.tag.removeprefix(NAMESPACE) for element in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "title", "g", "rect", "text", "path"}
    assert [text for text in MARKUP_TEXTS if text not in "".join(parse_texts(svg))] == []


def test_svg_shows_sizes_and_shares():
    assert {"4 rows · 50%", "30.0", "std dev 2.0"} <= draw_texts(build_regression_stump())
    assert {"c11", "15%", "c10 14%, c9 13%"} <= draw_texts(build_multiclass_stump())


def test_pictures_show_the_rate_of_the_positive_class():
    assert {"true 0.4%", "true 0.1%", "true 32.0%", "→ false"} <= draw_texts(FRAUD_TREE)
    assert "true 32.0%" in build_estimator(FRAUD_TREE).to_dot()
    assert "false 68.0%" in draw_texts(FRAUD_TREE.replace_metadata(positive=0))


def test_pictures_mark_edits_and_state_the_threshold():
    root, *leaves = FRAUD_TREE.nodes
    tree = replace(FRAUD_TREE, nodes=(replace(root, edit="forced"), *leaves))
    model = build_estimator(tree).set_threshold(0.3)
    for picture in model.to_svg(), model.to_dot():
        assert picture.count("forced split") == picture.count("→ true") == 1
        assert "true if its probability is at least 0.3" in picture


def test_large_tree_is_folded():
    model = build_estimator(build_chain_tree(1200))
    assert {"+1,196 leaves", "#10"} <= set(parse_texts(model.tree_._repr_svg_()))
    assert model.to_svg(max_depth=1).count('class="node"') == 3
    assert model.to_svg(max_depth=0).count('class="node"') == 1
    assert model.to_svg(max_leaves=8).count('class="node"') == 15
    assert model.to_dot().count(" -> ") == 2400
    with pytest.raises(SqlTreeError, match="max_depth"):
        model.to_svg(max_depth=-1)


def test_grouped_model_has_no_picture():
    model = build_estimator(build_grouped_model({"a": FRAUD_TREE}, FRAUD_TREE))
    assert model._repr_svg_() is None
    with pytest.raises(SqlTreeError, match="to_svg needs a single tree"):
        model.to_svg()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot on PATH")
def test_graphviz_parses_the_dot_output():
    dot = build_estimator(MARKUP_TREE).to_dot().encode()
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, check=True).stdout
    assert [text for text in MARKUP_TEXTS if text not in "".join(parse_texts(svg))] == []
