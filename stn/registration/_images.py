"""Reading and writing PNG, TIFF, BMP and JPEG images, keeping bit depth, alpha and palette."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from torch import Tensor

from stn._base.errors import InputError
from stn.data.readers import image as reader
from stn.registration import _tiff
from stn.registration._extras import import_extra
from stn.registration._grid import VoxelGrid
from stn.registration._storage import (
    Storage,
    apply_orientation,
    from_array,
    image_grid,
    is_calibrated,
    itk_spacing_of,
)

_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
_FORMATS |= {".jpg": "JPEG", ".jpeg": "JPEG"}
# The kinds of grayscale TIFF with more than 8 bits per pixel that Pillow can read. Each key holds
# the TIFF tags (BitsPerSample, SampleFormat), and each value is the matching NumPy dtype.
_DEEP_TIFF_DTYPES = {(12, 1): "u2", (16, 1): "u2", (16, 2): "i2", (32, 2): "i4", (32, 3): "f4"}


def read(path: Path, labels: bool) -> tuple[Tensor, VoxelGrid, Storage]:
    """Read an image. If `labels` is true, read a palette image's indices instead of its colors."""
    if _tiff.is_tiff(path) and not _is_simple_tiff(path):
        return _tiff.read(path)
    with reader.opened(path) as image:
        itk_spacing, has_palette = _spacing_in_itk(image), image.mode == "P"
        is_deep_png = image.format == "PNG" and reader.has_16_bit_color(image)
        dtype = _DEEP_TIFF_DTYPES.get(_sample_type(image)) if image.format == "TIFF" else None
        image.load()  # For a TIFF file, this applies the orientation tag and then deletes the tag.
        details: dict[str, Any] = {"had_palette": has_palette and not labels}
        if is_deep_png:
            codecs = import_extra("imagecodecs", "reading a color PNG file of 16 bits")
            array = codecs.png_decode(path.read_bytes())
        elif has_palette and labels:
            array = np.array(image)
            details |= _palette_of(image, array)
        elif image.mode.startswith(("I", "F")):
            array = np.array(image, dtype)
            if (key := image.info.get("transparency")) is not None:
                array = np.stack([array, (array != key) * np.uint16(65535)], axis=-1)
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            array = np.array(
                reader.in_srgb(image).convert(mode + "A" * image.has_transparency_data)
            )
        array = apply_orientation(array, reader.orientation_of(image))
    values, storage = from_array(array)
    storage = dataclasses.replace(storage, alpha=array.shape[2:] in ((2,), (4,)), **details)
    return values, image_grid(array.shape[:2], None, itk_spacing), storage


def _palette_of(image: Image.Image, indices: np.ndarray) -> dict[str, Any]:
    """Return the `palette` and `transparent` fields of `Storage` for a palette image.

    This also changes `indices` in place, so that all transparent pixels have the same index.
    """
    is_clear = np.array(image.convert("RGBA"))[..., 3] == 0
    transparent = int(indices[is_clear].min()) if is_clear.any() else None
    indices[is_clear] = transparent or 0
    return {"palette": tuple(image.getpalette() or ()) or None, "transparent": transparent}


def _sample_type(image: Any) -> tuple[int, int]:
    tags = image.tag_v2
    return tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (1,))[0]


def _is_simple_tiff(path: Path) -> bool:
    """Return whether Pillow reads everything in a TIFF file, so that tifffile is not needed."""
    with suppress(InputError), reader.opened(path) as image:
        tags, (bits, sample_format) = image.tag_v2, _sample_type(image)  # type: ignore[attr-defined]
        samples, notes = tags.get(Tag.SamplesPerPixel, 1), str(tags.get(Tag.ImageDescription))
        is_exact = samples == len(image.getbands()) and (
            (bits <= 8 and sample_format == 1)
            or (samples == 1 and (bits, sample_format) in _DEEP_TIFF_DTYPES)
        )
        reader.check_one_page(image)
        return is_exact and not any(mark in notes for mark in ("<OME", "\nunit=", "\nimages="))
    return False


def _spacing_in_itk(image: Any) -> tuple[float, ...]:
    """Return the pixel size that ITK computes from the dpi of a TIFF or JPEG file."""
    if image.format == "TIFF":
        tags = Tag.ResolutionUnit, Tag.XResolution, Tag.YResolution
        return _tiff.spacing_in_itk(*map(image.tag_v2.get, tags))
    # Add 1 to convert JPEG's code for the resolution unit to TIFF's code for the same unit.
    return _tiff.spacing_in_itk(
        image.info.get("jfif_unit", 0) + 1, *image.info.get("jfif_density", ())
    )


def simple_suffixes(shape: Sequence[int], grid: VoxelGrid, storage: Storage) -> list[str]:
    """Return the file suffixes of the formats that can store a scan as one ordinary 2D image.

    `shape` is the shape of the scan's values, including any channel axis.
    """
    channels = tuple(shape[grid.ndim :])
    if grid.ndim != 2 or channels not in (((2,), (4,)) if storage.alpha else ((), (3,))):
        return []
    formats = {"uint8": ["PNG", "TIFF"], "uint16": ["PNG"]}.get(storage.dtype, [])
    if storage.dtype in ("uint16", "int32", "float32") and not channels:
        formats.append("TIFF")
    if storage.transparent is not None:
        formats = ["PNG"]
    elif storage.dtype == "uint8" and not storage.alpha:
        formats += ["BMP"] if storage.labels else ["BMP", "JPEG"]
    return [suffix for suffix, name in _FORMATS.items() if name in formats]


def write(file: BinaryIO, path: Path, array: np.ndarray, grid: VoxelGrid, storage: Storage) -> None:
    suffix, array = path.suffix.lower(), np.ascontiguousarray(array)
    is_simple = suffix in simple_suffixes(array.shape, grid, storage)
    has_metadata = is_calibrated(grid) or ".ome." in path.name.lower()
    if suffix in _tiff.SUFFIXES and (has_metadata or not is_simple):
        _tiff.write(file, path.name, array, grid, storage)
    elif array.ndim == 3 and array.itemsize == 2:
        codecs = import_extra("imagecodecs", "writing a color PNG file of 16 bits")
        file.write(codecs.png_encode(array))
    else:
        image = Image.fromarray(array)
        options: dict[str, Any] = {"quality": 95} if _FORMATS[suffix] == "JPEG" else {}
        if storage.palette:
            image.putpalette(storage.palette)
        if storage.transparent is not None:
            options["transparency"] = storage.transparent
        if set(itk_spacing := itk_spacing_of(grid)) != {1.0}:
            options["dpi"] = tuple(25.4 / step for step in itk_spacing)
        image.save(file, _FORMATS[suffix], **options)
