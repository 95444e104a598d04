"""The sums in a histogram cell: a weight per class, or the moments of a numeric target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from sqlglot import exp

from sqltree.errors import InputError, LimitError
from sqltree.limits import MAX_CLASSES
from sqltree.model.schema import Column
from sqltree.model.training_node import TrainingNode
from sqltree.queries.aggregates import Terms
from sqltree.queries.expressions import build_cast, build_column, build_sum, build_switch
from sqltree.queries.template import fill_expression
from sqltree.training.binning.dictionary import create_dictionaries
from sqltree.training.rows import TARGET, TrainingRows, build_raw_column, cast_to_double

_MIN_PROBABILITY = 1e-12


class Objective(ABC):
    """Defines what each row adds to a histogram cell. All sums are exact in any order."""

    sum_count: int
    """The number of sums in a cell: the columns `s_0`, `s_1` and so on."""
    columns: dict[str, exp.Expr]
    """The class list's columns besides `leaf`, computed from a training row."""
    keys: tuple[str, ...] = ()
    """Those of `columns` by which rows are grouped before they are summed into cells."""
    cell_keys: tuple[str, ...] = ()
    """Those of `keys` that remain columns of the histograms, so that a cell has several rows."""
    join: exp.Join | None = None
    """The dictionary that `columns` read, if any."""
    labels: tuple[str, ...] = ()

    @property
    def cell_sum_count(self) -> int:
        """The number of sums in a row of the histograms."""
        return self.sum_count

    @property
    def terms(self) -> Terms:
        """What each row of the class list adds to its group."""
        others = {name: build_column(name) for name in self.columns if name not in self.keys}
        return {"weight": None} | others

    @property
    def ordering_count(self) -> int:
        """The number of orderings of categories whose prefixes are tried as subsets."""
        return 1

    @abstractmethod
    def build_cell_sums(self) -> list[exp.Expr]:
        """Return the aggregates that compute a cell's sums from `keys` and `terms`."""

    @abstractmethod
    def build_row_weight(self, prefix: str) -> exp.Expr:
        """Return the sample weight of the sums `<prefix>_k`, as a double."""

    @abstractmethod
    def compute_row_weight(self, sums: Sequence[float]) -> float:
        """Return the sample weight of `sums`."""

    @abstractmethod
    def build_sort_key(self, ordering: exp.Expr) -> exp.Expr:
        """Return the key that sorts a category's cell in the ordering with index `ordering`."""

    @abstractmethod
    def create_node(self, sums: Sequence[float], parent: TrainingNode | None) -> TrainingNode:
        """Return a leaf with `sums` under `parent`."""


class ClassCounts(Objective):
    """One sum per class: the weight of its rows."""

    keys = ("class",)

    def __init__(self, rows: TrainingRows, target: Column) -> None:
        # A class whose rows all have weight 0 is still a class.
        labelled = replace(rows, selection=rows.labelled)
        [dictionary] = create_dictionaries(labelled, {TARGET: target}, "labels")
        self.sum_count = dictionary.sizes[TARGET][0]
        if self.sum_count > MAX_CLASSES:
            raise LimitError(
                f"The target {target.name!r} has {self.sum_count:,} different values, and the "
                f"limit is {MAX_CLASSES:,} classes. If it is continuous, use SLIQRegressor "
                "(--regression)."
            )
        attribute = dictionary.create_attributes([TARGET], None)[TARGET]
        self.labels = tuple(attribute.decode_keys(range(self.sum_count)))
        if target.kind.is_number and _is_continuous(self.labels, rows.total_weight):
            raise InputError(
                f"The target {target.name!r} is continuous, and a classifier needs labels. Use "
                "SLIQRegressor (--regression), or cast the target to text."
            )
        self.join = attribute.join
        code_type = rows.tables.engine.dialect.get_code_type(self.sum_count)
        self.columns = {"class": build_cast(attribute.code, code_type)}
        if rows.is_weighted:
            self.columns["weight"] = build_column("weight", "training")

    @property
    def ordering_count(self) -> int:
        return self.sum_count if self.sum_count > 2 else 1

    def build_cell_sums(self) -> list[exp.Expr]:
        text = "sum(CASE WHEN class = $label THEN CAST(weight AS DOUBLE) ELSE 0 END)"
        return [fill_expression(text, label=label) for label in range(self.sum_count)]

    def build_row_weight(self, prefix: str) -> exp.Expr:
        return build_sum(build_sum_columns(prefix, self.sum_count))

    def compute_row_weight(self, sums: Sequence[float]) -> float:
        return sum(sums)

    def build_sort_key(self, ordering: exp.Expr) -> exp.Expr:
        counts = build_sum_columns("s", self.sum_count)
        count = build_switch(ordering, enumerate(counts)) if self.ordering_count > 1 else counts[0]
        return fill_expression("$count / $rows", count=count, rows=self.build_row_weight("s"))

    def create_node(self, sums: Sequence[float], parent: TrainingNode | None) -> TrainingNode:
        counts, rows = tuple(sums), sum(sums)
        priors = parent.smoothed if parent else (1 / self.sum_count,) * self.sum_count
        smoothed = tuple(
            max((count + prior) / (rows + 1), _MIN_PROBABILITY)
            for count, prior in zip(counts, priors, strict=True)
        )
        depth = parent.depth + 1 if parent else 0
        return TrainingNode(counts, rows, parent, depth, counts=counts, smoothed=smoothed)


