"""Comparison of a kernel's results with the reference implementation's, allowing for rounding.

A rounding error can change a result by any amount, for example at a tie between two nearest pixels,
or where the denominator of a projective matrix is near zero. So if the results differ, the
reference is run again on inputs that are perturbed by a few rounding errors. The tolerance for each
value is then increased by twice the change that the perturbation causes in that value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from stn.backends._specs import FLOATS, accumulator

Reference = Callable[..., Sequence[Tensor]]

# The relative size of the noise that `_perturbed` adds to the inputs, and the relative error that
# is allowed in a result. Both are in multiples of the dtype's machine epsilon.
_PERTURBATION = 16
_TOLERANCE = 512
_PERTURBED_PAIRS = 3


def disagreement(results: Sequence[Tensor], reference: Reference, inputs: Sequence[Tensor]) -> str:
    """Describe how the results differ from `reference(*inputs)`, or return "" if they agree.

    All tensors must be on the CPU, and the input values must have a magnitude of about 1.
    """
    inputs = [tensor.to(accumulator(tensor.dtype)) for tensor in inputs]

    def evaluate(tensors: Sequence[Tensor]) -> Tensor:
        pairs = zip(reference(*tensors), results, strict=True)
        return torch.cat([_numbers(theirs.to(ours.dtype)) for theirs, ours in pairs])

    expected = evaluate(inputs)
    parts = expected.split([len(_numbers(result)) for result in results])
    allowed = torch.cat([_tolerance(p, r.dtype) for p, r in zip(parts, results, strict=True)])
    errors = _distance(torch.cat([_numbers(result) for result in results]), expected)
    wrong = errors > allowed
    perturbed = _perturbed(inputs)
    while wrong.any() and (tensors := next(perturbed, None)):
        wrong &= errors > allowed + 2 * _distance(evaluate(tensors), expected)
    if not wrong.any():
        return ""
    return (
        f"{int(wrong.sum()):,} of {len(wrong):,} values are off, by up to {errors[wrong].max():.2g}"
    )


def _numbers(tensor: Tensor) -> Tensor:
    """Flatten a tensor to float64 values for comparison.

    If the dtype is integer, bool or complex, each byte of the tensor becomes one value. The kernels
    only copy or select elements of these dtypes, so their bytes must match exactly.
    """
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return (flat if tensor.dtype in FLOATS else flat.view(torch.uint8)).double()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Return the absolute difference of each pair of elements, allowing for NaN and infinity.

    Two NaNs or two equal infinities have a distance of 0. Any other pair with a non-finite value
    has an infinite distance. Correct results can hold such values, for example from `fill=nan`.
    """
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _tolerance(expected: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in FLOATS:
        return torch.zeros_like(expected)
    sizes, stored = expected.abs().nan_to_num(0, 0), torch.finfo(dtype)
    precision = _TOLERANCE * torch.finfo(accumulator(dtype)).eps
    # If the terms of a sum cancel, the sum is small but still has the rounding errors of its terms.
    # So the tolerance of each value also includes the typical size of a term. That size is
    # estimated by the median of the results. If the median is almost 0, a size of 1 is used
    # instead.
    median = float(sizes.median())
    computing = precision * (sizes + (max(median, 0.01) if median > precision else 1))
    return computing + stored.eps * (sizes + stored.smallest_normal)


def _perturbed(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies of the inputs with noise of a few rounding errors added.

    The copies come in pairs with opposite noise. A value that lies exactly on a rounding boundary
    is thus moved to both sides of the boundary.
    """
    generator = torch.Generator().manual_seed(0)

    def step(tensor: Tensor) -> Tensor:
        noise = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        return noise * (tensor.abs() + 1) * (_PERTURBATION * torch.finfo(tensor.dtype).eps)

    for _ in range(_PERTURBED_PAIRS):
        steps = {i: step(tensor) for i, tensor in enumerate(inputs) if tensor.dtype in FLOATS}
        for sign in (1, -1):
            yield [t + sign * steps[i] if i in steps else t for i, t in enumerate(inputs)]
