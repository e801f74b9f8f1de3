"""The `Scan` class, which holds image values together with their world coordinates."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor

from stn._base.errors import InputError
from stn.registration import _files, _values
from stn.registration._grid import WORLD_DESCRIPTIONS, VoxelGrid, checked_matrix
from stn.registration._storage import Storage, from_array, image_grid, is_calibrated, itk_spacing_of

Form = Literal["sform", "qform"]


class Scan:
    """A volume, a slice or an ordinary image, together with its world coordinates.

    Args:
        values: A tensor or array with 2 or 3 spatial axes. With `affine`, it may have one more
            axis at the end for color channels. Without `affine`, its shape must be (H, W),
            (D, H, W), (1, C, H, W) or (1, C, D, H, W).
        affine: A (3, 3) matrix in 2D or a (4, 4) matrix in 3D. As in nibabel, it maps an index of
            `values` to RAS millimeters. Without it, world coordinates are pixels, (x, y[, z]),
            with x along the last axis.

    Attributes:
        values: The values as a tensor, with any color channels last. If they were read from a
            file, the file's scaling has been applied.

    Raises:
        stn.InputError: If `affine` is not an invertible affine matrix, or if the shape of `values`
            is invalid or ambiguous. For example, (3, H, W) could be a color image or a volume.

    Examples:
        >>> import torch
        >>> from stn.registration import Scan
        >>> Scan(torch.zeros(4, 5, 6), torch.diag(torch.tensor([1.0, 1.0, 3.0, 1.0])))
        Scan(4x5x6, spacing 1x1x3, torch.float32)
    """

    def __init__(self, values: Tensor | np.ndarray, affine: Any = None) -> None:
        self.values, self._storage = from_array(values)
        shape = tuple(self.values.shape)
        if affine is not None:
            affine = checked_matrix("affine", affine)
            self._grid = VoxelGrid(shape[: len(affine) - 1], affine)
            fits = len(shape) in (len(affine) - 1, len(affine))
        elif len(shape) > 3:
            self.values = self.values[:1].squeeze(0).movedim(0, -1).squeeze(-1)
            self._grid, fits = VoxelGrid.of_pixels(shape[2:]), shape[0] == 1 and len(shape) < 6
        elif len(shape) == 3 and {3, 4} & {shape[0], shape[-1]}:
            raise InputError(
                f"values of shape {shape} could be a color image or a volume; "
                "reshape them to (1, C, H, W) or (1, 1, D, H, W)"
            )
        else:
            self._grid, fits = VoxelGrid.of_pixels(shape), len(shape) > 1
        if not fits or 0 in shape:
            expected = "(H, W), (D, H, W), (1, C, H, W) or (1, C, D, H, W)"
            expected = expected if affine is None else f"{len(affine) - 1} axes to match affine"
            raise InputError(f"values must have {expected}, got shape {shape}")

    @classmethod
    def _from_parts(cls, values: Tensor, grid: VoxelGrid, storage: Storage) -> Scan:
        scan = cls.__new__(cls)
        scan.values, scan._grid, scan._storage = values, grid, storage
        return scan

    @property
    def affine(self) -> Tensor:
        """The (ndim + 1, ndim + 1) float64 matrix that maps voxel indices to world coordinates."""
        return self._grid.affine.clone()

    @property
    def ndim(self) -> int:
        """The number of spatial axes, 2 or 3. It is 3 for a slice stored as (X, Y, 1)."""
        return self._grid.ndim

    @property
    def size(self) -> tuple[int, ...]:
        """The spatial shape of `values`, without the color axis."""
        return self._grid.size

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between voxels along each spatial axis, in millimeters or pixels."""
        return tuple(self._grid.spacing.tolist())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the scan, with the dtype and scaling of the file that it was read from.

        Args:
            path: The output file. Its suffix selects the format: .nii, .nii.gz, .nrrd, .mha, .npy,
                .png, .tif, .ome.tif, .bmp or .jpg.

        Raises:
            stn.InputError: If the format can't store the values or their world coordinates.
        """
        _files.write(Path(path).expanduser(), self.values, self._grid, self._storage)

    def __repr__(self) -> str:
        spacing = "x".join(f"{step:.3g}" for step in self.spacing)
        return f"Scan({self._grid}, spacing {spacing}, {self.values.dtype})"


ScanLike: TypeAlias = Scan | Tensor | np.ndarray | str | os.PathLike[str]


def read_scan(
    path: str | os.PathLike[str], *, labels: bool = False, form: Form | None = None
) -> Scan:
    """Read a scan, an image or a .npy array, without normalizing its values.

    Args:
        path: A NIfTI, MGH, NRRD, MetaImage or DICOM file, a folder with one DICOM series, a TIFF
            stack, an ordinary image, or a .npy array.
        labels: Whether the file is a label map. Labels are never blended when they are resampled,
            and an image with a palette is read as palette indices instead of colors.
        form: `"sform"` or `"qform"`: the matrix to use if a NIfTI header has two that disagree.

    Returns:
        The scan. For a medical format, `values` and `affine` are as in nibabel, except that
        `affine` is always converted to millimeters. For an image, `values` has the shape
        ([D,] H, W[, C]) and includes any alpha channel, and the EXIF orientation is applied. Its
        world coordinates are pixels, or millimeters if it has an OME or ImageJ pixel size.

    Raises:
        stn.InputError: If the file is damaged, holds a series of volumes or is too large for
            memory, if its format needs an optional package that is not installed, or if its qform
            and sform conflict and `form` is not given.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> from stn.registration import read_scan
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/image.npy", np.zeros((5, 6), np.float32))
        ...     read_scan(f"{folder}/image.npy")
        Scan(5x6, spacing 1x1, torch.float32)
    """
    if form not in (None, "sform", "qform"):
        raise InputError(f"form must be 'sform' or 'qform', got {form!r}")
    path = Path(path).expanduser()
    if path.suffix.lower() == ".npy":
        scan = Scan(_files.read_array(path))
    else:
        scan = Scan._from_parts(*_files.read(path, labels, form))
    return as_scan("path", scan, labels)


def as_scan(name: str, source: ScanLike, labels: bool = False) -> Scan:
    if isinstance(source, (str, os.PathLike)):
        return read_scan(source, labels=labels)
    if isinstance(source, (Tensor, np.ndarray)):
        source = Scan(source)
    if not isinstance(source, Scan):
        raise TypeError(f"{name} must be a path, a Scan or a tensor, got {type(source).__name__}")
    if tuple(source.values.shape[: source.ndim]) != source.size:
        raise InputError(
            f"the values of {name} have shape {tuple(source.values.shape)}, but its grid has size "
            f"{source.size}; create a new Scan for values of another size"
        )
    values, storage = source.values, source._storage
    if labels or storage.labels:
        values, storage = _values.as_labels(values, storage)
    return Scan._from_parts(values, source._grid, storage)


def in_one_world(fixed: Scan, moving: Scan) -> tuple[Scan, Scan]:
    """Return the two scans of a registration in a common coordinate system, if there is one.

    If `moving` is an ordinary image of the same size as `fixed`, it takes the coordinates of
    `fixed`, unless both are images with a physical pixel size. If two ordinary images differ in
    size and only one has a physical pixel size, that pixel size is dropped, so that both use pixel
    coordinates.
    """
    if moving._grid.world == "pixels" and moving.size == fixed.size:
        return fixed, in_world_of(fixed._grid, moving, "moving", "fixed")
    grids = fixed._grid, moving._grid
    if {grid.world for grid in grids} == {"pixels"} and not all(map(is_calibrated, grids)):
        fixed, moving = (_with_spacing(scan, None) for scan in (fixed, moving))
    return fixed, moving


def _with_spacing(image: Scan, spacing: list[float] | None) -> Scan:
    grid = image_grid(image.size, spacing, itk_spacing_of(image._grid))
    return Scan._from_parts(image.values, grid, image._storage)


def in_world_of(grid: VoxelGrid, scan: Scan, name: str, owner: str) -> Scan:
    """Return `scan` in the coordinate system of `grid`, or raise if the two are incompatible.

    If the scan has only pixel coordinates and is the same size as `grid`, it takes the coordinates
    of `grid`. In error messages, `name` is the name of the scan and `owner` is that of the grid.
    """
    own, values = scan._grid, scan.values
    if is_calibrated(own) and is_calibrated(grid) and own.ndim == grid.ndim:
        return scan
    if own.world == grid.world == "pixels" and own.size == grid.size:
        return _with_spacing(scan, grid.spacing.flip(0).tolist() if is_calibrated(grid) else None)
    if own.world == "pixels" and own.size == grid.size:
        return Scan._from_parts(values, grid, scan._storage)
    if own.world == grid.world == "pixels":
        raise InputError(
            f"{name} is {own}, but {owner} is {grid}; images that have only pixel coordinates "
            "must have the same size"
        )
    # When `Scan.save` writes an image with pixel coordinates to NIfTI, it negates x and y. Undo
    # that negation, and accept the scan if its coordinates then match those of `grid`.
    if grid.world == "pixels":
        own = dataclasses.replace(own, affine=own.world_to_itk @ own.affine, world="pixels")
        if own.size == grid.size and own.affine.allclose(grid.affine):
            return Scan._from_parts(values, grid, scan._storage)
    check_same_world(grid, scan._grid, owner, name)
    return scan


def check_same_world(
    first: VoxelGrid, second: VoxelGrid, first_name: str, second_name: str
) -> None:
    if first.world != second.world:
        raise InputError(
            f"{first_name} ({first}) is {WORLD_DESCRIPTIONS[first.world]}, but {second_name} "
            f"({second}) is {WORLD_DESCRIPTIONS[second.world]}; give both scans world coordinates, "
            "in their headers or with Scan(values, affine)"
        )
    if is_calibrated(first) != is_calibrated(second):
        raise InputError(
            f"only one of {first_name} ({first}) and {second_name} ({second}) has an OME or ImageJ "
            "pixel size; set the pixel size of both images, or of neither"
        )
    if first.ndim != second.ndim:
        raise InputError(
            f"{first_name} has {first.ndim} axes ({first}), but {second_name} has "
            f"{second.ndim} ({second})"
        )


def channels_first(scan: Scan) -> Tensor:
    """Return the scan's values as (1, C, *size), with any transparency replaced by a background."""
    values = _values.visible(scan.values, scan.ndim, scan._storage)
    return (values[None] if values.dim() == scan.ndim else values.movedim(-1, 0))[None]
