"""A first guess at a mapping's inverse, near enough for Newton's method however strong it is.

Every node of a grid is mapped forward, and leaves the way back to itself where it lands.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.sizes import are_fixed
from stn.backends._specs import Sampling
from stn.functional._ops.sample import sample_image_grad_op
from stn.geometry._numerics import channels_to_end, constant
from stn.geometry.coordinates import identity_theta, lattice

_LEAST_NODES = 2**10
_ALWAYS_AFFORDABLE = 2**16  # nodes
_FAINT = 0.01  # the weight of a coarser guess, against that of one node


def node_counts(resolution: tuple[int, ...], points: int) -> tuple[int, ...]:
    """A grid that shows all that the mapping does, unless that costs more than the points do."""
    ndim = len(resolution)
    if not are_fixed(points, *resolution):
        return (32,) * ndim
    affordable = max(points / 2**ndim, _ALWAYS_AFFORDABLE)
    needed = max(math.prod(resolution), points / 2**ndim, _LEAST_NODES)
    scale = (min(affordable, needed) / math.prod(resolution)) ** (1 / ndim)
    return tuple(max(round(side * scale), 2) for side in resolution)


def rough_inverse(grid: Tensor) -> Callable[[Tensor], Tensor]:
    """From a mapping's grid (N, *size, ndim), a function of points (N, P, ndim)."""
    size = [int(side) for side in grid.shape[1:-1]]
    back = (constant(lattice, tuple(size), False, like=grid) - grid).nan_to_num(0.0, 0.0, 0.0)
    left = torch.cat([back, torch.ones_like(back[..., :1])], -1).movedim(grid.dim() - 1, 1)
    # The sampler's gradient spreads each value over the pixels round its point.
    landing = Sampling("normalized", size, "bilinear", "zeros", False, 0.0)
    shifts = _means(sample_image_grad_op(left, grid, size, False, False, *landing), size)

    def guess(points: Tensor) -> Tensor:
        row = points[:, None] if len(size) == 2 else points[:, None, None]
        found = SF.grid_sample(shifts, row, padding_mode="border", align_corners=False)
        return points + channels_to_end(found.flatten(2))

    return guess


def _means(sums: Tensor, size: list[int]) -> Tensor:
    """The last channel holds the weights. Where no node landed, a coarser grid's mean stands in."""
    totals, weights = sums[:, :-1], sums[:, -1:]
    if any(side > 2 for side in size):
        halved = [(side + 1) // 2 for side in size]
        pool = SF.avg_pool2d if len(size) == 2 else SF.avg_pool3d
        windows = [min(side, 2) for side in size]
        coarse = _means(pool(sums, windows, ceil_mode=True), halved)
        theta = constant(identity_theta, len(size), like=sums)[None]
        totals = totals + _FAINT * SF.warp(coarse, theta, size, padding_mode="border")
    return totals / (weights + _FAINT)
