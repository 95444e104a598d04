"""In-memory input, from each library in unusual dtypes, and with declared categories."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import sqltree

COLUMNS = {"n": [1.0, float("nan"), None, 9.0, 2.0, 8.0], "word": list("ppqqqp")}
LABELS = list("abbaac")


def fit_classifier(x, y, **options):
    return sqltree.SLIQClassifier(pruning=None).fit(x, y, **options)


@pytest.fixture(scope="module")
def model():
    return fit_classifier(pd.DataFrame(COLUMNS), LABELS)


@pytest.mark.parametrize(
    "create_frame",
    [
        lambda: COLUMNS,
        lambda: pl.DataFrame(COLUMNS),
        lambda: pl.LazyFrame(COLUMNS),
        lambda: pa.table(COLUMNS),
        lambda: pa.record_batch(COLUMNS),
        lambda: pa.table(COLUMNS).to_reader(),
        lambda: pd.DataFrame(COLUMNS).to_dict("records"),
        lambda: pd.DataFrame(COLUMNS, index=[5, 5, 3, 2, 1, 0]).convert_dtypes(),
        lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    ],
)
def test_every_library_gives_the_same_predictions(model, create_frame):
    assert list(model.predict(create_frame())) == LABELS
    assert model.score(create_frame(), LABELS) == 1


def test_arrays_and_lists_are_read_by_position(model):
    rows = [list(row) for row in zip(*COLUMNS.values(), strict=True)]
    for unnamed in (rows, np.array(rows, dtype=object), pd.DataFrame(rows)):
        assert list(model.predict(unnamed)) == LABELS
    with pytest.raises(ValueError, match=r"X has 3 features.*expecting 2"):
        model.predict(np.zeros((2, 3)))


def test_a_model_of_some_of_an_arrays_columns_scores_the_whole_array():
    x = np.array([[5, 1], [5, 2], [6, 1]])
    assert list(fit_classifier(x, list("aba"), exclude="x0").predict(x)) == list("aba")


@pytest.mark.parametrize(
    "y",
    [
        [True, False],
        np.array([[7], [2**60]]),
        np.array(["a", "b"]),
        pd.Series(["b", "a"], index=[9, 0], dtype="category"),
        pd.Series([3, 4], dtype="Int64", name="x0"),
        pl.Series([1.0, 2.0]),
        pa.chunked_array([["a"], ["b"]]),
        [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)],
        [Decimal(1), Decimal(2)],
        np.array(["2024-01-01", "2024-01-02"], dtype="datetime64[ns]"),
    ],
    ids=lambda y: type(y).__name__,
)
def test_labels_keep_their_type(y):
    predictions, expected = fit_classifier([[1], [2]], y).predict([[1], [2]]), np.ravel(y)
    assert list(predictions) == list(expected)
    assert predictions.dtype.kind == expected.dtype.kind.replace("U", "O")


@pytest.mark.parametrize(
    "values",
    [
        pd.period_range("2024-01", periods=4, freq="M"),
        pd.cut([1, 1, 9, 9], 2),
        pd.arrays.IntervalArray.from_tuples([(0, 1), (0, 1), (1, 2), (1, 2)]),
        pd.arrays.SparseArray([0, 0, 1.5, np.nan]),
        pd.Categorical([1, 1, 2, None]),
        np.array([1, 2, 3, 4], dtype="float16"),
        np.array([1, 2, 3, 4], dtype=">i4"),
        np.array([1, 1, "x", "x"], dtype=object),
        np.array([1, 1, 1.25, pd.NA], dtype=object),
        np.arange(8.0)[::-2],
    ],
    ids=lambda values: str(values.dtype),
)
def test_unusual_dtypes_are_usable(values):
    frame = pd.DataFrame({("a", 0): values}, copy=False)
    assert list(fit_classifier(frame, list("aabb")).predict(frame)) == list("aabb")


def test_row_order_holds_for_frames_and_files(model, tmp_path):
    indexes = np.random.default_rng(0).integers(6, size=300_000)
    frame, expected = pd.DataFrame(COLUMNS).iloc[indexes], np.array(LABELS)[indexes]
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
    assert (model.predict(frame) == expected).all()
    assert (model.predict(sqltree.read(tmp_path / "rows.parquet")) == expected).all()
    assert model.score(frame, pd.Series(expected)) == 1


@pytest.mark.parametrize("library", [pd, pl])
def test_a_target_taken_from_the_frame_is_not_also_a_feature(library):
    frame = library.DataFrame(COLUMNS | {"label": LABELS})
    assert fit_classifier(frame, frame["label"]).tree_.metadata.inputs == ("n", "word")


def test_no_rows_give_no_predictions(model):
    assert model.predict_proba(pd.DataFrame(COLUMNS).iloc[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (scipy.sparse.csr_array((2, 10**6)), [0, 1], "limit is 5,000"),
        ([1, 2], [0, 1], "Reshape"),
        ([[1], [2, 3]], [0, 1], "rows of one length"),
        ([[1], [2]], [0, 1, 1], "has 3 values, and the table has 2 rows"),
        ([[1], [2]], [[0, 1], [1, 0]], "must be one column"),
        (pd.DataFrame([[1, 2]], columns=["a", "A"]), [0], "More than one column"),
        ("loans.csv", "y", "use sqltree.read"),
    ],
)
def test_bad_input_names_its_cause(x, y, cause):
    with pytest.raises(sqltree.SqlTreeError, match=cause):
        fit_classifier(x, y)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_read_copies_a_frame_that_can_be_split(create_frame):
    columns = {"x": list(range(200)), "y": ["low"] * 100 + ["high"] * 100}
    training, held_out = sqltree.read(create_frame(columns)).holdout(0.25)
    assert sorted([*training.df()["x"], *held_out.df()["x"]]) == columns["x"]
    assert sqltree.SLIQClassifier().fit(training, "y").score(held_out) > 0.9


def test_file_options_are_rejected_for_a_frame():
    with pytest.raises(sqltree.SqlTreeError, match=r"delimiter.*data frame"):
        sqltree.read(pd.DataFrame(COLUMNS), delimiter=";")


def test_database_instead_of_table_is_rejected():
    database = sqltree.connect(":memory:", read_only=False)
    with database, pytest.raises(sqltree.SqlTreeError, match=r"\.table\("):
        fit_classifier(database, "y")


def test_polars_does_not_require_pyarrow():
    script = """import sys
