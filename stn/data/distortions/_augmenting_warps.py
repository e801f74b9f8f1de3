"""Geometric augmentations.

A distance along an axis is given as a fraction of the image's size along that axis, so the same
settings suit any image size.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, check_name, check_number
from stn.data.distortions import _base, _warps
from stn.data.distortions._base import Draws, Size, Warp
from stn.geometry import Mapping, MatrixMapping, ThinPlateSpline
from stn.geometry._numerics import constant
from stn.geometry.coordinates import identity_theta, pixel_centers, vector


class _Padded(Warp):
    def __init__(self, padding_mode: str) -> None:
        check_name("padding_mode", padding_mode, ("zeros", "border", "reflection", "circular"))
        self.padding_mode = padding_mode


class RandomAffine(_Padded):
    """Randomly rotates, scales and shifts each image, and then stretches and shears it.

    `shift`, `stretch` and `shear` are upper limits for the random amounts. Each is a fraction of
    the image's side length.
    """

    _source_ndims = (2, 3)

    def __init__(
        self,
        *,
        degrees: float = 10.0,
        scale: Sequence[float] = (0.9, 1.1),
        shift: float = 0.05,
        stretch: float = 0.0,
        shear: float = 0.0,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(padding_mode)
        self.degrees, self.scale = check_number("degrees", degrees), _base.check_scales(scale)
        self.shift = _base.check_fraction("shift", shift)
        self.stretch = _base.check_fraction("stretch", stretch)
        self.shear = _base.check_fraction("shear", shear)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        ndim = len(size)
        angles, scales = draws.angles(self.degrees, 2 * ndim - 3), draws.uniform(*self.scale, 1)
        centers = draws.uniform(-self.shift, self.shift, ndim) * _base.sides(size, scales)
        placed = _base.placement(size, size, angles, scales, centers)
        if not (self.stretch or self.shear):
            return placed
        limits = constant(_matrix_change_limits, size, self.stretch, self.shear, like=scales)
        change = draws.uniform(-1, 1, ndim, ndim + 1) * limits
        return placed.then(MatrixMapping(constant(identity_theta, ndim, like=scales) + change))


def _matrix_change_limits(size: Size, stretch: float, shear: float) -> Tensor:
    """Return the largest random change of each entry of an (ndim, ndim + 1) affine matrix.

    The matrix acts on normalized coordinates, but `shear` is defined in pixel coordinates. The
    shear entry in row i and column j is therefore multiplied by `sides[j] / sides[i]`.
    """
    sides = vector(*size[::-1])
    linear = (shear * sides / sides[:, None]).fill_diagonal_(stretch)
    return torch.cat([linear, linear.new_zeros(len(size), 1)], 1)


class RandomPerspective(_Padded):
    """Moves each corner randomly along x and y, by up to `amount` times the width and height."""

    def __init__(self, *, amount: float = 0.1, padding_mode: str = "zeros") -> None:
        super().__init__(padding_mode)
        # Allow at most 0.24, because an amount of 0.25 or more could fold the image over itself.
        self.amount = _base.check_fraction("amount", amount, 0.24)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        moves = draws.uniform(-2 * self.amount, 2 * self.amount, 4, 2)
        corners = constant(pixel_centers, (2, 2), True, like=moves).flatten(0, 1)
        return _warps.homography(corners, corners + moves)


class RandomElastic(_Padded):
    """Deforms each image with a thin-plate spline whose control points move by Gaussian noise.

    `amount` is the standard deviation of the noise, as a fraction of the image's width (for x) or
    height (for y).
    """

    def __init__(
        self, *, amount: float = 0.03, control: SizeLike = 4, padding_mode: str = "zeros"
    ) -> None:
        super().__init__(padding_mode)
        self.amount = _base.check_fraction("amount", amount)
        self._spline = ThinPlateSpline(control=control)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        return self._spline(draws.normal(2 * len(self._spline.control_points)) * 2 * self.amount)


class RandomFlip(Warp):
    """Flips each image randomly. Each argument is the probability of a flip along one axis.

    `horizontal` swaps left and right, and `vertical` swaps top and bottom. `depth` reverses the
    order of a volume's slices, and is ignored for 2D images.
    """

    _source_ndims = (2, 3)

    def __init__(
        self, *, horizontal: float = 0.5, vertical: float = 0.0, depth: float = 0.0
    ) -> None:
        given = {"horizontal": horizontal, "vertical": vertical, "depth": depth}
        self.chances = [_base.check_fraction(name, chance) for name, chance in given.items()]

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        chance = draws.uniform(0, 1, len(size))
        mirrored = chance < constant(vector, *self.chances[: len(size)], like=chance)
        signs = 1 - 2 * mirrored.to(chance.dtype)
        return MatrixMapping(signs[:, :, None] * constant(identity_theta, len(size), like=chance))
