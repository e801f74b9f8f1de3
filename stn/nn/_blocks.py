"""Small networks that the localizers and the zoo's classifiers are made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

import stn.functional as SF
from stn._base import devices
from stn.geometry._numerics import channels_to_end, unflatten
from stn.nn import operators

# Layers to put after a stage, given its number from 1, and its output's channels and size.
AfterStage = Callable[[int, int, tuple[int, ...]], list[nn.Module]]


class Fold(nn.Module):
    """Halves each side by moving every 2x2 block into the channels. Odd sides gain a zero.

    As a first stage this is far cheaper than a convolution at full size and a pooling: CPUs are
    slow at the input gradient of a one-channel convolution, which a transformer in front needs.
    """

    def forward(self, input: Tensor) -> Tensor:
        ndim = input.dim() - 2
        padding = [amount for side in input.shape[:1:-1] for amount in (0, side % 2)]
        blocks = SF.pad(input, padding) if any(padding) else input
        for axis in range(ndim):
            blocks = unflatten(blocks, 2 + 2 * axis, (blocks.shape[2 + 2 * axis] // 2, 2))
        outer, inner = range(2, blocks.dim(), 2), range(3, blocks.dim(), 2)
        folded = blocks.permute(0, *outer, *inner, 1).flatten(1 + ndim).movedim(1 + ndim, 1)
        return folded.contiguous() if devices.is_apple(input.device) else folded


class FlattenChannelsLast(nn.Module):
    """Flattens in the order in which the convolutions left the values, which needs no copy."""

    def forward(self, input: Tensor) -> Tensor:
        return channels_to_end(input).flatten(1)


def convolution(
    ndim: int, inputs: int, outputs: int, kernel: int = 3, **options: Any
) -> nn.Conv2d | nn.Conv3d:
    """By default it keeps the size, and leaves the bias to the batch norm that follows."""
    options = {"padding": kernel // 2, "bias": False, **options}
    return (nn.Conv2d if ndim == 2 else nn.Conv3d)(inputs, outputs, kernel, **options)


def activation(ndim: int, channels: int) -> list[nn.Module]:
    return [(nn.BatchNorm2d if ndim == 2 else nn.BatchNorm3d)(channels), nn.ReLU(inplace=True)]


def halve(ndim: int) -> nn.Module:
    """Max pooling by 2 that rounds up, so it never runs out of pixels."""
    return (operators.MaxPool2d if ndim == 2 else operators.MaxPool3d)(2, ceil_mode=True)


def average_to(size: tuple[int, ...]) -> nn.Module:
    return (operators.AdaptiveAvgPool2d if len(size) == 2 else operators.AdaptiveAvgPool3d)(size)


def conv_features(
    channels: int,
    size: tuple[int, ...],
    widths: Sequence[int],
    depth: int = 1,
    *,
    limit: int = 4,
    batch_norm: bool = True,
    strided: bool = False,
    after: AfterStage | None = None,
    average: bool = False,
) -> tuple[list[nn.Module], int]:
    """Stages of `depth` convolutions that each halve the size, and how many features result.

    A large last map is pooled to `limit` a side, which bounds the next layer's weights. With
    `average`, it is reduced to its mean.
    `strided` halves by the convolution's stride instead of by pooling, for a quarter of the work.
    """
    ndim = len(size)
    layers: list[nn.Module] = [Fold()]
    channels *= 2**ndim
    for stage, width in enumerate(widths):
        for index in range(depth):
            halves = stage > 0 and index == depth - 1
            stride = 2 if halves and strided else 1
            layers.append(convolution(ndim, channels, width, bias=not batch_norm, stride=stride))
            if halves and not strided:
                # Pooling first leaves batch norm and ReLU a quarter of the work.
                layers.append(halve(ndim))
            layers += activation(ndim, width) if batch_norm else [nn.ReLU()]
            channels = width
        size = tuple((side + 1) // 2 for side in size)
        layers += after(stage + 1, channels, size) if after else []
    if average:
        size = (1,) * ndim
        layers.append(average_to(size))
    elif max(size) > limit + 1:  # pooling one row away would blur all the others
        size = tuple(min(side, limit) for side in size)
        pool = operators.AdaptiveMaxPool2d if ndim == 2 else operators.AdaptiveMaxPool3d
        layers.append(pool(size))
    return [*layers, FlattenChannelsLast()], channels * math.prod(size)


def dense_layers(features: int, widths: Sequence[int]) -> list[nn.Module]:
    """Linear layers with ReLU. Layer norm, unlike batch norm here, trains on a batch of one."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((features, *widths)):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return layers
