"""Detection of headers, dialects, footers, missing-value markers and case variants."""

import ast
import re
import time

import pytest
from sqlglot import exp

import sqltree
from sqltree.errors import InputError, LimitError
from sqltree.queries.expressions import build_select


@pytest.fixture
def read_text(tmp_path):
    def read(text, **options):
        path = tmp_path / f"data{len(list(tmp_path.iterdir()))}.csv"
        path.write_text(text)
        return sqltree.read(path, **options)

    return read


def fetch_rows(source):
    return source.engine.run(build_select([exp.Star()], source.rows))


def format_column(cells):
    return "id,x\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells))


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,a\n4.9,3.0,b\n",
        "1,2\n3,4\n",
        "39, State-gov, ?\n50, Private, 12\n38, Private, 7\n",
        "p,x,s\ne,x,s\ne,b,s\np,x,y\n",
        "Ann,1990\nBob,1985\nEve,2001\n",
        "2024-01-01,a\n2024-01-02,b\n",
        "5.1 3.5 a\n4.9 3.0 b\n",
    ],
)
def test_first_row_of_data_is_not_a_header(read_text, text):
    source = read_text(text)
    assert source.columns[0].name == "column1"
    assert len(fetch_rows(source)) == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "country,2020,2021\nPeru,5,6\nChad,7000,8\n",
        "0,1,2\n1.5,2.5,a\n2.5,3.5,a\n",
        "sku,2024-01-31\na,5\nb,6\n",
        "color,size\nred,size\nblue,big\n",
        "a,b\n",
        "a,b\n?,NA\n",
    ],
)
def test_header_is_not_taken_for_data(read_text, text):
    assert [column.name for column in read_text(text).columns] == text.split()[0].split(",")


@pytest.mark.parametrize(
    "text",
    ["0,1\n1,1\n0,1\n1,0\n", "name,2020\na,5\nb,7\n", "3.5,9.1,class\n" + "0.2,0.4,a\n" * 9],
)
def test_ambiguous_first_row_requires_the_header_option(read_text, text):
    with pytest.raises(InputError, match=r"header or data.*--header.*--no-header"):
        read_text(text)
    assert len(fetch_rows(read_text(text, header=True))) == text.count("\n") - 1
    assert len(fetch_rows(read_text(text, header=False))) == text.count("\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b\n1 x\n2 y\n", [(1, "x"), (2, "y")]),
        ("  a    b\n  1    x  \n 22    y\n", [(1, "x"), (22, "y")]),
        ('"a" "b"\n"r1" 1 "x y"\n"r2" 2 "z"\n', [("r1", 1, "x y"), ("r2", 2, "z")]),
        ("city\nNew York\nSan Jose\n", [("New York",), ("San Jose",)]),
        ("a,b\n1,'x, y'\n2,'z'\n", [(1, "x, y"), (2, "z")]),
        ("a,b\n1,'tis\n2,z\n3,dogs'\n", [(1, "'tis"), (2, "z"), (3, "dogs'")]),
        ("a,b\n1,'90s\n2,z\n", [(1, "'90s"), (2, "z")]),
        ('a,b\n1,"C:\\data\\"\n2,"z"\n', [(1, "C:\\data\\"), (2, "z")]),
    ],
)
def test_spaces_and_quotes_are_detected(read_text, text, expected):
    assert fetch_rows(read_text(text)) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"no"', "NA", '"yes"'], ["no", None, "yes"]),
        (["Private", " ?", "#N/A"], ["Private", None, None]),
        (["YES", "NA", "NO"], ["YES", None, "NO"]),
        (["US", "NA", "DE", "?"], ["US", "NA", "DE", None]),
        (["EMEA", "NA", "APAC"], ["EMEA", "NA", "APAC"]),
        (["None", "-", "+", "Na"], ["None", "-", "+", "Na"]),
        (["Yes", "yes", "No", "Yes"], ["Yes", "Yes", "No", "Yes"]),
        (["high", "high.", "\uff48igh", "high\0", "high"], ["high"] * 5),
        (["a", "A", "aa", "Aa"], ["a", "A", "aa", "Aa"]),
        (["xY", "Xy", *(f"id{n}" for n in range(20))], None),
        ([*(f"id{n}" for n in range(2000)), "NA"], [*(f"id{n}" for n in range(2000)), None]),
        (["0", *(f"{n:05}" for n in range(1, 40))], list(range(40))),
        ([f"{n:05}" for n in range(40)], None),
    ],
)
def test_text_is_normalized(read_text, cells, expected):
    assert [x for _, x in fetch_rows(read_text(format_column(cells)))] == (expected or cells)


