"""The benchmark cases. Each case pairs a call of our operator with the equivalent torch call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF

Shape = tuple[int, ...]

GROUPS = (
    *("warp 2D", "warp 3D", "grid_sample 2D", "grid_sample 3D", "affine_grid"),
    *("max_pool2d", "avg_pool2d", "adaptive_max_pool3d"),
    *("pad reflect, replicate, circular", "pad constant", "flip"),
    *("gaussian_blur", "lncc"),
)
OTHER = "other modes, dtypes and layouts"

IMAGES: Sequence[Shape] = (
    (64, 1, 28, 28),
    (256, 1, 42, 42),
    (1024, 1, 28, 28),
    (32, 3, 244, 244),
    (1, 3, 1080, 1920),
    (16, 32, 56, 56),
    (8, 128, 32, 32),
    (8, 3, 127, 191),
)
VOLUMES: Sequence[Shape] = ((1, 1, 128, 128, 128), (16, 1, 32, 32, 32), (4, 8, 24, 30, 27))
# Extra cases for `warp` and `grid_sample`, as pairs (input shape, output size). An output size of
# None means the input's size.
MORE_IMAGES: Sequence[tuple[Shape, Shape | None]] = (
    ((64, 3, 64, 64), None),
    ((8, 3, 300, 500), None),
    ((33, 2, 75, 53), None),
    ((5, 1, 411, 389), None),
    ((16, 64, 28, 28), None),
    ((7, 19, 45, 61), None),
    ((32, 256, 14, 14), None),
    ((128, 1, 60, 60), (28, 28)),
    ((16, 3, 300, 300), (96, 96)),
    ((32, 3, 64, 256), (32, 100)),
    ((16, 3, 48, 48), (131, 131)),
)
MORE_VOLUMES: Sequence[tuple[Shape, Shape | None]] = (
    ((2, 2, 45, 67, 53), None),
    ((8, 1, 60, 60, 60), (24, 24, 24)),
)
PHOTOS, FEATURES = (8, 3, 244, 244), (16, 64, 28, 28)


@dataclass(frozen=True)
class Case:
    group: str
    label: str
    # Creates the input tensors. The benchmark of the backward pass computes gradients with respect
    # to those that have `requires_grad=True`.
    make: Callable[[], list[Tensor]]
    ours: Callable[..., Tensor]
    torch: Callable[..., Tensor]
    same_gradients: bool = True


def thetas(batch: int, ndim: int) -> Tensor:
    """Return random affine matrices of shape [batch, ndim, ndim + 1].

    They rotate by up to 45 degrees in each plane, scale by 0.7 to 1.2, and shift by up to 0.1.
    """
    linear = torch.eye(ndim) * torch.empty(batch, 1, 1).uniform_(0.7, 1.2)
    for i, j in ((0, 1), (0, 2), (1, 2))[: 1 if ndim == 2 else 3]:
        angle = torch.empty(batch).uniform_(-math.pi / 4, math.pi / 4)
        angle[0] = math.pi / 6  # This ensures a clear rotation even if the batch size is 1.
        rotation = torch.eye(ndim).repeat(batch, 1, 1)
        rotation[:, i, i] = rotation[:, j, j] = angle.cos()
        rotation[:, i, j], rotation[:, j, i] = -angle.sin(), angle.sin()
        linear = linear @ rotation
    return torch.cat([linear, torch.empty(batch, ndim, 1).uniform_(-0.1, 0.1)], 2)


def _image(shape: Shape, dtype: torch.dtype, channels_last: bool) -> Tensor:
    image = torch.rand(shape).to(dtype)
    return image.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else image


def _label(name: str, shape: Shape, dtype: torch.dtype, channels_last: bool, options: Any) -> str:
    words = [name, str(list(shape)).replace(" ", ""), *map(str, options)]
    words += [str(dtype).removeprefix("torch.")] * (dtype != torch.float32)
    return " ".join(words + ["channels_last"] * channels_last)


def _option_labels(options: dict[str, Any], size: Shape | None) -> list[str]:
    words = [name if value is True else value for name, value in options.items()]
    return words if size is None else [f"to {'x'.join(map(str, size))}", *words]


def warp(
    group: str, shape: Shape, size: Shape | None = None, channels_last: bool = False, **options: Any
) -> Case:
    corners = options.get("align_corners", False)

    def baseline(image: Tensor, theta: Tensor) -> Tensor:
        grid = F.affine_grid(theta, [*image.shape[:2], *(size or shape[2:])], corners)
        return F.grid_sample(image, grid, **{**options, "align_corners": corners})

    return Case(
        group,
        _label("warp", shape, torch.float32, channels_last, _option_labels(options, size)),
        lambda: [
            _image(shape, torch.float32, channels_last),
            thetas(shape[0], len(shape) - 2).requires_grad_(),
        ],
        lambda image, theta: SF.warp(image, theta, size, **options),
        baseline,
    )


def grid_sample(
    group: str,
    shape: Shape,
    size: Shape | None = None,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    **options: Any,
) -> Case:
    def make() -> list[Tensor]:
        grid = F.affine_grid(
            thetas(shape[0], len(shape) - 2), [*shape[:2], *(size or shape[2:])], False
        )
        return [
            _image(shape, dtype, channels_last).requires_grad_(),
            grid.to(dtype).requires_grad_(),
        ]

    def baseline(image: Tensor, grid: Tensor) -> Tensor:
        # Use at least float32 on the CPU, where torch's half-precision sampler reads out of bounds.
        compute_dtype = (
            torch.promote_types(image.dtype, torch.float32) if image.is_cpu else image.dtype
        )
        settings = {"align_corners": False, **options}
        return F.grid_sample(image.to(compute_dtype), grid.to(compute_dtype), **settings).to(
            image.dtype
        )

    label = _label("grid_sample", shape, dtype, channels_last, _option_labels(options, size))
    return Case(group, label, make, lambda *tensors: SF.grid_sample(*tensors, **options), baseline)


def antialiased(shape: Shape, side: int) -> Case:
    """Return a case that compares anti-aliased `warp` with torch's anti-aliased `interpolate`.

    The two functions use different filters. The input is therefore a smooth image, on which their
    results still agree.
    """

    def make() -> list[Tensor]:
        smooth = F.interpolate(torch.rand(*shape[:2], 2, 2), shape[2:], mode="bilinear")
        return [smooth.requires_grad_(), torch.eye(2, 3).repeat(shape[0], 1, 1)]

    return Case(
        OTHER,
        _label(
            "warp", shape, torch.float32, False, _option_labels({"antialias": True}, (side, side))
        ),
        make,
        lambda image, theta: SF.warp(image, theta, side, padding_mode="border", antialias=True),
        lambda image, _: F.interpolate(image, side, mode="bilinear", antialias=True),
        same_gradients=False,
    )


def affine_grid(shape: Shape) -> Case:
    return Case(
        "affine_grid",
        _label("affine_grid", shape, torch.float32, False, ()),
        lambda: [thetas(shape[0], len(shape) - 2).requires_grad_()],
        lambda theta: SF.affine_grid(theta, [len(theta), *shape[1:]], False),
        lambda theta: F.affine_grid(theta, [len(theta), *shape[1:]], False),
    )


def same_name(
    group: str,
    name: str,
    shape: Shape,
    *options: Any,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Case:
    ours, baseline = getattr(SF, name), getattr(torch if name == "flip" else F, name)
    return Case(
        group,
        _label(name, shape, dtype, channels_last, options),
        lambda: [_image(shape, dtype, channels_last).requires_grad_()],
        lambda x: ours(x, *options),
        lambda x: baseline(x, *options),
    )


def _filtered(image: Tensor, taps: Tensor) -> Tensor:
    """Apply the 1D filter `taps` along each spatial axis of each channel, with zero padding."""
    ndim, channels = image.dim() - 2, image.shape[1]
    for axis in range(ndim):
        shape = [len(taps) if i == axis else 1 for i in range(ndim)]
        weight = taps.to(image).view(shape).expand(channels, 1, *shape)
        convolve = F.conv2d if ndim == 2 else F.conv3d
        image = convolve(image, weight, padding=[n // 2 for n in shape], groups=channels)
    return image


def gaussian_blur(shape: Shape, sigma: int) -> Case:
    taps = (-0.5 * (torch.arange(-4 * sigma, 4 * sigma + 1) / sigma) ** 2).softmax(0)
    return Case(
        "gaussian_blur",
        _label("gaussian_blur", shape, torch.float32, False, (sigma,)),
        lambda: [torch.rand(shape).requires_grad_()],
        lambda image: SF.gaussian_blur(image, sigma, padding_mode="zeros"),
        lambda image: _filtered(image, taps),
    )


def lncc(shape: Shape, window: int) -> Case:
    def baseline(a: Tensor, b: Tensor) -> Tensor:
        box = torch.ones(window)
        sums = _filtered(torch.cat([a, b, a * a, b * b, a * b], 1), box)
        mean_a, mean_b, aa, bb, ab = (sums / _filtered(torch.ones_like(a[:1]), box)).split(1, 1)
        return (ab - mean_a * mean_b) ** 2 / ((aa - mean_a**2 + 1e-5) * (bb - mean_b**2 + 1e-5))

    return Case(
        "lncc",
        _label("lncc", shape, torch.float32, False, (window,)),
        lambda: [torch.rand(shape).requires_grad_(), torch.rand(shape)],
        lambda a, b: SF.lncc(a, b, window, reduction="none"),
        baseline,
    )


def _main_cases() -> Iterator[Case]:
    for ndim, shapes, more in ((2, IMAGES, MORE_IMAGES), (3, VOLUMES, MORE_VOLUMES)):
        rows = [*((shape, None) for shape in shapes), *more]
        yield from (warp(f"warp {ndim}D", *row) for row in rows)
        yield from (grid_sample(f"grid_sample {ndim}D", *row) for row in rows)
    yield from (affine_grid(shape) for shape in (*IMAGES[:5], IMAGES[-1], *VOLUMES[:2]))
    for name in ("max_pool2d", "avg_pool2d"):
        yield from (same_name(name, name, shape, 2) for shape in (*IMAGES, (64, 20, 8, 8)))
        yield from (same_name(name, name, shape, 3, 2, 1) for shape in IMAGES[2:])
    for shape, size in zip(VOLUMES, (16, 8, (7, 7, 7)), strict=True):
        yield same_name("adaptive_max_pool3d", "adaptive_max_pool3d", shape, size)
    for shape in IMAGES[2:]:
        for mode in ("reflect", "replicate", "circular"):
            yield same_name("pad reflect, replicate, circular", "pad", shape, (2, 2, 2, 2), mode)
        yield same_name("pad constant", "pad", shape, (2, 2, 2, 2))
        yield from (same_name("flip", "flip", shape, dims) for dims in ((3,), (2,)))
    for shape in ((256, 1, 42, 42), PHOTOS, (1, 3, 80, 96, 112)):
        yield from (gaussian_blur(shape, sigma) for sigma in (1, 3))
    for shape in ((16, 1, 160, 192), (1, 1, 80, 96, 112)):
        yield from (lncc(shape, window) for window in (5, 9))


def _other_cases() -> Iterator[Case]:
    for shape in (PHOTOS, FEATURES):
        for mode in ("nearest", "bicubic"):
            yield grid_sample(OTHER, shape, mode=mode)
        # On a GPU, torch uses cuDNN only with align_corners=True, so time that setting too.
        yield warp(OTHER, shape, align_corners=True)
        yield grid_sample(OTHER, shape, align_corners=True)
        yield warp(OTHER, shape, channels_last=True)
        yield grid_sample(OTHER, shape, channels_last=True)
        for name in ("max_pool2d", "avg_pool2d"):
            yield same_name(OTHER, name, shape, 2, channels_last=True)
            yield same_name(OTHER, name, shape, 3, 2, 1, channels_last=True)
            yield same_name(OTHER, name, shape, 3, 1, 1)
        for size in (1, 7):
            for channels_last in (False, True):
                yield same_name(
                    OTHER, "adaptive_avg_pool2d", shape, size, channels_last=channels_last
                )
        yield same_name(OTHER, "adaptive_max_pool2d", shape, 7)
        for mode in ("constant", "reflect"):
            yield same_name(OTHER, "pad", shape, (2, 2, 2, 2), mode, channels_last=True)
        yield same_name(OTHER, "flip", shape, (3,), channels_last=True)
    yield antialiased((16, 3, 300, 300), 64)
    for padding in ("border", "reflection"):
        yield grid_sample(OTHER, PHOTOS, padding_mode=padding)
    yield grid_sample(OTHER, VOLUMES[1], mode="nearest")
    yield grid_sample(OTHER, VOLUMES[2], channels_last=True)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        yield grid_sample(OTHER, PHOTOS, dtype=dtype)
        yield same_name(OTHER, "max_pool2d", FEATURES, 2, dtype=dtype)
        yield same_name(OTHER, "avg_pool2d", FEATURES, 3, 2, 1, dtype=dtype)
        yield same_name(OTHER, "flip", PHOTOS, (3,), dtype=dtype)
    for kind in ("max", "avg"):
        yield same_name(OTHER, f"{kind}_pool1d", (32, 64, 1000), 2)
        yield same_name(OTHER, f"{kind}_pool3d", VOLUMES[1], 2)
        yield same_name(OTHER, f"adaptive_{kind}_pool1d", (32, 64, 1000), 30)
    yield same_name(OTHER, "adaptive_avg_pool3d", VOLUMES[1], 8)
    yield same_name(OTHER, "pad", VOLUMES[1], (1,) * 6, "replicate")


def all_cases() -> list[Case]:
    return [*_main_cases(), *_other_cases()]
