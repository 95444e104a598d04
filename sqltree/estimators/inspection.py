"""The methods of `BaseEstimator` that describe the fitted model."""

from collections.abc import Iterable
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy from numpy.typing import NDArray

from sqltree.atomic_write import FileKind, PathName, check_output_path, write_text
from sqltree.estimators.state import EstimatorState
lazy from sqltree.evaluation import SizeTable, build_size_table
lazy from sqltree.inspection.report import render_report
lazy from sqltree.inspection.rivals import build_rivals_frame
lazy from sqltree.inspection.rule_tables import build_rule_table
lazy from sqltree.model.importances import compute_importances
lazy from sqltree.prediction.file_output import check_not_source_file
lazy from sqltree.rendering.pictures import render_dot, render_svg
lazy from sqltree.rendering.text import render_text


class InspectionMethods(EstimatorState):
    """Importances, rules, pictures, the report and the size table."""

    @property
    def feature_importances_(self) -> NDArray[Any]:
        """For each of `feature_names_in_`, its share of the impurity decrease over all splits."""
        return np.array(list(compute_importances(self.model_).values()))

    def rivals(self) -> pd.DataFrame:
        """Return each inner node's split, at rank 1, and the best splits on other features."""
        return build_rivals_frame(self.model_)

    def rules(
        self,
        holdout: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        positive: object = None,
        sort: str | None = None,
        top: int | None = None,
        merge: bool = False,
        complete: bool = False,
        dialect: str = "duckdb",
    ) -> pd.DataFrame:
        """Return one row per leaf, with its conditions as text and as SQL, and its statistics.

        Args:
            holdout: Labelled rows on which to measure each rule, as `X` in `evaluate`.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
            positive: The class whose rate is given. The default is the model's positive class.
            sort: `"leaf"`, or `"rate"` for descending rate or mean with cumulative rows and gain.
                The default is `"rate"` if `top` is given, else `"leaf"`.
            top: The number of rules to keep, per group in a grouped model.
            merge: Whether to merge sibling leaves that predict the same class.
            complete: Whether to list every inner node at which an ID3 or C4.5 row can end, and
                the rules for unseen groups. By default, only those that training or `holdout`
                rows may need are listed.
            dialect: The SQL dialect of the `where` column.
        """
        return build_rule_table(
            self.model_,
            holdout,
            y,
            sample_weight=sample_weight,
            positive=positive,
            sort=sort,
            top=top,
            merge=merge,
            complete=complete,
            dialect=dialect,
        ).build_frame()

    def to_text(
        self, *, max_depth: int | None = None, max_leaves: int | None = None, full: bool = False
    ) -> str:
        """Return the printed tree, each group's tree, or the summary of an ensemble.

        Args:
            max_depth: The depth below which nodes are folded.
            max_leaves: The number of most important leaves to which a tree is folded. With
                neither limit and without `full`, the default is 40.
            full: Whether to print every node, group, category and class.
        """
        return render_text(self.model_, max_depth=max_depth, max_leaves=max_leaves, full=full)

    def to_svg(self, *, max_depth: int | None = None, max_leaves: int | None = None) -> str:
        """Return a picture of the tree as SVG. With neither limit, it is folded to one page.

        Args:
            max_depth: The depth below which nodes are folded.
            max_leaves: The number of most important leaves to which the tree is folded.
        """
        return render_svg(self.model_, max_depth=max_depth, max_leaves=max_leaves)

    def to_dot(self, *, max_depth: int | None = None, max_leaves: int | None = None) -> str:
        """Return the tree in Graphviz's DOT language.

        Args:
            max_depth: The depth below which nodes are folded.
            max_leaves: The number of most important leaves to which the tree is folded.
        """
        return render_dot(self.model_, max_depth=max_depth, max_leaves=max_leaves)

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if hasattr(self, "tree_") else None

    def report(
        self,
        path: PathName,
        holdout: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        by: Any = None,
        positive: object = None,
        title: str | None = None,
        dialect: str = "duckdb",
        replace: bool = False,
    ) -> None:
        """Write a report as one self-contained HTML file.

        Args:
            path: The file to write.
            holdout: Labelled rows for the metrics, as `X` in `evaluate`. None uses the counts
                of the training rows, which give no metrics for an ensemble.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
            by: A column or SQL expression for the period, as in `evaluate`. It adds charts of
                stability over time, and needs `holdout`.
            positive: The class of interest. The default is the model's positive class.
            title: The page's title.
            dialect: The SQL dialect of the segments' conditions.
            replace: Whether to overwrite an existing HTML file.
        """
        check_not_source_file(path, holdout)
        check_output_path(path, replace=replace, kind=FileKind.HTML)
        page = render_report(
            self.model_,
            holdout,
            y,
            sample_weight=sample_weight,
            by=by,
            positive=positive,
            title=title,
            dialect=dialect,
        )
        write_text(path, page, replace=replace)

    def size_table(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        sizes: Iterable[int] | None = None,
    ) -> SizeTable:
        """Return the best subtree of each size, with its metrics. Nothing is refitted.

        Args:
            X: Labelled rows, as in `evaluate`, which add their metrics to the training metrics.
            y: The target's column name or values. The default is the column of the fit.
            sample_weight: The weights' column name or values, as in `evaluate`.
            sizes: The numbers of leaves to list.
        """
        return build_size_table(self.model_, X, y, sample_weight=sample_weight, sizes=sizes)
