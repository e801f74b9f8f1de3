"""Converting raw images and arrays to a model's channels, size and value range."""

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
Span = tuple[float, float]  # A value range: the values that represent black and white.


class Extent(NamedTuple):
    """The minimum and maximum pixel value of some samples, and whether the pixels are integers."""

    low: float
    high: float
    whole: bool

    def including(self, other: "Extent | None") -> "Extent":
        """Return the smallest value range that contains both this range and `other`."""
        low, high, whole = other or self
        return Extent(min(self.low, low), max(self.high, high), self.whole and whole)

    def usual_range(self) -> Span:
        """Guess the (black, white) range of data with this minimum and maximum.

        Data with negative values uses its own minimum and maximum. For other data, black is 0, and
        white is 1 or 255 if the values fit. Larger floats use their maximum as white.

        For larger integers, the maximum is rounded up to 2**bits - 1, because scans and sensor
        images seldom contain their brightest possible value. For example, a maximum of 3000 needs
        12 bits, so white is 4095.
        """
        if self.low < 0:
            return self.low, max(self.high, self.low + 1)
        top = 2.0 ** math.ceil(math.log2(self.high + 1)) - 1 if self.whole else self.high
        return 0.0, next(white for white in (1.0, 255.0, top) if self.high <= white)


class RangeOrigin(NamedTuple):
    """Records how a model's value range was chosen. Checkpoints store this record.

    The value range is the pair of pixel values that represent black and white.

    Attributes:
        inferred_range: True if the range was inferred from the training data. False if the user set
            it.
        range_of_images: Whether the model was trained on image files, and not on arrays or scans.
            If it is false, 8-bit image files are always read with the range 0 to 255.
    """

    inferred_range: bool = False
    range_of_images: bool = True


