"""The operators of `grid_sample` and `warp`. Their options are the fields of `Sampling`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, SampleParams, SourceKind, SourceParams
from stn.backends._specs import COORDS, FLOATS, HALVES, TAPS, Sampling
from stn.backends.reference import exported
from stn.backends.reference import sample as reference
from stn.functional import _arguments as arguments
from stn.functional._arguments import refuse
from stn.functional._ops import derivatives
from stn.functional._ops.layout import empty, flat_stride, is_channels_last, xyz
from stn.functional._ops.operator import Copies, Operator, is_plain_eager

PADDING_MODES = ("zeros", "border", "reflection", "circular")
OPTIONS = "str kind, SymInt[] size, str mode, str padding_mode, bool align_corners, Scalar fill"

# Nearest mode only copies values, so the kernel can treat each of these dtypes as an integer type
# of the same width.
_COPIED_AS = {
    torch.bool: torch.uint8,
    torch.int8: torch.uint8,
    torch.int16: torch.int16,
    torch.uint16: torch.int16,
    torch.int32: torch.int32,
    torch.uint32: torch.int32,
    torch.int64: torch.int64,
    torch.uint64: torch.int64,
}


def check_sampling(
    shape: Sequence[int], dtype: torch.dtype, source: Tensor, spec: Sampling
) -> None:
    """Validate a sampling call on an image of the given shape and dtype."""
    arguments.require_choice("kind", spec.kind, (*COORDS, "matrix"))
    arguments.require_choice("mode", spec.mode, TAPS)
    ndim, name = len(shape) - 2, "theta" if spec.kind == "matrix" else "grid"
    if ndim not in (2, 3) or any(n < 1 for n in shape[2:]):
        expected = "have shape (N, C, H, W) or (N, C, D, H, W), with no empty spatial axis"
        refuse("input", expected, tuple(shape))
    names = (
        spec.padding_mode.split(",") if isinstance(spec.padding_mode, str) else [spec.padding_mode]
    )
    for padding in names if len(names) == ndim else [spec.padding_mode]:
        arguments.require_choice("padding_mode", padding, PADDING_MODES)

    if spec.kind == "matrix":
        if (
            source.dim() != 3
            or source.shape[1] not in (ndim, ndim + 1)
            or source.shape[2] != ndim + 1
        ):
            shapes = f"(N, {ndim}, {ndim + 1}) or (N, {ndim + 1}, {ndim + 1})"
            refuse(name, f"have shape {shapes} for a {ndim}D input", tuple(source.shape))
        if len(spec.size) != ndim or any(n < 0 for n in spec.size):
            refuse("size", f"be {ndim} sizes, none negative", spec.size)
    elif len(spec.size) != ndim or tuple(source.shape[1:]) != (*spec.size, ndim):
        shapes = "(N, H, W, 2)" if ndim == 2 else "(N, D, H, W, 3)"
        refuse(name, f"have shape {shapes} for a {ndim}D input", tuple(source.shape))
    if source.shape[0] != shape[0] and source.shape[0] != 1 and shape[0] != 1:
        refuse(name, f"have the input's batch size, {shape[0]}, or 1", source.shape[0])
    arguments.require_output_size("size", _output_shape(shape, source, spec))

    if dtype in FLOATS:
        arguments.require_dtype(
            name, source, (dtype, torch.float32) if dtype in HALVES else (dtype,)
        )
    elif dtype == torch.uint8 or (dtype in _COPIED_AS and spec.mode == "nearest"):
        arguments.require_dtype(name, source, FLOATS)
    else:
        expected = "be floating point or uint8 (nearest mode also accepts other integers and bool)"
        refuse("input", expected, f"{dtype} in {spec.mode} mode")
    arguments.require_storable("fill", spec.fill, dtype)


def _check_grad(grad: Tensor, shape: Sequence[int], source: Tensor, spec: Sampling) -> None:
    arguments.require_dtype("grad", grad, FLOATS)
    check_sampling(shape, grad.dtype, source, spec)
    arguments.require_shape("grad", grad, _output_shape(shape, source, spec))


def _output_shape(shape: Sequence[int], source: Tensor, spec: Sampling) -> list[int]:
    return [source.shape[0] if shape[0] == 1 else shape[0], shape[1], *spec.size]


def _is_planar(source: Tensor, spec: Sampling) -> bool:
    """Return whether a grid stores x, y and z in separate planes, like a permuted flow field.

    If `required_copies` lists the grid, the kernel reads a contiguous copy, which is not planar.
    This function therefore returns False for such a grid.
    """
    permuted = spec.kind != "matrix" and source.stride(-1) > 1 and source.stride(-2) == 1
    return permuted and "source" not in required_copies(source, spec)


def required_copies(source: Tensor, spec: Sampling, grad: Tensor | None = None) -> Copies:
    """Return a dict from argument name to memory format, for the tensors that must be copied.

    The kernels step through all points of a grid or a gradient with a single stride. A tensor whose
    layout does not allow this needs a contiguous copy.
    """
    copies: Copies = {}
    if grad is not None and flat_stride(grad, slice(2, None)) is None:
        copies["grad"] = torch.contiguous_format
    if spec.kind != "matrix" and flat_stride(source, slice(1, -1)) is None:
        copies["source"] = torch.contiguous_format
    return copies


def describe_sampling(
    image: Tensor, source: Tensor, output: Tensor, spec: Sampling
) -> SampleParams:
    size, ndim = image.shape[2:], image.dim() - 2
    steps = [stride if n > 1 else 1 for n, stride in zip(size, image.stride()[2:], strict=True)]
    span = sum((n - 1) * step for n, step in zip(size, steps, strict=True))
    scale, shift = spec.scale_and_shift(size)
    strides: Sequence[int | None] = source.stride()
    if spec.kind == "matrix":
        kind = SourceKind.AFFINE if source.shape[1] == ndim else SourceKind.PROJECTIVE
    else:
        kind = SourceKind.OFFSETS if spec.is_relative else SourceKind.GRID
        strides = (source.stride(0), flat_stride(source, slice(1, -1)), source.stride(-1))

    dtype, fill = _COPIED_AS.get(image.dtype, image.dtype), spec.fill.real
    if spec.mode == "nearest" and not image.is_floating_point():
        whole = bool(fill) if image.dtype == torch.bool else int(fill)
        fill = torch.tensor(whole, dtype=image.dtype, device="cpu").view(dtype).item()
    return SampleParams(
        source=SourceParams(
            ndim=ndim,
            kind=kind,
            dtype=DTYPES[source.dtype],
            batch=source.shape[0],
            stride=tuple(strides),
            size=xyz(spec.size, 1),
            use_double=span >= 2**31 - 1 or spec.use_double(size, image.dtype, source.dtype),
            scale=tuple(scale),
            shift=tuple(shift),
            factor=tuple(map(tuple, spec.factors(size))),
        ),
        dtype=DTYPES[dtype],
        batch=output.shape[0],
        channels=image.shape[1],
        image_batch=image.shape[0],
        image_size=xyz(size, 1),
        image_batch_stride=image.stride(0),
        image_channel_stride=image.stride(1),
        image_stride=xyz(steps, 0),
        out_batch_stride=output.stride(0),
        out_channel_stride=output.stride(1),
        out_point_stride=flat_stride(output, slice(2, None)),
        taps=TAPS[spec.mode],
        padding=tuple(spec.padding()),
        fill=fill,
        undefined=math.nan if image.is_floating_point() else fill,
        integer_fill=0 if image.is_floating_point() else int(fill),
    )


def _image_grad(grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> Tensor:
    layout = (list(input.shape[2:]), bool(input.shape[0] == 1), is_channels_last(input))
    return sample_image_grad_op(grad, source, *layout, *options)  # type: ignore[no-any-return]


def _has_own_grids(input: Tensor, source: Tensor, spec: Sampling) -> bool:
    return spec.kind != "matrix" and input.shape[0] == source.shape[0]


@final
class Sample(Operator):
    name = kernel = "sample"
    schema = f"(Tensor input, Tensor source, {OPTIONS}) -> Tensor"
    tensors = ("input", "grid or theta")

    def check(self, input: Tensor, source: Tensor, *options: Any) -> None:
        check_sampling(input.shape, input.dtype, source, Sampling(*options))

    def allocate(self, input: Tensor, source: Tensor, *options: Any) -> Tensor:
        shape = _output_shape(input.shape, source, Sampling(*options))
        return empty(input, shape, is_channels_last(input))

    def rearrange(self, output: Tensor, _: Tensor, source: Tensor, *options: Any) -> Copies:
        return required_copies(source, Sampling(*options))

    def describe(
        self, output: Tensor, input: Tensor, source: Tensor, *options: Any
    ) -> SampleParams:
        return describe_sampling(input, source, output, Sampling(*options))

    def reference(self, input: Tensor, source: Tensor, *options: Any) -> Tensor:
        return reference.sample(input, source, Sampling(*options))

    def exported(self, input: Tensor, source: Tensor, *options: Any) -> Tensor:
        return exported.sample(input, source, Sampling(*options))

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], saved_options: Any
    ) -> Sequence[Tensor | None]:
        (input, source), (needs_input, needs_source, *_) = kept, needed
        both = needs_input and needs_source and is_plain_eager(grad) and input.is_contiguous()
        if both and _has_own_grids(input, source, Sampling(*saved_options)):
            return sample_grads_op(grad, input, source, *saved_options)  # type: ignore[no-any-return]
        return (
            _image_grad(grad, input, source, *saved_options) if needs_input else None,
            sample_source_grad_op(grad, input, source, *saved_options) if needs_source else None,
        )

    def tangent(
        self, tangents: Sequence[Any], extras: Any, input: Tensor, source: Tensor, *options: Any
    ) -> Tensor:
        (input_tangent, source_tangent), parts = tangents, []
        if input_tangent is not None:
            parts.append(self(input_tangent, source, *Sampling(*options)._replace(fill=0)))
        if source_tangent is not None:
            parts.append(
                derivatives.reference_tangent(
                    self, (None, source_tangent), (input, source, *options)
                )
            )
        return functools.reduce(torch.add, parts)

    def batched(
        self, size: int, dims: Sequence[int | None], input: Tensor, source: Tensor, *options: Any
    ) -> Tensor:
        merged, batch = derivatives.merge_batches(size, dims, (input, source), (True, True))
        return self(*merged, *options).unflatten(0, (size, batch))


class _ImageGradCall(NamedTuple):
    grad: Tensor
    source: Tensor
    image_size: Sequence[int]
    shared: bool  # whether one image was broadcast over the whole batch
    channels_last: bool
    spec: Sampling

    @property
    def shape(self) -> list[int]:
        batch = [1 if self.shared else n for n in self.grad.shape[:1]]
        return [*batch, *self.grad.shape[1:2], *self.image_size]


def _image_grad_call(
    grad: Tensor, source: Tensor, size: Sequence[int], shared: bool, last: bool, *options: Any
) -> _ImageGradCall:
    return _ImageGradCall(grad, source, size, shared, last, Sampling(*options))


@final
class SampleImageGrad(Operator):
    name = kernel = "sample_image_grad"
    schema = (
        "(Tensor grad, Tensor source, SymInt[] image_size, bool shared, bool channels_last, "
        f"{OPTIONS}) -> Tensor"
    )
    tensors = ("grad", "source")

    def check(self, *args: Any) -> None:
        call = _image_grad_call(*args)
        _check_grad(call.grad, call.shape, call.source, call.spec)
        arguments.require_output_size("image_size", call.shape)

    def allocate(self, *args: Any) -> Tensor:
        call = _image_grad_call(*args)
        return empty(call.grad, call.shape, call.channels_last)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        call = _image_grad_call(*args)
        return required_copies(call.source, call.spec, call.grad)

    def describe(self, output: Tensor, *args: Any) -> SampleParams:
        call = _image_grad_call(*args)
        return describe_sampling(output, call.source, call.grad, call.spec)

    def reference(self, *args: Any) -> Tensor:
        call = _image_grad_call(*args)
        return reference.image_grad(call.grad, call.source, call.image_size, call.shared, call.spec)

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Tensor:
        grad, source, image_size, shared, channels_last, spec = _image_grad_call(*args)
        merged, batch = derivatives.merge_batches(size, dims, (grad, source), (False, True))
        grads = self(*merged, image_size, False, channels_last, *spec).unflatten(0, (size, batch))
        return grads.sum(1, keepdim=True) if shared else grads


@final
class SampleSourceGrad(Operator):
    name = kernel = "sample_source_grad"
    schema = f"(Tensor grad, Tensor input, Tensor source, {OPTIONS}) -> Tensor"
    tensors = ("grad", "input", "source")

    def check(self, grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> None:
        arguments.require_dtype("input", input, (grad.dtype,))
        _check_grad(grad, input.shape, source, Sampling(*options))

    def allocate(self, grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> Tensor:
        if _is_planar(source, Sampling(*options)):
            return source.new_empty(source.movedim(-1, 1).shape).movedim(1, -1).detach()
        return source.new_empty(source.shape)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        grad, _, source, *options = args
        return required_copies(source, Sampling(*options), grad)

    def describe(self, output: Tensor, *args: Any) -> SampleParams:
        grad, input, source, *options = args
        params = describe_sampling(input, source, grad, Sampling(*options))
        params.source.planar_grad = not output.is_contiguous()
        return params

    def reference(self, grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> Tensor:
        return reference.source_grad(grad, input, source, Sampling(*options))

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Tensor:
        (grad, input, source, *options), (*_, source_dim) = args, dims
        merged, batch = derivatives.merge_batches(
            size, dims, (grad, input, source), (False, True, False)
        )
        grads = self(*merged, *options).unflatten(0, (size, batch))
        shared = source.shape[1 if source_dim == 0 else 0] == 1
        return grads.sum(1, keepdim=True) if shared else grads


@final
class SampleGrads(Operator):
    """The gradients of both the image and the grid, computed by one kernel.

    The kernel finds each point's neighboring pixels only once, and uses them for both gradients.
    """

    name = kernel = "sample_grads"
    schema = f"(Tensor grad, Tensor input, Tensor source, {OPTIONS}) -> (Tensor, Tensor)"
    tensors = SampleSourceGrad.tensors

    def check(self, grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> None:
        sample_source_grad_op.check(grad, input, source, *options)
        if not _has_own_grids(input, source, Sampling(*options)):
            expected = "be a grid with the same batch size as the input"
            refuse("source", expected, f"shape {tuple(source.shape)}")

    def allocate(self, grad: Tensor, input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return input.new_empty(input.shape), sample_source_grad_op.allocate(grad, input, *rest)

    def rearrange(self, output: Tensor, grad: Tensor, input: Tensor, *rest: Any) -> Copies:
        copies = sample_source_grad_op.rearrange(output, grad, input, *rest)
        return copies if input.is_contiguous() else copies | {"input": torch.contiguous_format}

    def describe(self, output: Tensor, grad: Tensor, input: Tensor, *rest: Any) -> SampleParams:
        grad_source = sample_source_grad_op.allocate(grad, input, *rest)
        return sample_source_grad_op.describe(grad_source, grad, output, *rest)

    def reference(self, grad: Tensor, input: Tensor, source: Tensor, *options: Any) -> Any:
        spec = Sampling(*options)
        grad_image = reference.image_grad(grad, source, input.shape[2:], input.shape[0] == 1, spec)
        return grad_image, reference.source_grad(grad, input, source, spec)

    def tracked(self, *args: Any) -> tuple[Tensor, Tensor]:
        # The `Operator` base class can differentiate only an operator's first output. Both
        # gradients must be differentiable here, so compute each with its own operator.
        return _image_grad(*args), sample_source_grad_op(*args)


sample_op = Sample()
sample_image_grad_op = SampleImageGrad()
sample_source_grad_op = SampleSourceGrad()
sample_grads_op = SampleGrads()
