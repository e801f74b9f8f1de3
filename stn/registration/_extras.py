"""Importing the optional libraries that read and write particular file formats."""

import importlib
from typing import Any

from stn._base.errors import InputError

_EXTRAS = {
    "tifffile": ("tiff", "tifffile imagecodecs"),
    "imagecodecs": ("tiff", "tifffile imagecodecs"),
    "SimpleITK": ("itk", "SimpleITK"),
}


def import_extra(module: str, purpose: str) -> Any:
    """Import an optional library, or raise an `InputError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra, packages = _EXTRAS[module]
        raise InputError(f"{purpose} needs the {extra} extra: pip install {packages}") from error
