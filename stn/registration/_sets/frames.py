"""The images of a set, as a sequence that reads each one only when it is needed."""

from __future__ import annotations

import abc
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch

from stn._base.errors import InputError
from stn.registration import _files
from stn.registration._grid import VoxelGrid
from stn.registration._register import to_grayscale
from stn.registration._scan import (
    Form,
    Scan,
    ScanLike,
    as_scan,
    channels_first,
    check_same_world,
    in_one_world,
    read_scan,
)
from stn.registration._storage import Storage

T = TypeVar("T")


class LazySequence(Sequence[T]):
    """A sequence that calls `get(index)` each time that an item is requested.

    `each` is an optional faster way to yield all items in order.
    """

    def __init__(
        self, count: int, get: Callable[[int], T], each: Callable[[], Iterator[T]] | None = None
    ) -> None:
        self._count, self._get, self._each = count, get, each

    def __iter__(self) -> Iterator[T]:
        return self._each() if self._each else map(self._get, range(self._count))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._get(each) for each in range(self._count)[index]]
        if not -self._count <= operator.index(index) < self._count:
            raise IndexError(f"there is no frame {index} in a set of {self._count} frames")
        return self._get(operator.index(index) % self._count)

    def __repr__(self) -> str:
        return f"<sequence of {self._count} items>"


class Frames(abc.ABC):
    """The inputs of `align`, with all their channels. Each input is called a frame.

    Attributes:
        count: The number of frames.
        is_series: Whether the frames share one grid, and follow each other in time or depth.
        output_name: The name of the file or folder that `write` creates.
        names: Each frame's file name, if the frames are separate files.
        time_step: The seconds from one frame to the next, if the file states them.
    """

    count: int
    output_name: str
    is_series = True
    names: Sequence[str] | None = None
    time_step: float | None = None

    @abc.abstractmethod
    def read(self, index: int) -> Scan:
        """Read a frame, or raise an `InputError` if it is corrupt."""

    @abc.abstractmethod
    def write(self, path: Path, scans: Iterable[Scan | None], grid: VoxelGrid) -> None:
        """Write one scan on `grid` for each frame, in the input's format. None is a lost frame."""

    def name(self, index: int) -> str | None:
        return self.names[index] if self.names else None

    def read_or_none(self, index: int) -> Scan | None:
        try:
            return self.read(index)
        except InputError:
            return None

    @functools.cached_property
    def first(self) -> Scan:
        """The first frame that can be read."""
        return _first_readable(self.count, self.read)


def _first_readable(count: int, read: Callable[[int], Scan]) -> Scan:
    first_error = None
    for index in range(count):
        try:
            return read(index)
        except InputError as error:
            first_error = first_error or error
    raise InputError(f"none of the {count:,} frames can be read: {first_error}")


class SeparateFrames(Frames):
    """Frames that are separate files, scans, tensors or arrays."""

    output_name = "aligned"

    def __init__(self, items: Sequence[ScanLike], is_series: bool, form: Form | None) -> None:
        self._items, self._form = items, form
        self.count, self.is_series, self.names = len(items), is_series, _unique_names(items)
        self.first = _first_readable(self.count, self._read_alone)
        # An array can't be a damaged file, so one that doesn't fit is a mistake in the call.
        for index, item in enumerate(items):
            if not is_path(item):
                self.read(index)

    def _read_alone(self, index: int) -> Scan:
        item = self._items[index]
        if is_path(item):
            return read_scan(item, form=self._form)
        return as_scan(f"inputs[{index}]", item)

    def read(self, index: int) -> Scan:
        first, scan = self.first, in_one_world(self.first, self._read_alone(index))[1]
        check_comparable(first._grid, scan._grid, f"frame {index}")
        if not self.is_series:
            return scan
        if scan.values.shape != first.values.shape or not same_grid(scan._grid, first._grid):
            raise InputError(
                f"frame {index} differs from the first frame in its size, channels, spacing or "
                f"position ({scan} and {first}), so they are not one series; remove series=true"
            )
        return Scan._from_parts(scan.values, first._grid, scan._storage)

    def write(self, path: Path, scans: Iterable[Scan | None], grid: VoxelGrid) -> None:
        assert self.names is not None
        path.mkdir()
        for name, scan in zip(self.names, scans, strict=True):
            if scan is None:
                continue
            parts = scan.values, grid, scan._storage
            if not name.lower().endswith(tuple(_files.supported_suffixes(*parts))):
                name += _files.usual_suffix(*parts)
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            scan.save(path / name)


def is_path(item: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(item, (str, os.PathLike))


def check_comparable(first: VoxelGrid, other: VoxelGrid, name: str) -> None:
    """Raise an `InputError` if the image `name` can't be aligned with the first frame."""
    check_same_world(first, other, "the first frame", name)
    if (first.slice_axis is None) != (other.slice_axis is None):
        raise InputError(
            f"the first frame is {first} and {name} is {other}, but a slice can't be aligned with "
            "a volume"
        )


def same_grid(first: VoxelGrid, second: VoxelGrid) -> bool:
    if first is second or first.size != second.size:
        return first is second
    return first.affine.allclose(second.affine, 0, 1e-4 * float(first.spacing.min()))


def _unique_names(items: Sequence[Any]) -> list[str]:
    """Name files by their paths from their common folder, and other inputs by their index."""
    digits = len(str(len(items) - 1))
    if not all(map(is_path, items)):
        return [f"{index:0{digits}}" for index in range(len(items))]
    paths = [os.path.abspath(item) for item in items]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, common) for path in paths]
    if len(set(names)) == len(names):
        return names
    return [f"{index:0{digits}}_{os.path.basename(name)}" for index, name in enumerate(names)]


def channel_count(scan: Scan) -> int:
    """Return the number of channels, without an alpha channel."""
    return scan.values.shape[-1] - scan._storage.alpha if scan.values.dim() > scan.ndim else 1


def leading_channel(scan: Scan, channel: int | None, device: torch.device | None = None) -> Scan:
    """Return the float32 image that is fitted: one channel, or else all of them as grayscale."""
    if channel is None or channel_count(scan) == 1:
        values = to_grayscale(scan)
    elif channel < channel_count(scan):
        values = channels_first(scan)[0, channel].float()
    else:
        raise InputError(f"channel is {channel}, but {scan} has {channel_count(scan)} channels")
    return Scan._from_parts(values.to(device).contiguous(), scan._grid, Storage("float32"))


def as_stored(scan: Scan, storage: Storage) -> np.ndarray:
    """Return the numbers that a file with `storage` holds for a scan, rounded and clipped."""
    values = scan.values.cpu()
    array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if storage.is_scaled:
        array = (array - storage.offset) / storage.slope
    if array.dtype.kind == "f" and np.dtype(storage.dtype).kind != "f":
        limits = np.iinfo(storage.dtype)
        array = np.rint(array).clip(limits.min, limits.max)
    return array.astype(storage.dtype, copy=False)
