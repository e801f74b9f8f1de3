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
from stn.registration._grid import Grid, transformed
from stn.registration._scan import Scan, ScanLike, as_scan, in_world_of
from stn.registration._steps import Step, as_mapping, inverted, linear_part

DESCRIPTION, FIELD, MATRIX = FILES = "alignment.json", "forward.nii.gz", "forward.mat"
FORMAT = 1


class RegistrationWarning(UserWarning):
    """A registration has probably failed, or its inverse misses some points."""


@dataclasses.dataclass(frozen=True)
class Report:
    """How a registration went.

    Attributes:
        transform: the kind that was fitted.
        metric: the measure that was used, or "network" for a checkpoint's own answer.
        before: how well the images' edges lined up as they lay, from 0 to 1.
        after: the same once they are aligned.
        overlap: the share of the smaller image, or of its mask, that lies inside the other.
        failure: why the registration has probably failed, or None.
    """

    transform: str
    metric: str
    before: float
    after: float
    overlap: float
    failure: str | None = None


class Alignment:
    """Which point of the moving scan matches each point of the fixed one.

    `register` and `load_alignment` make it.

    Attributes:
        report: a `Report`, or None for another tool's files.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        fixed: Grid | None,
        moving: Grid | None,
        report: Report | None = None,
    ) -> None:
        self._steps = list(steps)
        self._grids = {"fixed": fixed, "moving": moving}
        self._inverse: Alignment | None = None
        self._sides = "fixed", "moving"  # as the caller knows them; `inverse` swaps them
        self.report = report

    @property
    def ndim(self) -> int:
        """The axes of the world, and of points. Slices stored as (X, Y, 1) have 3."""
        return len(self.matrix) - 1

    @property
    def is_linear(self) -> bool:
        """Whether `matrix` is all of it."""
        return all(isinstance(step, Tensor) for step in self._steps)

    @property
    def matrix(self) -> Tensor:
        """The linear part, (ndim + 1, ndim + 1), from the fixed world to the moving one."""
        return linear_part(self._steps).clone()

    @property
    def mapping(self) -> Mapping:
        """The same as a `stn.geometry.Mapping`, between the two scans' tensors.

        `mapping.sample(moving.values[None, None], fixed.size)` is the aligned image.
        """
        first = self._grid("fixed").normalized_to_world
        last = self._grid("moving").normalized_to_world.inverse()
        return as_mapping([first, *self._steps, last], dtype=torch.float32)

    def apply(self, scan_or_path: ScanLike, labels: bool = False, *, fill: float = 0.0) -> Scan:
        """Carry a scan from the moving world onto the fixed grid. It keeps its type and scaling.

        Args:
            scan_or_path: any scan in the moving world, on any grid. A picture or a tensor must
                have the moving scan's size.
            labels: take the nearest voxel, so that values are never blended. Booleans, and NIfTI
                files whose header says that they are labels, are always taken so.
            fill: what lies more than half a voxel beyond the scan's edge.
        """
        scan, fixed = as_scan("scan_or_path", scan_or_path, labels), self._grid("fixed")
        if moving := self._grids["moving"]:
            scan = in_world_of(moving, scan, "the input", f"the {self._sides[1]} scan")
        elif scan.ndim != self.ndim or (scan._grid.world == "pixels") != (fixed.world == "pixels"):
            raise InputError(
                f"the input ({scan._grid}) doesn't lie in the world of this {self.ndim}D "
                f"alignment; give the {self._sides[1]} scan too, with {self._sides[1]}="
            )
        if not (math.isfinite(fill) or scan._storage.dtype.startswith("float")):
            raise InputError(f"fill must be finite for a scan of {scan._storage.dtype}, got {fill}")
        return _sampling.resampled(scan, self._steps, fixed, fill)

    def to_moving(self, points: Any) -> Tensor:
        """Where points (P, ndim) of the fixed world lie in the moving one, in float64.

        The world of a NIfTI file is RAS millimeters. That of a picture or a tensor is pixels,
        (x, y[, z]), with (0, 0) at the first pixel's center.
        """
        given = torch.as_tensor(points, dtype=torch.float64).detach()
        if given.dim() == 0 or given.shape[-1] != self.ndim:
            raise InputError(f"points must have shape (P, {self.ndim}), got {tuple(given.shape)}")
        flat = given.reshape(-1, self.ndim).cpu()
        known = flat.isfinite().all(-1)
        found = torch.full_like(flat, math.nan)
        if known.any():
            found[known] = _carried(self._steps, flat[known])
            self._warn_of_misses(flat[known], found[known])
        return found.reshape(given.shape).to(given.device)

    def to_fixed(self, points: Any) -> Tensor:
        """Where points (P, ndim) of the moving world lie in the fixed one; see `to_moving`."""
        return self.inverse().to_moving(points)

    def inverse(self) -> Alignment:
        """The alignment with the two scans' parts exchanged."""
        if self._inverse is None:
            fixed, moving = self._grids.values()
            self._inverse = Alignment(inverted(self._steps), moving, fixed, self.report)
            self._inverse._sides = self._sides[::-1]
        return self._inverse

    def jacobian(self) -> Scan:
        """The Jacobian's determinant on the fixed grid: moving volume over fixed volume.

        It is above 1 where the moving scan is larger, and 0 or less where the mapping folds.
        """
        grid = self._grid("fixed")
        return Scan._of(_sampling.determinants(self._steps, grid), grid, Storage("float32"))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `alignment.json`, and `forward.nii.gz`, or `forward.mat` if it is linear.

        ITK and ANTs read the forward file, and `load_alignment` the folder. An alignment saved
        there before is replaced, but no other file.
        """
        place = Path(folder).expanduser()
        holds_alignment = (place / DESCRIPTION).is_file()
        for name in () if holds_alignment else FILES:
            if (place / name).exists():
                raise InputError(f"{place / name} is not part of a saved alignment; move it away")
        with Outputs(overwrite=holds_alignment).writing(place, FILES) as scratch:
            self._write(scratch)

    def __repr__(self) -> str:
        kind = "linear" if self.is_linear else "deformable"
        return f"Alignment({kind}, fixed={self._grids['fixed']}, moving={self._grids['moving']})"

    def _grid(self, side: str) -> Grid:
        if (grid := self._grids[side]) is None:
            name = self._sides[side == "moving"]
            raise InputError(f"ITK's files don't hold the {name} scan's grid; give it with {name}=")
        return grid

    def _warn_of_misses(self, points: Tensor, found: Tensor) -> None:
        grid = self._grids["fixed"] or self._grids["moving"]
        if self.is_linear or self._sides[0] == "fixed" or grid is None:
            return
        gaps = (_carried(inverted(self._steps), found) - points).norm(dim=-1)
        if missed := int((gaps > 0.1 * grid.spacing.min()).sum()):
            warnings.warn(
                f"{missed:,} of {len(points):,} points have no exact match, as the field folds or "
                f"ends there; they are up to {gaps.max():.3g} off",
                RegistrationWarning,
                stacklevel=4,
            )

    def _write(self, folder: Path) -> None:
        fixed, moving = self._grid("fixed"), self._grids["moving"]
        steps = [fixed.world_to_itk, *self._steps, fixed.world_to_itk]
        if self.is_linear:
            _itk.write_matrix(folder / MATRIX, linear_part(steps))
        else:
            # ITK takes a field of (X, Y, 1) for a 2D one, so a slice's gets a second plane.
            size = (*fixed.size[:-1], max(fixed.size[-1], 2))
            grid = dataclasses.replace(fixed, size=size)
            shifts = _sampling.shifts_of(steps, _itk.in_itk_world(grid))
            _itk.write_field(folder / FIELD, shifts, grid)
        description = {
            "format": FORMAT,
            "forward": MATRIX if self.is_linear else FIELD,
            "matrix": self.matrix.tolist(),
            "fixed": fixed.to_dict(),
            "moving": moving and moving.to_dict(),
            "report": self.report and dataclasses.asdict(self.report),
        }
        write_text(folder / DESCRIPTION, json.dumps(description))


def _carried(steps: Sequence[Step], points: Tensor) -> Tensor:
    for step in steps:
        if isinstance(step, Tensor):
            points = transformed(step, points)
        else:
            points = step.to_input(points[None])[0]
    return points
