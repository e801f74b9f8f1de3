"""A keypoint model that aligns an object to its mean shape, and then locates the points."""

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
from stn.models._own_parts import Part
from stn.models._parts import Localizer, Size

# The model's final CNN predicts a correction for each point. The CNN's outputs are multiplied by
# this factor, which gives shifts in the normalized coordinates of the aligned crop. The factor is
# small because the points are already close to their targets after the alignment.
_OFFSET_SCALE = 0.05


@_parts.traits(views=False)
class AlignedPoints(_parts.Model):
    """A model that predicts keypoints in stages, as normalized points (N, stages, points, 2).

    Each stage is one estimate of all the points, and the last stage is the final prediction. There
    is one earlier stage for each spatial transformer. Its estimate is the mean shape (the average
    position of each point), mapped from that transformer's crop into the image. A loss on the
    earlier stages teaches the transformers to align the object.

    `num_classes` is twice the number of points. `margin` is the border around the mean shape in the
    aligned crop, as a fraction of the width and height of that shape.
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
        transform: Part = "affine",
        refine: Part | None = None,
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
        crop_size = _parts.glimpse_size(size, glimpse_size, localizer.kind)
        input_size = localizer.input_size or _parts.localizer_size(size, None, 64)
        make_localizer = replace(localizer, input_size=input_size).factory(in_channels, size)
        self.layers = nn.ModuleList(
            [_parts.transformer(in_channels, crop_size, make_localizer, transform, **layer)]
        )
        if refine is not None:
            input_size = _parts.localizer_size(crop_size, None, 64)
            second = replace(localizer.for_refinement(), input_size=input_size)
            make_localizer = second.factory(in_channels, crop_size)
            layer = _parts.refinement_options(layer)
            self.layers.append(
                _parts.transformer(in_channels, crop_size, make_localizer, refine, **layer)
            )
        # Record whether a heat map or the `start` option already positions the initial crop. If
        # neither does, `set_mean_shape` puts that crop around the mean shape.
        self.has_own_start = localizer.kind == "heatmap" or bool(self.layers[0]._windows)
        self.classifier = _parts.cnn_classifier(
            in_channels, crop_size, num_classes, widths, depth, hidden, dropout
        )
        self.register_buffer("frame", torch.eye(2, 3)[None])
        self.register_buffer("template", torch.zeros(1, num_classes // 2, 2))

    def set_mean_shape(self, points: Tensor) -> None:
        """Set the mean shape, which is the average position of each keypoint.

        `points` holds these positions in normalized coordinates, with shape (points, 2). This
        method also makes the first transformer start with a crop around these points, unless a heat
        map localizer or the `start` option already positions that crop.

        If the model has a projective transform and exactly four points, the points are treated as
        the corners of a rectangular document. The mean shape is then the four corners of their
        bounding box, provided that each point lies in a different quadrant of that box.
        """
        low, high = points.aminmax(dim=0)
        center, half = (low + high) / 2, (high - low) / 2
        half = half.clamp(min=float(half.max()) / 4) if half.max() > 0.01 else half + 0.5
        shape = (points - center) / half
        if self.is_page and len(shape.sign().unique(dim=0)) == 4 and shape.all():
            shape = shape.sign()
        scale_with_margin = 1 + 2 * self.margin
        self.template.copy_(shape / scale_with_margin)
        if not self.has_own_start:
            self.frame.copy_(
                torch.cat([torch.diag(half * scale_with_margin), center[:, None]], dim=1)
            )

    def compute_outputs(self, images: Tensor) -> Tensor:
        mapping: Mapping = MatrixMapping(self.frame)
        glimpse, stages = images, []
        for layer in self.layers:
            glimpse, mapping = layer(images, glimpse, after=mapping, return_mapping=True)
            stages.append(mapping.to_input(self.template))
        shifts = unflatten(self.classifier(glimpse), 1, (-1, 2))
        return torch.stack(
            [*stages, mapping.to_input(self.template + _OFFSET_SCALE * shifts)], dim=1
        )

    def outputs_for_input(self, outputs: Tensor, mapping: Mapping) -> Tensor:
        return unflatten(mapping.to_input(outputs.flatten(1, 2)), 1, outputs.shape[1:3])
