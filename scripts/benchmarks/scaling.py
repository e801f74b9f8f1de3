"""Measure `warp` on the CPU: its peak memory, and its speed by batch size and thread count."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import torch

import stn.functional as SF
from benchmarks.cases import Shape, thetas
from benchmarks.report import table
from benchmarks.timing import Call, time_alternately

_CPU = torch.device("cpu")
_LARGE: tuple[Shape, ...] = ((1, 3, 1080, 1920), (1, 1, 128, 128, 128))
Row = tuple[str, str]


def _warp(shape: Shape) -> Call:
    return functools.partial(SF.warp, torch.rand(shape), thetas(shape[0], len(shape) - 2))


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _memory() -> Iterator[Row]:
    """Yield table rows with the peak memory that `warp` uses in addition to its output.

    The result is the growth of the process's peak memory, minus the size of the output. The growth
    always includes the output, because the output is too large to reuse memory that the process
    already holds.
    """
    reset = Path("/proc/self/clear_refs")
    if not reset.exists():
        return
    for shape in ((16, 3, 1080, 1920), (16, 1, 128, 128, 128)):
        image, grad = torch.rand(shape), torch.rand(shape)
        theta = thetas(shape[0], len(shape) - 2).requires_grad_()
        torch.autograd.grad(SF.warp(image[:1], theta[:1]), theta, grad[:1])
        reset.write_text("5")
        before = _resident("VmRSS")
        output = SF.warp(image, theta)
        torch.autograd.grad(output, theta, grad)
        extra_megabytes = (_resident("VmHWM") - before - output.nbytes) / 1e6
        del output
        label = f"Peak memory of `warp` {list(shape)} and theta's gradient, beyond the output"
        yield label, f"{max(extra_megabytes, 0):.2f} MB"


def _batch() -> Iterator[Row]:
    for shape in ((1024, 1, 28, 28), (32, 3, 244, 244)):
        calls = {"one": _warp(shape), "ten": _warp((10 * shape[0], *shape[1:]))}
        times = time_alternately(calls, _CPU, 15)
        label = f"Time per point of `warp` at ten times the batch of {list(shape)}"
        yield label, f"{times['ten'] / times['one'] / 10:.2f}x"


def _threads() -> Iterator[Row]:
    threads = torch.get_num_threads()

    def run_with_threads(count: int, call: Call) -> None:
        torch.set_num_threads(count)
        call()

    for shape in _LARGE:
        call = _warp(shape)
        calls = {
            str(count): functools.partial(run_with_threads, count, call) for count in (1, threads)
        }
        times = time_alternately(calls, _CPU, 31)
        label = f"Speed-up of `warp` {list(shape)} on {threads} threads over one"
        yield label, f"{times['1'] / times[str(threads)]:.2f}x"


def measure() -> str:
    return table([("Measure", "Result"), *_memory(), *_batch(), *_threads()])
