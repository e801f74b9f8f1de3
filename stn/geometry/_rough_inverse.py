"""An approximate inverse of a mapping, used as the initial guess for Newton's method.

Each node of a regular grid is mapped forward. At the position where a node lands, we store the
shift that leads back to the node. Interpolating these shifts gives a good guess even for strong
deformations.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.sizes import are_constant
from stn.backends._specs import Sampling
from stn.functional._ops.sample import sample_image_grad_op
from stn.geometry._numerics import constant
from stn.geometry._sampler import as_row, interpolate_at
from stn.geometry.coordinates import identity_theta, pixel_centers

_MIN_NODES = 2**10
# `node_counts` chooses a grid with at most about `points / 2**ndim` nodes, where `points` is the
# number of points to invert. If that limit is below this value, this value is the limit instead.
_MIN_NODE_BUDGET = 2**16
# The weight of the coarse estimate in `_weighted_means`. The inverse of the mapping is stored as
# one shift per pixel. Each shift is a weighted mean over the grid nodes that are mapped near that
# pixel, and a node that lands exactly on the pixel has a weight of 1. The mean also includes an
# estimate from a coarser grid, so that a pixel with no node nearby still gets a shift.
_COARSE_WEIGHT = 0.01


def node_counts(resolution: tuple[int, ...], points: int) -> tuple[int, ...]:
    """Return the size of the grid on which to approximate the inverse of a mapping.

    `resolution` is the grid size that is needed to represent the mapping, and `points` is the
    number of points to invert. Normally, the returned grid is at least as fine as `resolution`. It
    is coarser if `resolution` has more nodes than both `points / 2**ndim` and `_MIN_NODE_BUDGET`,
    because computing such a fine grid would cost more than inverting the points.
    """
    ndim = len(resolution)
    if not are_constant(points, *resolution):
        return (32,) * ndim
    budget = max(points / 2**ndim, _MIN_NODE_BUDGET)
    needed = max(math.prod(resolution), points / 2**ndim, _MIN_NODES)
    scale = (min(budget, needed) / math.prod(resolution)) ** (1 / ndim)
    return tuple(max(round(side * scale), 2) for side in resolution)


def rough_inverse(grid: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that approximately inverts a mapping at points (N, P, ndim).

    `grid` is the mapping's sampling grid, of shape (N, *size, ndim).
    """
    if grid.dim() == 3:
        guess_in_row = rough_inverse(as_row(grid))
        return lambda points: guess_in_row(as_row(points)[:, 0])[..., :1]
    size = [int(side) for side in grid.shape[1:-1]]
    inverse_shifts = (constant(pixel_centers, tuple(size), False, like=grid) - grid).nan_to_num(
        0.0, 0.0, 0.0
    )
    weighted_shifts = torch.cat(
        [inverse_shifts, torch.ones_like(inverse_shifts[..., :1])], -1
    ).movedim(grid.dim() - 1, 1)
    # Distribute each grid node's inverse shift over the pixels around the position that the node is
    # mapped to. Use `sample_image_grad_op` for this, because the gradient of `grid_sample` with
    # respect to the image distributes values in exactly the same way.
    sampling = Sampling("normalized", size, "bilinear", "zeros", False, 0.0)
    shifts = _weighted_means(
        sample_image_grad_op(weighted_shifts, grid, size, False, False, *sampling), size
    )
    return lambda points: points + interpolate_at(shifts, points)


def _weighted_means(sums: Tensor, size: list[int]) -> Tensor:
    """Divide the weighted sums in `sums` by their total weights, which are its last channel.

    The means are also computed recursively on a grid of half the size. These coarse means are mixed
    in with a small weight, so that a pixel with a total weight of 0 still gets a value.
    """
    totals, weights = sums[:, :-1], sums[:, -1:]
    if any(side > 2 for side in size):
        halved = [(side + 1) // 2 for side in size]
        pool = SF.avg_pool2d if len(size) == 2 else SF.avg_pool3d
        windows = [min(side, 2) for side in size]
        coarse = _weighted_means(pool(sums, windows, ceil_mode=True), halved)
        theta = constant(identity_theta, len(size), like=sums)[None]
        totals = totals + _COARSE_WEIGHT * SF.warp(coarse, theta, size, padding_mode="border")
    return totals / (weights + _COARSE_WEIGHT)
