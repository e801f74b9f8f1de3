"""An exact copy of the network in PyTorch's spatial transformer tutorial."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from stn.models import _parts
from stn.models._own_parts import Options, Part, own_localizer
from stn.models._parts import Size
from stn.nn import MaxPool2d

# The minimum height and width of an image. On a smaller image, the localizer's unpadded
# convolutions and its pooling would leave no pixels.
_MIN_SIDE = 18


@_parts.traits(normalize=False)
class Tutorial(_parts.Model):
    """The network of PyTorch's spatial transformer tutorial.

    For MNIST images, it has 27,360 parameters, like the original.
    """

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        transform: Part = "affine",
        localizer: Part | None = None,
        localizer_options: Options = None,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("tutorial", size)
        if min(size) < _MIN_SIDE:
            raise ValueError(
                f"the tutorial model needs an image_size of at least {_MIN_SIDE}, got {size}"
            )

        def feature_map_pixels(first_kernel: int) -> int:
            return math.prod(((side - first_kernel + 1) // 2 - 4) // 2 for side in size)

        def built_in() -> nn.Module:
            network = nn.Sequential(
                *(nn.Conv2d(in_channels, 8, 7), MaxPool2d(2), nn.ReLU()),
                *(nn.Conv2d(8, 10, 5), MaxPool2d(2), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(10 * feature_map_pixels(7), 32), nn.ReLU()),
            )
            network.out_features = 32  # type: ignore[assignment]
            return network

        own = own_localizer(localizer, localizer_options, in_channels, size)
        self.transformer = _parts.transformer(
            in_channels, size, own or built_in, transform, **layer
        )
        self.classifier = nn.Sequential(
            *(nn.Conv2d(in_channels, 10, 5), MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(20 * feature_map_pixels(5), 50), nn.ReLU()),
            *(nn.Dropout(), nn.Linear(50, num_classes)),
        )

    def compute_outputs(self, images: Tensor) -> Tensor:
        # PyTorch's tutorial standardizes the images with MNIST's mean and standard deviation in its
        # data loader. This model takes values in [0, 1], so it standardizes them here.
        return self.classifier(self.transformer((images - 0.1307) / 0.3081))
