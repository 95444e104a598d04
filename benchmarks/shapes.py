"""Tables of many shapes, generated in SQL. Each has a class `y` of whole numbers from 0."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.agrawal import CATEGORICAL, agrawal, uniform

_NUMBERS = ["salary", "commission", "age", "hvalue", "hyears", "loan"]


@dataclass(frozen=True)
class Shape:
    query: Callable[..., str]
    """The query for a number of rows, starting at `first_row`."""
    categorical: tuple[str, ...] = ()
    """Integer columns that are categories."""


def _select_rows(items, rows, first_row):
    return f"SELECT {', '.join(items)} FROM range({first_row}, {first_row + rows}) AS numbers(i)"


def _add_label_noise(label, classes=2):
    """A tenth of the rows get a class at random."""
    random = f"floor({classes} * {uniform(1001)})"
    return f"CAST(if({uniform(1000)} < 0.1, {random}, CAST({label} AS INT)) AS INT) AS y"


def select_skewed(rows, first_row):
    """Function 7, with the money columns stretched over 26 orders of magnitude."""
    scales = {"salary": 150_000, "commission": 75_000, "hvalue": 1_350_000, "loan": 500_000}
    stretched = ", ".join(f"exp(60 * {name} / {top}) AS {name}" for name, top in scales.items())
    return f"SELECT * REPLACE ({stretched}) FROM ({agrawal(rows, first_row=first_row)})"


def select_wide(rows, first_row, column_count):
    """Uniform columns, of which two matter."""
    columns = [f"hash(hash(i, {index})) % 10000 / 100 AS x{index}" for index in range(column_count)]
    return _select_rows([*columns, _add_label_noise("x0 + x1 > 100")], rows, first_row)


def select_salary_bands(rows, first_row, class_count):
    """Agrawal's attributes, with a band of salary as the class."""
    band = f"CAST(floor((salary - 20000) / 130000 * {class_count}) AS INT)"
    return f"SELECT * REPLACE ({band} AS y) FROM ({agrawal(rows, first_row=first_row)})"


def select_repeated_flags(rows, first_row):
    """Twelve flags and a grade, so that each distinct row occurs hundreds of times."""
    flags = [f"{uniform(index)} < {0.1 + index / 20} AS flag{index}" for index in range(12)]
    label = "flag1::INT + flag4::INT + 2 * (flag6 AND flag9)::INT + grade / 3 > 1.5"
    grade = f"CAST(floor(5 * {uniform(20)}) AS INT) AS grade"
    return _select_rows([*flags, grade, _add_label_noise(label)], rows, first_row)


def select_sorted_orders(rows, first_row):
    return f"{select_orders(rows, first_row)} ORDER BY y"


def select_categorical(rows, first_row):
    """Ten text columns of 2 to 500 values, and two numbers."""
    sizes = [2, 3, 5, 8, 12, 20, 30, 50, 100, 500]
    words = [f"'v' || CAST(floor({size} * {uniform(size)}) AS INT) AS c{size}" for size in sizes]
    score = " + ".join(f"hash(c{size}, {size}) % 100 / 100" for size in (5, 20, 100))
    numbers = [f"{uniform(0)} AS x0", f"{uniform(1)} AS x1"]
    return _select_rows([*words, *numbers, _add_label_noise(f"{score} + x0 > 2")], rows, first_row)


def select_many_classes(rows, first_row):
    """16 numbers and 26 classes."""
    columns = [f"{uniform(index)} AS x{index}" for index in range(16)]
    label = "(floor(3 * x0) * 9 + floor(3 * (x1 + x2) / 2) * 3 + floor(3 * x3)) % 26"
    return _select_rows([*columns, _add_label_noise(label, 26)], rows, first_row)


def select_many_nulls(rows, first_row):
    """Function 7, with 30% of the cells missing."""
    gaps = ", ".join(
        f"if(hash(salary, loan, {index}) % 10 < 3, NULL, {name}) AS {name}"
        for index, name in enumerate(_NUMBERS + CATEGORICAL)
    )
    return f"SELECT * REPLACE ({gaps}) FROM ({agrawal(rows, first_row=first_row)})"


def select_orders(rows, first_row):
    """An order book of mixed types: a timestamp, a date, decimals, text and a flag."""
    columns = [
        f"TIMESTAMP '2020-01-01' + to_seconds(CAST(1e8 * {uniform(0)} AS BIGINT)) AS placed",
        f"DATE '2010-01-01' + CAST(3000 * {uniform(1)} AS INT) AS joined",
        f"CAST(exp(8 * {uniform(2)}) AS DECIMAL(12, 2)) AS total",
        f"CAST(0.3 * {uniform(3)} AS DECIMAL(3, 2)) AS discount",
        f"CAST(-4 * ln(1 - {uniform(4)}) AS INT) AS items",
        f"'country ' || CAST(60 * pow({uniform(5)}, 3) AS INT) AS country",
        f"['web', 'app', 'shop'][CAST(floor(3 * {uniform(6)}) AS INT) + 1] AS channel",
        f"{uniform(7)} < 0.2 AS gift",
    ]
    label = (
        "ln(total) + 9 * discount + (channel = 'app')::INT + hash(country) % 3 "
        "+ (placed - joined > INTERVAL 9 YEAR)::INT > 8"
    )
    return _select_rows([*columns, _add_label_noise(label)], rows, first_row)


def select_patients(rows, first_row):
    """Twenty flags, whole and rounded measurements, some of them missing, and three classes."""
    flags = [f"{uniform(index)} < {0.05 + index / 50} AS flag{index}" for index in range(20)]
    normal = [
        f"({' + '.join(map(uniform, range(index, index + 3)))} - 1.5) * 2" for index in (30, 40)
    ]
    measures = [
        f"CAST(18 + 70 * {uniform(20)} AS INT) AS age",
        f"CAST(round(27 + 5 * {normal[0]}, 1) AS FLOAT) AS bmi",
        f"if({uniform(21)} < 0.4, NULL, exp(1 + {normal[1]})) AS marker",
        f"'ward ' || CAST(25 * {uniform(22)} AS INT) AS ward",
    ]
    risk = "age / 30 + bmi / 15 + flag3::INT + (flag8 AND flag15)::INT + if(marker > 6, 1, 0)"
    return _select_rows(
        [*flags, *measures, _add_label_noise(f"least(floor(({risk}) / 2.2), 2)", 3)],
        rows,
        first_row,
    )


SHAPES = {
    **{
        f"agrawal{function}": Shape(partial(agrawal, function=function), tuple(CATEGORICAL))
        for function in (2, 5, 7, 9)
    },
    "skewed": Shape(select_skewed, tuple(CATEGORICAL)),
    **{f"columns{n}": Shape(partial(select_wide, column_count=n)) for n in (100, 1000)},
    **{
        f"classes{n}": Shape(partial(select_salary_bands, class_count=n), tuple(CATEGORICAL))
        for n in (20, 200)
    },
    "repeated_flags": Shape(select_repeated_flags),
    "sorted_orders": Shape(select_sorted_orders),
    "categorical": Shape(select_categorical),
    "classes26": Shape(select_many_classes),
    "nulls": Shape(select_many_nulls, tuple(CATEGORICAL)),
    "orders": Shape(select_orders),
    "patients": Shape(select_patients),
}
