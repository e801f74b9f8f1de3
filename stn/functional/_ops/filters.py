"""The operators that implement `gaussian_blur` and `lncc`.

Options with one value per axis are in the order of the tensor's dimensions: (H, W) or (D, H, W).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, BlurParams, LnccParams, Padding
from stn.backends.reference import filters
from stn.functional._arguments import refuse, require_choice, require_dtype, require_shape
from stn.functional._ops.layout import contiguous_copies, xyz
from stn.functional._ops.operator import Copies, Gradients, Operator

WIDE_FLOATS = (torch.float32, torch.float64)
LARGEST_RADIUS = 1 << 16


def check_image(argument: str, image: Tensor) -> None:
    if image.dim() not in (4, 5) or any(n == 0 for n in image.shape[2:]):
        expected = "have shape (N, C, H, W) or (N, C, D, H, W), with no empty spatial axis"
        refuse(argument, expected, tuple(image.shape))


def _check_radius(radius: Sequence[int], ndim: int) -> None:
    if len(radius) != ndim or not all(0 <= r <= LARGEST_RADIUS for r in radius):
        refuse("radius", f"be {ndim} integers from 0 to {LARGEST_RADIUS}", radius)


def check_gaussian(sigma: Sequence[float], radius: Sequence[int], ndim: int) -> None:
    _check_radius(radius, ndim)
    if len(sigma) != ndim or not all(s > 0 or r == 0 for s, r in zip(sigma, radius, strict=True)):
        refuse("sigma", "be above 0 for each axis whose radius is above 0", sigma)


@final
class Blur(Operator):
    name = kernel = "blur"
    schema = "(Tensor input, float[] sigma, int[] radius, str padding) -> Tensor"
    tensors = ("input",)

    def check(self, input: Tensor, sigma: Sequence[float], radius: Any, padding: str) -> None:
        check_image("input", input)
        require_dtype("input", input, WIDE_FLOATS)
        check_gaussian(sigma, radius, input.dim() - 2)
        require_choice("padding", padding, ("constant", "symmetric", "circular"))

    def allocate(self, input: Tensor, *_: Any) -> Tensor:
        return input.new_empty(input.shape)

    def rearrange(self, output: Tensor, input: Tensor, *_: Any) -> Copies:
        return contiguous_copies(input=input)

    def describe(
        self, output: Tensor, input: Tensor, sigma: Any, radius: Any, padding: str
    ) -> BlurParams:
        return BlurParams(
            dtype=DTYPES[input.dtype],
            planes=math.prod(input.shape[:2]),
            size=xyz(input.shape[2:], 1),
            padding=Padding[padding.upper()],
            radius=xyz(radius, 0),
            sigma=xyz(sigma, 0),
        )

    def reference(self, input: Tensor, *options: Any) -> Tensor:
        return filters.blur(input, *options)

    def keep(self, outputs: Tensor, input: Tensor, *options: Any) -> tuple[Sequence[Tensor], Any]:
        return (), options

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        return (self(grad, *saved_options),)

    def tangent(self, tangents: Sequence[Any], extras: Any, _: Tensor, *options: Any) -> Tensor:
        return self(*tangents, *options)


_LNCC_OPTIONS = "int[] radius, float eps, bool use_double"


def _check_lncc(a: Tensor, b: Tensor, radius: Sequence[int], eps: float, _: bool) -> None:
    check_image("a", a)
    require_dtype("a", a, WIDE_FLOATS)
    require_dtype("b", b, (a.dtype,))
    require_shape("b", b, a.shape)
    _check_radius(radius, a.dim() - 2)
    if not 0 < eps < math.inf:
        refuse("eps", "be a finite number above 0", eps)


def _describe_lncc(a: Tensor, radius: Sequence[int], eps: float, use_double: bool) -> LnccParams:
    return LnccParams(
        dtype=DTYPES[a.dtype],
        planes=math.prod(a.shape[:2]),
        size=xyz(a.shape[2:], 1),
        radius=xyz([min(r, n - 1) for r, n in zip(radius, a.shape[2:], strict=True)], 0),
        use_double=use_double or a.dtype == torch.float64,
        eps=eps,
    )


@final
class Lncc(Operator):
    name = kernel = "lncc"
    schema = f"(Tensor a, Tensor b, {_LNCC_OPTIONS}) -> Tensor"
    tensors = ("input", "target")

    def check(self, *args: Any) -> None:
        _check_lncc(*args)

    def allocate(self, a: Tensor, *_: Any) -> Tensor:
        return a.new_empty(a.shape)

    def rearrange(self, output: Tensor, a: Tensor, b: Tensor, *_: Any) -> Copies:
        return contiguous_copies(a=a, b=b)

    def describe(self, output: Tensor, a: Tensor, b: Tensor, *options: Any) -> LnccParams:
        return _describe_lncc(a, *options)

    def reference(self, *args: Any) -> Tensor:
        return filters.lncc(*args)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor | None]:
        a, b = kept
        return (
            lncc_grad_op(grad, a, b, *saved_options) if needed[0] else None,
            lncc_grad_op(grad, b, a, *saved_options) if needed[1] else None,
        )


@final
class LnccGrad(Gradients):
    """The gradient of `lncc` with respect to `a`. Swap `a` and `b` to get the gradient of `b`."""

    name = kernel = "lncc_grad"
    schema = f"(Tensor grad, Tensor a, Tensor b, {_LNCC_OPTIONS}) -> Tensor"
    tensors = ("grad", "a", "b")

    def check(self, grad: Tensor, a: Tensor, *rest: Any) -> None:
        _check_lncc(a, *rest)
        require_dtype("grad", grad, (a.dtype,))
        require_shape("grad", grad, a.shape)

    def allocate(self, grad: Tensor, *_: Any) -> Tensor:
        return grad.new_empty(grad.shape)

    def rearrange(self, output: Tensor, grad: Tensor, a: Tensor, b: Tensor, *_: Any) -> Copies:
        return contiguous_copies(grad=grad, a=a, b=b)

    def describe(
        self, output: Tensor, grad: Tensor, a: Tensor, b: Tensor, *options: Any
    ) -> LnccParams:
        return _describe_lncc(a, *options)

    def reference(self, *args: Any) -> Tensor:
        return filters.lncc_grad(*args)


blur_op = Blur()
lncc_op = Lncc()
lncc_grad_op = LnccGrad()
