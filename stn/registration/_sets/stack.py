"""A series that is one array with named axes, such as time, depth and channels."""

from __future__ import annotations

import abc
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stn._base.errors import InputError
from stn._base.files import atomic_write
from stn.registration import _tiff
from stn.registration._extras import import_extra
from stn.registration._grid import VoxelGrid
from stn.registration._scan import Scan
from stn.registration._sets.frames import Frames, as_stored
from stn.registration._storage import Storage, from_array

# The order of the axes in a `Scan`. As in tifffile, S is the axis of a pixel's colors. A scan has
# a single channel axis, which combines C and S.
_SCAN_ORDER = "ZYXCS"
# An ordinary TIFF file holds 4 GB. This limit for the pixels leaves room for the metadata.
_MAX_TIFF_BYTES = 2**32 - 2**25
_BYTES_PER_PAGE = 512  # An upper bound on the size of the tags of one page.


def parse_axes(axes: str, shape: Sequence[int]) -> dict[str, int]:
    """Return the length of each axis that the key `axes` names, for an array of `shape`.

    Several letters can share the array's first axis, if all but one have a length: `TZ5YX` splits
    20 pages into 4 time points of 5 slices. Axes of length 1 need not be named.
    """
    parts = re.findall(r"([TZYXCS])(\d{0,9})", text := axes.upper())
    letters = [letter for letter, _ in parts]
    is_valid = "".join(map("".join, parts)) == text and len(set(letters)) == len(letters)
    if not (is_valid and set("TYX") <= set(letters)):
        raise InputError(
            "axes must name each axis once, with T (the frames to align), Y, X, and optionally Z "
            f"and C, as in TYX or TZCYX; got {axes}"
        )
    stated = [int(length) if length else None for _, length in parts]
    for sides in (shape, [side for side in shape if side > 1]):
        shared = len(parts) - len(sides) + 1
        if shared < 1 or not sides or stated[:shared].count(None) > 1 or 0 in stated:
            continue
        rest = sides[0] // math.prod(filter(None, stated[:shared]))
        lengths = [*(length or rest for length in stated[:shared]), *sides[1:]]
        agree = all(given in (None, found) for given, found in zip(stated, lengths, strict=True))
        if agree and math.prod(lengths) == math.prod(shape):
            return dict(zip(letters, lengths, strict=True))
    raise InputError(
        f"axes={axes} doesn't fit the shape {tuple(shape)}; give one letter for each axis. To "
        "split the first axis, add lengths: TZ5C2YX means 5 slices of 2 channels at each time point"
    )


class Stack(Frames):
    """A series whose axes are named by `sizes`, in the array's order. T counts the frames."""

    output_name = "aligned.tif"
    _grid: VoxelGrid

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes, self.count = sizes, sizes["T"]
        self._frame_axes = "".join(sizes).replace("T", "")

    @abc.abstractmethod
    def _tiff_format(self, grid: VoxelGrid, is_big: bool) -> tuple[str, dict[str, Any]]:
        """Return the order of a frame's axes in the output, and options for `tifffile.imwrite`."""

    def _as_scan(self, frame: np.ndarray | Tensor, **details: Any) -> Scan:
        """Convert one frame, whose axes are in the array's order, to a scan."""
        values, storage = from_array(frame)
        values = values.permute(_positions(self._frame_axes, _SCAN_ORDER))
        values = values.reshape(*self._grid.size, -1).squeeze(-1)
        return Scan._from_parts(values, self._grid, dataclasses.replace(storage, **details))

    def _frame_size(self) -> tuple[int, ...]:
        depth = [self._sizes["Z"]] if self._sizes.get("Z", 1) > 1 else []
        return (*depth, self._sizes["Y"], self._sizes["X"])

    def write(self, path: Path, scans: Iterable[Scan | None], grid: VoxelGrid) -> None:
        if path.suffix.lower() not in _tiff.SUFFIXES:
            raise InputError(f"this series is written as .tif, but got {path.name}")
        tifffile = import_extra("tifffile", f"writing {path.name}")
        storage = Storage(self.first._storage.dtype)
        sizes = self._sizes | dict(zip("XYZ", reversed(grid.size), strict=False))
        scan_axes = "".join(axis for axis in _SCAN_ORDER if axis in self._frame_axes)
        scan_shape = [sizes[axis] for axis in scan_axes]
        frame_bytes = math.prod(scan_shape) * np.dtype(storage.dtype).itemsize
        frame_bytes += _BYTES_PER_PAGE * sizes.get("Z", 1) * sizes.get("C", 1)
        axes, options = self._tiff_format(grid, self.count * frame_bytes > _MAX_TIFF_BYTES)
        order, lost = _positions(scan_axes, axes), np.zeros(scan_shape, storage.dtype)
        arrays = (lost if scan is None else as_stored(scan, storage) for scan in scans)
        with atomic_write(path) as scratch, scratch.open("wb") as file:
            tifffile.imwrite(
                file,
                (np.ascontiguousarray(a.reshape(scan_shape).transpose(order)) for a in arrays),
                shape=(self.count, *(sizes[axis] for axis in axes)),
                dtype=storage.dtype,
                **options,
            )


def _positions(axes: str, order: str) -> list[int]:
    """Return the permutation that puts an array with `axes` into `order`."""
    return [axes.index(axis) for axis in order if axis in axes]


class ArraySeries(Stack):
    """A series in a tensor or a NumPy array."""

    def __init__(self, array: np.ndarray | Tensor, axes: str | None) -> None:
        shape = tuple(array.shape)
        if axes is None and (len(shape) != 3 or shape[-1] in (3, 4)):
            raise InputError(
                f"it is unclear which axes of the array of shape {shape} are frames, slices and "
                "channels; name them, as in axes='TYX', 'TCYX', 'TYXC' or 'TZYX'"
            )
        if 0 in shape:
            raise InputError(f"the array of shape {shape} is empty")
        super().__init__(parse_axes(axes or "TYX", shape))
        self._array: Any = array.reshape(tuple(self._sizes.values()))
        self._grid = VoxelGrid.of_pixels(self._frame_size())

    def read(self, index: int) -> Scan:
        before = [slice(None)] * list(self._sizes).index("T")
        return self._as_scan(self._array[*before, index])

    def _tiff_format(self, grid: VoxelGrid, is_big: bool) -> tuple[str, dict[str, Any]]:
        metadata = {"axes": "T" + self._frame_axes}
        options = {"photometric": "minisblack", "bigtiff": is_big, "metadata": metadata}
        return self._frame_axes, options
