import duckdb
import pytest
from plans import set_plan
from tables import get_verified_predictions, pairs, table

import sqltree
from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.pruning.error_based import compute_extra_errors
from sqltree.training.plan import TrainingPlan

HOLES = """SELECT
    if(hash(i, 1) % 3 = 0, NULL, hash(i, 2) % 50) AS a,
    if(hash(i, 3) % 3 = 0, NULL, (hash(i, 4) % 6)::TEXT) AS b,
    hash(i, 5) % 1000 / 7 AS c,
    (((hash(i, 2) % 50 > 20) <> (hash(i, 4) % 6 < 2)) <> (hash(i, 6) % 5 = 0))::TEXT AS y
FROM range(600) AS numbers(i)"""


def list_splits(model):
    return [node.split for node in model.tree_.nodes]


@pytest.mark.parametrize(
    ("rows", "errors", "extra"),
    [
        (1, 0, 0.75),
        (6, 0, 1.237797),
        (16, 1, 1.475715),
        (14, 5, 1.761120),
        (10, 0.5, 1.353528),
        (100, 10, 2.749611),
        (2, 1.6, 0.4),
    ],
)
def test_extra_errors(rows, errors, extra):
    assert compute_extra_errors(rows, errors, 0.25) == pytest.approx(extra, abs=1e-6)


def test_a_missing_value_mixes_the_branches(tmp_path):
    model = sqltree.C45Classifier().fit(pairs("TEXT", "ppppppqqqq", "aaaaabbbbb"), "y")
    new = pairs("TEXT", [None, "q"], "ab")
    assert model.predict_proba(new)[:, 0] == pytest.approx([0.5, 0])
    assert get_verified_predictions(model, new, tmp_path) == ["a", "b"]


@pytest.mark.parametrize("max_bins", [None, 4, 256])
@pytest.mark.parametrize(
    ("type_name", "low", "between", "high", "threshold"),
    [
        ("INT", "0", ["1", "4", "6", "9"], "10", "4"),
        ("DOUBLE", "0.1", ["0.2", "0.4", "0.41", "0.6"], "0.7", "0.4"),
        ("DECIMAL(9, 2)", "1.00", ["1.01", "1.02", "1.03", "9.00"], "9.50", "1.03"),
        (
            "BIGINT",
            str(2**60),
            [str(2**60 + at) for at in (1, 2, 3)],
            str(2**60 + 5),
            str(2**60 + 2),
        ),
        ("DOUBLE", "1.0", [str(2.0**at) for at in range(1, 40)], "1e12", str(2.0**38)),
        (
            "DATE",
            "2020-01-01",
            ["2020-01-02", "2020-01-03", "2020-01-04"],
            "2020-01-05",
            "2020-01-03",
        ),
    ],
)
def test_a_threshold_is_the_tables_largest_value_up_to_the_midpoint(
    type_name, low, between, high, threshold, max_bins
):
    # The values between belong to the other shop, so they never reach the cut.
    cells = [("p", low, "a"), ("p", high, "b")] * 6 + [("q", low, "c"), ("q", high, "c")] * 6
    cells += [("q", value, "c") for value in between]
    rows = table(
        f"SELECT shop, x::{type_name} AS x, y FROM (VALUES {str(cells)[1:-1]}) AS cells(shop, x, y)"
    )
    assert list_splits(sqltree.C45Classifier(max_bins=max_bins).fit(rows, "y"))[1].cuts == (
        threshold,
    )


@pytest.mark.parametrize(
    "ends", [("-inf", "inf"), ("1.6e308", "1.7e308"), ("1", "1.0000000000000002")]
)
def test_extreme_values_stay_apart(ends):
    rows = pairs("DOUBLE", ends * 4, "ab" * 4)
    assert list(sqltree.C45Classifier().fit(rows, "y").predict(rows)) == list("ab" * 4)


def test_unused_integers_do_not_make_a_category_many_valued():
    rows = table("SELECT i % 2 * 1000 AS shop, i // 20 AS x, i % 2 AS y FROM range(40) AS n(i)")
    assert sqltree.C45Classifier().fit(rows, "y", categorical="shop").get_n_leaves() == 2


def test_row_order_and_threads_do_not_matter():
    trees = []
    for threads in (1, 4):
        connection = duckdb.connect(config={"threads": threads})
        connection.execute(f"CREATE TABLE t AS FROM ({HOLES}) ORDER BY hash(c, {threads})")
        trees.append(sqltree.C45Classifier().fit(sqltree.connect(connection).table("t"), "y").tree_)
    assert len(trees[0].leaves) > 5
    assert trees[0] == trees[1]


def test_a_weight_counts_as_that_many_rows():
    weighted = f"SELECT *, 1 + (c * 7)::INT % 3 AS w FROM ({HOLES})"
    repeated = f"SELECT a, b, c, y FROM ({weighted}), range(3) AS copies(n) WHERE n < w"
    model = sqltree.C45Classifier(max_bins=None, max_depth=5)
    expected = list_splits(model.fit(table(repeated), "y"))
    assert list_splits(model.fit(table(weighted), "y", sample_weight="w")) == expected


def test_class_weights_affect_pruning_but_no_count():
    rows = table("SELECT i < 100 AS risky, i < 30 OR i > 990 AS y FROM range(1000) AS numbers(i)")
    assert sqltree.C45Classifier().fit(rows, "y").get_n_leaves() == 1
    tree = sqltree.C45Classifier(class_weight="balanced").fit(rows, "y").tree_
    leaves = [tree.nodes[leaf] for leaf in tree.leaves]
    assert [(leaf.counts, leaf.label) for leaf in leaves] == [((891, 9), 0), ((70, 30), 1)]


def test_fractional_rows_stay_within_their_budget(monkeypatch):
    sizes, write = [], TemporaryTables.write

    def record_size(tables, name, query):
        rows = write(tables, name, query)
        sizes.append(rows if name.endswith("lists") else 0)
        return rows

    monkeypatch.setattr(TemporaryTables, "write", record_size)
    plan = TrainingPlan(min_fraction_budget=0)
    rows = table(
        """SELECT if(hash(i) % 2 = 0, 'zip ' || i % 100, NULL) AS zip, i // 100 AS x,
            if(i % 2 = 0, i // 100 < 5, i // 100 < 35) AS y
        FROM range(4000) AS numbers(i)"""
    )
    model = set_plan(sqltree.C45Classifier(), plan).fit(rows, "y")
    # Half the rows down each of 100 branches would be 200,000 fractional rows.
    assert max(sizes) <= plan.fractions_per_row * 4000
    assert any(len(node.children) == 100 for node in model.tree_.nodes)
    assert model.score(rows, "y") > 0.75