sys.modules["pyarrow"] = None
import polars as pl, sqltree
frame = pl.DataFrame({"x": [1, 2, 3, 4], "word": list("pqpq")})
model = sqltree.SLIQClassifier(pruning=None).fit(frame, pl.Series(list("aabb")))
assert list(model.predict(frame)) == list(model.predict(sqltree.read(frame))) == list("aabb")"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_sparse_one_hot_output_is_accepted():
    x, y = [["r"], ["g"], ["b"]] * 4, [1, 0, 0] * 4
    pipeline = make_pipeline(OneHotEncoder(), sqltree.SLIQClassifier(pruning=None)).fit(x, y)
    assert list(pipeline.predict(x)) == y


@pytest.mark.parametrize("key", [2, [2]])
def test_target_with_an_integer_name_is_not_a_feature(key):
    frame = pd.DataFrame([[1, 5, 0], [2, 5, 1], [3, 6, 0]])
    assert list(fit_classifier(frame, frame[key]).feature_names_in_) == ["0", "1"]


@pytest.mark.parametrize("role", ["y", "sample_weight"])
def test_permuted_index_is_rejected(role):
    frame, values = pd.DataFrame({"x": [1, 2, 3]}), pd.Series([1, 2, 2])
    with pytest.raises(sqltree.SqlTreeError, match="index"):
        fit_classifier(frame, **{"y": values} | {role: values[::-1]})


@pytest.mark.parametrize("wrap", [lambda frame: frame, pa.table, sqltree.read])
def test_unordered_integer_category_gets_a_subset_split(wrap):
    codes = np.arange(200) % 20
    frame = pd.DataFrame({"code": pd.Categorical(codes), "y": codes % 2})
    model = fit_classifier(wrap(frame), "y")
    assert model.get_n_leaves() == 2
    assert list(model.predict(wrap(frame))) == list(frame["y"])


SIZES = ["xs", "s", "m", "l", "xl"]


@pytest.mark.parametrize(
    "create_frame",
    [
        lambda sizes: pd.DataFrame({"size": pd.Categorical(sizes, SIZES, ordered=True)}),
        lambda sizes: pa.table({"size": pd.Categorical(sizes, SIZES, ordered=True)}),
        lambda sizes: pl.DataFrame({"size": pl.Series(sizes, dtype=pl.Enum(SIZES))}),
    ],
)
def test_ordered_category_extends_to_levels_absent_from_training(create_frame, tmp_path):
    training = create_frame(["xs", "xs", "s", "s", "m", "l"])
    fit_classifier(training, ["no"] * 4 + ["yes"] * 2).save(tmp_path / "model.json")
    model, expected = sqltree.load(tmp_path / "model.json"), ["no", "no", "yes", "yes", "yes"]
    (tmp_path / "sizes.csv").write_text("\n".join(["size", *SIZES]))
    for data in (create_frame(SIZES), {"size": SIZES}, sqltree.read(tmp_path / "sizes.csv")):
        assert list(model.predict(data)) == expected


def test_ordered_category_as_target_keeps_its_labels():
    frame = pd.DataFrame({"x": [1, 2], "y": pd.Categorical(["s", "l"], SIZES, ordered=True)})
    assert list(fit_classifier(frame, "y").predict(frame)) == ["s", "l"]


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("values", "unseen"),
    [
        ([f"{index * 1.5}" for index in range(120)], ["1.25", "9000"]),
        ([f"{1900 + index}-01-31" for index in range(120)], ["1901-06-01", "2100-01-01"]),
    ],
)
def test_numbers_and_dates_in_text_are_ordered(library, values, unseen):
    frame = library.DataFrame({"x": [" ", *values]})
    model = fit_classifier(frame, [False] * 81 + [True] * 40)
    assert model.get_n_leaves() == 2
    assert list(model.predict(library.DataFrame({"x": [" ", *unseen]}))) == [False, False, True]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (["01", "02", "03"] * 2, {}),
        (["1", "2", "3"] * 2, {"categorical": "x"}),
        (["1", "2", "3"] * 40 + ["3+"], {}),
    ],
)
def test_codes_in_text_stay_categorical(values, options):
    labels = [value[-1] == "2" for value in values]
    assert fit_classifier(pd.DataFrame({"x": values}), labels, **options).get_n_leaves() == 2
