"""Where the voxels of a scan lie.

Three kinds of coordinates meet here. An index counts voxels, in the order of an array's axes.
The world is what users see. Normalized coordinates are those of `stn.geometry`: from -1 to 1,
with the last axis first. Matrices between them are square, float64 and on the CPU.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor

from stn._base.errors import InputError

# "unoriented" is a NIfTI file with neither qform nor sform: it has millimeters, but no left.
World = Literal["ras", "unoriented", "pixels"]
DESCRIPTIONS = {
    "ras": "a scan placed in the world",
    "unoriented": "a scan whose header gives no orientation",
    "pixels": "a picture or array with no place in the world",
}


def identity(ndim: int) -> Tensor:
    return torch.eye(ndim + 1, dtype=torch.float64, device="cpu")


def transformed(matrix: Tensor, points: Tensor) -> Tensor:
    """Points (..., ndim) under a square matrix, in float64 on the CPU."""
    return points.to("cpu", torch.float64) @ matrix[:-1, :-1].T + matrix[:-1, -1]


def checked_matrix(name: str, matrix: Any, ndim: int | None = None) -> Tensor:
    """`matrix` as a tensor, if it is an affine matrix that has an inverse."""
    matrix = torch.as_tensor(matrix, dtype=torch.float64).detach().cpu().clone()
    shapes = [(n + 1, n + 1) for n in ([ndim] if ndim else [2, 3])]
    if tuple(matrix.shape) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise InputError(f"{name} must have shape {expected}, got {tuple(matrix.shape)}")
    axes = matrix[:-1, :-1] / matrix[:-1, :-1].norm(dim=0)
    is_affine = matrix[-1].allclose(identity(len(axes))[-1])
    if not (is_affine and matrix.isfinite().all() and axes.det().abs() > 1e-6):
        raise InputError(f"{name} must be affine, finite and invertible, got {matrix.tolist()}")
    return matrix


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """`affine` takes an index to the world. `code` and `unit` are kept for NIfTI headers."""

    size: tuple[int, ...]
    affine: Tensor
    world: World = "ras"
    code: int = 1
    unit: str = "mm"

    @staticmethod
    def of_pixels(size: tuple[int, ...]) -> Grid:
        """The world of a picture or a tensor is (x, y[, z]) in pixels, x along the last axis."""
        ndim = len(size)
        return Grid(size, identity(ndim)[[*reversed(range(ndim)), ndim]], "pixels")

    @property
    def ndim(self) -> int:
        return len(self.size)

    @property
    def spacing(self) -> Tensor:
        return self.affine[:-1, :-1].norm(dim=0)

    @property
    def thin_axis(self) -> int | None:
        """Of a slice: the axis that is one voxel long."""
        return self.size.index(1) if self.ndim == 3 and 1 in self.size else None

    @property
    def normalized_to_index(self) -> Tensor:
        sides = torch.tensor(self.size, dtype=torch.float64, device="cpu")
        matrix = identity(self.ndim)
        matrix[:-1, :-1] = torch.diag(sides / 2).flip(1)
        matrix[:-1, -1] = (sides - 1) / 2
        return matrix

    @property
    def normalized_to_world(self) -> Tensor:
        return self.affine @ self.normalized_to_index

    @property
    def world_to_itk(self) -> Tensor:
        """ITK takes NIfTI's RAS to LPS, and pixels as they are. This is its own inverse."""
        matrix = identity(self.ndim)
        if self.world != "pixels":
            matrix[0, 0] = matrix[1, 1] = -1
        return matrix

    def rows(self, start: int, stop: int) -> Grid:
        """A part of the grid, cut along its first axis. It may reach beyond the ends."""
        affine = self.affine.clone()
        affine[:, -1] += start * affine[:, 0]
        return dataclasses.replace(self, size=(stop - start, *self.size[1:]), affine=affine)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"affine": self.affine.tolist()}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> Grid:
        size = tuple(int(side) for side in stored["size"])
        if stored["world"] not in DESCRIPTIONS or min(size) < 1:
            raise ValueError(f"a grid of {size} in the world {stored['world']!r}")
        affine = checked_matrix("affine", stored["affine"], len(size))
        return Grid(size, affine, stored["world"], int(stored["code"]), str(stored["unit"]))

    def __str__(self) -> str:
        return "x".join(map(str, self.size))
