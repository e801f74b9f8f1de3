"""Registration without labels: affine, then a flow as in VoxelMorph (arXiv 1809.05231)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from stn import geometry
from stn._base.checks import SizeLike
from stn.geometry._numerics import widen
from stn.models import _parts
from stn.models._parts import Size
from stn.nn import Penalties, SpatialTransformer, TransformerChain, UNetLocalizer
from stn.nn.penalties import as_penalties

_PENALTIES = {"smoothness": 0.01}


@_parts.traits(normalize=False, angle=False, views=False)
class Registration(_parts.Model):
    """Takes the moving image's channels, then the fixed one's, and aligns the first to the second.

    `model.transformer(moving, fixed, return_mapping=True)` gives the mapping too, with which
    to carry labels or landmarks across. `num_classes` is not used.
    """

    task = "registration"

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        transform: str = "diffeomorphic",
        transform_options: Mapping[str, Any] | None = None,
        localizer_widths: Sequence[int] = (16, 32),
        localizer_features: int = 64,
        localizer_size: SizeLike | None = None,
        widths: Sequence[int] = (16, 32, 32),
        stride: int = 2,
        bounds: float | None = None,
        penalties: Mapping[str, float] | None = _PENALTIES,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(check_pairs(in_channels), size)
        ndim = len(size)
        localizer = _parts.Localizer("conv", localizer_widths, localizer_features, localizer_size)
        coarse = localizer.maker(in_channels, size)
        weights = as_pair_penalties(_PENALTIES if penalties is None else penalties)
        layer = functools.partial(
            SpatialTransformer, ndim=ndim, bounds=bounds, padding_mode=padding_mode
        )
        self.transformer = TransformerChain(
            # Smoothness would hold back the turns and scalings that this step is there for.
            layer(coarse(), "affine", penalties=dataclasses.replace(weights, smoothness=0.0)),
            layer(
                UNetLocalizer(in_channels, widths, stride=stride, ndim=ndim),
                geometry.create(transform, ndim, **(transform_options or {})),
                penalties=weights,
            ),
        )

    def forward(self, pairs: Tensor) -> Tensor:
        self.check(pairs, any_size=True)
        return self.transformer(*self._split(pairs))

    def loss(self, pairs: Tensor, aligned: Tensor) -> Tensor:
        """The mean squared difference from the fixed image. Add `stn.nn.penalty` to it."""
        return _error(aligned, self._split(pairs)[1]).mean()

    def scores(self, pairs: Tensor, aligned: Tensor) -> dict[str, Tensor]:
        """Per sample: the squared error after and before, and the Dice overlap above 0.5."""
        moving, fixed = self._split(pairs)
        ours, theirs = aligned.flatten(1) > 0.5, fixed.flatten(1) > 0.5
        total = ours.sum(1) + theirs.sum(1)
        return {
            "error": _error(aligned, fixed),
            "error_before": _error(moving, fixed),
            "overlap": 1 - (ours ^ theirs).sum(1) / total.clamp(min=1),
        }

    def _split(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        half = self.in_channels // 2
        return pairs[:, :half], pairs[:, half:]


def _error(first: Tensor, second: Tensor) -> Tensor:
    return (widen(first) - second).square().flatten(1).mean(1)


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
            "registration can't take the equivariance penalty: it turns both images together"
        )
    return weights


def normalize_brightness(images: Tensor) -> Tensor:
    """Each image over the brightness of its foreground, as scanners have no common scale."""
    values = widen(images).flatten(1)
    level = values.square().mean(1) / values.mean(1).clamp(min=1e-12)
    return images / level.clamp(min=1e-6).to(images.dtype).view(-1, *[1] * (images.dim() - 1))
