"""Finds the compiled CPU libraries and calls into them."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from stn.backends._base import Backend, Launch, Unavailable, count_inputs
from stn.backends._params import INTERFACE_VERSION

BUILDS = ("avx512", "avx2", "neon", "scalar")  # best first
_HUGE_PAGES_FROM = 16 << 20  # bytes; the allocator reuses smaller blocks, so their pages are there


class CpuBackend(Backend):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.library = _open(path)
        self.library.stn_use_threads(*_torch_thread_functions())
        self.library.stn_prefer_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

    def prepare(self, kernel: str, params: ctypes.Structure, tensors: Sequence[Tensor]) -> Launch:
        entry = getattr(self.library, f"stn_{kernel}")
        packed = bytes(params)
        pack_pointers = struct.Struct(f"{len(tensors)}P8x").pack  # and a null for a buffer left out
        data_ptr = Tensor.data_ptr

        written = range(count_inputs(kernel, tensors), len(tensors))
        large = [i for i in written if tensors[i].nbytes >= _HUGE_PAGES_FROM]

        def launch(buffers: Sequence[Tensor]) -> None:
            for i in large:
                self.library.stn_prefer_huge_pages(buffers[i].data_ptr(), buffers[i].nbytes)
            if entry(packed, pack_pointers(*map(data_ptr, buffers))):
                raise MemoryError(f"{kernel}: out of working memory")

        return launch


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
    scalar = _open(folder / "libstn_scalar.so")
    return tuple(
        name
        for name in BUILDS
        if (folder / f"libstn_{name}.so").exists() and scalar.stn_cpu_runs(name.encode())
    )


def _folder() -> Path:
    # This module may come from a checkout, through an editable install or because Python started
    # in the repository's root. The libraries are then with the installed distribution.
    folders = [Path(__file__).parent / "lib"]
    folders += [
        Path(str(installed.locate_file("stn/backends/lib")))
        for installed in importlib.metadata.distributions(name="stn-toolkit")
    ]
    for folder in folders:
        if (folder / "libstn_scalar.so").exists():
            return folder
        if (note := folder / "not-built.txt").exists():
            raise Unavailable(f"{note.read_text()}; install a compiler, then the package again")
    raise Unavailable("the kernels have not been compiled; run `pip install .` in the checkout")


def _open(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path} can't be loaded: {error}") from error
    if library.stn_interface_version() != INTERFACE_VERSION:
        raise Unavailable(f"{path} was built from other sources; install the package again")
    return library


def _torch_thread_functions() -> list[ctypes.c_void_p]:
    try:
        # Symbols are looked up through the libraries that torch's extension module links.
        library = ctypes.CDLL(torch._C.__file__)
        functions = (library.torch_parallel_for, library.torch_get_num_threads)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this build of torch doesn't share its threads: {error}") from error
    return [ctypes.cast(function, ctypes.c_void_p) for function in functions]
