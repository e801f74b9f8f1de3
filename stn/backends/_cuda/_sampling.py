"""Chooses the CUDA kernel launches for `grid_sample`, `warp` and `affine_grid`."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import Structure, c_int64
from typing import Any

import torch

from stn.backends._cuda._launch import (
    ITEMSIZE,
    MOST_VALUES,
    THREADS,
    WARP,
    Divisor,
    Run,
    Target,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from stn.backends._cuda._tiling import MOST_POINTS, Tiles, choose_tiles
from stn.backends._params import DTYPES, Padding, SampleParams, SourceKind, SourceParams
from stn.backends._program import COPY, ZERO, Buffer

# If an image has at most this many channels, the sampler kernels fully unroll their loop over them.
_FEW_CHANNELS = 4
_CACHE_LINE = 128

Planner = Callable[[SampleParams, Target], Run]


class SumsLayout(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("images", "size")),
        *((name, Divisor) for name in ("blocks", "channels", "channel_stride")),
    )


class _TiledKernels:
    """Prepares the launches of several kernels that share one division of the output into tiles.

    A tile is the rectangle of output points that one thread block processes.
    """

    def __init__(
        self,
        target: Target,
        params: SampleParams | SourceParams,
        tiles: Tiles,
        reach: int,
        options: dict[str, Any],
    ) -> None:
        source = params.source if isinstance(params, SampleParams) else params
        self.target, self.params, self.source, self.tiles = target, params, source, tiles
        reach = max(reach, math.prod(source.size) * source.ndim, tiles.tiling.blocks)
        self.types = {
            "I": "i64" if source.use_double else target.index_type(reach),
            "R": "double" if source.use_double else "float",
            "D": source.ndim,
        }
        if isinstance(params, SampleParams):
            self.types["K"] = params.taps
        self.options = {"kKind": source.kind, "kSourceDType": source.dtype}
        self.options |= tiles.options | options

    def kernel(self, name: str, *constants: Any, **options: int) -> Run:
        tiling, threads, _ = self.tiles
        shape = (tiling.blocks, threads, self.params, tiling)
        launch = self.target.kernel(name, self.types, self.options | options, *shape, *constants)
        if not isinstance(self.params, SampleParams):
            return launch
        # A sampler kernel's first tensor argument says which input image to read for each batch
        # item of the output. If the call has no such index tensor, the kernel ignores the argument,
        # so pass any buffer.
        return lambda *buffers: launch(self.target.image_index or buffers[0], *buffers)

    def reduction(self, name: str) -> Run:
        """Return a function that launches the kernel `name` to compute the gradient of theta.

        Theta holds the transformation matrices. Its gradient is written to the last argument of the
        returned function. If several thread blocks contribute to one matrix, a second kernel adds
        up their partial sums.
        """
        matrices, dtype, ndim = self.source.batch, self.source.dtype, self.source.ndim
        count = self.tiles.tiling.blocks // matrices
        if count == 1:
            return self.kernel(name, kResultDType=dtype)
        entries = (ndim + (self.source.kind == SourceKind.PROJECTIVE)) * (ndim + 1)
        partial_sums = self.kernel(name, kResultDType=DTYPES[torch.float64])
        add = sum_parts(self.target, matrices, count, entries, dtype)

        def run(*buffers: Buffer) -> None:
            parts = self.target.program.new((matrices * count * entries,), (1,), torch.float64)
            partial_sums(*buffers[:-1], parts)
            add(parts, buffers[-1])

        return run


def sum_parts(target: Target, matrices: int, count: int, entries: int, dtype: int) -> Run:
    """Return a function that sums a float64 tensor over axis 1, in a fixed order.

    The tensor has the shape (matrices, count, entries).
    """
    return target.kernel(
        "sum_parts",
        {"I": target.index_type(matrices * entries)},
        {"kDType": dtype},
        matrices * entries,
        min(max(ceil_power_of_two(count), WARP), THREADS),
        *(c_int64(matrices), c_int64(count), Divisor(entries)),
    )


def _has_pairs(grid: SourceParams, target: Target) -> bool:
    """Return whether each grid point's (x, y) can be read as one aligned vector."""
    dense = grid.ndim == 2 and grid.stride[1:] == [2, 1] and not grid.planar_grad
    return dense and target.aligned and (grid.batch == 1 or grid.stride[0] % 2 == 0)


def _channel_vector(p: SampleParams, target: Target, itemsize: int, most: int) -> int:
    if p.image_channel_stride != 1 or p.out_channel_stride != 1:
        return 1
    steps = [stride for stride, n in zip(p.image_stride, p.image_size, strict=True) if n > 1]
    steps += [p.image_batch_stride, p.out_batch_stride, p.out_point_stride]
    return target.vector(itemsize, p.channels, *steps, most=most)


