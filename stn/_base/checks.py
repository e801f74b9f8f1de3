"""Argument checks shared by the transforms, layers, models, distortions and tasks."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import SymInt

from stn._base.sizes import is_traced

SizeLike = int | Sequence[int]


def check_name(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a ValueError that suggests the closest name if `name` is not in `known`."""
    if isinstance(name, str) and name in known:
        return
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(known) or 'none'}.")


def keyword_defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    """Return the keyword-only parameters of `factory`, mapped to their default values."""
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def check_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        check_name(f"{owner} option", name, known)


def _is_integer(value: object) -> bool:
    return isinstance(value, (numbers.Integral, SymInt)) and not isinstance(value, bool)


def check_count(name: str, value: int, minimum: int = 1) -> int:
    if not _is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return value


def check_counts(name: str, values: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name} must be a list of positive integers, got {values!r}")
    return tuple(check_count(f"each of {name}", value) for value in values)


def check_number(name: str, value: float, *, positive: bool = False) -> float:
    """Return `value` as a float, if it is finite and at least 0, or above 0 with `positive`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or value < 0 or (positive and value == 0):
        raise ValueError(
            f"{name} must be a finite number {'above' if positive else 'of at least'} 0, "
            f"got {value!r}"
        )
    return float(value)


def check_ndim(ndim: int) -> int:
    if not _is_integer(ndim) or ndim not in (1, 2, 3):
        raise ValueError(f"ndim must be 1 (signals), 2 (images) or 3 (volumes), got {ndim!r}")
    return ndim


def as_size(name: str, size: SizeLike, ndim: int | None, minimum: int = 1) -> tuple[int, ...]:
    """Validate `size` and return it as (H, W) or (D, H, W).

    With `ndim=None`, both lengths are accepted, and a single number means a 2D size.
    """
    sides = tuple(size) if isinstance(size, Sequence) else (size,) * (ndim or 2)
    ranks = (ndim,) if ndim else (2, 3)
    if len(sides) not in ranks or not all(
        is_traced(s) or (_is_integer(s) and s >= minimum) for s in sides
    ):
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, or "
            f"{' or '.join(map(str, ranks))} of them, got {size!r}"
        )
    return sides
