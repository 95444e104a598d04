"""The steps of a fit: read and bin the source, grow, prune, and decode the result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from sqltree.engines.temporary_tables import open_temporary_tables
from sqltree.limits import MAX_DEPTH
from sqltree.model.labels import find_class_index
from sqltree.model.schema import Metadata
from sqltree.model.training_node import TrainingNode
from sqltree.model.tree import Model, Tree
from sqltree.pruning.subtrees import cut_back
from sqltree.sources.source import Source
from sqltree.training.algorithms import Algorithm
from sqltree.training.class_list import ClassList
from sqltree.training.class_weights import key_costs_by_label
from sqltree.training.dataset import BinnedDataset, SplitShapes, build_dataset, require_features
from sqltree.training.decoding import TreeDecoder
from sqltree.training.diagnostics import detect_leakage, detect_row_identifiers, may_identify
from sqltree.training.evidence import EvidenceEstimator, restore_weights
from sqltree.training.grower import Progress, TreeGrower
from sqltree.training.kept_lists import KeptLists
from sqltree.training.leaf_scan import sum_by_leaf
from sqltree.training.monotonic import MonotonicConstraints, parse_signs, record_positive_class
from sqltree.training.objectives import ClassCounts, Objective, SquaredError
from sqltree.training.plan import Settings
from sqltree.training.policies import Policies
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import TrainingRows, draw_sample, merge_equal_rows, read_training_rows
from sqltree.training.sampling import SampledGrower


@dataclass(frozen=True)
class Trainer(ABC):
    """Fits one kind of model. Subclasses grow its trees from the binned dataset."""

    settings: Settings

    @property
    @abstractmethod
    def is_regression(self) -> bool: ...

    @property
    def shapes(self) -> SplitShapes:
        return SplitShapes()

    @property
    def tests_significance(self) -> bool:
        """Whether the result depends on the amount of evidence, and not only on weight ratios."""
        return True

    def fit_model(
        self, source: Source, roles: ColumnRoles, progress: Progress, keep_lists: str | None
    ) -> Model:
        """Fit a model in the database of `source`.

        Args:
            source: The training rows.
            roles: The columns to use.
            progress: The callback to report each level to.
            keep_lists: The name prefix under which to keep the lists, if any.
        """
        engine = source.engine
        with open_temporary_tables(engine) as tables, ExitStack() as snapshot:
            snapshot.enter_context(engine.open_snapshot(source.rows))
            kept = None if keep_lists is None else KeptLists(tables, source, keep_lists)
            plan = self.settings.plan
            rows = read_training_rows(tables, kept.source if kept else source, roles, plan)
            engine.expect_rows(rows.row_count)
            rows = self._weigh_rows(rows, roles)
            dataset = self.create_dataset(rows, roles)
            require_features(dataset, source.name)
            metadata = _create_metadata(rows, roles, dataset)
            if not dataset.is_sampled:
                tables.drop("source")
                snapshot.close()
                engine.release_source()
            model = restore_weights(self.grow_model(dataset, metadata, progress), rows.weight_scale)
            if kept:
                kept.write_lists(roles, dataset, model)
            return model

    def uses_sampling(self, rows: TrainingRows, roles: ColumnRoles) -> bool:
        """Return whether `grow_model` samples `rows`, so that they need not be stored binned."""
        return False

    def _weigh_rows(self, rows: TrainingRows, roles: ColumnRoles) -> TrainingRows:
        uses_sampling = self.uses_sampling(rows, roles)
        may_have_identifier = any(may_identify(each, roles) for each in roles.features)
        if not (
            uses_sampling or self.tests_significance or rows.is_weighted or may_have_identifier
        ):
            return rows
        estimator = EvidenceEstimator(draw_sample(rows), roles)
        rows = estimator.scale_weights(tests_significance=self.tests_significance)
        # A hash keeps or drops all copies of a row together, so many copies become one weight.
        if uses_sampling and estimator.mean_copy_count >= rows.plan.min_merged_copies:
            return merge_equal_rows(rows, roles)
        return rows

    def create_dataset(self, rows: TrainingRows, roles: ColumnRoles) -> BinnedDataset:
        """Bin `rows`, whose columns have `roles`. This runs inside the snapshot."""
        objective: Objective = (
            SquaredError(rows, roles.target)
            if self.is_regression
            else ClassCounts(rows, roles.target)
        )
        max_bins, is_sampled = self.settings.max_bins, self.uses_sampling(rows, roles)
        return build_dataset(rows, roles, objective, self.shapes, max_bins, is_sampled=is_sampled)

    @abstractmethod
    def grow_model(self, dataset: BinnedDataset, metadata: Metadata, progress: Progress) -> Model:
        """Grow the trees on `dataset`, and return them with `metadata`, reporting `progress`."""

    def get_fold_parameters(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return the parameters to change for a fold that may lack one of `classes`."""
        costs = self.settings.costs
        return {} if costs is None else {"costs": key_costs_by_label(costs, classes)}


