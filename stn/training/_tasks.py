"""The loss and the metrics of each kind of model."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor

from stn.data._errors import InputError, unknown


class Task(Protocol):
    headline: str  # the metric that picks the best checkpoint

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """What training minimises."""

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Metrics per sample, so that sums over batches and processes count each once."""

    def rank(self, metrics: Mapping[str, float]) -> list[float]:
        """Sorts better results later."""

    def check(self, outputs: Any, targets: Tensor, classes: int) -> None:
        """Raise unless the model's outputs suit the data."""


class Classification:
    """Logits (N, classes), or (N, steps, classes) for sequences."""

    headline = "accuracy"

    def __init__(self, label_smoothing: float) -> None:
        self.label_smoothing = label_smoothing

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.flatten(0, -2)
        return F.cross_entropy(logits, targets.flatten(), label_smoothing=self.label_smoothing)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        right = (outputs.argmax(-1) == targets).view(len(targets), -1)
        losses = F.cross_entropy(outputs.movedim(-1, 1), targets, reduction="none")
        scores = {"loss": losses.view_as(right).mean(1), "accuracy": right.float().mean(1)}
        if targets.ndim > 1:
            scores["sequence_accuracy"] = right.all(1).float()
        return scores

    def rank(self, metrics: Mapping[str, float]) -> list[float]:
        return [metrics["accuracy"], -metrics["loss"]]

    def check(self, outputs: Any, targets: Tensor, classes: int) -> None:
        expected = ["N", *targets.shape[1:], classes]
        got = ["N", *outputs.shape[1:]] if isinstance(outputs, Tensor) else type(outputs).__name__
        if got != expected:
            raise InputError(f"the data needs logits of shape {expected}; the model gives {got}")


class Registration:
    """No labels: the model says how well it has aligned each pair."""

    headline = "error"

    def __init__(self, model: Any) -> None:
        self.model = model

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.model.loss(inputs, outputs)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return self.model.scores(inputs, outputs)

    def rank(self, metrics: Mapping[str, float]) -> list[float]:
        return [-metrics["error"]]

    def check(self, outputs: Any, targets: Tensor, classes: int) -> None:
        if not (hasattr(self.model, "loss") and hasattr(self.model, "scores")):
            raise InputError("a registration model needs the methods loss and scores")


def task_name(model: Any) -> str:
    return getattr(model, "task", "classification")


def task_for(model: Any, label_smoothing: float = 0.0) -> Task:
    match task_name(model):
        case "classification" | "sequence":
            return Classification(label_smoothing)
        case "registration":
            return Registration(model)
    raise unknown("task", task_name(model), ["classification", "sequence", "registration"])
