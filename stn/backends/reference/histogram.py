"""The twin of ``kernels/cpu/joint_histogram.cpp``."""

from __future__ import annotations

import torch
from torch import Tensor


def _place(values: Tensor, weights: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """The first of each value's four bins, and how far the value lies beyond the second."""
    position = torch.where(weights == 0, values.nan_to_num(), values).clamp(0, 1) * (bins - 3)
    first = position.detach().nan_to_num().floor().clamp(max=bins - 4)
    return first.long(), position - first


def _shares(t: Tensor) -> list[Tensor]:
    s = 1 - t
    return [s**3 / 6, (t / 2 - 1) * t * t + 2 / 3, (s / 2 - 1) * s * s + 2 / 3, t**3 / 6]


def _slopes(t: Tensor) -> list[Tensor]:
    s = 1 - t
    return [-s * s / 2, (1.5 * t - 2) * t, (2 - 1.5 * s) * s, t * t / 2]


def joint_histogram(a: Tensor, b: Tensor, weights: Tensor, bins: int) -> Tensor:
    (row, down), (column, across) = _place(a, weights, bins), _place(b, weights, bins)
    # A bin may take millions of points, which float32 can't add up.
    wide = a.dtype if a.device.type == "mps" else torch.float64
    table = a.new_zeros((a.shape[0], bins * bins), dtype=wide)
    cell, columns = row * bins + column, [share * weights for share in _shares(across)]
    for i, row_share in enumerate(_shares(down)):
        for j, column_share in enumerate(columns):
            table = table.scatter_add(1, cell + (i * bins + j), (row_share * column_share).to(wide))
    return table.to(a.dtype).unflatten(1, (bins, bins))


def joint_histogram_grad(grad: Tensor, a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
    bins = grad.shape[-1]
    (row, down), (column, across) = _place(a, weights, bins), _place(b, weights, bins)
    cell, columns, table = row * bins + column, _shares(across), grad.flatten(1)
    total = sum(
        table.gather(1, cell + (i * bins + j)) * slope * share
        for i, slope in enumerate(_slopes(down))
        for j, share in enumerate(columns)
    )
    return torch.where((a < 0) | (a > 1), 0, total * weights * (bins - 3))
