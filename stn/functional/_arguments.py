"""Validation of the functions' arguments, and their conversion to plain Python values."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from stn._base import torch_private
from stn._base.sizes import is_traced
from stn.backends._specs import Number

_INTEGERS = (int, torch.SymInt)


class ArgumentError(ValueError, RuntimeError):
    """An argument has an invalid value.

    This is also a RuntimeError, because torch raises RuntimeError for such values and existing code
    catches that.
    """


class DimensionError(ArgumentError, IndexError):
    """A dimension is out of range. This is also an IndexError, to match torch."""


def refuse(
    argument: str, expected: str, got: object, kind: type[ArgumentError] = ArgumentError
) -> NoReturn:
    """Raise an error with the message "<argument> must <expected>, got <got>"."""
    raise kind(f"{argument} must {expected}, got {got}")


def require_tensor(argument: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{argument} must be a tensor, got {type(value).__name__}")


def require_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(argument, "be one of " + ", ".join(map(repr, choices)), repr(value))


def require_dtype(argument: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        refuse(argument, "have a dtype among " + ", ".join(map(str, dtypes)), tensor.dtype)


def require_shape(argument: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        refuse(argument, f"have shape {tuple(shape)}", tuple(tensor.shape))


def require_output_size(argument: str, shape: Sequence[int]) -> None:
    """Raise an error if an output of this shape is too large for a 64-bit byte count."""
    if math.prod([max(n, 1) for n in shape if isinstance(n, int)]) >= 2**58:
        refuse(argument, "give an output of fewer than 2**58 elements", f"shape {tuple(shape)}")


def integer(argument: str, value: Any) -> int:
    if (isinstance(value, _INTEGERS) and not isinstance(value, bool)) or is_traced(value):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must hold integers, got {value!r}")
    return operator.index(value)


def integers(argument: str, values: Any) -> list[int]:
    if not isinstance(values, (tuple, list, range)) and getattr(values, "ndim", 0) != 1:
        raise TypeError(f"{argument} must be a sequence of integers, got {values!r}")
    return [value if type(value) is int else integer(argument, value) for value in values]


def per_axis(argument: str, value: Any, ndim: int) -> list[int]:
    """Return a list of `ndim` integers, given either one integer for all axes or one per axis."""
    if type(value) is int:
        return [value] * ndim
    if not isinstance(value, (tuple, list)) and getattr(value, "ndim", 0) == 0:
        return [integer(argument, value)] * ndim
    values = integers(argument, value)
    if len(values) not in (1, ndim):
        refuse(argument, f"be one integer or {ndim} integers", value)
    return values * (ndim // len(values))


def number(argument: str, value: Any) -> Number:
    if type(value) is float or isinstance(value, (int, complex, torch.SymInt, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False):
        return value.item()
    raise TypeError(f"{argument} must be a number, got {value!r}")


def real(argument: str, value: Any) -> float:
    result = number(argument, value)
    if isinstance(result, (bool, complex)):
        raise TypeError(f"{argument} must be a real number, got {value!r}")
    return float(result)


def require_storable(argument: str, value: Number, dtype: torch.dtype) -> None:
    """Raise an error if `value` is outside the range of `dtype`.

    A fractional value is accepted for an integer dtype. It is truncated later, as in torch.
    """
    if isinstance(value, complex):
        if value.imag != 0 and not dtype.is_complex:
            refuse(argument, f"be representable in {dtype}", value)
        require_storable(argument, value.real, dtype)
        require_storable(argument, value.imag, dtype)
    elif isinstance(value, (int, float)) and value != 0 and dtype != torch.bool:
        if dtype.is_floating_point or dtype.is_complex:
            fits = not torch.finfo(dtype).max < abs(value) < math.inf
        else:
            fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
        if not fits:
            refuse(argument, f"be representable in {dtype}", value)


def autocasting(tensor: Tensor) -> bool:
    if not torch_private.is_any_autocast_enabled():
        return False
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def float32_under_cpu_autocast(tensor: Tensor) -> Tensor:
    """Convert a half-precision CPU tensor to float32 if autocast is enabled.

    Use this for the operators that torch's CPU autocast runs in float32.
    """
    if autocasting(tensor) and tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor
