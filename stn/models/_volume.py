"""A 3D transformer in front of a 2D classifier, from the appendix of Jaderberg et al."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from stn._base.checks import SizeLike
from stn.models import _parts
from stn.models._own_parts import Part
from stn.models._parts import Classifier, Localizer, Size


class _SumOverDepth(nn.Module):
    def forward(self, volumes: Tensor) -> Tensor:
        return volumes.sum(2)


@_parts.traits(angle=False, views=False, ndim=3)
def st_3d(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    transform: Part = "affine",
    glimpse_size: SizeLike | None = None,
    localizer: Localizer = Localizer(widths=(8, 16), input_size=15),
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 1,
    hidden: int = 128,
    dropout: float = 0.0,
    **layer: Any,
) -> Classifier:
    """Build a 3D transformer, followed by a sum over depth and a 2D CNN.

    The transformer learns to rotate the volume so that its 2D projection is easy to classify.
    """
    crop_size = _parts.glimpse_size(size, glimpse_size, localizer.kind)
    make_localizer = localizer.factory(in_channels, size)
    transformer = _parts.transformer(in_channels, crop_size, make_localizer, transform, **layer)
    classifier = _parts.cnn_classifier(
        in_channels, crop_size[1:], num_classes, widths, depth, hidden, dropout
    )
    return Classifier(in_channels, size, transformer, nn.Sequential(_SumOverDepth(), *classifier))
