"""Computes the coordinates at which an image is sampled, from a grid or a matrix.

This is the reference implementation of ``kernels/common/source.h``.

Matrix products are written as explicit sums, because autocast and TF32 lower matmul's precision.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn.backends._params import Padding
from stn.backends._specs import Sampling, accumulator

# Coordinates are clamped to this magnitude, which is far outside any image but still finite.
FAR = 1e24
# The denominator of a projective transform counts as zero if its absolute value is below this.
HORIZON = 1e-12


def positions(size: Sequence[int], like: Tensor, *, centered: bool = True) -> list[Tensor]:
    """Return the pixel indices of each axis in (x, y, z) order, shaped to broadcast to ``size``.

    With `centered`, the indices are measured from the center of the axis.
    """
    result = []
    for a, n in enumerate(reversed(size)):
        numbers = torch.arange(n, dtype=like.dtype, device=like.device)
        result.append((numbers - (n - 1) / 2 if centered else numbers).view(-1, *[1] * a))
    return result


def products(matrix: Tensor, points: Sequence[Tensor]) -> list[Tensor]:
    """Multiply matrices of shape (N, rows, D + 1) by the homogeneous points (x, y[, z], 1).

    `points` holds one coordinate tensor per axis, and these broadcast to a common `size`. The
    result has one tensor of shape (N, *size) for each matrix row.
    """
    ndim = len(points)
    entries = matrix[(..., *[None] * ndim)]
    result = []
    for row in entries.unbind(1):
        total = row[:, ndim]
        for j in reversed(range(ndim)):
            total = total + row[:, j] * points[j]
        result.append(total)
    return result


def _products_grad(grads: Sequence[Tensor], points: Sequence[Tensor]) -> Tensor:
    """Backpropagate `grads` through the function `products`, and return the matrix's gradient."""
    factors: list[Tensor | int] = [*points, 1]
    rows = [[(g * p).flatten(1).sum(1) for p in factors] for g in grads]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def _normalized_positions(spec: Sampling, like: Tensor) -> list[Tensor]:
    """Return the normalized coordinates of each axis, computed as `F.affine_grid` does.

    The rounding must match torch's. In nearest-neighbor sampling, it decides which pixel is read
    for a point halfway between two pixels.
    """
    result = []
    for a, n in enumerate(reversed(spec.size)):
        aligned = torch.linspace(-1, 1, n, dtype=like.dtype, device=like.device)
        position = aligned if spec.align_corners and n > 1 else aligned * (n - 1) / n
        result.append(position.view(-1, *[1] * a))
    return result


def affine_grid(theta: Tensor, spec: Sampling) -> Tensor:
    """Return the normalized sampling grid of affine matrices, as `F.affine_grid` does."""
    matrix = theta.to(accumulator(theta.dtype))
    return torch.stack(products(matrix, _normalized_positions(spec, matrix)), -1).to(theta.dtype)


def affine_grid_grad(grad: Tensor, spec: Sampling) -> Tensor:
    """Return the gradient of theta, given the gradient of the grid from `affine_grid`."""
    wide = grad.to(accumulator(grad.dtype))
    return _products_grad(wide.unbind(-1), _normalized_positions(spec, wide)).to(grad.dtype)


def factors(theta: Tensor, spec: Sampling, image_size: Sequence[int]) -> Tensor:
    """Return the elementwise factors that convert theta from normalized units to pixels."""
    rows = spec.factors(image_size)[: theta.shape[1]]
    # Create the entries directly on the GPU. A copy from the CPU would make the CPU wait for the
    # GPU, and a CUDA graph could not capture that copy.
    if theta.is_cuda:
        entries = [theta.new_full((), entry) for row in rows for entry in row]
        return torch.stack(entries).view(len(rows), -1)
    return theta.new_tensor(rows)


def _matrix_rows(theta: Tensor, spec: Sampling, image_size: Sequence[int]) -> list[Tensor]:
    matrix = (theta * factors(theta, spec, image_size)).clamp(-FAR, FAR)
    matrix = torch.where(theta.isinf(), theta, matrix)
    return products(matrix, positions(spec.size, theta))


def pixels(source: Tensor, spec: Sampling, image_size: Sequence[int]) -> list[Tensor]:
    """Return the position in the input image, in pixels, at which each output point is sampled.

    `source` is a grid or a matrix. The result has one (N, *size) tensor per axis, in (x, y, z)
    order.
    """
    scale, shift = spec.scale_and_shift(image_size)
    ndim = len(image_size)
    if spec.kind == "matrix":
        rows = _matrix_rows(source, spec, image_size)
        if len(rows) == ndim:
            return [row + offset for row, offset in zip(rows, shift, strict=True)]
        horizon = rows[ndim].abs() < HORIZON
        denominator = rows[ndim].masked_fill(horizon, 1)
        far = [
            (numerator.detach() * 0 + 1 - 2 * (numerator < 0)) * FAR for numerator in rows[:ndim]
        ]
        return [torch.where(horizon, far[a], rows[a] / denominator + shift[a]) for a in range(ndim)]

    origins = positions(spec.size, source, centered=False) if spec.is_relative else shift
    if spec.kind == "normalized" and spec.mode == "nearest":
        source = (source + 1) - 1  # round as torch does, so that ties pick the same pixel
    result = []
    for a, (entry, padding) in enumerate(zip(source.unbind(-1), spec.padding(), strict=True)):
        pixel = entry.clamp(-FAR, FAR) * scale[a] + origins[a]
        result.append(pixel + entry.detach() * 0 if padding >= Padding.REFLECT else pixel)
    return result


def pixels_grad(
    grads: list[Tensor], source: Tensor, spec: Sampling, image_size: Sequence[int]
) -> Tensor:
    """Return the gradient of `source` (a grid or matrix), given the pixel positions' gradients."""
    ndim = len(image_size)
    if spec.kind != "matrix":
        scale, _ = spec.scale_and_shift(image_size)
        return torch.stack([grads[a] * scale[a] for a in range(ndim)], -1)
    if source.shape[1] > ndim:
        *numerators, denominator = _matrix_rows(source, spec, image_size)
        horizon = denominator.abs() < HORIZON
        inverse = denominator.masked_fill(horizon, 1).reciprocal().masked_fill(horizon, 0)
        grads = [grad * inverse for grad in grads]
        terms = [
            (numerator * inverse).clamp(-FAR, FAR) * grads[a]
            for a, numerator in enumerate(numerators)
        ]
        grads.append(-torch.stack(terms).sum(0))
    return _products_grad(grads, positions(spec.size, source)) * factors(source, spec, image_size)
