"""How raw pictures and arrays become a model's input."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from stn._base.errors import InputError, unknown
from stn.geometry import MatrixMapping

RESIZE_MODES = ("stretch", "pad", "crop")
LUMA = (0.299, 0.587, 0.114)

Size = tuple[int, ...]
Span = tuple[float, float]  # the values of black and white


class Extent(NamedTuple):
    """The lowest and highest value of some samples, and whether all are whole numbers."""

    low: float
    high: float
    whole: bool

    def including(self, other: "Extent | None") -> "Extent":
        low, high, whole = other or self
        return Extent(min(self.low, low), max(self.high, high), self.whole and whole)

    def usual_range(self) -> Span:
        """Scans and sensors seldom reach white, so whole numbers get the top of their bits."""
        if self.low < 0:
            return self.low, max(self.high, self.low + 1)
        top = 2.0 ** math.ceil(math.log2(self.high + 1)) - 1 if self.whole else self.high
        return 0.0, next(white for white in (1.0, 255.0, top) if self.high <= white)


class Reading(NamedTuple):
    """What a run has learned about its value range. Its checkpoints keep this.

    Attributes:
        inferred_range: whether the range came from the training data, not from the user.
        range_of_images: whether it is that of image files. If it is that of arrays or scans, it
            says nothing about 8-bit images, which then keep their range of 0 to 255.
    """

    inferred_range: bool = False
    range_of_images: bool = True


@dataclass(frozen=True)
class Preprocessing:
    """How samples are read, and what they are brought to. The fields are the keys of `data`.

    Until the data has been scanned, None means that the value is taken from the data.
    """

    channels: int | None = None
    image_size: Size | None = None
    resize: str = "stretch"
    value_range: Span | None = None
    form: str | None = None
    eight_bit: bool = False
    strict: bool = True
    reading: Reading = field(default_factory=Reading)
    unscaled_size: Size | None = None  # samples of this size are centered instead of resized

    @classmethod
    def parse(
        cls,
        channels: Any = None,
        image_size: Any = None,
        resize: Any = None,
        value_range: Any = None,
        form: str | None = None,
        eight_bit: bool = False,
        strict: bool = True,
    ) -> "Preprocessing":
        """From the config keys of the same names. A single size stays a tuple of one."""
        if channels is not None and not _is_count(channels):
            raise InputError(f"data.channels must be a positive integer, got {channels!r}")
        if resize is not None and resize not in RESIZE_MODES:
            raise unknown("data.resize", resize, RESIZE_MODES)
        size = None
        if image_size is not None:
            size = tuple(image_size) if isinstance(image_size, list | tuple) else (image_size,)
            if not 1 <= len(size) <= 3 or not all(_is_count(n) and n <= 16384 for n in size):
                raise InputError(
                    "data.image_size must be N, [H,W] or [D,H,W] with sides from 1 to 16384, "
                    f"got {image_size!r}"
                )
        if value_range is not None:
            match value_range:
                case [int() | float() as low, int() | float() as high] if low < high:
                    value_range = (float(low), float(high))
                case _:
                    raise InputError(f"data.value_range must be [low,high], got {value_range!r}")
        return cls(channels, size, resize or "stretch", value_range, form, eight_bit, strict)

    def size_for(self, ndim: int) -> Size | None:
        """The size for data with `ndim` spatial axes."""
        if self.image_size is None or len(self.image_size) == ndim:
            return self.image_size
        if len(self.image_size) == 1:
            return self.image_size * ndim
        raise InputError(
            f"the size {list(self.image_size)} is for {len(self.image_size)}D data, "
            f"but this data is {ndim}D"
        )

    def scaled(self, size: Size) -> Size:
        """What a sample of this size is scaled to, before it is padded or cropped."""
        wanted = self.size_for(len(size)) or size
        if size == self.unscaled_size:
            return size
        if self.resize == "stretch":
            return wanted
        ratios = [new / old for new, old in zip(wanted, size, strict=True)]
        ratio = min(ratios) if self.resize == "pad" else max(ratios)
        return tuple(max(1, round(old * ratio)) for old in size)

    def ranged_for(self, extent: Extent, source: str, key: str) -> "Preprocessing":
        """For more samples, once the range is set. It refuses those that would be black or white.

        Floats up to 1, bytes and full 16 bits are three ways to store the same picture, so a model
        that was trained on one of the first two takes all three.
        """
        black, white = self.value_range or (0.0, 255.0)
        low, high = ((value - black) / (white - black) for value in extent[:2])
        if self.reading.inferred_range:
            fits = low >= -0.25 and 1 / 15 < high <= 1.25
            others = (1.0, 255.0, 65535.0) if (black, white) in ((0, 1), (0, 255)) else ()
            for top in () if fits else others:
                if extent.low >= 0 and top / 4 < extent.high <= top:
                    return replace(self, value_range=(0.0, top))
        else:  # the user has chosen a window, which may clip much
            fits = low < 1 and high > 0 and not 0 <= extent.low < extent.high <= 1 < white / 2
        if fits or extent.low == extent.high == black or not self.strict:
            return replace(self, value_range=(black, white))
        raise InputError(
            f"the values of {source} span {extent.low:g} to {extent.high:g}, but for this model "
            f"black is {black:g} and white {white:g}; if that is right for them too, or to give "
            f"their own range, set {key}=[black,white]"
        )

    def to_dict(self) -> dict[str, Any]:
        """The keys that a checkpoint stores, and that `parse` takes."""
        keys = {k: getattr(self, k) for k in ("channels", "image_size", "resize", "value_range")}
        keys |= {k: getattr(self, k) for k in ("form", "eight_bit") if getattr(self, k)}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in keys.items()}


def batch_bytes(batch: int, shape: Sequence[int]) -> int:
    """The least that a training step takes: its inputs, what it makes of them, and a gradient."""
    return 3 * 4 * batch * math.prod(shape)


@functools.lru_cache(256)
def centered(size: Size, canvas: Size) -> MatrixMapping:
    """The mapping from a canvas to the image that lies in its middle."""
    theta = torch.zeros(1, len(size), len(size) + 1)
    for axis, (inner, outer) in enumerate(zip(size[::-1], canvas[::-1], strict=True)):
        theta[0, axis, axis], theta[0, axis, -1] = outer / inner, (outer - inner) % 2 / inner
    return MatrixMapping(theta)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def to_unit(images: Tensor) -> Tensor:
    """Floats in [0, 1]. Readers hand out those, or bytes, which are cheaper to keep and move."""
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def in_unit_range(values: np.ndarray, span: Span) -> Tensor:
    unit = (values.astype(np.float64, order="C") - span[0]) / (span[1] - span[0])
    return torch.from_numpy(unit.clip(0, 1).astype(np.float32))


def fit_values(batch: np.ndarray, span: Span, target: Preprocessing) -> Tensor:
    """Bring an array (N, C, *spatial) to [0, 1], and to the target's channels and size."""
    if batch.dtype == np.uint8 and span == (0, 255):
        images = torch.from_numpy(np.array(batch, order="C"))
    else:
        images = in_unit_range(batch, span)
    if target.channels not in (None, images.shape[1]):
        images = _fit_channels(to_unit(images), target.channels)
    size = target.size_for(images.ndim - 2)
    if size is not None and size != images.shape[2:]:
        images = _fit_size(to_unit(images), size, target.scaled(batch.shape[2:]))
    return images


def _fit_channels(images: Tensor, channels: int | None) -> Tensor:
    if (images.shape[1], channels) == (1, 3):
        return images.repeat_interleave(3, dim=1)
    if (images.shape[1], channels) == (3, 1):
        return torch.einsum("nc...,c->n...", images, torch.tensor(LUMA)).unsqueeze(1)
    raise InputError(f"expected samples with {channels} channels, got {images.shape[1]}")


def _fit_size(images: Tensor, size: Size, scaled: Size) -> Tensor:
    if len(size) == 2:
        images = F.interpolate(images, scaled, mode="bilinear", antialias=True)
    else:
        # torch has no anti-aliased trilinear mode, so shrink by averaging.
        shrinks = all(new <= old for new, old in zip(scaled, images.shape[2:], strict=True))
        images = F.interpolate(images, scaled, mode="area" if shrinks else "trilinear")
    margins: list[int] = []
    for new, old in zip(reversed(size), reversed(images.shape[2:]), strict=True):
        margins += [(new - old) // 2, new - old - (new - old) // 2]
    return SF.pad(images, margins) if any(margins) else images
