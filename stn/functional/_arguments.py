"""Turning what callers pass into plain values, and the errors for what can't be."""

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
    """A bad value. It is a RuntimeError too, because code written for torch catches that."""


class DimensionError(ArgumentError, IndexError):
    """For a dimension out of range, torch raises an IndexError."""


def refuse(
    argument: str, expected: str, got: object, kind: type[ArgumentError] = ArgumentError
) -> NoReturn:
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


def require_room(argument: str, shape: Sequence[int]) -> None:
    """Refuse an output whose bytes can't be counted in 64 bits."""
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
    """One integer for all axes, or one for each."""
    if type(value) is int:
        return [value] * ndim
    if not isinstance(value, (tuple, list)) and getattr(value, "ndim", 0) == 0:
        return [integer(argument, value)] * ndim
    values = integers(argument, value)
    if len(values) not in (1, ndim):
        refuse(argument, f"be one integer or {ndim}", value)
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
    """Refuse a constant that overflows the dtype. An integer's fraction is cut off, as in torch."""
    if isinstance(value, complex):
        if value.imag != 0 and not dtype.is_complex:
            refuse(argument, f"fit {dtype}", value)
        require_storable(argument, value.real, dtype)
        require_storable(argument, value.imag, dtype)
    elif isinstance(value, (int, float)) and value != 0 and dtype != torch.bool:
        if dtype.is_floating_point or dtype.is_complex:
            fits = not torch.finfo(dtype).max < abs(value) < math.inf
        else:
            fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
        if not fits:
            refuse(argument, f"fit {dtype}", value)


def autocasting(tensor: Tensor) -> bool:
    if not torch_private.is_any_autocast_enabled():
        return False
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def single_under_cpu_autocast(tensor: Tensor) -> Tensor:
    """For the operators that torch's CPU autocast runs in float32."""
    if autocasting(tensor) and tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor
