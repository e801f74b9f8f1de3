"""Aligning an object to its mean shape, and placing its points in the aligned view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, check_number
from stn.geometry import Mapping, MatrixMapping
from stn.geometry._numerics import unflatten
from stn.models import _parts
from stn.models._parts import Localizer, Size

_REACH = 0.05  # of the glimpse's units, for an output of 1: aligned points have little way to go


@_parts.traits(views=False)
class AlignedPoints(_parts.Model):
    """Returns normalized points (N, stages, points, 2), of which the last stage's are the answer.

    The earlier stages are the mean shape as each transformer places it, so that a loss on them
    teaches the transformers to align. `num_classes` is twice the number of points. `margin` is the
    glimpse's border round the mean shape, as a share of that shape's sides.
    """

    task = "keypoints"
    frame: Tensor
    template: Tensor

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        transform: str = "affine",
        refine: str | None = None,
        margin: float = 0.15,
        glimpse_size: SizeLike | None = None,
        localizer: Localizer = Localizer(widths=(16, 32, 64)),
        widths: Sequence[int] = (16, 32, 64, 64),
        depth: int = 1,
        hidden: int = 128,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("st_keypoints", size)
        if num_classes % 2:
            raise ValueError(f"num_classes must be twice the number of points, got {num_classes}")
        self.margin = check_number("margin", margin)
        self.is_page = num_classes == 8 and "projective" in (transform, refine)
        view = _parts.glimpse(size, glimpse_size, localizer.kind)
        seen = localizer.view or _parts.localizer_view(size, None, 64)
        network = replace(localizer, view=seen).maker(in_channels, size)
        self.layers = nn.ModuleList(
            [_parts.transformer(in_channels, view, network, transform, **layer)]
        )
        if refine is not None:
            seen = _parts.localizer_view(view, None, 64)
            network = replace(localizer, kind="conv", view=seen).maker(in_channels, view)
            layer = _parts.later_layer(layer)
            self.layers.append(_parts.transformer(in_channels, view, network, refine, **layer))
        # A window that is placed anyway needs no start from the mean shape.
        self.is_placed = localizer.kind == "heatmap" or bool(self.layers[0]._windows)
        self.classifier = _parts.cnn_classifier(
            in_channels, view, num_classes, widths, depth, hidden, dropout
        )
        self.register_buffer("frame", torch.eye(2, 3)[None])
        self.register_buffer("template", torch.zeros(1, num_classes // 2, 2))

    def set_mean_shape(self, points: Tensor) -> None:
        """Start the window round these normalized points (points, 2). The task calls this.

        Four points under a projective transform are a page's corners, and become a rectangle.
        """
        low, high = points.aminmax(dim=0)
        center, half = (low + high) / 2, (high - low) / 2
        half = half.clamp(min=float(half.max()) / 4) if half.max() > 0.01 else half + 0.5
        shape = (points - center) / half
        if self.is_page and len(shape.sign().unique(dim=0)) == 4 and shape.all():
            shape = shape.sign()
        room = 1 + 2 * self.margin
        self.template.copy_(shape / room)
        if not self.is_placed:
            self.frame.copy_(torch.cat([torch.diag(half * room), center[:, None]], dim=1))

    def answer(self, images: Tensor) -> Tensor:
        mapping: Mapping = MatrixMapping(self.frame)
        glimpse, stages = images, []
        for layer in self.layers:
            glimpse, mapping = layer(images, glimpse, after=mapping, return_mapping=True)
            stages.append(mapping.to_input(self.template))
        shifts = unflatten(self.classifier(glimpse), 1, (-1, 2))
        return torch.stack([*stages, mapping.to_input(self.template + _REACH * shifts)], dim=1)

    def outputs_for_input(self, outputs: Tensor, mapping: Mapping) -> Tensor:
        return unflatten(mapping.to_input(outputs.flatten(1, 2)), 1, outputs.shape[1:3])
