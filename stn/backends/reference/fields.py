"""The twins of ``kernels/cpu/fields.h``. A field is (1, ndim, *size), in voxels, with x first.

Options with an entry for each axis are in tensor order.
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
    """What lies behind and ahead along x, y and z. The edge is repeated."""
    for dim in range(-1, 1 - values.dim(), -1):
        size = values.shape[dim]
        padded = remap.pad(values, [0, 0] * (-1 - dim) + [1, 1], "replicate", 0)
        yield padded.narrow(dim, 0, size), padded.narrow(dim, 2, size)


def displace(image: Tensor, field: Tensor, matrix: Tensor, zeros: bool) -> Tensor:
    axes = [torch.arange(n, device=field.device) for n in field.shape[2:]]
    points = [x + field[:, -1 - i] for i, x in enumerate(torch.meshgrid(*axes, indexing="ij"))]
    grid, sides = [], image.shape[:1:-1]
    for row, side in zip(matrix, sides, strict=True):
        there = sum((row[i] * x for i, x in enumerate(reversed(points))), row[-1])
        grid.append(there.nan_to_num() * (2 / (side - 1)) - 1)
    warped = F.grid_sample(image, torch.stack(grid, -1), "bilinear", "border", True)
    for there, side in zip(grid, sides, strict=True) if zeros else ():
        warped = warped * (there.abs() <= side / (side - 1))
    return warped


def force(
    pull: Tensor,
    warped: Tensor,
    target: Tensor,
    weights: Tensor,
    gain: Sequence[float],
    sigma: Sequence[float],
    radius: Sequence[int],
    difference: float,
) -> Tensor:
    slopes = [
        (ahead - behind) * gain[-1 - i] for i, (behind, ahead) in enumerate(neighbors(warped))
    ]
    strength = (pull + difference * (target - warped)) * weights
    return filters.blur(torch.cat(slopes, 1) * strength, sigma, radius, "symmetric")


def advect(
    field: Tensor,
    force: Tensor,
    softness: Tensor,
    gain: Sequence[float],
    sigma: Sequence[float],
    radius: Sequence[int],
) -> Tensor:
    unit = force * (force.square().sum(1, keepdim=True) + softness).rsqrt()
    steps = [part * gain[-1 - i] for i, part in enumerate(unit.split(1, 1))]
    moved = field + torch.cat(steps, 1)
    for step, (behind, ahead) in zip(steps, neighbors(field), strict=True):
        moved = moved + (torch.where(step > 0, ahead, behind) - field) * step.abs()
    return filters.blur(moved, sigma, radius, "symmetric")


def least_jacobian(field: Tensor) -> Tensor:
    ndim = field.shape[1]
    units = torch.eye(ndim, dtype=field.dtype, device=field.device).view(ndim, 1, ndim, *[1] * ndim)
    edges = [
        (field - behind + unit, ahead - field + unit)
        for unit, (behind, ahead) in zip(units, neighbors(field), strict=True)
    ]
    return functools.reduce(torch.minimum, itertools.starmap(_volume, itertools.product(*edges)))


def _volume(u: Tensor, v: Tensor, w: Tensor | None = None) -> Tensor:
    if w is None:
        return u[:, :1] * v[:, 1:] - u[:, 1:] * v[:, :1]
    return (torch.linalg.cross(u, v, dim=1) * w).sum(1, keepdim=True)
