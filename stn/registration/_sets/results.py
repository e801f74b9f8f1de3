"""Writing the results of a set: the aligned frames, the template, the table and the figure."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stn._base.files import write_table, write_text
from stn._base.version import __version__
from stn.registration import _files
from stn.registration._alignment import SET_FILE
from stn.registration._grid import VoxelGrid
from stn.registration._planes import identity_steps
from stn.registration._register import Progress
from stn.registration._sampling import resample
from stn.registration._scan import Scan
from stn.registration._sets.frames import is_path, leading_channel, same_grid
from stn.registration._sets.motion import length_unit
from stn.registration._sets.options import Options
from stn.registration._sets.resampling import AlignedFrames
from stn.registration._sets.store import FIELDS_FOLDER
from stn.registration._storage import Storage

TABLE, FIGURE, SUMMARY = "motion.csv", "motion.png", "summary.json"
# The names of all outputs. The input decides which aligned file and which template is written.
NAMES = (
    *("aligned", "aligned.nii.gz", "aligned.tif"),
    *("template.nii.gz", "template.tif", "template.npy"),
    *(TABLE, FIGURE, SUMMARY, SET_FILE, FIELDS_FOLDER),
)


def write_images(
    folder: Path,
    aligned: AlignedFrames,
    template: Scan,
    table: dict[str, Any],
    channel: int | None,
    progress: Progress,
) -> None:
    """Write the aligned frames, the template and the figure."""
    # This import is deferred because Matplotlib is slow to load.
    from stn.registration._sets.figure import draw_motion

    frames, grid = aligned.frames, template._grid
    means = _Means(grid, channel)

    def scans() -> Iterator[Scan | None]:
        for index, pair in enumerate(aligned.pairs()):
            progress("writing", index / frames.count)
            if pair and table["status"][index] == "ok":
                means.add(pair)
            yield pair[1] if pair else None

    frames.write(folder / frames.output_name, scans(), grid)
    parts = template.values, grid, Storage("float32", tiff=frames.first._storage.tiff)
    Scan._from_parts(*parts).save(folder / f"template{_files.usual_suffix(*parts)}")
    draw_motion(folder / FIGURE, table, means.arrays(), grid, frames.is_series)


def write_numbers(folder: Path, table: dict[str, Any], summary: dict[str, Any]) -> None:
    rows = zip(*(map(_cell, column) for column in table.values()), strict=True)
    write_table(folder / TABLE, itertools.chain([list(table)], rows))
    write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


class _Means:
    """The running means of the leading channel, before and after alignment."""

    def __init__(self, grid: VoxelGrid, channel: int | None) -> None:
        self._grid, self._channel, self._count = grid, channel, 0
        self._sums = torch.zeros(2, *grid.size, dtype=torch.float64, device="cpu")

    def add(self, pair: Sequence[Scan]) -> None:
        for total, scan in zip(self._sums, pair, strict=True):
            scan = leading_channel(scan, self._channel, total.device)
            if not same_grid(scan._grid, self._grid):
                scan = resample(scan, identity_steps(self._grid, scan._grid), self._grid)
            total += scan.values.nan_to_num(0, 0, 0)
        self._count += 1

    def arrays(self) -> list[np.ndarray]:
        return list((self._sums / max(self._count, 1)).numpy())


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else float(f"{round(value, 12):.9g}") + 0.0
    return value


def summarize(
    inputs: Any, reference: Any, options: Options, table: dict[str, Any], grid: VoxelGrid
) -> dict[str, Any]:
    """Return the entries of summary.json, except for the time that the run took."""
    counts, unit = Counter(table["status"]), length_unit(grid)[0]
    # Leave out the first aligned frame, whose displacement is 0 only because it has no predecessor.
    steps = table[f"framewise_displacement_{unit}"]
    steps = steps[np.isfinite(steps)][1:]
    statistics = {"mean": float(steps.mean()), "max": float(steps.max())} if len(steps) else None
    return {
        "input": _described(inputs),
        "transform": options.transform,
        "reference": _described(reference),
        "metric": options.metric,
        "channel": None if options.channel is None else int(options.channel),
        "status": "aligned" if 2 * counts["ok"] > counts.total() else "failed",
        "frames": counts.total(),
        **{status: counts[status] for status in ("ok", "blank", "corrupt", "failed")},
        "unit": unit,
        "framewise_displacement": statistics,
        "version": __version__,
    }


def _described(value: Any) -> str | list[str] | None:
    """Return paths and names as text, and None for arrays."""
    if isinstance(value, (list, tuple)) and all(map(is_path, value)):
        return str(value[0]) if len(value) == 1 else list(map(str, value))
    return str(value) if is_path(value) else None
