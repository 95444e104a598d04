"""Converts a grown tree, whose splits refer to codes, into nodes with the user's values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sqltree.model.labels import CostMatrix
from sqltree.model.training_node import BinnedSplit, CategoricalSplit, TrainingNode
from sqltree.model.tree import CategorySplit, Fallback, Node, RangeSplit, Rival, Split
from sqltree.queries.template import MISSING_CODE
from sqltree.training.dataset import BinnedDataset
from sqltree.training.round_thresholds import choose_threshold
from sqltree.training.split_queries import MAX_RIVAL_CATEGORIES


class TreeDecoder:
    """Decodes the trees under `roots`. It fetches the values of all their splits at once."""

    def __init__(self, dataset: BinnedDataset, roots: Sequence[TrainingNode]) -> None:
        self._dataset = dataset
        self._feature_indexes = {index: number for number, index in enumerate(dataset.attributes)}
        keys: dict[int, set[float]] = defaultdict(set)
        for node in (*root.walk_top_down() for root in roots):
            for split in filter(None, (node.split, *(rival for rival, _ in node.rivals))):
                keys[split.attribute].update(self._list_keys(split))
        self._texts: dict[int, dict[float, str]] = {}
        for index, unique_keys in keys.items():
            ordered = sorted(unique_keys)
            texts = dataset.attributes[index].decode_keys(ordered) if ordered else []
            self._texts[index] = dict(zip(ordered, texts, strict=True))

    def decode_nodes(
        self,
        root: TrainingNode,
        estimates: Mapping[TrainingNode, tuple[float, ...]],
        costs: CostMatrix,
    ) -> tuple[Node, ...]:
        """Return the nodes under `root` in depth-first order.

        Args:
            root: One of the decoder's roots.
            estimates: Each node's class probabilities, or its predicted number.
            costs: The costs that each node's label minimizes.
        """
        ids = {node: id_ for id_, node in enumerate(root.walk_top_down())}
        return tuple(
            Node(
                rows=node.rows,
                counts=node.counts,
                estimate=estimates[node],
                label=costs.choose_label(estimates[node]) if node.counts else None,
                variance=node.variance,
                split=self.decode_split(node.split) if node.split else None,
                children=tuple(ids[child] for child in node.children),
                gain=node.gain,
                rivals=tuple(Rival(self._decode_rival(split), gain) for split, gain in node.rivals),
                edit=node.edit,
            )
            for node in ids
        )

    def decode_split(self, split: BinnedSplit) -> Split:
        """Return `split`, which belongs to one of the decoder's trees, with the user's values."""
        feature, texts = self._feature_indexes[split.attribute], self._texts[split.attribute]
        if (
            isinstance(split, CategoricalSplit)
            and self._dataset.features[split.attribute].categorical
        ):
            groups = tuple(
                tuple(texts[code] for code in codes if code != MISSING_CODE)
                for codes in split.groups
            )
            return CategorySplit(feature, groups, split.missing, split.unseen)
        cuts = tuple(texts[key] for key in self._list_keys(split))
        if isinstance(split, CategoricalSplit):
            # ID3's bins become ranges without gaps, the last of which has no upper bound.
            cuts = cuts[:-1]
        elif split.right_key is not None:
            cuts = (choose_threshold(self._dataset.features[split.attribute].column, *cuts),)
        return RangeSplit(feature, cuts, split.missing)

    def _decode_rival(self, split: BinnedSplit) -> Split:
        decoded = self.decode_split(split)
        # Refinement can demote the best split, whose categories were fetched, to a rival.
        is_long = self._dataset.attributes[split.attribute].code_count > MAX_RIVAL_CATEGORIES
        if is_long and isinstance(decoded, CategorySplit):
            return CategorySplit(decoded.feature, (), Fallback.STAY, Fallback.STAY)
        return decoded

    def _list_keys(self, split: BinnedSplit) -> Iterator[float]:
        get_upper_bound = self._dataset.attributes[split.attribute].get_upper_bound
        if isinstance(split, CategoricalSplit):
            codes = (*group for group in split.groups)
            yield from (get_upper_bound(code) for code in codes if code != MISSING_CODE)
        elif not split.only_missing:
            yield get_upper_bound(split.code) if split.value is None else split.value
            if split.right_key is not None:
                yield split.right_key
