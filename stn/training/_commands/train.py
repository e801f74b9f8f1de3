"""One training run, from its config to its folder."""

import logging
import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from stn._base.errors import InputError
from stn._base.files import own_files
from stn._checkpoints.format import to_builtins
from stn.backends._select import want_native_calls
from stn.data.splits.cut import LEFT_OUT
from stn.tasks._class_report import write_mistakes
from stn.training._config.schema import PATH_KEYS, Config, Train
from stn.training._config.stored import find_run
from stn.training._loop import cluster
from stn.training._loop.collector import Collector
from stn.training._loop.datamodule import DataModule
from stn.training._loop.learner import DivergedError, Learner
from stn.training._loop.optimizers import check_optimizer
from stn.training._loop.plugins import check_target, make_callbacks
from stn.training._loop.trainer import (
    StopAt,
    make_trainer,
    plain_lightning,
    set_length,
    total_steps,
)
from stn.training._run import folder as folders
from stn.training._run import outputs, resuming, slurm
from stn.training._run.saving import Saver
from stn.training._run.signals import Signals, Stopped
from stn.training._run.summary import (
    Summary,
    about_confidence,
    format_metrics,
    prefixed,
    read_summary,
    setting,
    write_summary,
)
from stn.training.prepare import prepare, with_head
from stn.training.watch._probe import optional

log = logging.getLogger(__name__)

_MISTAKES_SHOWN = 32


def train(config: Mapping[str, Any]) -> dict[str, Any]:
    """Train, test the best checkpoint once, and return what `summary.json` holds.

    `config` comes from `compose`. A signal raises `SystemExit` once a checkpoint is written.
    """
    return train_with(config)


def train_with(config: Mapping[str, Any], features: Tensor | None = None) -> Summary:
    """`features` are a frozen backbone's of the training samples, if they are at hand."""
    settings, config = _read(config)
    signals = Signals()
    with plain_lightning(), ExitStack() as cleanup, signals.catching(*slurm.warning_signals()):
        trainer = make_trainer(settings.trainer)
        want_native_calls(torch.device("cpu"))
        first, folder, last = trainer.is_global_zero, None, None
        if settings.resume:
            folder = find_run(settings.resume)
            if first:
                cleanup.enter_context(folders.occupy(folder))
            last = resuming.read_last(folder, config)
        elif first and settings.output_dir:
            paths = (config["data"].get(key.removeprefix("data.")) for key in PATH_KEYS)
            folders.check_free(settings.output_dir, filter(None, paths))  # before reading them

        # All that can be wrong with the config shows here, before a folder is made.
        device = trainer.strategy.root_device
        parts = prepare(config, device, last)
        parts = parts if last else with_head(parts, device, features)
        config, prepared, model, description, metrics, has_head = parts
        settings = Train.parse(config)
        set_length(trainer, settings.trainer)
        data = DataModule(prepared, seed=settings.seed)
        learner = Learner(model, config, task=data.task)
        learner.header = prepared.header(description, config)
        learner.total_steps = total_steps(trainer, data, settings.trainer.max_steps)
        if not (learner.total_steps or has_head or last):
            raise InputError("trainer.max_epochs must be above 0, but for a pretrained backbone")
        logged = [f"val_{name}" for name in metrics if trainer.limit_val_batches]
        logged += ["step", "epoch", *(f"train_{name}" for name in metrics)]
        callbacks = make_callbacks(settings.callbacks, data.task, logged)
        trainer.callbacks += [*callbacks.values(), StopAt(learner.total_steps)]  # type: ignore[attr-defined]
        if folder is not None and last is not None:
            resuming.resume(last, trainer, learner, data, callbacks)
            if summary := _finished(folder, trainer, learner):
                return summary

        if not first:
            folder, trainer.loggers = None, [DummyLogger()]
        elif folder is None:
            folder = cleanup.enter_context(folders.claim(settings.output_dir, description["name"]))
        cleanup.enter_context(signals.catching(signal.SIGINT, signal.SIGTERM))
        if folder is not None:
            outputs.announce(settings.model.name, trainer, learner, data, folder)
            outputs.attach_outputs(settings, trainer, learner, data, folder, cleanup)
        trainer.callbacks.append(Saver(learner, folder, settings.save, signals, callbacks))  # type: ignore[attr-defined]
        collector = Collector(prepared, keep=_MISTAKES_SHOWN)
        if data.task._has_confidence:
            trainer.callbacks.append(collector)  # type: ignore[attr-defined]
        _fit_and_test(trainer, learner, data, folder, has_head)
        return _summarise(settings, trainer, learner, collector, folder)


