"""Aligning one image to another, without labels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.errors import InputError
from stn.data.distortions._base import Distortion
from stn.data.samples import Sample, Samples
from stn.tasks._labels import number_labels
from stn.tasks.base import Task


class Registration(Task):
    """The model's methods `loss` and `scores` say how well it has aligned each pair."""

    headline = "error"
    output_size = 2
    output_name = "warped"
    columns = ("error",)

    def read_all(self, samples: Samples) -> Tensor:
        """Labels, if there are any, only keep the splits in proportion."""
        try:
            labels, names = number_labels(samples, "keep")
        except InputError:
            labels, names = torch.zeros(len(samples), dtype=torch.int64), []
        self.class_names = self.source_classes = self.source_classes or names
        return labels

    def strata(self, targets: Tensor) -> Tensor:
        return targets

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        if key == "data.distortion" and distortion and distortion.task != "registration":
            raise self._unsuited(key, distortion.task)

    def attach(self, model: nn.Module) -> None:
        if not (hasattr(model, "loss") and hasattr(model, "scores")):
            raise InputError(
                "a registration model needs the methods loss and scores; try model=registration"
            )
        self.model: Any = model

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.model.loss(inputs, outputs)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return self.model.scores(inputs, outputs)

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        return [(round(e, 6),) for e in self.model.scores(inputs, outputs)["error"].tolist()]

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor:
        """The fixed image, against which any misalignment stands out."""
        return inputs[:, inputs.shape[1] // 2 :]
