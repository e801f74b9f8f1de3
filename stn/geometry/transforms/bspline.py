"""Free-form deformation with cubic B-splines."""

from __future__ import annotations

import math
from typing import final

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, as_size, check_ndim
from stn._base.sizes import surely_equal
from stn.geometry._numerics import as_factor, channels_to_end, constant, precise_matmul, unflatten
from stn.geometry.coordinates import axis_positions, pixel_centers
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


@final
class BSpline(Transform):
    """A smooth free-form deformation, in which each control point affects only its neighborhood.

    The parameters, of shape (N, ndim, *control), are the shifts of the control points of a cubic
    B-spline along x, y[, z], in normalized units. Parameters with a larger spatial size are
    average-pooled to the size `control`.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.
        control: The number of control points along each axis, at least 4. Give one number, or one
            per axis in the order (H, W) or (D, H, W). The first and last point of each axis lie
            outside the image.

    Examples:
        >>> import torch
        >>> from stn.geometry import BSpline
        >>> mapping = BSpline(control=5)(torch.full((1, 2, 5, 5), 0.1))
        >>> mapping.sample(torch.rand(1, 3, 32, 32)).shape
        torch.Size([1, 3, 32, 32])
    """

    def __init__(self, ndim: int = 2, *, control: SizeLike = 6) -> None:
        counts = as_size("control", control, check_ndim(ndim), minimum=4)
        super().__init__(ndim, (ndim, *counts), channels=ndim)
        self.control = counts

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        """Return the deformation for a batch of control point shifts."""
        if not surely_equal(parameters.shape[2:], self.control):
            pools = SF.adaptive_avg_pool1d, SF.adaptive_avg_pool2d, SF.adaptive_avg_pool3d
            parameters = pools[self.ndim - 1](parameters, self.control)
        return _BSplineMapping(parameters, self.ndim)


def _weights(positions: Tensor, count: int) -> Tensor:
    """Return the B-spline weights for evaluating a spline at `positions`, which are in [-1, 1].

    The spline has `count` control points. The result has shape (*positions.shape, count).
    """
    knots = torch.arange(count, dtype=positions.dtype, device=positions.device)
    distance = ((positions[..., None] + 1) * ((count - 3) / 2) + 1 - knots).abs()
    return (torch.relu(2 - distance) ** 3 - 4 * torch.relu(1 - distance) ** 3) / 6


def _axis_weights(side: int, count: int, align_corners: bool) -> Tensor:
    return _weights(axis_positions(side, align_corners), count)


def _control_positions(counts: tuple[int, ...]) -> Tensor:
    """Return the unshifted positions (*counts, ndim) of the control points.

    A spline with these positions as its coefficients is the identity mapping.
    """
    outermost = torch.tensor([(n - 1) / (n - 3) for n in counts[::-1]], dtype=torch.float64)
    return pixel_centers(counts, True) * outermost


class _BSplineMapping(Mapping):
    @property
    def _counts(self) -> tuple[int, ...]:
        return tuple(map(int, self.coefficients.shape[2:]))

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(4 * (count - 2) for count in self._counts)

    def map_points(self, points: Tensor) -> Tensor:
        # A point outside the image gets the same shift as the nearest point on the image's edge.
        positions = points.clamp(-1, 1).unbind(-1)[::-1]
        weights = [_weights(p, n) for p, n in zip(positions, self._counts, strict=True)]
        shifts = precise_matmul(weights[0], channels_to_end(self.coefficients).flatten(2))
        for weight, count in zip(weights[1:], self._counts[1:], strict=True):
            shifts = (weight[..., None] * unflatten(shifts, 2, (count, -1))).sum(2)
        return points + shifts

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        # The spline is separable, so apply one matrix product per axis, from the last axis to the
        # first. Only the final product is as large as the output, and it writes the grid
        # contiguously. Interpolate the control points' absolute positions (initial position plus
        # shift), and not only their shifts. This saves adding an identity grid afterward.
        counts = self._counts
        shifts = as_factor(channels_to_end(self.coefficients))
        values = shifts + constant(_control_positions, counts, like=shifts)
        for axis in range(self.ndim - 1, -1, -1):
            weights = constant(_axis_weights, size[axis], counts[axis], align_corners, like=values)
            trailing = self.ndim * math.prod(size[axis + 1 :])
            values = values.reshape(
                self.batch_size * math.prod(counts[:axis]), counts[axis], trailing
            )
            values = torch.bmm(weights.expand(values.shape[0], -1, -1), values)
        return values.view(self.batch_size, *size, self.ndim).to(self.coefficients.dtype)
