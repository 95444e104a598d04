"""The methods of `BaseEstimator` that return an edited copy of a single tree."""

from collections.abc import Iterable
from typing import Any, Self

from sqltree.errors import InputError, mask_secrets
from sqltree.estimators.state import EstimatorState
from sqltree.model.labels import find_class_index
from sqltree.model.schema import find_column
from sqltree.model.tree import Fallback, Model, Tree
from sqltree.training.monotonic import enforce_monotonicity
lazy from sqltree.evaluation import validate_leaf_count
lazy from sqltree.evaluation.aggregates import aggregate_predictions
lazy from sqltree.evaluation.inputs import LabelledInput, open_labelled_input
lazy from sqltree.prediction.inputs import apply_model_types
lazy from sqltree.pruning.subtrees import cut_back
lazy from sqltree.training.editing import (
    NodeRows,
    attach_split,
    find_node_split,
    prune_node,
    recount_tree,
    validate_node_id,
)

_REFIT_CAUTION = "The counts and predictions were refitted, on other rows than the splits were."


class EditingMethods(EstimatorState):
    """Pruning, splitting and recounting. Each result still satisfies `monotonic_cst`."""

    def cut_back(self, leaves: int) -> Self:
        """Return a copy with the best subtree of at most `leaves` leaves. Nothing is refitted.

        Args:
            leaves: The maximum number of leaves.
        """
        tree, leaves = self.model_.get_single_tree("cut_back"), validate_leaf_count(leaves)
        if leaves >= len(tree.leaves):
            return self.with_tree(tree)
        parameters = {**tree.metadata.parameters, "max_leaf_nodes": leaves}
        subtree = cut_back(tree, leaves).replace_metadata(parameters=parameters)
        return self._copy_with_edit(subtree).set_params(max_leaf_nodes=leaves)

    def prune_node(self, node: int) -> Self:
        """Return a copy in which a node is a leaf. The nodes after it are renumbered.

        Args:
            node: The id of an inner node, as the printed tree shows it.
        """
        tree = self.model_.get_single_tree("prune_node")
        node_id = validate_node_id(tree, node)
        if not tree.nodes[node_id].children:
            raise InputError(f"Node {node_id} is a leaf, so it has no split to prune.")
        return self._copy_with_edit(prune_node(tree, node_id))

    def split_node(
        self,
        node: int,
        X: Any,
        feature: str | None = None,
        threshold: object = None,
        categories: Iterable[object] | None = None,
        *,
        y: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Return a copy in which a node has a new binary split, with two leaves below it.

        The whole tree is recounted on `X`, as by `refit`. The nodes after `node` are renumbered.

        Args:
            node: The id of a leaf, or of an inner node whose subtree is replaced.
            X: Labelled rows, normally those of the fit.
            feature: The feature to split on. None searches all features.
            threshold: For an ordered `feature`, the highest value that goes left. None searches.
            categories: For a categorical `feature`, the values that go left. None searches.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
        """
        model, tree = self.model_, self.model_.get_single_tree("split_node")
        node_id = validate_node_id(tree, node)
        columns, forced_split = [each.column for each in tree.features], None
        if feature is not None:
            columns = [find_column(columns, str(feature), "the model's features")]
            forced_split = {
                "feature": columns[0].name,
                "threshold": threshold,
                "categories": categories,
            }
        elif threshold is not None or categories is not None:
            raise InputError("threshold and categories need a `feature` (--feature).")
        with open_labelled_input(model, X, y, sample_weight) as data:
            source = apply_model_types(
                model, data.source, target=data.target, other_columns=columns
            )
            target = source.column(data.target.name)
            split = find_node_split(tree, node_id, source, target, data.weight, forced_split)
        return self._recount_tree(attach_split(tree, node_id, *split), X, y, sample_weight)

    def refit(self, X: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Return a copy with the same splits, and the counts and predictions of other rows.

        Args:
            X: Labelled rows, in any form that `fit` accepts. They are scanned once.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
        """
        return self._recount_tree(self.model_.get_single_tree("refit"), X, y, sample_weight)

    def _recount_tree(self, tree: Tree, X: Any, y: Any, sample_weight: Any) -> Self:
        model, metadata = Model.from_tree(tree), tree.metadata
        with open_labelled_input(model, X, y, sample_weight) as data:
            parts, rows_without_target = _aggregate_nodes(model, data)
            holdout = data.source.record_holdout(data.target.name)
        weight_type = metadata.weight_type or "importance" if data.weight else None
        recounted = recount_tree(tree.replace_metadata(weight_type=weight_type), parts)
        old_root, root = tree.nodes[0], recounted.nodes[0]
        if (root.rows, root.estimate) != (old_root.rows, old_root.estimate):
            is_column = data.weight and isinstance(sample_weight, str | None)
            recounted = recounted.replace_metadata(
                source=mask_secrets(data.source.origin.name),
                weighted=bool(data.weight),
                weight_column=data.weight.name if data.weight and is_column else None,
                rows_without_target=rows_without_target,
                cautions=tuple(dict.fromkeys((*metadata.cautions, _REFIT_CAUTION))),
            )
        # After learning from other rows, no holdout is provably unseen.
        is_same_split = holdout == metadata.holdout
        return self._copy_with_edit(
            recounted.replace_metadata(holdout=holdout if is_same_split else None)
        )

    def _copy_with_edit(self, tree: Tree) -> Self:
        return self._copy_with_model(enforce_monotonicity(Model.from_tree(tree)))


def _aggregate_nodes(model: Model, data: LabelledInput) -> tuple[list[NodeRows], int]:
    """Return the rows of `data` by terminal node, and the number that have no target."""
    [aggregates] = aggregate_predictions(model, data, fractional=False).values()
    parts = []
    for cell in aggregates.cells:
        if (split := model.trees[0].nodes[cell.leaf].split) and split.missing is Fallback.SPREAD:
            raise InputError(
                f"A C4.5 tree cannot be recounted on rows that match no branch, such as those with "
                f"a missing {model.features[split.feature].name!r}. Remove them, or fit again."
            )
        label = find_class_index(model.classes, cell.actual) if model.classes else None
        parts.append(
            NodeRows(
                cell.leaf, cell.rows, cell.weight, label, cell.error_sum, cell.squared_error_sum
            )
        )
    return parts, sum(aggregates.missing_target_counts.values())
