"""Plain PyTorch versions of the deformable registration kernels (``kernels/common/params.h``).

A displacement field has shape (1, ndim, *size). Its values are in voxels, and its channels are in
(x, y, z) order. Options with one entry per axis, such as `sigma`, are in the order of the tensor's
dimensions, which is (z, y, x).
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stn.backends.reference import filters, remap


def neighbors(values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each voxel's previous and next neighbor along x, y and z, repeating the edge values."""
    for dim in range(-1, 1 - values.dim(), -1):
        size = values.shape[dim]
        padded = remap.pad(values, [0, 0] * (-1 - dim) + [1, 1], "replicate", 0)
        yield padded.narrow(dim, 0, size), padded.narrow(dim, 2, size)


def displace(image: Tensor, field: Tensor, matrix: Tensor, zeros: bool) -> Tensor:
    """Sample the image at ``matrix @ (x + field(x), 1)`` with linear interpolation.

    If `zeros` is true, points outside the image give 0. If it is false, they give the value of the
    nearest voxel on the image's edge.
    """
    axes = [torch.arange(n, device=field.device) for n in field.shape[2:]]
    points = [x + field[:, -1 - i] for i, x in enumerate(torch.meshgrid(*axes, indexing="ij"))]
    grid, sides = [], image.shape[:1:-1]
    for row, side in zip(matrix, sides, strict=True):
        coordinate = sum((row[i] * x for i, x in enumerate(reversed(points))), row[-1])
        grid.append(coordinate.nan_to_num() * (2 / (side - 1)) - 1)
    warped = F.grid_sample(image, torch.stack(grid, -1), "bilinear", "border", True)
    for coordinate, side in zip(grid, sides, strict=True) if zeros else ():
        warped = warped * (coordinate.abs() <= side / (side - 1))
    return warped


def force(
    similarity_grad: Tensor,
    warped: Tensor,
    target: Tensor,
    weights: Tensor,
    gain: Sequence[float],
    sigma: Sequence[float],
    radius: Sequence[int],
    difference: float,
) -> Tensor:
    """Return the direction in which each voxel should move to match `target` better.

    The derivative of the similarity with respect to each value of `warped` is
    `similarity_grad + difference * (target - warped)`. This derivative is multiplied by the central
    differences of `warped`, by `gain` and by `weights`. The result is that product, blurred.
    """
    strength = (similarity_grad + difference * (target - warped)) * weights
    return filters.blur(torch.cat(_slopes(warped, gain), 1) * strength, sigma, radius, "symmetric")


def advect(
    field: Tensor,
    force: Tensor,
    softness: Tensor,
    gain: Sequence[float],
    sigma: Sequence[float],
    radius: Sequence[int],
) -> Tensor:
    """Apply one update step to the displacement field `field`, and return the blurred result.

    The step is `gain * force / sqrt(|force|^2 + softness)`, and must be shorter than one voxel. It
    is composed with `field`, and not simply added to it. The composed field is then blurred with a
    Gaussian of standard deviation `sigma`.
    """
    unit = force * (force.square().sum(1, keepdim=True) + softness).rsqrt()
    steps = [part * gain[-1 - i] for i, part in enumerate(unit.split(1, 1))]
    moved = field + torch.cat(steps, 1)
    for step, (previous, following) in zip(steps, neighbors(field), strict=True):
        moved = moved + (torch.where(step > 0, following, previous) - field) * step.abs()
    return filters.blur(moved, sigma, radius, "symmetric")


def least_jacobian(field: Tensor) -> Tensor:
    """Return the smallest Jacobian determinant of the deformation at each voxel.

    The minimum is over the grid cells (4 in 2D, 8 in 3D) that have the voxel as a corner.
    """
    ndim = field.shape[1]
    units = torch.eye(ndim, dtype=field.dtype, device=field.device).view(ndim, 1, ndim, *[1] * ndim)
    edges = [
        (field - previous + unit, following - field + unit)
        for unit, (previous, following) in zip(units, neighbors(field), strict=True)
    ]
    return functools.reduce(torch.minimum, itertools.starmap(_volume, itertools.product(*edges)))


def edge_directions(image: Tensor, weights: Tensor, gain: Sequence[float]) -> Tensor:
    """Encode the edge direction at each voxel as a vector that ignores the gradient's sign.

    The gradient consists of the central differences, times `gain`. The vector holds the traceless
    part of the gradient's outer product with itself: 2 channels in 2D, and 5 in 3D. It has about
    the same length at all strong edges, and is multiplied by `weights`. It is nearly zero where the
    gradient is far weaker than the image's mean gradient.
    """
    x, y, *rest = slopes = _slopes(image, gain)
    square = torch.cat(slopes, 1).square().sum(1, keepdim=True)
    mean = (square * weights).sum() / (weights.sum() + 1e-9)
    channels = [(x * x - y * y) / 2, x * y]
    for z in rest:
        channels += [x * z, y * z, (3 * z * z - square) / 12**0.5]
    return torch.cat(channels, 1) * (weights / (square + (mean + 1e-12)))


def _slopes(image: Tensor, gain: Sequence[float]) -> list[Tensor]:
    return [
        (following - previous) * gain[-1 - i]
        for i, (previous, following) in enumerate(neighbors(image))
    ]


def _volume(u: Tensor, v: Tensor, w: Tensor | None = None) -> Tensor:
    if w is None:
        return u[:, :1] * v[:, 1:] - u[:, 1:] * v[:, :1]
    return (torch.linalg.cross(u, v, dim=1) * w).sum(1, keepdim=True)
