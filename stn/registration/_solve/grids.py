"""Images as the optimizer holds them: from 0 to 1, placed in the world, and at several sizes.

Small matrices are numpy's, whose calls cost a fraction of torch's.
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

_SHORTEST_SIDE = 4  # no level shrinks an axis below this


def from_voxels(size: Sequence[int]) -> np.ndarray:
    """The matrix from voxel coordinates to normalized ones. Both have x first."""
    sides = np.array(size[::-1], dtype=float)
    matrix = np.diag([*(2 / sides), 1.0])
    matrix[:-1, -1] = 1 / sides - 1
    return matrix


def as_tensor(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array.astype(np.float32)).to(like.device)


def resized(values: Tensor, size: Sequence[int]) -> Tensor:
    """The same field of view with another number of voxels."""
    if tuple(values.shape[2:]) == tuple(size):
        return values
    identity = torch.eye(len(size), len(size) + 1, dtype=values.dtype, device=values.device)
    return SF.warp(values, identity[None], size, padding_mode="border")


@dataclass(frozen=True, eq=False)
class Grid:
    """One size of an image. Its sizes all share `to_world`, which takes normalized coordinates."""

    values: Tensor  # (1, 1, *size)
    mask: Tensor | None  # the same shape, from 0 to 1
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
        """In tensor order."""
        return np.linalg.norm(self.voxels_to_world[:-1, :-1], axis=0)[::-1]

    @functools.cached_property
    def volume(self) -> float:
        """Of the field of view, or of the mask."""
        whole = abs(np.linalg.det(self.to_world)) * 2**self.ndim
        return float(whole if self.mask is None else whole * self.mask.mean().item())

    @functools.cached_property
    def valid(self) -> Tensor:
        return torch.ones_like(self.values) if self.mask is None else self.mask

    def theta(self, matrices: np.ndarray, onto: Grid) -> Tensor:
        """For `warp`, of one matrix or several from the world of `onto` to this one's."""
        thetas = (self.from_world @ matrices @ onto.to_world)[..., :-1, :]
        return as_tensor(thetas.reshape(-1, self.ndim, self.ndim + 1), self.values)

    def warped(self, theta: Tensor, onto: Grid) -> Tensor:
        return SF.warp(self.values, theta, onto.size, padding_mode="border")

    def shared(self, theta: Tensor, onto: Grid) -> Tensor:
        """How far each voxel of `onto` lies inside both images and their masks, from 0 to 1."""
        inside = SF.warp(self.valid, theta, onto.size)
        return inside if onto.mask is None else inside.mul_(onto.mask)

    def shrunk(self, spacing: float) -> Grid:
        """With voxels of about that spacing, along the axes where they are now finer."""
        size = [
            min(n, max(round(n * step / spacing), _SHORTEST_SIDE))
            for n, step in zip(self.size, self.spacing, strict=True)
        ]
        sigma = [0.35 * math.sqrt((n / m) ** 2 - 1) for n, m in zip(self.size, size, strict=True)]

        def shrink(values: Tensor) -> Tensor:
            return resized(SF.gaussian_blur(values, sigma, truncate=2.5), size)

        if self.mask is None:
            return Grid(shrink(self.values), None, self.to_world)
        # What the mask hides must not seep into what it shows.
        mask = shrink(self.mask)
        weights = self.mask + 1e-4
        return Grid(shrink(self.values * weights) / (mask + 1e-4), mask, self.to_world)

    def cropped_to_mask(self) -> Grid:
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
        return Grid(values, mask, self.voxels_to_world @ corner @ to_voxels)


class Pyramid:
    """An image at its own spacing, at twice that, and so on. Thick slices shrink last."""

    def __init__(self, finest: Grid) -> None:
        self.finest = finest
        steps = [step for step, n in zip(finest.spacing, finest.size, strict=True) if n > 1]
        self.spacing = float(min(steps))
        self._levels = [finest]

    def __getitem__(self, level: int) -> Grid:
        while len(self._levels) <= level:
            self._levels.append(self._levels[-1].shrunk(self.spacing_at(len(self._levels))))
        return self._levels[level]

    def spacing_at(self, level: int) -> float:
        return self.spacing * 2.0**level

    def level_nearest(self, spacing: float) -> int:
        return max(round(math.log2(spacing / self.spacing)), 0)

    def coarsest_with(self, side: float) -> int:
        """The last level that has as many voxels, inside its mask, as a cube of that side."""
        level, grid = 0, self.finest
        wanted = side**grid.ndim * abs(np.linalg.det(grid.to_world)) * 2**grid.ndim / grid.volume
        while wanted <= self[level + 1].values.numel() < self[level].values.numel():
            level += 1
        return level

    def seen_from(self, other: Pyramid, level: int, matrix: np.ndarray) -> Grid:
        """The level that matches one of `other`, given the matrix from its world to this one's."""
        return self[self.level_nearest(other.spacing_at(level) * scale_of(matrix))]


def scale_of(matrix: np.ndarray) -> float:
    return float(abs(np.linalg.det(matrix)) ** (1 / (len(matrix) - 1)))
