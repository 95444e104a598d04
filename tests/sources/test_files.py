"""Each layout and format gives the reference values, or an error that names the cause."""

import csv
import gc
import gzip
import io
import json
import shutil
import subprocess
import sys
from datetime import date, datetime
from pathlib import Path

import duckdb
import openpyxl
import pytest
from sqlglot import exp

import sqltree
from sqltree.errors import InputError
from sqltree.queries.expressions import build_select

PENGUINS = Path(__file__).parents[2] / "fixtures" / "penguins.csv"
HEADER = ["town", "zip", "amount", "count", "day", "paid"]
ROWS = [
    ("Zürich", "00420", 1234.5, 3, date(2024, 1, 31), "yes"),
    ("Oslo", "98765", -0.25, None, date(2024, 2, 1), "no"),
    ('a, "b"', "01234", None, 12000, date(2023, 12, 5), "yes"),
]


def fetch_rows(source):
    return source.engine.run(build_select([exp.Star()], source.rows))


def get_names(source):
    return [column.name for column in source.columns]


def format_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([HEADER, *rows])
    return text.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read_column(write_file):
    """A function that returns the values read from a column of cells."""

    def read(cells, separator=";", **options):
        lines = (f'{index}{separator}"{cell}"\n' for index, cell in enumerate(cells))
        source = sqltree.read(write_file(f"id{separator}x\n" + "".join(lines)), **options)
        return [value for _, value in fetch_rows(source)]

    return read


