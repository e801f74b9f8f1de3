"""`stn train`: fill in the settings that the user has left open, and run the trainer."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from stn._automation.augmentation import CANDIDATES, choose_augmentation
from stn._automation.findings import look_at_data
from stn._automation.starting_weights import initialize
from stn._base.builtins import to_builtins
from stn.backends._select import want_native_calls
from stn.training._commands import train as trainer
from stn.training._config.resolve import is_open, resolve
from stn.training._config.stored import resumed_config
from stn.training._loop.trainer import make_trainer, plain_lightning
from stn.training._run import slurm
from stn.training._run.signals import Signals


def train(config: Mapping[str, Any]) -> dict[str, Any]:
    """Train, test the best checkpoint once, and return what `summary.json` holds.

    `config` comes from `compose`. A signal raises `SystemExit` once a checkpoint is written.
    """
    given = slurm.with_job_folder(to_builtins(config))
    settings, data, signals = resolve(given), None, Signals()
    if settings.resume:
        settings = resolve(resumed_config(given))
    with plain_lightning(), signals.catching(*slurm.warning_signals()):
        is_first_process = make_trainer(settings.trainer).is_global_zero
        trainer.check(settings, is_first_process)
        want_native_calls(torch.device("cpu"))
        if not settings.resume:
            suggested, data, has_image_classes = look_at_data(given, settings)
            wants_trials = has_image_classes and settings.recipe and is_open(given, "data.augment")
            if data is not None and wants_trials and is_first_process:
                augment = CANDIDATES[choose_augmentation(resolve(given, suggested), data)]
                suggested["data"]["augment"], data = augment, data.with_augmentation(augment)
            settings = resolve(given, suggested)
        return trainer.train(settings, data, functools.partial(initialize, settings), signals)
