"""Sums scores over batches and processes, so that each sample is counted exactly once."""

from typing import Any

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.tasks import Task


def gather(value: Any, world_size: int) -> list[Any]:
    """Return the `value` of every process, in rank order."""
    values = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


class Sums:
    def __init__(self) -> None:
        self.count = 0
        self._totals: dict[str, Tensor] = {}
        self._queued: list[tuple[int, dict[str, Tensor], Tensor]] = []

    def add_later(self, count: int, scores: dict[str, Tensor], loss: Tensor) -> None:
        """Queue a batch's scores to be added later. The tensors must not change in the meantime.

        Summing the queued batches all at once is several times faster than summing each batch right
        after its training step.
        """
        self.count += count
        self._queued.append((count, scores, loss.detach()))
        if len(self._queued) >= 64:
            self._add_queued()

    def _add_queued(self) -> None:
        for count, scores, loss in self._queued:
            self.count -= count
            self.add(count, scores, loss)
        self._queued.clear()

    def add(self, count: int, scores: dict[str, Tensor], loss: Tensor | None = None) -> None:
        """Add a batch's per-sample `scores` and mean `loss`, without waiting for the GPU."""
        sums = {name: values.detach().sum(0) for name, values in scores.items()}
        if loss is not None:
            sums["loss"] = loss.detach() * count
        self.count += count
        for name, value in sums.items():
            self._totals[name] = self._totals[name] + value if name in self._totals else value

    def add_evaluated(self, task: Task, inputs: Tensor, outputs: Tensor, targets: Tensor) -> None:
        scores = task.scores(inputs, outputs, targets)
        for name, values in scores.items():
            if not isinstance(values, Tensor) or values.shape[:1] != inputs.shape[:1]:
                raise InputError(
                    f"the task's score '{name}' must be a tensor with a row per sample, so its "
                    f"first dimension must have size {len(inputs)}"
                )
        loss = None if "loss" in scores else task.loss(inputs, outputs, targets).cpu().double()
        self.add(len(inputs), {name: each.cpu().double() for name, each in scores.items()}, loss)

    def take(self, world_size: int) -> tuple[int, dict[str, Tensor]]:
        """Return the sample count and the mean scores over all processes, and reset the sums.

        All processes must call this method together.
        """
        self._add_queued()
        local = self.count, {name: total.cpu().double() for name, total in self._totals.items()}
        self.count, self._totals = 0, {}
        counts, per_process = zip(*gather(local, world_size), strict=True)
        names = dict.fromkeys(name for sums in per_process for name in sums)
        totals: dict[str, Any] = {
            name: sum(sums.get(name, 0.0) for sums in per_process) for name in names
        }
        return sum(counts), {name: total / sum(counts) for name, total in totals.items()}
