"""An `nn.Module` class for each pooling and padding operator.

If `torch.nn` has a class of the same name, our class is a subclass of it. The subclass has the same
arguments and `repr`, and passes `isinstance` checks. Only the kernel that it calls differs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch.nn.functional as F  # noqa: F401 (TorchScript looks up `F` here; see `_Scriptable`)
from torch import Tensor, nn

import stn.functional as SF


class _Scriptable(nn.Module):
    """A base class that makes TorchScript compile torch's own `forward` instead of stn's.

    TorchScript cannot compile stn's operators. It finds a method's source code by following the
    method's `__wrapped__` attribute. So if a subclass has the same name as a `torch.nn` class, its
    `forward.__wrapped__` is set to the `forward` of that `torch.nn` class.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__ and (torch_class := getattr(nn, cls.__name__, None)):
            own_forward = cls.forward

            @functools.wraps(torch_class.forward)
            def forward(self: Any, input: Tensor) -> Any:
                return own_forward(self, input)

            cls.forward = forward  # type: ignore[method-assign]


class _Kernel(_Scriptable):
    """A module that calls the function of `stn.functional` whose name is in `_function`.

    The attributes that `_arguments` lists are passed to the function as keyword arguments.
    """

    _function: ClassVar[str]
    _arguments: ClassVar[tuple[str, ...]]

    def forward(self, input: Tensor) -> Any:
        function: Callable[..., Any] = getattr(SF, self._function)
        return function(input, **{name: getattr(self, name) for name in self._arguments})


class _MaxPool(_Kernel):
    _arguments = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


class _AvgPool(_Kernel):
    _arguments: ClassVar[tuple[str, ...]] = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )


class _AdaptiveMaxPool(_Kernel):
    _arguments = ("output_size", "return_indices")


class _AdaptiveAvgPool(_Kernel):
    _arguments = ("output_size",)


class _Pad(_Scriptable):
    _mode: ClassVar[str]
    padding: Any

    def forward(self, input: Tensor) -> Tensor:
        return SF.pad(input, self.padding, self._mode, getattr(self, "value", None))


class _ConstantPad(_Pad):
    _mode = "constant"


class _ReflectionPad(_Pad):
    _mode = "reflect"


class _ReplicationPad(_Pad):
    _mode = "replicate"


class _CircularPad(_Pad):
    _mode = "circular"


class _SymmetricPad(_Pad):
    _mode = "symmetric"
    _sides: ClassVar[int]

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = (padding,) * self._sides if isinstance(padding, int) else tuple(padding)
        if len(self.padding) != self._sides:
            raise ValueError(
                f"padding must be one integer or {self._sides} integers, got {padding!r}"
            )

    def extra_repr(self) -> str:
        return str(self.padding)


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """A drop-in replacement for `torch.nn.MaxPool1d` that runs on stn's kernels."""

    _function = "max_pool1d"


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """A drop-in replacement for `torch.nn.MaxPool2d` that runs on stn's kernels."""

    _function = "max_pool2d"


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """A drop-in replacement for `torch.nn.MaxPool3d` that runs on stn's kernels."""

    _function = "max_pool3d"


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """A drop-in replacement for `torch.nn.AvgPool1d` that runs on stn's kernels."""

    _function = "avg_pool1d"
    _arguments = _AvgPool._arguments[:-1]


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """A drop-in replacement for `torch.nn.AvgPool2d` that runs on stn's kernels."""

    _function = "avg_pool2d"


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """A drop-in replacement for `torch.nn.AvgPool3d` that runs on stn's kernels."""

    _function = "avg_pool3d"


class AdaptiveMaxPool1d(_AdaptiveMaxPool, nn.AdaptiveMaxPool1d):
    """A drop-in replacement for `torch.nn.AdaptiveMaxPool1d` that runs on stn's kernels."""

    _function = "adaptive_max_pool1d"


class AdaptiveMaxPool2d(_AdaptiveMaxPool, nn.AdaptiveMaxPool2d):
    """A drop-in replacement for `torch.nn.AdaptiveMaxPool2d` that runs on stn's kernels."""

    _function = "adaptive_max_pool2d"


class AdaptiveMaxPool3d(_AdaptiveMaxPool, nn.AdaptiveMaxPool3d):
    """A drop-in replacement for `torch.nn.AdaptiveMaxPool3d` that runs on stn's kernels."""

    _function = "adaptive_max_pool3d"


class AdaptiveAvgPool1d(_AdaptiveAvgPool, nn.AdaptiveAvgPool1d):
    """A drop-in replacement for `torch.nn.AdaptiveAvgPool1d` that runs on stn's kernels."""

    _function = "adaptive_avg_pool1d"


class AdaptiveAvgPool2d(_AdaptiveAvgPool, nn.AdaptiveAvgPool2d):
    """A drop-in replacement for `torch.nn.AdaptiveAvgPool2d` that runs on stn's kernels."""

    _function = "adaptive_avg_pool2d"


