"""Computing the penalties of the steps that transformers have recorded."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stn.functional._ops.formula import evaluate
from stn.geometry import Deformation, Mapping, MatrixMapping
from stn.geometry.coordinates import aspect_of
from stn.nn.penalties import Penalties, rotation_for, turned_half
from stn.nn.transformer import Step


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


def _equivariance(step: Step) -> Tensor:
    """How far the window moves on the object when the image is turned, over the window's size."""
    layer, guide = step.layer, step.guide
    if guide.dim() != step.input.dim():
        raise ValueError(
            "the equivariance penalty needs a localizer that looks at images or volumes, "
            f"got a guide of shape {tuple(guide.shape)}"
        )
    turn = rotation_for(guide)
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
