"""Trains and tests one model with the given settings, and writes the results to a folder."""

import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

from stn._base.errors import InputError
from stn.data.splits.cut import LEFT_OUT
from stn.training._config.schema import Train
from stn.training._config.stored import find_run, inputs_of
from stn.training._loop import cluster
from stn.training._loop.collector import Collector
from stn.training._loop.datamodule import Loaders
from stn.training._loop.learner import DivergedError, Learner
from stn.training._loop.optimizers import check_optimizer
from stn.training._loop.plugins import check_callbacks, check_target, make_callbacks
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import (
    StopAt,
    is_pretrained,
    make_trainer,
    total_steps,
)
from stn.training._run import folder as folders
from stn.training._run import outputs, resuming, slurm
from stn.training._run.saving import Saver
from stn.training._run.signals import Signals, Stopped
from stn.training._run.summary import (
    Summary,
    describe_setup,
    format_metrics,
    prefixed,
    read_summary,
    write_summary,
)
from stn.training.prepare import choose_task, make_model, read_data

log = logging.getLogger(__name__)

_MISTAKES_SHOWN = 32


# A function that sets a model's starting weights, and returns whether the model can already make
# good predictions. If it can, the model is validated before training and saved as best.ckpt.
# Trained weights then replace the starting weights in that file only if they score at least as
# well.
Initialize = Callable[[nn.Module, TaskData, torch.device], bool]


def check(settings: Train, is_first_process: bool) -> None:
    """Raise an `InputError` for any wrong setting that can be detected without reading the data."""
    check_optimizer(settings.optimizer)
    check_callbacks(settings.callbacks)
    for section in outputs.logger_sections(settings):
        check_target("logger", section, Logger)
    if is_first_process and settings.output_dir and not settings.resume:
        folders.check_run_folder(settings.output_dir, settings.overwrite, inputs_of(settings))


def train(
    settings: Train, data: TaskData | None, initialize: Initialize, signals: Signals
) -> Summary:
    """Train a model, test its best checkpoint once, and return the contents of `summary.json`.

    Args:
        settings: The run's settings, which must have passed `check`.
        data: The result of `read_data` for these settings, or None to read the data here.
        initialize: A function that sets the model's starting weights, and returns whether the model
            already predicts well with them.
        signals: An object that records requests to stop the run, such as SIGINT and SIGTERM.
    """
    with ExitStack() as cleanup:
        trainer = make_trainer(settings.trainer, is_pretrained(settings.model.others))
        device, is_first = trainer.strategy.root_device, trainer.is_global_zero
        folder, last = None, None
        if settings.resume:
            folder = find_run(settings.resume)
            if is_first:
                cleanup.enter_context(folders.lock_folder(folder))
            last = resuming.read_last(folder, settings)

        # Read the data and build the model first, so that an error in either leaves no run folder.
        data = data or read_data(settings, choose_task(settings, last), last)
        model, description, metrics = make_model(settings, data, device)
        is_trained = initialize(model, data, device)

        # Set up the data module, the LightningModule and the callbacks.
        loaders = Loaders(data, seed=settings.seed)
        learner = Learner(model, settings, task=data.task)
        learner.header = data.header(description, settings.as_config())
        learner.total_steps = total_steps(trainer, loaders, settings.trainer.max_steps)
        if not (learner.total_steps or is_trained or last):
            raise InputError(
                "trainer.max_epochs must be above 0, unless the model has a pretrained backbone"
            )
        callbacks = make_callbacks(
            settings.callbacks, data.task, _monitorable_names(metrics, trainer)
        )
        trainer.callbacks += [*callbacks.values(), StopAt(learner.total_steps)]  # type: ignore[attr-defined]
        if folder is not None and last is not None:
            resuming.resume(last, trainer, learner, loaders, callbacks)
            if summary := _summary_if_finished(folder, trainer, learner):
                return summary

        # Set up the run folder. Only the first process (rank 0) writes to it.
        if not is_first:
            folder, trainer.loggers = None, [DummyLogger()]
        elif folder is None:
            claim = folders.claim(settings.output_dir, settings.overwrite, description["name"])
            folder = cleanup.enter_context(claim)
        cleanup.enter_context(signals.catching(signal.SIGINT, signal.SIGTERM))
        statistics = None
        if folder is not None:
            outputs.log_overview(settings, trainer, learner, data, folder)
            statistics = outputs.attach_outputs(settings, trainer, learner, data, folder, cleanup)
        trainer.callbacks.append(Saver(learner, folder, settings.save, signals, callbacks))  # type: ignore[attr-defined]
        collector = Collector(data, keep=_MISTAKES_SHOWN)
        if data.task.has_summary:
            trainer.callbacks.append(collector)  # type: ignore[attr-defined]

        _fit_and_test(trainer, learner, loaders, folder, is_trained)
        idle = trainer.strategy.broadcast(statistics.idle if statistics else {})
        summary = _summarize(settings, trainer, learner, collector, idle, folder)
    if folder is not None:
        folders.finish(folder)
    return summary


