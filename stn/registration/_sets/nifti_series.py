"""Reading and writing a 4D NIfTI file, one volume at a time."""

from __future__ import annotations

import gzip
import logging
import math
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn._base.logs import logging_at
from stn._base.memory import require_memory
from stn.data.readers.scan import import_nibabel, world_of
from stn.registration import _files
from stn.registration._grid import VoxelGrid, checked_matrix
from stn.registration._scan import Scan
from stn.registration._sets.frames import Frames, as_stored, same_grid
from stn.registration._storage import Storage, from_array

# The seconds in each time unit of the header's field `xyzt_units`.
_SECONDS = {8: 1.0, 16: 1e-3, 24: 1e-6}


class NiftiSeries(Frames):
    """The volumes of a NIfTI file.

    A compressed file can only be read from its start, and the fit reads the volumes several times.
    Such a file is therefore decompressed once, into a temporary file in the folder `scratch`.
    """

    output_name = "aligned.nii.gz"

    def __init__(
        self, path: Path, axes: str | None, form: str | None, scratch: Path | None
    ) -> None:
        import_nibabel()
        try:
            self._header = header = _read_header(path)
            size, self.count = _size_and_count(header, axes)
            self._dtype, self._start = header.get_data_dtype(), header.get_data_offset()
            self._frame_bytes = math.prod(size) * self._dtype.itemsize
            require_memory(2 * self._frame_bytes, f"a volume of size {size}", "downsample it")
            affine, code, unit = world_of(header, form)
            slope, offset = header.get_slope_inter()
            self._file = _uncompressed(path, scratch)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # nibabel, gzip and zlib raise many exception types.
            if isinstance(error, OSError) and error.errno:
                raise  # The system refused, for example because the disk is full.
            raise InputError(f"the file is damaged, or not a scan ({first_line(error)})") from error
        weakref.finalize(self, self._file.close)
        matrix = checked_matrix("the matrix in its header", affine)
        self._grid = VoxelGrid(size, matrix, "ras" if code else "unoriented", code, unit)
        is_labels = header["intent_code"] == _files.LABEL_INTENT
        self._storage = Storage(self._dtype.name, slope or 1.0, offset or 0.0, bool(is_labels))
        self._complete = (self._file.seek(0, os.SEEK_END) - self._start) // self._frame_bytes
        if 2 * self._complete < self.count:
            raise InputError(
                f"the file is damaged or truncated: it holds {max(self._complete, 0):,} of the "
                f"{self.count:,} volumes that its header claims"
            )
        # Convert through text, so that the float32 number 2.54 doesn't become 2.5399999.
        step = float(str(header["pixdim"][4])) * _SECONDS.get(int(header["xyzt_units"]) & 56, 0)
        self.time_step = step if 0 < step < math.inf and header["dim"][0] > 3 else None

    def read(self, index: int) -> Scan:
        self._file.seek(self._start + index * self._frame_bytes)
        data = self._file.read(self._frame_bytes)
        if len(data) < self._frame_bytes:
            raise InputError("the file ends before this volume does")
        array = np.frombuffer(data, self._dtype).reshape(self._grid.size, order="F")
        values = from_array(array.astype(self._dtype.name, order="C"))[0]
        return Scan._from_parts(_files.scaled(values, self._storage), self._grid, self._storage)

    def write(self, path: Path, scans: Iterable[Scan | None], grid: VoxelGrid) -> None:
        if not path.name.lower().endswith(_files.NIFTI):
            raise InputError(f"this series is written as .nii or .nii.gz, but got {path.name}")
        header = self._header.copy()
        if not same_grid(grid, self._grid):
            header.set_data_shape((*grid.size, self.count))
            _files.place_nifti(header, grid)
            header.set_xyzt_units(grid.unit)
            header["xyzt_units"] |= self._header["xyzt_units"] & 56
        lost = np.zeros(grid.size, self._dtype)
        with atomic_write(path) as scratch, scratch.open("wb") as raw:
            is_compressed = path.name.lower().endswith(".gz")
            opened = gzip.GzipFile("", "wb", 1, raw, 0) if is_compressed else nullcontext(raw)
            with opened as file:
                header.write_to(file)
                file.write(bytes(header.get_data_offset() - file.tell()))
                for scan in scans:
                    array = lost if scan is None else as_stored(scan, self._storage)
                    file.write(array.astype(self._dtype, copy=False).tobytes("F"))


def _read_header(path: Path) -> Any:
    nibabel = import_nibabel()
    quiet = logging_at(logging.CRITICAL, "nibabel.global")
    with quiet, nibabel.openers.ImageOpener(str(path)) as file:
        is_nifti2 = nibabel.Nifti2Header.may_contain_header(file.read(540))
        file.seek(0)
        header = (nibabel.Nifti2Header if is_nifti2 else nibabel.Nifti1Header).from_fileobj(file)
    if header.get_data_offset() < header.single_vox_offset:
        raise ValueError("its header doesn't say where the voxels start")
    return header


def _size_and_count(header: Any, axes: str | None) -> tuple[tuple[int, ...], int]:
    """Return the size (X, Y, Z) of one frame, and the number of frames."""
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    shown = "x".join(map(str, shape))
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(f"the voxels have dtype {dtype}; expected one real number each")
    if len(shape) < 3 or min(shape) < 1 or math.prod(shape[4:]) > 1:
        raise InputError(f"the file's shape is {shown}, but a series has the shape (X, Y, Z, T)")
    is_one_volume = math.prod(shape[3:]) == 1
    if is_one_volume and axes is None:
        raise InputError(
            f"the file holds a single volume of {shown} voxels, and not a series; if its third "
            "axis is time, or to align its slices to each other, add axes=XYT"
        )
    expected = "XYT" if is_one_volume else "XYZT"
    if (axes or expected).upper() != expected:
        raise InputError(f"axes must be {expected} for a NIfTI file of shape {shown}, got {axes}")
    return ((*shape[:2], 1), shape[2]) if is_one_volume else (shape[:3], shape[3])


def _uncompressed(path: Path, scratch: Path | None) -> IO[bytes]:
    """Open the file, or a decompressed copy that is deleted when it is closed."""
    if not path.name.lower().endswith(".gz"):
        return path.open("rb")
    copy = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
    try:
        # A file that ends early keeps its complete volumes. Any other damage is an error, because
        # it is unknown which volumes it has changed.
        with gzip.open(path) as file, suppress(EOFError):
            while chunk := file.read1(2**20):
                copy.write(chunk)
    except BaseException:
        copy.close()
        raise
    return copy
