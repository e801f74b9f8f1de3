"""The figure that shows a registration: overlays before and after, and the Jacobian."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from stn._base.files import save_figure
from stn.registration._grid import VoxelGrid
from stn.registration._scan import Scan, channels_first

_TITLES = (
    "Fixed",
    "Moving, aligned",
    "Before: fixed green, moving magenta",
    "After",
    "Jacobian: moving / fixed volume",
)
_PANEL_INCHES = 3.0
_MAX_VOLUME_RATIO = 4  # The Jacobian's color scale runs from 1/4 to 4.


def draw_overlay(path: Path, fixed: Scan, before: Scan, after: Scan, jacobian: Scan) -> None:
    """Save a figure that compares the fixed scan with the moving scan before and after alignment.

    All four scans must be on the same grid. A volume is shown as three slices through the center
    of the fixed scan's bright voxels.
    """
    volumes = [_grayscale(scan) for scan in (fixed, before, after, jacobian)]
    views = slice_views(volumes, fixed._grid)
    heights = [np.clip(aspect * len(cut[0]) / len(cut[0].T), 0.3, 2) for cut, aspect in views]
    size = _PANEL_INCHES * len(_TITLES) + 0.8, _PANEL_INCHES * sum(heights) + 0.5
    figure = Figure(size, layout="constrained")
    rows = figure.subplots(len(views), len(_TITLES), squeeze=False, height_ratios=heights)
    fixed_range, moving_range = display_range(volumes[0]), display_range(volumes[2])
    for axes, ((target, unmoved, moved, determinant), aspect) in zip(rows, views, strict=True):
        target = _to_unit_range(target, fixed_range)
        unmoved, moved = _to_unit_range(unmoved, moving_range), _to_unit_range(moved, moving_range)
        pairs = (target, target), (moved, moved), (target, unmoved), (target, moved)
        for panel, (green, magenta) in zip(axes, pairs, strict=False):
            panel.imshow(np.stack([magenta, green, magenta], axis=-1), aspect=aspect)
        # A log scale can't draw a determinant of 0 or less (a fold), so folds appear black.
        axes[-1].set_facecolor("black")
        scale = LogNorm(1 / _MAX_VOLUME_RATIO, _MAX_VOLUME_RATIO)
        shown = axes[-1].imshow(determinant, cmap="RdBu_r", norm=scale, aspect=aspect)
        for panel in axes:
            panel.set(xticks=[], yticks=[])
    for panel, title in zip(rows[0], _TITLES, strict=True):
        panel.set_title(title, fontsize=10)
    bar = figure.colorbar(shown, ax=rows[:, -1], ticks=[0.25, 0.5, 1, 2, 4], format="%g", aspect=40)
    bar.minorticks_off()
    save_figure(figure, path)


def _grayscale(scan: Scan) -> np.ndarray:
    return channels_first(scan)[0].cpu().float().mean(0).numpy()


def slice_views(volumes: list[np.ndarray], grid: VoxelGrid) -> list[tuple[list[np.ndarray], float]]:
    """Return the 2D slices to draw, as one pair for each slicing direction.

    Each pair holds a list with one slice of each volume, and the aspect ratio of their pixels.
    """
    spacing = grid.spacing.numpy()
    directions = grid.affine[:-1, :-1].numpy() / spacing
    nearest = np.abs(directions).argmax(0)  # For each array axis, the most parallel world axis.
    cuts = [None] if grid.ndim == 2 else [0, 1, 2] if grid.slice_axis is None else [grid.slice_axis]
    middle, views = _bright_center(volumes[0]), []
    for cut in cuts:
        across, down = sorted(set(range(grid.ndim)) - {cut}, key=lambda axis: nearest[axis])
        index: list[slice | int] = list(middle)
        for axis in (across, down):
            # For a medical scan, draw the vertical coordinate increasing upward (toward anterior or
            # superior). For an ordinary image, draw it increasing downward.
            backwards = axis == down and grid.world != "pixels"
            is_reversed = (directions[nearest[axis], axis] < 0) != backwards
            index[axis] = slice(None, None, -1 if is_reversed else 1)
        planes = [volume[tuple(index)] for volume in volumes]
        planes = [plane.T if across < down else plane for plane in planes]
        views.append((planes, float(spacing[down] / spacing[across])))
    return views


def _bright_center(volume: np.ndarray) -> list[int]:
    """Return the median index of the bright voxels along each axis."""
    bright, middle = _to_unit_range(volume, display_range(volume)) > 0.25, []
    for axis in range(volume.ndim):
        profile = bright.sum(tuple(set(range(volume.ndim)) - {axis})).cumsum()
        middle.append(int(np.searchsorted(profile, profile[-1] / 2)))
    return middle


def display_range(volume: np.ndarray) -> tuple[float, float]:
    """Return the values to draw as black and as white, ignoring a few very bright voxels."""
    values = volume[np.isfinite(volume)]
    if not values.size or values.min() == values.max():
        return 0.0, 1.0
    above = values[values > values.min()]
    return float(values.min()), float(np.percentile(above[:: len(above) // 10**5 + 1], 99.5))


def _to_unit_range(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return np.nan_to_num((values - limits[0]) / (limits[1] - limits[0])).clip(0, 1)
