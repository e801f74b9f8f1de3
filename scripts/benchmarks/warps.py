"""`warp` in every mode, on photographs against OpenCV, and by displacement fields."""

from __future__ import annotations

import functools
import itertools
import math
import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from benchmarks import cases
from benchmarks.report import table, times
from benchmarks.timing import Mismatch, Result, alternate, measure
from stn.geometry import FieldMapping
from stn.geometry.transforms.fields import compose

_CPU = torch.device("cpu")
_MODES: dict[str, dict[str, Any]] = {
    "Zeros": {},
    "Border": {"padding_mode": "border"},
    "Reflection": {"padding_mode": "reflection"},
    "Nearest": {"mode": "nearest"},
    "Bicubic": {"mode": "bicubic"},
    "channels_last": {"last": True},
}
_PHOTOGRAPHS = ((400, 533), (768, 1024), (1536, 2048), (3024, 4032))
_FIELDS = ((12, 2, 96, 112), (4, 2, 224, 224), (1, 2, 436, 1024), (1, 3, 72, 88, 80))


def drawn_shapes(
    ndim: int, count: int, seed: int
) -> Iterator[tuple[cases.Shape, cases.Shape | None]]:
    """Inputs of 0.2 to 4 million elements. Every fourth has an output of another size."""
    draw = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    for index in range(count):
        is_map = index % 3 == 2  # of features, which have many channels and few pixels
        channels = round(between(8, 256 if ndim == 2 else 32)) if is_map else (1, 3)[index % 3]
        side = between(*{2: ((24, 700), (12, 64)), 3: ((24, 110), (12, 32))}[ndim][is_map])
        size = tuple(round(side * between(0.8, 1.25)) for _ in range(ndim))
        batch = max(round(between(2e5, 4e6) / channels / math.prod(size)), 1)
        scale = between(0.4, 2)
        output = tuple(round(n * scale) for n in size) if index % 4 == 3 else None
        yield (batch, channels, *size), output


def _ratios(results: list[Result], passes: str) -> list[float]:
    return [getattr(r, passes)["torch"] / getattr(r, passes)["ours"] for r in results]


def modes(seed: int, rounds: int) -> tuple[str, list[Result]]:
    rows, everything = [["Over torch", *_MODES]], []
    for ndim, count in ((2, 18), (3, 6)):
        columns = []
        for name, options in _MODES.items():
            if ndim == 3 and name == "Bicubic":  # torch has none
                columns.append([""] * 3)
                continue
            drawn = (cases.warp(name, *pair, **options) for pair in drawn_shapes(ndim, count, seed))
            results = [measure(case, _CPU, rounds, rivals=False) for case in drawn]
            both = [_ratios(results, passes) for passes in ("forward", "backward")]
            figures = [*map(statistics.geometric_mean, both), min(map(min, both))]
            columns.append([times(figure) for figure in figures])
            everything += results
        titles = (f"{ndim}D, {what}" for what in ("forward", "with backward", "worst row"))
        rows += [list(row) for row in zip(titles, *columns, strict=True)]
    return table(rows), everything


def _over_opencv(size: tuple[int, int], dtype: torch.dtype, projective: bool, rounds: int) -> float:
    """Both read the same array, and make a fresh one."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    height, width = size
    smooth = F.interpolate(255 * torch.rand(1, 3, height // 8, width // 8), size, mode="bilinear")
    image = smooth.to(dtype).contiguous(memory_format=torch.channels_last)
    cosine, sine = 0.92 * math.cos(0.35), 0.92 * math.sin(0.35)
    tilt = [0.15 * projective / width, -0.1 * projective / height, 1]
    about_center = torch.tensor([[cosine, -sine, 0.02 * width], [sine, cosine, 0], tilt]).double()
    units, center = torch.tensor([width / 2, height / 2, 1]).double().diag(), torch.eye(3).double()
    center[:2, 2] = torch.tensor([width - 1, height - 1]) / 2
    theta = (units.inverse() @ about_center @ units)[None, : 2 + projective].float()
    matrix = (center @ about_center @ center.inverse())[: 2 + projective].numpy()
    theirs = functools.partial(
        cv2.warpPerspective if projective else cv2.warpAffine,
        *(image[0].permute(1, 2, 0).numpy(), matrix, (width, height)),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    ours = functools.partial(SF.warp, image, theta)
    if not (torch.as_tensor(theirs()).float() - ours()[0].permute(1, 2, 0)).abs().mean() < 0.5:
        raise Mismatch("OpenCV's result differs from ours")
    seconds = alternate({"ours": ours, "opencv": theirs}, _CPU, rounds, own_threads=True)
    return seconds["opencv"] / seconds["ours"]


def photographs(rounds: int) -> str:
    import cv2

    megapixels = (f"{h * w / 1e6:.1f} MP" for h, w in _PHOTOGRAPHS)
    rows = [[f"Over OpenCV {cv2.__version__}", *megapixels, "Mean"]]
    for dtype, projective in itertools.product((torch.uint8, torch.float32), (False, True)):
        ratios = [_over_opencv(size, dtype, projective, rounds) for size in _PHOTOGRAPHS]
        kind = "Bytes" if dtype == torch.uint8 else "Floats"
        title = f"{kind}, {'projective' if projective else 'affine'}"
        rows.append([title, *map(times, (*ratios, statistics.geometric_mean(ratios)))])
    return table(rows)


def _field_ratios(shape: cases.Shape, rounds: int) -> Iterator[float]:
    """Of warping, and of composing. torch's identity grid is made beforehand."""
    count, ndim, *size = shape
    mode = "bilinear" if ndim == 2 else "trilinear"
    first, second = (
        F.interpolate(0.04 * torch.randn(count, ndim, *[8] * ndim), size, mode=mode) for _ in "12"
    )
    identity = F.affine_grid(torch.eye(ndim, ndim + 1)[None], [1, 1, *size], False)
    image = torch.rand(count, 1, *size)

    def sampled(values: Tensor, padding: str) -> Tensor:
        return F.grid_sample(values, identity + second.movedim(1, -1), "bilinear", padding, False)

    for ours, theirs in (
        (lambda: FieldMapping(second).sample(image), lambda: sampled(image, "zeros")),
        (lambda: compose(first, second), lambda: second + sampled(first, "border")),
    ):
        torch.testing.assert_close(ours(), theirs(), atol=1e-3, rtol=0)
        seconds = alternate({"ours": ours, "torch": theirs}, _CPU, rounds)
        yield seconds["torch"] / seconds["ours"]


def fields(rounds: int) -> str:
    columns = [[times(ratio) for ratio in _field_ratios(shape, rounds)] for shape in _FIELDS]
    titles = ("Warping one channel", "Composing two fields")
    head = ["Over torch", *(str(list(shape)) for shape in _FIELDS)]
    return table([head, *zip(titles, *columns, strict=True)])
