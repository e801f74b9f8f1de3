"""The interface between the operators and a backend of compiled kernels."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from stn.backends._program import Buffer, Program

_INPUTS = {"max_pool": 1, "sample_grads": 3, "formula_grad": 3, "mip_blend_grads": 5}


class Unavailable(RuntimeError):
    """A backend or the C++ extension cannot be used. The message gives the reason."""


def count_inputs(kernel: str, buffers: Sequence[object]) -> int:
    """Return the number of input buffers of a kernel. The remaining buffers are its outputs."""
    return _INPUTS.get(kernel, len(buffers) - 1)


def address_of(function: object) -> int:
    """Return the memory address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Backend(ABC):
    """A backend that runs the kernels listed in ``kernels/cpu/kernels.h``."""

    name: str

    def has(self, kernel: str) -> bool:
        """Return whether this backend implements the kernel.

        If it does not, the operator runs its reference implementation.
        """
        return True

    @abstractmethod
    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> Any:
        """Add the steps that run ``kernel`` to `program`, the list of steps of one operator call.

        Args:
            program: The program to extend.
            kernel: The kernel's name.
            params: The kernel's parameter struct.
            buffers: The kernel's buffers in order, inputs first. Every buffer has at least one
                element. The ``max_pool`` kernel may be called without its output buffer for the
                indices.

        Returns:
            For the CUDA backend, a `Launches` object that says which GPU and which compiled kernels
            the new steps use. For the CPU backend, None.

        Raises:
            Unavailable: If the kernel cannot be compiled or loaded.
        """
