"""A trained network's answer for two scans, in their world."""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._checkpoints.header import reading_of
from stn._checkpoints.opening import Allow, open_checkpoint, restore_parts
from stn.data.preprocessing import Preprocessing, centered, fit_values, to_unit
from stn.data.readers.scan import upright, upright_axes
from stn.registration._grid import Grid, identity
from stn.registration._scan import Scan, channels_first
from stn.registration._steps import Step
from stn.tasks import Registration


class Network:
    """The model of a run of `task=registration`, and how that run prepared its samples."""

    def __init__(self, checkpoint: str | os.PathLike[str], allow: Allow, grid: Grid) -> None:
        stored = open_checkpoint(checkpoint)
        self._model, task = restore_parts(stored, allow)
        if not isinstance(task, Registration):
            raise InputError(f"{checkpoint} was trained for {stored['task']}, not for registration")
        self._mapping_of = task.mapping_of
        channels, *size = stored["input_shape"]
        if len(size) != grid.ndim:
            raise InputError(f"{checkpoint} was trained in {len(size)}D, but fixed is {grid}")
        trained = reading_of(stored["data"], Preprocessing.parse(**stored["preprocessing"]))
        self._size = tuple(size)
        self._target = replace(
            trained, channels=channels // 2, image_size=self._size, unscaled_size=trained.image_size
        )

    @torch.no_grad()
    def steps(self, fixed: Scan, moving: Scan, grid: Grid) -> list[Step]:
        """Between two scans on one grid. `grid` is that one, or for slices its 2D form."""
        axes = [(axis, False) for axis in range(grid.ndim)]
        if fixed._grid.world != "pixels":
            axes = upright_axes(fixed.affine.numpy(), fixed.size)
        pair = torch.cat([self._prepared(scan, grid, axes) for scan in (moving, fixed)], dim=1)
        device = fixed.values.device
        mapping = self._mapping_of(self._model.to(device), pair.to(device))
        # From the network's normalized coordinates to the upright scan's, and on to its own.
        size = tuple(grid.size[axis] for axis, _ in axes)
        view = centered(self._target.scaled(size), self._size).matrix[0].double()
        turn = identity(grid.ndim)
        turn[:-1, :-1] = 0
        for place, (axis, is_reversed) in enumerate(axes):
            turn[grid.ndim - 1 - axis, grid.ndim - 1 - place] = -1 if is_reversed else 1
        to_world = grid.normalized_to_world @ turn @ view
        return [to_world.inverse(), mapping, to_world]

    def _prepared(self, scan: Scan, grid: Grid, axes: list[tuple[int, bool]]) -> Tensor:
        values = channels_first(scan).reshape(1, -1, *grid.size).float().cpu().numpy()
        values = upright(np.nan_to_num(values, nan=0, posinf=0, neginf=0), axes)
        black, white = self._target.value_range or (0.0, None)
        if white is None or self._target.reading.inferred_range:  # scanners have no common scale
            white = 255.0 if scan.values.dtype == torch.uint8 else float(values.max())
        if white <= black:
            raise InputError(f"a scan has no value above {black:g}, which is black to the network")
        return to_unit(fit_values(values, (black, white), self._target))
