"""Deformable alignment by many small steps, each composed with the field so far.

A step follows the measure's force, blurred as in a viscous fluid, and moves nothing by more than
half a voxel. The whole field is then blurred a little, as in an elastic solid. A field is
(1, ndim, *size), in voxels of its own grid with x first, and applies before the matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.functional._ops.fields import advect_op, displace_op, force_op, least_jacobian_op
from stn.registration._solve.grids import Grid, as_tensor, resized
from stn.registration._solve.intensities import Rescaling
from stn.registration._solve.measures import Measure

# Lengths are in voxels of a level's finest axis.
_LONGEST_STEP = 0.5
_FORCE_SIGMA = 1.2
_FIELD_SIGMA = 0.7
_SOFTNESS = 3.0  # a force this many times the typical one makes most of the longest step
_DIFFERENCE_WEIGHT = 50.0  # beside local correlation
_LEAST_JACOBIAN = 0.02


def field_on(field: Tensor, size: Sequence[int]) -> Tensor:
    """The same displacements on another size of the grid."""
    if tuple(field.shape[2:]) == tuple(size):
        return field
    ratios = as_tensor(np.divide(size, field.shape[2:])[::-1], field)
    return resized(field, size).mul_(ratios.view(-1, *[1] * len(size)))


def _voxel_matrix(fixed: Grid, moving: Grid, matrix: np.ndarray) -> Tensor:
    in_voxels = np.linalg.solve(moving.voxels_to_world, matrix @ fixed.voxels_to_world)
    return as_tensor(in_voxels[:-1], fixed.values)


def displaced(
    fixed: Grid, moving: Grid, matrix: np.ndarray, field: Tensor
) -> tuple[Tensor, Tensor]:
    """The moving image on the fixed grid, and how far each voxel is inside both images' masks."""
    in_voxels = _voxel_matrix(fixed, moving, matrix)
    weights = displace_op(moving.valid, field, in_voxels, True)
    if fixed.mask is not None:
        weights *= fixed.mask
    return displace_op(moving.values, field, in_voxels, False), weights


def _gaussian(sigma: np.ndarray) -> tuple[list[float], list[int]]:
    return sigma.tolist(), np.ceil(2.5 * sigma - 0.2).astype(int).tolist()


def deform(
    fixed: Grid,
    moving: Grid,
    matrix: np.ndarray,
    field: Tensor,
    *,
    measure: type[Measure],
    rescaling: Rescaling | None,
    smoothness: float,
    steps: int,
    stepped: Callable[[], None],
) -> Tensor:
    """The field after some steps on one level. A rescaling adds the squared difference."""
    in_voxels = _voxel_matrix(fixed, moving, matrix)
    warped, weights = displaced(fixed, moving, matrix, field)
    target, difference = fixed.values, 0.0
    if rescaling:
        target, difference = rescaling(fixed.values), _DIFFERENCE_WEIGHT
    pull = measure(replace(fixed, values=target), weights).pull
    # Of each axis in one of the finest, so that thick slices change nothing in the world.
    voxels = fixed.spacing.min() / fixed.spacing
    forcing = ((voxels / 2).tolist(), *_gaussian(_FORCE_SIGMA * smoothness * voxels), difference)
    stepping = ((_LONGEST_STEP * voxels).tolist(), *_gaussian(_FIELD_SIGMA * smoothness * voxels))
    for step in range(steps):
        if step > 0:
            warped = displace_op(moving.values, field, in_voxels, False)
        force = force_op(pull(warped), warped, target, weights, *forcing)
        if step == 0:
            softness = _SOFTNESS**2 * _typical_square(force, weights) + 1e-12
        field = advect_op(field, force, softness, *stepping)
        stepped()
    return field


def _typical_square(force: Tensor, weights: Tensor) -> Tensor:
    flat = force.flatten()
    return flat.dot(flat) / weights.sum().clamp(min=1)


def unfolded(field: Tensor) -> Tensor:
    """The field, smoothed wherever a cell is turned inside out or nearly flat."""
    for attempt in range(60):
        least = least_jacobian_op(field)
        if least.min() >= _LEAST_JACOBIAN:
            break
        if attempt >= 20:  # smoothing hasn't helped, but a small enough field never folds
            field = field * 0.8
            continue
        # With a margin, or the voxels around would each need an attempt of their own.
        folded = (least < 2 * _LEAST_JACOBIAN).float()
        sigma = 1 + attempt / 4
        share = SF.gaussian_blur(folded, sigma, truncate=3).mul_(2 * (2 * sigma) ** field.shape[1])
        smooth = SF.gaussian_blur(field, sigma, truncate=2)
        field = torch.lerp(field, smooth, share.clamp_(max=1), out=smooth)
    return field
