"""Opening an alignment: our folder, or the files of ITK and ANTs."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn.registration import _alignment, _itk
from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._files import NIFTI
from stn.registration._grid import Grid, checked_matrix, identity
from stn.registration._scan import ScanLike, as_scan, check_same_world
from stn.registration._steps import Step, field_steps, in_plane, inverted, linear_part, mixed

File: TypeAlias = str | os.PathLike[str]


def load_alignment(
    source: File | Sequence[File], *, fixed: ScanLike | None = None, moving: ScanLike | None = None
) -> Alignment:
    """Open what `Alignment.save` or `stn register` wrote, or the transforms of ITK and ANTs.

    Args:
        source: our folder, or ITK's files in the order that `antsApplyTransforms` takes, as in
            `["1Warp.nii.gz", "0GenericAffine.mat"]`. `"[file,1]"` stands for a file's inverse.
            A matrix listed before an `InverseWarp` is inverted, unless written `"[file,0]"`.
        fixed: the scan whose grid results get. By default our folder's, or the first field's.
        moving: the scan whose grid `inverse().apply` gives, which ITK's files don't hold.

    Raises:
        stn.InputError: if a file is missing, damaged, or of a kind that can't be read.
    """
    files = [source] if isinstance(source, (str, os.PathLike)) else list(source)
    if not files:
        raise InputError("an alignment needs a folder, or at least one file")
    grids = [
        None if scan is None else as_scan(name, scan)._grid
        for name, scan in (("fixed", fixed), ("moving", moving))
    ]
    folder = folder_of(files)
    return _from_folder(folder, *grids) if folder else _from_itk(files, *grids)


def folder_of(files: Sequence[File]) -> Path | None:
    """Our folder, if that is what `files` name."""
    path = Path(files[0]).expanduser()
    folder = path.parent if path.name == _alignment.DESCRIPTION else path
    return folder if len(files) == 1 and folder.is_dir() else None


def files_of(files: Sequence[File]) -> list[Path]:
    """The paths that `load_alignment` reads for these arguments."""
    if folder := folder_of(files):
        return [folder / name for name in _alignment.FILES]
    return [Path(re.sub(r"^\[(.*),\s*[01]\s*\]$", r"\1", str(file))) for file in files]


def _from_folder(folder: Path, fixed: Grid | None, moving: Grid | None) -> Alignment:
    path = folder / _alignment.DESCRIPTION
    if not path.is_file():
        raise InputError(f"{folder} holds no {path.name}; for ANTs' results, list their files")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _alignment.FORMAT:
            raise ValueError(f"its format is {stored['format']}, from a newer version")
        own_fixed = Grid.from_dict(stored["fixed"])
        own_moving = stored["moving"] and Grid.from_dict(stored["moving"])
        matrix = checked_matrix("matrix", stored["matrix"], own_fixed.ndim)
        report = stored["report"] and Report(**stored["report"])
        is_linear = stored["forward"] == _alignment.MATRIX
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    for name, grid in (("fixed", fixed), ("moving", moving)):
        if grid:
            check_same_world(own_fixed, grid, "the alignment's scan", name)
    steps = [matrix] if is_linear else _split(folder / _alignment.FIELD, own_fixed, matrix)
    if report and report.failure:
        message = f"the registration in {folder} has probably failed: {report.failure}"
        warnings.warn(message, RegistrationWarning, stacklevel=3)
    return Alignment(steps, fixed or own_fixed, moving or own_moving, report)


def _split(path: Path, fixed: Grid, matrix: Tensor) -> list[Step]:
    """The whole field as a field and then `matrix`, which goes on beyond the grid and inverts."""
    whole, stored = _itk.read_field(path)
    if stored.size not in (fixed.size, (*fixed.size[:-1], 2)):
        raise InputError(f"{path} is {stored}, but the alignment's fixed scan is {fixed}")
    grid, undo = Grid(stored.size, fixed.affine), matrix.inverse()
    # x + whole(x) = matrix @ (x + rest(x))
    rest = mixed((undo @ fixed.world_to_itk)[:-1, :-1], whole)
    by_index = ((undo - identity(grid.ndim)) @ grid.affine)[:-1]
    for axis, side in enumerate(grid.size):
        along = torch.outer(by_index[:, axis], torch.arange(side)) + by_index[:, -1:] / grid.ndim
        rest.movedim((0, 1 + axis), (-2, -1)).add_(along.float())
    return [*field_steps(rest.movedim(0, -1), grid), matrix]


def _from_itk(files: Sequence[File], fixed: Grid | None, moving: Grid | None) -> Alignment:
    steps: list[Step] = []
    field_grids = []
    for at, file in enumerate(files):
        marked = re.fullmatch(r"\[\s*(.*?)\s*,\s*([01])\s*\]", str(file))
        path = Path(marked[1] if marked else file).expanduser()
        if path.name.lower().endswith(NIFTI):
            shifts, grid = _itk.read_field(path)
            own = field_steps(shifts, _itk.in_itk_world(grid), bounded=True)
            field_grids += [grid] if at == 0 else []
            invert = False
        else:
            own = [_itk.read_matrix(path)]
            invert = any("InverseWarp" in Path(later).name for later in files[at + 1 : at + 2])
        if steps and linear_part(own).shape != linear_part(steps).shape:
            raise InputError(f"{path} and the files before it are not all 2D, or all 3D")
        steps += inverted(own) if (marked[2] == "1" if marked else invert) else own
    ndim = len(linear_part(steps)) - 1
    if fixed is None and field_grids and (moving is None or moving.world != "pixels"):
        fixed = field_grids[0]
    if fixed and moving and fixed.thin_axis == moving.thin_axis == 2 and ndim == 2:
        return Alignment(in_plane(steps, _flat_frame(fixed), _flat_frame(moving)), fixed, moving)
    for name, given in (("fixed", fixed), ("moving", moving)):
        if given and given.ndim != ndim:
            hint = "; give both slices, with fixed= and moving=" if given.thin_axis == 2 else ""
            raise InputError(f"the transforms are {ndim}D, but {name} is {given}{hint}")
    known = fixed or moving or Grid((1,) * ndim, identity(ndim))
    return Alignment([known.world_to_itk, *steps, (moving or known).world_to_itk], fixed, moving)


def _flat_frame(grid: Grid) -> Tensor:
    """From the world of `antsRegistration -d 2`, which drops a slice's directions, to its own."""
    flat = torch.diag(torch.cat([grid.spacing, torch.ones(1)]))
    flat[:2, -1] = _itk.in_itk_world(grid).affine[:2, -1]
    return grid.affine @ flat.inverse()