CLEAN = format_csv()
LAYOUTS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": format_csv(delimiter="\t"),
    "decimal commas": format_csv(delimiter=";").replace(".", ","),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "old Mac line ends": format_csv(lineterminator="\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "title": "Sales\n\n" + CLEAN,
    "padded title": "Sales,,,,,\nExported,2024-03-01,,,,\n,,,,,\n" + CLEAN,
    "separator line": "sep=|\n" + format_csv(delimiter="|"),
    "empty rows": CLEAN.replace("\nOslo", "\n\n  \n,,,,,\nOslo") + ",,,,,\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "single quotes": format_csv(quotechar="'", quoting=csv.QUOTE_ALL),
    "backslash escapes": format_csv(escapechar="\\", doublequote=False),
    "spaces": format_csv(delimiter=" ", quoting=csv.QUOTE_ALL),
    "padded cells": CLEAN.replace(",", " , ").replace("a ,  ", "a, "),
    "missing markers": CLEAN.replace("-0.25,,", "-0.25,?,").replace("01234,,", "01234,NA,"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_clean_values(write_file, layout):
    source = sqltree.read(write_file(LAYOUTS[layout]))
    assert (get_names(source), fetch_rows(source)) == (HEADER, ROWS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encoding_requires_the_option(write_file, encoding):
    path = write_file(CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"not UTF-8.*--encoding"):
        sqltree.read(path)
    assert fetch_rows(sqltree.read(path, encoding=encoding)) == ROWS


def test_invalid_utf8_beyond_the_head_is_rejected(write_file):
    with pytest.raises(InputError, match="--encoding"):
        sqltree.read(write_file(b"a,b\n" + b"1,x\n" * 30_000 + b"2,\xe9\n"))


def test_gzip_is_read_unless_truncated(write_file):
    assert (
        fetch_rows(sqltree.read(write_file(gzip.compress(CLEAN.encode()), "data.CSV.gz"))) == ROWS
    )
    compressed = gzip.compress(
        ("a,b\n" + "".join(f"{i},{i * i}\n" for i in range(50_000))).encode()
    )
    with pytest.raises(sqltree.SqlTreeError, match=r"(?i)gzip"):
        sqltree.read(write_file(compressed[: len(compressed) // 2], "cut.csv.gz"))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "12", "-3,25"], [1234.5, 12, -3.25]),
        (["1,234.5", "$12", "(3.25)", "4-", "\u22125"], [1234.5, 12, -3.25, -4, -5]),
        (["1\u00a0234", "12 €"], [1234, 12]),
        (["12.3%", "7%"], [0.123, 0.07]),
        (["1e3", "#DIV/0!", "inf"], [1000, None, float("inf")]),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        (["123456789012345678901", "1"], ["123456789012345678901", "1"]),
        (["1_2", "3_4"], ["1_2", "3_4"]),
        (["0", "1", "2", "3+"] * 10, ["0", "1", "2", "3+"] * 10),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["e\u0301", "é"], ["é", "é"]),
        (["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["1/31/24", "2/1/24"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["01.02.2024", "3 Mar 2024"], [date(2024, 2, 1), date(2024, 3, 3)]),
        (["1/31/2024 3:04 PM"], [datetime(2024, 1, 31, 15, 4)]),
        (["2024-01-31", "2024-01-31T10:00"], [datetime(2024, 1, 31), datetime(2024, 1, 31, 10)]),
    ],
)
def test_value_formats_are_parsed(read_column, cells, values):
    assert read_column(cells) == values


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1.234", "12"], {"decimal": ","}, [1234, 12]),
        (["1,234", "12"], {"decimal": ","}, [1.234, 12]),
        (["03/04/2020"], {"date_format": "%m/%d/%Y"}, [date(2020, 3, 4)]),
        (["03/04/20"], {"date_format": "%d/%m/%y"}, [date(2020, 4, 3)]),
        ([*range(30), "lost"], {"missing": "lost"}, [*range(30), None]),
        ([*range(30), "V57"], {"types": {"x": "text"}}, [*map(str, range(30)), "V57"]),
    ],
)
def test_inference_failure_names_the_option_that_resolves_it(read_column, cells, options, values):
    [flag] = options
    with pytest.raises(InputError, match=f"'x'.*--{flag.replace('_', '-')}"):
        read_column(cells)
    assert read_column(cells, **options) == values


def test_one_column_determines_the_convention_of_another(write_file):
    source = sqltree.read(write_file("a;b;c;d\n1.234;2,5;03/04/2020;12/31/2020\n"))
    assert fetch_rows(source) == [(1234, 2.5, date(2020, 3, 4), date(2020, 12, 31))]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_three_decimals_are_decimals_unless_the_file_has_semicolons(read_column, separator):
    assert read_column(["1.234", "5.678"], separator) == [1.234, 5.678]


@pytest.mark.parametrize(
    ("early", "late", "first", "last"),
    [
        ("5", "2.7", 5, 2.7),
        ("5", "007", "5", "007"),
        ("5", " NA ", 5, None),
        ("", "4", None, 4),
        ("01/02/2024", "13/02/2024", date(2024, 2, 1), date(2024, 2, 13)),
        ("1.234", "2,5", 1234, 2.5),
    ],
)
def test_type_covers_cells_beyond_the_sample(read_column, early, late, first, last):
    assert read_column([early] * 30_000 + [late], "\t") == [first] * 30_000 + [last]


def test_column_with_inference_failure_can_be_excluded(write_file):
    lines = "".join(f"{i if i < 1999 else 'about 5'},{i},{i > 900}\n" for i in range(2000))
    source = sqltree.read(write_file("note,x,y\n" + lines))
    with pytest.raises(InputError, match=r"'note'.*'about 5'"):
        sqltree.SLIQClassifier().fit(source, "y")
    assert len(sqltree.SLIQClassifier().fit(source, "y", exclude="note").tree_.leaves) == 2


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("Source: our books\n", "Row 5 .* has 1 cells.*--skip-footer"),
        ("x,1,2,3,2024-01-01,no,extra\n", "Row 5 .* has 7 cells"),
        ("Total,,1234.25,12003,,\n", "totals.*--skip-footer"),
    ],
)
def test_footer_row_is_rejected_until_skipped(write_file, ending, message):
    path = write_file(CLEAN + ending)
    with pytest.raises(InputError, match=message):
        sqltree.read(path)
    assert fetch_rows(sqltree.read(path, skip_footer=1)) == ROWS


def test_unclosed_quote_is_rejected(write_file):
    with pytest.raises(InputError, match=r"line 3.*never closed"):
        sqltree.read(write_file('a,b\n1,x\n2,"y\n3,z\n'))


def test_column_names_are_unique_and_header_options_apply(write_file):
    assert get_names(sqltree.read(write_file(",x\n0,5\n1,6\n"))) == ["column1", "x"]
    assert get_names(sqltree.read(write_file("a,A,a_2,it's\n1,2,3,4\n"))) == [
        "a",
        "A_3",
        "a_2",
        "it's",
    ]
    assert fetch_rows(sqltree.read(write_file("1,2\n3,4\n"), header=False)) == [(1, 2), (3, 4)]
    assert fetch_rows(sqltree.read(write_file("by,me\na,b\n3,4\n"), skip=1)) == [(3, 4)]
    assert fetch_rows(sqltree.read(write_file("x\n1,5\n2,5\n"))) == [(1.5,), (2.5,)]


def test_json_lines(write_file):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    lines = "\n".join(json.dumps(each, default=str, ensure_ascii=False) for each in records)
    assert fetch_rows(sqltree.read(write_file(lines, "a.jsonl"))) == ROWS
    assert (
        fetch_rows(sqltree.read(write_file(lines.encode("utf-16"), "a.json"), encoding="utf-16"))
        == ROWS
    )
    late = '{"a": 1}\n' * 30_000 + '{"a": 2.5, "tags": [1], "more": {"b": 1}, "c": true}\n'
    source = sqltree.read(write_file(gzip.compress(late.encode()), "b.ndjson.gz"))
    assert [each.kind for each in source.columns] == ["float64", *["unsupported"] * 2, "boolean"]
    with pytest.raises(InputError, match="JSON object for each row"):
        sqltree.read(write_file("[1, 2]", "c.json"))


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    book.active.append(["Read me first"])
    sales = book.create_sheet("Sales")
    for row in [["Sales"], [], *([None, *row] for row in [HEADER, *ROWS])]:
        sales.append(row)
    book.save(path)
    source = sqltree.read(path)
    assert (get_names(source), fetch_rows(source)) == (HEADER, ROWS)

    other = book.create_sheet("Other")
    other.append(["number", "text"])
    other.append([1.234, "2,5"])
    book.save(path)
    with pytest.raises(InputError, match=r"'Sales', 'Other'.*--sheet"):
        sqltree.read(path)
    assert fetch_rows(sqltree.read(path, sheet="Other")) == [(1.234, 2.5)]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_partitioned_directories_and_patterns(tmp_path, kind):
    directory = tmp_path / "sales"
    query = "SELECT i AS x, 2023 + i // 2 AS year FROM range(4) AS r(i)"
    duckdb.connect().execute(f"COPY ({query}) TO '{directory}' (FORMAT {kind}, PARTITION_BY year)")
    (directory / "_SUCCESS").touch()
    expected = [(0, 2023), (1, 2023), (2, 2024), (3, 2024)]
    assert fetch_rows(sqltree.read(directory)) == expected
    assert fetch_rows(sqltree.read(directory / "*" / f"*.{kind}")) == expected


def test_files_are_combined_by_name_and_brackets_are_literal(write_file):
    write_file("a,b\n1,2\n", "g1.csv")
    path = write_file("B;c;a\n4;5;3\n", "g[1].csv")
    assert fetch_rows(sqltree.read(path)) == [(4, 5, 3)]
    assert fetch_rows(sqltree.read(path.parent / "g*.csv")) == [(1, 2, None), (3, 4, 5)]


def test_a_large_file_keeps_its_order_and_is_read_once(write_file):
    path = write_file("i,pad\n" + "".join(f"{i},{'x' * 60}\n" for i in range(200_000)))
    statements = []
    source = sqltree.read(path, threads=2, trace=statements.append)
    assert [i for i, _ in fetch_rows(source)] == list(range(200_000))
    assert sum(path.name in each and "LIMIT" not in each for each in statements) == 1


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", " \n", {}, "is empty"),
        ("a.xlsx", "a,b", {}, "not a workbook"),
        ("a.parquet", "a,b", {}, "a.parquet"),
        ("a.db", "SQLite format 3\0", {}, "SQLite"),
        ("a.arff", "% iris\n@relation r\n@attribute a real\n@data\n1,2\n", {}, "an ARFF file"),
        ("a.csv", CLEAN, {"sheet": "x"}, "`sheet` does not apply"),
        ("a.csv", CLEAN, {"encoding": "latin-99"}, "encoding must be"),
        ("a.csv", CLEAN, {"types": {"twon": "text"}}, "Did you mean 'town'"),
        ("a.csv", CLEAN, {"types": {"town": "number"}}, "must hold numbers"),
        ("a.csv", CLEAN, {"date_format": "%Q"}, "%Q"),
        ("a.csv", CLEAN, {"memory_limit": "much"}, "(?i)memory"),
    ],
)
def test_invalid_input_is_rejected(write_file, name, content, options, message):
    with pytest.raises(sqltree.SqlTreeError, match=message):
        sqltree.read(write_file(content, name), **options)


