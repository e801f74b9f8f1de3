"""Building blocks for the localizers and for the classifiers of the model zoo."""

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

# A callback that returns extra layers to insert after a stage of a CNN. Its arguments are the stage
# number (counted from 1), and the channel count and spatial size of the stage's output.
AfterStage = Callable[[int, int, tuple[int, ...]], list[nn.Module]]


class SpaceToDepth(nn.Module):
    """A layer that halves each spatial size by moving every 2x2 pixel block into the channels.

    Axes of odd length are first padded with zeros.

    As the first stage of a network, this layer is much cheaper than a full-size convolution
    followed by pooling. The saving matters most if the network's input comes from a spatial
    transformer, because training the transformer needs the gradient of the network's input. CPUs
    compute that gradient slowly for a convolution with one input channel.
    """

    def forward(self, input: Tensor) -> Tensor:
        ndim = input.dim() - 2
        padding = [amount for side in input.shape[:1:-1] for amount in (0, side % 2)]
        blocks = SF.pad(input, padding) if any(padding) else input
        for axis in range(ndim):
            blocks = unflatten(blocks, 2 + 2 * axis, (blocks.shape[2 + 2 * axis] // 2, 2))
        outer, inner = range(2, blocks.dim(), 2), range(3, blocks.dim(), 2)
        stacked = blocks.permute(0, *outer, *inner, 1).flatten(1 + ndim).movedim(1 + ndim, 1)
        return stacked.contiguous() if devices.is_apple(input.device) else stacked


class FlattenChannelsLast(nn.Module):
    """A layer that flattens in channels-last order, so channels-last inputs need no copy."""

    def forward(self, input: Tensor) -> Tensor:
        return channels_to_end(input).flatten(1)


def convolution(
    ndim: int, inputs: int, outputs: int, kernel: int = 3, **options: Any
) -> nn.Conv1d | nn.Conv2d | nn.Conv3d:
    """Return a 1D, 2D or 3D convolution that by default keeps the spatial size and has no bias.

    The bias is left out because a batch norm usually follows.
    """
    options = {"padding": kernel // 2, "bias": False, **options}
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[ndim - 1](inputs, outputs, kernel, **options)


def batch_norm_relu(ndim: int, channels: int) -> list[nn.Module]:
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[ndim - 1]
    return [norm(channels), nn.ReLU(inplace=True)]


def halving_pool(ndim: int) -> nn.Module:
    """Return a max pooling by 2 that rounds the size up, so that no side shrinks to 0."""
    pools = operators.MaxPool1d, operators.MaxPool2d, operators.MaxPool3d
    return pools[ndim - 1](2, ceil_mode=True)


def adaptive_average_pool(size: tuple[int, ...]) -> nn.Module:
    pools = operators.AdaptiveAvgPool1d, operators.AdaptiveAvgPool2d, operators.AdaptiveAvgPool3d
    return pools[len(size) - 1](size)


def _adaptive_max_pool(size: tuple[int, ...]) -> nn.Module:
    pools = operators.AdaptiveMaxPool1d, operators.AdaptiveMaxPool2d, operators.AdaptiveMaxPool3d
    return pools[len(size) - 1](size)


def conv_features(
    channels: int,
    size: tuple[int, ...],
    widths: Sequence[int],
    depth: int = 1,
    *,
    max_side: int = 4,
    batch_norm: bool = True,
    strided: bool = False,
    after: AfterStage | None = None,
    average: bool = False,
) -> tuple[list[nn.Module], int]:
    """Build the convolutional stages of a CNN. Each stage halves the spatial size.

    Args:
        channels: The number of input channels.
        size: The spatial size of the input.
        widths: The number of channels of each stage.
        depth: The number of convolutions in each stage.
        max_side: If a side of the final feature map exceeds `max_side + 1`, the map is max-pooled
            to at most `max_side` per side. This limits the number of weights in the next layer.
        batch_norm: Whether a batch norm follows each convolution.
        strided: Whether to halve the size with a strided convolution instead of pooling. In 2D the
            convolution then does a quarter of the work.
        after: A callback that returns extra layers to insert after a stage.
        average: Whether to reduce the final feature map to its spatial mean.

    Returns:
        A list of layers that ends by flattening, and the number of features that it outputs.
    """
    ndim = len(size)
    layers: list[nn.Module] = [SpaceToDepth()]
    channels *= 2**ndim
    for stage, width in enumerate(widths):
        for index in range(depth):
            halves = stage > 0 and index == depth - 1
            stride = 2 if halves and strided else 1
            layers.append(convolution(ndim, channels, width, bias=not batch_norm, stride=stride))
            if halves and not strided:
                # Pool before batch norm and ReLU, so that they process a quarter as many values.
                layers.append(halving_pool(ndim))
            layers += batch_norm_relu(ndim, width) if batch_norm else [nn.ReLU()]
            channels = width
        size = tuple((side + 1) // 2 for side in size)
        layers += after(stage + 1, channels, size) if after else []
    if average:
        size = (1,) * ndim
        layers.append(adaptive_average_pool(size))
    # Don't pool a feature map that exceeds `max_side` by only one pixel, because pooling would blur
    # it and barely reduce its size.
    elif max(size) > max_side + 1:
        size = tuple(min(side, max_side) for side in size)
        layers.append(_adaptive_max_pool(size))
    return [*layers, FlattenChannelsLast()], channels * math.prod(size)


def dense_layers(features: int, widths: Sequence[int]) -> list[nn.Module]:
    """Return a linear layer, a layer norm and a ReLU for each width in `widths`.

    Layer norm is used because batch norm cannot train on a batch with a single feature vector.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((features, *widths)):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return layers
