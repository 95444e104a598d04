"""One tree for each value of the group columns, grown as several roots of one class list.

Each group has its own `Algorithm`, on a view of the dataset that looks like a separate fit: only
its rows, its classes and its non-constant attributes. Groups whose SQL would be identical form a
batch, which shares its statements. With the default parameters that is usually all of them.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from sqlglot import exp

from sqltree.errors import InputError, LimitError
from sqltree.model.schema import Column, Feature, Metadata
from sqltree.model.training_node import ThresholdSplit, TrainingNode
from sqltree.model.tree import Model, Node, Tree
from sqltree.queries.expressions import build_alias, build_column, build_number, build_select
from sqltree.queries.template import MISSING_CODE, fill_expression
from sqltree.sources.source import Source
from sqltree.training.algorithms import Algorithm, TreeStep
from sqltree.training.binning.attribute import Attribute
from sqltree.training.binning.dictionary import create_dictionaries
from sqltree.training.class_list import ClassList
from sqltree.training.class_weights import key_costs_by_label
from sqltree.training.constraints import ConstrainedTrainer, remove_hidden_features
from sqltree.training.dataset import BinnedDataset, build_code_column, require_features
from sqltree.training.grower import Progress, TreeGrower
from sqltree.training.leaf_scan import set_sums, sum_by_leaf
from sqltree.training.policies import StoppingRule
from sqltree.training.roles import ColumnRoles
from sqltree.training.routing import build_key_column
from sqltree.training.rows import TrainingRows

MAX_GROUPS = 10_000


class _GroupDataset(BinnedDataset):
    """Some groups' rows, as a `query` on a stored table. Their `leaf` is their group's id."""

    @property
    def is_sampled(self) -> bool:
        return False


@dataclass
class _GroupStoppingRule(StoppingRule):
    """Applies to each node the rule of its root."""

    rules: dict[TrainingNode, StoppingRule]

    def _get_rule(self, node: TrainingNode) -> StoppingRule:
        if node not in self.rules and node.parent:
            self.rules[node] = self._get_rule(node.parent)
        return self.rules[node]

    def is_open(self, node: TrainingNode) -> bool:
        return self._get_rule(node).is_open(node)

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        return self._get_rule(node).accepts_split(node, is_admissible=is_admissible)


@dataclass(frozen=True)
class GroupedTrainer(ConstrainedTrainer):
    """Fits a tree for each group of `roles.groups`, if any, and one for all rows."""

    group_columns: dict[int, Column] = field(default_factory=dict)
    """The group columns, which are binned as hidden categorical attributes, by attribute."""
    constant_keys: dict[int, str | None] = field(default_factory=dict)
    """The only value of each constant group column, which gets no attribute."""

    def fit_model(
        self, source: Source, roles: ColumnRoles, progress: Progress, keep_lists: str | None
    ) -> Model:
        if not roles.groups or self.group_columns:
            return super().fit_model(source, roles, progress, keep_lists)
        if keep_lists is not None:
            raise InputError("keep_lists cannot be combined with group_by.")
        columns = dict(enumerate(roles.groups, start=len(roles.features)))
        roles = replace(
            roles,
            features=(*roles.features, *(Feature(each, categorical=True) for each in roles.groups)),
            declared_categorical=roles.declared_categorical | {each.name for each in roles.groups},
        )
        trainer = replace(self, group_columns=columns, constant_keys={})
        return trainer.fit_model(source, roles, progress, None)

    def uses_sampling(self, rows: TrainingRows, roles: ColumnRoles) -> bool:
        return not roles.groups and super().uses_sampling(rows, roles)

    def create_dataset(self, rows: TrainingRows, roles: ColumnRoles) -> BinnedDataset:
        dataset = super().create_dataset(rows, roles)
        for index in self.group_columns.keys() - dataset.attributes.keys():
            self.constant_keys[index] = None
            if rows.profiles[index].known_count:
                [values] = create_dictionaries(rows, {index: self.group_columns[index]}, "groups")
                attribute = values.create_attributes([index], None)[index]
                [self.constant_keys[index]] = attribute.decode_keys([0])
        return dataset

    def grow_model(self, dataset: BinnedDataset, metadata: Metadata, progress: Progress) -> Model:
        if not self.group_columns:
            return super().grow_model(dataset, metadata, progress)
        keys, rows = self._number_groups(dataset)
        dataset = _keep_attributes(dataset, dataset.attributes.keys() - self.group_columns.keys())
        require_features(dataset, "the table, besides the group columns")
        groups = _GroupRows(dataset, rows)
        [overall] = super().grow_model(dataset, remove_hidden_features(metadata), progress).trees

        algorithms = [self._create_algorithm(groups, group_id) for group_id in range(len(keys))]
        batches: dict[Hashable, dict[int, Algorithm]] = defaultdict(dict)
        for group_id, algorithm in enumerate(algorithms):
            batches[self._get_batch_key(algorithm, group_id)][group_id] = algorithm
        for batch in batches.values():
            self._grow_batch(groups, batch, overall.metadata, progress)

        decoder = self.create_decoder(dataset, [algorithm.root for algorithm in algorithms])
        trees = []
        for key, algorithm, classes in zip(keys, algorithms, groups.classes, strict=True):
            own_metadata = replace(overall.metadata, classes=algorithm.dataset.objective.labels)
            try:
                nodes = self.build_tree(algorithm, decoder, own_metadata).nodes
            except InputError as error:
                raise InputError(f"In the group {key}: {error}") from None
            expand = partial(_expand_classes, classes=classes, class_count=len(overall.classes))
            trees.append(Tree(overall.metadata, tuple(map(expand, nodes))))
        return Model(
            overall.metadata,
            (*trees, overall),
            group_columns=tuple(self.group_columns.values()),
            group_keys=tuple(keys),
        )

    def _number_groups(
        self, dataset: BinnedDataset
    ) -> tuple[list[tuple[str | None, ...]], exp.Select]:
        """Return the groups' keys in order, and a query for the rows with `leaf` as their index."""
        indexes = [index for index in self.group_columns if index in dataset.attributes]
        if not indexes:
            return [tuple(self.constant_keys[i] for i in self.group_columns)], dataset.select_rows()
        text = "coalesce(CAST($code AS INT), $missing)"
        codes = [
            fill_expression(text, code=build_code_column(index), missing=MISSING_CODE)
            for index in indexes
        ]
        query = build_select([code.copy() for code in codes], dataset.table)
        groups = dataset.tables.engine.run(query.distinct().limit(MAX_GROUPS + 1))
        if len(groups) > MAX_GROUPS:
            raise LimitError(f"group_by gives over {MAX_GROUPS:,} groups, which is the limit.")
        groups.sort(key=lambda group: [(code == MISSING_CODE, code) for code in group])
        texts = {index: [text] * len(groups) for index, text in self.constant_keys.items()}
        for index, column in zip(indexes, zip(*groups, strict=True), strict=True):
            known = sorted(set(column) - {MISSING_CODE})
            decoded = dict(zip(known, dataset.attributes[index].decode_keys(known), strict=True))
            texts[index] = list(map(decoded.get, column))
        names = [f"key{index}" for index in indexes]
        numbered = [(group_id, *group) for group_id, group in enumerate(groups)]
        dataset.tables.send_rows("group_ids", dict.fromkeys(["group_id", *names], "INT"), numbered)
        matches = (code.eq(build_column(name)) for code, name in zip(codes, names, strict=True))
        rows = dataset.select_rows(build_column("group_id"))
        rows = rows.join(dataset.tables.table("group_ids"), on=exp.and_(*matches))
        return list(zip(*(texts[index] for index in self.group_columns), strict=True)), rows

    def _create_algorithm(self, groups: _GroupRows, group_id: int) -> Algorithm:
        settings, dataset = self._limit_depth(), groups.select_group(group_id)
        if settings.costs is not None:
            costs = key_costs_by_label(settings.costs, groups.dataset.objective.labels)
            settings = replace(settings, costs=costs)
        sums, prepared = groups.sums[group_id], self.algorithm_type.prepare_dataset(dataset)
        if prepared is not dataset:
            sums = sum_by_leaf(prepared, prepared.table)[group_id]
        return self.algorithm_type(prepared, settings, prepared.objective.create_node(sums, None))

    def _get_batch_key(self, algorithm: Algorithm, group_id: int) -> Hashable:
        """Return the constants that the SQL of `algorithm` holds."""
        objective = algorithm.dataset.objective
        terms = tuple(objective.terms.values())
        key = (objective.sum_count, terms, algorithm.min_leaf_rows, algorithm.class_weights.factors)
        if self.shapes.multiway and self.shapes.thresholds:
            # C4.5's selector lists the attributes that have too many values for the group's size.
            return key, tuple(getattr(algorithm.create_selector(), "high_cardinality", ()))
        return key

    def _grow_batch(
        self,
        groups: _GroupRows,
        batch: dict[int, Algorithm],
        metadata: Metadata,
        progress: Progress,
    ) -> None:
        first = next(iter(batch.values()))
        dataset = replace(groups.select_groups(list(batch)), objective=first.dataset.objective)
        policies = first.create_policies()
        rules = {algorithm.root: algorithm.create_stopping_rule() for algorithm in batch.values()}
        stopping = _GroupStoppingRule(first.settings.max_depth, first.min_leaf_rows, rules)
        policies = self.constrain_policies(
            replace(policies, stopping=stopping),
            dataset,
            replace(metadata, classes=dataset.objective.labels),
        )
        roots = {group_id: algorithm.root for group_id, algorithm in batch.items()}
        if any(map(policies.stopping.is_open, roots.values())):
            class_list = ClassList(dataset)
            class_list.load_rows(dataset.table)
            TreeGrower(class_list, policies).grow_trees(roots, progress)
        for algorithm in batch.values():
            algorithm.prune_tree()
        group_ids = {root: group_id for group_id, root in roots.items()}
        first.finish_trees(list(batch.values()), partial(groups.run_step, group_ids))


