"""A fixed number of labels for each sample."""

from __future__ import annotations

from torch import Tensor

from stn.tasks.classification import Classification


class Sequence(Classification):
    """Logits (N, steps, classes). `accuracy` counts labels, and `sequence_accuracy` samples."""

    distortion_task = "sequence"

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        scores = super().scores(inputs, outputs, targets)
        return scores | {"sequence_accuracy": scores["accuracy"].all(1)}
