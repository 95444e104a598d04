"""Looks up the value of each row's leaf in a small tree."""

from collections.abc import Mapping

from sqlglot import exp

from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.queries.expressions import build_balanced_tree, build_cast
from sqltree.queries.template import MISSING_CODE, fill_expression
from sqltree.training.dataset import BinnedDataset, build_code_column
from sqltree.training.leaf_scan import build_leaf_expression

_MAX_MASK_BITS = 64
_MASK_MODULUS = 67
"""The powers of two up to 2**65 have distinct remainders modulo this."""
_MAX_MASK_COUNT = 8_192


def build_leaf_value(
    dataset: BinnedDataset, root: TrainingNode, values: Mapping[TrainingNode, float]
) -> exp.Expr:
    """Return the entry in `values` of the leaf under `root` that a row of `dataset` reaches.

    A vectorized engine evaluates a nested CASE on ever smaller batches. There, as in QuickScorer,
    each code selects a bit mask of the leaves that it allows, and the masks intersect in one bit.
    """
    engine = dataset.tables.engine
    nodes = list(root.walk_top_down())
    leaf_ids = {node: index for index, node in enumerate(n for n in nodes if not n.children)}
    indexes = {node.split.attribute for node in nodes if node.split}
    mask_count = sum(dataset.attributes[index].code_count for index in indexes)
    is_small = len(leaf_ids) <= _MAX_MASK_BITS and 0 < mask_count <= _MAX_MASK_COUNT
    if not (engine.updates_in_place and is_small):
        leaf_id = build_leaf_expression(dataset, root, leaf_ids)
        return engine.dialect.index_doubles([values[leaf] for leaf in leaf_ids], leaf_id)

    lookups = []
    for index, masks in _compute_masks(dataset, root, leaf_ids).items():
        code: exp.Expr = build_cast(build_code_column(index), "BIGINT")
        if index in dataset.with_missing:
            code = fill_expression("coalesce($code, $last)", code=code, last=len(masks) - 1)
        array = engine.dialect.build_array(masks, "UBIGINT")
        lookups.append(engine.dialect.build_subscript(array, code))
    by_remainder = [0.0] * _MASK_MODULUS
    for leaf, bit in leaf_ids.items():
        by_remainder[pow(2, bit, _MASK_MODULUS)] = values[leaf]
    mask = build_balanced_tree(exp.BitwiseAnd, lookups)
    remainder = fill_expression(
        "CAST($mask % $modulus AS BIGINT)", mask=mask, modulus=_MASK_MODULUS
    )
    return engine.dialect.index_doubles(by_remainder, remainder)


def _compute_masks(
    dataset: BinnedDataset, root: TrainingNode, leaf_ids: Mapping[TrainingNode, int]
) -> dict[int, list[int]]:
    """Return each split attribute's allowed leaves by code. The last mask is for missing values."""
    below: dict[TrainingNode, int] = {}
    masks: dict[int, list[int]] = {}
    for node in root.walk_bottom_up():
        if (split := node.split) is None:
            below[node] = 1 << leaf_ids[node]
            continue
        left, right = (below[child] for child in node.children)
        below[node] = left | right
        code_count = dataset.attributes[split.attribute].code_count
        if isinstance(split, ThresholdSplit):
            left_count = code_count if split.only_missing else split.code + 1
            excluded = [right] * left_count + [left] * (code_count - left_count) + [0]
        else:
            excluded = [left if split.unseen else right] * (code_count + 1)
            for codes, others in zip(split.groups, (right, left), strict=True):
                for code in codes:
                    excluded[code] = others
        excluded[MISSING_CODE] = left if split.missing else right
        allowed = masks.get(split.attribute) or [2 ** len(leaf_ids) - 1] * len(excluded)
        masks[split.attribute] = [a & ~b for a, b in zip(allowed, excluded, strict=True)]
    return masks
