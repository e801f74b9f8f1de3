"""Pooling and its gradients, built on torch's pooling functions with fixes for their edge cases."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stn._base import devices
from stn.backends._specs import Windows, accumulator
from stn.backends.reference import adaptive


def _as_2d(windows: Windows) -> Windows:
    """Convert 1D windows to 2D windows of height 1.

    torch's 2D pooling supports more dtypes and gradients than its 1D pooling.
    """
    if windows.output_size:
        return windows._replace(output_size=[1, *windows.output_size])
    kernel, stride, padding, dilation = windows.axes()[0]
    return Windows([1, kernel], [1, stride], [0, padding], [1, dilation], windows.ceil_mode, [])


def argmax(input: Tensor, windows: Windows) -> Tensor:
    """Return the flat spatial index of each window's maximum.

    The index is -1 for a window that holds only padding.
    """
    if windows.ndim == 1:
        return argmax(input.unsqueeze(2), _as_2d(windows)).squeeze(2)
    # Convert an integer input to int64. Otherwise, torch would store the indices in integers as
    # small as the input's dtype, where they could overflow.
    input = (input.detach() if input.is_floating_point() else input.long()).contiguous()
    if windows.output_size and devices.is_apple(input.device):
        return adaptive.argmax(input, windows.output_size)
    if windows.output_size:
        pool = getattr(F, f"adaptive_max_pool{windows.ndim}d")
        return pool(input, windows.output_size, return_indices=True)[1]
    _, indices = getattr(F, f"max_pool{windows.ndim}d")(input, *windows[:5], return_indices=True)
    for dim, (_, stride, padding, dilation) in enumerate(windows.axes(), 2):
        if dilation > 1 and padding > 0:
            start = torch.arange(indices.shape[dim], device=input.device) * stride - padding
            empty = torch.where(start < 0, start % dilation, start) >= input.shape[dim]
            indices = indices.masked_fill(empty.view(-1, *[1] * (input.dim() - 1 - dim)), -1)
    return indices


def pick(input: Tensor, indices: Tensor, missing: float) -> Tensor:
    """Gather the input at flat spatial ``indices``, and return ``missing`` where an index is -1."""
    flat = indices.flatten(2).long()
    wide = input.flatten(2).to(accumulator(input.dtype))
    found = wide.gather(2, flat.clamp(min=0)).masked_fill(flat < 0, missing)
    return found.to(input.dtype).reshape(indices.shape)


def max_pool_indexed(input: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """Return the maximum of each pooling window, and the flat spatial index of that maximum."""
    indices = argmax(input, windows)
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    return pick(input, indices, lowest), indices


def max_pool_grad(grad: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    """Return the gradient of max pooling for an input of spatial size `size`."""
    flat, plane = indices.flatten(2).long(), math.prod(size)
    invalid = (flat < 0) | (flat >= plane)
    wide = grad.flatten(2).to(accumulator(grad.dtype)).masked_fill(invalid, 0)
    total = wide.new_zeros(*grad.shape[:2], plane).scatter_add(
        2, flat.masked_fill(invalid, 0), wide
    )
    return total.to(grad.dtype).unflatten(2, list(size))


def avg_pool(input: Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> Tensor:
    """Return the mean of each pooling window. Half-precision inputs are summed in float32."""
    if windows.ndim == 1:
        return avg_pool(input.unsqueeze(2), _as_2d(windows), count_padding, divisor).squeeze(2)
    wide = input.to(accumulator(input.dtype))
    if windows.output_size and devices.is_apple(input.device):
        output = adaptive.average(wide, windows.output_size)
    elif windows.output_size:
        output = getattr(F, f"adaptive_avg_pool{windows.ndim}d")(wide, windows.output_size)
    else:
        pool = getattr(F, f"avg_pool{windows.ndim}d")
        output = pool(wide, *windows[:3], windows.ceil_mode, count_padding, divisor)
    return output.to(input.dtype)


def avg_pool_grad(
    grad: Tensor, size: Sequence[int], windows: Windows, count_padding: bool, divisor: int | None
) -> Tensor:
    """Return the gradient of average pooling for an input of spatial size `size`."""
    if windows.ndim == 1:
        lifted = grad.unsqueeze(2), [1, *size], _as_2d(windows)
        return avg_pool_grad(*lifted, count_padding, divisor).squeeze(2)
    wide = grad.to(accumulator(grad.dtype)).contiguous()
    like = wide.new_zeros(*grad.shape[:2], *size)
    if grad.numel() == 0:
        return like.to(grad.dtype)
    if windows.output_size and devices.is_apple(grad.device):
        # Along each axis, average pooling is a matrix multiplication. Get that matrix by pooling an
        # identity matrix, and multiply the gradient by its transpose.
        output = wide
        for dim, (length, count) in enumerate(zip(size, windows.output_size, strict=True), 2):
            eye = torch.eye(length, dtype=wide.dtype, device=wide.device)
            output = (output.movedim(dim, -1) @ adaptive.average(eye[None], [count])[0].T).movedim(
                -1, dim
            )
    elif windows.output_size:
        output = getattr(torch.ops.aten, f"_adaptive_avg_pool{windows.ndim}d_backward")(wide, like)
    else:
        backward = getattr(torch.ops.aten, f"avg_pool{windows.ndim}d_backward")
        output = backward(wide, like, *windows[:3], windows.ceil_mode, count_padding, divisor)
    return output.to(grad.dtype)
