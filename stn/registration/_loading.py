"""Loading an alignment from a folder that this package saved, or from ITK and ANTs files."""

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
from stn.registration._grid import VoxelGrid, checked_matrix, identity, is_affine
from stn.registration._scan import ScanLike, as_scan, check_same_world
from stn.registration._steps import (
    TransformStep,
    field_steps,
    inverted,
    linear_part,
    steps_in_3d,
    transform_vectors,
)
from stn.registration._storage import grid_from_dict

File: TypeAlias = str | os.PathLike[str]


def load_alignment(
    source: File | Sequence[File], *, fixed: ScanLike | None = None, moving: ScanLike | None = None
) -> Alignment:
    r"""Load an alignment saved by `Alignment.save` or `stn register`, or by ITK or ANTs.

    Args:
        source: The folder of a saved alignment, or ITK transform files in the order that
            `antsApplyTransforms` takes, such as `["1Warp.nii.gz", "0GenericAffine.mat"]`.
            HDF5 files (`.h5`) and B-splines need `stn-toolkit[itk]`. To invert the transform in a
            file, write `"[file,1]"`. A matrix file is inverted automatically if the next file has
            `InverseWarp` in its name. To prevent this, write the matrix file as `"[file,0]"`.
        fixed: The fixed scan. `Alignment.apply` resamples images onto its voxel grid. For a
            folder, the default is the saved grid. For ITK files, the default is the grid of the
            first file, if that file is a displacement field.
        moving: The moving scan. The inverse of the alignment resamples images onto its voxel grid.
            For a folder, the default is the saved grid. For ITK files, there is no default.

    Returns:
        The alignment. If the saved report says that the registration probably failed, loading
        issues a `RegistrationWarning`.

    Raises:
        stn.InputError: If a file is missing, damaged, or of an unsupported kind.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> from stn.registration import load_alignment
        >>> lines = [
        ...     "#Insight Transform File V1.0",
        ...     "Transform: TranslationTransform_double_3_3",
        ...     "Parameters: 0 0 5",
        ... ]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "shift.tfm")
        ...     _ = path.write_text("\n".join(lines))
        ...     alignment = load_alignment(path)
        >>> alignment.to_moving([[1.0, 2.0, 3.0]]).tolist()
        [[1.0, 2.0, 8.0]]
    """
    files = [source] if isinstance(source, (str, os.PathLike)) else list(source)
    if not files:
        raise InputError("source is empty; pass an alignment folder or at least one transform file")
    grids = [
        None if scan is None else as_scan(name, scan)._grid
        for name, scan in (("fixed", fixed), ("moving", moving))
    ]
    folder = folder_of(files)
    return _from_folder(folder, *grids) if folder else _from_itk(files, *grids)


def folder_of(files: Sequence[File]) -> Path | None:
    """Return the folder of a saved alignment, or None if `files` does not name one.

    `files` names such a folder if it has exactly one entry, and that entry is either an existing
    folder or the path of an `alignment.json` file in an existing folder.
    """
    path = Path(files[0]).expanduser()
    folder = path.parent if path.name == _alignment.DESCRIPTION_FILE else path
    return folder if len(files) == 1 and folder.is_dir() else None


def files_of(files: Sequence[File]) -> list[Path]:
    """Return the paths that `load_alignment(files)` reads."""
    if folder := folder_of(files):
        return [folder / name for name in (*_alignment.FILES, _alignment.SET_FILE)]
    return [Path(re.sub(r"^\[(.*),\s*[01]\s*\]$", r"\1", str(file))) for file in files]


def _from_folder(folder: Path, fixed: VoxelGrid | None, moving: VoxelGrid | None) -> Alignment:
    path = folder / _alignment.DESCRIPTION_FILE
    if not path.is_file() and (folder / _alignment.SET_FILE).is_file():
        raise InputError(
            f"{folder} holds the alignments of a whole set; in Python, get one of them with "
            "load_alignments(folder)[frame]"
        )
    if not path.is_file():
        raise InputError(
            f"{folder} holds no {path.name}; to load results of ANTs, list the transform files "
            "instead of their folder"
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] not in range(1, _alignment.FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format {stored['format']}, which needs a newer version of stn-toolkit"
            )
        saved_fixed = grid_from_dict(stored["fixed"])
        saved_moving = stored["moving"] and grid_from_dict(stored["moving"])
        matrix = checked_matrix("matrix", stored["matrix"], saved_fixed.ndim, projective=True)
        report = stored["report"] and Report(**stored["report"])
        is_linear = stored["forward"] == _alignment.MATRIX_FILE or not is_affine(matrix)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    for name, grid in (("fixed", fixed), ("moving", moving)):
        if grid:
            check_same_world(saved_fixed, grid, "the alignment's scan", name)
    steps: list[TransformStep] = [matrix]
    if not is_linear:
        field = folder / _alignment.FIELD_FILE
        steps = _split_field(field, saved_fixed, saved_moving or saved_fixed, matrix)
    if report and report.failure:
        message = f"the registration in {folder} has probably failed: {report.failure}"
        warnings.warn(message, RegistrationWarning, stacklevel=3)
    return Alignment(steps, fixed or saved_fixed, moving or saved_moving, report)


