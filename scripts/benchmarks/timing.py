"""Check that our result for a benchmark case matches torch's, and time both implementations."""

from __future__ import annotations

import contextlib
import functools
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
_SAMPLE_SECONDS = 0.003
# On a GPU, each benchmark case runs at two sizes. The batch is enlarged with copies of itself until
# a forward pass reads and writes at least the number of bytes given below. With "large", the data
# is far larger than any cache. With "listed", the batch keeps the size that the case defines, so
# launching a kernel often takes longer than running it.
GPU_TRAFFIC = {"large": 2**29, "listed": 0}


class Mismatch(Exception):
    """Our result differs from the baseline's, so comparing their times would be meaningless."""


def time_alternately(
    calls: Mapping[str, Call], device: torch.device, rounds: int, *, own_threads: bool = False
) -> dict[str, float]:
    """Return each call's median time in seconds.

    The calls take turns, so that other load on the machine affects all of them equally.

    Set `own_threads` if the calls use separate thread pools. After a call, its pool's threads
    busy-wait for a while, which would slow down the next call. With `own_threads`, each measurement
    therefore starts with a pause that lets those threads go to sleep, and one untimed warm-up call.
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
        repeats[name] = max(1, round(_SAMPLE_SECONDS * (5 if own_threads else 1) / timed(call, 1)))
    samples = [
        {name: timed(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


@dataclass(frozen=True)
class Result:
    case: Case
    # The seconds per forward pass. The keys are "ours", "torch", "copy" (a plain memory copy, for
    # comparison) and optionally "compiled" (torch's version under `torch.compile`).
    forward: dict[str, float]
    # The seconds for a forward and a backward pass together.
    backward: dict[str, float]
    # The time of our backward pass in deterministic mode, divided by its time in normal mode.
    determinism: float | None = None
    # Two GPU times of our kernels, in seconds: for the forward pass, and for both passes together.
    on_gpu: tuple[float, float] | None = None


def _with_backward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    output = function(*inputs)
    if not output.requires_grad:
        return [output]
    return [output, *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], grad)]


def _check(case: Case, inputs: Sequence[Tensor], grad: Tensor) -> None:
    """Raise Mismatch if our output or gradients differ from torch's.

    Rounding a coordinate differently can select a different pixel, so a few elements may differ
    greatly. The comparison therefore uses the norm of the difference, instead of its maximum.
    """
    # Make the inputs of torch's operator contiguous. In torch 2.11, the CUDA gradient of padded
    # average pooling is wrong for channels_last inputs.
    promoted = [
        t.detach().to(torch.promote_types(t.dtype, torch.float32)).contiguous() for t in inputs
    ]
    promoted = [w.requires_grad_(t.requires_grad) for w, t in zip(promoted, inputs, strict=True)]
    ours = _with_backward(case.ours, inputs, grad)
    expected = _with_backward(case.torch, promoted, grad.to(promoted[0].dtype).contiguous())
    for i, (a, b) in enumerate(
        zip(ours if case.same_gradients else ours[:1], expected, strict=False)
    ):
        error = ((a.detach() - b.detach()).norm() / b.detach().norm().clamp(min=1e-6)).item()
        discontinuous = i > 0 or not case.same_gradients or "nearest" in case.label
        if not error < (0.05 if discontinuous else 1e-3 + torch.finfo(a.dtype).eps):
            raise Mismatch(f"result {i} differs from torch's by a relative error of {error:.1e}")


def speed_up(case: Case, inputs: Sequence[Tensor], rounds: int) -> float:
    """Return our speed-up over torch on the CPU, with the gradients that `inputs` require."""
    grad = torch.randn_like(case.ours(*inputs))
    _check(case, inputs, grad)
    calls = {
        "ours": functools.partial(_with_backward, case.ours, inputs, grad),
        "torch": functools.partial(_with_backward, case.torch, inputs, grad),
    }
    seconds = time_alternately(calls, grad.device, rounds)
    return seconds["torch"] / seconds["ours"]


def _inputs(case: Case, device: torch.device, traffic: int) -> tuple[list[Tensor], Tensor]:
    """Return the case's inputs, and our operator's output for them.

    The batch is enlarged with copies of itself, until the inputs and the output together have at
    least `traffic` bytes.
    """
    inputs = case.make()
    moved = [t.detach().to(device) for t in inputs]
    repeats = math.ceil(traffic / sum(t.nbytes for t in (*moved, case.ours(*moved))))
    if repeats > 1:
        moved = [torch.cat([t] * repeats) for t in moved]
    output = case.ours(*moved)
    return [t.requires_grad_(a.requires_grad) for t, a in zip(moved, inputs, strict=True)], output


def run_once(case: Case, device: torch.device, traffic: int) -> None:
    inputs, output = _inputs(case, device, traffic)
    # By default, autograd runs the backward passes of all calling threads on one shared thread.
    # Turn that off, so that they run in parallel.
    with torch.autograd.set_multithreading_enabled(False):
        _with_backward(case.ours, inputs, output)


def compile_kernels(cases: Sequence[Case], device: torch.device, traffic: int) -> None:
    """Compile the kernels in parallel, by running our operator for each case in a thread pool."""

    def run(case: Case) -> None:
        with contextlib.suppress(RuntimeError):  # The error is reported when the case is timed.
            run_once(case, device, traffic)

    max_workers = torch.cuda.mem_get_info(device)[0] // (8 * traffic + 2**30)
    with ThreadPoolExecutor(max(min(os.cpu_count() or 1, max_workers), 1)) as pool:
        list(pool.map(run, cases))
        with _deterministic():
            list(pool.map(run, cases))


def measure(
    case: Case, device: torch.device, rounds: int, with_compile: bool, traffic: int = 0
) -> Result:
    torch.manual_seed(0)
    inputs, output = _inputs(case, device, traffic)
    plain = [t.detach() for t in inputs]
    grad = torch.randn_like(output)
    _check(case, inputs, grad)

    functions = {"ours": case.ours, "torch": case.torch}
    forward: dict[str, Call] = {name: lambda f=f: f(*plain) for name, f in functions.items()}  # type: ignore[misc]
    if with_compile:
        torch.compiler.reset()
        compiled = torch.compile(case.torch, dynamic=False)
        forward["compiled"] = lambda: compiled(*plain)

    backward: dict[str, Call] = {
        name: lambda f=f: _with_backward(f, inputs, grad)  # type: ignore[misc]
        for name, f in functions.items()
    }
    times = time_alternately(forward, device, rounds), time_alternately(backward, device, rounds)
    # The "copy" baseline clones `block`. Its size is chosen so that the bytes read plus the bytes
    # written equal the total size of the forward pass's inputs and output. It is timed on its own,
    # because it would evict the inputs from the cache, and slow down only the call that follows it.
    block = torch.rand(sum(t.nbytes for t in (*plain, output)) // 8, device=device)
    times[0].update(time_alternately({"copy": block.clone}, device, rounds))
    if device.type == "cpu":  # On the CPU, every backward pass is already deterministic.
        return Result(case, *times)
    on_gpu = _kernel_seconds(forward["ours"]), _kernel_seconds(backward["ours"])
    return Result(case, *times, _cost_of_determinism(case, inputs, grad, rounds), on_gpu)


def _kernel_seconds(call: Call, repeats: int = 10) -> float:
    """Return the GPU time per call in seconds, without the time that the CPU needs to launch it.

    The GPU first sleeps for about 10 ms, so that all calls are queued before the first one starts.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(2 * 10**7)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _cost_of_determinism(case: Case, inputs: Sequence[Tensor], grad: Tensor, rounds: int) -> float:
    output, with_grad = case.ours(*inputs), [t for t in inputs if t.requires_grad]

    def usual() -> None:
        torch.autograd.grad(output, with_grad, grad, retain_graph=True)

    times = time_alternately(
        {"usual": usual, "fixed": _deterministic()(usual)}, grad.device, rounds
    )
    return times["fixed"] / times["usual"]


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
