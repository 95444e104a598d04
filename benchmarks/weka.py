"""Runs Weka's J48 on a DuckDB table whose class column is `target`. Needs Java and weka.jar."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import duckdb


@dataclass(frozen=True)
class J48Tree:
    leaves: int
    """Branches that no training row takes count as leaves."""
    root: str
    threshold: float | None
    seconds: float
    """By Weka's own clock, which leaves out starting Java and reading the table."""


class J48:
    def __init__(self, jar: Path, table: duckdb.DuckDBPyRelation, directory: Path) -> None:
        """Text columns are categories. Their values are numbered in ascending order."""
        self._jar, self._arff, self._model = jar, directory / "rows.arff", directory / "j48.model"
        self.values: dict[str, list[str]] = {}
        header, items = ["@relation rows"], []
        for name in sorted(table.columns, key=lambda name: name == "target"):
            item, kind = duckdb.ColumnExpression(name), "numeric"
            if table.select(item).types == ["VARCHAR"]:
                found = table.select(item).filter(item.isnotnull()).distinct().fetchall()
                values = self.values[name] = sorted(value for (value,) in found)
                listed = duckdb.ConstantExpression(values)
                item = duckdb.FunctionExpression("list_position", listed, item)
                kind = "{" + ",".join(str(index + 1) for index in range(len(values))) + "}"
            header.append(f"@attribute {name} {kind}")
            items.append(item.alias(name))
        cells = directory / "rows.csv"
        table.select(*items).write_csv(str(cells), header=False, na_rep="?")
        with self._arff.open("w") as arff, cells.open() as rows:
            arff.write("\n".join([*header, "@data", ""]))
            shutil.copyfileobj(rows, arff)

    def fit(self, *, pruned: bool = True) -> J48Tree:
        options = ["-t", self._arff, "-d", self._model, "-no-cv", *([] if pruned else ["-U"])]
        text = self._run(options)
        [(root, sign, value), *_] = re.findall(r"---\n\n(\S+) (<=|=) ([^\s:]+)", text)
        [leaves] = re.findall(r"Number of Leaves\s*:\s*(\d+)", text)
        [seconds] = re.findall(r"Time taken to build model: (\S+)", text)
        return J48Tree(int(leaves), root, float(value) if sign == "<=" else None, float(seconds))

    def predict_rows(self) -> list[tuple[str, float]]:
        """The last fit's class for each row, and its probability to three decimals."""
        text = self._run(["-l", self._model, "-T", self._arff, "-p", "0"])
        found = re.findall(r"^\s*\d+\s+\d+:\S+\s+(\d+):\S+[\s+]+([\d.]+)", text, re.MULTILINE)
        return [(self.values["target"][int(index) - 1], float(share)) for index, share in found]

    def _run(self, options: list[str | Path]) -> str:
        java = ["java", "-Xss64m", "-XX:MaxRAMPercentage=70", "-cp", self._jar]
        command = [*java, "weka.classifiers.trees.J48", *options]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
