"""Divides the sampler's output into tiles, one per thread block (see ``kernels/cuda/tiles.h``)."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from stn.backends._cuda._launch import (
    MOST_ROUNDS,
    THREADS,
    WARP,
    Divisor,
    Target,
    ceil_div,
    ceil_power_of_two,
)
from stn.backends._params import SourceParams

MOST_POINTS = 4  # must equal kMostPoints in tiles.h


class Tiling(ctypes.Structure):
    _fields_ = (
        ("blocks", ctypes.c_int64),
        *((name, Divisor) for name in ("across", "down", "groups", "height")),
        *((name, ctypes.c_int64) for name in ("width_bits", "rows", "channels")),
    )


class Tiles(NamedTuple):
    tiling: Tiling
    threads: int
    options: dict[str, int]


def choose_tiles(
    target: Target,
    source: SourceParams,
    items: int,
    *,
    run: int,
    points: int,
    channels: int = 1,
    lanes: int = 1,
    vector: int = 1,
    split_channels: bool = False,
) -> Tiles:
    """Choose how the output points are divided into rectangular tiles, one per thread block.

    Args:
        target: The GPU that will run the kernel, and the program that records the launch.
        source: The grid or matrix parameters, which include the output's size.
        items: The batch size.
        run: The preferred width of a thread block, as a number of adjacent output points in a row.
        points: The maximum number of output points that one thread processes at once.
        channels: The number of channels.
        lanes: The number of threads per point. They divide the point's channels among themselves.
        vector: How many adjacent channels a thread loads with one access.
        split_channels: Whether an image's channels may be divided among several blocks. This is
            done only if there are too few points to keep the GPU busy.
    """
    width, rows = source.size[0], source.size[1] * source.size[2]
    slots = THREADS // lanes
    run = min(max(run, slots // ceil_power_of_two(rows)), ceil_power_of_two(width), slots)
    while points > 1 and points * ceil_div(width, run * points) > 1.15 * ceil_div(width, run):
        # Halve `points`, because too many of a tile's points would lie past the end of the row.
        points //= 2
    threads = min(max(lanes * run * ceil_power_of_two(rows), WARP), THREADS)
    across, step = ceil_div(width, run * points), threads // (lanes * run)
    steps = ceil_div(rows, step)
    blocks = items * across * steps

    passes, groups = ceil_div(channels, lanes * vector), 1
    if split_channels:
        groups = max(min(ceil_div(2 * target.busy, blocks * threads), passes // 4), 1)
    group = ceil_div(passes, groups) * lanes * vector
    groups = ceil_div(channels, group)

    # Choose `down`, the number of tiles along the output's height. Each tile reads the transform's
    # matrix and computes a partial sum of the matrix's gradient. Use few tall tiles, so that more
    # points share that cost. Use a single tile for a small output, so that no second kernel has to
    # add up the partial sums.
    if across == groups == 1 and steps * passes <= MOST_ROUNDS:
        down = 1
    else:
        down = ceil_div(steps, target.rounds(blocks * threads))
    tiling = Tiling(
        items * groups * down * across,
        *map(Divisor, (across, down, groups, source.size[1])),
        width_bits=run.bit_length() - 1,
        rows=ceil_div(steps, down) * step,
        channels=group,
    )
    return Tiles(tiling, threads, {"kLanes": lanes, "kPoints": points})
