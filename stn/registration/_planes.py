"""Converting between the 3D world coordinates of a single slice and 2D coordinates in its plane."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn.registration._grid import VoxelGrid, apply_matrix, checked_matrix, identity
from stn.registration._sampling import displacements_of
from stn.registration._steps import TransformStep, embed_in_3d, steps_in_3d

_IN_PLANE = [0, 1, 3]  # These rows and columns of a 4x4 matrix don't involve z, the slice normal.


class SlicePlanes:
    """The voxel grids on which the optimizer aligns the fixed and the moving scan.

    If the scans are single slices positioned in 3D space, each gets a 2D grid in its own plane.
    Otherwise, the scans' own grids are used unchanged.
    """

    def __init__(self, fixed: VoxelGrid, moving: VoxelGrid) -> None:
        self.fixed, self.moving = fixed, moving
        self._frames: tuple[Tensor, Tensor] | None = None
        if fixed.slice_axis is not None:
            self._frames = _frames(fixed, moving)
            self.fixed, self.moving = map(_to_2d_grid, (fixed, moving), self._frames)

    def to_scans(self, steps: Sequence[TransformStep]) -> list[TransformStep]:
        """Convert a chain of transforms from optimizer coordinates to the scans' coordinates."""
        return steps_in_3d(steps, *self._frames) if self._frames else list(steps)

    def matrix_from_scans(self, matrix: Tensor) -> Tensor:
        """Convert a matrix from the scans' world coordinates to the optimizer's coordinates."""
        if not self._frames:
            return matrix
        fixed, moving = self._frames
        flat = (moving.inverse() @ matrix @ fixed)[_IN_PLANE][:, _IN_PLANE]
        return checked_matrix("the in-plane part of start", flat, projective=True)

    def points_from_scans(self, fixed: Tensor, moving: Tensor) -> list[Tensor]:
        """Convert each scan's points from its world coordinates to the optimizer's coordinates."""
        if not self._frames:
            return [fixed, moving]
        pairs = zip(self._frames, (fixed, moving), strict=True)
        return [apply_matrix(frame.inverse(), points)[:, :2] for frame, points in pairs]

    def field_from_scans(self, steps: Sequence[TransformStep], matrix: Tensor) -> Tensor:
        """Return a displacement field such that the field followed by `matrix` equals `steps`.

        `steps` is a chain of transforms in the scans' world coordinates. `matrix` and the result
        are in the optimizer's coordinates.
        """
        if not self._frames:
            return displacements_of([*steps, matrix.inverse()], self.fixed)
        fixed, moving = self._frames
        grid = VoxelGrid((*self.fixed.size, 1), embed_in_3d(self.fixed.affine))
        return displacements_of([fixed, *steps, (moving @ embed_in_3d(matrix)).inverse()], grid)[
            :, :, 0, :2
        ]


def identity_steps(fixed: VoxelGrid, moving: VoxelGrid) -> list[TransformStep]:
    """Return the chain of transforms from the fixed to the moving scan, before any alignment.

    This is normally the identity. If both grids are single slices in 3D, the chain instead maps the
    plane of the fixed slice onto the plane of the moving slice.
    """
    planes = SlicePlanes(fixed, moving)
    return planes.to_scans([identity(planes.fixed.ndim)])


def _frames(fixed: VoxelGrid, moving: VoxelGrid) -> tuple[Tensor, Tensor]:
    """Return a rigid matrix for each slice, from in-plane coordinates to world coordinates.

    In-plane coordinates are (x, y, distance along the normal). To get the axes of the moving slice,
    the fixed slice's axes are turned by the smallest rotation that makes the two planes parallel.
    So if the two files store their voxels in different orders, that does not mirror or rotate one
    slice relative to the other.
    """
    axes, other = _axes(fixed), _axes(moving)[:, 2]
    normal = axes[:, 2]
    other = -other if other @ normal < 0 else other
    skew = torch.outer(other, normal) - torch.outer(normal, other)
    tilt = identity(2) + skew + skew @ skew / (1 + other @ normal)  # Rodrigues' rotation formula
    return _frame(axes, fixed), _frame(tilt @ axes, moving)


def _axes(grid: VoxelGrid) -> Tensor:
    """Return a matrix of orthonormal columns: two directions in the slice, and its normal."""
    first, second = (grid.affine[:3, axis] for axis in range(3) if axis != grid.slice_axis)
    normal = torch.linalg.cross(first, second)
    axes = torch.stack([first, torch.linalg.cross(normal, first), normal], dim=1)
    return axes / axes.norm(dim=0)


def _frame(axes: Tensor, grid: VoxelGrid) -> Tensor:
    frame, normal = identity(3), axes[:, 2]
    frame[:3, :3], frame[:3, 3] = axes, normal * (normal @ grid.affine[:3, 3])
    return frame


def _to_2d_grid(grid: VoxelGrid, frame: Tensor) -> VoxelGrid:
    kept = [axis for axis in range(3) if axis != grid.slice_axis]
    affine = (frame.inverse() @ grid.affine)[_IN_PLANE][:, [*kept, 3]]
    return VoxelGrid(tuple(grid.size[axis] for axis in kept), affine)
