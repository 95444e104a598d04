from pathlib import Path

import pytest
from tables import get_verified_predictions, table

import sqltree

WEATHER = f"FROM read_csv('{Path(__file__).parents[2] / 'fixtures/weather.csv'}', all_varchar=true)"
WITH_DAYS = f"SELECT 'July ' || row_number() OVER () AS day, * {WEATHER}"


def summarize_tree(tree, id_=0):
    node = tree.nodes[id_]
    if not node.split:
        return tree.classes[node.label]
    branches = zip(node.split.groups, node.children, strict=True)
    name = tree.features[node.split.feature].name
    return name, {value: summarize_tree(tree, child) for (value,), child in branches}


def test_weather_gains():
    tree = sqltree.ID3Classifier().fit(table(WEATHER), "play").tree_
    splits = (tree.nodes[0], *tree.nodes[0].rivals)
    assert [(tree.features[s.split.feature].name, round(s.gain / 14, 4)) for s in splits] == [
        ("outlook", 0.2467),
        ("humidity", 0.1518),
        ("windy", 0.0481),
        ("temperature", 0.0292),
    ]


@pytest.mark.parametrize("learner", [sqltree.ID3Classifier, sqltree.C45Classifier])
def test_weather_tree(learner):
    assert summarize_tree(learner().fit(table(WEATHER), "play").tree_) == (
        "outlook",
        {
            "overcast": "yes",
            "rainy": ("windy", {"false": "yes", "true": "no"}),
            "sunny": ("humidity", {"high": "no", "normal": "yes"}),
        },
    )


def test_id3_prefers_a_column_of_days_and_c45_does_not():
    days = table(WITH_DAYS)
    assert summarize_tree(sqltree.ID3Classifier().fit(days, "play").tree_)[0] == "day"
    assert summarize_tree(sqltree.C45Classifier().fit(days, "play").tree_)[0] == "outlook"


def test_the_gain_ratio_alone_turns_down_days_that_repeat():
    days = table(
        """SELECT 'day ' || i // 4 AS day, (i // 4 % 2)::TEXT AS parity,
            (i // 4 % 2 = 0) <> (i % 23 = 0) AS y, (i % 3)::TEXT AS noise
        FROM range(160) AS numbers(i)"""
    )
    assert summarize_tree(sqltree.ID3Classifier().fit(days, "y").tree_)[0] == "day"
    assert summarize_tree(sqltree.C45Classifier(pruning=None).fit(days, "y").tree_)[0] == "parity"


@pytest.mark.parametrize(
    ("x", "count", "sizes"),
    [
        ("i", 1000, [200] * 5),
        ("exp(i / 30)", 1000, [200] * 5),
        ("DATE '2020-01-01' + i::INT", 1000, [200] * 5),
        ("if(i = 999, 'inf'::DOUBLE, i)", 1000, [200] * 5),
        ("if(i < 600, 0, i * 1.5)", 1000, [600, 200, 200]),
        ("if(i BETWEEN 100 AND 800, 100, i)", 1000, [100, 701, 199]),
        ("if(i < 300, NULL, i)", 1000, [140] * 5 + [300]),
        ("if(i = 14, 1e12, i)", 15, [3] * 5),
        ("[0.001, 0.002, 1e6][1 + i // 5]", 15, [5] * 3),
    ],
)
def test_numbers_fall_in_ranges_of_equal_frequency(x, count, sizes):
    rows = table(f"SELECT {x} AS x, i % 2 AS y FROM range({count}) AS numbers(i)")
    model = sqltree.ID3Classifier().fit(rows, "y")
    tree, leaves = model.tree_, list(model.apply(rows))
    assert [tree.nodes[leaf].rows for leaf in tree.leaves] == sizes
    assert [leaves.count(leaf) for leaf in tree.leaves] == sizes


def test_a_value_with_no_branch_takes_the_nodes_own_shares(tmp_path):
    model = sqltree.ID3Classifier().fit(table(WEATHER), "play")
    new = table(
        """FROM (VALUES ('foggy', 'hot', 'high', 'true'), ('sunny', 'hot', NULL, 'true'))
        AS days(outlook, temperature, humidity, windy)"""
    )
    assert get_verified_predictions(model, new, tmp_path) == ["yes", "no"]
    assert model.predict_proba(new)[:, 1] == pytest.approx([9 / 14, 2 / 5])


def test_a_split_that_gains_nothing_is_still_made():
    rows = table("SELECT i % 2 AS a, i // 2 AS b, i IN (1, 2) AS y FROM range(4) AS numbers(i)")
    assert sqltree.ID3Classifier().fit(rows, "y").score(rows, "y") == 1


def test_close_values_get_ranges_of_their_own_while_there_are_enough():
    rows = table(
        "SELECT CASE WHEN i < 9 THEN 1e0 WHEN i < 18 THEN 1.5 ELSE 1e6 END + 1e9 AS x, "
        "i BETWEEN 9 AND 17 AS y FROM range(5000) AS numbers(i)"
    )
    assert sqltree.ID3Classifier().fit(rows, "y").score(rows, "y") == 1
