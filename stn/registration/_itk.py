"""Reading and writing ITK's transform files, which ANTs, SimpleITK and 3D Slicer all use.

These files map a point in the fixed image to a point in the moving image. They use ITK's
coordinates: millimeters along axes that point left, posterior and superior (LPS). All matrices and
displacements in this module use ITK's coordinates too. `to_itk` returns the matrix that converts a
scan's world coordinates to ITK's.
"""

from __future__ import annotations

import dataclasses
import re
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn.registration import _simple_itk
from stn.registration._files import NIFTI, decode_file, grid_of, write_nifti
from stn.registration._grid import VoxelGrid, checked_matrix, identity
from stn.registration._storage import Storage, itk_spacing_of

_VECTOR_INTENT = 1007
_RAS_VECTOR_INTENT = 1006  # ITK negates x and y when it reads vectors with this NIfTI intent.
# The header of a MATLAB 4 variable holds its type, its numbers of rows and columns, whether it is
# complex, and the length of its name.
_MATLAB_HEADER = struct.Struct("<5i")
_MAX_LINEAR_FILE_BYTES = 2**20
# SPM and NiftyReg write NIfTI files with the same intent code as ITK's displacement fields, but
# the values have a different meaning. This dict maps the intent name of such a file to the tool
# that wrote it.
_FOREIGN_INTENT_NAMES = {"Mapping": "SPM", "Inverse": "SPM", "NREG_TRANS": "NiftyReg"}

# A transform is described by its ITK class name, its parameters and its fixed parameters.
Parameters = tuple[str, np.ndarray, np.ndarray]


class _UnknownTransformError(Exception):
    """A file holds a type of transform that only SimpleITK can evaluate."""


def to_itk(grid: VoxelGrid) -> Tensor:
    """Return the matrix from a scan's world coordinates to ITK's coordinates for the same scan."""
    if grid.world != "pixels":
        return grid.world_to_itk
    spacing = grid.affine.new_tensor([*itk_spacing_of(grid), 1.0])
    return torch.diag(spacing) @ VoxelGrid.of_pixels(grid.size).affine @ grid.affine.inverse()


def read_transform(path: Path) -> list[_simple_itk.Part]:
    """Read a transform file, and return its transforms in the order in which they are applied."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.name.lower().endswith(NIFTI):
        return [_simple_itk.Field(*read_field(path))]
    # Try our own reader of linear transforms first, because SimpleITK may not be installed.
    is_hdf5 = path.suffix.lower() in (".h5", ".hdf5")
    if not is_hdf5 and path.stat().st_size <= _MAX_LINEAR_FILE_BYTES:
        with suppress(_UnknownTransformError):
            return [_read_matrix(path)]
    return _simple_itk.read_transform(path)


def write_field(path: Path, shifts: Tensor, grid: VoxelGrid) -> None:
    """Write a displacement field as a NIfTI file that ITK can read.

    `shifts` (*size, ndim) must already be in ITK's LPS coordinates. `grid` must be in the scan's
    own world coordinates, not in ITK's.
    """
    array = shifts.numpy().reshape(*grid.size, *[1] * (4 - grid.ndim), grid.ndim)
    grid = in_itk_world(grid) if grid.world == "pixels" else grid
    write_nifti(path, array, grid, Storage("float32"), _VECTOR_INTENT)


def read_field(path: Path) -> tuple[Tensor, VoxelGrid]:
    """Read a displacement field, and return its displacements (*size, ndim) and its grid.

    The displacements are in ITK's LPS coordinates. The grid is in RAS, as for any NIfTI file.
    """
    file = decode_file(path, vectors=True)
    if tool := _FOREIGN_INTENT_NAMES.get(file.intent_name):
        raise InputError(
            f"{path} is a transform of {tool} (its intent name is {file.intent_name!r}), and not a "
            f"displacement field in ITK's convention; apply it with {tool}, or convert it first"
        )
    *size, ndim = file.values.shape
    if file.intent not in (_VECTOR_INTENT, _RAS_VECTOR_INTENT) or (ndim == 2 and size[2] > 1):
        raise InputError(
            f"{path} is not a displacement field in ITK's convention: expected NIfTI intent 1007 "
            f"or 1006 and one vector component per axis, got intent {file.intent} and shape "
            f"{file.values.shape}"
        )
    values = file.values.astype(np.float32, copy=False)
    shifts = torch.from_numpy(values).reshape(*size[:ndim], ndim) * file.slope + file.offset
    if not shifts.isfinite().all():
        raise InputError(f"{path}: the displacement field contains NaN or infinity")
    if file.intent == _RAS_VECTOR_INTENT:
        shifts[..., :2] *= -1
    return shifts, grid_of(path, file, tuple(size[:ndim]))


def in_itk_world(grid: VoxelGrid) -> VoxelGrid:
    return dataclasses.replace(grid, affine=to_itk(grid) @ grid.affine)


def write_matrix(path: Path, matrix: Tensor) -> None:
    """Write a matrix in the format of ANTs' `0GenericAffine.mat`, with rotation center 0."""
    ndim = len(matrix) - 1
    numbers = torch.cat([matrix[:-1, :-1].flatten(), matrix[:-1, -1]]).tolist()
    variables = {f"AffineTransform_double_{ndim}_{ndim}": numbers, "fixed": [0.0] * ndim}
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        for name, values in variables.items():
            file.write(
                _MATLAB_HEADER.pack(0, len(values), 1, 0, len(name) + 1) + name.encode() + b"\0"
            )
            file.write(struct.pack(f"<{len(values)}d", *values))


