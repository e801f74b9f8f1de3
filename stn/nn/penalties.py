"""Penalties that keep a transformer's mappings sensible."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from collections.abc import Mapping as Table
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stn._base.checks import check_number, check_options
from stn.functional._ops.formula import evaluate
from stn.geometry import Deformation, Mapping, MatrixMapping, Rigid
from stn.geometry._numerics import constant
from stn.geometry.coordinates import aspect_of

if TYPE_CHECKING:
    from stn.nn._steps import Step

_MAX_TURN = 0.6  # radians


@dataclasses.dataclass(frozen=True)
class Penalties:
    """Weights of the terms that `penalty` adds up.

    Attributes:
        identity: against any movement.
        scale: against zooming in or out, along any axis.
        bending: against anything that is not affine.
        folding: against mirroring the image or a part of it.
        smoothness: against differences between neighbouring shifts.
        equivariance: against a window that fails to turn with the image. This teaches the
            localiser angles, which a classifier's gradient is slow to do. It costs a second
            pass of the localiser over half the batch.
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


def penalty(steps: Iterable[Step]) -> Tensor | float:
    """The sum of each layer's penalties on what it predicted, to add to a loss.

    Args:
        steps: what `record(model)` collected during the forward pass.

    Returns:
        One number, averaged over the batch; a plain 0.0 if no layer has penalties.
    """
    terms = []
    for step in steps:
        weights = step.layer.penalties
        if not torch.compiler.is_compiling():
            step.layer._collection.is_in_doubt = False
        if hasattr(step, "is_untracked") and torch.is_grad_enabled() and weights != Penalties():
            raise RuntimeError(
                "a transformer ran inside a reentrant checkpoint, so its penalties would have no "
                "gradient; pass use_reentrant=False to torch.utils.checkpoint.checkpoint"
            )
        if (
            weights.identity
            or weights.scale
            or weights.bending
            or weights.folding
            or weights.smoothness
        ):
            terms.append(_of_shape(step.update, step.input.shape[2:], weights).mean())
        if weights.equivariance:
            terms.append(weights.equivariance * _equivariance(step).mean())
    return functools.reduce(torch.add, terms) if terms else 0.0


def _affine(mapping: Mapping) -> Tensor | None:
    return mapping.theta if isinstance(mapping, MatrixMapping) and mapping.is_affine else None


def _of_shape(update: Mapping, size: Sequence[int], weights: Penalties) -> Tensor:
    if (theta := _affine(update)) is not None:  # in closed form; it has no bending
        chosen = weights.identity, weights.scale, weights.folding, weights.smoothness
        return evaluate("penalty", update.ndim, theta, None, (*aspect_of(size), *chosen))
    terms = [
        (weights.identity, Deformation.identity),
        (weights.scale, Deformation.stretch),
        (weights.bending, Deformation.bending),
        (weights.folding, Deformation.folding),
        (weights.smoothness, Deformation.smoothness),
    ]
    deformation = Deformation(update, size)
    return functools.reduce(torch.add, [w * measure(deformation) for w, measure in terms if w])


def _turns(count: int, aspect: tuple[float, ...]) -> Tensor:
    """Batches come in random order, so fixed angles do as well as drawn ones."""
    ndim, angles = len(aspect), torch.linspace(-_MAX_TURN, _MAX_TURN, count, dtype=torch.float64)
    axes = 1 if ndim == 2 else 3
    vectors = torch.stack([angles.roll(axis * count // axes) for axis in range(axes)], dim=1)
    return Rigid(ndim)(torch.cat([vectors.new_zeros(count, ndim), vectors], dim=1), aspect).theta


def _turn_of(guide: Tensor) -> MatrixMapping:
    count = (len(guide) + 1) // 2
    like = guide if guide.dtype in (torch.float32, torch.float64) else guide.new_empty(0).float()
    return MatrixMapping(constant(_turns, count, aspect_of(guide.shape[2:]), like=like))


def turned_half(guide: Tensor) -> Tensor:
    """The first half of a batch, as the equivariance penalty turns it."""
    turn = _turn_of(guide)
    return turn.sample(guide.detach()[: turn.batch_size], padding_mode="border")


def _equivariance(step: Step) -> Tensor:
    """How far the window moves on the object when the image is turned, over the window's size."""
    layer, guide = step.layer, step.guide
    if guide.dim() != step.input.dim():
        raise ValueError(
            "the equivariance penalty needs a localizer that looks at images or volumes, "
            f"got a guide of shape {tuple(guide.shape)}"
        )
    turn = _turn_of(guide)
    if (turned := getattr(step, "turned", None)) is not None:
        found = layer._from_start(turned, step.glimpse)
    else:
        found = layer.locate(step.input, turned_half(guide))
        found = found if layer.glimpses is None else found[step.glimpse]
    own, moved = layer._from_start(step.update, step.glimpse).motion(), turn.then(found.motion())
    if (first := _affine(own)) is not None and (second := _affine(moved)) is not None:
        return evaluate("drift", layer.ndim, first[: turn.batch_size].to(second.dtype), second)
    before, after = own.grid(2)[: turn.batch_size].flatten(1, -2), moved.grid(2).flatten(1, -2)
    # Without the division, shrinking the window would lower the penalty.
    spread = (before.var(1, correction=0) + after.var(1, correction=0)).sum(1)
    return (before - after).square().sum(2).mean(1) / (spread + 1e-6)
