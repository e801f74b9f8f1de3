"""NIfTI and MGH files, through nibabel: their values, and where they lie in the world."""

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
MILLIMETERS = {"meter": 1000.0, "micron": 0.001}  # in a header's unit; any other is millimeters
_DEFLATE = 1032  # gzip packs no tighter than this


class ScanFile(NamedTuple):
    """`values` (X, Y[, Z][, components]) are as stored, and mean `values * slope + offset`."""

    values: np.ndarray
    slope: float
    offset: float
    affine: np.ndarray  # (4, 4), from an index to RAS millimeters
    code: int  # NIfTI's for the kind of world; 0 if the header gives no orientation
    unit: str
    intent: int


def decode(path: str, target: Preprocessing) -> Arrays:
    """For a network: upright, so that the order in which voxels are stored makes no difference."""
    file = decode_scan(Path(path), target.form)
    values = upright(file.values[None, None], upright_axes(file.affine, file.values.shape))
    if (file.slope, file.offset) != (1, 0):
        values = values * np.float32(file.slope) + np.float32(file.offset)
    decoded = Arrays(np.nan_to_num(values, nan=0, posinf=0, neginf=0))
    if (missing := ~np.isfinite(values)).any():
        decoded.missing = missing
    return decoded


def upright_axes(affine: np.ndarray, size: Sequence[int]) -> list[tuple[int, bool]]:
    """A scan's axes from top to bottom, front to back and left to right, less a slice's thin one.

    Each comes with whether it runs the other way.
    """
    thin = list(size).index(1) if len(size) == 3 and 1 in size else None
    kept = [axis for axis in range(len(size)) if axis != thin]
    # For each of the scan's axes: the nearest axis of the world, and whether they run alike.
    along, signs = import_nibabel().io_orientation(affine[:, [*kept, -1]]).T
    if np.isnan(along).any():
        raise InputError("its header gives two of its axes the same direction, or one no length")
    return [(int(axis), bool(signs[axis] > 0) == bool(along[axis])) for axis in np.argsort(-along)]


def upright(batch: np.ndarray, axes: Sequence[tuple[int, bool]]) -> np.ndarray:
    """(N, C, *size) in the order of `upright_axes`."""
    if batch.ndim - 2 > len(axes):
        batch = batch.squeeze(batch.shape.index(1, 2))
    turned = batch.transpose(0, 1, *(2 + axis for axis, _ in axes))
    return np.flip(turned, tuple(2 + place for place, (_, flipped) in enumerate(axes) if flipped))


def import_nibabel() -> Any:
    try:
        import nibabel
    except ImportError as error:
        raise InputError("scans need the scans extra: pip install nibabel") from error
    return nibabel


def decode_scan(path: Path, form: str | None = None, vectors: bool = False) -> ScanFile:
    """`form` settles a qform and an sform that differ. `vectors` reads a field, (X, Y, Z, C)."""
    nibabel = import_nibabel()
    try:
        quiet = logging_at(logging.CRITICAL, "nibabel.global")
        with quiet, nibabel.openers.ImageOpener(str(path)) as file:
            is_second = nibabel.Nifti2Header.may_contain_header(file.read(540))
            kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
            kind = nibabel.MGHImage if path.suffix.lower().startswith(".mg") else kind
            file.seek(0)
            image = kind.from_stream(file.fobj)
            shape = _checked_shape(image, path, vectors)
            values = np.asarray(image.dataobj.get_unscaled()).reshape(shape, order="F")
            while file.read(2**20):  # only at its end does gzip compare the checksum
                pass
        # A copy, since nibabel maps a plain file, and one that shrinks then kills the process.
        values = values.astype(values.dtype.newbyteorder("="), order="F")
        scaling = float(image.dataobj.slope), float(image.dataobj.inter)
        if not isinstance(image.header, nibabel.Nifti1Header):
            return ScanFile(values, *scaling, image.affine.astype(np.float64), 1, "mm", 0)
        unit = {1: "meter", 3: "micron"}.get(int(image.header["xyzt_units"]) % 8, "mm")
        affine, code = _placement(image.header, form)
        affine[:3] *= MILLIMETERS.get(unit, 1.0)
        return ScanFile(values, *scaling, affine, code, unit, int(image.header["intent_code"]))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # nibabel, gzip and zlib raise many kinds on damaged files
        raise InputError(f"damaged, or not a scan ({first_line(error)})") from error


def _checked_shape(image: Any, path: Path, vectors: bool) -> tuple[int, ...]:
    shape, dtype = tuple(map(int, image.shape)), image.get_data_dtype()
    shown, count = "x".join(map(str, shape)), math.prod(shape)
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"its voxels are {dtype}; expected one real number each")
    if vectors and (len(shape) != 5 or shape[3] != 1 or shape[4] not in (2, 3)):
        raise InputError(
            f"it is {shown}, but a field in ITK's convention is XxYxZx1x3 or XxYx1x1x2"
        )
    if not vectors and math.prod(shape[3:]) > 1:
        raise InputError(f"it is a series of {shown}; save one volume of it, or its mean")
    if len(shape) < 2 or min(shape) < 1:
        raise InputError(f"it is {shown}; expected 2 or 3 axes")
    packing = _DEFLATE if path.name.lower().endswith("z") else 1
    if count * dtype.itemsize > packing * path.stat().st_size:
        raise InputError(f"damaged: the file is too short for the {shown} voxels of its header")
    require_memory(2 * count * dtype.itemsize, f"a scan of {shown}", "crop it or shrink it")
    return (*shape[:3], shape[4]) if vectors else shape[:3]


def _placement(header: Any, form: str | None) -> tuple[np.ndarray, int]:
    forms = {"sform": header.get_sform(coded=True), "qform": header.get_qform(coded=True)}
    given = {name: (affine, int(code)) for name, (affine, code) in forms.items() if code}
    if not given:  # as ITK reads it, so that our transforms mean the same there
        return np.diag([*header["pixdim"][1:4].astype(np.float64) * (-1, -1, 1), 1]), 0
    # All tools prefer an sform of code 1. With another code, ITK takes the qform and nibabel not.
    if len(given) == 2 and form is None and given["sform"][1] != 1:
        sform, qform = given["sform"][0][:3], given["qform"][0][:3]
        sides = (*header.get_data_shape(), 1, 1)[:3]
        corners = np.array(list(itertools.product(*[(0, side - 1) for side in sides], [1]))).T
        gap = np.linalg.norm((sform - qform) @ corners, axis=0).max()
        # A quaternion in float32 is itself out by a thousandth, near half a turn.
        if not gap <= 2e-3 * np.linalg.norm(sform[:, :3] @ sides):
            raise InputError(
                f"its qform and sform place it {gap:.3g} apart, and tools differ on which counts; "
                "read it with form=sform, as nibabel does, or form=qform, as ITK and ANTs do "
                "(in stn train and stn eval, the key is data.form)"
            )
    return given.get(form or "sform") or next(iter(given.values()))
