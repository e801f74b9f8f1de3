"""Finds the compiled CPU libraries and calls into them."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import math
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from stn._base import torch_private
from stn.backends._base import Backend, Unavailable, address_of, count_inputs
from stn.backends._params import INTERFACE_VERSION
from stn.backends._program import Action, Buffer, Program

BUILDS = ("avx512", "avx2", "neon", "scalar")  # best first
_HUGE_PAGES_FROM = 16 << 20  # bytes; the allocator reuses smaller blocks, so their pages are there


class CpuBackend(Backend):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.library = _open(path)
        if self.library.stn_interface_version() != INTERFACE_VERSION:
            raise Unavailable(f"{path} was built from other sources; install the package again")
        self.library.stn_use_threads(*_torch_thread_functions())

    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> None:
        for buffer in buffers[count_inputs(kernel, buffers) :]:
            if (size := math.prod(buffer.shape) * buffer.dtype.itemsize) >= _HUGE_PAGES_FROM:
                program.add(self._entry("prefer_huge_pages", struct.pack("q", size), 1), buffer)
        program.add(self._entry(kernel, bytes(params), len(buffers)), *buffers)

    def _entry(self, name: str, params: bytes, buffers: int) -> Action:
        entry = getattr(self.library, f"stn_{name}")
        pack_pointers = struct.Struct(f"{buffers}P8x").pack  # and a null for a buffer left out
        data_ptr = Tensor.data_ptr

        def run(*tensors: Tensor) -> None:
            if entry(params, pack_pointers(*map(data_ptr, tensors))):
                raise MemoryError(f"{name}: out of working memory")

        record = {"kind": "host", "name": name, "entry": address_of(entry), "params": params}
        return Action(run, record)


@functools.cache
def load(name: str) -> CpuBackend:
    """The build of that name, if it is installed and this processor can run it."""
    if name not in runnable():
        raise Unavailable(f"this machine has no {name} build that it can run, only {runnable()}")
    return CpuBackend(name, _folder() / f"libstn_{name}.so")


@functools.cache
def runnable() -> tuple[str, ...]:
    """The builds that can run here, best first."""
    folder = _folder()
    probe = _open(folder / "libstn_probe.so")
    built = [name for name in BUILDS if (folder / f"libstn_{name}.so").exists()]
    if not (names := tuple(name for name in built if probe.stn_cpu_runs(name.encode()))):
        raise Unavailable(f"this processor runs none of {built}; install the package again here")
    return names


def _folder() -> Path:
    # This module may come from a checkout, through an editable install or because Python started
    # in the repository's root. The libraries are then with the installed distribution.
    folders = [Path(__file__).parent / "lib"]
    folders += [
        Path(str(installed.locate_file("stn/backends/lib")))
        for installed in importlib.metadata.distributions(name="stn-toolkit")
    ]
    for folder in folders:
        if (folder / "libstn_probe.so").exists():
            return folder
        if (note := folder / "not-built.txt").exists():
            raise Unavailable(f"{note.read_text()}; install a compiler, then the package again")
    if sys.platform == "win32":
        raise Unavailable("the kernels are built only on Linux and macOS")
    raise Unavailable("the kernels have not been compiled; run `pip install .` in the checkout")


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path} can't be loaded: {error}") from error


def _torch_thread_functions() -> list[ctypes.c_void_p]:
    try:
        library = torch_private.libraries()
        functions = (library.torch_parallel_for, library.torch_get_num_threads)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this build of torch doesn't share its threads: {error}") from error
    return [ctypes.cast(function, ctypes.c_void_p) for function in functions]
