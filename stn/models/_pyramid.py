"""Coarse-to-fine registration, in which each level corrects the error of the previous level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import final

import torch
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import check_count, check_counts
from stn.geometry import Diffeomorphic, FieldMapping, Transform
from stn.geometry._numerics import at_least_float32
from stn.geometry.transforms.fields import _pixels_per_unit, resize
from stn.models import _parts
from stn.models._parts import Size
from stn.models._registration import (
    as_pair_penalties,
    check_pairs,
    displacement_of,
    normalize_brightness,
)
from stn.nn import SpatialTransformer, _blocks

# The default weight of the smoothness penalty. The penalty applies to each resolution level
# separately. If it applied only to the combined deformation, two levels could learn large
# deformations that cancel each other.
_PENALTIES = {"smoothness": 0.03}
_NEGATIVE_SLOPE = 0.1
# The network receives three inputs: pixel values, image differences, and updates from the demons
# registration algorithm (see `_PairEncoder`). The differences and the updates are multiplied by
# this factor, to give them about the same magnitude as the pixel values.
_GAIN = 4
# This constant is added to the denominator of the demons update. It suppresses the update where the
# image gradient and the image difference are both so small that they are only noise.
_NOISE_FLOOR = 1e-3


@_parts.traits(normalize=False, angle=False, views=False)
class CoarseToFineNet(_parts.Model):
    """A registration model that predicts a displacement field from coarse to fine.

    The input holds the channels of the moving image, followed by those of the fixed image. The
    output (N, ndim, *size) is the shift along x, y[, z], in pixels, from each pixel of the fixed
    image to its match in the moving image. `grid_sample` takes such shifts with `coords="offset"`.

    The model has one CNN per resolution level. `widths` gives the number of channels of each CNN,
    starting with the coarsest level. Each CNN predicts a velocity field, which is integrated to a
    displacement. The size of the finest field is the image size divided by `stride`. Each coarser
    field has half the size of the next finer one. `bounds` is the largest velocity along each axis,
    measured in grid cells of each level's field. `num_classes` is not used.
    """

    task = "registration"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        widths: Sequence[int] = (32, 32, 32, 16),
        depth: int = 3,
        stride: int = 2,
        bounds: float | None = 2.0,
        penalties: Mapping[str, float] | None = _PENALTIES,
    ) -> None:
        super().__init__(check_pairs(in_channels), size)
        weights = as_pair_penalties(penalties)
        self.layers = nn.ModuleList()
        for level, width in enumerate(check_counts("widths", widths)):
            downsampling = check_count("stride", stride) * 2 ** (len(widths) - 1 - level)
            cells = tuple(max(-(-side // downsampling), 2) for side in size)
            encoder = _PairEncoder(in_channels // 2, width, check_count("depth", depth), cells)
            self.layers.append(
                SpatialTransformer(
                    encoder, _CellUnitFlow(len(size)), bounds=bounds, penalties=weights
                )
            )

    def forward(self, pairs: Tensor) -> Tensor:
        self.check(pairs)
        moving, fixed = map(normalize_brightness, pairs.chunk(2, dim=1))
        aligned, mapping = moving, None
        for layer in self.layers:
            guide = torch.cat([aligned, fixed], dim=1)
            aligned, composed = layer(moving, guide, after=mapping, return_mapping=True)
            # Merge the composed mappings into one field. Otherwise, each level would have to
            # evaluate the mappings of all earlier levels again.
            mapping = FieldMapping(displacement_of(composed, composed.resolution))
        assert mapping is not None
        shifts = mapping.displacement
        return resize(shifts * _pixels_per_unit(self.image_size, shifts), self.image_size)


@final
class _CellUnitFlow(Transform):
    """A diffeomorphic transform whose velocities are measured in cells of the velocity field.

    With this unit, the same learning rate works for coarse and for fine velocity fields.
    """

    def __init__(self, ndim: int) -> None:
        super().__init__(ndim, channels=ndim)
        self.flow = Diffeomorphic(ndim, steps=4)

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> FieldMapping:
        cells = _pixels_per_unit(tuple(parameters.shape[2:]), parameters)
        return self.flow.mapping(parameters / cells, aspect)


class _PairEncoder(nn.Module):
    """A CNN that computes features (N, width, *cells) from a moving and a fixed image.

    `cells` is the spatial size of the output. The images are first average-pooled to twice that
    size. Besides the two images, the CNN receives their difference, and the displacement update of
    Thirion's demons algorithm. That update is precomputed because it multiplies the difference by
    the image gradient, and convolutions would be slow to learn such a product.
    """

    def __init__(self, channels: int, width: int, depth: int, cells: Size) -> None:
        super().__init__()
        ndim, self.out_features = len(cells), width
        self.pool = _blocks.adaptive_average_pool(tuple(2 * side for side in cells))
        first = {"stride": 2, "padding": 1, "bias": True}
        convolutions = [_blocks.convolution(ndim, 3 * channels + ndim, width, 4, **first)]
        for index in range(1, depth):
            dilation = 2 - index % 2
            options = {"dilation": dilation, "padding": dilation, "bias": True}
            convolutions.append(_blocks.convolution(ndim, width, width, **options))
        self.layers = nn.Sequential()
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight, _NEGATIVE_SLOPE)
            self.layers.extend([convolution, nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True)])

    def forward(self, pairs: Tensor) -> Tensor:
        moving, fixed = at_least_float32(self.pool(pairs)).chunk(2, dim=1)
        difference = fixed - moving
        mean_difference, gradients = (
            difference.mean(1, keepdim=True),
            _image_gradients((moving + fixed).mean(1, True) / 2),
        )
        step_size = (
            _GAIN
            * mean_difference
            / (gradients.square().sum(1, keepdim=True) + mean_difference.square() + _NOISE_FLOOR)
        )
        features = torch.cat([moving, fixed, _GAIN * difference, step_size * gradients], dim=1)
        return self.layers(features.to(pairs.dtype))


def _image_gradients(image: Tensor) -> Tensor:
    """Return the central differences (N, ndim, *size) of `image` (N, 1, *size) along x, y[, z].

    The differences span two pixels, and are not divided by 2.
    """
    ndim, gradients = image.dim() - 2, []
    for axis in range(ndim):
        padded = SF.pad(image, [int(side // 2 == axis) for side in range(2 * ndim)], "replicate")
        dim = image.dim() - 1 - axis
        gradients.append(
            padded.narrow(dim, 2, image.shape[dim]) - padded.narrow(dim, 0, image.shape[dim])
        )
    return torch.cat(gradients, dim=1)
