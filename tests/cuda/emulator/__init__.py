"""Runs the CUDA kernels on the host, on CPU tensors, behind the real planners and launch code."""

import ctypes
import random
import threading
import zlib

from stn.backends._base import Backend, count_inputs
from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._launch import Arguments, Gpu, Limits
from stn.backends._params import MAX_RANK
from tests.cuda.emulator import build
from tests.support.remote import _span

GUARD = b"\xa5" * 256
# Tests of 64-bit indices pass huge, mostly untouched tensors. Their accesses are still checked.
MOST_GUARDED_BYTES = 2**27

_running = threading.Lock()  # the runtime's state is global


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
    """`last_blocks` runs only so many of a launch, which is how huge ones become affordable."""

    def __init__(self, architecture=90, *, seed=0, last_blocks=2**63, **limits):
        self.architecture, self.limits = architecture, Limits(**limits)
        self.orders = random.Random(seed)  # every launch has its own order of threads
        self.last_blocks = last_blocks
        self.launched = []

    def load(self, variant):
        return variant, build.build_kernel(variant.symbol, variant.source(build.as_variable))

    def launch(self, function, grid, threads, constants, tensors):
        sizes = [*map(ctypes.sizeof, constants), *[8] * len(tensors), 0]
        assert function[1].sizes()[: len(sizes)] == sizes, "the parameters don't match the kernel's"
        places = [(tensor.data_ptr(), _span(tensor)) for tensor in tensors]
        with _running:
            copies = {place: _Guarded(*place) for place in places}
            arguments = Arguments(constants, [copies[place].address for place in places])
            ends = [end for c in copies.values() for end in (c.address, c.address + c.size)]
            self.run(function, grid, threads, arguments.address, ends)
            for copy in copies.values():
                copy.restore()

    def run(self, function, grid, threads, kernel_params, ends):
        """`ends` holds the first and the end address of all memory that the kernel may touch."""
        variant, library = function
        self.launched.append(variant)
        for name, value in variant.options:
            values = [value] if isinstance(value, int) else value
            (ctypes.c_int * MAX_RANK).in_dll(library, f"{name}_")[: len(values)] = values
        ranges = (ctypes.c_uint64 * len(ends))(*ends), len(ends) // 2
        order = self.orders.getrandbits(64), self.last_blocks
        problem = build.runtime()(library.entry, kernel_params, *grid, threads, *ranges, *order)
        assert not problem, f"{problem.decode()} of {variant}"


class EmulatedBackend(Backend):
    """Gives each call to one of the GPUs, by its parameters.

    By default two of them are so small that test inputs take the paths meant for large ones.
    """

    name = "cuda"

    def __init__(self, *gpus):
        self.gpus = gpus or (
            EmulatedGpu(),
            EmulatedGpu(75, busy=512),
            EmulatedGpu(busy=16, blocks=7),
        )

    def prepare(self, kernel, params, tensors):
        gpu = self.gpus[zlib.crc32(bytes(params)) % len(self.gpus)]
        launch = CudaBackend(lambda device: gpu).prepare(kernel, params, tensors)
        inputs = count_inputs(kernel, tensors)

        def poison_and_launch(buffers):
            for tensor in buffers[inputs:]:  # NaN, wherever a kernel fails to write
                if _span(tensor) <= MOST_GUARDED_BYTES:
                    ctypes.memset(tensor.data_ptr(), 0xFF, _span(tensor))
            launch(buffers)

        return poison_and_launch


class _AlsoCompiled(EmulatedGpu):
    """NVRTC sees options as constants, so each variant is another program. It gets a sample."""

    def load(self, variant):
        from stn.backends._cuda import _compiler

        if zlib.crc32(repr(variant).encode()) % 8 == 0:
            flags = (*_compiler.FLAGS, f"--gpu-architecture=sm_{self.architecture}")
            assert not _compiler.compile_source(variant.source(), flags).log
        return super().load(variant)


# The names that pytest's --backends takes.
EMULATORS = {
    "emulator": EmulatedBackend,
    "emulator-thorough": lambda: EmulatedBackend(
        _AlsoCompiled(narrow=0), _AlsoCompiled(75, busy=16, narrow=0), _AlsoCompiled(100, busy=64)
    ),
}
