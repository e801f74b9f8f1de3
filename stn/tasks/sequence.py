"""The sequence task, in which each sample has a fixed number of labels."""

from __future__ import annotations

from torch import Tensor

from stn.tasks.classification import Classification


class Sequence(Classification):
    """Classification with a fixed number of labels per sample, such as three digits.

    The model returns logits of shape (N, steps, classes), and the targets have shape (N, steps).
    The metric `accuracy` is the fraction of correct labels, and `sequence_accuracy` is the fraction
    of samples whose labels are all correct. The arguments are those of `Classification`.
    """

    distortion_task = "sequence"

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the classification scores, and whether all labels of each sample are correct."""
        scores = super().scores(inputs, outputs, targets)
        return scores | {"sequence_accuracy": scores["accuracy"].all(1)}
