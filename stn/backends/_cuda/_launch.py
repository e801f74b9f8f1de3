"""The types that describe a CUDA launch: the kernel to compile, its arguments, and the GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stn.backends._cuda._verdicts import Verdicts
from stn.backends._params import DTYPES
from stn.backends._program import ALIGNMENT, Action, Buffer, Program, Record

WARP = 32
THREADS = 256  # the maximum number of threads per block; must equal kThreads in threads.h
MOST_VALUES = 8  # the most values a thread handles at once; must equal kMostValues in elements.h
VECTOR_BYTES = ALIGNMENT
MOST_ROUNDS = 8

ITEMSIZE = {code: dtype.itemsize for dtype, code in DTYPES.items()}

# An operation whose kernels have been chosen. Calling it with buffers appends its kernel launches
# to a `Program`, which is the list of steps that an operator call will run.
Run = Callable[..., None]
Option = int | tuple[int, ...]  # a compile-time option has one value, or one value per axis


class Variant(NamedTuple):
    """The kernel ``kernels/cuda/<kernel>.cu``, compiled with particular types and options.

    ``kernels/cuda/threads.h`` explains how the types and options are declared.
    """

    kernel: str
    # Pairs of a name and a value. A string value declares a C++ type alias with that name. An
    # integer value declares a C++ constant.
    types: tuple[tuple[str, str | int], ...]
    options: tuple[tuple[str, Option], ...]

    @property
    def symbol(self) -> str:
        """The kernel function's name, as profilers show it."""
        return f"stn_{self.kernel}"

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in (*self.types, *self.options))
        return f"{self.kernel}[{settings}]"

    def distance_to(self, other: Variant) -> float:
        """Return how much two variants differ, or infinity if they are different kernels.

        The distance grows with each type or option that differs. If an option has one value per
        axis, each value counts separately.
        """
        if other.kernel != self.kernel:
            return math.inf
        ours, theirs = (
            {
                (name, *entry)
                for name, value in (*variant.types, *variant.options)
                for entry in enumerate(value if isinstance(value, tuple) else (value,))
            }
            for variant in (self, other)
        )
        return len(ours ^ theirs)

    def source(self, declare: Callable[[str, Option], str] | None = None) -> str:
        """Return the source code to compile.

        By default, each compile-time option is declared as a C++ constant. If `declare` is given,
        `declare(name, value)` returns the declaration to use instead.
        """
        prelude = [
            f"using {name} = {value};" if isinstance(value, str) else _constant(name, value)
            for name, value in self.types
        ]
        prelude += [(declare or _constant)(name, value) for name, value in self.options]
        lines = ['#include "common/portable.h"', "namespace stn {", *prelude, "}"]
        return "\n".join([*lines, f'#include "cuda/{self.kernel}.cu"', ""])


def _constant(name: str, value: Option) -> str:
    if isinstance(value, int):
        return f"constexpr int {name} = {value:d};"
    choices = "".join(f"a == {a} ? {entry:d} : " for a, entry in enumerate(value))
    return f"STN_INLINE int {name}(int a) {{ return {choices}0; }}"


class Limits(NamedTuple):
    """The size thresholds that are used to choose a kernel and its launch configuration.

    The kernels' correctness checks lower these limits, so that small test inputs reach the code
    that normally handles large inputs.
    """

    # The number of threads that keeps a large GPU busy. It is a constant, and is not read from the
    # actual GPU. Otherwise the order in which terms are added, and so the rounding error, would
    # depend on the GPU model.
    busy: int = 2**18
    blocks: int = 2**31 - 1  # the maximum number of blocks along the launch grid's first dimension
    # Sizes below this limit use 32-bit indices. The limit is a little under 2**31, because the last
    # block of a launch may have threads whose indices lie past the end.
    narrow: int = 2**31 - 2**16
    # If a fixed-point sum of gradients has at most this many terms, it is stored in a single 64-bit
    # integer. The sum then keeps 36 bits of precision relative to the largest gradient.
    terms: int = 2**23


