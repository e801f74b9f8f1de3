"""Runs the training step as one CUDA graph: distortion, forward, loss, backward and optimizer.

The first three steps run eagerly, as a warm-up. Step 1 creates the optimizer's state. Step 2 is
checked for operators that a graph can't replay. Step 3 is checked for calls that make the CPU wait
for the GPU. Step 4 runs both eagerly and as a graph, from the same state, and the graph is kept
only if the results agree.

All of these steps are real training steps that update the model once. The trained model therefore
matches that of eager training.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from torch import Tensor, nn

from stn._base import torch_private
from stn._base.errors import InputError, first_line
from stn.data.distortions._tape import Tape
from stn.data.loading import Batch
from stn.training._loop import capture
from stn.training._loop.datamodule import Loaders

log = logging.getLogger(__name__)

_AUDITED_STEP, _LAST_WARMUP_STEP, _COMPARED_STEP = 2, 3, 4
_INNER_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
# These Lightning callbacks are safe to use with a CUDA graph. Replaying a graph skips the training
# step's Python code. If a callback changed a Python value that this code reads, the graph would
# keep using the old value. These callbacks change no such value.
_HARMLESS_CALLBACKS = (
    *(callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.Timer),
    *(callbacks.LearningRateMonitor, callbacks.DeviceStatsMonitor, callbacks.EMAWeightAveraging),
    *(callbacks.TQDMProgressBar, callbacks.RichProgressBar),
    *(callbacks.ModelSummary, callbacks.RichModelSummary),
)
# By default, no CUDA graph is captured if a training step uses more than this fraction of the GPU's
# memory. A graph permanently reserves the memory of one step, and any step that runs without the
# graph needs the same amount again. A graph would also gain little, because such a large step
# already keeps the GPU busy.
_MAX_MEMORY_FRACTION = 1 / 8


class StepResult(NamedTuple):
    loss: Tensor
    scores: dict[str, Tensor]


def reason_not_to_capture(learner: LightningModule, required: bool) -> str | None:
    """Return why the run's settings rule out a CUDA graph, or None if they allow one."""
    trainer = learner.trainer
    loaders, optimizer = trainer.datamodule, trainer.optimizers[0]  # type: ignore[attr-defined]
    attached = trainer.callbacks  # type: ignore[attr-defined]
    reasons = {
        "the run doesn't train on an NVIDIA GPU": not capture.CudaGraph.supports(learner.device),
        "the data is not a DataModule": not isinstance(loaders, Loaders),
        "the run uses a custom augmentation": isinstance(loaders, Loaders)
        and loaders.data.augment.has_user_step,
        "the run uses several processes": trainer.world_size > 1,
        "the run accumulates gradients": trainer.accumulate_grad_batches > 1,
        "precision 16-mixed checks the gradients on the CPU": trainer.precision == "16-mixed",
        "the optimizer is not fused": not all(g.get("fused") for g in optimizer.param_groups),
        "a callback looks at the gradients": any(
            getattr(type(callback), hook) is not getattr(Callback, hook)
            for callback in attached
            for hook in _INNER_HOOKS
        ),
    }
    parts = [*learner.model.modules(), learner.task, learner, optimizer, *attached]  # type: ignore[union-attr]
    if not required and (foreign := [part for part in parts if not _is_known(part)]):
        reasons[
            f"a replay runs no Python code, so it may skip what {type(foreign[0]).__name__} does; "
            "if that code does the same at every step, set cuda_graph=true"
        ] = True
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_known(part: object) -> bool:
    if isinstance(part, nn.Module) and torch_private.has_hooks(part):
        return False
    package = type(part).__module__.partition(".")[0]
    return package in ("stn", "torch", "torchvision") or type(part) in _HARMLESS_CALLBACKS


def report_not_captured(reason: str, required: bool) -> None:
    if required:
        raise InputError(
            f"cuda_graph=true, but the step can't be captured: {reason}. "
            "Set cuda_graph=auto or cuda_graph=false to train without a CUDA graph."
        )
    log.info("The step is not captured as a CUDA graph: %s", reason)


