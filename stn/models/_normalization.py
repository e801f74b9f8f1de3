"""Input normalization inside a model, so that the model and its exports take values in [0, 1].

The normalization is applied after the spatial transformers. Per-image statistics are therefore
computed on the crop that a transformer outputs. Figures of those crops also keep their true colors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import check_name

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# This offset is added before taking the logarithm, which would otherwise amplify the noise in very
# dark pixels.
_LOG_OFFSET = 4 / 255


class Standardize(nn.Module):
    """A layer that computes `(images - mean) / std` per channel. `mean` and `std` are buffers."""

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
    """A layer that standardizes each image to a mean of 0 and a standard deviation of 1.

    The statistics are computed over all channels together. With `logarithm`, the layer standardizes
    the logarithm of the image instead.
    """

    def __init__(self, ndim: int, logarithm: bool) -> None:
        super().__init__()
        self.dims, self.logarithm = tuple(range(-1 - ndim, 0)), logarithm

    def forward(self, images: Tensor) -> Tensor:
        if self.logarithm:
            # Clamp first, because bicubic sampling can produce negative values.
            images = (images.clamp(min=0) + _LOG_OFFSET).log()
        centered = images - images.mean(self.dims, keepdim=True)
        return centered * (centered.square().mean(self.dims, keepdim=True) + 1e-4).rsqrt()


def normalizer(setting: Any, channels: int, ndim: int) -> nn.Module:
    """Return the normalization layer that the `normalize` option selects.

    `setting` is the option's value: "image", "log", or a mapping with the keys "mean" and "std".
    """
    if not isinstance(setting, Mapping):
        if setting == "data":
            raise ValueError(
                "normalize='data' works only in `stn train`, which computes the mean and std of "
                "the training data; pass normalize={'mean': ..., 'std': ...} instead"
            )
        check_name("normalize", setting, ("image", "log", "data"))
        return PerImage(ndim, setting == "log")
    if setting.keys() != {"mean", "std"}:
        raise ValueError(f"normalize must have the keys mean and std, got {list(setting)}")
    mean, std = (
        _check_channel_values(f"normalize.{key}", setting[key], channels) for key in ("mean", "std")
    )
    if min(std) <= 0:
        raise ValueError(f"normalize.std must be above 0, got {setting['std']}")
    return Standardize(mean, std, ndim)


def _check_channel_values(name: str, given: Any, channels: int) -> list[float]:
    values = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    finite = all(type(value) in (int, float) and abs(value) < 1e30 for value in values)
    if not finite or len(values) not in (1, channels):
        raise ValueError(
            f"{name} must be one number, or a list with a number for each of the {channels} "
            f"channels, got {given!r}"
        )
    return values