class Gpu(ABC):
    architecture: int  # the compute capability, such as 90 for sm_90
    limits = Limits()
    # The results of checking kernels against the reference implementation on this GPU. If this is
    # None, kernels are used without that check.
    verdicts: Verdicts | None = None

    @abstractmethod
    def load(self, variant: Variant) -> Any:
        """Return the function to launch, or raise `Unavailable` if compiling or loading fails."""

    @abstractmethod
    def launch(
        self,
        function: Any,
        grid: tuple[int, int],
        threads: int,
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        """Queue a kernel launch. Its arguments are `constants`, then the tensors' data pointers."""

    def record(
        self, function: Any, grid: tuple[int, int], threads: int, constants: Sequence[Any]
    ) -> Record | None:
        """Describe a launch for ``GpuLaunch`` in ``kernels/calls/program.h``.

        The C++ extension can then repeat the launch without Python. Return None if this GPU doesn't
        support that.
        """
        return None

    def is_capturing(self) -> bool:
        """Return whether this thread's launches are being captured in a CUDA graph."""
        return False

    def waiting_allowed(self) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that lets a worker thread use the caller's CUDA stream.

        The worker thread enters the context. It can then launch kernels on that stream and wait for
        them.
        """
        return contextlib.nullcontext()


class Arguments:
    """CUDA's ``kernelParams``, which is an array of pointers to a kernel's arguments.

    `address` points to the array, and is valid only while this object exists.
    """

    __slots__ = ("_pointers", "_table", "address")

    def __init__(self, constants: Sequence[Any], pointers: Sequence[int]) -> None:
        self._pointers = array("Q", pointers)
        first = self._pointers.buffer_info()[0]
        self._table = array(
            "Q", [*map(ctypes.addressof, constants), *range(first, first + 8 * len(pointers), 8)]
        )
        self.address = self._table.buffer_info()[0]


class Target(NamedTuple):
    """The GPU and settings for which the kernels of one operator call are chosen.

    The chosen launches are added to `program`, which is the list of steps that the call will run.
    """

    gpu: Gpu
    program: Program
    aligned: bool  # whether every tensor's data address is a multiple of VECTOR_BYTES
    deterministic: bool
    variants: list[Variant]  # the kernels chosen so far, each with its compile-time options
    # The optional `index` argument of a sampling operator. Output image i is sampled from the input
    # image `image_index[i]`.
    image_index: Buffer | None = None

    @property
    def busy(self) -> int:
        return self.gpu.limits.busy

    def kernel(
        self,
        name: str,
        types: dict[str, Any],
        options: dict[str, Any],
        blocks: int,
        threads: int,
        *constants: Any,
    ) -> Run:
        self.variants.append(Variant(name, tuple(types.items()), tuple(options.items())))
        function = self.gpu.load(self.variants[-1])
        rows = ceil_div(blocks, self.gpu.limits.blocks)
        gpu, call = self.gpu, (function, (ceil_div(blocks, rows), rows), threads, constants)
        action = Action(lambda *tensors: gpu.launch(*call, tensors), gpu.record(*call))
        return functools.partial(self.program.add, action)

    def vector(self, itemsize: int, *multiples: int, most: int = MOST_VALUES) -> int:
        """Return how many adjacent elements one vector access can move.

        The result does not exceed `most`. Every number in `multiples` (tensor sizes and strides) is
        divisible by the result.
        """
        count = max(min(VECTOR_BYTES // itemsize, most), 1) if self.aligned else 1
        while any(n % count for n in multiples):
            count //= 2
        return count

    def index_type(self, *reaches: int) -> str:
        """Return the narrowest index type, "i32" or "i64", that can hold all of `reaches`."""
        return "i32" if max(reaches) < self.gpu.limits.narrow else "i64"

    def planes_per_thread(self, planes: int, elements: int, itemsize: int) -> int:
        """Return how many planes (image channels) each thread should process.

        The aim is to load about 16 bytes per thread. `elements` is the total number of elements in
        all planes. If there are fewer than `2 * self.busy` elements, the result is 1, so that there
        are as many threads as possible to keep the GPU busy.
        """
        if elements < 2 * self.busy:
            return 1
        return min(max(VECTOR_BYTES // itemsize, 2), MOST_VALUES, planes)

    def rounds(self, threads: int) -> int:
        """Return how many pieces of work each thread should process, one after another.

        `threads` is the number of threads needed if each processes one piece. Giving a thread more
        pieces saves setup work, but reduces the number of threads. That number is not reduced below
        `2 * self.busy`, which is twice the number that keeps the GPU busy.
        """
        return min(max(threads // (2 * self.busy), 1), MOST_ROUNDS)


class Divisor(ctypes.Structure):
    """A divisor, with constants that let a kernel replace the division with a multiplication.

    The method is Granlund and Montgomery's. ``take_digit`` in ``kernels/cuda/threads.h`` uses it.
    """

    _fields_ = (("value", ctypes.c_int64), ("magic", ctypes.c_uint32), ("shift", ctypes.c_uint32))

    def __init__(self, value: int) -> None:
        shift = (value - 1).bit_length()
        super().__init__(value, 2**32 * (2**shift - value) // value + 1, shift)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def floor_power_of_two(n: int) -> int:
    """Return the largest power of two that is at most n, or 1 if n is 0."""
    return 1 << max(n.bit_length() - 1, 0)
