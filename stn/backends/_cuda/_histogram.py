"""Chooses the CUDA kernel launches for the joint histogram and its gradient."""

from __future__ import annotations

import torch

from stn.backends._cuda._launch import THREADS, Divisor, Run, Target, ceil_div
from stn.backends._cuda._sampling import sum_parts
from stn.backends._params import DTYPES, HistogramParams
from stn.backends._program import Buffer


def _types(p: HistogramParams, target: Target, count: int) -> dict[str, str]:
    real = "double" if p.dtype == DTYPES[torch.float64] else "float"
    return {"I": target.index_type(count), "R": real}


def joint_histogram(p: HistogramParams, target: Target) -> Run:
    cells = p.bins * p.bins
    groups = ceil_div(cells, THREADS)
    parts = min(ceil_div(target.busy, p.batch * groups * THREADS), ceil_div(p.points, THREADS))
    blocks = p.batch * parts * groups
    shape = blocks, THREADS, p, Divisor(parts), Divisor(groups)
    partial_sums = target.kernel("joint_histogram", _types(p, target, blocks), {}, *shape)
    add = sum_parts(target, p.batch, parts, cells, p.dtype)

    def run(a: Buffer, b: Buffer, weights: Buffer, table: Buffer) -> None:
        tables = target.program.new((p.batch * parts * cells,), (1,), torch.float64)
        partial_sums(a, b, weights, tables)
        add(tables, table)

    return run


def joint_histogram_grad(p: HistogramParams, target: Target) -> Run:
    count = p.batch * p.points
    shape = ceil_div(count, THREADS), THREADS, p, Divisor(p.points)
    return target.kernel("joint_histogram_grad", _types(p, target, count), {}, *shape)
