"""Plans the launches of pad, flip and the gradient of pad."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from stn.backends._cuda._launch import (
    THREADS,
    VECTOR_BYTES,
    Divisor,
    Run,
    Target,
    ceil_div,
)
from stn.backends._params import DTYPES, MAX_RANK, RemapParams
from stn.backends._specs import PadAxis


class RemapLayout(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64), ("size", Divisor * MAX_RANK))


def _axes(p: RemapParams) -> list[PadAxis]:
    return [PadAxis(getattr(a, "in"), a.out, a.before, a.stride) for a in p.axis[: p.rank]]


def _adjacent(p: RemapParams, target: Target, axes: list[PadAxis], most: int) -> int:
    """How many elements of the innermost axis can move as one."""
    if not axes[0].whole or axes[0].stride != 1:
        return 1
    multiples = (axes[0].size, p.offset, *(axis.stride for axis in axes[1:]))
    return target.vector(p.element_bytes, *multiples, most=most)


def _launch(
    name: str,
    p: RemapParams,
    target: Target,
    digits: Sequence[int],
    types: dict[str, str],
    options: dict[str, Any],
) -> Run:
    axes = _axes(p)
    index = target.index_type(
        math.prod(axis.out for axis in axes),
        p.offset + sum((axis.size - 1) * max(axis.stride, 0) for axis in axes),
        *(axis.out + abs(axis.before) + 4 * axis.size for axis in axes if not axis.whole),
    )
    options |= {"kRank": p.rank, "kPadding": p.padding, "kWhole": tuple(a.whole for a in axes)}
    layout = RemapLayout(math.prod(digits), tuple(map(Divisor, digits)))
    blocks = ceil_div(layout.threads, THREADS)
    return target.kernel(name, {"I": index, **types}, options, blocks, THREADS, p, layout)


def remap(given: RemapParams, target: Target) -> Run:
    axes, size = _axes(given), given.element_bytes
    joined = _adjacent(given, target, axes, most=VECTOR_BYTES)
    if joined > 1:
        count = axes[0].size // joined
        axes = [axis._replace(stride=axis.stride // joined) for axis in axes]
        axes[0] = PadAxis(count, count, 0, 1)
    value = (bytes(given.value)[:size] * joined).ljust(VECTOR_BYTES, b"\0")
    p = RemapParams(
        element_bytes=size * joined,
        padding=given.padding,
        offset=given.offset // joined,
        rank=len(axes),
        axis=tuple(axes),
        value=type(given.value).from_buffer_copy(value),
    )
    digits = [axis.out for axis in axes]
    vector = target.planes_per_thread(digits[-1], math.prod(digits), p.element_bytes)
    digits[-1] = ceil_div(digits[-1], vector)
    return _launch("remap", p, target, digits, {}, {"kBytes": p.element_bytes, "kVector": vector})


def fold(p: RemapParams, target: Target) -> Run:
    axes = _axes(p)
    digits = [axis.size for axis in axes]
    vector = _adjacent(p, target, axes, most=8)
    adjacent = vector > 1
    if adjacent:
        digits[0] //= vector
    elif axes[-1].whole:
        vector = target.planes_per_thread(digits[-1], math.prod(digits), p.element_bytes)
        digits[-1] = ceil_div(digits[-1], vector)
    real = "double" if p.dtype == DTYPES[torch.float64] else "float"
    options = {"kDType": p.dtype, "kVector": vector, "kAdjacent": adjacent}
    return _launch("fold", p, target, digits, {"R": real}, options)
