"""metrics.csv, which a resumed run continues. Lightning's CSVLogger would erase it."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from stn.data._files import write_table
from stn.training._results import read_metrics


class MetricsFile(Logger):
    """Appends a row per call. `resumed_at` drops the rows of steps that will be taken again."""

    def __init__(self, path: Path, resumed_at: int | None = None) -> None:
        super().__init__()
        self.path = path
        self._columns = ["step", "epoch"]
        rows = [] if resumed_at is None else read_metrics(path)
        self._rewrite(
            [
                row
                for row in rows
                if int(row["step"]) <= (resumed_at or 0)
                and not any(key.startswith("test_") for key in row)
            ]
        )

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {"step": step} | {
            key: value if isinstance(value, int) else float(value) for key, value in metrics.items()
        }
        if row.keys() - set(self._columns):
            self._rewrite([*read_metrics(self.path), row])
            return
        try:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self.path}: {error.strerror}") from error

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(key for row in rows for key in row)]))
        cells = ([_number(row.get(key)) for key in self._columns] for row in rows)
        write_table(self.path, [self._columns, *cells])


def _number(cell: Any) -> Any:
    # As text, a negative number would be guarded like a formula.
    if isinstance(cell, str):
        return int(cell) if cell.isdigit() else float(cell)
    return cell
