"""Log-polar resampling, which converts rotation and scaling about an origin into shifts."""

from __future__ import annotations

import math
from typing import final

import torch
from torch import Tensor

from stn._base.checks import check_number
from stn._base.sizes import largest
from stn.geometry._numerics import constant, precise_matmul
from stn.geometry.coordinates import pixel_centers, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform
from stn.geometry.transforms.matrices import translation_mapping


@final
class Polar(Transform):
    """A transform that resamples a 2D image in log-polar coordinates about a predicted origin.

    The parameters are a heat map of logits, of shape (N, 1, H, W). The origin is the centroid of
    the heat map after a softmax.

    Each row of the output is one angle. The rows cover a full circle, which starts and ends to the
    left of the origin. Each column is one radius. The radii grow from left to right, and are evenly
    spaced on a logarithmic scale.

    Args:
        ndim: The number of spatial dimensions, which must be 2.
        min_radius: The radius at the left edge of the output, in units of half the image's longer
            side.
        max_radius: The radius at the right edge of the output, in the same units.

    Raises:
        ValueError: If `ndim` is not 2, or the radii do not satisfy `0 < min_radius < max_radius`.

    Examples:
        >>> import torch
        >>> from stn.geometry import Polar
        >>> mapping = Polar()(torch.zeros(1, 1, 8, 8))  # A flat heat map selects the center.
        >>> mapping.sample(torch.rand(1, 3, 64, 64), size=(32, 16)).shape  # 32 angles, 16 radii.
        torch.Size([1, 3, 32, 16])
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
        """Return the log-polar mapping about the centroid of each heat map."""
        positions = constant(pixel_centers, tuple(parameters.shape[2:]), False, like=parameters)
        origin = precise_matmul(parameters.flatten(1).softmax(1), positions.flatten(0, 1))
        stretch = constant(vector, *[largest(*aspect) / length for length in aspect], like=origin)
        low, high = math.log(self.min_radius), math.log(self.max_radius)
        return _PolarMapping(origin, stretch, (high + low) / 2, (high - low) / 2)


class _PolarMapping(Mapping):
    """A log-polar mapping about `origin`.

    The normalized output position (x, y) is sampled at the radius `exp(middle + slope * x)` and the
    angle `pi * y`. `stretch` corrects each axis for the aspect ratio of the image.
    """

    _shared = ("stretch",)

    def __init__(self, origin: Tensor, stretch: Tensor, middle: float, slope: float) -> None:
        super().__init__(origin, 2)
        self.stretch, self.middle, self.slope = stretch, middle, slope

    def map_points(self, points: Tensor) -> Tensor:
        radius = (self.middle + self.slope * points[..., :1]).exp()
        angle = math.pi * points[..., 1:]
        offsets = radius * torch.cat([angle.cos(), angle.sin()], dim=-1) * self.stretch
        return self.coefficients[:, None] + offsets

    def motion(self) -> Mapping:
        return translation_mapping(self.coefficients, 2)

    def inverse(self) -> Mapping:
        return _CartesianMapping(self)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        # The mappings in the batch differ only in their origin. Pass the pixel positions with a
        # batch size of 1, so that `map_points` computes the sines and cosines only once. Adding the
        # origins then broadcasts the result to the whole batch.
        pixels = constant(pixel_centers, size, align_corners, like=self.coefficients)
        return self.map_points(pixels.view(1, -1, 2)).reshape(self.batch_size, *size, 2)


class _CartesianMapping(Mapping):
    """The exact inverse of a log-polar mapping."""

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