class _GroupRows:
    """Stores `rows`, the rows of `dataset` with their group id as `leaf`, and selects groups."""

    def __init__(self, dataset: BinnedDataset, rows: exp.Select) -> None:
        self.dataset = _GroupDataset(**vars(dataset))
        # In group order, a scan for one group skips the others' row groups.
        dataset.tables.write("groups", rows.order_by(exp.Literal.number(1)))
        self._table = dataset.tables.table("groups")
        sums, labels = sum_by_leaf(dataset, self._table).values(), dataset.objective.labels
        self.classes = [[i for i in range(len(labels)) if counts[i]] for counts in sums]
        """The indexes of each group's classes."""
        self.sums = [tuple(filter(None, each)) if labels else each for each in sums]
        text = """CASE WHEN min($key) < max($key) OR count($key) BETWEEN 1 AND count(*) - 1
            THEN 1 ELSE 0 END"""
        flags = [
            fill_expression(text, key=build_key_column(dataset, i)) for i in dataset.attributes
        ]
        query = build_select(
            [build_column("leaf"), exp.Count(this=exp.Star()), *flags], self._table
        )
        self._profiles = sorted(dataset.tables.engine.run(query.group_by(build_column("leaf"))))

    def select_group(self, group_id: int) -> BinnedDataset:
        """Return the dataset that a separate fit of one group would have."""
        dataset = self.select_groups([group_id])
        flags = zip(dataset.attributes, self._profiles[group_id][2:], strict=True)
        varying = {index for index, flag in flags if flag}
        return _keep_attributes(dataset, varying) if varying else dataset

    def select_groups(self, group_ids: Sequence[int]) -> BinnedDataset:
        """Return the rows of groups that have equally many classes, renumbered from 0 in each."""
        dataset, objective = self.dataset, self.dataset.objective
        columns: dict[str, exp.Expr] = {name: build_column(name) for name in dataset.columns}
        classes, class_count = self.classes[group_ids[0]], len(objective.labels)
        if len(classes) < class_count:
            first = min(group_ids)
            ranks = [0] * ((max(group_ids) - first + 1) * class_count)
            for group_id in group_ids:
                for rank, index in enumerate(self.classes[group_id]):
                    ranks[(group_id - first) * class_count + index] = rank
            key = fill_expression(
                "(leaf - $first) * $count + class", first=first, count=class_count
            )
            rank_of_class = dataset.tables.engine.dialect.index_array(ranks, key)
            columns["class"] = build_alias(rank_of_class, "class")
            objective = copy.copy(objective)
            objective.labels = tuple(objective.labels[index] for index in classes)
            objective.sum_count = len(classes)
        is_selected = build_column("leaf").isin(*map(build_number, group_ids))
        query = build_select([build_column("leaf"), *columns.values()], self._table)
        return replace(
            dataset,
            objective=objective,
            query=query.where(is_selected),
            row_count=sum(self._profiles[group_id][1] for group_id in group_ids),
            total_weight=sum(objective.compute_row_weight(self.sums[i]) for i in group_ids),
        )

    def run_step(
        self, group_ids: dict[TrainingNode, int], step: TreeStep, algorithms: Sequence[Algorithm]
    ) -> None:
        """Apply `step` once to a tree whose top levels choose among the trees of `algorithms`."""
        roots = [algorithm.root for algorithm in algorithms if algorithm.root.children]
        index = max(self.dataset.attributes) + 1
        attribute = Attribute(len(self.classes), build_column("leaf"), lambda keys: [])
        for chunk in _chunk_trees(roots, self.dataset.plan.max_scanned_leaves):
            dataset = self.select_groups([group_ids[root] for root in chunk])
            group_code = build_alias(build_column("leaf"), build_code_column(index).name)
            dataset = replace(
                dataset,
                attributes=dataset.attributes | {index: attribute},
                query=build_select([exp.Star(), group_code], dataset.table),
            )
            step(dataset, _join_trees(chunk, group_ids, index))
            for root in chunk:
                # A recount has derived depths and smoothed proportions from the joining nodes.
                root.parent = None
                for node in root.walk_top_down():
                    set_sums(dataset.objective, node, node.sums)


