"""The picture of a registration: before, after, and how much each place was stretched."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from stn._base.files import save_figure
from stn.registration._grid import Grid
from stn.registration._register import gray
from stn.registration._scan import Scan

_TITLES = (
    "Fixed",
    "Moving, aligned",
    "Before: fixed green, moving magenta",
    "After",
    "Jacobian: moving over fixed",
)
_PANEL_INCHES = 3.0
_STRETCH = 4  # the colors run from a quarter to four times the volume


def draw_overlay(path: Path, fixed: Scan, before: Scan, after: Scan, jacobian: Scan) -> None:
    """All four lie on one grid. A volume is shown by three planes through its middle."""
    volumes = [gray(scan).cpu().numpy() for scan in (fixed, before, after, jacobian)]
    views = _views(volumes, fixed._grid)
    heights = [np.clip(aspect * len(cut[0]) / len(cut[0].T), 0.3, 2) for cut, aspect in views]
    size = _PANEL_INCHES * len(_TITLES) + 0.8, _PANEL_INCHES * sum(heights) + 0.5
    figure = Figure(size, layout="constrained")
    rows = figure.subplots(len(views), len(_TITLES), squeeze=False, height_ratios=heights)
    fixed_span, moving_span = _span(volumes[0]), _span(volumes[2])
    for axes, ((target, unmoved, moved, stretch), aspect) in zip(rows, views, strict=True):
        target = _shaded(target, fixed_span)
        unmoved, moved = _shaded(unmoved, moving_span), _shaded(moved, moving_span)
        pairs = (target, target), (moved, moved), (target, unmoved), (target, moved)
        for panel, (green, magenta) in zip(axes, pairs, strict=False):
            panel.imshow(np.stack([magenta, green, magenta], axis=-1), aspect=aspect)
        axes[-1].set_facecolor("black")  # shows where the mapping folds
        scale = LogNorm(1 / _STRETCH, _STRETCH)
        shown = axes[-1].imshow(stretch, cmap="RdBu_r", norm=scale, aspect=aspect)
        for panel in axes:
            panel.set(xticks=[], yticks=[])
    for panel, title in zip(rows[0], _TITLES, strict=True):
        panel.set_title(title, fontsize=10)
    bar = figure.colorbar(shown, ax=rows[:, -1], ticks=[0.25, 0.5, 1, 2, 4], format="%g", aspect=40)
    bar.minorticks_off()
    save_figure(figure, path)


def _views(volumes: list[np.ndarray], grid: Grid) -> list[tuple[list[np.ndarray], float]]:
    """For each view, that plane of every volume, and a pixel's height over its width."""
    spacing = grid.spacing.numpy()
    directions = grid.affine[:-1, :-1].numpy() / spacing
    nearest = np.abs(directions).argmax(0)  # the world's axis along which each of ours runs
    cuts = [None] if grid.ndim == 2 else [0, 1, 2] if grid.thin_axis is None else [grid.thin_axis]
    middle, views = _middle(volumes[0]), []
    for cut in cuts:
        across, down = sorted(set(range(grid.ndim)) - {cut}, key=lambda axis: nearest[axis])
        index: list[slice | int] = list(middle)
        for axis in (across, down):
            # A scan's front or top goes up, while a picture's y goes down.
            backwards = axis == down and grid.world != "pixels"
            is_reversed = (directions[nearest[axis], axis] < 0) != backwards
            index[axis] = slice(None, None, -1 if is_reversed else 1)
        planes = [volume[tuple(index)] for volume in volumes]
        planes = [plane.T if across < down else plane for plane in planes]
        views.append((planes, float(spacing[down] / spacing[across])))
    return views


def _middle(volume: np.ndarray) -> list[int]:
    """Of the bright voxels, since the subject need not lie in the middle of its grid."""
    bright, middle = _shaded(volume, _span(volume)) > 0.25, []
    for axis in range(volume.ndim):
        profile = bright.sum(tuple(set(range(volume.ndim)) - {axis})).cumsum()
        middle.append(int(np.searchsorted(profile, profile[-1] / 2)))
    return middle


def _span(volume: np.ndarray) -> tuple[float, float]:
    """Black and white, which a few extreme voxels don't decide."""
    values = volume[np.isfinite(volume)]
    if not values.size or values.min() == values.max():
        return 0.0, 1.0
    above = values[values > values.min()]
    return float(values.min()), float(np.percentile(above[:: len(above) // 10**5 + 1], 99.5))


def _shaded(values: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    return np.nan_to_num((values - span[0]) / (span[1] - span[0])).clip(0, 1)
