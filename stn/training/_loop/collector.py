"""Collects the per-sample results that a task's report needs, while a split is tested."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from stn.tasks import Example, Results
from stn.training._loop.sums import gather
from stn.training._loop.task_data import Prepared, TaskData


class Collector(Callback):
    """A callback that collects the values of `Task.details` for every test sample.

    It also keeps the input, output and target of the worst samples, up to `keep` of them. The worst
    samples are those for which `Task.details` returns the highest value under the key "fault".
    """

    def __init__(self, data: TaskData, keep: int) -> None:
        self.data, self.keep = data, keep
        self._batches: list[tuple[Tensor, dict[str, Tensor]]] = []
        # At first, the `position` of each example is its index in the whole dataset. `on_test_end`
        # replaces it with the index among the tested samples.
        self._worst: list[tuple[float, Example]] = []

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Prepared, *_: Any
    ) -> None:
        if outputs is None:
            return
        details = self.data.task.details(batch.inputs, outputs, batch.targets)
        details = {name: values.cpu() for name, values in details.items()}
        self._batches.append((batch.indices, details))
        faults = details.get("fault", torch.empty(0))
        for i in faults.argsort(descending=True)[: self.keep].tolist():
            if faults[i] > -torch.inf:
                parts = (each[i].cpu().clone() for each in (batch.inputs, outputs, batch.targets))
                self._worst.append((float(faults[i]), Example(int(batch.indices[i]), *parts)))
        self._worst = self._keep_worst(self._worst)

    def _keep_worst(self, faults: list[tuple[float, Example]]) -> list[tuple[float, Example]]:
        return sorted(faults, key=lambda pair: (-pair[0], pair[1].position))[: self.keep]

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        per_process = gather((self._batches, self._worst), trainer.world_size)
        indices, details = zip(
            *(batch for batches, _ in per_process for batch in batches), strict=True
        )
        ordered, order = torch.cat(indices).sort()
        worst = self._keep_worst([pair for _, pairs in per_process for pair in pairs])
        self.results = Results(
            [self.data.collection.name(index) for index in ordered.tolist()],
            {name: torch.cat([each[name] for each in details])[order] for name in details[0]},
            [e._replace(position=int(torch.searchsorted(ordered, e.position))) for _, e in worst],
        )
