"""The command-line arguments that select the input rows."""

from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner

import sqltree
from sqltree.cli import main

PENGUINS = Path(__file__).parents[2] / "fixtures" / "penguins.csv"


def run_fit(*arguments):
    return CliRunner().invoke(main, ["fit", *map(str, arguments), "-t", "species", "--max-depth=2"])


@pytest.fixture(scope="module")
def tree():
    return run_fit(PENGUINS).stdout


def test_file_options_reach_the_reader(tmp_path, tree):
    text = PENGUINS.read_text().replace(",,,,,,", ",lost,,,,,").replace(",", "\t").replace(".", ",")
    path = tmp_path / "export.txt"
    path.write_text(f"Penguins\n{text}The end\n", encoding="utf-16")
    options = "--encoding utf-16 --delimiter tab --decimal , --skip 1 --skip-footer 1"
    more = "--missing lost --types sex=text --memory-limit 200MB --threads 1"
    assert "Gentoo" in tree
    assert run_fit(path, *options.split(), *more.split()).stdout == tree


def test_a_database_gives_its_only_table_or_lists_them(tmp_path, tree):
    path = tmp_path / "zoo.db"
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE birds AS FROM '{PENGUINS}'")
    assert run_fit(path).stdout == tree
    with duckdb.connect(path) as connection:
        connection.execute("CREATE VIEW few AS FROM birds LIMIT 9")
    result = run_fit(path)
    assert result.exit_code == 1
    assert "birds, few" in result.stderr
    assert "applies to files" in run_fit(path, "birds", "--sheet", "x").stderr


def test_usage_errors():
    assert "takes no TABLE" in run_fit(PENGUINS, "birds").stderr
    result = run_fit("postgresql://me:secret@/zoo")
    assert result.exit_code == 2
    assert "secret" not in result.output


def test_header_flags_override_detection(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("7,8\n1,2\n3,4\n")
    assert "column2" in CliRunner().invoke(main, ["describe", str(path)]).stdout
    assert "column2" not in CliRunner().invoke(main, ["describe", str(path), "--header"]).stdout


def test_commands_reuse_the_reading_options_of_the_fit(tmp_path):
    data, model = tmp_path / "data.csv", str(tmp_path / "model.json")
    rows = "1,p,low\n2,p,low\n8,p,high\n9,p,high\n-999,p,high\n" * 20
    data.write_text(f"x,note,species\n{rows}")
    assert run_fit(data, "--missing", "-999", "--types", "note=text", "-o", model).exit_code == 0
    data.write_text("x\n-999\n1\n")

    def predict(*options):
        output = tmp_path / f"scored{len(options)}.parquet"
        arguments = ["predict", model, str(data), "-o", str(output), *options]
        result = CliRunner().invoke(main, arguments)
        return list(sqltree.read(output).df()["prediction"]), result.stderr

    predictions, messages = predict()
    assert predictions == ["high", "low"]
    assert "--missing '-999'" in messages
    assert predict("--missing", "1")[0] == ["high", "high"]
