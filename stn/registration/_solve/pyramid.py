"""Resolution pyramids of the images that the optimizer aligns.

Each image has intensities scaled to [0, 1] and a position in world coordinates.

Small matrices are NumPy arrays, because a NumPy call has much less overhead than a torch call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._grid import VoxelGrid

_MIN_SIDE = 4  # Downsampling never makes an axis shorter than this many voxels.
# Alignments are scored at a moderate resolution: the coarsest pyramid level that has at least
# `_EVALUATION_SIDE[ndim] ** ndim` voxels.
_EVALUATION_SIDE = {2: 56, 3: 32}
# A crop's sides are multiples of this number. Its pyramid then halves them exactly, and similar
# images get the same sizes, for which the operators have already cached their plans.
_CROP_STEP = 8

Reorder = Callable[[np.ndarray], np.ndarray]


def total(values: Tensor) -> float:
    """Sum all values precisely, in an order that doesn't depend on the number of threads.

    Each row is summed on the tensor's device. The row sums are then added in float64 on the CPU,
    because some devices have no float64.
    """
    return float(np.add.reduce(values.sum(-1).numpy(force=True), None, float))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return the sum of the products of two long arrays, computed on the calling thread.

    For long arrays, `a @ b` wakes the threads of NumPy's BLAS library. They then busy-wait on the
    cores that torch's threads need, and the result's rounding depends on their number.
    """
    return float(np.einsum("...i,...i", a, b).sum())


