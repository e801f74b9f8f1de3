"""Images and volumes that come as numbers."""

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
    """`values` are (N, C, *size), and finite. `white` is set if their format defines it."""

    values: np.ndarray
    white: float | None = None

    def __post_init__(self) -> None:
        self.size = self.values.shape[2:]

    @cached_property
    def extent(self) -> Extent | None:  # type: ignore[override]
        if self.white:
            return None
        low, high = float(self.values.min()), float(self.values.max())
        return Extent(low, high, self.values.dtype.kind != "f")

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def storage(self) -> object:
        return self.values.dtype, self.values.shape[1:]

    def digests(self) -> list[bytes]:
        """With the channels last, as in a picture, whose copy it may be."""
        return [digest_of(sample) for sample in np.moveaxis(self.values, 1, -1)]

    def thumbnails(self) -> np.ndarray:
        gray = torch.from_numpy(self.values.mean(1, np.float32, keepdims=True))
        if len(self.size) == 2:
            small = SF.adaptive_avg_pool2d(gray, THUMBNAIL_SIDE)
        else:
            small = SF.adaptive_avg_pool3d(gray, (4, THUMBNAIL_SIDE // 2, THUMBNAIL_SIDE // 2))
        return small.flatten(1).numpy() / (self.white or 1)

    def tensor(self, target: Preprocessing) -> Tensor:
        if self.white:
            return fit_values(self.values, (0.0, self.white), target)
        return fit_values(self.values, target.value_range or (0.0, 1.0), target)


def axes_of(shape: Size, given: str | None) -> str:
    """Which of `AXES` a batch has. An axis of at most 4 is taken for the channels."""
    if given is not None:
        if given.upper() not in AXES:
            raise unknown("layout", given.upper(), AXES)
        if len(given) != len(shape):
            raise InputError(f"layout {given.upper()} does not fit an array of shape {shape}")
        return given.upper()
    if len(shape) == 3:
        return "NHW"
    if len(shape) not in (4, 5):
        raise InputError(f"expected one of {', '.join(AXES)}, got shape {shape}")
    first, last = ("NCHW", "NHWC") if len(shape) == 4 else ("NCDHW", "NDHWC")
    if (shape[1] <= 4) != (shape[-1] <= 4):
        return first if shape[1] <= 4 else last
    if len(shape) == 4 and shape[1] > 4:
        return "NDHW"
    raise InputError(f"shape {shape} may be {first} or {last}; set the layout")


def channels_first(batch: np.ndarray, axes: str) -> np.ndarray:
    return np.moveaxis(batch, axes.index("C"), 1) if "C" in axes else batch[:, None]
