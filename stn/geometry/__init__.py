"""Geometric transforms, and the mappings that they produce.

A `Transform` is a family of geometric transformations, such as the rigid motions. Calling a
transform with a batch of parameters returns a `Mapping`, which holds one transformation per sample.
A mapping takes positions in the output image to positions in the input image.

Points are ordered (x, y) or (x, y, z), and are in normalized coordinates: each axis of an image
runs from -1 to 1. Sizes are in tensor order, (H, W) or (D, H, W). With `ndim=1`, a signal
(N, C, L) takes the place of the image, and a point is (x,).
"""

from stn.geometry.coordinates import from_pixel_matrix, to_normalized, to_pixel_matrix, to_pixels
from stn.geometry.mapping import IterativeInverse, Mapping, MatrixMapping
from stn.geometry.measures import Deformation
from stn.geometry.transforms import create, names
from stn.geometry.transforms.base import Transform
from stn.geometry.transforms.bspline import BSpline
from stn.geometry.transforms.fields import Diffeomorphic, Displacement, FieldMapping
from stn.geometry.transforms.matrices import (
    Affine,
    Attention,
    Projective,
    Rigid,
    Similarity,
    Translation,
)
from stn.geometry.transforms.polar import Polar
from stn.geometry.transforms.thin_plate import ThinPlateSpline

__all__ = [
    "Affine",
    "Attention",
    "BSpline",
    "Deformation",
    "Diffeomorphic",
    "Displacement",
    "FieldMapping",
    "IterativeInverse",
    "Mapping",
    "MatrixMapping",
    "Polar",
    "Projective",
    "Rigid",
    "Similarity",
    "ThinPlateSpline",
    "Transform",
    "Translation",
    "create",
    "from_pixel_matrix",
    "names",
    "to_normalized",
    "to_pixel_matrix",
    "to_pixels",
]
