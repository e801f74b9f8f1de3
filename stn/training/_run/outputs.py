"""All that the first process writes while a run goes on, but for checkpoints."""

import itertools
import json
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar as LightningBar
from lightning.pytorch.loggers import Logger

import stn
from stn._base.errors import list_briefly
from stn._base.redaction import without_secrets
from stn.training._config.schema import Train
from stn.training._config.stored import write_run_config
from stn.training._loop.learner import Learner
from stn.training._loop.lightning_private import set_root
from stn.training._loop.task_data import TaskData
from stn.training._run.data_report import report_data
from stn.training._run.folder import METRICS
from stn.training._run.metrics import MetricsFile
from stn.training._run.progress_bar import ProgressBar
from stn.training._run.trackers import TENSORBOARD, open_logger
from stn.training.watch import LearningCurves, TransformerStatistics, WarpPictures

log = logging.getLogger(__name__)

_WATCHED_VALUES = 2**22  # bounds the batch that pictures and statistics are made from


class _MetricsLogger(Logger):
    """Being the first logger, it also keeps callbacks' own checkpoints away from ours."""

    name, version = "", ""

    def __init__(self, file: MetricsFile) -> None:
        super().__init__()
        self.file = file

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.file.append(metrics, step or 0)


def logger_sections(settings: Train) -> list[Mapping[str, Any]]:
    sections: list[Mapping[str, Any]] = [settings.logger] if settings.logger else []
    chosen = [section.get("_target_") for section in sections]
    return sections + [TENSORBOARD] * (
        settings.tensorboard and TENSORBOARD["_target_"] not in chosen
    )


def attach_outputs(
    settings: Train,
    trainer: Trainer,
    learner: Learner,
    data: TaskData,
    folder: Path,
    cleanup: ExitStack,
) -> TransformerStatistics:
    """Add the loggers and callbacks that write, and return the one that measures transformers."""
    file = MetricsFile(folder / METRICS, trainer.global_step if settings.resume else None)
    trainer.loggers = [_MetricsLogger(file)]
    run_ids = learner.progress.run_ids
    for section in logger_sections(settings):
        is_new = section["_target_"] not in run_ids
        opened = open_logger(section, folder, run_ids, required=not settings.resume)
        trainer.loggers.append(cleanup.enter_context(opened))
        if is_new:  # MLflow refuses to change a run's parameters
            trainer.loggers[-1].log_hyperparams(without_secrets(settings.as_config()))
    if not settings.resume:  # which keeps its config until it has saved a step with the new one
        write_run_config(folder, settings.as_config())
    set_root(trainer, folder / "callbacks")
    report_data(data, folder, settings.pictures)

    inputs, _ = data.preview(max(2, min(64, _WATCHED_VALUES // math.prod(data.input_shape))))
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own_bar = any(isinstance(callback, LightningBar) for callback in callbacks)
    callbacks.append(ProgressBar(learner, settings.trainer.enable_progress_bar and not own_bar))
    callbacks.append(statistics := TransformerStatistics(learner.model, inputs, warn_if_idle=False))
    if settings.pictures:
        callbacks += [WarpPictures(learner.model, inputs, folder), LearningCurves(folder)]
    return statistics


def parameter_count(learner: Learner) -> int:
    return sum(parameter.numel() for parameter in learner.model.parameters())


def announce(
    settings: Train, trainer: Trainer, learner: Learner, data: TaskData, folder: Path
) -> None:
    log.info("Data: %s", data.collection.source)
    log.info(
        "      %s; inputs %s; %s",
        ", ".join(f"{len(data.splits[split]):,} {split}" for split in ("train", "val", "test")),
        "x".join(map(str, data.input_shape)),
        f"classes {list_briefly(names)}"
        if (names := data.task.class_names)
        else list_briefly(data.task.columns),
    )
    if data.spec.test_size == "val":
        log.info("      the data's val split is the test set, and validation is cut from train")
    if groups := data.spec.group_column or data.spec.group:
        log.info("      samples stay in one split if they have the same group: %s", groups)
    for section, keys in itertools.groupby(settings.suggested, lambda key: key.partition(".")[0]):
        values = settings.as_config().get(section, {})
        shown = (f"{key}={_as_typed(values.get(key.partition('.')[2]))}" for key in keys)
        log.info("Suggested by the data: %s", " ".join(shown))
    device = trainer.strategy.root_device
    count, backend = parameter_count(learner), stn.backend(device.type)
    log.info(
        "Model: %s, %s parameters, on %s with the %s backend",
        settings.model.name,
        f"{count:,}",
        device,
        backend,
    )
    resuming = f" (resuming at step {trainer.global_step})" if trainer.global_step else ""
    log.info("Run folder: %s%s", folder, resuming)


def _as_typed(value: Any) -> str:
    """A value as it is written on the command line."""
    return json.dumps(value, separators=(",", ":")).replace('"', "")
