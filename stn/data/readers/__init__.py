"""Decoding a single file. Training, evaluation and prediction all use these readers."""

import os
from pathlib import Path
from typing import Protocol

from stn._base.errors import InputError
from stn.data.preprocessing import Preprocessing
from stn.data.readers import image, scan
from stn.data.readers.base import Decoded


class Reader(Protocol):
    """The interface of a Python module that reads one file format."""

    @property
    def SUFFIXES(self) -> frozenset[str]:
        """The file name suffixes of the format, in lower case."""

    def decode(self, path: str, preprocessing: Preprocessing) -> Decoded:
        """Decode a file, or raise an `InputError` that says why it cannot be read."""


READERS: tuple[Reader, ...] = (image, scan)


def reader_for(name: str) -> Reader | None:
    """Return the reader for a file name's suffix, or None if no reader supports the suffix."""
    lower = name.strip().lower()
    return next((reader for reader in READERS if lower.endswith(tuple(reader.SUFFIXES))), None)


def is_sample(path: Path) -> bool:
    """Return whether a path is an image or a scan, judging by its suffix or else its content."""
    return bool(reader_for(path.name)) or (path.is_file() and image.recognizes(path))


def decode(path: str, preprocessing: Preprocessing) -> Decoded:
    """Decode a file with the reader for its suffix, or as an image if the suffix is unknown."""
    try:
        if not os.path.isfile(path):
            raise InputError("not a regular file" if os.path.exists(path) else "no such file")
        return (reader_for(path) or image).decode(path, preprocessing)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