def _keep_attributes(dataset: BinnedDataset, indexes: set[int]) -> BinnedDataset:
    return replace(
        dataset,
        attributes={i: each for i, each in dataset.attributes.items() if i in indexes},
        categorical=dataset.categorical & indexes,
        refined=dataset.refined & indexes,
        with_missing=dataset.with_missing & indexes,
    )


def _chunk_trees(roots: Sequence[TrainingNode], max_leaves: int) -> Iterator[list[TrainingNode]]:
    chunk: list[TrainingNode] = []
    leaf_count = 0
    for root in roots:
        size = sum(not node.children for node in root.walk_top_down())
        if chunk and leaf_count + size > max_leaves:
            yield chunk
            chunk, leaf_count = [], 0
        chunk.append(root)
        leaf_count += size
    if chunk:
        yield chunk


def _join_trees(
    roots: Sequence[TrainingNode], group_ids: dict[TrainingNode, int], attribute: int
) -> TrainingNode:
    """Return a balanced tree of forced splits on the group id, with `roots` below it."""
    if len(roots) == 1:
        return roots[0]
    left, right = roots[: len(roots) // 2], roots[len(roots) // 2 :]
    children = [_join_trees(half, group_ids, attribute) for half in (left, right)]
    split = ThresholdSplit(attribute, group_ids[left[-1]], None, missing=0)
    rows = sum(child.rows for child in children)
    depth = min(child.depth for child in children) - 1
    return TrainingNode((), rows, depth=depth, split=split, children=children, edit="forced")


def _expand_classes(node: Node, classes: Sequence[int], class_count: int) -> Node:
    """Return `node`, whose group has only the class indexes `classes`, over all classes."""
    if node.label is None:
        return node

    def expand(values: Sequence[float]) -> tuple[float, ...]:
        by_class = dict(zip(classes, values, strict=True))
        return tuple(by_class.get(index, 0.0) for index in range(class_count))

    counts, estimate = expand(node.counts), expand(node.estimate)
    return replace(node, counts=counts, estimate=estimate, label=classes[node.label])
