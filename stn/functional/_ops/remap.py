"""The operators that implement `pad` and `flip`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import DTYPES, MAX_RANK, Padding, RemapParams
from stn.backends._specs import FLOATS, Number, PadAxis, pad_amounts
from stn.backends.reference import remap as reference
from stn.functional import _arguments as arguments
from stn.functional._arguments import refuse
from stn.functional._ops.layout import copies_into_format_of, empty, is_channels_last
from stn.functional._ops.operator import Copies, Operator

_MODES = {padding.name.lower(): padding for padding in Padding}


def _describe(axes: list[PadAxis], dense: Tensor, **fields: Any) -> RemapParams:
    """Build the kernel's parameters, with the axes sorted by their strides in `dense`.

    Adjacent axes that can be copied as one block are merged.
    """
    joined: list[PadAxis] = []
    # Sort the axes by stride. An axis of size 1 has the same stride as its neighbor, so break such
    # ties with the axis order of the memory format of `dense`. The order of the tied axes matters
    # in the backward pass of `pad`: an axis of size 1 in `dense` may be longer in the incoming
    # gradient, which includes the padding.
    innermost = 1 if is_channels_last(dense) else None
    for dim in sorted(range(dense.dim()), key=lambda d: (dense.stride(d), d != innermost, -d)):
        axis = axes[dim]
        if axis.whole and axis.size == 1:
            continue
        inner = joined[-1] if joined else None
        if inner and inner.whole and axis.whole and axis.stride == inner.stride * inner.size:
            joined[-1] = PadAxis(inner.size * axis.size, inner.size * axis.size, 0, inner.stride)
        else:
            joined.append(axis)
    if len(joined) > MAX_RANK:
        refuse("input", f"have at most {MAX_RANK} dimensions that can't be merged", len(joined))
    joined = joined or [PadAxis(1, 1, 0, 1)]
    return RemapParams(element_bytes=dense.itemsize, rank=len(joined), axis=tuple(joined), **fields)


def _padded_shape(shape: Sequence[int], pad: Sequence[int]) -> list[int]:
    return [n + sum(ends) for n, ends in zip(shape, pad_amounts(len(shape), pad), strict=True)]


def _check_pad(shape: Sequence[int], pad: Sequence[int], mode: str) -> None:
    arguments.require_choice("mode", mode, _MODES)
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        expected = f"hold (before, after) pairs for at most the input's {len(shape)} dimensions"
        refuse("pad", expected, pad)
    if any(isinstance(amount, int) and abs(amount) >= 2**58 for amount in pad):
        refuse("pad", "hold amounts below 2**58", pad)
    for n, (before, after) in zip(shape, pad_amounts(len(shape), pad), strict=True):
        kept = n + min(before, 0) + min(after, 0) if mode in ("constant", "circular") else n
        if kept < 0 or n + before + after < 0:
            refuse("pad", f"not crop more elements than the input's shape {tuple(shape)} has", pad)
        if kept == 0 and n + before + after > 0 and mode != "constant":
            expected = (
                f"leave at least one element along each axis of shape {tuple(shape)}, for {mode} "
                "padding to repeat"
            )
            refuse("pad", expected, pad)
    arguments.require_output_size("pad", _padded_shape(shape, pad))


def _pad_axes(input: Tensor, pad: Sequence[int]) -> list[PadAxis]:
    ends = pad_amounts(input.dim(), pad)
    return [
        PadAxis(n, n + sum(ends[d]), ends[d][0], input.stride(d)) for d, n in enumerate(input.shape)
    ]


def _crops(pad: Sequence[int]) -> tuple[list[int], list[int]]:
    """Split `pad` into two lists that add up to it: amounts <= 0 (crops), and amounts >= 0."""
    return [min(amount, 0) for amount in pad], [max(amount, 0) for amount in pad]


@final
class Pad(Operator):
    name, kernel, by_batch = "pad", "remap", False
    schema = "(Tensor input, SymInt[] pad, str mode, Scalar value) -> Tensor"
    tensors = ("input",)

    def check(self, input: Tensor, pad: Sequence[int], mode: str, value: Number) -> None:
        _check_pad(input.shape, pad, mode)
        if mode != "constant" and value != 0:
            refuse("value", f"be left out in {mode} mode", value)
        arguments.require_storable("value", value, input.dtype)

    def allocate(self, input: Tensor, pad: Sequence[int], *_: Any) -> Tensor:
        return empty(input, _padded_shape(input.shape, pad), is_channels_last(input))

    def describe(self, output: Tensor, input: Tensor, *options: Any) -> RemapParams:
        pad, mode, value = options
        offset = 0
        if mode == "circular":  # circular padding crops first, then wraps the remaining elements
            crop, pad = _crops(pad)
            start = input.storage_offset()
            for dim, (before, after) in enumerate(pad_amounts(input.dim(), crop)):
                input = input.narrow(dim, -before, input.shape[dim] + before + after)
            offset = int(input.storage_offset() - start)
        return _describe(
            _pad_axes(input, pad),
            output,
            padding=_MODES[mode],
            offset=offset,
            value=struct.unpack("2q", bytes(_constant(value, input.dtype)).ljust(16, b"\0")),
        )

    def reference(self, *args: Any) -> Tensor:
        return reference.pad(*args)

    def keep(self, outputs: Tensor, input: Tensor, *options: Any) -> tuple[Sequence[Tensor], Any]:
        pad, mode, _ = options
        return (), (pad, mode, is_channels_last(input))

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        pad, mode, channels_last = saved_options
        if mode == "constant":
            return (self(grad, [-amount for amount in pad], mode, 0),)
        if grad.is_complex():
            parts = [
                self.backward(part, needed, kept, saved_options)[0]
                for part in (grad.real, grad.imag)
            ]
            return (torch.complex(*parts),)
        if mode == "circular" and any(amount < 0 for amount in pad):
            crop, wrap = _crops(pad)
            folded = fold_op(grad, wrap, mode, channels_last)
            return (self(folded, [-amount for amount in crop], "constant", 0),)
        return (fold_op(grad, pad, mode, channels_last),)

    def tangent(self, tangents: Sequence[Any], extras: Any, *args: Any) -> Tensor:
        _, pad, mode, _ = args
        return self(*tangents, pad, mode, 0)

    def batched(self, size: int, dims: Sequence[Any], input: Tensor, *options: Any) -> Tensor:
        (dim,), (pad, mode, value) = dims, options
        _check_pad(input.movedim(dim, 0).shape[1:], pad, mode)
        return self(input.movedim(dim, 0), pad, mode, value)


def _constant(value: Number, dtype: torch.dtype) -> list[int]:
    """Return the bytes that represent `value` in `dtype`."""
    if not dtype.is_complex:
        value = value.real if dtype.is_floating_point or dtype == torch.bool else int(value.real)
    return torch.tensor([value], dtype=dtype, device="cpu").view(torch.uint8).tolist()


@final
class Fold(Operator):
    """The gradient of `pad` in every mode except "constant".

    Such padding copies an input element to several outputs, so the element's gradient is the
    sum of those outputs' gradients.
    """

    name = kernel = "fold"
    schema = "(Tensor grad, SymInt[] pad, str mode, bool channels_last) -> Tensor"
    tensors = ("grad",)

    @staticmethod
    def _shape(grad: Tensor, pad: Sequence[int]) -> list[int]:
        return _padded_shape(grad.shape, [-amount for amount in pad])

    def check(self, grad: Tensor, pad: Sequence[int], mode: str, _: bool) -> None:
        arguments.require_dtype("grad", grad, FLOATS)
        if len(pad) % 2 or len(pad) > 2 * grad.dim() or any(n < 0 for n in self._shape(grad, pad)):
            expected = f"hold (before, after) pairs that can give the shape {tuple(grad.shape)}"
            refuse("pad", expected, pad)
        _check_pad(self._shape(grad, pad), pad, mode)
        arguments.require_output_size("pad", self._shape(grad, pad))
        if mode == "constant" or (mode == "circular" and any(amount < 0 for amount in pad)):
            expected = "not be 'constant', and must not be 'circular' if any pad amount is negative"
            refuse("mode", expected, f"{mode!r} with pad {pad}")

    def allocate(self, grad: Tensor, pad: Sequence[int], _: str, channels_last: bool) -> Tensor:
        return empty(grad, self._shape(grad, pad), channels_last)

    def rearrange(self, output: Tensor, grad: Tensor, *_: Any) -> Copies:
        return copies_into_format_of(output, {"grad": grad})

    def describe(self, output: Tensor, grad: Tensor, *options: Any) -> RemapParams:
        pad, mode, _ = options
        axes = _pad_axes(output, pad)
        return _describe(axes, output, dtype=DTYPES[grad.dtype], padding=_MODES[mode])

    def reference(self, grad: Tensor, pad: Sequence[int], mode: str, _: bool) -> Tensor:
        return reference.fold(grad, self._shape(grad, pad), pad, mode)

    def batched(self, size: int, dims: Sequence[Any], grad: Tensor, *options: Any) -> Tensor:
        (dim,), (pad, mode, _) = dims, options
        return self(grad.movedim(dim, 0), pad, mode, False)


@final
class Flip(Operator):
    name, kernel, by_batch = "flip", "remap", False
    schema = "(Tensor input, int[] dims) -> Tensor"
    tensors = ("input",)

    @staticmethod
    def _wrapped(rank: int, dims: Sequence[int]) -> list[int]:
        rank = max(rank, 1)  # torch lets a scalar be flipped along 0 or -1
        if any(not -rank <= dim < rank for dim in dims):
            refuse("dims", f"lie from {-rank} to {rank - 1}", dims, arguments.DimensionError)
        wrapped = [dim % rank for dim in dims]
        if len(set(wrapped)) < len(wrapped):
            refuse("dims", "name each dimension at most once", dims)
        return wrapped

    def check(self, input: Tensor, dims: Sequence[int]) -> None:
        self._wrapped(input.dim(), dims)

    def allocate(self, input: Tensor, _: Sequence[int]) -> Tensor:
        return torch.empty_like(input)

    def describe(self, output: Tensor, input: Tensor, dims: Sequence[int]) -> RemapParams:
        axes, offset = _pad_axes(input, ()), 0
        for dim in self._wrapped(input.dim(), dims) if axes else ():
            offset += (axes[dim].size - 1) * axes[dim].stride
            axes[dim] = axes[dim]._replace(stride=-axes[dim].stride)
        return _describe(axes, output, offset=offset)

    def reference(self, input: Tensor, dims: Sequence[int]) -> Tensor:
        return input.flip(tuple(dims))

    def keep(self, outputs: Tensor, _: Tensor, dims: Any) -> tuple[Sequence[Tensor], Any]:
        return (), dims

    def backward(
        self, grad: Tensor, needed: Any, kept: Any, saved_options: Any
    ) -> Sequence[Tensor]:
        return (self(grad, saved_options),)

    def tangent(self, tangents: Sequence[Any], extras: Any, _: Tensor, dims: Any) -> Tensor:
        return self(*tangents, dims)

    def batched(
        self, size: int, dims: Sequence[Any], input: Tensor, flipped: Sequence[int]
    ) -> Tensor:
        (mapped,), wrapped = dims, self._wrapped(input.dim() - 1, flipped)
        return self(input.movedim(mapped, 0), [dim + 1 for dim in wrapped if input.dim() > 1])


pad_op = Pad()
fold_op = Fold()
flip_op = Flip()
