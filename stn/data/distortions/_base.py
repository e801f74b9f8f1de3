"""The base classes of distortions, and helpers for random numbers and for placing images."""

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
WarpTargets = Callable[[Tensor, Mapping, Size], Tensor]


class SampleForm(NamedTuple):
    """The channel count and spatial size of a sample, and the number of classes of its target."""

    channels: int
    size: Size
    classes: int


class Draws:
    """Draws random tensors with one row for each of the `count` samples of a batch.

    The numbers are generated on the generator's device, and then moved to `device`.
    """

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
        """Return random positions for a box of size `part` inside an image of size `whole`.

        The result has shape (N, 2). It holds the box's top-left corner (x, y) in whole pixels.
        """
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
    """The base class of distortions, which make samples by randomly changing or combining images.

    The images that a distortion takes as input are called source images.

    A distortion keeps no state between calls. Use `create` to build one.

    Attributes:
        sources: The number of consecutive source images that are combined into one sample.
        distinct: Whether the source images of one sample must all be different.
        task: The task that the samples are made for, such as "classification"; see `stn.models`.
    """

    sources = 1
    distinct = False
    task = "classification"
    _source_ndims: tuple[int, ...] = (2,)

    def output(self, channels: int, size: SizeLike, classes: int) -> SampleForm:
        """Describe the samples that this distortion makes from source images of a given shape.

        Args:
            channels: The number of channels of the source images.
            size: The spatial size of the source images in pixels: (H, W), (D, H, W), or one integer
                for a square image.
            classes: The number of classes of the source labels.

        Returns:
            A named tuple with the `channels`, `size` and `classes` of the distorted samples.

        Raises:
            ValueError: If the distortion does not support this size or number of channels.
        """
        size = as_size("size", size, None)
        if len(size) not in self._source_ndims:
            raise ValueError(f"this distortion takes 2D images, got a size of {size}")
        return self._output(SampleForm(channels, size, classes))

    def __call__(
        self,
        images: Tensor,
        labels: Tensor,
        generator: torch.Generator,
        follow: WarpTargets | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Distort a batch of images.

        Each result is made from `self.sources` consecutive images.

        Args:
            images: Float images in [0, 1], of shape (N * sources, C, H, W). Some distortions also
                accept volumes of shape (N * sources, C, D, H, W).
            labels: The label or target of each image, of shape (N * sources, ...).
            generator: The source of all randomness. It may be on the CPU even if the images are on
                a GPU.
            follow: An optional function `follow(labels, mapping, size)` that returns the warped
                targets, such as masks or keypoints. It is called only if the distortion is a single
                geometric warp of each image.

        Returns:
            The N distorted images and their N targets. `self.output` gives the images' shape.

        Raises:
            TypeError: If the images are not floating point.
            ValueError: If the images have the wrong shape, or their number does not match the
                labels or is not a multiple of `sources`.
        """
        if not images.is_floating_point():
            raise TypeError(f"images must be floats in [0, 1], got {images.dtype}")
        if images.dim() - 2 not in self._source_ndims:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        if len(images) != len(labels) or len(images) % self.sources:
            raise ValueError(
                "images and labels must have the same length, which must be a multiple of "
                f"{self.sources}, got {len(images)} and {len(labels)}"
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
        """Return the distorted images, with the spatial size `size`."""

    def _targets(self, labels: Tensor) -> Tensor:
        return labels


class Warp(Distortion):
    """A distortion that applies one geometric mapping to each image.

    The same mapping can be applied to targets, such as masks or keypoints.
    """

    padding_mode = "zeros"

    @abstractmethod
    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping: ...

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return self._sampled(images, size, self._mapping(images, size, draws))

    def _sampled(self, images: Tensor, size: Size, mapping: Mapping) -> Tensor:
        return mapping.sample(images, size, padding_mode=self.padding_mode)


def sides(size: Sequence[int], like: Tensor) -> Tensor:
    """Convert a spatial size ([D,] H, W) to a tensor of side lengths in (x, y[, z]) order."""
    return constant(vector, *tuple(size)[::-1], like=like)


def canvas(size: Size | None, source: Size, for_mnist: int) -> Size:
    """Return `size`, or a default canvas size if `size` is None.

    The default is proportional to `source`, the size of the input image. A side of 28 pixels, as in
    MNIST, gives a canvas side of `for_mnist` pixels.
    """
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
    """Return the mapping that rotates, scales and shifts an image onto a canvas.

    Args:
        source: The spatial size of the image.
        size: The spatial size of the canvas.
        angles: Angles (N, 1) in 2D, or rotation vectors (N, 3) in 3D, in radians.
        scales: Scale factors of shape (N, 1).
        centers: The position (N, ndim) of the image's center, in pixels from the canvas's center.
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
    """Return a mapping that randomly rotates, scales and positions each image on a canvas.

    `shift` is the largest offset of the image's center from the canvas's center along each axis, in
    pixels. If `shift` is None, the offset is limited so that the scaled image, before its rotation,
    lies entirely on the canvas.
    """
    angles = draws.angles(degrees, 1 if len(size) == 2 else 3)
    rest = [draws.uniform(*scale, 1), draws.uniform(-1, 1, len(size))]
    return _placed(images.shape[2:], size, angles, rest, reach=-1 if shift is None else shift)
