"""Corresponding points that a user has marked, and their use in a registration.

The initial transform is fitted to the points. Marked points are seldom exact, so in the later
optimization a pair of points has an effect only if it is misaligned by more than `_TOLERANCE`
voxels.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.deform import field_from_world, resize_field
from stn.registration._solve.linear import Penalty, exponential, generators_of, velocities
from stn.registration._solve.pyramid import (
    ImagePyramid,
    PyramidLevel,
    Reorder,
    as_tensor,
    project,
)

_TOLERANCE = 1.5
# The weight of the landmark penalty in the registration's objective. To compute the penalty, each
# landmark's error in voxels is reduced by `_TOLERANCE` (but not below 0), and the squares are
# averaged. For comparison, the objective's image similarity term is about 1 for a perfect match.
_WEIGHT = 0.05
# `Landmarks.correct` computes its correction on a grid of at most this many voxels. A coarse grid
# is enough, because the correction is smooth.
_CORRECTION_VOXELS = 2**15


def _excess(errors: np.ndarray, tolerance: float) -> np.ndarray:
    """Shorten each vector by `tolerance`, down to zero."""
    lengths = np.linalg.norm(errors, axis=-1, keepdims=True)
    return errors * np.maximum(1 - tolerance / (lengths + 1e-12), 0)


@dataclass(frozen=True)
class Landmarks:
    """Matching points (P, ndim) of the fixed and the moving image, in world coordinates."""

    fixed: np.ndarray
    moving: np.ndarray

    def _errors(self, matrix: np.ndarray) -> np.ndarray:
        """Return the error vector of each pair of points, in the fixed image's world coordinates.

        The vector leads from the fixed point to the position that `matrix` maps onto the matching
        moving point.
        """
        return project(np.linalg.inv(matrix), self.moving) - self.fixed

    def fit(self, transform: str, level: PyramidLevel) -> np.ndarray:
        """Return the matrix that best maps the fixed points to the moving points.

        If the points don't determine a unique matrix, prefer the one with the least distortion.
        """
        ndim = level.ndim
        a, b = (points - points.mean(0) for points in (self.fixed, self.moving))
        matrix = np.eye(ndim + 1)
        if transform != "translation" and a.any() and b.any():
            # This is Kabsch's method. If several rotations fit equally well, the small term added
            # to the diagonal selects the smallest rotation.
            covariance = b.T @ a
            left, _, right = np.linalg.svd(covariance + 1e-6 * abs(covariance).max() * np.eye(ndim))
            left[:, -1] *= np.linalg.det(left @ right)
            scale = 1 if transform == "rigid" else np.linalg.norm(b) / np.linalg.norm(a)
            matrix[:-1, :-1] = scale * left @ right
        matrix[:-1, -1] = self.moving.mean(0) - matrix[:-1, :-1] @ self.fixed.mean(0)
        generators = generators_of(transform, level)
        moves = velocities(generators, self.fixed).reshape(len(generators), -1)
        for _ in range(10):
            step = np.linalg.lstsq(moves.T, self._errors(matrix).ravel(), rcond=0.02)[0]
            matrix = matrix @ exponential(np.tensordot(step, generators, 1))
        return matrix

    def penalty(self, reorder: Reorder) -> Penalty:
        """Return a function for `BFGS` that computes the landmarks' cost and that cost's gradient.

        `reorder` tells whether `PyramidPair.on_smaller` swapped the fixed and moving images. It is
        `np.asarray` if they were not swapped. Otherwise, the fixed and moving points are swapped
        here too.
        """
        marks = self if reorder is np.asarray else Landmarks(self.moving, self.fixed)
        side = self.fixed.shape[1] + 1
        moves = velocities(np.eye(side**2).reshape(-1, side, side), marks.fixed)

        def cost(matrix: np.ndarray, voxel: float) -> tuple[float, np.ndarray]:
            excess = _excess(marks._errors(matrix) / voxel, _TOLERANCE)
            weight = _WEIGHT / len(excess)
            gradient = -2 * weight / voxel * (moves * excess).sum((1, 2))
            return weight * float((excess**2).sum()), gradient.reshape(side, side)

        return cost

    def correct(self, image: ImagePyramid, level: int, matrix: np.ndarray, field: Tensor) -> Tensor:
        """Return `field` plus a smooth correction that reduces landmark errors to `_TOLERANCE`."""
        fixed, coarse = image[level], image[image.finest_within(_CORRECTION_VOXELS)]
        where = as_tensor(project(fixed.from_world, self.fixed), field)
        where = where.view(1, *[1] * (fixed.ndim - 1), -1, fixed.ndim)
        found = SF.grid_sample(field, where, "bilinear", "border", align_corners=False)
        shifts = found[0].flatten(1).T.cpu().numpy() @ fixed.voxels_to_world[:-1, :-1].T
        excess = _excess(self._errors(matrix) - shifts, _TOLERANCE * image.spacing)
        if not excess.any():
            return field
        # Make the interpolation kernel at least twice as wide as the largest correction, so that
        # the corrected field does not fold the image.
        width = max(2 * np.linalg.norm(excess, axis=1).max(), fixed.volume ** (1 / fixed.ndim) / 12)

        def kernel(points: np.ndarray) -> np.ndarray:
            ratios = np.linalg.norm(points[..., None, :] - self.fixed, axis=-1) / width
            return (1 + 2 * ratios) * np.exp(-2 * ratios)  # This is the Matérn 3/2 kernel.

        weights = np.linalg.solve(kernel(self.fixed) + 1e-3 * np.eye(len(excess)), excess)
        correction = np.stack([kernel(rows) @ weights for rows in coarse.world_points()])
        return field + resize_field(field_from_world(correction, coarse), fixed.size)
