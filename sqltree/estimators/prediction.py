"""The methods of `BaseEstimator` that apply the fitted model to rows."""

from collections.abc import Iterable, Mapping
from typing import Any

lazy from numpy.typing import NDArray

from sqltree.errors import InputError
from sqltree.estimators.state import EstimatorState
from sqltree.queries.prediction.builder import ExtraColumns
from sqltree.sources.database import Database
from sqltree.sources.source import Source
lazy from sqltree.evaluation import Drift, Evaluation, detect_drift, evaluate_model
lazy from sqltree.inspection.reasons import Reasons
lazy from sqltree.prediction.arrays import predict_leaves
lazy from sqltree.prediction.catalog import create_macro
lazy from sqltree.prediction.export import export_sql, export_sql_expression
lazy from sqltree.prediction.inputs import open_model_input
lazy from sqltree.prediction.scored import Scored, score_rows


class PredictionMethods(EstimatorState):
    """Scoring, SQL export and evaluation."""

    def apply(self, X: Any) -> NDArray[Any]:
        """Return the id of each row's leaf, or of the first node with no single matching branch.

        For an ensemble, the result has a column for each tree.

        Args:
            X: The rows, in any form that `fit` accepts. Columns are matched by name.
        """
        with open_model_input(self.model_, X) as (source, _):
            return predict_leaves(self.model_, source)

    def scored(
        self, X: Any, *, keep: str | Iterable[str] | None = None, reasons: int | None = None
    ) -> Scored:
        """Return the rows with their predictions, as a lazy result for a table, view or file.

        Args:
            X: The rows, in any form that `fit` accepts.
            keep: The columns of `X` to keep. None keeps all.
            reasons: The number of reasons to add for each row, as in `explain`.
        """
        return score_rows(self.model_, X, keep, _build_reasons(reasons))

    def explain(
        self,
        X: Any,
        *,
        reasons: int = 3,
        positive: object = None,
        keep: str | Iterable[str] | None = None,
        direction: str | None = None,
        reason_texts: Mapping[str, str] | None = None,
    ) -> Scored:
        """Return `scored` rows with the columns `feature_1`, `reason_1`, `effect_1` and so on.

        Args:
            X: The rows, in any form that `fit` accepts.
            reasons: The number of reasons for each row.
            positive: The class to explain. The default is the model's positive class, or each
                row's predicted class if the model has none.
            keep: The columns of `X` to keep. None keeps all.
            direction: Which effects are reasons: "increase", "decrease" or "both". The default is
                "increase" for a classifier and "both" for a regressor.
            reason_texts: By feature name, the text that replaces the generated reason.
        """
        return score_rows(self.model_, X, keep, Reasons(reasons, positive, direction, reason_texts))

    def to_sql(
        self,
        table: str | Source,
        *,
        dialect: str = "duckdb",
        keep: str | Iterable[str] | None = None,
        format: str = "sql",
        reasons: int | None = None,
        direction: str | None = None,
        reason_texts: Mapping[str, str] | None = None,
    ) -> str:
        """Return one SELECT of the table's columns, the prediction and the probabilities.

        Args:
            table: The name of the table to score, a source, or a Jinja expression such as
                `{{ ref('loans') }}`, which implies `format="dbt"`.
            dialect: The SQL dialect.
            keep: The table's columns to keep. None keeps all.
            format: "sql", or "dbt" for the Jinja template of a dbt model.
            reasons: The number of reasons to add for each row, as in `explain`.
            direction: Which effects are reasons, as in `explain`.
            reason_texts: By feature name, the text that replaces the generated reason.
        """
        extra = _build_reasons(reasons, direction, reason_texts)
        return export_sql(self.model_, table, dialect, extra, keep=keep, output_format=format)

    def to_sql_expression(
        self, output: str = "prediction", *, dialect: str = "duckdb", table_alias: str | None = None
    ) -> str:
        """Return one output as a scalar SQL expression of the input columns.

        Args:
            output: "prediction", "leaf", "probability_<class>", or "probability" for that of the
                positive class.
            dialect: The SQL dialect.
            table_alias: The qualifier of the input columns. None leaves them unqualified.
        """
        return export_sql_expression(self.model_, output, dialect, table_alias)

    def to_macro(
        self, database: Database, name: str, *, replace: bool = False, reasons: int | None = None
    ) -> None:
        """Create a DuckDB macro, so that `FROM name('loans')` scores any table.

        Args:
            database: A writable DuckDB database from `connect`.
            name: The macro's name.
            replace: Whether to replace an existing macro.
            reasons: The number of reasons to add for each row, as in `explain`.
        """
        extra = _build_reasons(reasons)
        create_macro(database.engine, self.model_, name, replace=replace, extra=extra)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        by: Any = None,
        positive: object = None,
    ) -> Evaluation:
        """Return the model's metrics on labelled rows, from one aggregate query.

        Args:
            X: The rows, in any form that `fit` accepts.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, or False for none. The default is
                the weight column of the fit.
            by: A column or SQL expression whose values each get their own metrics. The default
                for a grouped model is its groups.
            positive: The class for ROC AUC, KS, gains, thresholds and calibration. The default is
                the model's positive class.
        """
        return evaluate_model(
            self.model_, X, y, sample_weight=sample_weight, by=by, positive=positive
        )

    def detect_drift(
        self, X: Any, *, reference: Any = None, by: Any = None, sample_weight: Any = None
    ) -> Drift:
        """Return how far the rows have moved from training or a reference. No labels are needed.

        Args:
            X: The new rows, in any form that `fit` accepts.
            reference: Rows to compare the leaves and every feature with. None compares the leaves
                with the model's own counts.
            by: A column or SQL expression, such as a period, whose values are measured separately.
            sample_weight: The weights of `X`, as in `evaluate`.
        """
        return detect_drift(self.model_, X, reference=reference, by=by, sample_weight=sample_weight)


def _build_reasons(
    reason_count: int | None, direction: str | None = None, texts: Mapping[str, str] | None = None
) -> ExtraColumns | None:
    if reason_count is not None:
        return Reasons(reason_count, None, direction, texts)
    if direction is not None or texts:
        raise InputError("direction and reason_texts need reasons=N (--reasons N).")
    return None
