"""Anti-aliased sampling in PyTorch, as a reference for ``kernels/common/mipmap.h``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stn.backends._params import LEVEL_NOISE, Padding
from stn.backends._specs import Sampling, Windows, mipmap_sizes
from stn.backends.reference.coordinates import pixels
from stn.backends.reference.formulas import bounded
from stn.backends.reference.taps import bring_inside, weigh


def mipmap(image: Tensor, avg_pool: Callable[..., Tensor]) -> Tensor:
    """Return the image at 1/2, 1/4, ... of its size, flattened and concatenated: (N, C, pixels)."""
    levels = []
    for size in mipmap_sizes(image.shape[2:]):
        image = avg_pool(image, Windows([], [], [], [], False, size), False, None)
        levels.append(image.flatten(2))
    return torch.cat(levels, 2)


def footprint(grid: Tensor, image_size: Sequence[int], spec: Sampling) -> Tensor:
    """Return each grid point's largest squared distance to an adjacent point, in input pixels."""
    points = torch.stack(pixels(grid, spec, image_size))
    widest = torch.zeros_like(points[0])
    for a in range(len(image_size)):
        steps = bounded(points.diff(dim=-1 - a)).square().sum(0)
        for ends in ([1, 0], [0, 1]):
            widest = torch.maximum(widest, F.pad(steps, [0, 0] * a + ends))
    return widest


def blend(
    plain: Tensor,
    levels: Tensor,
    grid: Tensor,
    footprints: Tensor,
    image_size: Sequence[int],
    spec: Sampling,
    sample: Callable[[Tensor, Tensor, Sampling], Tensor],
) -> Tensor:
    """Return anti-aliased samples, by interpolating between two mipmap levels at each point.

    Level k is the image after its size has been halved k times. `plain` is the result of sampling
    level 0, and `levels` holds the other levels. `footprints` holds the squared distance between
    neighboring grid points, measured in input pixels. It has either one value per point or one
    value per grid. A distance of 2**k pixels (before squaring) selects level k.
    """
    sizes = mipmap_sizes(image_size)
    level = (footprints.clamp(min=1).log2() / 2).clamp(max=len(sizes))
    level = level.masked_fill(level < LEVEL_NOISE, 0)
    level = level.unsqueeze(1) if level.dim() > 1 else level.view(-1, *[1] * (plain.dim() - 1))
    lower = level.detach().floor().clamp(max=len(sizes) - 1)

    def level_weight(depth: int) -> Tensor:
        above = torch.where(lower == depth - 1, level - lower, 0)
        return torch.where(lower == depth, depth + 1 - level, above)

    # Convert to normalized coordinates with align_corners=False, the only convention in which a
    # coordinate means the same position on every level.
    axes = pixels(grid, spec, image_size)
    for a, (n, padding) in enumerate(zip(reversed(image_size), spec.padding(), strict=True)):
        # REFLECT padding mirrors the image at the centers of its edge pixels. Those centers lie at
        # different positions in each mipmap level. So reflect the coordinates here, using the
        # full-size image, to get the same positions on all levels.
        if padding == Padding.REFLECT:
            axes[a] = bring_inside(axes[a], n, padding)[0]
        axes[a] = (2 * axes[a] + 1) / n - 1
    grid, spec = torch.stack(axes, -1), spec._replace(kind="normalized", align_corners=False)

    output = weigh(level_weight(0), plain)
    parts = levels.split([math.prod(size[1:], start=size[0]) for size in sizes], 2)
    for depth, (part, size) in enumerate(zip(parts, sizes, strict=True), 1):
        output = output + weigh(level_weight(depth), sample(part.unflatten(2, size), grid, spec))
    return output
