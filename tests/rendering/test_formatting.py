import sys

import pytest
from sample_trees import build_regression_stump

from sqltree.model.schema import Column, DataType
from sqltree.rendering.formatting import (
    format_amount,
    format_number,
    format_percent,
    format_value,
    wrap_text,
)
from sqltree.rendering.phrases import format_target_value
from sqltree.rendering.terminal import render_table


@pytest.mark.parametrize(
    ("data_type", "text", "expected"),
    [
        (DataType.FLOAT64, "0.30000000000000004", "0.30000000000000004"),
        (DataType.FLOAT64, "200.0", "200"),
        (DataType.INTEGER, "9007199254740993", "9007199254740993"),
        (DataType.TIMESTAMP, "2024-01-31 00:00:00.000001", "2024-01-31 00:00:00.000001"),
        (DataType.TEXT, "1.0", "1.0"),
        (DataType.TEXT, "", '""'),
        (DataType.TEXT, "a ", '"a "'),
        (DataType.TEXT, "missing", '"missing"'),
        (DataType.TEXT, "Paris, TX", '"Paris, TX"'),
        (DataType.TEXT, "a\n\x1b[2J\u202e", r'"a\n\x1b[2J\u202e"'),
    ],
)
def test_values_are_exact_and_unambiguous(data_type, text, expected):
    assert format_value(text, Column("x", data_type)) == expected


def test_rounding_never_displays_a_false_zero_or_one():
    assert list(map(format_percent, (0, 1e-5, 0.99999, 1))) == ["0%", "<0.1%", ">99.9%", "100%"]
    assert list(map(format_amount, (1200.0, 1200.26, 0.004))) == ["1,200", "1,200.3", "0.004"]
    assert format_number(1e9 + 0.25, spread=1) == "1,000,000,000.25"
    assert format_target_value(build_regression_stump(), 0.0042) == "0.0042"


def test_wrap_text_preserves_every_character():
    text = "最近十二个月平均每月税后可支配收入 a_very_long_snake_case_name <= 5005 or missing"
    lines = wrap_text(text, 12, 100)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert lines[-1] == "or missing"


def test_table_escapes_and_aligns_cells():
    rows = [["[bold]x\x1b", 1], [["年龄", "b"], 22222]]
    assert render_table(["name", "n"], rows).splitlines() == [
        "name             n",
        "[bold]x\\x1b      1",
        "年龄         22222",
        "b",
    ]


def test_table_wraps_one_column_to_the_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = render_table(["rule", "n"], [["word " * 30, 7]], wrap=0).splitlines()
    assert max(map(len, lines)) == 50
    assert "".join(lines).count("word") == 30
    assert lines[2].startswith("      word")
