"""The inverse compositional STN of Lin and Lucey 2017 (arXiv 1612.03897)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stn._base.checks import check_count
from stn.models import _parts
from stn.models._own_parts import Part
from stn.models._parts import Classifier, Localizer, Size
from stn.nn import TransformerChain


def ic_stn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    iterations: int = 4,
    transform: Part = "projective",
    localizer: Localizer = Localizer(widths=(16, 16), features=48),
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 1,
    hidden: int = 128,
    dropout: float = 0.0,
    **layer: Any,
) -> Classifier:
    """Build a classifier whose transformer refines its own mapping `iterations` times.

    Each iteration samples from the original image.
    """
    if layer.get("start") is not None:
        raise ValueError(
            "ic_stn does not support the option `start`, because the initial crop would be applied "
            f"again at every iteration; set start to None, got {layer['start']!r}"
        )
    if localizer.kind == "heatmap":
        # With a heat map localizer, the transformer normally zooms in on a third of the image's
        # width and height. Here, that zoom would be repeated at every iteration. So set the size of
        # the initial crop to 1.0, which is the whole image. Each iteration then centers the object
        # without that zoom.
        layer["start"] = 1.0
    # Build the localizer without batch norm. Each iteration sees better aligned images than the
    # previous one, so one set of running statistics would not suit all iterations.
    make_localizer = localizer.factory(in_channels, size, batch_norm=False)
    transformer = _parts.transformer(in_channels, size, make_localizer, transform, **layer)
    chain = TransformerChain(transformer, repeats=check_count("iterations", iterations))
    classifier = _parts.cnn_classifier(
        in_channels, size, num_classes, widths, depth, hidden, dropout
    )
    return Classifier(in_channels, size, chain, classifier)
