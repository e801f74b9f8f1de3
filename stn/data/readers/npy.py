"""Opening .npy and .npz files without trusting their headers or holding them in memory."""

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
_DEFLATE_RATIO = 1032  # the most that deflate can pack
_READ_ERRORS = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, whose rows are read when they are asked for.

    They are read and not mapped, because touching a mapped file that has shrunk kills the process.
    """

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    owner: object = None  # the array whose temporary file this one reads

    def reshaped(self, shape: tuple[int, ...]) -> "StoredArray":
        return replace(self, shape=shape, owner=self)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        wanted = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        found = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with open(self.path, "rb") as file:
            whole = os.fstat(file.fileno()).st_size >= self.offset + self.shape[0] * row_bytes
            if whole and self.fortran_order:  # a row lies all over the file
                found[:] = np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")[wanted]
            elif whole and len(wanted):
                starts = [0, *np.flatnonzero(np.diff(wanted) != 1) + 1, len(wanted)]
                for start, stop in itertools.pairwise(starts):
                    file.seek(self.offset + int(wanted[start]) * row_bytes)
                    run = found[start:stop].reshape(-1).view(np.uint8)
                    whole &= file.readinto(run.data) == len(run)
        if not whole:
            raise InputError(f"{self.path} has been cut short since it was opened")
        return found


def _header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype, bool]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError("it holds Python objects, and reading those could run code")
    if not shape or min(shape) <= 0 or not dtype.itemsize:
        raise InputError(f"it holds no samples (shape {shape})")
    claimed = math.prod(shape) * dtype.itemsize
    if claimed > MAX_ARRAY_BYTES:
        raise InputError(f"shape {shape} is larger than the limit of {MAX_ARRAY_BYTES:,} bytes")
    if claimed > size - file.tell():
        raise InputError(
            f"its header claims {claimed:,} bytes (shape {shape}), "
            f"but it holds {size - file.tell():,}"
        )
    return shape, dtype, fortran_order


def open_npy(path: Path) -> StoredArray:
    try:
        with path.open("rb") as file:
            header = _header(file, path.stat().st_size)
            return StoredArray(str(path), file.tell(), *header)
    except _READ_ERRORS as error:
        raise InputError(f"{path} is not a usable .npy file: {first_line(error)}") from error


def npz_keys(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except _READ_ERRORS as error:
        raise InputError(f"{path} is not a usable .npz file: {first_line(error)}") from error


def open_npz(path: Path, key: str) -> StoredArray:
    """One array of an archive: in place if it is stored plainly, else unpacked to a temp file."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            member = archive.getinfo(f"{key}.npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError("it was not packed by numpy.savez or numpy.savez_compressed")
            if member.compress_type == zipfile.ZIP_STORED:
                start = _data_offset(path, member)
                header = _header(file, min(member.file_size, path.stat().st_size - start))
                return StoredArray(str(path), start + file.tell(), *header)
            packed = min(member.compress_size, path.stat().st_size)
            return _unpack(file, *_header(file, min(member.file_size, packed * _DEFLATE_RATIO)))
    except _READ_ERRORS as error:
        raise InputError(f"{path}: '{key}' is not a usable array: {first_line(error)}") from error


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    # A member's local header is 30 bytes, ending in the lengths of the two fields that follow it.
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _unpack(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, fortran_order: bool
) -> StoredArray:
    size = math.prod(shape) * dtype.itemsize
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InputError(
            f"its {size:,} bytes don't fit in {tempfile.gettempdir()}; "
            "set TMPDIR, or save it with numpy.savez, which needs no unpacking"
        )
    descriptor, name = tempfile.mkstemp(prefix="stn-", suffix=".array")
    # Linux lets workers reach a file that has no name, and not even a kill leaves that behind.
    nameless = f"/proc/{os.getpid()}/fd/{descriptor}"
    array = StoredArray(
        nameless if os.path.exists(nameless) else name, 0, shape, dtype, fortran_order
    )
    weakref.finalize(array, _remove, descriptor, name, os.getpid())
    if array.path == nameless:
        os.unlink(name)
    with open(descriptor, "wb", closefd=False) as unpacked:
        shutil.copyfileobj(file, unpacked)
        if unpacked.tell() < size:
            raise InputError(f"its header claims {size:,} bytes, but it holds {unpacked.tell():,}")
    return array


def _remove(descriptor: int, path: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        os.close(descriptor)
        Path(path).unlink(missing_ok=True)