def test_server_url_is_rejected_without_its_password():
    with pytest.raises(InputError, match="connect") as raised:
        sqltree.read("postgresql://me:secret@/loans")
    assert "secret" not in str(raised.value)


def test_temporary_copies_are_private_and_deleted_with_the_source(write_file, tmp_path):
    spill = tmp_path / "spill"
    source = sqltree.read(write_file(LAYOUTS["title"]), temp_directory=spill)
    [directory] = spill.iterdir()
    [copy] = directory.iterdir()
    assert not (directory.stat().st_mode | copy.stat().st_mode) & 0o077
    connection = source.engine.connection
    gc.disable()
    try:
        del source
        assert not list(spill.iterdir())
    finally:
        gc.enable()
    with pytest.raises(duckdb.ConnectionException):
        connection.execute("SELECT 1")


def test_extension_autoinstall_is_disabled():
    connection = (source := sqltree.read(PENGUINS)).engine.connection
    setting = "SELECT current_setting('autoinstall_known_extensions')"
    assert source.columns and connection.execute(setting).fetchall() == [(False,)]


def test_a_fit_on_a_csv_file_loads_no_heavy_library(tmp_path):
    script = """import sys, sqltree
sqltree.SLIQClassifier().fit(sqltree.read(sys.argv[1]), "species")
assert not {"pandas", "numpy", "pyarrow", "python_calamine"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script, shutil.copy(PENGUINS, tmp_path)], check=True)
