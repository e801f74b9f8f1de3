"""Conversion of pixel coordinates to taps: the indices and weights that interpolation uses.

This is the reference for ``kernels/common/taps.h``.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stn.backends._params import Padding

_OUTSIDE = -8


class Taps(NamedTuple):
    """The pixels that interpolation reads along one axis (the taps), and their weights.

    Each list has one tensor per tap.
    """

    index: list[Tensor]  # type: ignore[assignment]
    weight: list[Tensor]  # 0 for a tap outside the image
    slope: list[Tensor]  # the weight's derivative with respect to the coordinate
    inside: Tensor  # the total weight of the taps that are inside the image
    inside_slope: Tensor
    # True where the coordinate is NaN. With reflect, symmetric or circular padding, it is also true
    # where the coordinate is infinite.
    undefined: Tensor


def _wrap(x: Tensor, period: float) -> Tensor:
    return x - (x.detach() / period).floor() * period


def bring_inside(x: Tensor, size: int, padding: Padding) -> tuple[Tensor, Tensor]:
    """Map coordinates into the image by the rule `padding`, which must not be `CONSTANT`.

    Returns:
        The mapped coordinates, and their derivative with respect to `x`.
    """
    sign = torch.ones_like(x)
    if padding == Padding.CIRCULAR:
        x = _wrap(x, size)
    elif padding != Padding.REPLICATE:
        mirror, span = (0.0, max(size - 1, 1)) if padding == Padding.REFLECT else (-0.5, size)
        along = _wrap((x - mirror).abs(), 2 * span)
        sign = torch.where((x < mirror) ^ (along > span), -sign, sign)
        x = torch.where(along > span, 2 * span - along, along) + mirror
    interior = (x > 0) & (x < size - 1)
    return torch.where(interior, x, x.detach().clamp(0, size - 1)), sign * interior


def _cubic(t: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    a, s = -0.75, 1 - t
    near = [((a + 2) * u - (a + 3)) * u * u + 1 for u in (t, s)]
    near_slopes = [(3 * (a + 2) * u - 2 * (a + 3)) * u for u in (t, s)]
    return (
        [a * t * s * s, *near, a * s * t * t],
        [a * s * (s - 2 * t), near_slopes[0], -near_slopes[1], a * t * (2 * s - t)],
    )


def find_taps(x: Tensor, size: int, padding: Padding, count: int) -> Taps:
    """Return the indices and weights of the pixels that interpolation reads along one axis.

    `x` holds pixel coordinates on an axis of length `size`. `count` is the number of pixels per
    point: 1 for nearest, 2 for linear and 4 for cubic interpolation.
    """
    repeats = padding >= Padding.REFLECT
    undefined = ~x.isfinite() if repeats else x.isnan()
    x = x.masked_fill(undefined, 0)
    if not repeats:
        x = x.clamp(_OUTSIDE, size - _OUTSIDE)
    pad_taps = padding == Padding.CIRCULAR or (count == 4 and padding != Padding.CONSTANT)
    sign = torch.ones_like(x)
    if padding != Padding.CONSTANT and not pad_taps:
        x, sign = bring_inside(x, size, padding)

    first = x.detach().round() if count == 1 else x.detach().floor()
    t = x - first
    if count == 1:
        weights, slopes = [t * 0 + 1], [t * 0]
    elif count == 2:
        weights, slopes = [1 - t, t], [-sign, sign]
    else:
        (weights, slopes), first = _cubic(t), first - 1

    indices, any_outside = [], undefined
    for k in range(count):
        index = bring_inside(first + k, size, padding)[0] if pad_taps else first + k
        outside = (index < 0) | (index > size - 1) | undefined
        indices.append(index.clamp(0, size - 1).long())
        weights[k] = weights[k].masked_fill(outside, 0)
        slopes[k] = slopes[k].masked_fill(outside, 0)
        any_outside = any_outside | outside
    inside = sum(weights[1:], weights[0]).masked_fill(~any_outside, 1)
    inside_slope = sum(slopes[1:], slopes[0]).masked_fill(~any_outside, 0)
    return Taps(indices, weights, slopes, inside, inside_slope, undefined)


def weigh(weight: Tensor, value: Tensor) -> Tensor:
    """Return weight * value, but 0 where the weight is 0 and the value is NaN or infinite.

    The result is not simply set to 0 wherever the weight is 0. That would lose the derivative with
    respect to the weight, which equals the value.
    """
    return weight * torch.where((weight != 0) | value.isfinite(), value, 0)
