"""Ready localizers. Each takes any input size and states its `out_features`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, as_size, check_count, check_counts, check_ndim
from stn._base.sizes import surely_equal
from stn.geometry.transforms.fields import resize
from stn.nn import _blocks


class _Resizing(nn.Module):
    """Averages the input to a fixed size, then runs `layers` on it."""

    def __init__(self, size: tuple[int, ...], layers: list[nn.Module], out_features: int) -> None:
        super().__init__()
        self.size = size
        self.out_features = out_features
        self.pool = _blocks.average_to(size)
        self.layers = nn.Sequential(*layers)

    def forward(self, input: Tensor) -> Tensor:
        return self.layers(input if surely_equal(input.shape[2:], self.size) else self.pool(input))


class ConvLocalizer(_Resizing):
    """A small convolutional network that returns features (N, `features`).

    Args:
        in_channels: of the input.
        ndim: 2 for images, 3 for volumes.
        widths: channels of each convolution. Each halves the size.
        features: how many features to return.
        size: the input is averaged to this size first, so the cost doesn't grow with it.
        batch_norm: turn it off if the localizer is called several times per forward pass.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (16, 32),
        features: int = 64,
        *,
        size: SizeLike = 24,
        ndim: int = 2,
        batch_norm: bool = True,
    ) -> None:
        sides = as_size("size", size, check_ndim(ndim))
        layers, flat = _blocks.conv_features(
            check_count("in_channels", in_channels),
            sides,
            check_counts("widths", widths),
            limit=8,
            batch_norm=batch_norm,
            strided=True,
        )
        layers += _blocks.dense_layers(flat, [check_count("features", features)])
        super().__init__(sides, [*layers, _Damp(features)], features)


class MLPLocalizer(_Resizing):
    """A fully connected network that returns features (N, `widths[-1]`).

    Args:
        in_channels: of the input.
        ndim: 2 for images, 3 for volumes.
        widths: units of each hidden layer.
        size: the input is averaged to this size first.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (32, 32, 32),
        *,
        size: SizeLike = 24,
        ndim: int = 2,
    ) -> None:
        sides = as_size("size", size, check_ndim(ndim))
        widths = check_counts("widths", widths)
        flat = check_count("in_channels", in_channels) * math.prod(sides)
        layers = [nn.Flatten(), *_blocks.dense_layers(flat, widths), _Damp(widths[-1])]
        super().__init__(sides, layers, widths[-1])


class HeatmapLocalizer(_Resizing):
    """Finds an object wherever it is. It returns a map (N, `widths[-1]`, *spatial).

    A `SpatialTransformer` scores each position of that map, centers its window on the
    scores' centroid, and reads the rest of its transform from the features there. The window
    starts at a third of the input's side, unless the layer has a `start`.

    Args:
        in_channels: of the input.
        ndim: 2 for images, 3 for volumes.
        widths: channels of each convolution. The size is halved while it is over 16. Two more
            of the last width follow, to see the surroundings.
        size: the input is averaged to this size first; by default 64, or 32 for volumes. The
            object should still be a few pixels wide there.
        batch_norm: turn it off if the localizer is called several times per forward pass.

    Examples:
        >>> from stn.nn import SpatialTransformer
        >>> layer = SpatialTransformer(HeatmapLocalizer(3), "attention", size=32)
        >>> layer(torch.rand(2, 3, 480, 640)).shape
        torch.Size([2, 3, 32, 32])
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (16, 32),
        *,
        size: SizeLike | None = None,
        ndim: int = 2,
        batch_norm: bool = True,
    ) -> None:
        sides = as_size("size", {2: 64, 3: 32}[check_ndim(ndim)] if size is None else size, ndim)
        widths = check_counts("widths", widths)
        channels, longest = check_count("in_channels", in_channels), max(sides)
        layers: list[nn.Module] = []
        if longest > 16:
            layers.append(_blocks.Fold())
            channels, longest = channels * 2**ndim, -(-longest // 2)
        for index, width in enumerate((*widths, widths[-1], widths[-1])):
            stride = 2 if index < len(widths) and longest > 16 else 1
            gap = 2 if index > len(widths) else 1
            options = {"stride": stride, "dilation": gap, "padding": gap, "bias": not batch_norm}
            layers.append(_blocks.convolution(ndim, channels, width, **options))
            layers += _blocks.activation(ndim, width) if batch_norm else [nn.ReLU()]
            channels, longest = width, -(-longest // stride)
        super().__init__(sides, layers, channels)


class _Damp(nn.Module):
    """Gives normalized features the length of 16 of them, however many there are.

    Adam moves every weight of the head by the learning rate at each step. Undamped, a wide
    localizer would throw the window off the image within the first steps.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.factor = (16 / features) ** 0.5

    def forward(self, input: Tensor) -> Tensor:
        return input * self.factor


class UNetLocalizer(nn.Module):
    """A U-Net that returns a map (N, `widths[0]`, *spatial), for fields and polar origins.

    Args:
        in_channels: of the input.
        ndim: 2 for images, 3 for volumes.
        widths: channels at each level; each level has half the size of the one before.
        stride: the map's size is the input's over this, rounded up.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (16, 32, 32),
        *,
        stride: int = 2,
        ndim: int = 2,
    ) -> None:
        super().__init__()
        check_ndim(ndim)
        widths = check_counts("widths", widths)
        self.out_features = widths[0]

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            kernel = max(3, stride | 1)
            layer = _blocks.convolution(ndim, inputs, outputs, kernel, stride=stride)
            return nn.Sequential(layer, *_blocks.activation(ndim, outputs))

        levels = list(itertools.pairwise(widths))
        self.first = block(
            check_count("in_channels", in_channels), widths[0], check_count("stride", stride)
        )
        self.down = nn.ModuleList(block(fine, coarse, 2) for fine, coarse in levels)
        self.up = nn.ModuleList(block(fine + coarse, fine) for fine, coarse in reversed(levels))

    def forward(self, input: Tensor) -> Tensor:
        features = self.first(input)
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            skip = skips.pop()
            features = up(torch.cat([skip, resize(features, tuple(skip.shape[2:]))], dim=1))
        return features
