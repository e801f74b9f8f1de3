"""Augmentations that change the values of images or volumes, but not their geometry.

The values stay in [0, 1].
"""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from stn._base.checks import check_number
from stn.data.distortions._base import Distortion, Draws, Size, check_fraction
from stn.data.preprocessing import LUMA
from stn.geometry._numerics import constant
from stn.geometry.coordinates import vector

# The length of the table of random numbers that `Noise` reads. It is prime, so that stepping
# through the table with any stride, and wrapping around, visits every entry.
_NOISE_TABLE_LENGTH = 1_048_573


class PixelAugmentation(Distortion):
    """The base class of augmentations that change pixel values without moving any pixels.

    Each sample is changed with probability `p`.
    """

    _source_ndims = (2, 3)

    def __init__(self, p: float) -> None:
        self.p = check_fraction("p", p)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        changed = self._changed(images, draws).to(images.dtype)
        if self.p == 1:
            return changed
        return torch.where(_uniform_per_sample(images, draws, 0, 1) < self.p, changed, images)

    @abstractmethod
    def _changed(self, images: Tensor, draws: Draws) -> Tensor: ...


def _uniform_per_sample(
    images: Tensor, draws: Draws, low: float, high: float, channels: int = 1
) -> Tensor:
    return draws.uniform(low, high, channels, *[1] * (images.dim() - 2))


class Color(PixelAugmentation):
    """Randomly changes brightness, contrast, saturation, hue, tint and gamma.

    Each argument except `hue` and `p` is a strength. For example, `brightness=s` multiplies the
    brightness by a random factor between `1 / (1 + s)` and `1 + s`. `tint` changes the brightness
    of each channel separately. `hue` is the largest hue shift in either direction, as a fraction of
    the color circle. Saturation and hue apply only to three-channel images. `p` is the probability
    that a sample is changed.
    """

    def __init__(
        self,
        *,
        brightness: float = 0.3,
        contrast: float = 0.3,
        saturation: float = 0.3,
        hue: float = 0.0,
        tint: float = 0.0,
        gamma: float = 0.0,
        p: float = 1.0,
    ) -> None:
        super().__init__(p)
        given = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        given |= {"tint": tint, "gamma": gamma}
        self.log_limits = {
            name: math.log1p(check_number(name, value)) for name, value in given.items()
        }
        self.hue = check_fraction("hue", hue, 0.5)

    def _changed(self, images: Tensor, draws: Draws) -> Tensor:
        def factor(name: str, channels: int = 1) -> Tensor:
            return _uniform_per_sample(
                images, draws, -self.log_limits[name], self.log_limits[name], channels
            ).exp()

        if images.shape[1] == 3 and (self.log_limits["saturation"] or self.hue):
            images = self._recolored(images, factor("saturation"), draws)
        if self.log_limits["contrast"]:
            mean = images.mean(tuple(range(1, images.dim())), keepdim=True)
            images = mean + (images - mean) * factor("contrast")
        images = (images * (factor("brightness") * factor("tint", images.shape[1]))).clamp(0, 1)
        return images ** factor("gamma") if self.log_limits["gamma"] else images

    def _recolored(self, images: Tensor, saturation: Tensor, draws: Draws) -> Tensor:
        luma = constant(vector, *LUMA, like=images).view(3, *[1] * (images.dim() - 2))
        gray = (images * luma).sum(1, keepdim=True)
        color = images - gray
        # Shift the hue by rotating each color around the gray axis (R = G = B) of the RGB cube.
        # Subtract the luma of `across`, so that the rotation does not change the brightness.
        if self.hue:
            angle = _uniform_per_sample(images, draws, -math.tau * self.hue, math.tau * self.hue)
            across = (color.roll(1, 1) - color.roll(-1, 1)) / math.sqrt(3)
            across = across - (across * luma).sum(1, keepdim=True)
            color = color * angle.cos() + across * angle.sin()
        return gray + color * saturation


class RandomBlur(PixelAugmentation):
    """Applies a Gaussian blur with a random standard deviation of up to `sigma` pixels."""

    def __init__(self, *, sigma: float = 1.0, p: float = 0.5) -> None:
        super().__init__(p)
        self.sigma = check_number("sigma", sigma)

    def _changed(self, images: Tensor, draws: Draws) -> Tensor:
        radius, ndim = min(math.ceil(2.5 * self.sigma), max(images.shape[2:])), images.dim() - 2
        sigma = draws.uniform(0, self.sigma, 1).clamp(min=1e-3)
        steps = constant(vector, *range(-radius, radius + 1), like=sigma)
        kernels = (-0.5 * (steps / sigma).square()).softmax(1).to(images.dtype)
        kernels = kernels[:, None].expand(-1, images.shape[1], -1).flatten(0, 1)
        planes = SF.pad(images, [radius] * 2 * ndim, "replicate").flatten(0, 1)[None]
        for axis in range(ndim):
            shape = [-1 if a == axis else 1 for a in range(ndim)]
            along = kernels.reshape(len(kernels), 1, *shape)
            planes = (F.conv2d if ndim == 2 else F.conv3d)(planes, along, groups=len(kernels))
        return planes.reshape(images.shape).clamp(0, 1)


class Noise(PixelAugmentation):
    """Adds Gaussian noise with a random standard deviation of up to `sigma`."""

    def __init__(self, *, sigma: float = 0.05, p: float = 0.5) -> None:
        super().__init__(p)
        self.sigma = check_number("sigma", sigma)

    def _changed(self, images: Tensor, draws: Draws) -> Tensor:
        # Each sample reads a fixed table of noise, with a random start and stride. This gives the
        # same noise on every device. It is also fast, because the CPU draws only two random numbers
        # per sample instead of one per pixel.
        start, stride = draws.uniform(1, _NOISE_TABLE_LENGTH - 1, 2).long().split(1, 1)
        positions = start + stride * torch.arange(images[0].numel(), device=images.device)
        noise = (
            constant(_normal_table, like=images)
            .take(positions % _NOISE_TABLE_LENGTH)
            .view(images.shape)
        )
        return (images + noise * _uniform_per_sample(images, draws, 0, self.sigma)).clamp(0, 1)


def _normal_table() -> Tensor:
    return torch.randn(
        _NOISE_TABLE_LENGTH, generator=torch.Generator().manual_seed(0), dtype=torch.float32
    )


class Erase(PixelAugmentation):
    """Fills a random box with the gray level `value`, or with a random color if `value` is None.

    The box's sides are at most the fraction `size` of the image's sides.
    """

    def __init__(self, *, size: float = 0.4, value: float | None = None, p: float = 0.5) -> None:
        super().__init__(p)
        self.size = check_fraction("size", size)
        self.value = None if value is None else check_fraction("value", value)

    def _changed(self, images: Tensor, draws: Draws) -> Tensor:
        inside = torch.ones((), dtype=torch.bool, device=images.device)
        for axis, side in enumerate(images.shape[2:], 2):
            length = _uniform_per_sample(images, draws, self.size / 4, self.size) * side
            start = _uniform_per_sample(images, draws, 0, 1) * (side - length)
            at = torch.arange(side, device=images.device).view(-1, *[1] * (images.dim() - 1 - axis))
            inside = inside & (at + 0.5 >= start) & (at + 0.5 < start + length)
        if self.value is not None:
            return images.masked_fill(inside, self.value)
        return torch.where(
            inside, _uniform_per_sample(images, draws, 0, 1, images.shape[1]), images
        )
