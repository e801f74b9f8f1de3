"""Normalized coordinates, and conversions to and from pixel coordinates.

Sizes are in tensor order, (H, W) or (D, H, W). Points are ordered (x, y) or (x, y, z).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size
from stn._base.sizes import are_constant, largest
from stn.geometry._numerics import as_factor, at_least_float32, constant, full_precision


def axis_positions(side: int, align_corners: bool) -> Tensor:
    """Return the normalized positions of the `side` pixel centers along one axis, in float64."""
    doubled = 2 * torch.arange(side, dtype=torch.float64) - (side - 1)
    return doubled / extent(side, align_corners)


def pixel_centers(size: tuple[int, ...], align_corners: bool) -> Tensor:
    """Return the normalized position of every pixel center, as (*size, ndim) in float64."""
    axes = torch.meshgrid([axis_positions(side, align_corners) for side in size], indexing="ij")
    return torch.stack(axes[::-1], dim=-1)


def extent(side: int, align_corners: bool) -> int:
    """Return the distance in pixels from coordinate -1 to 1, on an axis with `side` pixels."""
    return largest(side - 1, 1) if align_corners else side


def aspect_of(size: Sequence[int], align_corners: bool = False) -> tuple[float, ...]:
    """Return the lengths of an image's x, y[, z] axes, as fractions of the longest axis."""
    lengths = [extent(side, align_corners) for side in size[::-1]]
    longest = largest(*lengths)
    return tuple(length / longest for length in lengths)


def identity_theta(ndim: int) -> Tensor:
    """Return the affine matrix (ndim, ndim + 1) of the identity, in float64."""
    return torch.eye(ndim, ndim + 1, dtype=torch.float64)


def vector(*values: float) -> Tensor:
    """Return `values` as a 1D float64 tensor. The values may be symbolic during export."""
    if are_constant(*values):
        return torch.tensor(values, dtype=torch.float64)
    return torch.stack([torch.ones((), dtype=torch.float64) * value for value in values])


def _normalized_to_pixels(size: tuple[int, ...], align_corners: bool) -> Tensor:
    matrix = torch.diag(vector(*[extent(side, align_corners) / 2 for side in size[::-1]], 1.0))
    matrix[:-1, -1] = vector(*[(side - 1) / 2 for side in size[::-1]])
    return matrix


def _pixel_scale(points: Tensor, size: SizeLike, align_corners: bool) -> tuple[Tensor, Tensor]:
    if points.dim() == 0 or points.shape[-1] not in (1, 2, 3):
        raise ValueError(f"points must have 1, 2 or 3 coordinates, got shape {tuple(points.shape)}")
    sides = as_size("size", size, points.shape[-1])
    matrix = constant(_normalized_to_pixels, sides, align_corners, like=at_least_float32(points))
    return matrix.diagonal()[:-1], matrix[:-1, -1]


def to_pixels(points: Tensor, size: SizeLike, align_corners: bool = False) -> Tensor:
    """Convert points from normalized coordinates to pixel coordinates.

    Args:
        points: Points of shape (..., ndim), ordered (x, y[, z]). The image spans -1 to 1.
        size: The size of the image in pixels, (H, W) or (D, H, W). One number means equal sides.
        align_corners: If true, -1 and 1 are the centers of the outermost pixels. If false, they are
            the outer edges of those pixels.

    Returns:
        The points in pixels, with the same shape. (0, 0) is the center of the first pixel.

    Raises:
        ValueError: If the last dimension of `points` is not 1, 2 or 3, or `size` does not match.

    Examples:
        >>> import torch
        >>> from stn.geometry import to_pixels
        >>> to_pixels(torch.tensor([0.0, 0.0]), (48, 64)).tolist()  # The center of the image.
        [31.5, 23.5]
    """
    scale, center = _pixel_scale(points, size, align_corners)
    return points * scale + center


def to_normalized(points: Tensor, size: SizeLike, align_corners: bool = False) -> Tensor:
    """Convert points from pixel coordinates to normalized coordinates.

    This function is the inverse of `to_pixels`.

    Args:
        points: Points of shape (..., ndim) in pixels, ordered (x, y[, z]). (0, 0) is the center of
            the first pixel.
        size: The size of the image in pixels, (H, W) or (D, H, W). One number means equal sides.
        align_corners: If true, -1 and 1 are the centers of the outermost pixels. If false, they are
            the outer edges of those pixels.

    Returns:
        The points with the same shape, in coordinates in which the image spans -1 to 1.

    Raises:
        ValueError: If the last dimension of `points` is not 1, 2 or 3, or `size` does not match.

    Examples:
        >>> import torch
        >>> from stn.geometry import to_normalized
        >>> to_normalized(torch.tensor([0.0, 0.0]), (2, 4)).tolist()  # The first pixel's center.
        [-0.75, -0.5]
    """
    scale, center = _pixel_scale(points, size, align_corners)
    return (points - center) / scale


