"""Reading text, and writing so that a crash or a full disk leaves the old file whole."""

import codecs
import csv
import hashlib
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from stn._base.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PARTIAL_SUFFIX = ".partial"
MAX_TEXT_BYTES = 2**30
_WRITTEN = ".stn-written"  # the digests of the files that we put into its folder
_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}

# What makes a spreadsheet read a cell as a formula.
FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r", "\n")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` if the block ends well.

    The scratch file is in the same folder because a rename is only atomic within a filesystem.
    """
    scratch = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except OSError as error:
        if error.filename not in (None, str(scratch)):
            raise  # about some other file that the block uses
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
    # Makes the rename survive a power cut. Some systems cannot open or sync a folder.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def check_output(key: str, value: str, suffixes: tuple[str, ...]) -> Path:
    """Make room for an output file. The suffix rule keeps a slip from replacing a checkpoint."""
    path = Path(value).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{key} must be a file that ends in {' or '.join(suffixes)}, got {value}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def require_own(folder: Path, names: Iterable[str | Path]) -> None:
    """Raise if any of these is there, unless `own_files` wrote it and nobody has changed it."""
    ledger = folder / _WRITTEN
    written = set(ledger.read_text().split()) if ledger.is_file() else set()
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not (path.is_file() and _digest(path) in written):
            raise InputError(
                f"{path} exists, and is not as an stn command left it, so it is not replaced; "
                "choose another place, or remove it"
            )


@contextmanager
def own_files(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder. If the block ends well, its files move into `folder`.

    They replace only what came there this way, and otherwise none of them moves.
    """
    near = next(place for place in (folder, *folder.absolute().parents) if place.is_dir())
    place = near if os.access(near, os.W_OK) else None  # the block may have nothing to write
    with tempfile.TemporaryDirectory(prefix=".stn-", dir=place) as name:
        yield (scratch := Path(name))
        names = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
        require_own(folder, names)
        for relative in names:
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            with (folder / _WRITTEN).open("a") as ledger:
                print(_digest(scratch / relative), file=ledger)
            shutil.move(scratch / relative, folder / relative)


def read_text(path: Path, encoding: str = "utf-8", key: str | None = None) -> str:
    """A byte-order mark overrules `encoding`, which the config key `key` may set."""
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV")
    if b"\0" * 8 in head.rstrip(b"\0") or path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is not text, or is over the limit of {MAX_TEXT_BYTES:,} bytes")
    try:
        return path.read_bytes().decode(encoding).rstrip("\x1a\0")
    except LookupError as error:
        raise InputError(f"{key}={encoding} names no encoding of text") from error
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(encoding, "ignore") + ".").splitlines())
        remedy = f", or set {key}, for example to cp1252, gbk or shift_jis" if key else ""
        raise InputError(
            f"{path}, line {line} is not {encoding}; save the file as UTF-8{remedy}"
        ) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and (cell[:1] in FORMULA_MARKS or cell.lstrip()[:1] in FORMULA_MARKS):
        return "'" + cell
    return cell


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write CSV in which a spreadsheet takes no string for a formula."""
    csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_rows(file, rows)


def save_figure(figure: "Figure", path: Path) -> None:
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the CSV files have the names
        figure.savefig(scratch, format="png", dpi=100)
