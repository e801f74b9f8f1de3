"""Lightning callbacks that a training config can select, in addition to Lightning's own."""

import functools
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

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
        super().__init__(multi_avg_fn=functools.partial(_update_averages, decay), **options)


def _update_averages(
    decay: float, averages: list[Tensor], weights: list[Tensor], count: Tensor
) -> None:
    new_fraction = max(1 - decay, 9 / (9 + int(count)))
    for average, weight in zip(averages, weights, strict=True):
        if average.is_floating_point():
            average.lerp_(weight, new_fraction)
        else:
            average.copy_(weight)
