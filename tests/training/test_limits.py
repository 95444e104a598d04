"""Just past each stated limit comes a clear refusal, before the long work starts."""

from pathlib import Path

import pytest
from tables import table

import sqltree
from sqltree import limits
from sqltree.errors import InputError, LimitError


def fit_query(query, **options):
    return sqltree.SLIQClassifier().fit(table(query), "y", **options)


def test_features():
    columns = ", ".join(f"1 AS x{index}" for index in range(limits.MAX_FEATURES + 1))
    statements = []
    with pytest.raises(LimitError, match=r"5,001 features.*5,000"):
        fit_query(f"SELECT {columns}, 1 AS y", trace=statements.append)
    assert not statements


def test_classes():
    with pytest.raises(LimitError, match="1,000 classes"):
        fit_query(
            f"SELECT i % 9 AS x, i // 5 AS y FROM range({5 * limits.MAX_CLASSES + 1}) AS r(i)"
        )


def test_category_values():
    rows = limits.MAX_CATEGORIES + 1
    with pytest.raises(LimitError, match=r"'x'.*1,000,000"):
        fit_query(f"SELECT i AS x, i % 2 AS y FROM range({rows}) AS r(i)", categorical="x")


@pytest.mark.parametrize(
    "parameter", [{"max_depth": limits.MAX_DEPTH + 1}, {"max_bins": limits.MAX_BINS + 1}]
)
def test_parameters(parameter):
    [(name, value)] = parameter.items()
    with pytest.raises(InputError, match=f"{name} must be .* to {value - 1:,}"):
        sqltree.SLIQClassifier(**parameter).fit(table("SELECT 1 AS x, 1 AS y"), "y")


def test_model_file_size(tmp_path):
    path = tmp_path / "model.json"
    with path.open("wb") as sparse:
        sparse.truncate(limits.MAX_MODEL_BYTES + 1)
    with pytest.raises(LimitError, match="512 MiB"):
        sqltree.load(path)


@pytest.mark.parametrize("before", [0, 5000])
def test_row_length(tmp_path, before):
    path = tmp_path / "long.csv"
    path.write_text("a,b\n" + "1,x\n" * before + f"2,{'x' * (limits.MAX_LINE_BYTES + 9)}\n3,y\n")
    with pytest.raises(LimitError, match="limit of 2 MiB"):
        sqltree.read(path)


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert (f"{value // 2**20} MiB" if "BYTES" in name else f"| {value:,} |") in page
