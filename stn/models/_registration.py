"""A model for unsupervised registration.

It applies an affine transform, and then a dense deformation as in VoxelMorph (arXiv 1809.05231).
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from torch import Tensor

from stn import geometry
from stn._base.checks import SizeLike
from stn.geometry._numerics import at_least_float32, constant
from stn.geometry.coordinates import pixel_centers
from stn.geometry.transforms.fields import _pixels_per_unit
from stn.models import _parts
from stn.models._own_parts import Options, Part, make_transform, own_localizer
from stn.models._parts import Size
from stn.nn import Penalties, SpatialTransformer, TransformerChain, UNetLocalizer
from stn.nn.penalties import as_penalties


@_parts.traits(normalize=False, angle=False, views=False)
class AffineDeformableNet(_parts.Model):
    """A registration model that predicts an affine mapping, and then a deformation.

    The input holds the channels of the moving image, followed by those of the fixed image. The
    output (N, ndim, *size) is the shift along x, y[, z], in pixels, from each pixel of the fixed
    image to its match in the moving image. `grid_sample` takes such shifts with `coords="offset"`.

    `model.transformer(moving, fixed, return_mapping=True)` returns the aligned image and the
    mapping, with which you can transform labels or landmarks. `num_classes` is not used.
    """

    task = "registration"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        transform: Part = "diffeomorphic",
        transform_options: Options = None,
        localizer: Part | None = None,
        localizer_options: Options = None,
        localizer_widths: Sequence[int] = (16, 32),
        localizer_features: int = 64,
        localizer_size: SizeLike | None = None,
        widths: Sequence[int] = (16, 32, 32),
        stride: int = 2,
        bounds: float | None = None,
        penalties: Mapping[str, float] | None = None,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(check_pairs(in_channels), size)
        ndim = len(size)
        own = own_localizer(localizer, localizer_options, in_channels, size)
        built_in = _parts.Localizer("conv", localizer_widths, localizer_features, localizer_size)
        make_localizer = own or built_in.factory(in_channels, size)
        weights = as_pair_penalties(penalties)
        layer = functools.partial(
            SpatialTransformer, ndim=ndim, bounds=bounds, padding_mode=padding_mode
        )
        self.transformer = TransformerChain(
            # The affine step has no smoothness penalty, because that penalty would suppress the
            # rotation and scaling that this step should find.
            layer(
                make_localizer(), "affine", penalties=dataclasses.replace(weights, smoothness=0.0)
            ),
            layer(
                UNetLocalizer(in_channels, widths, stride=stride, ndim=ndim),
                make_transform(transform, transform_options, in_channels, ndim),
                penalties=weights,
            ),
        )

    def forward(self, pairs: Tensor) -> Tensor:
        self.check(pairs, any_size=True)
        half, size = self.in_channels // 2, tuple(pairs.shape[2:])
        _, mapping = self.transformer(pairs[:, :half], pairs[:, half:], return_mapping=True)
        shifts = displacement_of(mapping, size)
        return shifts * _pixels_per_unit(size, shifts)


def displacement_of(mapping: geometry.Mapping, size: Size) -> Tensor:
    """Return the mapping's shift (N, ndim, *size) at each pixel, in normalized units."""
    grid = mapping.grid(size)
    shifts = grid - constant(pixel_centers, size, False, like=grid)
    return shifts.movedim(grid.dim() - 1, 1)


def check_pairs(in_channels: int) -> int:
    if in_channels % 2:
        raise ValueError(
            "registration takes a moving and a fixed image stacked along the channels, "
            f"so in_channels must be even, got {in_channels}"
        )
    return in_channels


def as_pair_penalties(penalties: Mapping[str, float] | None) -> Penalties:
    weights = as_penalties(penalties)
    if weights.equivariance:
        raise ValueError(
            "registration does not support the equivariance penalty, which rotates both images "
            f"together; set penalties.equivariance to 0, got {weights.equivariance}"
        )
    return weights


def normalize_brightness(images: Tensor) -> Tensor:
    """Divide each image by the brightness of its foreground.

    This is needed because different scanners use different intensity scales. The brightness is
    estimated as mean(x^2) / mean(x). Background pixels of value 0 do not change that ratio.
    """
    values = at_least_float32(images).flatten(1)
    level = values.square().mean(1) / values.mean(1).clamp(min=1e-12)
    return images / level.clamp(min=1e-6).to(images.dtype).view(-1, *[1] * (images.dim() - 1))
