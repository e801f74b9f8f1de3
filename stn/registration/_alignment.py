"""The result of a registration."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._base.files import write_text
from stn._base.outputs import Outputs
from stn.geometry import Mapping
from stn.registration import _itk, _sampling
from stn.registration._files import Storage
from stn.registration._grid import VoxelGrid, apply_matrix
from stn.registration._scan import Scan, ScanLike, as_scan, in_world_of
from stn.registration._steps import TransformStep, as_mapping, inverted, linear_part

DESCRIPTION_FILE, FIELD_FILE, MATRIX_FILE = "alignment.json", "forward.nii.gz", "forward.mat"
FILES = DESCRIPTION_FILE, FIELD_FILE, MATRIX_FILE
FORMAT_VERSION = 1


class RegistrationWarning(UserWarning):
    """Warns that a registration has probably failed, or that its inverse is inexact at a point."""


@dataclasses.dataclass(frozen=True)
class Report:
    """The quality of a registration, available as `Alignment.report`.

    Attributes:
        transform: The kind of transform that was fitted, such as `"affine"`.
        metric: The similarity metric that was optimized, or `"network"` if a trained network's
            prediction was used without refinement.
        before: How well the edges of the two images lined up before registration, from 0 to 1.
        after: How well the edges line up after registration, from 0 to 1.
        overlap: The fraction of the smaller image, or of its mask, that lies inside the other
            image.
        failure: The reason why the registration has probably failed, or None.
    """

    transform: str
    metric: str
    before: float
    after: float
    overlap: float
    failure: str | None = None


class Alignment:
    """The result of a registration: a mapping from the fixed scan's world to the moving scan's.

    Get an alignment from `register` or `load_alignment` instead of constructing one.

    Args:
        steps: The matrices and mappings that are applied to a point of the fixed world, in order.
        fixed: The voxel grid of the fixed scan, or None if it is unknown.
        moving: The voxel grid of the moving scan, or None if it is unknown.
        report: The quality of the registration, if it is known.

    Attributes:
        report: A `Report`, or None if the alignment was loaded from another tool's files.
    """

    def __init__(
        self,
        steps: Sequence[TransformStep],
        fixed: VoxelGrid | None,
        moving: VoxelGrid | None,
        report: Report | None = None,
    ) -> None:
        self._steps = list(steps)
        self._grids = {"fixed": fixed, "moving": moving}
        self._inverse: Alignment | None = None
        # Messages call the scans by the names that the user knows, so `inverse` swaps these.
        self._side_names = "fixed", "moving"
        self.report = report

    @property
    def ndim(self) -> int:
        """The number of coordinates of a point, 2 or 3. It is 3 for slices stored as (X, Y, 1)."""
        return len(self.matrix) - 1

    @property
    def is_linear(self) -> bool:
        """Whether the alignment has no deformation, so that `matrix` describes it completely."""
        return all(isinstance(step, Tensor) for step in self._steps)

    @property
    def matrix(self) -> Tensor:
        """The linear part, as a (ndim + 1, ndim + 1) matrix from the fixed to the moving world."""
        return linear_part(self._steps).clone()

    @property
    def mapping(self) -> Mapping:
        """The whole alignment as a `stn.geometry.Mapping` between the two scans' tensors.

        `mapping.sample(moving.values[None, None], fixed.size)` is the aligned image.
        """
        first = self._grid("fixed").normalized_to_world
        last = self._grid("moving").normalized_to_world.inverse()
        return as_mapping([first, *self._steps, last], dtype=torch.float32)

    def apply(self, scan_or_path: ScanLike, labels: bool = False, *, fill: float = 0.0) -> Scan:
        """Resample a scan from the moving world onto the grid of the fixed scan.

        Args:
            scan_or_path: A path, a `Scan`, a tensor or an array. A scan in the moving world may
                have any grid. An ordinary image or a tensor has no position in the world, so it
                must have the size of the moving scan.
            labels: Whether to use nearest-neighbor instead of linear interpolation, so that
                values are never blended. This is always done for boolean values, and for NIfTI
                files whose header marks them as labels.
            fill: The value of positions more than half a voxel outside the input, in the units of
                the input's values.

        Returns:
            The resampled scan, with the fixed scan's size and the input's dtype and scaling.

        Raises:
            stn.InputError: If the input can't be read or is not in the moving world, if the fixed
                grid is unknown, or if `fill` is not finite for an integer scan.
        """
        scan, fixed = as_scan("scan_or_path", scan_or_path, labels), self._grid("fixed")
        if moving := self._grids["moving"]:
            scan = in_world_of(moving, scan, "the input", f"the {self._side_names[1]} scan")
        elif scan.ndim != self.ndim or (scan._grid.world == "pixels") != (fixed.world == "pixels"):
            raise InputError(
                f"the input ({scan._grid}) is not in the coordinate system of this {self.ndim}D "
                f"alignment; also pass the {self._side_names[1]} scan, as {self._side_names[1]}="
            )
        if not (math.isfinite(fill) or scan._storage.dtype.startswith("float")):
            raise InputError(f"fill must be finite for a scan of {scan._storage.dtype}, got {fill}")
        return _sampling.resample(scan, self._steps, fixed, fill)

    def to_moving(self, points: Any) -> Tensor:
        """Transform points from the fixed world to the moving world.

        World coordinates are RAS millimeters for a NIfTI file. For an ordinary image or a tensor
        they are pixels, (x, y[, z]), with (0, 0) at the center of the first pixel.

        Args:
            points: A tensor, array or list of shape (P, ndim), in the fixed world.

        Returns:
            A float64 tensor of the same shape. A point with a non-finite coordinate gives NaN.

        Raises:
            stn.InputError: If the last axis of `points` doesn't have the size `ndim`.
        """
        given = torch.as_tensor(points, dtype=torch.float64).detach()
        if given.dim() == 0 or given.shape[-1] != self.ndim:
            raise InputError(f"points must have shape (P, {self.ndim}), got {tuple(given.shape)}")
        flat = given.reshape(-1, self.ndim).cpu()
        is_finite = flat.isfinite().all(-1)
        mapped = torch.full_like(flat, math.nan)
        if is_finite.any():
            mapped[is_finite] = _transform_points(self._steps, flat[is_finite])
            self._warn_of_inverse_errors(flat[is_finite], mapped[is_finite])
        return mapped.reshape(given.shape).to(given.device)

    def to_fixed(self, points: Any) -> Tensor:
        """Transform points from the moving world to the fixed world.

        A `RegistrationWarning` is issued if the deformation has no exact inverse at some points.

        Args:
            points: A tensor, array or list of shape (P, ndim), in the moving world. See
                `to_moving` for the units.

        Returns:
            A float64 tensor of the same shape. A point with a non-finite coordinate gives NaN.

        Raises:
            stn.InputError: If the last axis of `points` doesn't have the size `ndim`.
        """
        return self.inverse().to_moving(points)

    def inverse(self) -> Alignment:
        """Return the inverse alignment, in which the fixed and moving scans swap roles."""
        if self._inverse is None:
            fixed, moving = self._grids.values()
            self._inverse = Alignment(inverted(self._steps), moving, fixed, self.report)
            self._inverse._side_names = self._side_names[::-1]
        return self._inverse

    def jacobian(self) -> Scan:
        """Compute the Jacobian determinant at each voxel of the fixed grid.

        The determinant is the local ratio of moving volume to fixed volume. It is above 1 where a
        structure is larger in the moving scan, and 0 or less where the mapping folds.

        Returns:
            A float32 scan with the size of the fixed scan.

        Raises:
            stn.InputError: If the fixed grid is unknown.
        """
        grid = self._grid("fixed")
        return Scan._from_parts(_sampling.determinants(self._steps, grid), grid, Storage("float32"))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the alignment in a folder, which `load_alignment` can read.

        This writes `alignment.json` and a transform file for ITK and ANTs: `forward.mat` for a
        linear alignment, and `forward.nii.gz` otherwise. An alignment that was saved in the folder
        earlier is replaced, but other files are never replaced.

        Args:
            folder: The output folder. It is created if necessary.

        Raises:
            stn.InputError: If the folder has a transform file but no `alignment.json`, or if the
                fixed grid is unknown.
        """
        path = Path(folder).expanduser()
        holds_alignment = (path / DESCRIPTION_FILE).is_file()
        for name in () if holds_alignment else FILES:
            if (path / name).exists():
                raise InputError(
                    f"{path / name} exists and is not part of a saved alignment; "
                    "move it, or save to another folder"
                )
        with Outputs(overwrite=holds_alignment).writing(path, FILES) as scratch:
            self._write(scratch)

    def __repr__(self) -> str:
        kind = "linear" if self.is_linear else "deformable"
        return f"Alignment({kind}, fixed={self._grids['fixed']}, moving={self._grids['moving']})"

    def _grid(self, side: str) -> VoxelGrid:
        if (grid := self._grids[side]) is None:
            name = self._side_names[side == "moving"]
            raise InputError(
                f"ITK transform files don't store the grid of the {name} scan; "
                f"pass that scan as {name}="
            )
        return grid

    def _warn_of_inverse_errors(self, points: Tensor, mapped: Tensor) -> None:
        grid = self._grids["fixed"] or self._grids["moving"]
        if self.is_linear or self._side_names[0] == "fixed" or grid is None:
            return
        errors = (_transform_points(inverted(self._steps), mapped) - points).norm(dim=-1)
        if missed := int((errors > 0.1 * grid.spacing.min()).sum()):
            warnings.warn(
                f"{missed:,} of {len(points):,} points have no exact match under the inverse "
                "transform, because the displacement field folds or ends there; their error is up "
                f"to {errors.max():.3g} in world units",
                RegistrationWarning,
                stacklevel=4,
            )

    def _write(self, folder: Path) -> None:
        fixed, moving = self._grid("fixed"), self._grids["moving"]
        steps = [fixed.world_to_itk, *self._steps, fixed.world_to_itk]
        if self.is_linear:
            _itk.write_matrix(folder / MATRIX_FILE, linear_part(steps))
        else:
            # ITK reads a field of size (X, Y, 1) as 2D, so a slice's field gets a second plane.
            size = (*fixed.size[:-1], max(fixed.size[-1], 2))
            grid = dataclasses.replace(fixed, size=size)
            shifts = _sampling.displacements_of(steps, _itk.in_itk_world(grid))
            _itk.write_field(folder / FIELD_FILE, shifts, grid)
        description = {
            "format": FORMAT_VERSION,
            "forward": MATRIX_FILE if self.is_linear else FIELD_FILE,
            "matrix": self.matrix.tolist(),
            "fixed": fixed.to_dict(),
            "moving": moving and moving.to_dict(),
            "report": self.report and dataclasses.asdict(self.report),
        }
        write_text(folder / DESCRIPTION_FILE, json.dumps(description))


def _transform_points(steps: Sequence[TransformStep], points: Tensor) -> Tensor:
    for step in steps:
        if isinstance(step, Tensor):
            points = apply_matrix(step, points)
        else:
            points = step.to_input(points[None])[0]
    return points
