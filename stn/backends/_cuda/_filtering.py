"""Chooses the CUDA kernel launches for Gaussian blur and local correlation.

Both operators filter along one axis at a time (see ``kernels/cuda/line.h``).
"""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any

import torch

from stn.backends._cuda._launch import THREADS, Divisor, Run, Target, ceil_div
from stn.backends._params import DTYPES, BlurParams, LnccParams
from stn.backends._program import Buffer

_MOST_TAPS = 128  # must equal kMostTaps in blur.cu
_RUN = 4  # When filtering along y or z, each thread computes this many consecutive output pixels.


class LineLayout(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64), ("digits", Divisor * 3))


class _Result(enum.IntEnum):
    SUMS = 0
    SCORE = 1
    FACTORS = 2
    GRADIENT = 3


def _axes(p: BlurParams | LnccParams) -> list[int]:
    """Return the axes whose filter radius is not 0.

    If there are none, return [0], because at least one kernel must run to write the output.
    """
    return [axis for axis in range(3) if p.radius[axis]] or [0]


def _pass(
    name: str,
    p: BlurParams | LnccParams,
    target: Target,
    axis: int,
    double: bool,
    *constants: Any,
    **options: int,
) -> Run:
    # When filtering along y or z, each thread computes `_RUN` consecutive outputs, which share most
    # of their inputs. Along x (axis 0), each thread computes only one output, because neighboring
    # threads already read the same cache lines.
    run, digits = _RUN if axis else 1, list(p.size)
    digits[axis] = ceil_div(digits[axis], run)
    layout = LineLayout(p.planes * math.prod(digits), tuple(map(Divisor, digits)))
    farthest = 4 * p.size[axis] + p.radius[axis] + run
    types = {
        "I": target.index_type(p.planes * math.prod(p.size), farthest),
        "R": "double" if double else "float",
    }
    options |= {"kAxis": axis, "kVector": run}
    blocks = ceil_div(layout.threads, THREADS)
    return target.kernel(name, types, options, blocks, THREADS, p, layout, *constants)


def _blur_along(axis: int, p: BlurParams, target: Target) -> Run:
    double = p.dtype == DTYPES[torch.float64]
    distances = (k / p.sigma[axis] for k in range(1, p.radius[axis] + 1))
    outer = [math.exp(-0.5 * distance * distance) for distance in distances]
    total = 1 + 2 * sum(outer)
    table = (ctypes.c_double if double else ctypes.c_float) * _MOST_TAPS
    taps = table(*(tap / total for tap in (1, *outer)[:_MOST_TAPS]))
    options = {"kPadding": p.padding, "kTabulated": len(outer) < _MOST_TAPS}
    return _pass("blur", p, target, axis, double, taps, **options)


def _chain(steps: Sequence[Run], target: Target) -> Run:
    """Return a function that launches the kernels in `steps` one after another.

    The first kernel reads all the inputs, and each later kernel reads the previous one's result.
    """

    def run(*buffers: Buffer) -> None:
        *inputs, output = buffers
        spare = (
            target.program.new(output.shape, output.strides, output.dtype) if steps[1:] else None
        )
        # The steps write alternately to `spare` and `output`, in such an order that the last step
        # writes to `output`.
        for remaining, step in zip(reversed(range(len(steps))), steps, strict=True):
            written = spare if spare and remaining % 2 else output
            step(*inputs, written)
            inputs = [written]

    return run


def blur(p: BlurParams, target: Target) -> Run:
    return _chain([_blur_along(axis, p, target) for axis in _axes(p)], target)


def blur_of(source: Run, p: BlurParams, target: Target) -> Run:
    """Return a function that launches the kernel `source`, and then blurs its result.

    `source` must write its result to its last argument.
    """
    return _chain([source, *(_blur_along(axis, p, target) for axis in _axes(p))], target)


def _correlation(p: LnccParams, target: Target, *rounds: _Result) -> Run:
    """Return a function that launches the kernels of local correlation or of its gradient.

    The computation has one or more rounds. Each round computes sums over the window around every
    pixel, with one kernel launch per axis. The last launch of a round also computes a result from
    those sums. `rounds` has one entry per round, which says what result to compute.
    """
    axes, elements = _axes(p), p.planes * math.prod(p.size)
    passes = [
        (axis, 3 if result == _Result.GRADIENT else 5, result if axis == axes[-1] else _Result.SUMS)
        for result in rounds
        for axis in axes
    ]

    def run(grad: Buffer, a: Buffer, b: Buffer, output: Buffer) -> None:
        dtype = torch.float64 if p.use_double else torch.float32
        # Each pass is one kernel launch. All passes except the last write alternately to two
        # temporary buffers. `left` lists how many values per pixel each of those passes writes.
        # Each buffer is sized for the first pass that writes to it, as no later pass writes more.
        left = [3 if result == _Result.FACTORS else fields for _, fields, result in passes[:-1]]
        spares = [target.program.new((n * elements,), (1,), dtype) for n in left[:2]]
        # `earlier` is the previous pass's result. The first pass ignores it, so any buffer will do.
        earlier = a
        for number, (axis, fields, result) in enumerate(passes):
            written = spares[number % 2] if number < len(left) else output
            options = {"kFromImages": number == 0, "kFields": fields, "kResult": int(result)}
            sweep = _pass("lncc", p, target, axis, bool(p.use_double), kDType=p.dtype, **options)
            sweep(grad, a, b, earlier, written)
            earlier = written

    return run


def lncc(p: LnccParams, target: Target) -> Run:
    run = _correlation(p, target, _Result.SCORE)
    return lambda a, b, score: run(a, a, b, score)  # `grad` is unused, so pass `a` in its place


def lncc_grad(p: LnccParams, target: Target) -> Run:
    return _correlation(p, target, _Result.FACTORS, _Result.GRADIENT)
