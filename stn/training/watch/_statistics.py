"""Logs statistics of the spatial transformers, and warns if one has collapsed or is idle."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import lightning as L
import torch
from torch import nn

from stn.geometry import Deformation, MatrixMapping
from stn.geometry.coordinates import pixel_centers
from stn.nn import AngleLocalizer, SpatialTransformer, Step
from stn.training.watch._probe import Inputs, fetch, observe

_LOWER_LR_ADVICE = "a lower optimizer.localizer_lr_scale"
# A transformer that predicts a matrix is idle (has learned almost nothing) if the region that it
# samples has moved too little in training, or differs too little between images. This is the
# threshold for both tests, as a fraction of the region's initial side length.
_MIN_MOVEMENT = 0.03
# A training run with fewer steps than this is assumed to be a quick test of the setup. After such a
# run, no warning is given about transformers that have learned nothing.
_MIN_STEPS = 10


class CollapseWarning(UserWarning):
    """A warning that a transformer's output has lost the image's content, as by zooming far out."""


class IdleWarning(UserWarning):
    """A warning that a trained transformer samples almost the same region of every image."""


class _Statistics(NamedTuple):
    scale: float
    rotation: float
    outside: float
    folded: float
    variety: float
    travel: float


def _measure(step: Step) -> _Statistics:
    deformation = Deformation(step.mapping, step.input.shape[2:])
    # Measure how the region that the layer samples has moved. The coordinates are normalized so
    # that the initial region spans [-1, 1], which gives it a side length of 2.
    motion = step.update.motion()
    points = motion.grid(8, align_corners=True).flatten(1, -2)
    initial = pixel_centers((8,) * motion.ndim, True).flatten(0, -2).to(points)
    return _Statistics(
        scale=float(deformation.scale().mean()),
        rotation=math.degrees(deformation.rotation().abs().mean()),
        outside=float(deformation.outside().mean()),
        folded=float(deformation.folded().mean()),
        variety=float((points - points.mean(0)).square().sum(2).mean().sqrt() / 2),
        travel=float((points - initial).square().sum(2).mean().sqrt() / 2),
    )


def _diagnose_collapse(step: Step, statistics: _Statistics) -> tuple[str, str, str] | None:
    """Return the kind, symptom and remedy of a transformer's collapse, or None if it has none."""
    if not math.isfinite(statistics.scale):
        return "diverged", "its parameters are not finite", f"{_LOWER_LR_ADVICE}, or model.bounds=1"
    if statistics.scale > 2.5:
        symptom = f"it has zoomed out to {statistics.scale:.1f} times the image's size"
        return "zoomed out", symptom, f"model.penalties.scale=0.1, or {_LOWER_LR_ADVICE}"
    if statistics.outside > 0.8:
        symptom = f"{statistics.outside:.0%} of its sampling points fall outside the image"
        return "outside", symptom, f"{_LOWER_LR_ADVICE}, or model.bounds=1"
    # A very small sampled region is a collapse only if the predicted transform (`step.update`) made
    # it smaller. A layer may also be set up to sample a small region from the start.
    if statistics.scale < 0.08 and Deformation(step.update).scale().mean() < 0.7:
        symptom = f"its crop has shrunk to {statistics.scale:.3f} of the image's size"
        return "shrunk", symptom, f"model.penalties.scale=0.1, or {_LOWER_LR_ADVICE}"
    if _blank_fraction(step.output) - _blank_fraction(step.input) > 0.5:
        return (
            "blank",
            "most of its outputs are blank",
            f"{_LOWER_LR_ADVICE}, or model.penalties.identity=0.1",
        )
    # Don't report folding for a matrix transform. It can't fold one part of an image over another.
    # It can only mirror the whole image, which loses nothing.
    if statistics.folded > 0.25 and not isinstance(step.mapping, MatrixMapping):
        symptom = f"its warp folds over itself in {statistics.folded:.0%} of the image"
        return "folded", symptom, "model.penalties.folding=1, or model.transform=diffeomorphic"
    return None


