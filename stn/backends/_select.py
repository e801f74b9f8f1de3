"""Selection of the backend for each device type.

Throughout this module, a backend of ``None`` means the reference implementation in plain PyTorch.
"""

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


class BackendChoice(NamedTuple):
    """The backend that was selected for a device type, and a message that explains why."""

    native: Backend | None
    reason: str

    @property
    def name(self) -> str:
        return "reference" if self.native is None else self.native.name


_choices: dict[str, BackendChoice] = {}

# The operators' dispatch cache. It maps a description of a call to the function that runs such a
# call. The cache is in this module because it must be cleared whenever a device's backend changes.
plans: dict[Any, Any] = {}


def backend(device: str | torch.device = "cpu") -> str:
    """Return the name of the backend that runs the operators on a device.

    Set the environment variable ``STN_BACKEND`` to one of the names to force that backend.

    Args:
        device: The device, or a device type such as ``"cuda"``.

    Returns:
        ``"avx512"``, ``"avx2"``, ``"neon"`` or ``"scalar"`` for the CPU kernels, ``"cuda"`` for the
        CUDA kernels, or ``"reference"`` for the slower implementation in plain PyTorch.

    Raises:
        RuntimeError: If the backend that ``STN_BACKEND`` names is not available.
        ValueError: If ``STN_BACKEND`` is not the name of a backend.

    Examples:
        >>> import stn
        >>> stn.backend("meta")
        'reference'
    """
    return choose(torch.device(device).type).name


def call_path(device: str | torch.device = "cpu") -> _calls.CallPath:
    """Return whether calls on ``device`` go through the C++ extension or Python, and why."""
    device = torch.device(device)
    return _calls.choose(device, choose(device.type).native)


def want_native_calls(device: torch.device) -> None:
    """Use the C++ extension for `device`. If it is not built yet, build it in the background."""
    _calls.choose(device, choose(device.type).native, wanted=True)


def forget_plans() -> None:
    plans.clear()
    _calls.forget()


def choose(device_type: str) -> BackendChoice:
    if device_type not in _choices:
        try:
            _choices[device_type] = _find(device_type, _forced())
        except Unavailable as error:
            fall_back(device_type, error)
    return _choices[device_type]


def fall_back(device_type: str, error: Unavailable) -> None:
    """Switch a device type to the reference backend, with a warning that gives the error.

    Raises:
        RuntimeError: If STN_BACKEND forces the backend that has failed.
    """
    raise_if_forced(device_type, error)
    _choices[device_type] = BackendChoice(None, str(error))
    forget_plans()
    warnings.warn(
        f"stn is using its slower reference backend on {device_type}: {error}",
        FallbackWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def using(native: Backend | None, device_type: str = "cpu") -> Iterator[None]:
    """Use the given backend for a device type inside a `with` block, for tests and benchmarks."""
    before = dict(_choices)
    _choices[device_type] = BackendChoice(native, "selected by the calling code")
    forget_plans()
    try:
        yield
    finally:
        _choices.clear()
        _choices.update(before)
        forget_plans()


def raise_if_forced(device_type: str, error: Unavailable) -> None:
    """Raise `error` as a RuntimeError if STN_BACKEND forces a backend for this device type."""
    forced = _forced()
    if forced and device_type == ("cuda" if forced == "cuda" else "cpu"):
        raise RuntimeError(
            f"STN_BACKEND={forced} is not available: {error}. Unset STN_BACKEND to let stn choose "
            "a backend."
        ) from error


def _forced() -> str:
    name = os.environ.get("STN_BACKEND", "")
    if name and name not in NAMES:
        raise ValueError(f"STN_BACKEND must be one of {', '.join(NAMES)}, got {name!r}")
    return name


def _find(device_type: str, forced: str) -> BackendChoice:
    if forced == "reference":
        return BackendChoice(None, "selected by STN_BACKEND")
    if forced == "cuda" or device_type == "cuda":
        if torch.version.hip is not None and forced != "cuda":
            return BackendChoice(None, "there are no native kernels for ROCm")
        from stn.backends import _cuda

        try:
            gpu = _cuda.load()
        except Unavailable as error:
            raise_if_forced("cuda", error)
            raise
        if device_type == "cuda":
            return BackendChoice(gpu, "compiled on first use by NVRTC")
    if device_type != "cpu":
        return BackendChoice(None, f"there are no native kernels for {device_type}")
    if forced in _cpu.BUILDS:
        return BackendChoice(_cpu.load(forced), "selected by STN_BACKEND")
    builds = _cpu.runnable()
    reason = f"the fastest build that this processor can run, out of {', '.join(builds)}"
    return BackendChoice(_cpu.load(builds[0]), reason)
