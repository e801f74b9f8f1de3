"""Two benchmarks of `warp` against torch: on random shapes, and with displacement fields."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import cases
from benchmarks.report import format_ratio, table
from benchmarks.shapes import IMAGES, MAPS, VOLUME_MAPS, VOLUMES, Family
from benchmarks.timing import speed_up, time_alternately
from stn.geometry import FieldMapping
from stn.geometry.transforms.fields import compose

_CPU = torch.device("cpu")
_2D, _3D = {IMAGES: 8, MAPS: 4}, {VOLUMES: 4, VOLUME_MAPS: 2}
# Each row has a number of shapes from each family, and the options of `cases.warp`.
_ROWS: dict[str, tuple[dict[Family, int], dict[str, Any]]] = {
    "Images": ({IMAGES: 24}, {}),
    "Feature maps": ({MAPS: 24}, {}),
    "Nearest": ({IMAGES: 16, MAPS: 8}, {"mode": "nearest"}),
    "Bicubic": (_2D, {"mode": "bicubic"}),
    "Border padding": (_2D, {"padding_mode": "border"}),
    "Reflection padding": (_2D, {"padding_mode": "reflection"}),
    "channels_last": (_2D, {"channels_last": True}),
    "3D": (_3D, {}),
    "3D, nearest": (_3D, {"mode": "nearest"}),
    "3D, channels_last": (_3D, {"channels_last": True}),
}
# For each column: whether the image and theta need gradients.
_PASSES = {
    "Forward": (False, False),
    "With theta's gradient": (False, True),
    "With both gradients": (True, True),
}
_FIELDS = ((12, 2, 96, 112), (4, 2, 224, 224), (1, 2, 436, 1024), (1, 3, 72, 88, 80))


def _speed_ups(case: cases.Case, rounds: int) -> list[float]:
    inputs, ratios = case.make(), []
    for needed in _PASSES.values():
        tracked = [t.detach().requires_grad_(need) for t, need in zip(inputs, needed, strict=True)]
        ratios.append(speed_up(case, tracked, rounds))
    print(f"{case.label:62}", *(f"{format_ratio(ratio):>6}" for ratio in ratios), flush=True)
    return ratios


def measure(pattern: str, seed: int, rounds: int) -> str:
    """Return a Markdown table with the rows whose titles match `pattern`."""
    rows = [["Over torch", *_PASSES, "Worst case"]]
    for title, (counts, options) in _ROWS.items():
        if not re.search(pattern, title):
            continue
        torch.manual_seed(seed)
        pairs = [pair for family, count in counts.items() for pair in family.draw(count, seed)]
        ratios = [_speed_ups(cases.warp(title, *pair, **options), rounds) for pair in pairs]
        means = map(statistics.geometric_mean, zip(*ratios, strict=True))
        rows.append([title, *map(format_ratio, (*means, min(map(min, ratios))))])
    return table(rows)


def _field_ratios(shape: cases.Shape, rounds: int) -> Iterator[float]:
    """Yield our speed-ups over torch for warping by a displacement field and for composing fields.

    The identity grid that torch needs is precomputed, so that it is not timed.
    """
    count, ndim, *size = shape
    mode = "bilinear" if ndim == 2 else "trilinear"
    first, second = (
        F.interpolate(0.04 * torch.randn(count, ndim, *[8] * ndim), size, mode=mode) for _ in "12"
    )
    identity = F.affine_grid(torch.eye(ndim, ndim + 1)[None], [1, 1, *size], False)
    image = torch.rand(count, 1, *size)

    def sampled(values: Tensor, padding: str) -> Tensor:
        return F.grid_sample(values, identity + second.movedim(1, -1), "bilinear", padding, False)

    for ours, baseline in (
        (lambda: FieldMapping(second).sample(image), lambda: sampled(image, "zeros")),
        (lambda: compose(first, second), lambda: second + sampled(first, "border")),
    ):
        torch.testing.assert_close(ours(), baseline(), atol=1e-3, rtol=0)
        seconds = time_alternately({"ours": ours, "torch": baseline}, _CPU, rounds)
        yield seconds["torch"] / seconds["ours"]


def fields(rounds: int) -> str:
    columns = [[format_ratio(ratio) for ratio in _field_ratios(shape, rounds)] for shape in _FIELDS]
    titles = ("Warping one channel", "Composing two fields")
    head = ["Over torch", *(str(list(shape)) for shape in _FIELDS)]
    return table([head, *zip(titles, *columns, strict=True)])