def _diagnose_idle(step: Step, statistics: _Statistics) -> tuple[str, str] | None:
    """Return a symptom and a remedy if the transformer is idle, and otherwise None.

    A transformer is idle if the region that it samples (its window) has barely moved from its
    initial position, or is almost the same for all samples.
    """
    # Splines and displacement fields get a lower threshold than matrices, because even very small
    # local movements are useful.
    threshold = _MIN_MOVEMENT if isinstance(step.update.motion(), MatrixMapping) else 0.002
    advice = "a higher optimizer.localizer_lr_scale, weaker model.penalties or a longer run"
    if statistics.travel < threshold:
        return (
            f"the region that it crops has moved by only {statistics.travel:.1%} of its side "
            "length since training began",
            advice,
        )
    if statistics.variety < threshold and len(step.input) > 1:
        localizer_advice = "model.start near the object's size as a fraction of the image"
        localizer_advice = (
            localizer_advice
            if step.layer.finder
            else f"model.localizer=heatmap, {localizer_advice}"
        )
        symptom = (
            f"the region that it crops differs between samples by only {statistics.variety:.1%} "
            "of its side length"
        )
        return symptom, f"{localizer_advice}, {advice}"
    return None


def _blank_fraction(images: torch.Tensor) -> float:
    low, high = images.flatten(2).float().aminmax(dim=2)
    return float(((high - low).amax(1) < 1e-4).float().mean())


class TransformerStatistics(L.Callback):
    """A callback that logs what the spatial transformers do, and warns about their failures.

    The region of the input that a transformer samples is called its window. After each validation,
    the callback logs these values, averaged over the windows of all transformers:

    - `transformer/scale`: the window's side length divided by the image's side length.
    - `transformer/rotation`: the absolute rotation angle, in degrees.
    - `transformer/outside`: the fraction of sampling points that are outside the image.
    - `transformer/folded`: the fraction of the output that is mirrored.
    - `transformer/variety`: how much the window differs between images, as a fraction of its
      initial side length.
    - `transformer/travel`: how far the window is from its initial position, in the same unit.

    A transformer has collapsed if its output has lost the image's content. The callback gives a
    `CollapseWarning` once for each transformer and each kind of collapse. When training ends, it
    looks for idle transformers, which are those that have learned almost nothing.

    Args:
        model: The network itself, not a compiled or distributed wrapper of it.
        inputs: A fixed batch of images `(N, C, H, W)` or volumes `(N, C, D, H, W)`, or a function
            that returns such a batch.
        warn_if_idle: Whether to give an `IdleWarning` for each idle transformer.

    Attributes:
        idle: After training, a dict from the name of each idle transformer to its symptom.

    Examples:
        >>> import torch
        >>> import stn.models
        >>> from stn.training.watch import TransformerStatistics
        >>> model, images = stn.models.create("st_cnn"), torch.zeros(8, 1, 28, 28)
        >>> callbacks = [TransformerStatistics(model, images)]  # for lightning.Trainer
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
        """Log the statistics, and warn about any new collapse."""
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
        for step, statistics in zip(steps, measured, strict=True):
            self._warn(step, statistics, trainer.global_step)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Find the idle transformers, record them in `idle`, and warn about them if enabled."""
        if trainer.global_step < _MIN_STEPS or not trainer.is_global_zero or not self._names:
            return
        self._inputs = fetch(self._inputs)
        found: dict[str, list[tuple[str, str] | None]] = {}
        for step in observe(self._model, self._inputs):
            if isinstance(step.layer.localizer, AngleLocalizer):
                # Skip this layer. It only corrects rotation, so doing nothing is the correct
                # behavior if the images are already upright.
                continue
            found.setdefault(self._names[step.layer], []).append(
                _diagnose_idle(step, _measure(step))
            )
        for name, (first, *others) in found.items():
            # A model may call a layer several times, and the last calls may have little left to
            # correct. So the layer counts as idle only if it is idle in every call.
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

    def _warn(self, step: Step, statistics: _Statistics, global_step: int) -> None:
        diagnosis = _diagnose_collapse(step, statistics)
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
