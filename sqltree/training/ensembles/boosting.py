"""Gradient boosting. The table "scores" holds each row's current scores.

Early stopping needs rows that the trees have not seen. A large table can spare them. A small table
cannot, so two sequences of trees grow in the same statements: one without the validation rows,
which selects the number of iterations, and one on all rows, which becomes the model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sqlglot import exp

from sqltree.model.labels import CostMatrix
from sqltree.model.schema import Metadata
from sqltree.model.training_node import TrainingNode
from sqltree.model.tree import Aggregation, Model, Tree
from sqltree.queries.expressions import build_alias, build_column, build_number, build_select
from sqltree.queries.statement import Statement
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.class_list import ClassList
from sqltree.training.class_weights import ClassWeights
from sqltree.training.decoding import TreeDecoder
from sqltree.training.ensembles.base import (
    DistinctRows,
    EnsembleSettings,
    EnsembleTrainer,
    add_feature_sampling,
    resolve_sample_size,
    scale_progress,
)
from sqltree.training.ensembles.leaf_values import build_leaf_value
from sqltree.training.ensembles.losses import (
    GradientSums,
    LogLoss,
    Loss,
    MonotonicSteps,
    NewtonGain,
    SquaredLoss,
)
from sqltree.training.grower import Progress, TreeGrower
from sqltree.training.monotonic import Signs, parse_signs, project_leaf_values
from sqltree.training.objectives import SquaredError
from sqltree.training.policies import (
    WEIGHT_TOLERANCE,
    Policies,
    SplitConstraints,
    SplitSelector,
    StoppingRule,
)
from sqltree.training.rows import quantize_weight

_MIN_VALIDATED_ROWS = 50
_MAX_SMALL_TABLE_ROWS = 10_000
_SMALL_TABLE_VALIDATION_FRACTION = 0.2
_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_ROWS = 100_000
_STOPPING_ITERATIONS = 10
_STOPPING_TOLERANCE = 1e-3
"""Boosting stops when that many iterations lower the validation loss by less than this fraction."""
_NEGLIGIBLE_LOSS = 1e-3
"""It also stops when the loss falls to this fraction of the initial loss, for a classifier."""
_MIN_TREE_SAMPLE_ROWS = 2_000
_UNIFORM_SAMPLE_FRACTION = 0.25
"""This part of a tree's sample is drawn regardless of the residuals."""
_MIN_GAIN = 1e-9

Values = dict[TrainingNode, float]
"""What each node adds to the score of its rows."""


@dataclass
class _GainRule(StoppingRule):
    """Splits every node for which a split lowers the regularized loss."""

    min_gain: float

    def is_open(self, node: TrainingNode) -> bool:
        has_depth_left = self.max_depth is None or node.depth < self.max_depth
        return has_depth_left and node.rows >= 2 * self.min_leaf_rows - WEIGHT_TOLERANCE

    def accepts_split(self, node: TrainingNode, *, is_admissible: bool) -> bool:
        return is_admissible and node.gain > self.min_gain


