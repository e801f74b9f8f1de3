"""`patch_torch`, which replaces some of torch's CPU kernels with stn's in torch's dispatcher.

No Python function is replaced. The patch therefore also affects libraries that have already
imported torch's functions under any name. Autograd, tensor subclasses, TorchScript and
torch.compile still see torch's own operators.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stn._base import torch_private
from stn.backends import backend
from stn.functional import _padding, _pooling, _sampling
from stn.functional._arguments import ArgumentError
from stn.functional._ops.sample import PADDING_MODES, sample_op

_MODES = ("bilinear", "nearest", "bicubic")  # indexed by torch's interpolation mode number
# stn's kernels are used only for tensors with at least this many elements. Smaller tensors are left
# to torch, because calling Python would cost more time than stn's kernels save.
_MIN_ELEMENTS = 2**12
_MIN_ELEMENTS_TO_PAD = 2**17

# A replacement kernel takes the arguments of the torch operator that it replaces. It returns None
# if torch's own kernel should handle the call.
Kernel = Callable[..., Any]


def _sampling_options(
    input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> tuple[str, str, bool] | None:
    """Convert torch's numeric sampling options to stn's, or return None to leave the call to torch.

    The result is None for small grids. It is also None for calls that stn accepts but torch
    rejects, so that those calls still raise torch's error.
    """
    known = 0 <= mode < (3 if input.dim() == 4 else 2) and 0 <= padding < 3
    if not known or input.shape[:1] != grid.shape[:1] or grid.numel() < _MIN_ELEMENTS:
        return None
    return _MODES[mode], PADDING_MODES[padding], align_corners


def _grid_sampler(rank: int, input: Tensor, grid: Tensor, *rest: Any) -> Tensor | None:
    options = _sampling_options(input, grid, *rest) if input.dim() == rank else None
    return options and _sampling.grid_sample(input, grid, *options).contiguous()


def _grid_sampler_backward(grad: Tensor, input: Tensor, grid: Tensor, *rest: Any) -> Any:
    *given, (needs_input_grad, _) = rest
    if (options := _sampling_options(input, grid, *given)) is None:
        return None
    saved_options = ("normalized", list(grid.shape[1:-1]), *options, 0.0)
    grads = sample_op.backward(grad, (needs_input_grad, True), (input, grid), saved_options)
    return tuple(None if each is None else each.contiguous() for each in grads)


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor | None:
    return _sampling.affine_grid(theta, size, align_corners)


def _is_large_batch(rank: int, input: Tensor, min_elements: int) -> bool:
    """Return whether the input has `rank` dimensions, enough elements and a supported layout.

    A memory layout is supported if stn and torch would return outputs with the same strides for it.
    """
    if input.dim() != rank or input.numel() < min_elements:
        return False
    if input.is_contiguous():
        # Reject a channel stride of 1. Such an input is both contiguous and channels_last, so the
        # layout of the output is ambiguous.
        return input.stride(1) > 1
    return rank == 4 and input.is_contiguous(memory_format=torch.channels_last)


def _pool(rank: int, function: Kernel, input: Tensor, *options: Any) -> Any:
    return function(input, *options) if _is_large_batch(rank, input, 4 * _MIN_ELEMENTS) else None


def _max_pool(rank: int, function: Kernel, input: Tensor, *options: Any) -> Any:
    # Leave dilated pooling to torch. A dilated pooling window may cover only padding. For such a
    # window, the index of the maximum differs between stn and torch.
    if len(options) > 3 and set(options[3]) != {1}:
        return None
    return _pool(rank, functools.partial(function, return_indices=True), input, *options)


def _pad(rank: int, mode: str, input: Tensor, pad: Sequence[int]) -> Tensor | None:
    fits = len(pad) == 2 * rank - 4 and _is_large_batch(rank, input, _MIN_ELEMENTS_TO_PAD)
    if not (fits and all(0 <= n < input.shape[-1 - i // 2] for i, n in enumerate(pad))):
        return None
    return _padding.pad(input, pad, mode)


def _constant_pad(input: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor | None:
    if input.dim() not in (4, 5) or not _is_large_batch(input.dim(), input, _MIN_ELEMENTS_TO_PAD):
        return None
    return _padding.pad(input, pad, value=value) if min(pad, default=-1) >= 0 else None


def _kernels() -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {
        "affine_grid_generator": _affine_grid,
        "constant_pad_nd": _constant_pad,
    }
    for ndim in (2, 3):
        rank, pools = ndim + 2, vars(_pooling)
        adaptive_max = functools.partial(pools[f"adaptive_max_pool{ndim}d"], return_indices=True)
        forms: dict[str, Any] = {
            "grid_sampler_{}d": (_grid_sampler, rank),
            "grid_sampler_{}d_backward": (_grid_sampler_backward,),
            "max_pool{}d_with_indices": (_max_pool, rank, pools[f"max_pool{ndim}d"]),
            "avg_pool{}d": (_pool, rank, pools[f"avg_pool{ndim}d"]),
            "_adaptive_avg_pool{}d": (_pool, rank, pools[f"adaptive_avg_pool{ndim}d"]),
            "adaptive_max_pool{}d": (_pool, rank, adaptive_max),
            "reflection_pad{}d": (_pad, rank, "reflect"),
            "replication_pad{}d": (_pad, rank, "replicate"),
        }
        kernels |= {name.format(ndim): functools.partial(*form) for name, form in forms.items()}
    return kernels


def _dispatch(stn_kernel: Kernel, torch_kernel: Any, keys: Any, *args: Any) -> Any:
    """Run stn's kernel if `patch_torch` is active and stn supports the call, else run torch's."""
    if _patches:
        with torch_private.without_subclasses(), torch.no_grad():
            first = args[0]
            if first.dtype in (torch.float32, torch.float64) and first.numel() > 0:
                plain = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
                try:
                    if backend() != "reference" and (outputs := stn_kernel(*plain)) is not None:
                        return outputs
                except ArgumentError:
                    pass  # call torch's kernel, so that the user gets torch's error message
    return torch_kernel.call_boxed(keys, *args)


_lock = threading.Lock()
_patches: set[Patch] = set()
_registered: list[torch.library.Library] = []


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, stn_kernel in _kernels().items():
            torch_kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(
                name,
                functools.partial(_dispatch, stn_kernel, torch_kernel),
                "CPU",
                with_keyset=True,
            )
    return library


class Patch:
    """A handle that undoes `stn.patch_torch`, and can be used as a context manager.

    Torch's own kernels are used again once every patch has been undone.
    """

    def undo(self) -> None:
        """Remove this patch. Calling this method again has no effect."""
        with _lock:
            _patches.discard(self)
            # Unregister stn's kernels only if no other thread exists, because another thread might
            # be running one of the kernels. If the kernels stay registered without a patch, they
            # pass every call on to torch.
            if not _patches and _registered and threading.active_count() == 1:
                torch_private.unregister(_registered.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_torch() -> Patch:
    """Make torch's `grid_sample`, `affine_grid`, pooling and padding use stn's CPU kernels.

    The patch applies to the whole process. Torch still handles small tensors, devices other than
    the CPU, dtypes other than float32 and float64, and any call with arguments that torch rejects.

    Returns:
        A handle. Call its `undo()` method to remove the patch, or use it in a `with` statement.

    Examples:
        >>> import torch
        >>> import stn
        >>> with stn.patch_torch():
        ...     torch.nn.functional.avg_pool2d(torch.ones(8, 3, 64, 64), 2).sum()
        tensor(24576.)
    """
    with _lock:
        if not _registered:
            _registered.append(_register())
        _patches.add(patch := Patch())
    return patch