class AdaptiveAvgPool3d(_AdaptiveAvgPool, nn.AdaptiveAvgPool3d):
    """A drop-in replacement for `torch.nn.AdaptiveAvgPool3d` that runs on stn's kernels."""

    _function = "adaptive_avg_pool3d"


class ConstantPad1d(_ConstantPad, nn.ConstantPad1d):
    """A drop-in replacement for `torch.nn.ConstantPad1d` that runs on stn's kernels."""


class ConstantPad2d(_ConstantPad, nn.ConstantPad2d):
    """A drop-in replacement for `torch.nn.ConstantPad2d` that runs on stn's kernels."""


class ConstantPad3d(_ConstantPad, nn.ConstantPad3d):
    """A drop-in replacement for `torch.nn.ConstantPad3d` that runs on stn's kernels."""


class ZeroPad1d(_ConstantPad, nn.ZeroPad1d):
    """A drop-in replacement for `torch.nn.ZeroPad1d` that runs on stn's kernels."""


class ZeroPad2d(_ConstantPad, nn.ZeroPad2d):
    """A drop-in replacement for `torch.nn.ZeroPad2d` that runs on stn's kernels."""


class ZeroPad3d(_ConstantPad, nn.ZeroPad3d):
    """A drop-in replacement for `torch.nn.ZeroPad3d` that runs on stn's kernels."""


class ReflectionPad1d(_ReflectionPad, nn.ReflectionPad1d):
    """A drop-in replacement for `torch.nn.ReflectionPad1d` that runs on stn's kernels."""


class ReflectionPad2d(_ReflectionPad, nn.ReflectionPad2d):
    """A drop-in replacement for `torch.nn.ReflectionPad2d` that runs on stn's kernels."""


class ReflectionPad3d(_ReflectionPad, nn.ReflectionPad3d):
    """A drop-in replacement for `torch.nn.ReflectionPad3d` that runs on stn's kernels."""


class ReplicationPad1d(_ReplicationPad, nn.ReplicationPad1d):
    """A drop-in replacement for `torch.nn.ReplicationPad1d` that runs on stn's kernels."""


class ReplicationPad2d(_ReplicationPad, nn.ReplicationPad2d):
    """A drop-in replacement for `torch.nn.ReplicationPad2d` that runs on stn's kernels."""


class ReplicationPad3d(_ReplicationPad, nn.ReplicationPad3d):
    """A drop-in replacement for `torch.nn.ReplicationPad3d` that runs on stn's kernels."""


class CircularPad1d(_CircularPad, nn.CircularPad1d):
    """A drop-in replacement for `torch.nn.CircularPad1d` that runs on stn's kernels."""


class CircularPad2d(_CircularPad, nn.CircularPad2d):
    """A drop-in replacement for `torch.nn.CircularPad2d` that runs on stn's kernels."""


class CircularPad3d(_CircularPad, nn.CircularPad3d):
    """A drop-in replacement for `torch.nn.CircularPad3d` that runs on stn's kernels."""


class SymmetricPad1d(_SymmetricPad):
    """A layer that pads the last dimension by mirroring, including the edge value.

    `ReflectionPad1d` differs in that it does not repeat the edge value.

    Args:
        padding: The number of values to add: one integer for both sides, or (left, right).

    Examples:
        >>> import torch
        >>> from stn.nn import SymmetricPad1d
        >>> SymmetricPad1d(2)(torch.tensor([[[1.0, 2.0, 3.0]]])).tolist()
        [[[2.0, 1.0, 1.0, 2.0, 3.0, 3.0, 2.0]]]
    """

    _sides = 2


class SymmetricPad2d(_SymmetricPad):
    """A layer that pads the last two dimensions by mirroring, including the edge pixels.

    `ReflectionPad2d` differs in that it does not repeat the edge pixels.

    Args:
        padding: The number of pixels to add: one integer for all sides, or
            (left, right, top, bottom).

    Examples:
        >>> import torch
        >>> from stn.nn import SymmetricPad2d
        >>> SymmetricPad2d((1, 1, 2, 0))(torch.rand(1, 3, 8, 8)).shape
        torch.Size([1, 3, 10, 10])
    """

    _sides = 4


class SymmetricPad3d(_SymmetricPad):
    """A layer that pads the last three dimensions by mirroring, including the edge voxels.

    `ReflectionPad3d` differs in that it does not repeat the edge voxels.

    Args:
        padding: The number of voxels to add: one integer for all sides, or (left, right, top,
            bottom, front, back).

    Examples:
        >>> import torch
        >>> from stn.nn import SymmetricPad3d
        >>> SymmetricPad3d(1)(torch.rand(1, 1, 4, 4, 4)).shape
        torch.Size([1, 1, 6, 6, 6])
    """

    _sides = 6
