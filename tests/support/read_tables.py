"""Seeded tables that produce every type of split, and cached models fitted to them."""

import random
from datetime import date, timedelta
from functools import cache

import duckdb

import sqltree

LEARNERS = ["SLIQClassifier", "SLIQRegressor", "ID3Classifier", "C45Classifier"]
CITIES = ["a", "A", "b's", "年龄", "", "x\ny", "=1+1"]


def _generate_rows(seed, count, cities):
    rng = random.Random(seed)
    for row_id in range(count):
        pay, age, city = rng.randrange(-20, 20) / 10, rng.randrange(18, 60), rng.choice(cities)
        day, flag = date(2024, 1, 1) + timedelta(rng.randrange(30)), rng.random() < 0.5
        level = (pay > 0.3) + (25 < age < 45) + (city in cities[::2]) + flag * (day.day > 15)
        level += rng.random() < 0.15
        pay = rng.choices([pay, None, float("nan"), float("inf")], [20, 2, 2, 1])[0]
        city, flag = (value if rng.random() > 0.1 else None for value in (city, flag))
        yield row_id, pay, age, city, day, flag, level % 3


@cache
def database(seed):
    """`train`, and `fresh`, which also has unseen cities and missing ages."""
    connection = duckdb.connect()
    for name, count, cities in ("train", 250, CITIES), ("fresh", 200, [*CITIES, "new"]):
        connection.execute(
            f"""CREATE TABLE {name} (id INT, "Net Pay" DOUBLE, "order" INT,
                "x""y" TEXT COLLATE NOCASE, day DATE, flag BOOLEAN, y INT)"""
        )
        columns = [
            list(column)
            for column in zip(*_generate_rows(seed + count, count, cities), strict=True)
        ]
        columns[1] = [None if pay is None else str(pay) for pay in columns[1]]
        connection.execute(f"INSERT INTO {name} SELECT {', '.join(['unnest(?)'] * 7)}", columns)
    connection.execute('UPDATE fresh SET "order" = NULL WHERE id % 9 = 0')
    return connection


def source(seed, name):
    return sqltree.connect(database(seed)).table(name)


@cache
def fitted(learner, seed):
    model = getattr(sqltree, learner)(
        max_depth=3 if learner == "ID3Classifier" else 5, pruning=None
    )
    if learner == "C45Classifier" and seed % 2:
        model.pruning = "error"
    return model.fit(source(seed, "train"), "y", exclude=["id"])
