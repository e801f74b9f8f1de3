"""Averaging aligned frames into a template that has their mean pose, shape and brightness."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._sets.fit_field import in_world_units
from stn.registration._sets.fit_inputs import Frame
from stn.registration._solve.deform import warp_moving
from stn.registration._solve.pyramid import PyramidLevel, project, tangent
from stn.registration._steps import as_mapping, field_steps, inverted

# Outside a frame, its edge values are repeated, and enter the mean with this small weight. So the
# mean is defined even where no frame covers it.
_OUTSIDE_WEIGHT = 1e-4


class Part(NamedTuple):
    """A frame's terms in the numerator and the denominator of the mean."""

    total: Tensor
    weight: Tensor


class Mean:
    """A running mean of aligned frames, on the grid of `guide`.

    `guide` is a rough mean. The brightness of each frame is matched to it, so that frames that have
    become darker (by bleaching) leave no visible seam where they end.
    """

    def __init__(self, guide: PyramidLevel) -> None:
        self.guide, self.count = replace(guide, mask=None), 0
        self._total, self._weight = torch.zeros_like(guide.values), torch.zeros_like(guide.values)
        self._field: Tensor | None = None
        # These sum each frame's offset and gain, which convert the guide's values to that frame's
        # intensities.
        self._offset = self._gain = 0.0

    def add(self, frame: Frame, matrix: np.ndarray, field: Tensor | None = None) -> Part:
        values, weights = _aligned(frame, self.guide, matrix, field)
        gain, offset = _brightness(self.guide, values, weights)
        weights.add_(_OUTSIDE_WEIGHT)
        part = Part(values.sub_(offset).mul_(weights).mul_(gain), weights.mul_(gain**2))
        self._total += part.total
        self._weight += part.weight
        self.count += 1
        self._offset += frame.mean + frame.deviation * offset
        self._gain += frame.deviation * abs(gain)
        if field is not None:
            self._field = field if self._field is None else self._field + field
        return part

    def correction(self, matrix: np.ndarray | None = None) -> Tensor | None:
        """Return the sampling grid that undoes the mean field and applies `matrix`.

        Return None if there is neither a field nor a matrix.
        """
        if self._field is None and matrix is None:
            return None
        steps = [self.guide.grid.normalized_to_world]
        steps += [] if matrix is None else [torch.from_numpy(matrix)]
        fields = []
        if self._field is not None:
            shifts = in_world_units(self._field / self.count, self.guide)
            fields = inverted(field_steps(shifts, self.guide.grid))
        device = self.guide.values.device
        mapping = as_mapping([*steps, *fields, steps[0].inverse()], device, torch.float32)
        return mapping.grid(self.guide.size)

    def image(self, correction: Tensor | None, without: Part | None = None) -> PyramidLevel:
        """Return the mean, with a mask of the region that the frames cover.

        The mean is resampled with the grid `correction`, and leaves out the frame whose terms are
        `without`.
        """
        total, weight = self._total, self._weight
        if without is not None:
            total, weight = total - without.total, (weight - without.weight).clamp_(min=1e-9)
        values = total / weight
        if correction is not None:
            values = SF.grid_sample(values, correction, "bicubic", "border")
            weight = SF.grid_sample(weight, correction, "bilinear", "border")
        is_covered = weight > 100 * _OUTSIDE_WEIGHT * weight.max()
        return PyramidLevel(
            values, None if is_covered.all() else is_covered.float(), self.guide.grid
        )

    def in_frame_units(self, values: Tensor) -> Tensor:
        return values * (self._gain / self.count) + self._offset / self.count


def rough_mean(
    onto: PyramidLevel, frames: Sequence[Frame], matrices: Sequence[np.ndarray]
) -> PyramidLevel:
    """Return the mean of the aligned frames on the grid of `onto`, as a guide for `Mean`."""
    total, weight = torch.zeros_like(onto.values), torch.zeros_like(onto.values)
    for frame, matrix in zip(frames, matrices, strict=True):
        values, weights = _aligned(frame, onto, matrix, None)
        total.addcmul_(values, weights.add_(_OUTSIDE_WEIGHT))
        weight += weights
    return PyramidLevel(total.div_(weight), None, onto.grid)


def _aligned(
    frame: Frame, onto: PyramidLevel, matrix: np.ndarray, field: Tensor | None
) -> tuple[Tensor, Tensor]:
    values, weights = warp_moving(onto, frame.level, matrix, field)
    # Where the interpolation reads a masked voxel, the value is wrong.
    return values, weights if frame.level.mask is None else weights.mul_(weights > 0.95)


def _brightness(guide: PyramidLevel, values: Tensor, weights: Tensor) -> tuple[float, float]:
    """Return the gain and the offset of the least-squares line from `guide` to `values`."""
    own, values, weights = guide.values.flatten(), values.flatten(), weights.flatten()
    weighted = own * weights
    sums = weights.sum(), weighted.sum(), values @ weights, weighted @ own, weighted @ values
    count, *rest = torch.stack(sums).tolist()
    x, y, xx, xy = np.divide(rest, count + 1e-9)
    gain = (xy - x * y + 1e-9) / (xx - x * x + 1e-9)
    return float(gain), float(y - gain * x)


def centering(matrices: Sequence[np.ndarray], centers: np.ndarray) -> np.ndarray:
    """Return the matrix C for which the matrices `matrix @ C` average to the identity.

    `centers` (N, ndim) holds the center of each frame. Perspective, stretch, rotation and shift are
    averaged one after the other, so that C is of the same kind (such as rigid) as the matrices.
    """
    ndim, center = centers.shape[1], centers.mean(0)
    found = np.array([project(np.linalg.inv(m), c) for m, c in zip(matrices, centers, strict=True)])
    to_center, from_center, inner = np.tile(np.eye(ndim + 1), (3, 1, 1))
    to_center[:-1, -1], from_center[:-1, -1] = -center, found.mean(0)
    local = np.array(matrices) @ from_center
    inner[-1, :-1] = -(local[:, -1, :-1] / local[:, -1, -1:]).mean(0)
    linear = np.array([tangent(matrix, np.zeros(ndim))[:-1, :-1] for matrix in local])
    _, stretches, axes = np.linalg.svd(linear)
    unstretch = np.linalg.inv((axes.swapaxes(1, 2) * stretches[:, None] @ axes).mean(0))
    left, _, right = np.linalg.svd((linear @ unstretch).mean(0))
    left[:, -1] *= np.sign(np.linalg.det(left @ right))  # The result must not mirror the template.
    inner[:, :-1] = inner[:, :-1] @ unstretch @ (left @ right).T
    return from_center @ inner @ to_center
