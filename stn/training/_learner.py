"""The LightningModule, for classification, sequences and registration."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

import stn.nn
from stn.data._errors import InputError, unknown
from stn.training._datamodule import Prepared
from stn.training._optimizer import make_optimizer, rate_factor
from stn.training._tasks import task_for
from stn.training._thin_conv import speed_up_thin_convolutions

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class DivergedError(InputError):
    """The loss or the weights are no longer finite."""


@dataclass
class Progress:
    """How far a run has come. With the weights and the optimiser, this is its whole state."""

    batches: int = 0
    samples: int = 0  # over all processes
    seconds: float = 0.0


class Learner(LightningModule):
    """Trains and evaluates `model` as a `stn train` config says.

    Metrics are summed here and written rarely, since `self.log` costs as much as a small model's
    step. The latest are in `metrics`, as in `{"val": {"loss": ..., "accuracy": ...}}`.
    """

    def __init__(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.task = task_for(model, config["loss"]["label_smoothing"])
        self.progress = Progress()
        self.metrics: dict[str, dict[str, float]] = {}
        self.total_steps: int | None = None  # by default, what the trainer estimates
        self.optimizer_state: dict[int, Any] | None = None  # of a run that is being resumed
        self._sums: dict[str, dict[str, Any]] = {"train": {}, "val": {}, "test": {}}
        self._rate = 0.0
        if config["channels_last"]:
            for module in model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not config["compile"]:
            speed_up_thin_convolutions(model)
        # A partial, so that the model isn't registered a second time under another name.
        self._forward = functools.partial(_compiled(model, config["compile"]))

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this twice per hook, and nn.Module's way of setting is slow.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning refuses to clip the gradients of a fused optimiser in mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision)
        fused = self.device.type in ("cpu", "cuda") and not clips_mixed
        optimizer = make_optimizer(self.model, self.config["optimizer"], fused)
        if self.optimizer_state is not None:
            # Only the moments, so that the rates are those of the config.
            optimizer.load_state_dict({**optimizer.state_dict(), "state": self.optimizer_state})
        return optimizer

    def on_train_start(self) -> None:
        self.total_steps = self.total_steps or int(self.trainer.estimated_stepping_batches)
        # A small set gives so few steps that batch norm's averages would end near where they began,
        # and a model that has learnt would score as if by chance.
        for module in self.model.modules():
            if isinstance(module, _BATCH_NORMS) and module.momentum is not None:
                module.momentum = max(module.momentum, min(0.7, 10 / self.total_steps))

    def training_step(self, batch: Prepared, batch_idx: int) -> Tensor:
        assert self.total_steps is not None
        factor = rate_factor(self.config["optimizer"], self.global_step, self.total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["base_lr"] * factor
        self._rate = self.config["optimizer"]["lr"] * factor
        _seed_dropout(batch.seed + 2, self.device)
        with stn.nn.record(self.model) as steps:
            outputs = self._forward(batch.inputs)
        loss = self.task.loss(batch.inputs, outputs, batch.targets)
        if isinstance(penalty := stn.nn.penalty(steps), Tensor):
            loss = loss + self.config["loss"]["penalty_weight"] * penalty
        count = len(batch.inputs)
        sums = {"loss": loss.detach() * count}
        if self.task.headline == "accuracy":
            right = (outputs.detach().argmax(-1) == batch.targets).sum()
            sums["accuracy"] = right if batch.targets.ndim == 1 else right / batch.targets.shape[1]
        self._add("train", count, sums)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.progress.batches += 1
        trainer = self.trainer
        trainer.should_stop |= self.global_step == self.total_steps
        if trainer.should_stop:
            trainer.check_val_every_n_epoch = 1  # the final weights always get their chance
        ends = trainer.should_stop or trainer.is_last_batch
        if ends or self.progress.batches % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.flush()

    def flush(self) -> None:
        """Log the training batches since the last call, and stop if their loss is not finite.

        All processes must call this together.
        """
        if self._sums["train"]:
            self.progress.samples += self._publish("train", lr=self._rate)

    def _evaluate(self, split: str, batch: Prepared) -> Tensor | None:
        if not len(batch.targets):
            return None
        # In full precision and uncompiled, as the model will be deployed.
        with torch.autocast(self.device.type, enabled=False):
            parts = batch.inputs.split(self.config["data"]["eval_batch_size"])
            outputs, scores = [], []
            for inputs, targets in zip(parts, batch.targets.split(len(parts[0])), strict=True):
                outputs.append(self.model(inputs))
                scores.append(self.task.scores(inputs, outputs[-1], targets))
        for score in scores:
            sums = {name: values.cpu().double().sum() for name, values in score.items()}
            self._add(split, len(score[self.task.headline]), sums)
        return torch.cat(outputs)

    def validation_step(self, batch: Prepared, batch_idx: int) -> None:
        if not self.trainer.sanity_checking:
            self._evaluate("val", batch)

    def test_step(self, batch: Prepared, batch_idx: int) -> Tensor | None:
        return self._evaluate("test", batch)

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._publish("val")

    def on_test_epoch_end(self) -> None:
        self._publish("test")

    def _add(self, split: str, count: int, sums: dict[str, Tensor]) -> None:
        totals = self._sums[split]
        totals["samples"] = totals.get("samples", 0) + count
        for name, value in sums.items():
            totals[name] = totals[name] + value if name in totals else value

    def _publish(self, split: str, **extra: float) -> int:
        """Turn the sums of all processes into means, log those, and return the sample count."""
        own = {name: float(value) for name, value in self._sums[split].items()}
        self._sums[split] = {}
        shares = gather(own, self.trainer.world_size)
        names = dict.fromkeys(name for share in shares for name in share)
        totals = {name: sum(share.get(name, 0.0) for share in shares) for name in names}
        count = int(totals.pop("samples"))
        means = {name: total / count for name, total in totals.items()}
        for name, value in means.items():
            if not math.isfinite(value):
                raise DivergedError(f"the {split} {name} is {value} by step {self.global_step}")
        self.metrics[split] = means | {"samples": count}
        row = {"epoch": self.current_epoch} if self.trainer.state.fn == "fit" else {}
        for logger in self.trainer.loggers:
            named = {f"{split}_{name}": value for name, value in means.items()}
            logger.log_metrics({**row, **extra, **named}, step=self.global_step)
        return count


def gather(value: Any, world_size: int) -> list[Any]:
    """Every process's value, in the order of their ranks."""
    values = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _compiled(model: nn.Module, setting: bool | str) -> Callable[[Tensor], Tensor]:
    if not setting:
        return model
    backend = "inductor" if setting is True else setting
    if backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
        raise unknown("compile backend", backend, backends)
    return torch.compile(model, backend=backend)


def _seed_dropout(seed: int, device: torch.device) -> None:
    # torch.manual_seed visits every kind of device, which is too slow for each step.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
