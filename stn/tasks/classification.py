"""One label for each sample."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stn._base.checks import check_name
from stn._base.errors import InputError, list_briefly
from stn._base.statistics import wilson_interval
from stn.data.columns import FOR_NUMBERS
from stn.data.distortions._base import Distortion
from stn.data.samples import Sample, Samples
from stn.geometry._numerics import constant, widen
from stn.geometry.coordinates import vector
from stn.tasks import _calibration, _class_report
from stn.tasks._labels import are_measurements, number_labels, places_of, reordered_lists
from stn.tasks._unequal import ClassWeights, over_classes, tally, weights_of
from stn.tasks.base import Results, Task, require_outputs, unsuited_data

log = logging.getLogger(__name__)


class Classification(Task):
    """Logits (N, classes), trained with cross-entropy.

    Args:
        label_smoothing: in training only. `stn train` takes it from `loss.label_smoothing`.
        fractions: take labels such as 0.013 for classes, however few samples each has.
        spellings: whether labels such as "Robin" and "robin" are one class ("merge") or two
            ("keep"). By default they are refused, unless they are single letters.
        class_weights: of the training loss: "equal" or "sqrt", to make up for the classes' sizes
            or their roots; a number for each class; or numbers by name, with 1 for the others.
        headline: "accuracy", "balanced_accuracy" (the mean recall) or "macro_f1".

    Attributes:
        temperature: what a deployed model's logits are divided by, so that its confidence is how
            often it is right. It is fitted at each validation.
        loss_weights: the weight that `class_weights` gives each class, once the classes are known.
    """

    headline = "accuracy"
    maximize = True
    output_name = "logits"
    columns = ("label", "confidence")
    distortion_task = "classification"
    report_files = (
        *("per_class.csv", "confusion.csv", "confusion.png"),
        *("mistakes.csv", "mistakes.png"),
    )

    # Defaults, for a subclass whose constructor doesn't call this one.
    label_smoothing = 0.0
    fractions = False
    spellings: str | None = None
    class_weights: ClassWeights = None
    temperature = 1.0
    loss_weights: tuple[float, ...] | None = None
    _counts: Sequence[int] = ()  # of the training samples
    _held_out_losses: Tensor | float = 0.0  # at each temperature; see `calibrate_with`

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        fractions: bool = False,
        spellings: str | None = None,
        class_weights: ClassWeights = None,
        headline: str | None = None,
    ) -> None:
        self.label_smoothing, self.fractions = label_smoothing, fractions
        self.class_weights, self.spellings = class_weights, spellings
        if spellings is not None:
            check_name("spellings", spellings, ("merge", "keep"))
        if headline is not None:
            check_name("headline", headline, ("accuracy", "balanced_accuracy", "macro_f1"))
            self.headline = headline

    @property
    def has_summary(self) -> bool:  # type: ignore[override]
        # A subclass with other columns may have targets that `details` can't read.
        return self.columns == Classification.columns

    def read_all(self, samples: Samples) -> Tensor:
        labels, names = number_labels(
            samples, self.spellings or ("keep" if self.source_classes else None)
        )
        if self.source_classes:
            return self._renumbered(names, samples.source)[labels]
        if self.spellings != "keep" and (lists := reordered_lists(names)):
            raise InputError(
                f"the labels {lists[0]!r} and {lists[1]!r} of {samples.source} are lists of other "
                "labels, but a classifier gives each image one label; keep one for each image, or "
                "set task.spellings=keep if these really are different classes"
            )
        if not self.fractions and are_measurements(names, len(samples)):
            raise InputError(
                f"the labels of {samples.source} are {list_briefly(names, 3)}, which look like "
                f"measurements; {FOR_NUMBERS}, or if they are classes, task.fractions=true"
            )
        if len(names) < 2:
            raise InputError(
                f"a classifier needs two classes or more, but {samples.source} has "
                f"{list_briefly(names) or 'no labels'}; use a folder per class, a label column, or labels "
                "beside the array"
            )
        self.source_classes = names
        return labels

    def _renumbered(self, names: Sequence[str], source: str) -> Tensor:
        if not names:
            raise InputError(f"{source} has no labels; use stn predict for it")
        numbers = places_of(names, self.source_classes)
        if new := [name for name, i in zip(names, numbers, strict=True) if i is None]:
            known = list_briefly(self.source_classes)
            raise InputError(f"the model knows the classes {known}, not {list_briefly(new)}")
        return torch.tensor(numbers)

    def strata(self, targets: Tensor) -> Tensor:
        return targets

    def fit(self, targets: Tensor, train: Tensor) -> None:
        self.class_names = names = self.source_classes
        self.output_size = len(names)
        self._counts = targets[train].bincount(minlength=len(names)).tolist()
        if unseen := [name for name, count in zip(names, self._counts, strict=True) if not count]:
            raise InputError(f"no training samples are left for the classes {list_briefly(unseen)}")
        counts = zip(names, targets.bincount().tolist(), strict=True)
        if lone := [repr(name) for name, count in counts if count == 1]:
            log.warning(
                "These classes have one sample each, so they may be misspelt: %s",
                list_briefly(lone),
            )

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        made_for = "classification" if distortion is None else distortion.task
        if key == "data.distortion" and made_for != self.distortion_task:
            raise unsuited_data(self, key, made_for)
        super().check_distortion(key, distortion)

    def check(self, outputs: Any, targets: Tensor) -> None:
        if self.class_weights is not None:
            self.loss_weights = weights_of(self.class_weights, self.class_names, self._counts)
        require_outputs("logits", outputs, [*targets.shape[1:], self.output_size])

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.flatten(0, -2)
        if self.class_weights is not None and self.loss_weights is None:  # on plain loaders
            self.name_outputs(logits.shape[1])
            self.loss_weights = weights_of(self.class_weights, self.class_names, self._counts)
        labels, smoothing = targets.flatten(), self.label_smoothing
        if not self.loss_weights:
            return F.cross_entropy(logits, labels, label_smoothing=smoothing)
        # Not torch's weighted mean, which with smoothing calls masked_select and waits for the GPU.
        weights = constant(vector, *self.loss_weights, like=widen(logits))
        total = F.cross_entropy(logits, labels, weights, reduction="sum", label_smoothing=smoothing)
        return total / (weights[labels.clamp(min=0)] * (labels >= 0)).sum()

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = F.cross_entropy(outputs.movedim(-1, 1), targets, reduction="none")
        predicted = outputs.argmax(-1)
        tallies = tally(targets, predicted, outputs.shape[-1])
        tempered = _calibration.losses(outputs, targets)
        return {
            "loss": losses,
            "accuracy": predicted == targets,
            "tallies": tallies,
            _calibration.SCORE: tempered,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        plain = super().metrics(
            {
                name: mean
                for name, mean in means.items()
                if name not in ("tallies", _calibration.SCORE)
            }
        )
        return plain | (over_classes(means["tallies"]) if "tallies" in means else {})

    def training_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(-1) == targets}

    def calibrate_with(self, logits: Tensor, labels: Tensor) -> None:
        """Fit the temperature to these held-out predictions too, beside the validation split."""
        self._held_out_losses = _calibration.losses(logits, labels).sum(0)

    def on_validation_end(self, means: dict[str, Tensor], count: int) -> None:
        if _calibration.SCORE in means:  # a subclass may give other scores
            losses = means[_calibration.SCORE] * count + self._held_out_losses
            self.temperature = _calibration.best_temperature(losses)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.temperature = checkpoint.get("temperature", 1.0)
        if not (isinstance(self.temperature, float) and 0 < self.temperature < math.inf):
            raise InputError(
                "the checkpoint is damaged: its 'temperature' is not a positive number"
            )

    def deploy(self, network: nn.Module) -> nn.Module:
        if self.temperature != 1:
            # A hook and not a wrapper, so that the model keeps its attributes and its state dict.
            network.register_forward_hook(functools.partial(_calibrated, self.temperature))
        return super().deploy(network)

    def name_outputs(self, count: int) -> None:
        if not self.class_names or (self._counts and len(self._counts) != count):
            self.class_names, self.output_size, self._counts = (
                list(map(str, range(count))),
                count,
                (),
            )
        self.source_classes = self.source_classes or self.class_names

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        tempered = outputs / self.temperature
        # A sequence's labels are joined by spaces, and its confidence is that of all being right.
        chances, labels = tempered.softmax(-1).view(len(outputs), -1, outputs.shape[-1]).max(-1)
        return [
            (" ".join(self.class_names[label] for label in sequence), round(confidence, 6))
            for sequence, confidence in zip(labels.tolist(), chances.prod(1).tolist(), strict=True)
        ]

    def alternatives(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        if outputs.ndim != 2 or not self.has_summary:
            return super().alternatives(outputs, count)
        ranked = (outputs / self.temperature).softmax(1).sort(descending=True, stable=True)
        chances, labels = (each[:, 1 : 1 + count].tolist() for each in ranked)
        return [
            [
                (self.class_names[label], round(chance, 6))
                for label, chance in zip(*row, strict=True)
            ]
            for row in zip(labels, chances, strict=True)
        ]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets = targets.view(len(outputs), -1)  # a plain label is a sequence of one
        log_odds = (outputs / self.temperature).log_softmax(-1).view(*targets.shape, -1)
        best, predicted = log_odds.max(-1)
        losses = -log_odds.gather(-1, targets[..., None]).sum((1, 2))
        return {
            "fault": losses.where((predicted != targets).any(1), -torch.inf),
            "target": targets,
            "predicted": predicted,
            "confidence": best.sum(1).exp(),
        }

    def summarize(self, results: Results, folder: Path | None) -> dict[str, Any]:
        if not results.details.keys() >= {"target", "predicted", "confidence"}:
            return {}  # a subclass gives other details
        targets, predicted = results.details["target"], results.details["predicted"]
        present = set(targets.unique().tolist())
        if absent := [name for i, name in enumerate(self.class_names) if i not in present]:
            log.warning(
                "The scores leave out these classes, which have no sample: %s", list_briefly(absent)
            )
        if folder is not None:
            try:
                _class_report.write_mistakes(results, self.class_names, folder)
            except OSError as error:  # a figure is no reason to lose a run
                log.warning("Could not write the mistakes: %s", error)
        accuracy = float((targets == predicted).double().mean())
        return {
            "accuracy_interval": list(wilson_interval(accuracy, len(targets))),
            "confidence": float(results.details["confidence"].mean()),
        }

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        return {"per_class": _class_report.write(results, self.class_names, folder)}


def _calibrated(temperature: float, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
    return logits / temperature
