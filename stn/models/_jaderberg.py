"""The networks of Jaderberg et al. 2015 (arXiv 1506.02025), with normalization layers added."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, check_count, check_counts
from stn.models import _parts
from stn.models._own_parts import Options, Part, own_localizer
from stn.models._parts import Classifier, Localizer, Size
from stn.nn import ConvLocalizer, MLPLocalizer, SpatialTransformer, TransformerChain
from stn.nn.penalties import as_penalties


def fcn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    widths: Sequence[int] = (192, 192),
    dropout: float = 0.0,
    steps: int | None = None,
) -> Classifier:
    """Build the fully connected baseline classifier, which has no transformer."""
    outputs = _parts.logit_count(num_classes, steps)
    classifier = _parts.fcn_classifier(in_channels, size, outputs, widths, dropout)
    return Classifier(in_channels, size, None, classifier, steps)


def cnn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 1,
    hidden: int = 128,
    average: bool = False,
    dropout: float = 0.0,
    steps: int | None = None,
) -> Classifier:
    """Build the convolutional baseline: the classifier of `st_cnn` without a transformer."""
    outputs = _parts.logit_count(num_classes, steps)
    classifier = _parts.cnn_classifier(
        in_channels, size, outputs, widths, depth, hidden, dropout, average=average
    )
    return Classifier(in_channels, size, None, classifier, steps)


def st_fcn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    transform: Part = "affine",
    glimpse_size: SizeLike | None = None,
    localizer: Part | None = None,
    localizer_options: Options = None,
    localizer_widths: Sequence[int] = (32, 32, 32),
    localizer_size: SizeLike | None = None,
    widths: Sequence[int] = (192, 192),
    dropout: float = 0.0,
    steps: int | None = None,
    **layer: Any,
) -> Classifier:
    """Build a spatial transformer, followed by the same classifier as in the `fcn` model.

    By default, the transformer's localizer is a fully connected network.
    """
    crop_size = _parts.glimpse_size(size, glimpse_size)
    own = own_localizer(localizer, localizer_options, in_channels, size)
    built_in = functools.partial(
        MLPLocalizer,
        in_channels,
        check_counts("localizer_widths", localizer_widths),
        size=_parts.localizer_size(size, localizer_size),
        ndim=len(size),
    )
    transformer = _parts.transformer(in_channels, crop_size, own or built_in, transform, **layer)
    outputs = _parts.logit_count(num_classes, steps)
    classifier = _parts.fcn_classifier(in_channels, crop_size, outputs, widths, dropout)
    return Classifier(in_channels, size, transformer, classifier, steps)


def st_cnn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    transform: Part = "affine",
    glimpse_size: SizeLike | None = None,
    localizer: Localizer = Localizer(),
    refine: Part | None = None,
    inner: Sequence[int] | None = None,
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 1,
    hidden: int = 128,
    average: bool = False,
    dropout: float = 0.0,
    steps: int | None = None,
    **layer: Any,
) -> Classifier:
    """Build a spatial transformer with a CNN localizer, followed by the `cnn` model's layers.

    `refine` names the transform of an optional second transformer, whose localizer sees the output
    of the first. The two mappings are composed. A second transformer helps because the angle of an
    object is much easier to estimate once the object is centered.

    `inner` lists stages of the classifier, counted from 1. An affine transformer is inserted after
    each of these stages to warp its feature map.
    """
    crop_size = _parts.glimpse_size(size, glimpse_size, localizer.kind)
    make_localizer = localizer.factory(in_channels, size)
    first = _parts.transformer(in_channels, crop_size, make_localizer, transform, **layer)
    transformer: nn.Module = first
    layer = _parts.refinement_options(layer)
    if refine is not None:
        make_localizer = localizer.for_refinement().factory(in_channels, crop_size)
        second = _parts.transformer(in_channels, crop_size, make_localizer, refine, **layer)
        transformer = TransformerChain(first, second)
    stages = check_counts("inner", inner) if inner not in (None, [], ()) else ()
    if max(stages, default=0) > len(check_counts("widths", widths)):
        raise ValueError(f"inner must list stages from 1 to {len(widths)}, got {list(stages)}")

    def after(stage: int, channels: int, sides: Size) -> list[nn.Module]:
        if stage not in stages:
            return []
        small = _parts.localizer_size(sides, None, 8)
        network = ConvLocalizer(channels, localizer.widths[:1], 32, size=small, ndim=len(size))
        penalties = replace(as_penalties(layer.get("penalties")), equivariance=0.0)
        return [
            SpatialTransformer(network, ndim=len(size), padding_mode="border", penalties=penalties)
        ]

    outputs = _parts.logit_count(num_classes, steps)
    classifier = _parts.cnn_classifier(
        in_channels, crop_size, outputs, widths, depth, hidden, dropout, after, average
    )
    return Classifier(in_channels, size, transformer, classifier, steps)


def multi_st(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    glimpses: int = 2,
    separate: bool = False,
    transform: Part = "affine",
    glimpse_size: SizeLike | None = None,
    localizer: Localizer = Localizer(widths=(32, 32), features=96),
    widths: Sequence[int] = (32, 48, 64),
    depth: int = 1,
    hidden: int = 192,
    dropout: float = 0.0,
    **layer: Any,
) -> Classifier:
    """Build a classifier of several warped crops (glimpses), all predicted by one localizer.

    By default the glimpses are concatenated along the channels, and one CNN classifies them.

    If `separate` is true, the input's channels are instead split into one group per glimpse. The
    same transformer and CNN process each group separately, and dense layers then combine the
    results.
    """
    crop_size = _parts.glimpse_size(size, glimpse_size, localizer.kind)
    check_count("glimpses", glimpses)
    if separate and in_channels % glimpses:
        raise ValueError(
            f"with separate=true, in_channels must be a multiple of glimpses={glimpses}, "
            f"got {in_channels}"
        )
    channels = in_channels // glimpses if separate else in_channels
    make_localizer = localizer.factory(channels, size)
    transformer = _parts.transformer(
        channels,
        crop_size,
        make_localizer,
        transform,
        glimpses=None if separate else glimpses,
        **layer,
    )
    if not separate:
        stacked = glimpses * channels
        body = _parts.cnn_classifier(
            stacked, crop_size, num_classes, widths, depth, hidden, dropout
        )
        return Classifier(in_channels, size, transformer, nn.Sequential(nn.Flatten(1, 2), *body))
    body = _parts.cnn_classifier(channels, crop_size, hidden, widths, depth, hidden, dropout)
    head = _parts.dense_classifier(glimpses * hidden, [hidden], dropout, num_classes)
    classifier = nn.Sequential(_parts.EachGlimpse(body), nn.Flatten(), *head)
    model = Classifier(in_channels, size, _EachGroup(transformer, glimpses), classifier)
    model.channel_groups = glimpses
    return model


class _EachGroup(nn.Module):
    """A module that warps each group of channels separately, by calling `layer` on it.

    It maps (N, groups * C, ...) to (N, groups, C, ...).
    """

    def __init__(self, layer: nn.Module, groups: int) -> None:
        super().__init__()
        self.layer = layer
        self.groups = groups

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.layer(part) for part in images.chunk(self.groups, 1)], dim=1)