def _monitorable_names(metrics: list[str], trainer: Trainer) -> list[str]:
    """Return the names of the logged values that callbacks can monitor."""
    validated = [f"val_{name}" for name in metrics if trainer.limit_val_batches]
    return [*validated, "step", "epoch", *(f"train_{name}" for name in metrics)]


def _summary_if_finished(folder: Path, trainer: Trainer, learner: Learner) -> Summary | None:
    """Return the saved summary if the resumed run is already finished, and otherwise None."""
    if trainer.global_step != learner.total_steps and not learner.progress.stopped:
        return None
    try:
        summary = read_summary(folder)
    except InputError as error:
        log.warning("%s; the summary will be written again", error)
        return None
    if summary is None or summary["train_steps"] != trainer.global_step:
        return None
    remedy = "change its callbacks" if learner.progress.stopped else "raise trainer.max_epochs"
    log.info("%s is finished; %s to train it further", folder, remedy)
    return summary


def _fit_and_test(
    trainer: Trainer, learner: Learner, loaders: Loaders, folder: Path | None, is_trained: bool
) -> None:
    try:
        if is_trained and (trainer.limit_val_batches or not learner.total_steps):
            trainer.validate(learner, datamodule=loaders, verbose=False)
        if trainer.global_step != learner.total_steps:
            trainer.fit(learner, datamodule=loaders)
        if learner.progress.stopped:
            log.info("A callback stopped the run at step %d", trainer.global_step)
        trainer.test(learner, datamodule=loaders, verbose=False)
    except Stopped as stop:
        if folder is not None:
            log.warning(
                "Stopped by %s. Continue with: stn train resume=%s", stop.signal.name, folder
            )
            if stop.signal in slurm.warning_signals():
                slurm.requeue()
        elif not (cluster.started_by_srun() or "TORCHELASTIC_RUN_ID" in os.environ):
            # The first process (rank 0) starts the other processes, and Lightning kills the first
            # one if another exits with an error. So make the other processes exit with code 0.
            stop.code = 0 if trainer.local_rank else stop.code
        raise
    except DivergedError as error:
        raise DivergedError(
            f"{error}. The last good checkpoint is kept; try a lower optimizer.lr or "
            "optimizer.localizer_lr_scale"
        ) from None


def _summarize(
    settings: Train,
    trainer: Trainer,
    learner: Learner,
    collector: Collector,
    idle: dict[str, str],
    folder: Path | None,
) -> Summary:
    """Return the run's summary. In the first process (rank 0), also save and log the summary."""
    data = collector.data
    state, tested = learner.progress, learner.metrics.get("test", {})
    best = state.best or {"step": trainer.global_step, "val": {}}
    task_summary: Summary = {}
    if tested and data.task.has_summary:
        task_summary = data.task.summarize(collector.results, folder if settings.pictures else None)
    summary = {
        **prefixed("test", tested),
        **{f"test_{name}": value for name, value in task_summary.items()},
        **prefixed("val", best["val"]),
        "best_step": best["step"],
        "train_steps": trainer.global_step,
        "train_samples_seen": state.samples,
        "train_seconds": round(state.seconds, 3),
        "stopped_early": state.stopped,
        "suggested": settings.suggested,
        "idle_transformers": idle,
        "model": settings.model.name,
        "parameters": outputs.parameter_count(learner),
        "data": data.collection.source,
        "left_out_samples": len(data.splits[LEFT_OUT]),
        "seed": settings.seed,
        "processes": trainer.world_size,
        "cuda_graph": learner._was_graphed,
        **describe_setup(data.task, trainer.strategy.root_device),
        "output_dir": trainer.strategy.broadcast(
            folder and str(folders.final_path(folder.resolve()))
        ),
    }
    if folder is not None:
        write_summary(folder, summary)
        for name, symptom in idle.items():
            log.info("The spatial transformer %r has learned next to nothing: %s", name, symptom)
        if tested:
            log.info("Test results of the best checkpoint: %s", format_metrics(tested))
        place = folders.final_path(folder)
        log.info("Trained for %.1f s. The run is in %s", summary["train_seconds"], place)
    return summary
