"""What is learnt before the first step: which way is up, and a pretrained backbone's head."""

import logging

import torch
from torch import Tensor, nn

import stn.functional as SF
from stn.models._backbone import GlimpseBackbone
from stn.nn import AngleLocalizer
from stn.tasks import _calibration
from stn.training._loop.task_data import TaskData
from stn.training._start import linear_head

log = logging.getLogger(__name__)

_PICTURES, _SHORT_SIDE = 2000, 64  # plenty for the localiser, which halves them again
_WORST_ERROR = 20  # in degrees. With more, turning pictures does more harm than good


def learn_upright(localizer: AngleLocalizer, data: TaskData, seed: int) -> None:
    train, size = data.splits["train"], data.input_shape[1:]
    small = [round(side * min(1, _SHORT_SIDE / min(size))) for side in size]
    batches = data.batches_of(train[:: 1 + len(train) // _PICTURES])
    images = torch.cat([SF.adaptive_avg_pool2d(batch.inputs, small) for batch in batches])
    error = localizer.learn_upright(images, seed=seed)
    if error <= _WORST_ERROR:
        log.info("Upright: learnt from the training pictures, to %.1f degrees in the median", error)
        return
    nn.init.zeros_(localizer.score.weight)  # which finds an angle of 0 in any picture
    log.warning(
        "The training pictures have no upright that can be found (the error is %.0f degrees), so "
        "none will be turned. For objects that lie any way round, try model.views=8",
        error,
    )


def fit_head(model: GlimpseBackbone, data: TaskData, features: Tensor | None) -> None:
    """`features` are those of the training samples, if they have been computed already."""
    train = data.splits["train"]
    if features is None:
        features = linear_head.features_of(model, data, train)
    labels = data.targets[train]
    head = linear_head.fit_head(
        features, labels, data.folds(train), linear_head.class_weights(data)
    )
    linear_head.install(model, head)
    data.task._earlier_losses = _calibration.losses(head.held_out, labels).sum(0).tolist()
