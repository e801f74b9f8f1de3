"""Paths of the kernel sources that are compiled on the user's machine, and of the build caches."""

from __future__ import annotations

import os
from pathlib import Path

from stn.backends._base import Unavailable


def sources() -> Path:
    """Return the folder that holds the C++ and CUDA sources."""
    package = Path(__file__).parents[1]
    # The first path is that of an installed package, and the second that of a source checkout.
    for root in (package / "kernels", package.parent / "kernels"):
        if (root / "common" / "params.h").exists():
            return root
    raise Unavailable(f"the kernels' sources are missing from {package}; reinstall stn-toolkit")


def cache(name: str, variable: str) -> Path:
    """Return the folder that the environment variable `variable` names, or a default.

    The default is the subfolder `stn/<name>` of the user's cache folder.

    Raises:
        RuntimeError: If the default is needed and the user has no home folder.
    """
    if chosen := os.environ.get(variable):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stn" / name