def _read_matrix(path: Path) -> Tensor:
    """Read the linear transforms in a .mat, .tfm or .txt file, and return them as one matrix."""
    try:
        content = path.read_bytes()
        is_text = content.startswith(b"#Insight Transform File")
        parts = _parse_text(content.decode()) if is_text else _parse_matlab(content)
        # Multiply the matrices in the order of the file, because ITK applies the last transform of
        # a composite transform first.
        matrices = [_matrix(*part) for part in parts if not part[0].startswith("Composite")]
        product = np.linalg.multi_dot([*matrices, np.eye(len(matrices[0]))])
    except (ValueError, IndexError, KeyError, struct.error) as error:
        raise InputError(
            f"{path} can't be read as a linear ITK transform ({first_line(error)})"
        ) from error
    return checked_matrix(f"{path}: its matrix", product)


def _parse_matlab(content: bytes) -> list[Parameters]:
    variables, offset = [], 0
    while offset < len(content):
        kind, rows, columns, _, length = _MATLAB_HEADER.unpack_from(content, offset)
        if kind not in (0, 10) or min(rows, columns, length) < 0:
            raise ValueError(
                "expected ITK's text format or MATLAB 4; convert FSL matrices to ITK's format first"
            )
        offset += _MATLAB_HEADER.size + length
        values = np.frombuffer(content, "<f4" if kind else "<f8", rows * columns, offset)
        variables.append(
            (content[offset - length : offset - 1].decode(), values.astype(np.float64))
        )
        offset += values.nbytes
    pairs = zip(variables[::2], variables[1::2], strict=True)
    return [(name, free, fixed) for (name, free), (_, fixed) in pairs]


def _parse_text(text: str) -> list[Parameters]:
    parts = []
    for block in re.split(r"(?m)^Transform:", text)[1:]:
        lines = dict(re.findall(r"(?m)^(\w+):(.*)", block))
        free, fixed = (lines.get(key, "").split() for key in ("Parameters", "FixedParameters"))
        parts.append((block.split()[0], np.array(free, np.float64), np.array(fixed, np.float64)))
    return parts


def _matrix(name: str, free: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Return the matrix of an ITK transform: `x -> linear @ (x - center) + center + shift`."""
    kind, ndim = name.partition("_")[0].removesuffix("Transform"), int(name[-1])
    if kind in ("Affine", "MatrixOffsetTransformBase"):
        linear, shift = free[: ndim**2].reshape(ndim, ndim), free[ndim**2 :]
    elif kind == "Translation":
        linear, shift, fixed = np.eye(ndim), free, np.zeros(ndim)
    elif kind in ("Euler2D", "Rigid2D", "Similarity2D"):
        scale = free[0] if kind == "Similarity2D" else 1
        linear, shift = scale * _rotation_about(2, free[-3])[:2, :2], free[-2:]
    elif kind == "Euler3D":
        x, y, z = (_rotation_about(axis, free[axis]) for axis in range(3))
        linear, shift = z @ y @ x if fixed[3:].any() else z @ x @ y, free[3:]
    elif kind in ("VersorRigid3D", "Similarity3D"):
        cross, cosine = np.cross(np.eye(3), free[:3]), max(1 - free[:3] @ free[:3], 0) ** 0.5
        scale = free[6] if kind == "Similarity3D" else 1
        linear, shift = scale * (np.eye(3) + 2 * cosine * cross + 2 * cross @ cross), free[3:6]
    else:
        raise _UnknownTransformError(name)
    center, matrix = fixed[:ndim].reshape(ndim), identity(ndim).numpy()
    matrix[:-1] = np.column_stack([linear, shift.reshape(ndim) + center - linear @ center])
    return matrix


def _rotation_about(axis: int, angle: float) -> np.ndarray:
    cross = np.cross(np.eye(3), np.eye(3)[axis])
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
