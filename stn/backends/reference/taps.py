"""From pixel coordinates to indices and weights: the twin of ``kernels/common/taps.h``."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stn.backends._params import Padding

_NOWHERE = -8


class Taps(NamedTuple):
    """One axis's taps. Each list has a tensor per tap."""

    index: list[Tensor]  # type: ignore[assignment]
    weight: list[Tensor]  # 0 outside the image
    slope: list[Tensor]
    inside: Tensor  # the weight that falls on the image
    inside_slope: Tensor
    poisoned: Tensor


def _wrap(x: Tensor, period: float) -> Tensor:
    return x - (x.detach() / period).floor() * period


def bring_inside(x: Tensor, size: int, padding: Padding) -> tuple[Tensor, Tensor]:
    """Apply a padding rule other than constant. Also returns the result's derivative."""
    sign = torch.ones_like(x)
    if padding == Padding.CIRCULAR:
        x = _wrap(x, size)
    elif padding != Padding.REPLICATE:
        mirror, span = (0.0, max(size - 1, 1)) if padding == Padding.REFLECT else (-0.5, size)
        along = _wrap((x - mirror).abs(), 2 * span)
        sign = torch.where((x < mirror) ^ (along > span), -sign, sign)
        x = torch.where(along > span, 2 * span - along, along) + mirror
    free = (x > 0) & (x < size - 1)
    return torch.where(free, x, x.detach().clamp(0, size - 1)), sign * free


def _cubic(t: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    a, s = -0.75, 1 - t
    near = [((a + 2) * u - (a + 3)) * u * u + 1 for u in (t, s)]
    steep = [(3 * (a + 2) * u - 2 * (a + 3)) * u for u in (t, s)]
    return (
        [a * t * s * s, *near, a * s * t * t],
        [a * s * (s - 2 * t), steep[0], -steep[1], a * t * (2 * s - t)],
    )


def find_taps(x: Tensor, size: int, padding: Padding, count: int) -> Taps:
    repeats = padding >= Padding.REFLECT
    poisoned = ~x.isfinite() if repeats else x.isnan()
    x = x.masked_fill(poisoned, 0)
    if not repeats:
        x = x.clamp(_NOWHERE, size - _NOWHERE)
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

    indices, strays = [], poisoned
    for k in range(count):
        index = bring_inside(first + k, size, padding)[0] if pad_taps else first + k
        stray = (index < 0) | (index > size - 1) | poisoned
        indices.append(index.clamp(0, size - 1).long())
        weights[k] = weights[k].masked_fill(stray, 0)
        slopes[k] = slopes[k].masked_fill(stray, 0)
        strays = strays | stray
    inside = sum(weights[1:], weights[0]).masked_fill(~strays, 1)
    inside_slope = sum(slopes[1:], slopes[0]).masked_fill(~strays, 0)
    return Taps(indices, weights, slopes, inside, inside_slope, poisoned)


def weigh(weight: Tensor, value: Tensor) -> Tensor:
    """weight * value, where a weight of 0 ignores a NaN or an infinity.

    Finite values stay in the product, since they count for its derivative in the weight.
    """
    return weight * torch.where((weight != 0) | value.isfinite(), value, 0)
