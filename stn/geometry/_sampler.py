"""The sampler of `stn.functional`, extended to signals by treating them as images of one row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import stn.functional as SF


def grid_sample(input: Tensor, grid: Tensor, **options: Any) -> Tensor:
    """Call `SF.grid_sample`, also for signals (N, C, L) with a grid (N, L', 1)."""
    if input.dim() != 3:
        return SF.grid_sample(input, grid, **options)
    return SF.grid_sample(input[:, :, None], as_row(grid), **_row_options(**options)).squeeze(2)


def warp(input: Tensor, theta: Tensor, size: tuple[int, ...], **options: Any) -> Tensor:
    """Call `SF.warp`, also for signals (N, C, L) with matrices (N, 1, 2)."""
    if input.dim() != 3:
        return SF.warp(input, theta, size, **options)
    scale, shift = theta[:, 0].unbind(1)
    zero = torch.zeros_like(scale)
    entries = torch.stack([scale, zero, shift, zero, zero, zero], dim=1)
    rows = SF.warp(input[:, :, None], entries.view(-1, 2, 3), (1, *size), **_row_options(**options))
    return rows.squeeze(2)


def as_row(points: Tensor) -> Tensor:
    """Convert the positions (N, P, 1) in a signal to a grid (N, 1, P, 2) in an image of one row."""
    return torch.cat([points, torch.zeros_like(points)], dim=2)[:, None]


def interpolate_at(field: Tensor, points: Tensor) -> Tensor:
    """Return the values (N, P, C) of a field (N, C, *spatial) at the points (N, P, ndim)."""
    grid = points[(slice(None), *[None] * (field.dim() - 3))]
    values = grid_sample(field, grid, padding_mode="border", align_corners=False)
    return values.flatten(2).transpose(1, 2)


def _row_options(padding_mode: str | Sequence[str] = "zeros", **options: Any) -> dict[str, Any]:
    if isinstance(padding_mode, (tuple, list)):
        if len(padding_mode) != 1:
            raise ValueError(f"padding_mode must be one name for a signal, got {padding_mode!r}")
        padding_mode = padding_mode[0]
    return {"padding_mode": padding_mode, **options}
