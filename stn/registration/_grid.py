"""The position of a scan's voxels in the world.

There are three coordinate systems. An index counts voxels, in the order of the array's axes.
World coordinates are the ones that users see: millimeters or pixels. Normalized coordinates are
those of `stn.geometry`, which run from -1 to 1 and list the last axis first. The matrices that
convert between these systems are homogeneous, float64 and on the CPU.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError

# "unoriented" describes a NIfTI file with neither a qform nor an sform. Its voxel size is known,
# but its orientation, such as which side is left, is not.
World = Literal["ras", "unoriented", "pixels"]
WORLD_DESCRIPTIONS = {
    "ras": "a scan with world coordinates",
    "unoriented": "a scan whose header gives no orientation",
    "pixels": "an image or array with only pixel coordinates",
}


def identity(ndim: int) -> Tensor:
    return torch.eye(ndim + 1, dtype=torch.float64, device="cpu")


def apply_matrix(matrix: Tensor, points: Tensor) -> Tensor:
    """Apply a homogeneous matrix to points (..., ndim). The result is float64 and on the CPU."""
    mapped = points.cpu().double() @ matrix[:, :-1].T + matrix[:, -1]
    return mapped[..., :-1] / mapped[..., -1:]


def is_affine(matrix: Tensor) -> bool:
    return torch.allclose(matrix[-1], identity(len(matrix) - 1)[-1], rtol=1e-5, atol=1e-12)


def checked_matrix(
    name: str, matrix: Any, ndim: int | None = None, *, projective: bool = False
) -> Tensor:
    """Return `matrix` as a float64 tensor, after checking that it is invertible.

    It must also be affine, unless `projective` is true.
    """
    matrix = torch.as_tensor(matrix, dtype=torch.float64).detach().cpu().clone()
    shapes = [(n + 1, n + 1) for n in ([ndim] if ndim else [2, 3])]
    if tuple(matrix.shape) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise InputError(f"{name} must have shape {expected}, got {tuple(matrix.shape)}")
    last_row = identity(len(matrix) - 1)[-1]
    if projective and not is_affine(matrix):
        if not (matrix.isfinite().all() and matrix.det() != 0):
            raise InputError(f"{name} must be finite and invertible, got {matrix.tolist()}")
        return matrix
    axes = matrix[:-1, :-1] / matrix[:-1, :-1].norm(dim=0)
    if not (matrix[-1].allclose(last_row) and matrix.isfinite().all() and axes.det().abs() > 1e-6):
        raise InputError(f"{name} must be affine, finite and invertible, got {matrix.tolist()}")
    matrix[-1] = last_row
    return matrix


def _normalized_to_index(size: Sequence[int]) -> np.ndarray:
    matrix = np.zeros((len(size) + 1,) * 2)
    for axis, side in enumerate(size):
        matrix[axis, -2 - axis], matrix[axis, -1] = side / 2, (side - 1) / 2
    matrix[-1, -1] = 1
    return matrix


@dataclasses.dataclass(frozen=True, eq=False)
class VoxelGrid:
    """A scan's size in voxels, and the `affine` matrix from a voxel index to world coordinates.

    `code` (the qform or sform code) and `unit` are kept for writing NIfTI headers.
    """

    size: tuple[int, ...]
    affine: Tensor
    world: World = "ras"
    code: int = 1
    unit: str = "mm"

    @staticmethod
    def of_pixels(size: tuple[int, ...]) -> VoxelGrid:
        """Return a grid whose world coordinates are pixels, with x along the last axis."""
        ndim = len(size)
        return VoxelGrid(size, identity(ndim)[[*reversed(range(ndim)), ndim]], "pixels")

    @property
    def ndim(self) -> int:
        return len(self.size)

    @property
    def spacing(self) -> Tensor:
        return self.affine[:-1, :-1].norm(dim=0)

    @property
    def slice_axis(self) -> int | None:
        """The axis of length 1 if the grid is a single slice in 3D, otherwise None."""
        return self.size.index(1) if self.ndim == 3 and 1 in self.size else None

    @property
    def normalized_to_index(self) -> Tensor:
        return torch.from_numpy(_normalized_to_index(self.size))

    @property
    def normalized_to_world(self) -> Tensor:
        return self.affine @ self.normalized_to_index

    @property
    def world_to_itk(self) -> Tensor:
        """The matrix from this grid's world coordinates to ITK's coordinates.

        It converts NIfTI's RAS to ITK's LPS, and leaves pixel coordinates unchanged. The matrix is
        its own inverse.
        """
        matrix = identity(self.ndim)
        if self.world != "pixels":
            matrix[0, 0] = matrix[1, 1] = -1
        return matrix

    def rows(self, start: int, stop: int) -> VoxelGrid:
        """Return the part of the grid from index `start` to `stop` along the first axis.

        The range may extend beyond the ends of the grid.
        """
        return self.cropped([start] + [0] * (self.ndim - 1), (stop - start, *self.size[1:]))

    def cropped(self, corner: Sequence[int], size: Sequence[int]) -> VoxelGrid:
        """Return the box of `size` voxels whose first voxel has the index `corner`."""
        affine = self.affine.clone()
        affine[:, -1] = affine @ affine.new_tensor([*corner, 1])
        return dataclasses.replace(self, size=tuple(size), affine=affine)

    def resized(self, size: Sequence[int]) -> VoxelGrid:
        """Return a grid of `size` voxels with the same field of view."""
        scaling = np.eye(self.ndim + 1)
        for axis, (old, new) in enumerate(zip(self.size, size, strict=True)):
            scaling[axis, axis], scaling[axis, -1] = old / new, (old / new - 1) / 2
        affine = self.affine @ torch.from_numpy(scaling)
        return dataclasses.replace(self, size=tuple(size), affine=affine)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"affine": self.affine.tolist()}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> VoxelGrid:
        size = tuple(int(side) for side in stored["size"])
        if stored["world"] not in WORLD_DESCRIPTIONS or min(size) < 1:
            raise ValueError(f"invalid grid with size {size} and world {stored['world']!r}")
        affine = checked_matrix("affine", stored["affine"], len(size))
        return VoxelGrid(size, affine, stored["world"], int(stored["code"]), str(stored["unit"]))

    def __str__(self) -> str:
        return "x".join(map(str, self.size))
