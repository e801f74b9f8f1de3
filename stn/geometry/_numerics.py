"""Keeps coordinates precise, constants cheap, and exported shapes right."""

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
# A CUDA graph keeps a constant's address, not the tensor, and nothing tells when the graph is gone.
_read_by_graphs: dict[Hashable, Tensor] = {}


def full_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off: bfloat16 coordinates are a pixel out on an image 512 wide."""
    device = like.device.type
    # Entering only when needed keeps autocast regions out of exported graphs.
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


@constant_while_compiling
def _rounds_factors(device: str) -> bool:
    if device not in ("cuda", "cpu"):
        return False
    library = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def as_factor(tensor: Tensor) -> Tensor:
    """`tensor` in float64, if `set_float32_matmul_precision` would round it in a matrix product.

    TF32 has 11 bits, which puts a coordinate half a pixel out on an image 1024 wide. That setting
    is shared by all threads, so it can't be switched off for one product.
    """
    if tensor.dtype != torch.float32 or not _rounds_factors(tensor.device.type):
        return tensor
    return tensor if is_exporting() or torch.jit.is_tracing() else tensor.double()


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for every product that makes coordinates."""
    return (as_factor(left) @ as_factor(right)).to(left.dtype)


def is_being_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor is going into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or in float64 if it is that already."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def channels_to_end(tensor: Tensor) -> Tensor:
    """The tracing ONNX exporter mistranslates a negative dimension here."""
    return tensor.movedim(1, tensor.dim() - 1)


def unflatten(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """That exporter also takes the batch for fixed after torch's own."""
    if torch.jit.is_tracing():
        return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])
    return tensor.unflatten(dim, sizes)


def constant(build: Callable[..., Tensor], *arguments: Hashable, like: Tensor) -> Tensor:
    """`build(*arguments)` in the dtype and on the device of `like`. Never write to the result.

    Constants live in a cache, not in buffers, so `model.half()` cannot round them and state
    dicts don't depend on the image size.
    """
    if torch.compiler.is_compiling():
        # As a value, so that a runtime needn't have the float64 operators that make it.
        real = not torch.compiler.is_dynamo_compiling() and is_exporting() and _fixed(arguments)
        device, dtype = like.device, like.dtype
        with outside_export() if real else contextlib.nullcontext():
            return build(*arguments).to(device, dtype)
    if type(like) not in (Tensor, torch.nn.Parameter) or torch.jit.is_tracing():
        # A tracer's stand-in tensors must not outlive the trace, nor its graph depend on the cache.
        fresh, mesh = build(*arguments).to(like.device, like.dtype), mesh_of(like)
        return replicated(fresh, mesh) if mesh else fresh
    key = (build, arguments, like.dtype, like.device)
    value = _cache.pop(key, None)
    if value is None:
        value = _read_by_graphs.get(key)
    if value is None:
        # A tensor first made during validation must still be usable by autograd afterwards.
        with torch.inference_mode(False), torch.device("cpu"):
            value = build(*arguments).to(like.device, like.dtype)
        if are_functorch_transforms_active():  # it is then a wrapper, which dies with its level
            return value
        _make_room()
    _cache[key] = value
    if is_being_captured(like):
        _read_by_graphs[key] = value
    return value


def _fixed(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_fixed, value))
    return not isinstance(value, (torch.SymInt, torch.SymFloat))


def _make_room() -> None:
    """Drop the least recently used constants. They range from two numbers to a volume's basis."""
    kept = 0
    for age, (key, value) in enumerate(reversed(list(_cache.items()))):
        if age >= _CACHE_ENTRIES or kept + value.nbytes > _CACHE_BYTES:
            _cache.pop(key, None)
        else:
            kept += value.nbytes


def determinant(matrix: Tensor) -> Tensor:
    """Determinants of (..., 2, 2) or (..., 3, 3), with a gradient at singular matrices too."""
    if matrix.shape[-1] == 2:
        return matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    first, second, third = matrix.unbind(-1)
    return (first * torch.cross(second, third, dim=-1)).sum(-1)
