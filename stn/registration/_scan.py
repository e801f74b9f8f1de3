"""Values with their place in the world."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor

from stn._base.errors import InputError
from stn.registration import _files
from stn.registration._files import Storage
from stn.registration._grid import DESCRIPTIONS, Grid, checked_matrix

Form = Literal["sform", "qform"]


class Scan:
    """A volume, a slice or a picture, and where it lies.

    Args:
        values: a tensor or an array of 2 or 3 axes. One more at the end holds colors, if
            `affine` has a row fewer for it. Without `affine`, (1, C, H, W) and (1, C, D, H, W)
            are taken too.
        affine: (3, 3) or (4, 4). It takes an index of `values` to RAS millimeters, as nibabel's
            does. Without it the world is in pixels, (x, y[, z]), with x along the last axis.

    Attributes:
        values: a tensor, with any scaling of the file applied.

    Examples:
        >>> import torch
        >>> Scan(torch.zeros(4, 5, 6), torch.diag(torch.tensor([1.0, 1.0, 3.0, 1.0])))
        Scan(4x5x6, spacing 1x1x3, torch.float32)
    """

    def __init__(self, values: Tensor | np.ndarray, affine: Any = None) -> None:
        self.values, self._storage = _files.from_array(values)
        shape = tuple(self.values.shape)
        if affine is not None:
            affine = checked_matrix("affine", affine)
            self._grid = Grid(shape[: len(affine) - 1], affine)
            fits = len(shape) in (len(affine) - 1, len(affine))
        elif len(shape) > 3:
            self.values = self.values[:1].squeeze(0).movedim(0, -1).squeeze(-1)
            self._grid, fits = Grid.of_pixels(shape[2:]), shape[0] == 1 and len(shape) < 6
        elif len(shape) == 3 and {3, 4} & {shape[0], shape[-1]}:
            raise InputError(
                f"values of shape {shape} may be a color picture or a volume; "
                "give (1, C, H, W) or (1, 1, D, H, W)"
            )
        else:
            self._grid, fits = Grid.of_pixels(shape), len(shape) > 1
        if not fits or 0 in shape:
            expected = "(H, W), (D, H, W), (1, C, H, W) or (1, C, D, H, W)"
            expected = expected if affine is None else f"{len(affine) - 1} axes, as affine has"
            raise InputError(f"values must have {expected}, got shape {shape}")

    @classmethod
    def _of(cls, values: Tensor, grid: Grid, storage: Storage) -> Scan:
        scan = cls.__new__(cls)
        scan.values, scan._grid, scan._storage = values, grid, storage
        return scan

    @property
    def affine(self) -> Tensor:
        """(ndim + 1, ndim + 1) in float64, from an index of `values` to the world."""
        return self._grid.affine.clone()

    @property
    def ndim(self) -> int:
        """The axes of the world. A slice stored as (X, Y, 1) has 3."""
        return self._grid.ndim

    @property
    def size(self) -> tuple[int, ...]:
        """The shape of `values`, without colors."""
        return self._grid.size

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between voxels along each axis of `values`."""
        return tuple(self._grid.spacing.tolist())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write .nii, .nii.gz, .npy or a picture, in the type and scaling that were read."""
        _files.write(Path(path).expanduser(), self.values, self._grid, self._storage)

    def __repr__(self) -> str:
        spacing = "x".join(f"{step:.3g}" for step in self.spacing)
        return f"Scan({self._grid}, spacing {spacing}, {self.values.dtype})"


ScanLike: TypeAlias = Scan | Tensor | np.ndarray | str | os.PathLike[str]


def read_scan(
    path: str | os.PathLike[str], *, labels: bool = False, form: Form | None = None
) -> Scan:
    """Read a NIfTI or MGH file, a picture, or a .npy array.

    A scan's `values` and `affine` are nibabel's, in millimeters whatever the header's unit.
    A picture's are (H, W) or (H, W, 3), upright, and its world is in pixels.

    Args:
        path: the file.
        labels: the values name regions, so they are never blended, and a picture with a palette
            gives its indices.
        form: which to believe, if a NIfTI header's qform and sform differ.

    Raises:
        stn.InputError: for a damaged file, a series of volumes, a scan too large for memory, or
            a header that places the scan in two ways when `form` is not given.
    """
    if form not in (None, "sform", "qform"):
        raise InputError(f"form must be 'sform' or 'qform', got {form!r}")
    path = Path(path).expanduser()
    if path.suffix.lower() == ".npy":
        scan = Scan(_files.read_array(path))
    else:
        scan = Scan._of(*_files.read(path, labels, form))
    return as_scan("path", scan, labels)


def as_scan(name: str, source: ScanLike, labels: bool = False) -> Scan:
    if isinstance(source, (str, os.PathLike)):
        return read_scan(source, labels=labels)
    if isinstance(source, (Tensor, np.ndarray)):
        source = Scan(source)
    if not isinstance(source, Scan):
        raise TypeError(f"{name} must be a path, a Scan or a tensor, got {type(source).__name__}")
    if tuple(source.values.shape[: source.ndim]) != source.size:
        raise InputError(f"the values of {name} no longer have the size of its grid, {source.size}")
    storage = dataclasses.replace(source._storage, labels=labels or source._storage.labels)
    return Scan._of(source.values, source._grid, storage)


def in_world_of(grid: Grid, scan: Scan, name: str, owner: str) -> Scan:
    """`scan`, if it shares the world of `grid`. One with no place of its own takes that grid."""
    own, values = scan._grid, scan.values
    if own.world == "pixels" and own.size == grid.size:
        return Scan._of(values, grid, scan._storage)
    if own.world == grid.world == "pixels":
        raise InputError(f"{name} is {own}, but {owner} is {grid}, and pixels have no other scale")
    if grid.world == "pixels":  # as `save` has placed it, if it is a result of ours
        own = dataclasses.replace(own, affine=own.world_to_itk @ own.affine, world="pixels")
        if own.size == grid.size and own.affine.allclose(grid.affine):
            return Scan._of(values, grid, scan._storage)
    check_same_world(grid, scan._grid, owner, name)
    return scan


def check_same_world(first: Grid, second: Grid, first_name: str, second_name: str) -> None:
    if first.world != second.world:
        raise InputError(
            f"{first_name} ({first}) is {DESCRIPTIONS[first.world]}, but {second_name} ({second}) "
            f"is {DESCRIPTIONS[second.world]}; give both a place, in the header or with "
            "Scan(values, affine)"
        )
    if first.ndim != second.ndim:
        raise InputError(
            f"{first_name} has {first.ndim} axes ({first}), but {second_name} has "
            f"{second.ndim} ({second})"
        )


def channels_first(scan: Scan) -> Tensor:
    """The values as the operators take them: (1, C, *size)."""
    values = scan.values
    return (values[None] if values.dim() == scan.ndim else values.movedim(-1, 0))[None]