@dataclass(frozen=True)
class Preprocessing:
    """The settings for reading samples and converting them to a model's input.

    Most fields come from the config's `data` section. For example, `channels` is `data.channels`.
    Fields such as `channels` and `value_range` may be None at first. They are then inferred when
    the data is read.
    """

    channels: int | None = None
    image_size: Size | None = None
    resize: str = "stretch"
    value_range: Span | None = None
    form: str | None = None
    eight_bit: bool = False
    strict: bool = True
    reading: RangeOrigin = field(default_factory=RangeOrigin)
    # Samples whose size equals `unscaled_size` are not scaled. They are only centered, and padded
    # or cropped to `image_size`.
    unscaled_size: Size | None = None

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
        """Validate settings from the config's `data` section, and build a `Preprocessing`.

        A single integer `image_size` becomes a 1-tuple, because the number of axes is not known
        yet.
        """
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
                    raise InputError(
                        f"data.value_range must be [low,high] with low < high, got {value_range!r}"
                    )
        return cls(channels, size, resize or "stretch", value_range, form, eight_bit, strict)

    def size_for(self, ndim: int) -> Size | None:
        """Return the image size for data with `ndim` spatial axes, or None if no size is set."""
        if self.image_size is None or len(self.image_size) == ndim:
            return self.image_size
        if len(self.image_size) == 1:
            return self.image_size * ndim
        raise InputError(
            f"the size {list(self.image_size)} is for {len(self.image_size)}D data, but this data "
            f"is {ndim}D; use {len(self.image_size)}D data, or give a size with {ndim} numbers"
        )

    def scaled(self, size: Size) -> Size:
        """Return the size to which a sample of `size` is scaled before it is padded or cropped."""
        wanted = self.size_for(len(size)) or size
        if size == self.unscaled_size:
            return size
        if self.resize == "stretch":
            return wanted
        ratios = [new / old for new, old in zip(wanted, size, strict=True)]
        ratio = min(ratios) if self.resize == "pad" else max(ratios)
        return tuple(max(1, round(old * ratio)) for old in size)

    def with_range_for(self, extent: Extent, source: str, key: str) -> "Preprocessing":
        """Return a copy of these settings with a value range that suits new samples.

        `extent` holds the minimum and maximum of the new samples. `source` and `key` are used only
        in the error message: `source` names the samples, and `key` is the option that sets the
        value range.

        Normally, the model's value range is kept. But the same image can be stored with a white
        value of 1, 255 or 65535. So if the model's range was inferred as [0, 1] or [0, 255] and
        does not fit the new samples, these three white values are tried instead.

        Raises:
            InputError: If the samples would be almost all black or white in the model's range.
        """
        black, white = self.value_range or (0.0, 255.0)
        low, high = ((value - black) / (white - black) for value in extent[:2])
        if self.reading.inferred_range:
            fits = low >= -0.25 and 1 / 15 < high <= 1.25
            others = (1.0, 255.0, 65535.0) if (black, white) in ((0, 1), (0, 255)) else ()
            for top in () if fits else others:
                if extent.low >= 0 and top / 4 < extent.high <= top:
                    return replace(self, value_range=(0.0, top))
        else:
            # The user set the range, and may want to clip many values. So use a looser check.
            fits = low < 1 and high > 0 and not 0 <= extent.low < extent.high <= 1 < white / 2
        if fits or extent.low == extent.high == black or not self.strict:
            return replace(self, value_range=(black, white))
        raise InputError(
            f"the values of {source} span {extent.low:g} to {extent.high:g}, but for this model "
            f"black is {black:g} and white {white:g}; set {key}=[black,white] to the range of "
            "these samples, or to the model's range if that is correct for them"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a dict that a checkpoint can store and that `parse` accepts."""
        keys = {k: getattr(self, k) for k in ("channels", "image_size", "resize", "value_range")}
        keys |= {k: getattr(self, k) for k in ("form", "eight_bit") if getattr(self, k)}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in keys.items()}


def batch_bytes(batch: int, shape: Sequence[int]) -> int:
    """Return a lower bound on the bytes that a training step needs for samples of `shape`.

    It counts three float32 batches: the inputs, the transformed inputs and one gradient.
    """
    return 3 * 4 * batch * math.prod(shape)


@functools.lru_cache(256)
def centered(size: Size, canvas: Size) -> MatrixMapping:
    """Return the mapping from positions on a canvas to positions in an image centered on it.

    `size` is the size of the image, and `canvas` is the size of the canvas.
    """
    theta = torch.zeros(1, len(size), len(size) + 1)
    for axis, (inner, outer) in enumerate(zip(size[::-1], canvas[::-1], strict=True)):
        theta[0, axis, axis], theta[0, axis, -1] = outer / inner, (outer - inner) % 2 / inner
    return MatrixMapping(theta)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def to_unit(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [0, 1], and return float images unchanged.

    Readers return uint8 where they can, because it is cheaper to store and transfer.
    """
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def in_unit_range(values: np.ndarray, span: Span) -> Tensor:
    """Map `values` linearly from the range `span` to float32 in [0, 1], and clip the result."""
    unit = (values.astype(np.float64, order="C") - span[0]) / (span[1] - span[0])
    return torch.from_numpy(unit.clip(0, 1).astype(np.float32))


def fit_values(batch: np.ndarray, span: Span, preprocessing: Preprocessing) -> Tensor:
    """Convert an array (N, C, *spatial) to the channels and size that `preprocessing` specifies.

    Values are mapped from the range `span` to floats in [0, 1]. The exception is a uint8 array
    whose `span` is (0, 255) and whose channels and size already match. It stays uint8.
    """
    if batch.dtype == np.uint8 and span == (0, 255):
        images = torch.from_numpy(np.array(batch, order="C"))
    else:
        images = in_unit_range(batch, span)
    if preprocessing.channels not in (None, images.shape[1]):
        images = _fit_channels(to_unit(images), preprocessing.channels)
    size = preprocessing.size_for(images.ndim - 2)
    if size is not None and size != images.shape[2:]:
        images = _fit_size(to_unit(images), size, preprocessing.scaled(batch.shape[2:]))
    return images


def _fit_channels(images: Tensor, channels: int | None) -> Tensor:
    if (images.shape[1], channels) == (1, 3):
        return images.repeat_interleave(3, dim=1)
    if (images.shape[1], channels) == (3, 1):
        return torch.einsum("nc...,c->n...", images, torch.tensor(LUMA)).unsqueeze(1)
    raise InputError(
        f"expected samples with {channels} channels, got {images.shape[1]}; only grayscale (1 "
        "channel) and RGB (3 channels) can be converted to each other"
    )


def _fit_size(images: Tensor, size: Size, scaled: Size) -> Tensor:
    if len(size) == 2:
        images = F.interpolate(images, scaled, mode="bilinear", antialias=True)
    else:
        # torch has no anti-aliased trilinear mode, so downsample volumes by averaging.
        shrinks = all(new <= old for new, old in zip(scaled, images.shape[2:], strict=True))
        images = F.interpolate(images, scaled, mode="area" if shrinks else "trilinear")
    margins: list[int] = []
    for new, old in zip(reversed(size), reversed(images.shape[2:]), strict=True):
        margins += [(new - old) // 2, new - old - (new - old) // 2]
    return SF.pad(images, margins) if any(margins) else images
