"""Rotation of whole images about their centers."""

from __future__ import annotations

import torch
from torch import Tensor

from stn.geometry._numerics import at_least_float32, constant
from stn.geometry.coordinates import aspect_of, pixel_centers, vector
from stn.geometry.mapping import MatrixMapping


def rotation_mapping(angles: Tensor, aspect: tuple[float, ...]) -> MatrixMapping:
    """Return the mapping that rotates images counterclockwise by `angles` (N,), in radians.

    `aspect` holds the width and the height of the images, in any unit.
    """
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    width_over_height = aspect[0] / aspect[1]
    rows = [
        torch.stack(row, 1)
        for row in ((cos, -sin / width_over_height, zero), (sin * width_over_height, cos, zero))
    ]
    return MatrixMapping(torch.stack(rows, 1))


def rotate(images: Tensor, angles: Tensor | float) -> Tensor:
    """Rotate images (N, C, H, W) counterclockwise by `angles`, in radians.

    The corners that the rotation exposes are filled by reflection.
    """
    if not isinstance(angles, Tensor):
        angles = constant(vector, angles, like=at_least_float32(images[:0]))
    return rotation_mapping(angles, aspect_of(images.shape[2:])).sample(
        images, padding_mode="reflection"
    )


def inscribed_disk(images: Tensor) -> Tensor:
    """Return a mask (H, W) that is 1 inside the images' inscribed circle and 0 outside it.

    This circle is the region that stays within the image under every rotation.
    """
    return constant(_disk_mask, *images.shape[2:], like=images)


def _disk_mask(height: int, width: int) -> Tensor:
    pixels = pixel_centers((height, width), False) * vector(width, height) / 2
    return (min(height, width) / 2 - pixels.norm(dim=-1)).clamp(0, 1)
