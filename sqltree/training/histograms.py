"""Builds the class histograms of each level."""

from sqlglot import exp

from sqltree.queries.aggregates import build_aggregate_query
from sqltree.queries.expressions import build_balanced_tree, build_column
from sqltree.queries.template import fill_expression, fill_template
from sqltree.training.class_list import ClassList
from sqltree.training.dataset import build_code_column
from sqltree.training.objectives import Objective


class HistogramBuilder:
    """Aggregates the rows of `class_list` by leaf, attribute and code, into sums of `objective`."""

    def __init__(self, class_list: ClassList, objective: Objective) -> None:
        self._objective = objective
        self._class_list = class_list
        self._dataset = class_list.dataset
        self._tables = class_list.dataset.tables

    def build_histograms(self) -> int:
        """Write the table "histograms" for the open leaves, and return its number of cells."""
        class_list, engine = self._class_list, self._tables.engine
        row_count = class_list.estimate_scanned_rows()
        engine.expect_rows(int(row_count))
        min_rows_per_code = self._dataset.plan.min_rows_per_code
        grouped = tuple(
            index
            for index, attribute in self._dataset.attributes.items()
            if row_count >= max(engine.grouping_sets_from, attribute.code_count * min_rows_per_code)
        )
        statement = self._tables.sql(
            self._build_query,
            class_list.table_name,
            class_list.level.first_new_id if class_list.has_unscanned_rows else None,
            grouped,
            bool(class_list.level.largest_siblings),
        )
        return self._tables.write("histograms", statement)

    def _build_query(
        self, table_name: str, first_leaf_id: int | None, grouped: tuple[int, ...], subtracts: bool
    ) -> exp.Query:
        objective = self._objective
        rows: exp.Expr = self._tables.table(table_name)
        if first_leaf_id is not None:
            # A constant bound lets the engine group by a narrow range of leaf ids.
            text = "SELECT * FROM $rows WHERE leaf >= $first"
            rows = fill_expression(text, rows=rows, first=first_leaf_id)
        aggregates = build_aggregate_query(
            self._tables.engine.dialect,
            lambda _: rows,
            ["leaf", *objective.keys],
            objective.terms,
            {index: build_code_column(index) for index in self._dataset.attributes},
            grouped=grouped,
        )
        query = fill_template(
            "histograms/class_histograms",
            objective.cell_sum_count,
            sum_k=objective.build_cell_sums(),
            cell_keys=list(map(build_column, objective.cell_keys)),
            aggregates=aggregates,
        )
        return self._subtract_histograms(query) if subtracts else query

    def _subtract_histograms(self, scanned_cells: exp.Query) -> exp.Query:
        objective = self._objective
        keys = ["attribute", "code", *objective.cell_keys]
        equalities = [build_column(k, "siblings").eq(build_column(k, "parents")) for k in keys]
        sibling_cells: exp.Expr = exp.to_table("scanned_cells")
        if self._dataset.shapes.multiway:
            sibling_cells = fill_expression(
                """SELECT largest_sibling, attribute, code, sum(s_k) AS s_k
                FROM scanned_cells GROUP BY largest_sibling, attribute, code""",
                objective.cell_sum_count,
            )
        return fill_template(
            "histograms/histogram_subtraction",
            objective.cell_sum_count,
            scanned_cells=scanned_cells,
            sibling_cells=sibling_cells,
            keys=list(map(build_column, keys)),
            parent_keys=[build_column(key, "parents") for key in keys],
            is_same_cell=build_balanced_tree(exp.And, equalities),
            leaves=self._tables.table("leaves"),
            histograms=self._tables.table("histograms"),
            rows=objective.build_row_weight("s"),
        )
