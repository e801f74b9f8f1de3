"""A test that launches one GPU kernel through the C++ extension.

The extension is used for a GPU only after this test has passed.
"""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from stn.backends._base import Backend, Unavailable
from stn.backends._cuda._backend import Launches
from stn.backends._cuda._verdicts import FAILED, Verdict
from stn.backends._params import RemapParams
from stn.backends._program import Program, Record


class _Reversal:
    """A minimal operator that reverses a 1D tensor, with only the methods that the test needs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def plan(self, numbers: Tensor) -> tuple[Program, Launches | None]:
        n, size, program = len(numbers), numbers.itemsize, Program([numbers], [numbers])
        params = RemapParams(element_bytes=size, offset=n - 1, rank=1, axis=((n, n, 0, -1),))
        buffers = [*program.inputs, *program.outputs]
        return program, self.backend.plan(program, "remap", params, buffers)

    def works_from_python(self, numbers: Tensor) -> bool:
        """Return whether the kernel is correct when Python launches it, without the extension.

        If the result is wrong, record the kernel as failed, so that no later call uses that kernel.
        """
        program, launches = self.plan(numbers)
        if _is_reversed(program.run(numbers)):
            return True
        if launches and launches.gpu.verdicts:
            for variant in launches.variants:
                launches.gpu.verdicts.keep(
                    Verdict(str(variant), FAILED, "it can't flip a 1D tensor correctly")
                )
        return False

    def record(self, args: tuple[Tensor], tracked: bool) -> Record | None:
        record = self.plan(*args)[0].record()
        return record and record | {"node": "", "kept": [], "rule": None}


def _is_reversed(numbers: Tensor) -> bool:
    return numbers.tolist() == list(reversed(range(len(numbers))))


def launch_once(module: ModuleType, backend: Backend, device: torch.device) -> None:
    """Launch one kernel through the extension, and raise Unavailable if the result is wrong.

    The extension already passed a self-test when it was built, but that test uses no GPU. So each
    process also runs this function.
    """
    reversal = _Reversal(backend)
    try:
        # Use the first dtype for which the kernel is correct when Python launches it. The kernel is
        # compiled separately for each dtype, so it may be wrong for one dtype but not the other.
        rows = (torch.arange(1000, device=device, dtype=t) for t in (torch.int64, torch.int32))
        numbers = next(filter(reversal.works_from_python, rows), None)
        result = None if numbers is None else module.run_kernels(reversal, (numbers,))
        is_correct = result is not None and _is_reversed(result)
    except torch.OutOfMemoryError:  # a full GPU does not mean that the extension is faulty
        raise
    except RuntimeError as error:
        raise Unavailable(f"the C++ extension failed its test on {device}: {error}") from error
    if numbers is None:
        raise Unavailable(
            "the C++ extension cannot be tested, because the flip kernel that the test launches "
            "gives wrong results"
        )
    if not is_correct:
        raise Unavailable(f"the C++ extension failed its test on {device}")