def _split_field(
    path: Path, fixed: VoxelGrid, moving: VoxelGrid, matrix: Tensor
) -> list[TransformStep]:
    """Read a displacement field, and express it as a residual field followed by `matrix`.

    The field in the file describes the whole transform, whose affine part is `matrix`. Keeping the
    matrix as a separate step is better because, unlike a field, a matrix is valid outside the grid
    and has an exact inverse.
    """
    total, stored = _itk.read_field(path)
    if stored.size not in (fixed.size, (*fixed.size[:-1], 2)):
        raise InputError(f"{path} has size {stored}, but the alignment's fixed scan is {fixed}")
    grid, inverse = VoxelGrid(stored.size, fixed.affine), (_itk.to_itk(moving) @ matrix).inverse()
    # Solve to_itk(x) + total(x) = to_itk(matrix @ (x + residual(x))) for the residual displacement.
    residual = transform_vectors(inverse[:-1, :-1], total)
    by_index = ((inverse @ _itk.to_itk(fixed) - identity(grid.ndim)) @ grid.affine)[:-1]
    for axis, side in enumerate(grid.size):
        along = torch.outer(by_index[:, axis], torch.arange(side)) + by_index[:, -1:] / grid.ndim
        residual.movedim((0, 1 + axis), (-2, -1)).add_(along.float())
    return [*field_steps(residual.movedim(0, -1), grid), matrix]


def _from_itk(
    files: Sequence[File], fixed: VoxelGrid | None, moving: VoxelGrid | None
) -> Alignment:
    steps: list[TransformStep] = []
    field_grids = []
    for index, file in enumerate(files):
        marked = re.fullmatch(r"\[\s*(.*?)\s*,\s*([01])\s*\]", str(file))
        path = Path(marked[1] if marked else file).expanduser()
        file_steps: list[TransformStep] = []
        for part in _itk.read_transform(path):
            if isinstance(part, Tensor):
                file_steps.append(part)
                continue
            field_grids += [part.grid] if part.is_scan_grid and not (steps or file_steps) else []
            file_steps += field_steps(part.shifts, _itk.in_itk_world(part.grid), bounded=True)
        invert = all(isinstance(step, Tensor) for step in file_steps) and any(
            "InverseWarp" in Path(later).name for later in files[index + 1 : index + 2]
        )
        if steps and linear_part(file_steps).shape != linear_part(steps).shape:
            raise InputError(f"{path} and the files before it are not all 2D or all 3D")
        steps += inverted(file_steps) if (marked[2] == "1" if marked else invert) else file_steps
    ndim = len(linear_part(steps)) - 1
    if fixed is None and field_grids and (moving is None or moving.world != "pixels"):
        fixed = field_grids[0]
    if fixed and moving and fixed.slice_axis == moving.slice_axis == 2 and ndim == 2:
        return Alignment(
            steps_in_3d(steps, _ants_2d_to_world(fixed), _ants_2d_to_world(moving)), fixed, moving
        )
    for name, given in (("fixed", fixed), ("moving", moving)):
        if given and given.ndim != ndim:
            hint = "; give both slices, with fixed= and moving=" if given.slice_axis == 2 else ""
            raise InputError(f"the transforms are {ndim}D, but {name} is {given}{hint}")
    known = fixed or moving or VoxelGrid((1,) * ndim, identity(ndim))
    steps = [_itk.to_itk(known), *steps, _itk.to_itk(moving or known).inverse()]
    return Alignment(steps, fixed, moving)


def _ants_2d_to_world(grid: VoxelGrid) -> Tensor:
    """Return the matrix from the coordinates of `antsRegistration -d 2` to a slice's 3D world.

    In 2D, ANTs keeps the origin and the spacing of a slice but ignores its orientation.
    """
    flat = torch.diag(torch.cat([grid.spacing, torch.ones(1)]))
    flat[:2, -1] = _itk.in_itk_world(grid).affine[:2, -1]
    return grid.affine @ flat.inverse()
