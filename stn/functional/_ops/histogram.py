"""The operators for the differentiable joint histogram that `mutual_information` uses.

The values of the inputs `a` and `b` are clamped to [0, 1].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, final

from torch import Tensor

from stn.backends._params import DTYPES, HistogramParams
from stn.backends.reference import histogram
from stn.functional._arguments import refuse, require_dtype, require_shape
from stn.functional._ops import derivatives
from stn.functional._ops.filters import WIDE_FLOATS
from stn.functional._ops.layout import contiguous_copies
from stn.functional._ops.operator import Copies, Gradients, Operator

MAX_BINS = 1024


def _check(a: Tensor, b: Tensor, weights: Tensor, bins: int) -> None:
    if a.dim() != 2:
        refuse("a", "have shape (samples, points)", tuple(a.shape))
    require_dtype("a", a, WIDE_FLOATS)
    for name, tensor in (("b", b), ("weights", weights)):
        require_dtype(name, tensor, (a.dtype,))
        require_shape(name, tensor, a.shape)
    if not 4 <= bins <= MAX_BINS:
        refuse("bins", f"be from 4 to {MAX_BINS}", bins)


def _describe(a: Tensor, b: Tensor, weights: Tensor, bins: int) -> HistogramParams:
    return HistogramParams(
        dtype=DTYPES[a.dtype],
        batch=a.shape[0],
        points=a.shape[1],
        bins=bins,
        stride=(a.stride(), b.stride(), weights.stride()),
    )


@final
class JointHistogram(Operator):
    name = kernel = "joint_histogram"
    schema = "(Tensor a, Tensor b, Tensor weights, int bins) -> Tensor"
    tensors = ("input", "target", "mask")

    def check(self, *args: Any) -> None:
        _check(*args)

    def allocate(self, a: Tensor, b: Tensor, weights: Tensor, bins: int) -> Tensor:
        return a.new_empty((a.shape[0], bins, bins))

    def describe(self, output: Tensor, *args: Any) -> HistogramParams:
        return _describe(*args)

    def reference(self, *args: Any) -> Tensor:
        return histogram.joint_histogram(*args)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor | None]:
        a, b, weights = kept
        if needed[2]:
            return derivatives.reference_gradients(self, grad, needed, (*kept, *saved_options))
        return (
            joint_histogram_grad_op(grad, a, b, weights) if needed[0] else None,
            joint_histogram_grad_op(grad.mT, b, a, weights) if needed[1] else None,
            None,
        )


@final
class JointHistogramGrad(Gradients):
    """The gradient of the joint histogram with respect to `a`."""

    name = kernel = "joint_histogram_grad"
    schema = "(Tensor grad, Tensor a, Tensor b, Tensor weights) -> Tensor"
    tensors = ("grad", "a", "b", "weights")

    def check(self, grad: Tensor, a: Tensor, b: Tensor, weights: Tensor) -> None:
        if grad.dim() != 3:
            refuse("grad", "have shape (samples, bins, bins)", tuple(grad.shape))
        _check(a, b, weights, grad.shape[2])
        require_dtype("grad", grad, (a.dtype,))
        require_shape("grad", grad, (a.shape[0], grad.shape[2], grad.shape[2]))

    def allocate(self, grad: Tensor, a: Tensor, *_: Any) -> Tensor:
        return a.new_empty(a.shape)

    def rearrange(self, output: Tensor, grad: Tensor, *_: Any) -> Copies:
        return contiguous_copies(grad=grad)

    def describe(
        self, output: Tensor, grad: Tensor, a: Tensor, b: Tensor, weights: Tensor
    ) -> HistogramParams:
        return _describe(a, b, weights, grad.shape[2])

    def reference(self, *args: Any) -> Tensor:
        return histogram.joint_histogram_grad(*args)


joint_histogram_op = JointHistogram()
joint_histogram_grad_op = JointHistogramGrad()
