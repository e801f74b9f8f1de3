"""Lightning callbacks that a training config can select, in addition to Lightning's own."""

import functools
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel

from stn.training._loop import lightning_private

__all__ = ["MovingAverage"]


class MovingAverage(WeightAveraging):
    """Keeps an exponential moving average of the weights, for validation and for checkpoints.

    The decay is lowered early in a run, so that the average covers at most about the last tenth of
    the steps so far. With a fixed decay, the average of a short run would still be close to the
    untrained weights.

    Args:
        decay: The largest fraction of the previous average that is kept at each step, from 0 to 1.
        **options: Arguments for Lightning's `WeightAveraging`, such as `device`.

    Raises:
        ValueError: If `decay` is not between 0 and 1.
    """

    def __init__(self, decay: float = 0.99, **options: Any) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, got {decay}")
        super().__init__(**options)
        self._decay = decay

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Create the averaged copy of the model when training starts."""
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            # torch's update keeps the number of steps on the GPU and reads it back, so the CPU
            # would wait for the GPU at every step. Replace it with one that counts on the CPU.
            average = lightning_private.averaged_model(self)
            average.n_averaged = average.n_averaged.cpu()
            average.update_parameters = functools.partial(_update, average, self._decay)  # type: ignore[method-assign]


@torch.no_grad()
def _update(average: AveragedModel, decay: float, model: nn.Module) -> None:
    """Move each tensor of `average` toward the same tensor of `model`, and count the update."""
    new_fraction = max(1 - decay, 9 / (9 + int(average.n_averaged)))
    for tensors, is_averaged in (
        (nn.Module.parameters, True),
        (nn.Module.buffers, average.use_buffers),
    ):
        for old, new in zip(tensors(average.module), tensors(model), strict=True):
            if is_averaged and old.is_floating_point():
                old.lerp_(new.to(old.device), new_fraction)
            else:
                old.copy_(new)
    average.n_averaged += 1
