"""Free-form deformation by cubic B-splines: smooth, and each control point acts locally."""

from __future__ import annotations

import math
from typing import final

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, as_size, check_ndim
from stn._base.sizes import surely_equal
from stn.geometry._numerics import as_factor, channels_to_end, constant, product, unflatten
from stn.geometry.coordinates import axis_positions, lattice
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


@final
class BSpline(Transform):
    """Parameters: the control points' shifts, (ndim, *control). A larger map is averaged down.

    Args:
        control: control points per axis, of which the first and last lie outside the image.
    """

    def __init__(self, ndim: int = 2, *, control: SizeLike = 6) -> None:
        counts = as_size("control", control, check_ndim(ndim), minimum=4)
        super().__init__(ndim, (ndim, *counts), channels=ndim)
        self.control = counts

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        if not surely_equal(parameters.shape[2:], self.control):
            pool = SF.adaptive_avg_pool2d if self.ndim == 2 else SF.adaptive_avg_pool3d
            parameters = pool(parameters, self.control)
        return _BSplineMapping(parameters, self.ndim)


def _weights(positions: Tensor, count: int) -> Tensor:
    """(..., count): each control point's weight at positions in [-1, 1]."""
    knots = torch.arange(count, dtype=positions.dtype, device=positions.device)
    distance = ((positions[..., None] + 1) * ((count - 3) / 2) + 1 - knots).abs()
    return (torch.relu(2 - distance) ** 3 - 4 * torch.relu(1 - distance) ** 3) / 6


def _axis_weights(side: int, count: int, align_corners: bool) -> Tensor:
    return _weights(axis_positions(side, align_corners), count)


def _rest(counts: tuple[int, ...]) -> Tensor:
    """(*counts, ndim): the control points' positions, whose spline is the identity."""
    reach = torch.tensor([(n - 1) / (n - 3) for n in counts[::-1]], dtype=torch.float64)
    return lattice(counts, True) * reach


class _BSplineMapping(Mapping):
    @property
    def _counts(self) -> tuple[int, ...]:
        return tuple(map(int, self.coefficients.shape[2:]))

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(4 * (count - 2) for count in self._counts)

    def map_points(self, points: Tensor) -> Tensor:
        # Beyond the image the shift stays as it is at the edge.
        positions = points.clamp(-1, 1).unbind(-1)[::-1]
        weights = [_weights(p, n) for p, n in zip(positions, self._counts, strict=True)]
        shifts = product(weights[0], channels_to_end(self.coefficients).flatten(2))
        for weight, count in zip(weights[1:], self._counts[1:], strict=True):
            shifts = (weight[..., None] * unflatten(shifts, 2, (count, -1))).sum(2)
        return points + shifts

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        # One small product per axis, from the last to the first, so that only the final one is
        # the size of the output. It writes the grid in order, identity included.
        counts = self._counts
        shifts = as_factor(channels_to_end(self.coefficients))
        values = shifts + constant(_rest, counts, like=shifts)
        for axis in range(self.ndim - 1, -1, -1):
            weights = constant(_axis_weights, size[axis], counts[axis], align_corners, like=values)
            done = self.ndim * math.prod(size[axis + 1 :])
            values = values.reshape(self.batch_size * math.prod(counts[:axis]), counts[axis], done)
            values = torch.bmm(weights.expand(values.shape[0], -1, -1), values)
        return values.view(self.batch_size, *size, self.ndim).to(self.coefficients.dtype)
