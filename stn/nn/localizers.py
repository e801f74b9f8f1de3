"""Ready-made localizers. Each accepts any input size and has an `out_features` attribute."""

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


def _pooled_size(size: SizeLike | None, ndim: int, image: int, volume: int) -> tuple[int, ...]:
    """Return `size` as a checked tuple, or a default size if it is None.

    The default side is 128 in 1D, `image` in 2D and `volume` in 3D.
    """
    default = (128, image, volume)[check_ndim(ndim) - 1]
    return as_size("size", default if size is None else size, ndim)


class _FixedSizeLocalizer(nn.Module):
    """A base class that average-pools its input to a fixed size and then applies `layers`."""

    def __init__(self, size: tuple[int, ...], layers: list[nn.Module], out_features: int) -> None:
        super().__init__()
        self.size = size
        self.out_features = out_features
        self.pool = _blocks.adaptive_average_pool(size)
        self.layers = nn.Sequential(*layers)

    def forward(self, input: Tensor) -> Tensor:
        return self.layers(input if surely_equal(input.shape[2:], self.size) else self.pool(input))


class ConvLocalizer(_FixedSizeLocalizer):
    """A small convolutional localizer that returns a feature vector for each image.

    It maps an input (N, C, *spatial) of any size to features (N, `features`).

    Args:
        in_channels: The number of channels of the input.
        widths: The number of channels of each convolutional stage. Each stage halves the
            spatial size.
        features: The length of the feature vector.
        size: The size in pixels to which the input is average-pooled first, so that the cost of the
            network does not grow with the input size. The default is 24 for images and volumes, and
            128 for signals.
        ndim: 1 for signals, 2 for images, 3 for volumes.
        batch_norm: Whether to use batch norm. Disable it if the localizer runs on several different
            inputs in one forward pass, because one set of running statistics cannot fit them all.

    Examples:
        >>> import torch
        >>> from stn.nn import ConvLocalizer
        >>> ConvLocalizer(3)(torch.rand(2, 3, 48, 64)).shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (16, 32),
        features: int = 64,
        *,
        size: SizeLike | None = None,
        ndim: int = 2,
        batch_norm: bool = True,
    ) -> None:
        sides = _pooled_size(size, ndim, image=24, volume=24)
        layers, flat = _blocks.conv_features(
            check_count("in_channels", in_channels),
            sides,
            check_counts("widths", widths),
            max_side=8,
            batch_norm=batch_norm,
            strided=True,
        )
        layers += _blocks.dense_layers(flat, [check_count("features", features)])
        super().__init__(sides, [*layers, _ScaleFeatures(features)], features)


class MLPLocalizer(_FixedSizeLocalizer):
    """A fully connected localizer that returns a feature vector for each image.

    It maps an input (N, C, *spatial) of any size to features (N, `widths[-1]`).

    Args:
        in_channels: The number of channels of the input.
        widths: The number of units in each hidden layer.
        size: The size in pixels to which the input is average-pooled first. The default is 24 for
            images and volumes, and 128 for signals.
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.nn import MLPLocalizer
        >>> MLPLocalizer(1)(torch.rand(2, 1, 28, 28)).shape
        torch.Size([2, 32])
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (32, 32, 32),
        *,
        size: SizeLike | None = None,
        ndim: int = 2,
    ) -> None:
        sides = _pooled_size(size, ndim, image=24, volume=24)
        widths = check_counts("widths", widths)
        flat = check_count("in_channels", in_channels) * math.prod(sides)
        layers = [nn.Flatten(), *_blocks.dense_layers(flat, widths), _ScaleFeatures(widths[-1])]
        super().__init__(sides, layers, widths[-1])


