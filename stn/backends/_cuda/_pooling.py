"""Chooses the options and launch sizes of the pooling kernels (see ``kernels/cuda/pool.h``)."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import torch

from stn.backends._cuda._launch import (
    ITEMSIZE,
    THREADS,
    WARP,
    Divisor,
    Run,
    Target,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from stn.backends._params import DTYPES, PoolParams
from stn.backends._program import Buffer

_INDEX_DTYPES = {0: -1} | {t.itemsize: DTYPES[t] for t in (torch.int16, torch.int32, torch.int64)}
_COMPUTED_AS = {DTYPES[t]: "float" for t in (torch.float32, torch.float16, torch.bfloat16)} | {
    DTYPES[torch.float64]: "double",
    DTYPES[torch.int64]: "i64",
}
# Window sizes and strides up to this value become compile-time constants of the kernel. Larger ones
# are passed at run time. They tend to vary with the input's size, and each new value of a constant
# would need another compilation.
_LARGEST_CONSTANT = 8
_MOST_UNROLLED = 27


class PoolLayout(ctypes.Structure):
    _fields_ = (
        ("bundles", ctypes.c_int64),
        ("planes", ctypes.c_int64),
        ("vectors", Divisor),
        ("size", Divisor * 3),
    )


class _Axis(NamedTuple):
    """The pooling windows along one axis, with the same fields as `Window` in ``params.h``."""

    size: int
    out: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @classmethod
    def tiled(cls, size: int, out: int) -> _Axis:
        return cls(size, out, size // out, size // out, 0, 1)

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_one_window(self) -> bool:
        return self.out == 1 and self.padding == 0 and self.kernel == self.extent == self.size

    def in_runs(self, run: int) -> _Axis:
        size, out, kernel, stride, padding, dilation = self
        return _Axis(size // run, out, kernel // run, stride // run, padding // run, dilation)

    def members(self, forward: bool) -> int:
        """Return the maximum number of values along this axis that are combined into one result.

        In the forward pass, this is the window's size. In the backward pass, it is the number of
        windows that cover one input pixel.
        """
        if self.kernel:
            return self.kernel if forward else ceil_div(self.extent, self.stride)
        read, written = (self.size, self.out) if forward else (self.out, self.size)
        return min(ceil_div(read, written) + 1, read)

    def is_full(self, forward: bool) -> bool:
        """Return whether the pooling windows on this axis are regular, with no special cases.

        The result is true only if the pooling is not adaptive and every window lies entirely inside
        the input. If `forward` is false, the windows must also cover the whole input, with no gaps
        between them and no overlap.
        """
        end = (self.out - 1) * self.stride + self.extent
        if self.kernel == 0 or self.padding:
            return False
        return end <= self.size if forward else end == self.size and self.extent == self.stride

    @property
    def reach(self) -> int:
        if self.kernel == 0:
            return (self.size + 1) * (self.out + 1)
        return self.size + 2 * self.padding + self.stride + self.extent + self.dilation


def _simplified(p: PoolParams) -> list[_Axis]:
    """Return equivalent pooling windows in the form that needs the least index arithmetic."""
    axes = [
        _Axis(getattr(w, "in"), w.out, w.kernel, w.stride, w.padding, w.dilation) for w in p.axis
    ]
    axes = [_Axis.tiled(w.size, w.out) if not w.kernel and w.size % w.out == 0 else w for w in axes]
    while len(axes) > 1 and axes[0].is_one_window and axes[1].is_one_window:
        axes[:2] = [_Axis.tiled(axes[0].size * axes[1].size, 1)]
    while len(axes) > 1 and axes[-1].is_one_window and axes[-1].size == 1:
        axes.pop()
    return axes


def _vector_run(p: PoolParams, row: _Axis, target: Target) -> int:
    if p.channels > 1 or row.kernel == 0 or row.dilation > 1:
        return 1
    return target.vector(ITEMSIZE[p.dtype], row.size, row.kernel, row.stride, row.padding)


def _team(target: Target, members: list[int], run: int, bundles: int, planar: bool) -> list[int]:
    """Return how many threads work together on one pooling window, along each axis."""
    # `planar` means that the tensor is not channels_last. In a planar tensor, a wide window is read
    # fastest if each of its rows is divided among neighboring threads. In all other cases, a window
    # is divided among threads only if the GPU would otherwise be partly idle.
    width = members[0] * run
    size = min(floor_power_of_two(width // max(run, 4)), WARP) if planar and width >= 16 else 1
    size = max(
        size, floor_power_of_two(min(target.busy // bundles, math.prod(members) * run // 16))
    )
    # With channels_last, the more threads of a block work on one window, the fewer channels the
    # block processes at once. Limit the threads per window, so that enough adjacent channels are
    # read together to fill a cache line.
    if not planar:
        size = min(size, THREADS // 2 if bundles * WARP * 4 < target.busy else WARP)
    size = min(size, THREADS)
    team = []
    for count in members:
        team.append(min(size, ceil_power_of_two(count)))
        size //= team[-1]
    return team


def _constant(value: int) -> int:
    return value if value <= _LARGEST_CONSTANT else -1


def _plan(name: str, given: PoolParams, target: Target, *, forward: bool) -> Run:
    axes = _simplified(given)
    rank = len(axes)
    axes += [_Axis.tiled(1, 1)] * (3 - rank)
    p = PoolParams.from_buffer_copy(given)
    largest = p.planes * p.channels * math.prod(max(w.size, w.out) for w in axes)
    reach = max(largest, abs(p.divisor), *(w.reach for w in axes))
    run = _vector_run(p, axes[0], target)
    axes[0] = axes[0].in_runs(run)
    p.axis = tuple(axes)

    written = [w.out if forward else w.size for w in axes]
    vector = target.vector(ITEMSIZE[p.dtype], p.channels)
    adjacent = vector > 1
    if adjacent:
        planes, vectors = p.planes, p.channels // vector
    else:
        vector = target.planes_per_thread(p.planes, largest, ITEMSIZE[p.dtype])
        if p.planes * p.channels * math.prod(written) * WARP < target.busy * vector:
            vector = 1  # there are only a few large windows, so use as many threads as possible
        planes, vectors = ceil_div(p.planes, vector), p.channels
    bundles = planes * vectors * math.prod(written)

    members = [w.members(forward) for w in axes]
    team = _team(target, members, run, bundles, p.channels == 1) if forward else [1, 1, 1]
    bounds: list[int] = []
    for count, threads in zip(members, team, strict=True):
        unrolled = math.prod(max(n, 1) for n in bounds) * (run if forward else 1)
        room = min(_MOST_UNROLLED // unrolled, _LARGEST_CONSTANT)
        bounds.append(count if threads == 1 and count <= room else 0)

    if math.prod(team) == 1:
        planes = ceil_div(planes, target.rounds(bundles))
        bundles = planes * vectors * math.prod(written)
    per_block = THREADS // math.prod(team)
    options = {
        "kDType": p.dtype,
        "kIndexDType": _INDEX_DTYPES[p.index_bytes],
        "kRank": rank,
        "kPlanar": p.channels == 1,
        "kRun": run,
        "kVector": vector,
        "kAdjacent": adjacent,
        "kKernel": tuple(_constant(w.kernel) for w in axes),
        "kStride": tuple(_constant(w.stride) for w in axes),
        "kDilated": any(w.dilation > 1 for w in axes),
        "kBound": tuple(bounds),
        "kFull": all(w.is_full(forward) for w in axes),
        "kTeam": tuple(team),
        "kTeamApart": 1 if p.channels == 1 else per_block,
    }
    types = {"I": target.index_type(reach), "R": _COMPUTED_AS.get(p.dtype, "i32")}
    at_once = planes if adjacent else planes * vector
    layout = PoolLayout(bundles, at_once, Divisor(vectors), tuple(map(Divisor, written)))
    return target.kernel(name, types, options, ceil_div(bundles, per_block), THREADS, p, layout)


def max_pool(p: PoolParams, target: Target) -> Run:
    kernel = _plan("max_pool", p, target, forward=True)

    def without_indices(input: Buffer, output: Buffer) -> None:
        # The kernel does not use its `indices` argument here, so `output` is passed as a dummy.
        kernel(input, output, output)

    return kernel if p.index_bytes else without_indices


def max_pool_grad(p: PoolParams, target: Target) -> Run:
    return _plan("max_pool_grad", p, target, forward=False)


def avg_pool(p: PoolParams, target: Target) -> Run:
    return _plan("avg_pool", p, target, forward=True)


def avg_pool_grad(p: PoolParams, target: Target) -> Run:
    return _plan("avg_pool_grad", p, target, forward=False)
