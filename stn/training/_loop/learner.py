"""The LightningModule that trains and evaluates a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import stn.nn
from stn._base.builtins import to_builtins
from stn._base.devices import without_tf32
from stn._base.errors import InputError, unknown
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.header import make_header
from stn._checkpoints.models import description_of
from stn.data.loading import Batch as RawBatch
from stn.data.preprocessing import Preprocessing
from stn.tasks import Task, _task_name_of
from stn.training._config.resolve import merge
from stn.training._config.schema import Learning
from stn.training._loop import capture
from stn.training._loop.datamodule import Loaders
from stn.training._loop.graphed import (
    GraphedStep,
    StepResult,
    reason_not_to_capture,
    report_not_captured,
)
from stn.training._loop.lightning_private import LeanModule, with_signature
from stn.training._loop.optimizers import Schedule, load_moments, make_optimizer
from stn.training._loop.state import RunState
from stn.training._loop.step_settings import StepSettings
from stn.training._loop.sums import Sums
from stn.training._loop.task_choice import make_task
from stn.training._loop.task_data import Prepared

Batch = Prepared | Sequence[Tensor]


class DivergedError(InputError):
    """The loss or the weights have become NaN or infinite."""


class Learner(LeanModule):
    """A LightningModule that trains and evaluates a model.

    It takes batches of `(images, targets)` from any data loader, or the data of a `DataModule`.
    Callbacks can monitor `train_loss`, `val_loss` and the task's metrics, such as `val_accuracy`.

    Args:
        model: The network. The penalties of its spatial transformers are added to the loss, and
            their localizers get a separate learning rate.
        config: A complete config for `stn train`, or a dict with any of the keys `optimizer`,
            `loss`, `task`, `compile` and `cuda_graph`.
        task: Defines the loss and the metrics. By default, the config selects the task. If the
            config names none, the model's `task` attribute does.

    Attributes:
        metrics: The latest metrics of each split, as in `{"val": {"loss": ..., "accuracy": ...}}`.

    Raises:
        InputError: If a setting in `config` is invalid.

    Examples:
        >>> import torch
        >>> import stn.models
        >>> from stn.training import Learner
        >>> learner = Learner(stn.models.create("cnn"), {"optimizer": {"lr": 1e-3}})
        >>> learner(torch.zeros(2, 1, 28, 28)).shape
        torch.Size([2, 10])
        >>> from lightning import Trainer
        >>> Trainer(max_epochs=1).fit(learner, train_loader, val_loader)  # doctest: +SKIP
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
        self.task = task or make_task(config.task, config.loss, _task_name_of(model))
        self.task.attach(model)
        self.progress = RunState()
        self.metrics: dict[str, dict[str, float]] = {}
        # The metadata to save in checkpoints. If None, it is derived from the model and the data.
        self.header: Checkpoint | None = None
        # The total number of optimizer steps in training. If None, Lightning's estimate is used.
        self.total_steps: int | None = None
        self.optimizer_state: dict[int, Any] | None = None  # the saved state when resuming
        self.validation_means: dict[str, Tensor] = {}  # each score's mean in the last validation
        self._sums = {split: Sums() for split in ("train", "val", "test")}
        # The shape of one input sample, and the length of the last axis of the model's output.
        self._shapes: tuple[Sequence[int], int] | None = None
        self._learning_rate = 0.0
        self._graphed: GraphedStep | None = None
        self._was_graphed = False
        self._backend = _backend(config.compile)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key != "_forward"}
        return state | {"_graphed": None}

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the model's outputs for images `(N, C, H, W)` or volumes `(N, C, D, H, W)`."""
        return self.model(inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the optimizer that the config describes, with its saved state when resuming."""
        # Don't use a fused optimizer if gradients are clipped in mixed precision, because Lightning
        # rejects that combination.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision)
        fused = self.device.type in ("cpu", "cuda") and not clips_mixed
        optimizer = make_optimizer(self.model, self.settings.optimizer, fused)
        if self.optimizer_state is not None:
            load_moments(optimizer, self.optimizer_state)
        return optimizer

    def on_train_start(self) -> None:
        """Set up the learning rate schedule, and compilation or a CUDA graph if enabled."""
        steps = self.total_steps or self.trainer.estimated_stepping_batches
        self._steps = int(steps) if 0 < steps < math.inf else 2**62
        self._schedule = Schedule(self.trainer.optimizers[0], self.settings.optimizer, self._steps)
        self._schedule.move_to(self.global_step)
        self._last_step = self.global_step
        self._step_settings = StepSettings(self.model, self._steps, self._backend is None)
        # Bypass nn.Module's attribute setter, which would register the compiled model as a second
        # submodule.
        vars(self)["_forward"] = _compiled(self.model, self._backend)
        self._graphed = self._graphed_step()

    def _graphed_step(self) -> GraphedStep | None:
        required = self.settings.cuda_graph is True
        if not self.settings.cuda_graph or not (
            required or capture.CudaGraph.supports(self.device)
        ):
            return None
        if (
            reason := "the model is compiled"
            if self._backend
            else reason_not_to_capture(self, required)
        ):
            report_not_captured(reason, required)
            return None
        return GraphedStep(self, self._loss_and_scores, self._seed_dropout, required)

    def on_train_end(self) -> None:
        """Release the CUDA graph, if one was used."""
        self._was_graphed = self._graphed is not None and self._graphed.is_captured
        self._graphed = None
        if isinstance(data := self.trainer.datamodule, Loaders):  # type: ignore[attr-defined]
            data.prepares_batches = True

    @with_signature
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return one batch's loss, including regularization penalties, and update the metrics."""
        self._learning_rate = self._schedule.current_lr()
        if isinstance(batch, RawBatch) and self._graphed is not None:
            loss, scores = self._graphed(batch)
            self._sums["train"].add(len(batch.indices), scores, loss)
            return loss
        inputs, targets = self._inputs_and_targets(batch)
        if isinstance(batch, Prepared):
            self._seed_dropout(batch.seed)
        loss, scores = self._loss_and_scores(inputs, targets)
        self._sums["train"].add_later(len(inputs), scores, loss)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass, unless `training_step` already did so inside a CUDA graph."""
        if loss.requires_grad or self._graphed is None:
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Clip the gradients, unless `training_step` already did so inside a CUDA graph."""
        # After a training step that ran as a CUDA graph, every parameter's `grad` is None. Skip the
        # clipping then, because torch's `clip_grad_value_` fails if there are no gradients.
        if self._graphed is None or any(weight.grad is not None for weight in self.parameters()):
            super().configure_gradient_clipping(optimizer, *args, **kwargs)

    def _loss_and_scores(self, inputs: Tensor, targets: Tensor) -> StepResult:
        with self._step_settings.applied() as steps:
            outputs = vars(self)["_forward"](inputs)
        loss = self.task.loss(inputs, outputs, targets)
        if isinstance(penalty := stn.nn.penalty(steps), Tensor):
            loss = loss.add(penalty, alpha=self.settings.loss.penalty_weight)
        if self._shapes is None:
            self._shapes = inputs.shape[1:], outputs.shape[-1] if torch.is_tensor(outputs) else 0
        with torch.no_grad():
            return StepResult(loss, self.task.training_scores(outputs, targets))

    def _seed_dropout(self, batch_seed: int) -> None:
        # Seed only the generators in use. torch.manual_seed seeds every type of device, which is
        # too slow to do at each step.
        torch.default_generator.manual_seed(batch_seed + 2)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(batch_seed + 2)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Set the next learning rate, and log the training metrics when they are due."""
        self.progress.batches += 1
        # Update the learning rate now, so that callbacks see the value for the next batch.
        self._schedule.move_to(self.global_step)
        trainer = self.trainer
        if self.global_step != self._last_step:  # With accumulation, most batches end no step.
            self._last_step = self.global_step
            self.task.on_step_end(self.global_step, self._steps, trainer.optimizers[0])
        ends = trainer.should_stop or trainer.is_last_batch
        if ends or self.progress.batches % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self.flush()

    def flush(self) -> None:
        """Log the metrics of the training batches since the last call.

        In distributed training, all processes must call this method together.

        Raises:
            InputError: If the loss of those batches is NaN or infinite.
        """
        if self._sums["train"].count:
            self.progress.samples += self._log_metrics("train", lr=self._learning_rate)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add one batch's scores to the validation metrics."""
        if not self.trainer.sanity_checking:
            self._evaluate("val", batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        """Add one batch's scores to the test metrics, and return the model's outputs."""
        return self._evaluate("test", batch)

    def predict_step(self, batch: Batch | Tensor, *_: int, **__: int) -> Tensor:
        """Return the model's outputs for one batch, post-processed by `Task.finish`."""
        return self.task.finish(self.model(batch if isinstance(batch, Tensor) else batch[0]))

    def on_validation_epoch_end(self) -> None:
        """Compute and log the validation metrics."""
        if not self.trainer.sanity_checking:
            self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        """Compute and log the test metrics."""
        self._log_metrics("test")

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the metadata that `stn.load` and the `stn` commands need to open the checkpoint."""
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

    def _inputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Prepared):
            return batch.inputs, batch.targets
        if not isinstance(batch, Sequence) or len(batch) != 2:
            raise InputError(f"a batch must be (images, targets), got {type(batch).__name__}")
        inputs, targets = batch
        return inputs, self.task.encode(targets)

    def _evaluate(self, split: str, batch: Batch) -> Tensor | None:
        all_inputs, all_targets = self._inputs_and_targets(batch)
        if not len(all_targets):
            return None
        size, all_outputs = self.settings.data.eval_batch_size, []
        # Evaluate in full precision and without compilation, to match how a deployed model runs.
        with torch.autocast(self.device.type, enabled=False), without_tf32():
            for inputs, targets in zip(
                all_inputs.split(size), all_targets.split(size), strict=True
            ):
                all_outputs.append(self._forward_freeing_memory(inputs))
                self._sums[split].add_evaluated(self.task, inputs, all_outputs[-1], targets)
        return torch.cat(all_outputs)

    def _forward_freeing_memory(self, inputs: Tensor) -> Tensor:
        """Return the model's outputs. If GPU memory runs out, free the CUDA graph and try again."""
        try:
            return self.model(inputs)
        except torch.OutOfMemoryError:
            if self._graphed is None or not self._graphed.is_captured:
                raise
        self._graphed.fall_back_to_eager("the graph was freed, since validation needs its memory")
        return self.model(inputs)

    def _log_metrics(self, split: str, **extra: float) -> int:
        """Compute and log a split's metrics over all processes, and return the sample count."""
        count, means = self._sums[split].take(self.trainer.world_size)
        if split == "val":
            self.validation_means = means
        task_metrics = (
            Task.metrics(self.task, means) if split == "train" else self.task.metrics(means)
        )
        values = {"loss": float(means["loss"].mean())} | {
            k: float(v) for k, v in task_metrics.items()
        }
        for name in ("loss", self.task.headline):
            if not math.isfinite(value := values.get(name, 0.0)):
                raise DivergedError(f"the {split} {name} is {value} by step {self.global_step}")
        self.metrics[split] = values | {"samples": count}
        named = {f"{split}_{name}": value for name, value in values.items()}
        if split != "train" and self.header is None:
            self.log_dict(named, prog_bar=True, sync_dist=True)
            return count
        # Write the metrics directly, without `self.log`. A single call of `self.log` in training
        # slows down every later step. `self.log` would also round the saved metrics to float32.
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
