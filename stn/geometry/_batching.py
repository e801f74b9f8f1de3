"""Helpers that let a mapping be indexed like a batch of tensors."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Index: TypeAlias = int | slice | Sequence[int] | Tensor
Rows: TypeAlias = slice | Tensor


def as_rows(index: Index, count: int) -> Rows:
    """Convert a batch index to a slice or a 1D tensor, so that indexing keeps the batch dimension.

    `count` is the batch size.
    """
    if isinstance(index, numbers.Integral) and not isinstance(index, bool):
        if not -count <= int(index) < count:
            raise IndexError(f"index {index} is out of range for a mapping of {count} samples")
        return slice(index, index + 1 or None)
    if isinstance(index, slice):
        if index.step is None or index.step > 0:
            return index
        index = range(count)[index]  # Use a range, as torch can't slice with a negative step.
    if isinstance(index, (list, range)):
        index = torch.tensor(index) if len(index) else torch.zeros(0, dtype=torch.int64)
    elif not isinstance(index, Tensor) and hasattr(index, "__array__"):
        index = torch.as_tensor(index.copy())  # type: ignore[union-attr]
    if not isinstance(index, Tensor) or index.dim() > 1 or index.is_floating_point():
        raise TypeError(
            "a mapping can be indexed only along its batch, with an integer, a slice, or a list or "
            f"1D tensor of integers or bools, got {index!r}"
        )
    return index.reshape(-1) if index.dtype == torch.bool else index.reshape(-1).long()
