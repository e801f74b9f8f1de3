"""Distortions that put images on a large canvas, among patches cropped from other images."""

from __future__ import annotations

import collections.abc

import torch
from torch import Tensor

from stn._base.checks import SizeLike, check_count, check_number
from stn.data.distortions import _base
from stn.data.distortions._base import Distortion, Draws, SampleForm, Size


def paste(canvases: Tensor, parts: Tensor, corners: Tensor) -> None:
    """Add one small image to each canvas in place, with its top-left corner at integer (x, y).

    This writes only the pixels under the small image, whereas a warp would write the whole canvas.
    No pixel is written twice in one call, so the result is deterministic on a GPU too.
    """
    width = canvases.shape[3]
    rows, columns = (torch.arange(side, device=parts.device) for side in parts.shape[2:])
    starts = corners[:, 1] * width + corners[:, 0]
    index = starts[:, None, None] + (rows[:, None] * width + columns).flatten()
    canvases.flatten(2).scatter_add_(2, index.expand(-1, parts.shape[1], -1), parts.flatten(2))


class _Clutter(Distortion):
    _size_for_mnist: int

    def __init__(self, size: SizeLike | None, patches: int, patch_size: int) -> None:
        self.size = _base.optional_size(size, 2)
        self.patches = check_count("patches", patches, minimum=0)
        self.patch_size = check_count("patch_size", patch_size)

    def _output(self, source: SampleForm) -> SampleForm:
        size = _base.canvas(self.size, source.size, self._size_for_mnist)
        needed = (source.size[0], self.sources * source.size[1])
        if size[0] < needed[0] or size[1] < needed[1]:
            raise ValueError(f"size must be at least {needed} to hold the images, got {size}")
        if self.patch_size > min(source.size):
            raise ValueError(
                f"patch_size must not exceed the image size {source.size}, got {self.patch_size}"
            )
        return source._replace(size=size)

    def _clutter(self, images: Tensor, size: Size, draws: Draws, channels: int) -> Tensor:
        canvases = images.new_zeros(draws.count, channels, *size)
        source, patch = images.shape[2:], (self.patch_size,) * 2
        donors = images[:: self.sources]
        for index in range(self.patches):
            corners = draws.corners(patch, source).float()
            centers = (_base.sides(source, corners) - self.patch_size) / 2 - corners
            angles, scales = torch.zeros_like(centers[:, :1]), torch.ones_like(centers[:, :1])
            crop = _base.placement(source, patch, angles, scales, centers)
            # Roll the batch, so that each sample's clutter is cut from another sample's image.
            # Roll by less than the batch size, or each sample would get its own image again.
            others = donors.roll(1 + index % max(draws.count - 1, 1), 0)
            parts = self._color(crop.sample(others, patch, mode="nearest"), draws)
            paste(canvases, parts, draws.corners(patch, size))
        return canvases

    def _color(self, parts: Tensor, draws: Draws) -> Tensor:
        return parts


class Cluttered(_Clutter):
    """Puts the image and small crops of other images at random positions on a canvas.

    `patches` is the number of crops. The canvas is 60x60 for MNIST.
    """

    _size_for_mnist = 60

    def __init__(
        self, *, size: SizeLike | None = None, patches: int = 6, patch_size: int = 6
    ) -> None:
        super().__init__(size, patches, patch_size)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        canvases = self._clutter(images, size, draws, images.shape[1])
        paste(canvases, images, draws.corners(images.shape[2:], size))
        return canvases.clamp_(max=1)


class ImageSequence(_Clutter):
    """Puts `length` images from left to right on a cluttered canvas, as in Sønderby et al. 2015.

    The images lie on a line that slopes by up to `degrees`. For three MNIST digits, the canvas is
    100x100. The targets have shape (N, length).
    """

    task = "sequence"

    def __init__(
        self,
        *,
        length: int = 3,
        degrees: float = 45.0,
        size: SizeLike | None = None,
        patches: int = 8,
        patch_size: int = 9,
    ) -> None:
        super().__init__(size, patches, patch_size)
        self.sources = check_count("length", length)
        self.degrees = check_number("degrees", degrees)
        if degrees >= 90:
            raise ValueError(f"degrees must be below 90, got {degrees}")
        self._size_for_mnist = 28 * length + 16

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        canvases = self._clutter(images, size, draws, images.shape[1])
        height, width = images.shape[2:]
        gaps, room = self.sources - 1, size[0] - height
        steepest = room // max(gaps, 1)
        rise = (width * draws.angles(self.degrees).tan()).round().clamp(-steepest, steepest).long()
        left = draws.corners((height, self.sources * width), size)[:, 0]
        choices = room - gaps * rise.abs() + 1
        top = torch.minimum((draws.uniform(0, 1) * choices).long(), choices - 1)
        first = top - (gaps * rise).clamp(max=0)
        for step in range(self.sources):
            corners = torch.stack([left + step * width, first + step * rise], dim=1)
            paste(canvases, images[step :: self.sources], corners)
        return canvases.clamp_(max=1)

    def _targets(self, labels: Tensor) -> Tensor:
        return labels.unflatten(0, (len(labels) // self.sources, self.sources))


class Tinted(_Clutter):
    """Puts the rotated and scaled image on a cluttered color canvas (96x96 for MNIST).

    The image, each clutter patch and the background get random colors that are independent of the
    class.
    """

    _size_for_mnist = 96

    def __init__(
        self,
        *,
        degrees: float = 15.0,
        scale: collections.abc.Sequence[float] = (1.0, 1.5),
        size: SizeLike | None = None,
        patches: int = 8,
        patch_size: int = 8,
    ) -> None:
        super().__init__(size, patches, patch_size)
        self.degrees = check_number("degrees", degrees)
        self.scale = _base.check_scales(scale)

    def _output(self, source: SampleForm) -> SampleForm:
        if source.channels not in (1, 3):
            raise ValueError(
                f"the distortion 'tinted' takes images of 1 or 3 channels, got {source.channels}"
            )
        return super()._output(source)._replace(channels=3)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        canvases = self._clutter(images, size, draws, 3)
        item = _base.scatter(images, size, draws, self.degrees, self.scale).sample(images, size)
        canvases += self._color(item, draws)
        canvases += draws.uniform(0, 0.2, 3, 1, 1)
        return canvases.clamp_(max=1)

    def _color(self, parts: Tensor, draws: Draws) -> Tensor:
        return parts * draws.uniform(0.3, 1, 3, 1, 1).to(parts.dtype)
