"""sqltree and its peers, each timed from the table `train` in a DuckDB file to a fitted model."""

import importlib
from dataclasses import dataclass
from time import perf_counter

import duckdb

from benchmarks.measure import get_peak_megabytes


@dataclass(frozen=True)
class Result:
    seconds: float
    megabytes: int
    accuracy: float


def run_sqltree(path, categorical, parameters, estimator, memory_limit):
    import sqltree

    start = perf_counter()
    database = sqltree.connect(path, memory_limit=memory_limit)
    model = getattr(sqltree, estimator)(**parameters)
    model.fit(database.table("train"), "y", categorical=categorical)
    seconds, megabytes = perf_counter() - start, get_peak_megabytes()
    scored = model.scored(database.table("test"), keep="y").df()
    return Result(seconds, megabytes, float((scored["prediction"] == scored["y"]).mean()))


def run_peer(path, categorical, parameters, peer):
    module, fit = PEERS[peer]
    library = importlib.import_module(module)
    # A first fit imports more modules, so a tiny one runs before the clock starts.
    features, labels, names = read_matrix(path, "test", {}, row_limit=200)
    fit(library, features, labels % 2, [False] * len(names), 1, None)
    categories_by_column = {}
    start = perf_counter()
    features, labels, names = read_matrix(path, "train", categories_by_column)
    limits = parameters.get("max_depth"), parameters.get("max_leaf_nodes")
    predict = fit(
        library,
        features,
        labels,
        [name in (*categorical, *categories_by_column) for name in names],
        *limits,
    )
    end, megabytes = perf_counter(), get_peak_megabytes()
    features, labels, _ = read_matrix(path, "test", categories_by_column)
    return Result(end - start, megabytes, float((predict(features) == labels).mean()))


def read_matrix(path, table, categories_by_column, row_limit=None):
    """Read a float32 matrix through Arrow. `categories_by_column` keeps the codes of text."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    with duckdb.connect(path, read_only=True) as connection:
        rows = connection.table(table)
        rows = rows.limit(row_limit) if row_limit else rows
        names, items = rows.columns[:-1], []
        for name, type_ in zip(rows.columns, map(str, rows.types), strict=True):
            if type_ == "VARCHAR" and name not in categories_by_column:
                found = rows.select(name).distinct().filter(f"{name} IS NOT NULL").fetchall()
                categories_by_column[name] = pa.array(sorted(text for (text,) in found))
            value = f"epoch({name})" if type_ in ("DATE", "TIMESTAMP") else name
            items.append(
                name if name in categories_by_column else f"CAST({value} AS FLOAT) AS {name}"
            )
        matrix, offset = np.empty((len(rows), len(items)), np.float32, order="F"), 0
        for batch in rows.select(", ".join(items)).to_arrow_reader(250_000):
            for index, (name, column) in enumerate(zip(rows.columns, batch.columns, strict=True)):
                values = (
                    pc.index_in(column, categories_by_column[name])
                    if name in categories_by_column
                    else column
                )
                matrix[offset : offset + len(batch), index] = values.to_numpy(zero_copy_only=False)
            offset += len(batch)
    return matrix[:, :-1], matrix[:, -1].astype(np.int32), names


def fit_scikit_learn(tree, features, labels, is_category, depth, leaf_count):
    # Its native categories need two classes and at most 256 values. Otherwise it gets their codes.
    is_native = [
        flag and labels.max() < 2 and not features[:, index].max() > 255
        for index, flag in enumerate(is_category)
    ]
    model = tree.DecisionTreeClassifier(
        max_depth=depth,
        max_leaf_nodes=leaf_count,
        categorical_features=[bool(flag) for flag in is_native] if any(is_native) else None,
        random_state=0,
    )
    return model.fit(features, labels).predict


def fit_lightgbm(lightgbm, features, labels, is_category, depth, leaf_count):
    classes = int(labels.max()) + 1
    task = (
        {"objective": "multiclass", "num_class": classes}
        if classes > 2
        else {"objective": "binary"}
    )
    size = {
        "max_depth": depth or -1,
        "num_leaves": leaf_count or 2**depth,
        "learning_rate": 1,
        "verbose": -1,
    }
    categories = [index for index, flag in enumerate(is_category) if flag]
    model = lightgbm.train(
        task | size, lightgbm.Dataset(features, labels, categorical_feature=categories), 1
    )
    return lambda rows: _choose_labels(model.predict(rows))


def fit_xgboost(xgboost, features, labels, is_category, depth, leaf_count):
    classes = int(labels.max()) + 1
    task = {"objective": "binary:logistic"}
    if classes > 2:
        task = {
            "objective": "multi:softprob",
            "num_class": classes,
            "multi_strategy": "multi_output_tree",
        }
        # One tree for several classes cannot split by category, so it gets their numbers.
        is_category = [False] * len(is_category)
    types = {
        "feature_types": ["c" if flag else "q" for flag in is_category],
        "enable_categorical": True,
    }
    size = {"max_depth": depth, "eta": 1, "tree_method": "hist"}
    model = xgboost.train(task | size, xgboost.QuantileDMatrix(features, labels, **types), 1)
    return lambda rows: _choose_labels(model.predict(xgboost.DMatrix(rows, **types)))


def _choose_labels(probabilities):
    return probabilities.argmax(axis=1) if probabilities.ndim > 1 else probabilities > 0.5


PEERS = {
    "scikit-learn": ("sklearn.tree", fit_scikit_learn),
    "LightGBM": ("lightgbm", fit_lightgbm),
    "XGBoost": ("xgboost", fit_xgboost),
}
