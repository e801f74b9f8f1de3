"""The polar transformer network of Esteves et al. 2018 (arXiv 1709.01889)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, as_size, check_count, check_counts
from stn.geometry import Polar
from stn.geometry._numerics import constant
from stn.geometry.coordinates import axis_positions
from stn.models import _parts
from stn.models._own_parts import Options, Part, own_localizer
from stn.models._parts import Classifier, Size
from stn.nn import AdaptiveAvgPool2d, CircularPad2d, SpatialTransformer, UNetLocalizer, _blocks


class _AppendAngleChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        count, _, rows, columns = images.shape
        angles = constant(_angle_channels, rows, like=images).expand(count, 2, rows, columns)
        return torch.cat([images, angles], dim=1)


def _angle_channels(rows: int) -> Tensor:
    angles = math.pi * axis_positions(rows, False)[:, None]
    return torch.stack([angles.cos(), angles.sin()]) / 4


def polar(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    glimpse_size: SizeLike = (32, 16),
    min_radius: float = 0.1,
    max_radius: float = 1.0,
    oriented: bool = False,
    localizer: Part | None = None,
    localizer_options: Options = None,
    localizer_widths: Sequence[int] = (8, 16),
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 2,
    dropout: float = 0.0,
    bounds: float | None = None,
    penalties: Mapping[str, float] | None = None,
) -> Classifier:
    """Build a classifier that resamples the image in log-polar coordinates to ignore rotation.

    Rotating the image only shifts the rows of the log-polar image, and the classifier averages over
    the rows. The model therefore cannot tell a 6 from a 9. With `oriented`, it can, because the
    classifier also receives the angle of each row.
    """
    _parts.require_images("polar", size)
    own = own_localizer(localizer, localizer_options, in_channels, size)
    unet_widths = check_counts("localizer_widths", localizer_widths)
    transformer = SpatialTransformer(
        own() if own else UNetLocalizer(in_channels, unet_widths),
        Polar(min_radius=min_radius, max_radius=max_radius),
        as_size("glimpse_size", glimpse_size, 2),
        bounds=bounds,
        penalties=penalties,
    )
    layers: list[nn.Module] = [_AppendAngleChannels()] if oriented else []
    channels = in_channels + 2 * bool(oriented)
    for stage, width in enumerate(check_counts("widths", widths)):
        if stage:
            layers.append(_blocks.halving_pool(2))
        for _ in range(check_count("depth", depth)):
            # Pad the rows circularly, because the angle is periodic. The columns (radii) get zero
            # padding.
            layers.append(CircularPad2d((0, 0, 1, 1)))
            layers.append(_blocks.convolution(2, channels, width, padding=(0, 1)))
            layers += _blocks.batch_norm_relu(2, width)
            channels = width
    layers += [AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)]
    classifier = nn.Sequential(*layers, nn.Linear(channels, num_classes))
    return Classifier(in_channels, size, transformer, classifier)
