"""Benchmark `warp(..., index=...)` against torchvision's `roi_align` with `sampling_ratio=1`."""

from __future__ import annotations

import statistics

import torch
import torchvision
from torch import Tensor

import stn.functional as SF
from benchmarks.report import format_ratio, table
from benchmarks.timing import Call, Mismatch, time_alternately

# Each case is (shape of the feature maps, number of boxes, side length of each box's output).
_CASES = (
    ((1, 256, 50, 68), 300, 7),
    ((2, 256, 100, 136), 512, 7),
    ((2, 256, 200, 272), 512, 7),
    ((4, 256, 38, 50), 400, 7),
    ((2, 256, 100, 136), 256, 14),
)
_LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def _speed_ups(maps: Tensor, count: int, side: int, rounds: int) -> list[float]:
    """Return two speed-ups over `roi_align`: for the forward pass, and for forward plus backward.

    The backward pass computes the gradient of `maps`.
    """
    images, _, height, width = maps.shape
    index = torch.randint(images, (count,)).to(maps.device)
    halves = (0.05 + 0.3 * torch.rand(count, 2)).to(maps.device)
    centers = (2 * torch.rand_like(halves) - 1) * (0.95 - halves)
    theta = torch.cat([halves.diag_embed(), centers[..., None]], 2)
    corners = torch.cat([centers - halves, centers + halves], 1) + 1
    boxes = torch.cat([index[:, None], corners * corners.new_tensor([width, height] * 2) / 2], 1)
    functions = {
        "ours": lambda x: SF.warp(x, theta, side, index=index),
        "torchvision": lambda x: torchvision.ops.roi_align(x, boxes, side, 1.0, 1, aligned=True),
    }
    if not torch.allclose(functions["ours"](maps), functions["torchvision"](maps), atol=1e-3):
        raise Mismatch("the regions differ from those of roi_align")
    tracked = maps.detach().requires_grad_()

    def forward(name: str) -> Call:
        return lambda: functions[name](maps)

    def with_backward(name: str) -> Call:
        grad = torch.randn_like(functions[name](maps))
        return lambda: torch.autograd.grad(functions[name](tracked), tracked, grad)

    times = (
        time_alternately({name: make(name) for name in functions}, maps.device, rounds)
        for make in (forward, with_backward)
    )
    return [seconds["torchvision"] / seconds["ours"] for seconds in times]


def measure(device: torch.device, rounds: int) -> str:
    """Return a Markdown table of the speed-ups."""
    torch.manual_seed(0)
    headings = [f"{name}, {kind}" for name in _LAYOUTS for kind in ("forward", "with backward")]
    labels, rows = [], []
    for shape, count, side in _CASES:
        maps = torch.rand(shape, device=device)
        layouts = (maps.contiguous(memory_format=layout) for layout in _LAYOUTS.values())
        labels.append(f"{count} of {side}x{side} from {'x'.join(map(str, shape))}")
        rows.append([ratio for x in layouts for ratio in _speed_ups(x, count, side, rounds)])
    labels.append("Geometric mean")
    rows.append([statistics.geometric_mean(column) for column in zip(*rows, strict=True)])
    body = [[label, *map(format_ratio, row)] for label, row in zip(labels, rows, strict=True)]
    return table([["Regions, over `roi_align`", *headings], *body])
