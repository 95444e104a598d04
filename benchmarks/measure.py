"""Runs each contender in a process of its own, so that its peak memory is its alone."""

import multiprocessing
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import duckdb


def run_isolated(job: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a module-level function, run in a new process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def get_peak_megabytes() -> int:
    """This process's peak resident size. Unlike getrusage, it leaves out the parent's."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 // 10**6


def store(path: Path, **queries: str) -> Path:
    """A DuckDB file with a table for each query."""
    with duckdb.connect(path) as connection:
        connection.execute("SET enable_progress_bar = false")
        for name, query in queries.items():
            connection.execute(f"CREATE OR REPLACE TABLE {name} AS {query}").fetchall()
    return path


def print_header(names: Sequence[str]) -> None:
    print_row(names)
    print_row("---" for _ in names)


def print_row(cells: Iterable[object]) -> None:
    """A row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
