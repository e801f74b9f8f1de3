"""Reading and writing a TIFF stack with time, slices and channels, one frame at a time."""

from __future__ import annotations

import json
import logging
import math
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stn._base.errors import InputError
from stn._base.memory import require_memory
from stn.registration import _tiff
from stn.registration._extras import import_extra
from stn.registration._grid import VoxelGrid
from stn.registration._scan import Scan
from stn.registration._sets.stack import Stack, parse_axes
from stn.registration._storage import apply_orientation, is_calibrated

log = logging.getLogger(__name__)

_UNNAMED = "IQ"  # tifffile gives these names to an axis whose meaning the file doesn't state.
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1}
_SECONDS |= {"min": 60, "h": 3600, "hr": 3600, "hour": 3600, "d": 86400}
# The metadata that stays true after alignment. Drawn regions and stage positions don't.
_IMAGEJ_DESCRIPTION = ["unit", "yunit", "zunit", "spacing", "finterval", "fps", "tunit"]
_IMAGEJ_DESCRIPTION += ["mode", "min", "max", "cf", "c0", "c1", "vunit"]
_IMAGEJ_EXTRAS = ("Info", "Labels", "Ranges", "LUTs")
_PER_CHANNEL = ("Channel", "Ranges", "LUTs")
_OME_PREFIXES = ("PhysicalSize", "TimeIncrement")
_OME_CHANNEL_KEYS = ("Name", "Color", "Fluor")
_SPACING_KEYS = (("PhysicalSizeX",), ("PhysicalSizeY",), ("PhysicalSizeZ", "spacing"))
_SWAPPED = {
    f"PhysicalSize{old}{end}": f"PhysicalSize{new}{end}"
    for old, new in ("XY", "YX")
    for end in ("", "Unit")
}
_WHITE_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 2, 3, 6  # Values of PhotometricInterpretation.


