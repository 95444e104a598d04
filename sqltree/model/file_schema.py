"""The schema of a model file, and its conversion to and from a `Model`.

The field names here are the keys in the file. They are declared apart from the model's classes, so
that renaming an attribute there cannot change the format. A field that has its default value is
omitted from the file.
"""

from typing import Annotated, Any, Literal

import msgspec

from sqltree.model.schema import Column, DataType, Feature, HoldoutRecord, Metadata
from sqltree.model.tree import (
    Aggregation,
    CategorySplit,
    Fallback,
    Model,
    Node,
    RangeSplit,
    Rival,
    Split,
    Tree,
)
from sqltree.model.validation import ModelFormatError

type Branch = int | Literal["stay", "spread"]
type Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """The base of every JSON object in a model file."""


class ColumnRecord(Record):
    name: str
    kind: DataType
    precision: int = 0
    scale: int = 0
    levels: tuple[str, ...] = ()


class FeatureRecord(Record):
    column: ColumnRecord
    categorical: bool
    has_missing: bool = True
    is_binary: bool = False


class HoldoutSideRecord(Record):
    fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    fold: tuple[Count, Count] | None = None
    where: str | None = None
    key: tuple[str, ...] = ()
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    columns: tuple[str, ...] = ()
    max_copies: Count | None = None
    held_out: bool = False
    checksum_columns: tuple[str, ...] = ()
    checksum: str = ""


class SplitRecord(Record, kw_only=True):
    """A range split has `cuts`. A category split has `groups` and `unseen`."""

    feature: int
    cuts: tuple[str, ...] | None = None
    groups: tuple[tuple[str, ...], ...] | None = None
    missing: Branch
    unseen: Branch | None = None


class RivalRecord(Record):
    split: SplitRecord
    gain: float


class NodeRecord(Record, kw_only=True):
    rows: float
    counts: list[float] = []
    estimate: tuple[float, ...]
    label: int | None = None
    variance: float | None = None
    split: SplitRecord | None = None
    children: list[int] = []
    gain: float | None = None
    rivals: list[RivalRecord] = []
    edit: Literal["forced", "split", "pruned"] | None = None


class VersionRecord(msgspec.Struct):
    """The two fields that are read before the schema is chosen."""

    format: Any = None
    version: int = 0


class CommonRecord(Record, kw_only=True):
    """The top-level fields that versions 1 and 2 share."""

    format: str
    version: int
    library_version: str
    learner: str
    parameters: dict[str, Any] = {}
    target: ColumnRecord
    classes: tuple[str, ...]
    inputs: list[str] = []
    decision_costs: list[tuple[float, ...]] = []
    rows_without_target: Count = 0
    left_out: list[tuple[str, str]] = []
    cautions: list[str] = []
    weighted: bool = False
    features: tuple[FeatureRecord, ...]


class ModelRecordV1(CommonRecord, kw_only=True):
    nodes: tuple[NodeRecord, ...]


class ModelRecord(CommonRecord, kw_only=True):
    """The current format, version 2."""

    positive: int | None = None
    threshold: float | None = None
    source: str | None = None
    holdout: tuple[HoldoutSideRecord, ...] | None = None
    weight_column: str | None = None
    weight_type: str | None = None
    reading_options: dict[str, Any] = {}
    aggregation: Aggregation = Aggregation.SINGLE
    initial_scores: list[float] = []
    validation_losses: list[float] = []
    group_columns: list[ColumnRecord] = []
    group_keys: list[tuple[str | None, ...]] = []
    trees: tuple[tuple[NodeRecord, ...], ...]


def migrate_version_1(record: ModelRecordV1) -> ModelRecord:
    """Convert a version 1 record, which has one tree and no fit record, to version 2."""
    fields = msgspec.structs.asdict(record)
    nodes = fields.pop("nodes")
    # Version 1 counted each unit of sample weight as a row.
    weight_type = "frequency" if record.weighted else None
    return ModelRecord(**fields, weight_type=weight_type, trees=(nodes,))


def build_record(model: Model, *, format: str, version: int, library_version: str) -> ModelRecord:
    """Convert `model` to the record that is written to a file with the given header fields."""
    metadata = model.metadata
    return ModelRecord(
        format=format,
        version=version,
        library_version=library_version,
        learner=metadata.learner,
        parameters=dict(metadata.parameters),
        target=_build_column_record(metadata.target),
        classes=metadata.classes,
        inputs=list(metadata.inputs),
        decision_costs=list(metadata.decision_costs),
        rows_without_target=metadata.rows_without_target,
        left_out=list(metadata.left_out),
        cautions=list(metadata.cautions),
        weighted=metadata.weighted,
        features=tuple(map(_build_feature_record, metadata.features)),
        positive=metadata.positive,
        threshold=metadata.threshold,
        source=metadata.source,
        holdout=None
        if metadata.holdout is None
        else tuple(map(_build_side_record, metadata.holdout)),
        weight_column=metadata.weight_column,
        weight_type=metadata.weight_type,
        reading_options=dict(metadata.reading_options),
        aggregation=model.aggregation,
        initial_scores=list(model.initial_scores),
        validation_losses=list(model.validation_losses),
        group_columns=[_build_column_record(column) for column in model.group_columns],
        group_keys=list(model.group_keys),
        trees=tuple(tuple(map(_build_node_record, tree.nodes)) for tree in model.trees),
    )


