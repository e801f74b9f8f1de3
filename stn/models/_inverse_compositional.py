"""The inverse compositional STN of Lin and Lucey 2017 (arXiv 1612.03897)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stn._base.checks import check_count
from stn.models import _parts
from stn.models._parts import Classifier, Localizer, Size
from stn.nn import TransformerChain


def ic_stn(
    in_channels: int,
    size: Size,
    num_classes: int,
    *,
    iterations: int = 4,
    transform: str = "projective",
    localizer: Localizer = Localizer(widths=(16, 16), features=48),
    widths: Sequence[int] = (16, 32, 64),
    depth: int = 1,
    hidden: int = 128,
    dropout: float = 0.0,
    **layer: Any,
) -> Classifier:
    """One transformer refines its own result. Each pass samples the original image."""
    if layer.get("start") is not None:
        raise ValueError("ic_stn would apply start at every iteration, so it must be None")
    if localizer.kind == "heatmap":
        layer["start"] = 1.0  # each pass only centers; a smaller window would shrink at every one
    # Each pass sees straighter images than the last, which one set of running batch statistics
    # could not describe.
    network = localizer.maker(in_channels, size, batch_norm=False)
    transformer = _parts.transformer(in_channels, size, network, transform, **layer)
    chain = TransformerChain(transformer, repeats=check_count("iterations", iterations))
    classifier = _parts.cnn_classifier(
        in_channels, size, num_classes, widths, depth, hidden, dropout
    )
    return Classifier(in_channels, size, chain, classifier)