@dataclass(frozen=True)
class TreeTrainer(Trainer):
    """Fits a single tree by `algorithm_type`."""

    algorithm_type: type[Algorithm]

    @property
    def is_regression(self) -> bool:
        return self.algorithm_type.is_regression

    @property
    def shapes(self) -> SplitShapes:
        return self.algorithm_type.shapes

    @property
    def tests_significance(self) -> bool:
        return self.settings.pruning is not None

    def uses_sampling(self, rows: TrainingRows, roles: ColumnRoles) -> bool:
        size = self.settings.max_node_samples
        return bool(size and self.settings.max_bins and rows.row_count >= 2 * size)

    def grow_model(self, dataset: BinnedDataset, metadata: Metadata, progress: Progress) -> Model:
        dataset = self.algorithm_type.prepare_dataset(dataset)
        root = dataset.objective.create_node(sum_by_leaf(dataset, dataset.table)[0], None)
        algorithm = self.algorithm_type(dataset, self._limit_depth(), root)
        metadata = record_positive_class(self.settings.monotonic_cst, metadata, root.counts)
        policies = self.constrain_policies(algorithm.create_policies(), dataset, metadata)
        if dataset.is_sampled:
            SampledGrower(algorithm, policies).grow_tree(root, progress)
        else:
            TreeGrower(ClassList(dataset), policies).grow_trees({0: root}, progress)
        algorithm.prune_tree()
        algorithm.finish_tree()
        decoder = self.create_decoder(dataset, [root])
        return Model.from_tree(self.build_tree(algorithm, decoder, metadata))

    def constrain_policies(
        self, policies: Policies, dataset: BinnedDataset, metadata: Metadata
    ) -> Policies:
        """Return the algorithm's `policies` with the user's constraints."""
        if signs := parse_signs(self.settings.monotonic_cst, metadata):
            return replace(policies, constraints=MonotonicConstraints(dataset, signs))
        return policies

    def create_decoder(self, dataset: BinnedDataset, roots: Sequence[TrainingNode]) -> TreeDecoder:
        """Return the decoder of the finished trees under `roots`."""
        return TreeDecoder(dataset, roots)

    def build_tree(self, algorithm: Algorithm, decoder: TreeDecoder, metadata: Metadata) -> Tree:
        """Decode the finished tree of `algorithm`, and apply `max_leaf_nodes`."""
        class_weights = algorithm.class_weights
        estimates = algorithm.compute_estimates()
        tree = Tree(metadata, decoder.decode_nodes(algorithm.root, estimates, class_weights.costs))
        tree = tree.replace_metadata(
            decision_costs=class_weights.costs.costs,
            cautions=detect_leakage(tree) + metadata.cautions + class_weights.cautions,
        )
        leaf_count = self.settings.max_leaf_nodes
        return cut_back(tree, leaf_count) if leaf_count else tree

    def _limit_depth(self) -> Settings:
        """An unpruned binary tree of `max_leaf_nodes` leaves needs no deeper level."""
        settings, leaf_count = self.settings, self.settings.max_leaf_nodes
        max_depth = MAX_DEPTH if settings.max_depth is None else settings.max_depth
        if self.shapes.multiway or settings.pruning or not leaf_count or leaf_count > max_depth:
            return settings
        return replace(settings, max_depth=leaf_count - 1)


def _resolve_weight_type(rows: TrainingRows, roles: ColumnRoles) -> str | None:
    if roles.weight is None:
        return None
    if roles.weight_type != "auto":
        return roles.weight_type
    return "frequency" if rows.weight_scale == 1 else "importance"


def _create_metadata(rows: TrainingRows, roles: ColumnRoles, dataset: BinnedDataset) -> Metadata:
    cautions = [
        f"{name!r} looks like a row id: no two rows share a value. Exclude it, unless its order "
        "means something for new rows."
        for name in detect_row_identifiers(rows, roles)
    ]
    if len(labels := dataset.objective.labels) == 1:
        cautions.append(f"The target {roles.target.name!r} has only one class, {labels[0]!r}.")
    return Metadata(
        learner="",
        target=roles.target,
        classes=dataset.objective.labels,
        features=tuple(dataset.features.values()),
        inputs=roles.inputs,
        rows_without_target=rows.rows_without_target,
        left_out=dataset.left_out,
        cautions=tuple(cautions),
        weighted=roles.weight is not None,
        positive=None if roles.positive is None else find_class_index(labels, roles.positive),
        weight_type=_resolve_weight_type(rows, roles),
    )
