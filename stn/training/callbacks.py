"""The callbacks that configs name, where Lightning's own would not do."""

import functools
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

__all__ = ["MovingAverage"]


class MovingAverage(WeightAveraging):
    """Validates and keeps an exponential moving average of the weights.

    It looks back over at most about a tenth of the steps so far. With a fixed decay, the average of
    a short run would still hold much of the untrained weights.

    Args:
        decay: the most that the average keeps of itself at each step.
        options: those of Lightning's `WeightAveraging`, such as `device`.
    """

    def __init__(self, decay: float = 0.99, **options: Any) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, got {decay}")
        super().__init__(multi_avg_fn=functools.partial(_update, decay), **options)


def _update(decay: float, averages: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
    share = max(1 - decay, 9 / (9 + int(count)))
    for average, weight in zip(averages, weights, strict=True):
        if average.is_floating_point():
            average.lerp_(weight, share)
        else:
            average.copy_(weight)
