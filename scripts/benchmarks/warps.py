"""Three benchmarks of `warp`: its modes, a comparison with OpenCV, and displacement fields."""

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
from benchmarks.report import format_ratio, table
from benchmarks.timing import Mismatch, Result, measure, time_alternately
from stn.geometry import FieldMapping
from stn.geometry.transforms.fields import compose

_CPU = torch.device("cpu")
_MODES: dict[str, dict[str, Any]] = {
    "Zeros": {},
    "Border": {"padding_mode": "border"},
    "Reflection": {"padding_mode": "reflection"},
    "Nearest": {"mode": "nearest"},
    "Bicubic": {"mode": "bicubic"},
    "channels_last": {"channels_last": True},
}
_PHOTOGRAPHS = ((400, 533), (768, 1024), (1536, 2048), (3024, 4032))
_FIELDS = ((12, 2, 96, 112), (4, 2, 224, 224), (1, 2, 436, 1024), (1, 3, 72, 88, 80))


def random_shapes(
    ndim: int, count: int, seed: int
) -> Iterator[tuple[cases.Shape, cases.Shape | None]]:
    """Yield random (input shape, output size) pairs, for inputs of 0.2 to 4 million elements.

    Every fourth pair has its own output size. The others have None, which means the input's size.
    """
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    for index in range(count):
        is_feature_map = index % 3 == 2  # Feature maps have many channels and few pixels.
        channels = (
            round(between(8, 256 if ndim == 2 else 32)) if is_feature_map else (1, 3)[index % 3]
        )
        side = between(*{2: ((24, 700), (12, 64)), 3: ((24, 110), (12, 32))}[ndim][is_feature_map])
        size = tuple(round(side * between(0.8, 1.25)) for _ in range(ndim))
        batch = max(round(between(2e5, 4e6) / channels / math.prod(size)), 1)
        scale = between(0.4, 2)
        output = tuple(round(n * scale) for n in size) if index % 4 == 3 else None
        yield (batch, channels, *size), output


def _ratios(results: list[Result], passes: str) -> list[float]:
    return [getattr(r, passes)["torch"] / getattr(r, passes)["ours"] for r in results]


def modes(seed: int, rounds: int) -> tuple[str, list[Result]]:
    rows, all_results = [["Over torch", *_MODES]], []
    for ndim, count in ((2, 18), (3, 6)):
        columns = []
        for name, options in _MODES.items():
            if ndim == 3 and name == "Bicubic":  # torch has no bicubic sampling in 3D.
                columns.append([""] * 3)
                continue
            random_cases = (
                cases.warp(name, *pair, **options) for pair in random_shapes(ndim, count, seed)
            )
            results = [measure(case, _CPU, rounds, with_compile=False) for case in random_cases]
            both = [_ratios(results, passes) for passes in ("forward", "backward")]
            ratios = [*map(statistics.geometric_mean, both), min(map(min, both))]
            columns.append([format_ratio(ratio) for ratio in ratios])
            all_results += results
        titles = (f"{ndim}D, {what}" for what in ("forward", "with backward", "worst row"))
        rows += [list(row) for row in zip(titles, *columns, strict=True)]
    return table(rows), all_results


def _speed_up_over_opencv(
    size: tuple[int, int], dtype: torch.dtype, projective: bool, rounds: int
) -> float:
    """Return the speed-up of `warp` over OpenCV on one image.

    Both functions read the same array and allocate a new output.
    """
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    height, width = size
    smooth = F.interpolate(255 * torch.rand(1, 3, height // 8, width // 8), size, mode="bilinear")
    image = smooth.to(dtype).contiguous(memory_format=torch.channels_last)
    cosine, sine = 0.92 * math.cos(0.35), 0.92 * math.sin(0.35)
    perspective = [0.15 * projective / width, -0.1 * projective / height, 1]
    about_center = torch.tensor(
        [[cosine, -sine, 0.02 * width], [sine, cosine, 0], perspective]
    ).double()
    units, center = torch.tensor([width / 2, height / 2, 1]).double().diag(), torch.eye(3).double()
    center[:2, 2] = torch.tensor([width - 1, height - 1]) / 2
    theta = (units.inverse() @ about_center @ units)[None, : 2 + projective].float()
    matrix = (center @ about_center @ center.inverse())[: 2 + projective].numpy()
    baseline = functools.partial(
        cv2.warpPerspective if projective else cv2.warpAffine,
        *(image[0].permute(1, 2, 0).numpy(), matrix, (width, height)),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    ours = functools.partial(SF.warp, image, theta)
    if not (torch.as_tensor(baseline()).float() - ours()[0].permute(1, 2, 0)).abs().mean() < 0.5:
        raise Mismatch("OpenCV's result differs from ours by 0.5 gray levels or more on average")
    seconds = time_alternately({"ours": ours, "opencv": baseline}, _CPU, rounds, own_threads=True)
    return seconds["opencv"] / seconds["ours"]


def photographs(rounds: int) -> str:
    import cv2

    megapixels = (f"{h * w / 1e6:.1f} MP" for h, w in _PHOTOGRAPHS)
    rows = [[f"Over OpenCV {cv2.__version__}", *megapixels, "Mean"]]
    for dtype, projective in itertools.product((torch.uint8, torch.float32), (False, True)):
        ratios = [_speed_up_over_opencv(size, dtype, projective, rounds) for size in _PHOTOGRAPHS]
        kind = "Bytes" if dtype == torch.uint8 else "Floats"
        title = f"{kind}, {'projective' if projective else 'affine'}"
        rows.append([title, *map(format_ratio, (*ratios, statistics.geometric_mean(ratios)))])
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
