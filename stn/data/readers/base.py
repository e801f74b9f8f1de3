"""The base class of the decoded images and arrays that every file reader returns."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from stn.data.preprocessing import Extent, Preprocessing, Size, centered
from stn.geometry import MatrixMapping

THUMBNAIL_SIDE = 16


def digest_of(content: bytes | np.ndarray) -> bytes:
    """Return an 8-byte hash of bytes, or of an array's contents."""
    return hashlib.sha256(
        content.tobytes() if isinstance(content, np.ndarray) else content
    ).digest()[:8]


class Decoded(ABC):
    """One decoded sample, or several samples of the same size, before preprocessing.

    Attributes:
        size: The spatial size after EXIF rotation, and before any resizing.
        extent: The minimum and maximum pixel value, or None if the file format has a fixed range.
        orientation: The EXIF orientation tag that was applied.
        top_byte: For a 16-bit color image, the largest value that was read, from 0 to 255. Pillow
            reads only the upper 8 bits of such an image. For all other images, this is None.
        missing: A mask (N, 1, *size) of a scan's NaN or infinite voxels, or None if it has none.
        value: The sample's target, such as its label, if the data set supplies it with the image.
    """

    size: Size
    extent: Extent | None
    orientation = 1
    top_byte: int | None = None
    missing: np.ndarray | None = None
    value: Any = None

    @property
    @abstractmethod
    def channels(self) -> int:
        """The number of channels."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the pixel data in bytes."""

    @property
    @abstractmethod
    def storage(self) -> object:
        """A value that identifies how the pixels are stored, such as their bit depth.

        If `storage` is equal for two samples, their preprocessed tensors have the same dtype.
        """

    @abstractmethod
    def digests(self) -> list[bytes]:
        """Return a hash of each sample's pixels."""

    @abstractmethod
    def thumbnails(self) -> np.ndarray:
        """Return a flattened grayscale thumbnail of each sample, as an array of shape (N, 256).

        If the file format has a fixed value range (`extent` is None), the values are scaled so that
        white is 1.
        """

    @abstractmethod
    def tensor(self, preprocessing: Preprocessing) -> Tensor:
        """Return the preprocessed samples (N, C, *size), as uint8 or as floats in [0, 1]."""

    def is_gray(self) -> bool:
        """Return whether the samples are grayscale, so that one channel can represent them."""
        return self.channels == 1

    def resized(self, preprocessing: Preprocessing) -> "Decoded":
        """Return the samples resized to the size in `preprocessing`, so that they use less memory.

        This default implementation returns the samples unchanged. A subclass should override it
        only if it can resize without the final channel count and value range, because those are not
        known yet when this method is called.
        """
        return self

    @classmethod
    def view(cls, preprocessing: Preprocessing, size: Size) -> MatrixMapping:
        """Return the mapping from positions in a preprocessed sample to positions in the original.

        `size` is the spatial size of the original sample.
        """
        return centered(preprocessing.scaled(size), preprocessing.size_for(len(size)) or size)
