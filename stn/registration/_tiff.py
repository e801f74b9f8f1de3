"""TIFF input and output with tifffile: stacks, high bit depths, and OME or ImageJ pixel sizes."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.memory import require_memory
from stn.registration._extras import import_extra
from stn.registration._grid import VoxelGrid
from stn.registration._storage import (
    MILLIMETERS,
    Storage,
    apply_orientation,
    from_array,
    image_grid,
    is_calibrated,
    itk_spacing_of,
)

SUFFIXES = (".tif", ".tiff")
# These match the messages that tifffile logs if pages are unreachable, or are lost in any way.
BROKEN_STRUCTURE = "page offset|corrupt"
_LOSSES = rf"{BROKEN_STRUCTURE}|missing data|missing \d+ frames"
_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The unit's length in millimeters for each value of the ResolutionUnit tag (2 is inch, 3 is cm).
_RESOLUTION_UNITS = {2: 25.4, 3: 10.0}
_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA = 1, 2  # These are values of the ExtraSamples tag.
_RGB = 2  # This is a value of the PhotometricInterpretation tag.
_LENGTH_UNITS = MILLIMETERS | {"m": 1e3, "meter": 1e3, "pm": 1e-9, "\u00e5": 1e-7}
# A pixel size in these units is not a physical measurement. Inches are listed because ImageJ turns
# the print resolution (dpi) of a photograph into a pixel size in inches.
_UNCALIBRATED_UNITS = ("", "pixel", "pixels", "inch", "inches")


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def spacing_in_itk(unit: Any, *resolution: Any) -> tuple[float, ...]:
    """Return the pixel size in millimeters that ITK derives from a TIFF file's resolution tags.

    `unit` is the value of the ResolutionUnit tag. `resolution` is the number of pixels per unit
    along each axis. The result is empty if these values are missing or invalid.
    """
    if unit not in _RESOLUTION_UNITS or not all(count and count > 0 for count in resolution):
        return ()
    return tuple(_RESOLUTION_UNITS[unit] / float(count) for count in resolution)


def read(path: Path) -> tuple[Tensor, VoxelGrid, Storage]:
    tifffile = import_extra("tifffile", "reading this TIFF file")
    with reporting_damage(), tifffile.TiffFile(path) as file:
        array, ndim = _pixels(file)
        page = file.pages.first
        array = apply_orientation(array, orientation_of(page), ndim - 2)
        grid = grid_of(file, array.shape[:ndim])
        array, alpha = with_plain_alpha(array, page)
        kind = kind_of(file)
    values, storage = from_array(array)
    return values, grid, dataclasses.replace(storage, alpha=alpha, tiff=kind)


def kind_of(file: Any) -> Literal["plain", "imagej", "ome"]:
    return "ome" if file.is_ome else "imagej" if file.is_imagej else "plain"


def orientation_of(page: Any) -> int:
    return page.tags.valueof(274, 1)


def resolution_of(page: Any) -> list[float]:
    """Return the number of pixels per unit of length along x and y."""
    fractions = [page.tags.valueof(code, (1, 1)) for code in (282, 283)]
    return [count / length if length else 0 for count, length in fractions]


def ome_pixels(file: Any) -> dict[str, Any]:
    """Return the `Pixels` element of the first image in an OME-TIFF file."""
    tifffile = import_extra("tifffile", "reading this TIFF file")
    image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    return (image[0] if isinstance(image, list) else image)["Pixels"]


def grid_of(file: Any, size: tuple[int, ...]) -> VoxelGrid:
    """Return the grid of an image or volume in `file`, whose `size` is ([D,] H, W) as displayed."""
    page = file.pages.first
    resolution = resolution_of(page)
    spacing = _spacing(file, resolution, len(size))
    if spacing and orientation_of(page) >= 5:
        spacing[:2] = spacing[1::-1]
    return image_grid(size, spacing, spacing_in_itk(page.tags.valueof(296), *resolution))


@contextmanager
def reporting_damage(losses: str = _LOSSES) -> Iterator[None]:
    """Raise an `InputError` if tifffile fails, or if it logs a message that matches `losses`."""
    try:
        with _raising_on_lost_data(losses):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tifffile and its codecs raise many exception types.
        if "imagecodecs" in str(error):
            import_extra("imagecodecs", "reading this TIFF file's compression")
        raise InputError(f"the TIFF file is damaged ({first_line(error)})") from error


@contextmanager
def _raising_on_lost_data(losses: str) -> Iterator[None]:
    """Raise `ValueError` if tifffile logs that data is missing or corrupt.

    tifffile itself only logs the problem, and returns empty pages or too few pages.
    """
    logger, problems = logging.getLogger("tifffile"), []

    def collect(record: logging.LogRecord) -> bool:
        if re.search(losses, record.getMessage(), re.IGNORECASE):
            problems.append(record.getMessage())
        return False

    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)
    if problems:
        raise ValueError(problems[0])


def _pixels(file: Any) -> tuple[np.ndarray, int]:
    """Return the pixels with the axes ([Z,] Y, X[, C]), and the number of spatial axes."""
    first = file.series[0]
    # tifffile groups a file's pages into "series". A stack that was written page by page has one
    # series for each page, so collect all series with the shape of the first. A series with another
    # shape is taken to be a preview, and is ignored.
    alike = [series for series in file.series if series.shape == first.shape]
    if len(alike) > 1 and file.is_ome:
        raise InputError(f"the file holds {len(alike)} separate images; save one of them alone")
    axes, shape = "I" + first.axes, (len(alike), *first.shape)
    kept = {at: axis for at, axis in enumerate(axes) if shape[at] > 1 or axis in "YX"}
    # tifffile names an axis `I` or `Q` if the file doesn't say what it means. Treat those as depth.
    # The axis `S` holds the channels of a pixel, such as red, green and blue.
    depth, plane, channels = (
        [at for at, axis in kept.items() if axis in names] for names in ("ZIQ", "YX", "CS")
    )
    if len(depth) > 1 or len(plane) != 2 or len(depth + plane + channels) < len(kept):
        found = ", ".join(f"{axis}={shape[at]}" for at, axis in kept.items())
        raise InputError(
            f"the file holds a series with the axes {found}, and not a single image or volume; "
            "save one image or volume of the series. To align its frames to each other, use "
            "`stn align`"
        )
    needed = 2 * math.prod(shape) * first.dtype.itemsize
    require_memory(needed, f"a TIFF file of shape {first.shape}", "crop or downsample it")
    array = np.stack([series.asarray() for series in alike]).reshape(shape)
    order = depth + plane + channels
    array = np.moveaxis(array, order, range(len(order)))
    ndim = len(depth + plane)
    return array.reshape(*array.shape[:ndim], *([-1] if channels else [])), ndim


def with_plain_alpha(array: np.ndarray, page: Any) -> tuple[np.ndarray, bool]:
    """Return the pixels with any premultiplication undone, and whether they have alpha."""
    kinds = tuple(page.extrasamples)
    if kinds == (_PREMULTIPLIED_ALPHA,):
        opacity = array[..., -1:] / Storage(array.dtype.name).white
        colors = array[..., :-1] / np.where(opacity > 0, opacity, 1)
        array[..., :-1] = colors if array.dtype.kind == "f" else np.rint(colors)
    # Treat an undeclared fourth channel of an RGB image as alpha, because OpenCV writes alpha
    # without declaring it.
    is_undeclared = not kinds and page.photometric == _RGB and page.samplesperpixel == 4
    return array, is_undeclared or kinds in ((_PREMULTIPLIED_ALPHA,), (_PLAIN_ALPHA,))


def _spacing(file: Any, resolution: list[float], ndim: int) -> list[float] | None:
    """Return the pixel size along x, y[, z] from OME or ImageJ metadata, in millimeters.

    Return None if the file gives no physical size. The exception is a volume whose spacing has no
    unit but differs between the axes. That spacing is returned unchanged.
    """
    if file.is_ome:
        pixels = ome_pixels(file)
        if "PhysicalSizeX" not in pixels:
            return None
        keys = [f"PhysicalSize{axis}" for axis in "XYZ"]
        keys = [key if key in pixels else keys[0] for key in keys]
        sizes = [(pixels[key], pixels.get(f"{key}Unit", "um")) for key in keys]
    elif file.is_imagej:
        notes = file.imagej_metadata
        unit = notes.get("unit", "")
        steps = [*(1 / (count or 1) for count in resolution), abs(notes.get("spacing", 1))]
        sizes = [
            (step, notes.get(f"{axis}unit", unit)) for step, axis in zip(steps, "xyz", strict=True)
        ]
    else:
        return None
    # ImageJ writes the micro sign as an escape sequence, which is replaced with "u" here. A literal
    # micro sign becomes the Greek letter mu through `casefold`.
    units = [re.sub(r"(?i)\\u00b5", "u", str(unit)).casefold() for _, unit in sizes[:ndim]]
    steps = [float(step) for step, _ in sizes[:ndim]]
    if units[0] in _UNCALIBRATED_UNITS:
        # There is no physical unit. Still return the spacing of a volume whose voxels are not
        # cubes, because the ratio between the slice distance and the pixel size matters.
        is_anisotropic = ndim == 3 and "inch" not in units[0] and len(set(steps)) > 1
        return steps if is_anisotropic else None
    if unknown := set(units) - set(_LENGTH_UNITS):
        raise InputError(
            f"its pixel size has the unknown unit {unknown.pop()!r}; set the unit to nm, um or mm"
        )
    return [step * _LENGTH_UNITS[unit] for step, unit in zip(steps, units, strict=True)]


def write(file: BinaryIO, name: str, array: np.ndarray, grid: VoxelGrid, storage: Storage) -> None:
    """Write `array` as a plain, ImageJ or OME TIFF file.

    OME is used if `name` contains ".ome.", if the scan was read from an OME file, or if the scan
    has a physical pixel size but ImageJ can't store its pixels. Otherwise, ImageJ is used if it can
    store the pixels and the scan has a physical pixel size or was read from an ImageJ file.
    """
    tifffile = import_extra("tifffile", f"writing {name}")
    axes, channels = "ZYX"[-grid.ndim :], array.shape[grid.ndim :]
    is_rgb = channels == (3 + storage.alpha,)
    options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack"}
    if storage.alpha:
        options["extrasamples"] = ["unassalpha"]
    if is_rgb or storage.alpha:
        axes += "S"
        options["planarconfig"] = "contig"
    elif channels:
        array, axes = np.moveaxis(array, -1, -3), axes.replace("Y", "CY")
    metadata: dict[str, Any] = {"axes": axes}
    microns = (1000 * grid.spacing.flip(0)).tolist() if is_calibrated(grid) else []
    imagej_dtypes = ("uint8",) if is_rgb else ("uint8", "uint16", "int16", "float32")
    fits_imagej = array.dtype.name in imagej_dtypes and not storage.alpha
    is_ome = ".ome." in name.lower() or storage.tiff == "ome" or bool(microns and not fits_imagej)
    is_imagej = not is_ome and fits_imagej and bool(microns or storage.tiff == "imagej")
    if is_ome and array.dtype.name in ("int64", "uint64"):
        raise InputError(f"{name}: OME-TIFF can't store {array.dtype}; use .nrrd or .nii.gz")
    if set(itk_spacing := itk_spacing_of(grid)[:2]) != {1.0}:
        options |= {"resolution": [25.4 / step for step in itk_spacing], "resolutionunit": "INCH"}
    if is_ome:
        metadata |= {f"PhysicalSize{a}": step for a, step in zip("XYZ", microns, strict=False)}
    elif microns:
        options |= {"resolution": [1 / step for step in microns[:2]], "resolutionunit": "NONE"}
        metadata |= {"unit": "um"} | ({"spacing": microns[2]} if grid.ndim == 3 else {})
    tifffile.imwrite(file, array, ome=is_ome, imagej=is_imagej, metadata=metadata, **options)