def _is_continuous(labels: Sequence[str], total_weight: float) -> bool:
    is_mostly_unique = len(labels) > max(50, total_weight / 2)
    return is_mostly_unique or not all(float(label).is_integer() for label in labels)


def build_sum_columns(prefix: str, sum_count: int) -> list[exp.Expr]:
    """Return the `sum_count` columns `<prefix>_0`, `<prefix>_1` and so on."""
    return [build_column(f"{prefix}_{index}") for index in range(sum_count)]


class SquaredError(Objective):
    """The sums of 1, y and y squared. Targets and weights are quantized to integers."""

    sum_count = 3

    def __init__(self, rows: TrainingRows, target: Column) -> None:
        low, high = rows.profiles[TARGET].low, rows.profiles[TARGET].high
        if low is None or high is None:
            raise InputError(
                f"The target {target.name!r} is {target.kind}, and a regressor needs numbers. "
                "For labels, use SLIQClassifier."
            )
        if not -1e100 < low <= high < 1e100:
            raise InputError(f"The target {target.name!r} holds infinity, or a number past 1e100.")
        self.weight_step = 1.0 if rows.has_integer_weights else rows.weight_quantum * 2**8
        # The weighted sum of squares must fit the 38 digits that every engine offers.
        bits = min(52, (124 - math.ceil(math.log2(rows.total_weight / self.weight_step))) // 2)
        self.step = 2.0 ** (math.frexp(max(high - low, 1e-100))[1] - bits)
        self.origin = float(round((low + high) / 2 / self.step) * Fraction(self.step))
        self.columns = {
            "y": fill_expression(
                "CAST(floor(($target - $origin) / $step + 0.5) AS BIGINT)",
                target=cast_to_double(build_raw_column(TARGET), target.kind),
                origin=self.origin,
                step=self.step,
            )
        }
        if rows.is_weighted:
            self.columns["weight"] = fill_expression(
                "CAST(greatest(floor(training.weight / $step + 0.5), 1) AS BIGINT)",
                step=self.weight_step,
            )

    @property
    def terms(self) -> Terms:
        if "weight" not in self.columns:
            square = fill_expression("CAST(y AS INT128) * y")
            return {"weight": None, "y": build_column("y"), "yy": square}
        return {
            "weight": build_column("weight"),
            "y": fill_expression("CAST(y AS INT128) * weight"),
            "yy": fill_expression("CAST(y AS INT128) * y * weight"),
        }

    def build_cell_sums(self) -> list[exp.Expr]:
        return [build_cast(exp.Sum(this=build_column(name)), "INT128") for name in self.terms]

    def build_row_weight(self, prefix: str) -> exp.Expr:
        return _scale_sum(f"{prefix}_0", self.weight_step)

    def compute_row_weight(self, sums: Sequence[float]) -> float:
        return int(sums[0]) * self.weight_step

    def build_target_sum(self, prefix: str) -> exp.Expr:
        """Return the weighted sum of `target - origin` of the sums `<prefix>_k`."""
        return _scale_sum(f"{prefix}_1", self.step * self.weight_step)

    def build_sort_key(self, ordering: exp.Expr) -> exp.Expr:
        total, rows = self.build_target_sum("s"), self.build_row_weight("s")
        return fill_expression("$total / $rows", total=total, rows=rows)

    def create_node(self, sums: Sequence[float], parent: TrainingNode | None) -> TrainingNode:
        weight, total, squares = integer_sums = tuple(map(int, sums))
        return TrainingNode(
            integer_sums,
            weight * self.weight_step,
            parent,
            parent.depth + 1 if parent else 0,
            mean=float(Fraction(self.origin) + Fraction(total, weight) * Fraction(self.step)),
            variance=(squares * weight - total**2) / weight**2 * self.step**2,
        )


def _scale_sum(name: str, step: float) -> exp.Expr:
    return fill_expression("CAST($sum AS DOUBLE) * $step", sum=build_column(name), step=step)
