"""The weights of the regularization penalties of a `SpatialTransformer`, and related helpers."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping as Table

import torch
from torch import Tensor

from stn._base.checks import check_number, check_options
from stn.geometry import MatrixMapping, Rigid
from stn.geometry._numerics import constant
from stn.geometry.coordinates import aspect_of

_MAX_ROTATION = 0.6  # The largest rotation that the equivariance penalty applies, in radians.
# The number of training-mode forward passes before the warning about unused penalties. The number
# is high enough that a few test calls of a model give no warning, and low enough that any real
# training reaches it.
_PASSES_BEFORE_WARNING = 20


@dataclasses.dataclass(frozen=True)
class Penalties:
    """The weights of the regularization terms that `stn.nn.penalty` adds up for one layer.

    Every weight is a number of at least 0. A weight of 0, the default, disables its term.

    Args:
        identity: Penalizes any movement. The term is the squared distance that points move.
        scale: Penalizes zooming in or out. The term is the squared logarithm of the scale along
            each axis.
        bending: Penalizes any deformation that is not affine. The term is the squared second
            derivative of the mapping.
        folding: Penalizes mirroring the image or a part of it. The term is the magnitude of the
            Jacobian determinant wherever that determinant is negative.
        smoothness: Penalizes differences between the shifts of neighboring points.
        equivariance: Penalizes a sampled region that does not rotate together with the image. This
            term teaches the localizer to predict angles. Without the term, the localizer learns
            angles only slowly, from the classification loss. The cost is a second pass of the
            localizer over half of the batch.

    Raises:
        ValueError: If a weight is negative or not finite.

    Examples:
        >>> from stn.nn import ConvLocalizer, Penalties, SpatialTransformer
        >>> layer = SpatialTransformer(ConvLocalizer(1), "tps", penalties=Penalties(bending=0.01))
        >>> layer.penalties.bending
        0.01
    """

    identity: float = 0.0
    scale: float = 0.0
    bending: float = 0.0
    folding: float = 0.0
    smoothness: float = 0.0
    equivariance: float = 0.0

    def __post_init__(self) -> None:
        for name, weight in dataclasses.asdict(self).items():
            check_number(f"the {name} penalty", weight)


def as_penalties(weights: Penalties | Table[str, float] | None) -> Penalties:
    """Convert a dict of weights, or None, to `Penalties`. Unknown dict keys raise an error."""
    if isinstance(weights, Penalties):
        return weights
    if weights is not None and not isinstance(weights, Table):
        raise TypeError(f"penalties must be a dict such as {{'scale': 0.1}}, got {weights!r}")
    check_options("penalties", weights or (), [f.name for f in dataclasses.fields(Penalties)])
    return Penalties(**(weights or {}))


def _rotation_thetas(count: int, aspect: tuple[float, ...]) -> Tensor:
    """Return `count` affine matrices that rotate by evenly spaced angles.

    Each matrix is applied to one sample of a batch. The samples are already in random order, so the
    angles do not have to be random.
    """
    ndim, angles = (
        len(aspect),
        torch.linspace(-_MAX_ROTATION, _MAX_ROTATION, count, dtype=torch.float64),
    )
    axes = 1 if ndim == 2 else 3
    vectors = torch.stack([angles.roll(axis * count // axes) for axis in range(axes)], dim=1)
    return Rigid(ndim)(torch.cat([vectors.new_zeros(count, ndim), vectors], dim=1), aspect).theta


def equivariance_rotations(guide: Tensor) -> MatrixMapping:
    """Return the rotations that the equivariance penalty applies to the images in `guide`.

    `guide` is the batch that the localizer sees. Only its first half is rotated, so the returned
    mapping has half the batch size, rounded up.
    """
    count = (len(guide) + 1) // 2
    like = guide if guide.dtype in (torch.float32, torch.float64) else guide.new_empty(0).float()
    return MatrixMapping(constant(_rotation_thetas, count, aspect_of(guide.shape[2:]), like=like))


def rotated_half_batch(guide: Tensor) -> Tensor:
    """Return rotated copies of the first half of the batch, for the equivariance penalty.

    `guide` is the batch of images that the localizer receives.
    """
    rotation = equivariance_rotations(guide)
    return rotation.sample(guide.detach()[: rotation.batch_size], padding_mode="border")


class UnusedPenaltyCheck:
    """A check that warns once if a layer with penalties is trained without `stn.nn.penalty`.

    `is_active` says whether the check is still needed. It becomes false once the warning has been
    given, or once `stn.nn.penalty` has collected the layer's penalties.
    """

    def __init__(self) -> None:
        self.is_active, self._passes = True, 0

    def count_pass(self, has_penalties: bool) -> None:
        """Count a forward pass in training mode, and warn if penalties stay unused for too long."""
        self._passes += has_penalties and torch.is_grad_enabled()
        if self._passes == _PASSES_BEFORE_WARNING:
            self.is_active = False
            warnings.warn(
                "a SpatialTransformer has penalties, but they have no effect because nothing "
                "collects them: run the model inside `with stn.nn.record(model) as steps:` and "
                "add `stn.nn.penalty(steps)` to the loss",
                stacklevel=5,
            )
