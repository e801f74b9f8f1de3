"""Reading text files, and writing files atomically so that a failure leaves the old file intact."""

import codecs
import csv
import errno
import os
import platform
import re
import secrets
import shutil
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from stn._base.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTIAL_SUFFIX = ".partial"
MAX_TEXT_BYTES = 2**30
_BYTE_ORDER_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}

# A spreadsheet may read a cell as a formula if it starts with one of these characters.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def scratch_path(folder: Path) -> Path:
    """Return a unique temporary path in `folder`. The file name identifies the host and process."""
    return folder / f"stn-{_machine_id()}-{os.getpid()}-{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


def _machine_id() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def remove_leftovers(folder: Path, *, of_any_process: bool = False) -> None:
    """Remove the temporary files in `folder` whose process ran on this machine and has exited.

    If `of_any_process` is true, also remove the temporary files of running processes and of other
    machines.
    """
    import psutil

    for path in folder.glob(f"stn-*{PARTIAL_SUFFIX}"):
        if not (owner := re.fullmatch(r"stn-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}", path.stem)):
            continue
        if of_any_process or (owner[1] == _machine_id() and not psutil.pid_exists(int(owner[2]))):
            with suppress(OSError):  # The path may belong to another user.
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block raises no exception.

    The temporary file is in the same folder because a rename is only atomic within a filesystem.
    """
    scratch = scratch_path(path.parent)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except OSError as error:
        if error.filename not in (None, str(scratch)):
            raise  # The error is about another file that the block uses, so keep its message.
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
    # Sync the folder so that the rename survives a power failure. Ignore errors, because some
    # systems can't sync a folder.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def lock_file(file: TextIO, folder: Path, exclusive: bool) -> None:
    """Lock `file` until it is closed, or raise an InputError that says `folder` is in use."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        # Use lockf and not flock. The data loader's worker processes would inherit a lock from
        # flock. If the run were killed, any surviving worker would keep the folder locked.
        fcntl.lockf(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f"{folder} is in use by a run that is still going; wait for that run to end, or "
                "stop it"
            ) from None
        # After any other error, continue without a lock. Some network file systems do not support
        # locks, and the commands must still work on them.


def read_text(path: Path, encoding: str = "utf-8", key: str | None = None) -> str:
    """Read a text file in `encoding`, unless a byte-order mark specifies another encoding.

    `key` is the name of the setting that selects the encoding, and is used in error messages.
    """
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding
    )
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet workbook or an archive; save it as CSV")
    if b"\0" * 8 in head.rstrip(b"\0") or path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is not text, or is over the limit of {MAX_TEXT_BYTES:,} bytes")
    try:
        return path.read_bytes().decode(encoding).rstrip("\x1a\0")
    except LookupError as error:
        raise InputError(
            f"{key}={encoding} names no known text encoding; use one such as utf-8 or cp1252"
        ) from error
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(encoding, "ignore") + ".").splitlines())
        remedy = f", or set {key} to its encoding, such as cp1252, gbk or shift_jis" if key else ""
        raise InputError(
            f"{path}, line {line} is not {encoding}; save the file as UTF-8{remedy}"
        ) from error


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and (
        cell[:1] in FORMULA_PREFIXES or cell.lstrip()[:1] in FORMULA_PREFIXES
    ):
        return "'" + cell
    return cell


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write CSV rows, escaping any string that a spreadsheet would run as a formula."""
    csv.writer(file).writerows([_escape_formula(cell) for cell in row] for row in rows)


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic_write(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_rows(file, rows)


def save_figure(figure: "Figure", path: Path) -> None:
    with atomic_write(path) as scratch, warnings.catch_warnings():
        # Hide the warning that the font lacks some characters of a label. Users can still read the
        # full labels in the CSV files that the commands write.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(scratch, format="png", dpi=100)
