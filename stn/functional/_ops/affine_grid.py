"""The operators that implement `affine_grid` and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, SourceKind, SourceParams
from stn.backends._specs import FLOATS, Sampling
from stn.backends.reference import coordinates, exported
from stn.functional._arguments import refuse, require_dtype, require_output_size
from stn.functional._ops.layout import flat_stride, xyz
from stn.functional._ops.operator import Copies, Operator


def _spec(size: Sequence[int], align_corners: bool) -> Sampling:
    return Sampling("matrix", size, "bilinear", "zeros", align_corners, 0)


def _describe(tensor: Tensor, strides: Sequence[int | None], spec: Sampling) -> SourceParams:
    return SourceParams(
        ndim=len(spec.size),
        kind=SourceKind.AFFINE,
        dtype=DTYPES[tensor.dtype],
        batch=tensor.shape[0],
        stride=tuple(strides),
        size=xyz(spec.size, 1),
        use_double=spec.use_double((), tensor.dtype),
        unit=tuple(spec.units()),
        factor=((1.0,) * 4,) * 4,
    )


@final
class AffineGrid(Operator):
    name = kernel = "affine_grid"
    schema = "(Tensor theta, SymInt[] size, bool align_corners) -> Tensor"
    tensors = ("theta",)

    def check(self, theta: Tensor, size: Sequence[int], _: bool) -> None:
        ndim = len(size)
        if ndim not in (2, 3) or any(n < 1 for n in size):
            refuse("size", "have 2 or 3 spatial sizes, all above 0", size)
        if theta.dim() != 3 or tuple(theta.shape[1:]) != (ndim, ndim + 1):
            expected = f"have shape (N, {ndim}, {ndim + 1}) for a {ndim}D grid"
            refuse("theta", expected, tuple(theta.shape))
        require_dtype("theta", theta, FLOATS)
        require_output_size("size", (theta.shape[0], *size, ndim))

    def allocate(self, theta: Tensor, size: Sequence[int], _: bool) -> Tensor:
        return theta.new_empty((theta.shape[0], *size, len(size)))

    def describe(self, output: Tensor, theta: Tensor, *options: Any) -> SourceParams:
        return _describe(theta, theta.stride(), _spec(*options))

    def reference(self, theta: Tensor, *options: Any) -> Tensor:
        return coordinates.affine_grid(theta, _spec(*options))

    def exported(self, theta: Tensor, *options: Any) -> Tensor:
        return exported.matrix_grid(theta, _spec(*options)).to(theta.dtype)

    def keep(
        self, outputs: Tensor, theta: Tensor, size: Any, align_corners: bool
    ) -> tuple[Sequence[Tensor], bool]:
        return (), align_corners

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: bool
    ) -> Sequence[Tensor]:
        return (affine_grid_grad_op(grad, saved_options),)

    def tangent(self, tangents: Sequence[Any], extras: Any, _: Tensor, *options: Any) -> Tensor:
        return self(*tangents, *options)


@final
class AffineGridGrad(Operator):
    name = kernel = "affine_grid_grad"
    schema = "(Tensor grad, bool align_corners) -> Tensor"
    tensors = ("grad",)

    def check(self, grad: Tensor, _: bool) -> None:
        if grad.dim() not in (4, 5) or grad.shape[-1] != grad.dim() - 2:
            refuse("grad", "have shape (N, H, W, 2) or (N, D, H, W, 3)", tuple(grad.shape))
        require_dtype("grad", grad, FLOATS)

    def allocate(self, grad: Tensor, _: bool) -> Tensor:
        return grad.new_empty((grad.shape[0], grad.dim() - 2, grad.dim() - 1))

    def rearrange(self, output: Tensor, grad: Tensor, _: bool) -> Copies:
        return {"grad": torch.contiguous_format} if flat_stride(grad, slice(1, -1)) is None else {}

    def describe(self, output: Tensor, grad: Tensor, align: bool) -> SourceParams:
        strides = (grad.stride(0), flat_stride(grad, slice(1, -1)), grad.stride(-1))
        return _describe(grad, strides, _spec(grad.shape[1:-1], align))

    def reference(self, grad: Tensor, align: bool) -> Tensor:
        return coordinates.affine_grid_grad(grad, _spec(grad.shape[1:-1], align))


affine_grid_op = AffineGrid()
affine_grid_grad_op = AffineGridGrad()
