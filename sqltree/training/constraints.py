"""Forced splits: the user specifies the top of a binary tree, and the search grows the rest.

A forced threshold or category set becomes a hidden 0/1 feature, so the ordinary split search counts
its two sides and places its missing values. Each forced node may split on only its own attribute.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

from sqlglot import exp

from sqltree.errors import InputError, build_not_found_error
from sqltree.model.labels import match_class_index
from sqltree.model.schema import Column, DataType, Feature, Metadata, find_column
from sqltree.model.training_node import BinnedSplit, TrainingNode
from sqltree.model.tree import CategorySplit, Model, RangeSplit, Split, Tree
from sqltree.model.validation import is_valid_value
from sqltree.queries.expressions import build_number, build_select
from sqltree.queries.literals import NameAllocator, quote_column, quote_identifier
from sqltree.queries.template import fill_expression, fill_template
from sqltree.sources.source import Source
from sqltree.training.algorithms import Algorithm
from sqltree.training.binning.attribute import format_numbers
from sqltree.training.dataset import BinnedDataset, build_code_column
from sqltree.training.decoding import TreeDecoder
from sqltree.training.fit import TreeTrainer
from sqltree.training.grower import Progress
from sqltree.training.policies import Policies, SplitConstraints, StoppingRule
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import TrainingRows

_KEYS = ("feature", "threshold", "categories", "left", "right")


@dataclass(eq=False)
class ForcedSplit:
    """A node of the parameter `forced_splits`. Attributes are indexes into the roles' features."""

    feature: Feature
    attribute: int
    threshold: str | None
    categories: tuple[str, ...]
    children: tuple[ForcedSplit | None, ForcedSplit | None]
    indicator: int | None = None
    """The hidden attribute that is 0 on the left and 1 on the right, if the sides are given."""

    def __str__(self) -> str:
        if self.threshold is not None:
            levels = self.feature.column.levels
            threshold = levels[int(self.threshold)] if levels else self.threshold
            return f"{self.feature.name!r} <= {threshold}"
        return repr(self.feature.name) + (f" in {list(self.categories)}" if self.categories else "")

    def walk_top_down(self) -> Iterator[ForcedSplit]:
        """Yield this split and those below it."""
        yield self
        for child in filter(None, self.children):
            yield from child.walk_top_down()

    def get_depth(self) -> int:
        """Return the number of splits on the longest path."""
        return 1 + max((child.get_depth() for child in self.children if child), default=0)


def parse_forced_splits(node: Any, roles: ColumnRoles) -> ForcedSplit:
    """Validate one `node` of the parameter `forced_splits`, and those below it."""
    if not isinstance(node, Mapping) or "feature" not in node:
        raise InputError(
            f"Each node of forced_splits needs the key 'feature', unlike {node!r:.80}."
        )
    for key in node.keys() - set(_KEYS):
        raise build_not_found_error("key", str(key), _KEYS, "a node of forced_splits")
    columns = [feature.column for feature in roles.features]
    column = find_column(columns, str(node["feature"]), "the features, for a forced split")
    attribute = columns.index(column)
    feature, threshold = roles.features[attribute], node.get("threshold")
    values = node.get("categories")
    if (threshold if feature.categorical else values) is not None:
        expected = "categories" if feature.categorical else "a threshold"
        kind = "categorical" if feature.categorical else "ordered"
        raise InputError(f"{column.name!r} is {kind}, so a split on it takes only {expected}.")
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    listed = [] if values is None else list(values) if is_list else [values]
    if values is not None and not listed:
        raise InputError(f"The forced split on {column.name!r} lists no categories.")
    left, right = (
        None if node.get(side) is None else parse_forced_splits(node[side], roles)
        for side in ("left", "right")
    )
    return ForcedSplit(
        feature,
        attribute,
        None if threshold is None else _format_value(threshold, column, rounds_down=True),
        tuple(dict.fromkeys(_format_value(value, column) for value in listed)),
        (left, right),
    )


def _format_value(value: Any, column: Column, *, rounds_down: bool = False) -> str:
    """Return the text in which a model stores `value` of `column`."""
    text, kind = str(value), column.kind
    if column.levels:
        if (index := match_class_index(column.levels, value)) is None:
            raise build_not_found_error("level", text, column.levels, repr(column.name))
        return str(index)
    # A value that does not parse keeps its text, which is rejected below.
    with suppress(ValueError, ArithmeticError):
        if kind.is_float and math.isfinite(float(text)):
            [text] = format_numbers(column, [float(text)])
        elif kind.is_number:
            step, context = Decimal(1).scaleb(-column.scale), Context(prec=1_000)
            rounded = Decimal(text).quantize(step, ROUND_FLOOR, context)
            text = (
                f"{rounded or abs(rounded):f}" if rounds_down or rounded == Decimal(text) else text
            )
        elif kind is DataType.BOOLEAN:
            text = {"0": "false", "1": "true"}.get(text, text.lower())
        elif kind is DataType.DATE:
            text = datetime.fromisoformat(text).date().isoformat()
        elif kind in (DataType.TIMESTAMP, DataType.TIMESTAMP_NS, DataType.TIMESTAMP_TZ):
            moment = datetime.fromisoformat(text)
            moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            text = moment.isoformat(" ") + ("+00" if kind is DataType.TIMESTAMP_TZ else "")
    if not is_valid_value(text, column):
        raise InputError(f"{value!r} is not a valid {kind}, which is the type of {column.name!r}.")
    return text


