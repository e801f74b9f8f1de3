"""Fitting two parts of a model before the main training starts.

One is the angle localizer, which predicts the rotation that turns an image upright. The other is
the linear classification layer (the "head") that follows a trained backbone.
"""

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

# The angle localizer is trained on at most `_MAX_IMAGES` images. If an image's shorter side exceeds
# `_SHORT_SIDE` pixels, it is scaled down to that length. A higher resolution is not needed, because
# the localizer itself halves the size of its input.
_MAX_IMAGES, _SHORT_SIDE = 2000, 64
# The angle localizer predicts the rotation that turns an image upright. If its median error after
# training is larger than this, it is reset to always predict 0°, because such inaccurate rotations
# would do more harm than good.
_MAX_ERROR_DEGREES = 20


def initialize(settings: Train, model: nn.Module, data: TaskData, device: torch.device) -> bool:
    """Fit two optional parts of the model before the main training starts.

    If the model turns its images upright, train the localizer that predicts the angle, unless it is
    already trained. If the final linear layer can be fitted by logistic regression, fit it. Return
    whether that layer was fitted.
    """
    if isinstance(model, Upright):
        localizer = model.upright.localizer
        assert isinstance(localizer, AngleLocalizer)
        if not (settings.resume or _init_has_angle_localizer(settings)):
            _learn_upright(localizer, data, settings.seed)
        model.upright.requires_grad_(False).eval()
    if settings.resume or not _can_fit_head(settings, data):
        return False
    head = linear_head.fit_to(model.to(device), data, data.splits["train"])
    linear_head.install(model, head)
    assert isinstance(data.task, Classification)
    data.task.calibrate_with(head.held_out, data.targets[data.splits["train"]])
    return True


def _init_has_angle_localizer(settings: Train) -> bool:
    """Return whether the `init=` checkpoint already has a trained angle localizer."""
    options = open_checkpoint(settings.init)["model"]["options"] if settings.init else {}
    return options.get("localizer") == "angle"


def _can_fit_head(settings: Train, data: TaskData) -> bool:
    """Return whether the model's last layer can be fitted directly by logistic regression.

    That needs a trained backbone followed by a single linear layer, the standard classification
    task, and no synthetic distortion of the images (`data.distortion`).
    """
    model = dict(settings.model)
    is_frozen_init = model["name"] == "st_backbone" and settings.init and model["freeze"]
    if not (backbones.is_pretrained(model) or is_frozen_init) or model["hidden"] is not None:
        return False
    return type(data.task) is Classification and data.distortion is None


def _learn_upright(localizer: AngleLocalizer, data: TaskData, seed: int) -> None:
    """Train the localizer to turn images upright. If that fails, make it always predict 0°."""
    train, size = data.splits["train"], data.input_shape[1:]
    small = [round(side * min(1, _SHORT_SIDE / min(size))) for side in size]
    batches = data.batches_of(train[:: 1 + len(train) // _MAX_IMAGES])
    images = torch.cat([SF.adaptive_avg_pool2d(batch.inputs, small) for batch in batches])
    error = localizer.learn_upright(images, seed=seed)
    if error <= _MAX_ERROR_DEGREES:
        log.info("Upright: learned to rotate images upright, with a median error of %.1f°", error)
        return
    nn.init.zeros_(localizer.score.weight)  # The localizer then predicts 0° for every image.
    log.warning(
        "The upright orientation could not be learned from the training images (the median error "
        "is %.0f degrees), so no image will be rotated. If the objects have no upright "
        "orientation, try model.views=8",
        error,
    )
