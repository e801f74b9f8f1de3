"""Trials: training a candidate on a part of the training split, and scoring it on the rest."""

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
from stn.training._loop.trainer import StopAt, make_trainer, total_steps
from stn.training.prepare import make_model

_MOST_SCORED = 4000  # the standard error is then under one point
_MOST_BACKBONE_SAMPLES = 1200  # more would hardly change which backbone wins


@dataclass
class Score:
    """A candidate's results on held-out samples, as lists with an entry for each of them."""

    samples: list[int]
    is_right: list[bool]
    losses: list[float]  # of the calibrated logits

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
        """Whether it is less accurate on the same samples, by at least so many standard errors.

        Only the samples on which the two differ count, as in McNemar's test.
        """
        pairs = list(zip(self.is_right, other.is_right, strict=True))
        lost, won = pairs.count((False, True)), pairs.count((True, False))
        return lost > won and lost - won >= standard_errors * math.sqrt(lost + won)

    def shared_with(self, other: "Score") -> "Score":
        """The results on those samples that `other` has too, in the order of their indices."""
        place = {sample: i for i, sample in enumerate(self.samples)}
        shared = [place[sample] for sample in sorted(place.keys() & set(other.samples))]
        return Score(*([own[i] for i in shared] for own in vars(self).values()))


class TooFewSamples(InputError):
    """No samples can be held out of the training split."""

    def __init__(self) -> None:
        super().__init__("the samples form too few groups to hold some out")


class Trials:
    """Holds out a quarter of the training split, and starts trials on the rest from one model.

    Args:
        most_samples: a trial trains on at most about this many.

    Attributes:
        is_partial: whether that limit leaves some samples out.
    """

    def __init__(self, settings: Train, data: TaskData, most_samples: int | None = None) -> None:
        train, folds = data.splits["train"], data.folds(data.splits["train"])
        # Groups can make the folds unequal.
        is_held = folds == (folds.bincount() - len(train) / 4).abs().argmin()
        if not 0 < is_held.sum() < len(train) - 1:
            raise TooFewSamples
        self.held_out = _evenly(train[is_held], _MOST_SCORED)
        used = _evenly(train[~is_held], most_samples or len(train))
        self.is_partial = len(used) < int((~is_held).sum())
        # The task is copied too, as fitting a head leaves its calibration there.
        self._settings, self._data = settings, copy.copy(data)
        self._data.splits, self._data.task = data.splits | {"train": used}, copy.copy(data.task)
        device = one_process_trainer(settings).strategy.root_device
        with logging_at(logging.ERROR, "stn"):  # the real run will say all that there is to say
            self._model = make_model(settings, self._data, device).model
            initialize(settings, self._model, self._data, device)

    def start(self, augment: object) -> "Trial":
        """A trial with this `data.augment`, which has yet to be trained."""
        data = self._data.with_augmentation(augment)
        return Trial(self._settings, copy.deepcopy(self._model), data, self.held_out)


class Trial:
    """One candidate's model. `score` is its result on the held-out samples, once it is trained."""

    score: Score

    def __init__(self, settings: Train, model: nn.Module, data: TaskData, held_out: Tensor) -> None:
        self._settings, self._model, self._data, self._held_out = settings, model, data, held_out
        self._rounds = 0

    def train(self, steps: int) -> Self:
        """Train for this many more steps, with a learning rate schedule of that length."""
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
        """On some of its own training samples, without augmentation."""
        return self._score_on(_evenly(self._data.splits["train"], 256)).accuracy

    def _score_on(self, indices: Tensor) -> Score:
        model = self._model.to(self._device).eval()
        with torch.no_grad():
            batches = self._data.batches_of(indices)
            logits = torch.cat([model(batch.inputs.to(self._device)) for batch in batches])
        return Score.of(logits.float().cpu(), self._data, indices)


def _evenly(indices: Tensor, most: int) -> Tensor:
    """At most this many, evenly spaced, which keeps the classes of a folder in proportion."""
    if len(indices) <= most:
        return indices
    return indices[torch.arange(most) * len(indices) // most]


def one_process_trainer(settings: Train) -> Trainer:
    """A trainer for the same kind of device, without validation and without a length."""
    kept = ("accelerator", "precision", "gradient_clip_val", "accumulate_grad_batches")
    options = {key: value for key, value in settings.trainer if key in kept}
    options |= {"devices": 1, "limit_val_batches": 0}
    if isinstance(devices := settings.trainer.others.get("devices"), list):
        options["devices"] = devices[:1]
    with logging_at(logging.ERROR, "stn"):
        return make_trainer(type(settings.trainer).parse(options))


def steps_of_run(settings: Train, data: TaskData) -> int:
    """How many steps the real run will take."""
    return total_steps(make_trainer(settings.trainer), Loaders(data), settings.trainer.max_steps)


def score_frozen_backbone(settings: Train, data: TaskData) -> Score:
    """Its features are computed once, so all training samples are held out in turn."""
    device, train = one_process_trainer(settings).strategy.root_device, data.splits["train"]
    indices = _evenly(train, _MOST_BACKBONE_SAMPLES)
    if len(data.folds(indices).unique()) < 2:
        raise TooFewSamples
    model = make_model(settings, data, device).model.to(device)
    return Score.of(linear_head.fit_to(model, data, indices).held_out, data, indices)
