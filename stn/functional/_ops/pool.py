"""The pooling operators. Their non-tensor arguments start with the fields of `Windows`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, PoolParams, Window
from stn.backends._specs import FLOATS, Windows
from stn.backends.reference import exported
from stn.backends.reference import pool as reference
from stn.functional._arguments import refuse, require_dtype, require_output_size, require_shape
from stn.functional._ops.layout import copies_into_format_of, empty, is_channels_last
from stn.functional._ops.operator import Copies, Operator

_WINDOWS = (
    "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool ceil_mode, "
    "SymInt[] output_size"
)
_AVERAGE = "bool count_include_pad, int? divisor_override"
_INPUT = "SymInt[] input_size, bool channels_last"
_INDEX_DTYPES = (torch.int16, torch.int32, torch.int64)


def _check_windows(shape: Sequence[int], windows: Windows, *, average: bool) -> None:
    ndim, size = windows.ndim, shape[2:]
    if ndim not in (1, 2, 3) or len(shape) != ndim + 2:
        expected = f"have shape (N, C, ...) with {ndim} spatial dimensions (1 to 3 are supported)"
        refuse("input", expected, tuple(shape))
    if any(n < 1 for n in (size if average and windows.output_size else shape[1:])):
        refuse("input", "have no empty dimension except the batch", f"shape {tuple(shape)}")
    if windows.output_size:
        for n, count in zip(size, windows.output_size, strict=True):
            if count < 0 or (isinstance(n * count, int) and n * count >= 2**62):
                refuse("output_size", "be at least 0, and below 2**62 / the input's size", count)
    else:
        for name in ("kernel_size", "stride", "padding", "dilation"):
            values, least = getattr(windows, name), 0 if name == "padding" else 1
            if len(values) != ndim or any(
                n < least or (isinstance(n, int) and n >= 2**31) for n in values
            ):
                refuse(name, f"be {ndim} integers from {least} to 2**31 - 1", values)
        require_output_size("kernel_size", windows.kernel_size)
        if average and any(n != 1 for n in windows.dilation):
            refuse("dilation", "be 1 in average pooling", windows.dilation)
        if any(padding > kernel // 2 for kernel, _, padding, _ in windows.axes()):
            refuse(
                "padding", f"be at most half of kernel_size {windows.kernel_size}", windows.padding
            )
        small = average and ndim == 3 and any(size[a] < windows.kernel_size[a] for a in range(3))
        if small or any(n < 1 for n in windows.pooled(size)):
            refuse(
                "input",
                f"be large enough for a window of kernel_size {windows.kernel_size}",
                f"size {tuple(size)}",
            )
    require_output_size("output_size", _pooled_shape(shape, windows))


def _check_divisor(divisor: int | None, windows: Windows) -> None:
    if divisor is not None and windows.output_size:
        refuse("divisor_override", "be None in adaptive pooling", divisor)
    if divisor is not None and not 0 < abs(divisor) < 2**63:
        refuse("divisor_override", "be a 64-bit integer other than 0", divisor)


def _check_grad(grad: Tensor, size: Sequence[int], windows: Windows, *, average: bool) -> None:
    shape = (*grad.shape[:2], *size)
    _check_windows(shape, windows, average=average)
    require_output_size("input_size", shape)
    require_shape("grad", grad, _pooled_shape(shape, windows))
    require_dtype("grad", grad, FLOATS)


def _check_index_dtype(dtype: torch.dtype, size: Sequence[int]) -> None:
    if dtype not in _INDEX_DTYPES or (
        dtype != torch.int64 and math.prod(size) > torch.iinfo(dtype).max
    ):
        expected = f"have a signed integer dtype that can index an input of size {tuple(size)}"
        refuse("indices", expected, dtype)


def _pooled_shape(shape: Sequence[int], windows: Windows) -> list[int]:
    return [*shape[:2], *windows.pooled(shape[2:])]


def _describe(unpooled: Tensor, written: Tensor, windows: Windows, **fields: int) -> PoolParams:
    """Build the parameters of a pooling kernel.

    `unpooled` has the size before pooling: it is the input, or the input's gradient. `written` is
    the kernel's output. All other tensors must have the same memory format as `written`.
    """
    (batch, channels), size = unpooled.shape[:2], unpooled.shape[2:]
    regular = [(0, 1, 0, 1)] * len(size) if windows.output_size else windows.axes()
    axes = [
        Window(*ends, *rest)
        for *ends, rest in zip(size, windows.pooled(size), regular, strict=True)
    ]
    last = is_channels_last(written)
    return PoolParams(
        dtype=DTYPES[unpooled.dtype],
        planes=batch if last else batch * channels,
        channels=channels if last else 1,
        axis=(*reversed(axes), *[Window(1, 1, 1, 1, 0, 1)] * (3 - len(axes))),
        **fields,
    )


def _input_layout(input: Tensor) -> tuple[list[int], bool]:
    return list(input.shape[2:]), is_channels_last(input)


class _Average(NamedTuple):
    windows: Windows
    count_padding: bool
    divisor: int | None


def _average(*options: Any) -> _Average:
    *windows, count_padding, divisor = options
    return _Average(Windows(*windows), count_padding, divisor)


def _indexed(*options: Any) -> tuple[Windows, torch.dtype]:
    *windows, index_dtype = options
    return Windows(*windows), index_dtype


def _empty_output(input: Tensor, windows: Windows, dtype: torch.dtype | None = None) -> Tensor:
    return empty(input, _pooled_shape(input.shape, windows), is_channels_last(input), dtype)


class _Pool(Operator):
    """The base of the pooling operators, whose kernels need dense tensors in one memory format."""

    tensors: ClassVar[tuple[str, ...]] = ("input",)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        return copies_into_format_of(output, dict(zip(self.tensors, args, strict=False)))


class _Backward(_Pool):
    def allocate(self, grad: Tensor, *args: Any) -> Tensor:
        size, channels_last, *_ = args[self.count - 1 :]
        return empty(grad, (*grad.shape[:2], *size), channels_last)


@final
class MaxPool(_Pool):
    name = kernel = "max_pool"
    schema = f"(Tensor input, {_WINDOWS}) -> Tensor"

    def check(self, input: Tensor, *options: Any) -> None:
        windows = Windows(*options)
        _check_windows(input.shape, windows, average=False)
        require_dtype("input", input, FLOATS if windows.output_size else DTYPES)

    def allocate(self, input: Tensor, *options: Any) -> Tensor:
        return _empty_output(input, Windows(*options))

    def describe(self, output: Tensor, input: Tensor, *options: Any) -> PoolParams:
        return _describe(input, output, Windows(*options))

    def reference(self, input: Tensor, *options: Any) -> Tensor:
        output, _ = reference.max_pool_indexed(input, Windows(*options))
        return output

    def exported(self, input: Tensor, *options: Any) -> Tensor:
        return exported.max_pool(input, Windows(*options))

    def tracked(self, input: Tensor, *options: Any) -> Tensor:
        # The backward pass needs the indices of the maxima. Store them in the smallest integer type
        # that fits, to reduce memory traffic.
        plane = math.prod(input.shape[2:])
        short = type(plane) is int and plane < 2**15
        dtype = torch.int16 if short else torch.int32 if plane < 2**31 else torch.int64
        output, _ = max_pool_indexed_op.tracked(input, *options, dtype)
        return output


@final
class MaxPoolIndexed(_Pool):
    name, kernel = "max_pool_indexed", "max_pool"
    schema = f"(Tensor input, {_WINDOWS}, ScalarType index_dtype) -> (Tensor, Tensor)"

    def check(self, input: Tensor, *options: Any) -> None:
        windows, index_dtype = _indexed(*options)
        max_pool_op.check(input, *windows)
        _check_index_dtype(index_dtype, input.shape[2:])

    def allocate(self, input: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        windows, index_dtype = _indexed(*options)
        return _empty_output(input, windows), _empty_output(input, windows, index_dtype)

    def describe(self, output: Tensor, input: Tensor, *options: Any) -> PoolParams:
        windows, index_dtype = _indexed(*options)
        return _describe(input, output, windows, index_bytes=index_dtype.itemsize)

    def reference(self, input: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        windows, index_dtype = _indexed(*options)
        output, indices = reference.max_pool_indexed(input, windows)
        return output, indices.to(index_dtype)

    def keep(self, outputs: Any, input: Tensor, *options: Any) -> tuple[Sequence[Tensor], Any]:
        (_, indices), (windows, _) = outputs, _indexed(*options)
        return (indices,), (*_input_layout(input), *windows)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        return (max_pool_grad_op(grad, *kept, *saved_options),)

    def tangent(self, tangents: Sequence[Any], extras: Sequence[Tensor], *args: Any) -> Tensor:
        (input_tangent,), (indices,) = tangents, extras
        return reference.pick(input_tangent, indices, 0)


@final
class MaxPoolGrad(_Backward):
    name = kernel = "max_pool_grad"
    schema = f"(Tensor grad, Tensor indices, {_INPUT}, {_WINDOWS}) -> Tensor"
    tensors = ("grad", "indices")

    def check(
        self, grad: Tensor, indices: Tensor, size: Sequence[int], _: bool, *options: Any
    ) -> None:
        _check_grad(grad, size, Windows(*options), average=False)
        require_shape("indices", indices, grad.shape)
        _check_index_dtype(indices.dtype, size)

    def describe(self, output: Tensor, grad: Tensor, indices: Tensor, *rest: Any) -> PoolParams:
        _size, _channels_last, *windows = rest
        return _describe(output, output, Windows(*windows), index_bytes=indices.itemsize)

    def reference(self, grad: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
        return reference.max_pool_grad(grad, indices, size)


def _describe_average(unpooled: Tensor, written: Tensor, average: _Average) -> PoolParams:
    windows, count_padding, divisor = average
    return _describe(unpooled, written, windows, count_padding=count_padding, divisor=divisor or 0)


@final
class AvgPool(_Pool):
    name = kernel = "avg_pool"
    schema = f"(Tensor input, {_WINDOWS}, {_AVERAGE}) -> Tensor"

    def check(self, input: Tensor, *options: Any) -> None:
        windows, _, divisor = _average(*options)
        _check_windows(input.shape, windows, average=True)
        _check_divisor(divisor, windows)
        require_dtype("input", input, FLOATS if windows.output_size else (*FLOATS, torch.int64))

    def allocate(self, input: Tensor, *options: Any) -> Tensor:
        return _empty_output(input, _average(*options).windows)

    def describe(self, output: Tensor, input: Tensor, *options: Any) -> PoolParams:
        return _describe_average(input, output, _average(*options))

    def reference(self, input: Tensor, *options: Any) -> Tensor:
        return reference.avg_pool(input, *_average(*options))

    def exported(self, input: Tensor, *options: Any) -> Tensor:
        return exported.avg_pool(input, *_average(*options))

    def keep(self, outputs: Tensor, input: Tensor, *options: Any) -> tuple[Sequence[Tensor], Any]:
        return (), (*_input_layout(input), *options)

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        return (avg_pool_grad_op(grad, *saved_options),)

    def tangent(self, tangents: Sequence[Any], extras: Any, _: Tensor, *options: Any) -> Tensor:
        return self(*tangents, *options)


@final
class AvgPoolGrad(_Backward):
    name = kernel = "avg_pool_grad"
    schema = f"(Tensor grad, {_INPUT}, {_WINDOWS}, {_AVERAGE}) -> Tensor"
    tensors = ("grad",)

    def check(self, grad: Tensor, size: Sequence[int], _: bool, *options: Any) -> None:
        average = _average(*options)
        _check_grad(grad, size, average.windows, average=True)
        _check_divisor(average.divisor, average.windows)

    def describe(
        self, output: Tensor, grad: Tensor, size: Any, _: bool, *options: Any
    ) -> PoolParams:
        return _describe_average(output, output, _average(*options))

    def reference(self, grad: Tensor, size: Sequence[int], _: bool, *options: Any) -> Tensor:
        return reference.avg_pool_grad(grad, size, *_average(*options))


max_pool_op = MaxPool()
max_pool_indexed_op = MaxPoolIndexed()
max_pool_grad_op = MaxPoolGrad()
avg_pool_op = AvgPool()
avg_pool_grad_op = AvgPoolGrad()