class _ScoreTable:
    """The table "scores": `rows` with a `validation_weight` and a column `score_<root id>`."""

    def __init__(self, rows: DistinctRows, loss: Loss, settings: EnsembleSettings) -> None:
        self._rows = rows
        self._loss = loss
        self._tables = rows.dataset.tables
        self._table = self._tables.table("scores")
        self._score_count = score_count = len(loss.initial_scores)
        total = rows.observation_count
        self.has_validation = settings.early_stopping and total >= _MIN_VALIDATED_ROWS
        is_small = total < _MAX_SMALL_TABLE_ROWS
        sequence_count = 2 if self.has_validation and is_small else 1
        self._scores = [build_column(f"score_{i}") for i in range(score_count * sequence_count)]
        self.model_root_ids = range(len(self._scores) - score_count, len(self._scores))
        """The roots whose trees enter the model. The first sequence is the validated one."""

        size = resolve_sample_size(settings.max_samples, total * score_count)
        size = max(size / score_count, min(size, _MIN_TREE_SAMPLE_ROWS))
        self._sampling_rate = size / rows.root.rows if size < min(total, rows.row_count) else None
        self._mean_residual = math.inf

        fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_ROWS / total)
        # The observations of a merged row are divided, as its copies would be.
        validation_weight = fill_expression(
            "floor(observations * $fraction + $uniform) / observations * weight",
            fraction=_SMALL_TABLE_VALIDATION_FRACTION if is_small else fraction,
            uniform=rows.build_uniform(),
        )
        names = (rows.target_name, "weight", "row_hash")
        self._columns: list[exp.Expr] = [*map(build_column, names), *rows.code_columns]
        initial = zip(self._scores, loss.initial_scores * sequence_count, strict=True)
        items = [
            *self._columns,
            build_alias(
                validation_weight if self.has_validation else build_number(0), "validation_weight"
            ),
            *(build_alias(build_number(value), score.name) for score, value in initial),
        ]
        self._tables.write("scores", build_select(items, rows.table))
        self._tables.drop("distinct_rows")
        self._columns.append(build_column("validation_weight"))

    @property
    def is_sampled(self) -> bool:
        return self._sampling_rate is not None

    def add_trees(self, roots: Mapping[int, TrainingNode], values: Values) -> None:
        """Add the `values` of the leaves under each of `roots` to its score."""
        scores: dict[str, exp.Expr] = {score.name: score.copy() for score in self._scores}
        for root_id, root in roots.items():
            name, value = (
                self._scores[root_id].name,
                build_leaf_value(self._rows.dataset, root, values),
            )
            scores[name] = exp.Add(this=scores[name], expression=value)
        if self._tables.engine.updates_in_place:
            assignments = [exp.EQ(this=build_column(n), expression=v) for n, v in scores.items()]
            self._tables.engine.run(exp.Update(this=self._table.copy(), expressions=assignments))
        else:
            items = [*self._columns, *(build_alias(v, name) for name, v in scores.items())]
            self._tables.write("scores", build_select(items, self._table))

    def measure_loss(self) -> float:
        """Return the mean loss of the validation rows or, if there are none, of all rows."""
        statement = self._tables.sql(self._build_errors, self.has_validation)
        [(weight, loss, residual)] = self._tables.engine.run(statement)
        if not weight and self.has_validation:
            self.has_validation = False
            return self.measure_loss()
        self._mean_residual = residual / weight * self._loss.residual_bound
        return float(loss / weight * self._loss.residual_bound**2)

    def select_gradients(self) -> exp.Expr | Statement:
        """Return the rows of the next iteration's trees, for `ClassList.load_rows`."""
        build_query = self._build_gradients
        return build_query() if self.is_sampled else self._tables.sql(build_query)

    def _build_errors(self, has_validation: bool) -> exp.Expr:
        weight = build_column("validation_weight" if has_validation else "weight")
        loss, residual = self._loss.build_row_errors(self._scores[: self._score_count])
        bound = self._loss.residual_bound
        terms = [
            fill_expression("$weight * ($value / $unit)", weight=weight, value=value, unit=unit)
            for value, unit in ((1.0, 1.0), (loss, bound**2), (residual, bound))
        ]
        sums: list[exp.Expr] = [exp.Sum(this=self._quantize(term)) for term in terms]
        return build_select(sums, self._table).where(weight > 0)

    def _build_gradients(self) -> exp.Query:
        loss, count = self._loss, self._score_count
        normalizers = [
            build_alias(loss.build_normalizer(self._scores[start : start + count]), f"total_{i}")
            for i, start in enumerate(range(0, len(self._scores), count))
        ]
        columns = [*self._columns, *normalizers]
        if len(self._scores) > 1:
            items = dict(enumerate(self._scores))
            tree_rows = self._tables.engine.dialect.unpivot_columns(self._table, columns, items)
        else:
            columns += [fill_expression("0 AS attribute"), fill_expression("score_0 AS item")]
            tree_rows = build_select(columns, self._table)

        def select_by_sequence(first: str, second: str) -> exp.Expr:
            text = f"CASE WHEN attribute < $count THEN {first} ELSE {second} END"
            return fill_expression(text if len(normalizers) > 1 else first, count=count)

        score_index = fill_expression("attribute % $count", count=count)
        keep_probability, is_kept = self._build_sampling(score_index)
        weight = fill_expression("tree_weight / keep_probability")
        residual = fill_expression("$weight * residual", weight=weight)
        terms = [
            build_alias(quantize_weight(weight, self._rows.dataset.weight_quantum), "weight"),
            build_alias(self._quantize(residual, loss.residual_bound), "residual"),
        ]
        if hessian := loss.build_hessian():
            hessian = fill_expression("$weight * $hessian", weight=weight, hessian=hessian)
            terms.append(build_alias(self._quantize(hessian), "hessian"))
        normalizer = select_by_sequence("total_0", "total_1")
        return fill_template(
            "ensembles/gradients",
            tree_rows=tree_rows,
            prediction=loss.build_prediction(build_column("item"), normalizer),
            weight=select_by_sequence("weight - validation_weight", "weight"),
            target=loss.build_target(score_index),
            keep_probability=keep_probability,
            is_kept=is_kept,
            terms=terms,
            codes=self._rows.code_columns,
        )

    def _build_sampling(self, score_index: exp.Expr) -> tuple[exp.Expr, exp.Expr]:
        """Return the probability with which a row is kept, and whether it is."""
        if self._sampling_rate is None:
            return build_number(1), exp.true()
        mean_residual = max(self._mean_residual, self._loss.residual_bound * 1e-12)
        probability = fill_expression(
            "least(tree_weight * ($base + abs(residual) * $slope), 1)",
            base=self._sampling_rate * _UNIFORM_SAMPLE_FRACTION,
            slope=self._sampling_rate * (1 - _UNIFORM_SAMPLE_FRACTION) / mean_residual,
        )
        uniform = self._rows.build_uniform(score_index)
        return probability, fill_expression("$uniform < keep_probability", uniform=uniform)

    def _quantize(self, term: exp.Expr, bound: float = 1.0) -> exp.Expr:
        """Round a weight times a number whose mean is within `bound`, for exact sums."""
        quantum = self._rows.dataset.weight_quantum * bound * 16
        text = "floor($term / $quantum + 0.5) * $quantum"
        return fill_expression(text, term=term, quantum=quantum)


