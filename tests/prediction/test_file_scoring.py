"""A scored file is read with the model's types and reading options, not with inferred ones."""

import pytest
from tables import pairs

import sqltree
from sqltree.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sqltree.SqlTreeWarning")


def predict_file(tmp_path, model, cells):
    path = tmp_path / "new.csv"
    path.write_text("id;X\n" + "".join(f"{index};{cell}\n" for index, cell in enumerate(cells)))
    return list(model.predict(sqltree.read(path)))


def fit_stump(type_name, values):
    """Fit class `a` to the first value and class `b` to the second, which is more frequent."""
    source = pairs(type_name, [values[0], values[1], values[1]], "abb")
    return sqltree.SLIQClassifier(pruning=None).fit(source, "y")


@pytest.mark.parametrize(
    ("type_name", "values", "cells", "expected"),
    [
        ("TEXT", ["1.50", "x"], ["1.50", "1.51"], "ab"),
        ("TEXT", ["True", "x"], ["True", "False"], "ab"),
        ("TEXT", ["98765", "01234"], ["98765"], "a"),
        ("TEXT", ["00034", "98765"], ["34", "00034", "340"], "aab"),
        ("TEXT", ["007", "7"], ["007", "7"], "ab"),
        ("INT", ["7", "80"], ["007", "080", "2.5"], "aba"),
        ("INT", ["7", "80"], ["", "NA"], "bb"),
        ("FLOAT", ["0.7", "0.8"], ["0.7", "0.8"], "ab"),
        ("BOOLEAN", ["true", "false"], ["yes", "no", "1"], "aba"),
        ("DATE", ["2024-01-31", "2024-03-01"], ["31/01/2024", "01/03/2024"], "ab"),
        ("DATE", ["2024-01-31", "2024-03-01"], [""], "b"),
        ("INTERVAL", ["1 day", "3 days"], ["24 hours", "3 days"], "ab"),
    ],
)
def test_cells_take_the_models_type(tmp_path, type_name, values, cells, expected):
    assert predict_file(tmp_path, fit_stump(type_name, values), cells) == list(expected)


@pytest.mark.parametrize(
    ("type_name", "values", "cell"),
    [("INT", ["7", "80"], "many"), ("DATE", ["2024-01-31", "2024-03-01"], "45352")],
)
def test_a_cell_that_cannot_be_converted_is_named(tmp_path, type_name, values, cell):
    with pytest.raises(InputError, match=f"'X'.*must hold.*'{cell}'"):
        predict_file(tmp_path, fit_stump(type_name, values), [cell])


def test_an_unused_column_of_ambiguous_type_passes_through(tmp_path):
    path = tmp_path / "new.csv"
    path.write_text("x,day\n7,03/04/2020\n")
    rows = fit_stump("INT", ["7", "80"]).scored(sqltree.read(path)).df()
    assert rows[["day", "prediction"]].to_numpy().tolist() == [["03/04/2020", "a"]]


def test_unused_columns_are_written_as_they_were_read(tmp_path):
    lines = [
        "sku,phone,version,rate,day,note,flag,count,x",
        "12E3,+442079460000,1.10,7%,31/01/2024, a ,True,1,7",
        "12000,+15551234567,1.1,NA,01/02/2024,b,False,,80",
    ]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    model, source = fit_stump("INT", ["7", "80"]), sqltree.read(tmp_path / "new.csv")
    result = model.scored(source)
    result.to_file(tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.split(",")[:9] for line in written] == [line.split(",") for line in lines]
    assert result.column("count").kind.is_number
    assert list(model.scored(source, keep="sku").df()["sku"]) == ["12E3", "12000"]


def test_a_weight_is_still_read_as_a_number(tmp_path):
    (tmp_path / "new.csv").write_text("x,y,w\n7,a,75%\n7,b,25%\n")
    model, source = fit_stump("INT", ["7", "80"]), sqltree.read(tmp_path / "new.csv")
    model.scored(source)
    assert model.score(source, sample_weight="w") == 0.75


def test_a_model_of_padded_categories_reads_cells_untrimmed(tmp_path):
    model = fit_stump("TEXT", ["Basic ", "Basic"])
    assert predict_file(tmp_path, model, ["Basic ", "Basic"]) == ["a", "b"]


def test_columns_that_are_not_output_cost_no_second_read(tmp_path):
    path, statements = tmp_path / "rows.csv", []
    path.write_text("x,price,y\n" + "1,1.50,a\n2,2.50,b\n" * 5)
    source = sqltree.read(path, trace=statements.append)
    model = sqltree.SLIQClassifier(pruning=None).fit(source, "y", features="x")
    statements.clear()
    assert list(model.predict(source)) == list("ab" * 5)
    assert list(model.scored(source, keep="x").df()["prediction"]) == list("ab" * 5)
    assert not any(path.name in each for each in statements)
    assert list(model.scored(source, keep="price").df()["price"][:2]) == ["1.50", "2.50"]


def test_a_two_digit_year_that_may_be_of_either_century_is_refused(tmp_path):
    model = fit_stump("DATE", ["1990-01-31", "2004-03-01"])
    assert predict_file(tmp_path, model, ["23/09/75", "23/09/04", "23/09/2055"]) == list("abb")
    with pytest.raises(InputError, match="'23/09/55', whose century is unclear"):
        predict_file(tmp_path, model, ["23/09/04"] * 2000 + ["23/09/55"])
    with pytest.raises(InputError, match="century is unclear"):
        sqltree.SLIQRegressor().fit(sqltree.read(tmp_path / "new.csv"), "id")
    formatted = sqltree.read(tmp_path / "new.csv", date_format="%d/%m/%y")
    assert formatted.df()["X"].max().year == 2055


def test_the_reading_options_of_the_fit_apply(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n" + "1,a\n9,b\n-999,b\n" * 5)
    model = sqltree.SLIQClassifier(pruning=None).fit(sqltree.read(path, missing=["-999"]), "y")
    assert predict_file(tmp_path, model, ["1", "9", "-999"]) == list("abb")
