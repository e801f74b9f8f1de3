"""Numerical measures of how a mapping deforms an image, for training penalties and logs."""

from __future__ import annotations

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size
from stn.geometry._numerics import constant, determinant
from stn.geometry.coordinates import aspect_of, pixel_centers, vector
from stn.geometry.mapping import Mapping


class Deformation:
    """Measures of how a mapping deforms an image, computed by finite differences on a grid.

    Each method returns one value per sample, as a tensor of shape (N,). All axes use the same unit
    of length, which is half of the image's longest side. For a rigid motion, `scale()` is
    therefore 1 even on a non-square image.

    Args:
        mapping: The mapping to measure.
        image_size: The size of the image that the mapping warps, (H, W) or (D, H, W). Only the
            aspect ratio matters. The default is a square or a cube.

    Examples:
        >>> import torch
        >>> from stn.geometry import Deformation, MatrixMapping
        >>> zoom_in = MatrixMapping(torch.tensor([[[0.5, 0.0, 0.0], [0.0, 0.5, 0.0]]]))
        >>> round(Deformation(zoom_in).scale().item(), 3)
        0.5
    """

    def __init__(self, mapping: Mapping, image_size: SizeLike = 1) -> None:
        self._mapping = mapping
        motion = mapping.motion()
        size = tuple(max(side, 3) for side in motion.resolution)
        aspect = aspect_of(as_size("image_size", image_size, mapping.ndim))
        grid = motion.grid(size)
        identity_grid = constant(pixel_centers, size, False, like=grid)
        self._displacement = (grid - identity_grid) * constant(vector, *aspect, like=grid)
        self._spacings = [2 * a / side for a, side in zip(aspect, size[::-1], strict=True)]

    def identity(self) -> Tensor:
        """Return the mean squared distance by which points move. It is 0 for the identity."""
        return _mean(self._displacement.square().sum(-1))

    def smoothness(self) -> Tensor:
        """Return the mean squared gradient of the displacement, which is 0 for a translation."""
        return _mean(self._gradient(self._displacement).square().sum((-1, -2)))

    def bending(self) -> Tensor:
        """Return the bending energy: the mean squared second derivative of the mapping.

        The bending energy of an affine mapping is 0.
        """
        hessian = self._gradient(self._gradient(self._displacement))
        return _mean(hessian.square().sum((-1, -2, -3)))

    def folding(self) -> Tensor:
        """Return the mean of `max(0, -det(J))`, where J is the Jacobian of the mapping.

        The result is 0 unless the mapping mirrors some part of the image.
        """
        return _mean(torch.relu(-determinant(self._jacobian())))

    def stretch(self) -> Tensor:
        """Return the mean of `log(s) ** 2`, where s is the local scale factor along an output axis.

        The mean is taken over all points and all axes.
        """
        squared_scales = self._jacobian().square().sum(-2)
        return _mean((squared_scales.clamp(min=1e-12).log() / 2).square())

    def scale(self) -> Tensor:
        """Return the side length of the sampled region, relative to the side of the image.

        A value below 1 means that the mapping zooms in, and a value above 1 that it zooms out.
        """
        return _mean(determinant(self._jacobian()).abs()) ** (1 / self._mapping.ndim)

    def rotation(self) -> Tensor:
        """Return the angle, in radians, of the rotation that is closest to the mean Jacobian.

        In 2D the angle is positive if the x axis rotates toward the y axis. In 3D the angle is
        never negative. In 1D it is 0.
        """
        linear = self._jacobian().flatten(1, -3).mean(1)
        skew, trace = linear - linear.mT, linear.diagonal(dim1=1, dim2=2).sum(-1)
        if self._mapping.ndim == 1:
            return 0 * trace
        if self._mapping.ndim == 2:
            return torch.atan2(skew[:, 1, 0], trace)
        # The SVD raises an error on NaN, so NaNs are replaced by 0 here. Adding `0 * trace` below
        # makes the result NaN again for those samples.
        left, _, right = torch.linalg.svd(linear.nan_to_num(0.0, 0.0, 0.0))
        cosine = ((left * right.mT).sum((1, 2)) - 1) / 2
        return cosine.clamp(-1, 1).acos() + 0 * trace

    def outside(self) -> Tensor:
        """Return the fraction of sampling positions that lie outside the input image or are NaN."""
        inside = (self._mapping.grid(16).abs() <= 1).all(-1)
        return _mean((~inside).to(self._displacement.dtype))

    def folded(self) -> Tensor:
        """Return the fraction of points at which the Jacobian determinant is 0 or negative.

        At those points the mapping collapses or mirrors the image.
        """
        return _mean((determinant(self._jacobian()) <= 0).to(self._displacement.dtype))

    def _jacobian(self) -> Tensor:
        gradient = self._gradient(self._displacement)
        return gradient + constant(torch.eye, self._mapping.ndim, like=gradient)

    def _gradient(self, values: Tensor) -> Tensor:
        """Return the forward differences of `values` (N, *size, ...) along each spatial axis.

        The differences are stacked on a new last dimension, in the order x, y[, z].
        """
        ndim = self._mapping.ndim
        here = (slice(None), *[slice(None, -1)] * ndim)
        columns = []
        for axis, spacing in enumerate(self._spacings):
            dim = ndim - axis
            ahead = (*here[:dim], slice(1, None), *here[dim + 1 :])
            columns.append((values[ahead] - values[here]) / spacing)
        return torch.stack(columns, dim=-1)


def _mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)