class BoostingTrainer(EnsembleTrainer):
    """Fits gradient-boosted trees by Newton steps on the squared error or the log loss."""

    def _grow_ensemble(
        self, rows: DistinctRows, metadata: Metadata, weights: ClassWeights, progress: Progress
    ) -> Model:
        target = rows.dataset.objective
        loss = (
            SquaredLoss(target, rows.root)
            if isinstance(target, SquaredError)
            else LogLoss(rows.root.counts)
        )
        signs = parse_signs(self.settings.monotonic_cst, metadata)
        roots, values, losses = self._run_iterations(rows, loss, signs, progress)
        decoder = TreeDecoder(rows.dataset, roots)
        estimates = {node: (value,) for node, value in values.items()}
        return Model(
            metadata,
            tuple(Tree(metadata, decoder.decode_nodes(r, estimates, CostMatrix())) for r in roots),
            Aggregation.SUM,
            initial_scores=tuple(score + loss.score_offset for score in loss.initial_scores),
            validation_losses=tuple(losses),
        )

    def _run_iterations(
        self, rows: DistinctRows, loss: Loss, signs: Signs, progress: Progress
    ) -> tuple[list[TrainingNode], Values, list[float]]:
        """Return the model's roots, their nodes' values, and each iteration's validation loss."""
        settings = self.settings
        objective = GradientSums(loss, settings.l2_regularization)
        dataset = replace(rows.dataset, objective=objective)
        constraints = MonotonicSteps(dataset, signs) if signs else SplitConstraints()
        is_small = rows.observation_count < _MAX_SMALL_TABLE_ROWS
        max_depth = (5 if is_small else 6) if settings.has_automatic_depth else settings.max_depth
        policies = Policies(
            SplitSelector(NewtonGain(objective), rows.min_leaf_rows),
            _GainRule(max_depth, rows.min_leaf_rows, _MIN_GAIN * loss.gain_unit),
            add_feature_sampling(constraints, rows, settings.max_features),
            rival_count=0,
        )
        class_list = ClassList(dataset)
        grower = TreeGrower(class_list, policies)
        scores = _ScoreTable(rows, loss, settings)
        initial_loss = scores.measure_loss()
        min_loss = 0.0 if self.is_regression else initial_loss * _NEGLIGIBLE_LOSS

        model_roots: list[TrainingNode] = []
        values: Values = {}
        losses: list[float] = []
        for iteration in range(settings.n_estimators):
            roots = class_list.load_rows(scores.select_gradients())
            share = 1 / settings.n_estimators
            grower.grow_trees(roots, scale_progress(progress, iteration * share, share))
            for root_id in scores.model_root_ids:
                # A tree whose sample is empty adds 0.
                empty = TrainingNode((), rows.root.rows)
                model_roots.append(roots.setdefault(root_id, empty))
            for root in roots.values():
                steps = {
                    node: settings.learning_rate * loss.clip_step(node.mean)
                    for node in root.walk_top_down()
                }
                values |= project_leaf_values(dataset, root, steps, signs) if signs else steps
            scores.add_trees(roots, values)
            if scores.has_validation:
                losses.append(scores.measure_loss())
                if losses[-1] <= min_loss or _has_converged(losses):
                    break
            elif scores.is_sampled:
                scores.measure_loss()
        if losses:
            best_count = 1 + losses.index(min(losses))
            del model_roots[best_count * len(loss.initial_scores) :]
        return model_roots, values, losses


def _has_converged(losses: list[float]) -> bool:
    earlier, recent = losses[:-_STOPPING_ITERATIONS], losses[-_STOPPING_ITERATIONS:]
    return bool(earlier) and min(recent) >= min(earlier) * (1 - _STOPPING_TOLERANCE)
