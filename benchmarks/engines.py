"""sqltree on PostgreSQL and on Spark, beside what their users would do otherwise.

Starts its own server and session on loopback. All trees are unpruned and equally deep.
"""

import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import duckdb

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal
from benchmarks.measure import print_header, print_row
from benchmarks.servers import postgres_server, spark_session

TEST_ROWS = 200_000
WARM_UP_ROWS = 150_000
Result = tuple[str, float, float]
"""A contender, its seconds and its held-out accuracy."""


def measure_seconds(fit: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return fit(), time.perf_counter() - start


def fit_sqltree(where: Any, table: str, depth: int) -> Any:
    with sqltree.connect(where) as database:
        model = sqltree.SLIQClassifier(max_depth=depth, pruning=None)
        return model.fit(database.table(table), "y", categorical=CATEGORICAL)


def run_on_postgres(directory: Path, depth: int) -> Iterator[Result]:
    import pandas as pd
    import psycopg
    from sklearn.tree import DecisionTreeClassifier

    test = pd.read_parquet(directory / "test.parquet")
    with postgres_server() as url, psycopg.connect(url, autocommit=True) as connection:
        columns = (f"{name} {type_}" for name, type_ in _list_postgres_types(test))
        connection.execute(f"CREATE TABLE train ({', '.join(columns)})")
        duckdb.read_parquet(str(directory / "train.parquet")).write_csv(
            str(directory / "train.csv")
        )
        load = connection.cursor().copy("COPY train FROM STDIN (FORMAT csv, HEADER)")
        with load as copy, (directory / "train.csv").open("rb") as file:
            while block := file.read(2**20):
                copy.write(block)
        connection.execute("VACUUM ANALYZE train")
        connection.execute("CHECKPOINT")

        def export_and_fit() -> Any:
            text = io.BytesIO()
            with connection.cursor().copy("COPY train TO STDOUT (FORMAT csv, HEADER)") as copy:
                text.writelines(copy)
            text.seek(0)
            rows = pd.read_csv(text, engine="pyarrow")
            return DecisionTreeClassifier(max_depth=depth).fit(rows.drop(columns="y"), rows["y"])

        model, seconds = measure_seconds(lambda: fit_sqltree(url, "train", depth))
        yield "sqltree", seconds, model.score(test, "y")
        model, seconds = measure_seconds(export_and_fit)
        yield "COPY out, then scikit-learn", seconds, model.score(test.drop(columns="y"), test["y"])


def _list_postgres_types(frame: Any) -> Iterator[tuple[str, str]]:
    for name, dtype in frame.dtypes.items():
        yield name, "double precision" if dtype.kind == "f" else "integer"


def run_on_spark(directory: Path, depth: int) -> Iterator[Result]:
    from pyspark.ml import Pipeline
    from pyspark.ml.classification import DecisionTreeClassifier
    from pyspark.ml.feature import StringIndexer, VectorAssembler

    with spark_session(f"local[{os.cpu_count()}]", {"spark.driver.memory": "8g"}) as session:
        for name in ("train", "test", "warm_up"):
            session.read.parquet(str(directory / f"{name}.parquet")).createTempView(name)
        test = session.table("test")

        def fit_mllib(table: str, depth: int, bins: int) -> Any:
            indexed = {name: f"{name}_index" for name in CATEGORICAL}
            features = [indexed.get(name, name) for name in test.columns if name != "y"]
            stages = [
                StringIndexer(inputCols=list(indexed), outputCols=list(indexed.values())),
                VectorAssembler(inputCols=features, outputCol="features"),
                DecisionTreeClassifier(labelCol="y", maxDepth=depth, maxBins=bins),
            ]
            return Pipeline(stages=stages).fit(session.table(table))

        # Neither contender pays for the JVM's first compilations.
        fit_sqltree(session, "warm_up", 3)
        fit_mllib("warm_up", 3, 32)
        model, seconds = measure_seconds(lambda: fit_sqltree(session, "train", depth))
        yield "sqltree", seconds, model.score(sqltree.connect(session).table("test"), "y")
        for bins in (32, 256):
            model, seconds = measure_seconds(lambda bins=bins: fit_mllib("train", depth, bins))
            right = model.transform(test).where("prediction = y").count()
            yield f"MLlib, {bins} bins", seconds, right / TEST_ROWS


ENGINES = {"postgres": run_on_postgres, "spark": run_on_spark}


@click.command()
@click.option("--rows", default=2_000_000, show_default=True)
@click.option("--depth", default=10, show_default=True)
@click.option("--engine", "engines", type=click.Choice(ENGINES), multiple=True, default=[*ENGINES])
def main(rows: int, depth: int, engines: tuple[str, ...]) -> None:
    tables = {
        "train": agrawal(rows),
        "test": agrawal(TEST_ROWS, first_row=rows),
        "warm_up": agrawal(min(rows, WARM_UP_ROWS)),
    }
    print_header(["Engine", "Rows", "Depth", "Learner", "Seconds", "Held-out accuracy"])
    with tempfile.TemporaryDirectory() as directory:
        for name, query in tables.items():
            duckdb.sql(query).write_parquet(f"{directory}/{name}.parquet")
        for engine in engines:
            for learner, seconds, accuracy in ENGINES[engine](Path(directory), depth):
                figures = (f"{seconds:.1f}", f"{accuracy:.2%}")
                print_row([engine, f"{rows:,}", depth, learner, *figures])


if __name__ == "__main__":
    main()
