"""Deformable registration by many small updates, each composed with the current field.

An update follows the force, which is the gradient of the similarity metric with respect to the
displacements. The force is blurred (fluid regularization), and no point moves by more than half a
voxel. The whole field is then blurred slightly (elastic regularization).

A field has the shape (1, ndim, *size) and is in voxels of its own grid, with the x component
first. A point of the fixed image is first displaced by the field. The registration's matrix then
maps it to the moving image.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.functional._ops.fields import advect_op, displace_op, force_op, least_jacobian_op
from stn.registration._solve.intensities import IntensityMap
from stn.registration._solve.measures import SimilarityMetric
from stn.registration._solve.pyramid import PyramidLevel, as_tensor, resized, total
from stn.registration._solve.slabs import in_slabs, needs_slabs
from stn.registration._steps import transform_vectors

# The next three constants are lengths. Their unit is the voxel size along the axis with the
# smallest spacing.
_MAX_STEP = 0.5  # The longest distance that a point can move in one update.
_FORCE_SIGMA = 1.2  # The sigma of the Gaussian blur of the metric's gradient.
_FIELD_SIGMA = 0.7  # The sigma of the Gaussian blur of the displacement field, at `smoothness=1`.
# A voxel's step grows with its force (the metric's gradient), up to `_MAX_STEP`. The step is about
# 70% of `_MAX_STEP` where the force is `_SOFTNESS` times the root mean square of all forces.
_SOFTNESS = 3.0
# If `deform` is given `rescaling`, it also minimizes the squared difference between the two images.
# This is the weight of that difference. The similarity metric has weight 1.
_MSE_WEIGHT = 50.0
# Each new field is extrapolated away from the field of two updates ago, by this fraction of their
# difference (second-order Richardson iteration). The field converges to the same result as without
# momentum, but (1 + _MOMENTUM) / (1 - _MOMENTUM) times as fast.
_MOMENTUM = 0.4
_MIN_JACOBIAN = 0.02


def resize_field(field: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a displacement field to `size`, and convert its values to the new voxel size."""
    if tuple(field.shape[2:]) == tuple(size):
        return field
    ratios = np.divide(size, field.shape[2:])[::-1].reshape(-1, *[1] * len(size))
    return resized(field, size).mul_(as_tensor(ratios, field))


def transform_field(matrix: np.ndarray, field: Tensor) -> Tensor:
    """Multiply each vector of `field` by `matrix`.

    `torch.matmul` is not used, because a GPU may run it in TF32, which is less precise.
    """
    return transform_vectors(torch.from_numpy(matrix), field[0].movedim(0, -1))[None]


def field_from_world(shifts: np.ndarray, level: PyramidLevel) -> Tensor:
    """Convert displacements from world units to voxels of the pyramid level `level`.

    `shifts` has shape (*size, ndim). The result has shape (1, ndim, *size).
    """
    in_voxels = shifts @ level.world_to_voxels[:-1, :-1].T
    return as_tensor(np.moveaxis(in_voxels, -1, 0), level.values)[None].contiguous()


def _voxel_matrix(fixed: PyramidLevel, moving: PyramidLevel, matrix: np.ndarray) -> Tensor:
    return as_tensor(moving.world_to_voxels[:-1] @ matrix @ fixed.voxels_to_world, fixed.values)


def warp_values(
    fixed: PyramidLevel, moving: PyramidLevel, matrix: np.ndarray, field: Tensor
) -> Tensor:
    """Return only the image that `warp_moving` returns, in half the time."""
    in_voxels = _voxel_matrix(fixed, moving, matrix)
    return displace_op(moving.values, resize_field(field, fixed.size), in_voxels, False)