def _read(config: Mapping[str, Any]) -> tuple[Train, Config]:
    """The settings, and the same as the run stores them."""
    plain = to_builtins(config)
    Train.parse(plain)
    for key in (key.removeprefix("data.") for key in PATH_KEYS):
        # So that the run can be resumed and evaluated from anywhere.
        if isinstance(path := plain["data"].get(key), str) and path:
            plain["data"][key] = os.path.abspath(os.path.expanduser(path))
    plain = slurm.placed(plain)
    settings = Train.parse(plain)
    check_optimizer(settings.optimizer)
    for section in outputs.logger_sections(settings):
        check_target("logger", section, Logger)
    return settings, plain


def _finished(folder: Path, trainer: Trainer, learner: Learner) -> Summary | None:
    if trainer.global_step != learner.total_steps and not learner.progress.stopped:
        return None
    try:
        summary = read_summary(folder)
    except InputError as error:
        log.warning("%s, so it is made again", error)
        return None
    if summary is None or summary["train_steps"] != trainer.global_step:
        return None
    remedy = "change its callbacks" if learner.progress.stopped else "raise trainer.max_epochs"
    log.info("%s is finished; %s to train it further", folder, remedy)
    return summary


def _fit_and_test(
    trainer: Trainer, learner: Learner, data: DataModule, folder: Path | None, has_head: bool
) -> None:
    try:
        if has_head and (trainer.limit_val_batches or not learner.total_steps):
            # So that fine-tuning is kept only if it does better.
            trainer.validate(learner, datamodule=data, verbose=False)
        if trainer.global_step != learner.total_steps:
            trainer.fit(learner, datamodule=data)
        if learner.progress.stopped:
            log.info("A callback stopped the run at step %d", trainer.global_step)
        trainer.test(learner, datamodule=data, verbose=False)
    except Stopped as stop:
        if folder is not None:
            log.warning(
                "Stopped by %s. Continue with: stn train resume=%s", stop.signal.name, folder
            )
            if stop.signal in slurm.warning_signals():
                slurm.requeue()
        elif not (cluster.started_by_srun() or "TORCHELASTIC_RUN_ID" in os.environ):
            stop.code = 0 if trainer.local_rank else stop.code  # or Lightning would kill the first
        raise
    except DivergedError as error:
        raise DivergedError(
            f"{error}. The last good checkpoint is kept; try a lower optimizer.lr or "
            "optimizer.localizer_lr_scale"
        ) from None


def _summarise(
    settings: Train, trainer: Trainer, learner: Learner, collector: Collector, folder: Path | None
) -> Summary:
    data = collector.data
    state, tested = learner.progress, learner.metrics.get("test", {})
    best = state.best or {"step": trainer.global_step, "val": {}}
    summary = {
        **prefixed("test", tested),
        **about_confidence("test", tested, collector),
        **prefixed("val", best["val"]),
        "best_step": best["step"],
        "train_steps": trainer.global_step,
        "train_samples_seen": state.samples,
        "train_seconds": round(state.seconds, 3),
        "stopped_early": state.stopped,
        "model": settings.model.name,
        "parameters": outputs.parameter_count(learner),
        "data": data.collection.source,
        "left_out_samples": len(data.splits[LEFT_OUT]),
        "seed": settings.seed,
        "processes": trainer.world_size,
        "cuda_graph": learner._was_graphed,
        **setting(data.task, trainer.strategy.root_device),
        "output_dir": trainer.strategy.broadcast(folder and str(folder.resolve())),
    }
    if folder is not None:
        if settings.pictures and "test_confidence" in summary:
            with optional("mistakes.png"), own_files(folder) as scratch:
                write_mistakes(collector.results, data.task.class_names, scratch)
        write_summary(folder, summary)
        if tested:
            log.info("Test, on the best checkpoint: %s", format_metrics(tested))
        log.info("Trained for %.1f s. The run is in %s", summary["train_seconds"], folder)
    return summary
