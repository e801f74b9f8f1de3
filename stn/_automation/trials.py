"""Short trial runs that compare candidate settings, such as augmentations or backbones.

A trial trains on some samples of the training split, and is scored on other samples of that split.
"""

import copy
import logging
import math
from dataclasses import dataclass
from typing import Self

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from stn._automation import linear_head
from stn._automation.starting_weights import initialize
from stn._base.errors import InputError
from stn._base.logs import logging_at
from stn.tasks import _calibration
from stn.training._config.schema import Train
from stn.training._loop.datamodule import Loaders
from stn.training._loop.learner import Learner
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import StopAt, is_pretrained, make_trainer, total_steps
from stn.training.prepare import make_model

# A trial run is scored on at most this many held-out samples. That is enough to keep the standard
# error of its accuracy below 0.01.
_MAX_SCORED_SAMPLES = 4000
# Pretrained backbones are compared on at most this many samples. More samples would rarely change
# which backbone scores best.
_MAX_BACKBONE_SAMPLES = 1200


@dataclass
class Score:
    """One model's results on held-out samples. Each list has one entry per sample."""

    samples: list[int]
    is_right: list[bool]
    losses: list[float]  # The cross-entropy after temperature scaling.

    @classmethod
    def of(cls, logits: Tensor, data: TaskData, indices: Tensor) -> Self:
        labels = data.targets[indices]
        losses = _calibration.losses(logits, labels)
        best = losses[:, losses.sum(0).argmin()]
        return cls(indices.tolist(), (logits.argmax(1) == labels).tolist(), best.tolist())

    @property
    def accuracy(self) -> float:
        return sum(self.is_right) / len(self.samples)

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.samples)

    def is_behind(self, other: "Score", standard_errors: float = 1) -> bool:
        """Return whether this accuracy is clearly lower than the accuracy of `other`.

        The difference must be at least `standard_errors` standard errors. Both scores must be for
        the same samples. As in McNemar's test, a sample counts only if one of the two models
        classified it correctly and the other did not.
        """
        pairs = list(zip(self.is_right, other.is_right, strict=True))
        lost, won = pairs.count((False, True)), pairs.count((True, False))
        return lost > won and lost - won >= standard_errors * math.sqrt(lost + won)

    def shared_with(self, other: "Score") -> "Score":
        """Return a `Score` of only the samples that are also in `other`, sorted by sample index."""
        position = {sample: i for i, sample in enumerate(self.samples)}
        shared = [position[sample] for sample in sorted(position.keys() & set(other.samples))]
        return Score(*([values[i] for i in shared] for values in vars(self).values()))


class TooFewSamples(InputError):
    """Raised if no samples of the training split can be held out for scoring.

    The split has either too few samples or too few groups. A group is a set of related samples,
    such as duplicates, that must stay together.
    """

    def __init__(self) -> None:
        super().__init__(
            "there are too few training samples, or groups of related samples, to hold some out "
            "for a trial run; add data, or check that data.group and data.group_column do not "
            "put most samples into one group"
        )


class Trials:
    """Starts trial runs that share their initial weights and their held-out samples.

    About a quarter of the training split is held out for scoring, and the trials train on the rest.

    Args:
        settings: The settings of the full training run that follows the trials.
        data: The data of that run.
        max_samples: The maximum number of samples that a trial trains on, or None for no limit.

    Attributes:
        is_partial: Whether `max_samples` excludes some of the training samples.
    """

    def __init__(self, settings: Train, data: TaskData, max_samples: int | None = None) -> None:
        train, folds = data.splits["train"], data.folds(data.splits["train"])
        # Related samples, such as duplicates, stay in the same fold, so the folds can differ in
        # size. Hold out the fold whose size is closest to a quarter of the samples.
        is_held = folds == (folds.bincount() - len(train) / 4).abs().argmin()
        if not 0 < is_held.sum() < len(train) - 1:
            raise TooFewSamples
        self.held_out = _evenly_spaced(train[is_held], _MAX_SCORED_SAMPLES)
        used = _evenly_spaced(train[~is_held], max_samples or len(train))
        self.is_partial = len(used) < int((~is_held).sum())
        # Copy `data` and its task, so that the trials don't change the originals. Fitting a linear
        # head, for example, stores calibration data in the task.
        self._settings, self._data = settings, copy.copy(data)
        self._data.splits, self._data.task = data.splits | {"train": used}, copy.copy(data.task)
        device = one_process_trainer(settings).strategy.root_device
        # Hide warnings and info messages, because the full training run will log them later.
        with logging_at(logging.ERROR, "stn"):
            self._model = make_model(settings, self._data, device).model
            initialize(settings, self._model, self._data, device)

    def start(self, augment: object) -> "Trial":
        """Return a new, untrained trial that uses `augment` as its `data.augment` setting."""
        data = self._data.with_augmentation(augment)
        return Trial(self._settings, copy.deepcopy(self._model), data, self.held_out)


