"""The training step as one CUDA graph: distortion, forward, loss, backward and optimizer.

Every step trains, whichever way it runs, so the result is that of eager steps. The first three
are eager: one makes the optimizer's state, one is audited, and one is watched for waits. The fourth
is run both ways from the same state, and the graph is kept only if they agree.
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

_AUDITED, _LAST_REHEARSAL, _COMPARED = 2, 3, 4
_INNER_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
# Lightning's callbacks that change nothing which a step's Python reads.
_HARMLESS_CALLBACKS = (
    *(callbacks.EarlyStopping, callbacks.ModelCheckpoint, callbacks.Timer),
    *(callbacks.LearningRateMonitor, callbacks.DeviceStatsMonitor, callbacks.EMAWeightAveraging),
    *(callbacks.TQDMProgressBar, callbacks.RichProgressBar),
    *(callbacks.ModelSummary, callbacks.RichModelSummary),
)
# A graph keeps a step's memory to itself, and eager steps need as much again. A step that is
# larger than this keeps the GPU busy without a graph.
_LARGEST_SHARE_OF_MEMORY = 1 / 8


class Outcome(NamedTuple):
    loss: Tensor
    scores: dict[str, Tensor]


def obstacle(learner: LightningModule, insist: bool) -> str | None:
    """Why this run can't be captured, as far as its settings tell."""
    trainer = learner.trainer
    loaders, optimizer = trainer.datamodule, trainer.optimizers[0]  # type: ignore[attr-defined]
    attached = trainer.callbacks  # type: ignore[attr-defined]
    reasons = {
        "it doesn't train on an NVIDIA GPU": not capture.CudaGraph.serves(learner.device),
        "its data is not a DataModule": not isinstance(loaders, Loaders),
        "it has an augmentation of its own": isinstance(loaders, Loaders)
        and loaders.data.augment.has_own,
        "it has several processes": trainer.world_size > 1,
        "it accumulates gradients": trainer.accumulate_grad_batches > 1,
        "16-mixed checks its gradients on the CPU": trainer.precision == "16-mixed",
        "its optimizer is not fused": not all(g.get("fused") for g in optimizer.param_groups),
        "a callback looks at the gradients": any(
            getattr(type(callback), hook) is not getattr(Callback, hook)
            for callback in attached
            for hook in _INNER_HOOKS
        ),
    }
    parts = [*learner.model.modules(), learner.task, learner, optimizer, *attached]  # type: ignore[union-attr]
    if not insist and (foreign := [part for part in parts if not _is_known(part)]):
        reasons[
            f"a replay runs no Python, so it may miss what {type(foreign[0]).__name__} does; "
            "if every step is the same, set cuda_graph=true"
        ] = True
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_known(part: object) -> bool:
    if isinstance(part, nn.Module) and torch_private.has_hooks(part):
        return False
    package = type(part).__module__.partition(".")[0]
    return package in ("stn", "torch", "torchvision") or type(part) in _HARMLESS_CALLBACKS


def decline(reason: str, insist: bool) -> None:
    if insist:
        raise InputError(f"cuda_graph=true, but the step can't be captured: {reason}")
    log.info("The step is not captured as a CUDA graph: %s", reason)


