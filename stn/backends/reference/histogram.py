"""The joint histogram in PyTorch, as a reference for ``kernels/cpu/joint_histogram.cpp``."""

from __future__ import annotations

import torch
from torch import Tensor

from stn._base.devices import is_apple


def _bin_position(values: Tensor, weights: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Return the first of the four bins that each value contributes to, and a fraction.

    The fraction, from 0 to 1, is the value's position between the second and the third bin.
    """
    position = torch.where(weights == 0, values.nan_to_num(), values).clamp(0, 1) * (bins - 3)
    first = position.detach().nan_to_num().floor().clamp(max=bins - 4)
    return first.long(), position - first


def _bin_weights(t: Tensor) -> list[Tensor]:
    """Return the cubic B-spline weights of four adjacent bins at the fractional position `t`."""
    s = 1 - t
    return [s**3 / 6, (t / 2 - 1) * t * t + 2 / 3, (s / 2 - 1) * s * s + 2 / 3, t**3 / 6]


def _slopes(t: Tensor) -> list[Tensor]:
    s = 1 - t
    return [-s * s / 2, (1.5 * t - 2) * t, (2 - 1.5 * s) * s, t * t / 2]


def joint_histogram(a: Tensor, b: Tensor, weights: Tensor, bins: int) -> Tensor:
    """Return the smoothed joint histogram of `a` and `b`, with shape (N, bins, bins).

    `a` and `b` have shape (N, points) and values in [0, 1]. Each point is spread over 4x4 bins.
    """
    (row, row_fraction), (column, column_fraction) = (
        _bin_position(a, weights, bins),
        _bin_position(b, weights, bins),
    )
    # Sum in float64 where the device supports it. A bin may receive millions of points, and a
    # float32 sum of so many is inaccurate.
    wide = a.dtype if is_apple(a.device) else torch.float64
    table = a.new_zeros((a.shape[0], bins * bins), dtype=wide)
    cell, columns = (
        row * bins + column,
        [weight * weights for weight in _bin_weights(column_fraction)],
    )
    for i, row_weight in enumerate(_bin_weights(row_fraction)):
        for j, column_weight in enumerate(columns):
            table = table.scatter_add(
                1, cell + (i * bins + j), (row_weight * column_weight).to(wide)
            )
    return table.to(a.dtype).unflatten(1, (bins, bins))


def joint_histogram_grad(grad: Tensor, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient with respect to `a`, given the gradient `grad` of `joint_histogram`."""
    bins = grad.shape[-1]
    (row, row_fraction), (column, column_fraction) = (
        _bin_position(a, weights, bins),
        _bin_position(b, weights, bins),
    )
    cell, columns, table = row * bins + column, _bin_weights(column_fraction), grad.flatten(1)
    total = sum(
        table.gather(1, cell + (i * bins + j)) * slope * weight
        for i, slope in enumerate(_slopes(row_fraction))
        for j, weight in enumerate(columns)
    )
    return torch.where((a < 0) | (a > 1), 0, total * weights * (bins - 3))
