"""Helpers for sizes that may be symbolic during export, or tensors during tracing.

An exported graph doesn't check such sizes when it runs, so Python code must not branch on their
values.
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
    """Return whether two sizes are equal and constant, so that a shortcut is safe to take.

    Symbolic or traced sizes give False, because they might differ when the graph runs.
    """
    return are_constant(*first, *second) and tuple(first) == tuple(second)


def largest(*values: Any) -> Any:
    if are_constant(*values):
        return max(values)
    if any(isinstance(value, torch.Tensor) for value in values):
        return functools.reduce(torch.max, map(torch.as_tensor, values))
    return functools.reduce(torch.sym_max, values)
