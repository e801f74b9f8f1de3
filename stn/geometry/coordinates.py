"""Normalized coordinates, and conversions to and from pixels.

Sizes are in tensor order, (H, W) or (D, H, W). Points are (x, y) or (x, y, z).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size
from stn._base.sizes import are_fixed, largest
from stn.geometry._numerics import as_factor, constant, full_precision, widen


def axis_positions(side: int, align_corners: bool) -> Tensor:
    """The normalized positions of the pixel centers along one axis, in float64."""
    doubled = 2 * torch.arange(side, dtype=torch.float64) - (side - 1)
    return doubled / extent(side, align_corners)


def lattice(size: tuple[int, ...], align_corners: bool) -> Tensor:
    """Every pixel center, as (*size, ndim) in float64."""
    axes = torch.meshgrid([axis_positions(side, align_corners) for side in size], indexing="ij")
    return torch.stack(axes[::-1], dim=-1)


def extent(side: int, align_corners: bool) -> int:
    """How many pixels lie between -1 and 1."""
    return largest(side - 1, 1) if align_corners else side


def aspect_of(size: Sequence[int], align_corners: bool = False) -> tuple[float, ...]:
    """The lengths of an image's x, y[, z] axes, as shares of the longest."""
    lengths = [extent(side, align_corners) for side in size[::-1]]
    longest = largest(*lengths)
    return tuple(length / longest for length in lengths)


def identity_theta(ndim: int) -> Tensor:
    return torch.eye(ndim, ndim + 1, dtype=torch.float64)


def vector(*values: float) -> Tensor:
    if are_fixed(*values):
        return torch.tensor(values, dtype=torch.float64)
    return torch.stack([torch.ones((), dtype=torch.float64) * value for value in values])


def _normalized_to_pixels(size: tuple[int, ...], align_corners: bool) -> Tensor:
    matrix = torch.diag(vector(*[extent(side, align_corners) / 2 for side in size[::-1]], 1.0))
    matrix[:-1, -1] = vector(*[(side - 1) / 2 for side in size[::-1]])
    return matrix


def _pixel_scale(points: Tensor, size: SizeLike, align_corners: bool) -> tuple[Tensor, Tensor]:
    if points.dim() == 0 or points.shape[-1] not in (2, 3):
        raise ValueError(f"points must have shape (..., 2) or (..., 3), got {tuple(points.shape)}")
    sides = as_size("size", size, points.shape[-1])
    matrix = constant(_normalized_to_pixels, sides, align_corners, like=widen(points))
    return matrix.diagonal()[:-1], matrix[:-1, -1]


def to_pixels(points: Tensor, size: SizeLike, align_corners: bool = False) -> Tensor:
    """Normalized points in pixels, where (0, 0) is the first pixel's center.

    Args:
        points: (..., ndim), as (x, y[, z]).
        size: the image's, (H, W) or (D, H, W).
        align_corners: whether -1 and 1 are the outer pixels' centers, and not their edges.
    """
    scale, center = _pixel_scale(points, size, align_corners)
    return points * scale + center


def to_normalized(points: Tensor, size: SizeLike, align_corners: bool = False) -> Tensor:
    """Points in pixels as normalized ones, from -1 to 1: the inverse of `to_pixels`.

    Args:
        points: (..., ndim), as (x, y[, z]).
        size: the image's, (H, W) or (D, H, W).
        align_corners: whether -1 and 1 are the outer pixels' centers, and not their edges.
    """
    scale, center = _pixel_scale(points, size, align_corners)
    return (points - center) / scale


def matrix_ndim(name: str, matrix: Tensor) -> int:
    """Whether a batch of affine or projective matrices is 2D or 3D."""
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(matrix).__name__}")
    if matrix.dim() != 3 or tuple(matrix.shape[1:]) not in ((2, 3), (3, 3), (3, 4), (4, 4)):
        raise ValueError(
            f"{name} must have shape (N, 2, 3), (N, 3, 3), (N, 3, 4) or (N, 4, 4), "
            f"got {tuple(matrix.shape)}"
        )
    return int(matrix.shape[2]) - 1


def homogeneous(matrix: Tensor) -> Tensor:
    """Affine matrices with their constant last row added; square ones as they are."""
    count, rows, columns = matrix.shape
    if rows == columns:
        return matrix
    last_row = constant(vector, *[0.0] * rows, 1.0, like=matrix)
    return torch.cat([matrix, last_row.expand(count, 1, columns)], dim=1)


def invert(name: str, matrix: Tensor) -> Tensor:
    """The inverses of a batch of affine or projective matrices, in the same shape."""
    inverse, failed = torch.linalg.inv_ex(as_factor(homogeneous(matrix)))
    if not torch.compiler.is_compiling() and failed.any():
        raise ValueError(f"{name}[{int(failed.nonzero()[0])}] is singular, so it has no inverse")
    return inverse[:, : matrix.shape[1]].to(matrix.dtype)


def _pixel_frames(
    name: str,
    matrix: Tensor,
    input_size: SizeLike,
    output_size: SizeLike | None,
    align_corners: bool,
) -> tuple[Tensor, Tensor]:
    ndim = matrix_ndim(name, matrix)
    source = as_size("input_size", input_size, ndim)
    target = source if output_size is None else as_size("output_size", output_size, ndim)
    like = as_factor(widen(matrix))
    return (
        constant(_normalized_to_pixels, source, align_corners, like=like),
        constant(_normalized_to_pixels, target, align_corners, like=like),
    )


def to_pixel_matrix(
    theta: Tensor,
    input_size: SizeLike,
    output_size: SizeLike | None = None,
    align_corners: bool = False,
) -> Tensor:
    """`theta` in the convention of OpenCV and kornia: input pixels to output pixels.

    `cv2.warpAffine` and `cv2.warpPerspective` then give the image that `warp` gives with `theta`.

    Args:
        theta: (N, 2, 3) or (N, 3, 4) if affine, (N, 3, 3) or (N, 4, 4) if projective.
        input_size: the input's (H, W) or (D, H, W).
        output_size: the output's, by default the same.
        align_corners: as in the `warp` that takes the theta.
    """
    source, target = _pixel_frames("theta", theta, input_size, output_size, align_corners)
    with full_precision(theta):
        matrix = target @ invert("theta", homogeneous(theta.to(target.dtype))) @ source.inverse()
    return matrix[:, : theta.shape[1]].to(widen(theta).dtype)


def from_pixel_matrix(
    matrix: Tensor,
    input_size: SizeLike,
    output_size: SizeLike | None = None,
    align_corners: bool = False,
) -> Tensor:
    """The `theta` of an OpenCV or kornia matrix; the inverse of `to_pixel_matrix`.

    Args:
        matrix: (N, 2, 3) or (N, 3, 4) if affine, (N, 3, 3) or (N, 4, 4) if projective.
        input_size: the input's (H, W) or (D, H, W).
        output_size: the output's, by default the same.
        align_corners: as in the `warp` that takes the theta.
    """
    source, target = _pixel_frames("matrix", matrix, input_size, output_size, align_corners)
    with full_precision(matrix):
        theta = source.inverse() @ invert("matrix", homogeneous(matrix.to(target.dtype))) @ target
    return theta[:, : matrix.shape[1]].to(widen(matrix).dtype)