class GraphedStep:
    """Takes whole steps, and leaves no gradients, so Lightning's own optimizer step does nothing.

    Args:
        forward: from inputs and targets to their outcome.
        seed_dropout: called before each step, with the batch's seed.
    """

    def __init__(
        self,
        learner: LightningModule,
        forward: Callable[[Tensor, Tensor], Outcome],
        seed_dropout: Callable[[int], None],
        insist: bool,
    ) -> None:
        self._learner, self._forward, self._seed_dropout = learner, forward, seed_dropout
        self._insist, self._device = insist, learner.device
        self._loaders: Loaders = learner.trainer.datamodule  # type: ignore[attr-defined]
        self._data = self._loaders.data
        self._optimizer = learner.trainer.optimizers[0]
        self._graph = capture.CudaGraph(self._device)
        self._rates = torch.zeros(len(self._optimizer.param_groups), device=self._device)
        self._buffers: list[Tensor] = []
        self._tapes = [Tape(), Tape()]
        self._steps = 0
        self._outcome: Outcome | None = None  # which each replay writes anew
        self._loaders.prepares_batches = False

    @property
    def is_captured(self) -> bool:
        return self._steps >= _COMPARED and not self._loaders.prepares_batches

    def __call__(self, batch: Batch) -> Outcome:
        """The outcome is good until the next call."""
        given = [batch.images, self._data.task.encode(batch.labels)]
        rates = [group["lr"] for group in self._optimizer.param_groups]
        self._rates.copy_(torch.tensor(rates), non_blocking=True)
        if not self._buffers and len(batch.indices) == self._data.spec.batch_size:
            self._buffers = [torch.empty_like(t, device=self._device) for t in given]
        fits = [(t.shape, t.dtype) for t in given] == [(t.shape, t.dtype) for t in self._buffers]
        if (
            not fits or self._loaders.prepares_batches
        ):  # an epoch's last batch, or one fetched ahead
            self._seed_dropout(batch.seed)
            generators = [torch.Generator().manual_seed(s) for s in self._data.seeds(batch, True)]
            return self._step([t.to(self._device) for t in given], generators)

        for buffer, tensor in zip(self._buffers, given, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._steps += 1
        if self._steps < _COMPARED:
            return self._rehearse(batch)
        return self._compare(batch) if self._steps == _COMPARED else self._replay(batch)

    def _rewind(self, batch: Batch) -> None:
        self._seed_dropout(batch.seed)
        for tape, seed in zip(self._tapes, self._data.seeds(batch, True), strict=True):
            tape.refill(seed)

    def _replay(self, batch: Batch) -> Outcome:
        assert self._outcome is not None
        self._rewind(batch)
        self._graph.replay()
        return self._outcome

    def _rehearse(self, batch: Batch) -> Outcome:
        self._rewind(batch)
        audit, is_last = capture.Audit(self._device), self._steps == _LAST_REHEARSAL
        with self._graph.aside(), ExitStack() as watching:
            if self._steps == _AUDITED:
                watching.enter_context(audit)
            waits = watching.enter_context(self._graph.noting_waits()) if is_last else []
            outcome = self._step(self._buffers, self._tapes)
        if fault := audit.fault or next(iter(waits), None):
            self.give_up(fault)
        elif is_last:
            self._capture(batch)
        return outcome

    def _capture(self, batch: Batch) -> None:
        if not self._insist and self._graph.share_of_memory() > _LARGEST_SHARE_OF_MEMORY:
            return self.give_up("a step takes so much of the GPU's memory that a graph may not fit")
        self._rewind(batch)
        try:
            self._outcome = self._graph.capture(
                lambda: self._step(self._buffers, self._tapes, capturing=True)
            )
        except RuntimeError as error:
            self._optimizer.zero_grad()
            self.give_up(first_line(error))

    def _compare(self, batch: Batch) -> Outcome:
        """On another batch than the captured one, which shows up any value that was baked in."""
        state = self._state()
        with torch.no_grad():
            before = {kind: [t.clone() for t in tensors] for kind, tensors in state.items()}
            loss = self._replay(batch).loss.clone()
            replayed = {kind: [t.clone() for t in tensors] for kind, tensors in state.items()}
            for kind, tensors in state.items():
                for tensor, old in zip(tensors, before[kind], strict=True):
                    tensor.copy_(old)
        outcome = self._rehearse(batch)
        with torch.no_grad():
            # Loosely, since atomics add in any order, and Adam magnifies the smallest gradients.
            # Written so that a NaN is no agreement.
            differing = [
                kind
                for kind, eager in state.items()
                if not _distance(eager, replayed[kind]) <= 0.25 * _distance(eager, before[kind])
            ]
            differing += [] if torch.allclose(loss, outcome.loss, rtol=1e-2) else ["loss"]
        if differing:
            self.give_up(f"its replay differed from an eager step in: {', '.join(differing)}")
        else:
            log.info("The step is captured as a CUDA graph")
        return outcome

    def _state(self) -> dict[str, list[Tensor]]:
        """All that a step changes, by kind, so that a large kind can't hide a small one's error."""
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

    def give_up(self, reason: str) -> None:
        """Free the graph's memory. The remaining steps are eager."""
        self._loaders.prepares_batches = True
        self._graph, self._outcome = capture.CudaGraph(self._device), None
        decline(reason, self._insist)

    def _step(
        self,
        batch: Sequence[Tensor],
        generators: Sequence[torch.Generator],
        capturing: bool = False,
    ) -> Outcome:
        learner, kind, trainer = self._learner, self._device.type, self._learner.trainer
        mixed = torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False):
            images, targets = batch
            pair = self._data.distort(images, targets, generators)
            # Autocast's cache would keep this step's weights for all later ones.
            with torch.autocast(kind, torch.bfloat16, mixed, cache_enabled=False):
                loss, scores = self._forward(*pair)
            loss.backward()
            clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            learner.configure_gradient_clipping(self._optimizer, *clipping)
            with self._rates_on_device(capturing):
                self._optimizer.step()
            self._optimizer.zero_grad()
        return Outcome(loss.detach(), scores)

    @contextmanager
    def _rates_on_device(self, capturing: bool) -> Iterator[None]:
        """Only for the step, so that checkpoints and callbacks see the usual numbers."""
        groups = self._optimizer.param_groups
        usual: list[dict[str, Any]] = [
            {k: group[k] for k in ("lr", "capturable") if k in group} for group in groups
        ]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
            if capturing and "capturable" in group:  # outside a capture, torch warns of it
                group["capturable"] = True
        try:
            yield
        finally:
            for group, values in zip(groups, usual, strict=True):
                group.update(values)


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    # A buffer may be a mask of flags, or hold infinities.
    pairs = ((a.double(), b.double()) for a, b in zip(first, second, strict=True))
    return sum(float((a - b).where(a != b, 0).square().sum()) for a, b in pairs) ** 0.5
