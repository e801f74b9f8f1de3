"""ITK's transform files, which ANTs, SimpleITK and 3D Slicer share.

They take a point from the fixed world to the moving one, in LPS millimeters. Everything here is
in that world; `Grid.world_to_itk` leads there and back.
"""

from __future__ import annotations

import dataclasses
import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.files import replacing
from stn.registration._files import Storage, decoded, grid_of, write_nifti
from stn.registration._grid import Grid, checked_matrix, identity

_VECTOR_INTENT = 1007
_RAS_VECTOR_INTENT = 1006  # ITK negates x and y of these as it reads them
# Of a MATLAB 4 variable: its type, rows, columns, whether it is complex, and its name's length.
_VARIABLE = struct.Struct("<5i")
_LONGEST_FILE = 2**20

Parameters = tuple[str, np.ndarray, np.ndarray]  # a transform's class, free and fixed numbers


def write_field(path: Path, shifts: Tensor, grid: Grid) -> None:
    """`shifts` (*size, ndim) are in ITK's world, and `grid` is in its own."""
    array = shifts.numpy().reshape(*grid.size, *[1] * (4 - grid.ndim), grid.ndim)
    write_nifti(path, array, grid, Storage("float32"), _VECTOR_INTENT)


def read_field(path: Path) -> tuple[Tensor, Grid]:
    """Shifts (*size, ndim) in ITK's world, and their grid as any NIfTI file's."""
    file = decoded(path, vectors=True)
    *size, ndim = file.values.shape
    if file.intent not in (_VECTOR_INTENT, _RAS_VECTOR_INTENT) or (ndim == 2 and size[2] > 1):
        raise InputError(f"{path} is not a displacement field in ITK's convention")
    values = file.values.astype(np.float32, copy=False)
    shifts = torch.from_numpy(values).reshape(*size[:ndim], ndim) * file.slope + file.offset
    if not shifts.isfinite().all():
        raise InputError(f"{path}: the field holds NaN or infinity")
    if file.intent == _RAS_VECTOR_INTENT:
        shifts[..., :2] *= -1
    return shifts, grid_of(path, file, tuple(size[:ndim]))


def in_itk_world(grid: Grid) -> Grid:
    return dataclasses.replace(grid, affine=grid.world_to_itk @ grid.affine)


def write_matrix(path: Path, matrix: Tensor) -> None:
    """As ANTs writes `0GenericAffine.mat`, with the center at the origin."""
    ndim = len(matrix) - 1
    numbers = torch.cat([matrix[:-1, :-1].flatten(), matrix[:-1, -1]]).tolist()
    variables = {f"AffineTransform_double_{ndim}_{ndim}": numbers, "fixed": [0.0] * ndim}
    with replacing(path) as scratch, scratch.open("wb") as file:
        for name, values in variables.items():
            file.write(_VARIABLE.pack(0, len(values), 1, 0, len(name) + 1) + name.encode() + b"\0")
            file.write(struct.pack(f"<{len(values)}d", *values))


def read_matrix(path: Path) -> Tensor:
    """The matrix of a .mat, .tfm or .txt file that holds linear transforms."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        if path.suffix.lower() in (".h5", ".hdf5") or path.stat().st_size > _LONGEST_FILE:
            raise ValueError("save its parts as .mat and .nii.gz files")
        content = path.read_bytes()
        is_text = content.startswith(b"#Insight Transform File")
        parts = _text_parts(content.decode()) if is_text else _matlab_parts(content)
        # A composite lists its transforms as a product does: a point meets the last one first.
        matrices = [_matrix(*part) for part in parts if not part[0].startswith("Composite")]
        product = np.linalg.multi_dot([*matrices, np.eye(len(matrices[0]))])
    except (ValueError, IndexError, KeyError, struct.error) as error:
        raise InputError(
            f"{path} is not a linear ITK transform that can be read ({first_line(error)})"
        ) from error
    return checked_matrix(f"{path}: its matrix", product)


def _matlab_parts(content: bytes) -> list[Parameters]:
    variables, at = [], 0
    while at < len(content):
        kind, rows, columns, _, length = _VARIABLE.unpack_from(content, at)
        if kind not in (0, 10) or min(rows, columns, length) < 0:
            raise ValueError("expected ITK's text, or MATLAB 4; FSL's matrices need converting")
        at += _VARIABLE.size + length
        values = np.frombuffer(content, "<f4" if kind else "<f8", rows * columns, at)
        variables.append((content[at - length : at - 1].decode(), values.astype(np.float64)))
        at += values.nbytes
    pairs = zip(variables[::2], variables[1::2], strict=True)
    return [(name, free, fixed) for (name, free), (_, fixed) in pairs]


def _text_parts(text: str) -> list[Parameters]:
    parts = []
    for block in re.split(r"(?m)^Transform:", text)[1:]:
        lines = dict(re.findall(r"(?m)^(\w+):(.*)", block))
        free, fixed = (lines.get(key, "").split() for key in ("Parameters", "FixedParameters"))
        parts.append((block.split()[0], np.array(free, np.float64), np.array(fixed, np.float64)))
    return parts


def _matrix(name: str, free: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """y = linear @ (x - center) + center + shift."""
    kind, ndim = name.partition("_")[0].removesuffix("Transform"), int(name[-1])
    if kind in ("Affine", "MatrixOffsetTransformBase"):
        linear, shift = free[: ndim**2].reshape(ndim, ndim), free[ndim**2 :]
    elif kind == "Translation":
        linear, shift, fixed = np.eye(ndim), free, np.zeros(ndim)
    elif kind in ("Euler2D", "Rigid2D", "Similarity2D"):
        scale = free[0] if kind == "Similarity2D" else 1
        linear, shift = scale * _turn(2, free[-3])[:2, :2], free[-2:]
    elif kind == "Euler3D":
        x, y, z = (_turn(axis, free[axis]) for axis in range(3))
        linear, shift = z @ y @ x if fixed[3:].any() else z @ x @ y, free[3:]
    elif kind in ("VersorRigid3D", "Similarity3D"):
        cross, cosine = np.cross(np.eye(3), free[:3]), max(1 - free[:3] @ free[:3], 0) ** 0.5
        scale = free[6] if kind == "Similarity3D" else 1
        linear, shift = scale * (np.eye(3) + 2 * cosine * cross + 2 * cross @ cross), free[3:6]
    else:
        raise ValueError(f"it holds a {name}")
    center, matrix = fixed[:ndim].reshape(ndim), identity(ndim).numpy()
    matrix[:-1] = np.column_stack([linear, shift.reshape(ndim) + center - linear @ center])
    return matrix


def _turn(axis: int, angle: float) -> np.ndarray:
    cross = np.cross(np.eye(3), np.eye(3)[axis])
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