class TiffSeries(Stack):
    """The frames of an ImageJ, OME or plain TIFF stack."""

    def __init__(self, path: Path, axes: str | None) -> None:
        tifffile = import_extra("tifffile", "reading a TIFF stack")
        # A page that is only missing makes its own frame corrupt, so it is no error here.
        with _tiff.reporting_damage(_tiff.BROKEN_STRUCTURE):
            self._file = file = tifffile.TiffFile(path)
            weakref.finalize(self, file.close)
            self._parts = _main_series(file)
            first, self._kind = self._parts[0], _tiff.kind_of(file)
            self._page = page = first.keyframe
            repeats = {"I": len(self._parts)} if len(self._parts) > 1 else {}
            stated = [*repeats.items(), *zip(first.axes, first.shape, strict=True)]
            sizes, self._label = _named_axes(stated, axes)
            super().__init__(sizes)
            self._orientation = _tiff.orientation_of(page) if "YX" in self._frame_axes else 1
            *depth, height, width = self._frame_size()
            plane = (width, height) if self._orientation >= 5 else (height, width)
            self._grid = _tiff.grid_of(file, (*depth, *plane))
            self._notes = _notes_of(file)
            if sizes.get("C", 1) != dict(stated).get("C", 1):  # `axes` has redefined the channels.
                self._notes = {k: v for k, v in self._notes.items() if k not in _PER_CHANNEL}
            self._offsets = [part.dataoffset for part in self._parts]
        if self._label == "T":
            self.time_step = _time_step(self._notes)
        else:
            log.info("The stack names no time axis, so its %d images are the frames", self.count)
        shape = list(sizes.values())
        # The leading axes count the pages, and the others lie within a page.
        split = next(at for at in range(len(shape) + 1) if math.prod(shape[at:]) <= page.size)
        self._time_axis, self._whole = list(sizes).index("T"), None
        is_paged = self._time_axis < split and math.prod(shape[split:]) == page.size
        needed = math.prod(shape) // (self.count if is_paged else 1) * first.dtype.itemsize
        require_memory(2 * needed, f"a TIFF stack of shape {tuple(shape)}", "crop it")
        self._pages_per_part = first.size // page.size
        if is_paged:
            self._page_numbers = np.arange(math.prod(shape[:split])).reshape(shape[:split])
        else:
            # Each page holds a piece of every frame, so a frame can't be read alone.
            count = self._pages_per_part * len(self._parts)
            self._whole = self._read_pages(range(count)).reshape(shape)

    def read(self, index: int) -> Scan:
        if self._whole is not None:
            array = self._whole.take(index, self._time_axis)
        else:
            numbers = np.ravel(self._page_numbers.take(index, self._time_axis)).tolist()
            array = self._read_pages(numbers).reshape([self._sizes[a] for a in self._frame_axes])
        array = apply_orientation(array, self._orientation, self._frame_axes.index("Y"))
        alpha = False
        if self._frame_axes.endswith("S") and self._sizes.get("C", 1) == 1:
            array, alpha = _tiff.with_plain_alpha(array, self._page)
        return self._as_scan(array, alpha=alpha, tiff=self._kind)

    def _read_pages(self, numbers: Sequence[int]) -> np.ndarray:
        with _tiff.reporting_damage():
            return np.stack([self._read_page(number) for number in numbers])

    def _read_page(self, number: int) -> np.ndarray:
        part, index = divmod(number, self._pages_per_part)
        if (offset := self._offsets[part]) is not None:
            # The pixels are one block. ImageJ lists only the first page of a file over 4 GB.
            handle = self._page.parent.filehandle
            handle.seek(offset + index * self._page.nbytes)
            return handle.read_array(self._file.byteorder + self._page.dtype.char, self._page.size)
        if (page := self._parts[part][index]) is None:
            raise InputError("a page of this frame is missing from the file")
        handle = page.parent.filehandle
        is_other_file = handle.closed  # An OME series can continue in other files.
        handle.open()
        try:
            return page.asarray(maxworkers=1).ravel()
        finally:
            if is_other_file:
                handle.close()

    def _tiff_format(self, grid: VoxelGrid, is_big: bool) -> tuple[str, dict[str, Any]]:
        page, axes, notes = self._page, self._frame_axes, dict(self._notes)
        # ImageJ has one fixed order of axes. OME only needs the axes of a page to come last.
        if self._kind == "imagej" or (self._kind == "ome" and not axes.endswith(("YX", "YXS"))):
            axes = "".join(axis for axis in "ZCYXS" if axis in axes)
        options: dict[str, Any] = {"photometric": "minisblack"}
        if "S" in axes and page.photometric in (_RGB, _YCBCR):
            options["photometric"] = "rgb"
        elif page.photometric == _WHITE_IS_ZERO:
            options["photometric"] = "miniswhite"
        elif page.photometric == _PALETTE and page.colormap is not None:
            options = {"photometric": "palette", "colormap": page.colormap}
        if "S" in axes:
            options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
        if self.first._storage.alpha:
            options["extrasamples"] = ["unassalpha"]
        resolution = _tiff.resolution_of(page)
        if self._orientation >= 5:
            resolution.reverse()
            notes = {_SWAPPED.get(key, key): value for key, value in notes.items()}
        # The pixel size keeps its unit. It changes only if the reference has another one.
        zoom = (grid.spacing / self._grid.spacing).flip(0).tolist()
        zoom = zoom if is_calibrated(grid) and is_calibrated(self._grid) else [1] * grid.ndim
        for keys, factor in zip(_SPACING_KEYS, zoom, strict=False):
            notes |= {key: notes[key] * factor for key in keys if key in notes}
        if all(resolution):
            options["resolution"] = [resolution[at] / zoom[at] for at in range(2)]
            options["resolutionunit"] = page.tags.valueof(296, 2)
        options |= {"imagej": self._kind == "imagej", "ome": self._kind == "ome"}
        # ImageJ doesn't read BigTIFF. It reads a file over 4 GB if only the first page is listed.
        options["truncate" if self._kind == "imagej" else "bigtiff"] = is_big
        # ImageJ itself takes images without a stated meaning for slices.
        label = "Z" if self._kind == "imagej" and self._label in _UNNAMED else self._label
        return axes, options | {"metadata": notes | {"axes": label + axes}}


