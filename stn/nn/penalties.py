"""The weights of a transformer's penalties, and what the layer itself does for them."""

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

_MAX_TURN = 0.6  # radians
_PASSES_BEFORE_WARNING = 20  # more than a look at a model takes, and fewer than any training


@dataclasses.dataclass(frozen=True)
class Penalties:
    """Weights of the terms that `penalty` adds up.

    Attributes:
        identity: against any movement.
        scale: against zooming in or out, along any axis.
        bending: against anything that is not affine.
        folding: against mirroring the image or a part of it.
        smoothness: against differences between neighboring shifts.
        equivariance: against a window that fails to turn with the image. This teaches the
            localizer angles, which a classifier's gradient is slow to do. It costs a second
            pass of the localizer over half the batch.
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
    if isinstance(weights, Penalties):
        return weights
    if weights is not None and not isinstance(weights, Table):
        raise TypeError(f"penalties must be a dict such as {{'scale': 0.1}}, got {weights!r}")
    check_options("penalties", weights or (), [f.name for f in dataclasses.fields(Penalties)])
    return Penalties(**(weights or {}))


def _turns(count: int, aspect: tuple[float, ...]) -> Tensor:
    """Batches come in random order, so fixed angles do as well as drawn ones."""
    ndim, angles = len(aspect), torch.linspace(-_MAX_TURN, _MAX_TURN, count, dtype=torch.float64)
    axes = 1 if ndim == 2 else 3
    vectors = torch.stack([angles.roll(axis * count // axes) for axis in range(axes)], dim=1)
    return Rigid(ndim)(torch.cat([vectors.new_zeros(count, ndim), vectors], dim=1), aspect).theta


def rotation_for(guide: Tensor) -> MatrixMapping:
    count = (len(guide) + 1) // 2
    like = guide if guide.dtype in (torch.float32, torch.float64) else guide.new_empty(0).float()
    return MatrixMapping(constant(_turns, count, aspect_of(guide.shape[2:]), like=like))


def turned_half(guide: Tensor) -> Tensor:
    """The first half of a batch, as the equivariance penalty turns it."""
    turn = rotation_for(guide)
    return turn.sample(guide.detach()[: turn.batch_size], padding_mode="border")


class Collection:
    """Notices a layer that is trained while nobody collects its penalties."""

    def __init__(self) -> None:
        self.is_in_doubt, self._passes = True, 0

    def count_pass(self, has_penalties: bool) -> None:
        self._passes += has_penalties and torch.is_grad_enabled()
        if self._passes == _PASSES_BEFORE_WARNING:
            self.is_in_doubt = False
            warnings.warn(
                "a SpatialTransformer has penalties, but they have no effect, as nothing collects "
                "them: run the model inside `with stn.nn.record(model) as steps:` and add "
                "`stn.nn.penalty(steps)` to the loss",
                stacklevel=5,
            )
