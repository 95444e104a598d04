"""Applies the query plans for large tables to small ones."""

from sqltree.training.plan import TrainingPlan

LARGE_TABLE_PLAN = TrainingPlan(
    min_gridded_timestamp_rows=0,
    min_subtraction_rows=0,
    block_size=4,
    min_filtered_codes=0,
    min_filtered_cells=0,
    min_filtered_length=0,
)


def set_plan(model, plan=LARGE_TABLE_PLAN):
    """Return `model`, whose next fits use `plan`."""
    model._plan = plan
    return model
