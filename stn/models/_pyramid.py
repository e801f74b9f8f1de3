"""Registration of scans, coarse to fine: each small network corrects what the last one left."""

from __future__ import annotations

from collections.abc import Mapping as Table
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import check_count, check_counts
from stn.geometry import Diffeomorphic, FieldMapping, Mapping, Transform
from stn.geometry._numerics import constant, widen
from stn.geometry.coordinates import lattice
from stn.geometry.transforms.fields import _pixels_per_unit, resize
from stn.models import _parts
from stn.models._parts import Size
from stn.models._registration import as_pair_penalties, check_pairs, normalize_brightness
from stn.nn import SpatialTransformer, _blocks

# Without a penalty on each level, two of them may drift apart and undo each other.
_PENALTIES = {"smoothness": 0.03}
_LEAK = 0.1
_GAIN = 4  # brings differences and forces to the size of the images' own values
_FLAT = 1e-3  # a squared slope and difference well below this is noise


@_parts.traits(normalize=False, angle=False, views=False)
class Pyramid(_parts.Model):
    """Takes the moving image's channels, then the fixed one's, and returns a field.

    The field (N, ndim, *size) holds the shift along x, y[, z] in pixels, from each fixed pixel to
    its match in the moving image, as `grid_sample` takes with `coords="offset"`. `widths` has the
    channels of each level, coarsest first. The last level's field is `stride` times smaller than
    the image, and each before it is half the next. `bounds` limits a level's velocity, in its
    own cells. `num_classes` is not used.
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
        penalties: Table[str, float] | None = _PENALTIES,
    ) -> None:
        super().__init__(check_pairs(in_channels), size)
        weights = as_pair_penalties(penalties)
        self.layers = nn.ModuleList()
        for level, width in enumerate(check_counts("widths", widths)):
            step = check_count("stride", stride) * 2 ** (len(widths) - 1 - level)
            cells = tuple(max(-(-side // step), 2) for side in size)
            matcher = _Matcher(in_channels // 2, width, check_count("depth", depth), cells)
            self.layers.append(
                SpatialTransformer(matcher, _Flow(len(size)), bounds=bounds, penalties=weights)
            )

    def forward(self, pairs: Tensor) -> Tensor:
        self.check(pairs)
        moving, fixed = map(normalize_brightness, pairs.chunk(2, dim=1))
        aligned, mapping = moving, None
        for layer in self.layers:
            guide = torch.cat([aligned, fixed], dim=1)
            aligned, both = layer(moving, guide, after=mapping, return_mapping=True)
            mapping = _as_one_field(both)
        assert mapping is not None
        shifts = mapping.displacement
        return resize(shifts * _pixels_per_unit(self.image_size, shifts), self.image_size)


def _as_one_field(mapping: Mapping) -> FieldMapping:
    """So that a level's cost doesn't grow with the number of levels before it."""
    grid = mapping.grid(mapping.resolution)
    shifts = grid - constant(lattice, mapping.resolution, False, like=grid)
    return FieldMapping(shifts.movedim(grid.dim() - 1, 1))


@final
class _Flow(Transform):
    """Velocities in cells of their own map, so that one learning rate suits every level."""

    def __init__(self, ndim: int) -> None:
        super().__init__(ndim, channels=ndim)
        self.flow = Diffeomorphic(ndim, steps=4)

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> FieldMapping:
        cells = _pixels_per_unit(tuple(parameters.shape[2:]), parameters)
        return self.flow.mapping(parameters / cells, aspect)


class _Matcher(nn.Module):
    """Features (N, width, *cells) of a pair, which it sees at twice that size.

    Beside the images it gets the step that Thirion's demons would take. Convolutions are slow to
    learn that product of a difference and a slope.
    """

    def __init__(self, channels: int, width: int, depth: int, cells: Size) -> None:
        super().__init__()
        ndim, self.out_features = len(cells), width
        self.pool = _blocks.average_to(tuple(2 * side for side in cells))
        first = {"stride": 2, "padding": 1, "bias": True}
        convolutions = [_blocks.convolution(ndim, 3 * channels + ndim, width, 4, **first)]
        for index in range(1, depth):
            gap = 2 - index % 2
            options = {"dilation": gap, "padding": gap, "bias": True}
            convolutions.append(_blocks.convolution(ndim, width, width, **options))
        self.layers = nn.Sequential()
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight, _LEAK)
            self.layers.extend([convolution, nn.LeakyReLU(_LEAK, inplace=True)])

    def forward(self, pairs: Tensor) -> Tensor:
        moving, fixed = widen(self.pool(pairs)).chunk(2, dim=1)
        difference = fixed - moving
        gap, slopes = difference.mean(1, keepdim=True), _slopes((moving + fixed).mean(1, True) / 2)
        push = _GAIN * gap / (slopes.square().sum(1, keepdim=True) + gap.square() + _FLAT)
        features = torch.cat([moving, fixed, _GAIN * difference, push * slopes], dim=1)
        return self.layers(features.to(pairs.dtype))


def _slopes(image: Tensor) -> Tensor:
    """Of (N, 1, *size) along each axis, per two pixels: (N, ndim, *size)."""
    ndim, slopes = image.dim() - 2, []
    for axis in range(ndim):
        padded = SF.pad(image, [int(side // 2 == axis) for side in range(2 * ndim)], "replicate")
        dim = image.dim() - 1 - axis
        slopes.append(
            padded.narrow(dim, 2, image.shape[dim]) - padded.narrow(dim, 0, image.shape[dim])
        )
    return torch.cat(slopes, dim=1)
