"""Reading the voxels and the world coordinates of NIfTI and MGH files, with nibabel."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stn._base.errors import InputError, first_line
from stn._base.logs import logging_at
from stn._base.memory import require_memory
from stn.data.preprocessing import Preprocessing
from stn.data.readers.array import Arrays

SUFFIXES = frozenset([".nii", ".nii.gz", ".mgz", ".mgh"])
# The size of a NIfTI length unit in millimeters. Units that are not listed count as 1 mm.
MILLIMETERS = {"meter": 1000.0, "micron": 0.001}
_DEFLATE_RATIO = 1032  # The highest compression ratio that gzip can reach.
# Most scans have a gzip compression ratio below this. If a file's header implies a higher ratio,
# the file is first decompressed to check its real length. Masks and label maps often exceed it.
_USUAL_DEFLATE_RATIO = 20


class ScanFile(NamedTuple):
    """The voxels and header fields of a NIfTI or MGH file.

    `values` has shape (X, Y[, Z][, components]) and is unscaled. The real intensities are
    `values * slope + offset`.
    """

    values: np.ndarray
    slope: float
    offset: float
    affine: np.ndarray  # The 4x4 matrix from a voxel index to RAS coordinates in millimeters.
    code: int  # The NIfTI sform or qform code, or 0 if the header gives no orientation.
    unit: str
    intent: int
    intent_name: str = ""


def decode(path: str, preprocessing: Preprocessing) -> Arrays:
    """Decode a scan as a network input.

    The scan is reoriented to a standard axis order, so that the file's voxel order does not matter.
    """
    file = decode_scan(Path(path), preprocessing.form, exact=False)
    values = upright(file.values[None, None], upright_axes(file.affine, file.values.shape))
    if (file.slope, file.offset) != (1, 0):
        values = values * np.float32(file.slope) + np.float32(file.offset)
    decoded = Arrays(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
    if (missing := ~np.isfinite(values)).any():
        decoded.missing = missing
    return decoded


def upright_axes(affine: np.ndarray, size: Sequence[int]) -> list[tuple[int, bool]]:
    """Return how to reorient a scan, as an (axis, needs_flip) pair for each output axis.

    The first output axis runs from the patient's top to bottom, the second from front to back, and
    the third from left to right. If the scan is a single slice, its axis of length 1 is left out.
    """
    thin = list(size).index(1) if len(size) == 3 and 1 in size else None
    kept = [axis for axis in range(len(size)) if axis != thin]
    # For each axis of the scan, find the nearest world axis and whether both point the same way.
    along, signs = import_nibabel().io_orientation(affine[:, [*kept, -1]]).T
    if np.isnan(along).any():
        raise InputError(
            "the scan's header gives two of its axes the same direction, or gives one a voxel "
            "size of zero; correct the affine matrix in the header"
        )
    return [(int(axis), bool(signs[axis] > 0) == bool(along[axis])) for axis in np.argsort(-along)]


def upright(batch: np.ndarray, axes: Sequence[tuple[int, bool]]) -> np.ndarray:
    """Transpose and flip a batch (N, C, *size) of scans into the standard orientation.

    `axes` comes from `upright_axes`. It has one (source axis, needs_flip) pair per output axis.
    """
    if batch.ndim - 2 > len(axes):
        batch = batch.squeeze(batch.shape.index(1, 2))
    transposed = batch.transpose(0, 1, *(2 + axis for axis, _ in axes))
    return np.flip(
        transposed, tuple(2 + position for position, (_, flipped) in enumerate(axes) if flipped)
    )


def import_nibabel() -> Any:
    """Import the optional nibabel package, or raise an `InputError` if it is not installed."""
    try:
        import nibabel
    except ImportError as error:
        raise InputError("reading scans needs an optional package: pip install nibabel") from error
    return nibabel


def decode_scan(
    path: Path, form: str | None = None, vectors: bool = False, exact: bool = True
) -> ScanFile:
    """Read a NIfTI or MGH file.

    `form` ("sform" or "qform") selects the header matrix to use if the two differ. With `vectors`,
    the file must hold a vector field, whose values get the shape (X, Y, Z, C). Pass `exact=False`
    if only the order and direction of the axes matter, and not the scan's exact position. A header
    whose sform and qform differ is then accepted in more cases.
    """
    nibabel = import_nibabel()
    try:
        quiet = logging_at(logging.CRITICAL, "nibabel.global")
        with quiet, nibabel.openers.ImageOpener(str(path)) as file:
            is_nifti2 = nibabel.Nifti2Header.may_contain_header(file.read(540))
            kind = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
            kind = nibabel.MGHImage if path.suffix.lower().startswith(".mg") else kind
            file.seek(0)
            image = kind.from_stream(file.fobj)
            shape = _checked_shape(image, vectors)
            _check_length(image, path, file)
            values = np.asarray(image.dataobj.get_unscaled()).reshape(shape, order="F")
            # Read to the end of the file, because gzip verifies its checksum only at the end.
            while file.read(2**20):
                pass
        # Copy the values: nibabel memory-maps an uncompressed file, and accessing a mapped file
        # that has been truncated kills the process.
        values = values.astype(values.dtype.newbyteorder("="), order="F")
        scaling = float(image.dataobj.slope), float(image.dataobj.inter)
        if not isinstance(image.header, nibabel.Nifti1Header):
            return ScanFile(values, *scaling, image.affine.astype(np.float64), 1, "mm", 0)
        affine, code, unit = world_of(image.header, form, exact)
        intent_name = image.header["intent_name"].item().partition(b"\0")[0].decode("latin-1")
        intent = int(image.header["intent_code"]), intent_name
        return ScanFile(values, *scaling, affine, code, unit, *intent)
    except (InputError, MemoryError):
        raise
    # nibabel, gzip and zlib raise many exception types for damaged files.
    except Exception as error:
        raise InputError(f"the file is damaged, or not a scan ({first_line(error)})") from error


def world_of(header: Any, form: str | None, exact: bool = True) -> tuple[np.ndarray, int, str]:
    """Return the `affine`, `code` and `unit` fields of `ScanFile` for a NIfTI header."""
    unit = {1: "meter", 3: "micron"}.get(int(header["xyzt_units"]) % 8, "mm")
    affine, code = _placement(header, form, exact)
    affine[:3] *= MILLIMETERS.get(unit, 1.0)
    return affine, code, unit


def _checked_shape(image: Any, vectors: bool) -> tuple[int, ...]:
    shape, dtype = tuple(map(int, image.shape)), image.get_data_dtype()
    shown = "x".join(map(str, shape))
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"the voxels have dtype {dtype}; expected one real number each")
    if vectors and (len(shape) != 5 or shape[3] != 1 or shape[4] not in (2, 3)):
        raise InputError(
            f"the file's shape is {shown}, but a field in ITK's convention has the shape "
            "(X, Y, Z, 1, 3) or (X, Y, 1, 1, 2)"
        )
    if not vectors and math.prod(shape[3:]) > 1:
        raise InputError(
            f"the file holds a series of {shown} voxels, but a single volume is needed; save "
            "one of its volumes, or the mean of all of them, as a new file. To align the volumes "
            "to each other, use `stn align`"
        )
    if len(shape) < 2 or min(shape) < 1:
        raise InputError(f"the scan's shape is {shown}; expected 2 or 3 axes")
    return (*shape[:3], shape[4]) if vectors else shape[:3]


def _check_length(image: Any, path: Path, file: Any) -> None:
    """Check the file's length against its header, before memory is allocated for the voxels."""
    shown = "x".join(map(str, image.shape))
    needed = math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize
    available = file_bytes = path.stat().st_size
    if path.name.lower().endswith("z"):
        available *= _DEFLATE_RATIO
        if _USUAL_DEFLATE_RATIO * file_bytes < needed <= available:
            file.seek(0)
            available = sum(map(len, iter(lambda: file.read(2**20), b"")))
    if image.dataobj.offset + needed > available:
        raise InputError(
            f"the file is damaged or truncated: it is too short for the {shown} voxels that its "
            "header claims"
        )
    require_memory(2 * needed, f"a scan of {shown}", "crop or downsample the scan")