def _add_indicators(
    source: Source, roles: ColumnRoles, forced: ForcedSplit
) -> tuple[Source, ColumnRoles]:
    dialect, names = source.engine.dialect, NameAllocator(each.name for each in source.columns)
    items: list[exp.Expr] = [quote_column(column.name) for column in _list_used_columns(roles)]
    indicators: list[Feature] = []
    for split in forced.walk_top_down():
        column = split.feature.column
        texts = split.categories or ([] if split.threshold is None else [split.threshold])
        if not texts:
            continue
        test = "$value IN ($constants)" if split.categories else "$value <= $constants"
        constants = [dialect.build_constant(text, column) for text in texts]
        indicator = fill_expression(
            f"CASE WHEN {test} THEN 0 WHEN $value IS NOT NULL THEN 1 END",
            value=dialect.normalize_value(quote_column(column.name), column.kind),
            constants=constants if split.categories else constants[0],
        )
        split.indicator = len(roles.features) + len(indicators)
        name = names.claim("sqltree_forced_side")
        indicators.append(Feature(Column(name, DataType.INTEGER), categorical=False))
        items.append(exp.Alias(this=indicator, alias=quote_identifier(name)))
    source = replace(source, rows=build_select(items, source.rows))
    return source, replace(roles, features=(*roles.features, *indicators))


def _list_used_columns(roles: ColumnRoles) -> list[Column]:
    columns = (roles.target, roles.weight, *roles.groups, *(each.column for each in roles.features))
    return list(dict.fromkeys(filter(None, columns)))


def _find_forced_split(root: ForcedSplit | None, node: TrainingNode) -> ForcedSplit | None:
    if node.parent is None:
        return root
    # Only a forced node has forced children, so an ordinary node needs no walk to the root.
    above = _find_forced_split(root, node.parent) if node.parent.edit else None
    return above and above.children[node.parent.children.index(node)]


@dataclass
class _ForcedStoppingRule(StoppingRule):
    rule: StoppingRule
    forced: ForcedSplit

    def is_open(self, node: TrainingNode) -> bool:
        return bool(_find_forced_split(self.forced, node)) or self.rule.is_open(node)

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        if _find_forced_split(self.forced, node):
            # The gain of a pure node is NULL.
            node.edit, node.gain = "forced", node.gain or 0.0
        return self.rule.accepts_split(node, is_admissible=is_admissible) or bool(node.edit)


@dataclass
class _ForcedConstraints(SplitConstraints):
    dataset: BinnedDataset
    forced: ForcedSplit
    others: SplitConstraints

    def send_level(self, leaves: Mapping[int, TrainingNode]) -> None:
        rows = []
        for leaf_id, leaf in leaves.items():
            split = _find_forced_split(self.forced, leaf)
            rows.append((leaf_id, (split.indicator or split.attribute) if split else None))
        self.dataset.tables.send_rows("forced", {"leaf": "INT", "forced_attribute": "INT"}, rows)

    def filter_cells(self, histograms: exp.Table) -> exp.Expr:
        return fill_template(
            "constraints/forced_cells",
            histograms=histograms,
            forced=self.dataset.tables.table("forced"),
            indicators=self._list_indicators(),
        )

    def filter_candidates(self, candidates: exp.Query) -> exp.Query:
        return fill_template(
            "constraints/forced_candidates",
            candidates=self.others.filter_candidates(candidates),
            indicators=self._list_indicators(),
        )

    def _list_indicators(self) -> list[exp.Expr]:
        return [build_number(split.indicator or -1) for split in self.forced.walk_top_down()]


class _ForcedDecoder(TreeDecoder):
    """Decodes a split on an indicator as the user's split."""

    def __init__(
        self, dataset: BinnedDataset, roots: Sequence[TrainingNode], forced: ForcedSplit
    ) -> None:
        super().__init__(dataset, roots)
        self._splits = {each.indicator: each for each in forced.walk_top_down()}
        self._categories = {
            split.attribute: _fetch_categories(dataset, split.attribute)
            for split in forced.walk_top_down()
            if split.categories
        }

    def decode_split(self, split: BinnedSplit) -> Split:
        if not (forced := self._splits.get(split.attribute)):
            return super().decode_split(split)
        feature = self._feature_indexes[forced.attribute]
        if forced.threshold is not None:
            return RangeSplit(feature, (forced.threshold,), split.missing)
        listed = set(forced.categories)
        others = tuple(text for text in self._categories[forced.attribute] if text not in listed)
        # The user named the left side, so every other value goes right.
        return CategorySplit(feature, (forced.categories, others), split.missing, unseen=1)


