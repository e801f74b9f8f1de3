"""Writes a run's checkpoints, last.ckpt and best.ckpt."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as Checkpointing
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import move_data_to_device

from stn._checkpoints.format import BEST, LAST, model_state_dict, read_checkpoint, write_checkpoint
from stn.training._config.schema import Save
from stn.training._config.stored import write_run_config
from stn.training._loop.learner import DivergedError, Learner
from stn.training._loop.sums import gather
from stn.training._run.callback_states import save_states
from stn.training._run.signals import Signals, Stopped

log = logging.getLogger(__name__)


class Saver(Checkpointing):
    """A callback that saves last.ckpt and best.ckpt, and loads the best weights before testing.

    Lightning runs this callback after all others. When last.ckpt is saved in the middle of an
    epoch, that happens just before a batch starts. By then, any validation that follows the
    previous step has finished. All processes run the hooks, but only the first process (rank 0) has
    a `folder` and writes files.
    """

    def __init__(
        self,
        learner: Learner,
        folder: Path | None,
        settings: Save,
        signals: Signals,
        callbacks: Mapping[str, Callback],
    ) -> None:
        self.learner, self.folder, self.settings = learner, folder, settings
        self.signals, self.callbacks = signals, callbacks
        self._saved_at = self._clock = time.monotonic()
        self._saved_batches, self._has_saved = learner.progress.batches, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = time.monotonic()
        if self.learner.progress.batches == 0:
            self._save_last(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return  # Don't save now, as a checkpoint can't store partly accumulated gradients.
        seconds, steps = self.settings.every_seconds, self.settings.every_steps
        overdue = seconds is not None and time.monotonic() - self._saved_at >= seconds
        signal_number, due = self.signals.synchronize(trainer, overdue)
        wanted = signal_number or due or (steps and trainer.global_step % steps == 0)
        if wanted and self.learner.progress.batches != self._saved_batches:
            self._save_last(trainer)
        if signal_number:
            raise Stopped(signal_number)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        metrics, state, task = self.learner.metrics["val"], self.learner.progress, self.learner.task

        def sort_key(found: Mapping[str, float]) -> list[float]:
            return [found[task.headline] * (1 if task.maximize else -1), -found.get("loss", 0)]

        task.on_validation_end(self.learner.validation_means, int(metrics["samples"]))
        keeps_last = self.settings.keep == "last"
        if keeps_last or state.best is None or sort_key(metrics) >= sort_key(state.best["val"]):
            state.best = {"step": trainer.global_step, "val": metrics}
            self._write(trainer, BEST)
        # `trainer.validate` is called only before training, to score a pretrained model. In that
        # case, also save last.ckpt.
        if trainer.state.fn == "validate":
            self._save_last(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.learner.progress.best is None and not trainer.enable_validation:
            self._write(trainer, BEST)
        self._save_last(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Rank 0 reads the best checkpoint and broadcasts it, so other machines don't need access to
        # `self.folder`.
        best = {}
        if self.folder is not None:
            if not (self.folder / BEST).exists():
                log.warning("%s is missing, so the last checkpoint is used instead", BEST)
                last = read_checkpoint(self.folder / LAST)
                write_checkpoint(self.folder / BEST, {k: last[k] for k in last if k != "training"})
                self.learner.progress.best = None
            best = read_checkpoint(self.folder / BEST)
        best = trainer.strategy.broadcast(best)
        self.learner.model.load_state_dict(best["state_dict"])
        self.learner.task.on_load_checkpoint(best)

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        signal_number, _ = self.signals.synchronize(trainer)
        if signal_number:
            raise Stopped(signal_number)

    def _save_last(self, trainer: Trainer) -> None:
        self.learner.flush()
        state, now = self.learner.progress, time.monotonic()
        state.seconds += now - self._clock
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]
        timed_out = any((timer.time_remaining() or 1) <= 0 for timer in timers)
        unfinished = trainer.global_step != self.learner.total_steps
        state.stopped = bool(trainer.should_stop and unfinished and not timed_out)
        training = {
            "progress": {key: value for key, value in vars(state).items() if key != "best"},
            "best": state.best,
            "world_size": trainer.world_size,
            "optimizer": trainer.optimizers[0].state_dict()["state"] if trainer.optimizers else {},
            "precision": trainer.precision_plugin.state_dict(),
        }
        self._write(trainer, LAST, training)
        self._clock, self._saved_at, self._saved_batches = now, time.monotonic(), state.batches

    def _write(self, trainer: Trainer, name: str, training: dict[str, Any] | None = None) -> None:
        self.learner.flush()
        model = self.learner.model
        # Check the weights and not only the loss. Even if the loss was finite, the optimizer's
        # update can have made the weights NaN.
        is_finite = all(parameter.isfinite().all() for parameter in model.parameters()) and not any(
            buffer.isnan().any() for buffer in model.buffers()
        )
        if not all(gather(is_finite, trainer.world_size)):
            raise DivergedError(f"the weights are not finite after step {trainer.global_step}")
        callbacks = self.callbacks if trainer.state.fn == "fit" else {}
        states = save_states(trainer, callbacks)
        if self.folder is not None:
            weights = {
                key: value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
                for key, value in model_state_dict(states["state_dict"]).items()
            }
            content = {key: states[key] for key in ("epoch", "global_step")}
            content |= {**(self.learner.header or {}), "state_dict": weights}
            self.learner.task.on_save_checkpoint(content)
            if training is not None:
                # A callback may have put averaged weights in `state_dict`. So also save the
                # weights that the optimizer updates, which are needed to resume training.
                extra = {"callbacks": states, "weights": model.state_dict()} if callbacks else {}
                # Store CPU tensors, so that plain `torch.load` opens the file without a GPU.
                content["training"] = move_data_to_device(training | extra, "cpu")
            write_checkpoint(self.folder / name, content)
            if not self._has_saved:
                write_run_config(self.folder, self.learner.settings.as_config())
                self._has_saved = True
        trainer.strategy.barrier()
