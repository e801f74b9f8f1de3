"""Maximum and average pooling, regular and adaptive, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stn.functional import _arguments as arguments
from stn.functional._ops.pool import avg_pool_op, max_pool_indexed_op, max_pool_op
from stn.functional._ops.replay import replayed

Size = int | Sequence[int]
OutputSize = int | None | Sequence[int | None]
_Windows = tuple[list[int], list[int], list[int], list[int], bool, list[int]]


@replayed
def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, as `torch.nn.functional.max_pool1d`.

    A window that holds only padding gives -inf, the index -1 and no gradient, where torch's index
    is out of range.

    Args:
        input: (N, C, L), or without N. Floating, with any strides.
        kernel_size: The window's size.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        dilation: The step between a window's members.
        ceil_mode: Keep a last window that reaches past the end.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, L'), or that and the indices.
    """
    return _max_pool(
        1, input, _regular(1, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


@replayed
def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, as `torch.nn.functional.max_pool2d`.

    A window that holds only padding gives -inf, the index -1 and no gradient, where torch's index
    is out of range.

    Args:
        input: (N, C, H, W), or without N. Floating, with any strides.
        kernel_size: The window's size. One number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        dilation: The step between a window's members.
        ceil_mode: Keep a last window that reaches past the end.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, H', W'), or that and the indices.
    """
    return _max_pool(
        2, input, _regular(2, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


@replayed
def max_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, as `torch.nn.functional.max_pool3d`.

    A window that holds only padding gives -inf, the index -1 and no gradient, where torch's index
    is out of range.

    Args:
        input: (N, C, D, H, W), or without N. Floating, with any strides.
        kernel_size: The window's size. One number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        dilation: The step between a window's members.
        ceil_mode: Keep a last window that reaches past the end.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, D', H', W'), or that and the indices.
    """
    return _max_pool(
        3, input, _regular(3, kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


@replayed
def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window, as `torch.nn.functional.avg_pool1d` up to rounding.

    Args:
        input: (N, C, L), or without N. Floating, with any strides.
        kernel_size: The window's size.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: Whether the padding's zeros count in the mean.

    Returns:
        (N, C, L'). Half precision is summed in float32.
    """
    windows = _regular(1, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(1, input, windows, count_include_pad, None)


@replayed
def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, as `torch.nn.functional.avg_pool2d` up to rounding.

    Args:
        input: (N, C, H, W), or without N. Floating, with any strides.
        kernel_size: The window's size. One number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: Whether the padding's zeros count in the mean.
        divisor_override: Divide each sum by this instead.

    Returns:
        (N, C, H', W'). Half precision is summed in float32.
    """
    windows = _regular(2, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(2, input, windows, count_include_pad, divisor_override)


@replayed
def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, as `torch.nn.functional.avg_pool3d` up to rounding.

    Args:
        input: (N, C, D, H, W), or without N. Floating, with any strides.
        kernel_size: The window's size. One number, or one for each axis.
        stride: The step between windows, by default `kernel_size`.
        padding: Added at both ends, up to half the window.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: Whether the padding's zeros count in the mean.
        divisor_override: Divide each sum by this instead.

    Returns:
        (N, C, D', H', W'). Half precision is summed in float32.
    """
    windows = _regular(3, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(3, input, windows, count_include_pad, divisor_override)


@replayed
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maximum of each of so many windows, as `torch.nn.functional.adaptive_max_pool1d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, L), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, L'), or that and the indices.
    """
    return _max_pool(1, input, _adaptive(1, input, output_size), return_indices)


@replayed
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maximum of each of so many windows, as `torch.nn.functional.adaptive_max_pool2d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, H, W), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.
            One number, or one for each axis.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, H', W'), or that and the indices.
    """
    return _max_pool(2, input, _adaptive(2, input, output_size), return_indices)


@replayed
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maximum of each of so many windows, as `torch.nn.functional.adaptive_max_pool3d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, D, H, W), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.
            One number, or one for each axis.
        return_indices: Also return each maximum's place in its flattened plane, as int64.

    Returns:
        (N, C, D', H', W'), or that and the indices.
    """
    return _max_pool(3, input, _adaptive(3, input, output_size), return_indices)


@replayed
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of so many windows, as `torch.nn.functional.adaptive_avg_pool1d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, L), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.

    Returns:
        (N, C, L'). Half precision is summed in float32.
    """
    return _avg_pool(1, input, _adaptive(1, input, output_size), False, None)


@replayed
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of so many windows, as `torch.nn.functional.adaptive_avg_pool2d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, H, W), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.
            One number, or one for each axis.

    Returns:
        (N, C, H', W'). Half precision is summed in float32.
    """
    return _avg_pool(2, input, _adaptive(2, input, output_size), False, None)


@replayed
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of so many windows, as `torch.nn.functional.adaptive_avg_pool3d`.

    Of n elements in m windows, window i runs from floor(i n / m) to before ceil((i + 1) n / m).

    Args:
        input: (N, C, D, H, W), or without N. Floating, with any strides.
        output_size: How many windows, which may be more than the elements. None keeps the size.
            One number, or one for each axis.

    Returns:
        (N, C, D', H', W'). Half precision is summed in float32.
    """
    return _avg_pool(3, input, _adaptive(3, input, output_size), False, None)


def _regular(
    ndim: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> _Windows:
    kernel = arguments.per_axis("kernel_size", kernel_size, ndim)
    unset = stride is None or (isinstance(stride, (tuple, list)) and not stride)
    return (
        kernel,
        kernel if unset else arguments.per_axis("stride", stride, ndim),
        arguments.per_axis("padding", padding, ndim),
        arguments.per_axis("dilation", dilation, ndim),
        bool(ceil_mode),
        [],
    )


def _adaptive(ndim: int, input: Tensor, output_size: OutputSize) -> _Windows:
    _is_batched(ndim, input)
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * ndim
    if len(sizes) != ndim:
        arguments.refuse("output_size", f"be one integer or {ndim}", output_size)
    given = [input.shape[a - ndim] if n is None else n for a, n in enumerate(sizes)]
    return [], [], [], [], False, arguments.integers("output_size", given)


def _is_batched(ndim: int, input: Tensor) -> bool:
    arguments.require_tensor("input", input)
    rank = input.dim()
    if rank != ndim + 2 and rank != ndim + 1:
        expected = f"have {ndim + 2} dimensions, or {ndim + 1} without a batch"
        arguments.refuse("input", expected, f"shape {tuple(input.shape)}")
    return rank == ndim + 2


def _max_pool(ndim: int, input: Tensor, windows: _Windows, return_indices: bool) -> Any:
    if not _is_batched(ndim, input):
        result = _max_pool(ndim, input.unsqueeze(0), windows, return_indices)
        return (result[0].squeeze(0), result[1].squeeze(0)) if return_indices else result.squeeze(0)
    if ndim == 3 and (windows[-1] or not return_indices):
        input = arguments.single_under_cpu_autocast(input)
    if return_indices:
        return max_pool_indexed_op(input, *windows, torch.int64)
    return max_pool_op(input, *windows)


def _avg_pool(
    ndim: int, input: Tensor, windows: _Windows, count_padding: bool, divisor: int | None
) -> Tensor:
    if not _is_batched(ndim, input):
        return _avg_pool(ndim, input.unsqueeze(0), windows, count_padding, divisor).squeeze(0)
    if ndim == 3:
        input = arguments.single_under_cpu_autocast(input)
    if divisor is not None:
        divisor = arguments.integer("divisor_override", divisor)
    return avg_pool_op(input, *windows, bool(count_padding), divisor)
