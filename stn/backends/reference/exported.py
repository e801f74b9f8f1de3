"""Sampling and pooling for export, using only operators that ONNX runtimes and TensorRT support.

These functions treat NaN and infinite coordinates as torch does. stn's own kernels treat them
differently.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stn.backends._specs import Sampling, Windows, accumulator, pixels_per_unit
from stn.backends.reference import adaptive, pool
from stn.backends.reference import sample as reference
from stn.backends.reference.coordinates import HORIZON, positions, products

# A normalized coordinate that is far outside the image, but small enough that an ONNX runtime can
# round it to an integer without overflow.
_FAR_OUTSIDE = 1e4


def matrix_grid(theta: Tensor, spec: Sampling) -> Tensor:
    """Return the normalized sampling grid of an affine or projective matrix."""
    matrix = theta.to(accumulator(theta.dtype))
    ndim, size = len(spec.size), list(spec.size)
    columns = [p / unit for p, unit in zip(positions(size, matrix), spec.units(), strict=True)]
    # Avoid matmul, which ONNX Runtime and TensorRT compute in TF32 on a GPU by default.
    grid = torch.stack(products(matrix, columns), -1)
    if theta.shape[1] > ndim:
        numerator, denominator = grid[..., :ndim], grid[..., ndim:]
        far = torch.full_like(numerator, _FAR_OUTSIDE).masked_fill(numerator < 0, -_FAR_OUTSIDE)
        grid = torch.where(denominator.abs() < HORIZON, far, numerator / denominator)
    return grid


def sample(image: Tensor, source: Tensor, spec: Sampling) -> Tensor:
    """Sample the image with a grid or matrix, using `F.grid_sample` if it supports the options."""
    size = image.shape[2:]
    in_pixels = spec.kind == "pixel" or spec.is_relative
    names = set(spec.padding_mode.split(","))
    if (
        len(names) > 1
        or "circular" in names
        or (spec.mode == "bicubic" and (len(size) == 3 or "zeros" not in names))
        or (in_pixels and (spec.mode == "nearest" or (spec.align_corners and 1 in size)))
        or not (image.is_floating_point() and math.isfinite(spec.fill.real))
    ):
        # ONNX's GridSample does not support these cases, or rounds them differently.
        return reference.sample(image, source, spec)

    planes = image.to(accumulator(image.dtype))
    grid = matrix_grid(source, spec) if spec.kind == "matrix" else source
    grid = grid.to(planes.dtype)
    if in_pixels:
        axes = list(grid.unbind(-1))
        origins = positions(spec.size, grid, centered=False)
        scale, _ = spec.scale_and_shift(size)
        for a, n in enumerate(reversed(size)):
            pixel = axes[a] * scale[a] + origins[a] if spec.is_relative else axes[a]
            axes[a] = (pixel - (n - 1) / 2) / pixels_per_unit(n, spec.align_corners)
        grid = torch.stack(axes, -1)

    if planes.shape[0] != grid.shape[0]:
        if planes.shape[0] == 1:
            planes = planes.expand(grid.shape[0], *planes.shape[1:])
        else:
            grid = grid.expand(planes.shape[0], *grid.shape[1:])
    options = (spec.mode, names.pop(), spec.align_corners)
    if spec.fill == 0:
        return F.grid_sample(planes, grid, *options).to(image.dtype)
    return (F.grid_sample(planes - spec.fill, grid, *options) + spec.fill).to(image.dtype)


def max_pool(input: Tensor, windows: Windows) -> Tensor:
    """Apply regular or adaptive max pooling with exportable operators."""
    if windows.output_size:
        return adaptive.maximum(input, windows.output_size)
    return getattr(F, f"max_pool{windows.ndim}d")(input, *windows[:5])


def avg_pool(input: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
    """Apply regular or adaptive average pooling with exportable operators."""
    if windows.output_size:
        wide = input.to(accumulator(input.dtype))
        return adaptive.average(wide, windows.output_size).to(input.dtype)
    return pool.avg_pool(input, windows, count_padding, divisor)