def warp_moving(
    fixed: PyramidLevel, moving: PyramidLevel, matrix: np.ndarray, field: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Warp the moving image onto the fixed grid, and return it with a weight for each voxel.

    The weight is 1 where the voxel is inside both images and their masks, and falls to 0 outside.
    """
    if field is None:
        theta = moving.theta(matrix, fixed)
        return moving.warped(theta, fixed), moving.overlap_weights(theta, fixed)
    in_voxels, field = _voxel_matrix(fixed, moving, matrix), resize_field(field, fixed.size)
    weights = displace_op(moving.valid, field, in_voxels, True)
    if fixed.mask is not None:
        weights *= fixed.mask
    return displace_op(moving.values, field, in_voxels, False), weights


def _gaussian(sigma: np.ndarray) -> tuple[list[float], list[int]]:
    return sigma.tolist(), np.ceil(2.5 * sigma - 0.2).astype(int).tolist()


def deform(
    fixed: PyramidLevel,
    moving: PyramidLevel,
    matrix: np.ndarray,
    field: Tensor,
    *,
    measure: type[SimilarityMetric],
    rescaling: IntensityMap | None,
    smoothness: float,
    steps: int,
) -> Tensor:
    """Run `steps` updates of the displacement field on one pyramid level, and return the field.

    The given `field` may belong to any pyramid level, and is not changed.

    If `rescaling` is given, it maps the fixed image's intensities to the moving image's, and a
    squared error term is added to the metric.
    """
    # The loop below overwrites the field's memory, so it needs its own copy.
    field = field.clone() if field.shape[2:] == fixed.size else resize_field(field, fixed.size)
    in_voxels = _voxel_matrix(fixed, moving, matrix)
    warped, weights = warp_moving(fixed, moving, matrix, field)
    target, mse_weight = fixed.values, 0.0
    if rescaling:
        target, mse_weight = rescaling(fixed.values), _MSE_WEIGHT
    gradient = measure(replace(fixed, values=target), weights).gradient
    # Lengths in voxels are multiplied by these factors, which are smaller for coarser axes. Steps
    # and blurs then have the same physical size along every axis, even with thick slices.
    axis_scales = fixed.axis_scales
    force_sigma, force_radius = _gaussian(_FORCE_SIGMA * axis_scales)
    field_sigma, field_radius = _gaussian(_FIELD_SIGMA * smoothness * axis_scales)
    force_options = (axis_scales / 2).tolist(), force_sigma, force_radius, mse_weight
    step_options = (_MAX_STEP * axis_scales).tolist(), field_sigma, field_radius
    # These two tensors hold earlier results, whose memory the operators may reuse.
    force: Tensor | None = None
    spare: Tensor | None = None

    def force_of(*images: Tensor) -> Tensor:
        return force_op.reusing(force, *images, *force_options)

    def advected(field: Tensor, force: Tensor, previous: Tensor | None = None) -> Tensor:
        updated = advect_op.reusing(spare, field, force, softness, *step_options)
        return updated if previous is None else updated.lerp_(previous, -_MOMENTUM)

    previous = None  # The field before the last update.
    for step in range(steps):
        if step > 0:
            warped = displace_op.reusing(warped, moving.values, field, in_voxels, False)
        force = in_slabs(force_of, (gradient(warped), warped, target, weights), force_radius[0] + 1)
        if step == 0:
            softness = force.new_tensor(_SOFTNESS**2 * _mean_square(force, weights) + 1e-12)
        images = (field, force) if previous is None else (field, force, previous)
        updated = in_slabs(advected, images, field_radius[0] + 1, out=previous)
        field, previous, spare = updated, field, previous
        if needs_slabs(field):  # Slabs can't reuse these tensors, so free their memory.
            force = spare = None
            del images
    return field


def _mean_square(force: Tensor, weights: Tensor) -> float:
    return total(torch.linalg.vector_norm(force, dim=-1).square_()) / max(total(weights), 1)


def remove_folds(field: Tensor) -> Tensor:
    """Smooth the field wherever its Jacobian determinant is negative or nearly zero."""
    for attempt in range(60):
        determinants = least_jacobian_op(field)
        if determinants.min() >= _MIN_JACOBIAN:
            break
        if attempt >= 20:  # Smoothing has failed, so shrink the field: a small field never folds.
            field = field * 0.8
            continue
        # Also smooth where the determinant is only slightly above `_MIN_JACOBIAN`. Otherwise the
        # voxels next to a fold would need further iterations of this loop.
        folded = (determinants < 2 * _MIN_JACOBIAN).float()
        sigma = 1 + attempt / 4
        blend = SF.gaussian_blur(folded, sigma, truncate=3).mul_(2 * (2 * sigma) ** field.shape[1])
        smooth = SF.gaussian_blur(field, sigma, truncate=2)
        field = torch.lerp(field, smooth, blend.clamp_(max=1), out=smooth)
    return field
