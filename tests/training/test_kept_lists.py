"""The attribute lists and the class list can be kept and queried."""

import duckdb
import pytest

import sqltree


@pytest.fixture
def connection():
    connection = duckdb.connect()
    connection.execute("""
        CREATE TABLE birds AS SELECT *, 'nest ' || body_mass_g % 700 AS row_id
        FROM 'fixtures/penguins.csv'""")
    return connection


def test_the_lists_hold_every_row_in_order_with_its_final_leaf(connection):
    birds = sqltree.connect(connection).table("birds")
    model = sqltree.SLIQClassifier(max_bins=8, max_leaf_nodes=3)
    tree = model.fit(birds, "species", keep_lists="demo").tree_

    leaves = connection.sql("SELECT leaf, count(*) FROM demo_class_list GROUP BY leaf")
    assert dict(leaves.fetchall()) == {leaf: tree.nodes[leaf].rows for leaf in tree.leaves}
    flippers = connection.sql("""
        SELECT CAST(value AS INT), code, class FROM demo_attribute_lists
        JOIN demo_class_list USING (row_id)
        WHERE attribute = 'flipper_length_mm' AND value IS NOT NULL ORDER BY place""").fetchall()
    values, codes, _ = zip(*flippers, strict=True)
    assert (list(values), list(codes), len(set(codes))) == (sorted(values), sorted(codes), 8)
    stored = connection.sql("SELECT flipper_length_mm, species FROM birds WHERE #5 IS NOT NULL")
    assert sorted((value, label) for value, _, label in flippers) == sorted(stored.fetchall())
    tables = {name for (name,) in connection.sql("SHOW TABLES").fetchall()}
    assert tables == {"birds", "demo_attribute_lists", "demo_class_list"}


def test_kept_lists_never_hide_a_table(connection):
    connection.execute("CREATE TABLE demo_class_list AS SELECT 1")
    birds = sqltree.connect(connection).table("birds")
    with pytest.raises(ValueError, match="already a table 'demo_class_list'"):
        sqltree.SLIQClassifier().fit(birds, "species", keep_lists="demo")
