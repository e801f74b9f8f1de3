"""Chooses each device's backend. ``None`` stands for the reference twins."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stn._base.errors import FallbackWarning
from stn.backends import _calls, _cpu
from stn.backends._base import Backend, Unavailable

NAMES = (*_cpu.BUILDS, "cuda", "reference")


class Choice(NamedTuple):
    native: Backend | None
    reason: str

    @property
    def name(self) -> str:
        return "reference" if self.native is None else self.native.name


_choices: dict[str, Choice] = {}

# The operators keep their prepared calls here, because those go stale when a choice changes.
plans: dict[Any, Any] = {}


def backend(device: str | torch.device = "cpu") -> str:
    """The name of the backend that serves ``device``.

    It is ``"avx512"``, ``"avx2"``, ``"neon"``, ``"scalar"``, ``"cuda"`` or ``"reference"``. The
    environment variable ``STN_BACKEND`` forces one, and is an error if that can't be had.
    """
    return choose(torch.device(device).type).name


def call_path(device: str | torch.device = "cpu") -> _calls.CallPath:
    """Whether calls on ``device`` reach their kernels natively or through Python, and why."""
    device = torch.device(device)
    return _calls.choose(device, choose(device.type).native)


def want_native_calls(device: torch.device) -> None:
    """Take the native call path if it is there, and otherwise have it built in the background."""
    _calls.choose(device, choose(device.type).native, wanted=True)


def forget_plans() -> None:
    plans.clear()
    _calls.forget()


def choose(device_type: str) -> Choice:
    if device_type not in _choices:
        try:
            _choices[device_type] = _find(device_type, _forced())
        except Unavailable as error:
            fall_back(device_type, error)
    return _choices[device_type]


def fall_back(device_type: str, error: Unavailable) -> None:
    """Give up a device's native kernels and say so, unless the user insisted on them."""
    insist(device_type, error)
    _choices[device_type] = Choice(None, str(error))
    forget_plans()
    warnings.warn(
        f"stn is using its slower reference backend on {device_type}: {error}",
        FallbackWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def using(native: Backend | None, device_type: str = "cpu") -> Iterator[None]:
    """Serve a device with the given backend for a while. For tests and benchmarks."""
    before = dict(_choices)
    _choices[device_type] = Choice(native, "chosen by the program")
    forget_plans()
    try:
        yield
    finally:
        _choices.clear()
        _choices.update(before)
        forget_plans()


def insist(device_type: str, error: Unavailable) -> None:
    """Raise if STN_BACKEND names a backend of this device."""
    forced = _forced()
    if forced and device_type == ("cuda" if forced == "cuda" else "cpu"):
        raise RuntimeError(f"STN_BACKEND={forced} can't be had: {error}") from error


def _forced() -> str:
    name = os.environ.get("STN_BACKEND", "")
    if name and name not in NAMES:
        raise ValueError(f"STN_BACKEND must be one of {', '.join(NAMES)}, got {name!r}")
    return name


def _find(device_type: str, forced: str) -> Choice:
    if forced == "reference":
        return Choice(None, "STN_BACKEND asks for it")
    if forced == "cuda" or device_type == "cuda":
        if torch.version.hip is not None and forced != "cuda":
            return Choice(None, "there are no native kernels for ROCm")
        from stn.backends import _cuda

        try:
            gpu = _cuda.load()
        except Unavailable as error:
            insist("cuda", error)
            raise
        if device_type == "cuda":
            return Choice(gpu, "compiled on first use by NVRTC")
    if device_type != "cpu":
        return Choice(None, f"there are no native kernels for {device_type}")
    if forced in _cpu.BUILDS:
        return Choice(_cpu.load(forced), "STN_BACKEND asks for it")
    builds = _cpu.runnable()
    return Choice(_cpu.load(builds[0]), f"the best that this processor runs of {', '.join(builds)}")