def _fetch_categories(dataset: BinnedDataset, attribute: int) -> list[str]:
    text = "SELECT DISTINCT $code FROM $rows AS binned_rows WHERE $code IS NOT NULL"
    query = fill_expression(text, code=build_code_column(attribute), rows=dataset.table)
    codes = sorted(code for (code,) in dataset.tables.engine.run(query))
    return dataset.attributes[attribute].decode_keys(codes)


@dataclass(frozen=True)
class ConstrainedTrainer(TreeTrainer):
    """A `TreeTrainer` that applies `settings.forced_splits`."""

    forced: ForcedSplit | None = None

    def fit_model(
        self, source: Source, roles: ColumnRoles, progress: Progress, keep_lists: str | None
    ) -> Model:
        settings = self.settings
        if settings.forced_splits is None or self.forced:
            return super().fit_model(source, roles, progress, keep_lists)
        if keep_lists is not None:
            raise InputError("keep_lists cannot be combined with forced_splits.")
        forced = parse_forced_splits(settings.forced_splits, roles)
        sizes = {
            "max_depth": (settings.max_depth, forced.get_depth()),
            "max_leaf_nodes": (settings.max_leaf_nodes, len(list(forced.walk_top_down())) + 1),
        }
        for name, (limit, size) in sizes.items():
            if limit is not None and limit < size:
                raise InputError(f"forced_splits needs {name}={size} or more, not {limit}.")
        source, roles = _add_indicators(source, roles, forced)
        return replace(self, forced=forced).fit_model(source, roles, progress, None)

    def uses_sampling(self, rows: TrainingRows, roles: ColumnRoles) -> bool:
        # A sample could miss the small side of a forced split.
        return not self.forced and super().uses_sampling(rows, roles)

    def create_dataset(self, rows: TrainingRows, roles: ColumnRoles) -> BinnedDataset:
        dataset = super().create_dataset(rows, roles)
        for split in self.forced.walk_top_down() if self.forced else ():
            if reason := dict(dataset.left_out).get(split.feature.name):
                raise InputError(f"Cannot force a split on {split.feature.name!r} ({reason}).")
            known = _fetch_categories(dataset, split.attribute) if split.categories else []
            for category in sorted(set(split.categories).difference(known)):
                raise build_not_found_error("category", category, known, repr(split.feature.name))
        return dataset

    def grow_model(self, dataset: BinnedDataset, metadata: Metadata, progress: Progress) -> Model:
        return super().grow_model(dataset, remove_hidden_features(metadata), progress)

    def constrain_policies(
        self, policies: Policies, dataset: BinnedDataset, metadata: Metadata
    ) -> Policies:
        policies = super().constrain_policies(policies, dataset, metadata)
        if not self.forced:
            return policies
        rule = policies.stopping
        return replace(
            policies,
            stopping=_ForcedStoppingRule(rule.max_depth, rule.min_leaf_rows, rule, self.forced),
            constraints=_ForcedConstraints(dataset, self.forced, policies.constraints),
        )

    def create_decoder(self, dataset: BinnedDataset, roots: Sequence[TrainingNode]) -> TreeDecoder:
        if not self.forced:
            return super().create_decoder(dataset, roots)
        return _ForcedDecoder(dataset, roots, self.forced)

    def build_tree(self, algorithm: Algorithm, decoder: TreeDecoder, metadata: Metadata) -> Tree:
        for node in algorithm.root.walk_top_down() if self.forced else ():
            if not node.children and (split := _find_forced_split(self.forced, node)):
                raise InputError(
                    f"The forced split on {split} is impossible: one side would be empty, or hold "
                    f"fewer than {algorithm.min_leaf_rows:g} rows (min_samples_leaf)"
                    + (
                        ", or break monotonic_cst."
                        if self.settings.monotonic_cst is not None
                        else "."
                    )
                )
        return super().build_tree(algorithm, decoder, metadata)


def remove_hidden_features(metadata: Metadata) -> Metadata:
    """Return `metadata` without the features, always the last, that a trainer added for itself."""
    inputs = set(metadata.inputs)
    return replace(
        metadata,
        features=tuple(feature for feature in metadata.features if feature.name in inputs),
        left_out=tuple(entry for entry in metadata.left_out if entry[0] in inputs),
    )
