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
from stn.training.watch._probe import optional

# Panel, then split, then step, so a row that a resumed run wrote again counts once.
_Curves = dict[str, dict[str, dict[float, float]]]
_COLUMN = re.compile(r"(?:(train|val|test)[_/])?(.*)")


class LearningCurves(L.Callback):
    """Draws `curves.png` from `metrics.csv` in `folder` when fitting ends, a panel per metric."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        source = self._folder / "metrics.csv"
        if trainer.is_global_zero and source.exists():
            with optional("curves.png"):
                if curves := _read(source):
                    _draw(curves, self._folder / "curves.png")


def _read(path: Path) -> _Curves:
    curves: _Curves = defaultdict(lambda: defaultdict(dict))
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for column, cell in row.items():
                match = _COLUMN.fullmatch(column or "")
                if match and cell and column not in ("step", "epoch") and match[1] != "test":
                    # A killed run can leave half a row.
                    with contextlib.suppress(TypeError, ValueError):
                        step, value = float(row["step"]), float(cell)
                        curves[match[2]][match[1] or ""][step] = value
    # One point is no curve.
    return {name: own for name, own in curves.items() if max(map(len, own.values())) > 1} or curves


def _draw(curves: _Curves, path: Path) -> None:
    # Imported late, as it takes a while. A bare Figure leaves pyplot's global state alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    across = min(len(curves), 4)
    down = math.ceil(len(curves) / across)
    figure = Figure(figsize=(3.2 * across, 2.6 * down))
    figure.subplots_adjust(0.2 / across, 0.2 / down, 0.98, 1 - 0.12 / down, 0.3, 0.5)
    ordered = sorted(curves, key=lambda name: "" in curves[name])
    for index, name in enumerate(ordered, start=1):
        axes = figure.add_subplot(down, across, index, xlabel="step")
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
