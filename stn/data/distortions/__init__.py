"""Distortions, and data sets made from images of any classification set, a batch at a time.

Examples:
    >>> import torch
    >>> images, labels = torch.rand(4, 1, 28, 28), torch.arange(4)
    >>> inputs, targets = create("rts")(images, labels, torch.Generator().manual_seed(0))
    >>> inputs.shape
    torch.Size([4, 1, 42, 42])
"""

from __future__ import annotations

from typing import Any

from stn._base.registry import Registry
from stn.data.distortions import _canvases, _strings, _volumes, _warps
from stn.data.distortions._base import Distortion

__all__ = ["Distortion", "create", "names", "options"]

_DISTORTIONS = Registry[Distortion](
    "distortion",
    {
        "none": _warps.Unchanged,
        "r": _warps.Rotated,
        "rts": _warps.RotatedTranslatedScaled,
        "p": _warps.Projected,
        "e": _warps.Elastic,
        "cluttered": _canvases.Cluttered,
        "addition": _warps.Addition,
        "sequence": _canvases.Sequence,
        "tinted": _canvases.Tinted,
        "text": _strings.CurvedText,
        "volume": _volumes.Extruded,
        "pair": _volumes.Pair,
        "volume_pair": _volumes.VolumePair,
    },
)


def names() -> list[str]:
    """The names that `create` takes."""
    return _DISTORTIONS.names()


def options(name: str) -> dict[str, Any]:
    """A distortion's options, with their defaults."""
    return _DISTORTIONS.options(name)


def create(name: str, **settings: Any) -> Distortion:
    """Build a distortion from its name and any of `options(name)`."""
    return _DISTORTIONS.create(name, **settings)


def __dir__() -> list[str]:
    return __all__
