"""The disk cache of compiled kernels and of the results of their correctness checks.

The cache only saves time, so a failure to read or write it is never an error.
"""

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
    """Return the cache entry for `key`, or None if the entry is missing or damaged."""
    try:
        data = (folder() / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError means that there is no home directory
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
        # Write a temporary file and rename it, so that other processes never see half an entry.
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(_digest(key, image) + image)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _digest(key: str, image: bytes) -> bytes:
    # This checksum lets `read` reject a damaged cache entry. Such an entry must not reach the CUDA
    # driver, because the driver does not check the lengths and offsets inside a compiled kernel.
    return hashlib.sha256(key.encode() + image).digest()
