"""Every private part of torch that the Python code uses, each with what stands in if it goes.

A stand-in errs on the side of a slower route, never of a wrong result.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

STAND_INS: dict[str, Callable[..., Any]] = {
    "is_any_autocast_enabled": lambda: True,
    "get_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "get_tracing_state": torch.jit.is_tracing,
    "len_torch_dispatch_stack": lambda: 1,  # every call goes through the dispatcher
    "are_functorch_transforms_active": lambda: True,  # every call is served by its twin
    "is_fwd_grad_enabled": lambda: True,  # a reentrant checkpoint goes unnoticed
    "cuda_getCurrentRawStream": lambda index: torch.cuda.current_stream(index).cuda_stream,
}


def _from_c(name: str) -> Callable[..., Any]:
    return getattr(torch._C, f"_{name}", STAND_INS[name])


is_any_autocast_enabled = _from_c("is_any_autocast_enabled")
get_deterministic_algorithms = _from_c("get_deterministic_algorithms")
get_tracing_state = _from_c("get_tracing_state")
len_torch_dispatch_stack = _from_c("len_torch_dispatch_stack")
are_functorch_transforms_active = _from_c("are_functorch_transforms_active")
is_fwd_grad_enabled = _from_c("is_fwd_grad_enabled")
cuda_current_stream = _from_c("cuda_getCurrentRawStream")

# If this is gone, `is_transformed` says yes, and so it is never entered.
below_autograd: Any = getattr(torch._C, "_AutoDispatchBelowAutograd", None)
without_subclasses: Any = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
_KNOWS_LEVEL = below_autograd is not None and hasattr(forward_ad, "_current_level")
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_transformed() -> bool:
    """Whether torch.func or forward mode may be at work."""
    return not _KNOWS_LEVEL or are_functorch_transforms_active() or forward_ad._current_level >= 0


def inside_function() -> bool:
    """Whether an autograd.Function's forward is running, which switches forward mode off too."""
    return not (is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def autograd_again() -> contextlib.AbstractContextManager[Any]:
    """Undoes `below_autograd`, and what a dispatch mode excludes. Without it, nothing does that."""
    guard = getattr(torch._C, "_ForceDispatchKeyGuard", None)
    if guard is None or torch.compiler.is_compiling() or is_transformed():
        return contextlib.nullcontext()
    key, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    autocast = torch._C.DispatchKeySet(key.AutocastCPU).add(key.AutocastCUDA)
    return guard(torch._C._dispatch_tls_local_include_set(), excluded & autocast)


@contextlib.contextmanager
def outside_export() -> Iterator[None]:
    """Compute real tensors. Without this they are traced, which gives a larger graph."""
    from torch.utils import _python_dispatch

    without_modes = getattr(_python_dispatch, "_disable_current_modes", contextlib.nullcontext)
    with without_subclasses(), without_modes():
        yield


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo. If gone, graphs break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unregister(library: torch.library.Library) -> None:
    """Without this, a library's kernels go when it is collected."""
    getattr(library, "_destroy", bool)()


def is_exporting() -> bool:
    # Some versions of Dynamo take the public function to be true whenever they trace.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def forward_levels() -> int:
    """How many of torch.func's forward-mode transforms are in force; 2 if there is no telling."""
    try:
        functorch = torch._C._functorch
        stack = functorch.get_interpreter_stack() or ()
        return sum(level.key() == functorch.TransformType.Jvp for level in stack)
    except AttributeError:
        return 2


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a pass through the module runs hooks. Yes, if there is no telling."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    on_weights = ("backward", "post_accumulate_grad")
    return any(getattr(module, f"_{kind}_hooks", True) for kind in kinds) or any(
        getattr(weight, f"_{kind}_hooks", True)
        for weight in module.parameters(recurse=False)
        for kind in on_weights
    )


def cpu_has_bfloat16() -> bool:
    """No, if there is no telling, so that training stays in float32."""
    asks = (
        getattr(torch.cpu, f"_is_{unit}_supported", bool) for unit in ("avx512_bf16", "amx_tile")
    )
    return any(ask() for ask in asks)


def _plain_key_sets() -> frozenset[int]:
    """The dispatch keys of tensors that are just strided memory, in and out of inference mode."""
    found = []
    with contextlib.suppress(AttributeError):
        key, key_set, _ = torch._C.DispatchKey, torch._C.DispatchKeySet, torch._C._dispatch_keys
        for device in ("CPU", "CUDA"):
            keys = key_set(getattr(key, device)).add(getattr(key, f"Autocast{device}"))
            tracked = keys.add(key.ADInplaceOrView).add(getattr(key, f"Autograd{device}"))
            found += [keys.raw_repr(), tracked.raw_repr()]
    return frozenset(found)


_PLAIN_KEYS = _plain_key_sets()


def has_plain_keys(tensor: Tensor) -> bool:
    """No, if there is no telling, so that the call goes through the dispatcher."""
    return bool(_PLAIN_KEYS) and torch._C._dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS


@functools.cache
def libraries() -> ctypes.CDLL:
    """The C functions of torch's libraries. Whoever misses one falls back, and says so."""
    return ctypes.CDLL(torch._C.__file__)
