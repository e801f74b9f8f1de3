"""Reading files with SimpleITK.

The image formats are NRRD, MetaImage and DICOM. This module also reads the ITK transforms that are
nonlinear or stored as HDF5.
"""

from __future__ import annotations

import locale
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._base.memory import require_memory
from stn.registration._extras import import_extra
from stn.registration._grid import VoxelGrid, checked_matrix
from stn.registration._storage import Storage, from_array

WRITTEN_SUFFIXES = (".nrrd", ".mha")
_SUFFIXES = (*WRITTEN_SUFFIXES, ".nhdr", ".mhd", ".dcm", ".ima")
# A B-spline transform is converted to a displacement field with about `_SPLINE_VOXELS` voxels in
# total. But the number of voxels between adjacent control points is always kept in the range from
# `_MIN_SPLINE_SAMPLES` to `_MAX_SPLINE_SAMPLES`.
_MIN_SPLINE_SAMPLES, _MAX_SPLINE_SAMPLES, _SPLINE_VOXELS = 6, 32, 2**22


class Field(NamedTuple):
    """A displacement field (*size, ndim). `shifts` is in LPS coordinates, and `grid` is in RAS."""

    shifts: Tensor
    grid: VoxelGrid
    # Whether `grid` may be assumed to be the voxel grid of the fixed scan. This is False for a
    # field that was converted from a B-spline transform, because `_spline_as_field` chose its grid.
    is_scan_grid: bool = True


Part = Tensor | Field  # One step of a composite ITK transform: a matrix or a displacement field.


def recognizes(path: Path) -> bool:
    """Return whether `path` is an NRRD, MetaImage or DICOM file, or a folder (a DICOM series)."""
    if path.is_dir() or path.suffix.lower() in _SUFFIXES:
        return True
    with path.open("rb") as file:  # DICOM files often have no suffix, so check the magic bytes.
        return file.read(132)[128:] == b"DICM"


@contextmanager
def _library(purpose: str) -> Iterator[Any]:
    """Yield SimpleITK with its warnings turned off, and convert its errors to `InputError`."""
    sitk = import_extra("SimpleITK", purpose)
    showed_warnings = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    # Save the locale and restore it afterward. ITK's DICOM code can reset the locale, which would
    # change Python's default text encoding.
    previous_locale = locale.setlocale(locale.LC_ALL)
    try:
        yield sitk
    except RuntimeError as error:
        # Drop the first line of the error message, which only names a place in ITK's source code.
        reason = " ".join(str(error).split("\n", 1)[-1].split())[:300]
        raise InputError(f"{purpose} failed; the file may be damaged ({reason})") from error
    finally:
        locale.setlocale(locale.LC_ALL, previous_locale)
        sitk.ProcessObject.SetGlobalWarningDisplay(showed_warnings)


def read(path: Path) -> tuple[Tensor, VoxelGrid, Storage]:
    with _library("reading NRRD, MetaImage or DICOM") as sitk:
        array, grid = _read_series(sitk, path) if path.is_dir() else _read_file(sitk, str(path))
    values, storage = from_array(array)
    return values, grid, storage


def _read_file(sitk: Any, path: str) -> tuple[np.ndarray, VoxelGrid]:
    reader = sitk.ImageFileReader()
    reader.SetFileName(path)
    reader.ReadImageInformation()
    size = reader.GetSize()
    shown = "x".join(map(str, size))
    if math.prod(size[3:]) > 1:
        raise InputError(
            f"the file holds a series of {shown} voxels, and not a single volume; save one volume "
            "of the series, or its mean"
        )
    require_memory(2 * math.prod(size), f"a scan of {shown}", "crop or downsample the scan")
    image = reader.Execute()
    return _from_image(sitk, image[:, :, :, 0] if len(size) == 4 else image)


def _from_image(sitk: Any, image: Any) -> tuple[np.ndarray, VoxelGrid]:
    """Convert a SimpleITK image to an array and a grid.

    The array has nibabel's axis order, (x, y[, z]). Vector or color components are the last axis.
    """
    ndim = image.GetDimension()
    array = np.moveaxis(sitk.GetArrayFromImage(image), range(ndim), range(ndim)[::-1])
    affine = np.eye(ndim + 1)
    affine[:-1, :-1] = np.reshape(image.GetDirection(), (ndim, ndim)) * image.GetSpacing()
    affine[:-1, -1] = image.GetOrigin()
    affine[:2] *= -1
    return array, VoxelGrid(image.GetSize(), checked_matrix("the matrix in its header", affine))


