"""Tries one launch through the extension on a GPU, before it is trusted there."""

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
    """As much of an operator as the extension needs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def plan(self, numbers: Tensor) -> tuple[Program, Launches | None]:
        n, size, program = len(numbers), numbers.itemsize, Program([numbers], [numbers])
        params = RemapParams(element_bytes=size, offset=n - 1, rank=1, axis=((n, n, 0, -1),))
        buffers = [*program.inputs, *program.outputs]
        return program, self.backend.plan(program, "remap", params, buffers)

    def works_from_python(self, numbers: Tensor) -> bool:
        """If not, the kernel is at fault, and no call will use it again."""
        program, launches = self.plan(numbers)
        if _is_reversed(program.run(numbers)):
            return True
        if launches and launches.gpu.verdicts:
            for variant in launches.variants:
                launches.gpu.verdicts.keep(Verdict(str(variant), FAILED, "it can't flip a row"))
        return False

    def record(self, args: tuple[Tensor], tracked: bool) -> Record | None:
        record = self.plan(*args)[0].record()
        return record and record | {"node": "", "kept": [], "rule": None}


def _is_reversed(numbers: Tensor) -> bool:
    return numbers.tolist() == list(reversed(range(len(numbers))))


def launch_once(module: ModuleType, backend: Backend, device: torch.device) -> None:
    """A build is tested where there may be no GPU, so each process tries one launch on its own."""
    reversal = _Reversal(backend)
    try:
        # Each dtype has a variant of its own, and the test needs only one that works.
        rows = (torch.arange(1000, device=device, dtype=t) for t in (torch.int64, torch.int32))
        numbers = next(filter(reversal.works_from_python, rows), None)
        result = None if numbers is None else module.run_kernels(reversal, (numbers,))
        right = result is not None and _is_reversed(result)
    except torch.OutOfMemoryError:  # which says nothing about the extension
        raise
    except RuntimeError as error:
        raise Unavailable(f"the native one failed its test on {device}: {error}") from error
    if numbers is None:
        raise Unavailable("the native one can't be tested, as the kernels of flip are wrong")
    if not right:
        raise Unavailable(f"the native one failed its test on {device}")
