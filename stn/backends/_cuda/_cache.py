"""Compiled kernels and their verdicts on disk. This only saves time, so no failure is an error."""

from __future__ import annotations

import contextlib
import hashlib
import uuid
import zlib
from pathlib import Path

from stn.backends import _folders

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return _folders.cache("cuda", "STN_CUDA_CACHE")


def read(key: str) -> bytes | None:
    """The entry, unless it is missing or damaged."""
    try:
        data = (folder() / key).read_bytes()
    except (OSError, RuntimeError):  # the second, if there is no home at all
        return None
    digest, image = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return zlib.decompress(image) if digest == _digest(key, image) else None


def names(subfolder: str) -> list[str]:
    try:
        return [path.name for path in (folder() / subfolder).iterdir()]
    except (OSError, RuntimeError):
        return []


def write(key: str, image: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path, image = folder() / key, zlib.compress(image)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process sees all of an entry or none.
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(_digest(key, image) + image)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _digest(key: str, image: bytes) -> bytes:
    # The driver trusts an image's own lengths and offsets, so a damaged one must never reach it.
    return hashlib.sha256(key.encode() + image).digest()
