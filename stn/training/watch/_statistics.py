"""Logs what the transformers do, and warns when one has collapsed."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import lightning as L
import torch
from torch import nn

from stn.geometry import Deformation, MatrixMapping
from stn.nn import SpatialTransformer, Step
from stn.training.watch._probe import Inputs, fetch, observe

_SLOWER = "a lower optimizer.localizer_lr_scale"


class CollapseWarning(UserWarning):
    """A transformer no longer shows its input to the rest of the network."""


class _Statistics(NamedTuple):
    scale: float
    rotation: float
    outside: float
    folded: float


def _measure(step: Step) -> _Statistics:
    deformation = Deformation(step.mapping, step.input.shape[2:])
    return _Statistics(
        scale=float(deformation.scale().mean()),
        rotation=math.degrees(deformation.rotation().abs().mean()),
        outside=float(deformation.outside().mean()),
        folded=float(deformation.folded().mean()),
    )


def _diagnose(step: Step, seen: _Statistics) -> tuple[str, str, str] | None:
    """A kind of collapse, its symptom and its remedy."""
    if not math.isfinite(seen.scale):
        return "diverged", "its parameters are not finite", f"{_SLOWER}, or model.bounds=1"
    if seen.scale > 2.5:
        symptom = f"it has zoomed out to {seen.scale:.1f} times the image"
        return "zoomed out", symptom, f"model.penalties.scale=0.1, or {_SLOWER}"
    if seen.outside > 0.8:
        symptom = f"{seen.outside:.0%} of its samples fall outside the image"
        return "outside", symptom, f"{_SLOWER}, or model.bounds=1"
    # A window that starts small has not collapsed.
    if seen.scale < 0.08 and Deformation(step.update).scale().mean() < 0.7:
        symptom = f"it has shrunk to {seen.scale:.3f} of the image"
        return "shrunk", symptom, f"model.penalties.scale=0.1, or {_SLOWER}"
    if _blank_share(step.output) - _blank_share(step.input) > 0.5:
        return (
            "blank",
            "most of its outputs are blank",
            f"{_SLOWER}, or model.penalties.identity=0.1",
        )
    # A matrix can only mirror the whole image, which loses nothing.
    if seen.folded > 0.25 and not isinstance(step.mapping, MatrixMapping):
        symptom = f"it folds {seen.folded:.0%} of the image over"
        return "folded", symptom, "model.penalties.folding=1, or model.transform=diffeomorphic"
    return None


def _blank_share(images: torch.Tensor) -> float:
    low, high = images.flatten(2).float().aminmax(dim=2)
    return float(((high - low).amax(1) < 1e-4).float().mean())


class TransformerStatistics(L.Callback):
    """After each validation, logs means over all glimpses, and warns once of each collapse.

    - `transformer/scale`: the side of the sampled region over the image's.
    - `transformer/rotation`: the absolute angle in degrees.
    - `transformer/outside`: the share of samples taken outside the image.
    - `transformer/folded`: the share of the output that is mirrored.

    Args:
        model: the network itself, not a compiled or distributed wrapper.
        inputs: a fixed batch, or a function that gives one.
    """

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._model = model
        self._inputs = inputs
        modules = model.named_modules()
        self._names = {m: name for name, m in modules if isinstance(m, SpatialTransformer)}
        self._warned: set[tuple[str, str]] = set()

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking or not trainer.is_global_zero or not self._names:
            return
        self._inputs = fetch(self._inputs)
        steps = observe(self._model, self._inputs)
        if not steps:
            return
        measured = [_measure(step) for step in steps]
        means = torch.tensor(measured).mean(0).tolist()
        metrics = {f"transformer/{n}": v for n, v in zip(_Statistics._fields, means, strict=True)}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        for step, seen in zip(steps, measured, strict=True):
            self._warn(step, seen, trainer.global_step)

    def _warn(self, step: Step, seen: _Statistics, global_step: int) -> None:
        diagnosis = _diagnose(step, seen)
        name = self._names[step.layer]
        if diagnosis is None or (name, diagnosis[0]) in self._warned:
            return
        kind, symptom, remedy = diagnosis
        self._warned.add((name, kind))
        warnings.warn(
            f"The spatial transformer {name!r} has collapsed by step {global_step}: {symptom}. "
            f"Try {remedy}.",
            CollapseWarning,
            stacklevel=2,
        )