def _gathered_vector(p: SampleParams, target: Target) -> int:
    # Limit the number of channels that a thread loads as one vector, so that the thread does not
    # run out of registers. For each of those channels, the registers must hold all input pixels
    # that are interpolated for one output point.
    most = min(64 // p.taps**p.source.ndim, MOST_VALUES)
    return _channel_vector(p, target, ITEMSIZE[p.dtype], most)


def _sampler(
    p: SampleParams, target: Target, vector: int, *, per_point: bool = False
) -> _TiledKernels:
    """Choose a sampler kernel's compile-time options, and divide its output among thread blocks.

    Set `per_point` if the kernel computes the gradient of a grid. The gradient of a grid point is a
    sum over all channels and images that use the point. With `per_point`, all terms of one such sum
    are therefore computed within the same CUDA warp (a group of 32 threads).
    """
    source = p.source
    items, points = source.batch if per_point else p.batch, math.prod(source.size)
    few = p.channels <= _FEW_CHANNELS
    lanes = 1
    if p.image_channel_stride == 1 and not few:
        line = _CACHE_LINE // (vector * ITEMSIZE[p.dtype])
        lanes = min(floor_power_of_two(p.channels // vector), line, WARP)
    elif per_point:
        lanes = min(floor_power_of_two(min(target.busy // (items * points), p.channels // 4)), 8)
    loads = p.taps**source.ndim * p.channels * (2 if source.use_double else 1)
    tiles = choose_tiles(
        target,
        source,
        items,
        run=16 if lanes == 1 else 8,
        points=min(floor_power_of_two(24 // loads), MOST_POINTS) if few else 1,
        channels=p.channels,
        lanes=lanes,
        vector=vector,
        split_channels=not per_point,
    )
    return _over_image(p, target, tiles, vector)


def _over_image(p: SampleParams, target: Target, tiles: Tiles, vector: int) -> _TiledKernels:
    """Return an object that prepares sampler kernels, with one thread block per output tile.

    This function chooses the compile-time options that ``kernels/cuda/stencil.h`` describes.
    """
    source, axes = p.source, range(p.source.ndim)
    is_grid = source.kind < SourceKind.AFFINE
    pairs = all(p.image_size[a] > 1 and p.padding[a] != Padding.CIRCULAR for a in axes)
    # On sm_90 and newer, 4 thread blocks fit on one multiprocessor if each thread uses at most 64
    # registers. `light` is true if the kernel is simple enough for 64 registers. Request 4 blocks
    # only for such a kernel, because any other kernel would spill registers.
    light = p.taps**source.ndim <= 4 and pairs and vector <= 4 and not source.use_double
    light &= target.gpu.architecture >= 90
    options = {
        "kBlocks": 4 if light and source.kind != SourceKind.PROJECTIVE and p.fill == 0 else 1,
        "kGridPairs": is_grid and _has_pairs(source, target),
        "kDType": p.dtype,
        "kPadding": tuple(p.padding[a] for a in axes),
        "kIndexed": target.image_index is not None,
        "kFilled": p.fill != 0,
        "kPaired": p.taps == 2 and pairs,
        "kUnitStride": p.image_stride[0] == 1,
        "kVector": vector,
        "kChannels": p.channels if p.channels <= _FEW_CHANNELS else 0,
    }
    step = max(p.out_point_stride, source.stride[1] if is_grid else 0)
    reach = max(math.prod(source.size) * step, p.channels, p.batch, p.image_batch)
    return _TiledKernels(target, p, tiles, reach, options)


def sample(p: SampleParams, target: Target) -> Run:
    return _sampler(p, target, _gathered_vector(p, target)).kernel("sample")


def sample_source_grad(p: SampleParams, target: Target) -> Run:
    is_grid = p.source.kind < SourceKind.AFFINE
    sampler = _sampler(p, target, _gathered_vector(p, target), per_point=is_grid)
    if is_grid:
        return sampler.kernel("sample_source_grad", kResultDType=p.source.dtype)
    return sampler.reduction("sample_source_grad")


def sample_image_grad(p: SampleParams, target: Target) -> Run:
    # On sm_90 and newer, one atomic instruction can add four floats, so a thread can handle four
    # channels at once. If this instruction can't be used, each thread handles one channel at a
    # time, so that the 32 threads of a CUDA warp write to adjacent addresses.
    fours = not (target.deterministic or p.source.use_double) and target.gpu.architecture >= 90
    vector = 4 if fours and _channel_vector(p, target, 4, most=4) == 4 else 1
    return _scattering(p, _sampler(p, target, vector), "sample_image_grad")


def sample_grads(p: SampleParams, target: Target) -> Run:
    sampler = _sampler(p, target, 1, per_point=True)
    both = _scattering(p, sampler, "sample_grads", kResultDType=p.source.dtype)

    def run(
        grad: Buffer, image: Buffer, grid: Buffer, image_grad: Buffer, grid_grad: Buffer
    ) -> None:
        both(grad, image, grid, grid_grad, image_grad)

    return run


def with_index(planner: Planner) -> Planner:
    """Return a planner whose operator takes an index tensor after its usual inputs.

    A planner is a function that chooses the kernel launches for an operator. The index tensor says
    which input image to read for each batch item of the output.
    """

    def plan(p: SampleParams, target: Target) -> Run:
        def run(*buffers: Buffer) -> None:
            *inputs, index, output = buffers
            planner(p, target._replace(image_index=index))(*inputs, output)

        return run

    return plan


def _scattering(p: SampleParams, sampler: _TiledKernels, name: str, **options: int) -> Run:
    """Return a function that launches the kernel `name`, which accumulates the image's gradient.

    The function's first argument is the output's gradient, and its last argument is the image's
    gradient. ``kernels/cuda/scatter.h`` explains the method.
    """
    program = sampler.target.program
    if sampler.target.deterministic:
        return _fixed_point_scattering(p, sampler, name, **options)
    dtype = torch.float64 if p.source.use_double else torch.float32
    scatter = sampler.kernel(name, c_int64(0), kWords=0, **options)

    def run(*buffers: Buffer) -> None:
        sums = image_grad = buffers[-1]
        if image_grad.dtype != dtype:
            sums = program.new(image_grad.shape, image_grad.strides, dtype)
        program.add(ZERO, sums)
        # The kernel reads its second-to-last argument only in deterministic mode, so `sums` is
        # passed there as a placeholder.
        scatter(*buffers[:-1], sums, sums)
        if sums is not image_grad:
            program.add(COPY, image_grad, sums)

    return run


def _fixed_point_scattering(
    p: SampleParams, sampler: _TiledKernels, name: str, **options: int
) -> Run:
    """Return a function that computes the image's gradient deterministically.

    It sums in fixed point, so that the order of the additions does not matter (see
    ``kernels/cuda/fixed_point.h``).
    """
    target, images, size = sampler.target, p.image_batch, p.channels * math.prod(p.image_size)
    # Each pixel's gradient is a sum of fixed-point terms in a 64-bit integer. Choose the number of
    # bits per term so that the sum can't overflow, even if every output point contributes to the
    # same pixel. Of the 64 bits, one is the sign and two are flags for infinities. Two more are
    # reserved because the absolute values of the cubic interpolation weights can add up to 2.6.
    # That leaves 59 bits for the sum.
    terms = math.prod(p.source.size) * (p.batch if target.image_index else p.batch // images)
    bits = c_int64(59 - (terms - 1).bit_length())
    words = 2 if p.source.use_double or terms > target.gpu.limits.terms else 1

    scatter = sampler.kernel(name, bits, kWords=words, **options)
    find_peaks = _peak_finder(p, target, words)
    blocks = ceil_div(size, 4 * THREADS)
    channel_stride = p.image_channel_stride if p.channels > 1 else 1
    finish = target.kernel(
        "from_fixed_point",
        {"I": target.index_type(size, images * blocks), "R": sampler.types["R"]},
        {"kDType": p.dtype, "kVector": 4, "kWords": words},
        images * blocks,
        THREADS,
        SumsLayout(images, size, *map(Divisor, (blocks, p.channels, channel_stride))),
        bits,
    )

    def run(*buffers: Buffer) -> None:
        sums = target.program.zeros(images * size * words, torch.int64)
        peaks = target.program.zeros(images * p.channels, torch.int32)
        find_peaks(buffers[0], peaks)
        scatter(*buffers[:-1], peaks, sums)
        finish(sums, peaks, buffers[-1])

    return run


def _peak_finder(p: SampleParams, target: Target, words: int) -> Run:
    adjacent = p.out_channel_stride == 1 and p.channels > _FEW_CHANNELS
    lanes = min(floor_power_of_two(p.channels), WARP) if adjacent else 1
    tiles = choose_tiles(
        target,
        p.source,
        p.batch,
        run=WARP // lanes,
        points=MOST_POINTS,
        channels=p.channels,
        lanes=lanes,
        split_channels=True,
    )
    return _over_image(p, target, tiles, 1).kernel("find_peaks", kWords=words)


def affine_grid(p: SourceParams, target: Target) -> Run:
    tiles = choose_tiles(target, p, p.batch, run=WARP, points=2)
    options = {"kGridPairs": p.ndim == 2 and target.aligned}
    return _TiledKernels(target, p, tiles, 0, options).kernel("affine_grid")


def affine_grid_grad(p: SourceParams, target: Target) -> Run:
    tiles = choose_tiles(target, p, p.batch, run=WARP, points=MOST_POINTS)
    reach, options = math.prod(p.size) * p.stride[1], {"kGridPairs": _has_pairs(p, target)}
    return _TiledKernels(target, p, tiles, reach, options).reduction("affine_grid_grad")
