"""Checking a case's results, then timing the rivals in turn."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.cases import OTHER, Case

Call = Callable[[], object]
_TURN_SECONDS = 0.003


def alternate(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    """Each call's median seconds. They take turns, so a change in the machine's load hits all."""

    def timed(call: Call, repeats: int) -> float:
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
        repeats[name] = max(1, round(_TURN_SECONDS / timed(call, 1)))
    turns = [
        {name: timed(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


@dataclass(frozen=True)
class Result:
    case: Case
    forward: dict[str, float]  # seconds of "ours", "torch", "copy" and perhaps "compiled", "opencv"
    backward: dict[str, float]  # of forward plus backward


def _with_backward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], grad)]


def _check(case: Case, inputs: Sequence[Tensor], grad: Tensor) -> None:
    """Compare in norm: a rounded coordinate may pick another pixel at a few points."""
    wide = [
        t.detach().to(torch.promote_types(t.dtype, torch.float32)).requires_grad_(t.requires_grad)
        for t in inputs
    ]
    ours = _with_backward(case.ours, inputs, grad)
    theirs = _with_backward(case.torch, wide, grad.to(wide[0].dtype))
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = ((a.detach() - b.detach()).norm() / b.detach().norm().clamp(min=1e-6)).item()
        jumps = i > 0 or "nearest" in case.label
        if not error < (0.05 if jumps else 1e-3 + torch.finfo(a.dtype).eps):
            raise SystemExit(f"{case.label}: result {i} differs from torch's by {error:.1e}")


def _opencv(image: Tensor, theta: Tensor, ours: Tensor) -> Call:
    """warpAffine on each image, in OpenCV's own layout and pixel convention, into fresh arrays."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    height, width = image.shape[2:]
    to_pixels = torch.tensor(
        [[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]]
    )
    matrices = (to_pixels[:2, :2] @ theta @ to_pixels.inverse()).double()
    matrices[:, :, 2] += to_pixels[:2, 2]
    pairs = list(zip(image.permute(0, 2, 3, 1).contiguous().numpy(), matrices.numpy(), strict=True))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def call() -> list[object]:
        return [
            cv2.warpAffine(pixels, matrix, (width, height), flags=flags) for pixels, matrix in pairs
        ]

    first = torch.as_tensor(call()[0]).view(height, width, -1).permute(2, 0, 1)
    if not (first - ours[0]).abs().mean() < 0.02:  # some versions round coordinates to 1/32 pixel
        raise SystemExit("OpenCV's result differs from ours")
    return call


def measure(
    case: Case, device: torch.device, rounds: int, rivals: bool, deterministic: bool
) -> Result:
    torch.manual_seed(0)
    inputs = [t.detach().to(device).requires_grad_(t.requires_grad) for t in case.make()]
    plain = [t.detach() for t in inputs]
    output = case.ours(*plain)
    grad = torch.randn_like(output)
    _check(case, inputs, grad)

    # A copy that reads and writes as many bytes in all as the forward pass must.
    block = torch.zeros(sum(t.nbytes for t in (*plain, output)) // 8, device=device)
    functions = {"ours": case.ours, "torch": case.torch}
    forward: dict[str, Call] = {name: lambda f=f: f(*plain) for name, f in functions.items()}  # type: ignore[misc]
    forward["copy"] = block.clone
    if rivals and case.group != OTHER:
        torch.compiler.reset()
        compiled = torch.compile(case.torch, dynamic=False)
        forward["compiled"] = lambda: compiled(*plain)
        if case.opencv and device.type == "cpu":
            forward["opencv"] = _opencv(plain[0], plain[1], output)

    backward: dict[str, Call] = {
        name: lambda f=f: _with_backward(f, inputs, grad)  # type: ignore[misc]
        for name, f in functions.items()
    }
    if deterministic:
        backward["deterministic"] = lambda: _deterministically(backward["ours"])
    return Result(case, alternate(forward, device, rounds), alternate(backward, device, rounds))


def _deterministically(call: Call) -> None:
    torch.use_deterministic_algorithms(True)
    try:
        call()
    finally:
        torch.use_deterministic_algorithms(False)