def project(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply an affine or projective matrix to points (..., ndim)."""
    mapped = points @ matrix[:, :-1].T + matrix[:, -1]
    return mapped[..., :-1] / mapped[..., -1:]


def has_perspective(matrices: np.ndarray) -> bool:
    return bool(np.abs(matrices[..., -1, :-1]).max() > 1e-12)


def tangent(matrix: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the affine matrix that agrees with `matrix` at `point`, in value and derivative."""
    result, mapped = np.eye(len(matrix)), project(matrix, point)
    depth = matrix[-1, :-1] @ point + matrix[-1, -1]
    result[:-1, :-1] = (matrix[:-1, :-1] - np.outer(mapped, matrix[-1, :-1])) / depth
    result[:-1, -1] = mapped - result[:-1, :-1] @ point
    return result


def as_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(array.astype(np.float32))
    return tensor if like.is_cpu else tensor.to(like.device)


def resized(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resample float32 `values` to `size` voxels, keeping the same field of view."""
    if tuple(values.shape[2:]) == tuple(size):
        return values
    identity = as_tensor(np.eye(len(size), len(size) + 1)[None], values)
    return SF.warp(values, identity, size, padding_mode="border")


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An image at one resolution of its pyramid.

    Attributes:
        values: The image, of shape (1, 1, *size).
        mask: Optional weights from 0 to 1, with the same shape.
        grid: The position of the voxels in the world.
    """

    values: Tensor
    mask: Tensor | None
    grid: VoxelGrid

    @functools.cached_property
    def size(self) -> tuple[int, ...]:
        return tuple(self.values.shape[2:])

    @functools.cached_property
    def ndim(self) -> int:
        return self.values.dim() - 2

    @functools.cached_property
    def to_world(self) -> np.ndarray:
        """The matrix from normalized to world coordinates, which is the same at all levels."""
        return self.grid.normalized_to_world.numpy()

    @property
    def center(self) -> np.ndarray:
        return self.to_world[:-1, -1]

    @functools.cached_property
    def from_world(self) -> np.ndarray:
        return np.linalg.inv(self.to_world)

    @functools.cached_property
    def voxels_to_world(self) -> np.ndarray:
        """The matrix from voxel coordinates in (x, y[, z]) order to world coordinates."""
        return self.grid.affine.numpy()[:, [*reversed(range(self.ndim)), self.ndim]]

    @functools.cached_property
    def world_to_voxels(self) -> np.ndarray:
        return np.linalg.inv(self.voxels_to_world)

    def world_points(self) -> np.ndarray:
        """Return the position of each voxel, with the shape (*size, ndim)."""
        return project(self.grid.affine.numpy(), np.moveaxis(np.indices(self.size), 0, -1))

    @functools.cached_property
    def spacing(self) -> np.ndarray:
        """The voxel spacing in world units, in the order of the tensor's axes."""
        return np.array([math.hypot(*axis) for axis in self.grid.affine.T[:-1].tolist()])

    @functools.cached_property
    def axis_scales(self) -> np.ndarray:
        """The smallest voxel spacing, in voxels of each axis. It is below 1 for thick slices."""
        return self.spacing.min() / self.spacing

    @functools.cached_property
    def volume(self) -> float:
        """The volume inside the mask, in world units. Without a mask, the whole image counts."""
        return float(abs(np.linalg.det(self.to_world)) * 2**self.ndim * self.valid_fraction)

    @functools.cached_property
    def valid_fraction(self) -> float:
        return 1 if self.mask is None else total(self.mask) / self.mask.numel()

    @property
    def valid(self) -> Tensor:
        return torch.ones_like(self.values) if self.mask is None else self.mask

    def theta(self, matrices: np.ndarray, onto: PyramidLevel) -> Tensor:
        """Convert `matrices` to the `theta` with which `warp` resamples this image onto `onto`.

        `matrices` is one matrix or a batch. Each maps the world coordinates of `onto` to those of
        this image. The result uses normalized coordinates.
        """
        thetas = (self.from_world @ matrices @ onto.to_world).reshape(-1, *self.to_world.shape)
        return as_tensor(thetas if has_perspective(thetas) else thetas[:, :-1], self.values)

    def warped(self, theta: Tensor, onto: PyramidLevel) -> Tensor:
        return SF.warp(self.values, theta, onto.size, padding_mode="border")

    def overlap_weights(self, theta: Tensor, onto: PyramidLevel) -> Tensor:
        """Warp this image's mask onto the grid of `onto`, and multiply it by the mask of `onto`.

        The result is 0 where a voxel lies outside this image or outside either mask. An image
        without a mask is treated as having a mask of ones.
        """
        inside = SF.warp(self.valid, theta, onto.size)
        return inside if onto.mask is None else inside.mul_(onto.mask)

    def size_with(self, spacing: float) -> list[int]:
        """Return the size at a voxel spacing of about `spacing`. No axis gains voxels."""
        return [
            min(n, max(round(n * step / spacing), _MIN_SIDE))
            for n, step in zip(self.size, self.spacing.tolist(), strict=True)
        ]

    def downsampled(self, spacing: float) -> PyramidLevel:
        size = self.size_with(spacing)
        sigma = [0.35 * math.sqrt((n / m) ** 2 - 1) for n, m in zip(self.size, size, strict=True)]

        def downsample(values: Tensor) -> Tensor:
            return resized(SF.gaussian_blur(values, sigma, truncate=2.5), size)

        grid = self.grid.resized(size)
        if self.mask is None:
            return PyramidLevel(downsample(self.values), None, grid)
        # Weight the blur by the mask, so that masked-out values don't leak into valid voxels.
        mask = downsample(self.mask)
        weights = self.mask + 1e-4
        return PyramidLevel(downsample(self.values * weights) / (mask + 1e-4), mask, grid)

    def cropped_to_mask(self) -> PyramidLevel:
        if self.mask is None:
            return self
        inside, box = (self.mask > 0).cpu().numpy()[0, 0], []
        for axis in range(self.ndim):
            (found,) = inside.any(tuple(set(range(self.ndim)) - {axis})).nonzero()
            start, side = max(int(found[0]) - 2, 0), self.size[axis]
            length = min(_CROP_STEP * math.ceil((found[-1] + 3 - start) / _CROP_STEP), side)
            start = min(start, side - length)
            box.append(slice(start, start + length))
        values, mask = (x[:, :, *box].contiguous() for x in (self.values, self.mask))
        corner = [side.start for side in box]
        return PyramidLevel(values, mask, self.grid.cropped(corner, values.shape[2:]))


class ImagePyramid:
    """A lazily built resolution pyramid, in which each level doubles the voxel spacing.

    Level 0 is the original image. If one axis has a larger spacing than the others, it keeps its
    resolution until the other axes have been downsampled to that spacing.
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
        """Return the index of the coarsest level with at least `side ** ndim` voxels in its mask.

        If no level has that many voxels, return 0.
        """
        level, min_voxels = 0, side**self.finest.ndim / self.finest.valid_fraction
        while True:
            coarser = math.prod(self[level].size_with(self.spacing_at(level + 1)))
            if not min_voxels <= coarser < math.prod(self[level].size):
                return level
            level += 1

    def finest_within(self, voxels: int) -> int:
        """Return the index of the finest level that has at most `voxels` voxels."""
        level = 0
        while self[level].values.numel() > voxels:
            level += 1
        return level

    @functools.cached_property
    def cropped(self) -> ImagePyramid:
        """This pyramid, cropped to its mask's bounding box plus a margin, if it has a mask."""
        if self.finest.mask is None:
            return self
        return ImagePyramid(self.finest.cropped_to_mask())

    def level_matching(self, other: ImagePyramid, level: int, matrix: np.ndarray) -> int:
        """Return the level of this pyramid whose resolution best matches `other[level]`.

        `matrix` maps the world coordinates of `other` to those of this image. Its scale factor is
        taken into account when the resolutions are compared.
        """
        scale = scale_at(matrix, other.finest.center)
        return self.level_nearest(other.spacing_at(level) * scale)


def scale_at(matrix: np.ndarray, point: np.ndarray) -> float:
    """Return the factor by which `matrix` enlarges lengths near `point`."""
    # A homography's Jacobian determinant is its own determinant over depth ** (ndim + 1).
    ndim, depth = len(point), abs(float(matrix[-1, :-1] @ point + matrix[-1, -1]))
    scale = abs(np.linalg.det(matrix)) ** (1 / ndim) / max(depth ** (1 + 1 / ndim), 1e-300)
    return float(min(max(scale, 1e-6), 1e6))


@dataclass(frozen=True)
class PyramidPair:
    """The pyramids of the fixed and the moving image.

    A `matrix` passed to a method maps fixed world coordinates to moving world coordinates.
    """

    fixed: ImagePyramid
    moving: ImagePyramid
    # The results of `evidence_for`, by the bytes of the matrix. Several stages need the same one.
    evidence: dict[bytes, tuple[float, float]] = field(
        default_factory=dict, init=False, compare=False
    )

    @property
    def ndim(self) -> int:
        return self.fixed.finest.ndim

    @property
    def swapped(self) -> PyramidPair:
        return PyramidPair(self.moving, self.fixed)

    @functools.cached_property
    def evaluation_level(self) -> int:
        """The index of the fixed image's pyramid level at which alignments are scored."""
        return self.fixed.coarsest_with(_EVALUATION_SIDE[self.ndim])

    def at(self, level: int, matrix: np.ndarray) -> tuple[PyramidLevel, PyramidLevel]:
        return self.fixed[level], self.moving[self.moving.level_matching(self.fixed, level, matrix)]

    def on_smaller(self, matrix: np.ndarray) -> tuple[PyramidPair, Reorder]:
        """Return this pair, with the two images swapped if the moving image is much smaller.

        The images are swapped if the moving image covers less than half the fixed image's volume.
        The similarity is computed on the fixed image's grid, so the swap leaves fewer voxels
        outside the overlap. The fixed image of the returned pair is cropped to its mask.

        The second result is a function that converts a matrix for use with the returned pair, or
        back. It inverts the matrix if the images were swapped.
        """
        shown = self.fixed.finest.volume * scale_at(matrix, self.fixed.finest.center) ** self.ndim
        if self.moving.finest.volume < 0.5 * shown:
            return PyramidPair(self.moving.cropped, self.fixed), np.linalg.inv
        return PyramidPair(self.fixed.cropped, self.moving), np.asarray
