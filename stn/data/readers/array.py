"""Images and volumes that are given as numpy arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn._base.errors import InputError, unknown
from stn.data.preprocessing import Extent, Preprocessing, Size, fit_values
from stn.data.readers.base import THUMBNAIL_SIDE, Decoded, digest_of

AXES = ("NHW", "NCHW", "NHWC", "NDHW", "NCDHW", "NDHWC")


@dataclass
class Arrays(Decoded):
    """A batch of images or volumes in a numpy array.

    Attributes:
        values: The pixel values, of shape (N, C, *size). They contain no NaN or infinity.
        white: The value that represents white, if the data format defines one.
    """

    values: np.ndarray
    white: float | None = None

    def __post_init__(self) -> None:
        self.size = self.values.shape[2:]

    @cached_property
    def extent(self) -> Extent | None:  # type: ignore[override]
        """The minimum and maximum of the pixel values.

        It is None if `white` (the pixel value of white) is set, because the range is then known to
        be 0 to `white`.
        """
        if self.white:
            return None
        low, high = float(self.values.min()), float(self.values.max())
        return Extent(low, high, self.values.dtype.kind != "f")

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        """The size of the pixel data in bytes."""
        return self.values.nbytes

    @property
    def storage(self) -> object:
        """The dtype and shape of a sample, which determine the dtype of the preprocessed tensor."""
        return self.values.dtype, self.values.shape[1:]

    def digests(self) -> list[bytes]:
        """Return a hash of each sample's pixels.

        The pixels are hashed in channels-last order, so that an image file with the same pixels has
        the same hash.
        """
        return [digest_of(sample) for sample in np.moveaxis(self.values, 1, -1)]

    def thumbnails(self) -> np.ndarray:
        """Return a flattened grayscale thumbnail of each sample, as an array of shape (N, 256)."""
        gray = torch.from_numpy(self.values.mean(1, np.float32, keepdims=True))
        if len(self.size) == 2:
            small = SF.adaptive_avg_pool2d(gray, THUMBNAIL_SIDE)
        else:
            small = SF.adaptive_avg_pool3d(gray, (4, THUMBNAIL_SIDE // 2, THUMBNAIL_SIDE // 2))
        return small.flatten(1).numpy() / (self.white or 1)

    def tensor(self, preprocessing: Preprocessing) -> Tensor:
        """Return the preprocessed samples (N, C, *size), as uint8 or as floats in [0, 1]."""
        if self.white:
            return fit_values(self.values, (0.0, self.white), preprocessing)
        return fit_values(self.values, preprocessing.value_range or (0.0, 1.0), preprocessing)


def axes_of(shape: Size, given: str | None) -> str:
    """Return the axis order of a batch of this shape, such as "NCHW".

    If `given` is None, the order is guessed from the shape. The second or the last axis is taken
    to be the channel axis if its length is 4 or less. A shape with three axes is always "NHW".
    """
    if given is not None:
        if given.upper() not in AXES:
            raise unknown("layout", given.upper(), AXES)
        if len(given) != len(shape):
            raise InputError(
                f"layout {given.upper()} does not fit an array of shape {shape}; give a layout "
                "with one letter for each axis"
            )
        return given.upper()
    if len(shape) == 3:
        return "NHW"
    if len(shape) not in (4, 5):
        raise InputError(
            f"expected one of {', '.join(AXES)} as the array's layout, got shape {shape}"
        )
    first, last = ("NCHW", "NHWC") if len(shape) == 4 else ("NCDHW", "NDHWC")
    if (shape[1] <= 4) != (shape[-1] <= 4):
        return first if shape[1] <= 4 else last
    if len(shape) == 4 and shape[1] > 4:
        return "NDHW"
    raise InputError(f"shape {shape} may be {first} or {last}; set the layout to the correct one")


def channels_first(batch: np.ndarray, axes: str) -> np.ndarray:
    """Convert a batch with the axis order `axes` to (N, C, *size), adding C if it is absent."""
    return np.moveaxis(batch, axes.index("C"), 1) if "C" in axes else batch[:, None]
