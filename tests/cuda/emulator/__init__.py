"""Emulates the CUDA kernels on CPU tensors, using the real planning and launch code."""

import ctypes
import random
import struct
import threading
import zlib

from stn.backends._base import Backend, count_inputs
from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._launch import Arguments, Gpu, Limits
from stn.backends._cuda._verdicts import PASSED, Verdicts
from stn.backends._params import MAX_RANK
from stn.backends._program import Action
from tests.cuda.emulator import build
from tests.cuda.emulator.native import NativeDriver, c_function
from tests.cuda.machine_code import lost_negations
from tests.support.remote import _span, bytes_spanned

GUARD = b"\xa5" * 256
# Tensors above this size get no guard bytes, because tests of 64-bit indices pass huge tensors that
# are mostly untouched. Accesses to them are still checked.
MOST_GUARDED_BYTES = 2**27

_running = threading.Lock()  # the runtime's state is global


class _Guarded:
    """A copy of a memory range with guard bytes on both sides, and the same alignment modulo 16."""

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
    """A GPU emulated on the CPU. To make huge launches fast, it can run only the `last_blocks`."""

    def __init__(self, architecture=90, *, seed=0, last_blocks=2**63, **limits):
        self.architecture, self.limits = architecture, Limits(**limits)
        self.orders = random.Random(seed)  # gives each launch a different order of threads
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
        """Run a kernel. `ends` lists the start and end of each memory range that it may access."""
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
    """Sends each call to one of several emulated GPUs, chosen from the call's parameters.

    By default, two of the GPUs are so small that test inputs take the code paths for large inputs.
    """

    name = "cuda"
    has = CudaBackend.has

    def __init__(self, *gpus, kind=EmulatedGpu):
        self.gpus = gpus or (kind(), kind(75, busy=512), kind(busy=16, blocks=7))

    def plan(self, program, kernel, params, buffers):
        for buffer in buffers[count_inputs(kernel, buffers) :]:
            size = bytes_spanned(buffer.shape, buffer.strides, buffer.dtype)
            if size <= MOST_GUARDED_BYTES:
                program.add(_poison(size), buffer)
        gpu = self.gpus[zlib.crc32(bytes(params)) % len(self.gpus)]
        return CudaBackend(lambda device: gpu).plan(program, kernel, params, buffers)


def _poison(size):
    """Return an action that fills a buffer with NaN, to reveal elements that no kernel writes."""
    record = {"kind": "host", "name": "poison", "entry": _POISON, "params": struct.pack("q", size)}
    return Action(lambda tensor: ctypes.memset(tensor.data_ptr(), 0xFF, size), record)


def _fill(size, buffers):
    ctypes.memset(buffers[0], 0xFF, size[0])


_POISON = c_function(_fill, ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_void_p))


class NativelyLaunched(EmulatedGpu, NativeDriver):
    """An emulated GPU that also accepts launches from the C++ extension, without bounds checks."""

    def __init__(self, *arguments, **options):
        EmulatedGpu.__init__(self, *arguments, **options)
        NativeDriver.__init__(self)
        self.functions = {}

    def record(self, function, grid, threads, constants):
        self.functions[id(function)] = function
        return self.entry_points | {
            "kind": "gpu",
            "device": 0,
            "context": 100,
            "function": id(function),
            "grid": grid,
            "threads": threads,
            "constants": [bytes(constant) for constant in constants],
        }

    def cuLaunchKernel(self, function, x, y, z, threads, *rest):
        with _running:
            self.run(self.functions[function], (x, y), threads, rest[-2], [0, 2**63])


class _AlsoCompiled(EmulatedGpu):
    """An emulated GPU that also compiles a sample of the kernel variants with NVRTC.

    NVRTC treats options as constants, so for NVRTC each variant is a different program.
    """

    def load(self, variant):
        from stn.backends._cuda import _compiler

        if zlib.crc32(repr(variant).encode()) % 8 == 0:
            flags = (*_compiler.FLAGS, f"--gpu-architecture=sm_{self.architecture}")
            image, log = _compiler.compile_source(variant.source(), flags)
            assert not log and not lost_negations(image), variant
        return super().load(variant)


class _Forgetful(Verdicts):
    """Remembers only the latest passed check, so that nearly every new call is checked again."""

    def keep(self, verdict):
        assert verdict.outcome == PASSED, verdict
        self._known = {verdict.variant: verdict}

    def of(self, variant):
        return self._known.get(variant)


class _AlwaysChecked(EmulatedGpu):
    """An emulated GPU that checks its correct kernels on first use, to detect false alarms."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.verdicts = _Forgetful("the emulator", "")


# The backend names that pytest's --backends option accepts.
EMULATORS = {
    "emulator": EmulatedBackend,
    "emulator-native": lambda: EmulatedBackend(kind=NativelyLaunched),
    "emulator-checked": lambda: EmulatedBackend(kind=_AlwaysChecked),
    "emulator-thorough": lambda: EmulatedBackend(
        _AlsoCompiled(narrow=0), _AlsoCompiled(75, busy=16, narrow=0), _AlsoCompiled(100, busy=64)
    ),
}
