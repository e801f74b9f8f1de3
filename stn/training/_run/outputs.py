"""The logs, metrics and images that the first process (rank 0) writes during a run."""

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

# During training, one fixed batch is used to plot the warps and to compute statistics of the
# spatial transformers. This constant limits the size of that batch (samples x channels x pixels).
_MAX_PREVIEW_VALUES = 2**22


class _MetricsLogger(Logger):
    """The logger that writes metrics.csv.

    It must be the Trainer's first logger, because Lightning's checkpoint callbacks take their
    output folder from the first logger. With this logger first, those callbacks write to a
    different folder from the one that holds stn's own checkpoints.
    """

    name, version = "", ""

    def __init__(self, file: MetricsFile) -> None:
        super().__init__()
        self.file = file

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, because the hyperparameters are saved in config.yaml."""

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
    """Give the trainer the loggers and the callbacks that write the run's outputs.

    Return the callback that computes statistics of the spatial transformers.
    """
    file = MetricsFile(folder / METRICS, trainer.global_step if settings.resume else None)
    trainer.loggers = [_MetricsLogger(file)]
    run_ids = learner.progress.run_ids
    for section in logger_sections(settings):
        is_new = section["_target_"] not in run_ids
        opened = open_logger(section, folder, run_ids, required=not settings.resume)
        trainer.loggers.append(cleanup.enter_context(opened))
        # Log the hyperparameters only if this logger is new to the run, because MLflow refuses to
        # change them when a run is resumed.
        if is_new:
            trainer.loggers[-1].log_hyperparams(without_secrets(settings.as_config()))
    # Write the config file now only for a new run. A resumed run updates that file later, when it
    # saves its next checkpoint.
    if not settings.resume:
        write_run_config(folder, settings.as_config())
    set_root(trainer, folder / "callbacks")
    report_data(data, folder, settings.pictures)

    inputs, _ = data.preview(max(2, min(64, _MAX_PREVIEW_VALUES // math.prod(data.input_shape))))
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    has_user_bar = any(isinstance(callback, LightningBar) for callback in callbacks)
    callbacks.append(
        ProgressBar(learner, settings.trainer.enable_progress_bar and not has_user_bar)
    )
    callbacks.append(statistics := TransformerStatistics(learner.model, inputs, warn_if_idle=False))
    if settings.pictures:
        callbacks += [WarpPictures(learner.model, inputs, folder), LearningCurves(folder)]
    return statistics


def parameter_count(learner: Learner) -> int:
    return sum(parameter.numel() for parameter in learner.model.parameters())


def log_overview(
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
        log.info("      the data's 'val' split is the test set; validation uses part of 'train'")
    if groups := data.spec.group_column or data.spec.group:
        log.info("      samples stay in one split if they have the same group: %s", groups)
    for section, keys in itertools.groupby(settings.suggested, lambda key: key.partition(".")[0]):
        values = settings.as_config().get(section, {})
        shown = (f"{key}={_format_override(values.get(key.partition('.')[2]))}" for key in keys)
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


def _format_override(value: Any) -> str:
    """Format a value as it would be typed on the command line."""
    return json.dumps(value, separators=(",", ":")).replace('"', "")
