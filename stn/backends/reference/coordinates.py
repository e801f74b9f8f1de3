"""Coordinates from grids and matrices: the twin of ``kernels/common/source.h``.

Products are written out element by element, so neither autocast nor TF32 can coarsen them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn.backends._params import Padding
from stn.backends._specs import Sampling, accumulator

FAR = 1e24
HORIZON = 1e-12


def positions(size: Sequence[int], like: Tensor, *, centered: bool = True) -> list[Tensor]:
    """Each axis's pixel numbers, x first, shaped to broadcast over ``size``."""
    result = []
    for a, n in enumerate(reversed(size)):
        numbers = torch.arange(n, dtype=like.dtype, device=like.device)
        result.append((numbers - (n - 1) / 2 if centered else numbers).view(-1, *[1] * a))
    return result


def products(matrix: Tensor, points: Sequence[Tensor]) -> list[Tensor]:
    """Each row of (N, rows, D + 1) times (point, 1), as (N, *size)."""
    ndim = len(points)
    entries = matrix[(..., *[None] * ndim)]
    result = []
    for row in entries.unbind(1):
        total = row[:, ndim]
        for j in reversed(range(ndim)):
            total = total + row[:, j] * points[j]
        result.append(total)
    return result


def _moments(grads: Sequence[Tensor], points: Sequence[Tensor]) -> Tensor:
    """The adjoint of `products`."""
    factors: list[Tensor | int] = [*points, 1]
    rows = [[(g * p).flatten(1).sum(1) for p in factors] for g in grads]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def _normalized_positions(spec: Sampling, like: Tensor) -> list[Tensor]:
    """By torch's own steps, whose rounding decides the ties of nearest mode."""
    result = []
    for a, n in enumerate(reversed(spec.size)):
        aligned = torch.linspace(-1, 1, n, dtype=like.dtype, device=like.device)
        position = aligned if spec.align_corners and n > 1 else aligned * (n - 1) / n
        result.append(position.view(-1, *[1] * a))
    return result


def affine_grid(theta: Tensor, spec: Sampling) -> Tensor:
    matrix = theta.to(accumulator(theta.dtype))
    return torch.stack(products(matrix, _normalized_positions(spec, matrix)), -1).to(theta.dtype)


def affine_grid_grad(grad: Tensor, spec: Sampling) -> Tensor:
    wide = grad.to(accumulator(grad.dtype))
    return _moments(wide.unbind(-1), _normalized_positions(spec, wide)).to(grad.dtype)


def factors(theta: Tensor, spec: Sampling, image_size: Sequence[int]) -> Tensor:
    rows = spec.factors(image_size)[: theta.shape[1]]
    if theta.is_cuda:  # an upload waits for the GPU, and no graph can capture it
        entries = [theta.new_full((), entry) for row in rows for entry in row]
        return torch.stack(entries).view(len(rows), -1)
    return theta.new_tensor(rows)


def _matrix_rows(theta: Tensor, spec: Sampling, image_size: Sequence[int]) -> list[Tensor]:
    matrix = (theta * factors(theta, spec, image_size)).clamp(-FAR, FAR)
    matrix = torch.where(theta.isinf(), theta, matrix)
    return products(matrix, positions(spec.size, theta))


def pixels(source: Tensor, spec: Sampling, image_size: Sequence[int]) -> list[Tensor]:
    """The pixel coordinates of every output point: (N, *size) for each axis, x first."""
    scale, shift = spec.scale_and_shift(image_size)
    ndim = len(image_size)
    if spec.kind == "matrix":
        rows = _matrix_rows(source, spec, image_size)
        if len(rows) == ndim:
            return [row + offset for row, offset in zip(rows, shift, strict=True)]
        horizon = rows[ndim].abs() < HORIZON
        depth = rows[ndim].masked_fill(horizon, 1)
        far = [(top.detach() * 0 + 1 - 2 * (top < 0)) * FAR for top in rows[:ndim]]
        return [torch.where(horizon, far[a], rows[a] / depth + shift[a]) for a in range(ndim)]

    origins = positions(spec.size, source, centered=False) if spec.is_relative else shift
    if spec.kind == "normalized" and spec.mode == "nearest":
        source = (source + 1) - 1  # as torch rounds it, which decides the ties
    result = []
    for a, (entry, padding) in enumerate(zip(source.unbind(-1), spec.padding(), strict=True)):
        pixel = entry.clamp(-FAR, FAR) * scale[a] + origins[a]
        result.append(pixel + entry.detach() * 0 if padding >= Padding.REFLECT else pixel)
    return result


def pixels_grad(
    grads: list[Tensor], source: Tensor, spec: Sampling, image_size: Sequence[int]
) -> Tensor:
    """From the gradient of `pixels` to that of the source."""
    ndim = len(image_size)
    if spec.kind != "matrix":
        scale, _ = spec.scale_and_shift(image_size)
        return torch.stack([grads[a] * scale[a] for a in range(ndim)], -1)
    if source.shape[1] > ndim:
        *tops, depth = _matrix_rows(source, spec, image_size)
        horizon = depth.abs() < HORIZON
        inverse = depth.masked_fill(horizon, 1).reciprocal().masked_fill(horizon, 0)
        grads = [grad * inverse for grad in grads]
        terms = [(top * inverse).clamp(-FAR, FAR) * grads[a] for a, top in enumerate(tops)]
        grads.append(-torch.stack(terms).sum(0))
    return _moments(grads, positions(spec.size, source)) * factors(source, spec, image_size)
