"""Trees and models with literal nodes, for tests that need no fit."""

from dataclasses import replace

from sqltree.model.schema import Column, DataType, Feature, Metadata
from sqltree.model.tree import CategorySplit, Model, Node, RangeSplit, Tree

INTEGER_COLUMN = Column("x", DataType.INTEGER)


def build_node(counts, **fields):
    """Return a classification node with these class counts."""
    row_count = sum(counts)
    proportions = tuple(count / row_count for count in counts)
    label = proportions.index(max(proportions))
    return Node(row_count, tuple(counts), proportions, label, **fields)


def build_stump(split, counts, *, classes=("a", "b"), column=INTEGER_COLUMN, has_missing=True):
    """Return a tree with one split, whose leaves have the class counts in `counts`."""
    totals = [sum(class_counts) for class_counts in zip(*counts, strict=True)]
    root = build_node(totals, split=split, children=tuple(range(1, len(counts) + 1)), gain=1.0)
    feature = Feature(column, isinstance(split, CategorySplit), has_missing)
    metadata = Metadata("SLIQClassifier", Column("y", DataType.TEXT), classes, (feature,))
    return Tree(metadata, (root, *map(build_node, counts)))


def build_multiclass_stump():
    """Return a stump with the 12 classes `c0` to `c11`."""
    classes = tuple(f"c{index}" for index in range(12))
    return build_stump(RangeSplit(0, ("1",), 0), [range(1, 13)] * 2, classes=classes)


def build_regression_stump():
    """Return a stump whose leaves predict 10 and 30."""
    nodes = (
        Node(8, (), (20.0,), None, 104.0, RangeSplit(0, ("1",), 0), (1, 2), 800.0),
        Node(4, (), (10.0,), None, 4.0),
        Node(4, (), (30.0,), None, 4.0),
    )
    features = (Feature(INTEGER_COLUMN, False),)
    return Tree(Metadata("SLIQRegressor", Column("y", DataType.FLOAT64), (), features), nodes)


def build_chain_tree(depth):
    """Return a tree that splits off one row at each of `depth` levels."""
    nodes = []
    for level in range(depth):
        split, children = RangeSplit(0, (str(level),), 1), (2 * level + 1, 2 * level + 2)
        nodes.append(build_node((depth - level, 1), split=split, children=children, gain=1.0))
        nodes.append(build_node((1, 0)))
    return replace(build_stump(split, [(1, 0), (0, 1)]), nodes=(*nodes, build_node((0, 1))))


def build_grouped_model(trees_by_key, fallback_tree, column_name="region"):
    """Return a model with one text group column. All trees get the metadata of `fallback_tree`."""
    model = Model(
        fallback_tree.metadata,
        (*trees_by_key.values(), fallback_tree),
        group_columns=(Column(column_name, DataType.TEXT),),
        group_keys=tuple((key,) for key in trees_by_key),
    )
    return model.replace_metadata()


# Every user-supplied text contains markup, formula or control characters.
MARKUP_TREE = build_stump(
    CategorySplit(0, (("</title><script>alert(1)</script>",), ("\\N&lt;\0", "年龄")), 0, 0),
    [(50, 1, 2), (1, 9, 20)],
    classes=("=1+1", "R&D <new>", 'say "no"'),
    column=Column('@<img src="x.png">\n年龄', DataType.TEXT),
).replace_metadata(
    target=Column("<b>y</b>", DataType.TEXT),
    left_out=(("<i>id</i>", "identifier"),),
    cautions=("<u>\x1b</u>",),
)