def _main_series(file: Any) -> list[Any]:
    """Return the tifffile series that hold the stack. A stack that was appended to has several."""
    page = file.pages.first
    if file.is_shaped and page.shaped_description.startswith("{"):
        # tifffile would make a series of each page that was appended alone, at a cost of several
        # kilobytes each. Such a description says nothing about the stack, so ignore it.
        file.is_shaped = math.prod(json.loads(page.shaped_description)["shape"]) != page.size
    first = max(file.series, key=lambda series: series.keyframe.size)
    alike = [s for s in file.series if (s.shape, s.dtype) == (first.shape, first.dtype)]
    if len(alike) > 1 and file.is_ome:
        raise InputError(f"the file holds {len(alike)} separate images; save one of them alone")
    # Smaller images are previews. Leaving out any other page would silently drop a frame.
    others = sum(2 * series.keyframe.size > first.keyframe.size for series in file.series)
    if others > len(alike) or (len(alike) > 1 and first.kind == "generic"):
        raise InputError(
            "the pages differ in size, type or compression; save them as separate files in a "
            "folder, or as one uniform stack"
        )
    return alike


def _named_axes(stated: list[tuple[str, int]], axes: str | None) -> tuple[dict[str, int], str]:
    """Return the length of each axis, with T for the frames, and the file's own name for T."""
    if axes is not None:
        sizes = parse_axes(axes, [length for _, length in stated])
        if stated[-1][0] == "S" and list(sizes)[-1] == "C" and "S" not in sizes:
            sizes["S"] = sizes.pop("C")
        return sizes, "T"
    stated = [(axis, length) for axis, length in stated if length > 1 or axis in "YX"]
    names = "".join(axis for axis, _ in stated)
    stacked = [axis for axis in names if axis not in "CYXS"]
    # With a single axis of pages, the pages are all that can be aligned, be they times or slices.
    frame_axis = stacked[0] if len(stacked) == 1 and stacked[0] in f"Z{_UNNAMED}" else "T"
    renamed = names.replace(frame_axis, "T")
    if set("TYX") <= set(renamed) <= set("TZCYXS") and len(set(renamed)) == len(renamed):
        lengths = (length for _, length in stated)
        return dict(zip(renamed, lengths, strict=True)), frame_axis
    found = ", ".join(f"{'?' if axis in _UNNAMED else axis}={length}" for axis, length in stated)
    if len(stated) < 3:
        raise InputError(f"the file holds a single image ({found}); give a stack or a folder")
    example = "T" + "ZC"[: len(stated) - 3] + "YX"
    raise InputError(
        f"the file has the axes {found}, so it is unclear which one holds the frames to align; "
        f"name the axes in this order, as in axes={example} (T: frames, Z: slices, C: channels)"
    )


def _notes_of(file: Any) -> dict[str, Any]:
    """Return the ImageJ or OME metadata to copy, in the form that tifffile writes."""
    if file.is_ome:
        pixels = _tiff.ome_pixels(file)
        notes = {key: value for key, value in pixels.items() if key.startswith(_OME_PREFIXES)}
        channels = pixels.get("Channel")
        if isinstance(channels, list):
            shared = [key for key in _OME_CHANNEL_KEYS if all(key in each for each in channels)]
            notes["Channel"] = {key: [str(each[key]) for each in channels] for key in shared}
        return notes
    notes = file.imagej_metadata if file.is_imagej else {}
    described = {key: _escaped(notes[key]) for key in _IMAGEJ_DESCRIPTION if key in notes}
    return described | {key: notes[key] for key in _IMAGEJ_EXTRAS if key in notes}


def _escaped(value: Any) -> Any:
    """Escape characters such as the micro sign as ImageJ does, because TIFF text is ASCII."""
    if not isinstance(value, str):
        return value
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in value)


def _time_step(notes: dict[str, Any]) -> float | None:
    step = notes.get("finterval", notes.get("TimeIncrement"))
    seconds = _SECONDS.get(notes.get("tunit", notes.get("TimeIncrementUnit", "s")))
    return step * seconds if seconds and isinstance(step, (int, float)) and step > 0 else None
