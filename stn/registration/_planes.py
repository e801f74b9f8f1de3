"""Slices lie in a world of three axes, but are registered in their own planes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn.registration._grid import Grid, checked_matrix, identity
from stn.registration._sampling import shifts_of
from stn.registration._steps import Step, in_plane, raised

_FLAT = [0, 1, 3]  # the rows and columns of a 3D matrix that don't concern the height


class Planes:
    """Two scans' grids as the optimizer sees them: 2D for slices, and else as they are."""

    def __init__(self, fixed: Grid, moving: Grid) -> None:
        self.fixed, self.moving = fixed, moving
        self._frames: tuple[Tensor, Tensor] | None = None
        if fixed.thin_axis is not None:
            self._frames = _frames(fixed, moving)
            self.fixed, self.moving = map(_flattened, (fixed, moving), self._frames)

    def to_scans(self, steps: Sequence[Step]) -> list[Step]:
        """The optimizer's steps, between the scans' own worlds."""
        return in_plane(steps, *self._frames) if self._frames else list(steps)

    def matrix_from_scans(self, matrix: Tensor) -> Tensor:
        if not self._frames:
            return matrix
        fixed, moving = self._frames
        flat = (moving.inverse() @ matrix @ fixed)[_FLAT][:, _FLAT]
        return checked_matrix("start, within the slices' planes,", flat)

    def field_from_scans(self, steps: Sequence[Step], matrix: Tensor) -> Tensor:
        """The shifts that, followed by the optimizer's `matrix`, do what `steps` do."""
        if not self._frames:
            return shifts_of([*steps, matrix.inverse()], self.fixed)
        fixed, moving = self._frames
        grid = Grid((*self.fixed.size, 1), raised(self.fixed.affine))
        return shifts_of([fixed, *steps, (moving @ raised(matrix)).inverse()], grid)[:, :, 0, :2]


def as_they_lie(fixed: Grid, moving: Grid) -> list[Step]:
    """The steps that move nothing, except to lay one slice on the other."""
    planes = Planes(fixed, moving)
    return planes.to_scans([identity(planes.fixed.ndim)])


def _frames(fixed: Grid, moving: Grid) -> tuple[Tensor, Tensor]:
    """Rigid matrices from (x, y, height) to each world, which lay one slice on the other.

    The moving slice's axes are the fixed one's, tilted as little as they can be. So neither is
    mirrored or turned because of the order in which its voxels are stored.
    """
    axes, other = _axes(fixed), _axes(moving)[:, 2]
    normal = axes[:, 2]
    other = -other if other @ normal < 0 else other
    skew = torch.outer(other, normal) - torch.outer(normal, other)
    tilt = identity(2) + skew + skew @ skew / (1 + other @ normal)  # Rodrigues' formula
    return _frame(axes, fixed), _frame(tilt @ axes, moving)


def _axes(grid: Grid) -> Tensor:
    """Orthonormal columns: two within the slice, and its normal."""
    first, second = (grid.affine[:3, axis] for axis in range(3) if axis != grid.thin_axis)
    normal = torch.linalg.cross(first, second)
    axes = torch.stack([first, torch.linalg.cross(normal, first), normal], dim=1)
    return axes / axes.norm(dim=0)


def _frame(axes: Tensor, grid: Grid) -> Tensor:
    frame, normal = identity(3), axes[:, 2]
    frame[:3, :3], frame[:3, 3] = axes, normal * (normal @ grid.affine[:3, 3])
    return frame


def _flattened(grid: Grid, frame: Tensor) -> Grid:
    kept = [axis for axis in range(3) if axis != grid.thin_axis]
    affine = (frame.inverse() @ grid.affine)[_FLAT][:, [*kept, 3]]
    return Grid(tuple(grid.size[axis] for axis in kept), affine)
