"""The recurrent spatial transformer of Sønderby et al. 2015 (arXiv 1509.05329)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, as_size, check_count
from stn.models import _parts
from stn.models._parts import Localizer, Size


class _Scanner(nn.Module):
    """Encodes the image once, then runs a GRU on the code to give one state per step."""

    def __init__(self, encoder: nn.Module, features: int, steps: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.cell = nn.GRUCell(features, features)
        self.features = features
        self.steps = steps

    def forward(self, images: Tensor) -> list[Tensor]:
        code = self.encoder(images)
        states = [torch.zeros_like(code)]
        for _ in range(self.steps):
            states.append(self.cell(code, states[-1]))
        # Damped as a localizer's features are, or the glimpses leave the image at once.
        return [state * 2 * self.features**-0.5 for state in states[1:]]


class RecurrentTransformer(_parts.Model):
    """Takes one glimpse per step, and classifies each with the same CNN.

    A heat-map localizer needs no GRU: what it carries from step to step is where it has looked.
    """

    task = "sequence"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        steps: int = 3,
        transform: str = "affine",
        glimpse_size: SizeLike = 24,
        localizer: Localizer = Localizer(features=128),
        widths: Sequence[int] = (16, 32, 64),
        depth: int = 1,
        hidden: int = 128,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        view = as_size("glimpse_size", glimpse_size, len(size))
        encoder = localizer.maker(in_channels, size)
        check_count("steps", steps)
        self.localizer = None
        if localizer.kind == "heatmap":
            layer["glimpses"] = steps
        else:
            self.localizer = _Scanner(encoder(), localizer.features, steps)
            encoder, layer["features"] = nn.Identity, localizer.features
        self.transformer = _parts.transformer(in_channels, view, encoder, transform, **layer)
        if self.transformer.transform.shape is None:
            raise ValueError(f"recurrent_st has no map to give to transform={transform!r}")
        self.classifier = _parts.EachGlimpse(
            _parts.cnn_classifier(in_channels, view, num_classes, widths, depth, hidden, dropout)
        )

    def readers(self) -> list[str]:
        return super().readers() if self.localizer is None else ["localizer", "classifier"]

    def answer(self, images: Tensor) -> Tensor:
        if self.localizer is None:
            return self.classifier(self.transformer(images))
        glimpses = [self.transformer(images, state) for state in self.localizer(images)]
        return self.classifier(torch.stack(glimpses, dim=1))
