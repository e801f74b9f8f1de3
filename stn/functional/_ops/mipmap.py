"""The operators for anti-aliased sampling.

The tensors in one call must all have the same dtype, which must be float32 or float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, MipParams
from stn.backends._specs import Sampling, mipmap_sizes
from stn.backends.reference import exported, pool, sample
from stn.backends.reference import mipmap as reference
from stn.functional._arguments import refuse, require_dtype, require_output_size, require_shape
from stn.functional._ops import derivatives
from stn.functional._ops.layout import as_channels_last, is_channels_last, xyz
from stn.functional._ops.operator import Copies, Gradients, Operator
from stn.functional._ops.sample import OPTIONS, check_sampling

_SAMPLING = f"SymInt[] image_size, {OPTIONS}"


def _length(image_size: Sequence[int]) -> int:
    return sum(math.prod(size) for size in mipmap_sizes(image_size))


def _check_image(like: Tensor, size: Sequence[int], *others: Tensor) -> None:
    if len(size) not in (2, 3) or any(n < 1 for n in size) or not any(n > 1 for n in size):
        refuse("image_size", "be 2 or 3 positive sizes, with more than one pixel in total", size)
    require_output_size("image_size", [*like.shape[:2], *size])
    require_dtype("input", like, (torch.float32, torch.float64))
    for tensor in others:
        require_dtype("each tensor", tensor, (like.dtype,))


def _check_grid(
    grid: Tensor, planes: Sequence[int], image_size: Sequence[int], spec: Sampling
) -> None:
    if spec.kind == "matrix" or len(planes) != 2:
        expected = "be a grid, not a matrix, and the images must have batch and channel dimensions"
        refuse("grid", expected, spec.kind)
    if spec.mode != "bilinear":
        refuse("mode", "be 'bilinear' for sampling a mipmap", repr(spec.mode))
    check_sampling([*planes, *image_size], grid.dtype, grid, spec)


def _describe(
    like: Tensor, image_size: Sequence[int], spec: Sampling | None = None, **fields: int
) -> MipParams:
    params = MipParams(
        ndim=len(image_size),
        dtype=DTYPES[like.dtype],
        image_size=xyz(image_size, 1),
        levels=len(mipmap_sizes(image_size)),
        mipmap_length=_length(image_size),
        **fields,
    )
    if spec is not None:
        scale, shift = spec.scale_and_shift(image_size)
        params.size, params.padding = xyz(spec.size, 1), tuple(spec.padding())
        params.scale, params.shift = tuple(scale), tuple(shift)
        params.offsets, params.fill = spec.is_relative, spec.fill.real
    return params


class _ContiguousOperator(Operator):
    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        tensors = zip(self.tensors, args, strict=False)
        return {name: torch.contiguous_format for name, t in tensors if not t.is_contiguous()}


@final
class Mipmap(_ContiguousOperator):
    name = kernel = "mipmap"
    schema = "(Tensor input) -> Tensor"
    tensors = ("input",)

    def check(self, input: Tensor) -> None:
        _check_image(input, input.shape[2:])

    def allocate(self, input: Tensor) -> Tensor:
        return input.new_empty((*input.shape[:2], _length(input.shape[2:])))

    def describe(self, output: Tensor, input: Tensor) -> MipParams:
        batch, channels, *size = input.shape
        return _describe(input, size, image_batch=batch, channels=channels)

    def reference(self, input: Tensor) -> Tensor:
        return reference.mipmap(input, pool.avg_pool)

    def exported(self, input: Tensor) -> Tensor:
        return reference.mipmap(input, exported.avg_pool)

    def keep(self, outputs: Tensor, input: Tensor) -> tuple[Sequence[Tensor], Any]:
        return (), (list(input.shape[2:]), is_channels_last(input))

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        size, channels_last = saved_options
        grad = mipmap_grad_op(grad, size)
        return (as_channels_last(grad) if channels_last else grad,)

    def tangent(self, tangents: Sequence[Any], extras: Any, _: Tensor) -> Tensor:
        return self(*tangents)


@final
class MipmapGrad(_ContiguousOperator, Gradients):
    name = kernel = "mipmap_grad"
    schema = "(Tensor grad, SymInt[] image_size) -> Tensor"
    tensors = ("grad",)

    def check(self, grad: Tensor, size: Sequence[int]) -> None:
        _check_image(grad, size)
        require_shape("grad", grad, (*grad.shape[:2], _length(size)))

    def allocate(self, grad: Tensor, size: Sequence[int]) -> Tensor:
        return grad.new_empty((*grad.shape[:2], *size))

    def describe(self, output: Tensor, *_: Any) -> MipParams:
        return mipmap_op.describe(output, output)

    def reference(self, grad: Tensor, size: Sequence[int]) -> Tensor:
        (grad_image,) = derivatives.input_gradients(
            mipmap_op.reference, [grad.new_zeros(*grad.shape[:2], *size)], grad
        )
        return grad_image


@final
class Footprint(_ContiguousOperator):
    name = kernel = "footprint"
    schema = f"(Tensor grid, {_SAMPLING}) -> Tensor"
    tensors = ("grid",)

    def check(self, grid: Tensor, size: Sequence[int], *options: Any) -> None:
        _check_image(grid, size)
        _check_grid(grid, (1, 1), size, Sampling(*options))

    def allocate(self, grid: Tensor, *_: Any) -> Tensor:
        return grid.new_empty(grid.shape[:-1])

    def describe(
        self, output: Tensor, grid: Tensor, size: Sequence[int], *options: Any
    ) -> MipParams:
        return _describe(grid, size, Sampling(*options), batch=len(grid), grid_batch=len(grid))

    def reference(self, grid: Tensor, size: Sequence[int], *options: Any) -> Tensor:
        return reference.footprint(grid, size, Sampling(*options))

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        return (footprint_grad_op(grad, *kept, *saved_options),)


@final
class FootprintGrad(_ContiguousOperator, Gradients):
    name = kernel = "footprint_grad"
    schema = f"(Tensor grad, Tensor grid, {_SAMPLING}) -> Tensor"
    tensors = ("grad", "grid")

    def check(self, grad: Tensor, grid: Tensor, *options: Any) -> None:
        footprint_op.check(grid, *options)
        require_dtype("grad", grad, (grid.dtype,))
        require_shape("grad", grad, grid.shape[:-1])

    def allocate(self, grad: Tensor, grid: Tensor, *_: Any) -> Tensor:
        return grid.new_empty(grid.shape)

    def describe(self, output: Tensor, grad: Tensor, *args: Any) -> MipParams:
        return footprint_op.describe(output, *args)

    def reference(self, grad: Tensor, grid: Tensor, *options: Any) -> Tensor:
        (grad_grid,) = derivatives.input_gradients(
            lambda g: footprint_op.reference(g, *options), [grid], grad
        )
        return grad_grid


def _check_blend(
    like: Tensor, images: int, grid: Tensor, footprints: Tensor, size: Sequence[int], spec: Sampling
) -> None:
    """Validate the arguments of `mip_blend` or of an operator that computes its gradients.

    `like` is a tensor with the shape of `mip_blend`'s output.
    """
    _check_image(like, size, grid, footprints)
    _check_grid(grid, (images, *like.shape[1:2]), size, spec)
    batch = grid.shape[0] if images == 1 else images
    require_shape("plain", like, (batch, like.shape[1], *spec.size))
    require_shape(
        "footprints", footprints, grid.shape[:1] if footprints.dim() == 1 else grid.shape[:-1]
    )


def _describe_blend(
    like: Tensor, images: int, grid: Tensor, footprints: Tensor, size: Sequence[int], spec: Sampling
) -> MipParams:
    batches = {"batch": len(like), "image_batch": images, "grid_batch": len(grid)}
    return _describe(
        like, size, spec, channels=like.shape[1], per_point=footprints.dim() > 1, **batches
    )


@final
class MipBlend(_ContiguousOperator):
    name = kernel = "mip_blend"
    schema = f"(Tensor plain, Tensor levels, Tensor grid, Tensor footprints, {_SAMPLING}) -> Tensor"
    tensors = ("plain", "levels", "grid", "footprints")

    def check(self, plain: Tensor, levels: Tensor, *rest: Any) -> None:
        grid, footprints, size, *options = rest
        _check_image(plain, size, levels)
        require_shape("levels", levels, (*levels.shape[:1], *plain.shape[1:2], _length(size)))
        _check_blend(plain, levels.shape[0], grid, footprints, size, Sampling(*options))

    def allocate(self, plain: Tensor, *_: Any) -> Tensor:
        return plain.new_empty(plain.shape)

    def describe(self, output: Tensor, plain: Tensor, levels: Tensor, *rest: Any) -> MipParams:
        grid, footprints, size, *options = rest
        return _describe_blend(plain, len(levels), grid, footprints, size, Sampling(*options))

    def reference(self, *args: Any, sampler: Any = sample.sample) -> Tensor:
        plain, levels, grid, footprints, size, *options = args
        return reference.blend(plain, levels, grid, footprints, size, Sampling(*options), sampler)

    def exported(self, *args: Any) -> Tensor:
        return self.reference(*args, sampler=exported.sample)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor | None]:
        (_, levels, grid, footprints), (_, wants_levels, *_) = kept, needed
        grad_plain, grad_grid, grad_footprints = mip_blend_grads_op(grad, *kept, *saved_options)
        if footprints.dim() == 1:
            grad_footprints = grad_footprints.sum(list(range(1, grad_footprints.dim())))
        # The CUDA kernel adds with atomics, whose order varies between runs. In deterministic mode,
        # use the reference implementation, whose scatter is deterministic.
        deterministic = grad.is_cuda and torch.are_deterministic_algorithms_enabled()
        scatter = mip_scatter_op.reference if deterministic else mip_scatter_op
        shared = bool(levels.shape[0] == 1)
        grad_levels = (
            scatter(grad, grid, footprints, shared, *saved_options) if wants_levels else None
        )
        return derivatives.sum_broadcast_gradients(
            (grad_plain, grad_levels, grad_grid, grad_footprints), kept, needed
        )


@final
class MipBlendGrads(_ContiguousOperator, Gradients):
    """The gradients of `mip_blend` with respect to its inputs `plain`, `grid` and `footprints`.

    Each gradient has the batch size and the spatial size of `mip_blend`'s output. It is not summed
    over the dimensions along which the corresponding input was broadcast.
    """

    name = kernel = "mip_blend_grads"
    schema = (
        "(Tensor grad, Tensor plain, Tensor levels, Tensor grid, Tensor footprints, "
        f"{_SAMPLING}) -> (Tensor, Tensor, Tensor)"
    )
    tensors = ("grad", *MipBlend.tensors)

    def check(self, grad: Tensor, plain: Tensor, *rest: Any) -> None:
        mip_blend_op.check(plain, *rest)
        require_dtype("grad", grad, (plain.dtype,))
        require_shape("grad", grad, plain.shape)

    def allocate(self, grad: Tensor, *_: Any) -> tuple[Tensor, ...]:
        batch, _channels, *size = grad.shape
        return tuple(map(grad.new_empty, (grad.shape, (batch, *size, len(size)), (batch, *size))))

    def describe(self, output: Tensor, grad: Tensor, *args: Any) -> MipParams:
        return mip_blend_op.describe(output, *args)

    def reference(
        self, grad: Tensor, plain: Tensor, levels: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        (grid, footprints, *options), (batch, _, *size) = rest, grad.shape
        footprints = footprints if footprints.dim() > 1 else footprints.view(-1, *[1] * len(size))
        expanded = [plain, grid.expand(batch, *grid.shape[1:]), footprints.expand(batch, *size)]

        def blend(plain: Tensor, grid: Tensor, footprints: Tensor) -> Tensor:
            return mip_blend_op.reference(plain, levels, grid, footprints, *options)

        return derivatives.input_gradients(blend, expanded, grad)


@final
class MipScatter(_ContiguousOperator, Gradients):
    """The gradient of `mip_blend` with respect to its input `levels`, the downscaled images."""

    name = kernel = "mip_scatter"
    schema = f"(Tensor grad, Tensor grid, Tensor footprints, bool shared, {_SAMPLING}) -> Tensor"
    tensors = ("grad", "grid", "footprints")

    def check(
        self, grad: Tensor, grid: Tensor, footprints: Tensor, shared: bool, *rest: Any
    ) -> None:
        size, *options = rest
        images = 1 if shared or grad.dim() == 0 else grad.shape[0]
        _check_blend(grad, images, grid, footprints, size, Sampling(*options))

    def allocate(
        self, grad: Tensor, _: Tensor, __: Tensor, shared: bool, size: Any, *___: Any
    ) -> Tensor:
        return grad.new_empty((1 if shared else grad.shape[0], grad.shape[1], _length(size)))

    def describe(self, output: Tensor, grad: Tensor, *rest: Any) -> MipParams:
        grid, footprints, _shared, size, *options = rest
        return _describe_blend(grad, len(output), grid, footprints, size, Sampling(*options))

    def reference(
        self, grad: Tensor, grid: Tensor, footprints: Tensor, shared: bool, *rest: Any
    ) -> Tensor:
        def blend(levels: Tensor) -> Tensor:
            return mip_blend_op.reference(torch.zeros_like(grad), levels, grid, footprints, *rest)

        zeros = torch.zeros_like(self.allocate(grad, grid, footprints, shared, *rest))
        (grad_levels,) = derivatives.input_gradients(blend, [zeros], grad)
        return grad_levels


mipmap_op = Mipmap()
mipmap_grad_op = MipmapGrad()
footprint_op = Footprint()
footprint_grad_op = FootprintGrad()
mip_blend_op = MipBlend()
mip_blend_grads_op = MipBlendGrads()
mip_scatter_op = MipScatter()
