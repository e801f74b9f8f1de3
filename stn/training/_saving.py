"""Writing checkpoints, and stopping cleanly on a signal."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stn.training._checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from stn.training._learner import DivergedError, Learner, gather
from stn.training._run_folder import BEST, LAST
from stn.training._schema import Config


class Stopped(SystemExit):
    """A signal ended the run, after a checkpoint. The exit code is the shell's for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.name = signal.Signals(number).name


class Saver(Callback):
    """Keeps last.ckpt and best.ckpt, and hands the best weights to the test.

    Mid-epoch saves happen just before a batch, when any validation that was due is over.
    Every process runs these hooks; only the first has a folder and writes.
    """

    def __init__(
        self, learner: Learner, folder: Path | None, header: Checkpoint, best: Config | None
    ) -> None:
        self.learner, self.folder, self.header, self.best = learner, folder, header, best
        self.signal = 0
        self._signalled_at = self._saved_at = self._clock = time.monotonic()
        self._saved_batches = learner.progress.batches

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._note_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._signalled_at = number, time.monotonic()
        # A second Ctrl-C doesn't wait. Some tools deliver the first one twice in an instant.
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise Stopped(number)

    def _agree(self, trainer: Trainer, overdue: bool = False) -> tuple[int, int]:
        """The signal that any process has had, and whether any finds a save overdue."""
        if trainer.world_size == 1:
            return self.signal, overdue
        flags = torch.tensor([self.signal, overdue], device=self.learner.device)
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        return int(flags[0]), int(flags[1])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = time.monotonic()
        if self.learner.progress.batches == 0:
            self._save_last(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return  # half-summed gradients are in no checkpoint
        every = self.learner.config["save"]
        seconds, steps = every["every_seconds"], every["every_steps"]
        overdue = seconds is not None and time.monotonic() - self._saved_at >= seconds
        number, due = self._agree(trainer, overdue)
        wanted = number or due or (steps and trainer.global_step % steps == 0)
        if wanted and self.learner.progress.batches != self._saved_batches:
            self._save_last(trainer)
        if number:
            raise Stopped(number)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        metrics, rank = self.learner.metrics["val"], self.learner.task.rank
        if self.best is None or rank(metrics) >= rank(self.best["val"]):
            self.best = {"step": trainer.global_step, "val": metrics}
            self._write(trainer, BEST)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._write(trainer, BEST)
        self._save_last(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # From the first process, so that other machines need not see the folder.
        weights = read_checkpoint(self.folder / BEST)["state_dict"] if self.folder else {}
        self.learner.model.load_state_dict(trainer.strategy.broadcast(weights))

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if number := self._agree(trainer)[0]:
            raise Stopped(number)

    def _save_last(self, trainer: Trainer) -> None:
        self.learner.flush()
        progress, now = self.learner.progress, time.monotonic()
        progress.seconds += now - self._clock
        self._clock = now
        state = {
            "progress": vars(progress),
            "world_size": trainer.world_size,
            "best": self.best,
            "optimizer": trainer.optimizers[0].state_dict()["state"],
            "precision": trainer.precision_plugin.state_dict(),
        }
        self._write(trainer, LAST, training=state)
        self._saved_at, self._saved_batches = time.monotonic(), progress.batches

    def _write(self, trainer: Trainer, name: str, **extra: Any) -> None:
        self.learner.flush()
        model = self.learner.model
        # A finite loss says nothing of the update that followed it.
        sound = all(parameter.isfinite().all() for parameter in model.parameters()) and not any(
            buffer.isnan().any() for buffer in model.buffers()
        )
        if not all(gather(sound, trainer.world_size)):
            raise DivergedError(f"the weights are not finite after step {trainer.global_step}")
        if self.folder is not None:
            weights = model.state_dict()
            for key, value in weights.items():
                if isinstance(value, torch.Tensor):
                    weights[key] = value.cpu().contiguous()
            position = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
            content = {**self.header, **position, "state_dict": weights, **extra}
            write_checkpoint(self.folder / name, content)
        trainer.strategy.barrier()