def _itk_accepts_sform(header: Any) -> bool:
    """Return whether the sform matrix has no shear, and has the voxel size given in `pixdim`."""
    axes = header.get_sform()[:3, :3]
    spacing = np.linalg.norm(axes, axis=0)
    is_orthogonal = np.allclose(
        axes.T @ axes, np.diag(spacing**2), 0, 1e-4 * np.outer(spacing, spacing)
    )
    return is_orthogonal and np.allclose(spacing, header["pixdim"][1:4], 1e-3, 0)


def _placement(header: Any, form: str | None, exact: bool) -> tuple[np.ndarray, int]:
    """Return the voxel-to-world matrix of a NIfTI header, and its sform or qform code."""
    forms = {"sform": header.get_sform(coded=True), "qform": header.get_qform(coded=True)}
    given = {name: (affine, int(code)) for name, (affine, code) in forms.items() if code}
    # If the header has neither an sform nor a qform, use ITK's default orientation, so that saved
    # transforms have the same meaning in ITK.
    if not given:
        return np.diag([*header["pixdim"][1:4].astype(np.float64) * (-1, -1, 1), 1]), 0
    # nibabel always uses the sform. ITK uses the sform only if its code is 1 and ITK can represent
    # it, and otherwise uses the qform. If the two tools would choose different matrices, require
    # that the sform and the qform place the scan at the same position.
    tools_agree = header["sform_code"] == 1 and (not exact or _itk_accepts_sform(header))
    # If the sform is singular, skip the error below, which asks the user to choose between the two
    # matrices. A singular sform causes a different error later.
    has_choice = len(given) == 2 and np.linalg.det(np.nan_to_num(given["sform"][0])) != 0
    if has_choice and form is None and not tools_agree:
        sform, qform = given["sform"][0][:3], given["qform"][0][:3]
        sides = (*header.get_data_shape(), 1, 1)[:3]
        corners = np.array(list(itertools.product(*[(0, side - 1) for side in sides], [1]))).T
        gap = np.linalg.norm((sform - qform) @ corners, axis=0).max()
        # Tolerate a gap of 0.2% of the scan's diagonal, because the qform's float32 quaternion has
        # an error of about 0.001 for rotations near 180 degrees.
        if not gap <= 2e-3 * np.linalg.norm(sform[:, :3] @ sides):
            raise InputError(
                f"the header's qform and sform give voxel positions that differ by up to {gap:.3g} "
                "(in the header's units), so you must choose one. Set form=sform to read the scan "
                "as nibabel does. Set form=qform to read it as ITK and ANTs do. In stn train and "
                "stn eval, this key is named data.form"
            )
    return given.get(form or "sform") or next(iter(given.values()))
