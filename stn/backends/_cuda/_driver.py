"""The calls into the CUDA driver. This is the only part of the backend that needs a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from stn._base import torch_private
from stn._base.version import __version__
from stn.backends._base import Unavailable, address_of
from stn.backends._cuda import _compiler
from stn.backends._cuda._launch import Arguments, Gpu, Variant
from stn.backends._cuda._verdicts import Verdicts
from stn.backends._program import Record

# The handle of CUDA's legacy default stream, which torch calls stream 0. It is passed explicitly,
# because NVIDIA's bindings can be configured to treat 0 as a different stream.
_LEGACY_STREAM = 1
_KERNEL_MODULE_VERSION = Path("/sys/module/nvidia/version")
_NATIVE_CALLS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernel",
    "cuGetErrorName",
)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        kind = torch.OutOfMemoryError if out_of_memory else RuntimeError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _set_up(failure: str, work: Callable[[], Any]) -> Any:
    """Return `work()`. If it raises a RuntimeError, raise `Unavailable` instead.

    After an OutOfMemoryError, empty torch's cache and call `work` once more, unless a CUDA graph is
    being captured. An OutOfMemoryError never becomes `Unavailable`, because a lack of memory may be
    temporary.
    """
    try:
        try:
            return work()
        except torch.OutOfMemoryError:
            if torch.cuda.is_current_stream_capturing():
                raise
            torch.cuda.empty_cache()  # the driver can't use memory that torch has cached
            return work()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unavailable(f"{failure}: {error}") from error


@functools.cache
def _entry_points() -> Record | None:
    """Return the addresses of the C functions that the C++ extension needs to launch kernels."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
        found = {name: getattr(library, name) for name in _NATIVE_CALLS}
        found["current_stream"] = torch_private.libraries().aoti_torch_get_current_cuda_stream
    except (OSError, AttributeError):
        return None
    return {name: address_of(function) for name, function in found.items()}


def _driver_version() -> str:
    """Return the driver's version number and the CUDA version that it supports.

    The driver API reports only the CUDA version. The driver's number comes from the Linux kernel
    module, and is unavailable under WSL.
    """
    offered = _call(driver.cuDriverGetVersion)
    version = f"for CUDA {offered // 1000}.{offered % 1000 // 10}"
    with contextlib.suppress(OSError):
        return f"{_KERNEL_MODULE_VERSION.read_text(encoding='ascii').strip()} {version}"
    return version


@contextlib.contextmanager
def _waiting_on(stream: torch.cuda.Stream) -> Iterator[None]:
    # Suspend torch's sync debug mode. Users turn that mode on to find synchronizations that slow
    # down every training step. The synchronizations inside the caller's `with` block happen only
    # once, so they should not be reported.
    debug_mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            if debug_mode:
                torch.cuda.set_sync_debug_mode(0)
            yield
        finally:
            if debug_mode:
                torch.cuda.set_sync_debug_mode(debug_mode)


class DriverGpu(Gpu):
    def __init__(self, index: int) -> None:
        self._index = index
        self._functions: dict[Variant, Any] = {}
        self._loading = threading.Lock()
        major, minor = torch.cuda.get_device_capability(index)
        self.architecture = 10 * major + minor
        self._context = _set_up("the CUDA driver can't be used", self._retain_context)
        version = _set_up("the CUDA driver can't be used", _driver_version)
        self.verdicts = Verdicts(
            f"{torch.cuda.get_device_name(index)} with driver {version}",
            f"{__version__} {_compiler.key_of('', self.architecture)}",
        )

    def load(self, variant: Variant) -> Any:
        if variant in self._functions:
            return self._functions[variant]
        # Compile outside the lock, so that several threads can compile at the same time.
        image = _compiler.cached_image(variant.source(), self.architecture)
        with self._loading:
            if variant not in self._functions:
                self._functions[variant] = _set_up(
                    f"{variant.kernel} can't be loaded", lambda: self._load(image, variant.symbol)
                )
            return self._functions[variant]

    def launch(
        self,
        function: Any,
        grid: tuple[int, int],
        threads: int,
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        arguments = Arguments(constants, [tensor.data_ptr() for tensor in tensors])
        stream = torch_private.cuda_current_stream(self._index) or _LEGACY_STREAM
        shape = (*grid, 1, threads, 1, 1, 0)  # grid size, block size, dynamic shared memory bytes
        self._in_context(driver.cuLaunchKernel, function, *shape, stream, arguments.address, 0)

    def record(
        self, function: Any, grid: tuple[int, int], threads: int, constants: Sequence[Any]
    ) -> Record | None:
        functions = _entry_points()
        return functions and functions | {
            "kind": "gpu",
            "device": self._index,
            "context": int(self._context),
            "function": int(function),
            "grid": grid,
            "threads": threads,
            "constants": [bytes(constant) for constant in constants],
        }

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._index):
            return torch.cuda.is_current_stream_capturing()

    def waiting_allowed(self) -> contextlib.AbstractContextManager[object]:
        return _waiting_on(torch.cuda.current_stream(self._index))

    def _retain_context(self) -> Any:
        _call(driver.cuInit, 0)
        # Use the GPU's primary context, because torch uses it too. This class never releases the
        # context, or the CUDA modules that it loads into it.
        return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, self._index))

    def _load(self, image: bytes, name: str) -> Any:
        # Switch this thread to the relaxed capture mode while the CUDA module is loaded. Loading
        # allocates memory, and during a graph capture CUDA allows that only in this mode.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = self._in_context(driver.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            module = self._in_context(driver.cuModuleLoadData, image)
            return self._in_context(driver.cuModuleGetFunction, module, name.encode())
        finally:
            self._in_context(driver.cuThreadExchangeStreamCaptureMode, before)

    def _in_context(self, function: Callable[..., Any], *args: Any) -> Any:
        # Make this GPU's CUDA context current for the call. The thread may be using another GPU's
        # context, or no context at all if it is an autograd thread.
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *args)
        finally:
            _call(driver.cuCtxPopCurrent)