class Trial:
    """One trial run. After `train`, `score` has the model's results on the held-out samples."""

    score: Score

    def __init__(self, settings: Train, model: nn.Module, data: TaskData, held_out: Tensor) -> None:
        self._settings, self._model, self._data, self._held_out = settings, model, data, held_out
        self._rounds = 0

    def train(self, steps: int) -> Self:
        """Train for `steps` more steps with a new learning rate schedule, and update `score`."""
        trainer = one_process_trainer(self._settings)
        self._device = trainer.strategy.root_device
        learner = Learner(self._model.train(), self._settings, task=self._data.task)
        learner.total_steps = steps
        trainer.callbacks.append(StopAt(steps))  # type: ignore[attr-defined]
        with logging_at(logging.ERROR, "stn"):
            trainer.fit(learner, Loaders(self._data, seed=self._settings.seed + self._rounds))
        self._rounds += 1
        self.score = self._score_on(self._held_out)
        return self

    def training_accuracy(self) -> float:
        """Return the accuracy on up to 256 training samples, without augmentation."""
        return self._score_on(_evenly_spaced(self._data.splits["train"], 256)).accuracy

    def _score_on(self, indices: Tensor) -> Score:
        model = self._model.to(self._device).eval()
        with torch.no_grad():
            batches = self._data.batches_of(indices)
            logits = torch.cat([model(batch.inputs.to(self._device)) for batch in batches])
        return Score.of(logits.float().cpu(), self._data, indices)


def _evenly_spaced(indices: Tensor, limit: int) -> Tensor:
    """Return at most `limit` evenly spaced indices.

    Even spacing keeps the class proportions when the samples are sorted by class folder.
    """
    if len(indices) <= limit:
        return indices
    return indices[torch.arange(limit) * len(indices) // limit]


def one_process_trainer(settings: Train) -> Trainer:
    """Return a single-device trainer that uses the accelerator and precision in `settings`.

    The trainer does no validation and has no step limit.
    """
    copied_keys = ("accelerator", "precision", "gradient_clip_val", "accumulate_grad_batches")
    options = {key: value for key, value in settings.trainer if key in copied_keys}
    options |= {"devices": 1, "limit_val_batches": 0}
    if isinstance(devices := settings.trainer.others.get("devices"), list):
        options["devices"] = devices[:1]
    with logging_at(logging.ERROR, "stn"):
        return make_trainer(
            type(settings.trainer).parse(options), is_pretrained(settings.model.others)
        )


def steps_of_run(settings: Train, data: TaskData) -> int:
    """Return the number of steps that the full training run with these `settings` will take."""
    return total_steps(make_trainer(settings.trainer), Loaders(data), settings.trainer.max_steps)


def score_frozen_backbone(settings: Train, data: TaskData) -> Score:
    """Score a frozen backbone with a linear head by cross-validation on training samples.

    This is fast, because the backbone's features are computed only once and reused for every fold.
    """
    device, train = one_process_trainer(settings).strategy.root_device, data.splits["train"]
    indices = _evenly_spaced(train, _MAX_BACKBONE_SAMPLES)
    if len(data.folds(indices).unique()) < 2:
        raise TooFewSamples
    model = make_model(settings, data, device).model.to(device)
    return Score.of(linear_head.fit_to(model, data, indices).held_out, data, indices)
