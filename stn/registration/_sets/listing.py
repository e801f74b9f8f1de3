"""Finding the inputs of a set in a folder, a pattern or a list of files, and opening them."""

from __future__ import annotations

import functools
import glob
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn._base.files import read_text
from stn.data import readers
from stn.data.csv_rows import split_rows
from stn.data.names import index_folder, locate, plain_heading, visible_entries
from stn.registration import _files, _simple_itk, _tiff
from stn.registration._scan import Form, ScanLike
from stn.registration._sets.frames import Frames, SeparateFrames, is_path
from stn.registration._sets.nifti_series import NiftiSeries
from stn.registration._sets.stack import ArraySeries
from stn.registration._sets.tiff_series import TiffSeries

log = logging.getLogger(__name__)

Inputs: TypeAlias = str | os.PathLike[str] | Tensor | np.ndarray | Iterable[ScanLike]

_LIST_SUFFIXES = (".txt", ".csv", ".tsv")
_SCAN_SUFFIXES = (*readers.scan.SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
_IMAGE_SUFFIXES = (*readers.image.SUFFIXES, ".npy")
_FRAME_SUFFIXES = (*_SCAN_SUFFIXES, *_IMAGE_SUFFIXES)


def list_inputs(inputs: Inputs) -> Path | Tensor | np.ndarray | list[Any]:
    """Return the one file or array that holds a series, or else a list of the separate frames."""
    if isinstance(inputs, (Tensor, np.ndarray)):
        return inputs
    if not isinstance(inputs, (str, os.PathLike, Iterable)):
        raise TypeError(f"inputs must be a path, an array or a list, got {type(inputs).__name__}")
    given = [inputs] if isinstance(inputs, (str, os.PathLike)) else list(inputs)
    items: list[Any] = []
    for item in given:
        items += _matching(Path(item).expanduser()) if is_path(item) else [item]
    if len(items) == 1 and isinstance(path := items[0], Path):
        if not (path.is_dir() or path.suffix.lower() in _LIST_SUFFIXES):
            return path
        items = _in_folder(path) if path.is_dir() else _in_list_file(path)
    if len(items) < 2:
        raise InputError(
            f"a set needs at least two images, but got {len(items)}; if a file holds the whole "
            "series, give that file itself"
        )
    return items


def open_frames(
    source: Path | Tensor | np.ndarray | list[Any],
    *,
    axes: str | None = None,
    series: bool | None = None,
    form: Form | None = None,
    scratch: Path | None = None,
) -> Frames:
    """Open the result of `list_inputs`. `scratch` is a folder for large temporary files."""
    if isinstance(source, list):
        if axes is not None:
            raise InputError("axes names the axes of a series in one file or array; remove it")
        return SeparateFrames(source, bool(series), form)
    if not isinstance(source, Path):
        frames: Frames = ArraySeries(source, axes)
    else:
        try:
            frames = _open_series(source, axes, form, scratch)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
    if frames.count < 2:
        raise InputError(f"a set needs at least two images, but the series has {frames.count}")
    frames.is_series = series is not False
    return frames


def _open_series(path: Path, axes: str | None, form: Form | None, scratch: Path | None) -> Frames:
    if not path.is_file():
        raise InputError("not a regular file" if path.exists() else "no such file")
    if path.name.lower().endswith(_files.NIFTI):
        return NiftiSeries(path, axes, form, scratch)
    if _tiff.is_tiff(path):
        return TiffSeries(path, axes)
    raise InputError(
        "a series in one file must be a 4D NIfTI file or a TIFF stack; convert it, or give a "
        "folder or a list of separate images"
    )


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths with their numbers compared by value, so that frame2 comes before frame10."""

    def key(path: Path) -> tuple[list[str], str]:
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path).casefold())
        return padded.split(os.sep), str(path)

    return sorted(paths, key=key)


def _matching(path: Path) -> list[Path]:
    """Return the path itself if it exists, and otherwise the paths that it matches as a pattern."""
    if path.exists():
        return [path]
    if matches := glob.glob(str(path), recursive=True):
        return _in_natural_order(map(Path, matches))
    raise InputError(f"{path}: no such file or folder")


def _in_folder(folder: Path) -> list[Path]:
    entries = [Path(entry.path) for entry in visible_entries(folder)]
    files = [path for path in entries if path.is_file()]
    paths = [path for path in files if _is_frame_name(path.name)]
    if len(paths) < 2 and any(map(_simple_itk.recognizes, set(files) - set(paths))):
        raise InputError(
            f"{folder} holds DICOM files, which are usually the slices of one volume; convert a "
            "time series to a 4D NIfTI file, or list one DICOM folder for each volume"
        )
    if not paths:
        raise InputError(
            f"{folder} holds no images or scans; for files in its subfolders, give a pattern such "
            f"as '{folder}/*/scan.nii.gz'"
        )
    scans = [path for path in paths if path.name.lower().endswith(_SCAN_SUFFIXES)]
    if 0 < len(scans) < len(paths):
        raise InputError(
            f"{folder} holds both scans and ordinary images; choose with a pattern, such as "
            f"'{folder}/*{scans[0].suffix}'"
        )
    if skipped := sorted(path.name for path in set(entries) - set(paths)):
        log.info("Skipped in %s, because they are not images: %s", folder, list_briefly(skipped, 5))
    return _in_natural_order(paths)


def _in_list_file(file: Path) -> list[Path]:
    """Return the paths in a text file with one on each line, or in a column of a CSV file.

    They keep their order, and are relative to the file's folder.
    """
    text, paths, listed = read_text(file), [], functools.cache(index_folder)
    is_plain = file.suffix.lower() == ".txt" and "\t" not in text
    for line, name in _lines(text) if is_plain else _path_column(file, text):
        path = locate(file.parent, os.path.expanduser(name.replace("\\", "/")), listed)
        if not name:
            raise InputError(f"{file}, line {line} names no file; fill it in, or remove the row")
        if not os.path.exists(path):
            raise InputError(
                f"{file}, line {line}: there is no file {name!r}; paths are relative to the "
                f"folder of {file.name}"
            )
        paths.append(path)
    if not paths:
        raise InputError(
            f"{file} lists no images or scans; list one file on each line, or give the column of "
            "the images the heading 'path'"
        )
    return paths


def _lines(text: str) -> list[tuple[int, str]]:
    """Return the number and the text of each line that is not blank or a comment."""
    lines = enumerate((line.strip().strip('"\ufeff') for line in text.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def _path_column(file: Path, text: str) -> list[tuple[int, str]]:
    """Return the line number and the path of each row of a CSV file."""
    rows = split_rows(file, text, lambda row: any(map(_is_frame_name, row)))
    rows = [(line, row) for line, row in rows if not row[0].startswith("# ")]
    for index, (_, row) in enumerate(rows):
        named = [at for at, cell in enumerate(row) if plain_heading(cell) == "path"]
        columns = named or [at for at, cell in enumerate(row) if _is_frame_name(cell)]
        if len(columns) > 1:
            raise InputError(
                f"{file} has several files in one row ({list_briefly(row, 4)}); list one file on "
                "each line, or give only the column of the images the heading 'path'"
            )
        if columns:
            at, body = columns[0], rows[index + bool(named) :]
            return [(line, cells[at] if at < len(cells) else "") for line, cells in body]
    return []


def _is_frame_name(name: str) -> bool:
    return name.strip().lower().endswith(_FRAME_SUFFIXES)