def _read_series(sitk: Any, folder: Path) -> tuple[np.ndarray, VoxelGrid]:
    """Read the DICOM series in a folder.

    This function stacks the slices itself instead of using ITK's series reader. That reader ignores
    gantry tilt, and assumes equal distances between the slices even if one is missing.
    """
    series = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if len(series) != 1:
        raise InputError(
            f"the folder holds {len(series)} DICOM series; give a single file, or a folder that "
            "directly contains the files of exactly one series"
        )
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])
    arrays, grids = zip(*(_read_file(sitk, name) for name in names), strict=True)
    if len(names) == 1:
        return arrays[0], grids[0]
    affine = grids[0].affine.clone()
    if any(
        grid.size != (*grids[0].size[:2], 1)
        or not grid.affine[:, :2].allclose(affine[:, :2], 0, 1e-3)
        for grid in grids
    ):
        raise InputError(
            "the files of the DICOM series are not single slices of one size and orientation; "
            "remove any scout (DICOM localizer) images, or give one file"
        )
    origins = torch.stack([grid.affine[:, -1] for grid in grids])
    affine[:, 2] = (origins[-1] - origins[0]) / (len(names) - 1)
    steps = origins.diff(dim=0)
    # Positions are stored as rounded decimals, so allow an error of a tenth of the slice distance.
    if not (steps - affine[:, 2]).norm(dim=1).max() < 0.1 * affine[:, 2].norm():
        gaps = steps.norm(dim=1)
        raise InputError(
            f"the DICOM slices are between {gaps.min():.3g} and {gaps.max():.3g} mm apart; add "
            "any missing slices, and keep only one volume of a time series in the folder"
        )
    array = np.concatenate(arrays, axis=2)
    return array, VoxelGrid(array.shape[:3], checked_matrix("the matrix of its slices", affine))


def write(file: BinaryIO, suffix: str, array: np.ndarray, grid: VoxelGrid) -> None:
    affine, axes = grid.world_to_itk @ grid.affine, range(grid.ndim)
    with _library(f"writing a {suffix} file") as sitk, tempfile.TemporaryDirectory() as folder:
        image = sitk.GetImageFromArray(np.moveaxis(array, axes, axes[::-1]), array.ndim > grid.ndim)
        image.SetOrigin(affine[:-1, -1].tolist())
        image.SetSpacing(grid.spacing.tolist())
        image.SetDirection((affine[:-1, :-1] / grid.spacing).flatten().tolist())
        # Write to a temporary file and copy it, because ITK can't write to an open file object. The
        # temporary name ends with `suffix`, from which ITK selects the format.
        sitk.WriteImage(image, str(path := Path(folder, f"scan{suffix}")))
        with path.open("rb") as written:
            shutil.copyfileobj(written, file)


def read_transform(path: Path) -> list[Part]:
    """Read an ITK transform file, and return its matrices and fields in order of application."""
    with _library(f"reading the transform {path}") as sitk:
        whole = sitk.CompositeTransform([sitk.ReadTransform(str(path))])
        whole.FlattenTransform()
        count = whole.GetNumberOfTransforms()
        parts = [_part(sitk, path, whole.GetNthTransform(at)) for at in reversed(range(count))]
    if not parts:
        raise InputError(f"{path} holds no transform")
    return parts


def _part(sitk: Any, path: Path, transform: Any) -> Part:
    ndim = transform.GetDimension()
    if transform.IsLinear():
        matrix = np.eye(ndim + 1)
        matrix[:-1, -1] = transform.TransformPoint([0.0] * ndim)
        for axis, point in enumerate(np.eye(ndim).tolist()):
            matrix[:-1, axis] = transform.TransformPoint(point) - matrix[:-1, -1]
        return checked_matrix(f"{path}: its matrix", matrix)
    transform = transform.Downcast()
    if is_spline := isinstance(transform, sitk.BSplineTransform):
        field = _spline_as_field(sitk, transform)
    elif isinstance(transform, sitk.DisplacementFieldTransform):
        field = transform.GetDisplacementField()
    else:
        raise InputError(f"{path}: the transform type {transform.GetName()} is not supported")
    shifts, grid = _from_image(sitk, field)
    if not np.isfinite(shifts).all():
        raise InputError(f"{path}: the transform contains NaN or infinity")
    return Field(torch.from_numpy(shifts).float(), grid, not is_spline)


def _spline_as_field(sitk: Any, spline: Any) -> Any:
    cells = np.array(spline.GetTransformDomainMeshSize())
    samples = (_SPLINE_VOXELS / cells.prod()) ** (1 / len(cells))
    intervals = cells * int(np.clip(samples, _MIN_SPLINE_SAMPLES, _MAX_SPLINE_SAMPLES))
    require_memory(8 * len(cells) * intervals.prod(), "this B-spline", "use fewer control points")
    # ITK gives a displacement of zero outside the B-spline's domain, so move the outermost samples
    # slightly into the domain.
    extent, margin = np.array(spline.GetTransformDomainPhysicalDimensions()), 1e-6
    direction = spline.GetTransformDomainDirection()
    inset = np.reshape(direction, (len(cells), -1)) @ (margin * extent)
    return sitk.TransformToDisplacementField(
        spline,
        sitk.sitkVectorFloat32,
        (intervals + 1).tolist(),
        (spline.GetTransformDomainOrigin() + inset).tolist(),
        ((1 - 2 * margin) * extent / intervals).tolist(),
        direction,
    )
