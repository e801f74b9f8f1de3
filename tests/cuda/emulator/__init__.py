"""Runs the CUDA kernels on the host, on CPU tensors, behind the real planners and launch code.

A host compiler builds the unchanged sources against builtins.h. Options are variables here, so one
build serves all the variants with the same types.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import random
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._launch import Arguments, Gpu
from stn.backends._params import MAX_RANK
from tests.support.remote import _span

HERE = Path(__file__).parent
KERNELS = HERE.parents[2] / "kernels"
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"]
if platform.system() == "Darwin":
    FLAGS += ["-undefined", "dynamic_lookup"]
GUARD = b"\xa5" * 256
# Tests of 64-bit indices pass huge, mostly untouched tensors. Their accesses are still checked.
MOST_GUARDED_BYTES = 2**27

_running = threading.Lock()  # the runtime's state is global


@functools.cache
def _folder():
    """Set STN_EMULATOR_CACHE to keep the builds between runs."""
    if kept := os.environ.get("STN_EMULATOR_CACHE"):
        sources = [*KERNELS.glob("c[ou]*/*"), *HERE.rglob("*.h"), *HERE.glob("*.cpp")]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
        folder = Path(kept, digest.hexdigest()[:16])
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = tempfile.mkdtemp(prefix="stn-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(source, mode=ctypes.RTLD_LOCAL):
    path = _folder() / f"{hashlib.sha256(repr((source, FLAGS)).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), *FLAGS, f"-I{HERE}", f"-I{KERNELS}"]
        done = subprocess.run(
            [*command, "-o", partial, "-x", "c++", "-"], input=source, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _runtime():
    launch = _build('#include "runtime.cpp"', ctypes.RTLD_GLOBAL).emulator_launch
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    launch.argtypes = [pointer, pointer, count, count, count, pointer, count, ctypes.c_uint64]
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def build_kernel(name, source):
    _runtime()
    library = _build(
        f"""#include "builtins.h"
        #pragma GCC visibility push(hidden)
        {source}
        #pragma GCC visibility pop
        extern "C" void entry(void** params) {{ call_kernel(stn::{name}, params, stn::{name}); }}
        extern "C" const unsigned long* sizes() {{ return sizes_of(stn::{name}); }}
        """
    )
    library.sizes.restype = ctypes.POINTER(ctypes.c_ulong)
    return library


def _variable(name, value):
    exported = f'extern "C" {{ __attribute__((visibility("default"))) int {name}_[{MAX_RANK}]; }}'
    if isinstance(value, int):
        return f"{exported} const int& {name} = {name}_[0];"
    return f"{exported} inline int {name}(int a) {{ return {name}_[a]; }}"


class _Guarded:
    """A copy of some memory between guard bytes, at the same offset from a multiple of 16."""

    def __init__(self, address, size):
        self.home = self.address = address
        self.size, self.block = size, None
        if size <= MOST_GUARDED_BYTES:
            self.block = ctypes.create_string_buffer(size + 2 * len(GUARD) + 16)
            start = ctypes.addressof(self.block) + len(GUARD)
            self.address = start + (address - start) % 16
            self.guards = (self.address - len(GUARD), self.address + size)
            ctypes.memmove(self.address, self.home, size)
            for guard in self.guards:
                ctypes.memmove(guard, GUARD, len(GUARD))

    def restore(self):
        if self.block is not None:
            for guard in self.guards:
                assert ctypes.string_at(guard, len(GUARD)) == GUARD, "a guard was overwritten"
            ctypes.memmove(self.home, self.address, self.size)


class EmulatedGpu(Gpu):
    def __init__(self, architecture=90):
        self.architecture = architecture
        self.orders = random.Random(0)  # every launch has its own order of threads
        self.launched = []

    def load(self, variant):
        return variant, build_kernel(variant.kernel, variant.source(_variable))

    def launch(self, function, grid, threads, constants, tensors):
        variant, library = function
        sizes = [*map(ctypes.sizeof, constants), *[8] * len(tensors), 0]
        assert library.sizes()[: len(sizes)] == sizes, "the parameters don't match the kernel's"
        self.launched.append(variant)

        places = [(tensor.data_ptr(), _span(tensor)) for tensor in tensors]
        with _running:
            copies = {place: _Guarded(*place) for place in places}
            arguments = Arguments(constants, [copies[place].address for place in places])
            ends = [end for c in copies.values() for end in (c.address, c.address + c.size)]
            for name, value in variant.options:
                values = [value] if isinstance(value, int) else value
                (ctypes.c_int * MAX_RANK).in_dll(library, f"{name}_")[: len(values)] = values
            problem = _runtime()(
                library.entry,
                arguments.address,
                *grid,
                threads,
                (ctypes.c_uint64 * len(ends))(*ends),
                len(copies),
                self.orders.getrandbits(64),
            )
            assert not problem, f"{problem.decode()} of {variant}"
            for copy in copies.values():
                copy.restore()


class EmulatedBackend(CudaBackend):
    def __init__(self, gpu=None):
        self.gpu = gpu or EmulatedGpu()
        super().__init__(lambda device: self.gpu)

    def prepare(self, kernel, params, tensors):
        launch = super().prepare(kernel, params, tensors)
        inputs = 1 if kernel == "max_pool" else len(tensors) - 1

        def poison_and_launch(buffers):
            for tensor in buffers[inputs:]:  # NaN, wherever a kernel fails to write
                ctypes.memset(tensor.data_ptr(), 0xFF, _span(tensor))
            launch(buffers)

        return poison_and_launch
