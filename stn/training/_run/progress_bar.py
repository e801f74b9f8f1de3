"""A progress bar that barely slows down training, and logs one line per validation."""

import logging
import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from stn.training._loop.learner import Learner
from stn.training._run.summary import format_metrics

log = logging.getLogger(__name__)


class ProgressBar(Callback):
    def __init__(self, learner: Learner, enabled: bool) -> None:
        self.learner, self.enabled = learner, enabled
        self._bar: Any = None

    def on_train_start(self, trainer: Trainer, *args: Any) -> None:
        self._bar = tqdm(
            desc="Training",
            total=self.learner.total_steps,
            initial=trainer.global_step,
            unit="step",
            disable=not self.enabled,
            leave=False,
            dynamic_ncols=True,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            maxinterval=60,
        )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self.enabled and self._bar.update(trainer.global_step - self._bar.n):
            latest = format_metrics(self.learner.metrics.get("train", {}), with_interval=False)
            self._bar.set_postfix_str(latest, refresh=False)

    def on_validation_end(self, trainer: Trainer, *args: Any) -> None:
        if not trainer.sanity_checking:
            metrics = format_metrics(self.learner.metrics["val"])
            epoch, step = trainer.current_epoch + 1, trainer.global_step
            log.info("Epoch %d, step %d: validation %s", epoch, step, metrics)

    def on_train_end(self, *args: Any) -> None:
        self._bar.close()

    def on_exception(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.close()
