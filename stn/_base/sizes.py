"""Helpers for tensor sizes that may not be plain integers.

During export, a size may be symbolic. During tracing, a size may itself be a tensor. An exported
graph doesn't check such sizes when it runs, so Python code must not branch on their values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch


def are_constant(*values: object) -> bool:
    return all(type(value) in (int, float) for value in values)


def is_traced(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch.jit.is_tracing() and value.dim() == 0


def surely_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two sizes are equal and consist only of plain Python numbers.

    If the result is True, the caller can safely skip a step such as resizing. Symbolic or traced
    sizes give False, because they might differ when the graph runs.
    """
    return are_constant(*first, *second) and tuple(first) == tuple(second)


def largest(*values: Any) -> Any:
    if are_constant(*values):
        return max(values)
    if any(isinstance(value, torch.Tensor) for value in values):
        return functools.reduce(torch.max, map(torch.as_tensor, values))
    return functools.reduce(torch.sym_max, values)
