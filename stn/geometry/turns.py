"""Turning whole images about their centers."""

from __future__ import annotations

import torch
from torch import Tensor

from stn.geometry._numerics import constant, widen
from stn.geometry.coordinates import aspect_of, lattice, vector
from stn.geometry.mapping import MatrixMapping


def turning(angles: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
    """The mapping that turns pictures of this aspect anticlockwise, by `angles` (N,) radians."""
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    wide = aspect[0] / aspect[1]
    rows = [torch.stack(row, 1) for row in ((cos, -sin / wide, zero), (sin * wide, cos, zero))]
    return MatrixMapping(torch.stack(rows, 1))


def turn(images: Tensor, angles: Tensor | float) -> Tensor:
    """Images (N, C, H, W) turned anticlockwise. Their corners are filled by reflection."""
    if not isinstance(angles, Tensor):
        angles = constant(vector, angles, like=widen(images[:0]))
    return turning(angles, aspect_of(images.shape[2:])).sample(images, padding_mode="reflection")


def disc(images: Tensor) -> Tensor:
    """(H, W): 1 in the circle that no turn takes out of the images, and 0 outside it."""
    return constant(_disc, *images.shape[2:], like=images)


def _disc(height: int, width: int) -> Tensor:
    pixels = lattice((height, width), False) * vector(width, height) / 2
    return (min(height, width) / 2 - pixels.norm(dim=-1)).clamp(0, 1)
