"""Transforms that are matrices. Shifts are in normalized units and angles in radians."""

from __future__ import annotations

from typing import final

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import check_ndim
from stn.functional._ops.formula import evaluate
from stn.geometry._numerics import constant, unflatten
from stn.geometry.coordinates import identity_theta
from stn.geometry.mapping import MatrixMapping
from stn.geometry.transforms.base import Transform


def rotation_matrix(angles: Tensor) -> Tensor:
    """Rotations from angles (N, 1), or from rotation vectors (N, 3): axis times angle."""
    ndim = 2 if angles.shape[1] == 1 else 3
    return evaluate("rigid", ndim, SF.pad(angles, (ndim, 0)), None, (1.0,) * ndim)[..., :ndim]


def shifted(shift: Tensor, ndim: int) -> MatrixMapping:
    """The mapping `point + shift`, from (N, ndim)."""
    change = SF.pad(shift[..., None], (ndim, 0))
    return MatrixMapping(change + constant(identity_theta, ndim, like=change))


def _rigid_count(ndim: int) -> int:
    return 3 if ndim == 2 else 6


@final
class Translation(Transform):
    """Parameters: the shift along x, y[, z]."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (ndim,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        return shifted(parameters, self.ndim)


@final
class Attention(Transform):
    """An upright window. Parameters: the shift, then the logarithm of the scale."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (check_ndim(ndim) + 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        return MatrixMapping(evaluate("attention", self.ndim, parameters, None, aspect))


@final
class Rigid(Transform):
    """Parameters: the shift, then the angle (2D) or rotation vector (3D)."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (_rigid_count(ndim),))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        return MatrixMapping(evaluate("rigid", self.ndim, parameters, None, aspect))


@final
class Similarity(Transform):
    """Parameters: those of `Rigid`, then the logarithm of the scale."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (_rigid_count(ndim) + 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        return MatrixMapping(evaluate("similarity", self.ndim, parameters, None, aspect))


@final
class Affine(Transform):
    """Parameters: theta less the identity, row by row."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (check_ndim(ndim) * (ndim + 1),))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        change = unflatten(parameters, 1, (self.ndim, self.ndim + 1))
        return MatrixMapping(change + constant(identity_theta, self.ndim, like=change))


@final
class Projective(Transform):
    """Parameters: the square matrix less the identity, row by row, without its last entry."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, ((check_ndim(ndim) + 1) ** 2 - 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        side = self.ndim + 1
        change = unflatten(SF.pad(parameters, (0, 1)), 1, (side, side))
        return MatrixMapping(change + constant(torch.eye, side, like=change))
