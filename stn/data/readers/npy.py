"""Opening .npy and .npz files, with validated headers and without loading them into memory."""

import itertools
import math
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from stn._base.errors import InputError, first_line

MAX_ARRAY_BYTES = 2**40
_DEFLATE_RATIO = 1032  # The highest compression ratio that deflate can reach.
_READ_ERRORS = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, whose rows are read on demand.

    The rows are read with ordinary file reads instead of a memory map that stays open. With a
    memory map, the process would be killed if the file were truncated during a run.
    """

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    # If this array is a reshaped view, `owner` is the original array. The original may have a
    # temporary file, which is deleted once nothing refers to the original any more.
    owner: object = None

    def reshaped(self, shape: tuple[int, ...]) -> "StoredArray":
        """Return a view of the same file with another shape."""
        return replace(self, shape=shape, owner=self)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        found = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with open(self.path, "rb") as file:
            is_complete = os.fstat(file.fileno()).st_size >= self.offset + self.shape[0] * row_bytes
            # Use a temporary memory map for Fortran order, because each row is then scattered
            # across the whole file.
            if is_complete and self.fortran_order:
                found[:] = np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")[wanted]
            elif is_complete and len(wanted):
                starts = [0, *np.flatnonzero(np.diff(wanted) != 1) + 1, len(wanted)]
                for start, stop in itertools.pairwise(starts):
                    file.seek(self.offset + int(wanted[start]) * row_bytes)
                    buffer = found[start:stop].reshape(-1).view(np.uint8)
                    is_complete &= file.readinto(buffer.data) == len(buffer)
        if not is_complete:
            raise InputError(
                f"{self.path} has been cut short since it was opened; restore the file, and do "
                "not modify it during a run"
            )
        return found


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype, bool]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            "the array holds Python objects, and reading those could run code; save it with a "
            "numeric or string dtype"
        )
    if not shape or min(shape) <= 0 or not dtype.itemsize:
        raise InputError(f"the array holds no samples (shape {shape})")
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > MAX_ARRAY_BYTES:
        raise InputError(f"shape {shape} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes")
    if claimed > size - file.tell():
        raise InputError(
            f"the file's header claims {claimed:,} bytes (shape {shape}), but only "
            f"{size - file.tell():,} bytes follow it"
        )
    return shape, dtype, fortran_order


def open_npy(path: Path) -> StoredArray:
    """Validate the header of a .npy file, and return an array that reads rows on demand."""
    try:
        with path.open("rb") as file:
            header = _header(file, path.stat().st_size)
            return StoredArray(str(path), file.tell(), *header)
    except _READ_ERRORS as error:
        raise InputError(f"{path} is not a usable .npy file: {first_line(error)}") from error


def npz_keys(path: Path) -> list[str]:
    """Return the names of the arrays in a .npz archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except _READ_ERRORS as error:
        raise InputError(f"{path} is not a usable .npz file: {first_line(error)}") from error


def open_npz(path: Path, key: str) -> StoredArray:
    """Open one array of a .npz archive.

    An uncompressed array is read in place. A compressed array is first extracted to a temporary
    file.
    """
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            member = archive.getinfo(f"{key}.npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(
                    "its compression method is not supported; save it with numpy.savez or "
                    "numpy.savez_compressed"
                )
            if member.compress_type == zipfile.ZIP_STORED:
                start = _data_offset(path, member)
                header = _header(file, min(member.file_size, path.stat().st_size - start))
                return StoredArray(str(path), start + file.tell(), *header)
            packed = min(member.compress_size, path.stat().st_size)
            return _unpack(file, *_header(file, min(member.file_size, packed * _DEFLATE_RATIO)))
    except _READ_ERRORS as error:
        raise InputError(f"{path}: '{key}' is not a usable array: {first_line(error)}") from error


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    # A zip member's local header has 30 bytes. Its last 4 bytes give the lengths of the two
    # variable fields that come before the data.
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _unpack(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, fortran_order: bool
) -> StoredArray:
    size = math.prod(shape) * dtype.itemsize
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"the array's {size:,} uncompressed bytes don't fit in {tempfile.gettempdir()}; set "
            "TMPDIR to a folder with more space, or save the array uncompressed with numpy.savez"
        )
    descriptor, name = tempfile.mkstemp(prefix="stn-", suffix=".array")
    # Where /proc exists (on Linux), the file is deleted at once, so that it is not left behind even
    # if the process is killed. Data loader workers can still open it through /proc.
    proc_path = f"/proc/{os.getpid()}/fd/{descriptor}"
    array = StoredArray(
        proc_path if os.path.exists(proc_path) else name, 0, shape, dtype, fortran_order
    )
    weakref.finalize(array, _remove, descriptor, name, os.getpid())
    if array.path == proc_path:
        os.unlink(name)
    with open(descriptor, "wb", closefd=False) as unpacked:
        shutil.copyfileobj(file, unpacked)
        if unpacked.tell() < size:
            raise InputError(
                f"the array's header claims {size:,} bytes, but it holds only {unpacked.tell():,}"
            )
    return array


def _remove(descriptor: int, path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker must not delete its parent's file.
        os.close(descriptor)
        Path(path).unlink(missing_ok=True)
