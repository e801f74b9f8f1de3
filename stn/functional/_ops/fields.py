"""The operators of deformable registration, which ``kernels/common/params.h`` describes.

Registration never differentiates them, so they have no gradient kernels. If a derivative is
requested, it comes from the reference implementation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, final

import torch
from torch import Tensor

from stn.backends._params import FieldParams
from stn.backends.reference import fields
from stn.functional._arguments import refuse, require_dtype, require_shape
from stn.functional._ops.filters import check_gaussian, check_image
from stn.functional._ops.layout import contiguous_copies, xyz
from stn.functional._ops.operator import Copies, Gradients

_BLUR = "float[] gain, float[] sigma, int[] radius"
_REUSED_BYTES = 8 << 20  # The allocator itself reuses smaller blocks.


class _FieldOperator(Gradients):
    by_batch = False
    # The output has the same spatial size as the argument with this index.
    grid: ClassVar[int] = 0
    gives_field: ClassVar[bool]

    def allocate(self, *args: Any) -> Tensor:
        size = args[self.grid].shape[2:]
        return args[0].new_empty((1, len(size) if self.gives_field else 1, *size))  # type: ignore[no-any-return]

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        return contiguous_copies(**dict(zip(self.tensors, args, strict=False)))

    def reference(self, *args: Any) -> Tensor:
        return getattr(fields, self.name)(*args)  # type: ignore[no-any-return]

    def reusing(self, spare: Tensor | None, *args: Any) -> Tensor:
        """Call the operator, and allow it to write its result into `spare`.

        `spare` is an earlier result that is no longer needed, and is not one of `args`. On the CPU,
        the page faults of a large new tensor can take as long as the kernel.
        """
        if spare is not None and spare.nbytes >= _REUSED_BYTES and spare.is_cpu:
            (output,), program, *_ = self._plan(args)
            fits = (spare.shape, spare.dtype) == (output.shape, output.dtype)
            if program and output.is_cpu and fits and spare.is_contiguous():
                return program.run(*args, out=spare)  # type: ignore[no-any-return]
        return self(*args)  # type: ignore[no-any-return]

    def _check_shapes(self, args: Sequence[Tensor], *shapes: Sequence[int]) -> None:
        check_image(self.tensors[self.grid], args[self.grid])
        for name, tensor, shape in zip(self.tensors, args, shapes, strict=False):
            require_dtype(name, tensor, (torch.float32,))
            require_shape(name, tensor, shape)


def _field_shape(like: Tensor) -> tuple[int, ...]:
    return (1, like.dim() - 2, *like.shape[2:])


def _describe(output: Tensor, *blur: Sequence[float], **rest: Any) -> FieldParams:
    lists = {name: xyz(x, 0) for name, x in zip(("gain", "sigma", "radius"), blur, strict=False)}
    return FieldParams(ndim=output.dim() - 2, size=xyz(output.shape[2:], 1), **lists, **rest)


def _check_blur(like: Tensor, gain: Sequence[float], sigma: Any, radius: Any) -> None:
    check_gaussian(sigma, radius, like.dim() - 2)
    if len(gain) != len(radius):
        refuse("gain", f"be {len(radius)} numbers", gain)


@final
class Displace(_FieldOperator):
    name = kernel = "displace"
    schema = "(Tensor image, Tensor field, Tensor matrix, bool zeros) -> Tensor"
    tensors = ("image", "field", "matrix")
    grid, gives_field = 1, False

    def check(self, image: Tensor, field: Tensor, matrix: Tensor, _: bool) -> None:
        ndim, size = field.dim() - 2, image.shape[2:]
        shapes = (1, 1, *size), _field_shape(field), (ndim, ndim + 1)
        self._check_shapes((image, field, matrix), *shapes)
        if len(size) != ndim or not all(2 <= n <= 2**24 for n in size) or math.prod(size) >= 2**31:
            expected = (
                f"have {ndim} spatial axes of 2 to 2**24 voxels, and under 2**31 voxels in total"
            )
            refuse("image", expected, tuple(size))

    def describe(self, output: Tensor, image: Tensor, *rest: Any) -> FieldParams:
        return _describe(output, image_size=xyz(image.shape[2:], 1), zeros=rest[-1])


@final
class Force(_FieldOperator):
    name = kernel = "force"
    schema = (
        f"(Tensor similarity_grad, Tensor warped, Tensor target, Tensor weights, "
        f"{_BLUR}, float difference) -> Tensor"
    )
    tensors = ("similarity_grad", "warped", "target", "weights")
    gives_field = True

    def check(self, *args: Any) -> None:
        self._check_shapes(args, *[(1, 1, *args[0].shape[2:])] * 4)
        _check_blur(args[0], *args[4:-1])

    def describe(self, output: Tensor, *args: Any) -> FieldParams:
        return _describe(output, *args[4:-1], difference=args[-1])


@final
class Advect(_FieldOperator):
    name = kernel = "advect"
    schema = f"(Tensor field, Tensor force, Tensor softness, {_BLUR}) -> Tensor"
    tensors = ("field", "force", "softness")
    gives_field = True

    def check(self, field: Tensor, force: Tensor, softness: Tensor, *blur: Any) -> None:
        self._check_shapes((field, force, softness), _field_shape(field), _field_shape(field), ())
        _check_blur(field, *blur)

    def describe(self, output: Tensor, *args: Any) -> FieldParams:
        return _describe(output, *args[3:])


@final
class LeastJacobian(_FieldOperator):
    name = kernel = "least_jacobian"
    schema = "(Tensor field) -> Tensor"
    tensors = ("field",)
    gives_field = False

    def check(self, field: Tensor) -> None:
        self._check_shapes((field,), _field_shape(field))

    def describe(self, output: Tensor, _: Tensor) -> FieldParams:
        return _describe(output)


@final
class EdgeDirections(_FieldOperator):
    name = kernel = "edge_directions"
    schema = "(Tensor image, Tensor weights, float[] gain) -> Tensor"
    tensors = ("image", "weights")

    def check(self, image: Tensor, weights: Tensor, gain: Sequence[float]) -> None:
        self._check_shapes((image, weights), *[(1, 1, *image.shape[2:])] * 2)
        if len(gain) != image.dim() - 2:
            refuse("gain", f"be {image.dim() - 2} numbers", gain)

    def allocate(self, image: Tensor, *_: Any) -> Tensor:
        return image.new_empty((1, 2 if image.dim() == 4 else 5, *image.shape[2:]))

    def describe(self, output: Tensor, *args: Any) -> FieldParams:
        return _describe(output, args[-1])


displace_op = Displace()
force_op = Force()
advect_op = Advect()
least_jacobian_op = LeastJacobian()
edge_directions_op = EdgeDirections()
