"""Learning curves, drawn from a run's metrics file."""

from __future__ import annotations

import contextlib
import csv
import math
import os
import re
from collections import defaultdict
from pathlib import Path

import lightning as L

from stn._base.files import save_figure
from stn.training.watch._probe import warn_if_write_fails

# Values by metric name, then split, then step. If a resumed run logged a step again, the later
# value replaces the earlier one.
_Curves = dict[str, dict[str, dict[float, float]]]
_COLUMN = re.compile(r"(?:(train|val|test)[_/])?(.*)")


class LearningCurves(L.Callback):
    """A callback that plots `metrics.csv` as `curves.png` when fitting ends, one panel per metric.

    Args:
        folder: The folder that holds `metrics.csv`. The plot is written to the same folder.

    Examples:
        >>> from stn.training.watch import LearningCurves
        >>> callbacks = [LearningCurves("my_run")]  # for lightning.Trainer(callbacks=...)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Draw the curves, if the metrics file exists."""
        source = self._folder / "metrics.csv"
        if trainer.is_global_zero and source.exists():
            with warn_if_write_fails("curves.png"):
                if curves := _read(source):
                    _plot_curves(curves, self._folder / "curves.png")


def _read(path: Path) -> _Curves:
    curves: _Curves = defaultdict(lambda: defaultdict(dict))
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for column, cell in row.items():
                match = _COLUMN.fullmatch(column or "")
                if match and cell and column not in ("step", "epoch") and match[1] != "test":
                    # Skip incomplete rows, which a killed run can leave.
                    with contextlib.suppress(TypeError, ValueError):
                        step, value = float(row["step"]), float(cell)
                        curves[match[2]][match[1] or ""][step] = value
    # Leave out metrics that have only a single point, unless that applies to all of them.
    return {
        name: splits for name, splits in curves.items() if max(map(len, splits.values())) > 1
    } or curves


def _plot_curves(curves: _Curves, path: Path) -> None:
    # Import matplotlib here, because the import is slow. Using `Figure` directly avoids changing
    # pyplot's global state.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    n_columns = min(len(curves), 4)
    n_rows = math.ceil(len(curves) / n_columns)
    figure = Figure(figsize=(3.2 * n_columns, 2.6 * n_rows))
    figure.subplots_adjust(0.2 / n_columns, 0.2 / n_rows, 0.98, 1 - 0.12 / n_rows, 0.3, 0.5)
    ordered = sorted(curves, key=lambda name: "" in curves[name])
    for index, name in enumerate(ordered, start=1):
        axes = figure.add_subplot(n_rows, n_columns, index, xlabel="step")
        axes.set_title(name, parse_math=False)
        for split, points in sorted(curves[name].items()):
            steps = sorted(points)
            marker = "." if len(steps) < 30 else ""
            axes.plot(steps, [points[step] for step in steps], marker=marker, label=split)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.3)
        if "" not in curves[name]:
            axes.legend()
    save_figure(figure, path)
