"""`prune_node`, `split_node` and `refit`, checked against pandas."""

import pandas as pd
import pytest
from click.testing import CliRunner

import sqltree
from sqltree.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")

PENGUINS = pd.read_csv("fixtures/penguins.csv")


@pytest.fixture(scope="module")
def model():
    return sqltree.SLIQClassifier(max_depth=2).fit(PENGUINS, "species")


def assert_counts_match(model, rows):
    expected = pd.crosstab(model.apply(rows), rows["species"]).reindex(
        columns=model.classes_, fill_value=0
    )
    tree = model.tree_
    actual = {leaf: list(tree.nodes[leaf].counts) for leaf in tree.leaves if tree.nodes[leaf].rows}
    assert actual == {leaf: counts.tolist() for leaf, counts in expected.iterrows()}


def test_pruned_node_predicts_for_its_whole_subtree(model, tmp_path):
    model.prune_node(1).save(tmp_path / "pruned.json")
    pruned = sqltree.load(tmp_path / "pruned.json")
    assert (model.get_n_leaves(), pruned.get_n_leaves()) == (4, 3)
    assert pruned.tree_.nodes[1].edit == "pruned"
    assert "pruned" in pruned.to_text()
    assert_counts_match(pruned, PENGUINS)


def test_best_split_equals_a_fit_of_the_nodes_rows(model):
    pruned = model.prune_node(1)
    edited = pruned.split_node(1, PENGUINS)
    stump = sqltree.SLIQClassifier(max_depth=1, pruning=None)
    stump.fit(PENGUINS[pruned.apply(PENGUINS) == 1], "species")
    assert edited.tree_.nodes[1].split == stump.tree_.nodes[0].split
    assert edited.tree_.nodes[1].edit == "split"
    assert edited.tree_.nodes[4:] == model.tree_.nodes[4:]
    assert_counts_match(edited, PENGUINS)


@pytest.mark.parametrize(
    ("options", "condition"),
    [
        ({"feature": "body_mass_g", "threshold": 3500}, "body_mass_g <= 3500"),
        ({"feature": "island", "categories": ["Dream"]}, "island == 'Dream'"),
    ],
)
def test_chosen_split_sends_the_named_values_left(model, options, condition):
    edited = model.split_node(2, PENGUINS, **options)
    rows = PENGUINS[model.apply(PENGUINS) == 2].dropna(subset=options["feature"])
    assert edited.apply(rows).tolist() == [3 if left else 4 for left in rows.eval(condition)]
    assert_counts_match(edited, PENGUINS)


def test_refit_keeps_the_splits_and_recounts(model, tmp_path):
    assert model.refit(PENGUINS).tree_ == model.tree_
    rows = PENGUINS.query("island == 'Dream'")
    model.refit(rows).save(tmp_path / "refitted.json")
    refitted = sqltree.load(tmp_path / "refitted.json")
    assert [each.split for each in refitted.tree_.nodes] == [
        each.split for each in model.tree_.nodes
    ]
    assert min(node.rows for node in refitted.tree_.nodes) == 0
    assert_counts_match(refitted, rows)
    assert "refitted" in refitted.to_text()
    refitted.report(tmp_path / "report.html", PENGUINS)
    assert len(refitted.rules(PENGUINS)) == 4


def test_refitted_regression_has_the_weighted_moments_of_the_new_rows():
    rows = PENGUINS.dropna().assign(weight=lambda frame: frame.index % 3 + 1)
    model = sqltree.SLIQRegressor(max_depth=2).fit(rows.drop(columns="weight"), "body_mass_g")
    rows = rows.assign(body_mass_g=rows["body_mass_g"] + 100 * rows["bill_depth_mm"])
    refitted = model.refit(rows, sample_weight="weight")
    expanded = rows.loc[rows.index.repeat(rows["weight"])]
    groups = [(0, expanded), *expanded.groupby(model.apply(expanded))]
    for node_id, group in groups:
        node, target = refitted.tree_.nodes[node_id], group["body_mass_g"]
        expected = (len(target), target.mean(), target.var(ddof=0))
        assert (node.rows, *node.estimate, node.variance) == pytest.approx(expected)


def test_commands_keep_the_holdout_only_if_it_stays_unseen(tmp_path, monkeypatch):
    PENGUINS.to_csv(tmp_path / "birds.csv", index=False)
    monkeypatch.chdir(tmp_path)
    for command in [
        "fit birds.csv -t sex --max-depth 2 --holdout 0.3 -o 1.json",
        "edit 1.json birds.csv --split 1 --feature island --categories Dream,Biscoe -o 2.json",
        "edit 2.json --prune 1 --decision-threshold 0.4 -o 3.json",
        "refit 3.json birds.csv --all-rows -o 4.json",
    ]:
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    fitted, split, pruned, refitted = (sqltree.load(f"{n}.json").tree_ for n in range(1, 5))
    assert split.nodes[1].split.groups[0] == ("Dream", "Biscoe")
    assert split.nodes[0] == fitted.nodes[0]
    assert pruned.metadata.holdout == fitted.metadata.holdout
    assert (refitted.metadata.holdout, refitted.metadata.threshold) == (None, 0.4)
    assert refitted.nodes[0].rows == PENGUINS["sex"].count()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.prune_node(99), "no node 99"),
        (lambda model: model.prune_node(2), "Node 2 is a leaf"),
        (lambda model: model.split_node(2, PENGUINS, threshold=3), "need a `feature`"),
        (lambda model: model.split_node(2, PENGUINS, "islnd"), "Did you mean 'island'"),
        (lambda model: model.split_node(2, PENGUINS, "year", 1990), "'year' <= 1990 is impossible"),
        (lambda model: model.refit(PENGUINS.replace("Gentoo", "king")), "'king'"),
        (lambda _: sqltree.load("fixtures/v1/c45.json").refit(PENGUINS), "missing 'flipper"),
    ],
)
def test_impossible_edit_is_named(model, edit, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        edit(model)
