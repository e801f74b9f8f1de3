"""The LightningModule."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import stn.nn
from stn._base.builtins import to_builtins
from stn._base.errors import InputError, unknown
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.header import make_header
from stn._checkpoints.models import description_of
from stn.data.loading import Batch as RawBatch
from stn.data.preprocessing import Preprocessing
from stn.tasks import Task, _declared_by
from stn.training._config.resolve import merge
from stn.training._config.schema import Learning
from stn.training._loop import capture
from stn.training._loop.datamodule import Loaders
from stn.training._loop.graphed import GraphedStep, Outcome, decline, obstacle
from stn.training._loop.lightning_private import LeanModule, with_signature
from stn.training._loop.optimizers import Schedule, load_moments, make_optimizer
from stn.training._loop.state import RunState
from stn.training._loop.step_settings import StepSettings
from stn.training._loop.sums import Sums
from stn.training._loop.task_choice import make_task
from stn.training._loop.task_data import Prepared

Batch = Prepared | Sequence[Tensor]


class DivergedError(InputError):
    """The loss or the weights are no longer finite."""


class Learner(LeanModule):
    """Trains and evaluates `model`, on batches of `(images, targets)` or on a `DataModule`.

    Callbacks can monitor `train_loss`, `val_loss` and the task's metrics, such as `val_accuracy`.
    The latest are also in `metrics`, as in `{"val": {"loss": ..., "accuracy": ...}}`.

    Args:
        model: its spatial transformers get their penalties, and a rate of their own.
        config: one of `stn train`, or just its sections `optimizer`, `loss`, `task`, `compile`
            and `cuda_graph`.
        task: by default the config's, or else the model's.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Mapping[str, Any] | Learning | None = None,
        *,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, Learning):
            config = Learning.parse(merge(to_builtins(config or {})))
        self.model, self.settings = model, config
        self.task = task or make_task(config.task, config.loss, _declared_by(model))
        self.task.attach(model)
        self.progress = RunState()
        self.metrics: dict[str, dict[str, float]] = {}
        self.header: Checkpoint | None = None  # by default made from what fitting has shown
        self.total_steps: int | None = None  # by default, what the trainer estimates
        self.optimizer_state: dict[int, Any] | None = None  # of a run that is being resumed
        self.validation_means: dict[str, Tensor] = {}  # of the task's scores
        self._sums = {split: Sums() for split in ("train", "val", "test")}
        self._shapes: tuple[Sequence[int], int] | None = None  # of an input, and of the outputs
        self._rate = 0.0
        self._graphed: GraphedStep | None = None
        self._was_graphed = False
        self._backend = _backend(config.compile)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key != "_forward"}
        return state | {"_graphed": None}

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning refuses to clip the gradients of a fused optimizer in mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision)
        fused = self.device.type in ("cpu", "cuda") and not clips_mixed
        optimizer = make_optimizer(self.model, self.settings.optimizer, fused)
        if self.optimizer_state is not None:
            load_moments(optimizer, self.optimizer_state)
        return optimizer

    def on_train_start(self) -> None:
        steps = self.total_steps or self.trainer.estimated_stepping_batches
        self._steps = int(steps) if 0 < steps < math.inf else 2**62
        self._schedule = Schedule(self.trainer.optimizers[0], self.settings.optimizer, self._steps)
        self._schedule.move_to(self.global_step)
        self._step_settings = StepSettings(self.model, self._steps, self._backend is None)
        # Not as an attribute, or the model would be registered a second time under another name.
        vars(self)["_forward"] = _compiled(self.model, self._backend)
        self._graphed = self._graphed_step()

    def _graphed_step(self) -> GraphedStep | None:
        insist = self.settings.cuda_graph is True
        if not self.settings.cuda_graph or not (insist or capture.CudaGraph.serves(self.device)):
            return None
        if reason := "it is compiled" if self._backend else obstacle(self, insist):
            decline(reason, insist)
            return None
        return GraphedStep(self, self._outcome, self._seed_dropout, insist)

    def on_train_end(self) -> None:
        self._was_graphed = self._graphed is not None and self._graphed.is_captured
        self._graphed = None
        if isinstance(data := self.trainer.datamodule, Loaders):  # type: ignore[attr-defined]
            data.prepares_batches = True

    @with_signature
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._rate = self._schedule.rate_in_use()
        if isinstance(batch, RawBatch) and self._graphed is not None:
            loss, scores = self._graphed(batch)
            self._sums["train"].add(len(batch.indices), scores, loss)
            return loss
        inputs, targets = self._pair(batch)
        if isinstance(batch, Prepared):
            self._seed_dropout(batch.seed)
        loss, scores = self._outcome(inputs, targets)
        self._sums["train"].add_later(len(inputs), scores, loss)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if loss.requires_grad or self._graphed is None:  # or else the whole step has been taken
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # A graphed step has clipped its own and left none, which torch can't clip by value.
        if self._graphed is None or any(weight.grad is not None for weight in self.parameters()):
            super().configure_gradient_clipping(optimizer, *args, **kwargs)

    def _outcome(self, inputs: Tensor, targets: Tensor) -> Outcome:
        with self._step_settings.applied() as steps:
            outputs = vars(self)["_forward"](inputs)
        loss = self.task.loss(inputs, outputs, targets)
        if isinstance(penalty := stn.nn.penalty(steps), Tensor):
            loss = loss.add(penalty, alpha=self.settings.loss.penalty_weight)
        if self._shapes is None:
            self._shapes = inputs.shape[1:], outputs.shape[-1] if torch.is_tensor(outputs) else 0
        with torch.no_grad():
            return Outcome(loss, self.task.training_scores(outputs, targets))

    def _seed_dropout(self, batch_seed: int) -> None:
        # torch.manual_seed visits every kind of device, which is too slow for each step.
        torch.default_generator.manual_seed(batch_seed + 2)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(batch_seed + 2)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.progress.batches += 1
        self._schedule.move_to(self.global_step)  # before callbacks look at the next batch
        trainer = self.trainer
        ends = trainer.should_stop or trainer.is_last_batch
        if ends or self.progress.batches % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self.flush()

    def flush(self) -> None:
        """Log the training batches since the last call, and stop if their loss is not finite.

        All processes must call this together.
        """
        if self._sums["train"].count:
            self.progress.samples += self._publish("train", lr=self._rate)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not self.trainer.sanity_checking:
            self._evaluate("val", batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("test", batch)

    def predict_step(self, batch: Batch | Tensor, *_: int, **__: int) -> Tensor:
        return self.task.finish(self.model(batch if isinstance(batch, Tensor) else batch[0]))

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._publish("val")

    def on_test_epoch_end(self) -> None:
        self._publish("test")

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """So that `stn.load` and the commands open what a Trainer saves."""
        data, description = self.trainer.datamodule, description_of(self.model)  # type: ignore[attr-defined]
        config = self.settings.as_config()
        if self.header is not None:
            checkpoint |= self.header
            self.task.on_save_checkpoint(checkpoint)
        elif isinstance(data, Loaders):
            section = data.data.spec.model_dump(exclude_unset=True)
            checkpoint |= data.data.header(description, config | {"data": section})
        elif self._shapes is not None:
            (channels, *size), outputs = self._shapes
            source = Preprocessing(channels, tuple(size))
            self.task.name_outputs(outputs)
            checkpoint |= make_header(description, self.task, [channels, *size], source, {}, config)

    def _pair(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Prepared):
            return batch.inputs, batch.targets
        if not isinstance(batch, Sequence) or len(batch) != 2:
            raise InputError(f"a batch must be (images, targets), got {type(batch).__name__}")
        inputs, targets = batch
        return inputs, self.task.encode(targets)

    def _evaluate(self, split: str, batch: Batch) -> Tensor | None:
        all_inputs, all_targets = self._pair(batch)
        if not len(all_targets):
            return None
        size, all_outputs = self.settings.data.eval_batch_size, []
        # In full precision and uncompiled, as the model will be deployed.
        with torch.autocast(self.device.type, enabled=False):
            for inputs, targets in zip(
                all_inputs.split(size), all_targets.split(size), strict=True
            ):
                all_outputs.append(self._with_room(inputs))
                self._sums[split].add_evaluated(self.task, inputs, all_outputs[-1], targets)
        return torch.cat(all_outputs)

    def _with_room(self, inputs: Tensor) -> Tensor:
        """The model's outputs, at the price of the graph if they need its memory."""
        try:
            return self.model(inputs)
        except torch.OutOfMemoryError:
            if self._graphed is None or not self._graphed.is_captured:
                raise
        self._graphed.give_up("validation needs its memory")
        return self.model(inputs)

    def _publish(self, split: str, **extra: float) -> int:
        """Turn the sums of all processes into metrics, log those, and return the sample count."""
        count, means = self._sums[split].take(self.trainer.world_size)
        if split == "val":
            self.validation_means = means
        found = Task.metrics(self.task, means) if split == "train" else self.task.metrics(means)
        values = {"loss": float(means["loss"].mean())} | {k: float(v) for k, v in found.items()}
        for name in ("loss", self.task.headline):
            if not math.isfinite(value := values.get(name, 0.0)):
                raise DivergedError(f"the {split} {name} is {value} by step {self.global_step}")
        self.metrics[split] = values | {"samples": count}
        named = {f"{split}_{name}": value for name, value in values.items()}
        if split != "train" and self.header is None:
            self.log_dict(named, prog_bar=True, sync_dist=True)
            return count
        # Once `log` has been called in training every step pays for it, and it would round the
        # figures of a run folder to float32.
        self.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in named.items()})
        self.trainer.progress_bar_metrics.update(named)
        row = {"epoch": self.current_epoch} if self.trainer.state.fn == "fit" else {}
        for logger in self.trainer.loggers:
            logger.log_metrics({**row, **extra, **named}, step=self.global_step)
        return count


def _backend(setting: bool | str) -> str | None:
    backend = "inductor" if setting is True else setting or None
    if backend and backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise unknown("compile backend", backend, known)
    return backend


def _compiled(model: nn.Module, backend: str | None) -> Callable[[Tensor], Tensor]:
    return model if backend is None else torch.compile(model, backend=backend)
