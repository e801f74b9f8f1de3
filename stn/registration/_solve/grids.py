"""Images for the optimizer: scaled to [0, 1], placed in the world, and in resolution pyramids.

Small matrices are NumPy arrays, because a NumPy call has much less overhead than a torch call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF

_MIN_SIDE = 4  # Downsampling never makes an axis shorter than this many voxels.


def from_voxels(size: Sequence[int]) -> np.ndarray:
    """Return the matrix from voxel coordinates to normalized coordinates, both with x first."""
    sides = np.array(size[::-1], dtype=float)
    matrix = np.diag([*(2 / sides), 1.0])
    matrix[:-1, -1] = 1 / sides - 1
    return matrix


def as_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array.astype(np.float32)).to(like.device)


def resized(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resample `values` to `size` voxels, keeping the same field of view."""
    if tuple(values.shape[2:]) == tuple(size):
        return values
    identity = torch.eye(len(size), len(size) + 1, dtype=values.dtype, device=values.device)
    return SF.warp(values, identity[None], size, padding_mode="border")


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An image at one resolution of its pyramid.

    Attributes:
        values: The image, of shape (1, 1, *size).
        mask: Optional weights from 0 to 1, with the same shape.
        to_world: The matrix from normalized to world coordinates, which is the same at all levels.
    """

    values: Tensor
    mask: Tensor | None
    to_world: np.ndarray

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.values.shape[2:])

    @property
    def ndim(self) -> int:
        return self.values.dim() - 2

    @functools.cached_property
    def from_world(self) -> np.ndarray:
        return np.linalg.inv(self.to_world)

    @functools.cached_property
    def voxels_to_world(self) -> np.ndarray:
        return self.to_world @ from_voxels(self.size)

    @functools.cached_property
    def spacing(self) -> np.ndarray:
        """The voxel spacing in world units, in the order of the tensor's axes."""
        return np.linalg.norm(self.voxels_to_world[:-1, :-1], axis=0)[::-1]

    @functools.cached_property
    def volume(self) -> float:
        """The volume of the mask in world units, or of the whole image if it has no mask."""
        field_of_view = abs(np.linalg.det(self.to_world)) * 2**self.ndim
        return float(
            field_of_view if self.mask is None else field_of_view * self.mask.mean().item()
        )

    @functools.cached_property
    def valid(self) -> Tensor:
        return torch.ones_like(self.values) if self.mask is None else self.mask

    def theta(self, matrices: np.ndarray, onto: PyramidLevel) -> Tensor:
        """Convert world matrices to the normalized `theta` that warps this image onto `onto`.

        `matrices` is one matrix or a batch, and maps the world of `onto` to this image's world.
        """
        thetas = (self.from_world @ matrices @ onto.to_world)[..., :-1, :]
        return as_tensor(thetas.reshape(-1, self.ndim, self.ndim + 1), self.values)

    def warped(self, theta: Tensor, onto: PyramidLevel) -> Tensor:
        return SF.warp(self.values, theta, onto.size, padding_mode="border")

    def overlap_weights(self, theta: Tensor, onto: PyramidLevel) -> Tensor:
        """Return a weight for each voxel of `onto`: 1 inside both images and masks, 0 outside."""
        inside = SF.warp(self.valid, theta, onto.size)
        return inside if onto.mask is None else inside.mul_(onto.mask)

    def downsampled(self, spacing: float) -> PyramidLevel:
        """Downsample to about `spacing`. Axes that are already coarser keep their size."""
        size = [
            min(n, max(round(n * step / spacing), _MIN_SIDE))
            for n, step in zip(self.size, self.spacing, strict=True)
        ]
        sigma = [0.35 * math.sqrt((n / m) ** 2 - 1) for n, m in zip(self.size, size, strict=True)]

        def downsample(values: Tensor) -> Tensor:
            return resized(SF.gaussian_blur(values, sigma, truncate=2.5), size)

        if self.mask is None:
            return PyramidLevel(downsample(self.values), None, self.to_world)
        # Weight the blur by the mask, so that masked-out values don't leak into valid voxels.
        mask = downsample(self.mask)
        weights = self.mask + 1e-4
        return PyramidLevel(downsample(self.values * weights) / (mask + 1e-4), mask, self.to_world)

    def cropped_to_mask(self) -> PyramidLevel:
        if self.mask is None:
            return self
        inside, box = self.mask[0, 0] > 0, []
        for axis in range(self.ndim):
            found = inside.movedim(axis, 0).flatten(1).any(1).nonzero()
            box.append(slice(max(int(found[0]) - 2, 0), int(found[-1]) + 3))
        values, mask = (
            x[0, 0][tuple(box)][None, None].contiguous() for x in (self.values, self.mask)
        )
        corner = np.eye(self.ndim + 1)
        corner[:-1, -1] = [side.start for side in reversed(box)]
        to_voxels = np.linalg.inv(from_voxels(values.shape[2:]))
        return PyramidLevel(values, mask, self.voxels_to_world @ corner @ to_voxels)


class ImagePyramid:
    """A lazily built resolution pyramid, in which each level doubles the voxel spacing.

    Level 0 is the original image. An axis with thick slices is downsampled only after the other
    axes have reached its spacing.
    """

    def __init__(self, finest: PyramidLevel) -> None:
        self.finest = finest
        steps = [step for step, n in zip(finest.spacing, finest.size, strict=True) if n > 1]
        self.spacing = float(min(steps))
        self._levels = [finest]

    def __getitem__(self, level: int) -> PyramidLevel:
        while len(self._levels) <= level:
            self._levels.append(self._levels[-1].downsampled(self.spacing_at(len(self._levels))))
        return self._levels[level]

    def spacing_at(self, level: int) -> float:
        return self.spacing * 2.0**level

    def level_nearest(self, spacing: float) -> int:
        return max(round(math.log2(spacing / self.spacing)), 0)

    def coarsest_with(self, side: float) -> int:
        """Return the coarsest level that has at least `side ** ndim` voxels inside its mask."""
        level, grid = 0, self.finest
        min_voxels = (
            side**grid.ndim * abs(np.linalg.det(grid.to_world)) * 2**grid.ndim / grid.volume
        )
        while min_voxels <= self[level + 1].values.numel() < self[level].values.numel():
            level += 1
        return level

    def matching_level(self, other: ImagePyramid, level: int, matrix: np.ndarray) -> PyramidLevel:
        """Return the level of this pyramid whose resolution best matches `other[level]`.

        `matrix` maps the world of `other` to this image's world, and may change the scale.
        """
        return self[self.level_nearest(other.spacing_at(level) * scale_of(matrix))]


def scale_of(matrix: np.ndarray) -> float:
    return float(abs(np.linalg.det(matrix)) ** (1 / (len(matrix) - 1)))
