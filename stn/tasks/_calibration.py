"""One temperature for a classifier's logits, so that its confidence is how often it is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

SCORE = "_tempered"  # the name of `losses` among a task's scores
_TEMPERATURES = [2 ** (step / 8) for step in range(-24, 25)]
# Of the logarithm. A few held-out samples, all of them right, must not make a model certain.
_PRIOR_DEVIATION = 0.4


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """(N, temperatures), from logits (N, ..., classes). Sums of these can be added up."""
    each = [
        F.cross_entropy(logits.float().movedim(-1, 1) / t, labels, reduction="none")
        for t in _TEMPERATURES
    ]
    return torch.stack(each, -1).reshape(len(logits), -1, len(each)).sum(1)


def best_temperature(total: Tensor) -> float:
    """From the sum of `losses` over held-out samples."""
    prior = (torch.tensor(_TEMPERATURES).log() / _PRIOR_DEVIATION).square() / 2
    return _TEMPERATURES[int((total.cpu() + prior).argmin())]
