"""The CPU backend, which finds the compiled kernel libraries and calls them through ctypes."""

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

BUILDS = ("avx512", "avx2", "neon", "scalar")  # The kernels' instruction sets, fastest first.
# Outputs of at least this many bytes are placed in huge memory pages if possible. Smaller outputs
# would not gain, because the allocator reuses small blocks whose pages are already mapped.
_HUGE_PAGES_MIN_BYTES = 16 << 20


class CpuBackend(Backend):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.library = _open(path)
        if self.library.stn_interface_version() != INTERFACE_VERSION:
            raise Unavailable(
                f"{path} is outdated: it was built from other sources than this version of the "
                "Python package; reinstall stn-toolkit"
            )
        self.library.stn_use_threads(*_torch_thread_functions())

    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> None:
        for buffer in buffers[count_inputs(kernel, buffers) :]:
            if (size := math.prod(buffer.shape) * buffer.dtype.itemsize) >= _HUGE_PAGES_MIN_BYTES:
                program.add(self._entry("prefer_huge_pages", struct.pack("q", size), 1), buffer)
        program.add(self._entry(kernel, bytes(params), len(buffers)), *buffers)

    def _entry(self, name: str, params: bytes, buffers: int) -> Action:
        entry = getattr(self.library, f"stn_{name}")
        # In the struct format, "8x" appends eight zero bytes, which form a null pointer. If the
        # caller omits a kernel's optional last buffer, the kernel receives this null pointer in its
        # place.
        pack_pointers = struct.Struct(f"{buffers}P8x").pack
        data_ptr = Tensor.data_ptr

        def run(*tensors: Tensor) -> None:
            if entry(params, pack_pointers(*map(data_ptr, tensors))):
                raise MemoryError(
                    f"the CPU kernel {name} could not allocate its working memory; use a smaller "
                    "input or free some memory"
                )

        record = {"kind": "host", "name": name, "entry": address_of(entry), "params": params}
        return Action(run, record)


@functools.cache
def load(name: str) -> CpuBackend:
    """Load the CPU backend for an instruction set, such as "avx2".

    Raises:
        Unavailable: If those kernels are not installed, or this processor cannot run them.
    """
    if name not in runnable():
        raise Unavailable(
            f"the {name} CPU kernels are not installed, or this processor cannot run them; "
            f"choose one of {runnable()}"
        )
    return CpuBackend(name, _folder() / f"libstn_{name}.so")


@functools.cache
def runnable() -> tuple[str, ...]:
    """Return the instruction sets whose kernels are installed and can run here, fastest first."""
    folder = _folder()
    probe = _open(folder / "libstn_probe.so")
    built = [name for name in BUILDS if (folder / f"libstn_{name}.so").exists()]
    if not (names := tuple(name for name in built if probe.stn_cpu_runs(name.encode()))):
        raise Unavailable(
            f"this processor can run none of the installed kernel builds {built}; reinstall "
            "stn-toolkit on this machine"
        )
    return names


def _folder() -> Path:
    # Look for the compiled libraries next to this file, and then in the installed package. The two
    # places differ if this file is imported from a source checkout. That happens with an editable
    # install, or when Python is started in the repository's root.
    folders = [Path(__file__).parent / "lib"]
    folders += [
        Path(str(installed.locate_file("stn/backends/lib")))
        for installed in importlib.metadata.distributions(name="stn-toolkit")
    ]
    for folder in folders:
        if (folder / "libstn_probe.so").exists():
            return folder
        if (note := folder / "not-built.txt").exists():
            raise Unavailable(f"{note.read_text()}; install a compiler, then reinstall stn-toolkit")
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
        raise Unavailable(
            f"this build of torch does not export the thread pool that the kernels use: {error}"
        ) from error
    return [ctypes.cast(function, ctypes.c_void_p) for function in functions]
