"""An operator call described as data: the buffers to allocate and the steps to run on them.

Either Python or the C++ extension in ``kernels/calls`` can run such a program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # in bytes; torch's allocators guarantee at least this alignment

Record = dict[str, Any]


class Buffer(NamedTuple):
    """A placeholder for a tensor that a `Program` uses.

    The real tensor is passed in or allocated each time the program runs.
    """

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # whether the data's address is a multiple of ALIGNMENT


class Action(NamedTuple):
    # Runs one step of a `Program`, such as a kernel launch, in Python. Its arguments are the
    # tensors that the step uses.
    run: Callable[..., object]
    # The same step as a dict, which the C++ extension reads (`action_of` in
    # kernels/calls/program.h). It is None if only Python can run the step.
    record: Record | None = None


ZERO = Action(Tensor.zero_, {"kind": "zero"})
COPY = Action(Tensor.copy_, {"kind": "copy"})  # copies the second buffer into the first


class Program:
    """The allocations and kernel launches of one operator call.

    A program is cached and run many times, from any thread, so it must not store any tensor.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.device = inputs[0].device
        self.inputs = [
            Buffer(i, tuple(t.shape), t.stride(), t.dtype, t.data_ptr() % ALIGNMENT == 0)
            for i, t in enumerate(inputs)
        ]
        self._allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._steps: list[tuple[Action, tuple[int, ...]]] = []
        self.outputs = [self.new(t.shape, t.stride(), t.dtype) for t in outputs]

    def new(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Add a buffer that is allocated, but not initialized, each time the program runs."""
        self._allocations.append((tuple(shape), tuple(strides), dtype))
        return Buffer(len(self.inputs) + len(self._allocations) - 1, *self._allocations[-1], True)

    def zeros(self, length: int, dtype: torch.dtype) -> Buffer:
        buffer = self.new((length,), (1,), dtype)
        self.add(ZERO, buffer)
        return buffer

    def add(self, action: Action, *buffers: Buffer) -> None:
        self._steps.append((action, tuple(buffer.number for buffer in buffers)))

    def run(self, *args: Any, out: Tensor | None = None) -> Any:
        """Run the steps and return the output tensor, or a tuple if there are several outputs.

        `args` starts with the input tensors. Any further arguments are ignored. If `out` is given,
        it is used as the first output, whose layout it must have.
        """
        tensors, first, allocations = list(args[: len(self.inputs)]), args[0], self._allocations
        if out is not None:
            tensors, allocations = [*tensors, out], allocations[1:]
        for shape, strides, dtype in allocations:
            if dtype is first.dtype:  # omitting `dtype=` saves a third of a microsecond
                tensors.append(first.new_empty_strided(shape, strides))
            else:
                tensors.append(first.new_empty_strided(shape, strides, dtype=dtype))
        for action, numbers in self._steps:
            action.run(*[tensors[number] for number in numbers])
        if len(self.outputs) == 1:
            return tensors[len(self.inputs)]
        return tuple(tensors[output.number] for output in self.outputs)

    def record(self) -> Record | None:
        """Return the program as a dict for the C++ extension, or None if a step needs Python."""
        steps = [(action.record, numbers) for action, numbers in self._steps]
        if any(record is None for record, _ in steps):
            return None
        return {"outputs": len(self.outputs), "made": self._allocations, "steps": steps}
