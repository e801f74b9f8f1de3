"""All uses of torch's private API, each with a fallback in case a torch version removes it.

A fallback may choose a slower code path, but never one that gives a wrong result.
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

# Each value is the fallback that is used if `torch._C` lacks the private function `_<key>`.
FALLBACKS: dict[str, Callable[..., Any]] = {
    "is_any_autocast_enabled": lambda: True,
    "get_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "get_tracing_state": torch.jit.is_tracing,
    # If torch lacks this function, assume that a dispatch mode is active. Every call of an stn
    # operator then goes through torch's dispatcher.
    "len_torch_dispatch_stack": lambda: 1,
    # If torch lacks this function, assume that a torch.func transform is active. Every stn operator
    # then uses its reference implementation in plain PyTorch.
    "are_functorch_transforms_active": lambda: True,
    # If torch lacks this function, assume that forward-mode autodiff is enabled.
    # `inside_autograd_function` then always returns False, so stn cannot detect that it runs under
    # `torch.utils.checkpoint` with `use_reentrant=True`.
    "is_fwd_grad_enabled": lambda: True,
    "cuda_getCurrentRawStream": lambda index: torch.cuda.current_stream(index).cuda_stream,
}


def _from_c(name: str) -> Callable[..., Any]:
    return getattr(torch._C, f"_{name}", FALLBACKS[name])


is_any_autocast_enabled = _from_c("is_any_autocast_enabled")
get_deterministic_algorithms = _from_c("get_deterministic_algorithms")
get_tracing_state = _from_c("get_tracing_state")
len_torch_dispatch_stack = _from_c("len_torch_dispatch_stack")
are_functorch_transforms_active = _from_c("are_functorch_transforms_active")
is_fwd_grad_enabled = _from_c("is_fwd_grad_enabled")
cuda_current_stream = _from_c("cuda_getCurrentRawStream")

# `below_autograd` is a context manager inside which operator calls skip autograd. It is None if
# torch lacks it. In that case `is_transformed` always returns True, and callers then don't use
# `below_autograd`.
below_autograd: Any = getattr(torch._C, "_AutoDispatchBelowAutograd", None)
without_subclasses: Any = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
_KNOWS_LEVEL = below_autograd is not None and hasattr(forward_ad, "_current_level")
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_transformed() -> bool:
    """Return whether a torch.func transform or forward-mode autodiff may be active."""
    return not _KNOWS_LEVEL or are_functorch_transforms_active() or forward_ad._current_level >= 0


def inside_autograd_function() -> bool:
    """Return whether the forward method of an `autograd.Function` is running.

    torch disables forward-mode autodiff inside such a method, but not inside `torch.no_grad`. This
    function therefore tests whether forward-mode autodiff is disabled.
    """
    return not (is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def reenable_autograd() -> contextlib.AbstractContextManager[Any]:
    """Return a context that re-enables autograd inside `below_autograd` or a dispatch mode.

    If torch lacks the private guard for this, the context does nothing.
    """
    guard = getattr(torch._C, "_ForceDispatchKeyGuard", None)
    if guard is None or torch.compiler.is_compiling() or is_transformed():
        return contextlib.nullcontext()
    # Autocast is on for each type of device whose key is not excluded, so keep those exclusions.
    excluded = torch._C._dispatch_tls_local_exclude_set() & _autocast_keys()
    return guard(torch._C._dispatch_tls_local_include_set(), excluded)


@functools.cache
def _autocast_keys() -> Any:
    """Return autocast's dispatch keys. It has one key for each type of device."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    for name in dir(torch._C.DispatchKey):
        if name.startswith("Autocast"):
            keys = keys.add(getattr(torch._C.DispatchKey, name))
    return keys


@contextlib.contextmanager
def outside_export() -> Iterator[None]:
    """Within the block, compute real tensors even while a model is being exported.

    The computation is not traced, so it doesn't enlarge the exported graph.
    """
    from torch.utils import _python_dispatch

    without_modes = getattr(_python_dispatch, "_disable_current_modes", contextlib.nullcontext)
    with without_subclasses(), without_modes():
        yield


def constant_while_compiling(function: Function) -> Function:
    """Mark `function` as `torch.compiler.assume_constant_result` does, without importing Dynamo.

    The mark is a private attribute. If a torch version ignores that attribute, calls to `function`
    cause graph breaks.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def unregister(library: torch.library.Library) -> None:
    """Unregister a library's kernels now.

    If torch lacks the private method for this, the kernels stay registered until the library is
    garbage collected.
    """
    getattr(library, "_destroy", bool)()


def assert_on_device(condition: Tensor) -> None:
    """Assert `condition` on the tensor's device, so that the CPU doesn't wait for the result."""
    torch._assert_async(condition)


def is_exporting() -> bool:
    # Read the private flag if it exists. In some torch versions, `torch.compiler.is_exporting`
    # returns True whenever Dynamo traces, even if nothing is being exported.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def forward_levels() -> int:
    """Return the number of active torch.func forward-mode transforms, such as `jvp`.

    If torch lacks the private API for this, return 2, so that callers assume nested transforms.
    """
    try:
        functorch = torch._C._functorch
        stack = functorch.get_interpreter_stack() or ()
        return sum(level.key() == functorch.TransformType.Jvp for level in stack)
    except AttributeError:
        return 2


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` or its parameters have hooks. Submodules are not checked.

    If torch lacks the private attributes that hold the hooks, return True.
    """
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    on_weights = ("backward", "post_accumulate_grad")
    return any(getattr(module, f"_{kind}_hooks", True) for kind in kinds) or any(
        getattr(weight, f"_{kind}_hooks", True)
        for weight in module.parameters(recurse=False)
        for kind in on_weights
    )


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions.

    If torch cannot tell, return False, so that the caller uses float32.
    """
    checks = (
        getattr(torch.cpu, f"_is_{unit}_supported", bool) for unit in ("avx512_bf16", "amx_tile")
    )
    return any(check() for check in checks)


def _plain_key_sets() -> frozenset[int]:
    """Return the dispatch key sets of ordinary strided tensors, in and out of inference mode."""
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
    """Return whether `tensor` has only the dispatch keys of an ordinary strided tensor.

    If torch lacks the private API for this, return False. Operators on `tensor` are then called
    through torch's dispatcher, which handles every kind of tensor.
    """
    return bool(_PLAIN_KEYS) and torch._C._dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS


@functools.cache
def libraries() -> ctypes.CDLL:
    """Return a ctypes handle through which the C functions of torch's libraries can be looked up.

    If a function is missing, the caller must use a fallback, and must report that it uses one.
    """
    return ctypes.CDLL(torch._C.__file__)
