"""Temperature scaling, which makes a classifier's confidence match its accuracy."""

import torch
import torch.nn.functional as F
from torch import Tensor

SCORE = "_tempered"  # `Classification.scores` returns the result of `losses` under this key.
_TEMPERATURES = [2 ** (step / 8) for step in range(-24, 25)]
# The standard deviation of a Gaussian prior on the log of the temperature. Without the prior, a few
# held-out samples that are all classified correctly would make the model overconfident.
_PRIOR_DEVIATION = 0.4


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each sample's cross-entropy at each candidate temperature, as (N, temperatures).

    `logits` has shape (N, ..., classes). For a sample with several labels, the losses of its labels
    are summed.
    """
    per_temperature = [
        F.cross_entropy(logits.float().movedim(-1, 1) / t, labels, reduction="none")
        for t in _TEMPERATURES
    ]
    return torch.stack(per_temperature, -1).reshape(len(logits), -1, len(per_temperature)).sum(1)


def best_temperature(total: Tensor) -> float:
    """Return the temperature in `_TEMPERATURES` that has the lowest sum of loss and penalty.

    `total` has the loss at each of those temperatures, summed over held-out samples. The penalty
    comes from a Gaussian prior on the log of the temperature, which favors temperatures near 1.
    """
    prior = (torch.tensor(_TEMPERATURES).log() / _PRIOR_DEVIATION).square() / 2
    return _TEMPERATURES[int((total.cpu() + prior).argmin())]
