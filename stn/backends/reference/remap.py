"""Padding and its gradient, one dimension at a time.

This is the reference implementation of the padding modes in ``kernels/common/index_map.h``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stn.backends._specs import Number, accumulator, pad_amounts


def _maps(
    shape: Sequence[int], amounts: Sequence[int], mode: str, device: torch.device
) -> Iterator[tuple[int, Tensor]]:
    """Yield each padded dimension, with the input index that each output position copies."""
    for dim, (before, after) in enumerate(pad_amounts(len(shape), amounts)):
        if before == 0 and after == 0:
            continue
        size = shape[dim]
        index = torch.arange(size + before + after, device=device)
        if mode == "replicate":
            yield dim, (index - before).clamp(0, size - 1)
        elif mode == "circular":
            kept = max(size + min(before, 0) + min(after, 0), 1)
            yield dim, (index - max(before, 0)) % kept + max(-before, 0)
        else:
            repeated = int(mode == "symmetric")
            period = max(2 * (size - 1 + repeated), 1)
            phase = (index - before) % period
            yield dim, torch.where(phase < size, phase, period - repeated - phase)


def pad(input: Tensor, amounts: Sequence[int], mode: str, value: Number) -> Tensor:
    """Pad or crop the input by `amounts`, which are ordered as in `F.pad`."""
    if mode == "constant":
        return torch.constant_pad_nd(input, amounts, value)
    # Convert half-precision input to float32, so that autograd sums its gradients in float32.
    output = input.to(accumulator(input.dtype))
    for dim, index in _maps(input.shape, amounts, mode, input.device):
        output = output.index_select(dim, index)
    return output.to(input.dtype, copy=output is input)


def fold(grad: Tensor, shape: Sequence[int], amounts: Sequence[int], mode: str) -> Tensor:
    """Return the gradient of `pad` for an input of `shape`. `mode` must not be "constant"."""
    total = grad.to(accumulator(grad.dtype))
    for dim, index in _maps(shape, amounts, mode, grad.device):
        folded = (*total.shape[:dim], shape[dim], *total.shape[dim + 1 :])
        total = total.new_zeros(folded).index_add(dim, index, total)
    return total.to(grad.dtype, copy=total is grad)
