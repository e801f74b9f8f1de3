"""The recurrent spatial transformer of Sønderby et al. 2015 (arXiv 1509.05329)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, as_size, check_count
from stn.models import _parts
from stn.models._own_parts import Part
from stn.models._parts import Localizer, Size


class _RecurrentLocalizer(nn.Module):
    """A localizer that encodes the image once, runs a GRU `steps` times, and returns all states."""

    def __init__(self, encoder: nn.Module, features: int, steps: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.cell = nn.GRUCell(features, features)
        self.features = features
        self.steps = steps

    def forward(self, images: Tensor) -> list[Tensor]:
        encoding = self.encoder(images)
        if encoding.dim() > 2:  # The user's own localizer may return a feature map.
            encoding = encoding.flatten(2).mean(2)
        states = [torch.zeros_like(encoding)]
        for _ in range(self.steps):
            states.append(self.cell(encoding, states[-1]))
        # Scale the states down, as the built-in localizers do with their features. With larger
        # values, the first training steps would move the predicted crops outside the image.
        return [state * 2 * self.features**-0.5 for state in states[1:]]


class RecurrentTransformer(_parts.Model):
    """A model that samples `steps` warped crops from an image, and classifies them with one CNN.

    By default, a GRU decides where each crop is taken. If the localizer predicts a heat map, the
    model has no GRU. All crops are then placed with the heat map, and each crop avoids the
    positions of the earlier ones.
    """

    task = "sequence"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        steps: int = 3,
        transform: Part = "affine",
        glimpse_size: SizeLike = 24,
        localizer: Localizer = Localizer(features=128),
        widths: Sequence[int] = (16, 32, 64),
        depth: int = 1,
        hidden: int = 128,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        crop_size = as_size("glimpse_size", glimpse_size, len(size))
        encoder = localizer.factory(in_channels, size)
        check_count("steps", steps)
        self.localizer = None
        if localizer.kind == "heatmap":
            layer["glimpses"] = steps
        else:
            network: Any = encoder()
            self.localizer = _RecurrentLocalizer(network, network.out_features, steps)
            encoder, layer["features"] = nn.Identity, network.out_features
        self.transformer = _parts.transformer(in_channels, crop_size, encoder, transform, **layer)
        if self.transformer.transform.shape is None:
            raise ValueError(
                f"transform={transform!r} needs a feature map, which recurrent_st does not "
                "provide; choose another transform, such as 'affine'"
            )
        self.classifier = _parts.EachGlimpse(
            _parts.cnn_classifier(
                in_channels, crop_size, num_classes, widths, depth, hidden, dropout
            )
        )

    def normalized_submodules(self) -> list[str]:
        return (
            super().normalized_submodules()
            if self.localizer is None
            else ["localizer", "classifier"]
        )

    def compute_outputs(self, images: Tensor) -> Tensor:
        if self.localizer is None:
            return self.classifier(self.transformer(images))
        glimpses = [self.transformer(images, state) for state in self.localizer(images)]
        return self.classifier(torch.stack(glimpses, dim=1))
