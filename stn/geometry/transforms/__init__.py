"""The registry of transforms, which creates a transform from its name."""

from __future__ import annotations

from typing import Any

from stn._base.registry import Registry
from stn.geometry.transforms import bspline, fields, matrices, polar, thin_plate
from stn.geometry.transforms.base import Transform

_TRANSFORMS = Registry[Transform](
    "transform",
    {
        "translation": matrices.Translation,
        "attention": matrices.Attention,
        "rigid": matrices.Rigid,
        "similarity": matrices.Similarity,
        "affine": matrices.Affine,
        "projective": matrices.Projective,
        "tps": thin_plate.ThinPlateSpline,
        "bspline": bspline.BSpline,
        "displacement": fields.Displacement,
        "diffeomorphic": fields.Diffeomorphic,
        "polar": polar.Polar,
    },
)


def names() -> list[str]:
    """Return the transform names that `create` and `stn.nn.SpatialTransformer` accept.

    Examples:
        >>> from stn import geometry
        >>> "affine" in geometry.names()
        True
    """
    return _TRANSFORMS.names()


def create(name: str, ndim: int = 2, **options: Any) -> Transform:
    """Create a transform from its name.

    Args:
        name: One of the names that `names()` returns, such as "affine" or "tps".
        ndim: 1 for signals, 2 for images, 3 for volumes.
        **options: Keyword arguments of the transform's class, such as `control` for "tps".

    Returns:
        The transform. Call it with a batch of parameters to get a `Mapping`.

    Raises:
        ValueError: If the name or an option is unknown, or an option has an invalid value.

    Examples:
        >>> from stn import geometry
        >>> geometry.create("tps", control=3).shape  # An (x, y) shift for 3 x 3 control points.
        (18,)
    """
    return _TRANSFORMS.create(name, ndim, **options)
