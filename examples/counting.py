"""A task that any classifier can train on. See CONTRIBUTING.md."""

import torch
import torch.nn.functional as F

from stn.tasks.base import Task


class Counting(Task):
    """How many things a picture shows."""

    headline, columns, output_size = "miss", ("count",), 1

    def read_all(self, samples):
        return torch.from_numpy(samples.values.numbers(samples.where)).float()

    def loss(self, inputs, outputs, targets):
        return F.poisson_nll_loss(outputs, targets)

    def scores(self, inputs, outputs, targets):
        return {"miss": (self.finish(outputs) - targets).abs()}

    def finish(self, outputs):
        return outputs.exp()
