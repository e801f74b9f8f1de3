"""Chooses the path that calls take to the kernels: through ``kernels/calls``, or through Python.

The extension must match the user's torch, so it is built on the user's machine, and is optional.
No call waits for it: Python serves while it is built in the background.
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


# Set once it has been loaded. Calls look here first, and it asks `choose` before it plans anything.
extension: ModuleType | None = None

# The device types that take Python only until the extension is there.
waiting: set[str] = set()

# So many calls show that a program really uses the operators, and are worth a look at the cache.
_CALLS_BETWEEN_LOOKS = 256

_chosen: dict[str, CallPath] = {}
_choosing = threading.RLock()
_calls_while_waiting = 0
_has_started_a_build = False


def choose(device: torch.device, backend: Backend | None, *, wanted: bool = False) -> CallPath:
    """The path of calls on this device, which `backend` serves.

    If the extension is missing, a GPU's first call starts its build, and on the CPU `wanted` does.
    """
    if backend is None:
        return CallPath("python", "the reference backend is written in Python")
    if device.type in _chosen:
        return _chosen[device.type]
    if _forced() == "python":
        return CallPath("python", "STN_CALL_PATH asks for it")
    if device.type == "cuda" and not _may_wait_for_gpu():
        waiting.add("cuda")
        return CallPath(
            "python", "the native one can't be tested while nothing may wait for the GPU"
        )
    from stn.backends._calls import _build

    with _choosing:
        if device.type not in _chosen:
            try:
                _adopt(_open(device, backend, wanted or device.type == "cuda"))
                _chosen[device.type] = CallPath("native", f"built for torch {torch.__version__}")
            except Unavailable as error:
                if _forced():
                    raise RuntimeError(f"STN_CALL_PATH=native can't be had: {error}") from error
                if isinstance(error, _build.NotYet):
                    waiting.add(device.type)
                    return CallPath("python", str(error))
                _chosen[device.type] = CallPath("python", str(error))
                if device.type == "cuda":
                    message = f"stn's calls on the GPU take the slower path through Python: {error}"
                    warnings.warn(message, FallbackWarning, stacklevel=2)
            waiting.discard(device.type)
        return _chosen[device.type]


def is_time_to_look(device: torch.device) -> bool:
    """Counts a call while `waiting`. A warm loop makes no plans, so it would never choose again."""
    global _calls_while_waiting
    if device.type not in waiting:
        return False
    _calls_while_waiting += 1
    return _calls_while_waiting % _CALLS_BETWEEN_LOOKS == 0


def build(before_test: Callable[[], object] = bool) -> None:
    """Build the extension unless the cache has it, even if that has failed before.

    If it can't be had, `choose` gives the reason from now on.
    """
    from stn.backends._calls import _build

    if _forced() == "python" or extension is not None:
        return
    with _choosing:
        _chosen.clear()
        waiting.clear()
        try:
            _adopt(_build.load_or_build(_announce, before_test))
        except Unavailable as error:
            _chosen.update(dict.fromkeys(("cpu", "cuda"), CallPath("python", str(error))))


def forget() -> None:
    """Drop the extension's plans, which go stale when a backend or a path changes."""
    if extension is not None:
        extension.forget()


@contextlib.contextmanager
def using(module: ModuleType | None) -> Iterator[None]:
    """Take this extension, or Python, on every device for a while. For tests and benchmarks."""
    global extension
    before = extension, dict(_chosen)
    path = CallPath("python" if module is None else "native", "chosen by the program")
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
    except _build.NotYet:
        # Loader workers end with their epoch, and the build would end with them.
        if not (wanted or _has_started_a_build) or torch.utils.data.get_worker_info():
            raise
    _has_started_a_build |= _build.build_in_background(start=not _has_started_a_build)
    raise _build.NotYet("the native one is being built in the background")


def _adopt(module: ModuleType) -> None:
    global extension
    if extension is None:  # the CPU may have found the cache empty
        _chosen.pop("cpu", None)
    extension = module
    forget()  # what it was refused so far, it may now be given


def _announce() -> None:
    print("stn: building the native call path, once; it takes under a minute", file=sys.stderr)
