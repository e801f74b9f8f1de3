"""Reading the data to suggest values for the settings that the user has not set."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn._automation import backbones
from stn._automation.suggestions import (
    ImageFacts,
    suggested_before_reading,
    suggested_for_clustering,
    suggested_for_images,
)
from stn._automation.survey import survey
from stn._checkpoints.opening import open_checkpoint
from stn.data.preprocessing import Size
from stn.tasks import Clustering
from stn.training._config.resolve import resolve
from stn.training._config.schema import Config, Train
from stn.training._loop.task_data import TaskData
from stn.training.prepare import choose_task, read_data

_IMAGES_TO_MEASURE = 128


class Findings(NamedTuple):
    """The result of inspecting the data before training.

    Attributes:
        suggested: The suggested settings, as a partial config. `data.augment` is not among them,
            because it is chosen later by short training runs.
        data: The loaded data, or None if the suggestions did not require reading it.
        has_image_classes: Whether the task is to classify image files.
    """

    suggested: Config
    data: TaskData | None = None
    has_image_classes: bool = False


def inspect_data(given: Mapping[str, Any], draft: Train) -> Findings:
    """Inspect the data, and return the settings that are suggested for it.

    `given` holds only the settings that the user set. `draft` holds the same settings, with
    defaults for all other keys.
    """
    task = choose_task(draft)
    if draft.data.name != "files":
        if not isinstance(task, Clustering):
            return Findings(suggested_before_reading(given))
        data = read_data(draft, task)
        return Findings(_for_clustering(given, data), data)
    found = survey(given, draft.data, task, _size_of_trained_model(draft))
    suggested = {"data": found.suggested}
    data = read_data(resolve(given, suggested), task, listing=found.listing)
    if found.has_image_classes:
        suggested |= suggested_for_images(given, _facts_of(data))
    elif isinstance(task, Clustering):
        suggested |= _for_clustering(given, data)
    return Findings(suggested, data, found.has_image_classes)


def _facts_of(data: TaskData) -> ImageFacts:
    return ImageFacts(
        size=tuple(data.input_shape[1:]),
        training_samples=len(data.splits["train"]),
        validation_samples=len(data.splits["val"]),
        batch_size=data.spec.batch_size,
    )


def _for_clustering(given: Mapping[str, Any], data: TaskData) -> Config:
    train = data.splits["train"]
    batches = data.batches_of(train[:: 1 + len(train) // _IMAGES_TO_MEASURE])
    is_plain = torch.cat([_has_plain_border(batch.inputs) for batch in batches])
    return suggested_for_clustering(given, _facts_of(data), bool(is_plain.float().mean() > 0.75))


def _has_plain_border(images: Tensor) -> Tensor:
    """Return whether three quarters of each image's border have one color, apart from noise."""
    edges = images[..., [0, -1], :], images[..., [0, -1]]
    border = torch.cat([edge.flatten(2) for edge in edges], dim=2)
    deviations = (border - border.median(2, keepdim=True).values).abs().amax(1)
    low, high = images.flatten(2).aminmax(dim=2)
    return deviations.quantile(0.75, dim=1) <= 0.05 * (high - low).amax(1)


def _size_of_trained_model(settings: Train) -> Size | None:
    """Return the input size that suits the weights that training starts from.

    For an `init=` checkpoint, this is the size that it was trained on. For a pretrained backbone,
    it is the backbone's default size. If training starts from random weights, return None.
    """
    if settings.init:
        return tuple(open_checkpoint(settings.init)["input_shape"][1:])
    model = dict(settings.model)
    return (
        (backbones.default_side(model["backbone"]),) * 2 if backbones.is_pretrained(model) else None
    )
