"""Registering two scans with a trained network."""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._checkpoints.header import with_saved_range
from stn._checkpoints.opening import Allow, open_checkpoint, restore_network_and_task
from stn.data.preprocessing import Preprocessing, centered, fit_values, to_unit
from stn.data.readers.scan import upright, upright_axes
from stn.registration._grid import VoxelGrid, identity
from stn.registration._scan import Scan, channels_first
from stn.registration._steps import TransformStep
from stn.tasks import Registration


class RegistrationNetwork:
    """A model trained with `task=registration`, together with the preprocessing of its training."""

    def __init__(self, checkpoint: str | os.PathLike[str], allow: Allow, grid: VoxelGrid) -> None:
        stored = open_checkpoint(checkpoint)
        self._model, task = restore_network_and_task(stored, allow)
        if not isinstance(task, Registration):
            raise InputError(f"{checkpoint} was trained for {stored['task']}, not for registration")
        self._mapping_of = task.mapping_of
        channels, *size = stored["input_shape"]
        if len(size) != grid.ndim:
            raise InputError(f"{checkpoint} was trained in {len(size)}D, but fixed is {grid}")
        trained = with_saved_range(stored["data"], Preprocessing.parse(**stored["preprocessing"]))
        self._size = tuple(size)
        self._target = replace(
            trained, channels=channels // 2, image_size=self._size, unscaled_size=trained.image_size
        )

    @torch.no_grad()
    def steps(self, fixed: Scan, moving: Scan, grid: VoxelGrid) -> list[TransformStep]:
        """Predict the deformation between two scans, as a list of transforms to apply in order.

        Together, the transforms map world coordinates to world coordinates. Both scans must lie on
        `grid`. If each scan is a single slice in 3D, `grid` must be the 2D grid of that slice.
        """
        axes = [(axis, False) for axis in range(grid.ndim)]
        if fixed._grid.world != "pixels":
            axes = upright_axes(fixed.affine.numpy(), fixed.size)
        pair = torch.cat([self._preprocess(scan, grid, axes) for scan in (moving, fixed)], dim=1)
        device = fixed.values.device
        mapping = self._mapping_of(self._model.to(device), pair.to(device))
        # Build the matrix from the network's normalized coordinates to the world. It undoes the
        # resizing (`view`), and then the permutation and flips of the axes (`reorientation`).
        size = tuple(grid.size[axis] for axis, _ in axes)
        view = centered(self._target.scaled(size), self._size).matrix[0].double()
        reorientation = identity(grid.ndim)
        reorientation[:-1, :-1] = 0
        for position, (axis, is_reversed) in enumerate(axes):
            reorientation[grid.ndim - 1 - axis, grid.ndim - 1 - position] = -1 if is_reversed else 1
        to_world = grid.normalized_to_world @ reorientation @ view
        return [to_world.inverse(), mapping, to_world]

    def _preprocess(self, scan: Scan, grid: VoxelGrid, axes: list[tuple[int, bool]]) -> Tensor:
        values = channels_first(scan).reshape(1, -1, *grid.size).float().cpu().numpy()
        values = upright(np.nan_to_num(values, nan=0, posinf=0, neginf=0), axes)
        black, white = self._target.value_range or (0.0, None)
        # If no value range was specified for training, take the white level from the scan itself,
        # because scanners have no common intensity scale. For a uint8 scan, the white level is 255.
        # For any other scan, it is the scan's maximum.
        if white is None or self._target.reading.inferred_range:
            white = 255.0 if scan.values.dtype == torch.uint8 else float(values.max())
        if white <= black:
            raise InputError(
                f"a scan has no value above {black:g}, the lower end of the network's input range, "
                "so the network would see a black image; rescale the scan's values"
            )
        return to_unit(fit_values(values, (black, white), self._target))
