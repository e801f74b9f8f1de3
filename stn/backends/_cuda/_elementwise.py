"""Chooses the launches of CUDA kernels whose threads work independently of each other.

These are the anti-aliasing kernels, and the kernel for the small functions in formulas.h.
"""

from __future__ import annotations

import math
from ctypes import Structure, c_int64
from typing import Any

import torch

from stn.backends._cuda._launch import THREADS, Divisor, Run, Target, ceil_div
from stn.backends._params import DTYPES, FormulaParams, MipParams
from stn.backends._program import ZERO, Buffer
from stn.backends._specs import mipmap_sizes


class LevelLayout(Structure):
    _fields_ = (("offset", c_int64), ("plane_stride", c_int64), ("size", Divisor * 3))


def _kernel(
    name: str,
    p: FormulaParams | MipParams,
    target: Target,
    count: int,
    *constants: Any,
    **options: int,
) -> Run:
    real = "double" if p.dtype == DTYPES[torch.float64] else "float"
    types = {"I": target.index_type(count), "R": real, "D": p.ndim}
    return target.kernel(name, types, options, ceil_div(count, THREADS), THREADS, *constants)


def formula(p: FormulaParams, target: Target) -> Run:
    constants = p, c_int64(p.batch), Divisor(1)
    run = _kernel("formula", p, target, p.batch, *constants, kFormula=p.formula, kBackward=False)
    return lambda a, b, result: run(a, a, b, result, result)


def formula_grad(p: FormulaParams, target: Target) -> Run:
    count = p.batch * sum(p.count)
    constants = p, c_int64(count), Divisor(sum(p.count))
    return _kernel("formula", p, target, count, *constants, kFormula=p.formula, kBackward=True)


def _levels(p: MipParams) -> list[LevelLayout]:
    """Return the layout of the image, followed by the layout of each mipmap level."""
    layouts, offset = [], 0
    for size in mipmap_sizes(p.image_size):
        layouts.append(LevelLayout(offset, p.mipmap_length, tuple(map(Divisor, size))))
        offset += math.prod(size)
    image = LevelLayout(0, math.prod(p.image_size), tuple(map(Divisor, p.image_size)))
    return [image, *layouts]


def _level(
    p: MipParams, target: Target, source: LevelLayout, to: LevelLayout, own: bool, backward: bool
) -> Run:
    count = p.image_batch * p.channels * math.prod(side.value for side in to.size)
    constants = c_int64(count), c_int64(own), source, to
    return _kernel("mipmap_level", p, target, count, *constants, kBackward=backward)


def mipmap(p: MipParams, target: Target) -> Run:
    def run(image: Buffer, result: Buffer) -> None:
        levels = _levels(p)
        for depth in range(p.levels):
            halve = _level(p, target, levels[depth], levels[depth + 1], False, False)
            halve(result if depth else image, image, result)

    return run


def mipmap_grad(p: MipParams, target: Target) -> Run:
    def run(grad: Buffer, image_grad: Buffer) -> None:
        levels, totals = _levels(p), target.program.new(grad.shape, grad.strides, grad.dtype)
        for depth in reversed(range(p.levels)):
            spread = _level(p, target, levels[depth + 1], levels[depth], depth > 0, True)
            spread(grad if depth + 1 == p.levels else totals, grad, totals if depth else image_grad)

    return run


def _points(p: MipParams, target: Target, stage: int) -> Run:
    points = math.prod(p.size)
    return _kernel("mipmap_points", p, target, p.batch * points, p, Divisor(points), kStage=stage)


def footprint(p: MipParams, target: Target) -> Run:
    return lambda grid, result: _points(p, target, 0)(*[grid] * 5, *[result] * 3)


def footprint_grad(p: MipParams, target: Target) -> Run:
    return lambda grad, grid, result: _points(p, target, 1)(grad, *[grid] * 4, *[result] * 3)


def mip_blend(p: MipParams, target: Target) -> Run:
    def run(
        plain: Buffer, mipmap: Buffer, grid: Buffer, footprints: Buffer, result: Buffer
    ) -> None:
        _points(p, target, 2)(plain, plain, mipmap, grid, footprints, *[result] * 3)

    return run


def mip_blend_grads(p: MipParams, target: Target) -> Run:
    return _points(p, target, 3)


def mip_scatter(p: MipParams, target: Target) -> Run:
    def run(grad: Buffer, grid: Buffer, footprints: Buffer, result: Buffer) -> None:
        target.program.add(ZERO, result)
        _points(p, target, 4)(*[grad] * 3, grid, footprints, *[result] * 3)

    return run