def matrix_ndim(name: str, matrix: Tensor) -> int:
    """Check a batch of affine or projective matrices, and return the number of spatial axes."""
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(matrix).__name__}")
    if matrix.dim() != 3 or tuple(matrix.shape[1:]) not in ((1, 2), (2, 3), (3, 3), (3, 4), (4, 4)):
        raise ValueError(
            f"{name} must have shape (N, 2, 3), (N, 3, 3), (N, 3, 4) or (N, 4, 4), "
            f"or (N, 1, 2) for signals, got {tuple(matrix.shape)}"
        )
    return int(matrix.shape[2]) - 1


def homogeneous(matrix: Tensor) -> Tensor:
    """Append the row (0, ..., 0, 1) to affine matrices. Return square matrices unchanged."""
    count, rows, columns = matrix.shape
    if rows == columns:
        return matrix
    last_row = constant(vector, *[0.0] * rows, 1.0, like=matrix)
    return torch.cat([matrix, last_row.expand(count, 1, columns)], dim=1)


def invert(name: str, matrix: Tensor) -> Tensor:
    """Invert a batch of affine or projective matrices. The result has the same shape."""
    inverse, failed = torch.linalg.inv_ex(as_factor(homogeneous(matrix)))
    if not torch.compiler.is_compiling() and failed.any():
        raise ValueError(f"{name}[{int(failed.nonzero()[0])}] is singular, so it has no inverse")
    return inverse[:, : matrix.shape[1]].to(matrix.dtype)


def _to_pixel_matrices(
    name: str,
    matrix: Tensor,
    input_size: SizeLike,
    output_size: SizeLike | None,
    align_corners: bool,
) -> tuple[Tensor, Tensor]:
    """Return the matrices from normalized to pixel coordinates, for the input and the output."""
    ndim = matrix_ndim(name, matrix)
    source = as_size("input_size", input_size, ndim)
    target = source if output_size is None else as_size("output_size", output_size, ndim)
    like = as_factor(at_least_float32(matrix))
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
    """Convert `theta` to the matrix convention of OpenCV and kornia.

    With the result, `cv2.warpAffine` or `cv2.warpPerspective` produces the same image as
    `stn.functional.warp` does with `theta`.

    Args:
        theta: Matrices that map output to input positions in normalized coordinates. The shape is
            (N, 2, 3) or (N, 3, 4) if affine, and (N, 3, 3) or (N, 4, 4) if projective.
        input_size: The size of the input image in pixels, (H, W) or (D, H, W).
        output_size: The size of the output image in pixels. The default is `input_size`.
        align_corners: The value of `align_corners` that you pass to `warp` with `theta`.

    Returns:
        Matrices with the shape of `theta` that map input pixels to output pixels.

    Raises:
        ValueError: If `theta` has another shape, or one of its matrices is singular.

    Examples:
        >>> import torch
        >>> from stn.geometry import to_pixel_matrix
        >>> theta = torch.tensor([[[1.0, 0.0, 0.5], [0.0, 1.0, 0.0]]])
        >>> to_pixel_matrix(theta, (32, 32))[0, 0, 2].item()  # The image moves 8 pixels left.
        -8.0
    """
    source, target = _to_pixel_matrices("theta", theta, input_size, output_size, align_corners)
    with full_precision(theta):
        matrix = target @ invert("theta", homogeneous(theta.to(target.dtype))) @ source.inverse()
    return matrix[:, : theta.shape[1]].to(at_least_float32(theta).dtype)


def from_pixel_matrix(
    matrix: Tensor,
    input_size: SizeLike,
    output_size: SizeLike | None = None,
    align_corners: bool = False,
) -> Tensor:
    """Convert an OpenCV or kornia matrix to a `theta` for `stn.functional.warp`.

    This function is the inverse of `to_pixel_matrix`.

    Args:
        matrix: Matrices that map input pixels to output pixels. The shape is (N, 2, 3) or (N, 3, 4)
            if affine, and (N, 3, 3) or (N, 4, 4) if projective.
        input_size: The size of the input image in pixels, (H, W) or (D, H, W).
        output_size: The size of the output image in pixels. The default is `input_size`.
        align_corners: The value of `align_corners` that you will pass to `warp` with the result.

    Returns:
        Matrices with the shape of `matrix` that map output to input positions in normalized
        coordinates.

    Raises:
        ValueError: If `matrix` has another shape, or one of its matrices is singular.

    Examples:
        >>> import torch
        >>> from stn.geometry import from_pixel_matrix
        >>> shift_left = torch.tensor([[[1.0, 0.0, -8.0], [0.0, 1.0, 0.0]]])
        >>> from_pixel_matrix(shift_left, (32, 32))[0, 0, 2].item()
        0.5
    """
    source, target = _to_pixel_matrices("matrix", matrix, input_size, output_size, align_corners)
    with full_precision(matrix):
        theta = source.inverse() @ invert("matrix", homogeneous(matrix.to(target.dtype))) @ target
    return theta[:, : matrix.shape[1]].to(at_least_float32(matrix).dtype)
