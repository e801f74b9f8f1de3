"""Selection of the call path: whether calls reach the kernels through C++ or through Python.

The "native" call path is an optional C++ extension, whose sources are in ``kernels/calls``. It must
match the user's version of torch, so it is built on the user's machine. Calls do not wait for the
build: they take the "python" path while the extension is built in the background.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from stn._base.errors import FallbackWarning
from stn.backends._base import Backend, Unavailable


class CallPath(NamedTuple):
    name: str  # "native" or "python"
    reason: str


# The C++ extension, or None until it is loaded. An operator first tries to run each call through
# the extension. The first time that the extension sees a combination of shapes, dtypes and options,
# it calls `Operator.record` to learn which kernels to run. `Operator.record` calls `choose` to
# check that the extension may be used on the call's device.
extension: ModuleType | None = None

# The device types whose operator calls run through Python until the C++ extension is ready.
waiting: set[str] = set()

# The number of operator calls between two checks for the C++ extension in the disk cache, while the
# extension is not loaded. If the first check finds no extension, it starts a build, because a
# program that makes this many calls is likely to benefit from the extension.
_CALLS_BETWEEN_CACHE_CHECKS = 256

_chosen: dict[str, CallPath] = {}
_lock = threading.RLock()
_calls_while_waiting = 0
_has_started_a_build = False


def choose(device: torch.device, backend: Backend | None, *, wanted: bool = False) -> CallPath:
    """Return whether calls on `device` go through the C++ extension or through Python, and why.

    `backend` provides the device's kernels. It is None for the reference implementation.

    If the extension is not built yet, this function may start a build in the background. For a GPU,
    it does so at the first call. For the CPU, it does so only if `wanted` is true.
    """
    if backend is None:
        return CallPath("python", "the reference backend is written in Python")
    if device.type in _chosen:
        return _chosen[device.type]
    if _forced() == "python":
        return CallPath("python", "selected by STN_CALL_PATH")
    if device.type == "cuda" and not _may_wait_for_gpu():
        waiting.add("cuda")
        return CallPath(
            "python",
            "the C++ extension cannot be tested during a CUDA graph capture or in sync debug mode, "
            "because the test waits for the GPU",
        )
    from stn.backends._calls import _build

    with _lock:
        if device.type not in _chosen:
            try:
                _activate(_open(device, backend, wanted or device.type == "cuda"))
                _chosen[device.type] = CallPath("native", f"built for torch {torch.__version__}")
            except Unavailable as error:
                if _forced():
                    raise RuntimeError(
                        f"STN_CALL_PATH=native is not available: {error}. Unset STN_CALL_PATH to "
                        "let calls go through Python."
                    ) from error
                if isinstance(error, _build.NotBuiltYet):
                    waiting.add(device.type)
                    return CallPath("python", str(error))
                _chosen[device.type] = CallPath("python", str(error))
                if device.type == "cuda":
                    message = f"stn's GPU calls go through Python, which is slower: {error}"
                    warnings.warn(message, FallbackWarning, stacklevel=2)
            waiting.discard(device.type)
        return _chosen[device.type]


def should_check_cache(device: torch.device) -> bool:
    """Count an operator call, and return whether to look for the extension in the disk cache now.

    A call is counted only if its device type is in `waiting`. Without this counter, an operator
    would look for the C++ extension only when it gets new shapes, dtypes or options. A loop that
    repeats the same calls would then never notice that the extension's build has finished.
    """
    global _calls_while_waiting
    if device.type not in waiting:
        return False
    _calls_while_waiting += 1
    return _calls_while_waiting % _CALLS_BETWEEN_CACHE_CHECKS == 0


def build(before_test: Callable[[], object] = bool) -> None:
    """Load the extension. If it is not cached, build it first, even if an earlier build failed.

    If the build fails, no error is raised. Operator calls then go through Python, and `choose`
    returns the build's error message in `CallPath.reason`.

    During a build, `before_test` is called after the extension is compiled and before it is tested.
    """
    from stn.backends._calls import _build

    if _forced() == "python" or extension is not None:
        return
    with _lock:
        _chosen.clear()
        waiting.clear()
        try:
            _activate(_build.load_or_build(_announce, before_test))
        except Unavailable as error:
            _chosen.update(dict.fromkeys(("cpu", "cuda"), CallPath("python", str(error))))


def forget() -> None:
    """Clear the cache in which the C++ extension stores how to run each kind of operator call.

    The cache becomes outdated when the backend changes, or when calls switch between C++ and
    Python.
    """
    if extension is not None:
        extension.forget()


@contextlib.contextmanager
def using(module: ModuleType | None) -> Iterator[None]:
    """Use the given extension on every device inside a `with` block, for tests and benchmarks.

    If `module` is None, operator calls go through Python instead.
    """
    global extension
    before = extension, dict(_chosen)
    path = CallPath("python" if module is None else "native", "selected by the calling code")
    _chosen.update(cpu=path, cuda=path)
    extension = module
    forget()
    try:
        yield
    finally:
        forget()
        _chosen.clear()
        extension = before[0]
        _chosen.update(before[1])
        forget()


def _forced() -> str:
    name = os.environ.get("STN_CALL_PATH", "")
    if name not in ("", "native", "python"):
        raise ValueError(f"STN_CALL_PATH must be native or python, got {name!r}")
    return name


def _may_wait_for_gpu() -> bool:
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode())


def _open(device: torch.device, backend: Backend, wanted: bool) -> ModuleType:
    from stn.backends._calls import _build, _first_launch

    module = extension or (_build.load_or_build(_announce) if _forced() else _load(wanted))
    if device.type == "cuda":
        _first_launch.launch_once(module, backend, device)
    return module


def _load(wanted: bool) -> ModuleType:
    global _has_started_a_build
    from stn.backends._calls import _build

    try:
        return _build.load()
    except _build.NotBuiltYet:
        # Never start a build in a DataLoader worker. The worker exits at the end of its epoch, and
        # the build would be stopped with it.
        if not (wanted or _has_started_a_build) or torch.utils.data.get_worker_info():
            raise
    _has_started_a_build |= _build.build_in_background(start=not _has_started_a_build)
    raise _build.NotBuiltYet("the C++ extension is being built in the background")


def _activate(module: ModuleType) -> None:
    global extension
    # While there was no extension, `choose` may have decided that CPU calls go through Python.
    # Discard that decision.
    if extension is None:
        _chosen.pop("cpu", None)
    extension = module
    # Clear the extension's cache. It may still say that some calls must run in Python.
    forget()


def _announce() -> None:
    print("stn: building the C++ extension (needed once, takes under a minute)", file=sys.stderr)
