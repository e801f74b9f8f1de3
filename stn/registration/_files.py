"""Reading and writing scans, images and arrays, keeping their dtype and scaling."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn.data import readers
from stn.data.readers.scan import MILLIMETERS, ScanFile, decode_scan, import_nibabel
from stn.registration import _images, _simple_itk, _tiff
from stn.registration._grid import VoxelGrid, checked_matrix
from stn.registration._storage import Storage, from_array, is_calibrated

NIFTI = (".nii", ".nii.gz")
_UNSUPPORTED_SUFFIXES = (".mnc", ".hdr", ".img")
LABEL_INTENT = 1002


def read(path: Path, labels: bool, form: str | None) -> tuple[Tensor, VoxelGrid, Storage]:
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if path.is_file() and readers.reader_for(path.name) is readers.scan:
        return _read_scan(path, form)
    try:
        if _simple_itk.recognizes(path):
            return _simple_itk.read(path)
        if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise InputError("this format is not supported; convert it to NIfTI first")
        return _images.read(path, labels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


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
        # The slice is tilted out of the x-y plane, so it needs 3D world coordinates. Treat it as a
        # volume with one slice.
        values = values[..., None]
    storage = Storage(storage.dtype, file.slope, file.offset, file.intent == LABEL_INTENT)
    return scaled(values, storage), grid_of(path, file, tuple(values.shape)), storage


def scaled(stored: Tensor, storage: Storage) -> Tensor:
    """Convert the numbers that a NIfTI file stores to the intensities that they stand for."""
    if not storage.is_scaled:
        return stored
    float_dtype = torch.float32 if np.dtype(storage.dtype).itemsize <= 2 else torch.float64
    return stored.to(float_dtype) * storage.slope + storage.offset


def supported_suffixes(values: Tensor, grid: VoxelGrid, storage: Storage) -> list[str]:
    """Return the suffixes of the formats that can store `values` and the geometry of `grid`."""
    choices = list(NIFTI if values.dim() == grid.ndim else ())
    if grid.world == "pixels":
        choices += [".npy", *_images.simple_suffixes(values.shape, grid, storage)]
        choices += _tiff.SUFFIXES if storage.transparent is None else ()
    # The SimpleITK formats always store an orientation, so exclude them if the scan has none.
    choices += _simple_itk.WRITTEN_SUFFIXES if grid.world != "unoriented" else ()
    return list(dict.fromkeys(choices))


def usual_suffix(values: Tensor, grid: VoxelGrid, storage: Storage) -> str:
    """Return the default file suffix for saving these values, such as ".nii.gz" or ".tif"."""
    if grid.world != "pixels":
        return ".nii.gz" if values.dim() == grid.ndim else ".nrrd"
    if storage.tiff or (is_calibrated(grid) and storage.transparent is None):
        return ".tif"
    return [*_images.simple_suffixes(values.shape, grid, storage), ".npy"][0]


def write(path: Path, values: Tensor, grid: VoxelGrid, storage: Storage) -> None:
    choices = supported_suffixes(values, grid, storage)
    if not path.name.lower().endswith(tuple(choices)):
        raise InputError(
            f"the format of {path.name} can't store these {storage.dtype} "
            f"{'labels' if storage.labels else 'values'} with their position in the world; "
            f"use {', '.join(choices) or 'one file for each channel'}"
        )
    is_nifti = path.name.lower().endswith(NIFTI)
    if not is_nifti and storage.is_scaled:
        # Only NIfTI can store intensities as `stored * slope + offset`. For other formats, drop the
        # slope and the offset, and choose the file's dtype from `values`.
        storage = from_array(values)[1]
    array = _as_stored(path, values, storage)
    if is_nifti:
        write_nifti(path, array, grid, storage, LABEL_INTENT if storage.labels else 0)
        return
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        elif path.suffix.lower() in _simple_itk.WRITTEN_SUFFIXES:
            _simple_itk.write(file, path.suffix.lower(), array, grid)
        else:
            _images.write(file, path, array, grid, storage)


def _as_stored(path: Path, values: Tensor, storage: Storage) -> np.ndarray:
    array = (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()
    if storage.is_scaled:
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


def place_nifti(header: Any, grid: VoxelGrid) -> None:
    """Set the qform and the sform of a NIfTI header to the position of `grid`."""
    affine, kept = np.eye(4), [*range(grid.ndim), 3]
    affine[np.ix_(kept, kept)] = grid.affine.numpy()
    if grid.world == "pixels":
        # Negate x and y, because ITK negates them again when it reads a NIfTI file. ITK then sees
        # the original pixel coordinates.
        affine[:2] *= -1
    affine[:3] /= MILLIMETERS.get(grid.unit, 1.0)
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    # NIfTI's qform can't represent a shear, so mark it as valid only if the axes are orthogonal.
    is_orthogonal = np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)
    header.set_qform(affine, grid.code if is_orthogonal else 0)
    header.set_sform(affine, grid.code)


def write_nifti(
    path: Path, array: np.ndarray, grid: VoxelGrid, storage: Storage, intent: int
) -> None:
    nibabel = import_nibabel()
    image_class = nibabel.Nifti1Image if max(array.shape) < 2**15 else nibabel.Nifti2Image
    image: Any = image_class(array, None, dtype=array.dtype)
    place_nifti(image.header, grid)
    image.header.set_xyzt_units(grid.unit)
    image.header.set_slope_inter(storage.slope, storage.offset)
    image.header.set_intent(intent)
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        if not path.name.lower().endswith(".gz"):
            image.to_stream(file)
            return
        # An array with more than 3 axes is a displacement field. Store it with gzip level 0 (no
        # compression), because compressing it takes seconds and saves only about 14% of its size.
        level = 1 if array.ndim <= 3 else 0
        with gzip.GzipFile("", "wb", compresslevel=level, fileobj=file, mtime=0) as compressed:
            image.to_stream(compressed)
