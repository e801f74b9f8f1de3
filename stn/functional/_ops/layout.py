"""Helpers for the strides and memory formats of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() not in (4, 5) or tensor.stride(1) != 1:
        return False
    # A channel stride of 1 normally means channels_last. But if the image is a single pixel, that
    # stride is 1 in both memory formats. Such a tensor is channels_last if its last stride is > 1.
    return tensor.stride(-1) > 1 or any(n > 1 for n in tensor.shape[2:])


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last or rank not in (4, 5):
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def empty(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    form = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=form)


def copies_into_format_of(
    output: Tensor, tensors: dict[str, Tensor]
) -> dict[str, torch.memory_format]:
    """Find the tensors that are not contiguous in the output's memory format.

    Return a dict from the name of each such tensor to the output's memory format.
    """
    form = memory_format(output.dim(), is_channels_last(output))
    return {name: form for name, t in tensors.items() if not t.is_contiguous(memory_format=form)}


def contiguous_copies(**tensors: Tensor) -> dict[str, torch.memory_format]:
    """Return a dict from the name of each non-contiguous tensor to `torch.contiguous_format`."""
    return {name: torch.contiguous_format for name, t in tensors.items() if not t.is_contiguous()}


def flat_stride(tensor: Tensor, dims: slice) -> int | None:
    """Return the stride of `dims` flattened to one dimension, or None if that would need a copy."""
    axes = [(n, s) for n, s in zip(tensor.shape[dims], tensor.stride()[dims], strict=True) if n > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 1


def xyz(values: Sequence[float], absent: float) -> tuple[float, ...]:
    """Reorder per-axis values from tensor order to (x, y, z). Missing axes get `absent`."""
    return (*reversed(values), *[absent] * (3 - len(values)))


def as_channels_last(tensor: Tensor) -> Tensor:
    """Convert to channels_last without using `memory_format=`, which does not work under vmap."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
