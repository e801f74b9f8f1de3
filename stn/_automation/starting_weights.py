"""What is learned before the first step: which way is up, and a pretrained backbone's head."""

import logging

import torch
from torch import nn

import stn.functional as SF
from stn._automation import backbones, linear_head
from stn._checkpoints.opening import open_checkpoint
from stn.models._wrappers import Upright
from stn.nn import AngleLocalizer
from stn.tasks import Classification
from stn.training._config.schema import Train
from stn.training._loop.task_data import TaskData

log = logging.getLogger(__name__)

_IMAGES, _SHORT_SIDE = 2000, 64  # plenty for the localizer, which halves the size again
_WORST_ERROR = 20  # in degrees. With a larger error, rotating images does more harm than good


def initialize(settings: Train, model: nn.Module, data: TaskData, device: torch.device) -> bool:
    """Prepare a model for training, and return whether it has a fitted head."""
    if isinstance(model, Upright):
        localizer = model.upright.localizer
        assert isinstance(localizer, AngleLocalizer)
        if not (settings.resume or _starts_with_upright(settings)):
            _learn_upright(localizer, data, settings.seed)
        model.upright.requires_grad_(False).eval()
    if settings.resume or not _can_fit_head(settings, data):
        return False
    head = linear_head.fit_to(model.to(device), data, data.splits["train"])
    linear_head.install(model, head)
    assert isinstance(data.task, Classification)
    data.task.calibrate_with(head.held_out, data.targets[data.splits["train"]])
    return True


def _starts_with_upright(settings: Train) -> bool:
    options = open_checkpoint(settings.init)["model"]["options"] if settings.init else {}
    return options.get("localizer") == "angle"


def _can_fit_head(settings: Train, data: TaskData) -> bool:
    """Whether the model is a trained backbone with one linear layer, under plain cross-entropy."""
    model = dict(settings.model)
    is_frozen_init = model["name"] == "st_backbone" and settings.init and model["freeze"]
    if not (backbones.is_pretrained(model) or is_frozen_init) or model["hidden"] is not None:
        return False
    return type(data.task) is Classification and data.distortion is None


def _learn_upright(localizer: AngleLocalizer, data: TaskData, seed: int) -> None:
    train, size = data.splits["train"], data.input_shape[1:]
    small = [round(side * min(1, _SHORT_SIDE / min(size))) for side in size]
    batches = data.batches_of(train[:: 1 + len(train) // _IMAGES])
    images = torch.cat([SF.adaptive_avg_pool2d(batch.inputs, small) for batch in batches])
    error = localizer.learn_upright(images, seed=seed)
    if error <= _WORST_ERROR:
        log.info("Upright: learned from the training images, with a median error of %.1f°", error)
        return
    nn.init.zeros_(localizer.score.weight)  # so that it finds an angle of 0 in any image
    log.warning(
        "The training images have no upright that can be found (the error is %.0f degrees), so "
        "none will be rotated. For objects that have no upright, try model.views=8",
        error,
    )
