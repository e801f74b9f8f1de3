"""Helpers that keep coordinates precise, cache constant tensors, and avoid ONNX export bugs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stn._base.devices import mesh_of, replicated
from stn._base.torch_private import (
    are_functorch_transforms_active,
    constant_while_compiling,
    is_exporting,
    outside_export,
)

_CACHE_ENTRIES = 256
_CACHE_BYTES = 512 << 20
_cache: dict[Hashable, Tensor] = {}
# This dict keeps a constant alive forever once a CUDA graph uses it. A graph stores only the
# tensor's address, and there is no way to find out when the graph has been destroyed.
_read_by_graphs: dict[Hashable, Tensor] = {}


def full_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that disables autocast on the device of `like`.

    Coordinates in bfloat16 can be wrong by a whole pixel on an image that is 512 pixels wide.
    """
    device = like.device.type
    # Enter an autocast context only if autocast is on, so that exported graphs contain no needless
    # autocast regions.
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


@constant_while_compiling
def _matmul_is_low_precision(device: str) -> bool:
    if device not in ("cuda", "cpu"):
        return False
    library = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def as_factor(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64 if a float32 matrix product would run at reduced precision.

    `torch.set_float32_matmul_precision` can enable TF32, which has only 11 significant bits. On an
    image that is 1024 pixels wide, a coordinate can then be wrong by half a pixel. All threads
    share that setting, so it cannot be switched off for a single product.
    """
    if tensor.dtype != torch.float32 or not _matmul_is_low_precision(tensor.device.type):
        return tensor
    return tensor if is_exporting() or torch.jit.is_tracing() else tensor.double()


def precise_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` without TF32 rounding. Use it for products that give coordinates."""
    return (as_factor(left) @ as_factor(right)).to(left.dtype)


def is_being_captured(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` are being captured into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def at_least_float32(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float32, unless it is already float32 or float64."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def channels_to_end(tensor: Tensor) -> Tensor:
    """Move dimension 1 (the channels) to the end.

    The destination is not written as -1, because the tracing ONNX exporter translates `movedim`
    with a negative dimension incorrectly.
    """
    return tensor.movedim(1, tensor.dim() - 1)


def unflatten(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Return `tensor.unflatten(dim, sizes)` in a form that the tracing ONNX exporter handles.

    With `Tensor.unflatten` itself, that exporter would fix the batch size as a constant.
    """
    if torch.jit.is_tracing():
        return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])
    return tensor.unflatten(dim, sizes)


def constant(build: Callable[..., Tensor], *arguments: Hashable, like: Tensor) -> Tensor:
    """Return the tensor `build(*arguments)`, cached, with the dtype and device of `like`.

    Callers share the result, so never modify it in place. Constants are kept in a cache instead of
    in module buffers, so that `model.half()` cannot round them and state dicts do not depend on the
    image size.
    """
    if torch.compiler.is_compiling():
        # When exporting, compute the tensor now and store it in the graph as a constant. The
        # runtime that executes the exported model then does not need the float64 operators that
        # `build` uses.
        precompute = (
            not torch.compiler.is_dynamo_compiling() and is_exporting() and _is_static(arguments)
        )
        device, dtype = like.device, like.dtype
        with outside_export() if precompute else contextlib.nullcontext():
            return build(*arguments).to(device, dtype)
    if type(like) not in (Tensor, torch.nn.Parameter) or torch.jit.is_tracing():
        # Bypass the cache: a tracer's fake tensors must not outlive the trace, and the traced graph
        # must not depend on what the cache holds.
        fresh, mesh = build(*arguments).to(like.device, like.dtype), mesh_of(like)
        return replicated(fresh, mesh) if mesh else fresh
    key = (build, arguments, like.dtype, like.device)
    value = _cache.pop(key, None)
    if value is None:
        value = _read_by_graphs.get(key)
    if value is None:
        # Leave inference mode, so that autograd can later use a constant that was first built
        # during validation.
        with torch.inference_mode(False), torch.device("cpu"):
            value = build(*arguments).to(like.device, like.dtype)
        # Under a `torch.func` transform the tensor is a wrapper that becomes invalid when the
        # transform ends, so it must not be cached.
        if are_functorch_transforms_active():
            return value
        _evict_constants()
    _cache[key] = value
    if is_being_captured(like):
        _read_by_graphs[key] = value
    return value


def _is_static(value: object) -> bool:
    """Return whether `value`, which may be a nested tuple, contains no symbolic number."""
    if isinstance(value, tuple):
        return all(map(_is_static, value))
    return not isinstance(value, (torch.SymInt, torch.SymFloat))


def _evict_constants() -> None:
    """Remove the least recently used constants until the cache is within its limits.

    The cache limits both the number of entries and their total bytes, because a constant can be as
    small as two numbers or as large as the spline basis of a whole volume.
    """
    kept = 0
    for age, (key, value) in enumerate(reversed(list(_cache.items()))):
        if age >= _CACHE_ENTRIES or kept + value.nbytes > _CACHE_BYTES:
            _cache.pop(key, None)
        else:
            kept += value.nbytes


def determinant(matrix: Tensor) -> Tensor:
    """Return the determinants of matrices (..., 1, 1), (..., 2, 2) or (..., 3, 3).

    The function uses explicit formulas, so that the gradient also exists for singular matrices.
    """
    if matrix.shape[-1] == 1:
        return matrix[..., 0, 0]
    if matrix.shape[-1] == 2:
        return matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    first, second, third = matrix.unbind(-1)
    return (first * torch.cross(second, third, dim=-1)).sum(-1)
