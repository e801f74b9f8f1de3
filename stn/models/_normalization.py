"""Normalization inside a model, so that the model and its exported file take [0, 1].

It comes after the sampling, so a glimpse is normalized by its own pixels, and pictures of what the
transformers do keep their colors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import check_name

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_DARKEST = 4 / 255  # added before the logarithm, which would magnify the noise below it


class Standardize(nn.Module):
    """(images - mean) / std, by channel. The numbers are saved with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], ndim: int = 2) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(list(values), dtype=torch.float32))
        self.axes = [1] * ndim

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean.view(-1, *self.axes)) / self.std.view(-1, *self.axes)


class PerImage(nn.Module):
    """Gives each image, or its logarithm, a mean of 0 and a deviation of 1 over all channels."""

    def __init__(self, ndim: int, logarithm: bool) -> None:
        super().__init__()
        self.dims, self.logarithm = tuple(range(-1 - ndim, 0)), logarithm

    def forward(self, images: Tensor) -> Tensor:
        if self.logarithm:
            images = (images.clamp(min=0) + _DARKEST).log()  # bicubic sampling may undershoot
        centered = images - images.mean(self.dims, keepdim=True)
        return centered * (centered.square().mean(self.dims, keepdim=True) + 1e-4).rsqrt()


def normalizer(setting: Any, channels: int, ndim: int) -> nn.Module:
    if not isinstance(setting, Mapping):
        if setting == "data":
            raise ValueError("normalize='data' is for stn train; give {'mean': ..., 'std': ...}")
        check_name("normalize", setting, ("image", "log", "data"))
        return PerImage(ndim, setting == "log")
    if setting.keys() != {"mean", "std"}:
        raise ValueError(f"normalize must have the keys mean and std, got {list(setting)}")
    mean, std = (_numbers(f"normalize.{key}", setting[key], channels) for key in ("mean", "std"))
    if min(std) <= 0:
        raise ValueError(f"normalize.std must be above 0, got {setting['std']}")
    return Standardize(mean, std, ndim)


def _numbers(name: str, given: Any, channels: int) -> list[float]:
    values = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    finite = all(type(value) in (int, float) and abs(value) < 1e30 for value in values)
    if not finite or len(values) not in (1, channels):
        raise ValueError(
            f"{name} must be a number, or one for each of {channels} channels, got {given!r}"
        )
    return values
