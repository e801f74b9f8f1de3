"""A task that any classifier can train on. See CONTRIBUTING.md."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stn.data.samples import Samples
from stn.tasks.base import Task


class Counting(Task):
    """How many things a picture shows."""

    headline, columns, output_size = "miss", ("count",), 1

    def read_all(self, samples: Samples) -> Tensor:
        return torch.from_numpy(samples.values.numbers(samples.where)).float()

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.poisson_nll_loss(outputs, targets)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"miss": (self.finish(outputs) - targets).abs()}

    def finish(self, outputs: Tensor) -> Tensor:
        return outputs.exp()
