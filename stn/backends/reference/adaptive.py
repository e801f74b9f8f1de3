"""Adaptive pooling for ONNX and Apple's MPS, computed one axis at a time.

The built-in pooling operators of ONNX and MPS support only windows of equal length.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.sizes import are_constant


def _windows(input: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor | None]:
    """Split the axis `dim` into `count` adaptive pooling windows, padded to equal length.

    Returns:
        The input with `dim` replaced by two axes (count, longest window), and a mask. Shorter
        windows are padded by repeating their last element, and the mask is true at those repeats.
        The mask is None if no window needs padding.
    """
    length, before, after = input.shape[dim], input.shape[:dim], input.shape[dim + 1 :]
    if are_constant(length, count) and count and length % count == 0:
        return input.reshape(*before, count, length // count, *after), None
    longest = (length + count - 1) // (count or 1) + 1
    # If the sizes are not symbolic, compute the indices in Python and not with tensor operations.
    # After export to Core ML, those operations could give wrong indices, because Core ML performs
    # integer division in floating point.
    if are_constant(length, count):
        edges = [[i * length // count, -(-(i + 1) * length // count)] for i in range(count)]
        rows = [[min(start + j, end - 1) for j in range(longest)] for start, end in edges]
        indices = torch.tensor(rows, dtype=torch.int64, device=input.device)
        beyond = [[start + j >= end for j in range(longest)] for start, end in edges]
        repeats = torch.tensor(beyond, dtype=torch.bool, device=input.device)
    else:
        numbers = torch.arange(count, device=input.device)[:, None]
        ends = ((numbers + 1) * length + count - 1) // count
        indices = numbers * length // count + torch.arange(longest, device=input.device)
        indices, repeats = torch.min(indices, ends - 1), indices >= ends
    windows = input.index_select(dim, indices.flatten())
    repeats = repeats.reshape(count, longest, *[1] * len(after))
    return windows.reshape(*before, count, longest, *after), repeats


def average(input: Tensor, size: Sequence[int]) -> Tensor:
    """Average-pool the spatial dimensions to `size`."""
    for dim, count in enumerate(size, 2):
        windows, repeats = _windows(input, dim, count)
        if repeats is None:
            input = windows.mean(dim + 1)
        else:
            input = windows.masked_fill(repeats, 0).sum(dim + 1) / (~repeats).to(input).sum(1)
    return input


def maximum(input: Tensor, size: Sequence[int]) -> Tensor:
    """Max-pool the spatial dimensions to `size`."""
    for dim, count in enumerate(size, 2):
        input = _windows(input, dim, count)[0].amax(dim + 1)
    return input


def argmax(input: Tensor, size: Sequence[int]) -> Tensor:
    """Return the index of each window's maximum in the flattened spatial dimensions.

    The last axis is reduced first. If a window has several equal maxima, this order selects the
    same one as torch does.
    """
    indices = torch.arange(input.shape[2:].numel(), device=input.device)
    indices = indices.view(input.shape[2:]).expand_as(input)
    for dim, count in reversed(list(enumerate(size, 2))):
        input, which = _windows(input, dim, count)[0].max(dim + 1)
        chosen = _windows(indices, dim, count)[0].gather(dim + 1, which.unsqueeze(dim + 1))
        indices = chosen.squeeze(dim + 1)
    return indices