def test_fit_reports_merged_labels_and_keep_text_separates_them(read_text):
    text = format_column(["Yes", "Yes", "yes", "No", "No", "NA"])
    with pytest.warns(sqltree.SqlTreeWarning, match=r"'yes' into 'Yes'.*--keep-text"):
        merged = sqltree.SLIQClassifier(pruning=None).fit(read_text(text), "x")
    assert list(merged.classes_) == ["No", "Yes"]
    assert merged.score(read_text("id,x\n0,yes\n1,yes\n4,no\n")) == 1
    separate = sqltree.SLIQClassifier(pruning=None).fit(read_text(text, keep_text=True), "x")
    assert list(separate.classes_) == ["NA", "No", "Yes", "yes"]
    assert separate.score(read_text(text)) == 1


def test_fit_reports_leading_zeros_of_varying_length(read_text):
    source = read_text(format_column([f"0{n}" for n in range(1, 30)] * 3))
    with pytest.warns(sqltree.SqlTreeWarning, match=r"'x' has leading zeros.*x=number"):
        sqltree.SLIQRegressor().fit(source, "id")


@pytest.mark.parametrize("categories", [("NA", "word"), ("Ab", "ab")])
def test_scoring_keeps_text_that_the_model_distinguishes(read_text, categories):
    model = sqltree.SLIQClassifier(pruning=None).fit({"x": [*categories, None]}, [0, 1, 2])
    assert list(model.predict(read_text(format_column([*categories, ""])))) == [0, 1, 2]


def test_model_applies_its_reading_options(read_text, tmp_path):
    text = "x,y\n" + "1,low\n9,high\n-999,high\n" * 5
    fitted = sqltree.SLIQClassifier(pruning=None).fit(read_text(text, missing="-999"), "y")
    fitted.save(tmp_path / "model.json")
    model = sqltree.load(tmp_path / "model.json")
    assert list(model.predict(read_text("x\n-999\n1\n"))) == ["high", "low"]
    assert list(model.predict(read_text("x\n-999\n1\n", missing="1"))) == ["high", "high"]


def test_given_option_overrides_the_recorded_one(read_text):
    training = read_text("x;y\n1,5;low\n900,5;high\n", decimal=",")
    model = sqltree.SLIQClassifier(pruning=None).fit(training, "y")
    assert list(model.predict(read_text("x;z\n1.234;a\n"))) == ["high"]
    assert list(model.predict(read_text("x;z\n1.234;a\n", decimal="."))) == ["low"]


@pytest.mark.parametrize(
    "footer",
    [
        "Source: our books\nPrinted today\n",
        "Total,4950\n\nSource: our books\n",
        "Total,4950\nSource: our books,\n",
        "late,n.d.\nlater,unknown\n",
    ],
)
def test_every_suggested_option_works(read_text, footer):
    text = "name,x\n" + "".join(f"n{n},{n}\n" for n in range(100)) + footer
    with pytest.raises(InputError) as raised:
        fetch_rows(read_text(text))
    suggestions = re.findall(r"(\w+)=(\d+|\[.*?\]|\{.*?\}) \(--", str(raised.value))
    assert suggestions
    for name, value in suggestions:
        rows = fetch_rows(read_text(text, **{name: ast.literal_eval(value)}))
        assert len(rows) == (100 if name == "skip_footer" else 102)


def test_malformed_row_inside_the_table_suggests_no_footer(read_text):
    with pytest.raises(InputError, match=r"Row 3 .* Correct that row\.$"):
        read_text("a,b\n1,2\n3\n4,5\n")


def test_too_many_columns_are_rejected_before_parsing(read_text):
    lines = [[f"c{n}" for n in range(6000)], *[map(str, range(6000)) for _ in range(6)]]
    text = "\n".join(map(",".join, lines))
    start = time.process_time()
    with pytest.raises(LimitError, match=r"6,000 columns.*5,000"):
        read_text(text)
    assert time.process_time() - start < 2