class HeatmapLocalizer(_FixedSizeLocalizer):
    """A fully convolutional localizer, for an object that may be anywhere in the image.

    It maps an input (N, C, *spatial) of any size to a small feature map with `widths[-1]` channels.
    A `SpatialTransformer` scores each position of that map to get a heat map. The transformer
    centers its window (the region that it samples) on the heat map's centroid, and predicts the
    rest of its transform from the features at that position. Before training, the window's side is
    one third of the input's side, unless you set the transformer's `start`.

    Args:
        in_channels: The number of channels of the input.
        widths: The number of channels of each convolution. Each of these convolutions halves the
            map's size if its longest side is still above 16. Two more convolutions with
            `widths[-1]` channels follow, to enlarge the receptive field.
        size: The size in pixels to which the input is average-pooled first. The default is 128 for
            signals, 64 for images and 32 for volumes. The object should still be a few pixels wide
            at this size.
        ndim: 1 for signals, 2 for images, 3 for volumes.
        batch_norm: Whether to use batch norm. Disable it if the localizer runs on several different
            inputs in one forward pass, because one set of running statistics cannot fit them all.

    Examples:
        >>> import torch
        >>> from stn.nn import HeatmapLocalizer, SpatialTransformer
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
        sides = _pooled_size(size, ndim, image=64, volume=32)
        widths = check_counts("widths", widths)
        channels, longest = check_count("in_channels", in_channels), max(sides)
        layers: list[nn.Module] = []
        if longest > 16:
            layers.append(_blocks.SpaceToDepth())
            channels, longest = channels * 2**ndim, -(-longest // 2)
        for index, width in enumerate((*widths, widths[-1], widths[-1])):
            stride = 2 if index < len(widths) and longest > 16 else 1
            dilation = 2 if index > len(widths) else 1
            options = {
                "stride": stride,
                "dilation": dilation,
                "padding": dilation,
                "bias": not batch_norm,
            }
            layers.append(_blocks.convolution(ndim, channels, width, **options))
            layers += _blocks.batch_norm_relu(ndim, width) if batch_norm else [nn.ReLU()]
            channels, longest = width, -(-longest // stride)
        super().__init__(sides, layers, channels)


class _ScaleFeatures(nn.Module):
    """A layer that multiplies normalized features by `sqrt(16 / features)`.

    The feature vector then has about the same norm for any number of features. At each step, Adam
    changes every weight of the following linear layer by about the learning rate, so more features
    cause a larger change in that layer's output. Without the scaling, a localizer with many
    features would move the sampled region off the image within the first few steps.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.factor = (16 / features) ** 0.5

    def forward(self, input: Tensor) -> Tensor:
        return input * self.factor


class UNetLocalizer(nn.Module):
    """A U-Net localizer that returns a feature map, for flow fields and the `Polar` transform.

    Args:
        in_channels: The number of channels of the input.
        widths: The number of channels at each level. Each level has half the size of the previous
            one.
        stride: The downsampling factor from the input to the feature map. Sizes are rounded up.
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.nn import UNetLocalizer
        >>> UNetLocalizer(1)(torch.rand(2, 1, 48, 64)).shape
        torch.Size([2, 16, 24, 32])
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
            return nn.Sequential(layer, *_blocks.batch_norm_relu(ndim, outputs))

        levels = list(itertools.pairwise(widths))
        self.first = block(
            check_count("in_channels", in_channels), widths[0], check_count("stride", stride)
        )
        self.down = nn.ModuleList(block(fine, coarse, 2) for fine, coarse in levels)
        self.up = nn.ModuleList(block(fine + coarse, fine) for fine, coarse in reversed(levels))

    def forward(self, input: Tensor) -> Tensor:
        """Compute the feature map.

        Args:
            input: A tensor of shape (N, C, *spatial), of any spatial size.

        Returns:
            A map with `widths[0]` channels, whose sides are those of `input` divided by `stride`.
        """
        features = self.first(input)
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            skip = skips.pop()
            features = up(torch.cat([skip, resize(features, tuple(skip.shape[2:]))], dim=1))
        return features
