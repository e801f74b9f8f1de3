"""Random distortions that make a distorted dataset from any images, one batch at a time.

Examples:
    >>> import torch
    >>> from stn.data import distortions
    >>> images, labels = torch.rand(4, 1, 28, 28), torch.arange(4)
    >>> distort = distortions.create("rts")
    >>> inputs, targets = distort(images, labels, torch.Generator().manual_seed(0))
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
        "e": _warps.ElasticallyDeformed,
        "cluttered": _canvases.Cluttered,
        "addition": _warps.Addition,
        "sequence": _canvases.ImageSequence,
        "tinted": _canvases.Tinted,
        "text": _strings.CurvedText,
        "volume": _volumes.Extruded,
        "pair": _volumes.RegistrationPair,
        "volume_pair": _volumes.VolumePair,
    },
)


def names() -> list[str]:
    """List the available distortions.

    Returns:
        The names that `create` accepts.
    """
    return _DISTORTIONS.names()


def options(name: str) -> dict[str, Any]:
    """Return the options of a distortion.

    Args:
        name: One of `names()`.

    Returns:
        A dict from each option's name to its default value.

    Raises:
        ValueError: If the name is unknown.

    Examples:
        >>> from stn.data import distortions
        >>> distortions.options("r")
        {'degrees': 90.0}
    """
    return _DISTORTIONS.options(name)


def create(name: str, **settings: Any) -> Distortion:
    """Build a distortion from its name and options.

    Args:
        name: One of `names()`, such as "rts".
        **settings: Values for any of the options in `options(name)`. Angles are in degrees, and
            sizes and distances are in pixels.

    Returns:
        The distortion. Call it with images, labels and a random generator.

    Raises:
        ValueError: If the name or an option is unknown, or an option's value is out of range.

    Examples:
        >>> import torch
        >>> from stn.data import distortions
        >>> rotate = distortions.create("r", degrees=30)
        >>> images, labels = torch.rand(4, 1, 28, 28), torch.arange(4)
        >>> inputs, targets = rotate(images, labels, torch.Generator().manual_seed(0))
        >>> inputs.shape
        torch.Size([4, 1, 28, 28])
    """
    return _DISTORTIONS.create(name, **settings)


def __dir__() -> list[str]:
    return __all__
