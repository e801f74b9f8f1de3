"""Geometric augmentations. Their sizes are shares of the image, so one setting suits any."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, check_name, check_number
from stn.data.distortions import _base, _warps
from stn.data.distortions._base import Draws, Size, Warp
from stn.geometry import Mapping, MatrixMapping, ThinPlateSpline
from stn.geometry._numerics import constant
from stn.geometry.coordinates import identity_theta, lattice, vector


class _Padded(Warp):
    def __init__(self, padding_mode: str) -> None:
        check_name("padding_mode", padding_mode, ("zeros", "border", "reflection", "circular"))
        self.padding_mode = padding_mode


class Affine(_Padded):
    """Turns, scales and shifts, then stretches and shears by up to those shares."""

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
        reach = constant(_reach, size, self.stretch, self.shear, like=scales)
        change = draws.uniform(-1, 1, ndim, ndim + 1) * reach
        return placed.then(MatrixMapping(constant(identity_theta, ndim, like=scales) + change))


def _reach(size: Size, stretch: float, shear: float) -> Tensor:
    """How far each entry of a matrix may move. A shear is one of the pixels."""
    sides = vector(*size[::-1])
    linear = (shear * sides / sides[:, None]).fill_diagonal_(stretch)
    return torch.cat([linear, linear.new_zeros(len(size), 1)], 1)


class Perspective(_Padded):
    """Moves each corner by up to `amount` of the sides."""

    def __init__(self, *, amount: float = 0.1, padding_mode: str = "zeros") -> None:
        super().__init__(padding_mode)
        self.amount = _base.check_fraction("amount", amount, 0.24)  # from a quarter on it may fold

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        moves = draws.uniform(-2 * self.amount, 2 * self.amount, 4, 2)
        corners = constant(lattice, (2, 2), True, like=moves).flatten(0, 1)
        return _warps.homography(corners, corners + moves)


class Elastic(_Padded):
    """A thin-plate spline whose control points get Gaussian noise, `amount` of the sides."""

    def __init__(
        self, *, amount: float = 0.03, control: SizeLike = 4, padding_mode: str = "zeros"
    ) -> None:
        super().__init__(padding_mode)
        self.amount = _base.check_fraction("amount", amount)
        self._spline = ThinPlateSpline(control=control)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        return self._spline(draws.normal(2 * len(self._spline.control_points)) * 2 * self.amount)


class Flip(Warp):
    """Mirrors along each axis with its own chance. `depth` is for volumes."""

    _source_ndims = (2, 3)

    def __init__(
        self, *, horizontal: float = 0.5, vertical: float = 0.0, depth: float = 0.0
    ) -> None:
        given = {"horizontal": horizontal, "vertical": vertical, "depth": depth}
        self.chances = [_base.check_fraction(name, chance) for name, chance in given.items()]

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        luck = draws.uniform(0, 1, len(size))
        mirrored = luck < constant(vector, *self.chances[: len(size)], like=luck)
        signs = 1 - 2 * mirrored.to(luck.dtype)
        return MatrixMapping(signs[:, :, None] * constant(identity_theta, len(size), like=luck))
