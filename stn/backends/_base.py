"""What a native backend offers to the operators."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

Launch = Callable[[Sequence[Tensor]], None]


class Unavailable(RuntimeError):
    """A backend can't be had. The message says why."""


def count_inputs(kernel: str, buffers: Sequence[Tensor]) -> int:
    """How many of a kernel's buffers it reads. It writes the rest."""
    return {"max_pool": 1, "sample_grads": 3}.get(kernel, len(buffers) - 1)


class Backend(ABC):
    """Runs the kernels that ``kernels/cpu/kernels.h`` lists."""

    name: str

    @abstractmethod
    def prepare(self, kernel: str, params: ctypes.Structure, tensors: Sequence[Tensor]) -> Launch:
        """Return a function that runs ``kernel`` on tensors laid out like these.

        The tensors are the kernel's buffers in order, inputs first; ``max_pool`` may come without
        its indices. None is empty. The function is cached and called many times, from any thread,
        so it must not keep them.

        Raises:
            Unavailable: if the kernel can't be compiled or loaded. The function may raise it too.
        """
