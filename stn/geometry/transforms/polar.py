"""Log-polar resampling, which turns rotation and scaling about its origin into shifts."""

from __future__ import annotations

import math
from typing import final

import torch
from torch import Tensor

from stn._base.checks import check_number
from stn._base.sizes import largest
from stn.geometry._numerics import constant, product
from stn.geometry.coordinates import lattice, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform
from stn.geometry.transforms.matrices import shifted


@final
class Polar(Transform):
    """Parameters: a heat map (1, H, W) of logits, whose centroid is the origin.

    The output's rows go once round the origin, starting and ending at its left. Its columns go
    outwards, evenly in the logarithm of the radius.

    Args:
        min_radius, max_radius: the radii at the output's left and right edges, in units of half
            the image's longer side.
    """

    def __init__(self, ndim: int = 2, *, min_radius: float = 0.05, max_radius: float = 1.0) -> None:
        if ndim != 2:
            raise ValueError(f"the polar transform needs ndim=2, got {ndim!r}")
        super().__init__(ndim, channels=1)
        self.min_radius = check_number("min_radius", min_radius, positive=True)
        self.max_radius = check_number("max_radius", max_radius, positive=True)
        if min_radius >= max_radius:
            raise ValueError(f"min_radius must be below max_radius={max_radius}, got {min_radius}")

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        positions = constant(lattice, tuple(parameters.shape[2:]), False, like=parameters)
        origin = product(parameters.flatten(1).softmax(1), positions.flatten(0, 1))
        stretch = constant(vector, *[largest(*aspect) / length for length in aspect], like=origin)
        low, high = math.log(self.min_radius), math.log(self.max_radius)
        return _PolarMapping(origin, stretch, (high + low) / 2, (high - low) / 2)


class _PolarMapping(Mapping):
    """The radius at column x is exp(middle + slope * x), and the angle at row y is pi * y."""

    def __init__(self, origin: Tensor, stretch: Tensor, middle: float, slope: float) -> None:
        super().__init__(origin, 2)
        self.stretch, self.middle, self.slope = stretch, middle, slope

    def map_points(self, points: Tensor) -> Tensor:
        radius = (self.middle + self.slope * points[..., :1]).exp()
        angle = math.pi * points[..., 1:]
        offsets = radius * torch.cat([angle.cos(), angle.sin()], dim=-1) * self.stretch
        return self.coefficients[:, None] + offsets

    def motion(self) -> Mapping:
        return shifted(self.coefficients, 2)

    def inverse(self) -> Mapping:
        return _CartesianMapping(self)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        # Samples differ only by their origin, so the trigonometry is done for one.
        pixels = constant(lattice, size, align_corners, like=self.coefficients)
        return self.map_points(pixels.view(1, -1, 2)).reshape(self.batch_size, *size, 2)


class _CartesianMapping(Mapping):
    """Undoes a polar mapping."""

    def __init__(self, polar: _PolarMapping) -> None:
        super().__init__(polar.coefficients, 2)
        self.polar = polar

    def map_points(self, points: Tensor) -> Tensor:
        x, y = ((points - self.coefficients[:, None]) / self.polar.stretch).unbind(-1)
        log_radius = (x.square() + y.square()).clamp(min=1e-30).log() / 2
        column = (log_radius - self.polar.middle) / self.polar.slope
        return torch.stack([column, torch.atan2(y, x) / math.pi], dim=-1)

    def inverse(self) -> Mapping:
        return self.polar
