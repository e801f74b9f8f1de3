"""Chooses the CUDA kernel launches for `pad`, `flip` and the gradient of `pad`."""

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
from stn.backends._params import DTYPES, MAX_RANK, Padding, RemapParams
from stn.backends._specs import PadAxis


class RemapLayout(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64), ("size", Divisor * MAX_RANK))


def _axes(p: RemapParams) -> list[PadAxis]:
    return [PadAxis(getattr(a, "in"), a.out, a.before, a.stride) for a in p.axis[: p.rank]]


def _joinable(p: RemapParams, target: Target, axes: list[PadAxis], most: int) -> int:
    """Return how many elements of the innermost axis can be loaded or stored as one vector."""
    row = axes[0]
    if abs(row.stride) != 1:
        return 1
    # If the row is flipped, `p.offset` is the offset of its last element. Add 1 in that case,
    # because the end of the row is what must be aligned.
    start = p.offset + (row.stride < 0)
    multiples = (row.size, row.out, row.before, start, *(axis.stride for axis in axes[1:]))
    return target.vector(p.element_bytes, *multiples, most=most)


def _launch(
    name: str,
    p: RemapParams,
    target: Target,
    digits: Sequence[int],
    types: dict[str, str],
    options: dict[str, Any],
    *constants: Any,
) -> Run:
    axes, parts = _axes(p), options.get("kParts", 1)
    index = target.index_type(
        math.prod(axis.out for axis in axes),
        p.offset + sum((axis.size - 1) * max(axis.stride, 0) for axis in axes),
        *(parts * (a.out + abs(a.before) + 4 * a.size) for a in axes if not a.whole),
    )
    options |= {"kRank": p.rank, "kPadding": p.padding, "kWhole": tuple(a.whole for a in axes)}
    layout = RemapLayout(math.prod(digits), tuple(map(Divisor, digits)))
    blocks = ceil_div(layout.threads, THREADS)
    types = {"I": index, **types}
    return target.kernel(name, types, options, blocks, THREADS, p, layout, *constants)


def remap(given: RemapParams, target: Target) -> Run:
    axes, size = _axes(given), given.element_bytes
    row, most = axes[0], VECTOR_BYTES
    if not row.whole and given.padding not in (Padding.CONSTANT, Padding.CIRCULAR):
        # Let the kernel move only a few adjacent elements at once, because it reads the padding at
        # both ends of a row one element at a time.
        most = 4 if len(axes) > 1 else 1
    joined = _joinable(given, target, axes, most)
    axes = [axis._replace(stride=axis.stride // joined) for axis in axes]
    axes[0] = PadAxis(row.size // joined, row.out // joined, row.before // joined, row.stride)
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
    flipped = joined > 1 and row.stride < 0
    # The kernel moves `joined` adjacent elements as one vector. To reverse a vector, or to read the
    # padded ends of a row, it must split the vector into its elements. `parts` is then the number
    # of those elements. If no split is needed, `parts` is 1.
    parts = joined if flipped or most < VECTOR_BYTES else 1
    options = {"kBytes": p.element_bytes, "kParts": parts, "kReversed": flipped, "kVector": vector}
    return _launch("remap", p, target, digits, {}, options)


def fold(p: RemapParams, target: Target) -> Run:
    axes = _axes(p)
    digits = [axis.size for axis in axes]
    vector = _joinable(p, target, axes, most=8) if axes[0].whole else 1
    adjacent = vector > 1
    if adjacent:
        digits[0] //= vector
    elif axes[-1].whole:
        vector = target.planes_per_thread(digits[-1], math.prod(digits), p.element_bytes)
        digits[-1] = ceil_div(digits[-1], vector)
    real = "double" if p.dtype == DTYPES[torch.float64] else "float"
    options = {"kDType": p.dtype, "kVector": vector, "kAdjacent": adjacent}
    widest = (max(abs(a.before), abs(a.out - a.size - a.before)) for a in axes)
    margins = (ctypes.c_int64 * MAX_RANK)(*widest)
    return _launch("fold", p, target, digits, {"R": real}, options, margins)
