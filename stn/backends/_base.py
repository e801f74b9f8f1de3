"""What a native backend offers to the operators."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from stn.backends._program import Buffer, Program

_INPUTS = {"max_pool": 1, "sample_grads": 3, "formula_grad": 3, "mip_blend_grads": 5}


class Unavailable(RuntimeError):
    """A backend, or the native call path, can't be had. The message says why."""


def count_inputs(kernel: str, buffers: Sequence[object]) -> int:
    """How many of a kernel's buffers it reads. It writes the rest."""
    return _INPUTS.get(kernel, len(buffers) - 1)


def address_of(function: object) -> int:
    """Where one of ctypes' functions lies."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Backend(ABC):
    """Runs the kernels that ``kernels/cpu/kernels.h`` lists."""

    name: str

    def has(self, kernel: str) -> bool:
        """Whether it has that kernel. If not, the operator's twin runs."""
        return True

    @abstractmethod
    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> Any:
        """Add the steps that run ``kernel`` to the program.

        The CUDA backend returns the `Launches` that the steps make, and the CPU backend None.

        The buffers are the kernel's in order, inputs first; ``max_pool`` may come without its
        indices. None is empty.

        Raises:
            Unavailable: if the kernel can't be compiled or loaded.
        """
