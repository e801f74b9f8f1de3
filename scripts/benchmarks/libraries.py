"""Measure how much `stn.patch_torch` speeds up unmodified kornia and MONAI code."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import stn
from benchmarks.report import table
from benchmarks.timing import time_alternately

Call = Callable[[Tensor, Tensor], Tensor]


def _cases() -> Iterator[tuple[str, Call, Tensor, Tensor]]:
    from kornia.geometry import warp_affine
    from monai.networks.blocks import Warp
    from monai.networks.layers import AffineTransform

    for shape in ((64, 1, 64, 64), (16, 3, 224, 224)):
        matrices = torch.eye(2, 3) + 0.15 * torch.randn(shape[0], 2, 3)
        call = functools.partial(warp_affine, dsize=shape[2:])
        yield "kornia `warp_affine`", call, torch.rand(shape), matrices
    for volumes in (torch.rand(4, 1, 48, 48, 48), torch.rand(1, 1, 128, 128, 128)):
        count, _, *size = volumes.shape
        flow = F.interpolate(3 * torch.randn(count, 3, 6, 6, 6), size, mode="trilinear")
        yield "MONAI `Warp`", Warp(), volumes, flow
        theta = torch.eye(3, 4) + 0.15 * torch.randn(count, 3, 4)
        yield "MONAI `AffineTransform`", AffineTransform(normalized=True), volumes, theta


def _run(call: Call, images: Tensor, parameters: Tensor, backward: bool) -> Tensor:
    output = call(images, parameters.detach().requires_grad_(backward))
    if backward:
        output.backward(images)
    return output


def _seconds(run: Callable[[], Tensor]) -> float:
    return time_alternately({"run": run}, torch.device("cpu"), 1)["run"]


def measure(rounds: int = 5) -> str:
    torch.manual_seed(0)
    rows = [["Call", "Input", "Forward", "With backward"]]
    for name, call, images, parameters in _cases():
        expected, cells = call(images, parameters), []
        with stn.patch_torch():
            torch.testing.assert_close(call(images, parameters), expected, atol=1e-3, rtol=0)
        for backward in (False, True):
            run = functools.partial(_run, call, images, parameters, backward)
            ratios = []
            for _ in range(rounds):
                unpatched = _seconds(run)
                with stn.patch_torch():
                    ratios.append(unpatched / _seconds(run))
            cells.append(f"{statistics.median(ratios):.1f}x")
        rows.append([name, str(list(images.shape)), *cells])
    return table(rows)
