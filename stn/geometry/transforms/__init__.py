"""The transforms by name."""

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
    """The names that `create` and `SpatialTransformer` take."""
    return _TRANSFORMS.names()


def create(name: str, ndim: int = 2, **options: Any) -> Transform:
    """Build a transform.

    Args:
        name: one of `names()`.
        ndim: 2 for images, 3 for volumes.
        options: the keyword arguments of its class, such as `control` for "tps".
    """
    return _TRANSFORMS.create(name, ndim, **options)
