"""The transforms by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stn.geometry._checks import check_name, check_options, keyword_defaults
from stn.geometry.transforms import bspline, fields, matrices, polar, thin_plate
from stn.geometry.transforms.base import Transform

_TRANSFORMS: dict[str, Callable[..., Transform]] = {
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
}


def names() -> list[str]:
    """The names that :func:`create` and `SpatialTransformer` take."""
    return list(_TRANSFORMS)


def create(name: str, ndim: int = 2, **options: Any) -> Transform:
    """Build a transform from its name and the keyword arguments of its class."""
    check_name("transform", name, _TRANSFORMS)
    check_options(name, options, keyword_defaults(_TRANSFORMS[name]))
    return _TRANSFORMS[name](ndim, **options)
