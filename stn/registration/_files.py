"""Scans, pictures and arrays, from files and back, in the type and scaling that they came in."""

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
from stn._base.files import replacing
from stn.data import readers
from stn.data.preprocessing import Preprocessing
from stn.data.readers.scan import MILLIMETERS, ScanFile, decode_scan, import_nibabel
from stn.registration._grid import Grid, checked_matrix

NIFTI = (".nii", ".nii.gz")
_LOSSLESS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}
_PICTURES = _LOSSLESS | {".jpg": "JPEG", ".jpeg": "JPEG"}
_DEEP = {"PNG": ["uint16"], "TIFF": ["uint16", "int32", "float32"]}  # besides bytes, in gray
_FOREIGN = (".dcm", ".ima", ".nrrd", ".nhdr", ".mha", ".mhd", ".mnc", ".hdr", ".img")
_LABEL_INTENT = 1002
# torch can do next to nothing with these.
_WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a file holds values: as `(values - offset) / slope` in `dtype`."""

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
    if isinstance(values, np.ndarray) or dtype in _WIDER:
        array = values if isinstance(values, np.ndarray) else values.cpu().numpy()
        array = np.require(array, _WIDER.get(dtype, dtype), "W")
        values = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    stored = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(dtype, dtype)
    return values.detach(), Storage(stored, labels=dtype == "bool")


def read(path: Path, labels: bool, form: str | None) -> tuple[Tensor, Grid, Storage]:
    if path.is_dir() or path.suffix.lower() in _FOREIGN:
        raise InputError(f"{path}: expected one NIfTI file or picture; convert other formats first")
    is_scan = readers.reader_for(path.name) is readers.scan
    return _read_scan(path, form) if is_scan else _read_picture(path, labels)


def decoded(path: Path, form: str | None = None, vectors: bool = False) -> ScanFile:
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


def grid_of(path: Path, file: ScanFile, size: tuple[int, ...]) -> Grid:
    affine = file.affine if len(size) == 3 else file.affine[np.ix_([0, 1, 3], [0, 1, 3])]
    matrix = checked_matrix(f"{path}: the matrix in its header", affine)
    return Grid(size, matrix, "ras" if file.code else "unoriented", file.code, file.unit)


def _read_scan(path: Path, form: str | None) -> tuple[Tensor, Grid, Storage]:
    file = decoded(path, form)
    values, storage = from_array(file.values)
    if values.dim() == 2 and np.abs(file.affine[2, :2]).max() > 1e-6 * np.abs(file.affine).max():
        values = values[..., None]  # it leaves the plane of x and y, so it needs a world of 3 axes
    if (file.slope, file.offset) != (1, 0):
        wide = torch.float32 if file.values.itemsize <= 2 else torch.float64
        values = values.to(wide) * file.slope + file.offset
    storage = Storage(storage.dtype, file.slope, file.offset, file.intent == _LABEL_INTENT)
    return values, grid_of(path, file, tuple(values.shape)), storage


def _read_picture(path: Path, labels: bool) -> tuple[Tensor, Grid, Storage]:
    picture: Any = readers.decode(str(path), Preprocessing())
    array, palette = np.array(picture.image), None
    # `decode` has checked the file, but gives colors for a palette and floats for deep pixels.
    with path.open("rb") as file, Image.open(file) as image:
        if image.mode.startswith("I") or (labels and image.mode == "P"):
            palette = tuple(image.getpalette() or ()) or None
            array = np.array(ImageOps.exif_transpose(image))
    values, storage = from_array(array)
    return values, Grid.of_pixels(array.shape[:2]), dataclasses.replace(storage, palette=palette)


def endings(values: Tensor, grid: Grid, storage: Storage) -> list[str]:
    """Of the formats that would lose neither these values nor their place."""
    is_gray = values.dim() == grid.ndim
    choices = [*(NIFTI if is_gray else ()), *([".npy"] if grid.world == "pixels" else [])]
    if grid.world == "pixels" and grid.ndim == 2 and (is_gray or values.shape[-1] == 3):
        for ending, kind in (_LOSSLESS if storage.labels else _PICTURES).items():
            if storage.dtype == "uint8" or (is_gray and storage.dtype in _DEEP.get(kind, ())):
                choices.append(ending)
    return choices


def write(path: Path, values: Tensor, grid: Grid, storage: Storage) -> None:
    choices = endings(values, grid, storage)
    if not path.name.lower().endswith(tuple(choices)):
        raise InputError(
            f"{path.name} can't hold these {storage.dtype} "
            f"{'labels' if storage.labels else 'values'} and their place; "
            f"use {', '.join(choices) or 'one file for each channel'}"
        )
    is_nifti = path.name.lower().endswith(NIFTI)
    if not is_nifti and (storage.slope, storage.offset) != (1, 0):
        storage = from_array(values)[1]  # only NIfTI has a place for the scaling
    array = _as_stored(path, values, storage)
    if is_nifti:
        write_nifti(path, array, grid, storage, _LABEL_INTENT if storage.labels else 0)
        return
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        else:
            _write_picture(file, array, _PICTURES[path.suffix.lower()], storage)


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
            f"{path}: the values no longer fit the {storage.dtype} that they were read from; "
            "save Scan(scan.values, scan.affine) instead"
        )
    return array.astype(storage.dtype)


def _write_picture(file: BinaryIO, array: np.ndarray, kind: str, storage: Storage) -> None:
    image = Image.fromarray(np.ascontiguousarray(array))
    if storage.palette:
        image.putpalette(storage.palette)
    image.save(file, kind, **({"quality": 95} if kind == "JPEG" else {}))


def write_nifti(path: Path, array: np.ndarray, grid: Grid, storage: Storage, intent: int) -> None:
    nibabel = import_nibabel()
    affine, kept = np.eye(4), [*range(grid.ndim), 3]
    affine[np.ix_(kept, kept)] = grid.affine.numpy()
    if grid.world == "pixels":
        affine[:2] *= -1  # so that ITK, which negates x and y, finds the pixels' own world
    affine[:3] /= MILLIMETERS.get(grid.unit, 1.0)
    kind = nibabel.Nifti1Image if max(array.shape) < 2**15 else nibabel.Nifti2Image
    image: Any = kind(array, None, dtype=array.dtype)
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    is_square = np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)  # a qform can't hold a shear
    image.header.set_qform(affine, grid.code if is_square else 0)
    image.header.set_sform(affine, grid.code)
    image.header.set_xyzt_units(grid.unit)
    image.header.set_slope_inter(storage.slope, storage.offset)
    image.header.set_intent(intent)
    with replacing(path) as scratch, scratch.open("wb") as file:
        if not path.name.lower().endswith(".gz"):
            image.to_stream(file)
            return
        level = 1 if array.ndim <= 3 else 0  # packing a field takes seconds, and saves a seventh
        with gzip.GzipFile("", "wb", compresslevel=level, fileobj=file, mtime=0) as packed:
            image.to_stream(packed)
