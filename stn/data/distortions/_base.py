"""The base class of distortions, and what they share: random draws and placing an image."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size, check_number
from stn.data.distortions._tape import Draw, Tape
from stn.functional._ops.formula import evaluate
from stn.geometry import Mapping, MatrixMapping
from stn.geometry._numerics import constant, full_precision
from stn.geometry.coordinates import vector

Size = tuple[int, ...]
Follow = Callable[[Tensor, Mapping, Size], Tensor]


class SampleForm(NamedTuple):
    """The channels and spatial size of a sample, and how many classes its targets have."""

    channels: int
    size: Size
    classes: int


class Draws:
    """Random numbers for a batch. They come from the generator's device and go to the images'."""

    def __init__(self, count: int, generator: torch.Generator, device: torch.device) -> None:
        self.count = count
        self.generator = generator
        self.device = device

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self._take(lambda g: self._empty(shape).uniform_(low, high, generator=g))

    def normal(self, *shape: int) -> Tensor:
        return self._take(lambda g: self._empty(shape).normal_(generator=g))

    def angles(self, degrees: float, *shape: int) -> Tensor:
        return self.uniform(-math.radians(degrees), math.radians(degrees), *shape)

    def corners(self, part: Sequence[int], whole: Sequence[int]) -> Tensor:
        """(N, 2): whole-pixel (x, y) positions that keep a box of size `part` within `whole`."""
        unit = self.uniform(0, 1, 2)
        choices = sides(whole, unit) - sides(part, unit) + 1
        return torch.minimum(unit * choices, choices - 1).long()

    def _take(self, draw: Draw) -> Tensor:
        if isinstance(self.generator, Tape):
            return self.generator.take(draw, self.device)
        return draw(self.generator).to(self.device)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(self.count, *shape, dtype=torch.float32, device=self.generator.device)


class Distortion(ABC):
    """Makes samples from source images, with no state of its own.

    Attributes:
        sources: how many consecutive source images go into one sample.
        distinct: whether those must be different images.
        task: the task of the models that the samples suit; see `stn.models`.
    """

    sources = 1
    distinct = False
    task = "classification"
    _source_ndims: tuple[int, ...] = (2,)

    def output(self, channels: int, size: SizeLike, classes: int) -> SampleForm:
        """What samples look like when made from sources with this layout."""
        size = as_size("size", size, None)
        if len(size) not in self._source_ndims:
            raise ValueError(f"this distortion takes 2D images, got a size of {size}")
        return self._output(SampleForm(channels, size, classes))

    def __call__(
        self,
        images: Tensor,
        labels: Tensor,
        generator: torch.Generator,
        follow: Follow | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Inputs and targets from float images (B * sources, C, H, W) in [0, 1] and their labels.

        All randomness comes from `generator`, which may be on the CPU whatever the images' device.
        If the images are only warped, `follow(labels, mapping, size)` may move their targets too.
        """
        if not images.is_floating_point():
            raise TypeError(f"images must be floats in [0, 1], got {images.dtype}")
        if images.dim() - 2 not in self._source_ndims:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        if len(images) != len(labels) or len(images) % self.sources:
            raise ValueError(
                f"images and labels must have one length, a multiple of {self.sources}, "
                f"got {len(images)} and {len(labels)}"
            )
        size = self.output(images.shape[1], tuple(images.shape[2:]), 1).size
        draws = Draws(len(images) // self.sources, generator, images.device)
        with full_precision(images):
            if follow is not None and isinstance(self, Warp) and self.sources == 1:
                mapping = self._mapping(images, size, draws)
                return self._sampled(images, size, mapping), follow(labels, mapping, size)
            return self._samples(images, labels, size, draws)

    def _samples(
        self, images: Tensor, labels: Tensor, size: Size, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        return self._inputs(images, size, draws), self._targets(labels)

    def _output(self, source: SampleForm) -> SampleForm:
        return source

    @abstractmethod
    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        """The samples, of spatial size `size`."""

    def _targets(self, labels: Tensor) -> Tensor:
        return labels


class Warp(Distortion):
    """A distortion that is one mapping for each image, which targets can therefore follow."""

    padding_mode = "zeros"

    @abstractmethod
    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping: ...

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return self._sampled(images, size, self._mapping(images, size, draws))

    def _sampled(self, images: Tensor, size: Size, mapping: Mapping) -> Tensor:
        return mapping.sample(images, size, padding_mode=self.padding_mode)


def sides(size: Sequence[int], like: Tensor) -> Tensor:
    """A spatial size as lengths along x, y[, z]."""
    return constant(vector, *tuple(size)[::-1], like=like)


def canvas(size: Size | None, source: Size, for_mnist: int) -> Size:
    """The chosen size, or else one that is to the source as `for_mnist` is to 28."""
    return size or tuple(round(side * for_mnist / 28) for side in source)


def optional_size(size: SizeLike | None, ndim: int) -> Size | None:
    return None if size is None else as_size("size", size, ndim)


def check_fraction(name: str, value: float, most: float = 1.0) -> float:
    if check_number(name, value) > most:
        raise ValueError(f"{name} must be from 0 to {most:g}, got {value!r}")
    return float(value)


def check_scales(scale: Sequence[float]) -> tuple[float, float]:
    if not isinstance(scale, Sequence) or len(scale) != 2:
        raise ValueError(f"scale must be [smallest, largest], got {scale!r}")
    low, high = (check_number("each of scale", value, positive=True) for value in scale)
    if low > high:
        raise ValueError(f"scale must be [smallest, largest], got {list(scale)}")
    return low, high


def placement(
    source: Sequence[int], size: Size, angles: Tensor, scales: Tensor, centers: Tensor
) -> MatrixMapping:
    """The mapping that shows a source turned, scaled and moved on a canvas of `size`.

    Args:
        angles: (N, 1), or rotation vectors (N, 3).
        scales: (N, 1).
        centers: (N, ndim), in pixels from the canvas's center.
    """
    return _placed(source, size, angles, [scales, centers], reach=1)


def _placed(
    source: Sequence[int], size: Size, angles: Tensor, rest: list[Tensor], reach: float
) -> MatrixMapping:
    constants = (*tuple(source)[::-1], *size[::-1], reach)
    return MatrixMapping(evaluate("placement", len(size), angles, torch.cat(rest, 1), constants))


def scatter(
    images: Tensor,
    size: Size,
    draws: Draws,
    degrees: float,
    scale: tuple[float, float],
    shift: float | None = None,
) -> MatrixMapping:
    """A random `placement`. With no `shift` the scaled, unturned box stays on the canvas."""
    angles = draws.angles(degrees, 1 if len(size) == 2 else 3)
    rest = [draws.uniform(*scale, 1), draws.uniform(-1, 1, len(size))]
    return _placed(images.shape[2:], size, angles, rest, reach=-1 if shift is None else shift)
