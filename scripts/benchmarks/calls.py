"""Measure each operator's call overhead on a 4x4 image, where the kernel time is negligible."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from benchmarks.cases import thetas
from benchmarks.report import table
from benchmarks.timing import Call, time_alternately
from stn.backends import call_path


def _calls(f: ModuleType, image: Tensor, theta: Tensor, grid: Tensor) -> dict[str, Call]:
    """Return a test call for each operator in `f`, which is stn's or torch's functional module."""
    size, flip = (1, 1, 4, 4), getattr(f, "flip", torch.flip)

    def two_calls() -> Tensor:
        return f.grid_sample(image, f.affine_grid(theta, size, False), align_corners=False)

    return {
        "warp": two_calls if f is F else lambda: f.warp(image, theta),
        "grid_sample": lambda: f.grid_sample(image, grid, align_corners=False),
        "affine_grid": lambda: f.affine_grid(theta, size, False),
        "max_pool2d": lambda: f.max_pool2d(image, 2),
        "avg_pool2d": lambda: f.avg_pool2d(image, 2),
        "adaptive_max_pool2d": lambda: f.adaptive_max_pool2d(image, 2),
        "adaptive_avg_pool2d": lambda: f.adaptive_avg_pool2d(image, 2),
        "pad constant": lambda: f.pad(image, (1, 1, 1, 1)),
        "pad reflect": lambda: f.pad(image, (1, 1, 1, 1), "reflect"),
        "flip": lambda: flip(image, (3,)),
    }


def _with_backward(call: Callable[[], Tensor], inputs: list[Tensor]) -> Call:
    grad = torch.ones_like(call())
    return lambda: torch.autograd.grad(call(), inputs, grad, allow_unused=True)


def measure(device: torch.device, rounds: int = 31) -> str:
    theta = thetas(1, 2)
    plain = [torch.rand(1, 1, 4, 4), theta, F.affine_grid(theta, [1, 1, 4, 4], False)]
    plain = [tensor.to(device) for tensor in plain]
    with_grad = [tensor.clone().requires_grad_() for tensor in plain]
    heading = f"Call, on the {call_path(device).name} path"
    rows = [[heading, "Forward, µs", "Of torch's time", "With backward, µs", "Of torch's time"]]
    for name in _calls(SF, *plain):
        rows.append([f"`{name}`"])
        for inputs in (plain, with_grad):
            calls = {side: _calls(f, *inputs)[name] for side, f in (("ours", SF), ("torch", F))}
            if inputs is with_grad:
                calls = {side: _with_backward(call, inputs) for side, call in calls.items()}  # type: ignore[arg-type]
            times = time_alternately(calls, device, rounds)
            rows[-1] += [f"{times['ours'] * 1e6:.1f}", f"{times['ours'] / times['torch']:.2f}"]
    return table(rows)
