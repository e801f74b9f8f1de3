"""Reading and writing scans, images and arrays, keeping their dtype and scaling."""

from __future__ import annotations

import dataclasses
import gzip
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn.data import readers
from stn.data.preprocessing import Preprocessing
from stn.data.readers.scan import MILLIMETERS, ScanFile, decode_scan, import_nibabel
from stn.registration._grid import VoxelGrid, checked_matrix

NIFTI = (".nii", ".nii.gz")
_LOSSLESS_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
_IMAGE_FORMATS = _LOSSLESS_FORMATS | {".jpg": "JPEG", ".jpeg": "JPEG"}
# Besides uint8, these formats can store grayscale images of the following dtypes.
_HIGH_DEPTH_DTYPES = {"PNG": ["uint16"], "TIFF": ["uint16", "int32", "float32"]}
_UNSUPPORTED_SUFFIXES = (".dcm", ".ima", ".nrrd", ".nhdr", ".mha", ".mhd", ".mnc", ".hdr", ".img")
_LABEL_INTENT = 1002
# torch supports few operations on these unsigned dtypes, so they are converted to signed ones.
_SIGNED_DTYPES = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a file stores a scan's values: it holds `(values - offset) / slope` in `dtype`."""

    dtype: str
    slope: float = 1.0
    offset: float = 0.0
    labels: bool = False
    palette: tuple[int, ...] | None = None


def from_array(values: Tensor | np.ndarray) -> tuple[Tensor, Storage]:
    if not isinstance(values, (Tensor, np.ndarray)):
        raise TypeError(f"values must be a tensor or an array, got {type(values).__name__}")
    dtype = values.dtype.name if isinstance(values, np.ndarray) else str(values.dtype)[6:]
    if not dtype.startswith(("bool", "int", "uint", "float", "bfloat")) or dtype == "float128":
        raise InputError(f"values must be real numbers, got {values.dtype}")
    if isinstance(values, np.ndarray) or dtype in _SIGNED_DTYPES:
        array = values if isinstance(values, np.ndarray) else values.cpu().numpy()
        array = np.require(array, _SIGNED_DTYPES.get(dtype, dtype), "W")
        values = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    stored = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(dtype, dtype)
    return values.detach(), Storage(stored, labels=dtype == "bool")


def read(path: Path, labels: bool, form: str | None) -> tuple[Tensor, VoxelGrid, Storage]:
    if path.is_dir() or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{path}: expected a single NIfTI file or ordinary image, got a folder or an "
            "unsupported format; convert it to NIfTI first"
        )
    is_scan = readers.reader_for(path.name) is readers.scan
    return _read_scan(path, form) if is_scan else _read_image(path, labels)