def build_model(record: ModelRecord) -> Model:
    """Convert `record` to a model, which still needs `validate_model`."""
    metadata = Metadata(
        learner=record.learner,
        parameters=record.parameters,
        target=_build_column(record.target),
        classes=record.classes,
        inputs=tuple(record.inputs),
        decision_costs=tuple(record.decision_costs),
        rows_without_target=record.rows_without_target,
        left_out=tuple(record.left_out),
        cautions=tuple(record.cautions),
        weighted=record.weighted,
        features=tuple(map(_build_feature, record.features)),
        positive=record.positive,
        threshold=record.threshold,
        source=record.source,
        holdout=None if record.holdout is None else tuple(map(_build_side, record.holdout)),
        weight_column=record.weight_column,
        weight_type=record.weight_type,
        reading_options=record.reading_options,
    )
    return Model(
        metadata,
        trees=tuple(Tree(metadata, tuple(map(_build_node, nodes))) for nodes in record.trees),
        aggregation=record.aggregation,
        initial_scores=tuple(record.initial_scores),
        validation_losses=tuple(record.validation_losses),
        group_columns=tuple(map(_build_column, record.group_columns)),
        group_keys=tuple(record.group_keys),
    )


def _build_column_record(column: Column) -> ColumnRecord:
    return ColumnRecord(column.name, column.kind, column.precision, column.scale, column.levels)


def _build_column(record: ColumnRecord) -> Column:
    return Column(record.name, record.kind, record.precision, record.scale, record.levels)


def _build_feature_record(feature: Feature) -> FeatureRecord:
    column = _build_column_record(feature.column)
    return FeatureRecord(column, feature.categorical, feature.has_missing, feature.is_binary)


def _build_feature(record: FeatureRecord) -> Feature:
    column = _build_column(record.column)
    return Feature(column, record.categorical, record.has_missing, record.is_binary)


def _build_side_record(side: HoldoutRecord) -> HoldoutSideRecord:
    return HoldoutSideRecord(**vars(side))


def _build_side(record: HoldoutSideRecord) -> HoldoutRecord:
    return HoldoutRecord(**msgspec.structs.asdict(record))


def _build_node_record(node: Node) -> NodeRecord:
    return NodeRecord(
        rows=node.rows,
        counts=list(node.counts),
        estimate=node.estimate,
        label=node.label,
        variance=node.variance or None,
        split=_build_split_record(node.split) if node.split else None,
        children=list(node.children),
        gain=node.gain or None,
        rivals=[RivalRecord(_build_split_record(each.split), each.gain) for each in node.rivals],
        edit=node.edit,
    )


def _build_node(record: NodeRecord) -> Node:
    return Node(
        rows=record.rows,
        counts=tuple(record.counts),
        estimate=record.estimate,
        label=record.label,
        variance=record.variance or 0.0,
        split=_build_split(record.split) if record.split else None,
        children=tuple(record.children),
        gain=record.gain or 0.0,
        rivals=tuple(Rival(_build_split(each.split), each.gain) for each in record.rivals),
        edit=record.edit,
    )


def _build_split_record(split: Split) -> SplitRecord:
    missing = _encode_branch(split.missing)
    if isinstance(split, RangeSplit):
        return SplitRecord(feature=split.feature, cuts=split.cuts, missing=missing)
    unseen = _encode_branch(split.unseen)
    return SplitRecord(feature=split.feature, groups=split.groups, missing=missing, unseen=unseen)


def _build_split(record: SplitRecord) -> Split:
    missing = _decode_branch(record.missing)
    if record.cuts is not None and record.groups is None and record.unseen is None:
        return RangeSplit(record.feature, record.cuts, missing)
    if record.cuts is None and record.groups is not None and record.unseen is not None:
        return CategorySplit(record.feature, record.groups, missing, _decode_branch(record.unseen))
    raise ModelFormatError("a split needs either `cuts`, or `groups` and `unseen`")


def _encode_branch(branch: int | Fallback) -> Branch:
    if isinstance(branch, Fallback):
        return "stay" if branch is Fallback.STAY else "spread"
    return branch


def _decode_branch(branch: Branch) -> int | Fallback:
    if isinstance(branch, str):
        return Fallback.STAY if branch == "stay" else Fallback.SPREAD
    return branch
