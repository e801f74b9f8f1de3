"""A text recognizer: a thin-plate spline rectifier in front of a CRNN.

The design follows RARE (Shi et al. 2016, arXiv 1603.03915).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from stn._base.checks import SizeLike, as_size, check_count, check_counts
from stn.geometry._numerics import full_precision
from stn.models import _parts
from stn.models._own_parts import Options, Part, own_localizer
from stn.models._parts import Size
from stn.nn import MaxPool2d, _blocks


class _Recognizer(nn.Module):
    """A CRNN: a CNN followed by a bidirectional LSTM, with one time step per 4 pixels of width."""

    def __init__(
        self,
        channels: int,
        height: int,
        widths: Sequence[int],
        hidden: int,
        outputs: int,
        dropout: float,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [_blocks.SpaceToDepth()]
        channels, height = 4 * channels, -(-height // 2)
        for stage, width in enumerate(widths):
            halve = MaxPool2d((2, 1 if stage else 2), ceil_mode=True)
            layers += [_blocks.convolution(2, channels, width), halve]
            layers += _blocks.batch_norm_relu(2, width)
            channels, height = width, -(-height // 2)
        self.features = nn.Sequential(*layers)
        self.columns = nn.Sequential(*_blocks.dense_layers(channels * height, [2 * hidden]))
        self.context = nn.LSTM(2 * hidden, hidden, batch_first=True, bidirectional=True)
        self.last = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * hidden, outputs))

    def forward(self, images: Tensor) -> Tensor:
        columns = self.columns(self.features(images).permute(0, 3, 2, 1).flatten(2))
        # Disable autocast, because many CPUs have no bfloat16 implementation of the LSTM.
        with full_precision(columns):
            context = self.context(columns.to(self.context.weight_hh_l0.dtype))[0]  # type: ignore[arg-type]
        # Add a skip connection around the LSTM. The CTC loss can then align the image columns with
        # the characters even before the LSTM has learned anything.
        return self.last(columns + context)


@_parts.traits(views=False)
class RectifiedReader(_parts.Model):
    """A model that straightens a line of text, and returns logits (N, steps, classes) for CTC.

    `glimpse_size` is the size of the straightened image, which the recognizer reads. With
    `rectify=False` there is no spatial transformer, and the whole image is resized to that size.
    """

    task = "text"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        rectify: bool = True,
        control: int = 5,
        glimpse_size: SizeLike = (32, 96),
        localizer: Part | None = None,
        localizer_options: Options = None,
        localizer_widths: Sequence[int] = (16, 32, 32),
        localizer_features: int = 64,
        localizer_size: SizeLike | None = None,
        widths: Sequence[int] = (24, 48, 64),
        hidden: int = 48,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("st_crnn", size)
        crop_size = as_size("glimpse_size", glimpse_size, 2)
        self.transformer: nn.Module = _blocks.adaptive_average_pool(crop_size)
        own = own_localizer(localizer, localizer_options, in_channels, size)
        if rectify:
            localizer_input_size = _parts.localizer_size(size, localizer_size, 72)
            built_in = _parts.Localizer(
                "conv", localizer_widths, localizer_features, localizer_input_size
            )
            make_localizer = own or built_in.factory(in_channels, size)
            spline = {"layout": "edges", "control": control}
            layer["transform_options"] = spline | dict(layer.get("transform_options") or {})
            self.transformer = _parts.transformer(
                in_channels, crop_size, make_localizer, "tps", **layer
            )
        widths, hidden = check_counts("widths", widths), check_count("hidden", hidden)
        self.classifier = _Recognizer(
            in_channels, crop_size[0], widths, hidden, num_classes, dropout
        )

    def compute_outputs(self, images: Tensor) -> Tensor:
        return self.classifier(self.transformer(images))
