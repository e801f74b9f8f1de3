"""Synthetic curved and slanted text, made by using the images of a dataset as characters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, check_counts
from stn.data.distortions import _base
from stn.data.distortions._base import Distortion, Draws, SampleForm, Size
from stn.data.distortions._canvases import paste
from stn.geometry._numerics import constant
from stn.geometry.coordinates import pixel_centers

# The distance between the centers of neighboring characters, as a fraction of the width of one
# character's image. The value is 20 / 28, because an MNIST digit is at most 20 pixels wide and its
# image is 28 pixels wide.
_PITCH = 5 / 7


class CurvedText(Distortion):
    """Joins several images into a line of text, which is slanted, curved, rotated and scaled.

    `length` is a pair: the smallest and the largest number of characters. `bend` is the largest
    change in the line's direction from one end to the other, in degrees. For up to six MNIST
    digits, the output image is 64x144 by default. The targets are the labels in reading order,
    padded with -1.
    """

    task = "text"

    def __init__(
        self,
        *,
        length: Sequence[int] = (3, 6),
        bend: float = 100.0,
        slant: float = 25.0,
        degrees: float = 15.0,
        scale: Sequence[float] = (0.8, 1.0),
        size: SizeLike | None = None,
    ) -> None:
        if len(check_counts("length", length)) != 2 or length[0] > length[1]:
            raise ValueError(f"length must be [shortest, longest], got {list(length)}")
        self.shortest, self.sources = length
        self.bend = _base.check_fraction("bend", bend, 180)
        self.slant = _base.check_fraction("slant", slant, 60)
        self.degrees = _base.check_fraction("degrees", degrees, 180)
        self.scale = _base.check_scales(scale)
        self.size = _base.optional_size(size, 2)

    def _output(self, source: SampleForm) -> SampleForm:
        height, width = source.size
        usual = round(height * 64 / 28), round(width * (self.sources * _PITCH + 6 / 7))
        return source._replace(size=self.size or usual)

    def _samples(
        self, images: Tensor, labels: Tensor, size: Size, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        lengths = draws.uniform(self.shortest, self.sources + 1).long().clamp(max=self.sources)
        used = torch.arange(self.sources, device=images.device) < lengths[:, None]
        height, width = images.shape[2:]
        pitch = max(round(width * _PITCH), 1)
        strips = images.new_zeros(
            draws.count, images.shape[1], height, width + (self.sources - 1) * pitch
        )
        for place in range(self.sources):
            left = (self.sources - lengths) * pitch // 2 + place * pitch
            corners = torch.stack([left * used[:, place], torch.zeros_like(left)], dim=1)
            paste(strips, images[place :: self.sources] * used[:, place, None, None, None], corners)
        grid = self._grid(size, lengths * pitch, draws) / _base.sides(strips.shape[2:], strips) * 2

        targets = labels.reshape(draws.count, self.sources, -1)
        targets = targets.masked_fill(~used[..., None], -1).flatten(1)
        gaps_last = (targets < 0).byte().argsort(dim=1, stable=True)
        return SF.grid_sample(strips.clamp_(max=1), grid), targets.gather(1, gaps_last)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return self._samples(images, images.new_zeros(len(images)), size, draws)[0]

    def _grid(self, size: Size, widths: Tensor, draws: Draws) -> Tensor:
        """Map each output pixel to its position in the line of text before any distortion.

        The positions are in pixels, measured from the center of that line.
        """
        angle, slant, bend = (draws.angles(a, 1, 1) for a in (self.degrees, self.slant, self.bend))
        scale, widths = draws.uniform(*self.scale, 1, 1), widths[:, None, None]
        x, y = (
            constant(pixel_centers, size, False, like=angle) * _base.sides(size, angle) / 2
        ).unbind(-1)
        cos, sin = angle.cos() / scale, angle.sin() / scale
        bend = bend.where(bend.abs() > 0.01, 0.01)
        # The text follows a circular arc. `sag` is half the vertical distance between the middle of
        # the arc and its ends. Shifting the arc vertically by `sag` centers it in the output image.
        curvature, sag = bend / widths, widths * bend / 16
        across = curvature * (cos * x + sin * y)
        down = 1 - curvature * (cos * y - sin * x + sag)
        along, off = across.atan2(down) / curvature, (1 - across.hypot(down)) / curvature
        return torch.stack([along + off * slant.tan(), off], dim=-1)
