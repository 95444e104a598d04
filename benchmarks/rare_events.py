"""The default tree on a rare event with three planted segments, beside the true model."""

import argparse
import tempfile
from pathlib import Path

import duckdb
from sklearn.metrics import roc_auc_score

import sqltree
from benchmarks.agrawal import CATEGORICAL, agrawal, uniform
from benchmarks.measure import print_header, print_row, store

FEATURES = ["salary", "commission", "age", "hvalue", "hyears", "loan", *CATEGORICAL]

SEGMENTS = {
    "age < 25 AND loan > 450000": 0.12,
    "car IN (3, 11) AND salary < 35000": 0.08,
    "zipcode = 4 AND elevel = 0 AND hyears <= 10": 0.10,
}
BACKGROUND_RISK = 0.0024


def select_rare_events(rows: int, first_row: int = 0) -> str:
    arms = " ".join(f"WHEN {condition} THEN {risk}" for condition, risk in SEGMENTS.items())
    return f"""
        SELECT * EXCLUDE (i, y), CASE {arms} ELSE {BACKGROUND_RISK} END::DOUBLE AS risk,
            {uniform(23)} < risk AS event
        FROM (
            SELECT *, {first_row} + row_number() OVER () AS i
            FROM ({agrawal(rows, first_row=first_row)})
        )"""


def check_rare_event(connection: duckdb.DuckDBPyConnection) -> None:
    source = sqltree.connect(connection).table("events")
    model = sqltree.SLIQClassifier().fit(
        source, "event", features=FEATURES, categorical=CATEGORICAL
    )
    holdout = connection.execute("FROM later_events").df()
    holdout["estimate"] = model.predict_proba(holdout)[:, 1]
    print_header(["event rate", "leaves", "holdout AUC", "the true model's AUC"])
    aucs = (f"{roc_auc_score(holdout.event, holdout[it]):.4f}" for it in ("estimate", "risk"))
    print_row([f"{holdout.event.mean():.2%}", model.get_n_leaves(), *aucs])
    print()
    print_header(["planted segment", "true risk", "mean estimate", "rows put at high risk"])
    names = {risk: condition for condition, risk in SEGMENTS.items()}
    for risk, estimates in holdout.groupby("risk").estimate:
        flagged = (estimates > 10 * BACKGROUND_RISK).mean()
        figures = (f"{each:.2%}" for each in (risk, estimates.mean(), flagged))
        print_row([names.get(risk, "all other rows"), *figures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = store(
            Path(directory) / "events.duckdb",
            events=select_rare_events(options.rows),
            later_events=select_rare_events(options.rows, first_row=options.rows),
        )
        with duckdb.connect(path, read_only=True) as connection:
            check_rare_event(connection)


if __name__ == "__main__":
    main()
