"""Checking a case's results, then timing the rivals in turn."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.cases import Case

Call = Callable[[], object]
_TURN_SECONDS = 0.003
# A GPU runs each row twice: with its batch repeated until a forward pass moves this many bytes, far
# more than any cache holds, and as listed, where launching often takes longer than the kernel.
GPU_TRAFFIC = {"large": 2**29, "listed": 0}


class Mismatch(Exception):
    """A result differs from the rival's, so timing it would mean nothing."""


def alternate(
    calls: Mapping[str, Call], device: torch.device, rounds: int, *, own_threads: bool = False
) -> dict[str, float]:
    """Each call's median seconds. They take turns, so a change in the machine's load hits all.

    Idle threads spin for a while. So if the calls have `own_threads`, each turn waits until the
    other's sleep, and wakes its own, before it is timed.
    """

    def timed(call: Call, repeats: int) -> float:
        if own_threads:
            time.sleep(0.03)
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, round(_TURN_SECONDS * (5 if own_threads else 1) / timed(call, 1)))
    turns = [
        {name: timed(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


@dataclass(frozen=True)
class Result:
    case: Case
    forward: dict[str, float]  # seconds of "ours", "torch", "copy" and perhaps "compiled"
    backward: dict[str, float]  # of forward plus backward
    determinism: float | None = None  # our backward alone, in deterministic mode over the usual
    on_gpu: tuple[float, float] | None = None  # our kernels' seconds alone, and with backward


def _with_backward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], grad)]


def _check(case: Case, inputs: Sequence[Tensor], grad: Tensor) -> None:
    """Compare in norm: a rounded coordinate may pick another pixel at a few points."""
    # Contiguous, since torch 2.11's CUDA gradient of a padded average is wrong in channels_last.
    wide = [t.detach().to(torch.promote_types(t.dtype, torch.float32)).contiguous() for t in inputs]
    wide = [w.requires_grad_(t.requires_grad) for w, t in zip(wide, inputs, strict=True)]
    ours = _with_backward(case.ours, inputs, grad)
    theirs = _with_backward(case.torch, wide, grad.to(wide[0].dtype).contiguous())
    for i, (a, b) in enumerate(
        zip(ours if case.same_gradients else ours[:1], theirs, strict=False)
    ):
        error = ((a.detach() - b.detach()).norm() / b.detach().norm().clamp(min=1e-6)).item()
        jumps = i > 0 or not case.same_gradients or "nearest" in case.label
        if not error < (0.05 if jumps else 1e-3 + torch.finfo(a.dtype).eps):
            raise Mismatch(f"result {i} differs from torch's by {error:.1e}")


def _inputs(case: Case, device: torch.device, traffic: int) -> tuple[list[Tensor], Tensor]:
    """The inputs and an output, the batch repeated until they have `traffic` bytes in all."""
    inputs = case.make()
    moved = [t.detach().to(device) for t in inputs]
    copies = math.ceil(traffic / sum(t.nbytes for t in (*moved, case.ours(*moved))))
    if copies > 1:
        moved = [torch.cat([t] * copies) for t in moved]
    output = case.ours(*moved)
    return [t.requires_grad_(a.requires_grad) for t, a in zip(moved, inputs, strict=True)], output


def reach_kernels(case: Case, device: torch.device, traffic: int) -> None:
    inputs, output = _inputs(case, device, traffic)
    with torch.autograd.set_multithreading_enabled(False):  # or one thread does all backwards
        _with_backward(case.ours, inputs, output)


def compile_kernels(cases: Sequence[Case], device: torch.device, traffic: int) -> None:
    """Run our side of every case once, several at a time, so that all cores compile."""

    def run(case: Case) -> None:
        with contextlib.suppress(RuntimeError):  # the row reports it when its turn comes
            reach_kernels(case, device, traffic)

    room = torch.cuda.mem_get_info(device)[0] // (8 * traffic + 2**30)
    with ThreadPoolExecutor(max(min(os.cpu_count() or 1, room), 1)) as pool:
        list(pool.map(run, cases))
        with _deterministic():
            list(pool.map(run, cases))


def measure(
    case: Case, device: torch.device, rounds: int, rivals: bool, traffic: int = 0
) -> Result:
    torch.manual_seed(0)
    inputs, output = _inputs(case, device, traffic)
    plain = [t.detach() for t in inputs]
    grad = torch.randn_like(output)
    _check(case, inputs, grad)

    # A copy that reads and writes as many bytes in all as the forward pass must.
    block = torch.rand(sum(t.nbytes for t in (*plain, output)) // 8, device=device)
    functions = {"ours": case.ours, "torch": case.torch}
    forward: dict[str, Call] = {name: lambda f=f: f(*plain) for name, f in functions.items()}  # type: ignore[misc]
    forward["copy"] = block.clone
    if rivals:
        torch.compiler.reset()
        compiled = torch.compile(case.torch, dynamic=False)
        forward["compiled"] = lambda: compiled(*plain)

    backward: dict[str, Call] = {
        name: lambda f=f: _with_backward(f, inputs, grad)  # type: ignore[misc]
        for name, f in functions.items()
    }
    times = alternate(forward, device, rounds), alternate(backward, device, rounds)
    if device.type == "cpu":  # where every backward is deterministic
        return Result(case, *times)
    on_gpu = _kernel_seconds(forward["ours"]), _kernel_seconds(backward["ours"])
    return Result(case, *times, _cost_of_determinism(case, inputs, grad, rounds), on_gpu)


def _kernel_seconds(call: Call, repeats: int = 10) -> float:
    """Without the host's share: the GPU is held up for some 10 ms, until all calls are queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2 * 10**7)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _cost_of_determinism(case: Case, inputs: Sequence[Tensor], grad: Tensor, rounds: int) -> float:
    output, wanted = case.ours(*inputs), [t for t in inputs if t.requires_grad]

    def usual() -> None:
        torch.autograd.grad(output, wanted, grad, retain_graph=True)

    times = alternate({"usual": usual, "fixed": _deterministic()(usual)}, grad.device, rounds)
    return times["fixed"] / times["usual"]


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