def decode_file(path: Path, form: str | None = None, vectors: bool = False) -> ScanFile:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        return decode_scan(path, form, vectors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_array(path: Path) -> np.ndarray:
    try:
        return np.array(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot be read as an array ({first_line(error)})") from error


def grid_of(path: Path, file: ScanFile, size: tuple[int, ...]) -> VoxelGrid:
    affine = file.affine if len(size) == 3 else file.affine[np.ix_([0, 1, 3], [0, 1, 3])]
    matrix = checked_matrix(f"{path}: the matrix in its header", affine)
    return VoxelGrid(size, matrix, "ras" if file.code else "unoriented", file.code, file.unit)


def _read_scan(path: Path, form: str | None) -> tuple[Tensor, VoxelGrid, Storage]:
    file = decode_file(path, form)
    values, storage = from_array(file.values)
    if values.dim() == 2 and np.abs(file.affine[2, :2]).max() > 1e-6 * np.abs(file.affine).max():
        # The slice is tilted out of the x-y plane, so it needs 3D world coordinates.
        values = values[..., None]
    if (file.slope, file.offset) != (1, 0):
        float_dtype = torch.float32 if file.values.itemsize <= 2 else torch.float64
        values = values.to(float_dtype) * file.slope + file.offset
    storage = Storage(storage.dtype, file.slope, file.offset, file.intent == _LABEL_INTENT)
    return values, grid_of(path, file, tuple(values.shape)), storage


def _read_image(path: Path, labels: bool) -> tuple[Tensor, VoxelGrid, Storage]:
    decoded_image: Any = readers.decode(str(path), Preprocessing())
    array, palette = np.array(decoded_image.image), None
    # `decode` has validated the file, but it converts palette indices to colors and integers of
    # more than 8 bits to floats. Read the file again to get the stored values.
    with path.open("rb") as file, Image.open(file) as image:
        if image.mode.startswith("I") or (labels and image.mode == "P"):
            palette = tuple(image.getpalette() or ()) or None
            array = np.array(ImageOps.exif_transpose(image))
    values, storage = from_array(array)
    return (
        values,
        VoxelGrid.of_pixels(array.shape[:2]),
        dataclasses.replace(storage, palette=palette),
    )


def supported_suffixes(values: Tensor, grid: VoxelGrid, storage: Storage) -> list[str]:
    """Return the suffixes of the file formats that can store these values and their position."""
    is_gray = values.dim() == grid.ndim
    choices = [*(NIFTI if is_gray else ()), *([".npy"] if grid.world == "pixels" else [])]
    if grid.world == "pixels" and grid.ndim == 2 and (is_gray or values.shape[-1] == 3):
        for suffix, image_format in (
            _LOSSLESS_FORMATS if storage.labels else _IMAGE_FORMATS
        ).items():
            if storage.dtype == "uint8" or (
                is_gray and storage.dtype in _HIGH_DEPTH_DTYPES.get(image_format, ())
            ):
                choices.append(suffix)
    return choices


def write(path: Path, values: Tensor, grid: VoxelGrid, storage: Storage) -> None:
    choices = supported_suffixes(values, grid, storage)
    if not path.name.lower().endswith(tuple(choices)):
        raise InputError(
            f"the format of {path.name} can't store these {storage.dtype} "
            f"{'labels' if storage.labels else 'values'} with their position in the world; "
            f"use {', '.join(choices) or 'one file for each channel'}"
        )
    is_nifti = path.name.lower().endswith(NIFTI)
    if not is_nifti and (storage.slope, storage.offset) != (1, 0):
        storage = from_array(values)[1]  # Only NIfTI can store a slope and an offset.
    array = _as_stored(path, values, storage)
    if is_nifti:
        write_nifti(path, array, grid, storage, _LABEL_INTENT if storage.labels else 0)
        return
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        else:
            _write_image(file, array, _IMAGE_FORMATS[path.suffix.lower()], storage)


def _as_stored(path: Path, values: Tensor, storage: Storage) -> np.ndarray:
    array = (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
    if (storage.slope, storage.offset) != (1, 0):
        array = (array - storage.offset) / storage.slope
    if np.dtype(storage.dtype).kind == "f" or array.dtype.name == storage.dtype:
        return array.astype(storage.dtype, copy=False)
    array = np.rint(array) if array.dtype.kind == "f" else array
    limits = np.iinfo(storage.dtype)
    if not limits.min <= array.min() <= array.max() <= limits.max:
        raise InputError(
            f"{path}: the values don't fit {storage.dtype}, the dtype that they were read from; "
            "save Scan(scan.values, scan.affine) instead"
        )
    return array.astype(storage.dtype)


def _write_image(file: BinaryIO, array: np.ndarray, image_format: str, storage: Storage) -> None:
    image = Image.fromarray(np.ascontiguousarray(array))
    if storage.palette:
        image.putpalette(storage.palette)
    image.save(file, image_format, **({"quality": 95} if image_format == "JPEG" else {}))


def write_nifti(
    path: Path, array: np.ndarray, grid: VoxelGrid, storage: Storage, intent: int
) -> None:
    nibabel = import_nibabel()
    affine, kept = np.eye(4), [*range(grid.ndim), 3]
    affine[np.ix_(kept, kept)] = grid.affine.numpy()
    if grid.world == "pixels":
        affine[:2] *= -1  # ITK negates x and y when reading, which restores pixel coordinates.
    affine[:3] /= MILLIMETERS.get(grid.unit, 1.0)
    image_class = nibabel.Nifti1Image if max(array.shape) < 2**15 else nibabel.Nifti2Image
    image: Any = image_class(array, None, dtype=array.dtype)
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    # A qform can't represent a shear, so it is set only if the axes are orthogonal.
    is_orthogonal = np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
    image.header.set_qform(affine, grid.code if is_orthogonal else 0)
    image.header.set_sform(affine, grid.code)
    image.header.set_xyzt_units(grid.unit)
    image.header.set_slope_inter(storage.slope, storage.offset)
    image.header.set_intent(intent)
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if not path.name.lower().endswith(".gz"):
            image.to_stream(file)
            return
        # Compressing a displacement field takes seconds and saves only about 14% of its size.
        level = 1 if array.ndim <= 3 else 0
        with gzip.GzipFile("", "wb", compresslevel=level, fileobj=file, mtime=0) as compressed:
            image.to_stream(compressed)
