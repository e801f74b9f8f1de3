"""An example of a new task, which works with any classification model. See CONTRIBUTING.md."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stn.data.samples import Samples
from stn.tasks.base import Task


class Counting(Task):
    """Predicts the number of objects in an image. The model outputs the log of the count."""

    headline, columns, output_size = "miss", ("count",), 1

    def read_all(self, samples: Samples) -> Tensor:
        return torch.from_numpy(samples.values.numbers(samples.where)).float()

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.poisson_nll_loss(outputs, targets)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"miss": (self.finish(outputs) - targets).abs()}

    def finish(self, outputs: Tensor) -> Tensor:
        return outputs.exp()
