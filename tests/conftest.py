import gc
import os
import signal

import pytest

from benchmarks.servers import postgres_programs, postgres_server

pytest.register_assert_rewrite("engine_suite", "sqltree_process")

# These repeat on Spark what the same tests check on DuckDB and PostgreSQL, or start another JVM.
EXHAUSTIVE_TESTS = (
    "test_on_spark.py::test_cluster_with_real_executors",
    "test_on_spark.py::test_command_line_starts_a_session",
    "TestSpark::test_a_holdout_is_verified",
    "TestSpark::test_a_sampled_fit_counts_every_row[SLIQRegressor",
    "TestSpark::test_ensemble_has_the_same_trees[RandomForest",
    "TestSpark::test_extreme_values_and_many_categories",
    "TestSpark::test_fit_gives_the_same_tree_and_leaves_nothing_behind[id3",
    "TestSpark::test_large_table_plans",
    "TestSpark::test_many_classes",
    "TestSpark::test_monitoring_agrees[0",
)


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("SQLTREE_TEST_EXHAUSTIVE"):
        slow = [item for item in items if any(name in item.nodeid for name in EXHAUSTIVE_TESTS)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_collection_finish():
    # Collecting sqlglot's many short-lived nodes would take a quarter of a small fit.
    gc.freeze()
    gc.set_threshold(100_000)
    # A shell ignores SIGINT in a background job, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def postgres_url():
    """The superuser's URL for a new PostgreSQL server on loopback."""
    if not postgres_programs():
        pytest.skip("PostgreSQL's tests need its server programs")
    with postgres_server("fsync=off") as url:
        yield url
