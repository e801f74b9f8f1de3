"""Decides whether a kernel's results are its twin's, up to rounding.

Rounding can change a result by any amount: at a tie between two pixels, or near a horizon. So where
the two differ, the twin is run again on inputs moved by a few roundings, and each value may be
off by about as much as that moves it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from stn.backends._specs import FLOATS, accumulator

Twin = Callable[..., Sequence[Tensor]]

_NUDGE = 16  # in roundings, as is the next
_TOLERANCE = 512
_NUDGED_PAIRS = 3


def disagreement(results: Sequence[Tensor], twin: Twin, inputs: Sequence[Tensor]) -> str:
    """How the results differ from `twin(*inputs)`, or "" if they don't.

    All is on the CPU, and the inputs are about 1 in size.
    """
    inputs = [tensor.to(accumulator(tensor.dtype)) for tensor in inputs]

    def evaluate(tensors: Sequence[Tensor]) -> Tensor:
        pairs = zip(twin(*tensors), results, strict=True)
        return torch.cat([_numbers(theirs.to(ours.dtype)) for theirs, ours in pairs])

    expected = evaluate(inputs)
    parts = expected.split([len(_numbers(result)) for result in results])
    allowed = torch.cat([_tolerance(p, r.dtype) for p, r in zip(parts, results, strict=True)])
    errors = _distance(torch.cat([_numbers(result) for result in results]), expected)
    wrong = errors > allowed
    nudged = _nudged(inputs)
    while wrong.any() and (tensors := next(nudged, None)):
        wrong &= errors > allowed + 2 * _distance(evaluate(tensors), expected)
    if not wrong.any():
        return ""
    return (
        f"{int(wrong.sum()):,} of {len(wrong):,} values are off, by up to {errors[wrong].max():.2g}"
    )


def _numbers(tensor: Tensor) -> Tensor:
    """Flat, in float64. What the kernels only copy or pick is compared byte by byte."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return (flat if tensor.dtype in FLOATS else flat.view(torch.uint8)).double()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """A NaN or an infinity, as a `fill` may give, is at 0 from its like and far from all else."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _tolerance(expected: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in FLOATS:
        return torch.zeros_like(expected)
    sizes, stored = expected.abs().nan_to_num(0, 0), torch.finfo(dtype)
    precision = _TOLERANCE * torch.finfo(accumulator(dtype)).eps
    # A sum that cancels keeps its terms' errors. Those are about as large as the usual result,
    # unless nearly all cancel.
    median = float(sizes.median())
    computing = precision * (sizes + (max(median, 0.01) if median > precision else 1))
    return computing + stored.eps * (sizes + stored.smallest_normal)


def _nudged(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """In pairs that move opposite ways, so that one of the two crosses each tie."""
    generator = torch.Generator().manual_seed(0)

    def step(tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        return noise * (tensor.abs() + 1) * (_NUDGE * torch.finfo(tensor.dtype).eps)

    for _ in range(_NUDGED_PAIRS):
        steps = {i: step(tensor) for i, tensor in enumerate(inputs) if tensor.dtype in FLOATS}
        for sign in (1, -1):
            yield [t + sign * steps[i] if i in steps else t for i, t in enumerate(inputs)]
