"""Reads and writes metrics.csv.

A resumed run appends to the file, whereas Lightning's CSVLogger would erase the earlier rows.
"""

import csv
import io
import numbers
from collections.abc import Mapping
from pathlib import Path

from stn._base.errors import InputError, first_line
from stn._base.files import write_table

Row = dict[str, float]


def read_metrics(path: Path) -> list[Row]:
    """Return the rows of a metrics file, each as a dict of its non-empty cells.

    An incomplete last row, as left by a killed process or a full disk, is ignored.
    """
    data = path.read_bytes() if path.exists() else b""
    text = data[: data.rfind(b"\n") + 1].decode("utf-8-sig", errors="replace")
    reader, rows = csv.DictReader(io.StringIO(text, newline="")), []
    try:
        if text and "step" not in (reader.fieldnames or ()):
            raise ValueError("there is no column named 'step'")
        for cells in reader:
            if row := {key: _number(cell) for key, cell in cells.items() if key and cell}:
                rows.append(row | {"step": int(cells["step"])})
    except (csv.Error, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged at line {reader.line_num} ({first_line(error)[:80]}); fix that "
            "line, or move the file away (only the learning curves so far would be lost)"
        ) from error
    return rows


def _number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)


class MetricsFile:
    """A metrics.csv file, to which each call of `append` adds one row.

    `resumed_at` is the step at which a run resumes. Rows after that step are deleted, because those
    steps will be repeated. If `resumed_at` is None, the file starts empty.
    """

    def __init__(self, path: Path, resumed_at: int | None = None) -> None:
        self.path, self._columns = path, ["step", "epoch"]
        rows = [] if resumed_at is None else read_metrics(path)
        self._rewrite([row for row in rows if row["step"] <= (resumed_at or 0)])

    def append(self, metrics: Mapping[str, object], step: int) -> None:
        row: Row = {"step": step}
        for key, value in metrics.items():
            if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
                row[key] = value if type(value) is int else float(value)  # type: ignore[arg-type]
        # A finished run can be trained further and tested again. Keep only the newest test result.
        if "test_loss" in row:
            self._rewrite([*(r for r in read_metrics(self.path) if "test_loss" not in r), row])
            return
        if row.keys() - set(self._columns):
            self._rewrite([*read_metrics(self.path), row])
            return
        try:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self.path}: {error.strerror}") from error

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(key for row in rows for key in row)]))
        write_table(
            self.path, [self._columns, *(list(map(row.get, self._columns)) for row in rows)]
        )
