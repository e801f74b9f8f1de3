"""Penalties for the training loss, computed from the recorded warps of spatial transformers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stn.functional._ops.formula import evaluate
from stn.geometry import Deformation, Mapping, MatrixMapping
from stn.geometry.coordinates import aspect_of
from stn.nn.penalties import Penalties, equivariance_rotations, rotated_half_batch
from stn.nn.transformer import Step


def penalty(steps: Iterable[Step]) -> Tensor | float:
    """Return the weighted sum of the layers' penalties, to add to the training loss.

    Each `SpatialTransformer` holds the weights of its own penalties. The penalties apply only to
    the transform that the layer predicted. They do not apply to the crop that the layer starts
    from, or to the transforms of earlier layers. The penalties have no effect until you add this
    sum to the loss.

    Args:
        steps: The steps that `record(model)` collected during the forward pass.

    Returns:
        A scalar tensor, averaged over the batch, or the float 0.0 if no layer has penalties.

    Raises:
        RuntimeError: If a layer with penalties ran inside a reentrant `torch.utils.checkpoint`,
            where the penalties would have no gradient.

    Examples:
        >>> import torch
        >>> from stn.nn import ConvLocalizer, SpatialTransformer, penalty, record
        >>> layer = SpatialTransformer(ConvLocalizer(1), penalties={"identity": 0.1})
        >>> with record(layer) as steps:
        ...     output = layer(torch.rand(2, 1, 28, 28))
        >>> penalty(steps).item()  # An untrained layer is the identity.
        0.0
    """
    terms = []
    for step in steps:
        weights = step.layer.penalties
        if not torch.compiler.is_compiling():
            step.layer._penalty_check.is_active = False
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
            terms.append(_deformation_penalty(step.update, step.input.shape[2:], weights).mean())
        if weights.equivariance:
            terms.append(weights.equivariance * _equivariance_penalty(step).mean())
    return functools.reduce(torch.add, terms) if terms else 0.0


def _affine_theta(mapping: Mapping) -> Tensor | None:
    """Return `mapping.theta` for a 2D or 3D affine mapping, and None for any other mapping."""
    if isinstance(mapping, MatrixMapping) and mapping.is_affine and mapping.ndim > 1:
        return mapping.theta
    return None


def _deformation_penalty(update: Mapping, size: Sequence[int], weights: Penalties) -> Tensor:
    """Return the weighted sum of all penalties except equivariance, for each sample."""
    # For an affine mapping, use closed-form expressions. Leave out the bending penalty, which is 0.
    if (theta := _affine_theta(update)) is not None:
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


def _equivariance_penalty(step: Step) -> Tensor:
    """Return each sample's penalty for a sampled region that does not rotate with the image.

    The region that the layer samples should follow the object. The layer predicts one region for
    the original image and one for a rotated copy. The result is the mean squared distance between
    corresponding points of the two regions, in the coordinates of the original image. That distance
    is divided by the sum of the regions' squared sizes. Only the first half of the batch is used.
    """
    layer, guide = step.layer, step.guide
    if guide.dim() != step.input.dim():
        raise ValueError(
            "the equivariance penalty needs a localizer that looks at images or volumes, "
            f"but the localizer's input has shape {tuple(guide.shape)}"
        )
    rotation = equivariance_rotations(guide)
    if (rotated_update := getattr(step, "rotated_update", None)) is not None:
        found = layer._from_start(rotated_update, step.glimpse)
    else:
        found = layer.locate(step.input, rotated_half_batch(guide))
        found = found if layer.glimpses is None else found[step.glimpse]
    original = layer._from_start(step.update, step.glimpse).motion()
    rotated = rotation.then(found.motion())
    first, second = _affine_theta(original), _affine_theta(rotated)
    if first is not None and second is not None:
        return evaluate("drift", layer.ndim, first[: rotation.batch_size].to(second.dtype), second)
    before = original.grid(2)[: rotation.batch_size].flatten(1, -2)
    after = rotated.grid(2).flatten(1, -2)
    # Divide by the squared size of the sampled regions. Otherwise the layer could lower the penalty
    # by shrinking them.
    spread = (before.var(1, correction=0) + after.var(1, correction=0)).sum(1)
    return (before - after).square().sum(2).mean(1) / (spread + 1e-6)
