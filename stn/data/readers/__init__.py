"""Decoding one file. Training, evaluation and prediction all come here."""

import os
from pathlib import Path
from typing import Protocol

from stn._base.errors import InputError
from stn.data.preprocessing import Preprocessing
from stn.data.readers import image, scan
from stn.data.readers.base import Decoded


class Reader(Protocol):
    """A module for one file format. `decode` raises `InputError` with the cause."""

    @property
    def SUFFIXES(self) -> frozenset[str]: ...

    def decode(self, path: str, target: Preprocessing) -> Decoded: ...


READERS: tuple[Reader, ...] = (image, scan)


def reader_for(name: str) -> Reader | None:
    """By the name's suffix."""
    lower = name.strip().lower()
    return next((reader for reader in READERS if lower.endswith(tuple(reader.SUFFIXES))), None)


def is_sample(path: Path) -> bool:
    return bool(reader_for(path.name)) or (path.is_file() and image.recognizes(path))


def decode(path: str, target: Preprocessing) -> Decoded:
    """A file whose suffix doesn't tell is read as a image."""
    try:
        if not os.path.isfile(path):
            raise InputError("not a regular file" if os.path.exists(path) else "no such file")
        return (reader_for(path) or image).decode(path, target)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
