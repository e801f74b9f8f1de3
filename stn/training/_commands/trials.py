"""Scoring one candidate of `stn choose` on training samples that it has not seen."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

import stn.models
from stn.training._config.schema import Config, Train
from stn.training._loop.datamodule import DataModule
from stn.training._loop.learner import Learner
from stn.training._loop.trainer import StopAt, make_trainer, total_steps
from stn.training._start import linear_head
from stn.training.prepare import Parts, prepare

TIMED_SIDE = 112
OUT_OF_TIME = "the time ran out"
_MOST_STEPS = 1000  # a large set has more in the real run


@dataclass
class Trial:
    """`right`, `wrong` and `test` hold indices of samples. With a `problem` they are empty."""

    label: str
    overrides: list[str] = field(default_factory=list)
    right: list[int] = field(default_factory=list)
    wrong: list[int] = field(default_factory=list)
    test: list[int] = field(default_factory=list)
    folds: int = 0
    seconds: float = 0.0
    problem: str | None = None

    def add(self, parts: Parts, indices: Tensor, logits: Tensor, folds: int) -> None:
        is_right = logits.argmax(1).cpu() == parts.data.targets[indices]
        self.right += indices[is_right].tolist()
        self.wrong += indices[~is_right].tolist()
        self.test, self.folds = parts.data.splits["test"].tolist(), self.folds + folds


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def seconds_for_a_picture(backbone: str) -> float:
    """On this machine, at `TIMED_SIDE`. It needs no weights."""
    model = stn.models.create("st_backbone", 3, TIMED_SIDE, backbone=backbone, glimpses=0)
    model, images = model.to(_device()).eval(), torch.zeros(16, 3, TIMED_SIDE, TIMED_SIDE)
    with torch.no_grad():
        for _ in ("to warm up", "timed"):
            start = time.monotonic()
            model(images.to(_device())).cpu()
    return (time.monotonic() - start) / len(images)


def _folds(parts: Parts, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's, and those that there are."""
    folds = parts.data.folds(indices)
    if len(folds.unique()) < 2:
        raise ValueError("the samples form too few groups to hold some out")
    return folds, folds.unique()


def try_backbone(trial: Trial, config: Config, stride: int) -> Tensor | None:
    """On every fold, with one in `stride` samples. Returns their features, if that is all."""
    parts = prepare(config, _device())
    data, indices = parts.data, parts.data.splits["train"][::stride]
    folds, kinds = _folds(parts, indices)
    features = linear_head.features_of(parts.model.to(_device()), data, indices)  # type: ignore[arg-type]
    weights = linear_head.class_weights(data)
    head = linear_head.fit_head(features, data.targets[indices], folds, weights)
    trial.add(parts, indices, head.held_out, len(kinds))
    return features if stride == 1 else None


def try_network(trial: Trial, config: Config, seconds: float) -> None:
    """On its next fold, unless training takes longer than `seconds`."""
    parts = prepare(config, _device())
    data, train, settings = parts.data, parts.data.splits["train"], Train.parse(parts.config)
    folds, kinds = _folds(parts, train)
    if trial.folds >= len(kinds):
        return
    is_held = folds == kinds[trial.folds]
    data.splits = data.splits | {"train": train[~is_held]}
    limits = {"limit_val_batches": 0, "max_time": {"seconds": seconds}}
    trainer = make_trainer(settings.trainer.model_copy(update=limits))
    loaders = DataModule(data, seed=settings.seed)
    learner = Learner(parts.model, parts.config, task=data.task)
    learner.total_steps = total_steps(trainer, loaders, _MOST_STEPS)
    trainer.callbacks.append(StopAt(learner.total_steps))  # type: ignore[attr-defined]
    trainer.fit(learner, datamodule=loaders)
    if trainer.global_step < learner.total_steps:
        raise TimeoutError(OUT_OF_TIME)
    model = parts.model.to(_device()).eval()
    with torch.no_grad():
        logits = [model(batch.inputs.to(_device())) for batch in data.batches_of(train[is_held])]
    trial.add(parts, train[is_held], torch.cat(logits), 1)
