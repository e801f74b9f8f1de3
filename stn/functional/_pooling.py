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
    """Apply 1D max pooling, as `torch.nn.functional.max_pool1d` does.

    A window that holds only padding gives the value -inf, the index -1 and no gradient. This
    differs from torch, which returns an out-of-range index for such a window.

    Args:
        input: A floating-point tensor of shape (N, C, L) or (C, L), with any strides.
        kernel_size: The window's size in elements.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, L') or (C, L'). With `return_indices`, a tuple
        of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import max_pool1d
        >>> x = torch.arange(4.0).view(1, 1, 4)
        >>> max_pool1d(x, 2).flatten().tolist()
        [1.0, 3.0]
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
    """Apply 2D max pooling, as `torch.nn.functional.max_pool2d` does.

    A window that holds only padding gives the value -inf, the index -1 and no gradient. This
    differs from torch, which returns an out-of-range index for such a window.

    Args:
        input: A floating-point tensor of shape (N, C, H, W) or (C, H, W), with any strides.
        kernel_size: The window's size in elements: one number, or one per spatial axis.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, H', W') or (C, H', W'). With `return_indices`, a
        tuple of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import max_pool2d
        >>> x = torch.arange(8.0).view(1, 1, 2, 4)
        >>> max_pool2d(x, 2).flatten().tolist()
        [5.0, 7.0]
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
    """Apply 3D max pooling, as `torch.nn.functional.max_pool3d` does.

    A window that holds only padding gives the value -inf, the index -1 and no gradient. This
    differs from torch, which returns an out-of-range index for such a window.

    Args:
        input: A floating-point tensor of shape (N, C, D, H, W) or (C, D, H, W), with any strides.
        kernel_size: The window's size in elements: one number, or one per spatial axis.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, D', H', W') or (C, D', H', W'). With
        `return_indices`, a tuple of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import max_pool3d
        >>> x = torch.arange(16.0).view(1, 1, 2, 2, 4)
        >>> max_pool3d(x, 2).flatten().tolist()
        [13.0, 15.0]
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
    """Apply 1D average pooling, as `torch.nn.functional.avg_pool1d` does.

    The result equals torch's up to rounding. Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, L) or (C, L), with any strides.
        kernel_size: The window's size in elements.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        count_include_pad: Whether the zeros of the padding count in the mean.

    Returns:
        The mean of each window, of shape (N, C, L') or (C, L').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import avg_pool1d
        >>> x = torch.arange(4.0).view(1, 1, 4)
        >>> avg_pool1d(x, 2).flatten().tolist()
        [0.5, 2.5]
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
    """Apply 2D average pooling, as `torch.nn.functional.avg_pool2d` does.

    The result equals torch's up to rounding. Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, H, W) or (C, H, W), with any strides.
        kernel_size: The window's size in elements: one number, or one per spatial axis.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        count_include_pad: Whether the zeros of the padding count in the mean.
        divisor_override: If given, each window's sum is divided by this integer instead of by the
            number of elements.

    Returns:
        The mean of each window, of shape (N, C, H', W') or (C, H', W').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import avg_pool2d
        >>> x = torch.arange(8.0).view(1, 1, 2, 4)
        >>> avg_pool2d(x, 2).flatten().tolist()
        [2.5, 4.5]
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
    """Apply 3D average pooling, as `torch.nn.functional.avg_pool3d` does.

    The result equals torch's up to rounding. Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, D, H, W) or (C, D, H, W), with any strides.
        kernel_size: The window's size in elements: one number, or one per spatial axis.
        stride: The distance between windows in elements. The default is `kernel_size`.
        padding: The number of elements added at both ends of each spatial axis, at most half of
            `kernel_size`.
        ceil_mode: Whether to keep a last window that extends past the end of the input.
        count_include_pad: Whether the zeros of the padding count in the mean.
        divisor_override: If given, each window's sum is divided by this integer instead of by the
            number of elements.

    Returns:
        The mean of each window, of shape (N, C, D', H', W') or (C, D', H', W').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, if an option is invalid, or if
            the input is too small for even one window.

    Examples:
        >>> import torch
        >>> from stn.functional import avg_pool3d
        >>> x = torch.arange(16.0).view(1, 1, 2, 2, 4)
        >>> avg_pool3d(x, 2).flatten().tolist()
        [6.5, 8.5]
    """
    windows = _regular(3, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(3, input, windows, count_include_pad, divisor_override)


@replayed
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Apply 1D adaptive max pooling, as `torch.nn.functional.adaptive_max_pool1d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m).

    Args:
        input: A floating-point tensor of shape (N, C, L) or (C, L), with any strides.
        output_size: The output's spatial size. It may exceed the input's size. None keeps the
            input's size.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, L') or (C, L'). With `return_indices`, a tuple
        of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_max_pool1d
        >>> x = torch.arange(4.0).view(1, 1, 4)
        >>> adaptive_max_pool1d(x, 2).flatten().tolist()
        [1.0, 3.0]
    """
    return _max_pool(1, input, _adaptive(1, input, output_size), return_indices)


