"""Transforms that produce matrices.

Shifts are in normalized coordinates, in which the image spans -1 to 1. Angles are in radians.
"""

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
    """Return rotation matrices (N, ndim, ndim) from 2D angles (N, 1) or 3D rotation vectors (N, 3).

    A rotation vector points along the axis of rotation, and its length is the angle in radians.
    """
    ndim = 2 if angles.shape[1] == 1 else 3
    return evaluate("rigid", ndim, SF.pad(angles, (ndim, 0)), None, (1.0,) * ndim)[..., :ndim]


def translation_mapping(shift: Tensor, ndim: int) -> MatrixMapping:
    """Return the mapping that adds `shift` (N, ndim) to every point."""
    change = SF.pad(shift[..., None], (ndim, 0))
    return MatrixMapping(change + constant(identity_theta, ndim, like=change))


def _check_not_1d(name: str, ndim: int) -> int:
    if check_ndim(ndim) == 1:
        raise ValueError(
            f"the {name} transform needs ndim=2 or 3, got 1; to shift and stretch a signal, use "
            "'translation', 'attention' or 'affine'"
        )
    return ndim


def _rigid_parameter_count(name: str, ndim: int) -> int:
    return 3 if _check_not_1d(name, ndim) == 2 else 6


@final
class Translation(Transform):
    """A transform that only shifts the image.

    The parameters, of shape (N, ndim), are the shift of the sampling positions along x, y[, z], in
    normalized units.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Translation
        >>> Translation()(torch.tensor([[0.5, 0.25]])).theta.tolist()
        [[[1.0, 0.0, 0.5], [0.0, 1.0, 0.25]]]
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (ndim,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Return the affine matrices for a batch of shifts."""
        return translation_mapping(parameters, self.ndim)


@final
class Attention(Transform):
    """A transform that samples an axis-aligned region (a window), which it can shift and zoom.

    The parameters, of shape (N, ndim + 1), are the shift along x, y[, z] in normalized units,
    followed by the natural logarithm of the scale. A scale below 1 zooms in.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import math
        >>> import torch
        >>> from stn.geometry import Attention
        >>> window = Attention()(torch.tensor([[0.25, 0.0, math.log(0.5)]]))
        >>> window.to_input(torch.tensor([[1.0, 1.0]]))  # The bottom right corner of the window.
        tensor([[0.7500, 0.5000]])
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (check_ndim(ndim) + 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Return the affine matrices for a batch of shifts and log scales."""
        if self.ndim == 1:
            shift, log_scale = parameters.unbind(1)
            return MatrixMapping(torch.stack([log_scale.exp(), shift], dim=1)[:, None])
        return MatrixMapping(evaluate("attention", self.ndim, parameters, None, aspect))


@final
class Rigid(Transform):
    """A transform that shifts and rotates. It preserves shapes on non-square images too.

    In 2D the parameters have shape (N, 3): the shift along x and y, followed by the angle. In 3D
    they have shape (N, 6): the shift along x, y and z, followed by a rotation vector (the unit axis
    times the angle). Shifts are in normalized units, and angles in radians.

    Args:
        ndim: 2 for images, 3 for volumes.

    Examples:
        >>> import math
        >>> import torch
        >>> from stn.geometry import Rigid
        >>> image = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> rotation = Rigid()(torch.tensor([[0.0, 0.0, math.pi / 2]]))
        >>> rotation.sample(image).round().tolist()  # The image rotates counterclockwise.
        [[[[2.0, 4.0], [1.0, 3.0]]]]
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (_rigid_parameter_count("rigid", ndim),))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Return the affine matrices for a batch of shifts and rotations."""
        return MatrixMapping(evaluate("rigid", self.ndim, parameters, None, aspect))


@final
class Similarity(Transform):
    """A transform that shifts, rotates, and scales all axes equally.

    The parameters have shape (N, 4) in 2D and (N, 7) in 3D. They are the shift in normalized units
    and the rotation in radians, as for `Rigid`, followed by the natural logarithm of the scale. A
    scale below 1 zooms in.

    Args:
        ndim: 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Similarity
        >>> Similarity()(torch.tensor([[0.1, 0.0, 0.3, -0.5]])).theta.shape
        torch.Size([1, 2, 3])
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (_rigid_parameter_count("similarity", ndim) + 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Return the affine matrices for a batch of shifts, rotations and log scales."""
        return MatrixMapping(evaluate("similarity", self.ndim, parameters, None, aspect))


@final
class Affine(Transform):
    """A general affine transform: shift, rotation, scaling and shear.

    The parameters have shape (N, 2) in 1D, (N, 6) in 2D and (N, 12) in 3D. They are the entries of
    `theta - identity`, row by row. The matrix `theta` acts on normalized coordinates.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Affine
        >>> Affine()(torch.zeros(1, 6)).theta.tolist()
        [[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]]
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, (check_ndim(ndim) * (ndim + 1),))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Add the identity matrix to the parameters, and return the resulting mapping."""
        change = unflatten(parameters, 1, (self.ndim, self.ndim + 1))
        return MatrixMapping(change + constant(identity_theta, self.ndim, like=change))


@final
class Projective(Transform):
    """A projective transform (a homography), which can also change the perspective.

    The parameters have shape (N, 8) in 2D and (N, 15) in 3D. They are the entries of
    `theta - identity`, row by row, where `theta` is the square projective matrix. The last entry of
    `theta` is always 1, and has no parameter. The matrix acts on normalized coordinates.

    Args:
        ndim: 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Projective
        >>> Projective()(torch.zeros(1, 8)).theta.tolist()
        [[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]]
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, ((_check_not_1d("projective", ndim) + 1) ** 2 - 1,))

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
        """Add the identity matrix to the parameters, and return the resulting mapping."""
        side = self.ndim + 1
        change = unflatten(SF.pad(parameters, (0, 1)), 1, (side, side))
        return MatrixMapping(change + constant(torch.eye, side, like=change))
