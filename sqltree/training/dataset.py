"""The binned training rows, which any number of trees can be grown from.

SLIQ's attribute lists are columns of one table, aligned by row. `c<i>` holds the codes of
attribute i, and `v<i>` its exact values if a code can stand for several of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import batched

from sqlglot import exp

from sqltree.engines.temporary_tables import TemporaryTables
from sqltree.errors import InputError
from sqltree.model.schema import Feature
from sqltree.queries.expressions import (
    build_alias,
    build_cast,
    build_column,
    build_number,
    build_select,
    build_switch,
)
from sqltree.training.binning.attribute import Attribute
from sqltree.training.binning.mapper import BinMapper
from sqltree.training.objectives import Objective
from sqltree.training.plan import TrainingPlan
from sqltree.training.roles import ColumnRoles
from sqltree.training.rows import TARGET, TrainingRows, build_raw_column


class MissingValueRule(Enum):
    """Where a split sends a row whose value is missing."""

    BEST_BRANCH = auto()
    OWN_BRANCH = auto()
    FRACTIONAL = auto()


@dataclass(frozen=True)
class SplitShapes:
    """The splits that an algorithm considers."""

    multiway: bool = False
    """Whether a categorical split has a branch per value, and not two subsets."""
    thresholds: bool = True
    """If false, the bins of an ordered attribute are treated as categories."""
    missing_values: MissingValueRule = MissingValueRule.BEST_BRANCH


@dataclass(frozen=True)
class BinnedDataset:
    """The binned rows and their schema. Attributes are keyed by their index in the fit's roles."""

    tables: TemporaryTables
    plan: TrainingPlan
    shapes: SplitShapes
    objective: Objective
    attributes: dict[int, Attribute]
    features: dict[int, Feature]
    categorical: frozenset[int]
    refined: frozenset[int]
    """The attributes that have a `v<i>` column."""
    with_missing: frozenset[int]
    left_out: tuple[tuple[str, str], ...]
    row_count: int
    total_weight: float
    weight_quantum: float
    query: exp.Select | None = None
    """If trees grow on samples: the query that bins the source in place of a stored table."""

    @property
    def is_sampled(self) -> bool:
        return self.query is not None

    @property
    def columns(self) -> list[str]:
        """The names of the objective's columns, the codes and the exact values."""
        codes = (build_code_column(index).name for index in self.attributes)
        values = (build_value_column(index).name for index in sorted(self.refined))
        return [*self.objective.columns, *codes, *values]

    @property
    def table(self) -> exp.Expr:
        """The rows, with `columns`, which never change, and `leaf`, which `ClassList` may use.

        If `is_sampled`, they also have `row_hash` and the raw values of the attributes that are
        binned on a grid, and reading them needs the engine's snapshot.
        """
        return self.query.copy() if self.query else self.tables.table("dataset")

    def select_rows(self, leaf: exp.Expr | None = None) -> exp.Select:
        """Select `columns` with a `leaf` column, which is 0 unless an expression is given."""
        leaf_id = build_alias(build_cast(leaf or build_number(0), "INT"), "leaf")
        return build_select([leaf_id, *map(build_column, self.columns)], self.table)


def build_code_column(index: int) -> exp.Column:
    """Return the column with the codes of attribute `index`."""
    return build_column(f"c{index}")


def build_code(dataset: BinnedDataset, index: int) -> exp.Expr:
    """Return the code of attribute `index` of `dataset`, computed from its raw value."""
    attribute = dataset.attributes[index]
    code_type = dataset.tables.engine.dialect.get_code_type(attribute.code_count)
    return build_cast(attribute.code.copy(), code_type)


def build_value_column(index: int) -> exp.Column:
    """Return the column with the exact values of attribute `index`."""
    return build_column(f"v{index}")


def switch_on_attribute(indexes: Sequence[int], build_value: Callable[[int], exp.Expr]) -> exp.Expr:
    """Return `build_value(attribute)` for the row's `attribute`, which is one of `indexes`."""
    *others, last = indexes
    if not others:
        return build_value(last)
    case = build_switch(build_column("attribute"), [(i, build_value(i)) for i in others])
    case.set("default", build_value(last))
    return case


