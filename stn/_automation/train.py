"""`stn train`, which fills in the settings that the user has not set and runs the trainer."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from stn._automation.augmentation import CANDIDATES, choose_augmentation
from stn._automation.findings import inspect_data
from stn._automation.starting_weights import initialize
from stn._base.builtins import to_builtins
from stn.backends._select import want_native_calls
from stn.training._commands import train as trainer
from stn.training._config.resolve import is_unset, resolve
from stn.training._config.stored import resumed_config
from stn.training._loop.trainer import make_trainer, quiet_lightning
from stn.training._run import slurm
from stn.training._run.signals import Signals


def train(config: Mapping[str, Any]) -> dict[str, Any]:
    """Train a model, then evaluate its best checkpoint on the test split, as `stn train` does.

    Args:
        config: The config that `compose` returns.

    Returns:
        The content of the run's `summary.json`, such as the validation and test metrics.

    Raises:
        InputError: If the config or the data is invalid.
        SystemExit: If a signal such as SIGTERM stops the run. A checkpoint is written first.

    Examples:
        >>> from stn.training import compose, train
        >>> config = compose(["model=cnn", "trainer.max_epochs=1", "output_dir=run"])
        >>> summary = train(config)  # doctest: +SKIP
    """
    given = slurm.with_job_folder(to_builtins(config))
    settings, data, signals = resolve(given), None, Signals()
    if settings.resume:
        settings = resolve(resumed_config(given))
    with quiet_lightning(), signals.catching(*slurm.warning_signals()):
        is_first_process = make_trainer(settings.trainer).is_global_zero
        trainer.check(settings, is_first_process)
        want_native_calls(torch.device("cpu"))
        if not settings.resume:
            suggested, data, has_image_classes = inspect_data(given, settings)
            wants_trials = has_image_classes and settings.recipe and is_unset(given, "data.augment")
            if data is not None and wants_trials and is_first_process:
                augment = CANDIDATES[choose_augmentation(resolve(given, suggested), data)]
                suggested["data"]["augment"], data = augment, data.with_augmentation(augment)
            settings = resolve(given, suggested)
        return trainer.train(settings, data, functools.partial(initialize, settings), signals)