class GraphedStep:
    """Runs complete training steps, including the optimizer's update, as a CUDA graph.

    Lightning still calls the optimizer after each of these steps. That call does nothing, because
    the step has already cleared the gradients.

    Args:
        learner: The Lightning module that is being trained.
        forward: Computes the loss and scores from the inputs and targets.
        seed_dropout: Called with the batch's seed before each step.
        required: Whether to raise an error if the graph can't be captured. If false, training then
            continues in eager mode.
    """

    def __init__(
        self,
        learner: LightningModule,
        forward: Callable[[Tensor, Tensor], StepResult],
        seed_dropout: Callable[[int], None],
        required: bool,
    ) -> None:
        self._learner, self._forward, self._seed_dropout = learner, forward, seed_dropout
        self._required, self._device = required, learner.device
        self._loaders: Loaders = learner.trainer.datamodule  # type: ignore[attr-defined]
        self._data = self._loaders.data
        self._optimizer = learner.trainer.optimizers[0]
        self._graph = capture.CudaGraph(self._device)
        self._learning_rates = torch.zeros(len(self._optimizer.param_groups), device=self._device)
        self._buffers: list[Tensor] = []
        self._tapes = [Tape(), Tape()]
        self._steps = 0
        self._outcome: StepResult | None = None  # each replay overwrites these tensors
        self._loaders.prepares_batches = False

    @property
    def is_captured(self) -> bool:
        return self._steps >= _COMPARED_STEP and not self._loaders.prepares_batches

    def __call__(self, batch: Batch) -> StepResult:
        """Train on one batch. The next call may overwrite the returned tensors."""
        given = [batch.images, self._data.task.encode(batch.labels)]
        learning_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._learning_rates.copy_(torch.tensor(learning_rates), non_blocking=True)
        if not self._buffers and len(batch.indices) == self._data.spec.batch_size:
            self._buffers = [torch.empty_like(t, device=self._device) for t in given]
        fits = [(t.shape, t.dtype) for t in given] == [(t.shape, t.dtype) for t in self._buffers]
        # Run eagerly if the batch's shape differs from the one that the graph was captured with.
        # This often happens for an epoch's last batch. Also run eagerly if the graph was discarded
        # after this batch was fetched.
        if not fits or self._loaders.prepares_batches:
            self._seed_dropout(batch.seed)
            generators = [torch.Generator().manual_seed(s) for s in self._data.seeds(batch, True)]
            return self._step([t.to(self._device) for t in given], generators)

        for buffer, tensor in zip(self._buffers, given, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._steps += 1
        if self._steps < _COMPARED_STEP:
            return self._run_eagerly(batch)
        return self._compare(batch) if self._steps == _COMPARED_STEP else self._replay(batch)

    def _reseed(self, batch: Batch) -> None:
        self._seed_dropout(batch.seed)
        for tape, seed in zip(self._tapes, self._data.seeds(batch, True), strict=True):
            tape.refill(seed)

    def _replay(self, batch: Batch) -> StepResult:
        assert self._outcome is not None
        self._reseed(batch)
        self._graph.replay()
        return self._outcome

    def _run_eagerly(self, batch: Batch) -> StepResult:
        self._reseed(batch)
        audit, is_last = capture.Audit(self._device), self._steps == _LAST_WARMUP_STEP
        with self._graph.on_side_stream(), ExitStack() as watching:
            if self._steps == _AUDITED_STEP:
                watching.enter_context(audit)
            waits = watching.enter_context(self._graph.recording_syncs()) if is_last else []
            outcome = self._step(self._buffers, self._tapes)
        if fault := audit.fault or next(iter(waits), None):
            self.fall_back_to_eager(fault)
        elif is_last:
            self._capture(batch)
        return outcome

    def _capture(self, batch: Batch) -> None:
        if not self._required and self._graph.memory_fraction() > _MAX_MEMORY_FRACTION:
            return self.fall_back_to_eager(
                "a step takes so much of the GPU's memory that a graph may not fit"
            )
        self._reseed(batch)
        try:
            self._outcome = self._graph.capture(
                lambda: self._step(self._buffers, self._tapes, capturing=True)
            )
        except RuntimeError as error:
            self._optimizer.zero_grad()
            self.fall_back_to_eager(first_line(error))

    def _compare(self, batch: Batch) -> StepResult:
        """Run one step both as a graph and eagerly, and discard the graph if the results differ.

        The graph was captured with a different batch. So the results differ if the capture wrongly
        recorded a value from that batch as a constant.
        """
        state = self._state()
        with torch.no_grad():
            before = {kind: [t.clone() for t in tensors] for kind, tensors in state.items()}
            loss = self._replay(batch).loss.clone()
            replayed = {kind: [t.clone() for t in tensors] for kind, tensors in state.items()}
            for kind, tensors in state.items():
                for tensor, old in zip(tensors, before[kind], strict=True):
                    tensor.copy_(old)
        outcome = self._run_eagerly(batch)
        with torch.no_grad():
            # The tolerance is loose, because atomic additions on the GPU happen in any order, and
            # Adam magnifies the rounding errors of tiny gradients. The test has the form
            # `not a <= b`, so that a NaN counts as a difference.
            differing = [
                kind
                for kind, eager in state.items()
                if not _distance(eager, replayed[kind]) <= 0.25 * _distance(eager, before[kind])
            ]
            differing += [] if torch.allclose(loss, outcome.loss, rtol=1e-2) else ["loss"]
        if differing:
            self.fall_back_to_eager(
                f"the graph's replay differed from an eager step in: {', '.join(differing)}"
            )
        else:
            log.info("The step is captured as a CUDA graph")
        return outcome

    def _state(self) -> dict[str, list[Tensor]]:
        """Return all the tensors that a step changes, grouped by kind (weights, running_var, ...).

        The caller compares these tensors between an eager step and a graph replay. It compares each
        kind separately, so that large values of one kind can't hide an error in the small values of
        another.
        """
        named: list[tuple[str, Any]] = [
            ("weights", weight) for weight in self._learner.parameters()
        ]
        named += [(name.rpartition(".")[2], t) for name, t in self._learner.named_buffers()]
        named += [item for moments in self._optimizer.state.values() for item in moments.items()]
        state: dict[str, list[Tensor]] = {}
        for kind, value in named:
            if isinstance(value, Tensor):
                state.setdefault(kind, []).append(value)
        return state

    def fall_back_to_eager(self, reason: str) -> None:
        """Free the CUDA graph's memory, and run all later steps eagerly.

        If the user set `cuda_graph=true`, this method then raises an `InputError`.
        """
        self._loaders.prepares_batches = True
        self._graph, self._outcome = capture.CudaGraph(self._device), None
        report_not_captured(reason, self._required)

    def _step(
        self,
        batch: Sequence[Tensor],
        generators: Sequence[torch.Generator],
        capturing: bool = False,
    ) -> StepResult:
        learner, kind, trainer = self._learner, self._device.type, self._learner.trainer
        mixed = torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False):
            images, targets = batch
            pair = self._data.distort(images, targets, generators)
            # Disable autocast's cache of the weights' bfloat16 copies. With the cache, later steps
            # would reuse the copies from this step, and miss the optimizer's updates.
            with torch.autocast(kind, torch.bfloat16, mixed, cache_enabled=False):
                loss, scores = self._forward(*pair)
            loss.backward()
            clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            learner.configure_gradient_clipping(self._optimizer, *clipping)
            with self._learning_rates_on_device(capturing):
                self._optimizer.step()
            self._optimizer.zero_grad()
        return StepResult(loss.detach(), scores)

    @contextmanager
    def _learning_rates_on_device(self, capturing: bool) -> Iterator[None]:
        """Give the optimizer its learning rates as GPU tensors, only while the context is active.

        Checkpoints and callbacks therefore still see ordinary numbers.
        """
        groups = self._optimizer.param_groups
        usual: list[dict[str, Any]] = [
            {k: group[k] for k in ("lr", "capturable") if k in group} for group in groups
        ]
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate
            # Enable `capturable` only during graph capture, because torch warns at any other time.
            if capturing and "capturable" in group:
                group["capturable"] = True
        try:
            yield
        finally:
            for group, values in zip(groups, usual, strict=True):
                group.update(values)


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    # Convert to float64, because boolean tensors can't be subtracted. Set the difference of equal
    # elements to 0, because subtracting two equal infinities gives NaN.
    pairs = ((a.double(), b.double()) for a, b in zip(first, second, strict=True))
    return sum(float((a - b).where(a != b, 0).square().sum()) for a, b in pairs) ** 0.5