def build_dataset(
    rows: TrainingRows,
    roles: ColumnRoles,
    objective: Objective,
    shapes: SplitShapes,
    max_bins: int | None,
    *,
    is_sampled: bool = False,
) -> BinnedDataset:
    """Bin the features of `rows`. It reads them several times, so call it inside the snapshot.

    Args:
        rows: The profiled training rows.
        roles: The columns of the fit.
        objective: The sums that histograms hold.
        shapes: The splits that the algorithm considers.
        max_bins: The maximum number of bins per ordered feature. None keeps every value.
        is_sampled: Whether trees will grow on samples, so that the rows need not be stored.
    """
    # A cell holds a sum per class, so above 8 classes there are fewer bins, down to 32.
    max_bins = max_bins and min(max_bins, max(max_bins * 8 // objective.sum_count, 32))
    mapper = BinMapper(rows if is_sampled else replace(rows, sample=None), roles, max_bins)
    mapper.bin_features(refines_bins=shapes.thresholds)
    attributes, reasons = mapper.attributes, sorted(mapper.exclusion_reasons.items())
    left_out = (*roles.left_out, *((roles.features[i].name, reason) for i, reason in reasons))

    indexes = frozenset(attributes)
    categorical = frozenset(
        i for i in indexes if roles.features[i].categorical or not shapes.thresholds
    )
    with_missing = frozenset(i for i in indexes if rows.profiles[i].known_count < rows.row_count)
    if shapes.missing_values is MissingValueRule.FRACTIONAL and with_missing:
        objective.columns.setdefault("weight", build_number(1.0))
    dataset = BinnedDataset(
        rows.tables,
        rows.plan,
        shapes,
        objective,
        attributes,
        features={i: _describe_feature(i, rows, roles, attributes[i]) for i in attributes},
        categorical=categorical,
        refined=frozenset(i for i in indexes - categorical if attributes[i].mixed_bins),
        with_missing=with_missing,
        left_out=left_out,
        row_count=rows.row_count,
        total_weight=rows.total_weight,
        weight_quantum=rows.weight_quantum,
    )
    if is_sampled:
        row_hash = build_alias(rows.build_random_integer(build_raw_column(TARGET)), "row_hash")
        raw = [build_raw_column(i) for i in sorted(dataset.refined) if not attributes[i].join]
        query = _bin_rows(dataset, rows.build_query(rows.profiles), [row_hash, *raw])
        return replace(dataset, query=query)
    rows.tables.write("dataset", _bin_rows(dataset, rows.build_query([TARGET, *attributes]), []))
    return dataset


def require_features(dataset: BinnedDataset, source_name: str) -> None:
    """Raise an `InputError` that names `source_name` if `dataset` has no usable feature."""
    if dataset.attributes:
        return
    causes = "; ".join(f"{name} ({reason})" for name, reason in dataset.left_out[:5])
    if len(dataset.left_out) > 5:
        causes += f"; and {len(dataset.left_out) - 5} more"
    if dataset.row_count == 1:
        causes = "it has only one sample row"
    raise InputError(
        f"There is no usable feature in {source_name}: {causes or 'no other column is selected'}. "
        "Add a column that varies, or name an identifier in `categorical` to use it anyway."
    )


def _describe_feature(
    index: int, rows: TrainingRows, roles: ColumnRoles, attribute: Attribute
) -> Feature:
    feature, profile = roles.features[index], rows.profiles[index]
    has_two_values = attribute.code_count == 2 or len(attribute.bin_upper_bounds) == 2
    is_binary = (profile.low, profile.high) == (0, 1) and has_two_values
    return replace(
        feature,
        has_missing=profile.known_count < rows.row_count,
        is_binary=is_binary and not (feature.categorical or attribute.mixed_bins),
    )


def _bin_rows(dataset: BinnedDataset, rows: exp.Expr, extra: Sequence[exp.Expr]) -> exp.Select:
    """Return the query that codes `rows`. Many dictionaries are joined in stored batches."""
    joined = [index for index, attribute in dataset.attributes.items() if attribute.join]
    pending = joined[dataset.plan.max_joins :]
    first_batch = [index for index in dataset.attributes if index not in pending]
    objective = dataset.objective
    columns = [build_alias(build_cast(build_number(0), "INT"), "leaf"), *extra]
    columns += [build_alias(value.copy(), name) for name, value in objective.columns.items()]
    columns += [build_alias(build_raw_column(i), build_raw_column(i).name) for i in pending]
    query = _select_codes(dataset, rows, columns, first_batch)
    if objective.join:
        query.append("joins", objective.join.copy())
    for batch in batched(pending, dataset.plan.max_joins, strict=False):
        dataset.tables.write("dataset", query)
        raw_names = {build_raw_column(index).name for index in batch}
        kept = (build_column(n, "training") for n in query.named_selects if n not in raw_names)
        query = _select_codes(dataset, dataset.table, kept, batch)
    return query


def _select_codes(
    dataset: BinnedDataset, rows: exp.Expr, columns: Iterable[exp.Expr], indexes: Sequence[int]
) -> exp.Select:
    codes, values, joins = [], [], []
    for index in indexes:
        attribute = dataset.attributes[index]
        codes.append(build_alias(build_code(dataset, index), build_code_column(index).name))
        if attribute.key and index in dataset.refined:
            values.append(build_alias(attribute.key.copy(), build_value_column(index).name))
        if attribute.join:
            joins.append(attribute.join.copy())
    query = build_select([*columns, *codes, *values], rows, "training")
    query.set("joins", joins)
    return query
