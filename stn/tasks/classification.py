"""The classification task, in which each sample has one label."""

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
from stn.geometry._numerics import at_least_float32, constant
from stn.geometry.coordinates import vector
from stn.tasks import _calibration, _class_report
from stn.tasks._labels import are_measurements, class_indices_of, labels_to_indices, reordered_lists
from stn.tasks._unequal import (
    ClassWeights,
    balanced_metrics,
    count_per_class,
    resolve_class_weights,
)
from stn.tasks.base import Results, Task, require_outputs, wrong_task_error

log = logging.getLogger(__name__)


class Classification(Task):
    """Classification with one label per sample, trained with cross-entropy.

    The model returns logits of shape (N, classes). The targets are class indices of shape (N,).

    Args:
        label_smoothing: The label smoothing of the training loss, from 0 to 1. `stn train` sets it
            from `loss.label_smoothing`.
        fractions: Whether to accept decimal labels such as 0.013 as classes even if each has few
            samples. By default, such labels are an error, because they look like regression
            targets.
        spellings: Whether labels such as "Robin" and "robin" are one class ("merge") or two
            ("keep"). By default, it is an error if the data has both spellings of a label. The
            exception is single letters, such as "A" and "a".
        class_weights: The class weights in the training loss. With "equal", a class of n training
            samples gets a weight proportional to 1 / n. With "sqrt", the weight is proportional to
            1 / sqrt(n). You can also pass a list with one weight per class, or a dict that maps
            class names to weights. Classes that the dict omits get the weight 1.
        headline: The primary metric: "accuracy" (the default), "balanced_accuracy" (the mean
            recall) or "macro_f1".

    Attributes:
        temperature: The number that a loaded or exported model divides its logits by, so that its
            confidence matches its accuracy. It is fitted at each validation.
        loss_weights: The weight of each class, computed from `class_weights` once the classes are
            known.

    Raises:
        ValueError: If `spellings` or `headline` has an unknown value.

    Examples:
        >>> import torch
        >>> import stn
        >>> logits, labels = torch.tensor([[2.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 1])
        >>> stn.tasks.Classification().scores(torch.zeros(2, 1, 8, 8), logits, labels)["accuracy"]
        tensor([ True, False])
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

    # These defaults apply to a subclass whose constructor doesn't call `super().__init__`.
    fractions = False
    spellings: str | None = None
    class_weights: ClassWeights = None
    temperature = 1.0
    loss_weights: tuple[float, ...] | None = None
    _train_counts: Sequence[int] = ()  # The number of training samples in each class.
    # The summed loss of the predictions given to `calibrate_with`, at each candidate temperature.
    _held_out_losses: Tensor | float = 0.0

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
        """Whether `stn train` calls `summarize`. True unless a subclass changes `columns`."""
        # `columns` names the values that `predict` returns for each sample. If a subclass changes
        # them, its targets may not be class indices. Skip the summary in that case, because the
        # summary relies on `details`, which needs class indices.
        return self.columns == Classification.columns

    def read_all(self, samples: Samples) -> Tensor:
        """Return each sample's class index, and record the class names if none are known yet."""
        labels, names = labels_to_indices(
            samples, self.spellings or ("keep" if self.source_classes else None)
        )
        if self.source_classes:
            return self._renumbered(names, samples.source)[labels]
        if self.spellings != "keep" and (lists := reordered_lists(names)):
            raise InputError(
                f"the labels {lists[0]!r} and {lists[1]!r} of {samples.source} are lists of other "
                "labels, but a classifier needs one label per image; remove the extra labels. If "
                "each list really is a class of its own, set task.spellings=keep"
            )
        if not self.fractions and are_measurements(names, len(samples)):
            raise InputError(
                f"the labels of {samples.source} are {list_briefly(names, 3)}, which look like "
                f"measurements; {FOR_NUMBERS}. If the labels are classes, set task.fractions=true"
            )
        if len(names) < 2:
            raise InputError(
                f"a classifier needs two classes or more, but {samples.source} has "
                f"{list_briefly(names) or 'no labels'}; provide the labels as one folder per "
                "class, as a column in a CSV file, or as an array"
            )
        self.source_classes = names
        return labels

    def _renumbered(self, names: Sequence[str], source: str) -> Tensor:
        """Return the index of each name among the classes that the model already knows."""
        if not names:
            raise InputError(f"{source} has no labels; use stn predict for unlabeled data")
        numbers = class_indices_of(names, self.source_classes)
        if new := [name for name, i in zip(names, numbers, strict=True) if i is None]:
            known = list_briefly(self.source_classes)
            raise InputError(
                f"the model knows the classes {known}, not {list_briefly(new)}; rename or remove "
                "the samples of the unknown classes"
            )
        return torch.tensor(numbers)

    def strata(self, targets: Tensor) -> Tensor:
        """Return the values by which to stratify the data splits, which are the class indices."""
        return targets

    def fit(self, targets: Tensor, train: Tensor) -> None:
        """Set the class names and the output size, and count each class's training samples."""
        self.class_names = names = self.source_classes
        self.output_size = len(names)
        self._train_counts = targets[train].bincount(minlength=len(names)).tolist()
        if unseen := [
            name for name, count in zip(names, self._train_counts, strict=True) if not count
        ]:
            raise InputError(
                f"no training samples are left for the classes {list_briefly(unseen)}; add "
                "training samples of these classes, or remove the classes"
            )
        counts = zip(names, targets.bincount().tolist(), strict=True)
        if singletons := [repr(name) for name, count in counts if count == 1]:
            log.warning(
                "These classes have one sample each, so check whether they are misspelled: %s",
                list_briefly(singletons),
            )

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        """Raise `InputError` if the distortion produces labels that this task cannot use."""
        made_for = "classification" if distortion is None else distortion.task
        if key == "data.distortion" and made_for != self.distortion_task:
            raise wrong_task_error(self, key, made_for)
        super().check_distortion(key, distortion)

    def check(self, outputs: Any, targets: Tensor) -> None:
        """Compute the class weights, and check that the model returns one logit per class."""
        if self.class_weights is not None:
            self.loss_weights = resolve_class_weights(
                self.class_weights, self.class_names, self._train_counts
            )
        require_outputs("logits", outputs, [*targets.shape[1:], self.output_size])

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy, with label smoothing and class weights if they are set."""
        logits = outputs.flatten(0, -2)
        # The class weights are normally computed by `self.check`. That method is not called when
        # training with plain PyTorch data loaders, so compute the weights here in that case.
        if self.class_weights is not None and self.loss_weights is None:
            self.name_outputs(logits.shape[1])
            self.loss_weights = resolve_class_weights(
                self.class_weights, self.class_names, self._train_counts
            )
        labels, smoothing = targets.flatten(), self.label_smoothing
        if not self.loss_weights:
            return F.cross_entropy(logits, labels, label_smoothing=smoothing)
        # Sum the losses and divide by the total weight, instead of using reduction="mean". With
        # label smoothing, torch's weighted mean calls masked_select, which makes the CPU wait for
        # the GPU.
        weights = constant(vector, *self.loss_weights, like=at_least_float32(logits))
        total = F.cross_entropy(logits, labels, weights, reduction="sum", label_smoothing=smoothing)
        return total / (weights[labels.clamp(min=0)] * (labels >= 0)).sum()

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's loss and whether its prediction is correct.

        The result has two more entries. "tallies" counts how often each class is the target, the
        prediction, and both. `_calibration.SCORE` holds the losses at each softmax temperature that
        calibration tries.
        """
        losses = F.cross_entropy(outputs.movedim(-1, 1), targets, reduction="none")
        predicted = outputs.argmax(-1)
        tallies = count_per_class(targets, predicted, outputs.shape[-1])
        calibration_losses = _calibration.losses(outputs, targets)
        return {
            "loss": losses,
            "accuracy": predicted == targets,
            "tallies": tallies,
            _calibration.SCORE: calibration_losses,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Return the loss, the accuracy, the balanced accuracy and the macro F1 score."""
        plain = super().metrics(
            {
                name: mean
                for name, mean in means.items()
                if name not in ("tallies", _calibration.SCORE)
            }
        )
        return plain | (balanced_metrics(means["tallies"]) if "tallies" in means else {})

    def training_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return whether each prediction is correct, under the name "accuracy"."""
        return {"accuracy": outputs.argmax(-1) == targets}

    def calibrate_with(self, logits: Tensor, labels: Tensor) -> None:
        """Record extra predictions for fitting the softmax temperature.

        Each later validation fits the temperature to these predictions and its own together.

        Args:
            logits: Logits (N, classes) from a model that was not trained on these samples.
            labels: The true class indices, (N,).
        """
        self._held_out_losses = _calibration.losses(logits, labels).sum(0)

    def on_validation_end(self, means: dict[str, Tensor], count: int) -> None:
        """Fit the softmax temperature to the validation results."""
        if _calibration.SCORE in means:  # A subclass's `scores` may not return this entry.
            losses = means[_calibration.SCORE] * count + self._held_out_losses
            self.temperature = _calibration.best_temperature(losses)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save the task's state, including the softmax temperature, in the checkpoint."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["temperature"] = self.temperature

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the task's state, including the softmax temperature, from the checkpoint."""
        super().on_load_checkpoint(checkpoint)
        self.temperature = checkpoint.get("temperature", 1.0)
        if not (isinstance(self.temperature, float) and 0 < self.temperature < math.inf):
            raise InputError(
                "the checkpoint is damaged: its 'temperature' is not a positive number "
                f"({self.temperature!r}); use another copy of the checkpoint"
            )

    def deploy(self, network: nn.Module) -> nn.Module:
        """Make `network` divide its logits by the temperature, and return it for inference."""
        if self.temperature != 1:
            # Use a forward hook, because a wrapper module would hide the model's attributes and
            # change the keys of its state dict.
            network.register_forward_hook(
                functools.partial(_divide_by_temperature, self.temperature)
            )
        return super().deploy(network)

    def name_outputs(self, count: int) -> None:
        """Name the `count` classes "0", "1" and so on, if they have no names yet.

        Existing names are replaced too, if the number of classes in the training data is known and
        differs from `count`.
        """
        if not self.class_names or (self._train_counts and len(self._train_counts) != count):
            self.class_names, self.output_size, self._train_counts = (
                list(map(str, range(count))),
                count,
                (),
            )
        self.source_classes = self.source_classes or self.class_names

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return each sample's most likely class name and its calibrated probability."""
        calibrated = outputs / self.temperature
        # If a sample has a sequence of labels, join them with spaces and multiply their
        # probabilities.
        probabilities, labels = (
            calibrated.softmax(-1).view(len(outputs), -1, outputs.shape[-1]).max(-1)
        )
        return [
            (" ".join(self.class_names[label] for label in sequence), round(confidence, 6))
            for sequence, confidence in zip(
                labels.tolist(), probabilities.prod(1).tolist(), strict=True
            )
        ]

    def alternatives(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        """Return, for each sample, the classes in second place, third place and so on.

        Each sample gets up to `count` pairs of a class name and its probability.
        """
        if outputs.ndim != 2 or not self.has_summary:
            return super().alternatives(outputs, count)
        ranked = (outputs / self.temperature).softmax(1).sort(descending=True, stable=True)
        probabilities, labels = (each[:, 1 : 1 + count].tolist() for each in ranked)
        return [
            [
                (self.class_names[label], round(probability, 6))
                for label, probability in zip(*row, strict=True)
            ]
            for row in zip(labels, probabilities, strict=True)
        ]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's target, prediction and confidence.

        The result also has the entry "fault", which ranks the mistakes. For a misclassified sample,
        it is the loss. For a correctly classified sample, it is -inf.
        """
        targets = targets.view(len(outputs), -1)  # Treat a single label as a sequence of length 1.
        log_probs = (outputs / self.temperature).log_softmax(-1).view(*targets.shape, -1)
        best, predicted = log_probs.max(-1)
        losses = -log_probs.gather(-1, targets[..., None]).sum((1, 2))
        return {
            "fault": losses.where((predicted != targets).any(1), -torch.inf),
            "target": targets,
            "predicted": predicted,
            "confidence": best.sum(1).exp(),
        }

    def summarize(self, results: Results, folder: Path | None) -> dict[str, Any]:
        """Return the accuracy's 95% confidence interval and the model's mean confidence.

        If `folder` is given, also write the misclassified samples with the highest loss there.
        """
        if not results.details.keys() >= {"target", "predicted", "confidence"}:
            return {}  # A subclass has overridden `details` and returns other entries.
        targets, predicted = results.details["target"], results.details["predicted"]
        present = set(targets.unique().tolist())
        if absent := [name for i, name in enumerate(self.class_names) if i not in present]:
            log.warning(
                "The scores leave out these classes, which have no sample: %s", list_briefly(absent)
            )
        if folder is not None:
            try:
                _class_report.write_mistakes(results, self.class_names, folder)
            except OSError as error:  # Only warn, because these files are optional.
                log.warning("Could not write mistakes.csv and mistakes.png: %s", error)
        accuracy = float((targets == predicted).double().mean())
        return {
            "accuracy_interval": list(wilson_interval(accuracy, len(targets))),
            "confidence": float(results.details["confidence"].mean()),
        }

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write the per-class results, the confusion matrix and the highest-loss mistakes."""
        return {"per_class": _class_report.write(results, self.class_names, folder)}


def _divide_by_temperature(temperature: float, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
    return logits / temperature
