"""Keeps coordinates precise, and constants cheap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def full_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off: bfloat16 coordinates are a pixel out on an image 512 wide."""
    device = like.device.type
    # Entering only when needed keeps autocast regions out of exported graphs.
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or in float64 if it is that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def constant(build: Callable[..., Tensor], *arguments: Hashable, like: Tensor) -> Tensor:
    """`build(*arguments)` in the dtype and on the device of `like`. Never write to the result.

    Constants live in a cache, not in buffers, so `model.half()` cannot round them and state
    dicts don't depend on the image size.
    """
    if torch.compiler.is_compiling() or type(like) not in (Tensor, torch.nn.Parameter):
        # A tracer's stand-in tensors must not outlive the trace.
        return build(*arguments).to(like)
    return _cached(build, arguments, like.dtype, like.device)


@functools.lru_cache(maxsize=32)
def _cached(
    build: Callable[..., Tensor],
    arguments: tuple[Hashable, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    # A tensor first made during validation must still be usable by autograd afterwards.
    with torch.inference_mode(False):
        return build(*arguments).to(device, dtype)


def determinant(matrix: Tensor) -> Tensor:
    """Determinants of (..., 2, 2) or (..., 3, 3), with a gradient at singular matrices too."""
    if matrix.shape[-1] == 2:
        return matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    first, second, third = matrix.unbind(-1)
    return (first * torch.cross(second, third, dim=-1)).sum(-1)
