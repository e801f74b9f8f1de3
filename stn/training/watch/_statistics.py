"""Logs what the transformers do, and warns when one has collapsed or does nothing."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import lightning as L
import torch
from torch import nn

from stn.geometry import Deformation, MatrixMapping
from stn.geometry.coordinates import lattice
from stn.nn import AngleLocalizer, SpatialTransformer, Step
from stn.training.watch._probe import Inputs, fetch, observe

_SLOWER = "a lower optimizer.localizer_lr_scale"
_LEAST_MOVEMENT = 0.03  # of a window's side
_FEWEST_STEPS = 10  # a shorter run is only a trial of the set-up


class CollapseWarning(UserWarning):
    """A transformer no longer shows its input to the rest of the network."""


class IdleWarning(UserWarning):
    """A transformer ends its run with about the same window for every sample."""


class _Statistics(NamedTuple):
    scale: float
    rotation: float
    outside: float
    folded: float
    variety: float
    travel: float


def _measure(step: Step) -> _Statistics:
    deformation = Deformation(step.mapping, step.input.shape[2:])
    # In the units of the window that the layer started with, whose side is 2.
    motion = step.update.motion()
    points = motion.grid(8, align_corners=True).flatten(1, -2)
    rest = lattice((8,) * motion.ndim, True).flatten(0, -2).to(points)
    return _Statistics(
        scale=float(deformation.scale().mean()),
        rotation=math.degrees(deformation.rotation().abs().mean()),
        outside=float(deformation.outside().mean()),
        folded=float(deformation.folded().mean()),
        variety=float((points - points.mean(0)).square().sum(2).mean().sqrt() / 2),
        travel=float((points - rest).square().sum(2).mean().sqrt() / 2),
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


def _idleness(step: Step, seen: _Statistics) -> tuple[str, str] | None:
    """A symptom and its remedy. Splines and fields are useful with far smaller movements."""
    least = _LEAST_MOVEMENT if isinstance(step.update.motion(), MatrixMapping) else 0.002
    faster = "a higher optimizer.localizer_lr_scale, weaker model.penalties or a longer run"
    if seen.travel < least:
        return f"its window has moved by only {seen.travel:.1%} of its side since the start", faster
    if seen.variety < least and len(step.input) > 1:
        finding = "model.start near the object's share of the image"
        finding = finding if step.layer.finder else f"model.localizer=heatmap, {finding}"
        symptom = f"its window differs between samples by only {seen.variety:.1%} of its side"
        return symptom, f"{finding}, {faster}"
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
    - `transformer/variety`: how much the window differs between samples, over its first side.
    - `transformer/travel`: how far it is from where it started, likewise.

    When training ends, it looks for transformers that have learned nothing.

    Args:
        model: the network itself, not a compiled or distributed wrapper.
        inputs: a fixed batch, or a function that gives one.
        warn_if_idle: whether to give an `IdleWarning` for each such transformer.

    Attributes:
        idle: after training, what shows that a transformer has learned nothing, by its name.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, *, warn_if_idle: bool = True) -> None:
        self.idle: dict[str, str] = {}
        self._warns_if_idle = warn_if_idle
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

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step < _FEWEST_STEPS or not trainer.is_global_zero or not self._names:
            return
        self._inputs = fetch(self._inputs)
        found: dict[str, list[tuple[str, str] | None]] = {}
        for step in observe(self._model, self._inputs):
            if isinstance(step.layer.localizer, AngleLocalizer):
                continue  # it has nothing to do on upright pictures
            found.setdefault(self._names[step.layer], []).append(_idleness(step, _measure(step)))
        for name, (first, *others) in found.items():
            # The last passes of a layer that refines its own result may well have little to do.
            if first is None or not all(others):
                continue
            self.idle[name] = first[0]
            if self._warns_if_idle:
                warnings.warn(
                    f"The spatial transformer {name!r} does next to nothing: {first[0]}. Unless "
                    f"the images are aligned already, try {first[1]}.",
                    IdleWarning,
                    stacklevel=2,
                )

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
