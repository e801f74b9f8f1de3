"""What a reader makes of a file."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from stn.data.preprocessing import Extent, Preprocessing, Size, centered
from stn.geometry import MatrixMapping

THUMBNAIL_SIDE = 16


def digest_of(content: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(
        content.tobytes() if isinstance(content, np.ndarray) else content
    ).digest()[:8]


class Decoded(ABC):
    """One sample, or several of one size, as they are stored.

    Attributes:
        size: of the upright sample, before any resizing.
        extent: of its values, unless its format says what black and white are.
        storage: samples for which this is equal give tensors of one dtype.
        orientation: the EXIF tag by which it was turned upright.
        top_byte: its highest level, if all but the top 8 bits of its values were lost.
        missing: (N, 1, *size), true where a scan had no finite value. None if it has no such voxel.
        value: its target, if that is read along with it.
    """

    size: Size
    extent: Extent | None
    orientation = 1
    top_byte: int | None = None
    missing: np.ndarray | None = None
    value: Any = None

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    @abstractmethod
    def storage(self) -> object: ...

    @abstractmethod
    def digests(self) -> list[bytes]:
        """Of each sample's pixels."""

    @abstractmethod
    def thumbnails(self) -> np.ndarray:
        """(N, 256) of gray. White is 1 if there is no `extent`."""

    @abstractmethod
    def tensor(self, target: Preprocessing) -> Tensor:
        """(N, C, *size) of bytes, or of floats in [0, 1]."""

    def shows_gray(self) -> bool:
        """Whether one channel would hold all of it."""
        return self.channels == 1

    def shrunk(self, target: Preprocessing) -> "Decoded":
        """As small as it can be made before the target's channels and range are known."""
        return self

    @classmethod
    def view(cls, target: Preprocessing, size: Size) -> MatrixMapping:
        """The mapping from positions in `tensor` to those in a sample of this size."""
        return centered(target.scaled(size), target.size_for(len(size)) or size)
