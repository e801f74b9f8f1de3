"""What the planners work with: variants of a kernel, their arguments, and a GPU to run them on."""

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
from stn.backends._program import ALIGNMENT, Action, Program, Record

WARP = 32
THREADS = 256  # kThreads
MOST_VALUES = 8  # kMostValues
VECTOR_BYTES = ALIGNMENT
MOST_ROUNDS = 8

ITEMSIZE = {code: dtype.itemsize for dtype, code in DTYPES.items()}

Run = Callable[..., None]  # takes buffers, and adds steps on them to the program
Option = int | tuple[int, ...]  # one value, or one per axis


class Variant(NamedTuple):
    """One compilation of ``kernels/cuda/<kernel>.cu``. ``threads.h`` explains the prelude."""

    kernel: str
    types: tuple[tuple[str, str | int], ...]  # and the constants that templates take
    options: tuple[tuple[str, Option], ...]

    @property
    def symbol(self) -> str:
        """The function's name, which profilers show."""
        return f"stn_{self.kernel}"

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in (*self.types, *self.options))
        return f"{self.kernel}[{settings}]"

    def distance_to(self, other: Variant) -> float:
        """In how many settings they differ, counting each axis's apart."""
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
        """The text to compile. ``declare`` replaces the declaration of options as constants."""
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
    """The sizes at which the planners change course. Checks lower them, to get there cheaply."""

    # Threads that fill a large GPU. Asking the GPU would make sums differ by model.
    busy: int = 2**18
    blocks: int = 2**31 - 1  # along a grid's first dimension
    narrow: int = 2**31 - 2**16  # 32-bit indices serve below this, with room for spare threads
    terms: int = 2**23  # with no more in a sum, one word keeps 36 bits below the largest


class Gpu(ABC):
    architecture: int  # 90 for sm_90
    limits = Limits()
    verdicts: Verdicts | None = None  # without them, variants are used unchecked

    @abstractmethod
    def load(self, variant: Variant) -> Any:
        """The function to launch. Raises `Unavailable` if it can't be compiled or loaded."""

    @abstractmethod
    def launch(
        self,
        function: Any,
        grid: tuple[int, int],
        threads: int,
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        """Queue a kernel whose parameters are these ctypes values and then the tensors' data."""

    def record(
        self, function: Any, grid: tuple[int, int], threads: int, constants: Sequence[Any]
    ) -> Record | None:
        """That launch for ``GpuLaunch`` in ``kernels/calls/program.h``, if it needs no Python."""
        return None

    def is_capturing(self) -> bool:
        """Whether this thread's launches are going into a graph."""
        return False

    def waiting_allowed(self) -> contextlib.AbstractContextManager[object]:
        """For another thread to enter: it then works on this one's stream, and may wait for it."""
        return contextlib.nullcontext()


class Arguments:
    """CUDA's ``kernelParams``: while this object lives, `address` holds a pointer to each value."""

    __slots__ = ("_pointers", "_table", "address")

    def __init__(self, constants: Sequence[Any], pointers: Sequence[int]) -> None:
        self._pointers = array("Q", pointers)
        first = self._pointers.buffer_info()[0]
        self._table = array(
            "Q", [*map(ctypes.addressof, constants), *range(first, first + 8 * len(pointers), 8)]
        )
        self.address = self._table.buffer_info()[0]


class Target(NamedTuple):
    """What a planner must know besides an operator's parameters."""

    gpu: Gpu
    program: Program
    aligned: bool  # whether every tensor starts at a multiple of VECTOR_BYTES
    deterministic: bool
    variants: list[Variant]  # those planned so far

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
        """How many adjacent elements can move as one, given the sizes and strides round them."""
        count = max(min(VECTOR_BYTES // itemsize, most), 1) if self.aligned else 1
        while any(n % count for n in multiples):
            count //= 2
        return count

    def index_type(self, *reaches: int) -> str:
        """The narrowest ``I`` that holds these numbers."""
        return "i32" if max(reaches) < self.gpu.limits.narrow else "i64"

    def planes_per_thread(self, planes: int, elements: int, itemsize: int) -> int:
        """How many planes a thread should take, for about a vector's worth of bytes in flight."""
        if elements < 2 * self.busy:
            return 1
        return min(max(VECTOR_BYTES // itemsize, 2), MOST_VALUES, planes)

    def rounds(self, threads: int) -> int:
        """How many threads' work one should do, to share its setup and still fill the GPU twice."""
        return min(max(threads // (2 * self.busy), 1), MOST_ROUNDS)


class Divisor(ctypes.Structure):
    """Granlund and Montgomery's constants for dividing by a multiplication; see ``take_digit``."""

    _fields_ = (("value", ctypes.c_int64), ("magic", ctypes.c_uint32), ("shift", ctypes.c_uint32))

    def __init__(self, value: int) -> None:
        shift = (value - 1).bit_length()
        super().__init__(value, 2**32 * (2**shift - value) // value + 1, shift)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is n or more."""
    return 1 << (n - 1).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is n or less, and at least 1."""
    return 1 << max(n.bit_length() - 1, 0)
