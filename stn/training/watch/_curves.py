"""Learning curves, drawn from a run's metrics file."""

from __future__ import annotations

import contextlib
import csv
import math
import os
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import lightning as L

from stn.nn import Penalties, SpatialTransformer
from stn.tasks._figures import valid_unicode
from stn.training._loop.learner import Learner
from stn.training.watch._files import save_figure
from stn.training.watch._layout import text_style
from stn.training.watch._probe import warn_if_write_fails

# The logged values, as `curves[metric][split][step]`. If a resumed run logged a step again, the
# later value replaces the earlier one.
_Curves = dict[str, dict[str, dict[float, float]]]
_COLUMN = re.compile(r"(?:(train|val|test)[_/])?(.*)", re.DOTALL)
_ROW_HEIGHT = 2.0  # in inches
_AXIS_LABELS = {
    "lr": "learning rate",
    "transformer/scale": "window side / image side",
    "transformer/rotation": "window rotation (degrees)",
    "transformer/outside": "fraction outside the image",
    "transformer/folded": "fraction folded",
    "transformer/variety": "window variety (sides)",
    "transformer/travel": "window travel (sides)",
}
# The legend entry, color and line style of each split. The line styles keep the training and
# validation curves distinct in a grayscale print.
_LINES = {
    "train": ("training", "#0072b2", "-"),
    "val": ("validation", "#e69f00", "--"),
    "": (None, "#444444", "-"),
}


class LearningCurves(L.Callback):
    """A callback that plots `metrics.csv` as `curves.png` when fitting ends, one panel per metric.

    Metrics that never change are left out. If the module is a `Learner` whose training loss
    includes label smoothing or penalties, a note in the figure says so.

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
                if curves := _worth_plotting(_read(source)):
                    _plot_curves(curves, self._folder / "curves.png", _loss_note(pl_module))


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
                        if math.isfinite(value):
                            curves[match[2]][match[1] or ""][step] = value
    return curves


def _worth_plotting(curves: _Curves) -> _Curves:
    """Return the metrics that change. If none does, as in a very short run, return the loss."""
    changing = {
        name: splits
        for name, splits in curves.items()
        if any(_changes(name, list(points.values())) for points in splits.values())
    }
    return changing or {name: splits for name, splits in curves.items() if name == "loss"}


def _changes(name: str, values: list[float]) -> bool:
    # Ignore tiny changes in a spatial transformer's statistics, because they have rounding errors
    # even where they should be exactly 0.
    noise = 1e-4 if name.startswith("transformer/") else 0.0
    return not math.isclose(min(values), max(values), rel_tol=1e-6, abs_tol=noise)


def _loss_note(module: L.LightningModule) -> str:
    """Return a note on the terms that are in the training loss but not in the validation loss.

    The note is empty if there are no such terms.
    """
    if not isinstance(module, Learner):
        return ""
    terms = []
    if smoothing := module.task.label_smoothing:
        terms.append(f"label smoothing of {smoothing:g}")
    if module.settings.loss.penalty_weight and any(
        isinstance(layer, SpatialTransformer) and layer.penalties != Penalties()
        for layer in module.model.modules()
    ):
        terms.append("penalties")
    included = " and ".join(terms)
    return included and f"The training loss includes {included}. The validation loss does not."


def _plot_curves(curves: _Curves, path: Path, note: str) -> None:
    # Import matplotlib here, because the import is slow. Using `Figure` directly avoids changing
    # pyplot's global state.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    n_columns = 2 if len(curves) == 4 else min(len(curves), 3)
    n_rows = math.ceil(len(curves) / n_columns)
    note = note if "train" in curves.get("loss", ()) else ""
    notes = textwrap.wrap(note, 55 if n_columns == 1 else 120)
    # The lengths are in inches. A figure with one panel is as wide as one column of a two-column
    # page. A figure with more panels is as wide as the page.
    width, height = 3.3 if n_columns == 1 else 6.9, _ROW_HEIGHT * n_rows + 0.16 * len(notes)
    figure = Figure(figsize=(width, height), layout="none")  # type: ignore[arg-type]
    if notes:
        figure.text(0.1 / width, 1 - 0.06 / height, "\n".join(notes), va="top", fontsize=8)
    ordered = sorted(curves, key=lambda name: (name != "loss", "" in curves[name]))
    for index, name in enumerate(ordered):
        row, column = divmod(index, n_columns)
        left = column / n_columns + 0.65 / width
        bottom = ((n_rows - 1 - row) * _ROW_HEIGHT + 0.42) / height
        axes = figure.add_axes(
            (left, bottom, 1 / n_columns - 0.75 / width, (_ROW_HEIGHT - 0.58) / height)
        )
        for split, points in sorted(curves[name].items()):
            steps, values = zip(*sorted(points.items()), strict=True)
            entry, color, dashes = _LINES[split]
            marker = "." if len(steps) < 30 else ""
            axes.plot(steps, values, color=color, ls=dashes, lw=1, marker=marker, ms=4, label=entry)
        label = textwrap.fill(valid_unicode(_AXIS_LABELS.get(name, name)), 28)
        axes.set_xlabel("training step", fontsize=8)
        axes.set_ylabel(label, fontsize=8, **text_style(label))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params("y", nbins=5)
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 4))
        axes.yaxis.get_offset_text().set_fontsize(7)
        axes.tick_params(labelsize=7)
        axes.grid(alpha=0.3)
        if any(curves[name]):
            axes.legend(fontsize=7)
    save_figure(figure, path, dpi=150)
