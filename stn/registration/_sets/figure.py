"""The figure that shows a set's motion over time, and its mean before and after alignment."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stn._base.files import save_figure
from stn.registration._grid import VoxelGrid
from stn.registration._overlay import display_range, slice_views

# Each plot shows the columns of the table whose headings start with one of these words.
_PLOTS = {
    "shift": "Shift",
    "rotation": "Rotation",
    "deformation": "Deformation",
    "framewise_displacement": "Framewise\ndisplacement",
}
_UNITS = {"um": "\u00b5m", "deg": "degrees"}
_MAX_MARKERS = 60


def draw_motion(
    path: Path, table: dict[str, Any], means: list[np.ndarray], grid: VoxelGrid, is_series: bool
) -> None:
    """Save the figure. `means` holds the mean before and after alignment, both on `grid`."""
    figure = Figure((12, 6.5), layout="constrained")
    halves: Any = figure.subfigures(1, 2, width_ratios=(3, 2 if grid.ndim == 2 else 2.6))
    plots = {word: [name for name in table if name.startswith(word)] for word in _PLOTS}
    plots = {word: names for word, names in plots.items() if names}
    panels = halves[0].subplots(len(plots), sharex=True)
    for panel, (word, names) in zip(panels, plots.items(), strict=True):
        _plot(panel, table, word, names, is_series)
    panels[0].set_title("Motion relative to the template", fontsize=11, loc="left")
    panels[-1].set_xlabel("Time (s)" if "time_s" in table else "Frame")
    panels[-1].set_ylim(bottom=0)
    if "time_s" not in table:
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    _draw_means(halves[1], means, grid)
    # Draw a line in pieces, because a jagged line of 10,000 points would otherwise take 20 MB.
    with rc_context({"agg.path.chunksize": 500}):
        save_figure(figure, path)


def _plot(panel: Axes, table: dict[str, Any], word: str, names: list[str], joined: bool) -> None:
    times, unit = table.get("time_s", table["frame"]), names[0].rpartition("_")[2]
    marker = "." if len(times) <= _MAX_MARKERS or not joined else ""
    for name in names:
        label = name.split("_")[1] if len(names) > 1 else None
        panel.plot(times, table[name], marker + "-" * joined, linewidth=1, label=label)
    flagged = times[np.array(table["status"]) != "ok"]
    if len(flagged):
        label = "not aligned" if word == "framewise_displacement" else ""
        across = panel.get_xaxis_transform()
        panel.vlines(flagged, 0, 1, "tab:red", ":", label=label, transform=across, linewidth=1)
    if panel.get_legend_handles_labels()[0]:
        # The legend stands above the plot, where it hides no data.
        panel.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=3,
            frameon=False,
            borderaxespad=0,
            borderpad=0.1,
        )
    panel.set_ylabel(f"{_PLOTS[word]} ({_UNITS.get(unit, unit)})")
    panel.grid(alpha=0.3)


def _draw_means(place: Any, means: list[np.ndarray], grid: VoxelGrid) -> None:
    # The first volume chooses the slices, and the mean after alignment is the sharper one.
    views, (black, white) = slice_views(means[::-1], grid), display_range(means[1])
    shape = (2, 1) if len(views) == 1 else (len(views), 2)
    rows = place.subplots(*shape).reshape(-1, 2)
    for panels, (planes, aspect) in zip(rows, views, strict=True):
        for panel, plane in zip(panels, planes[::-1], strict=True):
            panel.imshow(plane, cmap="gray", vmin=black, vmax=white, aspect=aspect)
            panel.set(xticks=[], yticks=[])
    for panel, title in zip(rows[0], ("Mean before", "Mean after"), strict=True):
        panel.set_title(title, fontsize=11)