@replayed
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Apply 2D adaptive max pooling, as `torch.nn.functional.adaptive_max_pool2d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m).

    Args:
        input: A floating-point tensor of shape (N, C, H, W) or (C, H, W), with any strides.
        output_size: The output's spatial size: one number, or one per spatial axis. It may exceed
            the input's size. None keeps the input's size.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, H', W') or (C, H', W'). With `return_indices`, a
        tuple of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_max_pool2d
        >>> x = torch.arange(8.0).view(1, 1, 2, 4)
        >>> adaptive_max_pool2d(x, (1, 2)).flatten().tolist()
        [5.0, 7.0]
    """
    return _max_pool(2, input, _adaptive(2, input, output_size), return_indices)


@replayed
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Apply 3D adaptive max pooling, as `torch.nn.functional.adaptive_max_pool3d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m).

    Args:
        input: A floating-point tensor of shape (N, C, D, H, W) or (C, D, H, W), with any strides.
        output_size: The output's spatial size: one number, or one per spatial axis. It may exceed
            the input's size. None keeps the input's size.
        return_indices: Whether to also return the position of each maximum, as an int64 index into
            the input's flattened spatial dimensions.

    Returns:
        The maximum of each window, of shape (N, C, D', H', W') or (C, D', H', W'). With
        `return_indices`, a tuple of the maxima and their indices.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_max_pool3d
        >>> x = torch.arange(16.0).view(1, 1, 2, 2, 4)
        >>> adaptive_max_pool3d(x, (1, 1, 2)).flatten().tolist()
        [13.0, 15.0]
    """
    return _max_pool(3, input, _adaptive(3, input, output_size), return_indices)


@replayed
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Apply 1D adaptive average pooling, as `torch.nn.functional.adaptive_avg_pool1d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m). Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, L) or (C, L), with any strides.
        output_size: The output's spatial size. It may exceed the input's size. None keeps the
            input's size.

    Returns:
        The mean of each window, of shape (N, C, L') or (C, L').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_avg_pool1d
        >>> x = torch.arange(4.0).view(1, 1, 4)
        >>> adaptive_avg_pool1d(x, 2).flatten().tolist()
        [0.5, 2.5]
    """
    return _avg_pool(1, input, _adaptive(1, input, output_size), False, None)


@replayed
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Apply 2D adaptive average pooling, as `torch.nn.functional.adaptive_avg_pool2d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m). Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, H, W) or (C, H, W), with any strides.
        output_size: The output's spatial size: one number, or one per spatial axis. It may exceed
            the input's size. None keeps the input's size.

    Returns:
        The mean of each window, of shape (N, C, H', W') or (C, H', W').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_avg_pool2d
        >>> x = torch.arange(8.0).view(1, 1, 2, 4)
        >>> adaptive_avg_pool2d(x, (1, 2)).flatten().tolist()
        [2.5, 4.5]
    """
    return _avg_pool(2, input, _adaptive(2, input, output_size), False, None)


@replayed
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Apply 3D adaptive average pooling, as `torch.nn.functional.adaptive_avg_pool3d` does.

    When an axis of n elements is pooled to size m, window i starts at floor(i * n / m) and ends
    before ceil((i + 1) * n / m). Half-precision inputs are summed in float32.

    Args:
        input: A floating-point tensor of shape (N, C, D, H, W) or (C, D, H, W), with any strides.
        output_size: The output's spatial size: one number, or one per spatial axis. It may exceed
            the input's size. None keeps the input's size.

    Returns:
        The mean of each window, of shape (N, C, D', H', W') or (C, D', H', W').

    Raises:
        ValueError: If the input has an unsupported shape or dtype, or `output_size` is negative.

    Examples:
        >>> import torch
        >>> from stn.functional import adaptive_avg_pool3d
        >>> x = torch.arange(16.0).view(1, 1, 2, 2, 4)
        >>> adaptive_avg_pool3d(x, (1, 1, 2)).flatten().tolist()
        [6.5, 8.5]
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
        arguments.refuse("output_size", f"be one integer or {ndim} integers", output_size)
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
        input = arguments.float32_under_cpu_autocast(input)
    if return_indices:
        return max_pool_indexed_op(input, *windows, torch.int64)
    return max_pool_op(input, *windows)


def _avg_pool(
    ndim: int, input: Tensor, windows: _Windows, count_padding: bool, divisor: int | None
) -> Tensor:
    if not _is_batched(ndim, input):
        return _avg_pool(ndim, input.unsqueeze(0), windows, count_padding, divisor).squeeze(0)
    if ndim == 3:
        input = arguments.float32_under_cpu_autocast(input)
    if divisor is not None:
        divisor = arguments.integer("divisor_override", divisor)
    return avg_pool_op(input, *windows, bool(count_padding), divisor)
