"""Small networks that the localisers and the zoo's classifiers are made of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stn.nn import operators


def convolution(
    ndim: int, inputs: int, outputs: int, kernel: int = 3, **options: Any
) -> nn.Conv2d | nn.Conv3d:
    """By default it keeps the size, and leaves the bias to the batch norm that follows."""
    options = {"padding": kernel // 2, "bias": False, **options}
    if ndim == 3:
        return nn.Conv3d(inputs, outputs, kernel, **options)
    # Weights in channels_last make the activations so too, which oneDNN and cuDNN run fastest.
    layer = nn.Conv2d(inputs, outputs, kernel, **options)
    layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return layer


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
    limit: int = 4,
    batch_norm: bool = True,
) -> tuple[list[nn.Module], int]:
    """Stages of `depth` convolutions and a pooling, flattened, and how many features result.

    The last map is pooled to at most `limit` a side, which bounds the next layer's weights.
    """
    ndim = len(size)
    layers: list[nn.Module] = []
    for stage, width in enumerate(widths):
        for index in range(depth):
            # With few input channels a wide kernel costs little.
            kernel = 5 if ndim == 2 and stage == index == 0 else 3
            layers.append(convolution(ndim, channels, width, kernel, bias=not batch_norm))
            if index == depth - 1:
                # Pooling first leaves batch norm and ReLU a quarter of the work.
                layers.append(halve(ndim))
            layers += activation(ndim, width) if batch_norm else [nn.ReLU()]
            channels = width
        size = tuple((side + 1) // 2 for side in size)
    if max(size) > limit:
        size = tuple(min(side, limit) for side in size)
        pool = operators.AdaptiveMaxPool2d if ndim == 2 else operators.AdaptiveMaxPool3d
        layers.append(pool(size))
    return [*layers, nn.Flatten()], channels * math.prod(size)


def dense_layers(features: int, widths: Sequence[int]) -> list[nn.Module]:
    """Linear layers with ReLU. Layer norm, unlike batch norm here, trains on a batch of one."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((features, *widths)):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return layers
